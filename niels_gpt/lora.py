"""LoRA: train a low-rank correction beside each frozen matrix, and fold it in when the model is read."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from niels_gpt.runtime.model import GPT


class LoRALinear(nn.Module):
    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.weight = weight
        self.lora_a = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        self.lora_b = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight) + F.linear(F.linear(x, self.lora_a), self.lora_b)


class RowCorrection(nn.Module):
    """Lets a few rows of a frozen embedding learn."""

    ids: Tensor

    def __init__(self, ids: list[int], width: int) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(ids))
        self.rows = nn.Parameter(torch.zeros(len(ids), width))

    def forward(self, weight: Tensor) -> Tensor:
        return weight.index_add(0, self.ids, self.rows)


def add_adapters(model: GPT, rank: int, trained_ids: list[int]) -> None:
    """Freeze the model, but for the new adapters and the embedding rows of `trained_ids`."""
    model.requires_grad_(False)
    for parent in list(model.blocks.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, LoRALinear(child.weight, rank))
    for table in (model.tok_emb, model.lm_head):
        if table is not None and trained_ids:
            parametrize.register_parametrization(table, "weight", RowCorrection(trained_ids, model.config.d_model))


def merge_adapters(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights of the plain model that computes the same."""
    merged = dict(weights)
    for name in weights:
        if name.endswith(".lora_a"):
            layer = name.removesuffix(".lora_a")
            merged[f"{layer}.weight"] = weights[f"{layer}.weight"] + merged.pop(f"{layer}.lora_b") @ merged.pop(name)
        elif name.endswith(".parametrizations.weight.original"):
            stem, table = name.removesuffix(".original"), name.partition(".")[0]
            ids, rows = merged.pop(f"{stem}.0.ids"), merged.pop(f"{stem}.0.rows")
            merged[f"{table}.weight"] = merged.pop(name).index_add(0, ids, rows)
    return merged
