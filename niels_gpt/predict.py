"""Answer every row of a table, and write it again with `prediction` and `confidence`."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from niels_gpt.common.cli import CommandParser, run_command
from niels_gpt.common.console import log, printable, progress
from niels_gpt.common.paths import Data, PathLike, as_strings, user_path
from niels_gpt.common.storage import reserve_output
from niels_gpt.config.flags import add_model_flags
from niels_gpt.config.settings import SourceSettings
from niels_gpt.data.in_memory import RowsFile, accepts_rows, is_data_frame
from niels_gpt.runtime.cli import add_device_flags
from niels_gpt.runtime.errors import UserError

if TYPE_CHECKING:
    from niels_gpt.data.readers.fields import Row
    from niels_gpt.formats.load import LoadedModel

CHUNK_ROWS = 1024


@accepts_rows
def predict(
    *,
    model: "PathLike | LoadedModel | None" = None,
    model_code: PathLike | None = None,
    input: Data,
    out: PathLike | None = None,
    prompt_column: str | Sequence[str] | None = None,
    system: str | None = None,
    encoding: str | None = None,
    max_new_tokens: int | None = None,
    schema: Mapping[str, Any] | PathLike | None = None,
    device: str = "auto",
    quantize: str | None = None,
) -> dict[str, Any]:
    """Answer every row of a table. Return the file `out`, its `rows`, and how many got each of the `notes`.

    Without `out`, the answered rows are returned as `data`: a DataFrame for a DataFrame, and else a list of dicts.
    """
    if not isinstance(input, str | os.PathLike):
        raise UserError('input= takes one path, or one table with rows such as [{"prompt": "Hello"}].')
    if max_new_tokens is not None and max_new_tokens < 1:
        raise UserError("--max-new-tokens must be 1 or more.")
    path, out, asked_columns = os.fspath(input), None if out is None else user_path(out), as_strings(prompt_column)

    # These imports take seconds, so `--help` and a mistake in the flags are answered before them.
    from niels_gpt.common.memory import tune_allocator
    from niels_gpt.data.readers.prompts import arrow_table, asking, prompt_columns, table_rows, untrained_columns
    from niels_gpt.data.records import Dropped, describe, listed
    from niels_gpt.data.table_writer import check_rows_fit, check_table_name, write_extended_parquet, write_table
    from niels_gpt.evaluation.answers import Answerer, Prediction
    from niels_gpt.evaluation.questions import question_of
    from niels_gpt.formats.load import open_for_command
    from niels_gpt.formats.model_card import has_learned_to_answer
    from niels_gpt.runtime.devices import device_of
    from niels_gpt.runtime.quantization import quantize_model

    if out:
        check_table_name(out, "--out", [path])
    saved, name = open_for_command(model, model_code)
    if not has_learned_to_answer(saved):
        raise UserError(f"{name} was only pretrained, and cannot answer. Teach it with fit --stage sft --chat TABLE.")

    saved.model.to(place := device_of(device, quantize))
    quantize_model(saved.model, quantize)
    answerer = Answerer(saved, cap=max_new_tokens, schema=user_path(schema) if isinstance(schema, str) else schema)
    fields = answerer.schema.fields if answerer.schema else []
    added = list(Prediction().cells(fields))

    # Which columns make the prompt? The table is read anew each time, since it may not fit in memory.
    remembered = saved.task["columns"]["prompt_columns"] if "columns" in saved.task else []
    read = partial(table_rows, path, encoding)
    spelled, _ = _survey(read(Dropped(), asked_columns or remembered))  # These columns choose among several sheets.
    if not spelled and not (spelled := _survey(read(dropped := Dropped()))[0]):
        cure = "Give CSV, Excel, JSON or Parquet, with a header row."
        raise UserError(f"{path} has no rows ({describe(dropped)}). {cure}")
    columns = prompt_columns(path, spelled, asked_columns, remembered)
    needed = [*columns.messages, *columns.prompts]
    spelled, total = _survey(read(dropped := Dropped(), needed))
    is_default = bool(remembered and not asked_columns)
    untrained = untrained_columns(path, spelled, columns, saved.task.get("extra_columns"), is_default)
    extras = [name for name in columns.extras(spelled) if name not in untrained]
    if out:
        check_rows_fit(out, (row.values for row in read(Dropped(), needed)))
    names = _output_names(spelled, added)
    left_out = f". Left out: {describe(dropped)}" if dropped else ""
    log(f"Answering {total:,} rows, from {listed([*needed, *extras])}{left_out}")

    tune_allocator(place)
    source = SourceSettings().model_copy(update={"system": system})
    notes: Counter[str | None] = Counter()

    def answered_rows() -> Iterator[dict[str, Any]]:
        rows = read(Dropped(), needed)
        with progress("answering") as update:
            for start in range(0, total, CHUNK_ROWS):
                chunk = list(islice(rows, CHUNK_ROWS))
                chats = [asking(row, columns, extras, source) for row in chunk]  # a string says why a row has none
                questions = [question_of(saved, chat) for chat in chats if isinstance(chat, list)]
                predictions = iter(answerer(questions, update, start, total))
                for row, chat in zip(chunk, chats, strict=True):
                    prediction = next(predictions) if isinstance(chat, list) else Prediction(note=chat)
                    notes[prediction.note] += 1
                    yield {names[column]: cell for column, cell in row.values.items()} | prediction.cells(fields)

    if not out:
        answered = list(answered_rows())
        result = {"data": _with_answers(input.rows, names, answered) if isinstance(input, RowsFile) else answered}
    else:
        result = {"out": str(out)}
        with reserve_output(out):
            typed = arrow_table(path, encoding, needed) if out.suffix.lower() == ".parquet" else None
            if typed is None:
                write_table(out, [*names.values(), *added], answered_rows())
            else:
                renamed = [names[name] for name in typed.column_names]
                typed = typed if renamed == typed.column_names else typed.rename_columns(renamed)
                write_extended_parquet(out, typed, added, answered_rows())
    return result | {"rows": total, "notes": {note: count for note, count in notes.items() if note}}


def _with_answers(rows: Any, names: dict[str, str], answered: list[dict[str, Any]]) -> Any:
    """Return a copy of the user's own rows with the new columns, so that their cells keep their types."""
    renamed = {name: new_name for name, new_name in names.items() if name != new_name}
    added = [name for name in answered[0] if name not in names.values()]
    if is_data_frame(rows):
        return rows.rename(columns=renamed).assign(**{name: [row[name] for row in answered] for name in added})
    if not (isinstance(rows, list) and all(isinstance(row, Mapping) for row in rows)):
        return answered
    return [
        {renamed.get(name, name): cell for name, cell in row.items()} | {name: answer[name] for name in added}
        for row, answer in zip(rows, answered, strict=True)
    ]


def _survey(rows: Iterator["Row"]) -> tuple[list[str], int]:
    """Return the names of the columns, and the number of rows."""
    layouts = Counter(tuple(row.values) for row in rows)
    return list(dict.fromkeys(name for layout in layouts for name in layout)), layouts.total()


def _output_names(spelled: list[str], added: Sequence[str]) -> dict[str, str]:
    """Return each column's name in the output. One that is named like an `added` column gets a prefix."""
    from niels_gpt.data.readers.fields import plain_name

    names = {name: name for name in spelled}
    for name in [name for name in spelled if plain_name(name) in map(plain_name, added)]:
        while names[name] in names:
            names[name] = f"earlier_{names[name]}"
        log(f"The column {name!r} is kept as {names[name]!r}.")
    return names


def _run(args: argparse.Namespace) -> None:
    done = predict(**vars(args))
    print(printable(f"Wrote {done['rows']:,} rows to {done['out']}"))
    for note, rows in done["notes"].items():
        print(printable(f"In {rows:,} of them, {note}."))


def parser() -> CommandParser:
    parser = CommandParser("predict", __doc__, "--model runs/task --input new.csv --out answered.csv")
    add = parser.add_argument
    add_model_flags(parser)
    add("--input", metavar="FILE", required=True, help="a table: CSV, Excel, JSON, JSON Lines or Parquet")
    add("--out", metavar="FILE", required=True, help="its name ends in .csv, .xlsx, .jsonl or .parquet")
    add("--prompt-column", metavar="C", action="append", help="the user's turn (default: as in training)")
    add("--system", metavar="TEXT", help="a system turn for rows that have none (default: as in training)")
    add("--encoding", metavar="NAME", help="of the input, where the detected one is wrong")
    add("--max-new-tokens", metavar="N", type=int, help="the longest answer; default: all that the context holds")
    add("--json-schema", metavar="FILE", dest="schema", help="the answers fit this schema (default: as in training)")
    add_device_flags(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parser(), _run, argv)


if __name__ == "__main__":
    sys.exit(main())
