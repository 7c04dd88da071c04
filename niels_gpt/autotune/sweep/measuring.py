"""Measuring the machine and one candidate. Each runs in a process of its own, so the sweep holds no GPU."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch

from niels_gpt.autotune.sweep.records import Candidate, Machine, Measurement
from niels_gpt.autotune.sweep.workload import Workload
from niels_gpt.common.memory import free_memory_bytes, peak_memory_bytes, tune_allocator
from niels_gpt.common.storage import write_bytes
from niels_gpt.config.files import overridden
from niels_gpt.config.validation import validated
from niels_gpt.evaluation.log_probs import token_losses
from niels_gpt.runtime.generation import greedy_ids
from niels_gpt.training.amp import DTYPES
from niels_gpt.training.flops import measured_peak_flops
from niels_gpt.training.measure import now, random_ids, time_step
from niels_gpt.training.model_setup import eager_mode
from niels_gpt.training.precision import choose_precision, precisions_to_try

DISK_BYTES = 2**25
SAMPLED_TOKENS = 4
RESIDENT_ALLOWANCE = 10**8  # for what `fit` holds besides: its tokenizer, and library pages that a fork leaves out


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
        token_losses(model.hidden_states(ids).flatten(0, 1), model.lm_head.weight, ids.flatten())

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
