"""The layers that decoding swaps in. There, memory traffic and the overhead of each operation are the cost."""

import copy
import math
import timeit
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .gemma import GeGLU, GemmaBlock
from .model import GPT, Attention, Block, RMSNorm, SwiGLU
from .quantization import BAG_IS_THREADED, EMBEDDING_BAG, TILE, Int8Linear, TiedInt8Embedding, tile_fields
from .row_blocks import RowBlocks, Scratch, in_bands, new_scratch, row_product

ONEDNN_LINEAR: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)  # a private operator
ONEDNN_LARGE_BATCH = 8
ONEDNN_FOR_FEW = torch.backends.cpu.get_cpu_capability() == "AVX512"  # with AVX2 alone, the bands were quicker
BANDS_MAX_ROWS = 128  # beyond this, F.linear is as quick
INT8_MAX_ROWS = 4  # up to here, a pass over the int8 weights for each row is quicker than expanding them once


@torch.inference_mode()
def for_decoding(model: GPT, profile: str) -> GPT:
    """A copy for one caller, in eval mode and with quicker layers. It shares the weights; `model` stays as it is."""
    on_cpu = model.device.type == "cpu"
    scratch = new_scratch()
    is_int8 = any(isinstance(layer, Int8Linear) for layer in model.modules())
    use_bag = is_int8 and on_cpu and bool(EMBEDDING_BAG) and (BAG_IS_THREADED or _bag_beats_expanding())

    def swapped(module: Any) -> Any:
        kind = type(module)
        if module is not model and is_customised(module):
            return module
        if module is model or kind in (nn.ModuleList, Block, GemmaBlock, Attention, SwiGLU, GeGLU, nn.Dropout):
            module = copy.copy(module)
            module._modules = {name: swapped(child) for name, child in module._modules.items()}
            vars(module).update(module._modules, training=False)  # spares nn.Module's slow `__getattr__`
        elif kind is nn.Linear and profile == "bf16_native":
            return BF16Linear(module)
        elif kind is nn.Linear and on_cpu and profile == "fp32_native" and torch.backends.mkl.is_available():
            return FewRowsLinear(module)
        elif kind is Int8Linear and use_bag:
            return Int8BagLinear(module, scratch)
        elif kind is TiedInt8Embedding and on_cpu:
            return FastInt8Embedding(module)
        elif kind is RMSNorm and on_cpu and profile == "fp32_native":
            return FastRMSNorm(module)
        return module

    quick = swapped(model)
    has_kernel = use_bag if is_int8 else not (ONEDNN_FOR_FEW and ONEDNN_LINEAR)
    if on_cpu and profile == "fp32_native" and has_kernel and _has_plain_blocks(model):
        quick.blocks = nn.ModuleList([RowBlocks(model.blocks, quick.blocks, scratch)])
    return quick


@cache
def _bag_beats_expanding() -> bool:
    """Time both ways of multiplying one row by an int8 matrix. Which wins depends on the CPU and its cores."""
    layer = Int8Linear(torch.ones(16 * TILE, 1024, dtype=torch.float32, device="cpu"))
    row = torch.ones(1, 1, layer.in_features, dtype=torch.float32, device="cpu")

    def seconds(multiply: nn.Module) -> float:
        return min(timeit.repeat(lambda: multiply(row), number=1, repeat=5))

    return seconds(Int8BagLinear(layer, new_scratch())) < seconds(layer)


def _has_plain_blocks(model: GPT) -> bool:
    kinds = nn.ModuleList, Block, Attention, SwiGLU, RMSNorm, nn.Linear, Int8Linear, nn.Dropout, nn.Identity
    plain = all(type(layer) in kinds and not is_customised(layer) for layer in model.blocks.modules())
    return plain and not model.config.sliding_layers and all(map(RowBlocks.suits, model.blocks))


def is_customised(layer: nn.Module) -> bool:
    """Whether someone has added to it what a replacement would lose."""
    hooked = bool(layer._forward_hooks or layer._forward_pre_hooks)
    return hooked or "forward" in vars(layer) or getattr(layer, "bias", None) is not None


class BF16Linear(nn.Module):
    """Rounds its weight once, where autocast would at every step."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.rounded = linear.weight.detach(), linear.weight.detach().bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.rounded)


class FewRowsLinear(nn.Module):
    """For a few rows MKL is slow on some CPUs, and uses one core.

    So a step may take oneDNN. That compiles anew for each shape, so a short prompt gives MKL a band of the weight
    for each thread instead.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bands = linear.weight.detach(), in_bands(linear.weight)

    def forward(self, x: Tensor) -> Tensor:
        B, T, C = x.shape
        if T == 1 and ONEDNN_LINEAR and (ONEDNN_FOR_FEW or B >= ONEDNN_LARGE_BATCH):
            if B < ONEDNN_LARGE_BATCH:
                return ONEDNN_LINEAR(x, self.weight, None, "none", [], "")
            # A large product first copies its second matrix into another layout, so the small one takes that place.
            return ONEDNN_LINEAR(self.weight, x[:, 0].contiguous(), None, "none", [], "").T.contiguous()[:, None]
        if B * T > BANDS_MAX_ROWS:
            return F.linear(x, self.weight)
        y = torch.bmm(x.reshape(1, -1, C).expand(len(self.bands), -1, -1), self.bands)
        return y.transpose(0, 1).reshape(B, T, -1)


class Int8BagLinear(nn.Module):
    """Multiplies a few rows without expanding the weights."""

    def __init__(self, linear: Int8Linear, scratch: Scratch) -> None:
        super().__init__()
        self.linear, self.product = linear, row_product(scratch, linear)

    def forward(self, x: Tensor) -> Tensor:
        B, T, C = x.shape
        if B * T > INT8_MAX_ROWS:
            return self.linear(x)
        rows = [self.product(row) for row in x.float().numpy().reshape(-1, C)]
        return torch.from_numpy(np.array(rows).reshape(B, T, -1))


class FastInt8Embedding(nn.Module):
    """numpy looks up a row with far less overhead than torch."""

    def __init__(self, embedding: TiedInt8Embedding) -> None:
        super().__init__()
        self.fields = [field.numpy() for field in tile_fields(embedding.head.get_buffer("tiles"))]

    def forward(self, ids: Tensor) -> Tensor:
        (codes, scale, offset), (tile, place) = self.fields, divmod(ids.numpy(), TILE)
        return torch.from_numpy(codes[tile, :, place] * scale[tile, :, 0] + offset[tile, :, 0])


class FastRMSNorm(nn.Module):
    """In four operations. On the CPU, F.rms_norm takes twice as many."""

    def __init__(self, norm: RMSNorm) -> None:
        super().__init__()
        self.weight, root = norm.weight.detach(), math.sqrt(len(norm.weight))
        self.scale, self.floor = self.weight * root, self.weight.new_tensor(root * math.sqrt(norm.eps))

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.scale).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(self.floor))
