"""How this machine computes a stage's steps, and what to change when that fails. None of it changes the update."""

import math
import os
import shutil
from typing import Any

import torch
from pydantic import BaseModel, PositiveInt, ValidationError

from niels_gpt.common.console import log
from niels_gpt.common.memory import free_memory_bytes, is_out_of_memory, release_memory
from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.settings import Settings
from niels_gpt.config.stages import STAGES
from niels_gpt.data.stage_data import StageData
from niels_gpt.runs.folder import Run
from niels_gpt.runtime.devices import find_device
from niels_gpt.runtime.errors import UserError, read_json_object
from niels_gpt.runtime.model import GPT
from niels_gpt.training.amp import PrecisionError
from niels_gpt.training.distributed import world_size
from niels_gpt.training.measure import peak_bytes, usual_micro_batch_size
from niels_gpt.training.module import StageModule
from niels_gpt.training.precision import stage_precision
from niels_gpt.training.speed import should_compile
from niels_gpt.training.speedups.shared_updates import stored_bytes


class Execution(BaseModel):
    """The keys are those of `record` in `resolved_settings.json`."""

    device_name: str
    precision: str
    precision_reason: str
    compiled: bool = False
    micro_batch_size: PositiveInt | None = None
    activation_checkpointing: bool = False

    def fallback(self, error: Exception) -> tuple["Execution", str] | None:
        """What to try after `error`, and the message that says so. None if nothing would help."""
        changes: dict[str, object]
        if isinstance(error, PrecisionError):
            changes = {"precision": "fp32", "precision_reason": f"half precision failed: {error.args[0]}"}
            message = f"Training goes on in FP32, because {changes['precision_reason']}."
        elif is_out_of_memory(error) and (self.micro_batch_size or 1) > 1:
            size = math.ceil((self.micro_batch_size or 1) / 2)
            changes = {"micro_batch_size": size}
            message = f"Out of memory, so the micro-batch size is now {size}. The update stays the same."
        elif is_out_of_memory(error) and not self.activation_checkpointing:
            changes = {"activation_checkpointing": True}
            message = "Out of memory, so activation checkpointing is now on. The update stays the same."
        elif self.compiled and isinstance(error, torch._dynamo.exc.TorchDynamoException):
            changes = {"compiled": False}
            message = f"Compiling failed, so training goes on without it: {str(error).strip().splitlines()[0]}"
        else:
            return None
        return self.model_copy(update=changes), message


def choose_execution(settings: Settings, stage: str, checkpoint: dict[str, Any] | None = None) -> Execution:
    """A resume keeps what was chosen from the machine, as long as the device and those settings are the same."""
    precision, options = stage_precision(settings, stage), settings.stage(stage)
    chosen = Execution(
        device_name=precision.device_name,
        precision=precision.precision,
        precision_reason=precision.reason,
        compiled=should_compile(settings, stage),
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


def fit_into_memory(execution: Execution, module: StageModule, data: StageData) -> Execution:
    """Choose a micro-batch size unless one is set, and activation checkpointing if even one sequence is too much."""
    share = math.ceil(module.options.sequences_per_step / world_size(module.settings))  # of one rank
    if execution.micro_batch_size:
        rows = min(execution.micro_batch_size, share)
        return execution.model_copy(update={"micro_batch_size": rows})
    model, device, seq_len = module.model, find_device(module.settings.device), module.seq_len
    release_memory(device)
    free, checkpointing = free_memory_bytes(device), execution.activation_checkpointing
    rows = min(usual_micro_batch_size(device.type, seq_len, model.config), share)
    rows = rows_within(free, model, device.type, execution.precision, rows, seq_len, checkpointing)
    if not (rows or checkpointing):
        length = seq_len
        if STAGES[module.stage].content != "text":  # a step of short chats may fill much less than one row
            longest = max(int(part.index["tokens"].max(initial=1)) for part in data.train.values())
            length = min(seq_len, longest + module.options.generated_tokens)
        chats = min(share, math.ceil(seq_len / length))
        if checkpointing := peak_bytes(model, device.type, execution.precision, chats, length, False) > free:
            log("Activation checkpointing is on, because a step would not fit into the free memory without it.")
    return execution.model_copy(update={"micro_batch_size": rows or 1, "activation_checkpointing": checkpointing})


def rows_within(
    memory: float, model: GPT, device: str, precision: str, rows: int, seq_len: int, checkpointing: bool
) -> int:
    """Halve `rows` until a step fits into `memory` bytes. It is 0 if not even one does."""
    while rows and peak_bytes(model, device, precision, rows, seq_len, checkpointing) > memory:
        rows //= 2
    return rows


def check_disk_space(module: StageModule, stages: int, resumes: bool) -> None:
    """Refuse to start unless the checkpoints of so many `stages` fit, each as large as this module's."""
    folder = Run(module.settings.run_dir).stage(module.stage).path
    weights = sum(weight.nbytes for weight in module.parameters())
    whole = weights * (1 if module.options.lora_rank else 3)  # with the optimizer's two moments
    if rank := getattr(module.options, "shared_updates", None):
        whole += stored_bytes(module.model.config.vocab_size, rank)
    held = sum(map(os.path.getsize, folder.glob("*.ckpt"))) if resumes else 0
    needed = stages * (weights + whole) + whole - held  # best and last, and the previous one while a stage trains
    if stages and (free := shutil.disk_usage(folder.parent).free) < needed:
        raise UserError(
            f"The checkpoints need up to {needed / 1e6:,.0f} MB of disk space in {folder.parent}, and "
            f"{free / 1e6:,.0f} MB are free. Free some space, or move the run and give its new --run-dir."
        )
