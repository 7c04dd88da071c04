"""Packs sequences of unequal length into rows with little padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from niels_gpt.data.examples import Example

IGNORE_INDEX = -100  # the target of padding and of what is not supervised
WIDTH_STEP = 16  # few distinct shapes keep kernel and memory caches small
WIDTHS_TRIED = 32
BUCKET_WIDTH_STEP = 128


def bucket(size: int) -> int:
    """Round up to 1, 2, 3, 4, 6, 8, 12 and so on. cuDNN plans each shape anew, and MPS keeps a graph for each."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


@dataclass
class Batch:
    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T)
    positions: Tensor | None  # (B, T), restarting with each sequence; None if no row holds two
    tokens: int  # inputs that are not padding
    bucketed: bool = False

    def micro_batches(self, max_tokens: int) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        rows, width = self.inputs.shape
        size = max(1, max_tokens // width)
        for start in range(0, rows, size):
            part = slice(start, start + size)
            count = min(size, rows - start)
            padding = (0, 0, 0, min(bucket(count), size) - count if self.bucketed else 0)
            positions = None if self.positions is None else F.pad(self.positions[part], padding)
            yield F.pad(self.inputs[part], padding), F.pad(self.targets[part], padding, value=IGNORE_INDEX), positions


def pack(examples: Sequence[Example], max_width: int, bucketed: bool = False) -> Batch:
    """Pack the examples into rows of at most `max_width` tokens. `bucketed` pads more, to have fewer shapes."""
    lengths = [len(example.ids) - 1 for example in examples]
    width, rows = _tightest_layout(lengths, max_width, bucketed)
    inputs, positions = np.zeros((2, len(rows), width), np.int64)
    targets = np.full((len(rows), width), IGNORE_INDEX, np.int64)
    for row, members in enumerate(rows):
        start = 0
        for member in members:
            (ids, supervised), span = examples[member], slice(start, start + lengths[member])
            inputs[row, span], targets[row, span], positions[row, span] = ids[:-1], ids[1:], range(lengths[member])
            if supervised is not None:
                targets[row, span][~supervised[1:]] = IGNORE_INDEX
            start = span.stop
    shared = torch.from_numpy(positions) if len(rows) < len(examples) else None
    return Batch(torch.from_numpy(inputs), torch.from_numpy(targets), shared, sum(lengths), bucketed)


def _tightest_layout(lengths: list[int], max_width: int, bucketed: bool) -> tuple[int, list[list[int]]]:
    """Return the width of the rows, and which sequences go into each."""
    if not lengths or (len(set(lengths)) == 1 and not bucketed):  # a rank may have none
        return max(lengths, default=1), [[member] for member in range(len(lengths))]
    spread = np.linspace(max(lengths), min(max_width, sum(lengths)), WIDTHS_TRIED)
    step, rounded = (BUCKET_WIDTH_STEP, bucket) if bucketed else (WIDTH_STEP, int)
    widths = sorted({min(max_width, rounded(-(-int(width) // step)) * step) for width in spread})
    layouts = [(width, _first_fit(lengths, width)) for width in widths]
    # A token costs more in a wide row, through attention.
    return min(layouts, key=lambda layout: rounded(len(layout[1])) * layout[0] * (1 + layout[0] / 8192))


def _first_fit(lengths: list[int], width: int) -> list[list[int]]:
    rows: list[list[int]] = []
    room: list[int] = []
    for member in sorted(range(len(lengths)), key=lambda member: -lengths[member]):
        row = next((row for row, free in enumerate(room) if free >= lengths[member]), len(rows))
        if row == len(rows):
            rows.append([])
            room.append(width)
        rows[row].append(member)
        room[row] -= lengths[member]
    return rows
