"""A mixture of experts in place of each block's MLP: niels-gpt fit --model-code examples/moe.py

It imports nothing of niels-gpt, so that a bundle can hold it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EXPERTS, ACTIVE = 4, 2
BALANCE_WEIGHT = 0.01


class MixtureOfExperts(nn.Module):
    """Sends each token through the SwiGLU experts that a router scores highest."""

    def __init__(self, width: int, expert_width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, EXPERTS, bias=False)
        # The experts' matrices are stacked. Muon updates each one by itself.
        self.gate_and_up = nn.Parameter(torch.randn(EXPERTS, 2 * expert_width, width) / width**0.5)
        self.down = nn.Parameter(torch.zeros(EXPERTS, width, expert_width))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        probabilities = self.router(tokens).float().softmax(-1)
        weights, chosen = probabilities.topk(ACTIVE)
        weights = weights / weights.sum(-1, keepdim=True)

        output = torch.zeros_like(tokens, dtype=torch.float32)
        for expert, (gate_and_up, down) in enumerate(zip(self.gate_and_up, self.down, strict=True)):
            rows, ranks = torch.where(chosen == expert)
            gate, up = F.linear(tokens[rows], gate_and_up).chunk(2, dim=-1)
            output.index_add_(0, rows, F.linear(F.silu(gate) * up, down) * weights[rows, ranks, None])

        if self.training:  # the Switch Transformer's loss, which spreads the tokens over the experts
            load = F.one_hot(chosen, EXPERTS).float().mean((0, 1))
            self.extra_loss = BALANCE_WEIGHT * EXPERTS * (load * probabilities.mean(0)).sum()
        return output.view_as(x)


def modify(model: Any) -> None:
    """A token takes about as many FLOPs as in the stock MLP, which has half as many parameters."""
    for block in model.blocks:
        block.mlp = MixtureOfExperts(model.config.d_model, model.config.d_ff // ACTIVE)
