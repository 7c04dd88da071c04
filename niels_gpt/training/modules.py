"""What the LightningModules share, and that of pretraining. Any Trainer can run them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint as recomputed

from niels_gpt.common.memory import tune_allocator
from niels_gpt.common.paths import PathLike, user_path
from niels_gpt.config.settings import Settings, StageSettings
from niels_gpt.config.validation import sequence_length
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.data.tokenizer_store import pin_tokenizer
from niels_gpt.evaluation.log_probs import row_chunks, token_losses
from niels_gpt.evaluation.metrics import Means, loss_sums
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.provenance import Provenance
from niels_gpt.runtime.errors import UserError
from niels_gpt.training.batches import MicroBatch
from niels_gpt.training.callbacks.schedule import Schedule
from niels_gpt.training.checkpointing import TrainState, checkpoint_entries, load_module, provenance_so_far, restore
from niels_gpt.training.counted_start import COUNTED_TOKENS, start_from_counts
from niels_gpt.training.cpu_kernels import use_cpu_kernels
from niels_gpt.training.data_modules import StageDataModule
from niels_gpt.training.frozen import hold_frozen_weights, parts_of
from niels_gpt.training.induction import InductionHead
from niels_gpt.training.lora import add_adapters
from niels_gpt.training.losses import sampled_loss, summed_loss
from niels_gpt.training.optimizer import MuonAdamW
from niels_gpt.training.precision import PrecisionConfig
from niels_gpt.training.recipe import Recipe, choose_recipe
from niels_gpt.training.speed import flops_per_token
from niels_gpt.training.start import model_for, starting_point

BOUND_BY_MEMORY = {"cuda"}  # devices whose products are so fast that the passes over memory between them count


class StageModule(LightningModule):
    """Next-token prediction on the positions that a batch supervises."""

    stage: ClassVar[str]
    precision: PrecisionConfig
    _step_loss: Any
    logs_steps = True  # `self.log` takes 2% of a small model's step, which `fit` saves where nothing would read it
    _wholly_compiled = False  # the loss and Muon too

    def __init__(self, settings: Settings, start: SavedModel | None = None) -> None:
        """`start` stands in for the model that the settings name."""
        super().__init__()
        given, (start, self.start_identity) = (
            bool(start),
            (start, None) if start else starting_point(settings, self.stage),
        )
        start = start and self.reshaped(settings, start, given)
        self.tokenizer: TextTokenizer | None = start.tokenizer if start else None  # a new model gets its data's
        self.provenance: Provenance = start.provenance if start else {"base": None, "stages": [], "untrained_ids": []}
        with torch.random.fork_rng([]):
            self.settings, self.model = model_for(settings, start)
            if start:
                self.adapt(replace(start, model=self.model))
            if self.options.lora_rank:
                torch.manual_seed(settings.seed)
                add_adapters(self.model, self.options.lora_rank, self.provenance["untrained_ids"])
        self.model.train().activation_checkpointing = self.options.activation_checkpointing
        self.seq_len = sequence_length(self.settings, self.stage)
        self.compiled, self.precision_reason = settings.compile is True, "as the Trainer was set up"
        self.state = TrainState()
        self.loaded_from: dict[str, Any] | None = None  # what `load_from_checkpoint` read, without the tensors
        self.step_metrics: dict[str, Any] = {}  # if the last micro-batch ended an optimizer step. Some are tensors
        self.flops = 0  # of the steps that this object has taken, on all ranks
        self._skipped_steps: Any = 0  # counted on the device, and not yet in `state`
        self.val_metrics: dict[str, Any] = {}  # if the weights have not changed since they were validated

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: PathLike, map_location: Any = None, **kwargs: Any) -> Self:  # type: ignore[override]
        """A module with the checkpoint's weights, from that file alone. Lightning's own would want the run's start."""
        module = load_module(cls, user_path(checkpoint_path).absolute(), **kwargs)
        return module.to(map_location) if map_location else module

    @property
    def options(self) -> StageSettings:
        return self.settings.stage(self.stage)

    @property
    def recipe(self) -> Recipe:
        return choose_recipe(self.options, self.model.config, self.provenance, self.is_specialist)

    @property
    def is_specialist(self) -> bool:
        return bool(self.tokenizer and self.tokenizer.chat_format.labels)

    @property
    def rounds_exactly(self) -> bool:
        """Whether a CPU must train with validation's arithmetic. A specialist's residual is too large for BF16."""
        return self.is_specialist

    @property
    def datamodule(self) -> StageDataModule:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(datamodule, StageDataModule) or datamodule.stage != self.stage:
            raise UserError(f"{type(self).__name__} needs its own data module: give the Trainer datamodule=.")
        return datamodule

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids)

    def compute_loss(self, batch: MicroBatch) -> Tensor:
        """The micro-batch's summed loss. Override this to change it."""
        hidden, (head, correction) = batch.hidden_states(self.model), parts_of(self.model.lm_head)
        if batch.negatives:
            return sampled_loss(hidden, self.model.lm_head.weight, batch.targets, batch.negatives)
        return summed_loss(hidden, head, batch.targets, compiled=self._wholly_compiled, correction=correction)

    def logits(self, batch: MicroBatch) -> Tensor:
        """(N, V) in FP32, at the N supervised positions."""
        return self.model.lm_head(batch.hidden_states(self.model)[: batch.supervised]).float()

    def targets(self, batch: MicroBatch) -> Tensor:
        return batch.targets[: batch.supervised]

    def token_log_probs(self, batch: MicroBatch) -> Tensor:
        """(N). Where the logits would be large, they are computed a part at a time, and again for the gradients."""
        hidden, targets = batch.hidden_states(self.model)[: batch.supervised], self.targets(batch)

        def log_probs(rows: slice) -> Tensor:
            return -F.cross_entropy(self.model.lm_head(hidden[rows]).float(), targets[rows], reduction="none")

        if len(chunks := row_chunks(hidden, parts_of(self.model.lm_head)[0])) <= 1 or not hidden.requires_grad:
            return torch.cat([log_probs(rows) for rows in chunks or [slice(0)]])
        return torch.cat([recomputed(log_probs, rows, use_reentrant=False) for rows in chunks])

    def training_step(self, batch: MicroBatch, batch_idx: int) -> Tensor:
        self.step_metrics, self._batch = {}, batch
        if batch.parts != self.trainer.accumulate_grad_batches * self.trainer.world_size:
            raise UserError("The accumulation must not change: a step always holds the settings' batch_size.")
        if not len(batch.inputs):
            return torch.zeros((), device=self.device, requires_grad=True)
        if self.model.config.dropout:
            torch.manual_seed(batch.seed)
        # Dividing by the whole step's count makes the update the same however the step is split.
        loss = self.compute_loss(batch) / batch.step_count
        self._step_loss = self._step_loss + loss.detach()
        return loss * batch.parts  # Lightning and DDP take the mean of the parts

    def configure_optimizers(self) -> torch.optim.Optimizer:
        muon_dtype = torch.bfloat16 if self.precision.precision == "bf16" else torch.float32
        groups, fused = self.recipe.parameter_groups(self.model), self.precision.device.type != "mps"
        own = set(self.model.parameters())
        if added := [weight for weight in self.parameters() if weight.requires_grad and weight not in own]:
            groups.append({"params": added, "lr": self.recipe.head_lr, "peak_lr": self.recipe.head_lr})
        return MuonAdamW(groups, muon_dtype, fused, self.trainer.world_size, self._wholly_compiled)

    @cached_property
    def _induction_head(self) -> InductionHead | None:
        """Found in the first step, when the weights have been loaded and are on their device."""
        return None if self.is_specialist else InductionHead.of(self.model)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """The norm is also logged, and a step whose norm is not finite is skipped."""
        if self._induction_head:
            self._induction_head.drop_gradients()
        weights = [weight for weight in self.parameters() if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights])  # type: ignore[misc]
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler and getattr(optimizer, "_step_supports_amp_scaling", False):  # a subclass's fused one unscales later
            norm = norm / scaler.get_scale()
        self._grad_norm, limit = norm, self.options.grad_clip if gradient_clip_val is None else gradient_clip_val
        if gradient_clip_algorithm == "value":
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif limit and (norm.device.type != "cpu" or norm > limit):  # a CPU can look without a stall, and save a pass
            torch.nn.utils.clip_grads_with_norm_(weights, limit, norm)
        if isinstance(optimizer, MuonAdamW):
            optimizer.skip = ~norm.isfinite()
        elif not (scaler or norm.isfinite()):
            optimizer.zero_grad()

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        optimizer.step(closure=optimizer_closure)
        if self._induction_head:
            self._induction_head.restore()
        optimizer.zero_grad()  # Lightning would hold the gradients through the next forward pass
        loss, self._step_loss = self.trainer.strategy.reduce(self._step_loss, reduce_op="sum"), 0.0
        # Nothing here reads a tensor, so the next step's work is queued while a GPU is still busy with this one.
        self.step_metrics = {"train_loss": loss, "lr": optimizer.param_groups[0]["lr"], "grad_norm": self._grad_norm}
        self.val_metrics = {}
        self.state.tokens += self._batch.step_tokens
        self.state.padding += self._batch.step_padding
        self._skipped_steps = self._skipped_steps + ~self._grad_norm.isfinite()
        self.flops += self.step_flops(self._batch)
        if self.logs_steps:
            self._log(self.step_metrics, prog_bar="train_loss")

    def step_flops(self, batch: MicroBatch) -> int:
        """Without padding, Muon and what is computed twice."""
        config, tokens = self.model.config, batch.step_tokens - batch.step_shared
        scored = len(batch.negatives.ids) if batch.negatives else config.vocab_size
        head = (6 if parts_of(self.model.lm_head)[0].requires_grad else 4) * config.d_model * scored
        blocks = flops_per_token(config, 0, batch.step_context, frozen=bool(self.options.lora_rank))
        return tokens * blocks + batch.step_supervised * head

    def _count_skipped_steps(self) -> None:
        self.state.skipped_steps += int(self._skipped_steps)
        self._skipped_steps = 0

    def on_validation_epoch_start(self) -> None:
        self._count_skipped_steps()
        size = 5 + len(self.further_metrics)
        self._val_sums = {source: torch.zeros(size, dtype=torch.float64) for source in self.datamodule.data.val}

    def validation_step(self, batch: MicroBatch, batch_idx: int) -> None:
        if len(batch.inputs):
            with self.uncompiled():
                sums = self.validation_sums(batch, batch.hidden_states(self.model)).cpu()
            self._val_sums[batch.source][: len(sums)] += sums

    def validation_sums(self, batch: MicroBatch, hidden: Tensor) -> Tensor:
        """`loss_sums`. A stage with `further_metrics` appends the count that they are means over, and their sums."""
        return loss_sums(token_losses(hidden, self.model.lm_head.weight, batch.targets), batch.targets, self.stop_id)

    @property
    def further_metrics(self) -> tuple[str, ...]:
        return ()

    def general_metrics(self) -> dict[str, float]:
        """Of anything but the stage's own data."""
        return {}

    def on_validation_epoch_end(self) -> None:
        data, sums = self.datamodule.data, torch.stack(list(self._val_sums.values()))
        if self.trainer.world_size > 1:
            sums = self.trainer.strategy.reduce(sums.to(self.device), reduce_op="sum")
        rows = {name: row for name, row in zip(data.val, sums.cpu(), strict=True) if row[3]}
        means = {name: Means.of(row[:4], data.val[name]) for name, row in rows.items()}
        weights = {name: data.val_weights[name] / sum(map(data.val_weights.get, means)) for name in means}  # type: ignore[arg-type]
        overall = Means.weighted(means, weights).metrics("val_")
        each = {name: means[name].metrics("val_") for name in sorted(means)}
        for at, key in enumerate(self.further_metrics, 5):
            for name, row in rows.items():
                each[name][key] = float(row[at] / row[4])
            overall[key] = sum(weights[name] * each[name][key] for name in rows)
        by_source = {f"{key}/{name}": each[name][key] for name in each for key in overall}
        overall |= self.general_metrics()
        if not self.trainer.sanity_checking or self.trainer.num_sanity_val_steps == float("inf"):
            self.val_metrics = overall | {"val_sources": each}
        self._log(overall | by_source, prog_bar="val_loss")

    def _log(self, metrics: dict[str, Any], prog_bar: str) -> None:
        if self.trainer.loggers and self.trainer.state.fn == "fit":  # Lightning would count a step before it is done
            metrics = metrics | {"step": float(self.global_step + self.trainer.training)}
        for name, value in metrics.items():  # they are the same on all ranks
            # Lightning would wait for the device to copy a number there, and to read a tensor for an absent bar.
            value = torch.as_tensor(value) if self.trainer.training else value
            shown = name == prog_bar and self.trainer.progress_bar_callback is not None
            self.log(name, value, prog_bar=shown, sync_dist=not self.trainer.training, reduce_fx="max")

    def setup(self, stage: str) -> None:
        trainer, datamodule = self.trainer, self.datamodule
        self.settings, self.tokenizer = (
            self.settings.model_copy(update={self.stage: datamodule.options}),
            datamodule.tokenizer,
        )
        if stage == "fit":
            self._fit_into(trainer)
        name = "bf16" if "bf16" in trainer.precision else "fp16" if "16" in trainer.precision else "fp32"
        self.use_precision(PrecisionConfig(trainer.strategy.root_device, name, self.precision_reason))
        self._step_loss = 0.0
        vars(self).pop("_induction_head", None)
        self._wholly_compiled = self.compiled and self.precision.device.type in BOUND_BY_MEMORY
        if self.compiled:  # the blocks share one compilation, so depth costs no time
            for block in self.model.blocks:
                block.compile()

    def _fit_into(self, trainer: Any) -> None:
        limit, accumulation = trainer.limit_train_batches, trainer.accumulate_grad_batches
        if isinstance(limit, int) and limit % accumulation and not trainer.fast_dev_run:
            raise UserError(f"limit_train_batches must be a multiple of accumulate_grad_batches ({accumulation}).")
        if self.state.tokens and not trainer.global_step:  # under a second Trainer, a new stage begins
            self.provenance, self.state = vars(self).pop("_provenance_at_end", self.provenance), TrainState()
        if trainer.max_steps == -1 and not self.datamodule.planned:  # for `estimated_stepping_batches`
            trainer.fit_loop.epoch_loop.max_steps = self.datamodule.data.max_steps or -1
        if not any(isinstance(callback, Schedule) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, Schedule())
            trainer.callbacks[0].setup(trainer, self, "fit")

    def on_train_end(self) -> None:
        self._count_skipped_steps()
        if not self.datamodule.planned:
            self._provenance_at_end = provenance_so_far(self)

    def use_precision(self, precision: PrecisionConfig) -> None:
        self.precision = precision
        tune_allocator(precision.device)
        hold_frozen_weights(self.model, precision.precision)
        quick = precision.device.type == "cpu" and precision.precision != "fp16" and not self.rounds_exactly
        use_cpu_kernels(self.model, precision.precision, self.seq_len, self.compiled, wanted=quick)
        narrow = precision.precision == "bf16" and (quick or precision.device.type in BOUND_BY_MEMORY)
        self.model.residual_dtype = torch.bfloat16 if narrow else None  # FP16 lacks the range

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """For shapes that training never sees, on weights that stay as they are."""
        with torch.compiler.set_stance("force_eager") if self.compiled else nullcontext(), parametrize.cached():
            yield

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is None:
            raise UserError("This strategy trained in other processes. Save there with ModelCheckpoint, or use 'ddp'.")
        self._count_skipped_steps()
        checkpoint |= checkpoint_entries(self)
        given = checkpoint.get("hyper_parameters", {})  # a subclass's. The settings are there already, as plain values
        checkpoint["hyper_parameters"] = {key: value for key, value in given.items() if not isinstance(value, Settings)}
        if self.trainer.is_global_zero:
            pin_tokenizer(self.datamodule.settings.data_folder)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer:  # else `load_from_checkpoint` calls this, for a subclass
            restore(self, checkpoint)
            hold_frozen_weights(self.model, self.precision.precision, checkpoint["state_dict"])

    def reshaped(self, settings: Settings, start: SavedModel, given: bool) -> SavedModel:
        """The model to train, if it is to have another shape than `start`. A resumed stage's is `given`."""
        if start.tokenizer.chat_format.labels:
            raise UserError("The starting model is a specialist, which can only learn labels. Give --stage sft.")
        return start

    def adapt(self, start: SavedModel) -> None:
        """Prepare a trained model for this stage."""

    @property
    def stop_id(self) -> int:
        raise NotImplementedError

    def prompt_ids(self, prompt: str) -> list[int]:
        raise NotImplementedError


class PretrainModule(StageModule):
    """Predicts every next token."""

    stage = "pretrain"

    def setup(self, stage: str) -> None:
        super().setup(stage)
        untouched = not (self.model.blocks[0].mlp.w2.weight.any() or self.provenance["stages"] or self.state.tokens)  # type: ignore[union-attr, operator]
        if stage == "fit" and self.settings.pretrain.start_from_counts and untouched:
            start_from_counts(self.model, self.datamodule.data.sample_ids(COUNTED_TOKENS), self.settings.seed)

    @property
    def stop_id(self) -> int:
        return self.datamodule.tokenizer.chat_format.document_end

    def prompt_ids(self, prompt: str) -> list[int]:
        """As from the middle of a document: after its opening id, a model of books writes a title page."""
        return self.datamodule.tokenizer.encode(prompt)
