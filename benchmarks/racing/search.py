"""nanochat's best setting: one knob at a time, for as long as turning it helps."""

import math
from collections.abc import Callable
from dataclasses import replace

from racing.setting import Setting

GAIN = 0.005  # a smaller one is noise

Turn = Callable[[Setting], Setting]


def resized(setting: Setting, factor: float) -> Setting:
    """The heads follow the width, and the learning rate falls with its square root."""
    width = max(32, 16 * round(setting.width * factor / 16))  # nanochat needs 24 channels.
    lr = float(f"{setting.lr / (width / setting.width) ** 0.5:.2g}")
    return replace(setting, width=width, heads=4 if width >= 96 else 2, lr=lr)


def scale_model(setting: Setting, share_of_time: float) -> Setting:
    """What stands for `setting` in a shorter trial, which would otherwise always choose a smaller model and batch.

    The best number of parameters goes with the square root of the time, and so the width with its fourth root.
    The vocabulary shrinks with the width, so that the head keeps its share of the work.
    """
    if share_of_time >= 1:
        return setting
    factor = share_of_time**0.25
    vocabulary = max(512, 2 ** round(math.log2(setting.vocabulary * factor)))
    return replace(resized(setting, factor), batch=max(1, round(setting.batch * factor)), vocabulary=vocabulary)


KNOBS: dict[str, list[Turn]] = {
    "lr": [lambda s: replace(s, lr=s.lr * 2), lambda s: replace(s, lr=s.lr / 2)],
    "size": [lambda s: resized(s, 3 / 4), lambda s: resized(s, 4 / 3)],
    "batch": [lambda s: replace(s, batch=max(1, s.batch // 2)), lambda s: replace(s, batch=s.batch * 2)],
    "depth": [lambda s: replace(s, depth=max(1, s.depth - 1)), lambda s: replace(s, depth=s.depth + 1)],
    "vocabulary": [
        lambda s: replace(s, vocabulary=s.vocabulary * 2),
        lambda s: replace(s, vocabulary=s.vocabulary // 2),
    ],
    "heads": [lambda s: replace(s, heads=max(1, s.heads // 2))],
    "weight_decay": [
        lambda s: replace(s, weight_decay=s.weight_decay / 4),
        lambda s: replace(s, weight_decay=s.weight_decay * 4),
    ],
    "context": [
        lambda s: replace(s, context=s.context // 2, batch=s.batch * 2),
        lambda s: replace(s, context=s.context * 2, batch=max(1, s.batch // 2)),
    ],
}


def descend(start: Setting, knobs: list[str], loss: Callable[[Setting], float], max_turns: int) -> Setting:
    """`loss` is asked again about the same setting, and should remember."""
    best = start
    for knob in knobs:
        before = best
        for turn in KNOBS[knob]:
            for _ in range(max_turns):
                if not loss(turned := turn(best)) < loss(best) * (1 - GAIN):
                    break
                best = turned
            if best != before:
                break
    return best
