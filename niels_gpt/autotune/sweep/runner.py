"""A sweep from start to end: the machine, each config's candidates, and the ranking."""

import hashlib
import time
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from niels_gpt.autotune.sweep.isolation import isolated
from niels_gpt.autotune.sweep.measure import Workload, measure_candidate, measure_machine
from niels_gpt.autotune.sweep.output import write_config
from niels_gpt.autotune.sweep.search import Candidate, Machine, Search, Status, Store, Trial, micro_batch_sizes
from niels_gpt.common.clock import keeping_awake
from niels_gpt.common.console import log
from niels_gpt.common.storage import locked, move_aside, write_json
from niels_gpt.runs.run_config import RunConfig
from niels_gpt.runtime.errors import UserError

DEFAULT_SECONDS = 8 * 3600.0
DEFAULT_MEMORY_SHARE = 0.9  # of what is free
MUCH_MORE_MEMORY = 1.25
MACHINE_SECONDS = 600
CONFIRMING, CONFIRMED_AT_MOST = 4, 3  # a second measurement takes that many times as long; candidates that get one
# Another precision is given up once it has taken this long, and this many times as long as the first did.
PATIENCE_SECONDS, PATIENCE = 10, 3
CURES = {
    "oom": "Give more --memory, a smaller model or a lower pretrain.seq_len.",
    "timeout": "Give a larger --timeout.",
    "error": "The logs in the sweep's folder say why; once that is mended, give --restart.",
}


class Sweep:
    """What its configs share."""

    def __init__(self, folder: Path, budget: float | None, measure_seconds: float, timeout: float) -> None:
        self.folder, self.path = folder, folder / "measurements.json"
        self.budget, self.seconds = budget, budget or DEFAULT_SECONDS  # the second is what the estimate is for
        self.measure_seconds, self.timeout = measure_seconds, timeout

    def run(self, run_configs: dict[str, RunConfig], memory: int | None, out: Path, restart: bool) -> dict[str, Any]:
        """The results, as `--json` prints them. `run_configs` are by the config's name."""
        with locked(self.folder, "sweep", wait=False), keeping_awake():
            if restart and self.path.exists():
                log(f"Moved the earlier measurements to {move_aside(self.path)}")
            self.store = Store.read(self.path) if self.path.exists() else Store()
            if self.store.trials:
                log(f"Reusing what applies of the {len(self.store.trials)} measurements in {self.path}")
            (self.folder / "logs").mkdir(exist_ok=True)
            machine = self._machine({run_config.settings.device for run_config in run_configs.values()})
            free = machine.free_memory_bytes
            if memory and memory > free:
                log(f"Only {free / 1e9:.1f} GB of memory are free, so that is the cap.")
            self.memory_cap = min(memory or int(free * DEFAULT_MEMORY_SHARE), free)

            benches = [Bench(self, name, each, Workload(each.settings, machine)) for name, each in run_configs.items()]
            ranking = [(bench.row(candidate), bench, candidate) for bench in benches for candidate in bench.search()]
            ranking.sort(key=lambda entry: [-entry[0].get(key, 0) for key in ("estimated_tokens", "tokens_per_second")])
            best, bench, candidate = ranking[0]
            if works := best["status"] == "ok":
                self._write(out, bench.run_config, candidate)
        return {
            "machine": machine.model_dump(),
            "seconds": self.seconds,
            "memory_cap_bytes": self.memory_cap,
            "out": str(out) if works else None,
            "candidates": [row for row, _, _ in ranking],
        }

    def _machine(self, devices: set[str]) -> Machine:
        """The first sitting's, so that a resume has the same memory cap, unless much memory was freed."""
        if len(devices) > 1:
            raise UserError("These configs name different devices. Sweep each by itself, or give --set device=auto.")
        measure = partial(measure_machine, devices.pop(), time.time(), self.folder)
        status, found = isolated(measure, log_file := self.folder / "logs/machine.txt", MACHINE_SECONDS)
        if status != "ok":
            where = f" (see {log_file})" * (status == "error")
            raise UserError(f"Could not measure the machine: {found.removeprefix('UserError: ')}{where}")
        known = self.store.machines.get(found.identity)
        if not known or found.free_memory_bytes > known.free_memory_bytes * MUCH_MORE_MEMORY:
            self.store.machines[found.identity] = found
        return self.store.machines[found.identity]

    def _write(self, out: Path, run_config: RunConfig, candidate: Candidate) -> None:
        """Without `--time`, the config keeps its own budget."""
        budget = {"pretrain.time": self.budget, "pretrain.steps": None, "pretrain.epochs": None} if self.budget else {}
        write_config(out, run_config.settings, candidate.settings() | budget)
        if candidate.compile and not budget:
            log("The config compiles, which may not pay in a run of minutes. Give --time to rank for a shorter run.")


def explain_failure(results: dict[str, Any]) -> str:
    cures = dict.fromkeys(CURES[row["status"]] for row in results["candidates"])
    return " ".join(["No candidate worked, so no config was written.", *cures])


@dataclass
class Bench:
    """The candidates of one config: measuring each at most once, and what follows from the measurements."""

    sweep: Sweep
    name: str
    run_config: RunConfig
    workload: Workload
    trials: dict[Candidate, Trial] = field(default_factory=dict)

    def search(self) -> list[Candidate]:
        """The candidates that were tried. What `--set` names is not varied."""
        settings, rows, named = self.run_config.settings, self.workload.rows, self.run_config.overridden
        options, precisions = settings.pretrain, self.workload.machine.precisions
        size = "pretrain.micro_batch_size" in named and options.micro_batch_size
        Search(
            self._attempt,
            [min(size, rows)] if size else micro_batch_sizes(rows),
            [settings.precision] if "precision" in named and settings.precision != "auto" else precisions,
            [options.activation_checkpointing] if "pretrain.activation_checkpointing" in named else [False, True],
            [settings.compile] if "compile" in named and settings.compile != "auto" else [False, True],
        ).run()
        # The best of many short measurements was also lucky, so the fastest is measured again, for longer.
        for _ in range(CONFIRMED_AT_MOST):
            fastest = max(self.trials, key=self._estimate)
            if self._estimate(fastest) and not self.trials[fastest].confirmed:
                self._attempt(fastest, again=True)
        return list(self.trials)

    def row(self, candidate: Candidate) -> dict[str, Any]:
        trial, workload = self.trials[candidate], self.workload
        row = {"config": self.name, "parameters": workload.parameters, "status": trial.status, **asdict(candidate)}
        if (measured := trial.measurement) is None:
            return row | {"detail": trial.detail}
        speed = workload.step_tokens / measured.step_seconds
        return row | {
            "tokens_per_second": speed,
            "estimated_tokens": self._estimate(candidate),
            "peak_memory_bytes": measured.peak_memory_bytes,
            "share_of_peak": speed / workload.ranks * workload.flops_per_token() / workload.machine.peak_flops,
            "devices": workload.ranks,
            "confirmed": trial.confirmed,
        }

    def _estimate(self, candidate: Candidate) -> int:
        measured = self.trials[candidate].measurement
        return self.workload.estimated_tokens(measured, self.sweep.seconds) if measured else 0

    def _attempt(self, candidate: Candidate, again: bool = False) -> float | Status:
        sweep, stored = self.sweep, self.sweep.store.trials
        circumstances = self.workload.identity(), candidate, sweep.memory_cap, sweep.measure_seconds, sweep.timeout
        key = hashlib.sha256(repr(circumstances).encode()).hexdigest()[:16] + "-again" * again
        if key not in stored:
            stored[key] = self._measure(candidate, again, sweep.folder / f"logs/{key}.txt")
            write_json(sweep.path, sweep.store.model_dump())
        self.trials[candidate] = stored[key]
        return self._estimate(candidate) or stored[key].status

    def _measure(self, candidate: Candidate, again: bool, log_file: Path) -> Trial:
        sweep, workload, started = self.sweep, self.workload, time.monotonic()
        seconds = sweep.measure_seconds * (CONFIRMING if again else 1)
        status, value = isolated(
            partial(measure_candidate, workload, candidate, sweep.memory_cap, seconds),
            log_file,
            sweep.timeout + seconds if again else self._timeout(candidate),
            sweep.memory_cap if workload.machine.device == "cpu" else None,
        )
        if status == "ok":
            found, outcome = {"measurement": value}, f"{workload.step_tokens / value.step_seconds:,.0f} tokens/s"
        else:
            found, outcome = {"detail": value}, f"{status}: {value}" + f" (see {log_file})" * (status == "error")
        log(f"{self.name}, {candidate}{', again' * again}: {outcome}")
        return Trial(status=status, seconds=time.monotonic() - started, confirmed=again, **found)

    def _timeout(self, candidate: Candidate) -> float:
        """A precision that the hardware lacks can be a hundred times slower."""
        working = {other: trial.seconds for other, trial in self.trials.items() if trial.status == "ok"}
        if candidate.compile or any(other.precision == candidate.precision for other in working):
            return self.sweep.timeout
        alike = [took for other, took in working.items() if other.micro_batch_size == candidate.micro_batch_size]
        return min([self.sweep.timeout, *(max(PATIENCE_SECONDS, PATIENCE * took) for took in alike)])
