"""Writing files so that a crash leaves the old one or the new one, and locking folders."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from niels_gpt.console import say
from niels_gpt.runtime.errors import UserError


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes | bytearray) -> None:
    with atomic_write(path) as file:
        file.write(data)


def json_bytes(values: Any) -> bytes:
    return (json.dumps(values, indent=2, allow_nan=False) + "\n").encode()


def write_json(path: Path, values: Any) -> None:
    write_bytes(path, json_bytes(values))


def move_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.old-{number}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


@contextmanager
def locked(folder: Path, name: str, *, wait: bool) -> Iterator[None]:
    """Hold `folder` for this process. The system frees the lock of a process that dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / f".{name}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise UserError(f"Another command is working in {folder}. Let it finish, or use another folder.") from None
        say(f"Waiting for another command that is working in {folder}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
