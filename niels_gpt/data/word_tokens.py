"""Further BPE merges for a classifier, so that it sees the words of a language that its tokenizer only spells out."""

import json
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

from tokenizers import Tokenizer, models
from tokenizers.trainers import BpeTrainer

from niels_gpt.data.examples import even_picks
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.runtime.errors import UserError

# Text counts as spelled out above both limits. The first alone would catch any language that has no spaces.
TOKENS_PER_WORD, TOKENS_PER_BYTE = 3, 1 / 3
SURVEYED_TEXTS, SURVEYED_CHARS = 5000, 400  # of each text
MOST_MERGES, LEAST_USES, MOST_PIECES = 6000, 3, 12  # The last two keep rare names and whole phrases out of exports.
FIRST_SYMBOL = 0x10000  # From here on, Unicode has no spaces or surrogates, and room for any vocabulary.


def can_add_words(tokenizer: TextTokenizer) -> bool:
    """Only byte-level BPE can take further merges. llama.cpp would read those of another kind differently."""
    values = json.loads(tokenizer.definition)
    return values["model"]["type"] == "BPE" and "ByteLevel" in json.dumps(values["decoder"])


def spells_out(tokenizer: TextTokenizer, texts: Sequence[str]) -> bool:
    """Tell whether the tokenizer cuts the words of these texts into many small pieces."""
    sample = _sample(texts)
    words = [word for text in sample for word in _words(tokenizer.runtime, text)]
    return sum(map(len, words)) > max(TOKENS_PER_WORD * len(words), TOKENS_PER_BYTE * len("".join(sample).encode()))


def with_word_tokens(tokenizer: TextTokenizer, texts: Sequence[str]) -> tuple[TextTokenizer, dict[int, list[int]]]:
    """Return a tokenizer that goes on merging where this one stops, and the old ids that each new id joins."""
    if not can_add_words(tokenizer):
        raise UserError("sft.label_word_tokens needs a model with a byte-level BPE tokenizer. Leave it out.")
    values, runtime = json.loads(tokenizer.definition), tokenizer.runtime
    vocab, pieces = runtime.get_vocab(), {}  # Added tokens join the vocabulary, or their ids would move.
    spellings = {token: spelling for spelling, token in vocab.items()}
    for pair in _learn_merges(runtime, texts):
        left, right = ("".join(spellings[token] for token in ids) for ids in pair)
        values["model"]["merges"].append([left, right])
        if left + right not in vocab:
            pieces[len(vocab)] = pair[0] + pair[1]
            vocab[left + right] = len(vocab)
    values["model"]["vocab"] = vocab
    return TextTokenizer(Tokenizer.from_str(json.dumps(values)).to_str(), tokenizer.chat_format), pieces


def _learn_merges(runtime: Tokenizer, texts: Sequence[str]) -> list[list[list[int]]]:
    """Train BPE on the ids of each text's distinct words. It starts from characters, so each id is written as one."""
    words = [word for text in _sample(texts) for word in dict.fromkeys(_words(runtime, text))]
    written = ["".join(chr(FIRST_SYMBOL + token) for token in word) for word in words]
    learner, size = Tokenizer(models.BPE()), len(set("".join(written))) + MOST_MERGES
    trainer = BpeTrainer(vocab_size=size, min_frequency=LEAST_USES, max_token_length=MOST_PIECES, show_progress=False)
    learner.train_from_iterator(written, trainer)
    merges = json.loads(learner.to_str())["model"]["merges"]
    return [[[ord(symbol) - FIRST_SYMBOL for symbol in part] for part in pair] for pair in merges]


def _sample(texts: Sequence[str]) -> list[str]:
    """Return the starts of some distinct texts, each behind the space that a classifier's chat format puts there."""
    distinct = sorted(set(texts))
    return [f" {distinct[at]:.{SURVEYED_CHARS}}" for at in even_picks(len(distinct), SURVEYED_TEXTS)]


def _words(runtime: Tokenizer, text: str) -> list[tuple[int, ...]]:
    """Return the ids of each word, as the pre-tokenizer cuts them. No merge crosses those cuts."""
    encoding = runtime.encode(text, add_special_tokens=False)
    words = groupby(zip(encoding.word_ids, encoding.ids, strict=True), key=itemgetter(0))
    return [tuple(token for _, token in tokens) for _, tokens in words]
