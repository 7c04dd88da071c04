"""When to validate, save and stop."""

import math
from typing import Any

from niels_gpt.common.clock import clock
from niels_gpt.training.callbacks.base import State, StepCallback
from niels_gpt.training.callbacks.checkpoint import RunCheckpoint
from niels_gpt.training.callbacks.divergence import DivergenceGuard
from niels_gpt.training.callbacks.signals import GracefulStop

VALIDATIONS = 10  # over the budget at most, unless `eval_every` is set
MIN_STEPS_BETWEEN_VALIDATIONS = 25  # or one pass over the data, which is enough to overfit a little of it


class _State(State):
    evaluated_step: int = 0
    evaluated_progress: float = 0.0


class Cadence(StepCallback):
    """Decides between optimizer steps, and alike on all ranks. Lightning's own intervals count micro-batches.

    It takes over the Trainer's validation settings. Put it after the callbacks that it is given.
    """

    def __init__(
        self,
        checkpoint: RunCheckpoint | None = None,
        stop: GracefulStop | None = None,
        guard: DivergenceGuard | None = None,
    ) -> None:
        self.checkpoint, self.stop, self.guard, self.state = checkpoint, stop, guard, _State()
        self._stop_asked = self._finished = False

    def on_fit_start(self, *_: Any) -> None:
        """Lightning's sanity check validates the starting model, and a resumed one whose budget is already spent."""
        trainer, module = self.trainer, self.module
        trainer.val_check_interval, trainer.check_val_every_n_epoch = 1, None  # `limit_val_batches` is the switch
        trainer.fit_loop.epoch_loop.max_steps = -1  # `Schedule` asks to stop, after which the stage is finished
        baseline = module.provenance["base"] or module.provenance["stages"] or module.options.time
        wanted = module.state.progress == 1 if trainer.global_step else baseline
        trainer.num_sanity_val_steps = math.inf if wanted else 0
        self.state.evaluated_progress = min(self.state.evaluated_progress, module.state.progress)  # a larger budget

    def on_train_start(self, *_: Any) -> None:
        self._saved_at = clock.now()
        if not self.trainer.global_step:
            self.module.state.initial_val_loss = self.module.val_metrics.get("val_loss")
        elif self.trainer.should_stop:
            self._finished = True
            self._save()

    def on_train_batch_end(self, *_: Any) -> None:
        trainer, options, step = self.trainer, self.module.options, self.trainer.global_step
        self._stop_asked |= trainer.should_stop
        trainer.should_stop, trainer.limit_val_batches = False, 0
        if not self.module.step_metrics:
            return
        overdue = trainer.is_global_zero and clock.now() - self._saved_at >= options.checkpoint_time
        trainer.should_stop, overdue = map(bool, self.all_reduce_max(self._stop_asked, overdue))
        interrupted = self.stop and self.stop.received and self.module.state.progress < 1
        self._finished = trainer.should_stop and not interrupted
        # An interruption waits for no validation, unless one is due: a resume would not make up for it.
        validate = self._finished or self._validation_is_due()
        save = trainer.should_stop or overdue or (options.checkpoint_every and step % options.checkpoint_every == 0)
        if self.guard and (validate or save):
            self.guard.check_steps()
            if self.guard.spike_steps and not self._finished:
                return
        if validate:
            self.state = _State(evaluated_step=step, evaluated_progress=self.module.state.progress)
            trainer.limit_val_batches = 1.0
        elif save:
            self._save()

    def on_validation_end(self, *_: Any) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            if not (self.stop and self.stop.received):  # as by EarlyStopping
                self._finished = self.trainer.should_stop = bool(*self.all_reduce_max(self.trainer.should_stop))
            self._save()

    def _validation_is_due(self) -> bool:
        step, options, data = self.trainer.global_step, self.module.options, self.module.datamodule.data
        if options.eval_every:
            return step % options.eval_every == 0
        crossed = int(self.module.state.progress * VALIDATIONS) > int(self.state.evaluated_progress * VALIDATIONS)
        epoch = sum(map(len, data.train.values())) / options.batch_size
        return crossed and step - self.state.evaluated_step >= min(MIN_STEPS_BETWEEN_VALIDATIONS, epoch)

    def _save(self) -> None:
        if self.checkpoint:
            if self.guard:
                self.guard.check_weights()
            self.checkpoint.save(self._finished)
        self._saved_at = clock.now()
