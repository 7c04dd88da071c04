"""`tokenizer.json`, loaded so that whatever a user writes stays text.

From version 1 of the `tokenizers` library, a Tokenizer must be compiled before use. Both versions work here.
"""

import re
from typing import Any

from tokenizers import Tokenizer

from .chat_format import ChatFormat
from .errors import UserError

_COMPILES = hasattr(Tokenizer, "compile")
# A byte-level tokenizer names a printable byte by itself, and the others in turn by the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + at): byte for at, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def load_tokenizer(definition: str, chat_format: ChatFormat, origin: object) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(definition)
        _engine(tokenizer)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{origin} is not a valid tokenizer: {error}") from None
    if not _COMPILES:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # a typed control token is split like any other text
    vars(tokenizer)["chat_format"] = chat_format
    return tokenizer


def _engine(tokenizer: Any) -> Any:
    if not _COMPILES:
        return tokenizer
    if "compiled" not in vars(tokenizer):
        vars(tokenizer)["compiled"] = tokenizer.compile()
    return vars(tokenizer)["compiled"]


def chat_format_of(tokenizer: Tokenizer) -> ChatFormat:
    """Return the format that `load_tokenizer` attached. A copy has none, and a guess could drop the system turn."""
    if "chat_format" not in vars(tokenizer):
        raise UserError("This tokenizer carries no chat format. Use the one that load_bundle returned, not a copy.")
    return vars(tokenizer)["chat_format"]


def vocab_size_of(tokenizer: Tokenizer) -> int:
    return _engine(tokenizer).get_vocab_size()


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    options = {"encode_special_tokens": True, "padding": None, "truncation": None} if _COMPILES else {}
    return list(_engine(tokenizer).encode(text, add_special_tokens=False, **options).ids)


def decode_ids(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Decode `ids` to text, in which control tokens appear by name."""
    return _engine(tokenizer).decode(ids, skip_special_tokens=False)


def is_byte_token(tokenizer: Tokenizer, token: int) -> bool:
    return bool(_BYTE_TOKEN.fullmatch(_engine(tokenizer).id_to_token(token) or ""))


def token_bytes(tokenizer: Tokenizer) -> tuple[dict[int, bytes], list[bytes]]:
    """Return the bytes of each token that is text, by id and sorted. They may be only a part of a character."""
    if "token_bytes" not in vars(tokenizer):
        name_of, control_ids = _engine(tokenizer).id_to_token, set(chat_format_of(tokenizer).control_ids)
        space = "".join(map(name_of, encode_text(tokenizer, "a b")))

        def spelled(name: str) -> bytes:
            if "\u0120" in space:
                return bytes(map(_BYTE_OF.__getitem__, name)) if _BYTE_OF.keys() >= set(name) else name.encode()
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            return (name.replace("\u2581", " ") if "\u2581" in space else name).encode()

        names = {token: name_of(token) for token in range(vocab_size_of(tokenizer)) if token not in control_ids}
        by_id = {token: spelled(name) for token, name in names.items() if name}
        vars(tokenizer)["token_bytes"] = by_id, sorted(by_id.values())
    return vars(tokenizer)["token_bytes"]
