"""Matrix products in int8 on an x86 CPU, which are about twice as fast as in FP32.

The inputs must be rounded too, and a few outliers in each would leave the other channels hardly any levels. So both
factors are first multiplied by a Hadamard matrix. That keeps their product, and spreads an outlier over 32 channels.
"""

import math
import warnings
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

BLOCK = 32  # channels that are rotated together
LEAST_WEIGHTS = 2**18  # in a smaller matrix, rotating and rounding the inputs costs more than int8 saves
PACK: Any = getattr(torch.ops.quantized, "linear_prepack", None)  # private operators, of FBGEMM
MULTIPLY: Any = getattr(torch.ops.quantized, "linear_dynamic", None)
ROUNDED_ROWS = 4096  # of a weight at a time, since copies of a whole head can take gigabytes
TINY = 1e-30


def has_int8_matmul(outputs: int, inputs: int) -> bool:
    """Tell whether this CPU and this torch multiply a matrix of that shape in int8, and gain by it."""
    is_fast = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    has_kernel = PACK and MULTIPLY and torch.backends.quantized.engine in ("x86", "fbgemm")
    return bool(is_fast and has_kernel) and outputs * inputs >= LEAST_WEIGHTS and inputs % BLOCK == 0


class Int8Matmul:
    """Computes `x @ weight.T` with an error of about 2%. Each row of `x` and of `weight` has its own scale."""

    def __init__(self, weight: Tensor) -> None:
        parts = map(_rotated_and_scaled, weight.float().split(ROUNDED_ROWS))
        rounded = [(rotated.mul_(127).round_().to(torch.int8), scales[:, 0] / 127) for rotated, scales in parts]
        codes, scales = map(torch.cat, zip(*rounded, strict=True))
        zeros = torch.zeros(len(weight), dtype=torch.long)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.quantize_per_tensor")  # FBGEMM takes no other kind of tensor
            self.packed = PACK(torch._make_per_channel_quantized_tensor(codes, scales, zeros, 0), None)

    def __call__(self, x: Tensor) -> Tensor:
        rotated, scales = _rotated_and_scaled(x)
        if not math.isfinite(scales.sum()):  # The kernel refuses NaN. The scales carry it on.
            rotated.nan_to_num_()
        # The inputs get only 7 bits, since AVX2 adds each pair of products in 16 bits, which could overflow.
        return MULTIPLY(rotated, self.packed, reduce_range=True).mul_(scales)


def _rotated_and_scaled(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rotated rows, scaled to lie between -1 and 1, and their scales."""
    rotated = (x.reshape(-1, BLOCK) @ _hadamard()).view(x.shape)
    scales = torch.maximum(rotated.amax(-1, keepdim=True), rotated.amin(-1, keepdim=True).neg_()).clamp_(min=TINY)
    return rotated.div_(scales), scales


@cache
def _hadamard() -> Tensor:
    two = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32, device="cpu")
    return reduce(torch.kron, [two] * (BLOCK.bit_length() - 1)) / BLOCK**0.5
