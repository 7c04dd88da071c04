"""Micro-batches: what Lightning calls a batch."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from niels_gpt.data.packing import IGNORE_INDEX, bucket
from niels_gpt.runtime.model import GPT
from niels_gpt.training.losses import Negatives
from niels_gpt.training.unpadded import Spans

HEAD_ROWS_STEP = 32  # few distinct shapes keep kernel and memory caches small


@dataclass
class MicroBatch:
    """Its layout is private. Which positions go through the head is worked out here, where no device has to wait."""

    inputs: Tensor  # (B, T). Without rows, it only keeps its place among a step's micro-batches
    positions: Tensor | None  # (B, T), restarting with each sequence; None if no row holds two
    head_rows: Tensor | None  # (N) of the flattened inputs, the supervised ones first; None is all
    targets: Tensor  # (N)
    supervised: int
    spans: Spans | None = None  # if it is one row without padding
    mask: Tensor | None = None  # (B, 1, T, T), if the positions do not tell what a token sees
    pairs: list[tuple[int, int, int]] = field(default_factory=list)  # in DPO: a hash, and the tokens of both answers
    source: str = ""  # in validation
    seed: int = 0  # for dropout
    # Of the whole optimizer step:
    parts: int = 1  # micro-batches, over all ranks
    step_count: int = 1  # what its loss is a mean over
    step_supervised: int = 1
    step_tokens: int = 0
    step_padding: int = 0
    step_shared: int = 0  # tokens that are not computed, since another chat begins with them too
    step_context: float = 0  # the length of the sequence that a token is in, on average
    negatives: Negatives | None = None

    @classmethod
    def of(
        cls,
        inputs: Tensor,
        targets: Tensor,
        positions: Tensor | None,
        spans: Spans | None = None,
        bucketed: bool = False,
    ) -> "MicroBatch":
        targets = targets.flatten()
        rows = (targets != IGNORE_INDEX).nonzero()[:, 0]
        if len(rows) == len(targets):
            return cls(inputs, positions, None, targets, len(rows), spans)
        if spans and len(rows):
            return cls(inputs, positions, rows, targets[rows], len(rows), spans)
        steps = max(1, math.ceil(len(rows) / HEAD_ROWS_STEP))
        padding = (0, HEAD_ROWS_STEP * (bucket(steps) if bucketed else steps) - len(rows))
        return cls(
            inputs, positions, F.pad(rows, padding), F.pad(targets[rows], padding, value=IGNORE_INDEX), len(rows), spans
        )

    @classmethod
    def unsupervised(cls, rows: int) -> "MicroBatch":
        return cls.of(torch.zeros(rows, 2, dtype=torch.long), torch.full((rows, 2), IGNORE_INDEX), None)

    def hidden_states(self, model: GPT) -> Tensor:
        """(N, C), for the head."""
        hidden = model.hidden_states(self.inputs, self.positions, mask=self.spans or self.mask).flatten(0, 1)
        return hidden if self.head_rows is None else hidden.index_select(0, self.head_rows)

    def to(self, device: torch.device) -> "MicroBatch":
        """Lightning calls this."""

        def moved(tensor: Any) -> Any:
            if not isinstance(tensor, Tensor):
                return tensor
            if device.type == "cuda":  # on MPS, copies that do not block are reported to corrupt values
                return tensor.pin_memory().to(device, non_blocking=True)
            return tensor.to(device)

        if self.inputs.device == device:
            return self
        batch = MicroBatch(**{name: moved(value) for name, value in vars(self).items()})
        batch.spans = self.spans and Spans(*map(moved, vars(self.spans).values()))
        batch.negatives = self.negatives and Negatives(*map(moved, self.negatives))
        return batch
