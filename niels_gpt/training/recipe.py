"""How weights start, and their learning rates unless the settings say otherwise."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from niels_gpt.config.settings import PretrainSettings, StageSettings
from niels_gpt.runs.provenance import Provenance
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.model import GPT
from niels_gpt.training.optimizer import BETAS, MOMENTUM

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
    momentum: float = MOMENTUM  # Muon's, or AdamW's first beta in the blocks
    lora_lr_ratio: float = 1.0
    table_betas: tuple[float, ...] = BETAS  # of the embedding, the head and the norms
    table_decay_steps: float | None = None

    def parameter_groups(self, model: GPT) -> list[dict[str, Any]]:
        """A checkpoint knows each weight's moments by its place in these."""
        matrices, slow, embedding, norms, head = [], [], [], [], []  # type: ignore[var-annotated]
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                table = embedding if name.startswith("tok_emb.") else head
                block = slow if name.endswith("lora_a") and self.lora_lr_ratio != 1 else matrices
                (norms if weight.dim() == 1 else block if name.startswith("blocks.") else table).append(weight)
        in_blocks = {
            "weight_decay": self.weight_decay,
            "muon": self.optimizer == "muon",
            "momentum": self.momentum,
            "betas": (self.momentum, BETAS[1]),
        }
        groups: list[dict[str, Any]] = [
            in_blocks | {"params": matrices, "peak_lr": self.lr},
            in_blocks | {"params": slow, "peak_lr": self.lr / self.lora_lr_ratio},
            self._table_group(embedding, self.embedding_lr),
            {"params": norms, "peak_lr": self.norm_lr or self.head_lr, "betas": self.table_betas},
            self._table_group(head, self.head_lr),
        ]
        return [group | {"lr": group["peak_lr"]} for group in groups if group["params"]]

    def _table_group(self, weights: list[nn.Parameter], lr: float) -> dict[str, Any]:
        """Without decay, the rows of a rare word learn the few places where it occurs by heart."""
        decay = 1 / (lr * self.table_decay_steps) if self.table_decay_steps else 0.0
        return {"params": weights, "peak_lr": lr, "betas": self.table_betas, "weight_decay": decay}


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
    momentum = BETAS[0] if optimizer == "adamw" else 0.9 if counted else MOMENTUM
    return Recipe(
        optimizer,
        lr * factor * damping,
        settings.embedding_lr or embedding_lr * factor,
        settings.head_lr or head_lr * factor,
        warmup_steps if settings.warmup_steps is None else settings.warmup_steps,
        settings.weight_decay,
        norm_lr=0.015 * factor if counted else lr * factor if specialist else None,
        momentum=momentum if settings.momentum is None else settings.momentum,
        lora_lr_ratio=settings.lora_lr_ratio,
        table_betas=tuple(settings.table_betas),
        table_decay_steps=settings.table_decay_steps,
    )
