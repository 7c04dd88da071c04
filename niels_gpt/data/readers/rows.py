"""Which files under some paths can be read, and the rows of those that are tables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from niels_gpt.data import credentials
from niels_gpt.data.readers import arrow_rows, csv_rows, documents, json_rows
from niels_gpt.data.readers.decoding import detect_encoding, text_chunks
from niels_gpt.data.readers.fields import Row as Row
from niels_gpt.data.readers.input_file import InputFile, OtherKindError, left_out_on_error
from niels_gpt.data.readers.walk import walk
from niels_gpt.data.sources.records import Dropped
from niels_gpt.runtime.errors import UserError

TRIAL_CHARS = 2**20  # a file in a folder that fails within these is left out; a later fault is an error
_DATASETS_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}

Item = TypeVar("Item", bound=tuple)  # its content, then its origin


def data_files(
    paths: Sequence[str],
    dropped: Dropped,
    encoding: str | None = None,
    *,
    columns: Sequence[str] = (),
    prose: bool = False,
    convert: bool = True,
) -> Iterator[InputFile]:
    """Yield the files under `paths` that can hold text or rows.

    With `convert`, documents come as their text or their tables. The `columns` that the user named choose among
    several tables. With `prose`, a Word document comes as text even if it has a table of chats.
    """
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise UserError(f"--encoding {encoding} is not known. Give a name such as cp1250 or gbk.") from None
    for file in walk(paths, dropped):
        with left_out_on_error(file, dropped):
            if not file.named and credentials.has_credential_name(file.relative.name):
                dropped.leave_out(file.name, credentials.REASON)
            elif not file.head or (not file.named and file.relative.name in _DATASETS_METADATA):
                dropped.leave_out(file.name, "data set metadata files" if file.head else "empty files")
            elif arrow_rows.MARK.match(file.head):
                yield file
            else:
                parts = documents.converted(file, dropped, columns, prose) if convert else None
                for part in [_as_text(file, encoding, dropped, convert)] if parts is None else parts:
                    if file.named or not credentials.is_secret(part.relative.name, next(text_chunks(part), "")):
                        yield part
                    else:
                        dropped.leave_out(part.name, credentials.REASON)


def _as_text(file: InputFile, given: str | None, dropped: Dropped, convert: bool) -> InputFile:
    if file.head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise UserError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if file.head.startswith((b"{\\rtf", b"%PDF-")) or not (encoding := detect_encoding(file, given)):
        cure = "Save it as plain text, .docx, .pdf, .csv or .xlsx, or unpack it."
        raise OtherKindError(f"{file.name} is not in a format that can be read here. {cure}", "binary files")
    if not encoding.startswith("utf-8"):
        dropped.understood[f"encoding {encoding}"].append(file.name)
    decoded = replace(file, encoding=encoding)
    return documents.page_text(decoded) if convert and documents.is_page(file) else decoded


def read_each(
    files: Iterable[InputFile], read: Callable[[InputFile], Iterable[Item]], dropped: Dropped
) -> Iterator[Item]:
    """What `read` gives for each file. Of files that the user did not name, faulty ones and keys are left out."""
    for file in files:
        items: Iterator[Item] = iter(())
        with left_out_on_error(file, dropped):
            rest = (item for item in read(file) if file.named or not _holds_key(item, dropped))
            start, size = [], 0
            while not file.named and size < TRIAL_CHARS and (item := next(rest, None)):
                start.append(item)
                size += len(str(item[0]))
            items = chain(start, rest)
        yield from items


def _holds_key(item: Item, dropped: Dropped) -> bool:
    if found := credentials.holds_key(item[0]):
        dropped.leave_out(item[1], credentials.REASON)
    return found


def read_rows(file: InputFile, dropped: Dropped) -> Iterator[Row] | None:
    """The file's rows, or None if it is prose. Its content decides; its extension settles doubt."""
    if arrow_rows.MARK.match(file.head):
        return arrow_rows.arrow_rows(file)
    head = next(text_chunks(file), "")
    if file.suffix == ".sheet" or not json_rows.looks_like_json(head):
        if layout := csv_rows.find_layout(head, file.suffix):
            return csv_rows.csv_rows(file, layout, dropped)
        if file.suffix not in json_rows.SUFFIXES or not head.strip():
            return None
    return json_rows.json_rows(file)


def read_tables(paths: Sequence[str], dropped: Dropped) -> Iterator[Row]:
    for file in data_files(paths, dropped):
        if (rows := read_rows(file, dropped)) is None:
            dropped["files that are not tables"] += 1
        yield from rows or ()
