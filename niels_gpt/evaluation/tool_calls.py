"""Whether a model's tool calls are valid and right."""

import json
from statistics import fmean
from typing import Any

from niels_gpt.data.readers.tool_calls import call_fault
from niels_gpt.evaluation.questions import Question
from niels_gpt.runtime.chat_format import calls_in


def grade_calls(questions: list[Question], texts: list[str | None]) -> dict[str, Any] | None:
    """Over every row, and again over those in which a call is due. None if no row has tools or a call."""
    dues = [_calls(question.answers[0])[0] for question in questions]
    if not any(dues) and not any(question.tools for question in questions):
        return None
    verdicts = [_verdict(*row) for row in zip(questions, dues, texts, strict=True)]
    where_due = [verdict for verdict, due in zip(verdicts, dues, strict=True) if due]
    return _shares(verdicts) | ({"where_due": _shares(where_due)} if where_due else {})


def _calls(text: str) -> tuple[list[tuple[str, Any]], bool]:
    """Names and arguments, and whether all could be parsed."""
    calls, malformed = calls_in(text)
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls], not malformed


def _verdict(question: Question, due: list[tuple[str, Any]], text: str | None) -> dict[str, bool]:
    """Where no call is due, making none is valid, right and exact. The order of several does not count."""
    made, parsed = ([], False) if text is None else _calls(text)
    fits = not any(call_fault(*call, [*question.tools]) for call in made)
    return {
        "valid": parsed and fits and bool(made or not due),
        "right_name": parsed and sorted(name for name, _ in made) == sorted(name for name, _ in due),
        "exact": parsed and sorted(map(_canonical, made)) == sorted(map(_canonical, due)),
    }


def _canonical(call: tuple[str, Any]) -> str:
    """JSON knows no difference between 2 and 2.0, but one between 1 and true."""
    whole = json.loads(json.dumps(call), parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x)
    return json.dumps(whole, sort_keys=True)


def _shares(verdicts: list[dict[str, bool]]) -> dict[str, Any]:
    return {"rows": len(verdicts)} | {key: fmean(verdict[key] for verdict in verdicts) for key in verdicts[0]}
