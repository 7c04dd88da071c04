"""Talking to the user: results on standard output, everything else on standard error.

In a notebook, progress and pages go through IPython's own displays, which need no widget and no script.
"""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Any, TextIO

from niels_gpt.runtime.terminal import printable as printable

LOG_LINE_SECONDS = 15
REDRAW_SECONDS = 1.0
BLUE, ORANGE = "#3b82e0", "#e07b1f"  # both show on light and on dark themes

Point = tuple[float, float]


def in_notebook() -> bool:
    """Tell whether this is the kernel of Jupyter, Colab or VS Code. IPython in a terminal has none."""
    return "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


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


@contextmanager
def live_bar(label: str, figure: Callable[[], str] | None = None) -> Iterator[Callable[[float | None, str], None]]:
    """Yield `update(fraction, detail)`. A bar under the HTML of a `figure` stays, and any other goes at the end."""
    from IPython.display import DisplayHandle

    handle, shown, drawn_at = DisplayHandle(), False, -math.inf if figure else time.monotonic()
    latest: tuple[float | None, str] = None, ""

    def draw() -> None:
        nonlocal shown, drawn_at
        fraction, detail = latest
        text = printable(f"{label} {detail}" if fraction is None else f"{label} {fraction:.0%} {detail}")
        value = "" if fraction is None else f' value="{fraction:.3f}"'
        html = (  # The classes keep MathJax from reading a file's name as a formula.
            f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:640px">{figure() if figure else ""}'
            f'<progress{value} style="width:100%;accent-color:{BLUE}"></progress><br>{escape(text)}</div>'
        )
        (handle.update if shown else handle.display)({"text/html": html, "text/plain": text}, raw=True)
        shown, drawn_at = True, time.monotonic()

    def update(fraction: float | None, detail: str) -> None:
        nonlocal latest
        latest = fraction, detail
        if time.monotonic() - drawn_at >= REDRAW_SECONDS:
            draw()

    try:
        yield update
    finally:
        if shown and figure:
            draw()
        elif shown:
            handle.update({"text/plain": ""}, raw=True)


def loss_curve(training: list[Point], validation: list[Point], name: str = "loss") -> str:
    """Draw losses against the progress from 0 to 1, so that the curve ends where the bar under it does."""
    losses = [loss for _, loss in training + validation if math.isfinite(loss)]
    low, high = min(losses, default=0), max(losses, default=0)

    def placed(points: list[Point]) -> list[Point]:
        finite = ((progress, loss) for progress, loss in points if math.isfinite(loss))
        return [(round(640 * x, 1), round(24 + 120 * (high - y) / (high - low or 1), 1)) for x, y in finite]

    line = " ".join(f"{x},{y}" for x, y in placed(training))
    dots = "".join(f'<circle cx="{x}" cy="{y}" r="4" fill="{ORANGE}"/>' for x, y in placed(validation))
    return (
        '<svg viewBox="-5 0 650 164" style="width:100%" font-size="12" fill="currentColor">'
        '<path d="M0 24H640M0 144H640" stroke="currentColor" opacity="0.2"/>'
        f'<text y="16">{high:.3g}</text><text y="160">{low:.3g}</text>'
        f'<text x="640" y="16" text-anchor="end"><tspan fill="{BLUE}">training {name}</tspan>'
        f'<tspan fill="{ORANGE}" dx="16">validation {name}</tspan></text>'
        f'<polyline points="{line}" fill="none" stroke="{BLUE}" stroke-width="1.5"/>{dots}</svg>'
    )


class DictWithPage(dict[str, Any]):
    """A dictionary that a notebook shows as an HTML page."""

    def __init__(self, values: dict[str, Any], page: str) -> None:
        super().__init__(values)
        # Without a base, a link to a section would load the notebook's own address into the frame.
        self._page = page.replace("<head>", '<head><base href="about:srcdoc">', 1)

    def _repr_html_(self) -> str:
        """The frame keeps the page's styles and the notebook's apart, and runs no script."""
        style = "width:100%;height:640px;border:0;resize:vertical"
        return f'<iframe sandbox title="Report" style="{style}" srcdoc="{escape(self._page)}"></iframe>'
