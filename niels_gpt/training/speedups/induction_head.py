"""An induction head that is wired in rather than learned: after "... A B ... A", it predicts B.

A small model does not find one in an hour, and so cannot repeat a name that it has just read. Here each token gets a
random code in the last channels of the embedding and the output head. An attention head of the first layer copies the
previous token's code into the channels next to those. One of the second looks for its own token's code there, and hands
the code that it finds beside it to the output head. Updates would drown all that in noise, so these weights are held.
The norms, which do learn, set its strength.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.model import GPT, rope_frequencies
from niels_gpt.training.own_layers import is_changed

SHORTEST_CODE = 16  # at a width of 64, the channels are worth more than the head
EMBEDDING_CODE, HEAD_CODE = 0.15, 0.04  # small enough not to disturb the other layers, or the rounding to int8
COMMON_SHARE = 4e-4  # of the text. A token above it says little about what follows, so its code fades
LOOK_BACK_LOGIT = 10.0  # what each RoPE frequency adds to the attention to the token before
MATCH_LOGIT, COPY_LOGIT = 16.0, 8.0  # of the attention to a match, and of the token that is found there
REACH = 256  # tokens, over which a frequency that carries a code turns by less than a radian
MEASURED_ROWS = 512  # of the embedding, for its scale

Part = tuple[str, Any, Tensor]  # a matrix's name, an index into it, and the values there


def code_size(config: ModelConfig) -> int:
    """The number of channels in a token's code, or zero if the model has no room for the head."""
    low_frequencies = int((rope_frequencies(config) < 1 / REACH).sum())
    size = 2 * min(config.d_model // 16, config.head_dim // 4, low_frequencies)
    return size if size >= SHORTEST_CODE and min(config.n_layers, config.n_kv_heads) > 1 and not config.qk_norm else 0


def free_channels(config: ModelConfig) -> int:
    """How many channels of the embedding are free. The others hold the previous token's code, a constant, and its own.

    In that order the constant shares no block of a 4-bit GGUF with the free channels, which would round it to zero.
    """
    return config.d_model - (2 * size + 1 if (size := code_size(config)) else 0)


@torch.no_grad()
def wire_induction_head(model: GPT, counts: Tensor, generator: torch.Generator) -> None:
    size = code_size(model.config)
    signs = torch.randint(2, (len(counts), size), generator=generator) * 2 - 1
    model.lm_head.weight[:, -size:] = signs * HEAD_CODE / (1 + counts[:, None] / counts.sum() / COMMON_SHARE).sqrt()
    model.norm_f.weight[-size:] = COPY_LOGIT / size / HEAD_CODE
    model.get_parameter("blocks.1.attn.qkv.weight")[: model.config.head_dim] = 0
    InductionHead(model).restore()


@torch.no_grad()
def look_back(model: GPT, constant: float) -> None:
    """Start the first attention head on the previous token, in a model too small for more. Channel 0 is `constant`."""
    qkv = model.get_parameter("blocks.0.attn.qkv.weight")
    (_, queries, query), (_, keys, key) = _looking_back(model, torch.eye(1, model.config.d_model) / constant)
    # The key's other rows stay random. If they were zero like the query's, neither would ever get a gradient.
    qkv[queries], qkv[keys] = query, key.where(key.any(1, keepdim=True), qkv[keys])


class HoldInductionHead(Callback):
    """Keeps the wired weights as they are through each optimizer step, if the model has them."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.head = None if is_changed(pl_module.model) else InductionHead.of(pl_module.model)

    def on_before_optimizer_step(self, *_: Any) -> None:
        if self.head:
            self.head.drop_gradients()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if self.head and pl_module.step_metrics:
            self.head.restore()


class InductionHead:
    """The weights that make up the head, with their values."""

    def __init__(self, model: GPT) -> None:
        self.model, size = model, code_size(model.config)
        codes = model.lm_head.weight.detach()[:, -size:].clone()
        self.fixed = self._trained([*_reading(model), ("lm_head", (..., slice(-size, None)), codes)])
        self.scaled = self._trained(_writing(model.config, codes.cpu() / HEAD_CODE))
        self.measured = slice(None, None, math.ceil(len(codes) / MEASURED_ROWS)), slice(free_channels(model.config))

    @classmethod
    def of(cls, model: GPT) -> "InductionHead | None":
        """The model's wired head, or None. The weights themselves show it, in whatever format they came."""
        size, output = code_size(model.config), dict(model.named_parameters()).get("blocks.1.attn.proj.weight")
        wired = size and output is not None and output.requires_grad and output[-size:].count_nonzero() == size
        return cls(model) if wired else None

    def _trained(self, parts: list[Part]) -> list[tuple[Tensor, Any, Tensor]]:
        weights = {name.removesuffix(".weight"): w for name, w in self.model.named_parameters() if w.requires_grad}
        return [
            (weights[name], index, values.to(self.model.device)) for name, index, values in parts if name in weights
        ]

    def drop_gradients(self) -> None:
        """Zero the held weights' gradients, which would take a share of the clipped norm and of Muon's update."""
        for weight, index, _ in self.fixed + self.scaled:
            if weight.grad is not None:
                weight.grad[index] = 0

    @torch.no_grad()
    def restore(self) -> None:
        """Write the values back. Weight decay can shrink the residual sixfold, so what is written there follows it."""
        scale = self.model.tok_emb.weight[self.measured].square().mean().sqrt()
        for weight, index, values in self.fixed:
            weight[index] = values
        for weight, index, values in self.scaled:
            weight[index] = values * scale


def _looking_back(model: GPT, constant: Tensor) -> list[Part]:
    """The first head's query and key, which take the value 1 from the residual by the row `constant` (1, C).

    On the high RoPE frequencies the key is turned one position ahead. The lowest takes their sum away again, so that
    the token before scores zero, and no other can outbid it by having a larger constant after the norm.
    """
    width, half, keys = model.config.head_dim, model.config.head_dim // 2, model.config.qkv_sizes[0]
    angles, (query, key) = model.frequencies[: half // 2].cpu(), torch.zeros(2, width)
    query[: len(angles)], query[half - 1], key[half - 1] = 1, len(angles) ** 0.5, -(len(angles) ** 0.5)
    key[: len(angles)], key[half : half + len(angles)] = angles.cos(), angles.sin()
    constant = constant * (LOOK_BACK_LOGIT * width**0.5) ** 0.5
    return [
        ("blocks.0.attn.qkv", slice(start, start + width), rows[:, None] * constant)
        for start, rows in ((0, query), (keys, key))
    ]


def _reading(model: GPT) -> list[Part]:
    """The weights of the queries, keys and values. Both heads are the first of their layer."""
    config, size, half = model.config, code_size(model.config), model.config.head_dim // 2
    keys, values = config.qkv_sizes[0], sum(config.qkv_sizes[:2])
    before, constant, own = (torch.eye(config.d_model)[free_channels(config) :] / EMBEDDING_CODE).split((size, 1, size))
    parts = _looking_back(model, constant)
    parts += [(f"blocks.{layer}.attn.qkv", slice(values, values + size), own) for layer in (0, 1)]
    gain = (MATCH_LOGIT * config.head_dim**0.5 / size) ** 0.5
    for start, code in ((0, own), (keys, before)):  # on the lowest frequencies, for which distance hardly matters
        for end, rows in zip((start + half, start + 2 * half), code.chunk(2), strict=True):
            parts.append(("blocks.1.attn.qkv", slice(end - size // 2, end), gain * rows))
    return parts


def _writing(config: ModelConfig, codes: Tensor) -> list[Part]:
    """The weights that write to the head's channels, for an embedding with a mean square of 1."""
    size, nothing = codes.size(1), torch.zeros(())
    reserved, own = slice(free_channels(config), None), slice(-size, None)
    handed_on = torch.eye(size, config.qkv_sizes[0])
    embedding = torch.cat((torch.zeros_like(codes), torch.ones(len(codes), 1), codes), dim=1)
    parts: list[Part] = [
        ("tok_emb", (..., reserved), embedding * EMBEDDING_CODE),
        ("blocks.0.attn.proj", reserved, F.pad(handed_on * EMBEDDING_CODE, (0, 0, 0, size + 1))),
        ("blocks.0.mlp.w2", reserved, nothing),
    ]
    for layer in range(1, config.n_layers):
        parts.append((f"blocks.{layer}.attn.proj", own, handed_on if layer == 1 else nothing))
        parts.append((f"blocks.{layer}.mlp.w2", own, nothing))
    return parts
