"""Reads preference pairs: a prompt with a chosen and a rejected answer."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from niels_gpt.data.readers import fields
from niels_gpt.data.readers.chats import as_turns, prompt_turns
from niels_gpt.data.readers.columns import is_message_list, nested_as_json, refuse_media
from niels_gpt.data.readers.fields import Row, as_text, first_of, is_blank, is_message, parsed_cell
from niels_gpt.data.readers.files import read_each, read_rows
from niels_gpt.data.readers.input_file import InputFile
from niels_gpt.data.readers.turns import make_chat, role_of
from niels_gpt.data.records import Dropped, Record, listed
from niels_gpt.runtime.errors import UserError

CHOSEN = ("chosen", "chosen_response", "response_chosen", "preferred_output")
REJECTED = ("rejected", "rejected_response", "response_rejected", "non_preferred_output")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # whole chats as text, as in Anthropic's HH-RLHF
CURE = "Preference pairs need a table or JSON with `chosen` and `rejected`, and a `prompt` unless both are whole chats."


def file_pairs(files: Iterable[InputFile], dropped: Dropped) -> Iterator[Record]:
    def read(file: InputFile) -> Iterator[Record]:
        if (rows := read_rows(file, dropped)) is None:
            raise UserError(f"{file.name} is plain text. {CURE}")
        return row_pairs(rows, dropped)

    return read_each(files, read, dropped)


def row_pairs(rows: Iterable[Row], dropped: Dropped) -> Iterator[Record]:
    sample, rows = fields.sampled(rows, dropped)
    names = fields.column_names(sample)
    if sample and ({*names}.isdisjoint(CHOSEN) or {*names}.isdisjoint(REJECTED)):
        raise UserError(f"{sample[0].origin} has the columns {listed(names)}. {CURE}")
    for values, origin in rows:
        answers = [first_of(values, side) for side in (CHOSEN, REJECTED)] if isinstance(values, dict) else [None]
        if any(map(is_blank, answers)):
            dropped["rows without both answers"] += 1
        else:
            yield from _pair(values, answers, origin, dropped)


def _pair(values: dict[str, Any], answers: list[Any], origin: str, dropped: Dropped) -> Iterator[Record]:
    if isinstance(request := values.get("input"), dict):  # OpenAI's form
        values = values | {"input": None} | fields.with_plain_names(request, origin)
    refuse_media(values, origin)
    prompt, chats = prompt_turns(values, origin), list[Any]()
    if len(prompt) == 1 and (said := _transcript(prompt[0].get("content"))):
        prompt = said
    sides, beginning = [_turns(answer, origin) for answer in answers], ""
    while prompt and role_of(prompt[-1]) == "assistant":
        beginning = _text_of(prompt.pop()) + beginning
    # `messages` may hold the whole chosen chat, and so may a prompt that repeats one of the answers.
    is_whole = any(is_message_list(parsed_cell(values.get(name))) for name in fields.MESSAGES)
    if is_whole or beginning.strip() in (_text_of(turns[0]).strip() for turns in sides):
        beginning = ""
    for turns in sides:
        if turns and role_of(turns[0]) != "assistant":  # a whole chat, whose prompt the row may hold again
            turns = [turn for turn in prompt[:1] if role_of(turn) == "system" != role_of(turns[0])] + turns
        elif beginning:  # as in TRL, both answers go on from it
            turns = [*prompt, turns[0] | {"content": beginning + _text_of(turns[0])}, *turns[1:]]
        else:
            turns = prompt + turns
        if not (record := next(make_chat(turns, origin, dropped, values, rejected=bool(chats)), None)):
            return
        chats.append(record.content)
    (*asked, chosen), (*asked_too, rejected) = chats
    if asked != asked_too:
        dropped["pairs whose answers do not follow the same prompt"] += 1
    elif chosen == rejected:
        dropped["pairs of identical answers"] += 1
    else:
        yield Record([*asked, chosen | {"rejected": rejected}], origin)


def _turns(answer: Any, origin: str) -> list[dict[str, Any]]:
    """Return the turns of an answer that is text, a message, or a list of messages."""
    parsed = parsed_cell(answer)
    parsed = [parsed] if is_message(parsed) else parsed
    if is_message_list(parsed):
        return as_turns("assistant", parsed, origin)
    return _transcript(answer) or as_turns("assistant", nested_as_json(answer), origin)


def _text_of(turn: dict[str, Any]) -> str:
    """Return a turn's text with the white space around it, which joins a begun answer to its end."""
    content = first_of(turn, fields.CONTENT)
    parts = content if isinstance(content, list) else [content]
    return "".join(as_text(first_of(part, fields.CONTENT) if isinstance(part, dict) else part) or "" for part in parts)


def _transcript(cell: Any) -> list[dict[str, Any]]:
    before, *said = _SPEAKER.split(cell) if isinstance(cell, str) else [""]
    turns = [{"role": role, "content": text} for role, text in zip(said[::2], said[1::2], strict=True)]
    return turns if said[:1] == ["Human"] and not before else []
