"""Talking to the user: results on standard output, everything else on standard error."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from niels_gpt.common.notebook import in_notebook, live_bar
from niels_gpt.runtime.terminal import printable as printable

LOG_LINE_SECONDS = 15


def log_stream() -> TextIO:
    """Return standard error, except in a notebook, which would paint it red as if all of it were a fault."""
    return sys.stdout if in_notebook() else sys.stderr


def log(message: str) -> None:
    try:
        print(printable(message), file=log_stream(), flush=True)
    except OSError:  # the terminal has closed, or Ctrl-C has ended `tee`: the step must still be saved
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def format_count(value: float, digits: int = 2) -> str:
    """Write a number such as 8,612,000 as 8.6M."""
    value = float(f"{value:.{digits}g}")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < size * 1000:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


@contextmanager
def progress(label: str) -> Iterator[Callable[[float | None, str], None]]:
    """Yield `update(fraction, detail)`: a live bar on a terminal or in a notebook, and a line now and then in a log."""
    if in_notebook():
        with live_bar(label) as update:
            yield update
        return

    if not sys.stderr.isatty():
        last_line = time.monotonic()

        def log_now_and_then(fraction: float | None, detail: str) -> None:
            nonlocal last_line
            if time.monotonic() - last_line >= LOG_LINE_SECONDS:
                last_line = time.monotonic()
                log(f"{label} {detail}" if fraction is None else f"{label} {fraction:.0%} {detail}")

        yield log_now_and_then
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    console = Console(stderr=True, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None, detail="")
        yield lambda fraction, detail: bar.update(
            task, total=None if fraction is None else 1, completed=fraction or 0, detail=detail
        )
