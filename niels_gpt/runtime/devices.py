"""Which device to compute on: what torch can use here, and whether a GPU decodes correctly."""

import copy
import ctypes
import math
import os
import re
import sys
from functools import cache

import numpy as np
import torch

from .config import ModelConfig
from .decoder import Answer, Decoder
from .errors import UserError
from .model import GPT
from .request import Request
from .terminal import log

# Without the tag in the version, pip would take the installed torch for the one that is asked for.
CUDA_CURE = """\
Install the torch that suits the card and its driver, which nvidia-smi shows.
With driver 580 or newer, and a T4, an RTX 20 or any later card:
    pip install torch==2.13.0+cu130 --index-url https://download.pytorch.org/whl/cu130
With an older driver (from 525) or an older card (from the GTX 900), up to the H100 and the RTX 40:
    pip install torch==2.13.0+cu126 --index-url https://download.pytorch.org/whl/cu126"""

# An estimate: below this, launching a token's kernels takes longer than the CPU takes to read the weights.
FEWEST_WEIGHTS_FOR_MPS = 300e6

_log_once = cache(log)


def find_device(name: str) -> torch.device:
    """Resolve a device's name. `auto` is the best one that works; a named one that does not is an error."""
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


def device_counts() -> dict[str, int]:
    """Count the devices of each kind that torch sees, the best kind first."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    return {kind: count for kind, count in counts.items() if count}


def gpu_fault(index: int | None = None) -> str | None:
    """Explain why torch cannot use a GPU that the machine has, and the cure. Returns None if nothing is wrong."""
    if torch.backends.mps.is_built() and not torch.backends.mps.is_available():
        return "torch cannot use this Mac's GPU. It needs macOS 14 or newer."
    if torch.cuda.device_count() == 0 and _driver_sees_a_gpu():
        cause = "does not see it" if torch.version.cuda else "was built without CUDA"
        return f"Found an NVIDIA GPU, but this torch {cause}. {CUDA_CURE}"
    if (index or 0) >= torch.cuda.device_count():
        return None
    try:
        torch.cuda.init()  # torch counts a card even when it cannot use it
    except RuntimeError as error:
        cure = CUDA_CURE if torch.version.cuda else "Check its driver."
        return f"Found a GPU, but CUDA does not start: {error}\n{cure}"
    if not torch.version.cuda:  # ROCm has no compute capabilities
        return None
    major, minor = torch.cuda.get_device_capability(index)
    if not _has_kernels(major, minor):
        cause = f"this torch has no kernels for its compute capability {major}.{minor}"
        return f"Found the GPU {torch.cuda.get_device_name(index)}, but {cause}. {CUDA_CURE}"
    return None


def _driver_sees_a_gpu() -> bool:
    """Ask NVIDIA's driver, which answers whatever torch was built for, and heeds CUDA_VISIBLE_DEVICES."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def _has_kernels(major: int, minor: int) -> bool:
    """Machine code (sm_) runs on later cards of its major version, and PTX (compute_) on all later ones."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return any(
        (int(for_major), int(for_minor)) <= (major, minor) and (kind == "compute" or int(for_major) == major)
        for kind, for_major, for_minor in built
    )


def set_mps_watermarks() -> float:
    """Limit MPS's memory, and return the limit as a fraction of the recommended size. With torch's 1.7 a laptop swaps.

    Past the low watermark MPS frees its cache, so that must lie under the high one, the limit. Both can be set only in
    the environment, before the first allocation.
    """
    low = float(os.environ.get("PYTORCH_MPS_LOW_WATERMARK_RATIO", 0))
    high = float(os.environ.setdefault("PYTORCH_MPS_HIGH_WATERMARK_RATIO", str(max(1.0, low))))  # 0 is no limit
    os.environ.setdefault("PYTORCH_MPS_LOW_WATERMARK_RATIO", str(0.8 * (high or 1)))
    return high


def device_of(
    name: str, quantize: str | None, profile: str | None = "fp32_native", weights: float = math.inf
) -> torch.device:
    """Choose the device that a command decodes on. A GPU must pass a self-check first.

    `weights` is the model's number of parameters. Give it only if answers are decoded one at a time.
    """
    # The int8 kernel is the CPU's; elsewhere int8 only saves memory.
    device = find_device("cpu" if quantize and name == "auto" else name)
    if device.type == "cpu" or (name == "auto" and device.type == "mps" and weights < FEWEST_WEIGHTS_FOR_MPS):
        return find_device("cpu")
    if not (fault := decoding_fault(device, profile)):
        return device
    if name != "auto":
        raise UserError(f"Device {name!r} fails its self-check: {fault}. Upgrade torch, or use --device cpu.")
    log(f"The {device.type} device fails its self-check: {fault}. The CPU does the work instead.")
    return find_device("cpu")


def decoding_fault(device: torch.device, profile: str | None) -> str | None:
    """Decode with a small random model, and say what went wrong, if anything. A broken kernel still gives tokens.

    The reference is the same model on the CPU, in FP32 and without a cache.
    """
    config = ModelConfig(256, n_layers=2, d_model=256, n_heads=4, n_kv_heads=2, d_ff=256, max_seq_len=64, head_dim=64)
    requests = [Request([*range(1, 20)], 4, -1), Request([*range(30, 33)], 6, -1)]  # rows of different lengths
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = GPT(config).eval()
    answers = [_AnswerWithLogits(request) for request in requests]
    try:
        decoder = Decoder(copy.deepcopy(model).to(device), profile)
        list(decoder.run(answers))
    except RuntimeError as error:
        return f"a kernel raised {str(error).splitlines()[0]!r}"
    model.explicit_mask = True
    tolerance = 5e-2 if decoder.dtype == torch.bfloat16 else 5e-3
    for answer in answers:
        with torch.no_grad():
            expected = model(torch.tensor([answer.request.prompt + answer.ids[:-1]]))[0, -len(answer.ids) :]
        if not (torch.stack(answer.logits) - expected).norm() <= tolerance * expected.norm():  # or NaN
            return "its logits differ from those of the CPU"
    return None


class _AnswerWithLogits(Answer):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.logits: list[torch.Tensor] = []

    def add(self, logits: np.ndarray) -> None:
        self.logits.append(torch.tensor(logits))
        super().add(logits)
