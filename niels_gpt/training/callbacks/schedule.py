"""How far a stage has come through its budget, and the learning rate that goes with that."""

from typing import Any

from pydantic import NonNegativeFloat

from niels_gpt.common.clock import clock
from niels_gpt.training.callbacks.base import State, StepCallback
from niels_gpt.training.closing import closing_seconds
from niels_gpt.training.trainer_options import check_lr_schedulers

MIN_REWARMUP_STEPS = 20


class _State(State):
    seconds: NonNegativeFloat = 0.0  # spent on this stage, over all its resumes
    preparing_seconds: float = 0.0  # those that went before training could begin
    reserved_seconds: float = 0.0  # for the last validation and checkpoints
    budget: list[float | None] = []  # steps and seconds


class Schedule(StepCallback):
    """A warm-up, a plateau, then a straight line down to zero at the end of the budget, where it stops the Trainer.

    A budget in time counts on a clock that stands still while a laptop sleeps. `fit` gives the time at which it
    `started` on the stage, and then the budget also covers what it does before and after training.
    """

    def __init__(self, started: float | None = None) -> None:
        self.state, self._given_start = _State(), started
        self._started = clock.now()
        self._validation_started: float | None = None
        self._budget_spent = 0.0  # from 0 to 1
        self._closes, self._closing_seconds = started is not None, 0.0

    def on_fit_start(self, *_: Any) -> None:
        check_lr_schedulers(self.trainer)
        options, train_state = self.module.options, self.module.state
        self._started = (clock.now() if self._given_start is None else self._given_start) - self.state.seconds
        self._given_start = None
        before, budget = train_state.progress, [self.steps, options.time]
        self._note_preparation()
        if budget != self.state.budget:
            had_fallen = before >= 1 - options.decay_fraction or train_state.early_decay
            train_state.early_decay = None
            if had_fallen and self._update() < before:
                train_state.warmup_start = self.trainer.global_step
        self.state.budget, train_state.summary = budget, None
        self._update()

    def on_train_start(self, *_: Any) -> None:
        self._note_validation()
        self._note_preparation()
        if self.module.state.progress < 1 or not self.trainer.global_step:  # a stage takes at least one step
            self._update()
        else:
            self.trainer.should_stop = True
        self._set_lr()

    def on_step_end(self) -> None:
        self.trainer.should_stop |= self._update() == 1
        self._set_lr()

    def on_validation_start(self, *_: Any) -> None:
        self._validation_started = clock.now()

    def on_train_batch_start(self, *_: Any) -> None:
        self._note_validation()

    def on_sanity_check_end(self, *_: Any) -> None:
        self._note_validation()  # Otherwise the other callbacks' `on_train_start` would count as validation time.

    def on_train_end(self, *_: Any) -> None:
        self.state.seconds = self.elapsed()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"seconds": self.elapsed()} if self.trainer.state.status == "running" else {})

    @property
    def steps(self) -> int | None:
        """The budget in steps. It changes if a stream turns out shorter than planned."""
        return self.module.datamodule.data.max_steps

    def elapsed(self) -> float:
        return clock.now() - self._started

    def seconds_left(self) -> float:
        progress = max(self.module.state.progress, 1e-9)
        training = (self.elapsed() - self.state.preparing_seconds) * (1 - progress) / progress
        return training + self.state.reserved_seconds + self._closing_seconds

    def decay_factor(self) -> float:
        """The share of the peak learning rate that the decay has left."""
        step, fraction = self.trainer.global_step, self.module.options.decay_fraction
        factor = min((1 - self._budget_spent) / fraction, 1.0) if fraction and step else 1.0  # the first step learns
        if self.module.state.early_decay:
            first, last = self.module.state.early_decay
            factor *= max(last - step, 0) / (last - first)
        return factor

    def decay_within(self, steps: int) -> None:
        """Bring the learning rate to zero over the next `steps`, and stop there."""
        self.module.state.early_decay = self.trainer.global_step, self.trainer.global_step + steps

    def _note_preparation(self) -> None:
        self.state.preparing_seconds += (elapsed := self.elapsed()) - self.state.seconds
        self.state.seconds = elapsed

    def _note_validation(self) -> None:
        """Reserve as much time as the last validation took, with the samples and checkpoints that followed it."""
        if self._validation_started is not None:
            self.state.reserved_seconds, self._validation_started = clock.now() - self._validation_started, None

    def _update(self) -> float:
        """The progress, by whichever budget runs out first. Rank 0's clock decides."""
        state, progress = self.state, self.trainer.global_step / self.steps if self.steps else 0.0
        if seconds := self.module.options.time:
            if self._closes:
                self._closing_seconds = closing_seconds(self.module, seconds, state.reserved_seconds)
            available = seconds - state.preparing_seconds - state.reserved_seconds - self._closing_seconds
            by_time = (self.elapsed() - state.preparing_seconds) / available if available > 0 else 1.0
            progress = max(progress, *self.all_reduce_max(by_time * self.trainer.is_global_zero))
        self._budget_spent = min(progress, 1.0)
        if early_decay := self.module.state.early_decay:
            progress = max(progress, self.trainer.global_step / early_decay[1])
        self.module.state.progress = min(progress, 1.0)
        return self.module.state.progress

    def _set_lr(self) -> None:
        if self.trainer.lr_scheduler_configs:  # a subclass has brought a scheduler of its own
            return
        step, start = self.trainer.global_step, self.module.state.warmup_start
        warmup = max(self.module.recipe.warmup_steps, MIN_REWARMUP_STEPS if start else 0)
        if self.steps:
            warmup = max(0, min(warmup, (self.steps - start) // 4))
        rising = (step - start + 1) / (warmup + 1)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group.setdefault("peak_lr", group["lr"]) * min(rising, 1.0) * self.decay_factor()
