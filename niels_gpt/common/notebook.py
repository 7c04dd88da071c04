"""Progress and pages in a notebook, through IPython's own displays. They need no widget and no script."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Any

from niels_gpt.runtime.terminal import printable

REDRAW_SECONDS = 1.0
BLUE, ORANGE = "#3b82e0", "#e07b1f"  # both show on light and on dark themes

Point = tuple[float, float]


def in_notebook() -> bool:
    """Tell whether this is the kernel of Jupyter, Colab or VS Code. IPython in a terminal has none."""
    return "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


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
