"""Activation checkpointing: a block keeps only its input, and is computed again in the backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# torch restores the generators of the CPU and of CUDA only, so here dropout would draw other masks the second time.
UNRESTORED_DEVICE = "mps"


def checkpointed(block: nn.Module, x: Tensor, *args: Any) -> Tensor:
    if x.device.type != UNRESTORED_DEVICE:
        return checkpoint(block, x, *args, use_reentrant=False)
    contexts = nullcontext(), _mps_generator_at(torch.mps.get_rng_state())
    return checkpoint(block, x, *args, use_reentrant=False, context_fn=lambda: contexts)


@contextmanager
def _mps_generator_at(state: Tensor) -> Iterator[None]:
    current = torch.mps.get_rng_state()
    torch.mps.set_rng_state(state)
    try:
        yield
    finally:
        torch.mps.set_rng_state(current)
