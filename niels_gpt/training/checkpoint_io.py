"""Saving checkpoints so that a crash leaves the old file or the new one."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from niels_gpt.common.storage import atomic_write
from niels_gpt.runtime.errors import UserError


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own goes through the system's temp folder, which is not atomic, and swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(Path(path)) as file:
                torch.save(checkpoint, file)
                file.flush()
                if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                    raise UserError(f"A checkpoint cannot hold a {unsafe[0]}. Keep a callback's state to plain values.")
        except (OSError, RuntimeError) as error:  # torch wraps a failed write in the second
            cause = error if isinstance(error, OSError) else error.__context__ or error
            raise OSError(f"Could not write {path} ({cause}). The earlier checkpoints are intact") from None
