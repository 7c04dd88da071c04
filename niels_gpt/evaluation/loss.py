"""Loss, perplexity and bits per byte, as training and `evaluate` both report them, and accuracy on preferences."""

import math
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from niels_gpt.common.console import progress
from niels_gpt.data.examples import Example, Examples, halves
from niels_gpt.data.packing import IGNORE_INDEX, pack
from niels_gpt.data.varlen import varlen_rows
from niels_gpt.evaluation.held_out import ScoredData
from niels_gpt.evaluation.log_probs import Continuation, likelihoods, token_losses
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.scores import wilson_interval
from niels_gpt.runtime.kernels import for_decoding
from niels_gpt.runtime.model import GPT

SEQUENCES_PER_PACK, BATCH_TOKENS = 64, 2048


def loss_sums(losses: Tensor, targets: Tensor, stop_id: int) -> Tensor:
    """Return the summed loss and the count of the scored tokens, then the same without the stop tokens."""
    scored = targets != IGNORE_INDEX
    text = scored & (targets != stop_id)
    return torch.stack((losses.sum(), scored.sum(), (losses * text).sum(), text.sum()))


class Means(NamedTuple):
    """The means per token from which loss, perplexity and bits per byte follow."""

    loss: float
    text_loss: float
    bytes_per_token: float

    @classmethod
    def of(cls, sums: Tensor, examples: Examples) -> Self:
        loss, tokens, text_loss, text_tokens = sums.tolist()
        index = examples.index  # Its bytes per token are exact if all examples were scored, and unbiased if not.
        return cls(loss / tokens, text_loss / text_tokens, float(index["bytes"].sum() / index["text_tokens"].sum()))

    @classmethod
    def weighted(cls, sources: Mapping[str, Self], weights: Mapping[str, float]) -> Self:
        shares = ([weights[name] * mean for mean in means] for name, means in sources.items())
        return cls(*map(sum, zip(*shares, strict=True)))

    def metrics(self, prefix: str = "") -> dict[str, float]:
        return {
            f"{prefix}loss": self.loss,
            f"{prefix}perplexity": math.exp(min(self.loss, 700)),
            f"{prefix}bits_per_byte": self.text_loss / math.log(2) / self.bytes_per_token,
        }


@torch.no_grad()
def loss_metrics(saved: SavedModel, data: ScoredData) -> dict[str, Any]:
    chat_format = saved.tokenizer.chat_format
    stop_id = chat_format.document_end if data.content == "text" else chat_format.stop_id
    means, tokens, pairs = {}, 0, []
    for name, source in data.sources.items():
        examples, sums = source.for_scoring(data.max_tokens), torch.zeros(4, dtype=torch.float64)
        if data.content == "preferences":
            both = [halves(example) for example in examples]
            pairs += both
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
    """Measure how often the chosen answer is the likelier per token."""
    groups = [[Continuation(tuple(ids.tolist()), int(np.sum(answer))) for ids, answer in pair] for pair in pairs]  # type: ignore[arg-type]
    found = likelihoods(model, groups, "comparing the answers")
    per_token = {answer: likelihood.log_probability / answer.length for answer, likelihood in found.items()}
    share = fmean(per_token[chosen] > per_token[rejected] for chosen, rejected in groups)
    return {"pairs": len(pairs), "accuracy": share, "accuracy_interval": wilson_interval(share, len(pairs))}


def _losses(model: GPT, examples: list[Example], seq_len: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the losses of the scored tokens and their ids, a batch at a time."""
    batches: Iterable[tuple[Any, ...]]
    # Without padding, a system turn that the chats share is computed once. A user's own attention needs a mask.
    if examples[0].supervised is not None and model.device.type == "cpu" and not model.config.model_code:
        batches = varlen_rows(examples, BATCH_TOKENS)
    else:
        batches = ((*batch, None) for batch in pack(examples, seq_len).micro_batches(BATCH_TOKENS))
    quick = for_decoding(model, "fp32_native")
    for inputs, targets, positions, mask in batches:
        positions = None if positions is None else positions.to(model.device)
        hidden = quick.hidden_states(inputs.to(model.device), positions, mask=mask)
        scored = targets != IGNORE_INDEX
        losses = token_losses(model, hidden[scored], targets[scored].to(model.device))
        yield losses.cpu(), targets[scored]
