"""Supervised fine-tuning (SFT): predicting the assistant's answers in chats."""

import math
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor

from niels_gpt.config.settings import Settings
from niels_gpt.data.examples import Example
from niels_gpt.evaluation.log_probs import log_probability_chunks, token_losses
from niels_gpt.runtime.errors import UserError
from niels_gpt.training.batch import MicroBatch, collate_padded
from niels_gpt.training.callbacks.schedule import Schedule
from niels_gpt.training.chat import ChatModule
from niels_gpt.training.classifier import ClassifierModule
from niels_gpt.training.datamodule import StageDataModule
from niels_gpt.training.replay import Replay, plan_replay
from niels_gpt.training.speedups.bf16_residual import BF16Residual
from niels_gpt.training.speedups.cpu_kernels import CPUKernels
from niels_gpt.training.speedups.induction_head import HoldInductionHead
from niels_gpt.training.varlen import varlen_rows


class SFTDataModule(StageDataModule):
    """Lays whole chats end to end, several to a row."""

    stage = "sft"
    replay: Replay | None = None  # general data against forgetting, which the module sets

    def examples(self, step: int) -> list[Example]:
        return super().examples(step) + (self.replay.of_step(step) if self.replay else [])

    def collate(self, examples: list[Example], max_batches: int) -> list[MicroBatch]:
        return collate_chats(examples, self.usual_rows, self.data.seq_len, max_batches, self.pads)


def collate_chats(chats: list[Example], rows: int, seq_len: int, max_batches: int, pads: bool) -> list[MicroBatch]:
    """Lay chats into micro-batches of `rows * seq_len` tokens, or larger ones to keep within `max_batches`."""
    max_tokens, chats_per_batch = rows * seq_len, math.ceil(len(chats) / max_batches)
    if pads:
        # Positions restart with each chat, so a row may be wider than the context. Up to twice that saves padding.
        max_width = seq_len * min(rows, chats_per_batch, 2)
        return collate_padded(chats, max_tokens, max_batches, max_width, bucketed=True)
    longest = max((len(ids) - 1 for ids, _ in chats), default=0)
    return [MicroBatch.of(*row) for row in varlen_rows(chats, max(max_tokens, chats_per_batch * longest))]


class SFTModule(ChatModule):
    """Trains on the assistant's answers."""

    stage = "sft"
    datamodule: SFTDataModule

    def __new__(cls, settings: Settings | None = None, *args: Any, **kwargs: Any) -> Any:
        """Users build this class from any SFT settings. Those with `label_layers` ask for a classifier instead."""
        if not (isinstance(settings, Settings) and settings.sft.label_layers):
            return super().__new__(cls)
        if cls is not SFTModule:
            cure = f"Derive {cls.__name__} from ClassifierModule, or set sft.label_layers to None"
            raise UserError(f"These settings train a classifier. {cure}.")
        return ClassifierModule(settings, *args, **kwargs)

    def default_callbacks(self) -> list[Callback]:
        return [Schedule(), HoldInductionHead(), CPUKernels(), BF16Residual()]

    def on_fit_start(self) -> None:
        self.datamodule.replay = plan_replay(self)

    @property
    def extra_metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("val_exact_match",) if self.settings.sft.best_by == "exact_match" else ()

    def score_batch(self, batch: MicroBatch, hidden: Tensor) -> None:
        super().score_batch(batch, hidden)
        if self.extra_metrics:
            self.meter.add_examples(batch.source, val_exact_match=self._exact_matches(batch, hidden))

    def _exact_matches(self, batch: MicroBatch, hidden: Tensor) -> Tensor:
        """Whether greedy decoding would give each answer. It would if all its tokens are the likeliest."""
        targets = self.targets(batch)
        chunks = log_probability_chunks(self.model, hidden[: len(targets)], targets)
        wrong = torch.cat([log_probs.argmax(-1) for _, log_probs, _ in chunks]) != targets
        # An answer ends at its stop token, and is right if the count of wrong tokens has not grown since the last.
        wrong_so_far = wrong.cumsum(0)[targets == self.stop_id]
        return wrong_so_far.diff(prepend=wrong_so_far.new_zeros(1)) == 0

    def on_validation_epoch_end(self) -> None:
        if replay := self.datamodule.replay:
            self.meter.other_metrics["val_general_loss"] = self._mean_loss(replay.held_out)
        super().on_validation_epoch_end()

    def _mean_loss(self, examples: list[Example]) -> float:
        total = count = 0.0
        for batch in collate_chats(examples, 1, self.seq_len, len(examples), self.datamodule.pads):
            batch = batch.to(self.device)
            with self.eager(), self.precision.autocast():
                losses = token_losses(self.model, batch.hidden_states(self.model), batch.targets)
            total, count = total + float(losses.sum()), count + batch.supervised
        return total / count
