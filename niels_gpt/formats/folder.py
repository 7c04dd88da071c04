"""Replacing an exported folder only by a whole, checked one, and never a folder of the user's."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import filter as matching
from pathlib import Path

from niels_gpt.runtime.checksums import SUMS_FILE, format_sums, read_sums
from niels_gpt.runtime.errors import UserError


def check_replaceable(out: Path, kind: str, signature: tuple[str, ...]) -> None:
    """`out` must be new, empty, or an earlier export whose checksums list every pattern of `signature`."""
    if Path.cwd().is_relative_to(out.resolve()):
        raise UserError(f"{out} is, or holds, the working directory, and cannot be replaced. Choose another --out.")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    try:
        listed = read_sums(out)
    except UserError:
        listed = {}
    if not all(matching(listed, pattern) for pattern in signature):
        raise UserError(
            f"{out} exists and is not {kind} with its checksums, so it was left alone. Choose another --out."
        )


def write_sums(folder: Path) -> None:
    files = [file for file in folder.rglob("*") if file.is_file()]
    (folder / SUMS_FILE).write_bytes(format_sums(folder, files).encode())


@contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `out` if all goes well. Files that the user added carry over."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    workspace = Path(tempfile.mkdtemp(prefix=f".{out.name}-", dir=out.parent))
    new, old = workspace / "new", workspace / "old"
    try:
        new.mkdir()
        yield new
        if out.exists():
            _copy_added_files(out, new)
            out.rename(old)
        new.rename(out)
    finally:
        if old.exists() and not out.exists():
            old.rename(out)
        shutil.rmtree(workspace)


def _copy_added_files(old: Path, new: Path) -> None:
    ours = {SUMS_FILE, *read_sums(old)} if (old / SUMS_FILE).exists() else set()

    def not_added(folder: str, names: list[str]) -> list[str]:
        paths = [Path(folder, name).relative_to(old) for name in names]
        return [
            path.name
            for path in paths
            if path.as_posix() in ours or path.name == "__pycache__" or (new / path).is_file()
        ]

    shutil.copytree(old, new, symlinks=True, ignore=not_added, dirs_exist_ok=True)
