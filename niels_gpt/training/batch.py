"""The micro-batch, which is what Lightning calls a batch. Several of them make an optimizer step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from niels_gpt.data.examples import Example
from niels_gpt.data.packing import IGNORE_INDEX, bucket, pack
from niels_gpt.data.varlen import VarlenAttention
from niels_gpt.runtime.model import GPT
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.own_layers import has_stock_attention
from niels_gpt.training.speedups.sampled_softmax import Negatives, NegativeSampler

HEAD_ROWS_STEP = 32  # few distinct shapes keep kernel and memory caches small
FLASH_HEAD_WIDTHS = range(8, 193, 8)  # wider ones have no backward pass on some cards


class StepTotals(NamedTuple):
    """Counts for a whole optimizer step, over all ranks. Each of its micro-batches carries them."""

    micro_batches: int = 1
    loss_count: int = 1  # what the loss is a mean over: supervised tokens, or a stage's own unit
    supervised: int = 0
    tokens: int = 0
    padding: int = 0
    shared: int = 0  # tokens that are not computed, because another chat begins with them too
    mean_length: float = 0  # of the sequence that a token is in


@dataclass
class MicroBatch:
    """Its layout is private. The host works out which positions are supervised, so that no device has to wait."""

    inputs: Tensor  # (B, T). Without rows, the micro-batch is a placeholder
    positions: Tensor | None  # (B, T), restarting with each sequence; None if no row holds two
    head_rows: Tensor | None  # (N) indices into the flattened inputs, the supervised ones first; None is all
    targets: Tensor  # (N)
    supervised: int  # how many of the targets are not padding
    attention: VarlenAttention | Tensor | None = None  # or a mask (B, 1, T, T), where the positions are not enough
    negatives: Negatives | None = None  # for a sampled softmax
    step: StepTotals = field(default_factory=StepTotals)
    seed: int = 0  # for dropout
    source: str = ""  # in validation

    @classmethod
    def of(
        cls,
        inputs: Tensor,
        targets: Tensor,
        positions: Tensor | None,
        attention: VarlenAttention | Tensor | None = None,
        bucketed: bool = False,
    ) -> Self:
        """From `targets` (B, T) that hold IGNORE_INDEX where nothing is supervised."""
        targets = targets.flatten()
        rows = (targets != IGNORE_INDEX).nonzero()[:, 0]
        if len(rows) == len(targets):
            return cls(inputs, positions, None, targets, len(rows), attention)
        if isinstance(attention, VarlenAttention) and len(rows):
            return cls(inputs, positions, rows, targets[rows], len(rows), attention)
        steps = max(1, math.ceil(len(rows) / HEAD_ROWS_STEP))
        padding = (0, HEAD_ROWS_STEP * (bucket(steps) if bucketed else steps) - len(rows))
        targets = F.pad(targets[rows], padding, value=IGNORE_INDEX)
        return cls(inputs, positions, F.pad(rows, padding), targets, len(rows), attention)

    @classmethod
    def unsupervised(cls, rows: int) -> Self:
        return cls.of(torch.zeros(rows, 2, dtype=torch.long), torch.full((rows, 2), IGNORE_INDEX), None)

    def hidden_states(self, model: GPT) -> Tensor:
        """The model's last hidden states (N, C), one for each target."""
        hidden = model.hidden_states(self.inputs, self.positions, mask=self.attention).flatten(0, 1)
        return hidden if self.head_rows is None else hidden.index_select(0, self.head_rows)

    def to(self, device: torch.device) -> Self:
        """Lightning calls this to move a batch to its device."""
        return self if self.inputs.device == device else _moved(self, device)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, MicroBatch | VarlenAttention | Negatives):
        return replace(value, **{name: _moved(part, device) for name, part in vars(value).items()})
    if not isinstance(value, Tensor):
        return value
    if device.type == "cuda":  # on MPS, copies that do not block are reported to corrupt values
        return value.pin_memory().to(device, non_blocking=True)
    return value.to(device)


def with_negatives(
    batches: list[MicroBatch], sampler: NegativeSampler, examples: list[Example], seed: Sequence[int], first: int = 0
) -> list[MicroBatch]:
    """Give micro-batches their rows for a sampled softmax. They hold a step's `examples` from index `first` on."""
    drawn = sampler.draw(examples, [batch.targets for batch in batches], seed, first)
    return [replace(batch, negatives=negatives) for batch, negatives in zip(batches, drawn, strict=True)]


def supports_varlen(model: GPT, precision: PrecisionConfig) -> bool:
    """Whether the device has a sound kernel for unpadded rows. A card with BF16 has flash attention, if torch has."""
    if model.config.transformers:  # it takes the row apart itself
        return True
    flash = precision.precision == "bf16" and torch.backends.cuda.is_flash_attention_available()
    kernels = {"cpu": True, "cuda": flash and model.config.head_dim in FLASH_HEAD_WIDTHS}
    return kernels.get(precision.device.type, False) and not model.explicit_mask and has_stock_attention(model)


def collate_padded(
    examples: list[Example], max_tokens: int, max_batches: int, max_width: int, bucketed: bool = False
) -> list[MicroBatch]:
    """Pack sequences into padded rows. A micro-batch exceeds `max_tokens` only to keep within `max_batches`."""
    packed = pack(examples, max_width, bucketed)
    rows, width = packed.inputs.shape
    parts = packed.micro_batches(max(max_tokens, math.ceil(rows / max_batches) * width))
    return [MicroBatch.of(*part, bucketed=bucketed) for part in parts]
