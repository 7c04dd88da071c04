"""Pretraining: predicting every next token of plain text."""

import math

from lightning.pytorch import Callback

from niels_gpt.data.examples import Example
from niels_gpt.training.callbacks.schedule import Schedule
from niels_gpt.training.datamodule import StageDataModule
from niels_gpt.training.module import StageModule
from niels_gpt.training.optim import Recipe
from niels_gpt.training.speedups.bf16_residual import BF16Residual
from niels_gpt.training.speedups.bigram_init import BigramInit, bigram_recipe
from niels_gpt.training.speedups.cpu_kernels import CPUKernels
from niels_gpt.training.speedups.induction_head import HoldInductionHead
from niels_gpt.training.speedups.shared_updates import SharedUpdates, shared_recipe
from niels_gpt.training.speedups.short_context import shortened


class PretrainDataModule(StageDataModule):
    """Cuts the joined documents into sequences of equal length, one to a row."""

    stage = "pretrain"

    def rank_share(self, count: int) -> slice:
        """Each rank gets neighbouring sequences, so that a sampled softmax's groups stay together."""
        _, rank, world_size = self._layout
        return slice(math.ceil(count * rank / world_size), math.ceil(count * (rank + 1) / world_size))

    def examples(self, step: int) -> list[Example]:
        return shortened(super().examples(step), self.settings.pretrain.short_context, step)


class PretrainModule(StageModule):
    """Trains on every position of a sequence."""

    stage = "pretrain"

    @property
    def starts_from_counts(self) -> bool:
        """Whether the model is new, and is to be initialised from bigram counts."""
        return self.settings.pretrain.start_from_counts and not (self.provenance["base"] or self.provenance["stages"])

    def default_callbacks(self) -> list[Callback]:
        callbacks = [Schedule(), HoldInductionHead(), CPUKernels(), BF16Residual()]
        shared_updates = None
        if rank := self.settings.pretrain.shared_updates:  # also for a trained model, whose checkpoint may yet resume
            callbacks.append(shared_updates := SharedUpdates(rank))
        return [*callbacks, BigramInit(shared_updates)] if self.starts_from_counts else callbacks

    def default_recipe(self) -> Recipe:
        recipe = super().default_recipe()
        if not self.starts_from_counts:
            return recipe
        recipe = bigram_recipe(recipe, self.model.config.d_model)
        return shared_recipe(recipe) if self.settings.pretrain.shared_updates else recipe

    @property
    def stop_id(self) -> int:
        return self.datamodule.tokenizer.chat_format.document_end

    def prompt_ids(self, prompt: str) -> list[int]:
        """It leaves out the token that opens a document, or a model of books would write a title page."""
        return self.datamodule.tokenizer.encode(prompt)
