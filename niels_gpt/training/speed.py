"""How many tokens a budget in time allows. That decides how far a stream is read, and how much is validated."""

import math
from contextlib import suppress
from dataclasses import replace

import torch

from niels_gpt.common.storage import write_json
from niels_gpt.config.settings import Settings, sequence_length
from niels_gpt.config.stages import STAGES
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.devices import find_device
from niels_gpt.runtime.errors import UserError, read_json_object
from niels_gpt.training.distributed import parallel_devices
from niels_gpt.training.measure import flops_per_token, meta_model, time_step
from niels_gpt.training.precision import stage_precision
from niels_gpt.training.speedups.sampled_softmax import expected_rows

COMPILE_FROM_SECONDS, COMPILE_FROM_STEPS = 600, 2000
COMPILED_SPEED_UP = 1.5  # a guess on the high side: a run that was given too little of a stream would repeat it
TRIAL_SECONDS, TRIAL_LENGTH, GPU_TRIAL_ROWS = 0.2, 256, 8
LARGEST_TRIAL = 30e6  # parameters. Of a larger model, one block is timed


def should_compile(settings: Settings, stage: str) -> bool:
    """`auto` compiles only for long runs on text, since the shapes of packed chats keep changing."""
    if settings.compile != "auto":
        return settings.compile
    options = settings.stage(stage)
    is_long = (options.time or math.inf) >= COMPILE_FROM_SECONDS and (options.steps or math.inf) >= COMPILE_FROM_STEPS
    return is_long and STAGES[stage].content == "text" and find_device(settings.device).type == "cuda"


def expected_tokens(settings: Settings, stage: str, config: ModelConfig, speed: float | None = None) -> float | None:
    """The tokens that the stage's time allows, or None without one. `speed` is in tokens a second, if it is known.

    The speed is stored in the run, so that `prepare` and `fit` agree on how much data to read.
    """
    if not (seconds := settings.stage(stage).time):
        return None
    precision, options, path = stage_precision(settings, stage), settings.stage(stage), settings.run_dir / "speed.json"
    key = f"{precision.device_name}, {precision.precision}, {count_parameters(config)} parameters"
    if negatives := getattr(options, "sampled_softmax", None):
        key += f", {negatives} rows of the head"
    speeds: dict[str, float] = {}
    with suppress(UserError):  # what is missing or damaged is measured again
        speeds = {name: s for name, s in read_json_object(path).items() if isinstance(s, float) and 1e-3 < s < 1e12}
    factor = parallel_devices(settings) * (COMPILED_SPEED_UP if should_compile(settings, stage) else 1)
    if key not in speeds:
        speeds[key] = speed / factor if speed else measure_tokens_per_second(settings, stage, config)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, speeds)
    return seconds * speeds[key] * factor


def measure_tokens_per_second(settings: Settings, stage: str, config: ModelConfig) -> float:
    """A quick estimate for one device, without compiling and without the optimizer's step."""
    options, length = settings.stage(stage), sequence_length(settings, stage, config.max_seq_len)
    if count_parameters(config) > LARGEST_TRIAL:
        negatives = getattr(options, "sampled_softmax", None)
        head_rows = min(config.vocab_size, expected_rows(negatives)) if negatives else config.vocab_size
        flops = flops_per_token(config, head_rows, length, frozen=bool(options.lora_rank))
        return block_flops_per_second(settings, stage, config) / flops
    return _trial_speed(settings, stage, config, seq_len=min(length, 2 * TRIAL_LENGTH))


def block_flops_per_second(settings: Settings, stage: str, config: ModelConfig) -> float:
    """The FLOP/s of one device in one block of that model. A whole open model would take seconds to time."""
    block = replace(config, n_layers=1, vocab_size=256, sliding_layers=None, max_seq_len=TRIAL_LENGTH, dropout=0.0)
    speed = _trial_speed(settings, stage, block, seq_len=TRIAL_LENGTH, lora_rank=None, sampled_softmax=None)
    return speed * flops_per_token(block, block.vocab_size, TRIAL_LENGTH)


def _trial_speed(settings: Settings, stage: str, config: ModelConfig, **changes: int | None) -> float:
    precision = stage_precision(settings, stage)
    rows = 1 if precision.device.type == "cpu" else GPU_TRIAL_ROWS  # a GPU needs more work to be busy
    small = {"batch_size": rows, "micro_batch_size": rows, "short_context": None, "optimizer": "adamw"}
    timing = time_step(config, settings.stage(stage).model_copy(update=small | changes), precision, TRIAL_SECONDS)
    return timing.tokens / timing.passes


def count_parameters(config: ModelConfig) -> int:
    return sum(map(torch.numel, meta_model(config).parameters()))
