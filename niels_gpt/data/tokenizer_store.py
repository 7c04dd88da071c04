"""Keeps a data folder's tokenizer, which is trained anew as the sources change until a checkpoint uses it."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from niels_gpt.common.console import log
from niels_gpt.common.storage import json_bytes, write_json
from niels_gpt.config.settings import Settings
from niels_gpt.config.stages import StageName
from niels_gpt.data.corpus import Corpus
from niels_gpt.data.mix import allot, resolve_weights
from niels_gpt.data.sources import is_private
from niels_gpt.data.split import Splitter
from niels_gpt.data.tokenizer import TextTokenizer, train_tokenizer
from niels_gpt.runtime.errors import UserError, read_json_object

MIN_EXCERPT_CHARS = 4096
PINNED_FILE, ORIGIN_FILE = "pinned", "origin.json"


def pin_tokenizer(data_folder: Path) -> None:
    """Note that a checkpoint uses the folder's tokenizer, so that it no longer follows the sources."""
    if (folder := data_folder / "tokenizer").is_dir():
        (folder / PINNED_FILE).touch()


def kept_tokenizer(data_folder: Path, settings: Settings) -> TextTokenizer | None:
    """Return the folder's tokenizer if it is pinned, or is older than pins and a checkpoint may use it."""
    folder = data_folder / "tokenizer"
    may_be_used = not (folder / ORIGIN_FILE).exists() and (
        settings.data_dir or any(data_folder.parent.glob("*/*.ckpt"))
    )
    return TextTokenizer.load(folder) if may_be_used or (folder / PINNED_FILE).exists() else None


def store_tokenizer(data_folder: Path, settings: Settings, tokenizer: TextTokenizer) -> None:
    """Save a model's tokenizer as the folder's, unless that is kept. Checkpoints carry their own anyway."""
    stored = TextTokenizer.load(data_folder / "tokenizer")
    if not stored or (stored.sha256 != tokenizer.sha256 and not kept_tokenizer(data_folder, settings)):
        _save(data_folder / "tokenizer", tokenizer, {})


def tokenizer_for_corpora(
    data_folder: Path, settings: Settings, stage: StageName, corpora: dict[str, Corpus]
) -> TextTokenizer:
    """Return the tokenizer for a new model, which is trained unless a stored one fits.

    A kept tokenizer fits if it is of the wanted type and size, and knows no private text but that of these sources.
    """
    options, folder = settings.stage(stage), data_folder / "tokenizer"
    training = {name: source for name, source in options.sources.items() if name in corpora}
    contents = {name: _digest(np.unique(corpus.entries["whole"]).tobytes()) for name, corpus in corpora.items()}
    mix = sorted(f"{contents[name]} {training[name].weight if name in training else 'val'}" for name in corpora)
    origin = {
        "inputs": _digest(json_bytes([mix, options.val_fraction, settings.seed, settings.tokenizer.model_dump()])),
        "kind": [settings.tokenizer.type, settings.tokenizer.vocab_size],
        "private": sorted(contents[name] for name, source in training.items() if is_private(name, source)),
    }
    if kept := kept_tokenizer(data_folder, settings):
        theirs, ours = _origin(folder), [contents[name] for name in training]
        if theirs.get("kind") == origin["kind"] and all(content in ours for content in theirs.get("private", [None])):
            log(f"Using the tokenizer that is already in {folder}")
            return kept
        folder = data_folder / f"tokenizer-{origin['inputs']}"
    if _origin(folder).get("inputs") == origin["inputs"] and (stored := TextTokenizer.load(folder)):
        log(f"Using the tokenizer that is already in {folder}")
        return stored
    sample = _sample(settings, stage, corpora)
    log(f"Training a tokenizer of {settings.tokenizer.vocab_size:,} tokens on {sum(map(len, sample)):,} characters")
    tokenizer = train_tokenizer(sample, settings.tokenizer, settings.seed)
    _save(folder, tokenizer, origin)
    return tokenizer


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _origin(folder: Path) -> dict[str, Any]:
    return read_json_object(folder / ORIGIN_FILE) if (folder / ORIGIN_FILE).exists() else {}


def _save(folder: Path, tokenizer: TextTokenizer, origin: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").unlink(missing_ok=True)  # so that a crash leaves no tokenizer under a false origin
    write_json(folder / ORIGIN_FILE, origin)
    tokenizer.save(folder)


def _sample(settings: Settings, stage: StageName, corpora: dict[str, Corpus]) -> list[str]:
    """Return training text from every source, by its weight in the mix."""
    splits = Splitter(settings, stage).split({name: corpus.entries for name, corpus in corpora.items()})
    names = sorted((name for name in corpora if len(splits[name].train)), key=lambda name: corpora[name].fingerprint)
    if not names:
        raise UserError("All of the training text is also validation text. Give different files for the two.")
    entries = {name: corpora[name].entries[splits[name].train] for name in names}
    sizes = {name: int(entries[name]["bytes"].sum()) for name in names}
    weights = resolve_weights({name: settings.stage(stage).sources[name].weight for name in names}, sizes)
    amounts = allot(settings.tokenizer.sample_bytes, weights, sizes)
    return [text for name in names for text in _excerpts(corpora[name], entries[name], amounts[name])]


def _excerpts(corpus: Corpus, entries: np.ndarray, amount: float) -> Iterator[str]:
    """Yield the middle of many documents rather than the whole of a few, up to `amount` bytes."""
    fraction = amount / int(entries["bytes"].sum())
    for text, _ in corpus.texts(entries):
        length = min(len(text), max(MIN_EXCERPT_CHARS, round(len(text) * fraction)))
        excerpt = text[(len(text) - length) // 2 :][:length]
        yield excerpt
        if (amount := amount - len(excerpt.encode())) <= 0:
            return
