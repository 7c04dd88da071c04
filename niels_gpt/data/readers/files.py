"""Finds the usable files in folders and archives, and hands each to the reader of its format."""

# ruff: noqa: PTH110, PTH111, PTH113, PTH208 - pathlib raises on odd paths

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import TypeVar

from niels_gpt.data.readers import arrow_rows, credentials, csv_rows, documents, json_rows
from niels_gpt.data.readers.fields import Row as Row
from niels_gpt.data.readers.input_file import (
    ZIP_MARKS,
    InputFile,
    OtherKindError,
    UnpackLimit,
    archive_members,
    detect_encoding,
    left_out_on_error,
    text_chunks,
)
from niels_gpt.data.records import Dropped
from niels_gpt.runtime.errors import UserError

TRIAL_CHARS = 2**20  # a file in a folder that fails within these is left out; a later fault is an error
_DATASETS_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}

Item = TypeVar("Item", bound=tuple)  # its content, then its origin

MAX_ARCHIVE_DEPTH = 4
_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bz2>BZh\d1AY&SY)|(?P<xz>\xfd7zXZ\0)|(?P<zstd>\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18)"
)
_SYSTEM_NAMES = {"__macosx", "desktop.ini", "thumbs.db"}
_DEPENDENCIES = {"node_modules", "bower_components", "venv", "site-packages", "dist-packages", "__pycache__"}
# Office documents, e-books and checkpoints are zips too, but their members are nobody's text.
_DOCUMENT_MEMBER = re.compile(r"\[Content_Types]\.xml|mimetype|[^/]+/byteorder")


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
    """Yield what `read` gives for each file. Of files that the user did not name, faulty ones and keys are dropped."""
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
    """Return the file's rows, or None if it is prose. Its content decides; its extension settles doubt."""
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


def walk(paths: Sequence[str], dropped: Dropped) -> Iterator[InputFile]:
    """Yield every file under `paths`, sorted by name within each. The files can still be opened afterwards."""
    for given in paths:
        root = Path(os.path.expanduser(given))
        if not given or not os.path.exists(root):
            raise UserError(f"There is no file or folder {given!r}. Check the path.")
        if not (named := root.is_file()) and not root.is_dir():
            raise UserError(f"{given} is a pipe or a device, which cannot be read twice. Save it to a file first.")
        for path in [root] if named else _folder(root, dropped):
            name, relative = str(path), PurePosixPath(path.name if named else path.relative_to(root).as_posix())
            stored, size = partial(path.open, "rb"), path.stat().st_size
            yield from _unpacked(InputFile(name, relative, named, stored, size, UnpackLimit(name, size)), dropped)


def _reason_to_skip(name: str, holds: Collection[str] = ()) -> str | None:
    """Return why a file or a folder is not the user's data, if so. `holds` names what is in a folder."""
    if (name.startswith(".") and name != "..") or name.lower() in _SYSTEM_NAMES:
        return "hidden files and folders"
    if name in _DEPENDENCIES or "pyvenv.cfg" in holds or "conda-meta" in holds:
        return "folders of dependencies"
    is_model = "SHA256SUMS" in holds and ("model.safetensors" in holds or "model.gguf" in holds)
    return "folders of runs, caches and models" if is_model or ".run.lock" in holds or ".data.lock" in holds else None


def _folder(root: Path, dropped: Dropped) -> Iterator[Path]:
    pending, visited = [root], set()
    while pending:
        path = pending.pop()
        names = sorted(os.listdir(path), reverse=True) if os.access(path, os.R_OK | os.X_OK) and path.is_dir() else None
        if path is not root and (reason := _reason_to_skip(path.name, names or ())):
            dropped.leave_out(str(path), reason)
        elif os.path.isfile(path):
            yield path
        elif names is None:
            dropped.leave_out(str(path), "broken links, locked folders and special files")
        elif path.resolve() in visited:
            dropped.leave_out(str(path), "folders reached twice through links")
        else:
            visited.add(path.resolve())
            pending += [path / name for name in names]


def _unpacked(file: InputFile, dropped: Dropped, depth: int = 0) -> Iterator[InputFile]:
    with left_out_on_error(file, dropped):
        if depth > MAX_ARCHIVE_DEPTH:
            raise UserError(f"{file.name} lies inside more than {MAX_ARCHIVE_DEPTH} archives. Unpack it first.")
        if mark := _COMPRESSION.match(file.head):
            from fsspec.compression import compr

            inner = replace(file, stored=lambda: compr[mark.lastgroup](file.open(), mode="rb"), packed=True)
            yield from _unpacked(inner, dropped, depth + 1)
        elif file.head.startswith(ZIP_MARKS) or file.head[257:263] in (b"ustar\0", b"ustar "):
            members = archive_members(file)
            is_document = file.head.startswith(ZIP_MARKS) and any(map(_DOCUMENT_MEMBER.fullmatch, members))
            yield from [file] if is_document else _wanted_members(members, dropped, depth)
        else:
            is_marked = file.suffix in (".gz", ".bz2", ".xz", ".zst")
            yield replace(file, relative=file.relative.with_suffix("")) if is_marked else file


def _wanted_members(members: dict[str, InputFile], dropped: Dropped, depth: int) -> Iterator[InputFile]:
    skipped = set()
    for path, member in sorted(members.items(), key=lambda item: item[0].split("/")):
        parts = path.split("/")
        at, reason = next(((at, why) for at, part in enumerate(parts, 1) if (why := _reason_to_skip(part))), (0, ""))
        if not reason:
            yield from _unpacked(member, dropped, depth + 1)
        elif (name := member.name.removesuffix(path) + "/".join(parts[:at])) not in skipped:
            skipped.add(name)
            dropped.leave_out(name, reason)
