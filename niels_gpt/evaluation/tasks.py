"""Multiple-choice tasks: reading their items from the hub or from files, and scoring a model on them."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from huggingface_hub import constants
from pydantic import ValidationError, validate_call

from niels_gpt.common.console import log, progress
from niels_gpt.common.paths import user_path
from niels_gpt.common.storage import locked
from niels_gpt.data.examples import even_picks
from niels_gpt.data.readers.fields import Row
from niels_gpt.data.readers.files import data_files, read_rows, read_tables
from niels_gpt.data.readers.input_file import InputFile, read_text
from niels_gpt.data.records import Dropped, describe
from niels_gpt.data.sources.hub import HubSplit, download_parts
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.evaluation import items
from niels_gpt.evaluation.held_out import default_seq_len
from niels_gpt.evaluation.items import BadRow, Item
from niels_gpt.evaluation.log_probs import Continuation, likelihoods
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.scores import TASK_NAME
from niels_gpt.runtime.chat_format import check_unicode
from niels_gpt.runtime.errors import UserError

LABELS_SUFFIX = "-labels.lst"  # PIQA's own release keeps its answers in such a file, a line for each row


@dataclass(frozen=True)
class Task:
    item: Callable[..., Item]
    hub_id: str
    split: str
    config: str | None = None
    files: str | None = None


TASKS = {
    # BLiMP has 67 configs. Asking the hub about each would use up nearly all the requests that it allows.
    "blimp": Task(items.blimp, "nyu-mll/blimp", "train", files="*/train-*.parquet"),
    "lambada": Task(items.lambada, "EleutherAI/lambada_openai", "test", "default"),
    "hellaswag": Task(items.hellaswag, "Rowan/hellaswag", "validation"),
    "piqa": Task(items.piqa, "baber/piqa", "validation"),
    "arc_easy": Task(items.arc, "allenai/ai2_arc", "test", "ARC-Easy"),
}


def parse_tasks(flags: list[str]) -> dict[str, str | None]:
    """Return each task's path by its name. The path is None for a task from the hub."""
    tasks: dict[str, str | None] = {}
    for flag in flags:
        name, equals, path = flag.partition("=")
        if (plain := name.lower().replace("-", "_")) in TASKS:
            name = plain
        if not re.fullmatch(TASK_NAME, name) or not (path if equals else name in TASKS):
            raise UserError(f"--task {flag} is not one of {', '.join(TASKS)}, nor of the form NAME=PATH.")
        if name in tasks:
            raise UserError(f"--task {name} is given twice. Put its files into one folder.")
        tasks[name] = path or None
    return tasks


def read_task(name: str, path: str | None, limit: int | None) -> list[Item]:
    """Return all items of a task, or an even sample of `limit`."""
    dropped = Dropped()
    rows = list(_local_rows(path, dropped) if path else _hub_rows(name, dropped))
    if not rows:
        raise UserError(
            f"Task {name} has no items ({describe(dropped)}). Give JSON, JSON Lines, CSV, TSV, Parquet or Arrow."
        )
    if task := TASKS.get(name):
        cure = f"Give {name} with its answers, in the columns of {task.hub_id}."
        found = list(_parsed(rows, validate_call(task.item), cure))
    else:
        cure = f"A task other than {', '.join(TASKS)} needs rows with `question`, `choices` and `answer`."
        found = items.own_items(name, list(_parsed(rows, items.own_question, cure)))
    if dropped:
        log(f"Dropped from {name} ({describe(dropped)})")
    return [found[pick] for pick in even_picks(len(found), limit)]


def _parsed(rows: list[Row], parse: Callable[..., Any], cure: str) -> Iterator[Any]:
    for values, origin in rows:
        if not isinstance(values, dict):
            raise UserError(f"{origin} is not an object with named fields. {cure}")
        try:
            parsed = parse(**values)
        except BadRow as error:
            raise UserError(f"{origin} {error}. {cure}") from None
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"{origin} has no valid `{first['loc'][0]}` ({first['msg']}). {cure}") from None
        for text in (parsed.context, *parsed.choices):
            check_unicode(text, origin)
        yield parsed


def _local_rows(path: str, dropped: Dropped) -> Iterator[Row]:
    for file in data_files([path], dropped):
        if file.name.endswith(LABELS_SUFFIX):
            continue
        if (rows := read_rows(file, dropped)) is None:
            dropped["files that are not tables"] += 1
        else:
            yield from _with_labels(list(rows), file)


def _with_labels(rows: list[Row], file: InputFile) -> list[Row]:
    path = user_path(file.name).with_name(file.relative.stem + LABELS_SUFFIX)
    if not path.is_file():
        return rows
    labels = [label for found in data_files([str(path)], Dropped()) for label in read_text(found).split()]
    if len(labels) != len(rows):
        raise UserError(
            f"{path} has {len(labels):,} labels for the {len(rows):,} rows of {file.name}. Copy both again."
        )
    return [
        Row(values | {"label": label} if isinstance(values, dict) else values, origin)
        for (values, origin), label in zip(rows, labels, strict=True)
    ]


def _hub_rows(name: str, dropped: Dropped) -> list[Row]:
    task, downloads = TASKS[name], Path(constants.HF_ASSETS_CACHE) / "niels-gpt"
    cure = f"To read a local copy instead: --task {name}=PATH"
    split = HubSplit(task.hub_id, task.config, task.split, None, task.files)
    with locked(downloads, "data", wait=True), progress(f"fetching {name}"):
        parts = [str(part) for part in download_parts(split, downloads, cure)]
    return list(read_tables(parts, dropped))


class Choice(NamedTuple):
    log_probability: float
    greedy: bool
    tokens: int
    characters: int

    def score(self, per_character: bool) -> float:
        length = self.characters if per_character else 1
        return self.log_probability / length if length else -math.inf


def score_choices(saved: SavedModel, name: str, task_items: list[Item]) -> list[tuple[Item, list[Choice]]]:
    """Score the choices of each item. A long context loses its start, and an item with a long choice is left out."""
    seq_len, groups, cropped = default_seq_len(saved), [], 0
    for item in task_items:
        group = encode_item(saved.tokenizer, item)
        if all(0 < choice.length <= seq_len for choice in group):
            cropped += any(len(choice.ids) > seq_len + 1 for choice in group)
            groups.append((item, [Continuation(ids[-seq_len - 1 :], length) for ids, length in group]))
    fit = f"fit {seq_len:,} tokens"
    if not groups:
        raise UserError(f"Every item of {name} has a choice that does not {fit}. Shorten them.")
    if left_out := len(task_items) - len(groups):
        log(f"{name}: left out {left_out:,} of {len(task_items):,} items, for a choice that does not {fit}.")
    if cropped:
        log(f"{name}: cut the start off {cropped:,} of {len(groups):,} items, to {fit}.")
    found = likelihoods(saved.model, [group for _, group in groups], name)
    return [
        (item, [Choice(*found[ids], ids.length, len(text)) for text, ids in zip(item.choices, group, strict=True)])
        for item, group in groups
    ]


def task_metrics(scored: list[tuple[Item, list[Choice]]], vocab_size: int) -> dict[str, float | None]:
    """Return the accuracy with its standard error, and what guessing or length alone would score."""
    metrics: dict[str, float | None] = {"items": len(scored)}
    if len(scored[0][1]) == 1:  # nothing to choose from: the model must come up with it
        metrics["chance"] = fmean(vocab_size**-choice.tokens for _, (choice,) in scored)
        return metrics | _share("accuracy", [choice.greedy for _, (choice,) in scored])

    metrics["chance"] = fmean(1 / len(choices) for _, choices in scored)
    has_context = any(item.context for item, _ in scored)  # whole sentences are compared as they are
    for key, norm in [("accuracy", False), ("accuracy_norm", True)] if has_context else [("accuracy", False)]:
        metrics |= _share(key, [_is_right(item.answer, choices, norm) for item, choices in scored])
        metrics[f"{key}_by_length"] = fmean(_right_by_length(item.answer, choices, norm) for item, choices in scored)
    return metrics


def _share(key: str, hits: list[bool]) -> dict[str, float | None]:
    return {key: fmean(hits), f"{key}_stderr": stdev(hits) / math.sqrt(len(hits)) if len(hits) > 1 else None}


def _is_right(answer: int, choices: list[Choice], norm: bool) -> bool:
    """Whether the right choice scores highest. A tie is wrong, and choices that are equally likely per token tie."""
    right, others = choices[answer], choices[:answer] + choices[answer + 1 :]
    per_token = right.log_probability / right.tokens
    return all(
        right.score(norm) > other.score(norm) and per_token != other.log_probability / other.tokens for other in others
    )


def _right_by_length(answer: int, choices: list[Choice], norm: bool) -> float:
    """Return how often a model is right that pays the same for every token, and whose ties noise settles."""
    scores = [choice._replace(log_probability=-choice.tokens).score(norm) for choice in choices]
    return (scores[answer] == max(scores)) / scores.count(max(scores))


def encode_item(tokenizer: TextTokenizer, item: Item) -> list[Continuation]:
    """Encode each choice after its context and a space. White space at the context's end counts as the choice's."""
    chat_format, context = tokenizer.chat_format, item.context.rstrip()
    given = tokenizer.encode(context)
    # A model that opens its texts with a start id gets one. Any other needs it only where there is no context.
    opens = chat_format.document_start in (*chat_format.start[:1], *tokenizer.runtime.encode("").ids[:1])
    start = [chat_format.document_start] if opens or not given else []
    group = []
    for choice in item.choices:
        text = f"{item.context} {choice}"
        whole = tokenizer.encode(text)
        # Where a token spans the boundary, the two sides are encoded apart.
        ids = whole[len(given) :] if whole[: len(given)] == given else tokenizer.encode(text[len(context) :])
        group.append(Continuation((*start, *given, *ids), len(ids)))
    return group
