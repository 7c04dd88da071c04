"""Turning a gap in bits per byte into one in time. A ladder has the final bits per byte of a run for each budget."""

from itertools import pairwise

FARTHEST = 2  # how far a ladder is extrapolated, in gaps between its budgets


def seconds_to_reach(ladder: dict[float, float], loss: float) -> float | None:
    """Between two budgets, the loss is linear in the logarithm of the time. Beyond the ends, the nearest line holds."""
    lines = list(pairwise(sorted(ladder)))
    if not lines or any(ladder[long] >= ladder[short] for short, long in lines):
        return None
    short, long = next((line for line in lines if loss >= ladder[line[1]]), lines[-1])
    place = (ladder[short] - loss) / (ladder[short] - ladder[long])  # 0 at the shorter budget, and 1 at the longer
    return short * (long / short) ** place if -FARTHEST <= place <= 1 + FARTHEST else None


def describe_multiplier(ladder: dict[float, float], budget: float, loss: float) -> str:
    """How many times as long a run took as the ladder's trainer needs for the same loss."""
    if not (seconds := seconds_to_reach(ladder, loss)):
        return ""
    return f"{budget / seconds:.2f}" + ("" if min(ladder) <= seconds <= max(ladder) else " (extrapolated)")
