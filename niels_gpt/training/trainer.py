"""Training one stage on this rank: the callbacks, the Lightning Trainer, and its `fit`."""

import logging
import math
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.strategies import DDPStrategy

from niels_gpt.common.cli import Interrupted
from niels_gpt.common.console import log
from niels_gpt.config.settings import Settings
from niels_gpt.runs.checkpoint import read_checkpoint
from niels_gpt.runs.folder import Run, StageFolder
from niels_gpt.runs.resume import restart_flags
from niels_gpt.runtime.devices import find_device
from niels_gpt.runtime.errors import UserError
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.callbacks.cadence import Cadence
from niels_gpt.training.callbacks.checkpoint import AtomicCheckpointIO, RunCheckpoint
from niels_gpt.training.callbacks.divergence import DivergenceGuard
from niels_gpt.training.callbacks.finish import FinishOnRequest
from niels_gpt.training.callbacks.logs import MetricsWriter, SampleWriter
from niels_gpt.training.callbacks.progress import Progress
from niels_gpt.training.callbacks.schedule import Schedule
from niels_gpt.training.callbacks.self_check import SelfCheck
from niels_gpt.training.callbacks.signals import GracefulStop
from niels_gpt.training.datamodule import StageDataModule
from niels_gpt.training.distributed import RankEnvironment
from niels_gpt.training.execution import Execution
from niels_gpt.training.loggers import open_loggers
from niels_gpt.training.module import StageModule
from niels_gpt.training.own_layers import is_changed
from niels_gpt.training.own_module import is_users
from niels_gpt.training.stages import build_module


@dataclass
class TrainingJob:
    """A stage that is ready to train. It goes to other ranks without its module, which each builds for itself."""

    datamodule: StageDataModule
    execution: Execution
    module: StageModule | None = field(repr=False)
    first_step: int = 0
    module_class: type[StageModule] | None = None  # a user's subclass

    @property
    def settings(self) -> Settings:
        return self.datamodule.settings

    @property
    def folder(self) -> StageFolder:
        return Run(self.settings.run_dir).stage(self.datamodule.stage)

    def take_module(self) -> StageModule:
        """The job's module, once. After that, and on another rank, one is built from the last checkpoint."""
        module, self.module = self.module, None
        if module is None:
            checkpoint = read_checkpoint(self.folder.last) if self.folder.started else None
            module = build_module(self.settings, self.datamodule.stage, checkpoint, module_class=self.module_class)
            self.first_step = checkpoint["global_step"] if checkpoint else 0
        module.compiled, module.precision_reason = self.execution.compiled, self.execution.precision_reason
        module.model.activation_checkpointing = self.execution.activation_checkpointing
        return module


def train(job: TrainingJob, started: float, user_callbacks: Sequence[Callback], distributed: bool) -> dict[str, Any]:
    """Train to the end of the budget, whose clock began at `started`, and return the summary. Every rank calls this."""
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
    module, settings, options = job.take_module(), job.settings, job.datamodule.options
    module.logs_steps = bool(settings.loggers or user_callbacks)  # nothing else reads `self.log`
    module.reproducible = not (user_callbacks or job.module_class)  # then the model card may say how to train it again
    job.datamodule.takes_trainers_budget = False  # the budget is that of the settings
    precision = PrecisionConfig(find_device(settings.device), job.execution.precision)

    checks_device = precision.device.type != "cpu" if settings.self_check == "auto" else settings.self_check == "always"
    stop, guard, checkpoint = GracefulStop(), DivergenceGuard(), RunCheckpoint()
    # They run in this order. The module puts its speed-ups in front of them: see `default_callbacks`.
    callbacks = [
        *([SelfCheck()] if checks_device else []),
        Schedule(started),  # sets the learning rate, and stops at the end of the budget
        FinishOnRequest(),
        *user_callbacks,
        stop,
        guard,
        MetricsWriter(),
        Progress(),
        SampleWriter(),
        checkpoint,
        Cadence(checkpoint, stop, guard),  # decides when to validate, save and stop
    ]
    rows = options.sequences_per_step / world_size
    with _quiet_lightning(), open_loggers(settings, job.folder, job.first_step, rank) as loggers:
        trainer = Trainer(
            accelerator=precision.device.type,
            devices=[torch.cuda.current_device()] if precision.device.type == "cuda" else 1,
            num_nodes=world_size,  # to Lightning, each rank is a node with one device
            strategy=_ddp(module) if world_size > 1 else "auto",
            plugins=[precision.plugin(), AtomicCheckpointIO(), RankEnvironment(rank)],
            accumulate_grad_batches=math.ceil(rows / (job.execution.micro_batch_size or 1)),
            max_epochs=-1,
            check_val_every_n_epoch=None,
            callbacks=callbacks,
            logger=loggers or False,
            log_every_n_steps=options.log_every,
            default_root_dir=job.folder.path,
            enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks),
            enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
            enable_model_summary=False,
        )
        _fit_or_resume(trainer, module, job)

    if stop.received:
        if rank == 0 and checkpoint.saved_step == trainer.global_step:
            log(f"Stopped and saved after step {trainer.global_step:,}. The same command resumes.")
            log("Add --finish to end the stage instead, with a short decay of the learning rate.")
        elif rank == 0:
            log("Stopped without saving, because the loss has shot up. The same command resumes from before that.")
        raise Interrupted(stop.received)
    assert module.state.summary
    return module.state.summary


def _ddp(module: StageModule) -> DDPStrategy:
    may_skip_layers = is_changed(module.model) or is_users(type(module))  # such as an expert that gets no tokens
    return DDPStrategy(broadcast_buffers=False, gradient_as_bucket_view=True, find_unused_parameters=may_skip_layers)


def _fit_or_resume(trainer: Trainer, module: StageModule, job: TrainingJob) -> None:
    try:
        trainer.fit(module, job.datamodule, ckpt_path=job.folder.last if job.first_step else None, weights_only=True)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        # Lightning does not check its own entries. An error before any data was asked for comes from restoring them.
        while_restoring = job.first_step and not (trainer.train_dataloader or trainer.val_dataloaders)
        if isinstance(error, UserError) or not while_restoring:
            raise
        raise UserError(
            f"{job.folder.last} holds training state that cannot be restored ({error!r:.200}). "
            f"Put the run's own file back, or start anew with {restart_flags(module.stage)}."
        ) from None


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Silence Lightning's tips, and leave logging, signal handlers and the random state as they were."""
    with warnings.catch_warnings(), torch.random.fork_rng([]), ExitStack() as undo:
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        if threading.current_thread() is threading.main_thread():  # after Ctrl-C, Lightning would ignore the next
            undo.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        try:
            yield
        except SystemExit as stop:  # Lightning's answer to Ctrl-C is to end the process
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise
