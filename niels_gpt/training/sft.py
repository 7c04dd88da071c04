"""Supervised fine-tuning on chats."""

from dataclasses import replace

import torch
from torch import Tensor

from niels_gpt.config.settings import Settings
from niels_gpt.data.labels import stage_chats
from niels_gpt.evaluation.log_probs import log_probability_chunks, token_losses
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runtime.errors import UserError
from niels_gpt.training import specialist
from niels_gpt.training.batches import MicroBatch
from niels_gpt.training.frozen import freeze_tables, tables_dominate
from niels_gpt.training.modules import StageModule
from niels_gpt.training.recipe import Recipe
from niels_gpt.training.replay import replay_for
from niels_gpt.training.start import seed_stop_row


class ChatModule(StageModule):
    """Its batches have no targets but the assistant's text and its stop token."""

    def adapt(self, start: SavedModel) -> None:
        seed_stop_row(start)
        wanted = self.options.freeze_embeddings  # type: ignore[attr-defined]
        if (tables_dominate(start.model) if wanted is None else wanted) and not self.options.lora_rank:
            freeze_tables(start.model, start.untrained_ids)

    @property
    def stop_id(self) -> int:
        return self.datamodule.tokenizer.chat_format.stop_id

    def prompt_ids(self, prompt: str) -> list[int]:
        tokenizer = self.datamodule.tokenizer
        return tokenizer.chat_format.encode_prompt([{"role": "user", "content": prompt}], tokenizer.encode)


class SFTModule(ChatModule):
    """Predicts the assistant's answers."""

    stage = "sft"
    _table_decay_steps: float | None = None  # a specialist's, which follow from its data

    def reshaped(self, settings: Settings, start: SavedModel, given: bool) -> SavedModel:
        knows_labels = bool(start.tokenizer.chat_format.labels)
        if knows_labels and settings.sft.lora_rank:
            raise UserError("The starting model is a specialist, which trains whole layers. Leave out sft.lora_rank.")
        if given if knows_labels else not settings.sft.label_layers:
            return start
        try:
            chats = stage_chats(settings, self.stage)
        except UserError:
            if knows_labels:  # a checkpoint opens without its data
                return start
            raise
        return specialist.as_specialist(start, chats, settings.sft.label_layers)

    def adapt(self, start: SavedModel) -> None:
        if self.is_specialist:
            specialist.leave_out_zeros(start.model, start.tokenizer.chat_format)
        else:
            super().adapt(start)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and self.is_specialist:
            specialist.train_rows_of(self.model, self.datamodule.data)
            self._table_decay_steps = specialist.table_decay_steps(self.datamodule.data)

    @property
    def recipe(self) -> Recipe:
        return replace(super().recipe, table_decay_steps=self.options.table_decay_steps or self._table_decay_steps)

    def on_fit_start(self) -> None:
        self.datamodule.replay = replay_for(self)

    def compute_loss(self, batch: MicroBatch) -> Tensor:
        if not self.is_specialist:
            return super().compute_loss(batch)
        hidden = batch.hidden_states(self.model)[: batch.supervised]
        stop_id = self.tokenizer.chat_format.stop_id  # type: ignore[union-attr]
        return specialist.label_loss(self.model, hidden, self.targets(batch), stop_id)

    @property
    def further_metrics(self) -> tuple[str, ...]:
        return ("val_exact_match",) if self.settings.sft.best_by == "exact_match" else ()

    def validation_sums(self, batch: MicroBatch, hidden: Tensor) -> Tensor:
        """Greedy decoding gives an answer exactly if each of its tokens is the likeliest, so none is generated."""
        sums = super().validation_sums(batch, hidden)
        if not self.further_metrics:
            return sums
        targets = self.targets(batch)
        chunks = log_probability_chunks(hidden[: len(targets)], self.model.lm_head.weight, targets)
        wrong = torch.cat([log_probs.argmax(-1) for _, log_probs, _ in chunks]) != targets
        so_far = wrong.cumsum(0)[targets == self.stop_id]
        exact = so_far.diff(prepend=so_far.new_zeros(1)) == 0
        return torch.cat((sums, sums.new_tensor([len(exact), int(exact.sum())])))

    def general_metrics(self) -> dict[str, float]:
        data = self.datamodule
        if not data.replay:
            return {}
        total = count = 0.0
        for batch in data.laid_out(held_out := data.replay.held_out, data.data.seq_len, len(held_out)):
            batch = batch.to(self.device)
            with self.uncompiled(), self.precision.autocast():
                losses = token_losses(batch.hidden_states(self.model), self.model.lm_head.weight, batch.targets)
            total, count = total + float(losses.sum()), count + batch.supervised
        return {"val_general_loss": total / count}
