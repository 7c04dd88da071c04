"""Generating text: whole, streamed or in batches. Nothing is cropped, cleaned up or retried."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from .chat_format import Message, calls_in
from .confidence import Classifier
from .decoder import Answer, Decoder, decoder_for, repeated_4gram_fraction
from .model import GPT
from .request import Request, RequestBuilder
from .tokenizer import chat_format_of, decode_ids, is_byte_token

Chat = list[Message]
Cap = int | None  # the most tokens of an answer; None is the default
Profile = str | None  # None is the fastest for the device
Result = dict[str, Any]


def generate(
    model: GPT, tokenizer: Tokenizer, messages: Chat, cap: Cap = None, profile: Profile = None, **options: Any
) -> Result:
    """Answer a chat with at most `cap` tokens, on the model's device. `options` are those of `RequestBuilder`."""
    request = RequestBuilder(model.config, tokenizer, cap, **options).chat(messages)
    return next(results(Decoder(model, profile), tokenizer, [request]))


def complete(
    model: GPT, tokenizer: Tokenizer, text: str, cap: Cap = None, profile: Profile = None, **options: Any
) -> Result:
    """Continue a document that begins with `text`."""
    request = RequestBuilder(model.config, tokenizer, cap, **options).completion(text)
    return next(results(Decoder(model, profile), tokenizer, [request]))


def generate_batch(
    model: GPT, tokenizer: Tokenizer, chats: Sequence[Chat], cap: Cap = None, profile: Profile = None, **options: Any
) -> list[Result]:
    """Answer each chat as `generate` does. A bad one raises ValueError before any is answered."""
    builder = RequestBuilder(model.config, tokenizer, cap, **options)
    requests = builder.batch(chats, builder.chat)
    return list(results(Decoder(model, profile), tokenizer, requests))


def stream(
    model: GPT, tokenizer: Tokenizer, messages: Chat | str, cap: Cap = None, profile: Profile = None, **options: Any
) -> "Stream":
    """Yield the text of `generate` or, for a string, of `complete`, as it is generated."""
    builder = RequestBuilder(model.config, tokenizer, cap, **options)
    request = builder.completion(messages) if isinstance(messages, str) else builder.chat(messages)
    return Stream(Decoder(model, profile), tokenizer, request)


def generate_ids(model: GPT, requests: Sequence[Request], profile: str | None) -> list[list[int]]:
    """Return the ids that answer each request. The stop id, if it comes, is the last."""
    answers = [Answer(request) for request in requests]
    list(decoder_for(model, profile).run(answers))
    return [answer.ids for answer in answers]


def results(decoder: Decoder, tokenizer: Tokenizer, requests: Sequence[Request]) -> Iterator[Result]:
    """Yield the result of each request in order, as soon as it and those before it are done."""
    answers = deque(TextAnswer(request, tokenizer) for request in _with_own_seeds(requests))
    classifier = _classifier(decoder, tokenizer, requests)
    for _ in decoder.run(list(answers)):
        while answers and answers[0].done:
            yield answers.popleft().result(decoder.profile, classifier)


def _with_own_seeds(requests: Sequence[Request]) -> Iterator[Request]:
    """Give each repeat of a request another seed, or all would get the same sample."""
    seen: Counter[tuple[int | None, ...]] = Counter()
    for request in requests:
        key = request.sampling.seed, *request.prompt
        yield replace(request, sampling=request.sampling.for_repeat(seen[key]))
        seen[key] += 1


def _classifier(decoder: Decoder, tokenizer: Tokenizer, requests: Sequence[Request]) -> Classifier | None:
    """Return the model as a classifier, if it is one and its confidence is asked for."""
    labels = chat_format_of(tokenizer).labels
    if not (labels and any(request.confidence for request in requests)):
        return None
    return Classifier(decoder.original, labels, decoder.original.task, decoder.profile)


class Stream(Iterator[str]):
    """An iterator over the chunks of an answer's text. After the last, `result` is what `generate` returns."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer, request: Request) -> None:
        self.answer, self._profile = TextAnswer(request, tokenizer), decoder.profile
        self._chunks, self._classifier = _chunks(decoder, self.answer), _classifier(decoder, tokenizer, [request])

    def __next__(self) -> str:
        return next(self._chunks)

    @property
    def result(self) -> Result | None:
        return self.answer.result(self._profile, self._classifier) if self.answer.done else None


def _chunks(decoder: Decoder, answer: "TextAnswer") -> Iterator[str]:
    sent, held_back = 0, max(map(len, answer.request.stop), default=1) - 1  # so many characters may begin a stop text
    for _ in decoder.stream(answer):
        if not answer.done and is_byte_token(answer.tokenizer, answer.ids[-1]):
            continue  # one wrong byte would turn the whole run of bytes into replacement characters
        text = answer.text
        if not answer.done:
            text = text.rstrip("\ufffd")[: -held_back or None]  # the next token may complete a broken character
        if chunk := text[sent:]:
            sent = len(text)
            yield chunk


class TextAnswer(Answer):
    """An answer that knows its text, and so can end at a stop text."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        super().__init__(request)
        self.tokenizer = tokenizer
        self.stop_at: int | None = None  # where in the text the first stop text begins

    def add(self, logits: np.ndarray) -> None:
        super().add(logits)
        if self.request.stop:
            text = self.text
            self.stop_at = min((text.index(stop) for stop in self.request.stop if stop in text), default=None)

    @property
    def done(self) -> bool:
        return super().done or self.stop_at is not None

    @property
    def content(self) -> list[int]:
        return self.ids[:-1] if self.stopped else self.ids

    @property
    def text(self) -> str:
        return self._decode(self.content)[: self.stop_at]

    def _decode(self, ids: list[int]) -> str:
        # Some tokenizers drop the space that opens a text. A continuation keeps it, behind the document's opening id.
        lead = self.request.prompt[:1] if self.request.continues_text and len(self.request.prompt) > 1 else []
        return decode_ids(self.tokenizer, lead + ids)[len(decode_ids(self.tokenizer, lead)) :]

    def result(self, profile: str, classifier: Classifier | None) -> Result:
        request, chat_format, text = self.request, chat_format_of(self.tokenizer), self.text
        result = {
            "prompt_token_ids": request.prompt,
            "generated_token_ids": self.ids,
            "output_text_raw_including_terminal_eos": self._decode(self.ids),
            "output_text_for_scoring": text,
            "stop_reason": "eos" if self.stopped else "max_new_tokens" if self.stop_at is None else "stop",
            "generated_tokens_including_eos": len(self.ids),
            "max_new_tokens": request.cap,
            "empty_output": not text.strip(),
            "repeated_4gram_fraction": repeated_4gram_fraction(self.content),
            "unexpected_control_token_count": sum(token in chat_format.control_ids for token in self.content),
            "answer_cleanup": False,
            "constrained_decoding": bool(request.choices or request.schema),
            "profile": profile,
        }
        if given := request.sampling.given():
            result["sampling"] = given
        if chat_format.tools and not request.continues_text:
            result["tool_calls"], result["malformed_tool_calls"] = calls_in(text)
        if request.logprobs:
            result["logprobs"] = self.logprobs
        if request.confidence:
            result["confidence"] = self._label_confidence(classifier) if classifier else self.probability
        if request.confidence and request.schema:
            result["field_confidence"] = self.field_probabilities
        return result

    def _label_confidence(self, classifier: Classifier) -> float:
        if self.ids[0] not in classifier.ids:
            return 0.0
        chosen = torch.tensor([classifier.ids.index(self.ids[0])])
        return classifier.confidence(classifier.hidden_states([self.request.prompt]), chosen)[0]
