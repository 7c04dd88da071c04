"""Opens a file, on disk or in an archive, as bytes or as text, and limits how far it may unpack."""

import bz2
import codecs
import io
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import PurePosixPath
from typing import IO, Any

from niels_gpt.data.records import Dropped
from niels_gpt.runtime.errors import UserError

HEAD_BYTES = 8192
MAX_EXPANSION, FREE_EXPANSION_BYTES = 200, 2**26  # text compresses about 3 to 1, and logs 30 to 1
_PACKED_READ_BYTES = 8192  # zipfile unpacks this much LZMA input at once, which can grow 7,000 times
ZIP_MARKS = (b"PK\x03\x04", b"PK\x05\x06")
_MEMBER_BYTES = 1024  # what an archive's member counts for even if it is empty

SAMPLE_BYTES, MAX_SAMPLES = 2**20, 64  # the encoding is told from the first that is not ASCII
FIRST_CHUNK_BYTES = 2**16  # small, because formats are recognised from it
CHUNK_BYTES = 2**20
MAX_ROW_CHARS = 2**26  # of whatever is held whole: a row, a line of a table, a note
_NOT_TEXT = re.compile("[\\0-\\x06\\x0e-\\x19\\x7f-\\x9f]")
# Code pages that few files are in any more, and that win by chance on a short text.
_UNLIKELY = ["hp-roman8", "mac-latin2", *(f"cp{page}" for page in (720, 737, 775, 852, 855, 856, *range(860, 866)))]
_LEAD: dict[str | None, float] = {"Windows-1252": 0.03}  # a narrower win over the commonest one is chance too


class OtherKindError(UserError):
    """Raised for an undamaged file of a kind that is not wanted. In a folder it is counted under `reason`."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


class UnpackLimit:
    """Limits how far one file on disk may unpack, with all the archives inside it."""

    def __init__(self, name: str, stored_bytes: int) -> None:
        self.max_bytes = max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored_bytes)
        self._name, self._total = name, 0
        self._sizes: dict[object, int] = {}

    def reach(self, part: object, size: int) -> None:
        """Note that `part` has unpacked to `size` bytes so far. Reading it again costs nothing more."""
        if size > (known := self._sizes.get(part, 0)):
            self._sizes[part], self._total = size, self._total + size - known
        if self._total > self.max_bytes:
            cure = "Real text does not. If you trust it, store its content without compression."
            raise UserError(f"{self._name} unpacks to more than {MAX_EXPANSION} times its size. {cure}")


@dataclass(frozen=True)
class InputFile:
    name: str  # for messages, such as "notes.zip/a/b.md"
    relative: PurePosixPath  # inside the folder or archive given, without ".gz"
    named: bool  # by the user, not found in a folder or archive
    stored: Callable[[], Any]  # opens the bytes
    size: int  # as stored
    unpack_limit: UnpackLimit
    packed: bool = False  # inside an archive, where seeking is slow
    encoding: str = "utf-8"
    verbatim: bool = False  # its rows are to be written again: names keep their case, and blank rows stay

    def open(self) -> IO[bytes]:
        """Open the bytes as a stream that turns damage into a UserError."""
        return io.BufferedReader(_Stream(self))

    def open_seekable(self) -> IO[bytes]:
        if not self.packed:
            return self.stored()
        unpacked = tempfile.TemporaryFile()  # noqa: SIM115
        with self.open() as stream:
            shutil.copyfileobj(stream, unpacked)
        unpacked.seek(0)
        return unpacked

    @cached_property
    def head(self) -> bytes:
        with self.open() as stream:
            return stream.read(HEAD_BYTES)

    @property
    def suffix(self) -> str:
        return self.relative.suffix.lower()


class _Stream(io.RawIOBase):
    def __init__(self, file: InputFile) -> None:
        self._file, self._source = file, io.BytesIO()
        with explaining_damage(file.name):
            self._source = file.stored()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with explaining_damage(self._file.name):
            size = self._source.readinto(memoryview(buffer)[:_PACKED_READ_BYTES] if self._file.packed else buffer)
        if self._file.packed:
            self._file.unpack_limit.reach(self._file.stored, self._source.tell())
        return size

    def close(self) -> None:
        self._source.close()
        super().close()


@contextmanager
def explaining_damage(name: str) -> Iterator[None]:
    """Turn whatever a library raises while it reads the file `name` into a UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise UserError(f"Cannot read {name}: {error.strerror}. Check the path and its permissions.") from None
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise UserError(f"{name} is damaged, encrypted or cut short ({cause}). Copy or save it again.") from None


@contextmanager
def left_out_on_error(file: InputFile, dropped: Dropped) -> Iterator[None]:
    """Leave out an unusable file that was found in a folder, with the cause. One that the user named is an error."""
    try:
        yield
    except UserError as error:
        if file.named:
            raise
        if isinstance(error, OtherKindError):
            dropped.leave_out(file.name, error.reason)
        else:
            dropped.leave_out(str(error), "files that cannot be used")
            dropped.lost_bytes += file.size


def archive_members(file: InputFile) -> dict[str, InputFile]:
    """Return the plain files of a zip or a tar, by their path in it."""
    with explaining_damage(file.name):
        stream = file.open_seekable()  # closed with the last member that uses it
        if file.head.startswith(ZIP_MARKS):
            archive: Any = zipfile.ZipFile(stream)
            found = [(info.filename, info.file_size, partial(_open_zipped, archive, info)) for info in archive.filelist]
        else:
            archive = tarfile.TarFile(fileobj=stream)
            found = [(info.name, info.size, partial(archive.extractfile, info)) for info in archive if info.isfile()]
    members, folder = {}, PurePosixPath() if file.named else file.relative
    for name, size, stored in found:
        file.unpack_limit.reach(stored, max(size, _MEMBER_BYTES))
        if not name.endswith(("/", "\\")):
            path = PurePosixPath(name.replace("\\", "/"))
            member = InputFile(
                f"{file.name}/{path}", folder / path, False, stored, size, file.unpack_limit, packed=True
            )
            members[str(path)] = member
    return members


def _open_zipped(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Any:
    """Open a zip's member. zipfile would unpack bzip2 without a bound, so `bz2` does that in chunks."""
    if info.compress_type != zipfile.ZIP_BZIP2 or not info.compress_size:
        return archive.open(info)
    raw = copy(info)
    raw.compress_type, raw.file_size = zipfile.ZIP_STORED, info.compress_size
    del raw.CRC  # that of the unpacked bytes; bzip2 has checksums of its own
    return bz2.BZ2File(archive.open(raw))


def detect_encoding(file: InputFile, given: str | None) -> str | None:
    """Return the encoding, or None for a binary file. `given` yields to a file that is plainly Unicode."""
    with file.open() as stream:
        chunks = islice(iter(lambda: stream.read(SAMPLE_BYTES), b""), MAX_SAMPLES)
        sample = next((chunk for chunk in chunks if not chunk.isascii() or 0 in chunk), b"")
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample, final=len(sample) < SAMPLE_BYTES)
    damaged = text.count("\ufffd") - sample.count("\ufffd".encode())
    # UTF-8 with a damaged byte fits some code page too, in which every accent would be garbled.
    if 0 not in sample and 2 * damaged <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8" if sample and not damaged else given or "utf-8"
    import chardet

    guesses = chardet.detect_all(
        sample, ignore_threshold=True, max_bytes=SAMPLE_BYTES, prefer_superset=True, exclude_encodings=_UNLIKELY
    )
    found = max(guesses, key=lambda guess: guess["confidence"] + _LEAD.get(guess["encoding"], 0))["encoding"]
    if found and len(_NOT_TEXT.findall(sample.decode(found, "replace"))) > 1 + len(sample) // 200:
        found = None  # small numbers, such as token ids, pass for UTF-16
    if given and (found or file.named) and not sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return given
    return found and ("utf-8" if sample.isascii() and "1252" in found else codecs.lookup(found).name)


def text_chunks(file: InputFile) -> Iterator[str]:
    """Yield the file's text in chunks, with LF line ends."""
    decoder = codecs.getincrementaldecoder(file.encoding)()
    held, line, size, opens = "", 1, FIRST_CHUNK_BYTES, True
    with file.open() as stream:
        while size:
            data = stream.read(size)
            try:
                text = held + decoder.decode(data, final=not data)
            except UnicodeError as error:
                before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
                line += with_lf(held + before.decode(file.encoding, "ignore")).count("\n")
                cure = "Name its encoding with --encoding, or mend that line if the file is damaged or cut short."
                raise UserError(f"{file.name}, line {line} has bytes that are not {file.encoding}. {cure}") from None
            text, opens = text.lstrip("\ufeff") if opens else text, opens and not text
            # The CRs that end a chunk may belong to an LF in the next.
            held = text[-2:][len(text[-2:].rstrip("\r")) :] if data else ""
            if text := with_lf(text.removesuffix(held)):
                yield text
            line, size = line + text.count("\n"), len(data) and CHUNK_BYTES


def read_text(file: InputFile) -> str:
    return joined(text_chunks(file), file.name)


def joined(texts: Iterator[str], name: str, between: str = "") -> str:
    parts, size = [], 0
    for text in texts:
        parts.append(text)
        if (size := size + len(text)) > MAX_ROW_CHARS:
            raise UserError(f"{name} is longer than the limit of {MAX_ROW_CHARS:,} characters. Split it.")
    return between.join(parts)


def text_lines(file: InputFile) -> Iterator[str]:
    """Yield the file's lines, each ending in LF."""
    rest = ""
    for chunk in text_chunks(file):
        *lines, rest = (rest + chunk).split("\n")
        yield from (line + "\n" for line in lines)
        if len(rest) > MAX_ROW_CHARS:
            raise UserError(f"{file.name} has a line of more than {MAX_ROW_CHARS:,} characters. Split it.")
    if rest:
        yield rest + "\n"


def with_lf(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def has_lone_surrogate(text: str) -> bool:
    return not text.isascii() and len(text.encode("utf-32-le", "ignore")) < 4 * len(text)  # the quickest codec
