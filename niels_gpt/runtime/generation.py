"""Greedy decoding. Nothing is cropped, cleaned up or retried."""

from functools import partial
from typing import Any

import torch
from tokenizers import Tokenizer

from .chat_format import Message, validate_messages
from .config import ModelConfig
from .errors import UserError
from .kv_cache import KVCache
from .model import GPT
from .precision import PROFILE_DTYPES, choose_profile, use_profile
from .tokenizer import chat_format_of, decode_ids, encode_text

MAX_CAP = 384


def encode_request(config: ModelConfig, tokenizer: Tokenizer, messages: Any, cap: Any) -> tuple[list[int], int]:
    """Check a request, which needs no weights, and return its prompt ids and its cap."""
    validate_messages(messages)
    if cap is None:
        cap = min(MAX_CAP, config.max_seq_len // 2)
    if type(cap) is not int or not 1 <= cap <= MAX_CAP:
        raise UserError(f"max_new_tokens must be 1..{MAX_CAP}")
    prompt = chat_format_of(tokenizer).encode_prompt(messages, partial(encode_text, tokenizer))
    if len(prompt) + cap > config.max_seq_len:
        raise UserError(f"Context overflow: prompt plus token budget exceeds {config.max_seq_len}")
    return prompt, cap


def greedy_ids(model: GPT, prompt: list[int], cap: int, stop_id: int, profile: str) -> list[int]:
    """Up to `cap` ids after `prompt`. The stop id, if it comes, is the last."""
    with torch.no_grad(), use_profile(profile, model.device):
        cache = KVCache(model.config, len(prompt) + cap, model.device, PROFILE_DTYPES[profile])
        logits = model.prefill(torch.tensor([prompt], device=model.device), cache)
        generated: list[int] = []
        while True:
            token = logits.argmax(dim=-1)
            generated.append(int(token))
            if generated[-1] == stop_id or len(generated) == cap:
                return generated
            logits = model.decode_step(token, cache)


def generate(
    model: GPT, tokenizer: Tokenizer, messages: list[Message], cap: int | None = None, profile: str | None = None
) -> dict[str, Any]:
    """Answer a chat with at most `cap` tokens, on the model's device. Bad input raises ValueError."""
    prompt, cap = encode_request(model.config, tokenizer, messages, cap)
    profile = choose_profile(profile, model.device)
    chat_format = chat_format_of(tokenizer)
    generated = greedy_ids(model, prompt, cap, chat_format.stop_id, profile)
    stopped = generated[-1] == chat_format.stop_id
    answer = generated[:-1] if stopped else generated
    text = decode_ids(tokenizer, answer)
    return {
        "prompt_token_ids": prompt,
        "generated_token_ids": generated,
        "output_text_raw_including_terminal_eos": decode_ids(tokenizer, generated),
        "output_text_for_scoring": text,
        "stop_reason": "eos" if stopped else "max_new_tokens",
        "generated_tokens_including_eos": len(generated),
        "max_new_tokens": cap,
        "empty_output": not text.strip(),
        "repeated_4gram_fraction": repeated_4gram_fraction(answer),
        "unexpected_control_token_count": sum(token in chat_format.control_ids for token in answer),
        "answer_cleanup": False,
        "constrained_decoding": False,
        "profile": profile,
    }


def repeated_4gram_fraction(ids: list[int]) -> float:
    grams = [tuple(ids[start : start + 4]) for start in range(len(ids) - 3)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0
