"""What `predict` does: it answers every row of a table."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from niels_gpt.common.console import log, progress
from niels_gpt.common.memory import tune_allocator
from niels_gpt.common.storage import reserve_output
from niels_gpt.config.settings import SourceSettings
from niels_gpt.data.readers.fields import Row, plain_name
from niels_gpt.data.readers.prompts import (
    arrow_table,
    asking,
    prompt_columns,
    table_rows,
    untrained_columns,
)
from niels_gpt.data.records import Dropped, describe, listed
from niels_gpt.data.table_writer import check_rows_fit, check_table_name, write_extended_parquet, write_table
from niels_gpt.evaluation.answering import PREDICTED, Answerer, Prediction
from niels_gpt.evaluation.questions import question_of
from niels_gpt.formats.load import open_model
from niels_gpt.formats.model_card import has_learned_to_answer
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.folder import Run
from niels_gpt.runtime.chat_format import Message
from niels_gpt.runtime.devices import device_of
from niels_gpt.runtime.errors import UserError

CHUNK_ROWS = 1024


def predict(model: str | None, source: SourceSettings, out: Path, cap: int | None, device: str) -> dict[str, Any]:
    check_table_name(out, "--out", source.path)
    if cap is not None and cap < 1:
        raise UserError("--max-new-tokens must be 1 or more.")
    saved = open_model(name := model or str(Run.newest().path), strict=True)
    if not has_learned_to_answer(saved):
        raise UserError(f"{name} was only pretrained, and cannot answer. Teach it with fit --stage sft --chat TABLE.")
    remembered = saved.task["columns"]["prompt_columns"] if "columns" in saved.task else []
    read = partial(table_rows, source.path[0], source.encoding)
    spelled, _ = _survey(read(Dropped(), source.prompt_columns or remembered))  # They choose among several sheets.
    if not spelled and not (spelled := _survey(read(dropped := Dropped()))[0]):
        cure = "Give CSV, Excel, JSON or Parquet, with a header row."
        raise UserError(f"{source.path[0]} has no rows ({describe(dropped)}). {cure}")
    columns = prompt_columns(source.path[0], spelled, source.prompt_columns, remembered)
    needed = [*columns.messages, *columns.prompts]
    spelled, total = _survey(read(dropped := Dropped(), needed))
    is_default = bool(remembered and not source.prompt_columns)
    untrained = untrained_columns(source.path[0], spelled, columns, saved.task.get("extra_columns"), is_default)
    extras = [name for name in columns.extras(spelled) if name not in untrained]
    check_rows_fit(out, (row.values for row in read(Dropped(), needed)))
    names = _output_names(spelled)
    left_out = f". Left out: {describe(dropped)}" if dropped else ""
    log(f"Answering {total:,} rows, from {listed([*needed, *extras])}{left_out}")
    saved.model.to(place := device_of(device, None))
    tune_allocator(place)
    notes: Counter[str | None] = Counter()

    def rows() -> Iterator[dict[str, Any]]:
        asked = ((row.values, asking(row, columns, extras, source)) for row in read(Dropped(), needed))
        for values, prediction in _predictions(saved, asked, cap, total):
            notes[prediction.note] += 1
            yield {names[name]: cell for name, cell in values.items()} | prediction.cells()

    with reserve_output(out):
        typed = arrow_table(source.path[0], source.encoding, needed) if out.suffix.lower() == ".parquet" else None
        if typed is None:
            write_table(out, [*names.values(), *PREDICTED], rows())
        else:
            renamed = [names[name] for name in typed.column_names]
            typed = typed if renamed == typed.column_names else typed.rename_columns(renamed)
            write_extended_parquet(out, typed, list(PREDICTED), rows())
    return {"out": str(out), "rows": total, "notes": {note: count for note, count in notes.items() if note}}


def _survey(rows: Iterator[Row]) -> tuple[list[str], int]:
    """The columns, and the number of rows."""
    layouts = Counter(tuple(row.values) for row in rows)
    return list(dict.fromkeys(name for layout in layouts for name in layout)), layouts.total()


def _output_names(spelled: list[str]) -> dict[str, str]:
    names = {name: name for name in spelled}
    for name in [name for name in spelled if plain_name(name) in PREDICTED]:
        while names[name] in names:
            names[name] = f"earlier_{names[name]}"
        log(f"The column {name!r} is kept as {names[name]!r}.")
    return names


def _predictions(
    saved: SavedModel, asked: Iterator[tuple[dict[str, Any], list[Message] | str]], cap: int | None, total: int
) -> Iterator[tuple[dict[str, Any], Prediction]]:
    """`asked` has each row's cells, with its chat or else the reason why it has none."""
    answer = Answerer(saved, cap=cap)
    with progress("answering") as update:
        for start in range(0, total, CHUNK_ROWS):
            chunk = list(islice(asked, CHUNK_ROWS))
            questions = [question_of(saved, chat) for _, chat in chunk if isinstance(chat, list)]
            answers = iter(answer(questions, update, start, total))
            for values, chat in chunk:
                yield values, next(answers) if isinstance(chat, list) else Prediction(note=chat)
