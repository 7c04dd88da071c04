"""Writing files so that neither a crash nor a second command loses anything."""

import ctypes
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import psutil
from filelock import FileLock, Timeout

from niels_gpt.common.console import log
from niels_gpt.common.paths import user_path
from niels_gpt.runtime.bundle import sha256_file
from niels_gpt.runtime.errors import UserError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # macOS gives its RENAME_SWAP the same value


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is whole. Each process writes a file of its own."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    _remove_abandoned_partials(path)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        sync(path.parent)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # A full disk names no file.
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def _remove_abandoned_partials(path: Path) -> None:
    """Delete what killed processes had begun to write for `path`, which can be as large as a checkpoint."""
    pattern = re.compile(rf"\.{re.escape(path.name)}(?:\.(\d{{1,9}}))?\.partial")
    with suppress(OSError):
        for file in path.parent.iterdir():
            if (match := pattern.fullmatch(file.name)) and not (match[1] and psutil.pid_exists(int(match[1]))):
                file.unlink()


def sync(path: Path) -> None:
    """Make a file, or the names in a folder, outlast a power cut. Windows cannot do so for what it only reads."""
    if sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems do not sync folders
            raise
    finally:
        os.close(descriptor)


def exchange(first: Path, second: Path) -> bool:
    """Swap two paths atomically. Return False, with nothing done, where the file system cannot."""
    if sys.platform == "win32":
        return False
    libc, one, other = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return libc.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _RENAME_EXCHANGE) == 0
    return hasattr(libc, "renamex_np") and libc.renamex_np(one, other, _RENAME_EXCHANGE) == 0


def write_bytes(path: Path, data: bytes | bytearray) -> None:
    with atomic_write(path) as file:
        file.write(data)


def json_bytes(values: Any) -> bytes:
    return (json.dumps(values, indent=2, allow_nan=False) + "\n").encode()


def write_json(path: Path, values: Any) -> None:
    write_bytes(path, json_bytes(values))


def aside(path: Path) -> Path:
    """Return the first free name of the form `PATH.old-N`."""
    names = (path.with_name(f"{path.name}.old-{number}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def move_aside(path: Path) -> Path:
    return path.rename(aside(path))


class FolderInUseError(UserError):
    def __str__(self) -> str:
        return f"Another command is working in {self.args[0]}. Let it finish, or use another folder."


@contextmanager
def locked(folder: Path, name: str, *, wait: bool) -> Iterator[None]:
    """Hold `folder` for this process. The system frees the lock of a process that dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / f".{name}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise FolderInUseError(folder) from None
        log(f"Waiting for another command that is working in {folder}")
        lock.acquire()
    with suppress(OSError):
        os.utime(lock.lock_file)  # Its date tells when a command last began to work here.
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path, name: str) -> bool:
    """Tell whether another command holds `folder`. It waits a moment, since several ranks may ask at once."""
    with suppress(Timeout), FileLock(folder / f".{name}.lock", timeout=1):
        return False
    return True


@contextmanager
def reserve_output(path: Path) -> Iterator[None]:
    """Hold `path` while a job works towards it, so that a second job is refused and cannot replace its result."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_file = path.with_name(f".{path.name}.lock")
    lock = FileLock(lock_file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another command is writing {path}. Let it finish, or name another file.") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            lock_file.unlink()


@contextmanager
def write_output(path: Path) -> Iterator[BinaryIO]:
    """Write `path` atomically. Only an untouched earlier output is replaced, and any other file is moved aside."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        yield file
        file.flush()
        digest = sha256_file(Path(file.name))
        if path.is_file() and path.stat().st_size and sha256_file(path) not in (digest, _recorded_digest(path)):
            log(f"The earlier {path} is now {move_aside(path)}, since it was not an untouched output of niels-gpt.")
    with suppress(OSError):  # Without the record, the next command merely moves this output aside.
        _record_file(path).parent.mkdir(parents=True, exist_ok=True)
        _record_file(path).write_text(digest, "ascii")


def _recorded_digest(path: Path) -> str | None:
    try:
        return _record_file(path).read_text("ascii", errors="replace")
    except OSError:
        return None


def _record_file(path: Path) -> Path:
    """Return the file in the user's cache folder that holds the hash of what was last written to `path`."""
    cache = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    name = hashlib.sha256(os.fsencode(path.parent.resolve() / path.name)).hexdigest()
    return cache / "niels-gpt" / "outputs" / name
