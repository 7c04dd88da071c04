"""A short trial of the device's kernels, because a broken one can look like an excellent loss."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from niels_gpt.common.console import log
from niels_gpt.common.memory import is_out_of_memory
from niels_gpt.config.stages import STAGES
from niels_gpt.data.examples import Example
from niels_gpt.data.packing import pack
from niels_gpt.data.varlen import varlen_rows
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT
from niels_gpt.training.amp import PrecisionConfig, PrecisionError
from niels_gpt.training.batch import MicroBatch, supports_varlen
from niels_gpt.training.losses import VOCABULARY_SLICE, summed_loss

MAX_TOKENS = 256
MAX_VOCABULARY = VOCABULARY_SLICE  # a whole one can take more memory than a small card has to spare
TOLERANCES = {"fp32": 5e-3, "bf16": 8e-2, "fp16": 4e-2}  # relative to the norm of the reference


class SelfCheck(Callback):
    """Before training, one random layer must be causal and give the CPU's loss and gradients."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """The real model is not on the device yet, so the two need not fit there together."""
        if stage == "fit":
            precision, chats = PrecisionConfig.of_trainer(trainer), STAGES[pl_module.stage].content != "text"
            pl_module.model.explicit_mask = needs_explicit_mask(
                precision, pl_module.model.config, pl_module.seq_len, chats
            )


@torch.random.fork_rng([])
def needs_explicit_mask(precision: PrecisionConfig, config: ModelConfig, seq_len: int, chats: bool = True) -> bool:
    """Whether attention is sound only with an explicit mask. It raises if the precision or the device is unsound."""
    torch.manual_seed(0)
    config = replace(
        config, n_layers=1, dropout=0.0, transformers=None, vocab_size=min(config.vocab_size, MAX_VOCABULARY)
    )
    model = GPT(config)  # random throughout: zeros would hide faults
    ids = torch.randint(config.vocab_size, (1 + chats, min(max(seq_len, 4), MAX_TOKENS) + 1))
    model.explicit_mask = True
    reference = _loss_and_gradients(model, ids, PrecisionConfig(torch.device("cpu"), "fp32", "the reference"))
    model, ids, faults = model.to(precision.device), ids.to(precision.device), list[str]()
    for name in dict.fromkeys((precision.precision, "fp32")):
        for explicit_mask in (False, True):
            model.explicit_mask = explicit_mask
            way = name + (" with an explicit attention mask" if model.explicit_mask else "")
            if fault := _fault(model, ids, replace(precision, precision=name), reference):
                faults.append(fault)
                log(f"Self-check failed in {way}: {fault}.")
            elif name != precision.precision:
                raise PrecisionError(f"the self-check found that {faults[0]}")
            else:
                log(f"Self-check passed in {way}" + (", so training uses that." if faults else "."))
                return model.explicit_mask
    raise UserError(f"The {precision.device.type} device fails its self-check. Upgrade torch, or use --set device=cpu.")


def _fault(model: GPT, ids: Tensor, precision: PrecisionConfig, reference: dict[str, Tensor]) -> str | None:
    try:
        if not _is_causal(model, ids[:, :-1], precision):
            return "attention sees future tokens"
        found = _loss_and_gradients(model, ids, precision)
    except RuntimeError as error:
        if is_out_of_memory(error):  # that is no fault of a kernel
            raise
        return f"a kernel raised {str(error).splitlines()[0]!r}"
    for name, expected in reference.items():
        if not (found[name] - expected).norm() <= TOLERANCES[precision.precision] * expected.norm():  # NaN fails too
            return f"{name} differs from FP32 on the CPU"
    return None


def _is_causal(model: GPT, ids: Tensor, precision: PrecisionConfig) -> bool:
    """Changing later tokens must leave earlier outputs alone. Kernels differ with and without gradients."""
    for cut in (1, ids.size(1) // 2 + 1):
        changed = torch.cat((ids[:, :cut], (ids[:, cut:] + 1) % model.config.vocab_size), dim=1)
        for gradients in (True, False):
            with torch.set_grad_enabled(gradients), precision.autocast():
                before, after = (model.hidden_states(tokens)[:, :cut] for tokens in (ids, changed))
            if (before - after).abs().max() > 1e-3:
                return False
    return True


def _loss_and_gradients(model: GPT, ids: Tensor, precision: PrecisionConfig) -> dict[str, Tensor]:
    """The first row is plain text. A second makes two chats that begin alike, which take another attention kernel."""
    text, *others = ids.cpu().numpy()
    parts: list[Any] = list(pack([Example(text)], len(text)).micro_batches(1))
    for row in others:
        shared, half, room = len(row) // 4, len(row) // 2, 2 * len(row)
        chats = [
            Example(own, np.arange(len(own)) > shared) for own in (row[: half + 1], np.r_[row[:shared], row[half:]])
        ]
        parts += varlen_rows(chats, room) if supports_varlen(model, precision) else pack(chats, room).micro_batches(1)
    batches = [MicroBatch.of(*part).to(ids.device) for part in parts]
    with precision.autocast():
        hidden = torch.cat([batch.hidden_states(model) for batch in batches])
        loss = summed_loss(hidden, model.lm_head.weight, torch.cat([batch.targets for batch in batches]))
    names, weights = zip(*model.named_parameters(), strict=True)
    gradients = zip(names, torch.autograd.grad(loss, weights), strict=True)
    return {"the loss": loss.detach().cpu()} | {f"the gradient of {name}": value.cpu() for name, value in gradients}
