"""Defines the tokenizer that training uses, and trains a new one with SentencePiece."""

import base64
import hashlib
import io
import os
import re
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from niels_gpt.common.storage import write_bytes, write_json
from niels_gpt.config.settings import TokenizerSettings
from niels_gpt.data.records import cut_into_blocks
from niels_gpt.data.template_format import stored_chat_format
from niels_gpt.runtime.chat_format import (
    ASSISTANT,
    BOS,
    CONTROL_NAMES,
    NATIVE_FORMAT,
    PAD,
    UNK,
    ChatFormat,
    check_unicode,
)
from niels_gpt.runtime.config import LIMITS
from niels_gpt.runtime.errors import UserError, library_reading, read_bytes, read_json_object
from niels_gpt.runtime.tokenizer import decode_ids, encode_text, load_tokenizer

SPACE_MARK = "\u2581"  # how SentencePiece spells a space
SENTINEL_IDS = range(BOS, ASSISTANT + 1)

RESERVED_TOKENS = len(CONTROL_NAMES) + 256
SENTENCE_CHARS = 1000  # SentencePiece skips what is longer than 4,192 bytes

# SentencePiece sums scores in FP32 and `tokenizers` in FP64, so they would break near-ties differently.
# With scores on this grid both sums are exact.
SCORE_STEP = 1 / 128

# `tokenizers` would match the text `[EOS]` or `<0x41>` to the token of that name. Cutting inside those spellings
# prevents it, and changes nothing else: no trained token joins punctuation to a letter or a digit.
_INSIDE_RESERVED_NAMES = r"(?<=\[)(?:PAD|UNK|BOS|EOS)(?=\])|(?<=<\|)(?:system|user|assistant)(?=\|>)|(?<=<)0(?=x)"


class TextTokenizer:
    """A `tokenizer.json` with its chat format. One that was trained here encodes with SentencePiece, for speed."""

    def __init__(
        self, definition: str, chat_format: ChatFormat, spm_model: bytes | None = None, origin: object = "The tokenizer"
    ) -> None:
        """`definition` is the text of `tokenizer.json`. An imported tokenizer has no `spm_model`."""
        self.definition, self.chat_format, self.spm_model = definition, chat_format, spm_model
        self._cannot_encode = f"{origin} cannot encode all text"
        with library_reading(f"{origin} is not a valid tokenizer"):
            self.runtime = load_tokenizer(definition, chat_format, origin)
        self.vocab_size: int = self.runtime.get_vocab_size()
        if max(self.runtime.get_vocab().values(), default=0) >= self.vocab_size:
            raise UserError(f"{origin} has gaps among its token ids")
        stored_chat_format(chat_format.to_dict(), self.vocab_size, origin)
        self.sha256 = hashlib.sha256(definition.encode()).hexdigest()
        self.sentinels: dict[int, str] = {}
        self._spm = None if spm_model is None else self._load_sentencepiece(spm_model, origin)

    def _load_sentencepiece(self, model: bytes, origin: object) -> SentencePieceProcessor:
        try:
            spm = SentencePieceProcessor(model_proto=model)
            pieces = spm.id_to_piece(list(range(spm.get_piece_size())))
        except (RuntimeError, ValueError):
            pieces = []
        shared = [self.runtime.id_to_token(token) for token in range(SENTINEL_IDS.stop, self.vocab_size)]
        if len(pieces) <= SENTINEL_IDS.stop or shared != [
            piece.replace(SPACE_MARK, " ") for piece in pieces[SENTINEL_IDS.stop :]
        ]:
            raise UserError(f"{origin}: spm.model is damaged, or is not the one that tokenizer.json was made from")
        self.sentinels = {token: pieces[token] for token in SENTINEL_IDS}
        for token, sentinel in self.sentinels.items():
            if spm.encode(sentinel) != [token]:
                raise UserError(f"{origin}: the sentinel {sentinel} does not encode to its single id {token}")
        self._sentinel_pattern = re.compile("|".join(map(re.escape, self.sentinels.values())))
        self._uuid = self.sentinels[BOS].rpartition("_")[2].encode()
        self._mark_ids = [spm.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        return spm

    def find_sentinel(self, utf8: bytes) -> re.Match[str] | None:
        """Find the spelling of a control token. Their shared UUID is sought first, which is many times faster."""
        return self._sentinel_pattern.search(utf8.decode()) if self.sentinels and self._uuid in utf8 else None

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text, which are never control ids."""
        check_unicode(text, "The text")
        if self._spm is None or self.find_sentinel(text.encode()):
            with library_reading(self._cannot_encode):
                return encode_text(self.runtime, text)
        # SentencePiece would read a literal mark as a space.
        first, *others = text.split(SPACE_MARK)
        ids = self._spm.encode(first)
        for part in others:
            ids += self._mark_ids + self._spm.encode(part)
        return ids

    def encode_batch(self, texts: list[bytes]) -> Sequence[Sequence[int]]:
        """Encode on all cores. The texts are UTF-8, and must be free of sentinels."""
        if self._spm is None:
            decoded = [text.decode() for text in texts]
            with library_reading(self._cannot_encode):
                return [found.ids for found in self.runtime.encode_batch_fast(decoded, add_special_tokens=False)]
        mark, encoded = SPACE_MARK.encode(), self._spm.encode(texts, num_threads=os.cpu_count(), return_type="numpy")
        return [self.encode(text.decode()) if mark in text else ids for text, ids in zip(texts, encoded, strict=True)]

    def decode(self, ids: list[int]) -> str:
        return decode_ids(self.runtime, ids)

    def with_format(self, **changes: Any) -> Self:
        return type(self)(self.definition, replace(self.chat_format, **changes), self.spm_model)

    def __reduce__(self) -> tuple[Any, ...]:
        """Rebuild it in another process, since a pickled `runtime` would lose its chat format."""
        return type(self), (self.definition, self.chat_format, self.spm_model)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TextTokenizer) and (self.sha256, self.chat_format) == (other.sha256, other.chat_format)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if self.spm_model is None:
            (folder / "spm.model").unlink(missing_ok=True)
        else:
            write_bytes(folder / "spm.model", self.spm_model)
        write_json(folder / "chat_format.json", self.chat_format.to_dict())
        write_bytes(folder / "tokenizer.json", self.definition.encode())  # last: it marks the folder as whole

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Return the folder's tokenizer, or None if it has none yet."""
        if not (folder / "tokenizer.json").exists():
            return None
        spm, chat = folder / "spm.model", folder / "chat_format.json"
        stored = read_json_object(chat) if chat.exists() or not spm.exists() else NATIVE_FORMAT.to_dict()
        definition = read_bytes(folder / "tokenizer.json").decode(errors="replace")
        return cls._checked(definition, stored, read_bytes(spm) if spm.exists() else None, folder)

    def to_dict(self) -> dict[str, Any]:
        return {
            "tokenizer_json": self.definition,
            "chat_format": self.chat_format.to_dict(),
            "spm_model": self.spm_model and base64.b64encode(self.spm_model).decode(),
        }

    @classmethod
    def from_dict(cls, values: Any, origin: object) -> Self:
        try:
            spm_model = None if values["spm_model"] is None else base64.b64decode(values["spm_model"])
            definition, chat_format = values["tokenizer_json"], values["chat_format"]
        except (LookupError, TypeError, ValueError):
            raise UserError(f"{origin} holds a damaged tokenizer. Use another checkpoint.") from None
        return cls._checked(definition, chat_format, spm_model, origin)

    @classmethod
    def _checked(cls, definition: str, chat_format: Any, spm_model: bytes | None, origin: object) -> Self:
        return cls(definition, stored_chat_format(chat_format, LIMITS["vocab_size"], origin), spm_model, origin)


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


class TooLittleTextError(UserError):
    def __init__(self, characters: int, wanted: int, fitting: int) -> None:
        super().__init__(
            f"The text ({characters:,} characters, without duplicates) is too small for a vocabulary of "
            f"{wanted}. Add text, or use the size that fits: --set tokenizer.vocab_size={fitting}"
        )
        self.fitting = fitting


def make_sentinels(content_digest: bytes) -> dict[int, str]:
    """Return a spelling for each control id that no text is likely to hold."""
    suffix = uuid.UUID(bytes=content_digest[:16], version=4)
    return {token: f"<|{CONTROL_NAMES[token].strip('[]<|>').lower()}_{suffix}|>" for token in SENTINEL_IDS}


def train_tokenizer(sample: list[str], settings: TokenizerSettings, seed: int) -> TextTokenizer:
    text = "\t".join(sample)  # no token crosses a tab
    digest = hashlib.sha256(f"{seed} {settings.type} {settings.vocab_size} {text}".encode()).digest()
    sentinels, size = list(make_sentinels(digest).values()), settings.vocab_size
    # Asking for fewer tokens can yield fewer again, so the size that is suggested has been tried.
    while len((model := _train(text, settings.type, size, sentinels)).pieces) < size:
        size = len(model.pieces)
    if size < settings.vocab_size:
        raise TooLittleTextError(len(text), settings.vocab_size, size)
    for piece in model.pieces:
        piece.score = round(piece.score / SCORE_STEP) * SCORE_STEP
    return TextTokenizer(_tokenizer_json(model, settings.type), NATIVE_FORMAT, model.SerializeToString())


def _train(text: str, kind: str, size: int, sentinels: list[str]) -> ModelProto:
    """Train a model of `size` tokens, or of fewer if the text does not hold so many."""
    text = _without_rare_characters(text, room=size - RESERVED_TOKENS - 2)
    written = io.BytesIO()
    SentencePieceTrainer.train(
        # The added sentence makes sure of a token for the space, whose mark must never fall back to bytes.
        sentence_iterator=iter([*cut_into_blocks([text], SENTENCE_CHARS), " \t "]),
        model_writer=written,
        model_type=kind,
        vocab_size=size,
        hard_vocab_limit=False,
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        max_sentencepiece_length=64,  # a deep indent is then one token; llama.cpp would put two in another order
        pad_id=PAD,
        pad_piece=CONTROL_NAMES[PAD],
        unk_id=UNK,
        unk_piece=CONTROL_NAMES[UNK],
        bos_id=-1,
        eos_id=-1,
        user_defined_symbols=sentinels,
        num_threads=4,  # fixed, because the scores depend on how the sums are divided
        minloglevel=2,
    )
    model = ModelProto.FromString(written.getvalue())
    # SentencePiece 0.2.2 can leave the tab's place empty, and then no size would fit a small text.
    if len(model.pieces) < size and all(piece.piece != "\t" for piece in model.pieces):
        model.pieces.add(piece="\t", score=min(piece.score for piece in model.pieces))
    return model


def _without_rare_characters(text: str, room: int) -> str:
    """Leave to byte fallback the rarest characters, those beyond `room`, and those that SentencePiece reserves."""
    counts = Counter(text)
    del counts[" "], counts["\t"]  # these two have places of their own
    common = [char for char, count in counts.most_common(room) if count > len(text) // 1_000_000]
    unwanted = (counts.keys() - set(common)) | {SPACE_MARK, "\u2585", "\0"}
    return re.sub(f"[{re.escape(''.join(unwanted))}]", "\t", text)


def _tokenizer_json(model: ModelProto, kind: str) -> str:
    """Return a `tokenizer.json` that gives the model's ids. Its tokens hold real spaces, so it needs no normalizer."""
    learned = model.pieces[len(CONTROL_NAMES) :]
    names = [*CONTROL_NAMES, *(piece.piece.replace(SPACE_MARK, " ") for piece in learned)]
    if kind == "unigram":
        scores = [piece.score for piece in model.pieces]
        tokenizer = Tokenizer(models.Unigram(list(zip(names, scores, strict=True)), UNK, byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_INSIDE_RESERVED_NAMES), "isolated")
    else:
        # SentencePiece joins any two tokens that spell a third, and lists the tokens in their order of priority.
        pieces = dict.fromkeys(names[RESERVED_TOKENS:])
        halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
        merges = [(left, right) for left, right in halves if left in pieces and right in pieces]
        vocabulary = {name: token for token, name in enumerate(names)}
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=CONTROL_NAMES[UNK], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer.to_str()
