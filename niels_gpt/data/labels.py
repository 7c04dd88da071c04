"""Tells which answers are labels and which spellings mean the same one, and gives each label a token."""

import json
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

from niels_gpt.config.settings import Settings, SourceSettings
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.data.corpus import plain_prompt
from niels_gpt.data.records import Dropped
from niels_gpt.data.sources import active_sources, is_streamed
from niels_gpt.data.sources.read import read_source
from niels_gpt.data.tokenizer import SPACE_MARK, TextTokenizer
from niels_gpt.runtime.chat_format import NATIVE_FORMAT, ChatFormat, Message
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.tools import CALL

MAX_LABELS = 20_000
MIN_REPEATED_SHARE = 0.98  # of the rows have an answer that another prompt has too
MAX_SENTENCE_SHARE = 1 / 3  # of the distinct answers, since a few labels may have long names
MAX_LABEL_WORDS = 5
NEARLY_ALL = 0.9
SAMPLED_PROMPTS = 50
SURVEYED_CHATS = 200_000  # of each source
NEVER_CHOSEN = -1e4  # a unigram score

Chat = list[Message]


def stage_chats(settings: Settings, stage: StageName, limit: int | None = None) -> list[Chat]:
    """Return the chats of a stage's sources, before any split. `limit` applies to each streamed source."""
    chats = []
    for name, source in active_sources(settings, stage).items():
        chats += _source_chats(settings, stage, name, source, limit if is_streamed(name, source) else None)
    if not chats:
        raise UserError(f"Nothing in the sources of {STAGES[stage].title} can be used. Check their paths and format.")
    return chats


def _source_chats(settings: Settings, stage: StageName, name: str, source: SourceSettings, limit: int | None) -> Any:
    records = read_source(name, source, STAGES[stage].content, settings.data_folder / "downloads", Dropped())
    with closing(records):
        return [record.content for record in islice(records, limit)]


def prompts_of(chats: list[Chat]) -> list[str]:
    return [turn["content"] for chat in chats for turn in chat if turn["role"] == "user"]


def are_labels(chats: list[Chat]) -> bool:
    """Tell whether each chat is one exchange, whose answer comes from a closed list."""
    if any(len(chat) > 3 or "tool_calls" in chat[-1] for chat in chats):
        return False
    return rows_have_labels([(chat[-2]["content"], chat[-1]["content"]) for chat in chats])


def rows_have_labels(rows: Sequence[tuple[str, str]]) -> bool:
    """Tell whether the answers of (prompt, answer) rows repeat, are short names, and do not come from the prompt."""
    by_label: dict[str, dict[str, str]] = defaultdict(dict)
    for prompt, answer in rows:
        by_label[label_key(answer)][plain_prompt(prompt)] = prompt  # copies of a row are no repetition
    counts = [len(prompts) for prompts in by_label.values()]
    if not 0 < len(counts) <= MAX_LABELS or sum(n for n in counts if n > 1) < MIN_REPEATED_SHARE * sum(counts):
        return False
    answers = spellings(answer for _, answer in rows).values()
    if fmean(_is_sentence(answer) or _is_structured(answer) for answer in answers) > MAX_SENTENCE_SHARE:
        return False
    # A list of choices stands in every prompt. What is extracted stands in its own prompts only.
    sample = [prompt for prompt, _ in rows[:: len(rows) // SAMPLED_PROMPTS + 1]]
    extracted = [
        _stands_in(answer, by_label[label_key(answer)].values()) and not _stands_in(answer, sample)
        for answer in answers
    ]
    return fmean(extracted) <= 0.5


def _is_sentence(answer: str) -> bool:
    words = max(len(member.split()) for member in _members(answer))
    return words > MAX_LABEL_WORDS or (words > 2 and answer[-1] in ".!?؟।") or answer.endswith(tuple("。！？"))


def _is_structured(answer: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(answer), dict | list)
    return CALL in answer


def _stands_in(answer: str, prompts: Iterable[str]) -> bool:
    """Tell whether nearly all of the prompts hold the answer, or each member of its set, as whole words."""
    patterns = [re.compile(rf"(?<![a-z0-9]){re.escape(member)}(?![a-z0-9])") for member in _members(answer.casefold())]
    return fmean(all(pattern.search(prompt.casefold()) for pattern in patterns) for prompt in prompts) >= NEARLY_ALL


def _members(label: str) -> list[str]:
    """Return the members of a set such as "billing, repair". A comma between digits belongs to a number."""
    return [" ".join(member.split()) for member in re.split(r"[;|]|(?<!\d),|,(?!\d)", label)]


def label_key(label: str) -> str:
    """Return what all spellings of a label share, whatever their case, spacing, order of members or final ".0"."""
    return "|".join(sorted(re.sub(r"^(-?\d+)\.0+$", r"\1", member) for member in _members(label.casefold())))


def spellings(answers: Iterable[str]) -> dict[str, str]:
    """Map each label's key to its commonest spelling. A tie does not depend on the order of the rows."""
    counts = Counter(answers)
    return {label_key(answer): answer for answer in sorted(counts, key=lambda answer: (counts[answer], answer))}


def new_labels(chats: list[Chat], known: Iterable[str]) -> Counter[str]:
    """Count how often the chats give each label that is not yet known, under its commonest spelling."""
    answers = [turn["content"] for chat in chats for turn in chat if turn["role"] == "assistant"]
    spelling, known_keys = spellings(answers), set(map(label_key, known))
    return Counter(spelling[key] for key in map(label_key, answers) if key not in known_keys)


def refuse_another_job(settings: Settings, added: Collection[str]) -> None:
    """Refuse the `added` sources if the earlier ones have labels, and one of them shares none."""

    sources = {
        name: source
        for name, source in settings.sft.sources.items()
        if source.path and all(map(os.path.exists, source.path))
    }
    chats = {name: _source_chats(settings, "sft", name, source, SURVEYED_CHATS) for name, source in sources.items()}
    earlier = [chat for name in sources if name not in added for chat in chats[name]]
    if not (earlier and (settings.sft.label_layers or are_labels(earlier))):
        return
    labels = {label_key(chat[-1]["content"]) for chat in earlier}
    for name in added:
        if chats.get(name) and labels.isdisjoint(label_key(chat[-1]["content"]) for chat in chats[name]):
            paths = shlex.join(path for source in sources.values() for path in source.path)
            raise UserError(
                f"Source {name} has no label in common with what {settings.run_dir} has learned, so it looks like "
                "another job. Give it a --run-dir of its own, or replace this run's model with --restart. "
                f"For one model of both, name all the files: --chat {paths}"
            )


def with_label_tokens(tokenizer: TextTokenizer, labels: Iterable[str]) -> TextTokenizer:
    """Return a tokenizer in which each label is one token.

    No merge leads to a new token, so a prompt that spells a label keeps its ids. An added token would cut it up.
    """
    values, chat = json.loads(tokenizer.definition), tokenizer.chat_format
    model, vocab = values["model"], tokenizer.runtime.get_vocab()
    byte_level, marks_spaces = (sign in json.dumps(values["decoder"]) for sign in ("ByteLevel", "\\u2581"))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    ids = dict(chat.labels or {})
    for label in sorted({*labels} - ids.keys()):
        spelling = as_bytes(label)[0][0] if byte_level else label.replace(" ", SPACE_MARK if marks_spaces else " ")
        ids[label] = vocab.setdefault(spelling, len(vocab))
    # Added tokens join the vocabulary, since they are otherwise numbered from its end.
    further = sorted(vocab, key=vocab.__getitem__)[len(model["vocab"]) :]
    if model["type"] == "Unigram":
        model["vocab"] += [[spelling, NEVER_CHOSEN] for spelling in further]
    else:
        model["vocab"] |= {spelling: vocab[spelling] for spelling in further}
    extended = TextTokenizer(Tokenizer.from_str(json.dumps(values)).to_str(), replace(_minimal(chat), labels=ids))
    for label, token in ids.items():
        if token in chat.control_ids or extended.decode([token]) != label:
            raise UserError(f"The label {label!r:.80} has a meaning of its own in this model's tokenizer. Rename it.")
    return extended


def _minimal(chat: ChatFormat) -> ChatFormat:
    """Return a chat format without the names of roles, which a classifier does not need and which cost time."""
    if chat.labels or chat.before == NATIVE_FORMAT.before:
        return replace(chat, default_system=chat.default_system if chat.labels else None, tools=None)
    return ChatFormat(
        start=[chat.document_start],
        before={"system": [" "], "user": [" "], "assistant": [chat.stop_id]},
        after={"system": ["\n"], "user": [], "assistant": [chat.stop_id]},
        stop_id=chat.stop_id,
        document_start=chat.document_start,
        document_end=chat.document_end,
        control_ids=chat.control_ids,
        strip_content=True,
        lead_in=chat.lead_in,
    )
