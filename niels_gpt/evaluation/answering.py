"""A model's greedy answers to many questions, each with how sure it is."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from niels_gpt.evaluation.questions import Question, answer_text
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runtime.choices import encode_choices
from niels_gpt.runtime.decoder import Answer, Decoder, repeated_4gram_fraction
from niels_gpt.runtime.precision import use_profile
from niels_gpt.runtime.request import Request

REPETITIVE = 1 / 3  # an answer repeats itself if more than this share of its 4-grams came before
SUREST = 1e-6  # a probability is taken to be at least this far from 0 and 1
TOO_LONG, CUT_OFF = "the prompt is too long for the model", "the answer was cut off"
BATCH_TOKENS = 1024
PREDICTED = ("prediction", "confidence", "prediction_note")

Update = Callable[[float | None, str], None]


class Prediction(NamedTuple):
    text: str | None = None
    confidence: float | None = None
    note: str | None = None  # why there is no answer, or only its start
    repetitive: bool = False

    def cells(self) -> dict[str, str | float | None]:
        return dict(zip(PREDICTED, (self.text, self.confidence and round(self.confidence, 6), self.note), strict=True))


class _WeighedAnswer(Answer):
    """With choices, its probability is among the tokens that they allow."""

    probability = 1.0

    def add(self, logits: np.ndarray) -> None:
        allowed = self.allowed(logits)
        self.probability /= float(np.exp(allowed - allowed.max()).sum())
        super().add(logits)


class Answerer:
    def __init__(self, saved: SavedModel, profile: str = "fp32_native", cap: int | None = None) -> None:
        """A model with labels answers with one of them. Any other may take `cap` tokens, or the context."""
        self.tokenizer, self.decoder = saved.tokenizer, Decoder(saved.model, profile)
        self.calibration, self.stop_id = saved.task.get("calibration"), saved.tokenizer.chat_format.stop_id
        self.choices = encode_choices(saved.tokenizer.runtime, saved.task.get("labels"))
        self.cap = max(map(len, self.choices), default=cap or saved.model.config.max_seq_len)
        self.open_ended, self.model = not (cap or self.choices), saved.model
        self.by_first_token = 0 < len(self.choices) == len({choice[0] for choice in self.choices})

    def __call__(
        self, questions: Sequence[Question], update: Update | None = None, before: int = 0, total: int = 0
    ) -> list[Prediction]:
        """In the order given. `update` shows the progress, among a `total` of which some came `before`."""
        answers: dict[tuple[int, ...], _WeighedAnswer] = {}
        for prompt in sorted((question.prompt for question in questions), key=len):  # a batch has rows of like length
            cap = min(self.cap, self.decoder.config.max_seq_len - len(prompt))
            if prompt and cap >= (self.cap if self.choices else 1):
                request = Request(prompt, cap, self.stop_id, choices=self.choices, open_ended=self.open_ended)
                answers[tuple(prompt)] = _WeighedAnswer(request)
        queue, done, total = list(answers.values()), 0, total or len(questions)
        for _ in self._choose_at_once(queue) if self.by_first_token else self.decoder.run(queue):
            while done < len(queue) and queue[done].done:
                done += 1
            if update:
                rows = before + done * len(questions) // len(queue)
                update(rows / total, f"{rows:,} of {total:,}")
        return [self._prediction(answers.get(tuple(question.prompt))) for question in questions]

    def _choose_at_once(self, queue: list[_WeighedAnswer]) -> Iterator[None]:
        """One pass over many prompts, and only the labels' rows of the head."""
        model, done = self.model, 0
        head = model.lm_head.weight.detach()[[choice[0] for choice in self.choices]].float()
        while done < len(queue):
            batch = queue[done : done + max(1, BATCH_TOKENS // len(queue[done].request.prompt))]
            batch = [one for one in batch if len(one.request.prompt) <= 2 * len(batch[0].request.prompt)]
            ids = pad_sequence([torch.tensor(one.request.prompt) for one in batch], batch_first=True).to(model.device)
            with torch.no_grad(), use_profile(self.decoder.profile, model.device):
                hidden = model.hidden_states(ids)[range(len(batch)), [len(one.request.prompt) - 1 for one in batch]]
            shares, places = (hidden.float() @ head.T).softmax(-1).max(-1)
            for one, share, place in zip(batch, shares.tolist(), places.tolist(), strict=True):
                one.ids, one.probability = list(self.choices[place]), share
            done += len(batch)
            yield

    def _prediction(self, answer: _WeighedAnswer | None) -> Prediction:
        if answer is None:
            return Prediction(note=TOO_LONG)
        ids, confidence = answer.ids[:-1] if answer.stopped else answer.ids, answer.probability
        if self.calibration:
            confidence = (1 + math.tanh((self.calibration[0] * _log_odds(confidence) + self.calibration[1]) / 2)) / 2
        repetitive = not self.choices and repeated_4gram_fraction(ids) > REPETITIVE
        return Prediction(answer_text(self.tokenizer, ids), confidence, None if answer.stopped else CUT_OFF, repetitive)


def fit_calibration(confidences: list[float], right: list[bool]) -> tuple[float, float]:
    """Platt's slope and offset. A few made-up rows at which the model is calibrated steady it on few real ones."""
    from sklearn.linear_model import LogisticRegression

    steady = [0.1, 0.5, 0.9, 0.99]
    odds = [[_log_odds(confidence)] for confidence in (*confidences, *steady, *steady)]
    weights = [1.0] * len(right) + steady + [1 - share for share in steady]
    fitted = LogisticRegression(C=100).fit(odds, right + [True] * len(steady) + [False] * len(steady), weights)
    return float(fitted.coef_.item()), float(fitted.intercept_.item())


def _log_odds(probability: float) -> float:
    return math.log(max(probability, SUREST) / max(1 - probability, SUREST))
