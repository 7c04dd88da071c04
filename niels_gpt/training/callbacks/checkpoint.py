"""Writing the checkpoints and the summary of a run's stage."""

import math
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from niels_gpt.common.console import log
from niels_gpt.common.storage import atomic_write, move_aside, write_json
from niels_gpt.runs.records import Summary
from niels_gpt.runs.resume import mark_finished
from niels_gpt.runtime.errors import UserError
from niels_gpt.training.callbacks.base import State, StepCallback
from niels_gpt.training.callbacks.divergence import DivergedError, DivergenceGuard
from niels_gpt.training.callbacks.schedule import Schedule

KEPT_IN_BEST = {"state_dict", "global_step", "pytorch-lightning_version", "hyper_parameters"}


class _State(State):
    best: dict[str, Any] = {}


def _rank(metrics: dict[str, Any]) -> tuple[float, float]:
    return -metrics.get("val_exact_match", 0), metrics.get("val_loss", math.inf)


class RunCheckpoint(StepCallback):
    """Writes `best.ckpt` and `last.ckpt` when `Cadence` says so, and keeps the last but one in reserve.

    Lightning's ModelCheckpoint can leave `last.ckpt` at the older best, and keeps no reserve against damage.
    """

    def __init__(self) -> None:
        self.state, self._saving_best = _State(), False
        self.saved_step: int | None = None  # since this Trainer began

    def on_fit_start(self, *_: Any) -> None:
        self.folder = self.claim_folder()
        if not self.trainer.global_step:  # an earlier Trainer may have had this callback
            self.state = _State()

    def on_train_start(self, *_: Any) -> None:
        if self.trainer.is_global_zero:
            write_json(self.folder.resolved_settings, self.module.resolved_settings())
            self.folder.summary.unlink(missing_ok=True)

    def save(self, finished: bool) -> None:
        """`last.ckpt` comes after `best.ckpt` and the logs, so that a resume can redo whatever it lacks."""
        folder, step, metrics = self.folder, self.trainer.global_step, self.module.val_metrics
        if metrics and _rank(metrics) < _rank(self.state.best):
            self.state.best = {"step": step, **metrics}
            self._saving_best = True
            self.trainer.save_checkpoint(folder.best, weights_only=False)
        if finished:
            self.module.state.summary = self._summary()
        if self.trainer.is_global_zero and folder.last.exists():
            folder.previous.unlink(missing_ok=True)
            try:
                os.link(folder.last, folder.previous)
            except OSError:  # FAT and some network drives have no hard links
                with folder.last.open("rb") as original, atomic_write(folder.previous) as copy:
                    shutil.copyfileobj(original, copy)
        self.trainer.save_checkpoint(folder.last, weights_only=False)
        self.saved_step = step
        if self.trainer.is_global_zero:
            folder.fallback.unlink(missing_ok=True)  # the checkpoint now holds what it said
            if any(source.extensions for source in self.module.datamodule.data.sources.values()):
                write_json(folder.resolved_settings, self.module.resolved_settings())  # with the parts read since
            if self.module.state.summary:
                mark_finished(folder, self.module.state.summary)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """`best.ckpt` needs no training state. `weights_only` would pass over callbacks such as WeightAveraging."""
        if self._saving_best:
            for key in checkpoint.keys() - KEPT_IN_BEST:
                del checkpoint[key]
        self._saving_best = False

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """A loss shows the harm of the update before it, so the checkpoint just before a divergence is withdrawn."""
        if not (isinstance(exception, DivergedError) and trainer.is_global_zero):
            return
        if self.saved_step == trainer.global_step - self.sibling(DivergenceGuard).spike_steps:
            log(f"The checkpoint of step {self.saved_step} was harmed, and is now {move_aside(self.folder.last)}.")
            if self.folder.previous.exists():
                self.folder.previous.replace(self.folder.last)

    def _summary(self) -> dict[str, Any]:
        state, data, step = self.module.state, self.module.datamodule.data, self.trainer.global_step
        draws = step * self.module.options.batch_size
        summary = {
            "stage": self.module.stage,
            "steps": step,
            "epochs": draws / sum(map(len, data.train.values())),
            "tokens": state.tokens,
            "train_seconds": state.train_seconds,
            "seconds": self.sibling(Schedule).elapsed(),
            "tokens_per_second": state.tokens / (state.train_seconds or math.inf),
            **self.module.val_metrics,
            **self.module.summary_metrics(),
            "val_held_out": data.held_out,
            "initial_val_loss": state.initial_val_loss,
            "best": self.state.best,
            "mix": data.usage(draws),
            "padding_fraction": state.padding / (state.tokens + state.padding),
            "skipped_steps": int(state.skipped_steps),
            "finished_early": bool(state.early_decay),
        }
        return Summary.model_validate(summary).model_dump()


class AtomicCheckpointIO(TorchCheckpointIO):
    """Saves atomically. Lightning's own goes through the system's temp folder, and swallows a PermissionError."""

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
