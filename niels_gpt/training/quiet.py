"""Running Lightning inside a command or a notebook without side effects on the process."""

import logging
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Silence its tips, and leave logging, the signal handlers and the random number generator as they were."""
    with warnings.catch_warnings(), torch.random.fork_rng([]), ExitStack() as undo:
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        if threading.current_thread() is threading.main_thread():  # after Ctrl-C, Lightning would ignore the next
            undo.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        try:
            yield
        except SystemExit as stop:  # Lightning's answer to Ctrl-C is to end the process
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise
