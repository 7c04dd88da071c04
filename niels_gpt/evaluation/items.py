"""Turning a task's rows into contexts and choices, worded as in lm-evaluation-harness with no examples.

The parameters of a standard task's function are the columns that it needs, and pydantic checks a row against them.
"""

import re
from itertools import takewhile
from string import ascii_lowercase
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from niels_gpt.data.readers.fields import as_text, first_of, parsed_cell
from niels_gpt.runtime.errors import UserError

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
