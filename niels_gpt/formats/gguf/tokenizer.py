"""Converts `tokenizer.json` to one of llama.cpp's three tokenizers, and lists where the two differ."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from gguf import GGUFWriter, TokenType
from tokenizers import Tokenizer

from niels_gpt.data.tokenizer import SCORE_STEP, SPACE_MARK, TextTokenizer
from niels_gpt.formats.jinja_template import continuation_jinja_template, control_spellings, is_native, jinja_template
from niels_gpt.runtime.chat_format import PAD, UNK
from niels_gpt.runtime.errors import UserError

BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
IDLE_MERGE = f"{SPACE_MARK} {SPACE_MARK}"  # llama.cpp insists on a merge, and no byte is spelled like this

# llama.cpp has its pre-tokenizers built in, and a file names one. The keys are its steps, and `ignore_merges`.
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_WORDS = LLAMA3_WORDS.replace("{1,3}", "")
PRE_TOKENIZERS = {
    (("GPT-2 words",), False): "gpt-2",
    (("single digits", "GPT-2 words"), False): "smollm",
    ((QWEN_WORDS, "bytes"), False): "qwen2",
    ((LLAMA3_WORDS, "bytes"), True): "llama-bpe",
    ((LLAMA3_WORDS, "bytes"), False): "dbrx",
}

# Any change of case or Unicode form, and any cut at spaces, digits or punctuation, shows on this text.
_PROBE = "It's  12,345 É e\u0301 \ufb01 你好!\r\n\t(x) "

SCORE_UNIT = 1e-4  # llama.cpp rounds scores to this
UNITS_PER_STEP = 256
NUDGE_ROUNDS = 4  # a nudge can upset a tie that was settled before

TokenPair = tuple[str, str]


@dataclass
class Vocabulary:
    """A tokenizer as a GGUF file states it."""

    tokens: list[str]
    types: list[TokenType]
    model: str = ""  # llama.cpp's name for the algorithm
    pre_tokenizer: str = "default"
    scores: list[float] = field(default_factory=list)
    merges: list[str] = field(default_factory=list)
    adds_space: bool = False
    adds_bos: bool = False
    stop_id: int = 0
    template: str = ""  # in Jinja
    differences: list[str] = field(default_factory=list)

    def normal_tokens(self) -> dict[str, int]:
        """Return the ids of the tokens that the algorithm chooses from, by their text."""
        return {
            token: token_id for token_id, token in enumerate(self.tokens) if self.types[token_id] == TokenType.NORMAL
        }


def convert_tokenizer(tokenizer: TextTokenizer, size: int, for_chats: bool = True) -> Vocabulary:
    """Convert the tokenizer, padded to the `size` rows of the embedding.

    Unless it is `for_chats`, a prompt begins a document, and generation stops where that ends.
    """
    definition = json.loads(tokenizer.runtime.to_str())  # today's layout, however old the file is
    model = definition["model"]
    vocabulary = _list_tokens(tokenizer, size, model.get("byte_fallback", False))
    if model["type"] not in ("BPE", "Unigram"):
        _refuse(f"it is a {model['type']} model")
    if option := next(filter(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix")), None):
        _refuse(f"it uses {option}")
    if model["type"] == "Unigram":
        _as_unigram(vocabulary, model, tokenizer)
    elif model["byte_fallback"]:
        _as_sentencepiece_bpe(vocabulary, model, tokenizer)
    else:
        _as_byte_level_bpe(vocabulary, definition)
    if len(set(vocabulary.tokens)) < size:
        _refuse("two of its tokens have the same spelling")

    chat = tokenizer.chat_format
    vocabulary.stop_id = chat.stop_id if for_chats else chat.document_end
    vocabulary.template = jinja_template(tokenizer) if for_chats else continuation_jinja_template(tokenizer)
    # llama-server takes the BOS off a chat when the file says that the tokenizer adds one, and `plamo2` never does.
    opens_with_bos = not for_chats or chat.start[:1] == [chat.document_start]
    vocabulary.adds_bos = opens_with_bos and vocabulary.model != "plamo2"
    if not is_native(tokenizer):
        stop = vocabulary.tokens[vocabulary.stop_id]
        vocabulary.differences.append(f"llama.cpp obeys a control token that is typed in a message, such as `{stop}`.")
    added_text = [added for added in definition["added_tokens"] if not added["special"]]
    if any(added[rule] for added in added_text for rule in ("lstrip", "rstrip", "single_word")):
        vocabulary.differences.append("llama.cpp finds added tokens inside words too, and keeps the spaces by them.")
    return vocabulary


def add_tokenizer(writer: GGUFWriter, vocabulary: Vocabulary, tokenizer: TextTokenizer) -> None:
    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.pre_tokenizer)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.types)
    writer.add_token_scores(vocabulary.scores)
    writer.add_token_merges(vocabulary.merges)
    writer.add_add_space_prefix(vocabulary.adds_space)
    writer.add_add_bos_token(vocabulary.adds_bos)
    writer.add_add_eos_token(False)
    writer.add_bos_token_id(tokenizer.chat_format.document_start)
    writer.add_eos_token_id(vocabulary.stop_id)
    if is_native(tokenizer):
        writer.add_pad_token_id(PAD)
        writer.add_unk_token_id(UNK)
    writer.add_chat_template(vocabulary.template)


def _list_tokens(tokenizer: TextTokenizer, size: int, byte_fallback: bool) -> Vocabulary:
    controls = control_spellings(tokenizer)
    added = tokenizer.runtime.get_added_tokens_decoder()

    def entry(token_id: int) -> tuple[str, TokenType]:
        if token_id in controls:
            return controls[token_id], TokenType.CONTROL
        if (token := tokenizer.runtime.id_to_token(token_id)) is None:
            return f"[PAD{token_id}]", TokenType.UNUSED
        if byte_fallback and token in BYTE_TOKENS:
            return token, TokenType.BYTE
        # Gemma lists its runs of spaces as added tokens. llama.cpp would print those as marks.
        if token_id in added and (added[token_id].special or not (byte_fallback and SPACE_MARK in token)):
            return added[token_id].content, TokenType.CONTROL if added[token_id].special else TokenType.USER_DEFINED
        return token, TokenType.NORMAL

    tokens, types = zip(*map(entry, range(size)), strict=True)
    return Vocabulary(list(tokens), list(types))


def _as_unigram(vocabulary: Vocabulary, model: dict[str, Any], tokenizer: TextTokenizer) -> None:
    """Convert to `plamo2`, which is llama.cpp's only unigram tokenizer with byte fallback."""
    vocabulary.model = "plamo2"
    _respell_spaces(vocabulary, tokenizer, " ")
    if vocabulary.adds_space:
        _refuse("it is a unigram model that puts a space before each text")
    scores = plamo2_scores(
        {token: model["vocab"][token_id][1] for token, token_id in vocabulary.normal_tokens().items()},
        lambda text: [vocabulary.tokens[token_id] for token_id in tokenizer.encode(text)],
    )
    vocabulary.scores = [scores.get(token, -1e4) for token in vocabulary.tokens]  # so low that it is never chosen
    vocabulary.differences += [
        "Where two cuts of a text score the same, llama.cpp may take the other: often in a run of one character, "
        "such as an indent, and rarely inside a word.",
        "llama.cpp drops a byte order mark (U+FEFF) at the start of a message.",
    ]


def _as_sentencepiece_bpe(vocabulary: Vocabulary, model: dict[str, Any], tokenizer: TextTokenizer) -> None:
    """Turn the merges into scores, since llama.cpp joins whichever two neighbours spell the best-scored token."""
    vocabulary.model = "llama"
    tokens = vocabulary.normal_tokens()
    possible = sum(token[:cut] in tokens and token[cut:] in tokens for token in tokens for cut in range(1, len(token)))
    if model["ignore_merges"] or len(model["merges"]) < possible:
        vocabulary.differences.append("llama.cpp joins any two tokens that spell a third, and so cuts some words anew.")
    ranks: dict[int, int] = {}
    for left, right in model["merges"]:
        ranks.setdefault(model["vocab"][left + right], len(ranks))
    vocabulary.scores = [-float(ranks.get(token_id, len(ranks))) for token_id in range(len(vocabulary.tokens))]
    _respell_spaces(vocabulary, tokenizer, SPACE_MARK)


def _respell_spaces(vocabulary: Vocabulary, tokenizer: TextTokenizer, wanted: str) -> None:
    """Find how a SentencePiece-style tokenizer writes a space, and whether it adds one; then write it as `wanted`."""
    if vocabulary.types.count(TokenType.BYTE) < len(BYTE_TOKENS):
        _refuse("it has no byte fallback")
    prepared = _prepare(tokenizer.runtime, _PROBE)
    space = SPACE_MARK if SPACE_MARK in "".join(prepared) else " "
    if prepared not in ([(prefix + _PROBE).replace(" ", space)] for prefix in ("", " ")):
        _refuse("its normalizer or pre_tokenizer does more than mark spaces")
    # llama.cpp adds its space at the start and after every control token, or nowhere. Chats decide.
    if tokenizer.chat_format.lead_in:
        vocabulary.differences.append("llama.cpp adds no space before text that opens a prompt.")
    else:
        vocabulary.adds_space = prepared[0].startswith(space)
    if vocabulary.adds_space and _prepare(tokenizer.runtime, " x") == _prepare(tokenizer.runtime, "x"):
        vocabulary.differences.append("llama.cpp adds a space after a control token even where one follows already.")
    if space != wanted:
        for token, token_id in vocabulary.normal_tokens().items():
            vocabulary.tokens[token_id] = token.replace(space, wanted)
        reading = "a space" if wanted == SPACE_MARK else "its three bytes"
        vocabulary.differences.append(f"llama.cpp reads the character U+2581 as {reading}.")


def _prepare(tokenizer: Tokenizer, text: str) -> list[str]:
    """Return the strings that the normalizer and the pre-tokenizer make of `text`."""
    if tokenizer.normalizer is not None:
        text = tokenizer.normalizer.normalize_str(text)
    if tokenizer.pre_tokenizer is None:
        return [text]
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]


def _as_byte_level_bpe(vocabulary: Vocabulary, definition: dict[str, Any]) -> None:
    model = definition["model"]
    steps = tuple(map(_describe, _steps(definition["pre_tokenizer"], "pretokenizers")))
    if (steps, model["ignore_merges"]) not in PRE_TOKENIZERS:
        _refuse("its pre_tokenizer is not that of GPT-2, SmolLM, Qwen or Llama 3")
    vocabulary.model, vocabulary.pre_tokenizer = "gpt2", PRE_TOKENIZERS[steps, model["ignore_merges"]]
    vocabulary.merges = [f"{left} {right}" for left, right in model["merges"]] or [IDLE_MERGE]
    for step in _steps(definition["normalizer"], "normalizers"):
        if step["type"] != "NFC":
            _refuse(f"it has a {step['type']} normalizer")
        vocabulary.differences.append("llama.cpp does not normalise text to NFC: a separate accent stays separate.")


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if stage is None else stage.get(key, [stage])


def _describe(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "GPT-2 words" if step["use_regex"] else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "single digits"
        # The known patterns match all text, so keeping only their matches is the same as cutting around them.
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}:
            return pattern if behavior == "Isolated" or (behavior == "Removed" and invert) else "unknown"
    return "unknown"


def _refuse(reason: str) -> NoReturn:
    raise UserError(f"llama.cpp cannot reproduce this tokenizer: {reason}. Use --format transformers or bundle.")


def plamo2_scores(scores: dict[str, float], cut: Callable[[str], list[str]]) -> dict[str, float]:
    """Return unigram scores with which llama.cpp breaks ties as `cut`, which is our tokenizer, does.

    Where `b|ier` and `bi|er` score the same, we take the longer last token and llama.cpp the longer first one. Our
    scores lie on a grid, so there is room between its lines for nudges that decide such ties and change nothing else.
    No nudge can help where both ways have the same tokens, as in a run of one character.
    """
    units = {token: round(score / SCORE_STEP * UNITS_PER_STEP) for token, score in scores.items()}
    ties = [(ours, theirs) for ours, theirs in _ties(units) if cut("".join(ours)) == list(ours)]

    def total(tokens: TokenPair) -> int:
        return sum(units[token] for token in tokens)

    # Two ties can pull against each other, as those of `ere` and `rer` do. The likelier text has the last word.
    ties.sort(key=lambda tie: total(tie[0]))
    for ours, theirs in ties * NUDGE_ROUNDS:
        if (lead := total(ours) - total(theirs)) <= 0:
            rarest = min({*ours} ^ {*theirs}, key=lambda token: (scores[token], token))  # it is in the fewest texts
            units[rarest] += 1 - lead if rarest in ours else lead - 1
    return {token: score * SCORE_UNIT for token, score in units.items()}


def _ties(scores: dict[str, int]) -> Iterator[tuple[TokenPair, TokenPair]]:
    """Yield every `head|middle+tail` that scores the same as `head+middle|tail`, and has other tokens."""
    heads, tails = defaultdict(list), defaultdict(list)  # by the middle, and by what it adds to the score
    for token, score in scores.items():
        for position in range(1, len(token)):
            left, right = token[:position], token[position:]
            if left in scores:
                heads[right, score - scores[left]].append(left)
            if right in scores:
                tails[left, score - scores[right]].append(right)
    for (middle, gain), found in heads.items():
        for head in found:
            for tail in tails[middle, gain]:
                ours, theirs = (head, middle + tail), (head + middle, tail)
                if {*ours} != {*theirs}:
                    yield ours, theirs
