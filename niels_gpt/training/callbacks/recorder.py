"""Leaving a run folder behind a user's own Trainer."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from niels_gpt.common.storage import locked
from niels_gpt.runtime.errors import UserError
from niels_gpt.training.callbacks.checkpoint import RunCheckpoint
from niels_gpt.training.callbacks.finish import FinishOnRequest
from niels_gpt.training.callbacks.logs import MetricsWriter, SampleWriter
from niels_gpt.training.callbacks.signals import GracefulStop


class RunRecorder(RunCheckpoint):
    """Writes the run that `report`, `evaluate` and `export` open. Your Trainer still decides when to validate."""

    _lock: ExitStack | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        present = [type(each) for each in trainer.callbacks]
        if RunCheckpoint in present:
            raise UserError("`fit` and RunCheckpoint write the run already. Leave out RunRecorder.")
        added = [kind() for kind in (FinishOnRequest, MetricsWriter, SampleWriter) if kind not in present]
        trainer.callbacks = [*added, *trainer.callbacks]  # a new list, since Lightning is going through the old one
        for callback in added:
            callback.setup(trainer, pl_module, stage)
        if stage == "fit" and trainer.is_global_zero:
            self._lock = ExitStack()
            self._lock.enter_context(locked(Path(pl_module.settings.run_dir), "run", wait=False))

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self.teardown()

    def on_validation_end(self, *_: Any) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.save(finished=False)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        interrupted = any(isinstance(each, GracefulStop) and each.received for each in trainer.callbacks)
        self.save(finished=bool(self.module.val_metrics) and not interrupted)  # a summary needs a validation
