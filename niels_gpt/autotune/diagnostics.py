"""The checks of `doctor`. They write no file, and their findings hold no path or host name, so they can be posted."""

import os
import platform
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from niels_gpt.common.console import log
from niels_gpt.common.memory import free_memory_bytes, is_out_of_memory, release_memory
from niels_gpt.config.settings import StageSettings
from niels_gpt.data.examples import Example
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.decoder import Answer, Decoder
from niels_gpt.runtime.devices import decoding_fault, device_counts, gpu_fault
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT
from niels_gpt.runtime.request import Request
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.batch import MicroBatch, collate_padded, supports_varlen
from niels_gpt.training.callbacks.self_check import needs_explicit_mask
from niels_gpt.training.chat import collate_chats
from niels_gpt.training.measure import flops_per_token, peak_flops, time_step
from niels_gpt.training.model_setup import eager_mode
from niels_gpt.training.module_state import library_versions
from niels_gpt.training.precision import choose_precision, precisions_to_try

Record = dict[str, Any]

LEAST_MEMORY, LEAST_DISK = 2e9, 1e9  # what the quickstart needs, with room to spare
TIMED_SECONDS = 2.0
CLEARLY_FASTER = 1.2
# Near what each device ends up training, and with grouped heads, which not every fused kernel takes.
SMALL = {"n_layers": 4, "d_model": 256, "n_heads": 4, "n_kv_heads": 2, "d_ff": 704, "max_seq_len": 512}
SHAPES = {
    "mps": {"n_layers": 4, "d_model": 512, "n_heads": 8, "n_kv_heads": 4, "d_ff": 1408, "max_seq_len": 512},
    "cuda": {"n_layers": 8, "d_model": 1024, "n_heads": 8, "n_kv_heads": 4, "d_ff": 2816, "max_seq_len": 1024},
}
VOCABULARY = 4096
# The shape of SmolLM2-135M, on every device, so that they can be compared.
DECODED = ModelConfig(49152, n_layers=30, d_model=576, n_heads=9, n_kv_heads=3, d_ff=1536, max_seq_len=256, head_dim=64)


def diagnose() -> Record:
    busy, doctor = psutil.cpu_percent(0.5) / 100, _Doctor()
    with doctor.check("memory") as check:
        check["detail"] = _enough(free_memory_bytes(torch.device("cpu")), LEAST_MEMORY, "Close other programs.")
    with doctor.check("disk") as check:
        if not os.access(".", os.W_OK):
            raise UserError("This folder is read-only. Give `fit` a --run-dir elsewhere.")
        check["detail"] = _enough(shutil.disk_usage(".").free, LEAST_DISK, "Free some, or use another --run-dir.")
    gpus = [(kind, index) for kind, count in device_counts().items() if kind != "cpu" for index in range(count)]
    for kind, index in gpus or [("", 0)]:  # torch may see none of those that the machine has
        with doctor.check(f"{kind}:{index}" if kind else "GPU") as check:
            if fault := gpu_fault(index):
                raise UserError(fault)
            check["detail"] = doctor.examine(torch.device(kind, index)) if kind else "none was found"
    with doctor.check("cpu") as check:
        check["detail"] = doctor.examine(torch.device("cpu"))
    threads, cores = torch.get_num_threads(), psutil.cpu_count(logical=False) or 1
    notes = advice(doctor.devices, busy, cores if "OMP_NUM_THREADS" in os.environ and threads < cores else 0)
    return {"versions": _versions(), "devices": doctor.devices, "checks": doctor.checks, "advice": notes}


def _versions() -> dict[str, str | None]:
    return library_versions() | {"system": platform.platform(), "cuda": torch.version.cuda, "hip": torch.version.hip}


def _enough(free: int, least: float, cure: str) -> str:
    if free < least:
        raise UserError(f"Only {free / 1e9:.1f} GB are free. {cure}")
    return f"{free / 1e9:.1f} GB free"


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


class _Doctor:
    def __init__(self) -> None:
        self.checks, self.devices = list[Record](), list[Record]()

    @contextmanager
    def check(self, name: str) -> Iterator[Record]:
        """Whatever is raised is a finding, and the other checks go on."""
        log(f"Checking {name}")  # if a kernel ends the process, this line says which
        self.checks.append(check := {"name": name, "ok": True, "detail": ""})
        try:
            yield check
        except Exception as error:
            detail = "Out of memory. Close other programs." if is_out_of_memory(error) else _first_line(error)
            check.update(ok=False, detail=str(error) if isinstance(error, UserError) else detail)

    def examine(self, device: torch.device) -> str:
        """Of several GPUs, all are checked and the first is timed."""
        on_cpu = device.type == "cpu"
        auto = choose_precision(str(device), "auto")
        name = _cpu_name() if on_cpu else auto.device_name
        found: Record = {"device": str(device), "name": name, "free_memory_bytes": free_memory_bytes(device)}
        found |= {"precision": auto.precision, "training": [], "decoding": None}
        self.devices.append(found)
        config = ModelConfig.from_dict(SHAPES.get(device.type, SMALL) | {"vocab_size": VOCABULARY}, "The trial model")
        for name in dict.fromkeys([auto.precision, "fp32"]) if on_cpu else precisions_to_try(auto):
            precision, masked = PrecisionConfig(device, name), False
            with self.check(f"{device} {name} self-check") as check:
                masked = needs_explicit_mask(precision, config, config.max_seq_len)
                check["detail"] = "training is causal and gives FP32's gradients" + ", with an explicit mask" * masked
            if check["ok"] and not device.index:
                self._train(found, precision, config, masked, compiled=False)
                if device.type == "cuda" and name == auto.precision:
                    self._train(found, precision, config, masked, compiled=True)
        with self.check(f"{device} decoding") as check:
            if fault := decoding_fault(device, None):
                raise UserError(f"The self-check fails: {fault}. Upgrade torch, or use another --device.")
            found["decoding"] = speed = _time_decoding(device)
            check["detail"] = f"passes its self-check; {speed['tokens_per_second']:,.0f} tokens/s at 135M parameters"
        return f"`auto` trains in {auto.precision}: {auto.reason}"

    def _train(
        self, found: Record, precision: PrecisionConfig, config: ModelConfig, masked: bool, compiled: bool
    ) -> None:
        device, name = precision.device, f"{precision.device} {precision.precision}"
        rows = min(32, max(1, int(found["free_memory_bytes"] / 2e9))) if device.type == "cuda" else 4
        release_memory(device)
        with self.check(f"{name} {'compiled' if compiled else 'training'}") as check:
            try:
                step = time_step(config, StageSettings(batch_size=rows), precision, TIMED_SECONDS, compiled)
            except torch._dynamo.exc.TorchDynamoException as error:
                cure = "Compiling needs Triton and a C compiler. Without it, long runs are slower."
                raise UserError(f"{_first_line(error)}\n{cure}") from None
            speed, peak = step.tokens / step.passes, peak_flops(precision)
            mfu = speed * flops_per_token(config, config.vocab_size, config.max_seq_len) / peak
            step.model.explicit_mask, parameters = masked, sum(map(torch.numel, step.model.parameters()))
            kernels = _attention_kernels(step.model, precision, compiled)
            way = {"precision": precision.precision, "compiled": compiled, "attention": kernels}
            timing = {"parameters": parameters, "tokens_per_second": speed, "share_of_peak": mfu, "peak_flops": peak}
            found["training"].append(way | timing)
            check["detail"] = (
                f"{speed:,.0f} tokens/s at {parameters / 1e6:,.0f}M parameters, "
                f"{mfu:.0%} of the peak of {peak / 1e9:,.0f} GFLOP/s"
            )
        if check["ok"] and not compiled:
            with self.check(f"{name} attention") as check:
                check["detail"] = judge_kernels(device.type, **kernels)


def _cpu_name() -> str:
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"


class _KernelSpy(TorchDispatchMode):
    """Tells the attention kernel by the operators that run. Only the math kernel has that softmax."""

    kernel = "matrix products"

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        if found := re.search("(flash|efficient|cudnn)_attention|(varlen)|attention_math|_safe_softmax", str(operator)):
            self.kernel = found[1] or found[2] or "math"
        return operator(*args, **options or {})


def _attention_kernels(model: GPT, precision: PrecisionConfig, compiled: bool) -> dict[str, str]:
    """The kernel that runs for text, and for chats as `fit` collates them."""

    def kernel(batches: list[MicroBatch]) -> str:
        with precision.autocast(), eager_mode(compiled), (spy := _KernelSpy()):
            batches[0].to(precision.device).hidden_states(model)
        return spy.kernel

    length, pads = model.config.max_seq_len, compiled or not supports_varlen(model, precision)
    return {
        "plain": kernel(collate_padded([Example(np.zeros(length + 1, int))], length, 1, length)),
        "packed": kernel(collate_chats([Example(np.zeros(length // 3, int))] * 3, 1, length, 1, pads)),
    }


def judge_kernels(device_type: str, plain: str, packed: str) -> str:
    """Only CUDA is sure to have a fused kernel for training."""
    kernels = f"{plain} for text, {packed} for packed chats"
    if device_type == "cuda" and "math" in (plain, packed):
        raise UserError(f"{kernels}\nThe math kernel takes far more memory. Upgrade torch, or lower seq_len.")
    return kernels


def _time_decoding(device: torch.device) -> Record:
    with torch.random.fork_rng([]):
        decoder, times = Decoder(GPT(DECODED).to(device), None), list[float]()
    for _ in decoder.run([Answer(Request([0] * 16, DECODED.max_seq_len - 16, -1))]):
        times.append(time.perf_counter())
        if len(times) > 2 and times[-1] - times[1] > TIMED_SECONDS:  # after the prompt, and a step that warms up
            break
    return {"profile": decoder.profile, "tokens_per_second": (len(times) - 2) / (times[-1] - times[1])}


def advice(devices: list[Record], busy: float, withheld_cores: int) -> list[str]:
    """`busy` is the share of the CPU that other programs took. The first device is the one that `auto` takes."""
    notes = []
    for device in devices[:1]:
        speeds = {run["precision"]: run["tokens_per_second"] for run in device["training"] if not run["compiled"]}
        for precision, speed in speeds.items():
            if (gain := speed / speeds.get(device["precision"], speed)) > CLEARLY_FASTER:
                notes.append(f"Give --set precision={precision}, which is {gain:.1f} times as fast as `auto`'s choice.")
    if (gpus := sum(device["device"] != "cpu" for device in devices)) > 1:
        notes.append(f"Give --set devices={gpus} to train on all the GPUs.")
    if withheld_cores and not gpus:
        notes.append(f"Unset OMP_NUM_THREADS to train on all {withheld_cores} cores.")
    if busy > 0.25:
        notes.append(f"Other programs took {busy:.0%} of the CPU. Close them, for true timings and faster training.")
    return notes
