"""Keeping the residual stream in BF16 while training, which halves the memory traffic between the products."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from niels_gpt.common.console import log
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.own_layers import is_changed


def residual_dtype(precision: PrecisionConfig) -> torch.dtype | None:
    """BF16 where that pays, and else None. FP16 lacks the range."""
    pays = precision.device.type == "cpu" or precision.memory_bound
    return torch.bfloat16 if precision.precision == "bf16" and pays else None


class BF16Residual(Callback):
    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        dtype = residual_dtype(pl_module.precision)
        if not is_changed(pl_module.model):
            pl_module.model.residual_dtype = dtype
        elif dtype and not pl_module.model.config.transformers:
            log("The model has other layers than the stock ones, so its residual stream stays in FP32.")

    def teardown(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        pl_module.model.residual_dtype = None

    on_exception = teardown
