"""A model with all that an export needs, and how a checkpoint stores one."""

import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.lora import merge_adapters
from niels_gpt.provenance import Base, Provenance, Stage, checked_provenance
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError, check_format_version
from niels_gpt.runtime.model import GPT

FORMAT_VERSION = 1


@dataclass
class SavedModel:
    model: GPT  # FP32, on the CPU
    tokenizer: TextTokenizer
    base: Base | None = None
    stages: list[Stage] = field(default_factory=list)
    untrained_ids: list[int] = field(default_factory=list)

    @property
    def provenance(self) -> Provenance:
        return {"base": self.base, "stages": self.stages, "untrained_ids": self.untrained_ids}

    @property
    def trained(self) -> bool:
        return bool(self.base or self.stages)

    def checkpoint_entries(self) -> dict[str, Any]:
        """What a checkpoint needs besides Lightning's own entries."""
        return {
            "format_version": FORMAT_VERSION,
            "model_config": self.model.config.to_dict(),
            "tokenizer": self.tokenizer.to_dict(),
            "provenance": self.provenance,
        }


def read_checkpoint(path: Path, cure: str = "Use another checkpoint.") -> dict[str, Any]:
    """The entries of a checkpoint that is whole. Tensors are mapped, not read."""
    try:
        with zipfile.ZipFile(path) as archive:
            if altered := archive.testzip():  # torch does not check its own checksums
                raise zipfile.BadZipFile(altered)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist") from None
    except Exception:  # a damaged file can raise nearly anything
        raise UserError(f"{path} is damaged, or is not a niels-gpt checkpoint. {cure}") from None
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    check_format_version(version, FORMAT_VERSION, path)
    return checkpoint


def saved_model(checkpoint: dict[str, Any], origin: object) -> SavedModel:
    """The checkpoint's model, with any LoRA adapters merged in."""
    try:
        weights: dict[str, Tensor] = {
            name.removeprefix("model."): tensor for name, tensor in checkpoint["state_dict"].items()
        }
        config = ModelConfig.from_dict(checkpoint["model_config"], origin)
        return SavedModel(
            GPT.from_weights(config, merge_adapters(weights), origin),
            TextTokenizer.from_dict(checkpoint["tokenizer"], origin),
            **checked_provenance(checkpoint["provenance"], origin),
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{origin} lacks part of a checkpoint ({error}). Use another checkpoint.") from None
