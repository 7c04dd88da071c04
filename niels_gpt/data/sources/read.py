"""Reads a source of any kind, from the hub or from this machine, as a stream of records."""

import hashlib
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path

from niels_gpt.config.settings import Settings, SourceSettings
from niels_gpt.config.stages import STAGES, Content, StageName
from niels_gpt.data.readers.chat_logs import is_oasst, oasst_chats
from niels_gpt.data.readers.chats import file_chats, read_chats, row_chats
from niels_gpt.data.readers.fields import Row, as_text, sampled
from niels_gpt.data.readers.files import data_files, read_rows, read_tables
from niels_gpt.data.readers.input_file import InputFile, read_text, text_chunks, text_lines, with_lf
from niels_gpt.data.readers.preferences import file_pairs, row_pairs
from niels_gpt.data.readers.reward_prompts import file_prompts, row_prompts
from niels_gpt.data.readers.texts import as_documents, read_texts, row_texts, split_documents
from niels_gpt.data.records import Dropped, Record, describe
from niels_gpt.data.sources import BYTES_PER_TOKEN, KINDS, gutenberg, kind_of, wikitext
from niels_gpt.data.sources.hub import HubSplit, download_parts
from niels_gpt.data.sources.notes import read_notes
from niels_gpt.data.sources.stdlib import read_stdlib
from niels_gpt.runtime.errors import UserError

PRIMER = Path(__file__).with_name("primer.txt")
_ABOUT_THE_DATA = {"readme", "license", "licence", "manifest"}
_HELD_OUT_SPLITS = {"test", "testing", "val", "valid", "validation", "dev", "eval", "heldout"}
_OPENING_CHARS = 8000
# TinyStories has UTF-8 that was once read as Windows-1252, which may have lost the closing quote's last byte.
_MISREAD = {mark.encode().decode("cp1252"): mark for mark in "“‘’–—…é"} | {"â€\x9d": "”", "â€": "”"}


def read_source(
    name: str, source: SourceSettings, content: Content, downloads: Path, dropped: Dropped, section: str = "sources"
) -> Generator[Record, None, None]:
    """Yield the source's records, up to the one that reaches `max_tokens`.

    What the hub sends is kept under `downloads`. `section` is the list in the settings that holds the source.
    """
    size, system = 0, (source.system or "").strip()
    setting = ".sources.NAME.", f".{section}.{name}."  # The readers suggest settings without knowing their source.
    try:
        with closing(_records(kind_of(name, source), source, content, downloads, dropped)) as records:
            for record in records:
                if system and isinstance(record.content, list) and record.content[0]["role"] != "system":
                    record.content.insert(0, {"role": "system", "content": system})
                yield record
                if source.max_tokens and (size := size + record.utf8_size()) >= source.max_tokens * BYTES_PER_TOKEN:
                    return
    except UserError as error:
        raise UserError(str(error).replace(*setting)) from None
    finally:
        dropped.files |= {reason: [file.replace(*setting) for file in files] for reason, files in dropped.files.items()}


def read_stage_source(
    settings: Settings, stage: StageName, name: str, source: SourceSettings, dropped: Dropped
) -> Generator[Record, None, None]:
    """Yield the records of one of a stage's sources, and refuse a source that has none."""
    section = "val_sources" if name in settings.stage(stage).val_sources else "sources"
    records = read_source(name, source, STAGES[stage].content, settings.data_folder / "downloads", dropped, section)
    with closing(records):
        if (first := next(records, None)) is None:
            raise UserError(f"Nothing in source {name} can be used ({describe(dropped)}). Check its path and format.")
        yield first
        yield from records


def _records(
    kind: str, source: SourceSettings, content: Content, downloads: Path, dropped: Dropped
) -> Generator[Record, None, None]:
    if kind == "stdlib":
        yield from read_stdlib()
    elif kind == "primer":
        yield from read_chats([str(PRIMER)], dropped)
    elif kind == "notes":
        yield from read_notes(source, dropped)
    elif not source.path:
        yield from _from_hub(kind, source, content, downloads, dropped)
    elif content in ("preferences", "prompts"):
        files = data_files(source.path, dropped, source.encoding) if kind == "files" else _local_copy(source, dropped)
        yield from file_pairs(files, dropped) if content == "preferences" else file_prompts(files, dropped, source)
    elif kind == "files":
        yield from (read_chats if content == "chat" else read_texts)(source.path, dropped, source)
    elif content == "chat":
        yield from file_chats(_local_copy(source, dropped), dropped, source)
    else:
        yield from _documents_of_files(kind, _local_copy(source, dropped, prose=True), source.column, dropped)


def _local_copy(source: SourceSettings, dropped: Dropped, prose: bool = False) -> Iterator[InputFile]:
    """Yield the training files of a copy of a hub data set. A file that the user named is always read."""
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
    kind: str, source: SourceSettings, content: Content, downloads: Path, dropped: Dropped
) -> Iterator[Record]:
    usual = KINDS[kind]
    dataset = source.id or usual.id
    assert dataset, "check_source asks for a path or an id"
    config = source.config or (usual.config if dataset == usual.id else None)
    split = HubSplit(dataset, config, source.split or "train", source.revision)
    stage = next(stage.name for stage in STAGES.values() if stage.content == content)
    cure = f"To read a local copy instead: --set {stage}.sources.NAME.path=PATH"
    with closing(download_parts(split, downloads, cure)) as parts:
        rows = (row for part in parts for row in read_tables([str(part)], dropped))
        if content == "text":
            yield from _documents_of_rows(kind, rows, source.column, dropped)
            return
        if content != "chat":
            yield from row_pairs(rows, dropped) if content == "preferences" else row_prompts(rows, dropped, source)
            return
        sample, all_rows = sampled(rows, Dropped())
        if sample and source.column is None and is_oasst(sample[0].values):
            yield from oasst_chats(all_rows, source.languages, dropped)
        else:
            yield from row_chats(all_rows, dropped, source)


def _documents_of_rows(kind: str, rows: Iterable[Row], column: str | None, dropped: Dropped) -> Iterator[Record]:
    column = column or (None if kind in ("hub", "fineweb_edu") else "text")
    return _cleaned(kind, row_texts(rows, dropped, column), dropped)


def _documents_of_files(
    kind: str, files: Iterable[InputFile], column: str | None, dropped: Dropped
) -> Iterator[Record]:
    # A budget may end the reading early, and which files it reaches must not depend on their names.
    for file in sorted(files, key=_opening_hash):
        if (rows := read_rows(file, dropped)) is None:
            yield from _cleaned(kind, _plain_texts(kind, file), dropped)
        else:
            yield from _documents_of_rows(kind, rows, column, dropped)


def _cleaned(kind: str, texts: Iterable[tuple[str, str]], dropped: Dropped) -> Iterator[Record]:
    if kind == "wikitext":
        texts = wikitext.join_articles(texts)
    elif kind == "tinystories":
        texts = ((_repair_story(text), origin) for text, origin in texts)
    elif kind == "gutenberg":
        texts = ((book, origin) for text, origin in texts for book in gutenberg.extract_books(text) or [""])
    return as_documents(texts, dropped)


def _plain_texts(kind: str, file: InputFile) -> Iterable[tuple[str, str]]:
    """Cut a plain file into the texts that the hub would give as rows."""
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


def _repair_story(story: str) -> str:
    for misread, mark in _MISREAD.items():
        story = story.replace(misread, mark)
    return story.strip()
