"""What a training step costs: the one timer, the one estimate of memory, and the count of FLOPs."""

import math
import re
import time
from dataclasses import dataclass
from functools import cache
from statistics import mean

import numpy as np
import torch

from niels_gpt.config.settings import StageSettings
from niels_gpt.data.examples import Example
from niels_gpt.evaluation.log_probs import chunk_rows
from niels_gpt.runs.provenance import Provenance
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.model import GPT
from niels_gpt.training.amp import DTYPES, PrecisionConfig
from niels_gpt.training.batch import MicroBatch, collate_padded, with_negatives
from niels_gpt.training.lora import add_adapters, split_weight
from niels_gpt.training.losses import next_token_loss
from niels_gpt.training.model_setup import new_model, prepare_for_device
from niels_gpt.training.optim import build_optimizer, clip_gradients, default_recipe
from niels_gpt.training.speedups.bf16_residual import residual_dtype
from niels_gpt.training.speedups.cpu_kernels import use_cpu_kernels
from niels_gpt.training.speedups.sampled_softmax import NegativeSampler
from niels_gpt.training.speedups.short_context import FULL_LENGTH_EVERY, shortened

SKEW = 1.6  # fitted to books and WikiText; Zipf's law alone, which is 1, has 40% too many different tokens
CPU_MICRO_BATCH_TOKENS, CUDA_MICRO_BATCH_TOKENS = 2048, 32_768
WORKSPACE_BYTES = 2**29  # for kernels, and for what the allocator cannot reuse
PRODUCT_SECONDS = 0.01  # matrices grow until their product takes this long; the next would take eight times as long

# TFLOP/s in half precision (dense, summed in FP32) and in FP32 (without TF32), as NVIDIA publishes them. The first
# match counts. Lightning's table is no substitute: it mixes in figures for sparse products and without tensor cores.
PUBLISHED = {
    "B200": (2250, 75),
    "H[12]00 NVL": (835, 60),
    "H100 PCIe": (756, 51),
    "H[12]00": (989, 67),
    "A100": (312, 19.5),
    "A10": (125, 31.2),
    "A40": (149.7, 37.4),
    "L40S": (362, 91.6),
    "L4": (121, 30.3),
    "T4": (65, 8.1),
    "V100-SXM2": (125, 15.7),
    "RTX 5090$": (209.5, 104.8),
    "RTX 4090$": (165.2, 82.6),
    "RTX 3090$": (71, 35.6),
}


@dataclass
class StepTime:
    passes: float  # seconds of the forward and backward passes of a step
    update: float  # seconds of the optimizer's step
    warm_up: float  # what building the model, compiling and the first step took beyond that
    tokens: int  # of a step
    model: GPT  # the random model that was trained

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / (self.passes + self.update)


@torch.random.fork_rng([])
@torch.inference_mode(False)
@torch.enable_grad()
def time_step(
    config: ModelConfig,
    options: StageSettings,
    precision: PrecisionConfig,
    seconds: float,
    compiled: bool = False,
    ranks: int = 1,
) -> StepTime:
    """Train a random model on random tokens for about `seconds`, as one of `ranks` would under these `options`.

    Only two micro-batches of a step are computed, since more would only take longer.
    """
    started, seq_len = now(precision.device), options.seq_len or config.max_seq_len
    model = _trial_model(config, options, precision, compiled)
    nothing: Provenance = {"base": None, "stages": [], "untrained_ids": []}
    recipe = default_recipe(options, config, nothing).overridden_by(options.model_copy(update={"lr": 1e-4}), nothing)
    optimizer = build_optimizer(model, model, recipe, precision, compiled)

    ids = random_ids(config.vocab_size, options.batch_size, seq_len + 1)
    examples, rows = list(map(Example, ids)), math.ceil(options.batch_size / ranks)
    size = min(options.micro_batch_size or rows, rows)
    timed_rows = min(rows, 2 * size)
    steps = _trial_steps(examples, timed_rows, size * seq_len, options, config.vocab_size)
    cycle = len(steps)  # the steps differ, so they count in whole cycles

    passes, updates = list[float](), list[float]()
    while len(passes) % cycle or len(passes) <= cycle or sum(passes[cycle:] + updates[cycle:]) < seconds:
        step_started = now(precision.device)
        for batch in steps[len(passes) % cycle]:
            with precision.autocast():
                loss = next_token_loss(model, batch.to(precision.device), compiled and precision.memory_bound)
            (loss / ids.size).backward()
        passes.append(now(precision.device) - step_started)
        clip_gradients(optimizer, options.grad_clip, by_value=False, scaler=None)
        optimizer.step()
        optimizer.zero_grad()
        updates.append(now(precision.device) - step_started - passes[-1])
    if not loss.isfinite():
        raise FloatingPointError("the loss is not finite")

    one_pass, update = mean(passes[cycle:]), mean(updates[cycle:])  # the first cycle only warms up
    warm_up = max(0.0, now(precision.device) - started - (one_pass + update) * len(passes))
    return StepTime(one_pass * rows / timed_rows, update, warm_up, rows * seq_len, model)


def _trial_steps(
    examples: list[Example], rows: int, micro_batch_tokens: int, options: StageSettings, vocab_size: int
) -> list[list[MicroBatch]]:
    """The micro-batches of the first `rows` examples, for each step until the speed-ups repeat themselves."""
    short_context, steps = getattr(options, "short_context", None), []
    for step in range(FULL_LENGTH_EVERY if short_context else 1):
        sequences = shortened(examples[:rows], short_context, step)
        steps.append(collate_padded(sequences, micro_batch_tokens, 2, len(examples[0].ids) - 1))
    if size := getattr(options, "sampled_softmax", None):
        sampler = NegativeSampler(np.concatenate([ids for ids, _ in examples]), vocab_size, size)
        return [with_negatives(batches, sampler, examples, seed=[0]) for batches in steps]
    return steps


def _trial_model(config: ModelConfig, options: StageSettings, precision: PrecisionConfig, compiled: bool) -> GPT:
    model = new_model(config)
    if options.lora_rank:
        add_adapters(model.bfloat16().float(), options.lora_rank, [])  # open models come in BF16
    model.activation_checkpointing, model.residual_dtype = options.activation_checkpointing, residual_dtype(precision)
    prepare_for_device(model, precision, compiled)
    use_cpu_kernels(model, precision, options.seq_len or config.max_seq_len, compiled)
    return model.to(precision.device)


def random_ids(vocab_size: int, rows: int, length: int) -> np.ndarray:
    """Ids with about as many different tokens as text has, since a sampled softmax pays for each."""
    return (vocab_size ** np.random.default_rng(0).random((rows, length)) ** SKEW).astype(np.int64) - 1


def now(device: torch.device) -> float:
    """The clock, once the device has done what it was given."""
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def meta_model(config: ModelConfig) -> GPT:
    """A model whose weights have shapes but take no memory."""
    with torch.device("meta"):
        return GPT(config)


def usual_micro_batch_size(device: str, seq_len: int, config: ModelConfig) -> int:
    """The number of sequences at which a device is fastest, whatever its memory."""
    if device == "cuda":
        return max(1, CUDA_MICRO_BATCH_TOKENS // seq_len)
    channels, tokens = config.n_layers * config.d_model, CPU_MICRO_BATCH_TOKENS
    if device == "cpu" and channels <= 1024:  # each micro-batch fills the embeddings' gradients, which outweigh these
        tokens *= 2
    return max(1, tokens // max(1, channels // 8192) // seq_len)


def peak_bytes(model: GPT, device: str, precision: str, rows: int, seq_len: int, checkpointing: bool) -> int:
    """The most memory that a step takes, with `rows` wholly supervised sequences in a micro-batch.

    `device` is a type, such as "cuda". The model may be on the meta device.
    """
    config, tokens, size = model.config, rows * seq_len, 4 if precision == "fp32" else 2
    weights = list(model.parameters())
    held = sum(weight.nbytes + 12 * weight.numel() * weight.requires_grad for weight in weights)  # gradient, moments
    rounded = (weight for weight in weights if weight.itemsize > size and (weight.requires_grad or not checkpointing))
    held += size * sum(map(torch.numel, rounded))  # autocast's copies

    # What a block keeps of a token for the backward pass: the norms in FP32, and the inputs of all products.
    block = 16 * config.d_model + size * (3 * config.d_model + 6 * config.qkv_sizes[0] + 4 * config.d_ff)
    scores = 4 * config.n_heads * seq_len if device == "mps" else 0  # with gradients, it has no fused attention
    kept = config.n_layers * (4 * config.d_model if checkpointing else block + scores)
    passing = block * (1 + checkpointing) + scores * (2 + checkpointing)  # in the block whose turn it is
    logits = 8 * config.vocab_size * min(tokens, chunk_rows(device, config.vocab_size))
    head = split_weight(model.lm_head)[0]
    held += 8 * head.numel() * head.requires_grad  # a micro-batch's gradient, before and after it is scaled
    return WORKSPACE_BYTES + held + tokens * kept + max(tokens * passing, logits)


def flops_per_token(config: ModelConfig, head_rows: float, context: float, frozen: bool = False) -> int:
    """The FLOPs of the matrix products, forwards and backwards, with the causal half of attention."""
    queries = config.qkv_sizes[0]
    block = config.d_model * (sum(config.qkv_sizes) + queries + 3 * config.d_ff)
    weights = config.n_layers * block + config.d_model * head_rows
    return round((4 if frozen else 6) * weights + 6 * config.n_layers * queries * context)


def published_peak_flops(device_name: str, precision: str) -> float | None:
    """NVIDIA's figure, or None for a device that is not in the table or is only a slice of one."""
    for pattern, (half, full) in PUBLISHED.items():
        if re.search(rf"\b{pattern}\b", device_name) and "MIG" not in device_name:
            return 1e12 * (full if precision == "fp32" else half)
    return None


def peak_flops(precision: PrecisionConfig) -> float:
    """The peak FLOP/s of one device in that precision."""
    published = published_peak_flops(precision.device_name, precision.precision)
    return published or measured_peak_flops(precision.device, DTYPES[precision.precision])


@cache
def measured_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best that a square product reaches. It takes a fraction of a second, and draws no random numbers."""
    peak = 0.0
    for size in (2**power for power in range(7, 13)):
        matrix = torch.arange(size**2, device=device, dtype=torch.float32).sin().view(size, size).to(dtype)
        product, times = torch.empty_like(matrix), []
        for _ in range(4):
            started = now(device)
            torch.mm(matrix, matrix.T, out=product)
            times.append(now(device) - started)
        peak = max(peak, 2 * size**3 / min(times))
        if min(times) > PRODUCT_SECONDS:
            break
    return peak
