"""What the commands share: the form of their help, and their exit code after an error or a signal."""

import argparse
import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from niels_gpt.common.console import log
from niels_gpt.runtime.errors import UserError


class CommandParser(argparse.ArgumentParser):
    """A command's parser. Its help begins with `examples`, each of which is the arguments after `niels-gpt NAME`."""

    def __init__(self, name: str, description: str | None, *examples: str) -> None:
        super().__init__(f"niels-gpt {name}".strip(), description=description, allow_abbrev=False)
        self.examples = [f"{self.prog} {example}".strip() for example in examples]
        self.appendix = ""  # it ends the help, and unlike an epilog it keeps its lines

    def format_help(self) -> str:
        examples = "".join(f"  {example}\n" for example in self.examples)
        return f"example{'s' * (len(self.examples) > 1)}:\n{examples}\n{super().format_help()}{self.appendix}"


class _Terminated(SystemExit):
    pass


def run_command(
    parser: argparse.ArgumentParser, action: Callable[[argparse.Namespace], object], argv: Sequence[str] | None
) -> int:
    """Run `action` and return the exit code. A user's mistake or a disk fault gives a message, not a traceback."""
    args = parser.parse_args(argv)
    gc.set_threshold(700, 10, 1000)  # importing Lightning makes millions of objects that stay: visit them seldom
    atexit.register(gc.freeze)  # and not at all as Python ends
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _unwinding_on_sigterm():
            action(args)
    except UserError as error:
        log(f"error: {error}")
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
        return 141
    except OSError as error:
        log(f"error: {error}. Check the path, its permissions and the free disk space, then run the command again.")
        return 2
    except KeyboardInterrupt as interruption:
        if code := getattr(interruption, "exit_code", None):  # training has stopped in good order, and said so
            return code
        log("Interrupted. The same command carries on.")
        return 130
    except _Terminated:
        log("Terminated. The same command carries on.")
        raise
    return 0


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that the command cleans up as it does after Ctrl-C."""

    def stop(number: int, frame: object) -> None:
        raise _Terminated(128 + number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


class Interrupted(KeyboardInterrupt):
    """A signal has stopped training. The same call resumes."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of the traceback."""
        return ["Interrupted. Run the cell again to resume."]


def stop_signals() -> list[signal.Signals]:
    """Return the signals that stop training between two steps. Only the main thread can listen for any."""
    if threading.current_thread() is not threading.main_thread():
        return []
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # not under nohup
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]
