"""Training a SentencePiece model, and writing the `tokenizer.json` that gives the same ids."""

import hashlib
import io
import re
import uuid
from collections import Counter

from sentencepiece import SentencePieceTrainer
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from niels_gpt.config.settings import TokenizerSettings
from niels_gpt.data.sources.records import cut_into_blocks
from niels_gpt.data.tokenizer import SENTINEL_IDS, SPACE_MARK, TextTokenizer
from niels_gpt.runtime.chat_format import CONTROL_NAMES, NATIVE_FORMAT, PAD, UNK
from niels_gpt.runtime.errors import UserError

RESERVED_PIECES = len(CONTROL_NAMES) + 256
SENTENCE_CHARS = 1000  # SentencePiece skips what is longer than 4,192 bytes

# SentencePiece sums scores in FP32 and `tokenizers` in FP64, so they would break near-ties differently.
# With scores on this grid both sums are exact.
SCORE_STEP = 1 / 128

# `tokenizers` would match the text `[EOS]` or `<0x41>` to the piece of that name. Cutting inside those spellings
# prevents it, and changes nothing else: no trained piece joins punctuation to a letter or a digit.
_INSIDE_RESERVED_NAMES = r"(?<=\[)(?:PAD|UNK|BOS|EOS)(?=\])|(?<=<\|)(?:system|user|assistant)(?=\|>)|(?<=<)0(?=x)"


class TooLittleTextError(UserError):
    def __init__(self, characters: int, wanted: int, fitting: int) -> None:
        super().__init__(
            f"The text ({characters:,} characters, without duplicates) is too small for a vocabulary of "
            f"{wanted}. Add text, or use the size that fits: --set tokenizer.vocab_size={fitting}"
        )
        self.fitting = fitting


def make_sentinels(content_digest: bytes) -> dict[int, str]:
    """Spellings of the control ids that no text is likely to hold."""
    suffix = uuid.UUID(bytes=content_digest[:16], version=4)
    return {token: f"<|{CONTROL_NAMES[token].strip('[]<|>').lower()}_{suffix}|>" for token in SENTINEL_IDS}


def train_tokenizer(sample: list[str], settings: TokenizerSettings, seed: int) -> TextTokenizer:
    text = "\t".join(sample)  # no piece crosses a tab
    digest = hashlib.sha256(f"{seed} {settings.type} {settings.vocab_size} {text}".encode()).digest()
    sentinels, size = list(make_sentinels(digest).values()), settings.vocab_size
    # Asking for fewer pieces can yield fewer again, so the size that is suggested has been tried.
    while len((model := _train(text, settings.type, size, sentinels)).pieces) < size:
        size = len(model.pieces)
    if size < settings.vocab_size:
        raise TooLittleTextError(len(text), settings.vocab_size, size)
    for piece in model.pieces:
        piece.score = round(piece.score / SCORE_STEP) * SCORE_STEP
    return TextTokenizer(_tokenizer_json(model, settings.type), NATIVE_FORMAT, model.SerializeToString())


def _train(text: str, kind: str, size: int, sentinels: list[str]) -> ModelProto:
    """A model of `size` pieces, or fewer if the text does not hold so many."""
    text = _without_rare_characters(text, room=size - RESERVED_PIECES - 2)
    written = io.BytesIO()
    SentencePieceTrainer.train(
        # The added sentence makes sure of a piece for the space, whose mark must never fall back to bytes.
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
        max_sentencepiece_length=64,  # a deep indent is then one piece; llama.cpp would put two in another order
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
    """Pieces hold real spaces, so no normalizer is needed, and a literal U+2581 falls back to its bytes."""
    learned = model.pieces[len(CONTROL_NAMES) :]
    names = [*CONTROL_NAMES, *(piece.piece.replace(SPACE_MARK, " ") for piece in learned)]
    if kind == "unigram":
        scores = [piece.score for piece in model.pieces]
        tokenizer = Tokenizer(models.Unigram(list(zip(names, scores, strict=True)), UNK, byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_INSIDE_RESERVED_NAMES), "isolated")
    else:
        # SentencePiece joins any two pieces that spell a third, and lists the pieces in their order of priority.
        pieces = dict.fromkeys(names[RESERVED_PIECES:])
        halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
        merges = [(left, right) for left, right in halves if left in pieces and right in pieces]
        vocabulary = {name: token for token, name in enumerate(names)}
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=CONTROL_NAMES[UNK], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer.to_str()
