"""A request for one answer. Checking it needs neither weights nor torch, so a mistake shows at once."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from .chat_format import check_unicode, validate_messages
from .config import ModelConfig
from .errors import UserError, parse_json, read_bytes
from .sampling import Sampling
from .schema import Schema
from .tokenizer import chat_format_of, encode_text
from .tools import check_tools

DEFAULT_CAP = 384
MAX_CHARS_PER_TOKEN = 256  # real text has about 4. More is refused unencoded: megabytes would take minutes
PROFILES = ("bf16_native", "fp32_math", "fp32_native")
QUANTIZATIONS = ("int8",)
GREEDY = Sampling()

Choices = tuple[tuple[int, ...], ...]  # the ids of each allowed answer, with its stop id; empty allows any answer


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    cap: int  # the most tokens that the answer may have
    stop_id: int
    sampling: Sampling = GREEDY
    continues_text: bool = False
    choices: Choices = ()
    open_ended: bool = False  # the cap is only the end of the context, so an answer that loops is cut off
    stop: tuple[str, ...] = ()  # the answer ends where the first of these texts begins
    logprobs: bool = False  # these two add a key to the result
    confidence: bool = False
    schema: Schema | None = None


class RequestBuilder:
    """Checks a caller's options once, and builds a request with them for each prompt."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        cap: Any = None,
        *,
        choices: Any = None,
        schema: Any = None,
        tools: Any = None,
        stop: Any = None,
        logprobs: bool = False,
        confidence: bool = False,
        **sampling: Any,
    ) -> None:
        if unknown := sampling.keys() - set(known := [field.name for field in fields(Sampling)]):
            others = "cap, profile, choices, schema, tools, stop, logprobs, confidence"
            raise UserError(f"Unknown option {min(unknown)!r}. Use: {others}, {', '.join(known)}")
        if not (isinstance(logprobs, bool) and isinstance(confidence, bool)):
            raise UserError("logprobs and confidence must be True or False")
        self.config, self.tokenizer, self.cap = config, tokenizer, checked_cap(config, cap)
        self.sampling, self.choices, self.tools = Sampling(**sampling), encode_choices(tokenizer, choices), tools
        self.stop, self.logprobs, self.confidence = _checked_stop(stop), logprobs, confidence
        if self.stop and self.choices:
            raise UserError("stop could cut a choice short. Give either stop or choices")
        if schema is not None and (self.stop or self.choices):
            raise UserError("A schema decides the whole answer. Give it without stop and choices")
        self.schema = compile_schema(tokenizer, schema)

    def chat(self, messages: Any) -> Request:
        prompt = encode_prompt(self.config, self.tokenizer, messages, self.tools)
        request = self._request(prompt, chat_format_of(self.tokenizer).stop_id)
        if (longest := max(map(len, self.choices), default=0)) > request.cap:
            raise UserError(
                f"A choice takes {longest} tokens, and max_new_tokens is {request.cap}. Raise it, or shorten the choice"
            )
        return request

    def completion(self, text: Any) -> Request:
        """Build the request to continue a document that begins with `text`."""
        if not isinstance(text, str):
            raise UserError("The text to complete must be a string")
        if self.choices or self.schema or self.tools is not None:
            raise UserError("choices, a schema and tools go with a chat, and not with a text to complete")
        check_unicode(text, "The text")
        _check_room(self.config, len(text) // MAX_CHARS_PER_TOKEN)
        chat_format = chat_format_of(self.tokenizer)
        prompt = [chat_format.document_start, *encode_text(self.tokenizer, text)]
        return replace(self._request(prompt, chat_format.document_end), continues_text=True)

    def batch(self, prompts: Iterable[Any], build: Callable[[Any], Request]) -> list[Request]:
        """Build a request for each prompt. An error names the prompt's index."""
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                requests.append(build(prompt))
            except UserError as error:
                raise UserError(f"chat {index}: {error}") from None
        return requests

    def cap_after(self, prompt: list[int]) -> int:
        _check_room(self.config, len(prompt) + self.cap)
        return self.cap

    def _request(self, prompt: list[int], stop_id: int) -> Request:
        return Request(
            prompt,
            self.cap_after(prompt),
            stop_id,
            self.sampling.seeded(),
            choices=self.choices,
            stop=self.stop,
            logprobs=self.logprobs,
            confidence=self.confidence,
            schema=self.schema,
        )


def _checked_stop(stop: Any) -> tuple[str, ...]:
    texts = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not (isinstance(texts, list | tuple) and all(isinstance(text, str) and text for text in texts)):
        raise UserError("stop must be a string that is not empty, or a list of them")
    return tuple(texts)


def encode_prompt(config: ModelConfig, tokenizer: Tokenizer, messages: Any, tools: Any = None) -> list[int]:
    chat_format = chat_format_of(tokenizer)
    validate_messages(messages, takes_tools=chat_format.tools is not None)
    if tools is not None:
        if chat_format.tools is None:
            raise UserError("This model's chat format has no tool turns. Fine-tuning on chats with calls adds them")
        check_tools(tools)
    turns = chat_format.as_text([*messages[:-1], messages[-1] | {"tools": tools}])
    _check_room(config, sum(len(turn["content"]) for turn in turns) // MAX_CHARS_PER_TOKEN)
    return chat_format.encode_prompt(turns, partial(encode_text, tokenizer))


def encode_choices(tokenizer: Tokenizer, choices: Any) -> Choices:
    """Encode the allowed answers as training does, each as the assistant's turn in a chat."""
    if choices is None:
        return ()
    if not (isinstance(choices, list | tuple) and choices and all(isinstance(c, str) and c.strip() for c in choices)):
        raise UserError("choices must be a non-empty list of strings that are not blank")
    encoded = []
    for number, text in enumerate(choices):
        check_unicode(text, f"choice {number}")
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": text}]
        ids, supervised = chat_format_of(tokenizer).encode_chat(chat, partial(encode_text, tokenizer))
        encoded.append(tuple(token for token, is_answer in zip(ids, supervised, strict=True) if is_answer))
    return tuple(dict.fromkeys(encoded))


def compile_schema(tokenizer: Tokenizer, schema: Any) -> Schema | None:
    """Compile a JSON schema, which is a dict or the path of a file."""
    if schema is None:
        return None
    if chat_format_of(tokenizer).labels:
        raise UserError("This model only chooses among its labels, and cannot write JSON. Leave out the schema")
    if isinstance(schema, str | os.PathLike):
        schema = parse_json(read_bytes(Path(schema), pipes=True), os.fspath(schema))
    # A compiled schema remembers which tokens each place allows, so the next request can use the same one.
    key, compiled = vars(tokenizer).get("last_schema", (None, None))
    if key != repr(schema):
        compiled = Schema(schema, tokenizer, encode_choices(tokenizer, ["{"])[0])
        vars(tokenizer)["last_schema"] = repr(schema), compiled
    return compiled


def checked_cap(config: ModelConfig, cap: Any) -> int:
    limit = config.max_new_tokens or DEFAULT_CAP
    if cap is not None and (type(cap) is not int or not 1 <= cap <= limit):
        raise UserError(f"max_new_tokens must be 1..{limit}")
    return cap or min(DEFAULT_CAP, limit, max(1, config.max_seq_len // 2))


def _check_room(config: ModelConfig, tokens: int) -> None:
    if tokens > config.max_seq_len:
        raise UserError(f"Context overflow: prompt plus token budget exceeds {config.max_seq_len}")
