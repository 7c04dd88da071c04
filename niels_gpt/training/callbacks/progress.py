"""What the terminal or the notebook shows of training."""

from contextlib import ExitStack
from typing import Any

from niels_gpt.common.console import Point, format_duration, in_notebook, live_bar, log, loss_curve, progress
from niels_gpt.config.stages import STAGES
from niels_gpt.training.callbacks.base import StepCallback
from niels_gpt.training.callbacks.schedule import Schedule

CURVE_POINTS = 320  # at most


class Progress(StepCallback):
    """A bar through the budget, and a line for each validation. Lightning's bars count epochs.

    In a notebook, the loss curve grows above the bar.
    """

    def __init__(self) -> None:
        self._bar, self._loss = ExitStack(), ""
        self._train_losses: dict[int, Point] = {}  # the latest in each stretch of the budget
        self._val_losses: list[Point] = []

    def on_train_start(self, *_: Any) -> None:
        if self.trainer.is_global_zero:
            if self.module.state.progress == 1 and not self.trainer.global_step:
                log("The time ran out before training could begin, so it takes a single step. Give a larger --time.")
            bar = live_bar(self.module.stage, self._curve) if in_notebook() else progress(self.module.stage)
            self._update = self._bar.enter_context(bar)

    @property
    def _metric(self) -> str:
        return STAGES[self.module.stage].metric

    def _curve(self) -> str:
        return loss_curve(list(self._train_losses.values()), self._val_losses, self._metric)

    def on_step_end(self) -> None:
        if self.trainer.is_global_zero:
            state = self.module.state
            if self.may_read_metrics:
                value = float(self.module.step_metrics[f"train_{self._metric}"])
                self._loss = f", {self._metric} {value:.3f}"
                self._train_losses[int(state.progress * CURVE_POINTS)] = state.progress, value
            speed = f", {state.tokens / state.train_seconds:,.0f} tokens/s" if state.train_seconds else ""
            left = f", {format_duration(self.sibling(Schedule).seconds_left())} left" if state.progress < 1 else ""
            self._update(state.progress, f"step {self.trainer.global_step:,}{self._loss}{speed}{left}")

    def on_validation_end(self, *_: Any) -> None:
        if self.trainer.is_global_zero and (metrics := self.module.val_metrics):
            self._val_losses.append((self.module.state.progress, metrics[f"val_{self._metric}"]))
            spec, sources = STAGES[self.module.stage], metrics["val_sources"]
            each = ", ".join(f"{name} {spec.shown(source['val_loss'])}" for name, source in sources.items())
            log(
                f"{spec.name} step {self.trainer.global_step:,}: validation {spec.metric} "
                + spec.shown(metrics["val_loss"])
                + (f" ({each})" if len(sources) > 1 else "")
                + "".join(f", {text.format(metrics[key])}" for key, text in self.module.shown_metrics.items())
            )

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self._bar.close()
