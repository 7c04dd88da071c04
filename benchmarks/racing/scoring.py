"""The one evaluator: every model's logits go through it."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BATCH_TOKENS = 2048
PADDING = -100


@torch.no_grad()
def bits_per_byte(logits: Callable[[Tensor], Tensor], text: dict[str, Any], context: int) -> float:
    """Score `text`, which has the `ids` of each document and the `bytes` of all.

    A document's first id is not scored. Sequences neither overlap nor leave a document.
    """
    documents = text["ids"]
    sequences = [ids[start : start + context + 1] for ids in documents for start in range(0, len(ids) - 1, context)]
    size, nats = max(1, BATCH_TOKENS // context), 0.0
    for start in range(0, len(sequences), size):
        rows = torch.tensor([ids + [PADDING] * (context + 1 - len(ids)) for ids in sequences[start : start + size]])
        predicted = logits(rows[:, :-1].clamp(min=0)).flatten(0, 1)
        nats += float(F.cross_entropy(predicted, rows[:, 1:].flatten(), ignore_index=PADDING, reduction="sum"))
    return nats / math.log(2) / text["bytes"]
