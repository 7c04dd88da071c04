"""Reading and checking a checkpoint, and the model that it holds."""

import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.settings import Settings, validated
from niels_gpt.data.template_format import TemplateFormat
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.other_families import TransformersModel
from niels_gpt.runs.migrations import FORMAT_VERSION, migrate
from niels_gpt.runs.probe import Probe, check_probe
from niels_gpt.runs.provenance import Base, ChatTask, Provenance, Stage, checked_provenance
from niels_gpt.runs.records import Count, StageRecord, TrainState
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError, check_format_version
from niels_gpt.runtime.model import GPT
from niels_gpt.runtime.model_code import ModelCode


@dataclass
class SavedModel:
    """A model with all that an export needs: its tokenizer, and the record of its training."""

    model: GPT  # FP32, on the CPU
    tokenizer: TextTokenizer
    base: Base | None = None
    stages: list[Stage] = field(default_factory=list)
    untrained_ids: list[int] = field(default_factory=list)
    task: ChatTask = field(default_factory=ChatTask)
    hashes: str | None = None  # of its file and its weights, if a later stage of the same run starts from it
    code: ModelCode | None = None  # if the model needs some
    probe: Probe | None = None  # what it gave in training

    @property
    def provenance(self) -> Provenance:
        return {"base": self.base, "stages": self.stages, "untrained_ids": self.untrained_ids, "task": self.task}

    @property
    def trained(self) -> bool:
        return bool(self.base or self.stages)

    @property
    def runs_in_a_bundle(self) -> bool:
        """Whether `runtime/` is enough for it, without Transformers and without Jinja."""
        return not (self.model.config.transformers or isinstance(self.tokenizer.chat_format, TemplateFormat))

    def checked(self, origin: object) -> Self:
        """Return this model, unless its token ids exceed its embedding or its weights are not finite."""
        rows = self.model.config.vocab_size
        if self.tokenizer.vocab_size > rows or not all(0 <= token < rows for token in self.untrained_ids):
            raise UserError(f"{origin} has token ids beyond its model's {rows}. Choose another model.")
        if not all(bound.isfinite() for weight in self.model.parameters() for bound in weight.detach().aminmax()):
            raise UserError(f"{origin} has weights that are not finite numbers. Use an earlier checkpoint.")
        return self

    def refuse_unneeded(self, code: ModelCode | None, origin: object) -> None:
        if code and not self.code:
            raise UserError(
                f"{origin} was trained without --model-code. Leave that out or, to train a changed model, "
                "use another --run-dir."
            )


class _StoredSettings(BaseModel):
    record: StageRecord


class _Entries(BaseModel, arbitrary_types_allowed=True):
    """The entries of a checkpoint that niels-gpt reads. Lightning's own stand beside them."""

    state_dict: dict[str, Tensor]
    model_config_: dict[str, Any] = Field(alias="model_config")
    global_step: Count = Field(strict=True)
    settings: _StoredSettings
    tally: TrainState
    probe: Probe | None = None


def read_checkpoint(path: Path, cure: str = "Use another checkpoint.") -> dict[str, Any]:
    """Return the entries of a checkpoint, or refuse a damaged one. Tensors are memory-mapped."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    detail = ""
    try:
        if not (damage := _archive_damage(path)):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            check_format_version(checkpoint.get("format_version"), FORMAT_VERSION, path)
            entries = _Entries.model_validate(checkpoint)
            checkpoint["tally"] |= entries.tally.model_dump()  # with the fields that an earlier release lacked
            migrate(checkpoint)
            return checkpoint
        detail = f" ({damage})"
    except (UserError, PermissionError):
        raise
    except ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
        place = ".".join(map(str, error["loc"]))
        detail = f" ({place:.100} is {'missing' if error['type'] == 'missing' else 'not valid'})"
    except Exception:  # a damaged file can raise nearly anything
        pass
    raise UserError(f"{path} is damaged, or is not a niels-gpt checkpoint{detail}. {cure}")


def _archive_damage(path: Path) -> str | None:
    """Say what is wrong with a checkpoint as a zip archive. torch does not check its own checksums."""
    if not path.is_file():
        return "it is a folder, a pipe or a device"
    with zipfile.ZipFile(path) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            return "it was compressed"  # its tensors cannot be memory-mapped
        altered = archive.testzip()
    return altered and f"{altered} in it was altered"


def saved_model(checkpoint: dict[str, Any], origin: object, code: ModelCode | None = None) -> SavedModel:
    """Return the model that was trained, with any LoRA adapters merged in. `code` is applied only if it is needed."""
    config = ModelConfig.from_dict(checkpoint["model_config"], origin)
    if code and not config.model_code:  # a subclass or a hook may have changed it, and those leave no name
        with suppress(UserError):
            return saved_model(checkpoint, origin)
    weights, provenance = model_weights(checkpoint, origin), checked_provenance(checkpoint.get("provenance"), origin)
    model: GPT
    if config.transformers:
        model, adapted = TransformersModel.from_checkpoint(config, weights, provenance["untrained_ids"], origin)
        if adapted:
            adapted.merge_and_unload().requires_grad_()
    else:
        model = GPT.from_weights(config, weights, origin, own=True, code=code)
    tokenizer = TextTokenizer.from_dict(checkpoint.get("tokenizer"), origin)
    saved = SavedModel(model, tokenizer, **provenance, code=code, probe=probe_of(checkpoint)).checked(origin)
    check_probe(saved.model, saved.probe, origin)
    return saved


def model_weights(checkpoint: dict[str, Any], origin: object) -> dict[str, Tensor]:
    state = checkpoint["state_dict"]  # a user's subclass may hold more than the model
    try:
        return merge_adapters({key.removeprefix("model."): state[key] for key in state if key.startswith("model.")})
    except (ValueError, KeyError, IndexError, RuntimeError) as error:
        raise UserError(f"{origin} has damaged weights ({error}). Use another checkpoint.") from None


def probe_of(stored: dict[str, Any]) -> Probe | None:
    return Probe.model_validate(stored["probe"]) if stored.get("probe") else None


def settings_of(checkpoint: dict[str, Any]) -> Settings:
    values = {key: value for key, value in checkpoint["settings"].items() if key != RECORD_KEY}
    return validated(values, "The checkpoint's settings")


def merge_adapters(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return FP32 weights with the LoRA adapters and the separately trained embedding rows merged in."""
    merged = {name: x.to(torch.float32 if x.is_floating_point() else None, copy=True) for name, x in weights.items()}
    for name in weights:
        if name.endswith(".lora_a"):
            layer = name.removesuffix(".lora_a")
            weight, down, up = merged[f"{layer}.weight"], merged.pop(name), merged.pop(f"{layer}.lora_b")
            weight += up @ down
        elif name.endswith(".parametrizations.weight.0.rows"):
            stem, layer = name.removesuffix(".0.rows"), name.partition(".")[0]
            ids, rows = merged.pop(f"{stem}.0.ids"), merged.pop(name)
            merged[f"{layer}.weight"] = merged.pop(f"{stem}.original").index_add_(0, ids, rows)
    return merged
