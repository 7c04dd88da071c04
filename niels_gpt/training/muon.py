"""Muon for the hidden matrices and AdamW for the rest, as one optimizer.

`torch.optim.Muon` always works in BF16, which is several times slower on CPUs that lack it.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

MOMENTUM, BETAS = 0.95, (0.9, 0.95)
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


def _nesterov(gradient: Tensor, average: Tensor, momentum: float, taken: Tensor, dtype: torch.dtype) -> Tensor:
    average.lerp_(gradient.nan_to_num_(0, 0, 0), (1 - momentum) * taken)
    return gradient.lerp_(average, momentum).to(dtype)


def _descend(weight: Tensor, update: Tensor, lr: Tensor, weight_decay: float) -> None:
    if weight_decay:
        weight.mul_(1 - lr * weight_decay)
    weight.sub_(update.float() * (lr * max(1, weight.size(-2) / weight.size(-1)) ** 0.5))


class MuonAdamW(torch.optim.AdamW):
    """Groups with `muon=True` take Muon's update. Every rank holds all the state, so their number may change."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        muon_dtype: torch.dtype,
        fused: bool,
        world_size: int = 1,
        compiled: bool = False,
    ) -> None:
        super().__init__(groups, betas=BETAS, eps=1e-10, weight_decay=0.0, fused=fused)
        self.muon_dtype, self.world_size = muon_dtype, world_size
        parts: Any = _nesterov, orthogonalise, _descend  # compiled, the first and the last are one kernel each
        if compiled:
            parts = [torch.compile(part, dynamic=False) for part in parts]
        self._nesterov, self._orthogonalise, self._descend = parts
        self.skip = torch.tensor(False)  # a tensor, so that nobody waits for the device to learn whether to step
        self._step_supports_amp_scaling = False  # Muon and clipping need the scaler to unscale first

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        if self.defaults["fused"]:
            self.found_inf = self.skip.float()  # where the fused kernel looks
        elif self.skip:
            return loss
        for group in self.param_groups:
            if group.get("muon"):
                self._muon_step(group)
        super().step()
        return loss

    @torch.no_grad()
    def _muon_step(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        taken = (~self.skip).float()
        lr, momentum = group["lr"] * taken, group.get("momentum", MOMENTUM)
        for weights in by_shape.values():
            directions = torch.stack([self._direction(weight, momentum, taken) for weight in weights])
            updates = self._orthogonalised(directions.flatten(0, -3)).unflatten(0, directions.shape[:-2])
            for weight, update in zip(weights, updates, strict=True):  # a weight may itself be a stack of matrices
                self._descend(weight, update, lr, group["weight_decay"])

    def _direction(self, weight: Tensor, momentum: float, taken: Tensor) -> Tensor:
        gradient, weight.grad = weight.grad, None  # so that AdamW passes over it
        state = self.state[weight]
        if not state:
            state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}  # AdamW's loader wants a step
        return self._nesterov(gradient, state["momentum"], momentum, taken, self.muon_dtype)

    def _orthogonalised(self, matrices: Tensor) -> Tensor:
        """Each rank orthogonalises its share of the matrices."""
        if self.world_size == 1:
            return self._orthogonalise(matrices)
        shares = F.pad(matrices, (0, 0, 0, 0, 0, -len(matrices) % self.world_size)).chunk(self.world_size)
        own = self._orthogonalise(shares[dist.get_rank()]).contiguous()
        dist.all_gather(parts := [torch.empty_like(own) for _ in shares], own)
        return torch.cat(parts)[: len(matrices)]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the stored moments, but keep today's learning rates and kernels: the device may have changed."""
        super().load_state_dict({"state": state_dict["state"], "param_groups": self.state_dict()["param_groups"]})
        for group in self.param_groups:
            moments = ["momentum"] if group.get("muon") else ["exp_avg", "exp_avg_sq"]
            for weight in filter(self.state.get, group["params"]):
                # The fused kernel checks nothing, and would write beyond a moment that is too small.
                found = {key: (value.shape, value.is_contiguous()) for key, value in self.state[weight].items()}
                if found != {"step": ((), True)} | dict.fromkeys(moments, (weight.shape, weight.is_contiguous())):
                    raise ValueError("the optimizer's state does not fit the weights")
