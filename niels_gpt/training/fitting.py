"""Running one planned stage under Lightning's Trainer."""

import logging
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment

from niels_gpt.console import progress, say
from niels_gpt.lora import add_adapters
from niels_gpt.storage import atomic_write
from niels_gpt.training.data_modules import PretrainDataModule, SFTDataModule
from niels_gpt.training.machine import keep_freed_memory
from niels_gpt.training.modules import PretrainModule, SFTModule
from niels_gpt.training.plan import StagePlan
from niels_gpt.training.schedule import Budget, Schedule
from niels_gpt.training.supervisor import Supervisor
from niels_gpt.training.untrained_rows import seed_stop_row

CLASSES = {"pretrain": (PretrainModule, PretrainDataModule), "sft": (SFTModule, SFTDataModule)}


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own goes through the system's temp folder, which is not atomic, and swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_write(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # how torch reports a failed write
                raise OSError(f"Could not write {path}: {error.__context__ or error}") from None


def train_stage(plan: StagePlan, started: float) -> dict[str, Any]:
    """Train to the end of the budget, whose clock began at `started`, and return the summary."""
    keep_freed_memory()
    module, data_module = _modules(plan, started)
    plan.folder.path.mkdir(parents=True, exist_ok=True)
    with _quiet_lightning(), _noting_signals() as signals, progress(plan.name) as show_progress:
        supervisor = Supervisor(plan, module, data_module, show_progress, stop_requested=lambda: bool(signals))
        trainer = Trainer(
            accelerator=plan.policy.device.type,
            devices=1,
            max_epochs=-1,
            limit_val_batches=0,  # the supervisor says when to validate
            callbacks=[supervisor],
            plugins=[AtomicCheckpointIO(), LightningEnvironment()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(module, data_module, ckpt_path=plan.folder.last if plan.first_step else None, weights_only=True)
        except SystemExit:  # Lightning's answer to SIGTERM, given after the supervisor has saved
            if not signals:
                raise
    if signals or supervisor.tally.summary is None:
        say(f"Stopped after step {trainer.global_step:,}. The same command resumes.")
        raise SystemExit(128 + (signals or [signal.SIGINT])[0])
    return supervisor.tally.summary


def _modules(plan: StagePlan, started: float) -> tuple[PretrainModule, PretrainDataModule]:
    options, model = plan.options, plan.start.model
    if plan.name == "sft" and not plan.first_step:
        seed_stop_row(plan.start)
    if options.lora_rank:
        torch.manual_seed(plan.settings.seed)
        add_adapters(model, options.lora_rank, plan.start.untrained_ids)
    module_class, data_class = CLASSES[plan.name]
    module = module_class(
        plan.start,
        plan.policy,
        plan.recipe,
        Schedule(Budget(plan.data.max_steps, options.time, started), plan.recipe.warmup_steps, options.decay_fraction),
        micro_batch_tokens=plan.micro_batch_size * plan.data.seq_len,
        grad_clip=options.grad_clip,
        seed=plan.settings.seed,
    )
    return module, data_class(plan)


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are noted, so that the step can finish and be saved. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Its tips and notices are about features that are not used here."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        yield
