"""Stopping between steps on a signal."""

import signal
from typing import Any

from niels_gpt.common.cli import stop_signals
from niels_gpt.training.callbacks.base import StepCallback


class GracefulStop(StepCallback):
    """On Ctrl-C, SIGTERM or SIGHUP to any rank, all finish the step and stop. A second Ctrl-C stops at once.

    Lightning's own handler stops in mid-step and saves nothing. Lightning puts the earlier handlers back afterwards.
    """

    def __init__(self) -> None:
        self.received = self._own = 0  # the signal's number, once all ranks know of it

    def on_sanity_check_start(self, *_: Any) -> None:
        self.on_train_start()

    def on_train_start(self, *_: Any) -> None:
        for number in stop_signals():
            signal.signal(number, self._note)

    def on_step_end(self) -> None:
        self.on_train_end()
        self.trainer.should_stop |= bool(self.received)

    def on_train_end(self, *_: Any) -> None:
        self.received = int(*self.all_reduce_max(self._own))

    def _note(self, number: int, frame: object) -> None:
        if self._own and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._own = self._own or number
