"""What a module puts into a checkpoint, and how it goes on from one, under any Trainer."""

import platform
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt

from niels_gpt import __version__
from niels_gpt.common.storage import atomic_write
from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.stages import STAGES
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.evaluation.questions import task_of
from niels_gpt.runs.checkpoint import read_checkpoint, settings_of
from niels_gpt.runs.folder import RUNS, Run
from niels_gpt.runs.migrations import FORMAT_VERSION, migrate
from niels_gpt.runs.provenance import NoveltyModel, Stage, checked_provenance
from niels_gpt.runs.resuming import changes_since_start, refuse_changes
from niels_gpt.runtime.errors import UserError, check_format_version

if TYPE_CHECKING:
    from niels_gpt.training.modules import StageModule

LIBRARIES = ("torch", "lightning", "sentencepiece", "tokenizers", "safetensors", "numpy", "datasets")


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own goes through the system's temp folder, which is not atomic, and swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(Path(path)) as file:
                torch.save(checkpoint, file)
                file.flush()
                if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                    raise UserError(f"A checkpoint cannot hold a {unsafe[0]}. Keep a callback's state to plain values.")
        except (OSError, RuntimeError) as error:  # torch wraps a failed write in the second
            cause = error if isinstance(error, OSError) else error.__context__ or error
            raise OSError(f"Could not write {path} ({cause}). The earlier checkpoints are intact") from None


def load_module(kind: Any, path: Path, strict: bool = True, weights_only: Any = True, **arguments: Any) -> Any:
    """The checkpoint is the new module's starting model. It is always read with `weights_only`."""
    checkpoint, run = read_checkpoint(path), Run(path.parent.parent)
    stored = settings_of(checkpoint).in_run(run.path if run.exists() else RUNS / path.stem)
    settings = arguments.pop("settings", stored)
    module = kind(settings.model_copy(update={"init": str(path)}), **checkpoint.get("hyper_parameters", {}) | arguments)
    if checkpoint["provenance"]["stages"][-1]["stage"] == kind.stage:
        module.settings = settings
        module.loaded_from = {key: checkpoint[key] for key in ("settings", "global_step")}
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict)  # with its adapters, and a subclass's layers
    return module


def restore(module: "StageModule", checkpoint: dict[str, Any]) -> None:
    """All that the module and its data need besides the weights."""
    check_format_version(checkpoint.get("format_version"), FORMAT_VERSION, "The checkpoint")
    migrate(checkpoint)
    provenance = checked_provenance(checkpoint["provenance"], "The checkpoint")
    module.provenance = provenance | {"stages": provenance["stages"][:-1]}
    module.tokenizer = TextTokenizer.from_dict(checkpoint["tokenizer"], "The checkpoint")
    module.state = TrainState.model_validate(checkpoint["tally"])
    module.start_identity = checkpoint["settings"][RECORD_KEY]["pretraining"]
    datamodule, fitting = module.datamodule, module.trainer.state.fn == "fit"
    if not datamodule.planned:
        if fitting:
            refuse_changes(checkpoint, module.settings, module.stage)
        datamodule.prepare_for(
            module, None if changes_since_start(checkpoint, module.settings, module.stage) else checkpoint
        )
    checkpoint.pop("loops", None)
    if fitting:
        _set_position(module.trainer, checkpoint["global_step"])


def _set_position(trainer: Trainer, step: int) -> None:
    """Lightning's own counters are in micro-batches, so they would only fit the same accumulation, between steps."""
    loop = trainer.fit_loop.epoch_loop
    loop._batches_that_stepped = step
    for counters, count in (
        (loop.automatic_optimization.optim_progress.optimizer.step.total, step),
        (loop.batch_progress.total, step * trainer.accumulate_grad_batches),
    ):
        counters.load_state_dict(dict.fromkeys(counters.state_dict(), count))


class TrainState(BaseModel, allow_inf_nan=False):
    tokens: NonNegativeInt = 0
    padding: NonNegativeInt = 0
    skipped_steps: NonNegativeInt = 0
    train_seconds: NonNegativeFloat = 0.0  # in steps alone
    progress: NonNegativeFloat = 0.0  # through the budget, from 0 to 1
    warmup_start: NonNegativeInt = 0  # the learning rate warms up again when the budget grows after it has fallen
    initial_val_loss: float | None = None
    calibration: tuple[float, float] | None = None  # of a specialist, at the last validation
    novelty: NoveltyModel | None = None  # likewise
    replayed: list[tuple[list[int], list[int]]] | None = None  # prompts and answers; empty if it replays text
    summary: dict[str, Any] | None = None  # once the stage has finished


def provenance_so_far(module: "StageModule") -> Any:
    data = module.datamodule.data
    metrics: Any = {"steps": module.global_step, "tokens": module.state.tokens, **module.val_metrics}
    metrics.pop("val_sources", None)  # their names come from local files
    stage = Stage(
        stage=module.stage, seq_len=data.seq_len, figures=metrics, held_out=data.held_out, sources=data.credits()
    )
    task = task_of(data)
    if STAGES[module.stage].content == "preferences" and "columns" in (earlier := module.provenance.get("task", {})):
        task["columns"] = earlier["columns"]
    if module.is_specialist and module.state.calibration:
        task["calibration"] = module.state.calibration
    if module.state.novelty:
        task["novelty"] = module.state.novelty
    return module.provenance | {"stages": [*module.provenance["stages"], stage], "task": task}


def checkpoint_entries(module: "StageModule") -> dict[str, Any]:
    """Beside Lightning's own. They make a checkpoint enough to export."""
    return {
        "format_version": FORMAT_VERSION,
        "model_config": module.model.config.to_dict(),
        "tokenizer": module.datamodule.tokenizer.to_dict(),
        "provenance": provenance_so_far(module),
        "settings": resolved_settings(module),
        "tally": module.state.model_dump(),
    }


def resolved_settings(module: "StageModule") -> dict[str, Any]:
    """The settings, with what was found or chosen under `record`."""
    precision, datamodule = module.precision, module.datamodule
    record = {
        "stage": module.stage,
        "versions": _versions(),
        "device": precision.device.type,
        "device_name": precision.device_name,
        "ranks": module.trainer.world_size,
        "threads": torch.get_num_threads(),
        "precision": precision.precision,
        "precision_reason": precision.reason,
        "explicit_mask": module.model.explicit_mask,
        "compiled": module.compiled,
        "model": module.model.config.to_dict(),
        "parameters": describe_parameters(module),
        "seq_len": module.seq_len,
        "micro_batch_size": datamodule.micro_batch_size,
        "activation_checkpointing": module.model.activation_checkpointing,
        "recipe": asdict(module.recipe),
        "eval_tokens": datamodule.eval_tokens,
        "pretraining": module.start_identity,
        "tokenizer_sha256": datamodule.tokenizer.sha256,
        "caches": datamodule.record,
        "data": datamodule.data.table,
    }
    return module.settings.model_dump() | {RECORD_KEY: record}


def describe_parameters(module: "StageModule") -> str:
    """Adapters are merged by export, so they do not count towards the model's size."""
    weights = dict(module.named_parameters())
    added = sum(weight.numel() for name, weight in weights.items() if name.endswith(("lora_a", "lora_b", ".0.rows")))
    size = f"{sum(map(torch.numel, weights.values())) - added:,} parameters"
    return f"{size}, and {added:,} that LoRA trains" if module.options.lora_rank else size


@cache
def _versions() -> dict[str, str]:
    return {"niels-gpt": __version__, "python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
