"""Running a stage on its devices, and again from the last checkpoint after a fault that has a remedy.

`devices=N` starts this module in N processes, under torch's elastic launcher. Lightning's own launcher would run the
user's script again in every rank.
"""

import gc
import logging
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle  # it also takes the callbacks and modules that a script or a notebook defines
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging

from niels_gpt.common.cli import Interrupted, stop_signals
from niels_gpt.common.clock import clock
from niels_gpt.common.console import log
from niels_gpt.common.memory import release_memory
from niels_gpt.common.storage import write_json
from niels_gpt.config.settings import Settings
from niels_gpt.runtime.devices import find_device
from niels_gpt.runtime.errors import UserError
from niels_gpt.training.distributed import Mailbox, Place, RankLostError, check_devices, launched_place, process_group
from niels_gpt.training.loggers import check_loggers_installed
from niels_gpt.training.trainer import TrainingJob, train

T = TypeVar("T")


class Launcher:
    """Rank 0 prepares each job. Under torchrun or srun the other ranks exist already, and `serve` it."""

    def __init__(self, callbacks: Sequence[Callback], rank: int = 0, mailbox: Mailbox | None = None) -> None:
        self.callbacks, self.rank, self.mailbox = callbacks, rank, mailbox
        # These judge or average one stage, and must not carry it into the next.
        judges = [each for each in callbacks if isinstance(each, EarlyStopping | ModelCheckpoint | WeightAveraging)]
        self._as_given = [(each, deepcopy(vars(each))) for each in judges]

    @classmethod
    @contextmanager
    def joined(cls, callbacks: Sequence[Callback]) -> Iterator["Launcher"]:
        if not (place := launched_place()):
            yield cls(callbacks)
            return
        with process_group(place):
            yield cls(callbacks, place.rank, Mailbox())

    @staticmethod
    def check(settings: Settings) -> None:
        """Refuse devices and loggers that this machine lacks, before any work."""
        check_loggers_installed(settings)
        check_devices(settings)

    def serve(self) -> Any:
        """Train each job that rank 0 sends, and return the result that it announces last."""
        assert self.mailbox
        while isinstance(message := self.mailbox.broadcast(), TrainingJob):
            self._train(message, clock.now())
        return message

    def announce(self, result: Any) -> None:
        if self.mailbox:
            self.mailbox.broadcast(result)

    def train(self, job: TrainingJob, started: float) -> dict[str, Any]:
        self.announce(replace(job, module=None))
        return self._train(job, started)

    def _train(self, job: TrainingJob, started: float) -> dict[str, Any]:
        while True:
            for callback, attributes in self._as_given:
                vars(callback).update(deepcopy(attributes))
            try:
                if self.mailbox or job.settings.devices == 1:
                    return train(job, started, self.callbacks, distributed=bool(self.mailbox))
                job.module = None
                release_memory(find_device(job.settings.device))  # the speed was measured here, on rank 0's device
                work = partial(train, job, started + time.monotonic() - clock.now(), self.callbacks, True)
                return run_in_workers(work, job.settings.devices)
            except Exception as error:
                if not (found := job.execution.fallback(error)):
                    raise
            job.execution, message = found
            if self.mailbox:  # the other ranks may be anywhere in a step, and only their launcher can start them anew
                job.folder.path.mkdir(parents=True, exist_ok=True)
                write_json(job.folder.fallback, job.execution.model_dump())
                raise UserError(f"{message} The same command resumes that way.")
            log(message)
            job.datamodule.trainer = None
            started = clock.now() if job.folder.started else started  # the checkpoint knows the time until then
            gc.collect()
            release_memory(find_device(job.settings.device))


def run_in_workers(function: Callable[[], T], size: int) -> T:
    """Rank 0's result, or the error that ended the first of them. They meet through a file and talk over loopback."""
    # On a Mac and on Windows, this import prints a warning.
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

    variables = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # in a notebook, "" is the current folder
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size)),
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo"),
    }
    with tempfile.TemporaryDirectory() as scratch:
        try:
            Path(scratch, "job").write_bytes(cloudpickle.dumps(function))
        except (TypeError, cloudpickle.pickle.PicklingError) as error:
            raise UserError(f"With several devices, callbacks and modules must pickle: {error}") from None
        arguments = {rank: ("-P", "-m", __name__, scratch, rank, size, os.getpid()) for rank in range(size)}
        environments, logs = dict.fromkeys(arguments, variables), DefaultLogsSpecs(scratch)
        received, exit_codes = _wait(lambda: start_processes("fit", sys.executable, arguments, environments, logs))
        files = {int(file.suffix[1:]): file for file in Path(scratch).glob("outcome.*")}
        outcomes = {rank: cloudpickle.loads(files[rank].read_bytes()) for rank in sorted(files)}
    errors = [outcome for outcome in outcomes.values() if isinstance(outcome, BaseException)]
    if cause := next((each for each in errors if not isinstance(each, RankLostError | Interrupted)), None):
        raise cause
    if len(outcomes) < size or any(isinstance(each, RankLostError) for each in errors):
        # The first to fail comes first. The launcher has then sent the others SIGTERM.
        failed = [rank for place, rank in enumerate(exit_codes) if not place or exit_codes[rank] != -signal.SIGTERM]
        endings = [f"Rank {rank} {_ending(outcomes.get(rank), exit_codes[rank])}" for rank in failed]
        raise Interrupted(received) if received else RankLostError("\n".join(endings))
    if errors:
        raise errors[0]
    return outcomes[0]


def _ending(outcome: object, exit_code: int) -> str:
    if isinstance(outcome, RankLostError):
        return f"was told: {outcome.args[0]}"
    if exit_code > 0:
        return f"ended with exit code {exit_code}, after what it printed above."
    return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})."


def _wait(start: Callable[[], Any]) -> tuple[int, dict[int, int]]:
    """Pass signals on to the workers until they end. Returns the first signal or 0, and exit codes by failed rank."""
    stopping = stop_signals()
    taken = [getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]  # by the launcher
    handlers = {number: signal.getsignal(number) for number in taken if number and stopping}
    elastic, received = logging.getLogger("torch.distributed.elastic.multiprocessing.api"), []
    disabled, elastic.disabled = elastic.disabled, True  # the workers' own errors say more
    workers = start()

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        for worker in workers.subprocess_handlers.values():
            worker.proc.send_signal(number)

    try:
        for number, handler in handlers.items():
            signal.signal(number, pass_on if number in stopping else handler)
        failures = workers.wait(period=0.05).failures
    finally:
        workers.close()
        elastic.disabled = disabled
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return received[0] if received else 0, {rank: failure.exitcode for rank, failure in failures.items()}


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def _work(scratch: Path, rank: int, size: int, parent: int) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    try:
        function = cloudpickle.loads((scratch / "job").read_bytes())
        with process_group(Place((scratch / "ranks").as_uri(), rank, size, rank)), clock.watching():
            outcome = function()
    except BaseException as error:
        outcome = error
        if not isinstance(error, UserError | OSError | KeyboardInterrupt):
            error.add_note(f"In rank {rank}:\n{traceback.format_exc()}")
    try:
        cloudpickle.loads(data := cloudpickle.dumps(outcome))
    except Exception:
        data = cloudpickle.dumps(RuntimeError("".join(traceback.format_exception(outcome))))
    (scratch / f"partial-{rank}").write_bytes(data)
    (scratch / f"partial-{rank}").rename(scratch / f"outcome.{rank}")
    sys.stdout.flush()
    os._exit(isinstance(outcome, BaseException) and not isinstance(outcome, Interrupted))


if __name__ == "__main__":
    _work(Path(sys.argv[1]), *map(int, sys.argv[2:]))
