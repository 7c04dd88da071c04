"""What the rule needs to know: how fast the machine trains, and how much text there is."""

import math
from collections.abc import Generator
from contextlib import closing
from statistics import mean, median

import psutil
import torch

from niels_gpt.autotune.rule import Machine
from niels_gpt.common.memory import default_micro_batch_size, is_out_of_memory, release_memory, tune_allocator
from niels_gpt.config.settings import Settings
from niels_gpt.config.validation import model_config, sequence_length
from niels_gpt.data.reading import active_sources
from niels_gpt.data.sources import BYTES_PER_TOKEN, published_bytes, read_source
from niels_gpt.data.sources.kinds import KINDS, kind_of
from niels_gpt.data.sources.records import Dropped
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.model import Block, rope_at, rope_frequencies
from niels_gpt.training.distributed import world_size
from niels_gpt.training.peak import published_peak_flops
from niels_gpt.training.planning import compiles
from niels_gpt.training.precision import choose_precision
from niels_gpt.training.speed import flops_per_token
from niels_gpt.training.timing import StepTimer, now, train_on_random_tokens

GUESSED_FLOPS = {"cpu": 4e10, "mps": 1.5e12, "cuda": 2e13}  # of a thread or a device, until it is measured
GUESSED_SHARE_OF_PEAK = 0.35
BLOCK_TOKENS = 256
TIMING_SHARE, TIMING_SECONDS = 0.005, (0.2, 5)  # of the budget; at least and at most


def guessed_machine(settings: Settings) -> Machine:
    precision = choose_precision(settings.device, settings.precision)
    kind, devices = precision.device.type, world_size(settings)
    peak = published_peak_flops(precision.device_name, precision.precision)
    each = peak * GUESSED_SHARE_OF_PEAK if peak else GUESSED_FLOPS.get(kind, GUESSED_FLOPS["cpu"])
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
    options, device = settings.pretrain, choose_precision(settings.device, settings.precision).device
    seq_len = sequence_length(settings, "pretrain")
    own = math.ceil(options.batch_size / (1 if device.type == "cpu" else world_size(settings)))
    size = options.micro_batch_size or default_micro_batch_size(device, seq_len, model_config(settings))
    compiled, (least, most) = compiles(settings, "pretrain"), TIMING_SECONDS
    while True:
        timer, rows = StepTimer(min(max((options.time or 0) * TIMING_SHARE, least), most)), min(own, 2 * size)
        tried = settings.with_stage("pretrain", micro_batch_size=size)
        try:
            train_on_random_tokens(
                tried.model_copy(update={"compile": compiled, "self_check": "never"}), timer, rows=rows
            )
            return own * seq_len / (mean(timer.passes) * own / rows + mean(timer.updates))
        except Exception as error:  # the run will meet the same fault, and take the same way out
            if is_out_of_memory(error) and size > 1:
                size //= 2
            elif compiled and isinstance(error, torch._dynamo.exc.TorchDynamoException):
                compiled = False
            else:
                raise
        finally:
            if compiled:  # or the next shape would be compiled for all sizes, and slower
                torch.compiler.reset()
            release_memory(device)


def measure_block(settings: Settings, config: ModelConfig) -> float:
    """The FLOP/s of all devices in one block of that model. A whole open model would take seconds to time."""
    precision = choose_precision(settings.device, settings.precision)
    device, times = precision.device, list[float]()
    tune_allocator(device)
    shape = (1 if device.type == "cpu" else 8, BLOCK_TOKENS, config.d_model)
    with torch.random.fork_rng([]), torch.enable_grad():
        block, x = Block(config, 0).to(device), torch.randn(shape).to(device).requires_grad_()
        rope = rope_at(torch.arange(BLOCK_TOKENS, device=device), rope_frequencies(config).to(device))
        while len(times) < 3 or (sum(times[1:]) < TIMING_SECONDS[0] and len(times) < 20):
            started = now(device)
            with precision.autocast():
                loss = block(x, rope, None, None).sum()
            loss.backward()
            times.append(now(device) - started)
    flops = flops_per_token(config, 0, BLOCK_TOKENS) / config.n_layers * shape[0] * BLOCK_TOKENS / median(times[1:])
    return flops * (1 if device.type == "cpu" else world_size(settings))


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
