"""What the stages that train on chats share: the stop token, frozen embeddings, and prompts as a user's turn."""

import math

import torch
from lightning.pytorch import Callback

from niels_gpt.data.examples import Example
from niels_gpt.data.varlen import varlen_rows
from niels_gpt.evaluation.log_probs import token_losses
from niels_gpt.evaluation.questions import task_of
from niels_gpt.runs.provenance import ChatTask
from niels_gpt.runtime.chat_format import ChatFormat
from niels_gpt.runtime.model import GPT
from niels_gpt.training.batch import MicroBatch, collate_padded
from niels_gpt.training.callbacks.schedule import Schedule
from niels_gpt.training.lora import embeddings_dominate, freeze_embeddings
from niels_gpt.training.model_setup import starting_model
from niels_gpt.training.module import StageModule
from niels_gpt.training.speedups.bf16_residual import BF16Residual
from niels_gpt.training.speedups.cpu_kernels import CPUKernels
from niels_gpt.training.speedups.induction_head import HoldInductionHead

TWIN_DISTANCE = 0.25  # as a share of the usual distance between rows


def collate_chats(chats: list[Example], rows: int, seq_len: int, max_batches: int, pads: bool) -> list[MicroBatch]:
    """Lay chats into micro-batches of `rows * seq_len` tokens, or larger ones to keep within `max_batches`."""
    max_tokens, chats_per_batch = rows * seq_len, math.ceil(len(chats) / max_batches)
    if pads:
        # Positions restart with each chat, so a row may be wider than the context. Up to twice that saves padding.
        max_width = seq_len * min(rows, chats_per_batch, 2)
        return collate_padded(chats, max_tokens, max_batches, max_width, bucketed=True)
    longest = max((len(ids) - 1 for ids, _ in chats), default=0)
    return [MicroBatch.of(*row) for row in varlen_rows(chats, max(max_tokens, chats_per_batch * longest))]


class ChatModule(StageModule):
    """Its batches supervise nothing but the assistant's text and its stop token."""

    def prepare_weights(self) -> None:
        assert self.tokenizer  # these stages always start from a trained model
        untrained_ids = self.provenance["untrained_ids"]
        init_stop_token(self.model, self.tokenizer.chat_format, untrained_ids)
        wanted = self.options.freeze_embeddings  # type: ignore[attr-defined]
        if (embeddings_dominate(self.model) if wanted is None else wanted) and not self.options.lora_rank:
            freeze_embeddings(self.model, untrained_ids)

    def default_callbacks(self) -> list[Callback]:
        return [Schedule(), HoldInductionHead(), CPUKernels(), BF16Residual()]

    def remembered_task(self) -> ChatTask:
        """A stage that names no columns keeps those that the model knew, and with them its schema."""
        earlier = self.provenance.get("task", {})
        known = earlier | task_of(self.datamodule.data, earlier)
        task: ChatTask = {"columns": known["columns"]} if "columns" in known else {}
        if "schema" in earlier and known.get("columns") == earlier.get("columns"):
            task["schema"] = earlier["schema"]
        return task

    def reopen_starting_model(self) -> GPT:
        """The model as it was before this stage's first step."""
        start = starting_model(self.settings, self.stage)
        assert start
        init_stop_token(start.model, start.tokenizer.chat_format, start.untrained_ids)
        return start.model.to(self.device)

    def mean_loss(self, examples: list[Example]) -> float:
        """The cross-entropy of the examples' supervised tokens, during validation."""
        total = count = 0.0
        for batch in collate_chats(examples, 1, self.seq_len, len(examples), self.datamodule.pads):
            batch = batch.to(self.device)
            with self.eager(), self.precision.autocast():
                losses = token_losses(self.model, batch.hidden_states(self.model), batch.targets)
            total, count = total + float(losses.sum()), count + batch.supervised
        return total / count

    @property
    def stop_id(self) -> int:
        return self.datamodule.tokenizer.chat_format.stop_id

    def prompt_ids(self, prompt: str) -> list[int]:
        tokenizer = self.datamodule.tokenizer
        return tokenizer.chat_format.encode_prompt([{"role": "user", "content": prompt}], tokenizer.encode)


@torch.no_grad()
def init_stop_token(model: GPT, chat_format: ChatFormat, untrained_ids: list[int]) -> None:
    """Let an unused stop token begin as a copy of the token that ends documents.

    Pretraining pushes all unused rows to one spot, far from every prediction, and fine-tuning is slow to undo that.
    An import does not do this itself, so that it gives the model's own logits.
    """
    stop, end = chat_format.stop_id, chat_format.document_end
    if stop not in untrained_ids:
        return
    head = model.lm_head.weight
    distances = torch.cdist(head[stop, None], head)[0]
    distances[[stop, end]] = torch.inf
    if distances.min() < TWIN_DISTANCE * distances.median():  # a row without a twin has been trained after all
        for layer in filter(None, (model.lm_head, model.tok_emb)):
            layer.weight[stop] = layer.weight[end]
