"""`SHA256SUMS`, in the format of `sha256sum`."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from .errors import UserError

SUMS_FILE = "SHA256SUMS"
MAX_SUMS_BYTES = 2**20
_LINE = re.compile(r"([0-9a-fA-F]{64}) [ *](?:\./)?([^\x00]+)")


def sha256_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def format_sums(folder: Path, files: Iterable[Path]) -> str:
    names = sorted(file.relative_to(folder).as_posix() for file in files)
    return "".join(f"{sha256_file(folder / name)}  {name}\n" for name in names)


def read_sums(folder: Path) -> dict[str, str]:
    """The listed hashes, by relative name."""
    path = folder / SUMS_FILE
    if not path.is_file():
        raise UserError(f"{path} is missing, so {folder} is not a whole bundle. Copy or export it again.")
    if path.stat().st_size > MAX_SUMS_BYTES:
        raise UserError(f"{path} is larger than the limit of 1 MiB")
    sums = {}
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        if not line.strip():
            continue
        if not (match := _LINE.fullmatch(line)):
            raise UserError(f"{path}, line {number}, is not a checksum and a name. Copy or export the bundle again.")
        if Path(match[2]).anchor or ".." in Path(match[2]).parts:
            raise UserError(f"{path}, line {number}, points outside its folder")
        sums[match[2]] = match[1].lower()
    return sums


def verify(folder: Path, sums: dict[str, str], names: Iterable[str]) -> None:
    for name in names:
        if name not in sums:
            problem = f"is not listed in {SUMS_FILE}"
        elif not (folder / name).is_file():
            problem = "is missing"
        elif sha256_file(folder / name) != sums[name]:
            problem = f"does not match its checksum in {SUMS_FILE}"
        else:
            continue
        raise UserError(f"{folder / name} {problem}. Copy or export the bundle again.")
