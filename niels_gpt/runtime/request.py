"""A request for one answer. Checking it needs neither weights nor torch, so a mistake shows at once."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from .chat_format import check_unicode, validate_messages
from .config import ModelConfig
from .errors import UserError
from .sampling import Sampling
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


def chat_request(
    config: ModelConfig,
    tokenizer: Tokenizer,
    messages: Any,
    cap: Any,
    sampling: Sampling,
    choices: Choices = (),
    tools: Any = None,
) -> Request:
    cap, prompt = checked_cap(config, cap), encode_prompt(config, tokenizer, messages, tools)
    _check_room(config, len(prompt) + cap)
    if (longest := max(map(len, choices), default=0)) > cap:
        raise UserError(
            f"A choice takes {longest} tokens, and max_new_tokens is {cap}. Raise it, or shorten the choice"
        )
    return Request(prompt, cap, chat_format_of(tokenizer).stop_id, sampling.seeded(), choices=choices)


def completion_request(config: ModelConfig, tokenizer: Tokenizer, text: Any, cap: Any, sampling: Sampling) -> Request:
    """Build the request to continue a document that begins with `text`."""
    if not isinstance(text, str):
        raise UserError("The text to complete must be a string")
    check_unicode(text, "The text")
    _check_room(config, len(text) // MAX_CHARS_PER_TOKEN)
    cap, chat_format = checked_cap(config, cap), chat_format_of(tokenizer)
    prompt = [chat_format.document_start, *encode_text(tokenizer, text)]
    _check_room(config, len(prompt) + cap)
    return Request(prompt, cap, chat_format.document_end, sampling.seeded(), continues_text=True)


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


def checked_cap(config: ModelConfig, cap: Any) -> int:
    limit = config.max_new_tokens or DEFAULT_CAP
    if cap is not None and (type(cap) is not int or not 1 <= cap <= limit):
        raise UserError(f"max_new_tokens must be 1..{limit}")
    return cap or min(DEFAULT_CAP, limit, max(1, config.max_seq_len // 2))


def _check_room(config: ModelConfig, tokens: int) -> None:
    if tokens > config.max_seq_len:
        raise UserError(f"Context overflow: prompt plus token budget exceeds {config.max_seq_len}")
