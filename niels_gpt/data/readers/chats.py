"""Chats from people's own files."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, islice, pairwise
from typing import Any

from niels_gpt.config.settings import SourceSettings
from niels_gpt.data.readers import fields
from niels_gpt.data.readers.columns import CURE, Columns, known_columns, table_columns
from niels_gpt.data.readers.dialogues import read_dialogues
from niels_gpt.data.readers.exports import exported_turns
from niels_gpt.data.readers.fields import DEFAULTS, as_id, as_text, first_of, is_blank, is_message, parsed_cell
from niels_gpt.data.readers.input_file import InputFile
from niels_gpt.data.readers.oasst import is_oasst, oasst_chats
from niels_gpt.data.readers.rows import Row, data_files, read_each, read_rows
from niels_gpt.data.readers.turns import is_labelled_bad, make_chat, role_of
from niels_gpt.data.sources.records import Dropped, Record, listed
from niels_gpt.runtime.errors import UserError

_CHAT_ID = re.compile(r"(conv(ersation|o)?|chat|dialog(ue)?|thread|session|ticket)[\W_]*(id|uuid|no|nr|num(ber)?)?\W*")
_NO_CHAT_ID = re.compile("parent|turn|round|exchange|time|date|author|^(user.?)?name")
_POSITION = ("turn", "turn_index", "turn_number", "message_index")
_TURN_FIELDS = (*fields.ROLE, *fields.CONTENT, "mapping", "chat_messages", "contents")
Turn = dict[str, Any]


def read_chats(paths: Sequence[str], dropped: Dropped, source: SourceSettings = DEFAULTS) -> Iterator[Record]:
    return file_chats(data_files(paths, dropped, source.encoding), dropped, source)


def file_chats(files: Iterable[InputFile], dropped: Dropped, source: SourceSettings) -> Iterator[Record]:
    trees = []  # read last, because a tree may span files

    def read(file: InputFile) -> Iterator[Record]:
        if (rows := read_rows(file, Dropped())) is None:
            yield from read_dialogues(file, dropped)
        elif source.column is None and any(is_oasst(row.values) for row in islice(rows, 1)):
            trees.append(file)
        else:
            yield from row_chats(read_rows(file, dropped) or (), dropped, source, file)

    yield from read_each(files, read, dropped)
    yield from oasst_chats((row for file in trees for row in read_rows(file, dropped) or ()), source.languages, dropped)


def row_chats(
    rows: Iterable[Row], dropped: Dropped, source: SourceSettings = DEFAULTS, file: InputFile | None = None
) -> Iterator[Record]:
    """The chats in the rows of one table."""
    sample, rows = fields.sampled(rows, dropped)
    if not sample:
        return
    chosen, by_names = table_columns(sample, source, not file or file.named), lru_cache(known_columns)
    chat_id = _chat_id_column(sample)
    if file and (names := fields.column_names(sample)):
        uses = (chosen or by_names(tuple(names)) or Columns(_TURN_FIELDS)).uses() | {"chat id": [chat_id or ""]}
        dropped.note_columns(file.name, names, uses)
    if chosen and chosen.asked and not dropped.columns:
        dropped.columns = {"prompt_columns": [*chosen.prompts], "answer_column": chosen.answers[0]}
    for values, origin in rows if chosen else _gathered(rows, sample, chat_id):
        values = {"messages": values} if isinstance(values, list) and any(map(is_message, values)) else values
        if isinstance(values, dict) and not chosen and isinstance(turns := exported_turns(values, origin), list):
            values = values | {"messages": turns}
        if not isinstance(values, dict) or not (columns := chosen or by_names(tuple(values))):
            dropped["rows without a chat"] += 1
        else:
            yield from row_chat(values, columns, origin, dropped)


def _chat_id_column(sample: list[Row]) -> str | None:
    """Of rows that are single messages: it has a usual name, or it changes only where a chat can begin."""
    messages, merits = [row.values for row in sample if is_message(row.values)], {}
    for name in fields.column_names(sample) if messages else ():
        openers = {as_id(values.get(name)): role_of(values) for values in messages[::-1]}
        roles = [role for value, role in openers.items() if value]
        greets = set(roles) == {"assistant"} and all(as_id(values.get(name)) for values in messages)
        is_shared = roles and (greets or "assistant" not in roles) and not _NO_CHAT_ID.search(name)
        if (is_usual := bool(_CHAT_ID.fullmatch(name))) or (is_shared and name not in _TURN_FIELDS):
            merits[name] = is_usual, "session" not in name, "user" not in name, name.endswith("id"), len(roles) > 1
    return max(merits, key=merits.__getitem__, default=None)


def _gathered(rows: Iterable[Row], sample: list[Row], chat_id: str | None) -> Iterator[Row]:
    """Rows that are single messages become one row for each chat. A blank id is that of the row above."""
    current = ""

    def key(row: Row) -> str | None:
        nonlocal current
        return (current := as_id(row.values.get(chat_id)) or current) if is_message(row.values) else None

    runs = [chat for chat, _ in groupby(sample, key) if chat]
    rows = sorted(rows, key=lambda row: key(row) or "") if len(set(runs)) < len(runs) else rows  # chats interleave
    for chat, group in groupby(rows, key):
        yield from group if chat is None else _one_or_more_chats(list(group))  # noqa: B031 - only one is used


def _one_or_more_chats(rows: list[Row]) -> Iterator[Row]:
    """Messages of one id. A further system turn begins another chat, and so does a count of turns that starts again."""
    places = [int(place) for row in rows if (place := as_id(first_of(row.values, _POSITION))[:9]).isdecimal()]
    if len(set(places)) == len(rows):
        rows, places = [row for _, row in sorted(zip(places, rows, strict=True))], []
    starts = {at for at in range(1, len(rows)) if role_of(rows[at].values) == "system" != role_of(rows[at - 1].values)}
    starts |= {at for at in range(1, len(places)) if len(places) == len(rows) and places[at] < places[at - 1]}
    for start, end in pairwise([0, *sorted(starts), len(rows)]):
        yield Row([row.values for row in rows[start:end]], rows[start].origin)


def row_chat(values: dict[str, Any], columns: Columns, origin: str, dropped: Dropped) -> Iterator[Record]:
    used = (*columns.answers, *map(fields.plain_name, columns.prompts))
    others = {name: value for name, value in values.items() if name not in used}
    if is_labelled_bad(others) or fields.is_off(others, ["weight", "train"]):
        dropped["chats with an answer labelled as bad"] += 1
        return
    yield from make_chat(_with_system(_turns(values, columns, origin), others), origin, dropped, others)


def prompt_turns(values: dict[str, Any], origin: str) -> list[Turn]:
    """Of a row whose answers are in other columns."""
    for name in (*fields.MESSAGES, "prompt"):
        if isinstance(cell := parsed_cell(values.get(name)), list) and cell and all(map(is_message, cell)):
            return _with_system(_turn_list(cell, name, origin), values)
    question = _filled_column(values, fields.QUESTION, origin) or _filled_column(values, fields.OTHER_QUESTION, origin)
    asking = as_turns("user", _prompt(values, Columns(), question), origin)
    return _with_system(_turn_list(values.get("history"), "history", origin) + asking, values)


def _with_system(turns: list[Turn], values: dict[str, Any]) -> list[Turn]:
    if is_blank(system := first_of(values, fields.SYSTEM)) or (turns and role_of(turns[0]) == "system"):
        return turns
    return [{"role": "system", "content": system.get("parts") if isinstance(system, dict) else system}, *turns]


def _turns(values: dict[str, Any], columns: Columns, origin: str) -> list[Turn]:
    question = None if columns.asked else _filled_column(values, columns.prompts, origin)
    answer = _filled_column(values, columns.answers, origin)
    for name in columns.messages:
        # Beside a pair of columns, "conversation" may be an id or a title.
        if not is_blank(values.get(name)) and (not (question and answer) or fields.holds_turns(values)):
            return _turn_list(values[name], name, origin)
    if not answer:
        return []
    history = [] if columns.asked else _turn_list(values.get("history"), "history", origin)
    asking = as_turns("user", _prompt(values, columns, question), origin)
    return history + asking + _answers(values[answer], answer, origin)


def _prompt(values: dict[str, Any], columns: Columns, question: str | None) -> Any:
    """The question, then its context. Some Alpaca sets leave `instruction` empty and ask in `input`."""
    names = columns.prompts if columns.asked else [question, *fields.CONTEXT] if question else ["input"]
    cells = {name: cell for name in names if not is_blank(cell := values.get(fields.plain_name(name)))}
    if columns.asked and len(names) > 1:
        return "\n".join(f"{name}: {str(_written(cell)).strip()}" for name, cell in cells.items())
    if len(cells) < 2:
        return _written(cells.get(names[0])) if columns.asked else cells.get(names[0])
    texts = [as_text(cell) for cell in cells.values()]
    return {"cells": cells} if None in texts else "\n\n".join(str(text).strip() for text in texts)  # {} is no text


def _written(cell: Any) -> Any:
    """A list or an object in a column that was asked for is meant as JSON."""
    is_nested = as_text(cell) is None and not fields.holds_turns(cell)
    return json.dumps(cell, ensure_ascii=False, default=str) if is_nested else cell


def _answers(cell: Any, name: str, origin: str) -> list[Turn]:
    """A list of answers holds alternatives, of which the first is trained. SQuAD keeps it under `text`."""
    is_usual, found = name in fields.ANSWER + fields.OTHER_ANSWER, parsed_cell(cell) if name.endswith("s") else cell
    found = found.get("text") if isinstance(found, dict) else found
    if name.endswith("s") and isinstance(found, list):
        found = [answer.get("text", answer) if isinstance(answer, dict) else answer for answer in found]
    if not (is_usual and isinstance(found, list)) or None in map(as_text, found):
        return as_turns("assistant", cell if is_usual else _written(cell), origin)
    first, *others = [as_text(answer) for answer in found if not is_blank(answer)] or [""]
    return [{"role": "assistant", "content": first, "other answers": others}]


def _filled_column(values: dict[str, Any], names: Sequence[str], origin: str) -> str | None:
    filled = [name for name in names if not is_blank(values.get(name))]
    if any(values[name] != values[filled[0]] for name in filled[1:]):
        raise UserError(f"{origin} fills the columns {listed(filled)}, and either could be meant. {CURE}")
    return filled[0] if filled else None


def _turn_list(cell: Any, name: str, origin: str) -> list[Turn]:
    """Alpaca's `history` has a pair of question and answer where others have two messages."""
    items, turns = [] if is_blank(cell) else parsed_cell(cell), []
    for item in map(parsed_cell, items if isinstance(items, list) else [None]):
        if isinstance(item, dict):
            turns.append(fields.with_plain_names(item, origin))
        elif isinstance(item, list | tuple) and len(item) == 2 and name == "history":
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            raise UserError(f'{origin}: {name!r} is not a list of messages like {{"role": "user", "content": "Hi"}}.')
    return turns


def as_turns(role: str, cell: Any, origin: str) -> list[Turn]:
    """A prompt or a completion is text, or a list of messages itself."""
    is_list = isinstance(cell, list) and all(map(is_message, cell))
    return _turn_list(cell, role, origin) if is_list else [{"role": role, "content": cell}]
