"""A model's outputs on a fixed input. A checkpoint stores them, so that no other model can pass for the trained one."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn
from torch.func import functional_call

from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT
from niels_gpt.runtime.precision import use_profile

SHORT, LONG = 16, 1024  # tokens. The long input shows changes such as a sliding window
POSITIONS, CHANNELS, TOP_LOGITS = 8, 16, 4  # how much of the outputs is kept
OWN_TENSORS = {"recurse": False, "remove_duplicate": False}
TOLERANCE = 1e-3  # relative; rounding in FP32 differs between machines by about 1e-6

# What `_sine_logit` gives for a Llama and for a Gemma. Other tests compare both with Transformers.
STANDARD_LOGITS = {None: 89.785, "gemma3_text": 104.762}


class Probe(BaseModel):
    length: int = Field(ge=1, le=LONG)
    hidden: list[float]
    logits: list[float]


def take_probe(model: GPT, length: int, weights: Mapping[str, Tensor] | None = None) -> Probe:
    """Run `model` in FP32 on the CPU, wherever it is. `weights` stand in for its own."""
    tensors = {  # a layer that is used twice counts once, or `functional_call` would not give it its weights back
        name: (weights or {}).get(name, x)
        for prefix, layer in model.named_modules()
        for name, x in (*layer.named_parameters(prefix, **OWN_TENSORS), *layer.named_buffers(prefix, **OWN_TENSORS))
    }
    on_cpu = {name: x.cpu().float() if x.is_floating_point() else x.cpu() for name, x in tensors.items()}
    hidden: list[Tensor] = []
    with evaluating(model), model.lm_head.register_forward_pre_hook(lambda _, inputs: hidden.extend(inputs)):
        logits = functional_call(model, on_cpu, fixed_ids(model.config, length), tie_weights=False)
    positions = torch.linspace(0, length - 1, POSITIONS).long()
    channels = torch.linspace(1, model.config.d_model - 1, CHANNELS).long()
    parts = hidden[-1][0, positions][:, channels], logits[0, positions].topk(min(TOP_LOGITS, logits.size(-1))).values
    hidden_values, top_logits = (part.nan_to_num(0, 0, 0).flatten().tolist() for part in parts)
    return Probe(length=length, hidden=hidden_values, logits=top_logits)


def gives(model: GPT, probe: Probe | None) -> bool:
    """Tell whether `model` has the outputs of `probe`. Files of earlier releases have no probe."""
    if probe is None:
        return True
    now = take_probe(model, probe.length)
    pairs = (now.hidden, probe.hidden), (now.logits, probe.logits)
    return all(is_close(torch.tensor(found), torch.tensor(expected)) for found, expected in pairs)


def check_probe(model: GPT, probe: Probe | None, origin: object) -> None:
    if not gives(model, probe):
        raise UserError(
            f"{origin} gave other outputs in training than this model does with its weights. Give --model-code with "
            "a file that makes the changes that it was trained with, and undo any later edit of the model or weights."
        )


def is_close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= TOLERANCE * expected.norm())


def fixed_ids(config: ModelConfig, length: int) -> Tensor:
    """Return one row of token ids that are spread over the vocabulary."""
    return torch.arange(1, length + 1, device="cpu")[None] * 7919 % config.vocab_size


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """A context for exact FP32 on the CPU, in eval mode, that leaves each layer's mode and the random state alone."""
    modes = {layer: layer.training for layer in model.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng([]), use_profile("fp32_native", torch.device("cpu")):
            model.eval()
            yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def refuse_changed_model(config: ModelConfig, format: str) -> None:
    """Refuse an export to a format that names an architecture and holds no code, unless the model is that one."""
    family = config.family if config.family in STANDARD_LOGITS else None
    is_standard = config.transformers or math.isclose(_sine_logit(family), STANDARD_LOGITS[family], rel_tol=TOLERANCE)
    if config.model_code or not is_standard:
        change = "--model-code" if config.model_code else "an edit of runtime/model.py"
        raise UserError(f"--format {format} cannot hold a model that {change} has changed. Export a bundle.")


def _sine_logit(family: str | None) -> float:
    """Return a sum of logits of a tiny model whose weights are sines. It changes with the model's arithmetic."""
    config = ModelConfig(32, 2, 16, 2, 1, 32, max_seq_len=SHORT, head_dim=8, qk_norm=True, family=family)
    with torch.random.fork_rng([]):
        model = GPT(config)
    named = enumerate(model.named_parameters(), 1)
    sines = {name: (torch.arange(x.numel()) ** 2 % 97 + number).sin().view_as(x) for number, (name, x) in named}
    return sum(take_probe(model, SHORT, sines).logits)
