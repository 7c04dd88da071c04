"""What `prepare` does, and how a new stage is planned."""

from functools import partial
from typing import Any, TextIO

from niels_gpt.autotune.choosing import Planner, is_open_to_auto, with_choices
from niels_gpt.autotune.fine_tuning import fine_tuning_request
from niels_gpt.common.clock import clock
from niels_gpt.common.console import log, printable
from niels_gpt.common.memory import explaining_lack_of_memory
from niels_gpt.config.yaml_text import yaml_text
from niels_gpt.data.display import print_examples, print_table, warn_of_limits
from niels_gpt.data.tokenizer_training import TooLittleTextError
from niels_gpt.pipeline.restarting import working_on
from niels_gpt.runs.checkpoint import read_checkpoint
from niels_gpt.runs.request import Request
from niels_gpt.runs.resuming import changes_since_start
from niels_gpt.training.data_modules import StageDataModule
from niels_gpt.training.planning import StagePlan, plan_stage, prepare_ahead, replan_stage

NEGLIGIBLE_SHARE = 0.02  # of a budget in time: if preparing takes no more, the first plan stands


def prepare(request: Request, show: int, stream: TextIO | None) -> dict[str, Any]:
    with working_on(request):
        with explaining_lack_of_memory(request.stages[0]):
            request, plan, later = plan_new(request, request.stages[0])
        for each in (datamodules := (plan.datamodule, *later.values())):
            each.read_for(step=None)
            if stream:
                print_table(each.data, stream)
                print_examples(each.data, each.tokenizer, show, stream)
                print(file=stream)
            warn_of_limits(each.data)
            if request.restart:
                request.run.stage(each.stage).move_aside()
        started = [(stage, folder.last) for stage in request.stages if (folder := request.run.stage(stage)).started]
        if any(changes_since_start(read_checkpoint(last), request.settings, stage) for stage, last in started):
            log("The run began with other settings, and keeps them. `fit --restart` with these flags starts anew.")
        else:
            request.store()
    return {each.stage: each.data.table for each in datamodules}


def dry_run(request: Request, stream: TextIO | None) -> dict[str, Any]:
    """The plan, and the settings in the form of a config file. Nothing is written."""
    if is_open_to_auto(request, request.stages[0]):
        request = with_choices(request)
    values = request.settings.model_dump(exclude_defaults=True, exclude={"auto"})
    if stream:
        stream.writelines([*(f"# {printable(reason)}\n" for reason in request.auto.reasons), yaml_text(values)])
    return {"reasons": request.auto.reasons, "settings": values}


def plan_new(
    request: Request, stage: str, started: float | None = None
) -> tuple[Request, StagePlan, dict[str, StageDataModule]]:
    """The request with what `auto` has chosen, the stage's plan, and the later stages' data.

    `started` is when the clock of a `fit` began.
    """
    later = request.stages[request.stages.index(stage) + 1 :]
    planned = partial(plan_stage, stage=stage, stages_to_store=0 if started is None else 1 + len(later))
    if not (is_open := is_open_to_auto(request, stage)) or request.settings.init:
        speed = None
        if is_open:
            request, speed = fine_tuning_request(request, stage, 0 if started is None else clock.now() - started)
            log("The plan:\n  " + "\n  ".join(request.auto.reasons))
        plan = planned(request.settings, tokens_per_second=speed)
        return request, plan, prepare_later(request, plan, started is None)
    planner = Planner(request)
    try:
        request = planner.request_for(choices := planner.plan())
        plan = planned(request.settings, tokens_per_second=choices.tokens_per_second)
    except TooLittleTextError as error:
        if "tokenizer.vocab_size" in planner.given:
            raise
        log(f"The text repeats itself, and allows a vocabulary of only {error.fitting:,}.")
        planner.fixed["tokenizer.vocab_size"] = error.fitting
        request = planner.request_for(choices := planner.plan())
        plan = planned(request.settings, tokens_per_second=choices.tokens_per_second)
    ahead, seconds = prepare_later(request, plan, started is None), request.settings.stage(stage).time
    if seconds and started is not None and (spent := clock.now() - started) > seconds * NEGLIGIBLE_SHARE:
        context = request.settings.model.max_seq_len
        planner.fixed |= {key: value for key, value in choices.values.items() if key.startswith("tokenizer.")}
        request = planner.request_for(choices := planner.plan(spent))
        plan = replan_stage(plan, request.settings, choices.tokens)
        ahead = ahead if request.settings.model.max_seq_len == context else {}  # chats are cut to the context
    log("The plan:\n  " + "\n  ".join(request.auto.reasons))
    return request, plan, ahead


def prepare_later(request: Request, plan: StagePlan, started_too: bool = False) -> dict[str, StageDataModule]:
    """The data of the stages after the planned one, so that a fault in it does not wait for hours."""
    later = request.stages[request.stages.index(plan.datamodule.stage) + 1 :]
    ahead, tokenizer = {}, None
    for name in (name for name in later if started_too or not request.run.stage(name).started):
        ahead[name] = prepare_ahead(request.settings, name, plan, tokenizer)
        tokenizer = ahead[name].tokenizer
    return ahead
