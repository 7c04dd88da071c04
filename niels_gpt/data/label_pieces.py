"""A tokenizer in which every label is one piece."""

import json
from collections.abc import Iterable
from dataclasses import replace

from tokenizers import Tokenizer, pre_tokenizers

from niels_gpt.data.tokenizer import SPACE_MARK, TextTokenizer
from niels_gpt.runtime.chat_format import NATIVE_FORMAT, ChatFormat
from niels_gpt.runtime.errors import UserError

NEVER_CHOSEN = -1e4  # a unigram score


def with_label_pieces(tokenizer: TextTokenizer, labels: Iterable[str]) -> TextTokenizer:
    """No merge leads to a new piece, so a prompt that spells a label keeps its ids. An added token would cut it up."""
    values, chat = json.loads(tokenizer.definition), tokenizer.chat_format
    model, pieces = values["model"], tokenizer.runtime.get_vocab()
    byte_level, marks_spaces = (sign in json.dumps(values["decoder"]) for sign in ("ByteLevel", "\\u2581"))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    ids = dict(chat.labels or {})
    for label in sorted({*labels} - ids.keys()):
        piece = as_bytes(label)[0][0] if byte_level else label.replace(" ", SPACE_MARK if marks_spaces else " ")
        ids[label] = pieces.setdefault(piece, len(pieces))
    # Added tokens join the vocabulary, since they are otherwise numbered from its end.
    further = sorted(pieces, key=pieces.__getitem__)[len(model["vocab"]) :]
    if model["type"] == "Unigram":
        model["vocab"] += [[piece, NEVER_CHOSEN] for piece in further]
    else:
        model["vocab"] |= {piece: pieces[piece] for piece in further}
    extended = TextTokenizer(Tokenizer.from_str(json.dumps(values)).to_str(), replace(_minimal(chat), labels=ids))
    for label, token in ids.items():
        if token in chat.control_ids or extended.decode([token]) != label:
            raise UserError(f"The label {label!r:.80} has a meaning of its own in this model's tokenizer. Rename it.")
    return extended


def _minimal(chat: ChatFormat) -> ChatFormat:
    """A specialist needs no word for its roles, and every token of a short row costs time."""
    if chat.labels or chat.before == NATIVE_FORMAT.before:
        return replace(chat, default_system=chat.default_system if chat.labels else None, tools=None)
    return ChatFormat(
        start=[chat.document_start],
        before={"system": [" "], "user": [" "], "assistant": [chat.stop_id]},
        after={"system": ["\n"], "user": [], "assistant": [chat.stop_id]},
        stop_id=chat.stop_id,
        document_start=chat.document_start,
        document_end=chat.document_end,
        control_ids=chat.control_ids,
        strip_content=True,
        lead_in=chat.lead_in,
    )
