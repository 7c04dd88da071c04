"""Training few of the weights: LoRA adapters, frozen embeddings, and storing what is frozen in BF16."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from niels_gpt.other_families import TransformersModel
from niels_gpt.runtime.model import GPT
from niels_gpt.runtime.quantization import is_customised
from niels_gpt.training.own_layers import own_layers

HUGE_VOCABULARY = 2**18
ADDED_WEIGHTS = re.compile(r"\.lora_|\.0\.rows$|\.trainable_tokens_delta\.")  # by their names, ours and PEFT's


class LoRALinear(nn.Module):
    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.weight = weight
        self.lora_a = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        self.lora_b = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.type_as(self.weight), self.weight) + F.linear(F.linear(x, self.lora_a), self.lora_b)

    def for_decoding(self, faster: Callable[[nn.Module], nn.Module]) -> nn.Module:
        """Return this layer with the decoder's kernel for the frozen matrix. Merging would copy every weight."""
        if self.weight.dtype != torch.float32:
            return self
        frozen = nn.Linear(1, 1, bias=False, device="meta")
        frozen.weight = self.weight
        return _DecodingLoRA(faster(frozen), self.lora_a, self.lora_b)


class _DecodingLoRA(nn.Module):
    def __init__(self, frozen: nn.Module, lora_a: Tensor, lora_b: Tensor) -> None:
        super().__init__()
        self.product, self.lora_a, self.lora_b = frozen.forward, lora_a.detach(), lora_b.detach()

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x) + F.linear(F.linear(x, self.lora_a), self.lora_b)


@torch.random.fork_rng([])
def add_adapters(model: GPT, rank: int, trained_ids: list[int], seed: int = 0) -> None:
    """Freeze the model, except for the new adapters, the embedding rows of `trained_ids` and a user's own layers."""
    torch.manual_seed(seed)
    if isinstance(model, TransformersModel):
        model.add_adapters(rank, trained_ids)
        return
    linears = [layer for layer in model.blocks.modules() if isinstance(layer, nn.Linear)]
    changed = [layer for layer in linears if is_customised(layer) or parametrize.is_parametrized(layer)]
    own = {weight for layer in (*own_layers(model), *changed) for weight in layer.parameters()}
    for weight in set(model.parameters()) - own:
        weight.requires_grad_(False)
    for parent in list(model.blocks.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear) and own.isdisjoint(child.parameters()):
                setattr(parent, name, LoRALinear(child.weight, rank))
    freeze_embeddings(model, trained_ids)


def describe_parameters(module: nn.Module) -> str:
    """The model's size in words. An export merges the adapters, so they do not count towards it."""
    weights = dict(module.named_parameters())
    added = sum(weight.numel() for name, weight in weights.items() if ADDED_WEIGHTS.search(name))
    size = f"{sum(map(torch.numel, weights.values())) - added:,} parameters"
    return f"{size}, and {added:,} that LoRA trains" if any(".lora_" in name for name in weights) else size


class TrainedRows(nn.Module):
    """A learned offset for a few rows of a frozen embedding. Training avoids `forward`, which copies the weight."""

    ids: Tensor

    def __init__(self, ids: list[int], width: int) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(sorted(ids)))
        self.rows = nn.Parameter(torch.zeros(len(ids), width))

    def forward(self, weight: Tensor) -> Tensor:
        return weight.index_add(0, self.ids, self.rows.to(weight.dtype))

    def extend(self, ids: list[int]) -> None:
        """Let further rows learn. Call it before the optimizer is made."""
        earlier, self.ids = self.ids, self.ids.new_tensor(sorted({*ids, *self.ids.tolist()}))
        rows = self.rows.new_zeros(len(self.ids), self.rows.size(1))
        self.rows = nn.Parameter(rows.index_copy_(0, torch.searchsorted(self.ids, earlier), self.rows.detach()))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if len(ids := state_dict.get(f"{prefix}ids", self.ids)) != len(self.ids):  # as many rows as were trained
            self.ids = self.ids.new_empty(len(ids))
            self.rows = nn.Parameter(self.rows.new_empty(len(ids), self.rows.size(1)))
        super()._load_from_state_dict(state_dict, prefix, *args)


def embeddings_dominate(model: GPT) -> bool:
    """Whether a huge vocabulary takes most of the weights, as in Gemma 3 270M."""
    blocks, whole = (sum(map(torch.numel, part.parameters())) for part in (model.blocks, model))
    return model.config.vocab_size >= HUGE_VOCABULARY and 2 * blocks < whole


def freeze_embeddings(model: GPT, trained_ids: list[int]) -> None:
    """Freeze the embedding and the head, except for the rows of `trained_ids`."""
    if trained_ids and isinstance(model, TransformersModel):  # only its LoRA can train single rows
        return
    for layer in filter(None, (model.tok_emb, model.lm_head)):
        layer.requires_grad_(False)
        if trained_ids:
            parametrize.register_parametrization(layer, "weight", TrainedRows(trained_ids, model.config.d_model))
    if trained_ids:
        model.__class__ = PartlyFrozenGPT


def split_weight(layer: Any) -> tuple[Tensor, TrainedRows | None]:
    """The stored weight of an embedding or a head, and the trained rows that are to be added to it, if any."""
    if parametrize.is_parametrized(layer) and isinstance(trained := layer.parametrizations.weight[-1], TrainedRows):
        return layer.parametrizations.weight.original, trained
    return layer.weight, None


class PartlyFrozenGPT(GPT):
    """Adds the trained rows after the lookup, so that the whole embedding is never copied."""

    def embed(self, ids: Tensor) -> Tensor:
        weight, trained = split_weight(self.tok_emb or self.lm_head)
        assert trained
        places = torch.searchsorted(trained.ids, ids.contiguous()).clamp(max=len(trained.ids) - 1)
        return F.embedding(ids, weight) + F.embedding(places, trained.rows) * (trained.ids[places] == ids)[..., None]


def cast_frozen_weights(model: GPT, precision: str, coming: Mapping[str, Tensor] | None = None) -> None:
    """Store them in BF16 if the step computes in it and they came in it. `coming` are weights about to be loaded."""
    for name, weight in model.named_parameters("model"):
        if weight.dim() == 2 and not weight.requires_grad:
            values = (coming or {}).get(name, weight)
            exact = precision == "bf16" and (values.dtype == torch.bfloat16 or values.equal(values.bfloat16().float()))
            weight.data = weight.data.to(torch.bfloat16 if exact else torch.float32)
    if split_weight(model.lm_head)[0].dtype == torch.bfloat16 and not model.lm_head._forward_pre_hooks:
        model.lm_head.register_forward_pre_hook(_as_its_weight)  # so that the model also runs without autocast


def _as_its_weight(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].type_as(split_weight(head)[0])
