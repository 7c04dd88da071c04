"""Grading a model's answers and tool calls, beside what simple baselines score on the same rows."""

import json
from collections import Counter
from itertools import compress, zip_longest
from statistics import fmean, mode
from typing import Any
from warnings import catch_warnings

from niels_gpt.common.console import log, progress
from niels_gpt.data.corpus import plain_prompt
from niels_gpt.data.labels import label_key, rows_have_labels, spellings
from niels_gpt.data.readers.fields import parsed_json
from niels_gpt.data.readers.tool_calls import call_fault
from niels_gpt.evaluation.answers import CUT_OFF, TOO_LONG, Answerer, Prediction
from niels_gpt.evaluation.fields import grade_fields
from niels_gpt.evaluation.questions import Question
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.scores import wilson_interval
from niels_gpt.runtime.chat_format import calls_in

SHOWN, SHOWN_CHARS = 5, 300  # how many confused pairs and mistakes are kept, and how much of each
MOSTLY_JSON = 0.9
MAX_CLASSES, MAX_FEATURES = 200, 50_000  # so that the word model takes seconds
WORD = r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+|[^\w\s]"  # some scripts have no spaces


def answer_metrics(
    saved: SavedModel, questions: list[Question], trained: list[Question], cap: int | None = None
) -> tuple[dict[str, Any], list[Prediction]]:
    """Let the model answer, and grade that."""
    with progress("answering") as update:
        predictions = Answerer(saved, cap=cap)(questions, update)
    return grade_answers(saved, questions, predictions, trained)


def grade_answers(
    saved: SavedModel, questions: list[Question], predictions: list[Prediction], trained: list[Question]
) -> tuple[dict[str, Any], list[Prediction]]:
    """Return the model's scores and its predictions. The baselines learn from the `trained` rows."""
    if unanswered := sum(prediction.text is None for prediction in predictions):
        log(f"{unanswered:,} of {len(questions):,} rows count as wrong, because {TOO_LONG}.")
    if not _are_labels(saved, questions, trained):
        return _grade(questions, predictions, False, trained), predictions

    # All spellings of a label count alike. A prediction that is right is returned in its row's spelling.
    spelling = spellings(answer for question in questions for answer in question.answers)

    def respelled(text: str) -> str:
        return spelling.get(label_key(text), text)

    def with_one_spelling(rows: list[Question]) -> list[Question]:
        return [row._replace(answers=list(map(respelled, row.answers))) for row in rows]

    predictions = [said._replace(text=said.text and respelled(said.text)) for said in predictions]
    scores = _grade(with_one_spelling(questions), predictions, True, with_one_spelling(trained))
    return scores, [
        said._replace(text=next((answer for answer in asked.answers if respelled(answer) == said.text), said.text))
        for asked, said in zip(questions, predictions, strict=True)
    ]


def change_since(
    earlier: SavedModel, questions: list[Question], predictions: list[Prediction], cap: int
) -> dict[str, Any]:
    """Let the `earlier` model answer the questions too, and return the fields of a `Change`."""
    log("For comparison, the model from before this training answers the same rows.")
    before, after = (
        {at for at, said in enumerate(each) if is_right(questions[at], said.text)}
        for each in (answer_metrics(earlier, questions, [], cap)[1], predictions)
    )
    return {"exact_match": len(before) / len(questions), "fixed": len(after - before), "broken": len(before - after)}


def _are_labels(saved: SavedModel, questions: list[Question], trained: list[Question]) -> bool:
    """Whether the right answers are labels: mostly the model's own, or by the rule that `--config task` follows."""
    if labels := set(map(label_key, saved.tokenizer.chat_format.labels or ())):
        if unknown := sum(labels.isdisjoint(map(label_key, question.answers)) for question in questions):
            log(f"{unknown:,} of {len(questions):,} rows have an answer that is none of the model's labels.")
        return unknown <= len(questions) / 2
    rows = [(question.text, question.answers[0]) for question in questions]
    known = [(question.text, question.answers[0]) for question in trained]
    is_known = set(spellings(answer for _, answer in known)).issuperset(label_key(answer) for _, answer in rows)
    return rows_have_labels(rows + known if is_known else rows)


def is_right(question: Question, text: str | None) -> bool:
    """Whether the text is one of the right answers. JSON is compared as parsed values, in any order of keys."""
    return text is not None and _canonical(text) in map(_canonical, question.answers)


def _canonical(text: str) -> str:
    """Return one spelling for all JSON texts of the same value. Any other text stays as it is."""
    value = parsed_json(text)
    return text if value is None else json.dumps(value, sort_keys=True)


def _grade(
    questions: list[Question], predictions: list[Prediction], are_labels: bool, trained: list[Question]
) -> dict[str, Any]:
    """Return the fields of an `AnswerScore`."""
    texts = [prediction.text or "" for prediction in predictions]
    answered = [(asked, said) for asked, said in zip(questions, predictions, strict=True) if said.text is not None]
    wrong = [(asked, said) for asked, said in answered if not is_right(asked, said.text)]
    wrong.sort(key=lambda pair: -(pair[1].confidence or 0))
    scores = {
        "answers": len(questions),
        "stopped": fmean(prediction.note not in (CUT_OFF, TOO_LONG) for prediction in predictions),
        "empty": fmean(not text for text in texts),
        "repetitive": fmean(prediction.repetitive for prediction in predictions),
        **_agreement(questions, texts, are_labels),
        **grade_fields([question.answers[0] for question in questions], texts),
        "mistakes": [
            {"prompt": _cut(asked.text), "answer": _cut(asked.answers[0]), "prediction": _cut(said.text)}
            | {"confidence": said.confidence}
            for asked, said in wrong[:SHOWN]
        ],
    }
    if calls := grade_calls(questions, [prediction.text for prediction in predictions]):
        scores["tool_calls"] = calls
    if are_labels:
        pairs = Counter((_cut(asked.answers[0]), _cut(said.text)) for asked, said in wrong).most_common(SHOWN)
        scores["confused"] = [{"answer": due, "prediction": said, "rows": rows} for (due, said), rows in pairs]
    if fmean(parsed_json(question.answers[0]) is not None for question in questions) >= MOSTLY_JSON:
        scores["valid_json"] = fmean(parsed_json(text) is not None for text in texts)
    if trained:
        known = {plain_prompt(question.text) for question in trained}
        scores["known_prompts"] = sum(plain_prompt(question.text) in known for question in questions)
        guesses = {
            "commonest_answer": [mode(question.answers[0] for question in trained)] * len(questions),
            "word_model": _word_model(trained, questions, are_labels),
        }
        scores["baselines"] = {name: _agreement(questions, guess, are_labels) for name, guess in guesses.items()}
    return scores


def _agreement(questions: list[Question], texts: list[str], are_labels: bool) -> dict[str, Any]:
    from sacrebleu.metrics import CHRF

    due = [text if is_right(asked, text) else asked.answers[0] for asked, text in zip(questions, texts, strict=True)]
    share = fmean(map(str.__eq__, due, texts))
    references = list(zip_longest(*(question.answers for question in questions)))
    scores = {"exact_match": share, "exact_match_interval": wilson_interval(share, len(texts))}
    scores["chrf"] = CHRF().corpus_score(texts, references).score
    if are_labels:
        from sklearn.metrics import f1_score

        scores["macro_f1"] = float(f1_score(due, texts, average="macro"))
    return scores


def _word_model(trained: list[Question], questions: list[Question], are_labels: bool) -> list[str]:
    """Answer from the TF-IDF of words and bigrams: by a linear SVM for labels, else as the nearest training row."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.metrics import pairwise_distances_argmin
    from sklearn.svm import LinearSVC

    words = TfidfVectorizer(token_pattern=WORD, ngram_range=(1, 2), sublinear_tf=True, max_features=MAX_FEATURES)
    known = words.fit_transform(question.text for question in trained)
    asked = words.transform(question.text for question in questions)
    answers = [question.answers[0] for question in trained]
    if are_labels and 1 < len(set(answers)) <= MAX_CLASSES:
        with catch_warnings(action="ignore"):  # scikit-learn warns of classes with few rows
            return LinearSVC(random_state=0).fit(known, answers).predict(asked).tolist()
    return [answers[row] for row in pairwise_distances_argmin(asked, known, metric="cosine")]


def _cut(text: str | None) -> str:
    return f"{text:.{SHOWN_CHARS}}" + "…" * (len(text or "") > SHOWN_CHARS)


def grade_calls(questions: list[Question], texts: list[str | None]) -> dict[str, Any] | None:
    """Return the fields of a `CallScore`, or None if no row has tools or a call."""
    dues = [_calls(question.answers[0])[0] for question in questions]
    if not any(dues) and not any(question.tools for question in questions):
        return None
    verdicts = [_verdict(*row) for row in zip(questions, dues, texts, strict=True)]
    scores = _shares(verdicts)
    if any(dues):
        scores["where_due"] = _shares(list(compress(verdicts, dues)))
    return scores


def _calls(text: str) -> tuple[list[tuple[str, Any]], bool]:
    """Return the name and arguments of each call in the text, and whether all could be parsed."""
    calls, malformed = calls_in(text)
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls], not malformed


def _verdict(question: Question, due: list[tuple[str, Any]], text: str | None) -> dict[str, bool]:
    """Grade one answer's calls, in any order. Where no call is due, making none is valid, right and exact."""
    made, parsed = ([], False) if text is None else _calls(text)
    fits = not any(call_fault(*call, [*question.tools]) for call in made)
    return {
        "valid": parsed and fits and bool(made or not due),
        "right_name": parsed and sorted(name for name, _ in made) == sorted(name for name, _ in due),
        "exact": parsed and _canonical_calls(made) == _canonical_calls(due),
    }


def _canonical_calls(calls: list[tuple[str, Any]]) -> list[str]:
    return sorted(_canonical(json.dumps(call)) for call in calls)


def _shares(verdicts: list[dict[str, bool]]) -> dict[str, Any]:
    return {"rows": len(verdicts)} | {key: fmean(verdict[key] for verdict in verdicts) for key in verdicts[0]}
