"""The logs of a stage, in JSON Lines."""

import json
import math
from pathlib import Path
from typing import Any


class Journal:
    def __init__(self, path: Path, size: int) -> None:
        """Cut the log back to the `size` that it had at the checkpoint: the steps after that will be taken again."""
        self.path = path
        with path.open("ab") as file:
            file.truncate(min(size, file.tell()))

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def append(self, entry: dict[str, Any]) -> None:
        finite = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in entry.items()
        }
        with self.path.open("ab") as file:
            file.write(json.dumps(finite).encode() + b"\n")
