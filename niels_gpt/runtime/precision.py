"""Devices, and the numerical profiles that generation runs under."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cuda_support import cuda_fault
from .errors import UserError
from .request import PROFILES
from .terminal import log

# In order of priority. cuDNN, which torch prefers on an H100, plans anew for each length of a prompt.
_NATIVE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]


def find_device(name: str) -> torch.device:
    """`auto` is the best device that torch can use. Any other that it cannot is an error, never a fall-back."""
    try:
        asked = None if name == "auto" else torch.device(name)
    except RuntimeError:
        raise UserError(f"Unknown device {name!r}. Use one of: auto, {', '.join(device_counts())}.") from None
    if asked and asked.type == "cpu" and not asked.index:
        return asked
    if "mps" in device_counts():
        set_mps_watermarks()
    fault = gpu_fault(asked.index if asked else None)
    if asked is None:
        if fault:
            _log_once(f"{fault}\nUntil then, the CPU does the work. The device `cpu` does so without this message.")
        return torch.device("cpu" if fault else next(iter(device_counts())))
    if fault or (asked.index or 0) >= device_counts().get(asked.type, 0):
        cure = fault or f"Use one of: auto, {', '.join(device_counts())}."
        raise UserError(f"Device {name!r} is not available here. {cure}")
    return asked


_log_once = cache(log)


def device_counts() -> dict[str, int]:
    """Of the kinds that torch sees, the best first."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    return {kind: count for kind, count in counts.items() if count}


def gpu_fault(index: int | None = None) -> str | None:
    """If the machine has a GPU that torch cannot use: which, why, and the cure."""
    if torch.backends.mps.is_built() and not torch.backends.mps.is_available():
        return "torch cannot use this Mac's GPU. It needs macOS 14 or newer."
    return cuda_fault(index)


def set_mps_watermarks() -> float:
    """Returns the high one, a share of the recommended memory. With torch's own 1.7 and 1.4, a laptop swaps.

    Past the low one, MPS frees what it has cached, so that must lie under the high one. It can be set only here, in
    the environment, before the first allocation.
    """
    low = float(os.environ.get("PYTORCH_MPS_LOW_WATERMARK_RATIO", 0))
    high = float(os.environ.setdefault("PYTORCH_MPS_HIGH_WATERMARK_RATIO", str(max(1.0, low))))  # 0 is no limit
    os.environ.setdefault("PYTORCH_MPS_LOW_WATERMARK_RATIO", str(0.8 * (high or 1)))
    return high


def cuda_has_bf16(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)  # T4 and V100 only emulate it


def choose_profile(profile: str | None, device: torch.device) -> str:
    if profile is None:
        return "bf16_native" if device.type == "cuda" and cuda_has_bf16(device) else "fp32_native"
    if profile not in PROFILES:
        raise UserError(f"Unknown profile {profile!r}. Use one of: {', '.join(PROFILES)}.")
    return profile


@contextmanager
def use_profile(profile: str, device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        _let_torch_order_its_kernels(device)
    outer = _flags.users.get(threading.get_ident())
    try:
        _flags.switch(profile)
        with torch.autocast(device.type, torch.bfloat16, enabled=profile == "bf16_native"):
            yield
    finally:
        _flags.switch(outer)


@cache
def _let_torch_order_its_kernels(device: torch.device) -> None:
    """Run attention once. torch sets its own order of CUDA kernels at the first call, over any that it was given."""
    x = torch.zeros(1, 1, 1, 8, device=device)
    F.scaled_dot_product_attention(x, x, x)


class _SharedFlags:
    """torch's flags belong to the whole process. Threads of one profile share them; other profiles wait their turn."""

    def __init__(self) -> None:
        self.queue, self.changed, self.undo = threading.Lock(), threading.Condition(), ExitStack()
        self.users: dict[int, str] = {}  # thread -> profile

    def switch(self, profile: str | None) -> None:
        thread = threading.get_ident()
        if self.users.get(thread) == profile:
            return
        with self.changed:
            if self.users.pop(thread, None) and not self.users:
                self.undo.close()
                self.changed.notify_all()
        if profile is None:
            return
        with self.queue, self.changed:  # whoever waits holds up the queue, and so is not overtaken for ever
            self.changed.wait_for(lambda: all(used == profile for used in self.users.values()))
            self.users[thread] = profile
            if len(self.users) == 1:
                _set_flags(profile, self.undo)


_flags = _SharedFlags()


def _set_flags(profile: str, undo: ExitStack) -> None:
    """torch has an old and a new set of TF32 switches, and refuses to read the old once the new disagree."""
    backends: Any = torch.backends
    for switch in (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn):
        undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    with suppress(RuntimeError):
        undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
    undo.enter_context(sdpa_kernel([SDPBackend.MATH] if profile == "fp32_math" else _NATIVE, set_priority=True))
    backends.cuda.matmul.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = profile == "bf16_native"
