"""A model's greedy answers to many questions, each with its confidence, and fitting a classifier's confidence."""

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from niels_gpt.data.readers.predictions import PREDICTED, field_cells
from niels_gpt.evaluation.questions import Question, answer_text
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.provenance import NoveltyModel
from niels_gpt.runtime.confidence import Classifier, log_odds, novelty, split_along_label
from niels_gpt.runtime.decoder import Answer, decoder_for, repeated_4gram_fraction
from niels_gpt.runtime.request import Request, compile_schema

REPETITIVE = 1 / 3  # an answer repeats itself if more than this share of its 4-grams came before
UNFAMILIAR_BELOW = 0.84  # of familiarity, which is about two spreads of novelty
TOO_LONG, CUT_OFF = "the prompt is too long for the model", "the answer was cut off"
UNFAMILIAR = "the prompt is unlike the training rows"
BATCH_TOKENS = 1024
LABEL_TOKENS = 2  # a label, and the stop
COMPONENTS = 16  # of the novelty model
ORDINARY_SHARE = 0.85  # of the held-out rows lie within one spread above their median
MIN_SPREAD = 0.25  # a few held-out rows, or ones that are all alike, would make every other row seem strange

Update = Callable[[float | None, str], None]
Prompt = tuple[int, ...]


class Prediction(NamedTuple):
    text: str | None = None
    confidence: float | None = None
    note: str | None = None  # why there is no answer, only its start, or little confidence in it
    repetitive: bool = False
    field_confidence: Mapping[str, float] = {}

    def cells(self, fields: Sequence[str] = ()) -> dict[str, Any]:
        cells = dict(zip(PREDICTED, (self.text, self.confidence and round(self.confidence, 6), self.note), strict=True))
        return cells | field_cells(fields, self.text, self.field_confidence) if fields else cells


class Answerer:
    """Answers questions in batches. A classifier picks a label, and any other model writes up to `cap` tokens.

    Those are held to `schema`, or else to the one that the model remembers.
    """

    def __init__(
        self, saved: SavedModel, profile: str = "fp32_native", cap: int | None = None, schema: Any = None
    ) -> None:
        self.model, self.tokenizer = saved.model, saved.tokenizer
        self.profile, self.cap, self.context = profile, cap, saved.model.config.max_seq_len
        labels = saved.tokenizer.chat_format.labels
        self.classifier = Classifier(saved.model, labels, saved.task, profile) if labels else None
        self.schema = compile_schema(saved.tokenizer.runtime, saved.task.get("schema") if schema is None else schema)

    def __call__(
        self, questions: Sequence[Question], update: Update | None = None, before: int = 0, total: int = 0
    ) -> list[Prediction]:
        """Answer each question. `update` shows the progress, among a `total` of which some came `before`."""
        prompts, total = self._prompts(questions), total or len(questions)
        predictions: list[Prediction] = []
        for finished in self._classify(self.classifier, prompts) if self.classifier else self._generate(prompts):
            predictions += finished
            if update:
                rows = before + len(predictions) * len(questions) // len(prompts)
                update(rows / total, f"{rows:,} of {total:,}")
        by_prompt = dict(zip(prompts, predictions, strict=True))
        return [by_prompt.get(tuple(question.prompt), Prediction(note=TOO_LONG)) for question in questions]

    def _prompts(self, questions: Iterable[Question]) -> list[Prompt]:
        """Return the distinct prompts that leave room for an answer, sorted by length to save padding."""
        longest = self.context - (LABEL_TOKENS if self.classifier else 1)
        return sorted(dict.fromkeys(tuple(one.prompt) for one in questions if 0 < len(one.prompt) <= longest), key=len)

    def _generate(self, prompts: list[Prompt]) -> Iterator[list[Prediction]]:
        """Decode the prompts, and after each step yield the next predictions that are finished."""
        stop_id, answers, done = self.tokenizer.chat_format.stop_id, [], 0
        for prompt in prompts:
            cap = min(self.cap or self.context, self.context - len(prompt))
            request = Request(list(prompt), cap, stop_id, open_ended=not self.cap, confidence=True, schema=self.schema)
            answers.append(Answer(request))
        for _ in decoder_for(self.model, self.profile).run(answers):
            start = done
            while done < len(answers) and answers[done].done:
                done += 1
            yield [self._prediction(answer) for answer in answers[start:done]]

    def _prediction(self, answer: Answer) -> Prediction:
        ids, note = (answer.ids[:-1], None) if answer.stopped else (answer.ids, CUT_OFF)
        repetitive = repeated_4gram_fraction(ids) > REPETITIVE
        text = answer_text(self.tokenizer, ids)
        return Prediction(text, answer.probability, note, repetitive, answer.field_probabilities)

    def _classify(self, classifier: Classifier, prompts: list[Prompt]) -> Iterator[list[Prediction]]:
        """Yield a classifier's predictions, a batch at a time."""
        for hidden in map(classifier.hidden_states, _batches(prompts)):
            chosen = classifier.choose(hidden)
            labels = [classifier.labels[index] for index in chosen.tolist()]
            notes = [UNFAMILIAR if each < UNFAMILIAR_BELOW else None for each in classifier.familiarity(hidden, chosen)]
            yield list(map(Prediction, labels, classifier.confidence(hidden, chosen), notes))

    def label_states(self, questions: Sequence[Question]) -> tuple[Tensor, Tensor]:
        """Return a classifier's hidden state for each prompt, and the head's row for the label that it chooses."""
        assert self.classifier
        hidden = torch.cat(list(map(self.classifier.hidden_states, _batches(self._prompts(questions)))))
        return hidden, self.classifier.rows[self.classifier.choose(hidden)]


def _batches(prompts: list[Prompt]) -> Iterator[list[Prompt]]:
    """Group prompts, which are sorted by length, into batches that are at most half padding."""
    done = 0
    while done < len(prompts):
        batch = prompts[done : done + max(1, BATCH_TOKENS // len(prompts[done]))]
        batch = [prompt for prompt in batch if len(prompt) <= 2 * len(batch[0])]
        done += len(batch)
        yield batch


def fit_calibration(confidences: list[float], right: list[bool]) -> tuple[float, float]:
    """Fit the slope and offset of Platt scaling. A few made-up, calibrated rows steady it on few real ones."""
    from sklearn.linear_model import LogisticRegression

    steady = [0.1, 0.5, 0.9, 0.99]
    odds = [[log_odds(confidence)] for confidence in (*confidences, *steady, *steady)]
    weights = [1.0] * len(right) + steady + [1 - share for share in steady]
    fitted = LogisticRegression(C=100).fit(odds, right + [True] * len(steady) + [False] * len(steady), weights)
    return float(fitted.coef_.item()), float(fitted.intercept_.item())


def fit_novelty(train: tuple[Tensor, Tensor], held_out: tuple[Tensor, Tensor]) -> NoveltyModel:
    """Fit the out-of-distribution detection of `runtime/confidence.py`. Each argument is from `label_states`."""
    _, remainder = split_along_label(*train)
    count = max(1, min(COMPONENTS, min(remainder.shape) // 4))
    components = torch.linalg.svd(remainder, full_matrices=False).Vh[:count]
    stored = base64.b64encode(components.numpy().astype("<f2").tobytes()).decode()
    found = novelty(*held_out, stored)
    median = float(found.quantile(0.5))
    spread = max(float(found.quantile(ORDINARY_SHARE)) - median, MIN_SPREAD)
    return {"components": stored, "median": median, "spread": spread}
