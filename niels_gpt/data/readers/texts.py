"""Reads documents from the user's files: plain text, or a column of a table."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from niels_gpt.config.settings import SourceSettings
from niels_gpt.data.readers import fields
from niels_gpt.data.readers.fields import DEFAULTS, Row
from niels_gpt.data.readers.files import data_files, read_each, read_rows
from niels_gpt.data.readers.input_file import InputFile, has_lone_surrogate, text_chunks, with_lf
from niels_gpt.data.records import MAX_DOCUMENT_CHARS, Dropped, Record, cut_into_blocks, listed
from niels_gpt.runtime.errors import UserError

_CURE = "Name a column of text with --set pretrain.sources.NAME.column=COLUMN."
_END_OF_TEXT = "<|endoftext|>"
_END_OF_TEXT_LINE = re.compile(rf"^[^\S\n]*+{re.escape(_END_OF_TEXT)}[^\S\n]*+(?:\n|\Z)", re.MULTILINE)
_MAX_MARKER_LINE = 100
_MIN_WORDS = 3  # in the cells of a table that was not named, and whose columns have no usual name


def read_texts(paths: Sequence[str], dropped: Dropped, source: SourceSettings = DEFAULTS) -> Iterator[Record]:
    """Yield a document for each plain file or row, unless `split_documents` divides it."""

    def read(file: InputFile) -> Iterator[Record]:
        if (rows := read_rows(file, dropped)) is None:
            return _blocks(text_chunks(file), file.name, dropped)
        return as_documents(row_texts(rows, dropped, source.column, file), dropped)

    files = data_files(paths, dropped, source.encoding, columns=[source.column] if source.column else [], prose=True)
    return read_each(files, read, dropped)


def row_texts(
    rows: Iterable[Row], dropped: Dropped, column: str | None = None, file: InputFile | None = None
) -> Iterator[tuple[str, str]]:
    """Yield the text and the origin of each row of one table."""
    sample, rows = fields.sampled(rows, dropped)
    names = fields.column_names(sample)
    column = _text_column(sample, names, column, not file or file.named) if names else "text"
    if file and names:
        dropped.note_columns(file.name, names, {"text": [column]})
    for values, origin in rows:
        if isinstance(values, dict) and column not in values:
            dropped[f"rows without the field {column!r}"] += 1
        elif (text := fields.as_text(values[column] if isinstance(values, dict) else values)) is not None:
            yield with_lf(text), origin
        else:
            raise UserError(f"{origin} holds a list or an object where text belongs. Give chats with --chat. {_CURE}")


def as_documents(texts: Iterable[tuple[str, str]], dropped: Dropped) -> Iterator[Record]:
    """Turn texts and their origins into records, cutting long ones and dropping blank or broken ones."""
    for text, origin in texts:
        if has_lone_surrogate(text):
            dropped["documents with broken Unicode"] += 1
        elif len(text) > MAX_DOCUMENT_CHARS or not text or text.isspace() or _END_OF_TEXT in text:
            yield from _blocks([text or " "], origin, dropped)
        else:
            yield Record(text, origin)


def split_documents(chunks: Iterable[str]) -> Iterator[str]:
    """Split a text at its `<|endoftext|>` lines, which are dropped, and cut very long documents into blocks."""

    def numbered_parts() -> Iterator[tuple[int, str]]:
        document = 0
        for block in _with_whole_markers(chunks):
            parts = _END_OF_TEXT_LINE.split(block) if _END_OF_TEXT in block else [block]
            yield from enumerate(parts, document)
            document += len(parts) - 1

    for _, parts in groupby(numbered_parts(), key=lambda numbered: numbered[0]):
        yield from cut_into_blocks(part for _, part in parts)


def _with_whole_markers(chunks: Iterable[str]) -> Iterator[str]:
    """Move the unfinished line at the end of each chunk to the next, as far as it could be a marker."""
    rest = ""
    for chunk in chunks:
        text = rest + chunk
        end = max(text.rfind("\n") + 1, len(text) - _MAX_MARKER_LINE)
        yield text[:end]
        rest = text[end:]
    yield rest


def _blocks(chunks: Iterable[str], origin: str, dropped: Dropped) -> Iterator[Record]:
    number = 0
    for number, block in enumerate(split_documents(chunks), 1):
        if block.isspace():
            dropped["blank documents"] += 1
        else:
            yield Record(block, origin if number == 1 else f"{origin}, block {number}")
    if not number:
        dropped.leave_out(origin, "empty files")


def _text_column(sample: list[Row], names: list[str], asked: str | None, named: bool) -> str:
    values, origin = sample[0]
    if asked and fields.plain_name(asked) not in names:
        raise UserError(f"{origin} has no column {asked!r}. Set `column` to one of: {listed(names)}.")
    if asked or ("text" in names and "role" not in names):
        return fields.plain_name(asked or "text")
    if {"title", "children"} <= set(names):
        raise UserError(f"{origin} is a page of Roam, not a document. Give the export with --notes.")
    if fields.has_chat(set(names)) or fields.holds_turns(values):
        raise UserError(f"{origin} holds a chat (its columns: {listed(names)}). Give the file with --chat. {_CURE}")
    worded = [name for name in names if fields.mean_words(sample, name)]
    usual = [name for name in worded if name in fields.TEXT]
    # A name that is a phrase or a number is rather the first row of a table without a header.
    found = [name for name in usual or worded if name.isidentifier() and not any(map(str.isdigit, names))]
    if found and len(usual or worded) == 1 and (usual or named or fields.mean_words(sample, found[0]) >= _MIN_WORDS):
        return found[0]
    raise UserError(f"{origin}: cannot tell which of {listed(names)} is the text. {_CURE} A table needs a header row.")
