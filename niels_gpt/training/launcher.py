"""Running a stage on its devices, and again from the last checkpoint after a fault that has a remedy."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging

from niels_gpt.common.clock import clock
from niels_gpt.common.console import log
from niels_gpt.common.memory import release_memory
from niels_gpt.common.storage import write_json
from niels_gpt.config.settings import Settings
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.precision import find_device
from niels_gpt.training.distributed import Mailbox, check_devices, launched_place, process_group
from niels_gpt.training.loggers import check_loggers_installed
from niels_gpt.training.trainer import TrainingJob, train
from niels_gpt.training.workers import run_in_workers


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
                write_json(job.folder.fallback, job.execution.model_dump())
                raise UserError(f"{message} The same command resumes that way.")
            log(message)
            job.datamodule.trainer = None
            started = clock.now() if job.folder.started else started  # the checkpoint knows the time until then
            gc.collect()
            release_memory(find_device(job.settings.device))
