"""The books as tokens, made before any clock starts."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from common import middle, read_books, run_command
from tokenizers import Tokenizer

BOS, EOS = 2, 3  # Every tokenizer that niels-gpt trains has these ids.
TUNING_BOOK_EVERY, TUNING_CHARACTERS = 20, 20_000
BOOKS_AT_ONCE = 32


@dataclass(frozen=True)
class PeerData:
    train: Path
    search_train: Path  # It lacks the books that `tuning` comes from.
    tuning: Path
    held_out: Path


def encode(texts: list[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yield each text's ids, after a BOS."""
    for start in range(0, len(texts), BOOKS_AT_ONCE):
        encodings = tokenizer.encode_batch_fast(texts[start : start + BOOKS_AT_ONCE], add_special_tokens=False)
        yield from ([BOS, *encoding.ids] for encoding in encodings)


def for_scoring(texts: list[str], tokenizer: Tokenizer) -> dict[str, Any]:
    return {"ids": list(encode(texts, tokenizer)), "bytes": sum(len(text.encode()) for text in texts)}


def peer_data(books: Path, work: Path, vocabulary: int) -> PeerData:
    """nanochat gets a tokenizer of the kind that we train."""
    run = work / f"tokens-{vocabulary}"
    data = PeerData(*(run / name for name in ("train.npy", "search.npy", "tuning.json", "heldout.json")))
    if data.held_out.exists():
        return data
    flags = "--stage=pretrain", "--steps=1", f"--run-dir={run}", f"--text={books / 'train'}"
    run_command("prepare", *flags, f"--set=tokenizer.vocab_size={vocabulary}")
    texts, tokenizer = read_books(books / "train"), Tokenizer.from_file(str(run / "data/tokenizer/tokenizer.json"))
    documents = [np.array([*ids, EOS], np.int32) for ids in encode(texts, tokenizer)]
    np.save(data.train, np.concatenate(documents))
    np.save(data.search_train, np.concatenate([ids for at, ids in enumerate(documents) if at % TUNING_BOOK_EVERY]))
    passages = [middle(text, TUNING_CHARACTERS) for text in texts[::TUNING_BOOK_EVERY]]
    data.tuning.write_text(json.dumps(for_scoring(passages, tokenizer)))
    data.held_out.write_text(json.dumps(for_scoring(read_books(books / "heldout"), tokenizer)))
    return data
