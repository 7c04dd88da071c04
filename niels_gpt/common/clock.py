"""Keeping a Mac awake while it trains, and a clock that leaves out the time for which the process stood still."""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

SLEEP_SECONDS = 120  # a shorter pause may be a busy machine, and counts
BEAT_SECONDS = 5


class AwakeClock:
    """A monotonic clock that leaves out Ctrl-Z, a paused virtual machine, and sleep on Windows.

    While `watching`, a thread keeps reading it. A long gap between two readings, in which no processor time was
    used either, counts as a pause.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slept = 0.0
        self._last: tuple[float, float] | None = None  # the monotonic clock and the processor time

    def now(self) -> float:
        with self._lock:
            wall, busy = time.monotonic(), time.process_time()
            if self._last:
                if (idle := (wall - self._last[0]) - (busy - self._last[1])) > SLEEP_SECONDS:
                    self._slept += idle
                self._last = wall, busy
            return wall - self._slept

    @contextmanager
    def watching(self) -> Iterator[None]:
        def beat() -> None:
            while not done.wait(BEAT_SECONDS):
                self.now()

        done, self._last = threading.Event(), (time.monotonic(), time.process_time())
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            with self._lock:
                self._slept, self._last = 0.0, None


clock = AwakeClock()


@contextmanager
def keeping_awake() -> Iterator[None]:
    program = shutil.which("caffeinate") if sys.platform == "darwin" else None
    if program is None:
        yield
        return
    with subprocess.Popen([program, "-i", "-s", "-w", str(os.getpid())]) as helper:  # -w: it ends if we are killed
        try:
            yield
        finally:
            helper.terminate()
