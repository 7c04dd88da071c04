"""The tokenizer as the trainer holds it: the bundle's own, plus SentencePiece for speed where we trained it."""

import base64
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from sentencepiece import SentencePieceProcessor

from niels_gpt.common.storage import write_bytes, write_json
from niels_gpt.runtime.chat_format import ASSISTANT, BOS, NATIVE_FORMAT, ChatFormat, check_unicode
from niels_gpt.runtime.config import LIMITS
from niels_gpt.runtime.errors import UserError, library_reading, read_bytes, read_json_object
from niels_gpt.runtime.tokenizer import decode_ids, encode_text, load_tokenizer

SPACE_MARK = "\u2581"  # how SentencePiece spells a space
SENTINEL_IDS = range(BOS, ASSISTANT + 1)


class TextTokenizer:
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
        ChatFormat.from_dict(chat_format.to_dict(), self.vocab_size, origin)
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
        """Looking for the UUID that they share is many times faster than the pattern."""
        return self._sentinel_pattern.search(utf8.decode()) if self.sentinels and self._uuid in utf8 else None

    def encode(self, text: str) -> list[int]:
        """Ids of text, never control ids."""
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
        """The same on all cores, for UTF-8 texts that are known to be free of sentinels."""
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
        """For other ranks. A plain copy of `runtime` would lose its chat format."""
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
        """None if there is no tokenizer yet."""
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
        return cls(definition, ChatFormat.from_dict(chat_format, LIMITS["vocab_size"], origin), spm_model, origin)
