"""Int8 weights. These layers multiply them in FP32, and `int8_matmul.py` has a faster way for many rows."""

from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import UserError
from .model import GPT
from .request import QUANTIZATIONS

TILE = 96  # the most outputs whose sums the kernel keeps in AVX2's registers
EXPANDED_WEIGHTS = 2**22  # at a time: they stay in the processor's cache
EMBEDDING_BAG: Any = getattr(torch.ops.quantized, "embedding_bag_byte_rowwise_offsets", None)  # a private operator
# On x86 that operator is FBGEMM's, on all threads. Elsewhere, as on ARM, it is a loop on one thread.
BAG_IS_THREADED = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def quantize_model(model: GPT, kind: str | None) -> GPT:
    """Round the plain linear layers of `model`, in place, and return it. None leaves it as it is."""
    if kind is None:
        return model
    if kind not in QUANTIZATIONS:
        raise UserError(f"Unknown quantization {kind!r}. Use one of: {', '.join(QUANTIZATIONS)}.")
    if model.config.transformers:
        raise UserError("Only the families that niels-gpt computes itself can be quantized. Leave out --quantize.")
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and not is_customised(layer):
            model.set_submodule(name, Int8Linear(layer.weight.detach()))
    if model.device.type == "cpu":  # numpy asks for huge pages for one block of all tiles, which reads a tenth faster
        layers = [layer for layer in model.modules() if isinstance(layer, Int8Linear)]
        sizes = [layer.tiles.numel() for layer in layers]
        for layer, place in zip(layers, torch.from_numpy(np.empty(sum(sizes), np.uint8)).split(sizes), strict=True):
            layer.tiles = place.view_as(layer.tiles).copy_(layer.tiles)
    if model.tok_emb is None and isinstance(model.lm_head, Int8Linear):
        model.tok_emb = TiedInt8Embedding(model.lm_head)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # a view would keep a bundle's FP32 weights in memory
    return model.requires_grad_(False).eval()


def quantization_of(model: nn.Module) -> str | None:
    return "int8" if any(isinstance(layer, Int8Linear) for layer in model.modules()) else None


def is_customised(layer: nn.Module) -> bool:
    """Tell whether `layer` has a hook, a `forward` of its own or a bias, which a replacement would lose."""
    hooked = bool(layer._forward_hooks or layer._forward_pre_hooks)
    return hooked or "forward" in vars(layer) or getattr(layer, "bias", None) is not None


class Int8Linear(nn.Module):
    """A matrix (N, K) as `tiles` (N / 96, K, 104): 96 weights of one input in a byte each, an FP32 scale and offset.

    That is the layout of torch's 8-bit embedding bag, which sums such rows with an FP32 factor each. It is twice as
    quick on AVX2 as `_weight_int8pack_mm`, which also needs the inputs rounded to BF16.
    """

    tiles: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.tiles_at_a_time = max(1, EXPANDED_WEIGHTS // (TILE * self.in_features))
        if missing := -len(weight) % TILE:
            weight = F.pad(weight, (0, 0, 0, missing))
        parts = weight.unflatten(0, (-1, TILE)).split(self.tiles_at_a_time)
        self.register_buffer("tiles", torch.cat([_quantize(part) for part in parts]))

    @property
    def weight(self) -> Tensor:
        """The rounded matrix in FP32, made anew at each use."""
        return _dequantize(self.tiles).transpose(0, 1).flatten(1)[:, : self.out_features].T

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        y = torch.cat([_multiply(rows, _dequantize(part)) for part in self.tiles.split(self.tiles_at_a_time)], dim=1)
        return y.flatten(1)[:, : self.out_features].view(*x.shape[:-1], self.out_features)


class TiedInt8Embedding(nn.Module):
    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, ids: Tensor) -> Tensor:
        (codes, scale, offset), tile = tile_fields(self.head.get_buffer("tiles")), ids // TILE
        return torch.addcmul(offset[tile, :, 0], scale[tile, :, 0], codes[tile, :, ids % TILE])


def _quantize(weights: Tensor) -> Tensor:
    """Round weights (tiles, 96, K) to the tiles that `Int8Linear` stores."""
    offset = weights.amin(1, keepdim=True)
    scale = ((weights.amax(1, keepdim=True) - offset) / 255).clamp_(min=torch.finfo(torch.float32).tiny)
    codes = (weights - offset).div_(scale).round_().to(torch.uint8)
    return torch.cat((codes.mT, torch.cat((scale.mT, offset.mT), dim=-1).view(torch.uint8)), dim=-1)


def tile_fields(tiles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split tiles into views of their codes, scales and offsets."""
    floats = tiles.view(torch.float32)
    return tiles[..., :TILE], floats[..., -2:-1], floats[..., -1:]


def _dequantize(tiles: Tensor) -> Tensor:
    """Expand int8 tiles to FP32 weights (tiles, K, 96)."""
    if tiles.is_cpu and EMBEDDING_BAG and BAG_IS_THREADED:
        indices, _ = tile_bags(*tiles.shape[:2])
        return EMBEDDING_BAG(tiles.flatten(0, 1), indices, indices).view(len(tiles), -1, TILE)  # a bag for each row
    codes, scale, offset = tile_fields(tiles)
    return torch.addcmul(offset, scale, codes)


def _multiply(rows: Tensor, tiles: Tensor) -> Tensor:
    """Return the products (rows, tiles, 96). A CPU is fastest tile by tile; other devices would copy the `expand`."""
    if rows.is_cpu and not torch.is_autocast_enabled("cpu"):
        return torch.bmm(rows.expand(len(tiles), -1, -1), tiles).transpose(0, 1)
    return (rows @ tiles.transpose(0, 1).flatten(1)).unflatten(1, (-1, TILE))


@cache
def tile_bags(tiles: int, inputs: int) -> tuple[Tensor, Tensor]:
    """Return the indices and offsets that make each tile one bag of the embedding-bag kernel."""
    indices = torch.arange(tiles * inputs, dtype=torch.int32, device="cpu")
    return indices, indices[::inputs].clone()
