"""Calling a function in a process of its own, which may run out of memory, hang or crash."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import psutil

from niels_gpt.common.memory import is_out_of_memory

POLL_SECONDS = 0.02
SPARE_MEMORY_SHARE = 0.03  # with less than this free, a machine swaps or stalls
Status = Literal["ok", "oom", "timeout", "error"]
Ending = tuple[Status, Any]  # with the function's result, or else what went wrong in words


def isolated(function: Callable[[], Any], log: Path, timeout: float, max_resident_bytes: int | None = None) -> Ending:
    """What the process prints goes to `log`, which is kept only after an error."""
    # A server that has done the imports of `fit` saves seconds for each candidate. On macOS, forking is not safe.
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["niels_gpt.autotune.planner", "niels_gpt.autotune.sweep"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(function, sender, log))
    process.start()
    try:
        status, value = _watch(process, receiver, time.monotonic() + timeout, max_resident_bytes)
    finally:
        if process.is_alive():
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):  # such as compilers
                    with suppress(psutil.Error):
                        child.kill()
            process.kill()
        process.join()
    if status != "error":
        log.unlink(missing_ok=True)
    return status, value


def _watch(process: Any, receiver: Connection, deadline: float, max_resident_bytes: int | None) -> Ending:
    while process.is_alive() and not receiver.poll(POLL_SECONDS):
        if time.monotonic() > deadline:
            return "timeout", "it did not finish in time"
        with suppress(psutil.Error):
            if max_resident_bytes and psutil.Process(process.pid).memory_info().rss > max_resident_bytes:
                return "oom", "it went over the memory cap"
        memory = psutil.virtual_memory()
        if memory.available < SPARE_MEMORY_SHARE * memory.total:
            return "oom", "the machine was about to swap"
    if receiver.poll():
        return receiver.recv()
    if process.exitcode >= 0:
        return "error", f"it ended with exit code {process.exitcode}"
    if process.exitcode == -signal.SIGKILL:
        return "oom", "the system killed it"
    return "error", f"it crashed: {signal.strsignal(-process.exitcode)}"


def _serve(function: Callable[[], Any], sender: Connection, log: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep ends us, so that Ctrl-C is not taken for a crash
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if Linux must kill something, let it be us
    with log.open("wb") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    try:
        sender.send(("ok", function()))
    except Exception as error:
        traceback.print_exc()
        first_line = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        sender.send(("oom" if is_out_of_memory(error) else "error", first_line[:200]))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
