"""How fast this machine trains a model, and how many tokens a budget in time therefore allows."""

import time
from contextlib import suppress
from statistics import median
from typing import TYPE_CHECKING

import numpy as np
import torch

from niels_gpt.common.memory import default_micro_batch_size
from niels_gpt.common.storage import write_json
from niels_gpt.config.settings import Settings
from niels_gpt.data.examples import Example
from niels_gpt.data.packing import pack
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError, read_json_object
from niels_gpt.training.batches import MicroBatch
from niels_gpt.training.distributed import world_size
from niels_gpt.training.losses import NegativeSampler
from niels_gpt.training.precision import PrecisionConfig, stage_precision

if TYPE_CHECKING:
    from niels_gpt.training.modules import StageModule

MOST_TRIES, ENOUGH_SECONDS = 6, 0.25
COMPILED_SPEED_UP = 1.5  # a guess on the high side: a run that was given too little of a stream would repeat it
SKEW = 1.6  # fitted to books and WikiText; Zipf's law alone, which is 1, has 40% too many different tokens


def flops_per_token(config: ModelConfig, head_rows: float, context: float, frozen: bool = False) -> int:
    """Of the matrix products, forwards and backwards, with the causal half of attention and nothing recomputed."""
    queries = config.qkv_sizes[0]
    block = config.d_model * (sum(config.qkv_sizes) + queries + 3 * config.d_ff)
    weights = config.n_layers * block + config.d_model * head_rows
    return round((4 if frozen else 6) * weights + 6 * config.n_layers * queries * context)


def random_ids(vocab_size: int, rows: int, length: int) -> np.ndarray:
    """With about as many different tokens as text has, since a sampled softmax pays for each."""
    return (vocab_size ** np.random.default_rng(0).random((rows, length)) ** SKEW).astype(np.int64) - 1


def measure_tokens_per_second(module: "StageModule", precision: PrecisionConfig, rows: int, seq_len: int) -> float:
    """Time a few micro-batches forwards and backwards, after one to warm up. The weights are left as they were."""
    vocab_size = module.model.config.vocab_size
    packed = pack(list(map(Example, random_ids(vocab_size, rows, seq_len + 1))), seq_len)
    batch = MicroBatch.of(packed.inputs, packed.targets, None)
    if negatives := getattr(module.options, "sampled_softmax", None):
        batch.negatives = NegativeSampler(np.ones(vocab_size), negatives).draw(batch.targets, [0])
    batch, home, times = batch.to(precision.device), module.device, list[float]()
    module.to(precision.device).use_precision(precision)
    with torch.enable_grad(), torch.random.fork_rng([]):
        while len(times) < 2 or (len(times) < MOST_TRIES and sum(times[1:]) < ENOUGH_SECONDS):
            started = time.perf_counter()
            with precision.autocast():
                loss = module.compute_loss(batch)
            loss.backward()
            torch.get_device_module(precision.device).synchronize()
            times.append(time.perf_counter() - started)
    module.zero_grad()
    module.to(home)
    return packed.tokens / median(times[1:])


def expected_tokens(module: "StageModule", settings: Settings, rows: int, timed: float | None = None) -> float:
    """The speed is measured once for a run, so that `prepare` and `fit` agree on how much data to read.

    `timed` is the tokens a second of all devices, if the real step has been timed.
    """
    precision, options = stage_precision(settings, module.stage), settings.stage(module.stage)
    path, on_cpu = settings.run_dir / "speed.json", precision.device.type == "cpu"
    key = f"{precision.device_name}, {precision.precision}, {sum(map(torch.numel, module.parameters()))} parameters"
    if negatives := getattr(options, "sampled_softmax", None):
        key += f", {negatives} rows of the head"
    speeds: dict[str, float] = {}
    with suppress(UserError):  # what is missing or damaged is measured again
        speeds = {name: s for name, s in read_json_object(path).items() if isinstance(s, float) and 1e-3 < s < 1e12}
    devices = 1 if on_cpu else world_size(settings)  # CPU ranks share the cores
    factor = devices * (COMPILED_SPEED_UP if module.compiled else 1)
    if key not in speeds:
        # This pass is eager and has no way out if memory runs out, so it must not take all that a step may.
        rows = min(rows, default_micro_batch_size(precision.device, module.seq_len, module.model.config))
        rows, length = (1, min(module.seq_len, 512)) if on_cpu else (rows, module.seq_len)  # a GPU needs more work
        speeds[key] = timed / factor if timed else measure_tokens_per_second(module, precision, rows, length)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, speeds)
    return (options.time or 0) * speeds[key] * factor
