"""Faster layers for decoding, whose cost is memory traffic and the overhead of each operation, not arithmetic."""

import copy
import math
import timeit
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .int8_matmul import Int8Matmul, has_int8_matmul
from .kv_cache import KVCache
from .model import GPT, Attention, Block, GeGLU, GemmaBlock, Mask, RMSNorm, RoPE, SwiGLU
from .quantization import (
    BAG_IS_THREADED,
    EMBEDDING_BAG,
    TILE,
    Int8Linear,
    TiedInt8Embedding,
    is_customised,
    quantization_of,
    tile_bags,
    tile_fields,
)

ONEDNN_LINEAR: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)  # a private operator
ONEDNN_IS_FASTER = bool(ONEDNN_LINEAR) and torch.backends.cpu.get_cpu_capability() == "AVX512"  # than MKL
# oneDNN compiles and keeps a kernel of half a megabyte for each shape, so it gets only these numbers of rows.
ONEDNN_SMALL_PIECES, ONEDNN_LARGE_PIECE = range(8, 129, 8), 512
WEIGHT_FIRST_MAX_ROWS = 5  # up to here, MKL is quicker with the weight as the first factor
BANDS_MAX_ROWS = 128  # beyond this, F.linear is as quick
INT8_MAX_ROWS = 4  # up to here, a pass over the int8 weights for each row is quicker than expanding them once

Array = np.ndarray
Scratch = Callable[..., Array]  # one array for each shape, so that it stays in the processor's cache


@torch.inference_mode()
def for_decoding(model: GPT, profile: str) -> GPT:
    """Return a copy of `model` for one caller, in eval mode and with faster layers. It shares the weights."""
    on_cpu = model.device.type == "cpu"
    fast_cpu = on_cpu and profile == "fp32_native"
    scratch, views = new_scratch(), NumpyViews()
    is_int8 = quantization_of(model) == "int8"
    use_bag = is_int8 and on_cpu and bool(EMBEDDING_BAG) and (BAG_IS_THREADED or _bag_beats_expanding())
    use_numpy = fast_cpu and (use_bag or not is_int8)

    def swapped(module: Any) -> Any:
        kind = type(module)
        if module is not model and is_customised(module):
            return module
        if module is model or kind in (nn.ModuleList, Block, GemmaBlock, Attention, SwiGLU, GeGLU, nn.Dropout):
            twin = copy.copy(module)
            twin._modules = {name: swapped(child) for name, child in module._modules.items()}
            vars(twin).update(twin._modules, training=False)  # spares nn.Module's slow `__getattr__`
            if use_numpy and kind is Block and _has_stock_layers(module, Int8Linear if is_int8 else nn.Linear):
                return NumpyBlock(module, twin, scratch, views)
            return twin
        if hasattr(kind, "for_decoding"):  # a layer that holds a matrix of its own, such as LoRA's
            return module.for_decoding(swapped)
        if kind is nn.Linear and profile == "bf16_native":
            return BF16Linear(module)
        if kind is nn.Linear and fast_cpu and torch.backends.mkl.is_available():
            return FP32Linear(module)
        if kind is Int8Linear and use_bag:
            in_int8 = fast_cpu and has_int8_matmul(module.out_features, module.in_features)
            return (Int8MatmulLinear if in_int8 else Int8BagLinear)(module, scratch)
        if kind is TiedInt8Embedding and on_cpu:
            return FastInt8Embedding(module)
        if kind is RMSNorm and fast_cpu:
            return _faster_norm(module)
        return module

    return swapped(model)


def new_scratch() -> Scratch:
    return cache(partial(np.empty, dtype=np.float32))


@cache
def _bag_beats_expanding() -> bool:
    """Time both ways of multiplying one row by an int8 matrix. Which wins depends on the CPU and its cores."""
    layer = Int8Linear(torch.ones(16 * TILE, 1024, dtype=torch.float32, device="cpu"))
    row = torch.ones(1, 1, layer.in_features, dtype=torch.float32, device="cpu")

    def seconds(multiply: nn.Module) -> float:
        return min(timeit.repeat(lambda: multiply(row), number=1, repeat=5))

    return seconds(Int8BagLinear(layer, new_scratch())) < seconds(layer)


def _has_stock_layers(block: nn.Module, linear: type[nn.Module]) -> bool:
    kinds = Block, Attention, SwiGLU, RMSNorm, linear, nn.Dropout, nn.Identity
    return all(type(layer) in kinds and not is_customised(layer) for layer in block.modules())


class BF16Linear(nn.Module):
    """A linear layer that rounds its weight to BF16 once, where autocast would do so at every step."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.rounded = linear.weight.detach(), linear.weight.detach().bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.rounded)


class FP32Linear(nn.Module):
    """A linear layer that avoids the slow cases of MKL, which torch multiplies with.

    For a few rows MKL uses one core, so the weight is cut into one band of outputs for each thread. On a batch it is
    slower than oneDNN, and on an AMD with AVX-512 it also takes twice as long on a prompt.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight.detach()
        self.bands = _bands(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        B, T, C = x.shape
        if ONEDNN_LINEAR and (T == 1 or ONEDNN_IS_FASTER) and ONEDNN_SMALL_PIECES.start <= B * T:
            return torch.cat(list(self._onednn(x.reshape(-1, C)))).view(B, T, -1)
        if B * T > BANDS_MAX_ROWS:
            return F.linear(x, self.weight)
        rows = x.reshape(1, -1, C).expand(len(self.bands), -1, -1)
        if B * T <= WEIGHT_FIRST_MAX_ROWS:
            return torch.bmm(self.bands, rows.mT).flatten(0, 1).T.contiguous().view(B, T, -1)
        return torch.bmm(rows, self.bands.mT).transpose(0, 1).reshape(B, T, -1)

    def _onednn(self, rows: Tensor) -> Iterator[Tensor]:
        """Yield the product, a piece of the rows at a time."""
        while len(rows) >= ONEDNN_LARGE_PIECE:
            piece, rows = rows[:ONEDNN_LARGE_PIECE], rows[ONEDNN_LARGE_PIECE:]
            yield ONEDNN_LINEAR(piece, self.weight, None, "none", [], "")
        for piece in rows.split(ONEDNN_SMALL_PIECES[-1]) if len(rows) else ():
            padded = F.pad(piece, (0, 0, 0, -len(piece) % ONEDNN_SMALL_PIECES.step))
            # oneDNN first copies its second matrix into another layout, so the small one takes that place.
            yield ONEDNN_LINEAR(self.weight, padded, None, "none", [], "").T[: len(piece)]


def _bands(weight: Tensor) -> Tensor:
    """Cut a weight into one band for each thread: (bands, outputs / bands, inputs)."""
    count = max(count for count in range(1, torch.get_num_threads() + 1) if len(weight) % count == 0)
    return weight.detach().unflatten(0, (count, -1))


class FastRMSNorm(nn.Module):
    """RMSNorm in four operations. On the CPU, F.rms_norm takes twice as many."""

    def __init__(self, norm: RMSNorm) -> None:
        super().__init__()
        self.weight, root = norm.weight.detach(), math.sqrt(len(norm.weight))
        self.scale, self.floor = self.weight * root, self.weight.new_tensor(root * math.sqrt(norm.eps))

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.scale).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(self.floor))


def _faster_norm(norm: RMSNorm) -> nn.Module:
    """Return a `FastRMSNorm`, or `norm` itself if `RMSNorm.forward` has been edited to compute something else."""
    fast = FastRMSNorm(norm)
    probe = torch.linspace(-1, 2, len(norm.weight), dtype=norm.weight.dtype, device="cpu")[None, None]
    return fast if torch.allclose(fast(probe), norm(probe)) else norm


class Int8BagLinear(nn.Module):
    """An int8 linear layer that multiplies a few rows without expanding its weights to FP32."""

    def __init__(self, linear: Int8Linear, scratch: Scratch) -> None:
        super().__init__()
        self.linear, self.product = linear, _int8_product(scratch, linear)

    def forward(self, x: Tensor) -> Tensor:
        B, T, C = x.shape
        if B * T > INT8_MAX_ROWS:
            return self.linear(x)
        rows = [self.product(row) for row in x.float().numpy().reshape(-1, C)]
        return torch.from_numpy(np.array(rows).reshape(B, T, -1))


class Int8MatmulLinear(Int8BagLinear):
    """An int8 linear layer that rounds the inputs of a prompt or a batch too, and multiplies them in int8.

    That takes a second copy of the weights. It is made at the first need, and shared by all decoders of the model.
    """

    _matmuls: ClassVar[WeakKeyDictionary[Int8Linear, Int8Matmul]] = WeakKeyDictionary()

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[:2] == (1, 1):
            return super().forward(x)
        if self.linear not in self._matmuls:
            self._matmuls[self.linear] = Int8Matmul(self.linear.weight)
        return self._matmuls[self.linear](x)


def _int8_product(scratch: Scratch, layer: Int8Linear, stacked: int = 1) -> Callable[[Array], Array]:
    """Return a function that multiplies one vector by `layer`: each tile is a bag, and the inputs are its factors.

    With `stacked`, it multiplies by that many layers of this shape, which must follow each other in memory.
    """
    count, (_, inputs, width) = stacked * len(layer.tiles), layer.tiles.shape
    weights, factors = layer.tiles.as_strided((count * inputs, width), (width, 1)), scratch((count, inputs))
    arguments = weights, *tile_bags(count, inputs), False, 0, False, torch.from_numpy(factors.ravel())
    padding = -layer.out_features % TILE  # of the last tile
    end = count * TILE - padding

    def product(x: Array) -> Array:
        factors[:] = x
        return EMBEDDING_BAG(*arguments).numpy().ravel()[:end]

    return product


def _product(scratch: Scratch, *layers: Any) -> Callable[[Array], Array]:
    """Return a function that multiplies one vector by layers of one shape. Its result lasts until its next call."""
    if isinstance(layers[0], Int8Linear):  # `quantize_model` puts w3 right behind w1
        return _int8_product(scratch, layers[0], stacked=len(layers))
    weights, row = [_bands(layer.weight).mT for layer in layers], scratch((1, layers[0].in_features))
    bands, _, width = weights[0].shape
    outputs = np.empty((len(layers), bands, 1, width), np.float32)
    rows, parts = torch.from_numpy(row).expand(bands, 1, -1), list(zip(weights, torch.from_numpy(outputs), strict=True))

    def product(x: Array) -> Array:
        row[:] = x
        for weight, out in parts:
            torch.bmm(rows, weight, out=out)
        return outputs.ravel()

    return product


class FastInt8Embedding(nn.Module):
    """A tied int8 embedding in numpy, which looks up a row with far less overhead than torch."""

    def __init__(self, embedding: TiedInt8Embedding) -> None:
        super().__init__()
        self.fields = [field.numpy() for field in tile_fields(embedding.head.get_buffer("tiles"))]

    def forward(self, ids: Tensor) -> Tensor:
        (codes, scale, offset), (tile, place) = self.fields, divmod(ids.numpy(), TILE)
        return torch.from_numpy(codes[tile, :, place] * scale[tile, :, 0] + offset[tile, :, 0])


class NumpyViews:
    """Converts a step's RoPE and KV cache to numpy once, for all blocks."""

    rope: RoPE | None = None

    def __call__(self, rope: RoPE, cache: KVCache) -> tuple[Array, ...]:
        if rope is not self.rope:  # each step has a new one
            cos, signed_sin = (part.numpy().reshape(2, -1) for part in rope)
            self.rope, self.arrays = rope, (cos, signed_sin, cache.entries.numpy()[..., : cache.length + 1, :])
        return self.arrays


class NumpyBlock(nn.Module):
    """A block that decodes one token with numpy between the products, which is up to 1.5 times as fast as torch.

    It repeats the arithmetic of `model.py`. So its first token also goes through the real `forward`, and if the two
    disagree, as after an edit of that file, only the real one is used.
    """

    def __init__(self, block: Block, real: nn.Module, scratch: Scratch, views: NumpyViews) -> None:
        super().__init__()
        self.real, self.make_step = real, partial(_numpy_step, block, scratch, views)
        self.step: Callable[..., Tensor] | None = None
        self.compared = False

    def forward(self, x: Tensor, rope: RoPE, mask: Mask, cache: KVCache | None) -> Tensor:
        # At position 0 neither RoPE nor attention has any effect, so a comparison there would prove little.
        if x.shape[:2] != (1, 1) or mask is not None or cache is None or cache.length == 0:
            return self.real(x, rope, mask, cache)
        if not self.compared:
            return self._compare(x, rope, cache)
        return self.step(x, rope, cache) if self.step else self.real(x, rope, None, cache)

    __call__ = forward  # it has no hooks, and at this speed looking for them shows

    def _compare(self, x: Tensor, rope: RoPE, cache: KVCache) -> Tensor:
        self.compared, found = True, None
        with suppress(AttributeError, ValueError, RuntimeError):  # an edited block may have other layers or shapes
            step = self.make_step()
            found = step(x, rope, cache)
        expected = self.real(x, rope, None, cache)  # it comes last, so that its keys and values stay in the cache
        if found is not None and (found - expected).norm() <= 1e-4 * (expected - x).norm() + 1e-6 * x.norm():
            self.step = step
        return expected


def _numpy_step(block: Any, scratch: Scratch, views: NumpyViews) -> Callable[[Tensor, RoPE, KVCache], Tensor]:
    attn, mlp, product = block.attn, block.mlp, partial(_product, scratch)
    norm1, norm2 = _numpy_norm(block.norm1), _numpy_norm(block.norm2)
    qkv, proj, down = product(attn.qkv), product(attn.proj), product(mlp.w2)
    gate_and_up = product(mlp.w1, mlp.w3)
    (heads, kv_heads, _), head_dim, d_ff, layer = attn.heads, attn.head_dim, mlp.w1.out_features, attn.layer
    bias = None if attn.qkv_bias is None else attn.qkv_bias.numpy()
    qk_norm = _numpy_qk_norm(attn) if isinstance(attn.q_norm, RMSNorm) else None
    queries, one = scratch((heads, head_dim)), np.ones((), np.float32)
    grouped_queries = torch.from_numpy(queries).view(1, kv_heads, -1, head_dim)

    def step(hidden: Tensor, rope: RoPE, cache: KVCache) -> Tensor:
        x, (cos, signed_sin, entries) = hidden.numpy().ravel(), views(rope, cache)
        y = (qkv(norm1(x)) if bias is None else qkv(norm1(x)) + bias).reshape(-1, head_dim)
        halves = (qk_norm(y[:-kv_heads]) if qk_norm else y[:-kv_heads]).reshape(heads + kv_heads, 2, -1)
        qk = (halves * cos + halves[:, ::-1] * signed_sin).reshape(-1, head_dim)
        keys, values = entries[0, layer], entries[1, layer]  # each is (1, H, T, D)
        queries[:], keys[0, :, -1], values[0, :, -1] = qk[:heads], qk[heads:], y[-kv_heads:]
        attended = F.scaled_dot_product_attention(grouped_queries, torch.from_numpy(keys), torch.from_numpy(values))
        x = x + proj(attended.numpy().ravel())
        y = gate_and_up(norm2(x))
        gate, up = y[:d_ff], y[-d_ff:]
        return torch.from_numpy((x + down(gate / (np.exp(-gate) + one) * up))[None, None])

    return step


def _numpy_norm(norm: RMSNorm) -> Callable[[Array], Array]:
    weight, eps = norm.weight.numpy(), norm.eps
    return lambda x: x * weight * (float(x.dot(x)) / len(x) + eps) ** -0.5


def _numpy_qk_norm(attn: Any) -> Callable[[Array], Array]:
    """Return a function that normalises the query heads and the key heads together, as the rows of one array."""
    weight = np.repeat([attn.q_norm.weight.numpy(), attn.k_norm.weight.numpy()], attn.heads[:2], axis=0)
    eps, width = attn.q_norm.eps, attn.head_dim
    return lambda x: x * weight / np.sqrt(np.vecdot(x, x) / width + eps)[:, None]
