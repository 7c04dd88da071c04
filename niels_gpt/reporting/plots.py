"""The plots of a stage and their axes, laid out in percent so that the page can give them any size."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from niels_gpt.common.console import format_count
from niels_gpt.config.stages import STAGES
from niels_gpt.reporting.history import History, Label

INTERVALS = 5  # between the least value and the greatest, at most
MINUTE, HOUR = 60, 3600
MAX_POINTS = 240  # of a line; beyond that, neighbours are merged
SPIKY = ("grad_norm", "peak_memory_bytes")  # an average of neighbours would hide their spikes
KINDS = {"train": "training", "val": "validation"}  # of a line, by the prefix of its metric
SMALL_PLOTS = [  # the title, the unit and the metrics of each
    ("Length of the answers", "tokens", "train_answer_tokens", "val_answer_tokens"),
    ("Reward margin", "chosen less rejected", "val_reward_margin"),
    ("Accuracy", "share of pairs whose chosen answer is likelier", "val_accuracy"),
    ("Chosen answers", "log-probability per token", "val_chosen_log_prob"),
    ("Groups without a signal", "share whose answers all got one reward", "groups_without_signal"),
    ("Learning rate", "of the blocks", "lr"),
    ("Gradient norm", "before clipping", "grad_norm"),
    ("Throughput", "tokens per second", "tokens_per_second"),
    ("Peak memory", "GiB", "peak_memory_bytes"),
]

Point = tuple[float, float]


class Axis(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


def value_axis(low: float, high: float) -> Axis:
    """Return an axis from the round number below `low` to the one above `high`."""
    if high - low <= abs(high) * 1e-3:  # a flat line
        low, high = sorted((low * 0.9, high * 1.1)) if high else (0, 1)
    step = _round_step(high - low)
    ticks = [step * number for number in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
    decimals = max(0, -math.floor(math.log10(step)))
    plain = abs(high) < 1000 and decimals <= 4
    return Axis(
        ticks[0], ticks[-1], {tick: f"{tick:.{decimals}f}" if plain else format_count(tick, 5) for tick in ticks}
    )


def progress_axis(end: float, in_seconds: bool) -> Axis:
    """Return an axis from 0 to `end` seconds or tokens."""
    unit, name = (HOUR, " h") if end > 3 * HOUR else (MINUTE, " min") if end > 3 * MINUTE else (1, " s")
    end, unit, name = (max(end, 1e-3), unit, name) if in_seconds else (max(end, 1), 1, "")
    step = _round_step(end / unit)
    ticks = [step * number for number in range(math.floor(end / unit / step + 1e-9) + 1)]
    return Axis(0, end, {tick * unit: format_count(tick, 5) + name for tick in ticks})


def _round_step(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / INTERVALS))
    return next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= INTERVALS + 1e-9)


class Line(NamedTuple):
    run: Label
    kind: str  # "training", "validation" or "plain"; style.css draws each its way
    points: list[Point]


class Plot:
    """A line for each run and each of the metrics `keys` that it has logged. A plot without lines is not shown."""

    def __init__(self, histories: list[History], title: str, unit: str, *keys: str, x_name: str = "tokens") -> None:
        self.title, self.unit, self.x_name = title, unit, x_name
        lines = [_line(history, key, x_name) for key in keys for history in histories]
        self.lines = [line for line in lines if line.points]
        if points := [point for line in self.lines for point in line.points]:
            self.x = progress_axis(max(x for x, _ in points), in_seconds=x_name == "time")
            plain = self.lines[0].kind == "plain"
            self.y = value_axis(0, max(0, *(y for _, y in points))) if plain else _falling_axis(self.lines)

    def place(self, point: Point) -> Point:
        """Return a point's position in percent of the frame, from its top left corner."""
        return self.x.percent(point[0]), round(100 - self.y.percent(point[1]), 2)


def loss_plots(histories: list[History]) -> Iterator[Plot]:
    spec = STAGES[histories[0].stage]
    for x_name in ("tokens", "time"):
        title = f"{spec.metric.capitalize()} against {x_name}"
        yield Plot(histories, title, spec.unit, f"train_{spec.metric}", f"val_{spec.metric}", x_name=x_name)


def small_plots(histories: list[History]) -> Iterator[Plot]:
    for name in dict.fromkeys(name for history in histories for name in history.parts("val_bits_per_byte")):
        yield Plot(histories, f"Validation: {name}", "bits per byte", f"val_bits_per_byte/{name}")
    for name in dict.fromkeys(name for history in histories for name in history.parts("train_rewards")):
        yield Plot(histories, f"Reward: {name}", "mean per answer", f"train_rewards/{name}", f"val_rewards/{name}")
    for plot in SMALL_PLOTS:
        yield Plot(histories, *plot)


def _line(history: History, key: str, x_name: str) -> Line:
    """Return a metric as points. Step 0 of random weights is left out, as it would hide how the loss fell."""
    trained = STAGES[history.stage].starts_from or history.resolved.init or history.options.start_from_counts
    xs = history.metrics["seconds" if x_name == "time" else "tokens"]
    scale = 2**30 if key == "peak_memory_bytes" else 1
    points = [(xs[step], y / scale) for step, y in history.metrics[key].items() if step or trained]
    size = len(points) // (MAX_POINTS + 1) + 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    merge = max if key in SPIKY else fmean
    merged = [(fmean(x for x, _ in group), merge(y for _, y in group)) for group in groups]
    return Line(history.run, KINDS.get(key.partition("_")[0], "plain"), merged)


def _falling_axis(lines: list[Line]) -> Axis:
    """Return an axis for losses. It cuts off the first steep fall if the rest would fill under a third of it."""
    values = [y for line in lines for _, y in line.points]
    later = [y for line in lines for _, y in line.points[len(line.points) // 10 + 1 :] or line.points]
    low, high = min(values), max(values)
    later_span = max(later) - low
    steep = len(later) > 2 * len(lines) and 0 < 3 * later_span < high - low
    return value_axis(low, low + 2 * later_span if steep else high)
