"""Muon for the hidden matrices and AdamW for the rest, as one optimizer.

`torch.optim.Muon` always works in BF16, which is several times slower on CPUs that lack it.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315  # Keller Jordan's quintic


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix (N, rows, columns) near 1."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class MuonAdamW(torch.optim.AdamW):
    """Groups with `muon=True` take Muon's update."""

    def __init__(self, groups: list[dict[str, Any]], muon_dtype: torch.dtype, fused: bool) -> None:
        super().__init__(groups, betas=(0.9, 0.95), eps=1e-10, weight_decay=0.0, fused=fused)
        self.muon_dtype = muon_dtype

    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            closure()
        for group in self.param_groups:
            if group.get("muon"):
                self._muon_step(group)
        super().step()

    @torch.no_grad()
    def _muon_step(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for (rows, columns), weights in by_shape.items():
            updates = orthogonalise(torch.stack([self._nesterov(weight) for weight in weights]).to(self.muon_dtype))
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-group["lr"] * max(1, rows / columns) ** 0.5)
                weight.grad = None  # so that AdamW passes over it

    def _nesterov(self, weight: Tensor) -> Tensor:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}  # AdamW's loader wants a step
        return weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the stored moments, but keep today's rates and kernels: the device may have changed."""
        super().load_state_dict({"state": state_dict["state"], "param_groups": self.state_dict()["param_groups"]})
