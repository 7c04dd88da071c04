"""Putting the rule's plan into a request, under whatever the user has set. The request stores it with the run."""

import math
import shlex
from dataclasses import replace
from typing import Any

from niels_gpt.autotune.fine_tuning import fine_tuning_request
from niels_gpt.autotune.measuring import guessed_machine, measure_step, text_sizes
from niels_gpt.autotune.rule import Plan, Rule
from niels_gpt.config.files import flattened, overridden, without_withdrawn
from niels_gpt.config.settings import Settings
from niels_gpt.config.validation import check_together, validated
from niels_gpt.data.tokenizer_store import kept_tokenizer
from niels_gpt.runs.request import AutoRecord, Request

TIMINGS = 2  # of the plan for a guessed speed and, if its real speed calls for another model, of that one
OUTGROWN = 4  # times the earlier budget


def is_open_to_auto(request: Request, stage: str) -> bool:
    """Pretraining from nothing is, and every stage of a run that starts from a model."""
    settings, new = request.settings, request.starts_anew(stage) or not request.run.stage(stage).started
    return settings.auto and new and bool(settings.stage(stage).sources if settings.init else stage == "pretrain")


class Planner:
    """Measures the machine and the text once, and plans as often as more is known."""

    def __init__(self, request: Request) -> None:
        settings, self.request = request.settings, request
        named = {*request.auto.given, *request.overridden, *flattened(request.config.values)}
        self.given = {key: value for key, value in flattened(settings.model_dump()).items() if key in named}
        self.fixed: dict[str, Any] = {}  # what the tokenizer has settled
        if (settings.data_dir or not request.restart) and (tokenizer := kept_tokenizer(settings.data_folder, settings)):
            self.fixed["tokenizer.vocab_size"] = tokenizer.vocab_size
        self._text_sizes, self._text_bytes = text_sizes(settings), 0.0
        self.machine = guessed_machine(settings)
        # A run is measured once, so that `prepare` and `fit` come to the same plan.
        if known := not request.restart and request.auto.flops.get(self.machine.name):
            self.machine = replace(self.machine, flops=known)
        timed = None
        for _ in range(0 if known else TIMINGS):
            if (plan := self.plan()).size.depth != timed:
                flops = measure_step(self._settings(plan)) * plan.size.flops_per_token()
                self.machine, timed = replace(self.machine, flops=flops), plan.size.depth

    def plan(self, spent: float = 0.0) -> Plan:
        """`spent` is the seconds of the budget that are gone."""
        rule = Rule(self.machine, self.request.settings.pretrain, self.fixed | self.given, spent)
        enough = rule.wanted_text_bytes()
        while self._text_bytes < enough and (more := next(self._text_sizes, None)) is not None:
            self._text_bytes += more
        plan = replace(rule, text_bytes=self._text_bytes if self._text_bytes < enough else math.inf).plan()
        plan.values |= self.fixed
        if kept := sorted(plan.values.keys() & self.given.keys()):
            plan.reasons.append("As you set them: " + ", ".join(f"{key}={self.given[key]}" for key in kept) + ".")
        plan.values = {key: value for key, value in plan.values.items() if key not in self.given}
        return plan

    def request_for(self, plan: Plan) -> Request:
        flops, chosen = {self.machine.name: self.machine.flops}, overridden({"auto": True}, plan.values)
        record = AutoRecord(flops=flops, given=sorted(self.given), chosen=chosen, reasons=plan.reasons)
        return replace(self.request, settings=self._settings(plan), auto=record)

    def _settings(self, plan: Plan) -> Settings:
        settings = self.request.settings
        kept = overridden({"auto": True}, self.given)  # whatever else an earlier plan chose takes its default again
        values = without_withdrawn(settings.model_dump(), self.request.auto.chosen, kept)
        settings = validated(overridden(values, plan.values)).in_run(settings.run_dir)
        check_together(settings, self.request.stages)
        return settings


def outgrown(request: Request, began_with: Settings) -> str | None:
    """What a new plan would be, if pretraining now has many times the budget that its model was chosen for."""
    old, new = began_with.pretrain, request.settings.pretrain
    grown = any(now and now >= OUTGROWN * (then or 0) for then, now in ((old.time, new.time), (old.steps, new.steps)))
    if not (grown and request.auto.flops):
        return None
    size, model = Planner(request).plan().size, request.settings.model
    if size.width <= model.d_model:
        return None
    budget = f"--time {math.ceil(new.time / 60)}m" if new.time else f"--steps {new.steps}"
    return (
        f"This run keeps its {model.n_layers} layers of width {model.d_model}, which were chosen for a far smaller "
        f"budget. A new plan would take {size.layers} of width {size.width}, and end better. To start that one:\n"
        f"  niels-gpt fit --run-dir {shlex.quote(str(request.run.path))} --stage pretrain --restart {budget}"
    )


def with_choices(request: Request) -> Request:
    """For a first stage that has not begun, with all of its budget ahead."""
    if request.settings.init:
        return fine_tuning_request(request, request.stages[0])[0]
    planner = Planner(request)
    return planner.request_for(planner.plan())
