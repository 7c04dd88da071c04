"""A model's metrics on text and chats: its loss, and whether its own answers are right, stop or go round in circles."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from niels_gpt.common.console import log, progress
from niels_gpt.data.examples import Example, halves
from niels_gpt.data.labels import label_key, rows_have_labels, spellings
from niels_gpt.data.packing import IGNORE_INDEX, pack
from niels_gpt.evaluation.answering import TOO_LONG, Answerer, Prediction
from niels_gpt.evaluation.grading import grade, wilson_interval
from niels_gpt.evaluation.held_out import ScoredData
from niels_gpt.evaluation.likelihood import Continuation, likelihoods
from niels_gpt.evaluation.log_probs import token_losses
from niels_gpt.evaluation.metrics import Means, loss_sums
from niels_gpt.evaluation.questions import Question
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runtime.model import GPT

SEQUENCES_PER_PACK, BATCH_TOKENS = 64, 2048


def loss_metrics(saved: SavedModel, data: ScoredData) -> dict[str, Any]:
    chat_format = saved.tokenizer.chat_format
    stop_id = chat_format.document_end if data.content == "text" else chat_format.stop_id
    means, tokens, pairs = {}, 0, []
    for name, source in data.sources.items():
        examples, sums = source.for_scoring(data.max_tokens), torch.zeros(4, dtype=torch.float64)
        if data.content == "preferences":
            pairs += (both := list(map(halves, examples)))
            examples = [chosen for chosen, _ in both]
        with progress(f"scoring {name}") as update:
            for start in range(0, len(examples), SEQUENCES_PER_PACK):
                for losses, targets in _losses(saved.model, examples[start : start + SEQUENCES_PER_PACK], data.seq_len):
                    sums += loss_sums(losses.double(), targets, stop_id)
                    tokens += len(targets)
                    update(start / len(examples), f"{tokens:,} tokens")
        means[name] = Means.of(sums, source)
    metrics = {**Means.weighted(means, data.weights).metrics(), "tokens": tokens, "seq_len": data.seq_len}
    return metrics | (_preference_metrics(saved.model, pairs) if pairs else {})


def _preference_metrics(model: GPT, pairs: list[tuple[Example, Example]]) -> dict[str, Any]:
    """How often the chosen answer is the likelier per token."""
    groups = [[Continuation(tuple(ids.tolist()), int(np.sum(answer))) for ids, answer in pair] for pair in pairs]  # type: ignore[arg-type]
    found: dict[Continuation, float] = {}
    with progress("comparing the answers") as update:
        for batch in likelihoods(model, groups):
            found |= {chat: likelihood.log_probability / chat.length for chat, likelihood in batch.items()}
            update(len(found) / (2 * len(pairs)), f"{len(found) // 2:,} pairs")
    share = fmean(found[chosen] > found[rejected] for chosen, rejected in groups)
    return {"pairs": len(pairs), "accuracy": share, "accuracy_interval": wilson_interval(share, len(pairs))}


def _losses(model: GPT, examples: list[Example], seq_len: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The losses of the scored tokens and those tokens, a batch at a time."""
    for inputs, targets, positions in pack(examples, seq_len).micro_batches(BATCH_TOKENS):
        hidden = model.hidden_states(inputs.to(model.device), None if positions is None else positions.to(model.device))
        scored = targets != IGNORE_INDEX
        losses = token_losses(hidden[scored], model.lm_head.weight, targets[scored].to(model.device))
        yield losses.cpu(), targets[scored]


def answer_metrics(
    saved: SavedModel, questions: list[Question], trained: list[Question], cap: int | None = None
) -> tuple[dict[str, Any], list[Prediction]]:
    """The scores of the model's answers, and the answers. A label that is right has its row's spelling."""
    with progress("answering") as update:
        predictions = Answerer(saved, cap=cap)(questions, update)
    if unanswered := sum(prediction.text is None for prediction in predictions):
        log(f"{unanswered:,} of {len(questions):,} rows count as wrong, because {TOO_LONG}.")
    if not _ask_for_labels(saved, questions, trained):
        return grade(questions, predictions, False, trained), predictions

    spelling = spellings(answer for question in questions for answer in question.answers)

    def respelled(text: str) -> str:
        return spelling.get(label_key(text), text)

    def with_one_spelling(rows: list[Question]) -> list[Question]:
        return [row._replace(answers=list(map(respelled, row.answers))) for row in rows]

    predictions = [said._replace(text=said.text and respelled(said.text)) for said in predictions]
    scores = grade(with_one_spelling(questions), predictions, True, with_one_spelling(trained))
    return scores, [
        said._replace(text=next((answer for answer in asked.answers if respelled(answer) == said.text), said.text))
        for asked, said in zip(questions, predictions, strict=True)
    ]


def _ask_for_labels(saved: SavedModel, questions: list[Question], trained: list[Question]) -> bool:
    """Whether the right answers are labels: mostly the model's own, or by the rule that `--config task` follows."""
    if labels := set(map(label_key, saved.tokenizer.chat_format.labels or ())):
        if unknown := sum(labels.isdisjoint(map(label_key, question.answers)) for question in questions):
            log(f"{unknown:,} of {len(questions):,} rows have an answer that is none of the model's labels.")
        return unknown <= len(questions) / 2
    rows = [(question.text, question.answers[0]) for question in questions]
    known = [(question.text, question.answers[0]) for question in trained]
    is_known = set(spellings(answer for _, answer in known)).issuperset(label_key(answer) for _, answer in rows)
    return rows_have_labels(rows + known if is_known else rows)
