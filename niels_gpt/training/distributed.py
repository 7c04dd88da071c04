"""Several ranks: finding out whether a launcher has started them, and letting them meet."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import cloudpickle
import psutil
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment

from niels_gpt.common.cli import Interrupted
from niels_gpt.config.settings import Settings
from niels_gpt.config.stages import STAGES
from niels_gpt.runtime.devices import find_device, gpu_fault
from niels_gpt.runtime.errors import UserError

# A rank that dies is noticed at once, by gloo or by its launcher. These are for one that freezes.
STEP_TIMEOUT, PREPARATION_TIMEOUT = timedelta(minutes=20), timedelta(days=7)
LONG_RUN = timedelta(hours=1)  # nobody watches its start, so a message would be missed


class RankLostError(UserError):
    """Its argument is all that this process knows of the cause."""

    def __str__(self) -> str:
        return f"Another rank has ended or cannot be reached. The same command resumes.\n{self.args[0]}"


class Place(NamedTuple):
    address: str  # an `init_method` of torch.distributed
    rank: int
    size: int
    local_rank: int


def launched_place() -> Place | None:
    """This process's place, if torchrun or srun started several. Lightning's SLURMEnvironment refuses `srun -n N`."""
    get = os.environ.get
    if get("RANK") and get("WORLD_SIZE"):
        return _place("env://", get("RANK"), get("WORLD_SIZE"), get("LOCAL_RANK", "0"))
    # A batch script and an interactive shell know of tasks that were never started.
    # srun's tasks have its daemon for a parent, whatever their job is called.
    batch = get("ENVIRONMENT") == "BATCH" and not get("SLURM_STEP_NUM_TASKS")
    shell = get("SLURM_JOB_NAME") in ("bash", "interactive") or get("SLURM_PTY_PORT")
    if not get("SLURM_PROCID") or batch or (shell and "slurmstepd" not in psutil.Process(os.getppid()).name()):
        return None
    nodes = get("SLURM_STEP_NODELIST") or get("SLURM_NODELIST") or "127.0.0.1"
    host = get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(nodes)
    port = get("MASTER_PORT") or 15_000 + int(get("SLURM_JOB_ID", "0")[-4:])
    size = get("SLURM_STEP_NUM_TASKS") or get("SLURM_NTASKS", "1")
    return _place(f"tcp://{host}:{port}", get("SLURM_PROCID"), size, get("SLURM_LOCALID", "0"))


def _place(address: str, *numbers: Any) -> Place | None:
    if not all(number.isdecimal() for number in numbers):
        raise UserError(f"A launcher's rank and size must be numbers, not {numbers}. Unset them to train alone.")
    return place if (place := Place(address, *map(int, numbers))).size > 1 else None


def world_size(settings: Settings) -> int:
    return place.size if (place := launched_place()) else settings.devices


def parallel_devices(settings: Settings) -> int:
    """How many times one device's speed a stage has. Ranks on a CPU share its cores."""
    return 1 if find_device(settings.device).type == "cpu" else world_size(settings)


def check_devices(settings: Settings) -> None:
    if settings.devices > 1 and sys.platform == "win32" and not launched_place():
        raise UserError(f"devices={settings.devices} does not work on Windows. Give --set devices=1, or train in WSL.")
    long = sum(settings.stage(stage).time or 0 for stage in STAGES) >= LONG_RUN.total_seconds()
    if long and settings.device == "auto" and (fault := gpu_fault()):
        raise UserError(f"{fault}\nTo spend this run's time on the CPU instead, give --set device=cpu.")
    device = find_device(settings.device).type
    if device == "mps" and world_size(settings) > 1:
        raise UserError("MPS is a single device. Give --set devices=1, and start one process.")
    if device == "cuda" and not launched_place():
        if settings.devices > (found := torch.cuda.device_count()):
            raise UserError(f"devices is {settings.devices}, but this machine has {found}. Give --set devices={found}.")
        for index in range(1, settings.devices):  # they may be of different kinds
            find_device(f"cuda:{index}")


@contextmanager
def process_group(place: Place) -> Iterator[None]:
    """After an error the group is left to die with the process: destroying it would wait for the others under NCCL."""
    if torch.cuda.is_available():  # SLURM may show each task only its own
        torch.cuda.set_device(place.local_rank % torch.cuda.device_count())
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    try:
        dist.init_process_group(backend, place.address, STEP_TIMEOUT, place.size, place.rank)
    except (RuntimeError, ValueError) as error:
        cure = "Check that all were started, and MASTER_ADDR and MASTER_PORT."
        raise UserError(f"The {place.size} ranks could not meet: {str(error).splitlines()[0]}. {cure}") from None
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            raise RankLostError(" ".join(str(error).split())[:1000]) from error  # NCCL gives its reason last
        raise
    except Interrupted:  # all ranks have stopped after the same step
        dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def from_all_ranks(value: Any, size: int) -> list[Any]:
    """Each rank's `value`, in their order. Every rank calls this alike."""
    values = [value] * size
    if size > 1:
        dist.all_gather_object(values, value)
    return values


class Mailbox:
    """Carries messages from rank 0 to the others, which may have to wait while it prepares the data."""

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=PREPARATION_TIMEOUT)

    def broadcast(self, message: Any = None) -> Any:
        dist.broadcast_object_list(box := [cloudpickle.dumps(message)], 0, self._group, torch.device("cpu"))
        return cloudpickle.loads(box[0])  # a job may hold a class that was defined in a function


class RankEnvironment(LightningEnvironment):
    """For ranks that have met. To Lightning each is a node with one device, so machines may have any number."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._rank

    def teardown(self) -> None:
        """Lightning's own deletes WORLD_SIZE, which the next stage still needs."""
