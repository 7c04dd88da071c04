"""What is chosen from the machine: how memory is allocated, the micro-batch size, and an estimate of speed."""

import ctypes
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from niels_gpt.loss import summed_loss
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT
from niels_gpt.training.policy import Policy

CPU_MICRO_BATCH_TOKENS, GPU_MICRO_BATCH_TOKENS = 2048, 16_384
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc hands large tensors back to the system after each step, and pays for them again in page faults."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)


def peak_memory_bytes(device: torch.device) -> int | None:
    """The most that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()  # MPS keeps no peak, but this counts the freed blocks that it holds
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def explaining_lack_of_memory(stage: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(words in str(error) for words in ("out of memory", "can't allocate memory", "Invalid buffer size")):
            raise
        raise UserError(
            f"Out of memory. Lower {stage}.micro_batch_size, which leaves the update the same, "
            f"or set {stage}.activation_checkpointing=true."
        ) from None


def default_micro_batch_size(device: torch.device, seq_len: int, model: GPT) -> int:
    """Large enough to keep the device busy, and smaller for a deep, wide model, whose activations take more room."""
    tokens = GPU_MICRO_BATCH_TOKENS if device.type == "cuda" else CPU_MICRO_BATCH_TOKENS
    oversize = max(1, model.config.n_layers * model.config.d_model // 8192)
    return max(1, tokens // oversize // seq_len)


def measure_tokens_per_second(model: GPT, policy: Policy, rows: int, seq_len: int) -> float:
    """Time one micro-batch forwards and backwards, after one to warm up. The weights are left as they were."""
    model.to(policy.device).train()
    ids = torch.zeros(rows, seq_len, dtype=torch.long, device=policy.device)
    for _ in range(2):
        started = time.perf_counter()
        with policy.autocast():
            loss = summed_loss(model.hidden_states(ids), model.lm_head.weight, ids)
        float(torch.autograd.grad(loss, list(model.parameters()))[0].sum())  # waits for the device
        seconds = time.perf_counter() - started
    model.cpu()
    return ids.numel() / seconds
