"""The LightningModule that all stages share: the training step, validation and the optimizer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import torch
from lightning.pytorch import Callback
from torch import Tensor

from niels_gpt.config.settings import Settings, sequence_length
from niels_gpt.evaluation.log_probs import token_losses
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.records import TrainState
from niels_gpt.runtime.model import GPT
from niels_gpt.training import losses
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.batch import MicroBatch, supports_varlen
from niels_gpt.training.lora import add_adapters
from niels_gpt.training.model_setup import build_model, eager_mode, prepare_for_device, starting_model
from niels_gpt.training.module_state import StatefulModule
from niels_gpt.training.optim import Recipe, build_optimizer, clip_gradients, default_recipe
from niels_gpt.training.own_layers import own_layers, take_extra_losses
from niels_gpt.training.trainer_options import adapt_trainer, check_accumulation
from niels_gpt.training.validation import ValidationMeter


class StageModule(StatefulModule):
    """Trains a model to predict the next token, at the positions that a batch supervises. Any Trainer can run it.

    `StatefulModule` adds saving and loading, and `self.options`, which is this stage's section of the settings.
    A stage is a subclass, with a data module beside it. `training/stages.py` and `config/stages.py` list the stages.
    """

    extra_metrics: tuple[str, ...] = ()  # the names of a stage's own validation metrics
    # The validation metrics that the terminal shows after the first, each with its format.
    shown_metrics: ClassVar = {"val_perplexity": "perplexity {:,.1f}", "val_bits_per_byte": "{:.3f} bits per byte"}
    logs_steps = True  # `self.log` takes 2% of a small model's step, so `fit` turns it off where nothing reads it

    def __init__(self, settings: Settings, start: SavedModel | None = None) -> None:
        """`start` is the model to train. By default it is the one that the settings name, or else a new one."""
        super().__init__()
        start = start or starting_model(settings, self.stage)
        self.tokenizer = start.tokenizer if start else None  # a new model gets the one that its data module trains
        self.provenance = start.provenance if start else {"base": None, "stages": [], "untrained_ids": []}
        self.start_hashes = start.hashes if start else None
        self.settings, self.model = build_model(settings, start)
        self.prepare_weights()
        if self.options.lora_rank:
            add_adapters(self.model, self.options.lora_rank, self.provenance["untrained_ids"], settings.seed)
        self.model.activation_checkpointing = self.options.activation_checkpointing
        self.seq_len = sequence_length(self.settings, self.stage)
        self.compiled = settings.compile is True
        self.state = TrainState()
        self.step_metrics: dict[str, Any] = {}  # set by an optimizer step, and cleared by the next micro-batch
        self.val_metrics: dict[str, Any] = {}  # set by a validation, and cleared by the next optimizer step

    def prepare_weights(self) -> None:
        """A stage may change or freeze the starting weights here, before any LoRA adapters are added."""

    def default_callbacks(self) -> list[Callback]:
        """The stage's learning-rate schedule and speed-ups. `setup` adds those that the Trainer does not have."""
        raise NotImplementedError

    def default_recipe(self) -> Recipe:
        """The optimizer and the learning rates that apply where the settings name none."""
        return default_recipe(self.options, self.model.config, self.provenance)

    @property
    def recipe(self) -> Recipe:
        return self.default_recipe().overridden_by(self.options, self.provenance)

    @property
    def stop_id(self) -> int:
        """The token that ends a document or an answer."""
        raise NotImplementedError

    def prompt_ids(self, prompt: str) -> list[int]:
        """The tokens from which the model writes a sample for `prompt`."""
        raise NotImplementedError

    def summary_metrics(self) -> dict[str, Any]:
        """What the stage adds to `summary.json`, besides its validation metrics."""
        return {}

    def setup(self, stage: str) -> None:
        """Here `stage` is Lightning's word for "fit" or "validate", and `self.stage` is ours."""
        trainer, datamodule = self.trainer, self.datamodule
        self.settings = self.settings.model_copy(update={self.stage: datamodule.options})  # with the Trainer's budget
        self.tokenizer = datamodule.tokenizer
        self.precision = PrecisionConfig.of_trainer(trainer)
        prepare_for_device(self.model, self.precision, self.compiled)
        # Compiled blocks would be compiled again for every new length.
        datamodule.pads = self.compiled or not supports_varlen(self.model, self.precision)
        self._own_layers = own_layers(self.model)
        self._step_loss: Any = 0.0
        if stage == "fit":
            self.begin_stage()
            adapt_trainer(trainer, self.default_callbacks(), datamodule.data.max_steps)

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids)

    def compute_loss(self, batch: MicroBatch) -> Tensor:
        """The micro-batch's summed loss. Override this to change it."""
        return losses.next_token_loss(self.model, batch, compiled=self.compiled and self.precision.memory_bound)

    def logits(self, batch: MicroBatch, model: GPT | None = None) -> Tensor:
        """The logits (N, V) in FP32, at the N supervised positions. `model` may be another one, such as a teacher."""
        model = model or self.model
        return losses.logits(model, batch.hidden_states(model)[: batch.supervised], model.lm_head.weight)

    def targets(self, batch: MicroBatch) -> Tensor:
        """The token ids (N) that the supervised positions should predict."""
        return batch.targets[: batch.supervised]

    def token_log_probs(self, batch: MicroBatch) -> Tensor:
        """The log-probabilities (N) of the targets. This takes far less memory than `logits`."""
        hidden = batch.hidden_states(self.model)[: batch.supervised]
        return losses.token_log_probs(self.model, hidden, self.targets(batch))

    def training_step(self, batch: MicroBatch, batch_idx: int) -> Tensor:
        self.step_metrics, self._step_totals = {}, batch.step
        check_accumulation(self.trainer, batch.step.micro_batches)
        if not len(batch.inputs):  # the step's data fitted into fewer micro-batches
            return torch.zeros((), device=self.device, requires_grad=True)
        if self.model.config.dropout or self._own_layers:  # those may draw random numbers too
            torch.manual_seed(batch.seed)
        take_extra_losses(self._own_layers)  # any that an earlier pass has left
        # Dividing by the whole step's count makes the update the same however the step is split.
        loss = self.compute_loss(batch) / batch.step.loss_count
        self._step_loss = self._step_loss + loss.detach()
        for extra in take_extra_losses(self._own_layers):
            loss = loss + extra * batch.supervised / max(batch.step.supervised, 1)
        return loss * batch.step.micro_batches  # Lightning and DDP take the mean over the micro-batches

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self, self.model, self.recipe, self.precision, self.compiled, self.trainer.world_size)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's own clipping refuses a fused optimizer under mixed precision."""
        limit = self.options.grad_clip if gradient_clip_val is None else gradient_clip_val
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        self._grad_norm = clip_gradients(optimizer, limit, gradient_clip_algorithm == "value", scaler)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        """Update the weights and count the step. No tensor is read here, so the host never waits for a GPU."""
        optimizer.step(closure=optimizer_closure)
        optimizer.zero_grad()  # Lightning would hold the gradients through the next forward pass
        loss, self._step_loss = self.trainer.strategy.reduce(self._step_loss, reduce_op="sum"), 0.0
        self.step_metrics = {"train_loss": loss, "lr": optimizer.param_groups[0]["lr"], "grad_norm": self._grad_norm}
        self.val_metrics = {}
        self.state.count_step(self._step_totals.tokens, self._step_totals.padding, skipped=~self._grad_norm.isfinite())
        if self.logs_steps:
            self._log(self.step_metrics)

    def eager(self) -> AbstractContextManager[None]:
        """A context for validating and sampling, whose shapes should not be compiled."""
        return eager_mode(self.compiled)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A context for decoding at any time of training, without dropout."""
        training = self.training
        try:
            with self.eval().eager():
                yield
        finally:
            self.train(training)

    def on_validation_epoch_start(self) -> None:
        self.meter = ValidationMeter(self.datamodule.data, self.stop_id, self.extra_metrics)

    def validation_step(self, batch: MicroBatch, batch_idx: int) -> None:
        if len(batch.inputs):
            with self.eager():
                self.score_batch(batch, batch.hidden_states(self.model))

    def score_batch(self, batch: MicroBatch, hidden: Tensor) -> None:
        """Add a validation batch to the meter. A stage with `extra_metrics` adds those too."""
        each = token_losses(self.model, hidden, batch.targets)
        self.meter.add_losses(batch.source, each, batch.targets)

    def on_validation_epoch_end(self) -> None:
        overall, by_source = self.meter.compute(self.trainer)
        del self.meter  # it holds the mapped caches, which cannot be pickled
        # Lightning's usual sanity check sees only two batches, so it does not count.
        if not self.trainer.sanity_checking or self.trainer.num_sanity_val_steps == float("inf"):
            self.val_metrics = overall | {"val_sources": by_source}
        self._log(overall | {f"{key}/{name}": each[key] for name, each in by_source.items() for key in each})

    def _log(self, metrics: dict[str, Any]) -> None:
        """Log metrics that are already the same on all ranks, so that taking their maximum changes nothing."""
        trainer = self.trainer
        if trainer.loggers and trainer.state.fn == "fit":
            # During an optimizer step, `global_step` does not count that step yet.
            metrics = metrics | {"step": float(self.global_step + 1 if trainer.training else self.global_step)}
        for name, value in metrics.items():
            # The host would wait for a GPU if Lightning copied a float there, or read a value for a progress bar.
            value = torch.as_tensor(value) if trainer.training else value
            in_bar = name in ("train_loss", "val_loss") and trainer.progress_bar_callback is not None
            self.log(name, value, prog_bar=in_bar, sync_dist=not trainer.training, reduce_fx="max")
