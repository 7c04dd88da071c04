"""The candidates of a sweep, the order in which they are tried, and the records of what was measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, ValidationError, model_validator

from niels_gpt.config.settings import Count, Positive, Section
from niels_gpt.runtime.errors import UserError, check_format_version, read_json_object

FORMAT_VERSION = 1
Status = Literal["ok", "oom", "timeout", "error"]
CLEARLY_SLOWER = 0.95  # of the best so far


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

    def settings(self) -> dict[str, Any]:
        return {
            "precision": self.precision,
            "compile": self.compile,
            "pretrain.micro_batch_size": self.micro_batch_size,
            "pretrain.activation_checkpointing": self.activation_checkpointing,
        }


class Measurement(Section):
    step_seconds: Positive
    warm_up_seconds: NonNegativeFloat  # what building, compiling and the first step take beyond a step's usual time
    scoring_seconds_per_token: NonNegativeFloat
    sampling_seconds_per_token: NonNegativeFloat
    weight_bytes: Count
    optimizer_bytes: Count
    peak_memory_bytes: Count


class Trial(Section):
    status: Status
    seconds: NonNegativeFloat  # that its process took
    detail: str | None = None  # of a failure
    measurement: Measurement | None = None
    confirmed: bool = False  # by a second, longer measurement

    @model_validator(mode="after")
    def _measured_if_ok(self) -> Self:
        if (self.status == "ok") != (self.measurement is not None):
            raise ValueError("a trial has a measurement exactly if its status is ok")
        return self


class Machine(Section):
    device: Literal["cpu", "cuda", "mps"]
    device_name: str
    threads: Count
    torch_version: str
    precisions: list[Literal["fp32", "bf16", "fp16"]]  # worth trying; the first is that of `precision: auto`
    free_memory_bytes: Count
    start_seconds: NonNegativeFloat  # for Python to import the trainer
    peak_flops: Positive  # of a matrix product, in the fastest precision
    disk_bytes_per_second: Positive

    @property
    def identity(self) -> str:
        return f"{self.device_name}, {self.threads} threads, torch {self.torch_version}"


class Store(Section):
    format_version: int = FORMAT_VERSION
    machines: dict[str, Machine] = Field(default_factory=dict)  # by identity
    trials: dict[str, Trial] = Field(default_factory=dict)  # by a hash of all that their result depends on

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            values = read_json_object(path)
            check_format_version(values.get("format_version"), FORMAT_VERSION, path)
            return cls.model_validate(values)
        except (UserError, ValidationError) as error:
            problem = error if isinstance(error, UserError) else f"{path} is damaged."
            raise UserError(f"{problem}\n`sweep --restart` moves it aside and measures anew.") from None


def micro_batch_sizes(rows: int) -> list[int]:
    """For each number of micro-batches in a step, the least size that gives it. Those between only take more memory."""
    return sorted({-(-rows // count) for count in range(1, rows + 1)})


@dataclass
class Search:
    """Each list holds the values that may be tried, and begins with the one to start from."""

    attempt: Callable[[Candidate], float | Status]  # a positive score, higher being better, or how it failed
    sizes: Sequence[int]  # ascending
    precisions: Sequence[str]
    checkpointing: Sequence[bool]
    compiling: Sequence[bool]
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
