"""Attention with an output gate, in place of each block's own: niels-gpt fit --model-code examples/gated_attention.py

It needs a model whose n_kv_heads equals n_heads.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


class GatedAttention(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.layer, self.head_dim = layer, config.head_dim
        self.inputs = nn.Linear(config.d_model, 4 * config.d_model, bias=False)
        self.output = nn.Linear(config.d_model, config.d_model, bias=False)

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor], mask: Tensor | None, cache: Any) -> Tensor:
        q, k, v, gate = self.inputs(x).unflatten(-1, (4, -1, self.head_dim)).unbind(2)  # (batch, time, heads, head_dim)
        cos, sin = rope  # (..., time, 1, head_dim). The first half of `sin` is already negated.
        q, k = ((y * cos + y.roll(self.head_dim // 2, -1) * sin).type_as(v) for y in (q, k))
        q, k, v = (y.transpose(1, 2) for y in (q, k, v))  # (batch, heads, time, head_dim), as the cache takes them
        if cache is not None:
            k, v = cache.update(self.layer, k, v)
        is_causal = mask is None and q.size(2) > 1  # A single new token sees the whole cache.
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=is_causal)
        return self.output((y.transpose(1, 2) * gate.sigmoid()).flatten(2))


def modify(model: Any) -> None:
    for layer, block in enumerate(model.blocks):
        block.attn = GatedAttention(model.config, layer)
