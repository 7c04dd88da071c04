"""Telling a bad step, which is skipped, and a spike, which passes, from training that has diverged."""

import math
from typing import Any, SupportsFloat

from niels_gpt.runtime.errors import UserError
from niels_gpt.training.amp import PrecisionError
from niels_gpt.training.callbacks.base import State, StepCallback

SPIKE = 3.0  # nats above the lowest smoothed loss: 20 times the perplexity
SMOOTHING_STEPS = 10
MAX_BAD_IN_A_ROW = 30  # an FP16 scaler needs fewer to find its scale


class DivergedError(UserError):
    pass


class _State(State):
    smoothed_loss: float = 0.0
    lowest_loss: float = 0.0
    losses_seen: int = 0
    skipped_in_a_row: int = 0
    wild_in_a_row: int = 0  # the steps of the present spike


class DivergenceGuard(StepCallback):
    """Raises `ValueError` when training has diverged."""

    def __init__(self) -> None:
        self.state = _State()
        self._unread: list[tuple[SupportsFloat, SupportsFloat]] = []  # losses and gradient norms

    @property
    def spike_steps(self) -> int:
        return self.state.wild_in_a_row

    def on_step_end(self) -> None:
        self._unread.append((self.module.step_metrics["train_loss"], self.module.step_metrics["grad_norm"]))
        if self.may_read_metrics or self.module.state.progress == 1:
            self.check_steps()

    def check_steps(self) -> None:
        """Check the losses and gradient norms of all steps since the last check."""
        state, steps, self._unread = self.state, self._unread, []
        risen = collapsed = False
        for loss, grad_norm in steps:
            risen, collapsed = self._note(float(loss), float(grad_norm))
        if state.skipped_in_a_row >= MAX_BAD_IN_A_ROW:
            self._not_finite(f"{state.skipped_in_a_row} gradients in a row were not finite")
        if state.wild_in_a_row >= MAX_BAD_IN_A_ROW or (self.module.state.progress == 1 and (risen or collapsed)):
            rose = f"the loss rose from {state.lowest_loss:.2f} to {state.smoothed_loss:.4g}"
            self._diverged("the model has collapsed, and finds every token equally likely" if collapsed else rose)

    def _note(self, loss: float, grad_norm: float) -> tuple[bool, bool]:
        """Whether the loss has risen, and whether the model has collapsed."""
        state, guessing = self.state, math.log(self.module.model.config.vocab_size)
        state.skipped_in_a_row = 0 if math.isfinite(grad_norm) else state.skipped_in_a_row + 1
        if math.isfinite(loss):
            state.losses_seen += 1
            state.smoothed_loss += (loss - state.smoothed_loss) / min(state.losses_seen, SMOOTHING_STEPS)
            if state.losses_seen == 1:
                state.lowest_loss = max(loss, guessing)  # a first batch may be easy by chance
            elif state.losses_seen >= SMOOTHING_STEPS:
                state.lowest_loss = min(state.lowest_loss, state.smoothed_loss)
        # Activations that overflow in a norm come out as 0: an even guess, from which no gradient leads away.
        collapsed = math.isclose(loss, guessing, rel_tol=1e-5) and not grad_norm > 1e-6
        risen = state.smoothed_loss > state.lowest_loss + SPIKE
        # The smoothed loss lags. One that is far up and worse than guessing is no hard batch, and counts at once.
        plausible = loss <= max(state.lowest_loss + SPIKE, guessing) and not collapsed and not risen
        state.wild_in_a_row = 0 if plausible else state.wild_in_a_row + 1
        return risen, collapsed

    def on_validation_end(self, *_: Any) -> None:
        if not math.isfinite(self.module.val_metrics.get("val_loss", 0)):
            self._not_finite("the validation loss is not finite")

    def check_weights(self) -> None:
        trained = (weight.detach() for weight in self.module.parameters() if weight.requires_grad)
        if not all(bound.isfinite() for weight in trained for bound in weight.aminmax()):  # which copies no weight
            self._diverged("the weights are not finite")

    def _not_finite(self, sign: str) -> None:
        if self.module.precision.precision == "fp16":  # a sound model can exceed its range, as Gemma 3 does
            raise PrecisionError(f"in FP16, {sign}")
        self._diverged(sign)

    def _diverged(self, sign: str) -> None:
        raise DivergedError(
            f"Training diverged at step {self.trainer.global_step}: {sign}. "
            f"Lower {self.module.stage}.lr (now {self.module.recipe.lr:g}), or use precision=fp32."
        )
