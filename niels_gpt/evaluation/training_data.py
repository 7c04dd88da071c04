"""What a model trained on, as the caches of its run tell. The sources may be gone, and the run may be training."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from niels_gpt.common.paths import as_strings, user_path
from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.settings import SourceSettings, validated
from niels_gpt.config.stages import STAGES, Content
from niels_gpt.data.cache import ensure_cache
from niels_gpt.data.corpus import Corpus, chat_bytes, content_hash
from niels_gpt.data.encoder import Encoder
from niels_gpt.data.preparation import Preparation
from niels_gpt.data.readers import fields
from niels_gpt.data.readers.columns import Columns, known_columns
from niels_gpt.data.readers.fields import plain_name
from niels_gpt.data.readers.prompts import prompt_columns, table_rows, untrained_columns
from niels_gpt.data.records import Dropped, Record, listed
from niels_gpt.data.sources.read import read_source
from niels_gpt.data.split import SPLITTERS, occurs_in
from niels_gpt.data.stage_data import StageData, parsed_record
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.runs.checkpoint import SavedModel, read_checkpoint, settings_of
from niels_gpt.runs.folder import Run, StageFolder
from niels_gpt.runs.provenance import ChatTask
from niels_gpt.runtime.errors import UserError, read_bytes, read_json_object


def stage_folder(model: Path, stage: str) -> StageFolder:
    """`model` is a run, or a stage or a checkpoint in one. For anything else, the folder holds no settings."""
    if model.is_file():
        return StageFolder(model.absolute().parent)
    return StageFolder.named_by(model) or Run(model).stage(stage)


def data_of_stages(
    saved: SavedModel, model: Path, content: Content | None = None, to_score: bool = False
) -> Iterator[tuple[StageData, int | None]]:
    """The data and `eval_tokens` of the model's stages, newest first. It raises where the trail is lost.

    `to_score` keeps to the model's own run, and to the stages whose caches hold the token ids that the model reads.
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
            if not all(type(size) is int and size > 0 for size in (seq_len, 1 if limit is None else limit)):
                raise TypeError
            same_ids = record["tokenizer_sha256"] == saved.tokenizer.sha256  # New labels change the tokenizer.
            if content in (None, STAGES[name].content) and (same_ids or not to_score):
                tokenizer = saved.tokenizer if same_ids else _tokenizer_of(folder)
                window = min(seq_len, saved.model.config.max_seq_len)
                preparation = Preparation(name, settings, run.data_folder(settings), window, None)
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
        raise UserError("The model's first training is not on record.")


def _tokenizer_of(folder: StageFolder) -> TextTokenizer:
    path = folder.checkpoint()
    return TextTokenizer.from_dict(read_checkpoint(path, "Put the run's own file back.").get("tokenizer"), path)


def read_as_in_training(
    given: SourceSettings, content: Content, stages: list[StageData], dropped: Dropped, task: ChatTask
) -> Iterator[Record]:
    """A path in one of the stages' sources is read with its settings, but for those that are `given`.

    Any other table is read by the columns that the model remembers in its `task`.
    """
    known = [
        (name, source, Path(root)) for data in stages for name, source in data.listed.items() for root in source.path
    ]
    for path in given.path:
        inside = (
            (name, source) for name, source, root in known if user_path(path).resolve().is_relative_to(root.resolve())
        )
        name, source = next(inside, (content, SourceSettings()))
        skips_system = False
        if content == "chat" and not source.path and ("columns" in task or "extra_columns" in task):
            source, skips_system = _with_remembered_columns(path, given, task)
        changes = given.model_dump(exclude_defaults=True) | {"path": [path], "max_tokens": None}
        for record in read_source(name, source.model_copy(update=changes), content, Path(), dropped):
            yield _with_system_turn(record, given.system) if skips_system else record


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
    if "columns" in task and set(map(plain_name, as_strings(task["columns"]["answer_column"]))) <= set(names):
        source = source.model_copy(update={"answer_column": task["columns"]["answer_column"]})
    return source, bool(untrained)


def separate(corpus: Corpus, stages: list[StageData], system: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The entries that no stage trained on, and the others. `system` is the model's default system turn."""
    entries = corpus.entries
    for data in stages:
        if STAGES[data.stage].content == "text":
            entries = _cut_as_in(data, corpus, entries)
    seen, keys = np.zeros(len(entries), bool), entries.copy()
    for at, (chat, _) in enumerate(corpus.contents(entries) if system else ()):
        if isinstance(chat, list) and chat[0]["role"] != "system":  # `whole` keeps its hash without that turn
            keys["hash"][at] = content_hash(chat_bytes([{"role": "system", "content": str(system)}, *chat]))
    bare = entries.copy()  # stages of earlier releases read a chat without its tools and reasoning
    for at, (chat, _) in enumerate(corpus.contents(entries) if corpus.holds_chats else ()):
        turns = [{key: turn[key] for key in turn if key not in ("tools", "reasoning_content")} for turn in chat]  # type: ignore[index, union-attr]
        bare["hash"][at] = content_hash(chat_bytes(turns))
    for data in stages:
        held_out = np.isin(keys["hash"], np.concatenate([part.index["hash"] for part in data.val.values()]))
        trained = [part.index for part in data.train.values()]
        seen |= (occurs_in(keys, *trained) | occurs_in(bare, *trained)) & ~(held_out & data.held_out)
    return entries[~seen], entries[seen]


def separate_by_record(
    model: Path, content: Content, corpus: Corpus, encoder: Encoder, scratch: Path
) -> tuple[np.ndarray, np.ndarray] | None:
    """The same for a checkpoint without its run, if the corpus is exactly a source that its last stage trained on."""
    try:
        checkpoint, uncut = read_checkpoint(model), corpus.entries
        settings, record = settings_of(checkpoint), checkpoint["settings"][RECORD_KEY]
        stage, sources = STAGES[record["stage"]], parsed_record(record["caches"])
    except (UserError, OSError, KeyError):  # it is no checkpoint, or cannot tell
        return None
    for name, source in sources.items():
        if stage.content == content and name in settings.stage(stage.name).sources:
            splitter = SPLITTERS[source.split_version](settings, stage.name)
            corpus.entries = entries = splitter.cut_long_documents(corpus)
            if corpus.fingerprint == source.fingerprint:
                index = ensure_cache(scratch, content, corpus, encoder, settings.data.shard_tokens, source.folder).index
                val = index[splitter.split({name: index})[name].val]
                # Beside other sources, less may have been held out. Then nothing is sure to be unseen.
                same_split = len(val) == record.get("data", {}).get(name, {}).get("held_out")
                unseen = np.isin(entries["hash"], val["whole" if content == "chat" else "hash"]) & same_split
                return entries[unseen], entries[~unseen]
            corpus.entries = uncut
    return None


def _cut_as_in(data: StageData, corpus: Corpus, entries: np.ndarray) -> np.ndarray:
    """Documents that the stage cut into blocks become those blocks, since some of them were held out."""
    blocks = np.concatenate(
        [cache.index[cache.index["hash"] != cache.index["whole"]] for cache in data.caches.values()]
    )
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
