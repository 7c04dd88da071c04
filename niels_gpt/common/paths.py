"""Paths as users type them, and the folders that ship with the package."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = PACKAGE if (PACKAGE / "bundle_template").is_dir() else PACKAGE.parent  # a wheel, or else a checkout

CONFIGS = _ROOT / "configs"
BUNDLE_TEMPLATE = _ROOT / "bundle_template"
RUNTIME = PACKAGE / "runtime"

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike] | None
Data = PathLike | Iterable[Any] | None  # paths, or rows: a list of dicts, a DataFrame or a Dataset


def user_path(path: PathLike) -> Path:
    """Expand `~` in a path. `Path.expanduser` would raise on a name like `~draft`, which is no user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def absolute_path(path: PathLike) -> str:
    return os.path.abspath(user_path(path))  # noqa: PTH100 - links stay as they were given


def as_strings(paths: Data | int) -> list[str]:
    """Return one path or name, several or None as a list of strings. A DataFrame's column may have a number as name."""
    several = [paths] if isinstance(paths, str | int | os.PathLike) else paths or []
    return [str(path) if isinstance(path, int) else os.fspath(path) for path in several]
