"""Generating text: whole, streamed or in batches. Nothing is cropped, cleaned up or retried."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from .chat_format import Message, calls_in
from .decoder import Answer, Decoder, decoder_for, repeated_4gram_fraction
from .errors import UserError
from .model import GPT
from .request import Request, chat_request, checked_cap, completion_request, encode_choices
from .sampling import Sampling
from .tokenizer import chat_format_of, decode_ids, is_byte_token

Chat = list[Message]
Cap = int | None  # the most tokens of an answer; None is the default
Profile = str | None  # None is the fastest for the device
Result = dict[str, Any]


def generate(
    model: GPT, tokenizer: Tokenizer, messages: Chat, cap: Cap = None, profile: Profile = None, **options: Any
) -> Result:
    """Answer a chat with at most `cap` tokens, on the model's device. Bad input raises ValueError."""
    choices, tools = encode_choices(tokenizer, options.pop("choices", None)), options.pop("tools", None)
    request = chat_request(model.config, tokenizer, messages, cap, Sampling(**options), choices, tools)
    return next(results(Decoder(model, profile), tokenizer, [request]))


def complete(
    model: GPT, tokenizer: Tokenizer, text: str, cap: Cap = None, profile: Profile = None, **sampling: Any
) -> Result:
    """Continue a document that begins with `text`."""
    request = completion_request(model.config, tokenizer, text, cap, Sampling(**sampling))
    return next(results(Decoder(model, profile), tokenizer, [request]))


def generate_batch(
    model: GPT, tokenizer: Tokenizer, chats: Sequence[Chat], cap: Cap = None, profile: Profile = None, **options: Any
) -> list[Result]:
    """Answer each chat as `generate` does. A bad one raises ValueError before any is answered."""
    choices, tools = encode_choices(tokenizer, options.pop("choices", None)), options.pop("tools", None)
    cap, settings, requests = checked_cap(model.config, cap), Sampling(**options), []
    for index, messages in enumerate(chats):
        try:
            requests.append(chat_request(model.config, tokenizer, messages, cap, settings, choices, tools))
        except UserError as error:
            raise UserError(f"chat {index}: {error}") from None
    return list(results(Decoder(model, profile), tokenizer, requests))


def stream(
    model: GPT, tokenizer: Tokenizer, messages: Chat | str, cap: Cap = None, profile: Profile = None, **sampling: Any
) -> "Stream":
    """Yield the text of `generate` or, for a string, of `complete`, as it is generated."""
    is_text = isinstance(messages, str)
    make_request = completion_request if is_text else partial(chat_request, tools=sampling.pop("tools", None))
    request = make_request(model.config, tokenizer, messages, cap, Sampling(**sampling))
    return Stream(Decoder(model, profile), tokenizer, request)


def generate_ids(model: GPT, requests: Sequence[Request], profile: str | None) -> list[list[int]]:
    """Return the ids that answer each request. The stop id, if it comes, is the last."""
    answers = [Answer(request) for request in requests]
    list(decoder_for(model, profile).run(answers))
    return [answer.ids for answer in answers]


def greedy_ids(model: GPT, prompt: list[int], cap: int, stop_id: int, profile: str) -> list[int]:
    return generate_ids(model, [Request(prompt, cap, stop_id)], profile)[0]


def results(decoder: Decoder, tokenizer: Tokenizer, requests: Sequence[Request]) -> Iterator[Result]:
    """Yield the result of each request in order, as soon as it and those before it are done."""
    answers = deque(map(Answer, requests))
    for _ in decoder.run(list(answers)):
        while answers and answers[0].done:
            yield _result(answers.popleft(), tokenizer, decoder.profile)


class Stream(Iterator[str]):
    """An iterator over the chunks of an answer's text. After the last, `result` is what `generate` returns."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer, request: Request) -> None:
        self.answer, self._tokenizer, self._profile = Answer(request), tokenizer, decoder.profile
        self._chunks = _chunks(decoder, tokenizer, self.answer)

    def __next__(self) -> str:
        return next(self._chunks)

    @property
    def result(self) -> Result | None:
        return _result(self.answer, self._tokenizer, self._profile) if self.answer.done else None


def _chunks(decoder: Decoder, tokenizer: Tokenizer, answer: Answer) -> Iterator[str]:
    sent = 0
    for _ in decoder.run([answer]):
        if not answer.done and is_byte_token(tokenizer, answer.ids[-1]):
            continue  # one wrong byte would turn the whole run of bytes into replacement characters
        text = _text(tokenizer, answer.request, answer.ids[:-1] if answer.stopped else answer.ids)
        if not answer.done:
            text = text.rstrip("\ufffd")  # the next token may complete that character
        if chunk := text[sent:]:
            sent = len(text)
            yield chunk


def _text(tokenizer: Tokenizer, request: Request, ids: list[int]) -> str:
    # Some tokenizers drop the space that opens a text. A continuation keeps it, behind the document's opening id.
    lead = request.prompt[:1] if request.continues_text and len(request.prompt) > 1 else []
    return decode_ids(tokenizer, lead + ids)[len(decode_ids(tokenizer, lead)) :]


def _result(answer: Answer, tokenizer: Tokenizer, profile: str) -> Result:
    request, control_ids = answer.request, chat_format_of(tokenizer).control_ids
    content = answer.ids[:-1] if answer.stopped else answer.ids
    text, calls = _text(tokenizer, request, content), {}
    if chat_format_of(tokenizer).tools and not request.continues_text:
        calls = dict(zip(("tool_calls", "malformed_tool_calls"), calls_in(text), strict=True))
    return {
        "prompt_token_ids": request.prompt,
        "generated_token_ids": answer.ids,
        "output_text_raw_including_terminal_eos": _text(tokenizer, request, answer.ids),
        "output_text_for_scoring": text,
        "stop_reason": "eos" if answer.stopped else "max_new_tokens",
        "generated_tokens_including_eos": len(answer.ids),
        "max_new_tokens": request.cap,
        "empty_output": not text.strip(),
        "repeated_4gram_fraction": repeated_4gram_fraction(content),
        "unexpected_control_token_count": sum(token in control_ids for token in content),
        "answer_cleanup": False,
        "constrained_decoding": bool(request.choices),
        "profile": profile,
        **({"sampling": given} if (given := request.sampling.given()) else {}),
        **calls,
    }
