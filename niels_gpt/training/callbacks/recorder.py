"""Leaving a run folder behind a user's own Trainer."""

from typing import Any

from niels_gpt.runtime.errors import UserError
from niels_gpt.training.callbacks.checkpoint import RunCheckpoint
from niels_gpt.training.callbacks.logs import MetricsWriter, SampleWriter
from niels_gpt.training.callbacks.signals import GracefulStop


class RunRecorder(RunCheckpoint):
    """Writes the run that `report`, `evaluate` and `export` open. Your Trainer still decides when to validate."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        present = [type(each) for each in trainer.callbacks]
        if RunCheckpoint in present:
            raise UserError("`fit` and RunCheckpoint write the run already. Leave out RunRecorder.")
        writers = [kind() for kind in (MetricsWriter, SampleWriter) if kind not in present]
        trainer.callbacks = [*writers, *trainer.callbacks]  # a new list, since Lightning is going through the old one
        for writer in writers:
            writer.setup(trainer, pl_module, stage)

    def on_validation_end(self, *_: Any) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.save(finished=False)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        interrupted = any(isinstance(each, GracefulStop) and each.received for each in trainer.callbacks)
        self.save(finished=bool(self.module.val_metrics) and not interrupted)  # a summary needs a validation
