"""The text and chats to score: a run's validation data, or a user's files without what the model trained on.

Only the caches of a run tell what it trained on. Its sources may be gone, and it may still be training.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from niels_gpt.common.console import log
from niels_gpt.common.paths import as_strings, user_path
from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.settings import DataSettings, SourceSettings, validated
from niels_gpt.config.stages import STAGES, Content
from niels_gpt.data.cache import Cache, ensure_cache
from niels_gpt.data.corpus import Corpus, chat_bytes, content_hash
from niels_gpt.data.encoder import Encoder
from niels_gpt.data.examples import EXAMPLES, Examples
from niels_gpt.data.in_memory import is_rows_file
from niels_gpt.data.near_copies import plain_chat, plain_chats
from niels_gpt.data.preparation import Preparation
from niels_gpt.data.readers import fields
from niels_gpt.data.readers.columns import Columns, known_columns
from niels_gpt.data.readers.fields import plain_name
from niels_gpt.data.readers.predictions import PREDICTION
from niels_gpt.data.readers.prompts import corrected_answers, prompt_columns, table_rows, untrained_columns
from niels_gpt.data.records import Dropped, Record, describe, listed
from niels_gpt.data.sources.read import read_source
from niels_gpt.data.split import occurs_in
from niels_gpt.data.stage_data import StageData
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.evaluation.questions import BASELINE_ROWS, Question, answer_spans, cached_questions, first_question
from niels_gpt.runs.checkpoint import SavedModel, read_checkpoint
from niels_gpt.runs.folder import Run, StageFolder
from niels_gpt.runs.provenance import ChatTask
from niels_gpt.runtime.errors import UserError, read_bytes, read_json_object

MAX_SEQ_LEN = 2048  # as in training, unless a stage chose more
TRAINED_ON = "_trained_on"


@dataclass
class ScoredData:
    """The data behind one key of the results, such as `text` or `chat_trained_on`."""

    content: Content
    sources: dict[str, Examples]
    weights: dict[str, float]
    seq_len: int
    max_tokens: int | None = None  # of each source; None scores all
    questions: dict[int, Question] = field(default_factory=dict)  # by their chats' places among all that were read
    fingerprint: str | None = None  # only a user's files have one
    trained: list[Question] = field(default_factory=list)  # what the baselines learn from


def default_seq_len(saved: SavedModel) -> int:
    return min(saved.model.config.max_seq_len, MAX_SEQ_LEN)


def from_files(
    saved: SavedModel, model: Path, content: Content, source: SourceSettings, cleanup: ExitStack
) -> dict[str, ScoredData]:
    """Return what the model never saw and what it trained on, each under its key. `cleanup` deletes their cache."""
    # A temporary folder that cannot be deleted must not cost the results.
    scratch = Path(cleanup.enter_context(TemporaryDirectory(prefix="niels-gpt-", ignore_cleanup_errors=True)))
    dropped, seq_len = Dropped(), _trained_seq_len(saved, content)
    stages = _stages_that_may_overlap(saved, model, content)
    alike = [data for data in stages if STAGES[data.stage].content == content]
    rows: list[tuple[int, Question]] = []  # each chat's hash and question. A corpus keeps neither order nor copies

    def noted(record: Record) -> Record:
        if content == "chat" and isinstance(record.content, list):
            rows.append((content_hash(chat_bytes(record.content)), first_question(saved, record)))
        return record

    records = _read_as_in_training(source, content, alike, dropped, saved.task)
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
        for data in stages if content == "text" else ():
            corpus.entries = _cut_as_in(data, corpus)
        cache = ensure_cache(scratch, content, corpus, encoder, DataSettings().shard_tokens)
        cleanup.callback(cache.close)
        entries, seen = corpus.entries, _trained_on(corpus, cache, stages)
    dropped += Dropped(cache.dropped)

    found = {}
    for key, part in ((content, entries[~seen]), (content + TRAINED_ON, entries[seen])):
        is_in_part = np.isin(cache.index["hash" if content == "text" else "whole"], part["hash"])
        if not cache.index["text_tokens"][is_in_part].any():
            continue
        corpus.entries, hashes = part, set(part["hash"].tolist())
        examples = EXAMPLES[content](cache, np.flatnonzero(is_in_part), seq_len, seed=0)
        found[key] = ScoredData(content, {key: examples}, {key: 1.0}, seq_len, fingerprint=corpus.fingerprint)
        found[key].questions = {place: question for place, (chat, question) in enumerate(rows) if chat in hashes}
        found[key].trained = _baseline_rows(saved, alike[0]) if alike and key == "chat" else []
    if not found:
        raise UserError(f"Nothing in --{content} can be used ({describe(dropped)}). Check its path, format and length.")
    if dropped:
        log(f"Left out of the loss on --{content} ({describe(dropped)})")
    if content + TRAINED_ON in found:
        log(f"What the model trained on is scored apart, as {content}{TRAINED_ON}.")
    return found


def _stages_that_may_overlap(saved: SavedModel, model: Path, content: Content) -> list[StageData]:
    """Return the data of the model's stages that may hold some of `content`, as far as it can be found."""
    contents: list[Content] = ["chat", "prompts"] if content == "chat" else [content]
    stages = []
    try:
        for data, _ in data_of_stages(saved, model, *contents):
            stages.append(data)
    except UserError as error:
        if stages:
            log(f"--{content} is checked for overlap with this run's training data only. {error}")
        else:
            log(f"It cannot be told whether the model trained on --{content}, which would flatter it. {error}")
    return stages


def _baseline_rows(saved: SavedModel, data: StageData) -> list[Question]:
    return cached_questions(data.train, saved.tokenizer, BASELINE_ROWS)


def _trained_seq_len(saved: SavedModel, content: Content) -> int:
    """Return the sequence length of the last stage on this kind of data, so that the metrics compare with its own."""
    lengths = [stage.get("seq_len", 0) for stage in saved.stages if STAGES[stage["stage"]].content == content]
    return lengths[-1] if lengths and 1 < lengths[-1] <= saved.model.config.max_seq_len else default_seq_len(saved)


def from_run(saved: SavedModel, model: Path) -> dict[str, ScoredData]:
    """Return what the stages of the model's own run validated on, each under its key."""
    try:
        stages = list(data_of_stages(saved, model, to_score=True))
    except UserError as error:
        raise UserError(f"{model} has no validation data. Give --text, --chat or --task. {error}") from None
    found, rewarded = {}, []
    for data, limit in stages:
        content = STAGES[data.stage].content
        if content == "prompts":  # Only their reward functions can score them.
            rewarded.append(data)
            continue
        if content in found or content + TRAINED_ON in found:  # Further chats went on from this stage.
            continue
        scored = ScoredData(content, data.val, data.val_weights, data.seq_len, limit and -(-limit // len(data.val)))
        if content == "chat":
            scored.questions = dict(enumerate(cached_questions(data.val, saved.tokenizer)))
        if content == "chat" and data.held_out:
            scored.trained = _baseline_rows(saved, data)
            if seen := sum(len(_near_copies(part.cache, part.documents, rewarded)) for part in data.val.values()):
                log(f"GRPO trained on the prompts of {seen:,} held-out chats. With --chat, those are scored apart.")
        found[content if data.held_out else content + TRAINED_ON] = scored
    if not found:
        raise UserError(
            f"The run around {model} has been trained anew since, or holds only prompts. Give --text, --chat or --task."
        )
    return dict(reversed(found.items()))


def stage_folder(model: Path, stage: str) -> StageFolder:
    """Return a stage's folder in the run that `model` is, or lies in. For any other model, it holds no settings."""
    if model.is_file():
        return StageFolder(model.absolute().parent)
    return StageFolder.named_by(model) or Run(model).stage(stage)


def data_of_stages(
    saved: SavedModel, model: Path, *contents: Content, to_score: bool = False
) -> Iterator[tuple[StageData, int | None]]:
    """Yield the data and `eval_tokens` of the model's stages, newest first, and raise at one that cannot be found.

    `contents` keeps to the stages that read one of them. `to_score` keeps to the model's own run, and to the stages
    whose caches hold the token ids that the model reads.
    """
    is_init = False
    for stage in reversed(saved.stages):
        folder = stage_folder(model, name := stage["stage"])
        if not (file := folder.resolved_settings).exists():
            raise UserError(f"{model} is not a run or a checkpoint in one.")
        if is_init and str(stage["figures"].get("val_loss", "")).encode() not in read_bytes(folder.metrics):
            raise UserError(f"{model} has been trained anew since this model began from it.")
        values, run = read_json_object(file), Run(folder.path.parent)
        try:
            record = values.pop(RECORD_KEY)
            settings, seq_len, limit = validated(values, file), record["seq_len"], record["eval_tokens"]
            same_ids = record["tokenizer_sha256"] == saved.tokenizer.sha256  # New labels change the tokenizer.
            if (STAGES[name].content in contents or not contents) and (same_ids or not to_score):
                tokenizer = saved.tokenizer if same_ids else _tokenizer_of(folder)
                seq_len = min(seq_len, saved.model.config.max_seq_len)
                preparation = Preparation(name, settings, run.data_folder(settings), seq_len, None)
                yield preparation.opened(tokenizer, record["caches"]), limit
        except (KeyError, TypeError, AttributeError):
            raise UserError(f"{file} is damaged.") from None
        if continued := getattr(settings.stage(name), "continues", None):
            # If the earlier stage was deleted, this one stands in for it, since it holds the earlier chats too.
            earlier = run.stage(continued)
            model, is_init = earlier.path if earlier.resolved_settings.exists() else folder.path, False
            continue
        is_init = bool(settings.init and not record.get("pretraining"))
        if is_init and to_score:
            return
        model = Path(str(settings.init)) if is_init else run.path
    if saved.base or not saved.stages:
        raise UserError("What the open model was trained on is not known.")


def _tokenizer_of(folder: StageFolder) -> TextTokenizer:
    path = folder.checkpoint()
    return TextTokenizer.from_dict(read_checkpoint(path, "Put the run's own file back.").get("tokenizer"), path)


def _read_as_in_training(
    given: SourceSettings, content: Content, stages: list[StageData], dropped: Dropped, task: ChatTask
) -> Iterator[Record]:
    """Read the `given` paths. One that lies in a source of the stages gets that source's other settings.

    Any other table is read by the columns that the model remembers in its `task`.
    """
    known = [
        (name, source, Path(root)) for data in stages for name, source in data.listed.items() for root in source.path
    ]
    for path in given.path:
        inside = ((name, source) for name, source, root in known if _lies_in(path, root))
        name, source = next(inside, (content, SourceSettings()))
        skips_system = False
        if content == "chat" and not source.path and ("columns" in task or "extra_columns" in task):
            source, skips_system = _with_remembered_columns(path, given, task)
        changes = given.model_dump(exclude_defaults=True) | {"path": [path], "max_tokens": None}
        for record in read_source(name, source.model_copy(update=changes), content, Path(), dropped):
            yield _with_system_turn(record, given.system) if skips_system else record


def _lies_in(path: str, root: Path) -> bool:
    if is_rows_file(path):  # Rows from memory are named by their content.
        return Path(path).name == root.name
    return user_path(path).resolve().is_relative_to(root.resolve())


def _with_system_turn(record: Record, system: str | None) -> Record:
    """Return the chat with `system` in place of its own system turn."""
    assert isinstance(record.content, list)
    opening = [{"role": "system", "content": system.strip()}] if system else []
    return record._replace(content=opening + [turn for turn in record.content if turn["role"] != "system"])


def _with_remembered_columns(path: str, given: SourceSettings, task: ChatTask) -> tuple[SourceSettings, bool]:
    """Return the settings that read a table as `predict` would, and whether its system column is left out."""
    remembered = task["columns"]["prompt_columns"] if "columns" in task else []
    sample, _ = fields.sampled(
        table_rows(path, given.encoding, Dropped(), given.prompt_columns or remembered), Dropped()
    )
    if not sample:  # None of several files has those columns.
        sample, _ = fields.sampled(table_rows(path, given.encoding, Dropped()), Dropped())
    if not sample or any(fields.holds_turns(fields.with_plain_names(*row)) for row in sample):
        return SourceSettings(), False  # These are whole chats.
    spelled = fields.column_names(sample)
    names = [plain_name(name) for name in spelled]
    if remembered or given.prompt_columns:
        chosen = prompt_columns(path, spelled, given.prompt_columns, remembered)
    else:
        chosen = known_columns(names) or Columns(asked=True)
    is_default = bool(remembered and not given.prompt_columns)
    untrained = untrained_columns(path, spelled, chosen, task.get("extra_columns"), is_default)
    if context := [name for name in untrained if plain_name(name) not in fields.SYSTEM]:
        cure = "Name the user's turn with --prompt-column."
        raise UserError(f"The model trained on no column like {listed(context)} of {path}. {cure}")
    source = SourceSettings().model_copy(update={"prompt_columns": list(chosen.prompts) if chosen.asked else []})
    if "columns" in task and not given.answer_column:
        own = task["columns"]["answer_column"]
        answers = corrected_answers(path, given.encoding, {"prompt_columns": [*chosen.prompts], "answer_column": own})
        if answers == PREDICTION:
            log(f"The column {PREDICTION!r} counts as the right answers, so it must have been corrected.")
        if answers or set(map(plain_name, as_strings(own))) <= set(names):
            source = source.model_copy(update={"answer_column": answers or own})
    return source, bool(untrained)


def _trained_on(corpus: Corpus, cache: Cache, stages: list[StageData]) -> np.ndarray:
    """Tell for each entry of the corpus, whose tokens `cache` holds, whether one of the stages trained on it."""
    entries = corpus.entries
    seen, bare = np.zeros(len(entries), bool), entries.copy()
    if corpus.holds_chats:
        bare["hash"] = [_hash_without_tools(chat) for chat, _ in corpus.contents(entries)]
    for data in stages:
        trained = [part.index for part in data.train.values()]
        held_out = np.isin(entries["hash"], np.concatenate([part.index["hash"] for part in data.val.values()]))
        seen |= (occurs_in(entries, *trained) | occurs_in(bare, *trained)) & ~(held_out & data.held_out)
    if corpus.holds_chats:
        others = np.flatnonzero(np.isin(cache.index["whole"], entries["hash"][~seen]))
        copies = _near_copies(cache, others, stages, corpus.exact_groups())
        seen |= np.isin(entries["hash"], cache.index["whole"][copies])
    return seen


def _hash_without_tools(chat: Any) -> int:
    """Return a chat's hash in the stages of earlier releases, which read neither its tools nor its reasoning."""
    turns = [{key: turn[key] for key in turn if key not in ("tools", "reasoning_content")} for turn in chat]
    return content_hash(chat_bytes(turns))


def _near_copies(cache: Cache, documents: np.ndarray, stages: list[StageData], *old_groups: np.ndarray) -> list[int]:
    """Return those of the chats that a stage trained on, in any case, spacing or punctuation.

    For GRPO, it is enough that it trained on the prompt of one of their answers.
    `old_groups` are the chats' groups in the caches of earlier releases.
    """
    parts = [part for data in stages for examples in data.train.values() for part in examples.parts]
    groups = np.concatenate([cache.index["group"][documents], *old_groups])
    trained = {chat for part in parts for _, chat in plain_chats(part.cache, part.documents, groups)}
    has_prompts = any(STAGES[data.stage].content == "prompts" for data in stages)
    copies = []
    for document in documents.tolist() if trained else ():
        forms = [ids := cache.ids(document)]
        if has_prompts:  # A prompt is cached as a chat with an empty answer.
            stop_id = cache.tokenizer.chat_format.stop_id
            forms += [np.append(ids[:start], stop_id) for start, _ in answer_spans(cache, document)]
        if any(plain_chat(form, cache.tokenizer) in trained for form in forms):
            copies.append(document)
    return copies


def _cut_as_in(data: StageData, corpus: Corpus) -> np.ndarray:
    """Return the entries, with documents cut into the same blocks as in the stage, which held some of those out."""
    entries, indexes = corpus.entries, [cache.index for cache in data.caches.values()]
    blocks = np.concatenate([index[index["hash"] != index["whole"]] for index in indexes])
    cut = np.isin(entries["hash"], blocks["whole"])
    parts = [entries[~cut]]
    for whole, (text, origin) in zip(entries["hash"][cut], corpus.texts(entries[cut]), strict=True):
        own, rest, texts = blocks[blocks["whole"] == whole][["hash", "bytes"]].tolist(), text.encode(), []
        while rest:
            size = next((size for key, size in own if content_hash(rest[-size:]) == key), len(rest))
            texts.append(rest[-size:].decode())
            rest = rest[:-size]
        parts.append(corpus.append(Record(block, origin) for block in texts).copy())
        parts[-1]["whole"] = whole
    return corpus.unique(np.concatenate(parts))
