"""What `fit` says before and after it trains a stage."""

import math
import shlex
import sys
from typing import Any

from niels_gpt.common.console import format_duration, log
from niels_gpt.config.stages import STAGES
from niels_gpt.data.display import print_table, warn_of_limits
from niels_gpt.reporting.findings import FEW_STEPS
from niels_gpt.reporting.summary import larger_time
from niels_gpt.runs.run_config import RunConfig
from niels_gpt.training.distributed import world_size
from niels_gpt.training.lora import describe_parameters
from niels_gpt.training.trainer import TrainingJob

LEAST_SHARE_IN_STEPS = 0.25  # with less, a budget in time has bought next to nothing


def describe_job(job: TrainingJob, run_config: RunConfig, spent: float) -> None:
    """Show the data, the device and the budget, of which `spent` seconds are gone."""
    module, data, execution = job.module, job.datamodule.data, job.execution
    assert module
    asked, shape = run_config.settings.model_dump(), module.model.config.to_dict()
    for section, _, name in (key.partition(".") for key in run_config.overridden):
        if section in ("model", "tokenizer") and name in shape and asked[section][name] not in (None, shape[name]):
            log(f"--set {section}.{name}={asked[section][name]} has no effect: the starting model has {shape[name]}.")
    print_table(data, sys.stderr)
    warn_of_limits(data)
    within_reach = (data.max_steps or math.inf) * module.options.batch_size <= 2 * (data.expected_draws or math.inf)
    budgets = [f"{data.max_steps:,} steps"] if data.max_steps and within_reach else []
    if seconds := module.options.time:
        budgets.append(f"{format_duration(seconds)} ({format_duration(spent)} of them are spent)")
    log(f"Device {execution.device_name}, precision {execution.precision}: {execution.precision_reason}")
    log(
        f"{module.stage}: {describe_parameters(module)}, {module.recipe.optimizer}, "
        f"for {' or '.join(budgets)}" + (f", resuming from step {job.first_step:,}" if job.first_step else "")
    )
    if (ranks := world_size(job.settings)) > 1:
        log(f"Training on {ranks} ranks, with one device each")
    if job.settings.init and "stdlib" in data.train:
        log("This continues pretraining on Python's documentation. To train on chats alone, give --stage sft.")


def warn_after_training(job: TrainingJob, summary: dict[str, Any]) -> None:
    if (initial := summary["initial_val_loss"]) is not None and summary["best"]["val_loss"] >= initial:
        log(
            f"The start was better: the validation loss never fell below its first {initial:.3f}. "
            f"Try a lower {job.datamodule.stage}.lr, or more data."
        )
    _warn_if_barely_trained(job, summary)
    if summary["skipped_steps"]:
        log(f"Steps skipped because their gradients were not finite: {summary['skipped_steps']}")


def _warn_if_barely_trained(job: TrainingJob, summary: dict[str, Any]) -> None:
    stage, seconds, steps = job.datamodule.stage, job.datamodule.options.time, summary["steps"] - job.first_step
    if not seconds or summary["steps"] == job.datamodule.data.max_steps:
        return
    if not steps or summary["steps"] < FEW_STEPS or summary["train_seconds"] < seconds * LEAST_SHARE_IN_STEPS:
        enough = larger_time(summary["seconds"], summary["train_seconds"], summary["steps"])
        log(
            f"WARNING: {STAGES[stage].title} {'barely trained' if steps else 'did not train on'}. It has taken "
            f"{format_duration(summary['train_seconds'])} to reach step {summary['steps']:,}, and the rest of its "
            f"{format_duration(summary['seconds'])} went into starting, preparing data, validating and saving. "
            f"To train on, close other programs and run:\n"
            f"  niels-gpt fit --run-dir {shlex.quote(str(job.settings.run_dir))} --stage {stage} {enough}"
        )
