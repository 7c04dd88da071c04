"""Layers that make fewer passes over memory, which are swapped in while a model trains on a CPU.

They make a step about as quick as `torch.compile` does, without a C++ compiler and the minute that it takes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from niels_gpt.common.console import log
from niels_gpt.runs.probe import gives, take_probe
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.kernels import ONEDNN_IS_FASTER, ONEDNN_LINEAR
from niels_gpt.runtime.model import GPT, Attention, Mask, RMSNorm, RoPE
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.own_layers import own_layers

BAND = 128  # queries at a time. A band never looks at the keys after it, which saves up to half of the work
LONGEST = 1024  # the probabilities are kept for the backward pass, and grow with the square of the length

Swapped = dict[nn.Module, type[nn.Module]]  # each layer's own class


class CPUKernels(Callback):
    """Swaps the faster layers in for training steps. Validation, samples and the trained model have the plain ones."""

    def __init__(self) -> None:
        self._swaps: Swapped | None = None
        self._fit = False

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._fit = pl_module.device.type == "cpu" and _kernels_match_the_model()
        if pl_module.device.type == "cpu" and not self._fit:
            log("The fast CPU kernels are off, because they compute something else than runtime/model.py does.")

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if self._swaps is None and self._fit:
            self._swaps = use_cpu_kernels(pl_module.model, pl_module.precision, pl_module.seq_len, pl_module.compiled)

    def on_validation_start(self, *_: Any) -> None:
        for layer, plain in (self._swaps or {}).items():
            layer.__class__ = plain
        self._swaps = None

    on_train_end = on_exception = on_validation_start  # type: ignore[assignment]


@torch.random.fork_rng([])
def _kernels_match_the_model() -> bool:
    """Compare a tiny model with and without them. They repeat arithmetic of `model.py`, which users may edit."""
    model = GPT(ModelConfig(32, 1, 16, 2, 1, 16, max_seq_len=LONGEST, head_dim=8))
    plain = take_probe(model, 2 * BAND)
    for layer in model.modules():
        layer.__class__ = {RMSNorm: FusedRMSNorm, Attention: BandedFusedRoPEAttention}.get(type(layer), type(layer))
    return gives(model, plain)


def use_cpu_kernels(model: GPT, precision: PrecisionConfig, seq_len: int, compiled: bool) -> Swapped:
    """Turn stock layers into their faster subclasses in place, so that they keep their weights and their hooks."""
    if precision.device.type != "cpu" or precision.precision == "fp16":
        return {}
    faster: dict[type, type[nn.Module]] = {}
    if not compiled:
        faster = {RMSNorm: FusedRMSNorm, Attention: FusedRoPEAttention, nn.Dropout: ByteDropout}
    # Without AMX, torch's attention in BF16 takes two to three times as long as plain products.
    if precision.precision == "bf16" and seq_len <= LONGEST and not torch.cpu.get_capabilities().get("amx_bf16"):
        faster[Attention] = BandedAttention if compiled else BandedFusedRoPEAttention
    swaps = {layer: faster[type(layer)] for layer in model.modules() if type(layer) in faster}
    if not compiled and model.dtype == torch.float32 and precision.precision == "fp32" and ONEDNN_IS_FASTER:
        own = {part for layer in own_layers(model) for part in layer.modules()}  # their inputs may have any shape
        linears = (layer for layer in model.blocks.modules() if type(layer) is nn.Linear and layer not in own)
        swaps |= {layer: OneDNNLinear for layer in linears if layer.weight.requires_grad and layer.bias is None}
    plain = {layer: type(layer) for layer in swaps}
    for layer, subclass in swaps.items():
        layer.__class__ = subclass
    return plain


@contextmanager
def plain_layers(model: GPT) -> Iterator[None]:
    """Take the faster layers out for a while, so that a decoder finds the stock ones and swaps in its own."""
    faster = {layer: type(layer) for layer in model.modules() if type(layer).__module__ == __name__}
    for layer, subclass in faster.items():
        layer.__class__ = next(base for base in subclass.__mro__ if base.__module__ != __name__)
    try:
        yield
    finally:
        for layer, subclass in faster.items():
            layer.__class__ = subclass


class OneDNNLinear(nn.Linear):
    """In FP32 torch calls MKL, which takes twice as long as oneDNN on an AMD with AVX-512."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
            return super().forward(x)
        return _Linear.apply(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (x, weight), gradient = ctx.saved_tensors, gradient.contiguous()
        return _product(gradient, weight), _product(gradient.T, x)


def _product(left: Tensor, right: Tensor) -> Tensor:
    return ONEDNN_LINEAR(left, right.T, None, "none", [], "")


class ByteDropout(nn.Dropout):
    """A CPU draws random numbers on one core, so each draw here serves eight elements. `p` is rounded to 256ths."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p):
            return x
        dropped = min(round(self.p * 256), 255)
        draws = x.new_empty(-(-x.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        kept = draws.view(torch.uint8)[: x.numel()].view(x.shape) >= dropped
        return x * kept.to(x.dtype).mul_(256 / (256 - dropped))


class FusedRMSNorm(RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return _RMSNorm.apply(x if torch.is_autocast_enabled("cpu") else x.type_as(self.weight), self.weight, self.eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).type_as(weight).square() / x.size(-1) + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale.type_as(x)).mul_(weight.type_as(x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """torch fuses only LayerNorm's on a CPU. With a mean of zero, that is this one less its own mean."""
        (x, weight, scale), gradient = ctx.saved_tensors, gradient.contiguous()
        wanted = [True, ctx.needs_input_grad[1], False]
        centred, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        mean = (gradient @ weight.type_as(gradient))[..., None] * scale / x.size(-1)
        return centred.add_(mean.type_as(x)), of_weight, None


class FusedRoPEAttention(Attention):
    def rotate(self, x: Tensor, rope: RoPE) -> Tensor:
        return _RoPE.apply(x, *(part.type_as(x) for part in rope))


class _RoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        """It writes head by head, which saves attention a copy."""
        ctx.save_for_backward(cos, signed_sin)
        B, T, H, D = x.shape
        return _rotated(x, cos, signed_sin, out=x.new_empty(B, H, T, D).transpose(1, 2))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, signed_sin = ctx.saved_tensors
        return _rotated(gradient, cos, -signed_sin, out=gradient.new_empty(gradient.shape)), None, None


def _rotated(x: Tensor, cos: Tensor, signed_sin: Tensor, out: Tensor) -> Tensor:
    torch.mul(x, cos, out=out)
    for half, other, sin in zip(out.chunk(2, -1), x.chunk(2, -1)[::-1], signed_sin.chunk(2, -1), strict=True):
        half.addcmul_(other, sin)
    return out


class BandedAttention(Attention):
    """Computes causal attention with plain products, a band of queries at a time."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        if mask is not None:
            return super().attend(q, k, v, mask)
        if (group := q.size(1) // k.size(1)) > 1:
            k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
        scaled = q * q.size(-1) ** -0.5
        return _BandedAttention.apply(*(x.flatten(0, 1) for x in (scaled, k, v))).unflatten(0, q.shape[:2])


class BandedFusedRoPEAttention(BandedAttention, FusedRoPEAttention):
    pass


class _BandedAttention(torch.autograd.Function):
    """Autograd would pad each band's gradients of K and V with zeros to the whole length."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        future, bands = q.new_full((BAND, BAND), -torch.inf).triu(1), []
        for start in range(0, q.size(1), BAND):
            scores = q[:, start : start + BAND] @ k[:, : start + BAND].mT
            scores[..., start:] += future[: scores.size(1), : scores.size(1)]
            bands.append(scores.softmax(-1))
        ctx.save_for_backward(q, k, v, *bands)
        return _joined([probabilities @ v[:, : probabilities.size(2)] for probabilities in bands])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, *bands = ctx.saved_tensors
        of_q, of_k, of_v = [], [], []
        for probabilities, queries, rows in zip(bands, q.split(BAND, 1), gradient.split(BAND, 1), strict=True):
            end = probabilities.size(2)
            of_scores = torch._softmax_backward_data(rows @ v[:, :end].mT, probabilities, -1, q.dtype)
            of_q.append(of_scores @ k[:, :end])
            of_k.append(of_scores.mT @ queries)
            of_v.append(probabilities.mT @ rows)
        for *earlier, whole in (of_k, of_v):
            for part in earlier:
                whole[:, : part.size(1)] += part
        return _joined(of_q), of_k[-1], of_v[-1]


def _joined(bands: list[Tensor]) -> Tensor:
    return torch.cat(bands, dim=1) if bands[1:] else bands[0]
