"""A callback that writes a log in JSON Lines."""

import json
import math
import os
from contextlib import suppress
from typing import Any, ClassVar

from pydantic import NonNegativeInt, TypeAdapter

from niels_gpt.common.storage import sync
from niels_gpt.runtime.errors import UserError
from niels_gpt.training.callbacks.base import StepCallback


class JsonlLogger(StepCallback):
    """A resume cuts the log back to its checkpoint. Lightning's CSVLogger would delete it instead."""

    name: ClassVar[str]  # of the file in a `StageFolder`
    size = 0

    def on_fit_start(self, *_: Any) -> None:
        self.path = getattr(self.claim_folder(), self.name)
        if self.path.exists() and not self.path.is_file():
            raise UserError(f"{self.path} is a folder, a pipe or a device, where a log belongs. Remove it.")
        if self.trainer.is_global_zero:
            with self.path.open("a+b") as file:
                file.seek(0)
                self.size = file.truncate(file.read(min(self.size, self.path.stat().st_size)).rfind(b"\n") + 1)

    def append(self, entry: dict[str, Any]) -> None:
        entry = entry | {
            key: None for key, value in entry.items() if isinstance(value, float) and not math.isfinite(value)
        }
        try:
            with self.path.open("ab") as file:
                file.write(json.dumps(entry).encode() + b"\n")
        except OSError as error:
            with suppress(OSError):
                os.truncate(self.path, self.size)  # a full disk takes part of a line
            error.filename = str(self.path)
            raise
        self.size = self.path.stat().st_size

    def state_dict(self) -> dict[str, Any]:
        if self.size:  # so that a checkpoint never counts on lines that a power cut would lose
            sync(self.path)
        return {f"{self.name}_size": self.size}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.size = TypeAdapter(NonNegativeInt).validate_python(state_dict[f"{self.name}_size"])
