"""Reads a table whose rows are to be answered: each row as it was written, and the prompt that it makes."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from niels_gpt.common.console import log
from niels_gpt.common.paths import as_strings
from niels_gpt.config.settings import SourceSettings
from niels_gpt.data.readers import arrow_rows, fields
from niels_gpt.data.readers.chats import row_chat
from niels_gpt.data.readers.columns import Columns, known_columns
from niels_gpt.data.readers.fields import Row, is_blank, parsed_cell, plain_name, with_plain_names
from niels_gpt.data.readers.files import data_files, read_rows
from niels_gpt.data.readers.input_file import InputFile
from niels_gpt.data.readers.predictions import PREDICTION
from niels_gpt.data.readers.tool_calls import TOOLS
from niels_gpt.data.readers.turns import role_of
from niels_gpt.data.records import Dropped, TableColumns, listed
from niels_gpt.runtime.chat_format import Message
from niels_gpt.runtime.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa

_UNKNOWN = {"role": "assistant", "content": "?"}  # the readers of chats want an answer
_ANSWER = "\0"  # the column that holds it


def _tables(
    path: str, encoding: str | None, dropped: Dropped, needed: Sequence[str]
) -> Iterator[tuple[InputFile, Iterator[Row]]]:
    """Yield each table with its rows. Of several sheets or files, one without any `needed` column is left out."""
    for file in data_files([path], dropped, encoding, columns=needed):
        sample, rows = fields.sampled(read_rows(replace(file, verbatim=True), dropped) or (), Dropped())
        names = {*map(plain_name, fields.column_names(sample))}
        if not sample or (needed and names and not file.named and names.isdisjoint(map(plain_name, needed))):
            dropped.leave_out(file.name, "tables without the prompt's column" if sample else "files without a table")
        else:
            yield file, rows


def arrow_table(path: str, encoding: str | None, needed: Sequence[str]) -> "pa.Table | None":
    """Return the rows of `table_rows` with their types, if they all come from Parquet or Arrow files that agree."""
    import pyarrow as pa

    files = [file for file, _ in _tables(path, encoding, Dropped(), needed)]
    if not all(arrow_rows.MARK.match(file.head) for file in files):
        return None
    tables = [arrow_rows.whole_table(file) for file in files]
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException:
        return None


def as_table_row(row: Row) -> Row:
    """Give a row that is a bare text or a list of messages the usual name of such a column."""
    if isinstance(row.values, dict):
        return row
    return Row({"messages" if fields.holds_turns(row.values) else "prompt": row.values}, row.origin)


def table_rows(path: str, encoding: str | None, dropped: Dropped, needed: Sequence[str] = ()) -> Iterator[Row]:
    """Yield the rows with their names as spelled. Blank rows stay, except for the empty lines that end a file."""
    for file, rows in _tables(path, encoding, dropped, needed):
        held: list[Row] = []
        for values, origin in map(as_table_row, rows):
            held.append(Row(values, origin))
            if any(values.values()) if file.suffix == ".sheet" else values:  # a sheet pads its empty lines
                yield from held
                held = []


def has_columns(path: str, encoding: str | None, columns: TableColumns) -> bool:
    names = map(plain_name, fields.column_names(list(islice(table_rows(path, encoding, Dropped()), 1))))
    return set(names) >= set(map(plain_name, [*columns["prompt_columns"], *as_strings(columns["answer_column"])]))


def corrected_answers(path: str, encoding: str | None, columns: TableColumns) -> str | list[str] | None:
    """Return where a table that `predict` wrote has its answers: in the model's own `columns`, or else in `prediction`.

    Any other table gives None.
    """
    if not has_columns(path, encoding, columns | {"answer_column": PREDICTION}):
        return None
    own = {*map(plain_name, as_strings(columns["answer_column"]))}
    rows = table_rows(path, encoding, Dropped())
    cells = (cell for row in rows for name, cell in row.values.items() if plain_name(name) in own)
    is_filled = has_columns(path, encoding, columns) and not all(map(is_blank, cells))
    return columns["answer_column"] if is_filled else PREDICTION


def prompt_columns(path: str, spelled: Sequence[str], asked: Sequence[str], remembered: Sequence[str]) -> Columns:
    """Return the columns that were asked for, else those that the model remembers.

    Usual names count only for a model that remembers none. A column of whole chats suits every model.
    """
    names = [plain_name(name) for name in spelled]
    as_trained = {plain_name(name): name for name in remembered}  # several columns put their names into the prompt
    wanted = [as_trained.get(plain_name(name), name) for name in asked or remembered]
    missing = [name for name in wanted if plain_name(name) not in names]
    if wanted and not missing:
        return Columns((), wanted, [_ANSWER], asked=True)
    usual = known_columns([*names, fields.ANSWER[0]])
    if usual and usual.messages and not asked:
        return Columns(usual.messages, [] if wanted else usual.prompts, [_ANSWER])
    if usual and not wanted:
        others = set(names) - {"user", "assistant", *fields.SYSTEM}
        if list(usual.prompts) != ["user"] or not others:  # Beside other columns, `user` may be who asked.
            return usual._replace(answers=[_ANSWER])
    elif not wanted and len(texts := [name for name in names if name in fields.TEXT]) == 1:
        return Columns((), texts, [_ANSWER], asked=True)
    fault = f"{path} has no column {missing[0]!r}" if missing else f"It cannot be told which column of {path} to answer"
    cure = "Name the user's turn with --prompt-column. A table needs a header row."
    raise UserError(f"{fault}. Its columns are {listed(spelled)}. {cure}")


def untrained_columns(
    path: str, spelled: Sequence[str], columns: Columns, trained: Sequence[str] | None, is_default: bool
) -> list[str]:
    """Return the columns that would join the prompt by their names, though the model trained on none of their kind.

    `trained` holds the kinds that it did train on, or None if it does not remember. Then a table that is read by the
    model's columns by default is refused, if it has such a column.
    """
    extras = {} if columns.messages else columns.extras(spelled)
    if extras and trained is None and is_default:
        flags = " ".join(f"--prompt-column {shlex.quote(name)}" for name in columns.prompts)
        raise UserError(
            f"{path} has a column {next(iter(extras))!r}, and it cannot be told whether the model trained on one. "
            f"To use it as the system turn, give {flags}. To leave it out, rename it."
        )
    untrained = [name for name, kind in extras.items() if trained is not None and kind not in trained]
    if untrained:
        log(f"Left out of the prompts, since the model trained on no such column: {listed(untrained)}")
    return untrained


def asking(row: Row, columns: Columns, extras: Iterable[str], source: SourceSettings) -> list[Message] | str:
    """Return the row's chat up to its last user turn, put together as for training, or else why it has none."""
    values: dict[str, Any] = with_plain_names(*row)
    used = {*map(plain_name, (*columns.prompts, *extras)), *columns.messages, *TOOLS}
    values, dropped = {name: cell for name, cell in values.items() if name in used}, Dropped()
    for name in columns.messages:
        if isinstance(turns := parsed_cell(values.get(name)), list) and turns and isinstance(turns[-1], dict):
            is_answered = role_of(with_plain_names(turns[-1], row.origin)) == "assistant"
            values[name] = [*turns[: -1 if is_answered else None], _UNKNOWN]
    if all(is_blank(values.get(plain_name(name))) for name in (*columns.prompts, *columns.messages, "input")):
        return "the prompt is blank"
    try:
        (chat, *_), *_ = row_chat(values | {_ANSWER: _UNKNOWN["content"]}, columns, row.origin, dropped)
    except UserError as error:
        return str(error).replace(row.origin, "the row")
    except ValueError:
        return f"it is among the {', '.join(dropped)}"
    assert isinstance(chat, list)
    system = [{"role": "system", "content": source.system.strip()}] if source.system else []
    return (system if chat[0]["role"] != "system" else []) + chat[:-1]
