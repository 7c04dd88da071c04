"""Reads chats from the user's files, whether a row holds a chat, a prompt and its answer, or one message."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any

from niels_gpt.common.paths import as_strings
from niels_gpt.config.settings import SourceSettings
from niels_gpt.data.readers import fields
from niels_gpt.data.readers.chat_logs import exported_turns, is_oasst, oasst_chats, read_dialogues
from niels_gpt.data.readers.columns import (
    CURE,
    SAMPLE_ROWS,
    Columns,
    is_message_list,
    json_object,
    known_columns,
    nested_as_json,
    refuse_chat_template,
    refuse_media,
    table_columns,
    with_corrected_fields,
)
from niels_gpt.data.readers.fields import DEFAULTS, Row, as_id, as_text, first_of, is_blank, is_message, parsed_cell
from niels_gpt.data.readers.files import data_files, read_each, read_rows
from niels_gpt.data.readers.input_file import InputFile
from niels_gpt.data.readers.predictions import PREDICTION, without_apostrophes
from niels_gpt.data.readers.tool_calls import TOOLS
from niels_gpt.data.readers.turns import is_labelled_bad, make_chat, role_of
from niels_gpt.data.records import Dropped, Record, listed
from niels_gpt.runtime.errors import UserError

_CHAT_ID = re.compile(r"(conv(ersation|o)?|chat|dialog(ue)?|thread|session|ticket)[\W_]*(id|uuid|no|nr|num(ber)?)?\W*")
_NO_CHAT_ID = re.compile("parent|turn|round|exchange|time|date|author|^(user.?)?name")
_POSITION = ("turn", "turn_index", "turn_number", "message_index")
_TURN_FIELDS = (*fields.ROLE, *fields.CONTENT, "mapping", "chat_messages", "contents")
Turn = dict[str, Any]


def read_chats(paths: Sequence[str], dropped: Dropped, source: SourceSettings = DEFAULTS) -> Iterator[Record]:
    named = [*source.prompt_columns, *as_strings(source.answer_column), *as_strings(source.column)]
    return file_chats(data_files(paths, dropped, source.encoding, columns=named), dropped, source)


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
    """Yield the chats in the rows of one table."""
    sample, rows = fields.sampled(rows, dropped)
    if not sample:
        return
    longer_sample, rows = fields.sampled(rows, dropped, SAMPLE_ROWS)
    chosen, by_names = table_columns(longer_sample, source, not file or file.named), lru_cache(known_columns)
    chat_id = _chat_id_column(sample)
    if PREDICTION in (names := fields.column_names(sample)):
        if file and file.suffix == ".csv":
            rows = without_apostrophes(rows)
        rows = with_corrected_fields(rows, longer_sample)
    if file and names:
        uses = (chosen or by_names(tuple(names)) or Columns(_TURN_FIELDS)).uses() | {"chat id": [chat_id or ""]}
        dropped.note_columns(file.name, names, uses)
    if chosen and chosen.asked and not dropped.columns:
        dropped.columns = chosen.remembered()
    table = chosen or by_names(tuple(fields.column_names(sample)))
    if table and not table.messages:
        kinds = table.extras(fields.column_names(longer_sample)).values()
        dropped.extra_columns = sorted({*kinds, *(dropped.extra_columns or ())})
    for values, origin in rows if chosen else _gathered(rows, chat_id):
        values = {"messages": values} if isinstance(values, list) and any(map(is_message, values)) else values
        if isinstance(values, dict) and not chosen and isinstance(turns := exported_turns(values, origin), list):
            values = values | {"messages": turns}
        if not isinstance(values, dict) or not (columns := chosen or by_names(tuple(values))):
            dropped["rows without a chat"] += 1
        else:
            yield from row_chat(values, columns, origin, dropped)


def _chat_id_column(sample: list[Row]) -> str | None:
    """Find the column that groups messages into chats: it has a usual name, or changes only where one can begin."""
    messages, merits = [row.values for row in sample if is_message(row.values)], {}
    for name in fields.column_names(sample) if messages else ():
        openers = {as_id(values.get(name)): role_of(values) for values in messages[::-1]}
        roles = [role for value, role in openers.items() if value]
        greets = set(roles) == {"assistant"} and all(as_id(values.get(name)) for values in messages)
        is_shared = roles and (greets or "assistant" not in roles) and not _NO_CHAT_ID.search(name)
        if (is_usual := bool(_CHAT_ID.fullmatch(name))) or (is_shared and name not in _TURN_FIELDS):
            merits[name] = is_usual, "session" not in name, "user" not in name, name.endswith("id"), len(roles) > 1
    return max(merits, key=merits.__getitem__, default=None)


def _gathered(rows: Iterable[Row], chat_id: str | None) -> Iterator[Row]:
    """Join rows that are single messages into one row for each chat. A blank id is that of the row above."""
    chats: dict[str, list[Row]] = {}  # held to the end, because a log may return to a chat at any time
    current = ""
    for row in rows:
        if is_message(row.values):
            current = as_id(row.values.get(chat_id)) or current
            chats.setdefault(current, []).append(row)
        else:
            yield row
    for messages in chats.values():
        yield from _one_or_more_chats(messages)


def _one_or_more_chats(rows: list[Row]) -> Iterator[Row]:
    """Divide the messages of one id at each further system turn, and where the count of turns starts again."""
    places = [int(place) for row in rows if (place := as_id(first_of(row.values, _POSITION))[:9]).isdecimal()]
    if len(set(places)) == len(rows):
        rows, places = [row for _, row in sorted(zip(places, rows, strict=True))], []
    starts = {at for at in range(1, len(rows)) if role_of(rows[at].values) == "system" != role_of(rows[at - 1].values)}
    starts |= {at for at in range(1, len(places)) if len(places) == len(rows) and places[at] < places[at - 1]}
    for start, end in pairwise([0, *sorted(starts), len(rows)]):
        yield Row([row.values for row in rows[start:end]], rows[start].origin)


def row_chat(values: dict[str, Any], columns: Columns, origin: str, dropped: Dropped) -> Iterator[Record]:
    used = {*map(fields.plain_name, (*columns.prompts, *columns.answers))}
    others = {name: value for name, value in values.items() if name not in used}
    if not columns.asked:
        refuse_media(others, origin)
        if "completion" in columns.answers and as_id(others.get("label")) == "0":  # TRL's unpaired preferences
            cure = f"If it marks a bad answer, write true and false instead. If it is a class: {CURE}"
            raise UserError(f"{origin} has a `label` of 0 beside its `completion`. {cure}")
    if is_labelled_bad(others) or fields.is_off(others, ["weight", "train"]):
        dropped["chats with an answer labelled as bad"] += 1
        return
    yield from make_chat(_with_system(_turns(values, columns, origin), others), origin, dropped, others)


def prompt_turns(values: dict[str, Any], origin: str) -> list[Turn]:
    """Return the turns that come before the answer, for a row whose answers are in other columns."""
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
    if columns.asked and len(columns.answers) > 1:
        cells = {name: values.get(fields.plain_name(name)) for name in columns.answers}
        if all(map(_is_missing, cells.values())):
            return []
        asking = as_turns("user", _prompt(values, columns, None), origin)
        return [*asking, {"role": "assistant", "content": json_object(cells)}]
    answer = _filled_column(values, columns.answers, origin)
    # An empty list is an answer too, such as the names in a text that has none.
    answer = answer or next((name for name in columns.answers if not _is_missing(values.get(name))), None)
    for name in columns.messages:
        # Beside a pair of columns, "conversation" may be an id or a title.
        if not is_blank(values.get(name)) and (not (question and answer) or fields.holds_turns(values)):
            turns = _turn_list(values[name], name, origin)
            is_open = answer == PREDICTION and turns and role_of(turns[-1]) != "assistant"
            return turns + (_answers(values, PREDICTION, origin) if is_open else [])
    if not answer:
        return []
    history = [] if columns.asked else _turn_list(values.get("history"), "history", origin)
    asking = as_turns("user", _prompt(values, columns, question), origin)
    return history + asking + _answers(values, answer, origin)


def _prompt(values: dict[str, Any], columns: Columns, question: str | None) -> Any:
    """Return the question, then its context. Some Alpaca sets leave `instruction` empty and ask in `input`."""
    names = columns.prompts if columns.asked else [question, *fields.CONTEXT] if question else ["input"]
    cells = {name: cell for name in names if not is_blank(cell := values.get(fields.plain_name(name)))}
    if columns.asked and len(names) > 1:
        return "\n".join(f"{name}: {str(nested_as_json(cell)).strip()}" for name, cell in cells.items())
    if len(cells) < 2:
        cell = cells.get(names[0])
        return nested_as_json(cell) if columns.asked or isinstance(cell, dict) else cell
    texts = [as_text(cell) for cell in cells.values()]
    return {"cells": cells} if None in texts else "\n\n".join(str(text).strip() for text in texts)  # {} is no text


def _is_missing(cell: Any) -> bool:
    return as_text(cell) is not None and is_blank(cell)


def _answers(values: dict[str, Any], name: str, origin: str) -> list[Turn]:
    """Return the answer's turns. A list or an object becomes JSON; only `answers` holds calls or alternatives."""
    found = parsed_cell(values[name]) if name == "answers" else None
    are_named = isinstance(found, list) and found and all(isinstance(it, dict) and "name" in it for it in found)
    if are_named and not is_blank(parsed_cell(first_of(values, TOOLS))):
        return [{"role": "assistant", "tool_calls": found}]
    if (alternatives := _alternatives(found)) is None:
        return as_turns("assistant", nested_as_json(values[name]), origin)
    first, *others = alternatives or [""]
    return [{"role": "assistant", "content": first, "other answers": others}] if first else []


def _alternatives(answers: Any) -> list[str] | None:
    """Return answers that are equally right, or None if these are no such list. SQuAD keeps them under `text`."""
    if isinstance(answers, dict) and "text" in answers:
        answers = answers["text"] if isinstance(answers["text"], list) else [answers]
    if not isinstance(answers, list):
        return None
    texts = [as_text(answer.get("text", answer) if isinstance(answer, dict) else answer) for answer in answers]
    return None if None in texts else [text for text in texts if text and text.strip()]


def _filled_column(values: dict[str, Any], names: Sequence[str], origin: str) -> str | None:
    filled = [name for name in names if not is_blank(values.get(name))]
    if any(values[name] != values[filled[0]] for name in filled[1:]):
        raise UserError(f"{origin} fills the columns {listed(filled)}, and either could be meant. {CURE}")
    return filled[0] if filled else None


def _turn_list(cell: Any, name: str, origin: str) -> list[Turn]:
    """Return a cell's list of messages. In Alpaca's `history`, a pair of question and answer stands for two."""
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
    """Return the turns of a prompt or a completion, which is text or is itself a list of messages."""
    refuse_chat_template(cell, origin)
    return _turn_list(cell, role, origin) if is_message_list(cell) else [{"role": role, "content": cell}]
