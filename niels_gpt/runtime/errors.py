"""The error for mistakes that the user can mend, and the readers of files and JSON that raise it."""

import json
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from .terminal import printable

MAX_JSON_BYTES = 64 * 2**20
MAX_NESTING = 64  # far below where code that recurses would fail


class UserError(ValueError):
    """A mistake of the user's. The message gives the cause and the cure; commands print it and exit with code 2."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of the traceback."""
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {printable(str(self))}"]


class NewerFormatError(UserError):
    """The file is from a later release, and may well be whole."""


def parse_json(data: bytes, origin: str) -> Any:
    """Parse UTF-8, UTF-16 or UTF-32 JSON, with or without a byte order mark."""
    try:
        values = json.loads(data, object_pairs_hook=_unique_keys)
    except UnicodeDecodeError as error:
        raise UserError(f"{origin} is not Unicode text (byte {error.start}). Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply") from None
    except ValueError as error:
        raise UserError(f"{origin} is not valid JSON: {error}") from None
    if is_nested_too_deeply(values):
        raise UserError(f"{origin} is nested too deeply")
    return values


def is_nested_too_deeply(values: Any, limit: int = MAX_NESTING) -> bool:
    level = [values]
    for _ in range(limit + 1):
        if not (containers := [value for value in level if isinstance(value, (dict, list))]):
            return False
        level = [inner for value in containers for inner in (value.values() if isinstance(value, dict) else value)]
    return True


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r} appears twice in one object")
        values[key] = value
    return values


def read_bytes(path: Path, limit: int = MAX_JSON_BYTES, *, pipes: bool = False) -> bytes:
    """Read a file of at most `limit` bytes. A pipe needs `pipes`, because opening one waits for a writer."""
    try:
        if not pipes and not stat.S_ISREG(path.stat().st_mode):
            raise UserError(f"{path} is a folder, a pipe or a device, where a file belongs")
        with path.open("rb") as file:
            return read_limited(file, path, limit)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from None


def read_limited(file: BinaryIO, origin: object, limit: int = MAX_JSON_BYTES) -> bytes:
    if len(data := file.read(limit + 1)) > limit:
        raise UserError(f"{origin} is larger than the limit of {limit // 2**20} MiB")
    return data


def read_json_object(path: Path) -> dict[str, Any]:
    values = parse_json(read_bytes(path), str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object")
    return values


@contextmanager
def library_reading(complaint: str) -> Iterator[None]:
    """Turn a library's failure on a bad file into a UserError. Libraries in Rust raise a bare Exception, or panic."""
    try:
        yield
    except (UserError, OSError):
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise UserError(f"{complaint} ({error!s:.200})") from None


def check_format_version(found: object, supported: int, origin: object) -> None:
    if type(found) is not int or found < 1:
        raise UserError(f"{origin} has no valid format_version (found {found!r:.40})")
    if found > supported:
        raise NewerFormatError(
            f"{origin} has format_version {found}, from a newer niels-gpt; this one reads up to {supported}. "
            "Upgrade niels-gpt."
        )
