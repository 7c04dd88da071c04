"""The numerical profiles that generation runs under: autocast, TF32 and the attention kernels."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from .errors import UserError
from .request import PROFILES

# In order of priority. cuDNN, which torch prefers on an H100, plans anew for each length of a prompt.
_NATIVE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]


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
    """Guards torch's flags, which are global. Threads of one profile share them; other profiles wait their turn."""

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
    """Set torch's flags for `profile`. It has old and new TF32 switches, and reading the old fails if they differ."""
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
