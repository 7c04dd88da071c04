"""The text and the chats to score: a user's files or a run's validation data, cut as training cuts them."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from niels_gpt.common.console import log
from niels_gpt.config.settings import DataSettings, SourceSettings
from niels_gpt.config.stages import STAGES, Content
from niels_gpt.data.cache import Cache, ensure_cache
from niels_gpt.data.corpus import Corpus, chat_bytes, content_hash
from niels_gpt.data.encoder import Encoder
from niels_gpt.data.examples import EXAMPLES, Examples
from niels_gpt.data.records import Dropped, Record, describe
from niels_gpt.data.stage_data import StageData
from niels_gpt.evaluation.questions import BASELINE_ROWS, Question, cached_questions, first_question
from niels_gpt.evaluation.training_data import data_of_stages, read_as_in_training, separate, separate_by_record
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runtime.errors import UserError

MAX_WINDOW = 2048  # as in training, unless a stage chose more
TRAINED_ON = "_trained_on"


@dataclass
class ScoredData:
    content: Content
    sources: dict[str, Examples]
    weights: dict[str, float]
    seq_len: int
    max_tokens: int | None = None  # of each source; None scores all
    questions: dict[int, Question] = field(default_factory=dict)  # of chats, by their place among all that were read
    fingerprint: str | None = None  # of files
    trained: list[Question] = field(default_factory=list)  # for the baselines


def default_window(saved: SavedModel) -> int:
    return min(saved.model.config.max_seq_len, MAX_WINDOW)


def from_files(
    saved: SavedModel, model: Path, content: Content, source: SourceSettings, scratch: Path, cleanup: ExitStack
) -> Iterator[tuple[str, ScoredData]]:
    """What the model never saw and what it trained on, each under its key.

    The caches go into `scratch`, and `cleanup` closes them.
    """
    stages: list[StageData] = []
    dropped, seq_len, doubt = Dropped(), _trained_window(saved, content), None
    try:
        stages.extend(data for data, _ in data_of_stages(saved, model, content))
    except UserError as error:
        doubt = error
    rows: list[tuple[int, Question]] = []  # each chat's hash and question. A corpus keeps neither order nor copies

    def noted(record: Record) -> Record:
        if content == "chat" and isinstance(record.content, list):
            rows.append((content_hash(chat_bytes(record.content)), first_question(saved, record)))
        return record

    records = read_as_in_training(source, content, stages, dropped, saved.task)
    try:
        corpus = Corpus(map(noted, records), dropped, scratch)
    except UserError as error:
        if "--set " not in str(error):
            raise
        column = "text" if content == "text" else "messages"
        raise UserError(f"{error}\nOnly `fit` has --set. For `evaluate`, call the column {column!r}.") from None
    encoder = Encoder(saved.tokenizer, skip_sentinels=True, chat_limit=None if content == "text" else seq_len)
    with closing(corpus):
        if corpus.has_tools and not saved.tokenizer.chat_format.tools:
            log("The model has no tool turns, so it is shown the tools in the Hermes convention.")
        caches: dict[str, Cache] = {}
        parts = separate(corpus, stages, saved.tokenizer.chat_format.default_system)
        if doubt and not stages and (recorded := separate_by_record(model, content, corpus, encoder, scratch)):
            parts, doubt = recorded, doubt if saved.base or saved.stages[1:] else None
        if doubt:
            log(f"It cannot be told whether the model trained on --{content}, which would flatter it. {doubt}")
        entries = dict(zip((content, content + TRAINED_ON), parts, strict=True))
        for key, corpus.entries in entries.items():
            cache = ensure_cache(scratch, key, corpus, encoder, DataSettings().shard_tokens)
            cleanup.callback(cache.close)
            dropped += Dropped(cache.dropped)
            caches |= {key: cache} if cache.index["text_tokens"].any() else {}
    if not caches:
        raise UserError(f"Nothing in --{content} can be used ({describe(dropped)}). Check its path, format and length.")
    if dropped:
        log(f"Left out of the loss on --{content} ({describe(dropped)})")
    if content + TRAINED_ON in caches:
        log(f"What the model trained on is scored apart, as {content}{TRAINED_ON}.")
    for key, cache in caches.items():
        examples = EXAMPLES[content](cache, np.arange(len(cache.index)), seq_len, seed=0)
        hashes = set(entries[key]["hash"].tolist())
        questions = {place: question for place, (chat, question) in enumerate(rows) if chat in hashes}
        trained = _trained(saved, stages[0]) if stages and key == "chat" else []
        yield (
            key,
            ScoredData(content, {key: examples}, {key: 1.0}, seq_len, None, questions, cache.fingerprint, trained),
        )


def _trained(saved: SavedModel, data: StageData) -> list[Question]:
    return cached_questions(data.train, saved.tokenizer, BASELINE_ROWS)


def _trained_window(saved: SavedModel, content: Content) -> int:
    """The window of the last stage on this kind of data, so that the metrics compare with that stage's own."""
    windows = [stage.get("seq_len", 0) for stage in saved.stages if STAGES[stage["stage"]].content == content]
    return windows[-1] if windows and 1 < windows[-1] <= saved.model.config.max_seq_len else default_window(saved)


def from_run(saved: SavedModel, model: Path) -> dict[str, ScoredData]:
    """What the stages of the model's own run validated on."""
    found = {}
    try:
        for data, limit in data_of_stages(saved, model, to_score=True):
            content = STAGES[data.stage].content
            if content in found or content + TRAINED_ON in found:  # Further chats went on from this stage.
                continue
            scored = ScoredData(content, data.val, data.val_weights, data.seq_len, limit and -(-limit // len(data.val)))
            if content == "chat":
                scored.questions = dict(enumerate(cached_questions(data.val, saved.tokenizer)))
                scored.trained = _trained(saved, data) if data.held_out else []
            found[content if data.held_out else content + TRAINED_ON] = scored
    except UserError as error:
        raise UserError(f"{model} has no validation data. Give --text, --chat or --task. {error}") from None
    if not found:
        raise UserError(f"The run around {model} has been trained anew since. Give --text, --chat or --task.")
    return dict(reversed(found.items()))
