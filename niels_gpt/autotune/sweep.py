"""The search of `sweep`. It times candidates, each in a process of its own, and stores what it has measured."""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import psutil
import torch
from pydantic import BaseModel, TypeAdapter, ValidationError, model_validator

from niels_gpt.autotune.isolation import Status, isolated
from niels_gpt.autotune.pretrain_rule import SHARE_IN_STEPS
from niels_gpt.common.console import log
from niels_gpt.common.memory import free_memory_bytes, peak_memory_bytes, tune_allocator
from niels_gpt.common.storage import write_json
from niels_gpt.config.settings import Count, Positive, Settings, model_config, sequence_length
from niels_gpt.formats.load import open_model
from niels_gpt.runs.run_config import RunConfig
from niels_gpt.runtime.errors import UserError, check_format_version, read_json_object
from niels_gpt.training.amp import DTYPES
from niels_gpt.training.measure import flops_per_token, measured_peak_flops, time_step
from niels_gpt.training.precision import choose_precision, precisions_to_try
from niels_gpt.training.speed import count_parameters
from niels_gpt.training.speedups.sampled_softmax import expected_rows
from niels_gpt.training.speedups.short_context import FULL_LENGTH_EVERY

FORMAT_VERSION = 1
STEP_OPTIONS = {"batch_size", "optimizer", "lora_rank", "sampled_softmax", "short_context"}
CLEARLY_SLOWER = 0.95  # of the best so far
DEFAULT_MEMORY_SHARE = 0.9  # of what is free
RESIDENT_ALLOWANCE = 10**8  # for what `fit` holds besides: its tokenizer, and library pages that a fork leaves out
MACHINE_TIMEOUT = 600
# Another precision is given up once it has taken this long, and this many times as long as the first did.
PATIENCE_SECONDS, PATIENCE = 10, 3


@dataclass(frozen=True)
class Candidate:
    """A way to compute a step. None of its choices is meant to change the update."""

    micro_batch_size: int
    precision: str
    compile: bool = False
    activation_checkpointing: bool = False

    def __str__(self) -> str:
        extras = [", compiled"] * self.compile + [", checkpointed"] * self.activation_checkpointing
        return f"micro-batch {self.micro_batch_size}, {self.precision}{''.join(extras)}"


def micro_batch_sizes(rows: int) -> list[int]:
    """For each number of micro-batches in a step, the least size that gives it. Those between only take more memory."""
    return sorted({-(-rows // count) for count in range(1, rows + 1)})


@dataclass
class Search:
    """The order in which candidates are tried. Each list holds the values of one choice, beginning with its default."""

    attempt: Callable[[Candidate], float | Status]  # a positive score, higher being better, or how it failed
    sizes: Sequence[int]  # ascending
    precisions: Sequence[str]
    checkpointing: Sequence[bool] = (False, True)
    compiling: Sequence[bool] = (False, True)
    outcomes: dict[Candidate, float | Status] = field(default_factory=dict)

    def run(self) -> None:
        """One choice at a time, each on top of the best so far. Compiling comes last, as each try of it is slow."""
        first = Candidate(self.sizes[0], self.precisions[0], self.compiling[0], self.checkpointing[0])
        limited = self._tune_size(first) != self.sizes[-1]
        for precision in self.precisions[1:]:
            self._vary(replace(self._best() or first, precision=precision), tune_size=False)
        for on in self.checkpointing[1:]:  # it gains only by making room for a larger micro-batch
            self._vary(replace(self._best() or first, activation_checkpointing=on), tune_size=limited)
        for on in self.compiling[1:]:
            if best := self._best():
                self._outcome(replace(best, compile=on))

    def _vary(self, candidate: Candidate, tune_size: bool) -> None:
        outcome = self._outcome(candidate)
        if outcome == "oom":  # another precision can need twice the memory
            self._outcome(self._halved(candidate))
        elif self._score(candidate) and (tune_size or self._best() == candidate):
            self._tune_size(candidate)

    def _tune_size(self, candidate: Candidate) -> int | None:
        """Find the largest size that works, which is returned, and halve it until that is clearly slower twice."""
        largest = self._largest_size(candidate)
        if largest is None:
            return None
        candidate, best, slower = replace(candidate, micro_batch_size=largest), 0.0, 0
        while slower < 2:
            score = self._score(candidate)
            slower = slower + 1 if score < CLEARLY_SLOWER * best else 0
            best = max(best, score)
            if candidate.micro_batch_size == self.sizes[0]:
                break
            candidate = self._halved(candidate)
        return largest

    def _largest_size(self, candidate: Candidate) -> int | None:
        works, fails = -1, len(self.sizes)
        while fails - works > 1:
            middle = (works + fails) // 2
            if self._score(replace(candidate, micro_batch_size=self.sizes[middle])):
                works = middle
            else:
                fails = middle
        return self.sizes[works] if works >= 0 else None

    def _halved(self, candidate: Candidate) -> Candidate:
        smaller = [size for size in self.sizes if 2 * size <= candidate.micro_batch_size]
        return replace(candidate, micro_batch_size=max(smaller, default=self.sizes[0]))

    def _outcome(self, candidate: Candidate) -> float | Status:
        if candidate not in self.outcomes:
            self.outcomes[candidate] = self.attempt(candidate)
        return self.outcomes[candidate]

    def _score(self, candidate: Candidate) -> float:
        outcome = self._outcome(candidate)
        return 0.0 if isinstance(outcome, str) else outcome

    def _best(self) -> Candidate | None:
        return max(filter(self._score, self.outcomes), key=self._score, default=None)


@dataclass
class Machine:
    device: str  # cpu, cuda or mps
    device_name: str
    threads: int
    torch_version: str
    precisions: list[str]  # those that are worth trying, beginning with that of `precision: auto`
    free_memory_bytes: int
    start_seconds: float  # for Python to import the trainer
    peak_flops: float  # of a matrix product, in the fastest precision


def measure_machine(device_setting: str, launched: float) -> Machine:
    """Describe the device. `launched` is the time at which this process was asked for."""
    start_seconds, auto = max(0.0, time.time() - launched), choose_precision(device_setting, "auto")
    precisions = precisions_to_try(auto)
    return Machine(
        device=auto.device.type,
        device_name=auto.device_name,
        threads=torch.get_num_threads(),
        torch_version=str(torch.__version__),
        precisions=precisions,
        free_memory_bytes=free_memory_bytes(auto.device),
        start_seconds=start_seconds,
        peak_flops=max(measured_peak_flops(auto.device, DTYPES[precision]) for precision in precisions),
    )


class Workload:
    """A config's pretraining step on this machine."""

    def __init__(self, settings: Settings, machine: Machine) -> None:
        config = open_model(settings.init).model.config if settings.init else model_config(settings)
        if config.transformers:
            raise UserError("sweep measures only the families that niels-gpt computes itself. Use fit --dry-run.")
        self.model, self.options = replace(config, dropout=settings.model.dropout), settings.pretrain
        self.device = machine.device
        self.seq_len = sequence_length(settings, "pretrain", config.max_seq_len)
        self.step_tokens = self.options.batch_size * self.seq_len
        self.ranks = 1 if machine.device == "cpu" else settings.devices  # CPU ranks share the cores
        self.rows = math.ceil(self.options.batch_size / self.ranks)  # this device's share of the batch

    def flops_per_token(self) -> int:
        options, head_rows = self.options, self.model.vocab_size
        if options.sampled_softmax:
            head_rows = min(head_rows, round(expected_rows(options.sampled_softmax, self.step_tokens)))
        short = options.short_context or self.seq_len
        context = short + (self.seq_len - short) / FULL_LENGTH_EVERY
        return flops_per_token(self.model, head_rows, context, frozen=bool(options.lora_rank))


class Measurement(BaseModel, allow_inf_nan=False):
    step_seconds: Positive
    warm_up_seconds: float  # what building, compiling and the first step take beyond a step's usual time
    peak_memory_bytes: Count


def measure_candidate(workload: Workload, candidate: Candidate, memory_cap: int, seconds: float) -> Measurement:
    """Time steps for about `seconds`. A GPU refuses more than `memory_cap` bytes, and `isolated` watches a CPU."""
    precision = choose_precision(workload.device, candidate.precision)
    tune_allocator(precision.device)
    if workload.device == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, memory_cap / torch.cuda.mem_get_info()[1]))
    elif workload.device == "mps":
        torch.mps.set_per_process_memory_fraction(min(1.0, memory_cap / torch.mps.recommended_max_memory()))
    changes = {
        "seq_len": workload.seq_len,
        "micro_batch_size": candidate.micro_batch_size,
        "activation_checkpointing": candidate.activation_checkpointing,
    }
    options = workload.options.model_copy(update=changes)
    step = time_step(workload.model, options, precision, seconds, candidate.compile, workload.ranks)
    peak = peak_memory_bytes(precision.device) or psutil.Process().memory_info().peak_wset  # type: ignore[attr-defined, unused-ignore]
    peak += RESIDENT_ALLOWANCE if workload.device == "cpu" else 0
    return Measurement(step_seconds=step.passes + step.update, warm_up_seconds=step.warm_up, peak_memory_bytes=peak)


class Trial(BaseModel):
    """How the process of one candidate ended."""

    status: Status
    seconds: float
    detail: str | None = None  # of a failure
    measurement: Measurement | None = None

    @model_validator(mode="after")
    def _measured_if_ok(self) -> Self:
        if (self.status == "ok") != (self.measurement is not None):
            raise ValueError("a trial has a measurement exactly if its status is ok")
        return self


def read_trials(path: Path) -> dict[str, Trial]:
    try:
        values = read_json_object(path)
        check_format_version(values.get("format_version"), FORMAT_VERSION, path)
        return TypeAdapter(dict[str, Trial]).validate_python(values.get("trials"))
    except (UserError, ValidationError) as error:
        problem = error if isinstance(error, UserError) else f"{path} is damaged."
        raise UserError(f"{problem}\n`sweep --restart` moves it aside and measures anew.") from None


class Sweep:
    """Measures configs on this machine. Trials are stored in the file at `path`, so that a sweep resumes."""

    def __init__(self, path: Path, device: str, memory: int | None, measure_seconds: float, timeout: float) -> None:
        self.path, self.logs = path, path.with_name("logs")
        self.measure_seconds, self.timeout = measure_seconds, timeout
        self.stored = read_trials(path) if path.exists() else {}  # by a hash of all that they depend on
        if self.stored:
            log(f"Reusing what applies of the {len(self.stored)} measurements in {path}")
        self.logs.mkdir(exist_ok=True)
        log_file = self.logs / "machine.txt"
        status, found = isolated(partial(measure_machine, device, time.time()), log_file, MACHINE_TIMEOUT)
        if status != "ok":
            where = f" (see {log_file})" if status == "error" else ""
            raise UserError(f"Could not measure the machine: {found.removeprefix('UserError: ')}{where}")
        self.machine: Machine = found
        free = self.machine.free_memory_bytes
        if memory and memory > free:
            log(f"Only {free / 1e9:.1f} GB of memory are free, so that is the cap.")
        self.memory_cap = min(memory or int(free * DEFAULT_MEMORY_SHARE), free)

    def search(self, name: str, run_config: RunConfig, budget: float) -> list[dict[str, Any]]:
        """Return a row for each candidate that was tried, with the tokens that it trains on in `budget` seconds."""
        settings, options = run_config.settings, run_config.settings.pretrain
        workload = Workload(settings, self.machine)
        parameters = count_parameters(workload.model)
        trials, rows = dict[Candidate, Trial](), list[dict[str, Any]]()

        def attempt(candidate: Candidate) -> float | Status:
            trials[candidate] = trial = self._trial(name, workload, candidate, self._timeout(candidate, trials))
            row = {"config": name, "parameters": parameters, "status": trial.status, **asdict(candidate)}
            rows.append(row | self._figures(workload, trial, budget))
            return rows[-1].get("estimated_tokens", trial.status)

        search = Search(attempt, micro_batch_sizes(workload.rows), self.machine.precisions)
        named = run_config.overridden  # What `--set` names is not varied.
        if "pretrain.micro_batch_size" in named and options.micro_batch_size:
            search.sizes = [min(options.micro_batch_size, workload.rows)]
        if "precision" in named and settings.precision != "auto":
            search.precisions = [settings.precision]
        if "pretrain.activation_checkpointing" in named:
            search.checkpointing = [options.activation_checkpointing]
        if "compile" in named and settings.compile != "auto":
            search.compiling = [settings.compile]
        search.run()
        return rows

    def _figures(self, workload: Workload, trial: Trial, budget: float) -> dict[str, Any]:
        measured = trial.measurement
        if measured is None:
            return {"detail": trial.detail}
        speed = workload.step_tokens / measured.step_seconds
        seconds_in_steps = (budget - self.machine.start_seconds - measured.warm_up_seconds) * SHARE_IN_STEPS
        return {
            "tokens_per_second": speed,
            "estimated_tokens": round(speed * max(seconds_in_steps, measured.step_seconds)),  # at least one step
            "peak_memory_bytes": measured.peak_memory_bytes,
            "share_of_peak": speed / workload.ranks * workload.flops_per_token() / self.machine.peak_flops,
            "devices": workload.ranks,
        }

    def _trial(self, name: str, workload: Workload, candidate: Candidate, timeout: float) -> Trial:
        """Return the candidate's trial. One that ran out of memory is tried again, since more may be free now."""
        machine = self.machine.device_name, self.machine.threads, self.machine.torch_version
        step = workload.model, workload.seq_len, workload.rows, workload.options.model_dump(include=STEP_OPTIONS)
        circumstances = machine, step, candidate, self.measure_seconds, self.timeout
        key = hashlib.sha256(repr(circumstances).encode()).hexdigest()[:16]
        if key not in self.stored or self.stored[key].status == "oom":
            self.stored[key] = self._measure(name, workload, candidate, timeout, self.logs / f"{key}.txt")
            trials = {key: trial.model_dump() for key, trial in self.stored.items()}
            write_json(self.path, {"format_version": FORMAT_VERSION, "trials": trials})
        trial = self.stored[key]
        if trial.measurement and trial.measurement.peak_memory_bytes > self.memory_cap:
            return Trial(status="oom", seconds=trial.seconds, detail="it went over the memory cap")
        return trial

    def _measure(self, name: str, workload: Workload, candidate: Candidate, timeout: float, log_file: Path) -> Trial:
        measure = partial(measure_candidate, workload, candidate, self.memory_cap, self.measure_seconds)
        started = time.monotonic()
        status, value = isolated(measure, log_file, timeout, self.memory_cap if workload.device == "cpu" else None)
        seconds = time.monotonic() - started
        if status != "ok":
            log(f"{name}, {candidate}: {status}: {value}" + (f" (see {log_file})" if status == "error" else ""))
            return Trial(status=status, seconds=seconds, detail=value)
        log(f"{name}, {candidate}: {workload.step_tokens / value.step_seconds:,.0f} tokens/s")
        return Trial(status=status, seconds=seconds, measurement=value)

    def _timeout(self, candidate: Candidate, earlier: dict[Candidate, Trial]) -> float:
        """Return the candidate's time limit. A precision that the hardware lacks can be a hundred times slower."""
        working = {other: trial.seconds for other, trial in earlier.items() if trial.status == "ok"}
        if candidate.compile or any(other.precision == candidate.precision for other in working):
            return self.timeout
        alike = [took for other, took in working.items() if other.micro_batch_size == candidate.micro_batch_size]
        return min([self.timeout, *(max(PATIENCE_SECONDS, PATIENCE * took) for took in alike)])
