"""Memory: how it is allocated, how much was used, and what running out of it looks like."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import psutil
import torch

from niels_gpt.runtime.devices import set_mps_watermarks
from niels_gpt.runtime.errors import UserError

OUT_OF_MEMORY_WORDS = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "Invalid buffer size",
)
CUDA_SPARE_BYTES = 2**28  # for what the driver and the libraries allocate beside torch
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def tune_allocator(device: torch.device) -> None:
    """Set up how memory is allocated, once for each device."""
    # glibc hands large tensors back to the system after each step, and pays for them again in page faults.
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)
    # oneDNN and torch each keep 1,024 BF16 kernels, about 1 MB for each shape, and unpadded rows seldom repeat a shape.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")  # read at the first product
    if device.type == "mps":
        torch.mps.set_per_process_memory_fraction(set_mps_watermarks())  # in case its allocator has started already
    elif device.type == "cuda" and (sys.platform == "win32" or "microsoft" in platform.release().lower()):
        # On Windows and in WSL, the driver spills to host memory instead of raising, and training then crawls.
        free, total = torch.cuda.mem_get_info(device)
        share = (free + torch.cuda.memory_reserved(device) - CUDA_SPARE_BYTES) / total
        torch.cuda.set_per_process_memory_fraction(max(share, 0.0), device.index)


def release_memory(device: torch.device) -> None:
    """Give a GPU back what this process has cached on it, and what an earlier Trainer holds in a cycle."""
    if device.type != "cpu":
        gc.collect()
        torch.get_device_module(device).empty_cache()


def release_host_memory() -> None:
    """Free what a finished stage has left. A Trainer holds its model in a cycle, and glibc keeps freed memory."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    return min(free, torch.mps.recommended_max_memory()) if device.type == "mps" else free


def peak_memory_bytes(device: torch.device) -> int | None:
    """Return the most memory that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()  # MPS keeps no peak, but this counts the freed blocks that it holds
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error) for words in OUT_OF_MEMORY_WORDS
    )


@contextmanager
def explaining_lack_of_memory(stage: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"Out of memory. Close other programs and set {stage}.micro_batch_size=1. If that is not enough, start "
            f"anew with a lower {stage}.seq_len, a smaller model or, from trained weights, {stage}.lora_rank."
        ) from None
