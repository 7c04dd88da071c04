"""Measuring the machine and one candidate, and estimating from that how many tokens a `fit` gets through."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

from niels_gpt.autotune.sweep.search import Candidate, Machine, Measurement
from niels_gpt.common.memory import free_memory_bytes, peak_memory_bytes, tune_allocator
from niels_gpt.common.storage import write_bytes
from niels_gpt.config.files import overridden
from niels_gpt.config.settings import Settings, model_config, sequence_length, validated
from niels_gpt.evaluation.log_probs import token_losses
from niels_gpt.formats.load import open_model
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.generation import greedy_ids
from niels_gpt.training.amp import DTYPES
from niels_gpt.training.callbacks.cadence import MIN_STEPS_BETWEEN_VALIDATIONS, VALIDATIONS
from niels_gpt.training.datamodule import MIN_VALIDATION_TOKENS, VALIDATION_SHARE
from niels_gpt.training.measure import flops_per_token, measured_peak_flops, now, random_ids, time_step
from niels_gpt.training.model_setup import eager_mode, with_shape
from niels_gpt.training.precision import choose_precision, precisions_to_try
from niels_gpt.training.speed import count_parameters
from niels_gpt.training.speedups.short_context import FULL_LENGTH_EVERY

STEP_OPTIONS = {"batch_size", "optimizer", "lora_rank", "sampled_softmax", "short_context"}
DISK_BYTES = 2**25
SAMPLED_TOKENS = 4
RESIDENT_ALLOWANCE = 10**8  # for what `fit` holds besides: its tokenizer, and library pages that a fork leaves out


class Workload:
    def __init__(self, settings: Settings, machine: Machine) -> None:
        config = open_model(settings.init).model.config if settings.init else model_config(settings)
        if config.transformers:
            raise UserError("sweep measures only the families that niels-gpt computes itself. Use fit --dry-run.")
        self.model, self.machine = replace(config, dropout=settings.model.dropout), machine
        self.settings = settings = with_shape(settings, self.model)
        self.parameters = count_parameters(self.model)
        self.seq_len = sequence_length(settings, "pretrain")
        self.step_tokens = settings.pretrain.batch_size * self.seq_len
        self.ranks = 1 if machine.device == "cpu" else settings.devices  # CPU ranks share the cores
        self.rows = math.ceil(settings.pretrain.batch_size / self.ranks)  # this device's share of the batch

    def identity(self) -> str:
        """All that a measurement depends on."""
        options = self.settings.pretrain.model_dump(include=STEP_OPTIONS)
        return repr((self.machine.identity, self.model, self.seq_len, self.rows, options, self.settings.self_check))

    def flops_per_token(self) -> int:
        options, head_rows = self.settings.pretrain, self.model.vocab_size
        if options.sampled_softmax:
            own = np.unique(random_ids(head_rows, options.batch_size, self.seq_len))
            head_rows = min(head_rows, options.sampled_softmax + len(own))
        short = options.short_context or self.seq_len
        context = short + (self.seq_len - short) / FULL_LENGTH_EVERY
        return flops_per_token(self.model, head_rows, context, frozen=bool(options.lora_rank))

    def estimated_tokens(self, measured: Measurement, seconds: float) -> int:
        """After all else that `fit` spends time on. Its tokenizer and caches are ready, and its text lasts."""
        options, machine, step = self.settings.pretrain, self.machine, measured.step_seconds
        affordable = max(seconds / step * self.step_tokens * VALIDATION_SHARE, MIN_VALIDATION_TOKENS)
        evaluating = (
            min(options.eval_tokens or math.inf, affordable) / self.ranks * measured.scoring_seconds_per_token
            + len(options.sample_prompts) * options.sample_tokens * measured.sampling_seconds_per_token
        )
        saving_best = measured.weight_bytes / machine.disk_bytes_per_second
        saving_last = saving_best + measured.optimizer_bytes / machine.disk_bytes_per_second
        evaluating_and_saving = evaluating + saving_best + saving_last

        # A run with a budget in time evaluates before its first step and after its last.
        left = seconds - machine.start_seconds - measured.warm_up_seconds - evaluating - evaluating_and_saving
        if options.eval_every:
            between_evaluations = options.eval_every * step
            step += evaluating_and_saving / options.eval_every
        else:
            between_evaluations = max(seconds / VALIDATIONS, MIN_STEPS_BETWEEN_VALIDATIONS * step)
            left -= min(VALIDATIONS - 1, max(left, 0) // between_evaluations) * evaluating_and_saving
        left -= seconds / between_evaluations * (between_evaluations // options.checkpoint_time) * saving_last
        if options.checkpoint_every:
            step += saving_last / options.checkpoint_every
        return int(max(1.0, left / step) * self.step_tokens)  # a stage takes at least one step


def measure_machine(device_setting: str, launched: float, folder: Path) -> Machine:
    """`launched` is the time at which this process was asked for."""
    start_seconds, auto = max(0.0, time.time() - launched), choose_precision(device_setting, "auto")
    device, free, precisions = auto.device, free_memory_bytes(auto.device), precisions_to_try(auto)
    disk_seconds = _timed(device, partial(write_bytes, folder / "disk-test", os.urandom(DISK_BYTES)))
    (folder / "disk-test").unlink()
    return Machine(
        device=device.type,  # type: ignore[arg-type]
        device_name=auto.device_name,
        threads=torch.get_num_threads(),
        torch_version=str(torch.__version__),
        precisions=precisions,  # type: ignore[arg-type]
        free_memory_bytes=free,
        start_seconds=start_seconds,
        peak_flops=max(measured_peak_flops(device, DTYPES[precision]) for precision in precisions),
        disk_bytes_per_second=DISK_BYTES / disk_seconds,
    )


def _timed(device: torch.device, function: Callable[[], object]) -> float:
    started = now(device)
    function()
    return now(device) - started


def measure_candidate(workload: Workload, candidate: Candidate, memory_cap: int, seconds: float) -> Measurement:
    """Time the steps, and then what else `fit` does: scoring held-out text and writing a sample."""
    settings = validated(overridden(workload.settings.model_dump(), candidate.settings()))
    precision = choose_precision(settings.device, settings.precision)
    device, options = precision.device, settings.pretrain.model_copy(update={"seq_len": workload.seq_len})
    tune_allocator(device)
    _cap_memory(device, memory_cap)
    step = time_step(workload.model, options, precision, seconds, candidate.compile, workload.ranks)

    model = step.model.eval()
    ids = torch.from_numpy(random_ids(model.config.vocab_size, candidate.micro_batch_size, workload.seq_len)).to(device)

    @precision.autocast()
    def score() -> None:
        token_losses(model, model.hidden_states(ids).flatten(0, 1), ids.flatten())

    with torch.no_grad(), eager_mode(candidate.compile):
        scoring = _timed(device, score)
        sampling = _timed(device, partial(greedy_ids, model, [0], SAMPLED_TOKENS, -1, precision.profile))
    peak = peak_memory_bytes(device) or psutil.Process().memory_info().peak_wset  # type: ignore[attr-defined, unused-ignore]
    peak += RESIDENT_ALLOWANCE if device.type == "cpu" else 0
    if peak > memory_cap:
        raise MemoryError("it went over the memory cap")
    return Measurement(
        step_seconds=step.passes + step.update,
        warm_up_seconds=step.warm_up,
        scoring_seconds_per_token=scoring / ids.numel(),
        sampling_seconds_per_token=sampling / SAMPLED_TOKENS,
        weight_bytes=sum(weight.nbytes for weight in model.parameters()),
        optimizer_bytes=step.optimizer_bytes,
        peak_memory_bytes=peak,
    )


def _cap_memory(device: torch.device, cap: int) -> None:
    """Make a GPU refuse more than `cap` bytes. On a CPU, the sweep watches the process instead."""
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.mem_get_info()[1]))
    elif device.type == "mps":
        torch.mps.set_per_process_memory_fraction(min(1.0, cap / torch.mps.recommended_max_memory()))
