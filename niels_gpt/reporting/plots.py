"""The plots of a stage and their axes, laid out in percent so that the page can give them any size."""

import math
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any, NamedTuple

from niels_gpt.common.console import format_count
from niels_gpt.config.stages import STAGES
from niels_gpt.reporting.history import History, Label

INTERVALS = 5  # between the least value and the greatest, at most
MINUTE, HOUR = 60, 3600
MAX_POINTS = 240  # of a line; beyond that, neighbours are merged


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


Point = tuple[float, float]

_HEALTH: list[tuple[str, str, str, float, Callable[[list[float]], float]]] = [
    ("Groups without a signal", "share whose answers all got one reward", "groups_without_signal", 1, fmean),
    ("Learning rate", "of the blocks", "lr", 1, fmean),
    ("Gradient norm", "before clipping", "grad_norm", 1, max),  # an average would hide the spikes
    ("Throughput", "tokens per second", "tokens_per_second", 1, fmean),
    ("Peak memory", "GiB", "peak_memory_bytes", 2**30, max),
]
_PREFERENCES = [
    ("Reward margin", "chosen less rejected", "val_reward_margin"),
    ("Accuracy", "share of pairs whose chosen answer is likelier", "val_accuracy"),
    ("Chosen answers", "log-probability per token", "val_chosen_log_prob"),
]


class Line(NamedTuple):
    run: Label
    kind: str  # "training", "validation" or "plain"; style.css draws each its way
    points: list[Point]


class Plot:
    def __init__(self, title: str, unit: str, lines: list[Line], x_name: str = "tokens") -> None:
        self.title, self.unit, self.x_name = title, unit, x_name
        self.lines = [line for line in lines if line.points]  # a plot without any is not shown
        if points := [point for line in self.lines for point in line.points]:
            self.x = progress_axis(max(x for x, _ in points), in_seconds=x_name == "time")
            plain = self.lines[0].kind == "plain"
            self.y = value_axis(0, max(0, *(y for _, y in points))) if plain else _falling_axis(self.lines)

    def place(self, point: Point) -> Point:
        """Return a point's position in percent of the frame, from its top left corner."""
        return self.x.percent(point[0]), round(100 - self.y.percent(point[1]), 2)


def loss_plots(histories: list[History]) -> Iterator[Plot]:
    spec = STAGES[histories[0].stage]
    for x_key, x_name in (("tokens", "tokens"), ("seconds", "time")):
        lines = _both_sides(histories, x_key, spec.metric)
        yield Plot(f"{spec.metric.capitalize()} against {x_name}", spec.unit, lines, x_name)


def _both_sides(histories: list[History], x: str, metric: str) -> list[Line]:
    sides = (("training", f"train_{metric}"), ("validation", f"val_{metric}"))
    return [Line(one.run, kind, _merged(_series(one, x, key))) for kind, key in sides for one in histories]


def small_plots(histories: list[History]) -> Iterator[Plot]:
    spec = STAGES[histories[0].stage]
    evaluations = [evaluation for history in histories for evaluation in history.evaluations if spec.metric == "loss"]
    for name in dict.fromkeys(name for evaluation in evaluations for name in evaluation.val_sources):
        lines = []
        for history in histories:
            series = _series(history, "tokens", "val_sources")
            points = [(x, sources[name].val_bits_per_byte) for x, sources in series if name in sources]
            lines.append(Line(history.run, "validation", _merged(points)))
        yield Plot(f"Validation: {name}", "bits per byte", lines)
    for name in dict.fromkeys(name for history in histories for name in history.options.rewards):
        yield Plot(f"Reward: {name}", spec.unit, _both_sides(histories, "tokens", f"rewards/{name}"))
    yield Plot("Length of the answers", "tokens", _both_sides(histories, "tokens", "answer_tokens"))
    for title, unit, key in _PREFERENCES if spec.content == "preferences" else ():
        yield Plot(
            title, unit, [Line(one.run, "validation", _merged(_series(one, "tokens", key))) for one in histories]
        )
    for title, unit, key, scale, merge in _HEALTH:
        lines = [
            Line(history.run, "plain", _merged([(x, y / scale) for x, y in _series(history, "tokens", key)], merge))
            for history in histories
        ]
        yield Plot(title, unit, lines)


def _series(history: History, x: str, y: str) -> list[tuple[float, Any]]:
    """Return two metrics as points. Step 0 of random weights is left out, as it would hide how the loss fell."""
    trained = STAGES[history.stage].starts_from or history.resolved.init or history.options.start_from_counts
    metrics = [line for line in history.metrics if line.step or trained]
    points = [(getattr(line, x), getattr(line, y, line.by_function.get(y))) for line in metrics]
    return [point for point in points if point[1] is not None]


def _merged(points: list[Point], merge: Callable[[list[float]], float] = fmean) -> list[Point]:
    size = len(points) // (MAX_POINTS + 1) + 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), merge([y for _, y in group])) for group in groups]


def _falling_axis(lines: list[Line]) -> Axis:
    """Return an axis for losses. It cuts off the first steep fall if the rest would fill under a third of it."""
    values = [y for line in lines for _, y in line.points]
    later = [y for line in lines for _, y in line.points[len(line.points) // 10 + 1 :] or line.points]
    low, high = min(values), max(values)
    later_span = max(later) - low
    steep = len(later) > 2 * len(lines) and 0 < 3 * later_span < high - low
    return value_axis(low, low + 2 * later_span if steep else high)
