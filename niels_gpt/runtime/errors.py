"""The error for mistakes that the user can mend, and the checks that most readers share."""

import json
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 64 * 2**20


class UserError(ValueError):
    """Its message gives the cause and the cure. Commands print it and exit with code 2."""


def parse_json(data: bytes, origin: str) -> Any:
    """Parse UTF-8, UTF-16 or UTF-32 JSON, with or without a byte order mark."""
    if len(data) > MAX_JSON_BYTES:
        raise UserError(f"{origin} is larger than the limit of {MAX_JSON_BYTES // 2**20} MiB")
    try:
        return json.loads(data, object_pairs_hook=_unique_keys)
    except UnicodeDecodeError as error:
        raise UserError(f"{origin} is not Unicode text (byte {error.start}). Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply") from None
    except ValueError as error:
        raise UserError(f"{origin} is not valid JSON: {error}") from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r} appears twice in one object")
        values[key] = value
    return values


def read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return parse_json(file.read(MAX_JSON_BYTES + 1), str(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from None


def read_json_object(path: Path) -> dict[str, Any]:
    values = read_json(path)
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object")
    return values


def check_format_version(found: object, supported: int, origin: object) -> None:
    if type(found) is not int or found < 1:
        raise UserError(f"{origin} has no valid format_version (found {found!r})")
    if found > supported:
        raise UserError(
            f"{origin} has format_version {found}, from a newer niels-gpt; this one reads up to {supported}. "
            "Upgrade niels-gpt."
        )
