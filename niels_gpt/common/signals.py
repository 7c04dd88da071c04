"""The signals that stop training between two steps."""

import signal
import threading


class Interrupted(KeyboardInterrupt):
    """A signal has stopped training. The same call resumes."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number


def stop_signals() -> list[signal.Signals]:
    """The signals that this thread can listen for."""
    if threading.current_thread() is not threading.main_thread():
        return []
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # not under nohup
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]
