"""What `auto` needs to know of the machine: its memory, and how fast it trains a model."""

from dataclasses import dataclass

import psutil
import torch

from niels_gpt.common.memory import free_memory_bytes, release_memory
from niels_gpt.config.settings import Settings
from niels_gpt.config.validation import model_config, sequence_length
from niels_gpt.runtime.precision import find_device
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.distributed import parallel_devices, world_size
from niels_gpt.training.execution import choose_execution, rows_within, usual_micro_batch_size
from niels_gpt.training.flops import published_peak_flops
from niels_gpt.training.measure import meta_model, time_step
from niels_gpt.training.precision import choose_precision

GUESSED_FLOPS = {"cpu": 4e10, "mps": 1.5e12, "cuda": 2e13}  # of a thread or a device, until it is measured
GUESSED_MFU = 0.35
TIMING_SHARE, LEAST_SECONDS, MOST_SECONDS = 0.005, 0.2, 5  # of the budget, for one timing


@dataclass(frozen=True)
class Machine:
    name: str
    kind: str  # cpu, cuda or mps
    flops: float  # of one device, in whole steps
    memory_bytes: int  # of one
    devices: int = 1

    @property
    def total_flops(self) -> float:
        return self.flops * (1 if self.kind == "cpu" else self.devices)  # CPU ranks share the cores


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
    config, seq_len, device = (
        model_config(settings),
        sequence_length(settings, "pretrain"),
        find_device(settings.device),
    )
    execution = choose_execution(settings, "pretrain")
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
