"""The large sets of text. Each has the same documents whether it comes as rows or as plain files."""

import hashlib
from collections.abc import Iterable, Iterator

from niels_gpt.data.readers.decoding import read_text, text_chunks, text_lines, with_lf
from niels_gpt.data.readers.fields import as_text
from niels_gpt.data.readers.input_file import InputFile
from niels_gpt.data.readers.rows import Row, read_rows
from niels_gpt.data.readers.texts import as_documents, row_texts, split_documents
from niels_gpt.data.sources import gutenberg, tinystories, wikitext
from niels_gpt.data.sources.records import Dropped, Record

_OPENING_CHARS = 8000


def corpus_of_rows(kind: str, rows: Iterable[Row], column: str | None, dropped: Dropped) -> Iterator[Record]:
    column = column or (None if kind in ("hub", "fineweb_edu") else "text")
    return _cleaned(kind, row_texts(rows, dropped, column), dropped)


def corpus_of_files(kind: str, files: Iterable[InputFile], column: str | None, dropped: Dropped) -> Iterator[Record]:
    # A budget may end the reading early, and which files it reaches must not depend on their names.
    for file in sorted(files, key=_opening_hash):
        if (rows := read_rows(file, dropped)) is None:
            yield from _cleaned(kind, _plain_texts(kind, file), dropped)
        else:
            yield from corpus_of_rows(kind, rows, column, dropped)


def _cleaned(kind: str, texts: Iterable[tuple[str, str]], dropped: Dropped) -> Iterator[Record]:
    if kind == "wikitext":
        texts = wikitext.join_articles(texts)
    elif kind == "tinystories":
        texts = ((tinystories.repair_story(text), origin) for text, origin in texts)
    elif kind == "gutenberg":
        texts = ((book, origin) for text, origin in texts for book in gutenberg.extract_books(text) or [""])
    return as_documents(texts, dropped)


def _plain_texts(kind: str, file: InputFile) -> Iterable[tuple[str, str]]:
    """What the rows of this file would be on the hub."""
    if kind == "wikitext":
        return ((line, f"{file.name}, line {number}") for number, line in enumerate(text_lines(file), 1))
    if kind == "tinystories":
        stories = split_documents(text_chunks(file))
        return ((story, f"{file.name}, story {number}") for number, story in enumerate(stories, 1))
    texts = [read_text(file)] if kind == "gutenberg" else split_documents(text_chunks(file))
    return ((text, file.name) for text in texts)


def _opening_hash(file: InputFile) -> bytes:
    rows = read_rows(file, Dropped())
    texts = text_chunks(file) if rows is None else map(_longest_text, rows)
    opening = next(filter(None, texts), "")
    return hashlib.sha256(with_lf(opening)[:_OPENING_CHARS].encode(errors="replace")).digest()


def _longest_text(row: Row) -> str:
    cells = row.values.values() if isinstance(row.values, dict) else [row.values]
    return max((as_text(cell) or "" for cell in cells), key=len, default="")
