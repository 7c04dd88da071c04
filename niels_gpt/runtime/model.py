"""The model: a Llama-style decoder. Training, evaluation and bundles all run this file.

It reads from the top down: `GPT`, its `Block`, and the layers in that. Loading (`modify` and `from_weights`), the masks
and Gemma's block can wait for a second reading.

Shapes: B batch size, T sequence length, C model width, H heads, D head width, V vocabulary size.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .activation_checkpointing import checkpointed
from .config import ModelConfig
from .errors import UserError
from .kv_cache import KVCache
from .model_code import ModelCode

RoPE = tuple[Tensor, Tensor]  # cosines and sines, (..., T, 1, D)
# None means causal. A tensor is True where a query may see a key. A function is an attention kernel with its own mask.
Mask = Tensor | Callable[..., Tensor] | None


class GPT(nn.Module):
    """Token embedding -> blocks -> final norm -> output head."""

    tok_emb: Any  # an nn.Embedding, or None when the head's weight is the embedding too
    frequencies: Tensor
    sliding_frequencies: Tensor
    task: Mapping[str, Any] = {}  # what a loaded model remembers of its training rows, such as its calibration
    decoder_class: Any = None  # these two are for `other_families.py`, whose models Transformers computes
    has_plain_logits = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        # To try other layers, give `--model-code` a file that swaps them in: see `modify`.
        block_class = GemmaBlock if config.family == "gemma3_text" else Block
        self.tok_emb = None if config.tie_embeddings else _embedding(config)
        self.blocks = nn.ModuleList(block_class(config, layer) for layer in range(config.n_layers))
        self.norm_f = RMSNorm(config.d_model, config.norm_eps)
        self.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        self.register_buffer("frequencies", rope_frequencies(config), persistent=False)
        self.register_buffer("sliding_frequencies", rope_frequencies(config, config.sliding_theta), persistent=False)

        # Training sets these to suit the device.
        self.activation_checkpointing = False
        self.explicit_mask = False  # for a device whose causal attention kernel is faulty
        self.residual_dtype: torch.dtype | None = None  # of the residual stream; None is the dtype of the weights

    def forward(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        """Return the logits (B, T, V) of the next token at each position of `ids` (B, T)."""
        return self.lm_head(self.hidden_states(ids, cache=cache))

    def hidden_states(
        self, ids: Tensor, positions: Tensor | None = None, cache: KVCache | None = None, mask: Mask = None
    ) -> Tensor:
        """Return the input of the head, (B, T, C). The losses start from it, and never hold all logits at once.

        `positions` (B, T) are for packed rows: they restart at 0 with each sequence, which then sees only itself.
        `cache` holds the tokens that came before `ids`, and is extended. `mask` (B, 1, T, T) replaces the causal one.
        """
        dtype = self.residual_dtype if self.training and self.residual_dtype else self.dtype
        x = self.embed(ids).to(dtype)
        for block, rope, block_mask in blocks_with_masks(self, ids, positions, cache, mask):
            if self.activation_checkpointing and self.training:
                x = checkpointed(block, x, rope, block_mask, cache)
            else:
                x = block(x, rope, block_mask, cache)
        if cache is not None:
            cache.length += ids.size(1)
        return self.norm_f(x)

    def embed(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.lm_head.weight) if self.tok_emb is None else self.tok_emb(ids)

    @property
    def device(self) -> torch.device:
        return self.frequencies.device

    @property
    def dtype(self) -> torch.dtype:
        return self.frequencies.dtype

    def finish_logits(self, logits: Tensor) -> Tensor:
        """Return the logits, given the products with the head's weight. Other families scale or cap those."""
        return logits

    def modify(self, code: ModelCode, seed: int = 0) -> None:
        """Let a user's file swap or add layers. The config then records that the model needs it."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            code.modify(self)
        self.config = replace(self.config, model_code=self.config.model_code or code.path.name)
        self.train(self.training)

    @classmethod
    def from_weights(
        cls,
        config: ModelConfig,
        weights: Mapping[str, Tensor],
        origin: object,
        own: bool = False,
        code: ModelCode | None = None,
    ) -> "GPT":
        """Build an FP32 model in eval mode. It copies `weights`, unless it may `own` them. Errors name `origin`."""
        if config.model_code and not code:
            raise UserError(f"{origin} was trained with {config.model_code!r:.100}. Give that file as --model-code.")
        with torch.device("cpu" if code else "meta"), torch.random.fork_rng([]):  # a user's code may read weights
            model = cls(config)
        if code:
            model.modify(code)
        wanted = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
        if mismatch := shape_mismatch(weights, wanted):
            raise UserError(
                f"{origin} does not match its config: {mismatch}. "
                "If the model was changed, give --model-code with a file that makes the same changes."
            )
        if not code:
            # Alignment changes how BLAS rounds, so a tensor is copied unless it is aligned to 64 bytes.
            weights = {name: x.to(torch.float32, copy=not own or x.data_ptr() % 64 > 0) for name, x in weights.items()}
        model.load_state_dict(weights, assign=not code)  # copying keeps a user's tied weights and integer buffers
        return model.eval()


class Block(nn.Module):
    """A pre-norm Transformer block: attention and then an MLP each add their output to the residual stream."""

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


class Attention(nn.Module):
    """Causal self-attention with RoPE. Several query heads may share one key and value head (grouped queries)."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.head_dim = layer, config.head_dim
        self.heads = [config.n_heads, config.n_kv_heads, config.n_kv_heads]  # of Q, K and V
        self.qkv = nn.Linear(config.d_model, sum(config.qkv_sizes), bias=False)
        # Qwen2's bias is kept outside `qkv`, so that it survives when LoRA or int8 replaces that layer.
        self.qkv_bias = nn.Parameter(torch.zeros(sum(config.qkv_sizes))) if config.family == "qwen2" else None
        self.proj = nn.Linear(config.qkv_sizes[0], config.d_model, bias=False)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rope: RoPE, mask: Mask, cache: KVCache | None) -> Tensor:
        B, T, _ = x.shape
        qkv = self.qkv(x)
        if self.qkv_bias is not None:
            qkv = (qkv + self.qkv_bias).type_as(qkv)
        q, k, v = qkv.view(B, T, -1, self.head_dim).split_with_sizes(self.heads, dim=2)  # (B, T, H, D)
        q = self.rotate(self.q_norm(q), rope).type_as(v)
        k = self.rotate(self.k_norm(k), rope).type_as(v)
        k, v = k.transpose(1, 2), v.transpose(1, 2)  # (B, H, T, D)
        if cache is not None:
            k, v = cache.update(self.layer, k, v)
        if cache is not None and T == 1 and not callable(mask):
            # In a decoding step, a group's heads become the queries of one head, so the cached keys are never copied.
            y = F.scaled_dot_product_attention(q.view(B, self.heads[1], -1, self.head_dim), k, v, attn_mask=mask)
        else:
            y = self.attend(q.transpose(1, 2), k, v, mask).transpose(1, 2)
        return self.proj(y.reshape(B, T, -1))

    # These two are methods so that a subclass can bring faster kernels.
    def rotate(self, x: Tensor, rope: RoPE) -> Tensor:
        return apply_rope(x, rope)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        return attend(q, k, v, mask)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    """Compute scaled dot-product attention on (B, H, T, D) tensors. K and V may have fewer heads than Q."""
    if callable(mask):
        return mask(q, k, v)
    group = q.size(1) // k.size(1)
    if group > 1 and not q.is_cpu:  # the only fused kernel that every CUDA card has takes no grouped heads
        k, v, group = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1), 1
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None, enable_gqa=group > 1)


class SwiGLU(nn.Module):
    """The MLP of a block, with a gated activation."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.w1 = nn.Linear(config.d_model, config.d_ff, bias=False)  # gate
        self.w3 = nn.Linear(config.d_model, config.d_ff, bias=False)  # up
        self.w2 = nn.Linear(config.d_ff, config.d_model, bias=False)  # down

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class RMSNorm(nn.Module):
    """Divides each vector by its root mean square, and scales each channel by a learned weight."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps)


def _embedding(config: ModelConfig) -> nn.Embedding:
    weight = torch.empty(config.vocab_size, config.d_model)
    # On the meta device, drawing numbers would import torch's compiler, which takes as long as torch itself.
    return nn.Embedding.from_pretrained(weight if weight.is_meta else weight.normal_(), freeze=False)


def shape_mismatch(weights: Mapping[str, Tensor], wanted: Mapping[str, list[int]]) -> str | None:
    """Describe the first tensor that is missing, is not wanted or has another shape."""
    for name in sorted(wanted.keys() | weights.keys()):
        found, due = list(weights[name].shape) if name in weights else "absent", wanted.get(name, "absent")
        if found != due:
            return f"{name} is {found} but should be {due}"
    return None


# Rotary position embeddings (RoPE): each pair of a head's dimensions is rotated by position times frequency.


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
    """Rotate each dimension with its partner in the other half. `rope_at` has put the minus sign into the sines."""
    cos, signed_sin = rope
    return x * cos + x.roll(x.size(-1) // 2, dims=-1) * signed_sin


# Attention masks


def blocks_with_masks(
    model: GPT, ids: Tensor, positions: Tensor | None, cache: KVCache | None, mask: Mask
) -> list[tuple[nn.Module, RoPE, Mask]]:
    """Return each block with its RoPE and its mask. Those are all the same, unless some have a sliding window."""
    start = 0 if cache is None else cache.length
    columns = torch.arange(start, start + ids.size(1), device=ids.device)
    if mask is None:
        mask = causal_mask(columns, cache, model.explicit_mask) if positions is None else packed_mask(positions)
    if positions is None:
        positions = columns
    full = sliding = rope_at(positions, model.frequencies), mask
    sliding_layers, window = model.config.sliding_layers or [], model.config.sliding_window or 0
    if sliding_layers:
        sliding = rope_at(positions, model.sliding_frequencies), sliding_window_mask(mask, window, positions, cache)
    return [(block, *(sliding if layer in sliding_layers else full)) for layer, block in enumerate(model.blocks)]


def causal_mask(columns: Tensor, cache: KVCache | None, explicit: bool) -> Tensor | None:
    """Let the queries at `columns` (T) see all keys up to their own. Returns None where the kernel needs no mask."""
    start = 0 if cache is None else cache.length
    # The kernel's `is_causal` assumes that nothing is cached, and is reported to leak on MPS.
    explicit = explicit or start > 0 or (cache is not None and columns.device.type == "mps")
    if len(columns) == 1 or not explicit:
        return None
    return columns[:, None] >= torch.arange(start + len(columns), device=columns.device)


def packed_mask(positions: Tensor) -> Tensor:
    """Let each query of a packed row look back only as far as the start of its own sequence."""
    columns = torch.arange(positions.size(-1), device=positions.device)
    distance = columns[:, None] - columns
    return ((distance >= 0) & (distance <= positions[..., None]))[:, None]  # (B, 1, T, T)


def sliding_window_mask(mask: Mask, window: int, positions: Tensor, cache: KVCache | None) -> Mask:
    """Remove from `mask` the keys that lie `window` or more tokens back. `positions` are (T) or (B, T)."""
    if callable(mask):
        return partial(mask, window=window)
    start = 0 if cache is None else cache.length
    n_keys = start + positions.size(-1) if mask is None else mask.size(-1)
    if n_keys <= window:
        return mask
    keys = positions if cache is None else torch.arange(n_keys, device=positions.device)
    distance = torch.atleast_2d(positions)[:, None, :, None] - keys[..., None, None, :]  # (B, 1, T, keys)
    return (distance < window) & (distance >= 0 if mask is None else mask)


# Gemma 3, the only imported family with a block of its own


class GeGLU(SwiGLU):
    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.gelu(self.w1(x), approximate="tanh") * self.w3(x))


class GemmaBlock(Block):
    """A block that also normalises the outputs of attention and the MLP. The first one scales the embeddings.

    Gemma's norms multiply by 1 + weight. Importing adds that 1 to the weights, so here they are plain RMSNorms.
    """

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.mlp = GeGLU(config)
        self.post_norm1 = RMSNorm(config.d_model, config.norm_eps)
        self.post_norm2 = RMSNorm(config.d_model, config.norm_eps)
        self.embedding_scale = config.d_model**0.5 if layer == 0 else None

    def forward(self, x: Tensor, rope: RoPE, mask: Mask, cache: KVCache | None) -> Tensor:
        if self.embedding_scale:
            x = x * self.embedding_scale
        x = x + self.dropout(self.post_norm1(self.attn(self.norm1(x), rope, mask, cache)))
        return x + self.dropout(self.post_norm2(self.mlp(self.norm2(x))))
