"""What the stages that train on chats share: the stop token, frozen embeddings, and prompts as a user's turn."""

import torch

from niels_gpt.evaluation.questions import task_of
from niels_gpt.runs.provenance import ChatTask
from niels_gpt.runtime.chat_format import ChatFormat
from niels_gpt.runtime.model import GPT
from niels_gpt.training.lora import embeddings_dominate, freeze_embeddings
from niels_gpt.training.module import StageModule

TWIN_DISTANCE = 0.25  # as a share of the usual distance between rows


class ChatModule(StageModule):
    """Its batches supervise nothing but the assistant's text and its stop token."""

    def prepare_weights(self) -> None:
        assert self.tokenizer  # these stages always start from a trained model
        untrained_ids = self.provenance["untrained_ids"]
        init_stop_token(self.model, self.tokenizer.chat_format, untrained_ids)
        wanted = self.options.freeze_embeddings  # type: ignore[attr-defined]
        if (embeddings_dominate(self.model) if wanted is None else wanted) and not self.options.lora_rank:
            freeze_embeddings(self.model, untrained_ids)

    def remembered_task(self) -> ChatTask:
        return task_of(self.datamodule.data, self.provenance.get("task", {}))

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
