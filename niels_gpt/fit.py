"""Train a model. A missing tokenizer and caches are built first, and the same command again resumes."""

import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO, Unpack

from niels_gpt.common.cli import CommandParser, run_command
from niels_gpt.common.clock import clock, keeping_awake
from niels_gpt.common.console import DictWithPage, in_notebook, log
from niels_gpt.common.paths import PathLike
from niels_gpt.config.flags import Flags, training_parser
from niels_gpt.runs.finish import hand_over_finish, update_finish_request
from niels_gpt.runs.run_config import RunConfig, resolve
from niels_gpt.runs.stored_rows import stores_rows

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from niels_gpt.autotune.planner import Planner
    from niels_gpt.training.launcher import Launcher
    from niels_gpt.training.module import StageModule


@stores_rows
def fit(
    config: PathLike | None = None,
    *,
    module: "type[StageModule] | Sequence[type[StageModule]] | None" = None,
    callbacks: "Sequence[Callback] | None" = None,
    dry_run: bool = False,
    finish: bool = False,
    stream: TextIO | None = None,
    **flags: Unpack[Flags],
) -> dict[str, Any]:
    """Train, or resume, and return each stage's summary by its name. A notebook shows that as the report.

    `module` is your subclass of a stage's module, or a list of them. `stream` gets what the command prints.
    """
    started = time.monotonic()
    run_config = resolve(config, flags)
    if finish and not dry_run and hand_over_finish(run_config):
        return {}

    # These imports take seconds, so `--help` and a mistake in the flags are answered before them.
    from niels_gpt.autotune.planner import Planner, show_plan
    from niels_gpt.common.memory import explaining_lack_of_memory, release_host_memory
    from niels_gpt.reporting.summary import print_conclusion, summarise_stage
    from niels_gpt.training.launcher import Launcher
    from niels_gpt.training.own_module import classes_by_stage
    from niels_gpt.training.run_lock import working_on

    module_classes = classes_by_stage(module, run_config.stages)
    if dry_run:
        return show_plan(run_config, stream)
    with Launcher.joined(callbacks or []) as launcher:
        if launcher.rank:  # Under torchrun or srun, rank 0 does all below and sends the others their jobs.
            return launcher.serve()
        launcher.check(run_config.settings)
        planner, summaries = Planner(run_config), {}
        with working_on(run_config), keeping_awake(), clock.watching():
            for stage in run_config.stages:
                run_config.move_on_to(stage)
                with explaining_lack_of_memory(stage):
                    summaries[stage] = fit_stage(stage, module_classes.get(stage), planner, launcher, started, finish)
                release_host_memory()
                summarise_stage(run_config, stage, summaries[stage], stream)
                started = clock.now()  # Each stage has a budget of its own.
            if stream:
                print_conclusion(run_config, stream)
        launcher.announce(summaries)
    if in_notebook() and run_config.run.report.is_file():
        return DictWithPage(summaries, run_config.run.report.read_text("utf-8"))
    return summaries


def fit_stage(
    stage: str,
    module_class: "type[StageModule] | None",
    planner: "Planner",
    launcher: "Launcher",
    started: float,
    finish: bool,
) -> dict[str, Any]:
    """Bring one stage to the end of its budget, whose clock began at `started`, and return its summary."""
    from niels_gpt.reporting.summary import describe_job, warn_after_training
    from niels_gpt.runs.resume import checkpoint_to_resume, finished_summary, may_resume, seconds_spent
    from niels_gpt.training.own_module import check_same_module

    # 1. Find the checkpoint to resume from. If it has used up the budget, there is nothing left to do.
    run_config, checkpoint, summary = planner.run_config, None, None
    if may_resume(run_config, stage):
        checkpoint = checkpoint_to_resume(run_config.settings, stage)
        summary = finished_summary(run_config.settings, stage, checkpoint)
    if not run_config.restart and (module_class or not summary):
        check_same_module(module_class, run_config.run.stage(stage), checkpoint)
    if summary:
        if stage == run_config.stages[-1]:  # Else a later stage may yet refuse these settings.
            run_config.store()
        return summary

    # 2. Build the model, the tokenizer and the caches. With `auto`, this also sizes the model, and so adds settings.
    job = planner.plan(stage, checkpoint, started, module_class)
    spent = seconds_spent(checkpoint)

    # 3. Nothing can be refused any more, so the run folder may change.
    _claim_folder(run_config, stage, finish, resumes=bool(checkpoint))
    del checkpoint  # It maps a file that is about to be replaced.

    # 4. Train: this runs `training.trainer.train` on each device.
    describe_job(job, run_config, spent + clock.now() - started)
    try:
        summary = launcher.train(job, started)
    except BaseException:
        if run_config.restart and run_config.run.stage(run_config.stages[0]).started:
            log("To resume, leave out --restart, which would start anew once more.")
        raise
    warn_after_training(job, summary)
    return summary


def _claim_folder(run_config: RunConfig, stage: str, finish: bool, resumes: bool) -> None:
    """Store the settings, and move an earlier attempt aside. In this order, a kill loses no model and no chats."""
    folder, adds_chats = run_config.run.stage(stage), run_config.adds_chats(stage)
    if not (resumes or adds_chats):
        folder.move_aside()
    update_finish_request(run_config, stage, finish, resumes)
    run_config.store()
    if adds_chats:
        folder.move_aside(run_config.settings.sft.continues)


def parser() -> CommandParser:
    parser = training_parser(
        "fit",
        __doc__,
        "--config auto --time 30m --text books/ --chat chats.jsonl",
        "--stage sft --config finetune --chat chats.jsonl",
        "--stage sft --config task --chat table.csv --time 2m",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan and its settings, and stop")
    parser.add_argument(
        "--finish", action="store_true", help="end a stopped or running stage with a short decay of the learning rate"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parser(), lambda args: fit(**vars(args), stream=sys.stdout), argv)


if __name__ == "__main__":
    sys.exit(main())
