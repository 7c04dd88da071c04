"""Writing a file that the user names, such as a table of predictions, without losing what is already there."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from niels_gpt.common.console import log
from niels_gpt.common.paths import user_path
from niels_gpt.common.storage import atomic_write, move_aside
from niels_gpt.runtime.checksums import sha256_file
from niels_gpt.runtime.errors import UserError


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
