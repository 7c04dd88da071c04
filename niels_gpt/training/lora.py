"""LoRA: train a low-rank correction beside each frozen matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from niels_gpt.runtime.model import GPT
from niels_gpt.training.frozen import freeze_embeddings


class LoRALinear(nn.Module):
    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.weight = weight
        self.lora_a = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        self.lora_b = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.type_as(self.weight), self.weight) + F.linear(F.linear(x, self.lora_a), self.lora_b)


def add_adapters(model: GPT, rank: int, trained_ids: list[int], seed: int = 0) -> None:
    """Freeze the model, except for the new adapters and the embedding rows of `trained_ids`."""
    model.requires_grad_(False)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        for parent in list(model.blocks.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.Linear):
                    setattr(parent, name, LoRALinear(child.weight, rank))
    freeze_embeddings(model, trained_ids)


def describe_parameters(module: nn.Module) -> str:
    """The model's size in words. An export merges the adapters, so they do not count towards it."""
    weights = dict(module.named_parameters())
    added = sum(weight.numel() for name, weight in weights.items() if name.endswith(("lora_a", "lora_b", ".0.rows")))
    size = f"{sum(map(torch.numel, weights.values())) - added:,} parameters"
    return f"{size}, and {added:,} that LoRA trains" if any(name.endswith("lora_a") for name in weights) else size
