"""Deciding a stage once, before any rank trains: its module, its data and how this machine runs it."""

import math
import os
import shutil
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError
from torch.nn import Parameter

from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.settings import Settings
from niels_gpt.config.stages import STAGES
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.runs.checkpoint import SavedModel, read_checkpoint, saved_model
from niels_gpt.runs.folder import Run, StageFolder
from niels_gpt.runtime.errors import UserError, read_json_object
from niels_gpt.runtime.precision import find_device
from niels_gpt.training.data_modules import StageDataModule
from niels_gpt.training.footprint import fit_to_device, needs_checkpointing
from niels_gpt.training.modules import StageModule
from niels_gpt.training.precision import PrecisionConfig, stage_precision

COMPILING_SECONDS, COMPILING_STEPS = 600, 2000


class Execution(BaseModel):
    """How the steps are computed. None of it is meant to change the update. The keys are those of `record`."""

    device_name: str
    precision: str
    precision_reason: str
    compiled: bool = False
    micro_batch_size: PositiveInt | None = None
    activation_checkpointing: bool = False


@dataclass
class StagePlan:
    """It pickles without its module, which each worker builds for itself."""

    datamodule: StageDataModule
    execution: Execution
    module: StageModule | None = field(repr=False)
    first_step: int = 0

    @property
    def settings(self) -> Settings:
        return self.datamodule.settings

    @property
    def folder(self) -> StageFolder:
        return Run(self.settings.run_dir).stage(self.datamodule.stage)

    def precision(self) -> PrecisionConfig:
        device = find_device(self.settings.device)
        return PrecisionConfig(device, self.execution.precision, self.execution.precision_reason)

    def take_module(self) -> StageModule:
        """The planned module. Whoever comes later, to try again or as a worker, gets one from the last checkpoint."""
        module, self.module = self.module, None
        if module is None:
            checkpoint = read_checkpoint(self.folder.last) if self.folder.started else None
            module = _module(self.settings, self.datamodule.stage, checkpoint)
            self.first_step = checkpoint["global_step"] if checkpoint else 0
        module.compiled, module.precision_reason = self.execution.compiled, self.execution.precision_reason
        module.model.activation_checkpointing = self.execution.activation_checkpointing
        self.datamodule.micro_batch_size = self.execution.micro_batch_size or 1
        return module


def plan_stage(
    settings: Settings,
    stage: str,
    checkpoint: dict[str, Any] | None = None,
    ahead: StageDataModule | None = None,
    stages_to_store: int = 0,
    tokens_per_second: float | None = None,
) -> StagePlan:
    """Of a new stage, or the one that `checkpoint` resumes. `ahead` is its data, if that was prepared earlier."""
    module = _module(settings, stage, checkpoint)
    execution = _execution(module.settings, stage, checkpoint)
    rows = fit_to_device(module, execution, checkpoint)
    check_disk_space(module, stages_to_store, resumes=bool(checkpoint))  # before hours go into the data
    if ahead is None or ahead.made_for != module.tokenizer:  # the stage before may have changed the chat format
        ahead = _data_module(module.settings, stage, rows)
        ahead.prepare_for(module, checkpoint, tokens_per_second)
    ahead.settings, execution.micro_batch_size = module.settings, ahead.micro_batch_size
    if module.model.activation_checkpointing and not execution.activation_checkpointing:
        execution.activation_checkpointing = needs_checkpointing(module, execution.precision, ahead.data)
    return StagePlan(ahead, execution, module, checkpoint["global_step"] if checkpoint else 0)


def replan_stage(earlier: StagePlan, settings: Settings, tokens: float) -> StagePlan:
    """Another model or batch on the data that is ready, for a time that allows so many tokens."""
    earlier.module = None
    plan = plan_stage(settings, earlier.datamodule.stage, ahead=earlier.datamodule)
    assert plan.module
    plan.datamodule.reopen_for(plan.module, tokens)
    plan.execution.micro_batch_size = plan.datamodule.micro_batch_size
    return plan


def prepare_ahead(
    settings: Settings, stage: str, earlier: StagePlan, tokenizer: TextTokenizer | None = None
) -> StageDataModule:
    """The data of a stage whose starting model has yet to be trained, by the `earlier` plan."""
    assert earlier.module
    # The stand-in shares that model's memory, but may freeze its own weights. Earlier adapters serve as its own.
    shared = {id(weight): Parameter(weight.data, weight.requires_grad) for weight in earlier.module.parameters()}
    start = SavedModel(deepcopy(earlier.module.model, shared), tokenizer or earlier.datamodule.tokenizer)
    its = settings.with_stage(stage, lora_rank=None) if earlier.module.options.lora_rank else settings
    stand_in = resolve_name(STAGES[stage].module)(its.model_copy(update={"model": earlier.settings.model}), start)
    datamodule = _data_module(settings, stage, fit_to_device(stand_in, _execution(settings, stage, None)))
    datamodule.prepare_for(stand_in)
    return datamodule


def _module(settings: Settings, stage: str, checkpoint: dict[str, Any] | None) -> StageModule:
    start = checkpoint and saved_model(checkpoint, Run(settings.run_dir).stage(stage).last)
    return resolve_name(STAGES[stage].module)(settings, start and replace(start, stages=start.stages[:-1]))


def _data_module(settings: Settings, stage: str, micro_batch_size: int) -> StageDataModule:
    datamodule = resolve_name(STAGES[stage].data_module)(settings)
    datamodule.planned, datamodule.micro_batch_size = True, micro_batch_size
    return datamodule


def compiles(settings: Settings, stage: str) -> bool:
    """`auto` compiles only for long runs on text: the shapes of packed chats keep changing."""
    options, device = settings.stage(stage), find_device(settings.device)
    long = (options.time or math.inf) >= COMPILING_SECONDS and (options.steps or math.inf) >= COMPILING_STEPS
    pays = long and STAGES[stage].content == "text" and device.type == "cuda"
    return pays if settings.compile == "auto" else settings.compile


def _execution(settings: Settings, stage: str, checkpoint: dict[str, Any] | None) -> Execution:
    """What was chosen from the machine stays, as long as the device does and the settings leave it open."""
    precision, options = stage_precision(settings, stage), settings.stage(stage)
    chosen = Execution(
        device_name=precision.device_name,
        precision=precision.precision,
        precision_reason=precision.reason,
        compiled=compiles(settings, stage),
        micro_batch_size=options.micro_batch_size,
        activation_checkpointing=options.activation_checkpointing,
    )
    if checkpoint and (record := (old := checkpoint["settings"])[RECORD_KEY])["device_name"] == chosen.device_name:
        unchanged = {
            "precision": old["precision"] == settings.precision,
            "precision_reason": old["precision"] == settings.precision,
            "compiled": old.get("compile", "auto") == settings.compile,
            "micro_batch_size": old[stage]["micro_batch_size"] == options.micro_batch_size,
            "activation_checkpointing": old[stage]["activation_checkpointing"] == options.activation_checkpointing,
        }
        chosen = chosen.model_copy(update={key: record[key] for key in unchanged if unchanged[key] and key in record})
    if (file := Run(settings.run_dir).stage(stage).fallback).exists():  # from ranks that could not try again themselves
        try:
            fallback = Execution.model_validate(read_json_object(file))
        except (UserError, ValidationError):
            return chosen
        return fallback if fallback.device_name == chosen.device_name else chosen
    return chosen


def check_disk_space(module: StageModule, stages: int, resumes: bool) -> None:
    """Whether the checkpoints of so many `stages` fit: the module's and those to come, which are about as large."""
    folder = Run(module.settings.run_dir).stage(module.stage).path
    weights = sum(weight.nbytes for weight in module.parameters())
    whole = weights * (1 if module.options.lora_rank else 3)  # with the optimizer's two moments
    held = sum(map(os.path.getsize, folder.glob("*.ckpt"))) if resumes else 0
    needed = stages * (weights + whole) + whole - held  # best and last, and the previous one while a stage trains
    if stages and (free := shutil.disk_usage(folder.parent).free) < needed:
        raise UserError(
            f"The checkpoints need up to {needed / 1e6:,.0f} MB of disk space in {folder.parent}, and "
            f"{free / 1e6:,.0f} MB are free. Free some space, or move the run and give its new --run-dir."
        )
