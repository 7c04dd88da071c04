"""A model with all that an export needs, and how a checkpoint stores one."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.settings import Settings
from niels_gpt.config.validation import validated
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.runs.checkpoint_checks import DamageError, check_archive, check_entries
from niels_gpt.runs.migrations import FORMAT_VERSION, migrate
from niels_gpt.runs.provenance import Base, ChatTask, Provenance, Stage, checked_provenance
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError, check_format_version
from niels_gpt.runtime.model import GPT


@dataclass
class SavedModel:
    model: GPT  # FP32, on the CPU
    tokenizer: TextTokenizer
    base: Base | None = None
    stages: list[Stage] = field(default_factory=list)
    untrained_ids: list[int] = field(default_factory=list)
    task: ChatTask = field(default_factory=ChatTask)
    hashes: str | None = None  # of its file and its weights, if a later stage of the same run starts from it

    @property
    def provenance(self) -> Provenance:
        return {"base": self.base, "stages": self.stages, "untrained_ids": self.untrained_ids, "task": self.task}

    @property
    def trained(self) -> bool:
        return bool(self.base or self.stages)

    def checked(self, origin: object) -> Self:
        """For parts that were read one by one, and may not belong together."""
        rows = self.model.config.vocab_size
        if self.tokenizer.vocab_size > rows or not all(0 <= token < rows for token in self.untrained_ids):
            raise UserError(f"{origin} has token ids beyond its model's {rows}. Choose another model.")
        if not all(bound.isfinite() for weight in self.model.parameters() for bound in weight.detach().aminmax()):
            raise UserError(f"{origin} has weights that are not finite numbers. Use an earlier checkpoint.")
        return self


def read_checkpoint(path: Path, cure: str = "Use another checkpoint.") -> dict[str, Any]:
    """The entries of a checkpoint that is whole. Tensors are mapped, not read."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    try:
        check_archive(path)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        check_format_version(checkpoint.get("format_version"), FORMAT_VERSION, path)
        check_entries(checkpoint)
        migrate(checkpoint)
    except (UserError, PermissionError):
        raise
    except Exception as error:  # a damaged file can raise nearly anything
        detail = f" ({error})" if isinstance(error, DamageError) else ""
        raise UserError(f"{path} is damaged, or is not a niels-gpt checkpoint{detail}. {cure}") from None
    return checkpoint


def saved_model(checkpoint: dict[str, Any], origin: object) -> SavedModel:
    """The checkpoint's model, with any LoRA adapters merged in."""
    config = ModelConfig.from_dict(checkpoint["model_config"], origin)
    try:
        state = checkpoint["state_dict"]  # a user's subclass may hold more than the model
        weights = merge_adapters({key.removeprefix("model."): state[key] for key in state if key.startswith("model.")})
    except (ValueError, KeyError, IndexError, RuntimeError) as error:
        raise UserError(f"{origin} has damaged weights ({error}). Use another checkpoint.") from None
    return SavedModel(
        GPT.from_weights(config, weights, origin, own=True),
        TextTokenizer.from_dict(checkpoint.get("tokenizer"), origin),
        **checked_provenance(checkpoint.get("provenance"), origin),
    ).checked(origin)


def settings_of(checkpoint: dict[str, Any]) -> Settings:
    values = {key: value for key, value in checkpoint["settings"].items() if key != RECORD_KEY}
    return validated(values, "The checkpoint's settings")


def merge_adapters(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights of the plain model that computes the same, in FP32. They are copied only once."""
    merged = {name: weight.to(torch.float32, copy=True) for name, weight in weights.items()}
    for name in weights:
        if name.endswith(".lora_a"):
            layer = name.removesuffix(".lora_a")
            weight, down, up = merged[f"{layer}.weight"], merged.pop(name), merged.pop(f"{layer}.lora_b")
            if weight.shape != (len(up), down.size(1)):  # the product of two thin matrices can be of any size
                raise ValueError(f"the adapter of {layer} does not fit it")
            weight += up @ down
        elif name.endswith(".parametrizations.weight.original"):
            stem, table = name.removesuffix(".original"), name.partition(".")[0]
            ids, rows = weights[f"{stem}.0.ids"], merged.pop(f"{stem}.0.rows")
            del merged[f"{stem}.0.ids"]
            merged[f"{table}.weight"] = merged.pop(name).index_add_(0, ids, rows)
    return merged
