"""How often answers are right, beside what simple rules score on the same rows."""

import json
import math
from collections import Counter
from itertools import zip_longest
from statistics import fmean, mode
from typing import Any
from warnings import catch_warnings

from niels_gpt.data.corpus import plain_prompt
from niels_gpt.evaluation.answering import CUT_OFF, TOO_LONG, Prediction
from niels_gpt.evaluation.questions import Question
from niels_gpt.evaluation.tool_calls import grade_calls

Z = 1.959964  # for intervals of 95%
SHOWN, SHOWN_CHARS = 5, 300  # of the confused pairs and the mistakes
MOSTLY_JSON = 0.9
MAX_CLASSES, MAX_FEATURES = 200, 50_000  # so that the word model takes seconds
WORD = r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+|[^\w\s]"  # some scripts have no spaces


def grade(
    questions: list[Question], predictions: list[Prediction], are_labels: bool, trained: list[Question]
) -> dict[str, Any]:
    """The keys of a `ChatScore` that are about answers. `trained` is training data, if any is at hand."""
    texts = [prediction.text or "" for prediction in predictions]
    wrong = [pair for pair in zip(questions, predictions, strict=True) if pair[1].text not in pair[0].answers]
    wrong = sorted((pair for pair in wrong if pair[1].text is not None), key=lambda pair: -(pair[1].confidence or 0))
    scores = {
        "answers": len(questions),
        "stopped": fmean(prediction.note not in (CUT_OFF, TOO_LONG) for prediction in predictions),
        "empty": fmean(not text for text in texts),
        "repetitive": fmean(prediction.repetitive for prediction in predictions),
        **_agreement(questions, texts, are_labels),
        "mistakes": [
            {"prompt": _cut(asked.text), "answer": _cut(asked.answers[0]), "prediction": _cut(said.text)}
            for asked, said in wrong[:SHOWN]
        ],
    }
    if calls := grade_calls(questions, [prediction.text for prediction in predictions]):
        scores["tool_calls"] = calls
    if are_labels:
        pairs = Counter((_cut(asked.answers[0]), _cut(said.text)) for asked, said in wrong).most_common(SHOWN)
        scores["confused"] = [{"answer": due, "prediction": said, "rows": rows} for (due, said), rows in pairs]
    if fmean(_is_json(question.answers[0]) for question in questions) >= MOSTLY_JSON:
        scores["valid_json"] = fmean(map(_is_json, texts))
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

    due = [text if text in asked.answers else asked.answers[0] for asked, text in zip(questions, texts, strict=True)]
    share = fmean(map(str.__eq__, due, texts))
    references = list(zip_longest(*(question.answers for question in questions)))
    scores = {"exact_match": share, "exact_match_interval": wilson_interval(share, len(texts))}
    scores["chrf"] = CHRF().corpus_score(texts, references).score
    if are_labels:
        from sklearn.metrics import f1_score

        scores["macro_f1"] = float(f1_score(due, texts, average="macro"))
    return scores


def wilson_interval(share: float, count: int) -> list[float]:
    pull = Z**2 / count
    middle, reach = share + pull / 2, Z * math.sqrt((share * (1 - share) + pull / 4) / count)
    return [max(0.0, min(share, (middle - reach) / (1 + pull))), min(1.0, max(share, (middle + reach) / (1 + pull)))]


def _word_model(trained: list[Question], questions: list[Question], are_labels: bool) -> list[str]:
    """On TF-IDF of words and pairs: a linear SVM for labels, else the answer to the most similar prompt."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.metrics import pairwise_distances_argmin
    from sklearn.svm import LinearSVC

    words = TfidfVectorizer(token_pattern=WORD, ngram_range=(1, 2), sublinear_tf=True, max_features=MAX_FEATURES)
    known = words.fit_transform(question.text for question in trained)
    asked = words.transform(question.text for question in questions)
    answers = [question.answers[0] for question in trained]
    if are_labels and 1 < len(set(answers)) <= MAX_CLASSES:
        with catch_warnings(action="ignore"):  # of classes with few rows
            return LinearSVC(random_state=0).fit(known, answers).predict(asked).tolist()
    return [answers[row] for row in pairwise_distances_argmin(asked, known, metric="cosine")]


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def _cut(text: str | None) -> str:
    return f"{text:.{SHOWN_CHARS}}" + "…" * (len(text or "") > SHOWN_CHARS)
