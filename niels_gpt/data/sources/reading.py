"""Chooses the reader for a source."""

from collections.abc import Generator
from pathlib import Path

from niels_gpt.data.files.chats import read_chats
from niels_gpt.data.files.texts import read_texts
from niels_gpt.data.sources.kinds import Content, kind_of
from niels_gpt.data.sources.records import Dropped, Record
from niels_gpt.data.sources.stdlib import read_stdlib
from niels_gpt.settings import SourceSettings

PRIMER = Path(__file__).with_name("primer.txt")


def read_records(
    name: str, source: SourceSettings, content: Content, paths: list[Path], downloads: Path, dropped: Dropped
) -> Generator[Record]:
    kind = kind_of(name, source)
    if kind == "stdlib":
        yield from read_stdlib()
    elif content == "chat":
        yield from read_chats([PRIMER] if kind == "primer" else paths, dropped, source.column, source.languages)
    else:
        yield from read_texts(paths, dropped, source.column)
