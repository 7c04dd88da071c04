"""`auto` for a new model: it measures the machine and the text, and applies the rule under the user's settings."""

import math
import shlex
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

import psutil
import torch

from niels_gpt.autotune.pretrain_rule import Machine, Plan, Rule
from niels_gpt.common.console import format_count, log
from niels_gpt.common.memory import free_memory_bytes, release_memory
from niels_gpt.config.files import flattened, overridden, without_withdrawn
from niels_gpt.config.settings import Settings, check_together, model_config, sequence_length
from niels_gpt.data.records import Dropped
from niels_gpt.data.sources import BYTES_PER_TOKEN, KINDS, active_sources, kind_of, published_bytes
from niels_gpt.data.sources.read import read_source
from niels_gpt.data.tokenizer_store import kept_tokenizer
from niels_gpt.runs.records import AutoRecord
from niels_gpt.runs.run_config import RunConfig
from niels_gpt.runtime.devices import find_device
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.distributed import parallel_devices, world_size
from niels_gpt.training.execution import choose_execution, rows_within
from niels_gpt.training.measure import meta_model, published_peak_flops, time_step, usual_micro_batch_size
from niels_gpt.training.precision import choose_precision
from niels_gpt.training.speed import count_parameters

TIMINGS = 3  # at most: of the plan for a guessed speed, and of those that the measured speeds lead to
LARGE_BATCH_TOKENS = 2**14  # below this, the optimizer takes so much of a step that twice the batch is 25% quicker
CPU_LOOP_SECONDS = 0.004  # of a step, for its batch and its hooks. A GPU computes meanwhile
OUTGROWN = 4  # times the earlier budget
GUESSED_FLOPS = {"cpu": 4e10, "mps": 1.5e12, "cuda": 2e13}  # of a thread or a device, until it is measured
GUESSED_MFU = 0.35
TIMING_SHARE, LEAST_SECONDS, MOST_SECONDS = 0.005, 0.2, 5  # of the budget, for one timing


class ModelSizer:
    """Measures the machine and the text once, and plans as often as more is known."""

    def __init__(self, run_config: RunConfig) -> None:
        settings, self.run_config = run_config.settings, run_config
        named = {*run_config.auto.given, *run_config.overridden, *flattened(run_config.config.values)}
        self.given = {key: value for key, value in flattened(settings.model_dump()).items() if key in named}
        self.fixed: dict[str, Any] = {}  # what the tokenizer has settled
        keeps_its_data = settings.data_dir or not run_config.restart
        if keeps_its_data and (tokenizer := kept_tokenizer(settings.data_folder, settings)):
            self.fixed["tokenizer.vocab_size"] = tokenizer.vocab_size
        self._text_sizes, self._text_bytes = text_sizes(settings), 0.0
        self.machine = guessed_machine(settings)
        # A run is measured once, so that `prepare` and `fit` come to the same plan.
        known = not run_config.restart and run_config.auto.flops.get(self.machine.name)
        self.machine = replace(self.machine, flops=known or self.machine.flops)
        self._timings_left, self._timed = 0 if known else TIMINGS, (0, 0)

    def plan(self, spent: float = 0.0) -> Plan:
        """Plan, and time the plan's step, until the two agree. `spent` is the seconds of the budget that are gone."""
        plan = self._apply_rule(spent)
        while self._timings_left:
            settings = self._settings(plan)
            batch_tokens = settings.pretrain.batch_size * sequence_length(settings, "pretrain")
            if (step := (plan.size.depth, min(batch_tokens, LARGE_BATCH_TOKENS))) == self._timed:
                break
            speed = measure_step(settings)
            if self.machine.kind == "cpu":
                speed = batch_tokens / (batch_tokens / speed + CPU_LOOP_SECONDS)
            self.machine = replace(self.machine, flops=speed * plan.size.flops_per_token())
            self._timings_left, self._timed = self._timings_left - 1, step
            plan = self._apply_rule(spent)
        return plan

    def _apply_rule(self, spent: float) -> Plan:
        rule = Rule(self.machine, self.run_config.settings.pretrain, self.fixed | self.given, spent)
        enough = rule.wanted_text_bytes()
        while self._text_bytes < enough and (more := next(self._text_sizes, None)) is not None:
            self._text_bytes += more
        plan = replace(rule, text_bytes=self._text_bytes if self._text_bytes < enough else math.inf).plan()
        plan.values |= self.fixed
        if kept := sorted(plan.values.keys() & self.given.keys()):
            plan.reasons.append("As you set them: " + ", ".join(f"{key}={self.given[key]}" for key in kept) + ".")
        plan.values = {key: value for key, value in plan.values.items() if key not in self.given}
        return plan

    def keep_tokenizer(self) -> None:
        """Make later plans suit the tokenizer that has been trained for the present one."""
        trained = self.run_config.settings.tokenizer
        self.fixed |= {"tokenizer.vocab_size": trained.vocab_size, "tokenizer.sample_bytes": trained.sample_bytes}

    def choose(self, spent: float = 0.0) -> Plan:
        """Plan, and put the plan's settings and reasons into the run config."""
        plan = self.plan(spent)
        settings = self._settings(plan)
        parameters = count_parameters(model_config(settings))
        headline = f"A model of {format_count(parameters)} parameters, for about {format_count(plan.tokens)} tokens."
        self.run_config.settings = settings
        self.run_config.auto = AutoRecord(
            flops={self.machine.name: self.machine.flops},
            given=sorted(self.given),
            chosen=overridden({"auto": True}, plan.values),
            reasons=[headline, *plan.reasons],
        )
        return plan

    def _settings(self, plan: Plan) -> Settings:
        settings = self.run_config.settings
        kept = overridden({"auto": True}, self.given)  # whatever else an earlier plan chose takes its default again
        values = without_withdrawn(settings.model_dump(), self.run_config.auto.chosen, kept)
        settings = settings.with_values(overridden(values, plan.values))
        check_together(settings, self.run_config.stages)
        return settings


def warn_if_outgrown(run_config: RunConfig, began_with: Settings) -> None:
    """Say what a new plan would be, if pretraining now has many times the budget that its model was chosen for."""
    old, new = began_with.pretrain, run_config.settings.pretrain
    grown = any(now and now >= OUTGROWN * (then or 0) for then, now in ((old.time, new.time), (old.steps, new.steps)))
    if not (grown and run_config.auto.flops):
        return
    size, model = ModelSizer(run_config).plan().size, run_config.settings.model
    if size.width <= model.d_model:
        return
    budget = f"--time {math.ceil(new.time / 60)}m" if new.time else f"--steps {new.steps}"
    log(
        f"This run keeps its {model.n_layers} layers of width {model.d_model}, which were chosen for a far smaller "
        f"budget. A new plan would take {size.layers} of width {size.width}, and end better. To start that one:\n"
        f"  niels-gpt fit --run-dir {shlex.quote(str(run_config.run.path))} --stage pretrain --restart {budget}"
    )


def text_sizes(settings: Settings) -> Generator[float, None, None]:
    """The bytes of the training text, piece by piece. Nothing is downloaded to find them out."""
    for name, source in active_sources(settings, "pretrain").items():
        if name not in settings.pretrain.sources:
            continue
        if KINDS[kind_of(name, source)].on_hub and not source.path:
            yield min((source.max_tokens or math.inf) * BYTES_PER_TOKEN, published_bytes(name, source) or math.inf)
            continue
        with closing(read_source(name, source, "text", settings.data_folder / "downloads", Dropped())) as records:
            yield from (record.utf8_size() for record in records)


def guessed_machine(settings: Settings) -> Machine:
    precision = choose_precision(settings.device, settings.precision)
    kind, devices = precision.device.type, world_size(settings)
    peak = published_peak_flops(precision.device_name, precision.precision)
    each = peak * GUESSED_MFU if peak else GUESSED_FLOPS.get(kind, GUESSED_FLOPS["cpu"])
    flops = each * (torch.get_num_threads() if kind == "cpu" else 1)
    return Machine(
        f"{precision.device_name}, {precision.precision}", kind, flops, device_memory(precision.device), devices
    )


def device_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else psutil.virtual_memory().total


def measure_step(settings: Settings) -> float:
    """The tokens a second of one device, in the very steps that these settings take: compiled, if the run will be."""
    config, seq_len = model_config(settings), sequence_length(settings, "pretrain")
    device, execution = find_device(settings.device), choose_execution(settings, "pretrain")
    if not execution.micro_batch_size:
        rows, free = usual_micro_batch_size(device.type, seq_len, config), free_memory_bytes(device)
        rows = rows_within(free, meta_model(config), device.type, execution.precision, rows, seq_len, False)
        execution.micro_batch_size = rows or 1
    seconds = min(max((settings.pretrain.time or 0) * TIMING_SHARE, LEAST_SECONDS), MOST_SECONDS)
    while True:
        chosen = execution.model_dump(include={"micro_batch_size", "activation_checkpointing"}) | {"seq_len": seq_len}
        options, precision = settings.pretrain.model_copy(update=chosen), PrecisionConfig(device, execution.precision)
        try:
            ranks = parallel_devices(settings)
            return time_step(config, options, precision, seconds, execution.compiled, ranks).tokens_per_second
        except Exception as error:  # the run will meet the same fault, and take the same way out
            if not (fallback := execution.fallback(error)):
                raise
            execution = fallback[0]
        finally:
            if execution.compiled:  # or the next shape would be compiled for all sizes, and be slower
                torch.compiler.reset()
            release_memory(device)
