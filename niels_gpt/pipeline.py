"""What `fit` and `prepare` do, stage by stage."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from niels_gpt.checkpoint import read_checkpoint, sft_is_stale
from niels_gpt.configuration import Request
from niels_gpt.console import format_duration, printable, say
from niels_gpt.data.display import print_examples, print_table, warn_of_repeats
from niels_gpt.data.preparation import active_sources
from niels_gpt.planning import Planner
from niels_gpt.resuming import has_finished, refuse_changes
from niels_gpt.runtime.errors import UserError
from niels_gpt.settings import StageName
from niels_gpt.storage import locked, move_aside, write_json
from niels_gpt.training.plan import StagePlan
from niels_gpt.training.self_check import checked_policy


def fit(request: Request, restart: bool, started: float) -> None:
    """Train the stages that are not finished. The first one's clock began at `started`."""
    with _working_on(request, restart) as planner:
        for stage in request.stages:
            checkpoint = None if restart else _checkpoint_to_resume(request, stage)
            if checkpoint and has_finished(stage, checkpoint, request.settings):
                summary = checkpoint["tally"]["summary"]
                say(f"{stage} has already finished, after {summary['steps']:,} steps. A larger budget trains on.")
            else:
                plan = planner.resumed_stage(stage, checkpoint) if checkpoint else planner.new_stage(stage)
                if stage != request.stages[-1] and not request.run.stage("sft").started:
                    planner.new_stage("sft", plan.start)  # a fault in the chats should not wait for hours
                if not checkpoint and plan.folder.started:
                    say(f"Moved the earlier {stage} stage to {move_aside(plan.folder.path)}")
                request.store()
                checkpoint = None  # frees the mapped file
                summary = _train(plan, started)
                started = time.monotonic()
            request.store()
            path = request.run.stage(stage).summary
            if not path.exists():
                write_json(path, summary)
            print(
                f"{stage}: {summary['steps']:,} steps, {summary['tokens']:,} tokens, "
                f"{summary['tokens_per_second']:,.0f} tokens/s, validation loss {summary['val_loss']:.3f}, "
                f"{summary['val_bits_per_byte']:.3f} bits per byte ({printable(str(path))})",
                flush=True,
            )


def prepare(request: Request, restart: bool, show: int) -> None:
    with _working_on(request, restart) as planner:
        plan = None
        for stage in request.stages:
            plan = planner.new_stage(stage, plan.start if plan else None)
            print_table(plan.data, sys.stdout)
            warn_of_repeats(plan.data)
            print_examples(plan.data, plan.start.tokenizer, show)
            print()
        request.store()


@contextmanager
def _working_on(request: Request, restart: bool) -> Iterator[Planner]:
    """Make the quick checks, take the run's lock, and move aside what a restart replaces."""
    run, planner = request.run, Planner(request)
    planner.policy  # noqa: B018 - refuses a device that is absent
    for stage in request.stages:
        if restart or not run.stage(stage).started:
            active_sources(request.settings, stage)
    if request.stages == ["sft"] and not run.exists():
        planner.check_starting_point()  # before a folder is made for nothing
    if restart and request.stages[0] == "pretrain" and run.exists():
        with locked(run.path, "run", wait=False):
            say(f"Moved the earlier run to {move_aside(run.path)}")
        run.path.mkdir()
        request.store()  # they came in part from the run that has gone
    with locked(run.path, "run", wait=False):
        yield planner


def _checkpoint_to_resume(request: Request, stage: StageName) -> dict[str, Any] | None:
    run, folder = request.run, request.run.stage(stage)
    if not folder.started:
        return None
    if stage == "sft" and sft_is_stale(run):
        say("Further pretraining has made SFT stale, so it starts anew.")
        return None
    checkpoint = read_checkpoint(folder.last)
    if not {"tally", "settings", "optimizer_states"} <= checkpoint.keys():
        raise UserError(f"{folder.last} holds no training state. Put the run's own file back, or use --restart.")
    refuse_changes(stage, checkpoint["settings"], request.settings)
    return checkpoint


def _train(plan: StagePlan, started: float) -> dict[str, Any]:
    from niels_gpt.training.fitting import train_stage  # Lightning takes seconds to import

    print_table(plan.data, sys.stderr)
    warn_of_repeats(plan.data)
    model, check = plan.start.model, plan.settings.self_check
    if check == "always" or (check == "auto" and plan.policy.device.type != "cpu"):
        plan = replace(plan, policy=checked_policy(plan.policy, model.config, plan.data.seq_len))
    budgets = [f"{plan.data.max_steps:,} steps"] if plan.data.max_steps else []
    budgets += [format_duration(plan.options.time)] if plan.options.time else []
    say(f"Device {plan.policy.device_name}, precision {plan.policy.precision}: {plan.policy.reason}")
    say(
        f"{plan.name}: {sum(weight.numel() for weight in model.parameters()):,} parameters, {plan.recipe.optimizer}, "
        f"for {' or '.join(budgets)}" + (f", resuming from step {plan.first_step:,}" if plan.first_step else "")
    )
    summary = train_stage(plan, started)
    if summary["best"]["val_loss"] >= (summary["initial_val_loss"] or float("inf")):
        say(f"The validation loss never fell below its start. Try a lower {plan.name}.lr, or more data.")
    if summary["skipped_steps"]:
        say(f"{summary['skipped_steps']} steps were skipped because their gradients were not finite.")
    return summary
