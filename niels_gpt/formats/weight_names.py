"""The one two-way map between our weight names and those of Transformers' Llama and Qwen3."""

from collections.abc import Mapping

import torch
from torch import Tensor

from niels_gpt.runtime.config import ModelConfig

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_BLOCK = {
    "norm1": ["input_layernorm"],
    "attn.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.proj": ["self_attn.o_proj"],
    "norm2": ["post_attention_layernorm"],
    "mlp.w1": ["mlp.gate_proj"],
    "mlp.w3": ["mlp.up_proj"],
    "mlp.w2": ["mlp.down_proj"],
}
_QK_NORM = {"attn.q_norm": ["self_attn.q_norm"], "attn.k_norm": ["self_attn.k_norm"]}


def to_transformers(weights: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Views of `weights`, not copies. A tied model has only the embedding, and no `lm_head.weight`."""
    renamed: dict[str, Tensor] = {}
    for ours, theirs in _names(config).items():
        parts = weights[ours].split(config.qkv_sizes) if len(theirs) > 1 else [weights[ours]]
        renamed.update(zip(theirs, parts, strict=True))
    return renamed


def from_transformers(weights: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    return {
        ours: torch.cat([weights[name] for name in theirs]) if len(theirs) > 1 else weights[theirs[0]]
        for ours, theirs in _names(config).items()
    }


def _names(config: ModelConfig) -> dict[str, list[str]]:
    """Each of our tensors, and those of Transformers that it stacks."""
    names = {"lm_head.weight" if config.tie_embeddings else "tok_emb.weight": [EMBEDDING]}
    block = _BLOCK | _QK_NORM if config.qk_norm else _BLOCK
    for layer in range(config.n_layers):
        for ours, theirs in block.items():
            names[f"blocks.{layer}.{ours}.weight"] = [f"model.layers.{layer}.{name}.weight" for name in theirs]
    names["norm_f.weight"] = ["model.norm.weight"]
    names.setdefault("lm_head.weight", [HEAD])
    return names
