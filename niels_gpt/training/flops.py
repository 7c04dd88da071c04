"""Counting the FLOPs of training, and the peak FLOP/s of a device. Their ratio is the MFU."""

import re
import time
from functools import cache

import torch

from niels_gpt.runtime.config import ModelConfig
from niels_gpt.training.amp import DTYPES, PrecisionConfig

PRODUCT_SECONDS = 0.01  # matrices grow until their product takes this long; the next would take eight times as long

# TFLOP/s in half precision (dense, summed in FP32) and in FP32 (without TF32), as NVIDIA publishes them. The first
# match counts. Lightning's table is no substitute: it mixes in figures for sparse products and without tensor cores.
PUBLISHED = {
    "B200": (2250, 75),
    "H[12]00 NVL": (835, 60),
    "H100 PCIe": (756, 51),
    "H[12]00": (989, 67),
    "A100": (312, 19.5),
    "A10": (125, 31.2),
    "A40": (149.7, 37.4),
    "L40S": (362, 91.6),
    "L4": (121, 30.3),
    "T4": (65, 8.1),
    "V100-SXM2": (125, 15.7),
    "RTX 5090$": (209.5, 104.8),
    "RTX 4090$": (165.2, 82.6),
    "RTX 3090$": (71, 35.6),
}


def flops_per_token(config: ModelConfig, head_rows: float, context: float, frozen: bool = False) -> int:
    """The FLOPs of the matrix products, forwards and backwards, with the causal half of attention."""
    queries = config.qkv_sizes[0]
    block = config.d_model * (sum(config.qkv_sizes) + queries + 3 * config.d_ff)
    weights = config.n_layers * block + config.d_model * head_rows
    return round((4 if frozen else 6) * weights + 6 * config.n_layers * queries * context)


def published_peak_flops(device_name: str, precision: str) -> float | None:
    """NVIDIA's figure, or None for a device that is not in the table or is only a slice of one."""
    for pattern, (half, full) in PUBLISHED.items():
        if re.search(rf"\b{pattern}\b", device_name) and "MIG" not in device_name:
            return 1e12 * (full if precision == "fp32" else half)
    return None


def peak_flops(precision: PrecisionConfig) -> float:
    """The peak FLOP/s of one device in that precision."""
    published = published_peak_flops(precision.device_name, precision.precision)
    return published or measured_peak_flops(precision.device, DTYPES[precision.precision])


@cache
def measured_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best that a square product reaches. It takes a fraction of a second, and draws no random numbers."""
    peak, synchronize = 0.0, torch.get_device_module(device).synchronize
    for size in (2**power for power in range(7, 13)):
        matrix = torch.arange(size**2, device=device, dtype=torch.float32).sin().view(size, size).to(dtype)
        product, times = torch.empty_like(matrix), []
        for _ in range(4):
            synchronize()
            started = time.perf_counter()
            torch.mm(matrix, matrix.T, out=product)
            synchronize()
            times.append(time.perf_counter() - started)
        peak = max(peak, 2 * size**3 / min(times))
        if min(times) > PRODUCT_SECONDS:
            break
    return peak
