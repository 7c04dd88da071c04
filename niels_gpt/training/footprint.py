"""An estimate of the most memory that training takes on a device, so that the first try fits."""

import math
from typing import TYPE_CHECKING, Any

import torch

from niels_gpt.common.console import log
from niels_gpt.common.memory import default_micro_batch_size, free_memory_bytes, release_memory
from niels_gpt.config.stages import STAGES
from niels_gpt.data.stage_data import StageData
from niels_gpt.evaluation.log_probs import chunk_rows
from niels_gpt.runtime.model import GPT
from niels_gpt.runtime.precision import find_device
from niels_gpt.training.frozen import hold_frozen_weights, parts_of
from niels_gpt.training.modules import StageModule

if TYPE_CHECKING:
    from niels_gpt.training.planning import Execution

WORKSPACE_BYTES = 2**29  # for kernels, and for what the allocator cannot reuse


def peak_bytes(model: GPT, device: str, precision: str, rows: int, seq_len: int, checkpointing: bool) -> int:
    """With `rows` in a micro-batch, wholly supervised. `device` is a type, such as "cuda"."""
    config, tokens, size = model.config, rows * seq_len, 4 if precision == "fp32" else 2
    weights = list(model.parameters())
    held = sum(weight.nbytes + 12 * weight.numel() * weight.requires_grad for weight in weights)  # gradient, moments
    rounded = (weight for weight in weights if weight.itemsize > size and (weight.requires_grad or not checkpointing))
    held += size * sum(map(torch.numel, rounded))  # autocast's copies

    # What a block keeps of a token for the backward pass: the norms in FP32, and the inputs of all products.
    block = 16 * config.d_model + size * (3 * config.d_model + 6 * config.qkv_sizes[0] + 4 * config.d_ff)
    scores = 4 * config.n_heads * seq_len if device == "mps" else 0  # with gradients, it has no fused attention
    kept = config.n_layers * (4 * config.d_model if checkpointing else block + scores)
    passing = block * (1 + checkpointing) + scores * (2 + checkpointing)  # in the block whose turn it is
    logits = 8 * config.vocab_size * min(tokens, chunk_rows(device, config.vocab_size))
    head = parts_of(model.lm_head)[0]
    held += 8 * head.numel() * head.requires_grad  # a micro-batch's gradient, before and after it is scaled
    return WORKSPACE_BYTES + held + tokens * kept + max(tokens * passing, logits)


def within_memory(model: GPT, device: str, precision: str, seq_len: int, rows: int, memory: int) -> tuple[int, bool]:
    """Up to so many `rows` for a micro-batch, and whether even one needs activation checkpointing."""
    while rows and peak_bytes(model, device, precision, rows, seq_len, model.activation_checkpointing) > memory:
        rows //= 2
    return max(rows, 1), model.activation_checkpointing or not rows


def fit_to_device(module: StageModule, execution: "Execution", checkpoint: dict[str, Any] | None = None) -> int:
    """Set the module up before its speed is measured there. Returns the micro-batch size to use."""
    model, device = module.model, find_device(module.settings.device)
    module.compiled, model.activation_checkpointing = execution.compiled, execution.activation_checkpointing
    hold_frozen_weights(model, execution.precision, checkpoint and checkpoint["state_dict"])
    if execution.micro_batch_size:
        return execution.micro_batch_size
    usual = min(default_micro_batch_size(device, module.seq_len, model.config), module.options.batch_size)
    rows, model.activation_checkpointing = within_memory(
        model, device.type, execution.precision, module.seq_len, usual, _free_bytes(device)
    )
    return rows


def needs_checkpointing(module: StageModule, precision: str, data: StageData) -> bool:
    """A whole row would not fit without it, but a step of short chats may fill much less than one."""
    device, length = find_device(module.settings.device), module.seq_len
    if STAGES[module.stage].content != "text":
        length = min(length, max(int(part.index["tokens"].max(initial=1)) for part in data.train.values()))
    rows = min(module.options.batch_size, math.ceil(module.seq_len / length))
    if needed := peak_bytes(module.model, device.type, precision, rows, length, False) > _free_bytes(device):
        log("Activation checkpointing is on, because a step would not fit into the free memory without it.")
    return needed


def _free_bytes(device: torch.device) -> int:
    release_memory(device)
    return free_memory_bytes(device)
