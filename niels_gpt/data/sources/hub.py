"""Downloads a hub data set into files of JSON Lines, only as far as they are read.

The hub's libraries run in a process of their own. They take their time-outs and retries from globals, which are the
user's in a notebook. That also lets the next part arrive while this one is used.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from niels_gpt.common.storage import write_bytes
from niels_gpt.runtime.errors import UserError, read_bytes

PART_BYTES = 4 * 2**20

_CLIENT = Path(__file__).with_name("hub_client.py")
_CLIENT_ENVIRONMENT = {
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # which would contact a host besides the hub
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "USE_TORCH": "0",  # spares its import
}


@dataclass(frozen=True)
class HubSplit:
    id: str
    config: str | None
    split: str
    revision: str | None
    files: str | None = None  # A pattern of Parquet files, which are read in place of a config.

    def folder_name(self) -> str:
        identity = {key: value for key, value in asdict(self).items() if value or key != "files"}
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        return f"{re.sub(r'[^A-Za-z0-9]+', '-', self.id)[:100]}-{digest[:12]}"


class _Progress(BaseModel):
    """`progress.json`: how many rows of which of the hub's files the last part ends with."""

    commit: str | None = None  # All parts must come from one.
    file: int = 0
    row: int = 0
    complete: bool = False
    part_sizes: list[int] = []


def download_parts(split: HubSplit, downloads: Path, local_cure: str) -> Generator[Path, None, None]:
    """Yield the parts that are here already, then new ones. `local_cure` says how to do without the hub."""
    folder = downloads / split.folder_name()
    progress = _read_progress(folder)
    yield from (_part_path(folder, number) for number in range(len(progress.part_sizes)))
    if progress.complete:
        return

    request = {**asdict(split), "file": progress.file, "row": progress.row, "part_bytes": PART_BYTES}
    with closing(_client(request | {"revision": progress.commit or split.revision})) as messages:
        while not progress.complete:
            message = next(messages, {"error": "the process that downloads it ended early, perhaps for lack of memory"})
            if error := message.get("error"):
                kept = f"\nWhat has arrived is kept in {folder}: the same command goes on from there."
                raise UserError(f"Cannot download {split.id}: {error}.{kept if progress.commit else ''}\n{local_cure}")
            folder.mkdir(parents=True, exist_ok=True)
            part, rows = _part_path(folder, len(progress.part_sizes)), message.pop("rows").encode()
            progress = _Progress(**message, part_sizes=progress.part_sizes)
            if rows:
                write_bytes(part, rows)
                progress.part_sizes.append(len(rows))
            write_bytes(folder / "progress.json", progress.model_dump_json().encode())
            if rows:
                yield part


def _read_progress(folder: Path) -> _Progress:
    if not (folder / "progress.json").exists():
        return _Progress()
    with suppress(UserError, ValidationError, OSError):
        progress = _Progress.model_validate_json(read_bytes(folder / "progress.json"))
        sizes = [_part_path(folder, number).stat().st_size for number in range(len(progress.part_sizes))]
        if progress.commit and sizes == progress.part_sizes:
            return progress
    raise UserError(f"The download in {folder} is damaged. Delete that folder to download it again.")


def _part_path(folder: Path, number: int) -> Path:
    return folder / f"{number:05}.jsonl"


def _client(request: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
    with subprocess.Popen(
        [sys.executable, "-P", str(_CLIENT), json.dumps(request)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=os.environ | _CLIENT_ENVIRONMENT,
        start_new_session=True,  # Ctrl-C reaches us alone; if we are killed, the closed pipe ends the client
    ) as process:
        try:
            yield from (json.loads(line) for line in process.stdout or () if line.endswith(b"\n"))
        finally:
            process.kill()
