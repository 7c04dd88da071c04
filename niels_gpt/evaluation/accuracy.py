"""A task's score, with its standard error and its chance level."""

import math
from statistics import fmean, stdev

from niels_gpt.checkpoint import SavedModel
from niels_gpt.console import progress, say
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.evaluation.held_out import default_window
from niels_gpt.evaluation.items import Item
from niels_gpt.evaluation.likelihood import Continuation, Likelihood, likelihoods
from niels_gpt.runtime.errors import UserError


def score_task(saved: SavedModel, name: str, items: list[Item]) -> dict[str, float | None]:
    items, groups = _fitting(saved, name, items)
    found: dict[Continuation, Likelihood] = {}  # one value for equal choices, so that they tie exactly
    total = len({choice for group in groups for choice in group})
    with progress(name) as update:
        for batch in likelihoods(saved.model, groups):
            found |= batch
            update(len(found) / total, f"{len(found):,} of {total:,} choices")

    if len(items[0].choices) == 1:  # nothing to choose from: the model must come up with it
        chance = fmean(saved.model.config.vocab_size**-choice.length for (choice,) in groups)
        hits = {"accuracy": [found[choice].greedy for (choice,) in groups]}
    else:
        chance = fmean(1 / len(group) for group in groups)
        scored = [
            (item, [found[choice].log_probability for choice in group])
            for item, group in zip(items, groups, strict=True)
        ]
        hits = {"accuracy": [_wins(item.answer, scores) for item, scores in scored]}
        if any(item.context for item in items):  # whole sentences are compared as they are
            hits["accuracy_norm"] = [_wins(item.answer, _per_character(item, scores)) for item, scores in scored]

    figures: dict[str, float | None] = {"items": len(items), "chance": chance}
    for key, values in hits.items():
        figures[key] = fmean(values)
        figures[f"{key}_stderr"] = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return figures


def _wins(answer: int, scores: list[float]) -> bool:
    """A tie is not a win."""
    return all(scores[answer] > score for choice, score in enumerate(scores) if choice != answer)


def _per_character(item: Item, scores: list[float]) -> list[float]:
    return [score / len(choice) if choice else -math.inf for score, choice in zip(scores, item.choices, strict=True)]


def _fitting(saved: SavedModel, name: str, items: list[Item]) -> tuple[list[Item], list[list[Continuation]]]:
    """The items whose choices fit the window, and their ids. A context that does not fit loses its start."""
    window, kept, groups, cropped = default_window(saved), [], [], 0
    for item in items:
        group = encode_item(saved.tokenizer, item)
        if all(0 < choice.length <= window for choice in group):
            cropped += any(len(choice.ids) > window + 1 for choice in group)
            kept.append(item)
            groups.append([Continuation(ids[-window - 1 :], length) for ids, length in group])
    if not kept:
        raise UserError(f"Every item of {name} has a choice that does not fit {window:,} tokens. Shorten them.")
    if left_out := len(items) - len(kept):
        say(f"{name}: left out {left_out:,} of {len(items):,} items, for a choice that does not fit {window:,} tokens.")
    if cropped:
        say(f"{name}: cut the start off {cropped:,} of {len(kept):,} items, to fit {window:,} tokens.")
    return kept, groups


def encode_item(tokenizer: TextTokenizer, item: Item) -> list[Continuation]:
    """A choice follows its context after a space. White space at the context's end counts as the choice's."""
    chat_format, context = tokenizer.chat_format, item.context.rstrip()
    given = tokenizer.encode(context)
    # A model that opens its texts with a start id gets one. Any other needs it only where there is no context.
    opens = chat_format.document_start in (*chat_format.start[:1], *tokenizer.runtime.encode("").ids[:1])
    start = [chat_format.document_start] if opens or not given else []
    group = []
    for choice in item.choices:
        text = f"{item.context} {choice}"
        whole = tokenizer.encode(text)
        # Where a piece spans the boundary, the two sides are encoded apart.
        ids = whole[len(given) :] if whole[: len(given)] == given else tokenizer.encode(text[len(context) :])
        group.append(Continuation((*start, *given, *ids), len(ids)))
    return group
