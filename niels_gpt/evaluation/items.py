"""From a row of each task to its context and choices, worded as in lm-evaluation-harness with no examples."""

import re
from string import ascii_lowercase
from typing import Any, NamedTuple

from niels_gpt.data.files.fields import first_of

Values = dict[str, Any]


class Item(NamedTuple):
    context: str
    choices: list[str]  # a lone one is the text to predict
    answer: int


class BadRow(ValueError):
    """What is wrong with a row. The reader adds where it is."""


def blimp(row: Values) -> Item:
    return Item("", [_text(row, "sentence_good"), _text(row, "sentence_bad")], 0)


def lambada(row: Values) -> Item:
    context, _, word = _text(row, "text").rpartition(" ")
    return Item(context, [word], 0)


def hellaswag(row: Values) -> Item:
    context = f"{_text(row, 'activity_label')}: {_text(row, 'ctx_a')} {_text(row, 'ctx_b').capitalize()}"
    endings = [_without_wikihow_marks(ending) for ending in _choices(row.get("endings"), "endings")]
    return Item(_without_wikihow_marks(context), endings, _numbered(row.get("label"), endings))


def piqa(row: Values) -> Item:
    solutions = [_text(row, "sol1"), _text(row, "sol2")]
    return Item(_asked(_text(row, "goal")), solutions, _numbered(row.get("label"), solutions))


def arc(row: Values) -> Item:
    question, options = _text(row, "question"), row.get("choices")
    options = options if isinstance(options, dict) else {}
    texts, labels = _choices(options.get("text"), "choices.text"), _choices(options.get("label"), "choices.label")
    if len(labels) != len(texts) or row.get("answerkey") not in labels:
        raise BadRow("needs a label for each choice, and one of them as its `answerKey`")
    return Item(_asked(question), texts, labels.index(row["answerkey"]))


def own(row: Values) -> Item:
    """A user's own question."""
    parts = [_text(row, "context")] if row.get("context") else []
    if row.get("question") or not parts:
        parts.append(_asked(_text(row, "question")))
    lettered = [row.get(letter) or "" for letter in ascii_lowercase]
    while lettered and not lettered[-1]:
        lettered.pop()
    choices = _choices(row.get("choices", lettered), "choices")
    if not all(choice.strip() for choice in choices):
        raise BadRow("has a blank choice")

    answer, letters = first_of(row, ("answer", "label")), list(ascii_lowercase[: len(choices)])
    if answer in choices:
        answer = choices.index(answer)
    elif isinstance(answer, str) and answer.lower() in letters:
        answer = letters.index(answer.lower())
    return Item("\n".join(parts), choices, _numbered(answer, choices))


def _asked(question: str) -> str:
    return f"Question: {question}\nAnswer:"


def _without_wikihow_marks(text: str) -> str:
    return re.sub(r"\[[^]\n]*]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _text(row: Values, field: str) -> str:
    if not isinstance(row.get(field), str):
        raise BadRow(f"has no text in `{field}`")
    return row[field]


def _choices(value: Any, field: str) -> list[str]:
    if not isinstance(value, list) or len(value) < 2 or not all(isinstance(choice, str) for choice in value):
        raise BadRow(f"needs a list of two or more texts in `{field}`")
    return value


def _numbered(answer: Any, choices: list[str]) -> int:
    if str(answer) not in map(str, range(len(choices))):
        raise BadRow(f"has the answer {answer!r:.50}, which is none of its choices (0 to {len(choices) - 1})")
    return int(answer)
