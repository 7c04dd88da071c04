"""Streams the rows of JSON and JSON Lines, with the standard parser: others refuse the NaN that pandas writes."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from niels_gpt.data.readers import fields
from niels_gpt.data.readers.fields import Row, with_plain_names
from niels_gpt.data.readers.input_file import MAX_ROW_CHARS, InputFile, text_chunks
from niels_gpt.runtime.errors import UserError

SUFFIXES = {".json", ".jsonl", ".ndjson"}
_WRAPPERS = {"data", "rows", "records", "items", "examples", "texts", "documents"}
_ROW_FIELDS = {*fields.TEXT, *fields.QUESTION, *fields.ANSWER, "mapping"}
_GAP = re.compile(r"[ \t\n,\ufeff\x1a]*")  # with the byte order marks and end marks of files that were joined
_OPENING = re.compile(r'\s*(\[\s*){0,2}\{\s*"|\s*\[\s*"')
_LONGEST_TOKEN = 32  # a number, a word or an escape this near the buffer's end may go on in the next chunk


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        fields.plain_names((name for name, _ in pairs), "an object")
    return values


_decode = json.JSONDecoder(object_pairs_hook=_unique_keys).raw_decode


def _may_go_on(error: Exception) -> bool:
    is_at_end = isinstance(error, json.JSONDecodeError) and error.pos > len(error.doc) - _LONGEST_TOKEN
    return is_at_end or str(error).startswith("Unterminated string")


def _after_first_value(head: str) -> str | None:
    """Return what follows the first value: "" if it may go on beyond `head`, and None if it is not JSON."""
    try:
        return head[json.JSONDecoder().raw_decode(head)[1] :].strip("\x1a \t\n")
    except (ValueError, RecursionError) as error:
        return "" if _may_go_on(error) and len(head) > 2**13 else None


def looks_like_json(head: str) -> bool:
    """Tell whether a file that begins with `head` is JSON, and not prose that opens with a bracket."""
    rest = _after_first_value(head.lstrip()) if _OPENING.match(head) else None
    return rest is not None and (not rest or bool(_OPENING.match(rest)))


def json_rows(file: InputFile) -> Iterator[Row]:
    """Yield the items of an array, the values of JSON Lines, or the rows in a lone object."""
    head = "".join(islice(text_chunks(file), 2)).lstrip()
    is_array = head.startswith("[") and not _after_first_value(head)
    rows = _values(file, is_array)
    first = list(islice(rows, 2))
    yield from _unwrapped(first[0], file) if len(first) == 1 and not is_array else chain(first, rows)


def _values(file: InputFile, in_array: bool) -> Iterator[Row]:
    """Yield one value after another, holding little more than that value in memory."""
    chunks, ended = text_chunks(file), False
    text, at, counted, line, number, bracket = "", 0, 0, 1, 0, "[" * in_array
    while True:
        at = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if bracket and text.startswith(bracket, at):
            at, bracket = at + 1, "]" * (bracket == "[")
            continue
        if ended and at == len(text) and not bracket:
            return
        origin = f"{file.name}, line {line}" + f", row {number + 1}" * bool(bracket)  # an array may be on one line
        try:
            values, end = _decode(text, at)
        except (ValueError, RecursionError) as error:
            if ended or not _may_go_on(error):
                cause = "the file ends inside an array" if at == len(text) else getattr(error, "msg", error)
                line += text.count("\n", at, getattr(error, "pos", at))
                raise UserError(f"{origin} is not valid JSON: {cause} (line {line}). Mend or remove it.") from None
        else:
            if ended or end <= len(text) - _LONGEST_TOKEN:
                yield Row(values if file.verbatim else with_plain_names(values, origin), origin)
                at, number = end, number + 1
                continue
        if len(text) - at > MAX_ROW_CHARS:
            raise UserError(f"{origin} begins a value of more than {MAX_ROW_CHARS:,} characters. Save as JSON Lines.")
        more = "".join(islice(chunks, 1 + (len(text) - at) // 2**22))  # a long value is parsed only a few times
        text, at, counted, ended = text[at:] + more, 0, 0, not more


def _unwrapped(row: Row, file: InputFile) -> list[Row]:
    """Return the rows of a wrapper such as {"data": [...]} or of a table saved by column, or else the object."""
    values = row.values if isinstance(row.values, dict) else {}
    lists = {name: items for name, items in values.items() if isinstance(items, list)}
    tables = [items for name, items in lists.items() if name in _WRAPPERS or _is_nested(items[:1])]
    is_row = any(isinstance(values.get(name), str | dict) for name in _ROW_FIELDS)
    is_row |= isinstance(values.get("input") or values.get("query"), str) and fields.has_chat(set(values))
    # By column is {"text": [...]}, or {"text": {"0": ...}} as pandas saves it.
    columns = [list(c.values()) for c in values.values() if isinstance(c, dict) and all(map(str.isdigit, c))]
    columns = columns or [items for items in lists.values() if not _is_nested(items)]
    if (is_row or not tables) and len(columns) == len(values) and len(set(map(len, columns))) == 1 and columns[0]:
        tables = [[dict(zip(values, cells, strict=True)) for cells in zip(*columns, strict=True)]]
    elif is_row or len(tables) != 1 or any(map(fields.is_message, tables[0][:1])):
        return [row]
    rows = (Row(item, f"{file.name}, row {number}") for number, item in enumerate(tables[0], 1))
    return [row if file.verbatim else Row(with_plain_names(*row), row.origin) for row in rows]


def _is_nested(items: list[Any]) -> bool:
    return any(isinstance(item, dict | list) for item in items)
