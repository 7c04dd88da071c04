"""How weights start, and their learning rates unless the settings say otherwise."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from niels_gpt.config.settings import PretrainSettings, StageSettings
from niels_gpt.runs.provenance import Provenance
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.model import GPT
from niels_gpt.training.optimizer import MOMENTUM

TUNED_WIDTH = 192  # the learning rates below were found at this width
CONTINUING = 0.25  # of those, for weights that we have trained before


def new_model(config: ModelConfig) -> GPT:
    """Every block starts as the identity: its output projections are zero."""
    model = GPT(config)
    for name, weight in model.blocks.named_parameters():
        if name.endswith(("proj.weight", "w2.weight")):
            nn.init.zeros_(weight)
        elif weight.dim() == 2:
            nn.init.normal_(weight, std=config.d_model**-0.5)
    if model.tok_emb is None:
        nn.init.normal_(model.lm_head.weight, std=0.02)
    else:
        nn.init.normal_(model.tok_emb.weight, std=1.0)
        nn.init.normal_(model.lm_head.weight, std=0.001)
    return model


@dataclass(frozen=True)
class Recipe:
    optimizer: str
    lr: float  # of the matrices in the blocks
    embedding_lr: float  # of an untied embedding
    head_lr: float  # tied or not
    warmup_steps: int
    weight_decay: float
    norm_lr: float | None = None  # default: the head's
    momentum: float = MOMENTUM  # Muon's

    def parameter_groups(self, model: GPT) -> list[dict[str, Any]]:
        matrices, embedding, norms, head = [], [], [], []  # type: ignore[var-annotated]
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                table = embedding if name.startswith("tok_emb.") else head
                (norms if weight.dim() == 1 else matrices if name.startswith("blocks.") else table).append(weight)
        groups: list[dict[str, Any]] = [
            {
                "params": matrices,
                "peak_lr": self.lr,
                "weight_decay": self.weight_decay,
                "muon": self.optimizer == "muon",
                "momentum": self.momentum,
            },
            {"params": embedding, "peak_lr": self.embedding_lr},
            {"params": norms, "peak_lr": self.norm_lr or self.head_lr},
            {"params": head, "peak_lr": self.head_lr},
        ]
        return [group | {"lr": group["peak_lr"]} for group in groups if group["params"]]


def default_lr(optimizer: str, width: int) -> float:
    """Of the matrices in the blocks, from a random start."""
    return 0.02 if optimizer == "muon" else 0.003 * (TUNED_WIDTH / width) ** 0.5


def choose_recipe(settings: StageSettings, config: ModelConfig, start: Provenance, specialist: bool = False) -> Recipe:
    """Setting `lr` alone scales all the learning rates."""
    trained = bool(start["base"] or start["stages"])
    gentle = start["base"] is not None or settings.lora_rank is not None or specialist
    optimizer = settings.optimizer or ("adamw" if gentle else "muon")
    counted = isinstance(settings, PretrainSettings) and settings.start_from_counts and not trained
    if specialist:
        lr, embedding_lr, head_lr = 1e-3, 2e-2, 1.7 / config.d_model
    elif settings.lora_rank:
        lr = embedding_lr = head_lr = 1e-3
    elif gentle:
        lr, embedding_lr, head_lr = 1e-3 if optimizer == "muon" else 1e-4, 1e-4, 1e-4
    else:
        scale, narrowing = CONTINUING if trained else 1.0, (TUNED_WIDTH / config.d_model) ** 0.5
        lr = scale * default_lr(optimizer, config.d_model)
        embedding_lr, head_lr = scale * 0.3, scale * narrowing * (0.02 if config.tie_embeddings else 0.006)
        if counted:  # the two tables begin near where they belong
            embedding_lr, head_lr = 0.04, 0.0015 * narrowing
    factor = (settings.lr or lr) / lr
    damping = start["base"].get("lr_factor", 1.0) if start["base"] and not settings.lr else 1.0
    warmup_steps = 10 if trained or optimizer == "adamw" else 0
    return Recipe(
        optimizer,
        lr * factor * damping,
        settings.embedding_lr or embedding_lr * factor,
        settings.head_lr or head_lr * factor,
        warmup_steps if settings.warmup_steps is None else settings.warmup_steps,
        settings.weight_decay,
        norm_lr=0.015 * factor if counted else lr * factor if specialist else None,
        momentum=0.9 if counted else MOMENTUM,
    )
