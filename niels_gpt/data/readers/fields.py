"""Defines a table's row, the usual names of its fields, and how its cells are read."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from statistics import mode
from typing import Any, NamedTuple
from warnings import catch_warnings

from niels_gpt.config.settings import SourceSettings
from niels_gpt.data.records import Dropped
from niels_gpt.runtime.errors import UserError

DEFAULTS = SourceSettings()
TEXT = ("text", "content", "body", "document", "story", "article", "markdown")
MESSAGES = ("messages", "conversations", "conversation", "dialogue", "dialog", "chat", "turns")
QUESTION = ("instruction", "prompt", "question")
ANSWER = ("output", "response", "completion", "answer")
# These count only where the names above are absent: beside them, "user" may be an id and "input" is context.
OTHER_QUESTION = ("input", "query", "user", "human", "q", "questions", "prompts", "instructions", "message", "request")
OTHER_ANSWER = ("assistant", "reply", "gpt", "bot", "a", "answers", "responses")
CONTEXT = ("input", "context", "passage")
SYSTEM = ("system", "system_prompt", "system prompt", "systeminstruction", "system_instruction")
ROLE = ("role", "from", "sender", "speaker")
CONTENT = ("content", "value", "text", "parts", "message", "utterance")
MEDIA = ("images", "image", "videos", "video", "audios", "audio")
_SPEAKERS = ("system", "user", "human", "customer", "assistant", "bot", "ai", "agent")
_MAX_LITERAL_CHARS = 2**20
_SAMPLE_ROWS = 20
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,3}|[^\W\d]+")  # some scripts have no spaces


class Row(NamedTuple):
    values: Any  # if a dict, its keys are lower-case and stripped
    origin: str


def plain_name(name: Any) -> str:
    return str(name).strip().lower()


def with_plain_names(values: Any, origin: str) -> Any:
    is_plain = not isinstance(values, dict) or ((names := "".join(map(str, values))).isalpha() and names.islower())
    return values if is_plain else dict(zip(plain_names(values, origin), values.values(), strict=True))


def plain_names(names: Iterable[Any], origin: str) -> list[str]:
    plain = [str(name).strip().lower() for name in names]
    if len(set(plain)) < len(plain):
        raise UserError(f"{origin} has two fields named {mode(plain)!r}. Rename or remove one.")
    return plain


def first_of(values: Mapping[str, Any], names: Iterable[str]) -> Any:
    """Return the first of these fields that is there and not null."""
    for name in names:
        if (value := values.get(name)) is not None:
            return value
    return None


def is_message(values: Any) -> bool:
    names = set(map(plain_name, values)) if isinstance(values, dict) else set()
    if "role" in names:
        return not names.isdisjoint((*CONTENT, "tool_calls", "function_call")) and names.isdisjoint(ANSWER)
    return names >= {"from", "value"} or (bool(names & {*CONTENT}) and plain_name(first_of(values, ROLE)) in _SPEAKERS)


def holds_turns(values: Any) -> bool:
    """Tell whether a row is a message, or is or has a list of them."""
    if not isinstance(values, dict):
        return isinstance(values, list) and any(map(is_message, values))
    lists = (parsed_cell(values.get(name)) for name in (*MESSAGES, "chat_messages", "contents"))
    return is_message(values) or isinstance(values.get("mapping"), dict) or any(isinstance(it, list) for it in lists)


def has_chat(names: set[str]) -> bool:
    has_pair = names & {*QUESTION, *OTHER_QUESTION} and names & {*ANSWER, *OTHER_ANSWER}
    return bool(has_pair or names & {*MESSAGES}) or is_message(dict.fromkeys(names))


def as_text(value: Any) -> str | None:
    """Return a cell as a CSV file would hold it, or None for what is no text, such as a list."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    if isinstance(value, bytes):  # Parquet writers need not mark their strings
        return value.decode(errors="surrogateescape")
    return None if isinstance(value, list | tuple | dict | set) else str(value)


def parsed_cell(cell: Any) -> Any:
    """Parse a list or an object that a cell holds as text: as JSON, or in Python's spelling, which pandas writes."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), catch_warnings(action="ignore"):
            return ast.literal_eval(cell.strip()) if len(cell) <= _MAX_LITERAL_CHARS else cell
    return cell


def parsed_json(text: str) -> dict[str, Any] | list[Any] | None:
    """Return the JSON object or array that the text is, with 2.0 read as 2, or else None."""
    try:
        value = json.loads(text, parse_float=lambda digits: int(x) if (x := float(digits)).is_integer() else x)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def parsed_object(text: str | None) -> dict[str, Any]:
    """Return the JSON object that the text is, or else an empty one."""
    return value if isinstance(value := parsed_json(text or ""), dict) else {}


def is_blank(cell: Any) -> bool:
    text = as_text(cell)
    return not cell if text is None else not text.strip()


def as_id(cell: Any) -> str:
    return (as_text(cell) or "").strip().removesuffix(".0")  # pandas turns whole numbers with gaps into floats


def is_off(values: dict[str, Any], names: Iterable[str]) -> bool:
    """Tell whether one of these fields says false, 0 or no."""
    return any(name in values and as_id(values[name]).lower() in ("false", "0", "no") for name in names)


def sampled(rows: Iterable[Row], dropped: Dropped, size: int = _SAMPLE_ROWS) -> tuple[list[Row], Iterator[Row]]:
    """Return the first rows, by which a table is judged, and an iterator over all the rows."""
    if not (sample := list(islice(rows := iter(rows), size))):
        dropped["empty files"] += 1
    return sample, chain(sample, rows)


def column_names(sample: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in sample if isinstance(row.values, dict) for name in row.values))


def mean_words(sample: list[Row], name: str) -> float:
    cells = [as_text(row.values.get(name)) for row in sample if isinstance(row.values, dict)]
    return sum(1 if cell is None else len(_WORD.findall(cell[:1000])) for cell in cells) / len(sample)
