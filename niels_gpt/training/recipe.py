"""How weights start, and the rates at which they learn unless the settings say otherwise."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from niels_gpt.checkpoint import SavedModel
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.model import GPT
from niels_gpt.settings import StageSettings

TUNED_WIDTH = 192  # the rates below were found at this width
CONTINUING = 0.25  # of those rates, for weights that we have trained before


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
    head_lr: float  # of the head, tied or not, and of the norms
    warmup_steps: int
    weight_decay: float

    def parameter_groups(self, model: GPT) -> list[dict[str, Any]]:
        matrices, embedding, rest = [], [], []  # type: ignore[var-annotated]
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                in_block = name.startswith("blocks.") and weight.dim() == 2
                (matrices if in_block else embedding if name.startswith("tok_emb.") else rest).append(weight)
        groups = [
            {
                "params": matrices,
                "peak_lr": self.lr,
                "weight_decay": self.weight_decay,
                "muon": self.optimizer == "muon",
            },
            {"params": embedding, "peak_lr": self.embedding_lr},
            {"params": rest, "peak_lr": self.head_lr},
        ]
        return [group for group in groups if group["params"]]


def choose_recipe(settings: StageSettings, start: SavedModel) -> Recipe:
    """Setting `lr` alone scales all the rates."""
    config, trained = start.model.config, start.trained
    gentle = start.base is not None or settings.lora_rank is not None
    optimizer = settings.optimizer or ("adamw" if gentle else "muon")
    if settings.lora_rank:
        lr = embedding_lr = head_lr = 1e-3
    elif gentle:
        lr, embedding_lr, head_lr = 1e-3 if optimizer == "muon" else 1e-4, 1e-4, 1e-4
    else:
        scale, narrowing = CONTINUING if trained else 1.0, (TUNED_WIDTH / config.d_model) ** 0.5
        lr = scale * (0.02 if optimizer == "muon" else 0.003 * narrowing)
        embedding_lr, head_lr = scale * 0.3, scale * narrowing * (0.02 if config.tie_embeddings else 0.006)
    factor = (settings.lr or lr) / lr
    warmup_steps = 10 if trained or optimizer == "adamw" else 0
    return Recipe(
        optimizer,
        lr * factor,
        settings.embedding_lr or embedding_lr * factor,
        settings.head_lr or head_lr * factor,
        warmup_steps if settings.warmup_steps is None else settings.warmup_steps,
        settings.weight_decay,
    )
