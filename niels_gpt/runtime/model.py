"""The decoder: a Llama. Other families add QK-norm, biases or sliding windows, or swap in the block of `gemma.py`.

Shapes: B rows, T tokens, C model width, H heads, D head width, V vocabulary.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .activation_checkpointing import checkpointed
from .config import ModelConfig
from .errors import UserError
from .kv_cache import KVCache

RoPE = tuple[Tensor, Tensor]  # cosines and sines, (..., T, 1, D)
Mask = Tensor | Callable[..., Tensor] | None  # or an attention kernel that knows what each query may see


def rope_frequencies(config: ModelConfig, theta: float | None = None) -> Tensor:
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device="cpu") / config.head_dim
    frequencies = 1.0 / (theta or config.rope_theta) ** exponents
    if (scaling := config.rope_scaling) is None:
        return frequencies
    # Llama 3 lowers the frequencies that turn rarely within the original context, and blends those in between.
    turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return torch.lerp(frequencies / scaling["factor"], frequencies, ((turns - low) / (high - low)).clamp(0, 1))


def rope_at(positions: Tensor, frequencies: Tensor) -> RoPE:
    angles = positions[..., None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)


def apply_rope(x: Tensor, rope: RoPE) -> Tensor:
    """Half-split RoPE. The sine's first half is negated beforehand, so `rotate_half` is a swap of the halves."""
    cos, signed_sin = rope
    return x * cos + x.roll(x.size(-1) // 2, dims=-1) * signed_sin


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    """Attention, which is causal without a mask. The tensors are (B, H, T, D); K and V may have fewer heads than Q."""
    if callable(mask):
        return mask(q, k, v)
    group = q.size(1) // k.size(1)
    if group > 1 and not q.is_cpu:  # the one fused kernel that CUDA always has takes no grouped heads
        k, v, group = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1), 1
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None, enable_gqa=group > 1)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.head_dim = layer, config.head_dim
        self.heads = [config.n_heads, config.n_kv_heads, config.n_kv_heads]
        self.qkv = nn.Linear(config.d_model, sum(config.qkv_sizes), bias=False)
        # Beside the matrix, so that whatever replaces that (LoRA, int8, a quicker kernel) keeps it.
        self.qkv_bias = nn.Parameter(torch.zeros(sum(config.qkv_sizes))) if config.family == "qwen2" else None
        self.proj = nn.Linear(config.qkv_sizes[0], config.d_model, bias=False)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rope: RoPE, mask: Mask, cache: KVCache | None) -> Tensor:
        B, T, _ = x.shape
        qkv = self.qkv(x)
        if self.qkv_bias is not None:
            qkv = (qkv + self.qkv_bias).type_as(qkv)
        q, k, v = qkv.view(B, T, -1, self.head_dim).split_with_sizes(self.heads, dim=2)
        q = self.rotate(self.q_norm(q), rope).type_as(v)
        k = self.rotate(self.k_norm(k), rope).type_as(v)
        k, v = k.transpose(1, 2), v.transpose(1, 2)  # (B, H, T, D)
        if cache is not None:
            k, v = cache.update(self.layer, k, v)
        if cache is not None and T == 1 and not callable(mask):
            # The heads of a group pose as the queries of one head, so that its keys are read once and never copied.
            y = F.scaled_dot_product_attention(q.view(B, self.heads[1], -1, self.head_dim), k, v, attn_mask=mask)
        else:
            y = self.attend(q.transpose(1, 2), k, v, mask).transpose(1, 2)
        return self.proj(y.reshape(B, T, -1))

    def rotate(self, x: Tensor, rope: RoPE) -> Tensor:
        return apply_rope(x, rope)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        return attend(q, k, v, mask)


class SwiGLU(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.w1 = nn.Linear(config.d_model, config.d_ff, bias=False)  # gate
        self.w3 = nn.Linear(config.d_model, config.d_ff, bias=False)  # up
        self.w2 = nn.Linear(config.d_ff, config.d_model, bias=False)  # down

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.norm1 = RMSNorm(config.d_model, config.norm_eps)
        self.attn = Attention(config, layer)
        self.norm2 = RMSNorm(config.d_model, config.norm_eps)
        self.mlp = SwiGLU(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rope: RoPE, mask: Mask, cache: KVCache | None) -> Tensor:
        x = x + self.dropout(self.attn(self.norm1(x), rope, mask, cache))
        return x + self.dropout(self.mlp(self.norm2(x)))


def _embedding(config: ModelConfig) -> nn.Embedding:
    weight = torch.empty(config.vocab_size, config.d_model)
    # On the meta device, drawing numbers would import torch's compiler, which takes as long as torch itself.
    return nn.Embedding.from_pretrained(weight if weight.is_meta else weight.normal_(), freeze=False)


class GPT(nn.Module):
    frequencies: Tensor
    sliding_frequencies: Tensor
    tok_emb: Any  # an nn.Embedding, or None when it is tied to the head

    def __init__(self, config: ModelConfig) -> None:
        from .gemma import GemmaBlock  # it builds on this file

        super().__init__()
        self.config, block = config, GemmaBlock if config.family == "gemma3_text" else Block
        self.tok_emb = None if config.tie_embeddings else _embedding(config)
        self.blocks = nn.ModuleList(block(config, layer) for layer in range(config.n_layers))
        self.norm_f = RMSNorm(config.d_model, config.norm_eps)
        self.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        self.register_buffer("frequencies", rope_frequencies(config), persistent=False)
        self.register_buffer("sliding_frequencies", rope_frequencies(config, config.sliding_theta), persistent=False)
        self.activation_checkpointing = False
        self.explicit_mask = False  # for devices whose causal kernel cannot be trusted
        self.residual_dtype: torch.dtype | None = None  # in training, if it is not that of the norms' weights

    @classmethod
    def from_weights(
        cls, config: ModelConfig, weights: Mapping[str, Tensor], origin: object, own: bool = False
    ) -> "GPT":
        """An FP32 model with `weights`, or with copies unless it may `own` them. Shapes are checked first."""
        with torch.device("meta"):
            model = cls(config)
        wanted = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
        found = {name: list(tensor.shape) for name, tensor in weights.items()}
        for name in sorted(wanted.keys() | found.keys()):
            if wanted.get(name) != found.get(name):
                raise UserError(
                    f"{origin} does not match its config: {name} is {found.get(name, 'absent')} "
                    f"but should be {wanted.get(name, 'absent')}"
                )
        # Alignment changes how BLAS rounds, so every tensor gets that of torch's own.
        aligned = {name: x.to(torch.float32, copy=not own or x.data_ptr() % 64 > 0) for name, x in weights.items()}
        model.load_state_dict(aligned, assign=True)
        return model.eval()

    @property
    def device(self) -> torch.device:
        return self.norm_f.weight.device

    def forward(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        """Logits (B, T, V) for ids (B, T)."""
        return self.lm_head(self.hidden_states(ids, cache=cache))

    def embed(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.lm_head.weight) if self.tok_emb is None else self.tok_emb(ids)

    def hidden_states(
        self, ids: Tensor, positions: Tensor | None = None, cache: KVCache | None = None, mask: Mask = None
    ) -> Tensor:
        """The input of the head, (B, T, C). In packed rows, `positions` (B, T) restart at 0 with each sequence.

        A `mask` (B, 1, T, T) of the keys that each query may see replaces the causal one.
        """
        start = 0 if cache is None else cache.length
        columns = torch.arange(start, start + ids.size(1), device=ids.device)
        if mask is None:
            mask = self._attention_mask(columns, positions, cache)
        places, sliding_layers = columns if positions is None else positions, self.config.sliding_layers or ()
        full = sliding = rope_at(places, self.frequencies), mask
        if sliding_layers:
            sliding = rope_at(places, self.sliding_frequencies), self._window_mask(places, cache, mask)

        x = self.embed(ids).to((self.training and self.residual_dtype) or self.norm_f.weight.dtype)
        for layer, block in enumerate(self.blocks):
            rope, mask = sliding if layer in sliding_layers else full
            if self.activation_checkpointing and self.training:
                x = checkpointed(block, x, rope, mask, cache)
            else:
                x = block(x, rope, mask, cache)
        if cache is not None:
            cache.length += ids.size(1)
        return self.norm_f(x)

    def _attention_mask(self, columns: Tensor, positions: Tensor | None, cache: KVCache | None) -> Tensor | None:
        """Which keys each query may see, or None where the attention kernel needs no mask."""
        if positions is not None:
            distance = columns[:, None] - columns
            return ((distance >= 0) & (distance <= positions[..., None]))[:, None]  # (B, 1, T, T)
        start = 0 if cache is None else cache.length
        # `is_causal` aligns top-left, which is wrong on top of a cache, and is reported to leak on MPS.
        explicit = self.explicit_mask or start > 0 or (cache is not None and columns.device.type == "mps")
        if len(columns) == 1 or not explicit:
            return None
        return columns[:, None] >= torch.arange(start + len(columns), device=columns.device)

    def _window_mask(self, places: Tensor, cache: KVCache | None, mask: Mask) -> Mask:
        """`mask` without the keys that lie a whole window or more behind their query. `places` are (T) or (B, T)."""
        window = self.config.sliding_window or 0
        if callable(mask):
            return partial(mask, window=window)
        count = places.size(-1) + (0 if cache is None else cache.length) if mask is None else mask.size(-1)
        if count <= window:
            return mask
        keys = places if cache is None else torch.arange(count, device=places.device)
        distance = torch.atleast_2d(places)[:, None, :, None] - keys[..., None, None, :]  # (B, 1, T, keys)
        return (distance < window) & (distance >= 0 if mask is None else mask)
