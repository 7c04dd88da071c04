"""Multiple-choice tasks: reading their items from the hub or from files, and scoring a model on them.

The standard tasks are worded as in lm-evaluation-harness, with no examples.
"""

import math
import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from statistics import fmean, stdev
from string import ascii_lowercase
from typing import Annotated, Any, NamedTuple

from huggingface_hub import constants
from pydantic import Field, ValidationError, validate_call

from niels_gpt.common.console import log, progress
from niels_gpt.common.paths import user_path
from niels_gpt.common.storage import locked
from niels_gpt.data.examples import even_picks
from niels_gpt.data.readers.fields import Row, as_text, first_of, parsed_cell
from niels_gpt.data.readers.files import data_files, read_rows, read_tables
from niels_gpt.data.readers.input_file import InputFile, read_text
from niels_gpt.data.records import Dropped, describe
from niels_gpt.data.sources.hub import HubSplit, download_parts
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.evaluation.held_out import default_seq_len
from niels_gpt.evaluation.log_probs import Continuation, likelihoods
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.scores import TASK_NAME
from niels_gpt.runtime.chat_format import check_unicode
from niels_gpt.runtime.errors import UserError

LABELS_SUFFIX = "-labels.lst"  # PIQA's own release keeps its answers in such a file, a line for each row
ANSWER_COLUMNS = ("answer", "label", "answerkey", "correctanswer", "correct")
CHOICE_PREFIXES = ("", "option", "choice", "answer")
NUMBERS = [str(number) for number in range(27)]
TEXT, LABEL = "a choice's text", "a choice's label"

Choices = Annotated[list[str], Field(min_length=2)]


class Item(NamedTuple):
    context: str
    choices: list[str]  # a lone one is the text to predict
    answer: int


class BadRow(Exception):
    """Says what is wrong with a row. The reader adds where it is."""


# The parameters of each of these functions are the columns that its task needs, and pydantic checks a row by them.
def blimp(sentence_good: str, sentence_bad: str, **_: Any) -> Item:
    return Item("", [sentence_good, sentence_bad], 0)


def lambada(text: str, **_: Any) -> Item:
    context, _space, word = text.rpartition(" ")
    return Item(context, [word], 0)


def hellaswag(activity_label: str, ctx_a: str, ctx_b: str, endings: Choices, label: int, **_: Any) -> Item:
    if not 0 <= label < len(endings):
        raise BadRow(f"has the answer {label}, which is none of its choices (0 to {len(endings) - 1})")
    context = f"{activity_label}: {ctx_a} {ctx_b.capitalize()}"
    return Item(_without_wikihow_marks(context), [_without_wikihow_marks(ending) for ending in endings], label)


def piqa(goal: str, sol1: str, sol2: str, label: Annotated[int, Field(ge=0, le=1)], **_: Any) -> Item:
    return Item(asked(goal), [sol1, sol2], label)


def arc(question: str, choices: dict[str, Choices], answerkey: str, **_: Any) -> Item:
    texts, labels = choices.get("text", []), choices.get("label", [])
    if len(labels) != len(texts) or answerkey not in labels:
        raise BadRow("needs a text and a label for each choice, and one of the labels as its `answerKey`")
    return Item(asked(question), texts, labels.index(answerkey))


def asked(question: str) -> str:
    return f"Question: {question}\nAnswer:"


def _without_wikihow_marks(text: str) -> str:
    return re.sub(r"\[[^]\n]*]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


TASKS: dict[str, tuple[Callable[..., Item], HubSplit]] = {
    # BLiMP has 67 configs. Asking the hub about each would use up nearly all the requests that it allows.
    "blimp": (blimp, HubSplit("nyu-mll/blimp", None, "train", None, files="*/train-*.parquet")),
    "lambada": (lambada, HubSplit("EleutherAI/lambada_openai", "default", "test", None)),
    "hellaswag": (hellaswag, HubSplit("Rowan/hellaswag", None, "validation", None)),
    "piqa": (piqa, HubSplit("baber/piqa", None, "validation", None)),
    "arc_easy": (arc, HubSplit("allenai/ai2_arc", "ARC-Easy", "test", None)),
}


class OwnQuestion(NamedTuple):
    """A row of a user's own task, whose answer may not yet be certain."""

    context: str
    choices: list[str]
    readings: dict[str, int]  # the right choice, by each way to read the answer that fits this row


def own_question(**row: Any) -> OwnQuestion:
    row = {re.sub(r"[\s_-]", "", name): value for name, value in row.items()}
    context, text = (as_text(row.get(field)) or "" for field in ("context", "question"))
    parts = [context.rstrip(" \t")] if context.strip() else []
    if text.strip():
        parts.append(asked(text.strip()))
    if not parts:
        raise BadRow("has no text in `question`")
    labels, choices = _choices(row)
    if (answer := first_of(row, ANSWER_COLUMNS)) is None:
        raise BadRow("has no `answer`")
    if not (readings := _readings(answer, labels, choices)):
        raise BadRow(f"has the answer {answer!r:.50}, which is none of its choices by text, letter or number")
    return OwnQuestion("\n".join(parts), choices, readings)


def own_items(name: str, questions: list[OwnQuestion]) -> list[Item]:
    """Read all answers in the way that fits every row. It is an error if none does, or if two that do disagree."""
    cure = "Write each answer as its choice's letter in parentheses, such as (B)."
    ways = list(questions[0].readings)
    for number, question in enumerate(questions, 1):
        if not (ways := [way for way in ways if way in question.readings]):
            raise UserError(f"Question {number:,} of {name} writes its answer in another way than those before. {cure}")
    if LABEL in ways:  # Choices that have labels are not counted.
        ways = [way for way in ways if way in (TEXT, LABEL)]
    for other in ways[1:]:
        if any(question.readings[other] != question.readings[ways[0]] for question in questions):
            raise UserError(f"Each answer of {name} could be {ways[0]} or {other}, and the two differ. {cure}")
    return [Item(question.context, question.choices, question.readings[ways[0]]) for question in questions]


def _choices(row: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the labels of a row's choices, if they have any, and their texts."""
    given = parsed_cell(first_of(row, ("choices", "options")))
    labels: Any = None
    if given is None:
        labels, given = _columns(row)
    elif isinstance(given, dict):  # as in ARC, or from label to text
        labels, given = (given.get("label"), given["text"]) if "text" in given else (list(given), list(given.values()))
    texts = [as_text(choice) for choice in given] if isinstance(given, list) else []
    if len(texts) < 2 or None in texts:
        raise BadRow("needs a list of two or more texts in `choices`")
    choices = [text.strip() for text in texts if text and text.strip()]
    if len(choices) < len(texts):
        raise BadRow("has a blank choice")
    has_labels = isinstance(labels, list) and len(labels) == len(choices)
    return [str(label).lower() for label in labels] if has_labels else [], choices


def _columns(row: dict[str, Any]) -> tuple[list[str], list[Any]]:
    """Return the labels and cells of columns such as `A`, `B` or `Option 1`, `Option 2`. The last may be blank."""
    for prefix in CHOICE_PREFIXES:
        for series in (ascii_lowercase, NUMBERS, NUMBERS[1:]):
            names = list(takewhile(row.__contains__, (prefix + label for label in series)))
            while names and not str(as_text(row[names[-1]])).strip():
                names.pop()
            if len(names) > 1:
                return list(series[: len(names)]), [row[name] for name in names]
    return [], []


def _readings(answer: Any, labels: list[str], choices: list[str]) -> dict[str, int]:
    written = (as_text(answer) or "").strip()
    mark = re.sub(r"^\(|\)$|\.0?$", "", written.lower())  # (b), b) and b. as people type them, and pandas' 1.0
    text, texts = (written, choices) if written in choices else (written.lower(), [one.lower() for one in choices])
    ways = {
        TEXT: (text, texts),
        LABEL: (mark, labels),
        "a letter": (mark, list(ascii_lowercase[: len(choices)])),
        "a number from 0": (mark, [str(at) for at in range(len(choices))]),
        "a number from 1": (mark, [str(at + 1) for at in range(len(choices))]),
    }
    return {way: among.index(wanted) for way, (wanted, among) in ways.items() if wanted in among}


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
    if name in TASKS:
        to_item, split = TASKS[name]
        cure = f"Give {name} with its answers, in the columns of {split.id}."
        found = list(_parsed(rows, validate_call(to_item), cure))
    else:
        cure = f"A task other than {', '.join(TASKS)} needs rows with `question`, `choices` and `answer`."
        found = own_items(name, list(_parsed(rows, own_question, cure)))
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
    (_, split), downloads = TASKS[name], Path(constants.HF_ASSETS_CACHE) / "niels-gpt"
    cure = f"To read a local copy instead: --task {name}=PATH"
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


def score_task(saved: SavedModel, name: str, path: str | None, items: list[Item]) -> dict[str, Any]:
    """Return the fields of a `TaskScore`."""
    source = "local files" if path else TASKS[name][1].id  # a local copy may be any part of a task
    return {"source": source, **task_metrics(score_choices(saved, name, items), saved.model.config.vocab_size)}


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
