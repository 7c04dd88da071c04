"""Choosing the precision that a device trains in, with the reason."""

from functools import cache

import torch

from niels_gpt.config.settings import Settings, StageSettings
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.devices import find_device
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.precision import cuda_has_bf16
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.measure import time_step

# BF16 was reported slower than FP32 on an M4 Max. So on MPS both are timed, on the layers of a laptop's model.
TRIAL = ModelConfig(1024, n_layers=2, d_model=512, n_heads=8, n_kv_heads=8, d_ff=1408, max_seq_len=512, head_dim=64)
TRIAL_OPTIONS = StageSettings(batch_size=4, micro_batch_size=4, optimizer="adamw")
CLEARLY_FASTER = 1.1  # BF16 takes less memory, so it wins a close race


def choose_precision(device_setting: str, precision: str, lora: bool = False) -> PrecisionConfig:
    """`lora` is there to save memory, and only in BF16 are the frozen weights held in half the room."""
    device = find_device(device_setting)
    if device.type == "mps" and precision == "auto" and not lora:
        return PrecisionConfig(device, *faster_precision(**trial_seconds(device)))
    best, reason = _best_precision(device)
    if precision == "auto":
        return PrecisionConfig(device, best, reason)
    if precision == "bf16" and best == "fp16":
        raise UserError("This GPU only emulates BF16. Use precision=auto or precision=fp16.")
    slow = device.type == "cpu" and precision not in ("fp32", best)
    return PrecisionConfig(device, precision, "as asked" + (", though this CPU will be slow in it" if slow else ""))


def stage_precision(settings: Settings, stage: str) -> PrecisionConfig:
    return choose_precision(settings.device, settings.precision, lora=bool(settings.stage(stage).lora_rank))


def precisions_to_try(auto: PrecisionConfig) -> list[str]:
    """The precisions that are worth timing on this device. That of `auto` comes first."""
    others = ["fp32"] if auto.precision == "fp16" else ["fp32", "bf16"] + ["fp16"] * (auto.device.type != "cpu")
    return list(dict.fromkeys([auto.precision, *others]))


def _best_precision(device: torch.device) -> tuple[str, str]:
    if device.type == "cuda":
        if cuda_has_bf16(device):
            return "bf16", "this GPU has BF16"
        return "fp16", "this GPU lacks BF16, so FP16 with a loss scaler"
    if device.type == "mps":
        return "bf16", "MPS has BF16"
    flags = torch.cpu.get_capabilities()
    if flags.get("avx512_bf16") or flags.get("amx_bf16"):
        return "bf16", "this CPU has BF16 instructions"
    return "fp32", "this CPU has no AVX-512 or AMX instructions for BF16"


def faster_precision(bf16: float, fp32: float) -> tuple[str, str]:
    """The precision to take and the reason, from the seconds that each needs."""
    return "fp32" if bf16 > CLEARLY_FASTER * fp32 else "bf16", f"BF16 was timed at {fp32 / bf16:.0%} of FP32's speed"


@cache
def trial_seconds(device: torch.device) -> dict[str, float]:
    """The best time of the forward and backward pass in each precision. They take turns, so that both warm up."""
    times: dict[str, list[float]] = {"bf16": [], "fp32": []}
    for name in [*times] * 2:
        times[name].append(time_step(TRIAL, TRIAL_OPTIONS, PrecisionConfig(device, name), seconds=0.1).passes)
    return {name: min(seconds) for name, seconds in times.items()}
