"""Ending a stage before its budget is spent, when `fit --finish` asks for that."""

import math
from typing import Any

from niels_gpt.common.console import format_duration, log
from niels_gpt.training.callbacks.base import StepCallback
from niels_gpt.training.callbacks.schedule import Schedule
from niels_gpt.training.speedups.short_context import FULL_LENGTH_EVERY

# The decay's share of the steps so far, from the peak learning rate. From a lower one it is that much shorter.
# For the same total of steps, each doubling gave 0.5% fewer bits per byte, and a 1-sqrt curve gave no more than a line.
DECAY_SHARE = 0.25


class FinishOnRequest(StepCallback):
    """Looks for the request after each step, and then has `Schedule` decay the learning rate and stop.

    The speed-ups need no change, since none of them goes by the share of the budget.
    """

    def on_fit_start(self, *_: Any) -> None:
        self._request = self.claim_folder().finish_request

    def on_train_start(self, *_: Any) -> None:
        self.on_step_end()

    def on_step_end(self) -> None:
        state, step, is_first_rank = self.module.state, self.trainer.global_step, self.trainer.is_global_zero
        if state.early_decay or state.progress == 1 or not step:
            return
        if not any(self.all_reduce_max(is_first_rank and self._request.exists())):
            return
        schedule = self.sibling(Schedule)
        # With a short context, even the shortest decay must hold a step at full length.
        steps = max(FULL_LENGTH_EVERY, math.ceil(DECAY_SHARE * step * schedule.decay_factor()))
        schedule.decay_within(steps)
        if is_first_rank:
            takes = format_duration(steps * state.train_seconds / step)
            log(f"Finishing, as --finish asked: the learning rate falls to zero in {steps:,} steps, or about {takes}.")
