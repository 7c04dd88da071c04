"""What a model is asked and what it should say: from chats, or from a stage's caches."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from niels_gpt.data.cache import Cache
from niels_gpt.data.drop_report import read_drop_report
from niels_gpt.data.examples import Examples, ExtendedExamples, even_picks
from niels_gpt.data.readers.predictions import PREDICTION
from niels_gpt.data.readers.tool_calls import tools_of
from niels_gpt.data.records import MASKED, Record
from niels_gpt.data.stage_data import StageData
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.provenance import ChatTask
from niels_gpt.runtime.chat_format import END_THINK, Message, Part
from niels_gpt.runtime.request import MAX_CHARS_PER_TOKEN
from niels_gpt.runtime.tools import ToolFormat

BASELINE_ROWS = 20_000  # the most training rows from which a baseline learns

Sources = Mapping[str, Examples | ExtendedExamples]


class Question(NamedTuple):
    prompt: list[int]  # empty if it is far too long to encode
    text: str  # the user's last turn
    answers: Sequence[str] = ()  # any of them is right
    tools: Sequence[dict[str, Any]] = ()


def question_of(saved: SavedModel, chat: list[Message], answers: Sequence[str] = ()) -> Question:
    """Encode a chat that ends in a user turn, or in a tool's results, as a question."""
    tools = next((turn["tools"] for turn in chat if "tools" in turn), ())
    chat = saved.tokenizer.chat_format.as_text(chat)
    fits = sum(len(turn["content"]) for turn in chat) <= MAX_CHARS_PER_TOKEN * saved.model.config.max_seq_len
    prompt = saved.tokenizer.chat_format.encode_prompt(chat, saved.tokenizer.encode) if fits else []
    return Question(prompt, chat[-1]["content"], answers, tools)


def first_question(saved: SavedModel, record: Record) -> Question:
    """Ask for the chat's first supervised answer with a tool call or, if it has none, for its first supervised one."""
    chat = record.content
    assert isinstance(chat, list)
    trained = [at for at, turn in enumerate(chat) if turn["role"] == "assistant" and not MASKED.keys() <= turn.keys()]
    at = next((at for at in trained if "tool_calls" in chat[at]), trained[0])
    others = record.alternatives if at == len(chat) - 1 else ()
    answer = saved.tokenizer.chat_format.as_text([chat[at]])[0]
    return question_of(saved, chat[:at], [answer["content"], *map(str.strip, others)])


def answer_text(tokenizer: TextTokenizer, ids: Sequence[int]) -> str:
    """Decode an answer. Where the prompt opens a thought, the answer begins by closing it, and that is left out."""
    return tokenizer.decode(list(ids)).strip().removeprefix(END_THINK).lstrip()


def cached_questions(sources: Sources, tokenizer: TextTokenizer, limit: int | None = None) -> list[Question]:
    """Return the first question of each cached chat, or of an even sample of `limit` chats."""

    def spelled(parts: list[Part]) -> str:
        return "".join(part if isinstance(part, str) else tokenizer.decode([part]) for part in parts)

    chat = tokenizer.chat_format
    opening = spelled(chat.before["user"]).strip()
    closing = spelled(chat.after["user"] + chat.before["assistant"]).rstrip()  # a thought may begin behind it
    questions = []
    parts = [part for source in sources.values() for part in source.parts]
    places = [(part.cache, document) for part in parts for document in part.documents.tolist()]
    for pick in even_picks(len(places), limit):
        cache, document = places[pick]
        ids, (start, end) = cache.ids(document), answer_spans(cache, document)[0]
        text = tokenizer.decode(prompt := ids[:start].tolist())
        tools = _tools_in(text, chat.tools) if chat.tools else []
        text = text.rsplit(closing, 1)[0] if closing else text
        if opening:
            text = text.rpartition(opening)[2]
        else:  # A classifier's format does not name the roles.
            text = text.removeprefix(spelled(chat.start)).lstrip().removeprefix(chat.default_system or "")
        questions.append(Question(prompt, text.strip(), [answer_text(tokenizer, ids[start:end].tolist())], tools))
    return questions


def _tools_in(prompt: str, way: ToolFormat) -> list[dict[str, Any]]:
    with suppress(ValueError):  # a user's own text may spell the same words
        lines = prompt.partition(way["before"] + "\n")[2].partition(way["after"])[0].split("\n")
        return tools_of({"tools": lines})
    return []


def validation_questions(data: StageData, tokenizer: TextTokenizer, eval_tokens: int | None) -> list[Question]:
    """Return about as many held-out questions as the validation loss is measured on."""
    rows, tokens = sum(map(len, data.val.values())), sum(part.tokens for part in data.val.values())
    return cached_questions(data.val, tokenizer, eval_tokens and max(1, rows * eval_tokens // tokens))


def task_of(data: StageData, earlier: ChatTask) -> ChatTask:
    """Return the columns that a model which trains on these chats remembers. Until now it remembered `earlier`."""
    sources = [read_drop_report(data.caches[data.sources[name].folder].folder) for name in data.train]
    task = ChatTask()
    if tables := [source.columns for source in sources if source.columns]:
        # Neither corrected predictions nor prompts without answers replace the model's own answer column.
        own = [columns for columns in tables if columns["answer_column"] not in (PREDICTION, [])]
        if "columns" in earlier and earlier["columns"]["prompt_columns"] == tables[0]["prompt_columns"]:
            own.append(earlier["columns"])
        task["columns"] = (own or tables)[0]
    if all(source.extra_columns is not None for source in sources):
        task["extra_columns"] = sorted({kind for source in sources for kind in source.extra_columns or ()})
    return task


def answer_spans(cache: Cache, document: int) -> np.ndarray:
    """Return where each answer of a cached chat starts and ends, without its stop token."""
    edges = np.flatnonzero(np.diff(cache.mask(document), prepend=False, append=False))
    return edges.reshape(-1, 2) - (0, 1)
