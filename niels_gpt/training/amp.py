"""Automatic mixed precision: a device, and the precision that it computes in."""

from dataclasses import dataclass
from typing import Self

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision

from niels_gpt.runtime.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MEMORY_BOUND_DEVICES = {"cuda"}


class PrecisionError(UserError):
    """Training fails in half precision, and may work in FP32. The first argument is the fault."""

    def __str__(self) -> str:
        return f"Training fails in half precision: {self.args[0]}. Train in FP32."


@dataclass(frozen=True)
class PrecisionConfig:
    device: torch.device
    precision: str
    reason: str = ""

    @classmethod
    def of_trainer(cls, trainer: Trainer) -> Self:
        name = "bf16" if "bf16" in trainer.precision else "fp16" if "16" in trainer.precision else "fp32"
        return cls(trainer.strategy.root_device, name)

    def plugin(self) -> Precision:
        """The plugin for a Trainer. The string "16-mixed" alone would fall back to BF16 on a CPU."""
        if self.precision == "fp32":
            return Precision()
        return MixedPrecision("bf16-mixed" if self.precision == "bf16" else "16-mixed", self.device.type)

    def autocast(self) -> torch.autocast:
        enabled = self.precision != "fp32"
        return torch.autocast(self.device.type, DTYPES[self.precision] if enabled else None, enabled=enabled)

    @property
    def memory_bound(self) -> bool:
        """Whether matrix products are so fast here that the element-wise operations between them count."""
        return self.device.type in MEMORY_BOUND_DEVICES

    @property
    def profile(self) -> str:
        """The decoder's name for this precision."""
        return "bf16_native" if self.precision == "bf16" else "fp32_native"

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
