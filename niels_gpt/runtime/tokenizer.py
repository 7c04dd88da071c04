"""`tokenizer.json`, loaded so that whatever a user writes stays text."""

from tokenizers import Tokenizer

from .chat_format import NATIVE_FORMAT, ChatFormat
from .errors import UserError


def load_tokenizer(definition: str, chat_format: ChatFormat, origin: object) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{origin} is not a valid tokenizer: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # a typed control token is split like any other text
    vars(tokenizer)["chat_format"] = chat_format
    return tokenizer


def chat_format_of(tokenizer: Tokenizer) -> ChatFormat:
    """The format that came with the tokenizer. One that was opened by other means must be of our own kind."""
    if (chat_format := vars(tokenizer).get("chat_format")) is not None:
        return chat_format
    if tokenizer.get_added_tokens_decoder():
        raise UserError("This tokenizer carries no chat format. Use the one that load_bundle returned.")
    return NATIVE_FORMAT


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids


def decode_ids(tokenizer: Tokenizer, ids: list[int]) -> str:
    """The text of `ids`, with control ids by their names."""
    return tokenizer.decode(ids, skip_special_tokens=False)
