"""Reading and checking a checkpoint, and the model that it holds."""

import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import AfterValidator, BaseModel, Field, ValidationError
from torch import Tensor

from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.settings import Settings, validated
from niels_gpt.data.tokenizer import TextTokenizer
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


Count = Annotated[int, Field(ge=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0, lt=1e100)]


class DamageError(Exception):
    """Its message says what is wrong."""


class Entries(BaseModel, strict=True, arbitrary_types_allowed=True):
    """Other entries may stand beside those that are read."""


def _dense(tensor: Tensor) -> Tensor:
    """A view can repeat one number to any size."""
    if tensor.is_meta or tensor.is_complex() or not tensor.is_contiguous():
        raise ValueError
    return tensor


class Summary(Entries):
    steps: Count
    epochs: Amount
    tokens: Count
    seconds: Amount
    tokens_per_second: Amount
    val_loss: float
    val_bits_per_byte: float


class _TrainState(Entries):
    summary: Summary | None
    progress: Amount = 0.0
    warmup_start: Count = 0
    initial_val_loss: float | None = None


class _Record(Entries):
    device_name: str
    precision: Literal["fp32", "bf16", "fp16"]
    precision_reason: str
    micro_batch_size: Annotated[int, Field(ge=1)]
    eval_tokens: Count | None
    pretraining: str | None
    caches: dict[str, dict[str, Any]]  # `Preparation` checks them


class _Settings(Entries):
    record: _Record


class _Checkpoint(Entries):
    state_dict: dict[str, Annotated[Tensor, AfterValidator(_dense)]]
    model_config_: dict[str, Any] = Field(alias="model_config")
    global_step: Count
    settings: _Settings
    tally: _TrainState


def check_archive(path: Path) -> None:
    if not path.is_file():
        raise DamageError("it is a folder, a pipe or a device")
    with zipfile.ZipFile(path) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise DamageError("it was compressed")
        if altered := archive.testzip():  # torch does not check its own checksums
            raise DamageError(f"{altered} in it was altered")


def check_entries(entries: dict[str, Any]) -> None:
    try:
        _Checkpoint.model_validate(entries)
    except ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
        place = ".".join(map(str, error["loc"]))
        raise DamageError(f"{place:.100} is {'missing' if error['type'] == 'missing' else 'not valid'}") from None
