"""Supervised fine-tuning (SFT): predicting the assistant's answers in chats."""

from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor

from niels_gpt.config.settings import Settings
from niels_gpt.data.examples import Example
from niels_gpt.evaluation.fields import infer_schema, widened
from niels_gpt.evaluation.log_probs import log_probability_chunks
from niels_gpt.evaluation.questions import task_of
from niels_gpt.runs.provenance import ChatTask
from niels_gpt.runtime.errors import UserError
from niels_gpt.training.batch import MicroBatch
from niels_gpt.training.chat import ChatModule, collate_chats
from niels_gpt.training.classifier import ClassifierModule
from niels_gpt.training.datamodule import StageDataModule
from niels_gpt.training.replay import Replay, plan_replay
from niels_gpt.training.speedups.int8_lora import Int8LoRA


class SFTDataModule(StageDataModule):
    """Lays whole chats end to end, several to a row."""

    stage = "sft"
    replay: Replay | None = None  # general data against forgetting, which the module sets

    def examples(self, step: int) -> list[Example]:
        return super().examples(step) + (self.replay.of_step(step) if self.replay else [])

    def collate(self, examples: list[Example], max_batches: int) -> list[MicroBatch]:
        return collate_chats(examples, self.usual_rows, self.data.seq_len, max_batches, self.pads)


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
        return [*super().default_callbacks(), Int8LoRA()]

    def remembered_task(self) -> ChatTask:
        task = task_of(self.datamodule.data, earlier := self.provenance.get("task", {}))
        return task | {"schema": widened(self._schema, earlier.get("schema"))} if self._schema else task

    @cached_property
    def _schema(self) -> dict[str, Any] | None:
        tokenizer = self.datamodule.tokenizer
        return None if tokenizer.chat_format.labels else infer_schema(self.datamodule.data.train, tokenizer)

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
            self.meter.other_metrics["val_general_loss"] = self.mean_loss(replay.held_out)
        super().on_validation_epoch_end()
