"""What `fit` does, stage by stage."""

import math
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TextIO

from lightning.pytorch import Callback

from niels_gpt.autotune.choosing import is_open_to_auto, outgrown
from niels_gpt.common.clock import clock, keeping_awake
from niels_gpt.common.console import format_duration, log
from niels_gpt.common.memory import explaining_lack_of_memory, release_host_memory
from niels_gpt.common.storage import write_json
from niels_gpt.config.stages import STAGES
from niels_gpt.data.display import print_table, warn_of_limits
from niels_gpt.pipeline.concluding import larger_time, print_conclusion, try_out
from niels_gpt.pipeline.preparing import plan_new, prepare_later
from niels_gpt.pipeline.restarting import working_on
from niels_gpt.reporting.findings import FEW_STEPS
from niels_gpt.reporting.page import write_report
from niels_gpt.runs.checkpoint import settings_of
from niels_gpt.runs.folder import Run
from niels_gpt.runs.lineage import is_stale
from niels_gpt.runs.request import Request
from niels_gpt.runs.resuming import checkpoint_to_resume, finished_summary
from niels_gpt.training.callbacks.schedule import seconds_spent
from niels_gpt.training.checkpointing import describe_parameters
from niels_gpt.training.data_modules import StageDataModule
from niels_gpt.training.distributed import check_devices, world_size
from niels_gpt.training.launching import Launcher
from niels_gpt.training.loggers import check_loggers_installed
from niels_gpt.training.planning import StagePlan, check_disk_space, plan_stage

LEAST_SHARE_IN_STEPS = 0.25  # with less, a budget in time has bought next to nothing

Resolve = Callable[[str | None], Request]  # the settings for a stage, as the run has them by then


def fit(resolve: Resolve, callbacks: Sequence[Callback], started: float, stream: TextIO | None) -> dict[str, Any]:
    """Train the stages that are not finished, and return each one's summary. The first clock began at `started`."""
    with Launcher.joined(callbacks) as launcher:
        if launcher.rank:
            return launcher.serve()
        request, summaries, fitting = resolve(None), {}, _Fitting(launcher)
        check_loggers_installed(request.settings)
        check_devices(request.settings)
        with working_on(request), keeping_awake(), clock.watching():
            for stage in request.stages:
                with explaining_lack_of_memory(stage):
                    summaries[stage] = summary = fitting.stage(resolve(stage), stage, started)
                started = clock.now()
                release_host_memory()
                _conclude(request, stage, summary, stream)
            if stream:
                print_conclusion(request.run, request.stages[-1], stream)
        launcher.announce(summaries)
    return summaries


@dataclass
class _Fitting:
    launcher: Launcher
    ahead: dict[str, StageDataModule] = field(default_factory=dict)

    def stage(self, request: Request, stage: str, started: float) -> dict[str, Any]:
        run, checkpoint, anew = request.run, None, request.starts_anew(stage)
        if anew and not request.restart:
            log("SFT has finished, so a new stage goes on from its model, on the earlier chats and the new ones.")
        elif not anew and is_stale(run, stage):
            log(f"{STAGES[stage].title} is stale, since the model that it began from has changed, so it starts anew.")
        elif not anew:
            checkpoint = checkpoint_to_resume(request.settings, stage)
            if summary := finished_summary(request.settings, stage, checkpoint):
                if stage == request.stages[-1]:  # else a later stage may yet refuse these settings
                    request.store()
                return summary
            if checkpoint and stage == "pretrain" and (advice := outgrown(request, settings_of(checkpoint))):
                log(advice)
        if checkpoint or (stage in self.ahead and not is_open_to_auto(request, stage)):
            plan = plan_stage(request.settings, stage, checkpoint, self.ahead.pop(stage, None))
            self.ahead = self.ahead or prepare_later(request, plan)
        else:
            request, plan, self.ahead = plan_new(request, stage, started)
        earlier = seconds_spent(checkpoint) if checkpoint else 0.0
        if anew and not request.restart:  # first, so that a kill in between loses neither the model nor the chats
            request.store()
            plan.folder.move_aside(request.settings.sft.continues)
        elif not checkpoint:
            plan.folder.move_aside()
        del checkpoint  # its file is about to be replaced
        request.store()
        assert plan.module
        check_disk_space(plan.module, len(request.stages) - request.stages.index(stage), resumes=True)
        _describe(plan, request, earlier + clock.now() - started)
        try:
            summary = self.launcher.train(plan, started)
        except BaseException:
            if request.restart and run.stage(request.stages[0]).started:
                log("To resume, leave out --restart, which would start anew once more.")
            raise
        if (initial := summary["initial_val_loss"]) is not None and summary["best"]["val_loss"] >= initial:
            log(
                f"The start was better: the validation loss never fell below its first {initial:.3f}. "
                f"Try a lower {stage}.lr, or more data."
            )
        _warn_if_barely_trained(plan, summary)
        if summary["skipped_steps"]:
            log(f"Steps skipped because their gradients were not finite: {summary['skipped_steps']}")
        return summary


def _warn_if_barely_trained(plan: StagePlan, summary: dict[str, Any]) -> None:
    stage, seconds, steps = plan.datamodule.stage, plan.datamodule.options.time, summary["steps"] - plan.first_step
    if not seconds or summary["steps"] == plan.datamodule.data.max_steps:
        return
    if not steps or summary["steps"] < FEW_STEPS or summary["train_seconds"] < seconds * LEAST_SHARE_IN_STEPS:
        enough = larger_time(summary["seconds"], summary["train_seconds"], summary["steps"])
        log(
            f"WARNING: {STAGES[stage].title} {'barely trained' if steps else 'did not train on'}. It has taken "
            f"{format_duration(summary['train_seconds'])} to reach step {summary['steps']:,}, and the rest of its "
            f"{format_duration(summary['seconds'])} went into starting, preparing data, validating and saving. "
            f"To train on, close other programs and run:\n"
            f"  niels-gpt fit --run-dir {shlex.quote(str(plan.settings.run_dir))} --stage {stage} {enough}"
        )


def _describe(plan: StagePlan, request: Request, spent: float) -> None:
    module, data, execution = plan.module, plan.datamodule.data, plan.execution
    assert module
    asked, shape = request.settings.model_dump(), module.model.config.to_dict()
    for section, _, name in (key.partition(".") for key in request.overridden):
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
        f"for {' or '.join(budgets)}" + (f", resuming from step {plan.first_step:,}" if plan.first_step else "")
    )
    if (ranks := world_size(plan.settings)) > 1:
        log(f"Training on {ranks} ranks, with one device each")
    if plan.settings.init and "stdlib" in data.train:
        log("This continues pretraining on Python's documentation. To train on chats alone, give --stage sft.")


def _conclude(request: Request, stage: str, summary: dict[str, Any], stream: TextIO | None) -> None:
    run, folder = request.run, request.run.stage(stage)
    if just_finished := not folder.summary.exists():
        for outdated in (run.report, folder.outcome, folder.previous):  # first, so that a kill in between leaves none
            with suppress(OSError):
                outdated.unlink()
        write_json(folder.summary, summary)
    if just_finished or not run.report.exists():
        try_out(request, stage)
        _report(run)
    if stream:
        print(
            f"{stage}: {summary['steps']:,} steps, {summary['tokens']:,} tokens, "
            f"{summary['tokens_per_second']:,.0f} tokens/s, validation loss {summary['val_loss']:.3f}, "
            f"{summary['val_bits_per_byte']:.3f} bits per byte",
            file=stream,
            flush=True,
        )


def _report(run: Run) -> None:
    try:
        write_report([run], run.report)
    except Exception as error:  # whatever is wrong with the page, the next stage must still train
        log(f"Could not write {run.report}: {error}\nThe run is unharmed. `niels-gpt report {run.path}` tries again.")
    else:
        log(f"Report: {run.report}")
