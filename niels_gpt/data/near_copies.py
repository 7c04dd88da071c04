"""Finds chats that differ from others only in case, spacing or punctuation."""

from collections.abc import Iterator

import numpy as np

from niels_gpt.data.cache import Cache
from niels_gpt.data.corpus import plain_prompt
from niels_gpt.data.split import Split
from niels_gpt.data.tokenizer import TextTokenizer


def plain_chat(ids: np.ndarray, tokenizer: TextTokenizer) -> str:
    """Return what near copies of a chat share. The answers count too, since "2+3" is no copy of "2*3"."""
    return plain_prompt(tokenizer.decode(ids.tolist()))


def plain_chats(cache: Cache, rows: np.ndarray, groups: np.ndarray) -> Iterator[tuple[int, str]]:
    """Yield each of the rows that lies in one of the groups, with its `plain_chat`. Near copies share a group."""
    for row in rows[np.isin(cache.index["group"][rows], groups)].tolist():
        yield row, plain_chat(cache.ids(row), cache.tokenizer)


def drop_near_copies_of_validation(caches: dict[str, Cache], splits: dict[str, Split]) -> None:
    """Take the near copies of validation chats out of training."""
    trained = np.concatenate([caches[name].index["group"][split.train] for name, split in splits.items()])
    held_out = np.concatenate([caches[name].index["group"][split.val] for name, split in splits.items()])
    known = {chat for name, split in splits.items() for _, chat in plain_chats(caches[name], split.val, trained)}
    for name, split in splits.items():
        copies = [row for row, chat in plain_chats(caches[name], split.train, held_out) if chat in known]
        split.drop(np.array(copies, int), "copies of validation data")
