"""Weights in safetensors files, and the one two-way map between our names and those of Transformers."""

import re
from collections import UserDict, defaultdict
from collections.abc import Mapping, MutableMapping
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from niels_gpt.runtime.bundle import read_weights
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_BLOCK = {
    "norm1": "input_layernorm",
    "attn.proj": "self_attn.o_proj",
    "norm2": "post_attention_layernorm",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w3": "mlp.up_proj",
    "mlp.w2": "mlp.down_proj",
}
_QK_NORM = {"attn.q_norm": "self_attn.q_norm", "attn.k_norm": "self_attn.k_norm"}
_RENAMED = {
    "granitemoehybrid": {
        "mlp.w1": "shared_mlp.input_linear",
        "mlp.w3": "shared_mlp.input_linear",
        "mlp.w2": "shared_mlp.output_linear",
    },
    "gemma3_text": {
        "post_norm1": "post_attention_layernorm",
        "norm2": "pre_feedforward_layernorm",
        "post_norm2": "post_feedforward_layernorm",
    },
}
# What torch.compile, DDP, FSDP and activation checkpointing leave in the names of a model that they wrapped.
_WRAPPERS = re.compile(r"\b(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class WeightSlice(NamedTuple):
    """Some rows of a tensor of ours, which equal (the tensor of Transformers + shift) * scale."""

    ours: str
    rows: slice
    scale: float
    shift: float

    def to_theirs(self, tensor: Tensor) -> Tensor:
        rows = tensor[self.rows]
        return rows if (self.scale, self.shift) == (1, 0) else rows / self.scale - self.shift

    def copy_from_theirs(self, tensor: Tensor, theirs: Tensor) -> None:
        rows = tensor[self.rows].copy_(theirs)
        if (self.scale, self.shift) != (1, 0):
            rows.add_(self.shift).mul_(self.scale)


class StoredWeights(UserDict[str, Any]):
    """Tensors by name, each mapped from its file when it is asked for, so that it leaves memory once it is used."""

    def __getitem__(self, name: str) -> Tensor:
        if isinstance(found := self.data[name], Tensor):
            return found
        with safe_open(found[0], "pt") as file:
            return file.get_tensor(found[1])


def check_is_there(weights: Path) -> None:
    if not weights.is_file():
        raise UserError(
            f"{weights} is missing. Only safetensors weights are read, never pickles such as pytorch_model.bin: "
            "download the model again, or convert it with Transformers' save_pretrained."
        )


def map_weights(folder: Path, files: list[str], tied: tuple[str, str] | None) -> StoredWeights:
    """Return the tensors of all files, unread. A `tied` embedding may have either name, and gets the first."""
    weights = StoredWeights()
    for file in (folder / name for name in files):
        check_is_there(file)
        for name, tensor in read_weights(file).items():
            if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
                raise UserError(f"{folder} holds {name} as {tensor.dtype}. Choose a model in F32, F16 or BF16.")
            if not name.endswith("rotary_emb.inv_freq"):  # older checkpoints store them; Transformers ignores them too
                weights[_WRAPPERS.sub("", name)] = file, name
    if tied and tied[1] in weights:
        copy = weights.pop(tied[1])
        if not torch.equal(weights.setdefault(tied[0], copy), copy):
            raise UserError(f"{folder}: config.json ties {' to '.join(tied)}, but they differ. Untie them there.")
    return weights


def to_transformers(weights: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Rename the weights for Transformers, as views where that is possible. A tied model has no `lm_head.weight`."""
    renamed = {}
    for theirs, parts in tensor_map(config).items():
        tensors = [part.to_theirs(weights[part.ours]) for part in parts]
        renamed[theirs] = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
    return renamed


def from_transformers(weights: MutableMapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Return our weights in FP32. It empties `weights` as it goes, so memory peaks at little above the result."""
    converted = {name: torch.empty(like.shape) for name, like in _meta_weights(config).items()}
    for theirs, parts in tensor_map(config).items():
        for part, chunk in zip(parts, weights.pop(theirs).chunk(len(parts)), strict=True):
            part.copy_from_theirs(converted[part.ours], chunk)
    return converted


def transformers_shapes(config: ModelConfig) -> dict[str, list[int]]:
    outline, shapes = _meta_weights(config), {}
    for theirs, parts in tensor_map(config).items():
        rows, *rest = outline[parts[0].ours][parts[0].rows].shape
        shapes[theirs] = [rows * len(parts), *rest]
    return shapes


def _meta_weights(config: ModelConfig) -> dict[str, Tensor]:
    with torch.device("meta"):
        return GPT(config).state_dict()


def tensor_map(config: ModelConfig) -> dict[str, list[WeightSlice]]:
    """Map each tensor name of Transformers to the slices of ours, all of one size, that the tensor stacks."""
    found, scales = defaultdict(list), _scales(config)

    def link(ours: str, theirs: str, rows: slice = slice(None)) -> None:
        layer = theirs.split(".")[-2]
        shift = config.family == "gemma3_text" and layer.endswith("norm")
        found[theirs].append(WeightSlice(ours, rows, scales.get(layer, 1), float(shift)))

    link("lm_head.weight" if config.tie_embeddings else "tok_emb.weight", EMBEDDING)
    if not config.tie_embeddings:
        link("lm_head.weight", HEAD)
    block = _BLOCK | (_QK_NORM if config.qk_norm else {}) | _RENAMED.get(config.family or "", {})
    for layer in range(config.n_layers):
        ours, theirs = f"blocks.{layer}", f"model.layers.{layer}"
        for name, bounds in zip("qkv", pairwise(accumulate(config.qkv_sizes, initial=0)), strict=True):
            link(f"{ours}.attn.qkv.weight", f"{theirs}.self_attn.{name}_proj.weight", slice(*bounds))
            if config.family == "qwen2":
                link(f"{ours}.attn.qkv_bias", f"{theirs}.self_attn.{name}_proj.bias", slice(*bounds))
        for our_name, their_name in block.items():
            link(f"{ours}.{our_name}.weight", f"{theirs}.{their_name}.weight")
    link("norm_f.weight", "model.norm.weight")
    return dict(found)


def _scales(config: ModelConfig) -> dict[str, float]:
    """Return the multipliers of Granite and Gemma, by the layer whose weights each is folded into."""
    given, width = config.multipliers or {}, config.head_dim
    embedding = given.get("embedding_multiplier", 1)
    return {
        "embed_tokens": embedding,
        "q_proj": given["attention_multiplier"] * width**0.5 if "attention_multiplier" in given else 1,
        "q_norm": (width / given.get("query_pre_attn_scalar", width)) ** 0.5,
        **dict.fromkeys(("o_proj", "down_proj", "output_linear"), given.get("residual_multiplier", 1)),
        "norm": 1 / given.get("logits_scaling", 1) / (embedding if config.tie_embeddings else 1),
    }
