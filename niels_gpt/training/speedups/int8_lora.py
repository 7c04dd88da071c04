"""Multiplying by LoRA's frozen matrices in int8, forwards and backwards, while a model trains in FP32 on a CPU.

The rounding adds a little noise to the gradients. Validation and the trained model use the exact weights.
"""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from niels_gpt.runtime.int8_matmul import Int8Matmul, has_int8_matmul
from niels_gpt.training.lora import LoRALinear


class Int8LoRA(Callback):
    """Swaps the int8 layers in for as long as training lasts, if `sft.lora_int8` asks for them."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        is_fp32 = pl_module.precision.precision == "fp32" and pl_module.model.dtype == torch.float32
        if not (pl_module.options.lora_int8 and is_fp32 and pl_module.device.type == "cpu") or pl_module.compiled:
            return
        for layer in pl_module.model.modules():
            if type(layer) is LoRALinear and _can_round(layer.weight):
                layer.__class__ = Int8LoRALinear
                vars(layer)["matmuls"] = Int8Matmul(layer.weight), Int8Matmul(layer.weight.T)

    def on_train_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        for layer in pl_module.model.modules():
            if vars(layer).pop("matmuls", None):
                layer.__class__ = LoRALinear

    on_exception = on_train_end  # type: ignore[assignment]


def _can_round(weight: Tensor) -> bool:
    return not weight.requires_grad and has_int8_matmul(*weight.shape) and has_int8_matmul(*weight.T.shape)


class Int8LoRALinear(LoRALinear):
    matmuls: tuple[Int8Matmul, Int8Matmul]  # by the frozen matrix, and by its transpose

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        rows = x.flatten(0, -2)
        y = _FrozenProduct.apply(rows, *self.matmuls).addmm_(rows @ self.lora_a.T, self.lora_b.T)
        return y.unflatten(0, x.shape[:-1])


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matmul: Int8Matmul, transposed: Int8Matmul) -> Tensor:
        ctx.transposed = transposed
        return matmul(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(gradient), None, None
