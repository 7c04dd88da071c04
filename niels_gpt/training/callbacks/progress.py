"""What the terminal shows of training."""

from contextlib import ExitStack
from typing import Any

from niels_gpt.common.console import format_duration, log, progress
from niels_gpt.training.callbacks.base import StepCallback
from niels_gpt.training.callbacks.schedule import Schedule


class Progress(StepCallback):
    """A bar through the budget, on standard error, and a line for each validation. Lightning's bars count epochs."""

    def __init__(self) -> None:
        self._bar, self._loss = ExitStack(), ""

    def on_train_start(self, *_: Any) -> None:
        if self.trainer.is_global_zero:
            if self.module.state.progress == 1 and not self.trainer.global_step:
                log("The time ran out before training could begin, so it takes a single step. Give a larger --time.")
            self._update = self._bar.enter_context(progress(self.module.stage))

    def on_step_end(self) -> None:
        if self.trainer.is_global_zero:
            state, left = self.module.state, format_duration(self.sibling(Schedule).seconds_left())
            speed = f"{state.tokens / state.train_seconds:,.0f} tokens/s, " if state.train_seconds else ""
            if self.may_read_metrics:
                self._loss = f"loss {float(self.module.step_metrics['train_loss']):.3f}, "
            self._update(state.progress, f"step {self.trainer.global_step:,}, {self._loss}{speed}{left} left")

    def on_validation_end(self, *_: Any) -> None:
        if self.trainer.is_global_zero and (metrics := self.module.val_metrics):
            each = ", ".join(f"{name} {source['val_loss']:.3f}" for name, source in metrics["val_sources"].items())
            log(
                f"{self.module.stage} step {self.trainer.global_step:,}: validation loss {metrics['val_loss']:.3f}"
                + (f" ({each})" if len(metrics["val_sources"]) > 1 else "")
                + f", perplexity {metrics['val_perplexity']:,.1f}, {metrics['val_bits_per_byte']:.3f} bits per byte"
                + (f", chosen is likelier in {metrics['val_accuracy']:.1%}" if "val_accuracy" in metrics else "")
            )

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self._bar.close()
