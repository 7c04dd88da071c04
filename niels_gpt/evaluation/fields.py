"""Answers that are JSON objects with the same keys: their schema, and each field's accuracy."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from niels_gpt.data.corpus import plain_prompt
from niels_gpt.data.labels import rows_have_labels
from niels_gpt.data.readers.fields import parsed_object
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.evaluation.questions import Sources, cached_questions
from niels_gpt.runtime.request import compile_schema
from niels_gpt.runtime.schema import TYPES

CHECKED_ROWS = 20_000  # for their spacing
MAX_ENUM_VALUES = 100
MIN_ENUM_ROWS = 100  # With fewer, a value of one row in thirty can easily be missing from the table.
SHOWN, SHOWN_CHARS = 3, 80  # how many mistakes of a field are kept, and how much of each

Rows = Sequence[tuple[str, Any]]  # prompts, each with an answer or a part of one


def objects_of(answers: Sequence[str]) -> list[dict[str, Any]]:
    """Return the answers as objects, or an empty list unless all are objects with the same keys."""
    objects = [parsed_object(answer) for answer in answers]
    return objects if all(each and each.keys() == objects[0].keys() for each in objects) else []


def infer_schema(sources: Sources, tokenizer: TextTokenizer) -> dict[str, Any] | None:
    """Return the JSON schema of the answers, if they have fields that `runtime/schema.py` can hold a model to."""
    for limit in (10, None):  # A few rows rule out most chats, and spare decoding the rest.
        questions = cached_questions(sources, tokenizer, limit)
        if not (objects := objects_of([question.answers[0] for question in questions])):
            return None
    ((names, _),) = Counter(map(tuple, objects)).most_common(1)
    prompts = [question.text for question in questions]
    properties = {name: _schema_of([*zip(prompts, (each[name] for each in objects), strict=True)]) for name in names}
    if None in properties.values():
        return None
    schema = {"type": "object", "properties": properties, "required": list(names), "additionalProperties": False}
    # A model that learned some unusual spacing would be led astray by the usual one.
    compiled = compile_schema(tokenizer.runtime, schema)
    in_order = [asked.answers[0] for asked, each in zip(questions, objects, strict=True) if tuple(each) == names]
    return schema if compiled and all(map(compiled.can_write, in_order[:CHECKED_ROWS])) else None


def widened(schema: dict[str, Any], earlier: dict[str, Any] | None) -> dict[str, Any]:
    """Return the schema, in which each field also allows what the model had learned for it before."""
    properties = {}
    for name, field in schema["properties"].items():
        before = earlier["properties"].get(name, field) if earlier else field
        options = field.get("anyOf", [field])
        options = options + [option for option in before.get("anyOf", [before]) if option not in options]
        properties[name] = options[0] if len(options) == 1 else {"anyOf": options}
    return schema | {"properties": properties}


def _schema_of(rows: Rows, in_list: bool = False) -> dict[str, Any] | None:
    kinds = {type(value) for _, value in rows} or {str}
    if dict in kinds or (list in kinds and in_list):
        return None
    # A column of whole numbers may yet meet a fraction.
    names = sorted({"number" if kind is int else TYPES[kind] for kind in kinds - {list}})
    options: list[dict[str, Any]] = [{"type": name} for name in names]
    if enum := _enum_of([row for row in rows if isinstance(row[1], str)]):
        options[names.index("string")]["enum"] = enum
    if list in kinds:
        items = _schema_of([(prompt, item) for prompt, value in rows if type(value) is list for item in value], True)
        if items is None:
            return None
        options.append({"type": "array", "items": items})
    return options[0] if len(options) == 1 else {"anyOf": options}


def _enum_of(rows: Rows) -> list[str]:
    """Return the values if they are a few labels. One that only one prompt has is a sign that more are to come."""
    counts = Counter(value for _, value in {(plain_prompt(prompt), value) for prompt, value in rows})
    is_closed = counts.total() >= MIN_ENUM_ROWS and len(counts) <= MAX_ENUM_VALUES and min(counts.values()) > 1
    # A blank value is no label, and would seem to be copied from every prompt.
    return sorted(counts) if is_closed and rows_have_labels([row for row in rows if row[1].strip()]) else []


def grade_fields(answers: Sequence[str], texts: Sequence[str]) -> dict[str, Any]:
    """Return `fields` and `field_mistakes` of an `AnswerScore`, or nothing if the right answers have no fields."""
    if not (due := objects_of(answers)):
        return {}
    said, accuracies, mistakes = [parsed_object(text) for text in texts], {}, {}
    for name in due[0]:
        pairs = [(_spelled(right, name), _spelled(given, name)) for right, given in zip(due, said, strict=True)]
        wrong = Counter((right[:SHOWN_CHARS], given[:SHOWN_CHARS]) for right, given in pairs if right != given)
        accuracies[name] = 1 - wrong.total() / len(pairs)
        mistakes[name] = [{"answer": a, "prediction": b, "rows": rows} for (a, b), rows in wrong.most_common(SHOWN)]
    return {"fields": accuracies, "field_mistakes": mistakes}


def _spelled(values: dict[str, Any], name: str) -> str:
    return json.dumps(values[name], ensure_ascii=False, sort_keys=True) if name in values else "nothing"
