"""The optimizers by name, their default learning rates, the parameter groups, and gradient clipping."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from niels_gpt.config.settings import StageSettings
from niels_gpt.runs.provenance import Provenance
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.model import GPT
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.muon import BETAS, MOMENTUM, MuonAdamW

TUNED_WIDTH = 192  # the learning rates from scratch were found at this model width
CONTINUING = 0.25  # the share of those for weights that niels-gpt has trained before

Group = dict[str, Any]


@dataclass(frozen=True)
class OptimizerSpec:
    """An optimizer, with its defaults for the matrices in the blocks. The other weights have AdamW's defaults.

    `build(groups, precision, compiled, world_size)` gets the groups of `parameter_groups`, and may change them. The
    `lr` that each ends up with is the peak of its schedule.
    """

    build: Callable[[list[Group], PrecisionConfig, bool, int], torch.optim.Optimizer]
    scratch_lr: Callable[[int], float]  # for a new model of this width
    finetune_lr: float  # for an open model
    momentum: float
    scratch_warmup_steps: int


def _adamw(groups: list[Group], precision: PrecisionConfig, compiled: bool, world_size: int) -> MuonAdamW:
    """`MuonAdamW` is plain AdamW for every group that is not marked `muon`."""
    muon_dtype = torch.bfloat16 if precision.precision == "bf16" else torch.float32
    fused = precision.device.type != "mps"
    return MuonAdamW(groups, muon_dtype, fused, world_size, compiled and precision.memory_bound)


def _muon(groups: list[Group], *setup: Any) -> MuonAdamW:
    """Muon for the matrices in the blocks, and AdamW for the rest."""
    return _adamw([group | {"muon": group["in_blocks"]} for group in groups], *setup)


# To add an optimizer, add it here, and its name to `StageSettings.optimizer`.
OPTIMIZERS = {
    "muon": OptimizerSpec(_muon, lambda width: 0.02, finetune_lr=1e-3, momentum=MOMENTUM, scratch_warmup_steps=0),
    "adamw": OptimizerSpec(
        _adamw, lambda width: 0.003 * width_scale(width), finetune_lr=1e-4, momentum=BETAS[0], scratch_warmup_steps=10
    ),
}


def width_scale(width: int) -> float:
    """AdamW's learning rates fall with the square root of the model's width."""
    return (TUNED_WIDTH / width) ** 0.5


@dataclass(frozen=True)
class Recipe:
    """The optimizer and its hyperparameters. The learning rates are the peaks of the schedule."""

    optimizer: str
    lr: float  # of the matrices in the blocks
    embedding_lr: float  # of an untied embedding
    head_lr: float  # tied or not
    warmup_steps: int
    momentum: float  # Muon's, or AdamW's first beta in the blocks
    norm_lr: float | None = None  # default: the head's
    weight_decay: float = 0.0  # of the matrices in the blocks
    lora_lr_ratio: float = 1.0
    # The settings call the embedding and the head "tables".
    table_betas: tuple[float, ...] = BETAS  # of the embedding, the head and the norms
    table_decay_steps: float | None = None  # the timescale of the weight decay of the embedding and the head

    def scaled(self, factor: float) -> Self:
        """This recipe with all its learning rates multiplied."""
        rates = {name: getattr(self, name) for name in ("lr", "embedding_lr", "head_lr", "norm_lr")}
        return replace(self, **{name: rate and rate * factor for name, rate in rates.items()})

    def overridden_by(self, options: StageSettings, start: Provenance) -> Self:
        """These defaults with what the settings name. Setting `lr` alone scales all the learning rates."""
        scaled = self.scaled((options.lr or self.lr) / self.lr)
        # An imported model whose weights are small gets a lower default.
        damping = start["base"].get("lr_factor", 1.0) if start["base"] and not options.lr else 1.0
        return replace(
            scaled,
            lr=scaled.lr * damping,
            embedding_lr=options.embedding_lr or scaled.embedding_lr,
            head_lr=options.head_lr or scaled.head_lr,
            warmup_steps=self.warmup_steps if options.warmup_steps is None else options.warmup_steps,
            momentum=self.momentum if options.momentum is None else options.momentum,
            weight_decay=options.weight_decay,
            lora_lr_ratio=options.lora_lr_ratio,
            table_betas=tuple(options.table_betas),
            table_decay_steps=options.table_decay_steps or self.table_decay_steps,
        )


def default_recipe(options: StageSettings, config: ModelConfig, start: Provenance) -> Recipe:
    """The defaults follow from where the weights come from: nothing, an earlier stage, or an open model."""
    is_trained, is_finetune = bool(start["base"] or start["stages"]), bool(start["base"] or options.lora_rank)
    name = options.optimizer or ("adamw" if is_finetune else "muon")
    spec = OPTIMIZERS[name]
    if options.lora_rank:
        lr = embedding_lr = head_lr = 1e-3
    elif is_finetune:
        lr, embedding_lr, head_lr = spec.finetune_lr, 1e-4, 1e-4
    else:
        scale = CONTINUING if is_trained else 1.0
        lr, embedding_lr = scale * spec.scratch_lr(config.d_model), scale * 0.3
        head_lr = scale * width_scale(config.d_model) * (0.02 if config.tie_embeddings else 0.006)
    return Recipe(name, lr, embedding_lr, head_lr, 10 if is_trained else spec.scratch_warmup_steps, spec.momentum)


def parameter_groups(module: nn.Module, model: GPT, recipe: Recipe) -> list[Group]:
    """The groups of `module`, which holds `model`. A checkpoint knows each weight's moments by its place in these."""
    weights: dict[str, list[nn.Parameter]] = {kind: [] for kind in ("blocks", "lora_a", "embedding", "norms", "head")}
    of_blocks = set(model.blocks.parameters())
    embeddings = {layer.weight for layer in model.blocks.modules() if isinstance(layer, nn.Embedding)}  # a user's
    for name, weight in model.named_parameters():
        if weight.dim() not in (2, 3):  # neither a matrix nor a stack of them
            weights["norms"].append(weight)
        elif weight in embeddings:
            weights["embedding"].append(weight)
        elif weight in of_blocks:
            weights["lora_a" if ".lora_a" in name.lower() and recipe.lora_lr_ratio != 1 else "blocks"].append(weight)
        else:
            weights["embedding" if name.startswith("tok_emb.") else "head"].append(weight)
    of_model = set(model.parameters())
    added = [weight for weight in module.parameters() if weight not in of_model]  # by a subclass of the module

    def in_blocks(lr: float) -> Group:
        momenta = {"momentum": recipe.momentum, "betas": (recipe.momentum, BETAS[1])}
        return {"in_blocks": True, "lr": lr, "weight_decay": recipe.weight_decay, **momenta}

    def outside_blocks(lr: float) -> Group:
        # Without decay, the rows of a rare word learn the few places where it occurs by heart.
        decay = 1 / (lr * recipe.table_decay_steps) if recipe.table_decay_steps else 0.0
        return {"in_blocks": False, "lr": lr, "weight_decay": decay, "betas": recipe.table_betas}

    groups = [
        (weights["blocks"], in_blocks(recipe.lr)),
        (weights["lora_a"], in_blocks(recipe.lr / recipe.lora_lr_ratio)),
        (weights["embedding"], outside_blocks(recipe.embedding_lr)),
        (weights["norms"], outside_blocks(recipe.norm_lr or recipe.head_lr) | {"weight_decay": 0.0}),
        (weights["head"], outside_blocks(recipe.head_lr)),
        (added, {"in_blocks": False, "lr": recipe.head_lr, "weight_decay": 0.0}),
    ]
    trained = [([weight for weight in each if weight.requires_grad], options) for each, options in groups]
    return [options | {"params": each} for each, options in trained if each]


def build_optimizer(
    module: nn.Module, model: GPT, recipe: Recipe, precision: PrecisionConfig, compiled: bool, world_size: int = 1
) -> torch.optim.Optimizer:
    return OPTIMIZERS[recipe.optimizer].build(parameter_groups(module, model, recipe), precision, compiled, world_size)


def is_our_optimizer(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it follows a `Recipe`. A subclass of a module may bring its own."""
    return "in_blocks" in optimizer.param_groups[0]


def clip_gradients(optimizer: Any, limit: float, by_value: bool, scaler: torch.amp.GradScaler | None) -> Tensor:
    """Clip the gradients and return their norm before that. If it is not finite, the step will be skipped."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
    # In FP16, a fused optimizer of torch's gets gradients that are still scaled.
    scale = scaler.get_scale() if scaler and getattr(optimizer, "_step_supports_amp_scaling", False) else 1
    norm = norm if scale == 1 else norm / scale
    if limit and by_value:
        torch.nn.utils.clip_grad_value_(weights, limit * scale)
    elif limit and (not norm.is_cpu or norm > limit):  # a CPU can look without a stall, and save a pass
        torch.nn.utils.clip_grads_with_norm_(weights, limit, norm)
    if isinstance(optimizer, MuonAdamW):
        optimizer.skip = ~norm.isfinite()  # a tensor, so that the host need not wait for the device
    elif not scaler and not norm.isfinite():  # a GradScaler skips such a step by itself
        optimizer.zero_grad()
    return norm
