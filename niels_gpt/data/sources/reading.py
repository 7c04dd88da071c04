"""Joins each kind of source to its reader, from the hub or from this machine."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

from niels_gpt.config.settings import SourceSettings
from niels_gpt.config.stages import STAGES, Content
from niels_gpt.data.readers.chats import file_chats, read_chats, row_chats
from niels_gpt.data.readers.fields import sampled
from niels_gpt.data.readers.input_file import InputFile
from niels_gpt.data.readers.oasst import is_oasst, oasst_chats
from niels_gpt.data.readers.preferences import file_pairs, row_pairs
from niels_gpt.data.readers.rows import data_files, read_tables
from niels_gpt.data.readers.texts import read_texts
from niels_gpt.data.sources.corpora import corpus_of_files, corpus_of_rows
from niels_gpt.data.sources.hub import HubSplit, download_parts
from niels_gpt.data.sources.kinds import KINDS, kind_of
from niels_gpt.data.sources.notes import read_notes
from niels_gpt.data.sources.records import Dropped, Record
from niels_gpt.data.sources.stdlib import read_stdlib

PRIMER = Path(__file__).with_name("primer.txt")
_ABOUT_THE_DATA = {"readme", "license", "licence", "manifest"}
_HELD_OUT_SPLITS = {"test", "testing", "val", "valid", "validation", "dev", "eval", "heldout"}


def read_records(
    name: str, source: SourceSettings, content: Content, downloads: Path, dropped: Dropped
) -> Generator[Record, None, None]:
    kind = kind_of(name, source)
    if kind == "stdlib":
        yield from read_stdlib()
    elif kind == "primer":
        yield from read_chats([str(PRIMER)], dropped)
    elif kind == "notes":
        yield from read_notes(source, dropped)
    elif not source.path:
        yield from _from_hub(name, source, content, downloads, dropped)
    elif content == "preferences":
        files = data_files(source.path, dropped, source.encoding) if kind == "files" else _local_copy(source, dropped)
        yield from file_pairs(files, dropped)
    elif kind == "files":
        yield from (read_chats if content == "chat" else read_texts)(source.path, dropped, source)
    elif content == "chat":
        yield from file_chats(_local_copy(source, dropped), dropped, source)
    else:
        yield from corpus_of_files(kind, _local_copy(source, dropped, prose=True), source.column, dropped)


def _local_copy(source: SourceSettings, dropped: Dropped, prose: bool = False) -> Iterator[InputFile]:
    """The files of a data set that are for training, as on the hub. A file that the user named is always read."""
    files = list(data_files(source.path, dropped, source.encoding, prose=prose))
    words = [set(re.findall("[a-z]+", str(file.relative).lower())) for file in files]
    has_train_split = any("train" in found for found in words)
    for file, found in zip(files, words, strict=True):
        if not file.named and file.relative.stem.lower() in _ABOUT_THE_DATA:
            dropped.leave_out(file.name, "data set metadata files")
        elif not file.named and has_train_split and found & _HELD_OUT_SPLITS and "train" not in found:
            dropped.leave_out(file.name, "files of test and validation splits")
        else:
            yield file


def _from_hub(
    name: str, source: SourceSettings, content: Content, downloads: Path, dropped: Dropped
) -> Iterator[Record]:
    kind = kind_of(name, source)
    usual = KINDS[kind]
    dataset = source.id or usual.id
    assert dataset, "check_source asks for a path or an id"
    config = source.config or (usual.config if dataset == usual.id else None)
    split = HubSplit(dataset, config, source.split or "train", source.revision)
    stage = next(stage.name for stage in STAGES.values() if stage.content == content)
    cure = f"To read a local copy instead: --set {stage}.sources.{name}.path=PATH"
    with closing(download_parts(split, downloads, cure)) as parts:
        rows = (row for part in parts for row in read_tables([str(part)], dropped))
        if content == "text":
            yield from corpus_of_rows(kind, rows, source.column, dropped)
            return
        if content == "preferences":
            yield from row_pairs(rows, dropped)
            return
        sample, all_rows = sampled(rows, Dropped())
        if sample and source.column is None and is_oasst(sample[0].values):
            yield from oasst_chats(all_rows, source.languages, dropped)
        else:
            yield from row_chats(all_rows, dropped, source)
