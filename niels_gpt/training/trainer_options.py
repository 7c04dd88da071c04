"""What the arguments and callbacks of a user's Trainer mean for a stage, and which of them cannot work.

To Lightning, a stage is one endless epoch. Whatever counts Lightning's epochs would therefore never act.
"""

import math
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
    Timer,
    WeightAveraging,
)
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from niels_gpt.runtime.errors import UserError

DEFAULT_MAX_EPOCHS = 1000  # what Lightning fills in for a Trainer that was given no limit
FIXED_ACCUMULATION = "The accumulation must not change: a step always holds the settings' batch_size."
ONE_EPOCH = "To Lightning, a stage is one long epoch"


def check_trainer(trainer: Any) -> None:
    """Refuse what would be ignored, or would lose the training."""
    strategy, callbacks = trainer.strategy, trainer.callbacks
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or isinstance(strategy, DeepSpeedStrategy):
        raise UserError(f"{type(strategy).__name__} splits the weights, which these modules need whole. Use 'ddp'.")
    if trainer.precision == "16-true":
        raise UserError("The optimizer's moments underflow in '16-true'. Use '16-mixed' or 'bf16-true'.")
    if any(isinstance(callback, StochasticWeightAveraging) for callback in callbacks):
        raise UserError(f"{ONE_EPOCH}, so StochasticWeightAveraging cannot average it. Use WeightAveraging.")
    if any(isinstance(callback, GradientAccumulationScheduler) for callback in callbacks):
        raise UserError(FIXED_ACCUMULATION)
    if trainer.overfit_batches:
        raise UserError("overfit_batches has no effect here. To overfit, train on a small file for many steps.")
    if trainer.min_epochs and not trainer.min_steps:
        raise UserError(f"{ONE_EPOCH}, so min_epochs would never be reached. Use min_steps.")
    if _steps_per_epoch(trainer):
        return
    for each in callbacks:
        if isinstance(each, BaseFinetuning | ModelPruning):
            raise UserError(
                f"{ONE_EPOCH}, so {type(each).__name__} cannot act in it. Use a callback that counts steps."
            )
    if any(isinstance(each, ModelCheckpoint) and (each.every_n_epochs or 1) > 1 for each in callbacks):
        raise UserError(f"{ONE_EPOCH}, so this ModelCheckpoint would never save. Give it every_n_train_steps.")


def check_accumulation(trainer: Any, micro_batches: int) -> None:
    if micro_batches != trainer.accumulate_grad_batches * trainer.world_size:
        raise UserError(FIXED_ACCUMULATION)


def check_lr_schedulers(trainer: Any) -> None:
    if any(each.interval == "epoch" for each in trainer.lr_scheduler_configs) and not _steps_per_epoch(trainer):
        raise UserError(f"{ONE_EPOCH}, so this learning-rate scheduler would never step. Give it 'interval': 'step'.")


def _steps_per_epoch(trainer: Any) -> int | None:
    """`limit_train_batches` does cut a stage into Lightning's epochs."""
    limit, accumulation = trainer.limit_train_batches, trainer.accumulate_grad_batches
    if not isinstance(limit, int) or trainer.fast_dev_run:
        return None
    if limit % accumulation:
        raise UserError(f"limit_train_batches must be a multiple of accumulate_grad_batches ({accumulation}).")
    return limit // accumulation


def budget_of(trainer: Any) -> dict[str, Any]:
    """The Trainer's `max_steps`, `max_time` and `max_epochs` as settings. It is empty if the Trainer has none."""
    steps, seconds, epochs = trainer.max_steps if trainer.max_steps > 0 else None, None, None
    for timer in trainer.callbacks:
        if isinstance(timer, Timer) and (remaining := timer.time_remaining()) is not None:
            seconds = round(remaining + timer.time_elapsed(), 2)
    if trainer.max_epochs not in (None, -1, 0, DEFAULT_MAX_EPOCHS) and not trainer.fast_dev_run:
        if per_epoch := _steps_per_epoch(trainer):
            steps = min(filter(None, (steps, per_epoch * trainer.max_epochs)))
        else:
            epochs = float(trainer.max_epochs)
    if not (steps or seconds or epochs):
        return {}
    return {"steps": steps, "time": seconds, "epochs": epochs, "max_epochs": None}


def validate_each_epoch(trainer: Any, steps_per_epoch: int) -> None:
    """Turn a validation interval in epochs, such as Lightning's default, into micro-batches.

    Call it before the callbacks are set up, since EarlyStopping then looks at the interval.
    """
    if not trainer or not isinstance(trainer.val_check_interval, float) or not trainer.check_val_every_n_epoch:
        return
    if not (_steps_per_epoch(trainer) or trainer.fast_dev_run):
        steps = math.ceil(steps_per_epoch * trainer.check_val_every_n_epoch * trainer.val_check_interval)
        trainer.val_check_interval, trainer.check_val_every_n_epoch = steps * trainer.accumulate_grad_batches, None


def adapt_trainer(trainer: Any, callbacks: list[Callback], max_steps: int | None) -> None:
    """Give the Trainer the stage's `callbacks` that it lacks, ahead of its own, and the stage's number of steps."""
    if any(isinstance(callback, WeightAveraging) for callback in trainer.callbacks):
        callbacks = [*callbacks, FollowUntilAveraged()]
    missing = [new for new in callbacks if not any(isinstance(old, type(new)) for old in trainer.callbacks)]
    trainer.callbacks[:0] = missing
    for callback in missing:  # Lightning has set up the others already
        callback.setup(trainer, trainer.lightning_module, "fit")
    if max_steps and (trainer.min_steps or 0) > max_steps:
        raise UserError(f"min_steps exceeds the stage's budget of {max_steps:,} steps. Give a larger max_steps.")
    if trainer.min_steps:  # Lightning adds one epoch to it, which would never end
        trainer.fit_loop.min_epochs = 0
    if trainer.max_steps == -1 and max_steps:  # for `estimated_stepping_batches`
        trainer.fit_loop.epoch_loop.max_steps = max_steps


class FollowUntilAveraged(Callback):
    """Until its first update, WeightAveraging would validate, save and finally return the initial weights."""

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Any, pl_module: LightningModule, *_: Any) -> None:
        for callback in trainer.callbacks:
            if isinstance(callback, WeightAveraging) and not (average := callback._average_model).n_averaged:  # type: ignore[union-attr]
                average.module.load_state_dict(pl_module.state_dict())  # type: ignore[union-attr]
