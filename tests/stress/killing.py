"""Running a command in a process of its own, and killing it with SIGKILL at a chosen moment."""

import importlib
import os
import signal
import sys
from contextlib import suppress
from typing import NamedTuple

import psutil
from forking import forks

FILE_EVENTS = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink", "os.chmod", "os.truncate"}


class Outcome(NamedTuple):
    killed: bool
    seconds: float  # of processor time
    changes: int  # to files and folders, as far as Python made them: a library's native code is not seen


def run_killable(command, log, *, after_seconds=None, at_change=None):
    """Run a command, such as `["export", "--out", folder]`, which must succeed unless it is killed.

    It and its children are killed `after_seconds` of their processor time, which a busy machine does not shift, or
    just before the change to a file or folder with the number `at_change`, counted from 1. The second finds moments
    that are too short for a clock to hit, such as between two renames.
    """
    changes, seconds = forks.RawValue("Q"), 0.0
    child = forks.Process(target=_run_in_child, args=(list(map(str, command)), log, changes, at_change))
    child.start()
    try:
        while child.is_alive():
            seconds = max(seconds, _processor_seconds(child.pid))
            if after_seconds is not None and seconds >= after_seconds:
                break
            child.join(0.02)
    finally:
        if child.is_alive():
            with suppress(ProcessLookupError, PermissionError):  # It has yet to form its group, or is already dying.
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()
        child.join()
    assert child.exitcode in (0, -signal.SIGKILL), log.read_text()[-3000:]
    return Outcome(child.exitcode != 0, seconds, changes.value)


def _processor_seconds(pid):
    """Children count too, since most of an export's time goes to the child that checks it."""
    try:
        process = psutil.Process(pid)
        return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children(recursive=True)))
    except psutil.NoSuchProcess:
        return 0.0


def _run_in_child(command, log, changes, at_change):
    def count_change(event, args):
        if event in FILE_EVENTS or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
            changes.value += 1
            if changes.value == at_change:
                os.killpg(os.getpid(), signal.SIGKILL)

    os.setpgid(0, 0)
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    main = importlib.import_module(f"niels_gpt.{command[0]}").main
    sys.addaudithook(count_change)
    sys.exit(main(command[1:]))
