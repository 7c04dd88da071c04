"""Weights that do not learn: held in BF16 where that loses nothing, and tables of which only a few rows learn."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from niels_gpt.runtime.model import GPT

HUGE_VOCABULARY = 2**18


class RowCorrection(nn.Module):
    """Lets a few rows of a frozen table learn. Training applies it without `forward`, which copies the table."""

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
            self.ids, self.rows = (
                self.ids.new_empty(len(ids)),
                nn.Parameter(self.rows.new_empty(len(ids), self.rows.size(1))),
            )
        super()._load_from_state_dict(state_dict, prefix, *args)


def tables_dominate(model: GPT) -> bool:
    """Whether a huge vocabulary takes most of the weights, as in Gemma 3 270M."""
    blocks, whole = (sum(map(torch.numel, part.parameters())) for part in (model.blocks, model))
    return model.config.vocab_size >= HUGE_VOCABULARY and 2 * blocks < whole


def freeze_tables(model: GPT, trained_ids: list[int]) -> None:
    """The embedding and the head, but for the rows of `trained_ids`."""
    for table in filter(None, (model.tok_emb, model.lm_head)):
        table.requires_grad_(False)
        if trained_ids:
            parametrize.register_parametrization(table, "weight", RowCorrection(trained_ids, model.config.d_model))
    if trained_ids:
        vars(model)["embed"] = partial(_embed, model.tok_emb or model.lm_head)


def parts_of(table: Any) -> tuple[Tensor, RowCorrection | None]:
    """A table's stored weight, and what is to be added to it."""
    if parametrize.is_parametrized(table) and isinstance(
        correction := table.parametrizations.weight[-1], RowCorrection
    ):
        return table.parametrizations.weight.original, correction
    return table.weight, None


def _embed(table: nn.Module, ids: Tensor) -> Tensor:
    weight, correction = parts_of(table)
    assert correction
    places = torch.searchsorted(correction.ids, ids.contiguous()).clamp(max=len(correction.ids) - 1)
    return F.embedding(ids, weight) + F.embedding(places, correction.rows) * (correction.ids[places] == ids)[..., None]


def hold_frozen_weights(model: GPT, precision: str, coming: Mapping[str, Tensor] | None = None) -> None:
    """In BF16 if the step computes in it and they came in it, and else in FP32. `coming` are about to be loaded."""
    for name, weight in model.named_parameters("model"):
        if weight.dim() == 2 and not weight.requires_grad:
            values = (coming or {}).get(name, weight)
            exact = precision == "bf16" and (values.dtype == torch.bfloat16 or values.equal(values.bfloat16().float()))
            weight.data = weight.data.to(torch.bfloat16 if exact else torch.float32)
    if parts_of(model.lm_head)[0].dtype == torch.bfloat16 and not model.lm_head._forward_pre_hooks:
        model.lm_head.register_forward_pre_hook(_as_its_weight)  # so that the model also runs without autocast


def _as_its_weight(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].type_as(parts_of(head)[0])
