"""A table whose rows are to be answered: each row as it was written, and what it asks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from niels_gpt.common.paths import as_strings
from niels_gpt.config.settings import SourceSettings
from niels_gpt.data.readers import fields
from niels_gpt.data.readers.chats import row_chat
from niels_gpt.data.readers.columns import Columns, known_columns
from niels_gpt.data.readers.fields import Row, is_blank, parsed_cell, plain_name, with_plain_names
from niels_gpt.data.readers.rows import data_files, read_rows
from niels_gpt.data.readers.tool_calls import TOOLS
from niels_gpt.data.readers.turns import role_of
from niels_gpt.data.sources.records import Dropped, TableColumns, listed
from niels_gpt.runtime.chat_format import Message
from niels_gpt.runtime.errors import UserError

_UNKNOWN = {"role": "assistant", "content": "?"}  # the readers of chats want an answer
_ANSWER = "\0"  # the column that holds it


def table_rows(path: str, encoding: str | None, dropped: Dropped, needed: Sequence[str] = ()) -> Iterator[Row]:
    """With the names as they are spelled. Blank rows stay, except for the empty lines that end a file.

    Of several sheets or files, one that has none of the `needed` columns is left out.
    """
    for file in data_files([path], dropped, encoding):
        sample, rows = fields.sampled(read_rows(replace(file, verbatim=True), dropped) or (), Dropped())
        names = {*map(plain_name, fields.column_names(sample))}
        if not sample or (needed and names and not file.named and names.isdisjoint(map(plain_name, needed))):
            dropped.leave_out(file.name, "tables without the prompt's column" if sample else "files without a table")
            continue
        held: list[Row] = []
        for values, origin in rows:
            if not isinstance(values, dict):
                values = {"messages" if fields.holds_turns(values) else "prompt": values}
            held.append(Row(values, origin))
            if any(values.values()) if file.suffix == ".sheet" else values:  # a sheet pads its empty lines
                yield from held
                held = []


def has_columns(path: str, encoding: str | None, columns: TableColumns) -> bool:
    names = map(plain_name, fields.column_names(list(islice(table_rows(path, encoding, Dropped()), 1))))
    return set(names) >= set(map(plain_name, [*columns["prompt_columns"], *as_strings(columns["answer_column"])]))


def prompt_columns(path: str, spelled: Sequence[str], asked: Sequence[str], remembered: Sequence[str]) -> Columns:
    """Those that were asked for, else those that the model trained on, else those with a usual name."""
    names = [plain_name(name) for name in spelled]
    as_trained = {plain_name(name): name for name in remembered}  # several columns put their names into the prompt
    wanted = [as_trained.get(plain_name(name), name) for name in asked or remembered]
    missing = [name for name in wanted if plain_name(name) not in names]
    if wanted and not missing:
        return Columns((), wanted, [_ANSWER], asked=True)
    if not asked and (known := known_columns([*names, fields.ANSWER[0]])) and (known.messages or not wanted[1:]):
        return known._replace(answers=[_ANSWER])
    if not wanted and (texts := [name for name in names if name in fields.TEXT]) and not texts[1:]:
        return Columns((), texts, [_ANSWER], asked=True)
    fault = f"{path} has no column {missing[0]!r}" if missing else f"It cannot be told which column of {path} to answer"
    cure = "Name the user's turn with --prompt-column. A table needs a header row."
    raise UserError(f"{fault}. Its columns are {listed(spelled)}. {cure}")


def asking(row: Row, columns: Columns, source: SourceSettings) -> list[Message] | str:
    """The row's chat up to its last user turn, put together as for training, or else why it has none."""
    values: dict[str, Any] = with_plain_names(*row)
    used = {*map(plain_name, columns.prompts), *columns.messages, *fields.CONTEXT, *fields.SYSTEM, "history", *TOOLS}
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
