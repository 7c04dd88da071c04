"""Against forgetting: each step of SFT also trains on a little of what the starting model could do already.

A chat model replays its own answers to general questions. A model that was pretrained here replays that text.
"""

import math
import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from niels_gpt.common.console import log
from niels_gpt.common.paths import user_path
from niels_gpt.data.examples import Example, even_picks
from niels_gpt.data.readers.chats import read_chats
from niels_gpt.data.records import Dropped
from niels_gpt.data.sources.read import PRIMER
from niels_gpt.data.stage_data import StageData
from niels_gpt.evaluation.held_out import data_of_stages
from niels_gpt.formats.model_card import has_learned_to_answer
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.folder import Run
from niels_gpt.runs.lineage import starting_checkpoint
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.generation import generate_ids
from niels_gpt.runtime.request import Request
from niels_gpt.training.module import StageModule

QUESTIONS, ANSWER_TOKENS, REPEATS = (12, 96), 24, (2, 8)  # at least and at most
HELD_OUT, HELD_OUT_TOKENS, SHORTEST_TEXT = 8, 2048, 32
# The user's chats may well teach other answers to questions about the model or themselves.
_PERSONAL = re.compile(r"\b(your?|yourself|my|me|it|this|that|niels)\b", re.IGNORECASE)


@dataclass
class Replay:
    source: list[Example] | StageData
    held_out: list[Example]
    per_step: float
    length: int = 0  # of a sequence of text

    def of_step(self, step: int) -> list[Example]:
        first, stop = math.floor(step * self.per_step), math.floor((step + 1) * self.per_step)
        if isinstance(self.source, list):
            return [self.source[number % len(self.source)] for number in range(first, stop)]
        return [Example(ids[: self.length + 1]) for ids, _ in self.source.examples_between(first, stop)]


def plan_replay(module: StageModule) -> Replay | None:
    """A new stage settles what it replays in `module.state`, while its model is still the starting one."""
    data, state, share = module.datamodule.data, module.state, module.settings.sft.replay
    start = SavedModel(module.model, module.datamodule.tokenizer, **module.provenance)
    is_new, per_step = not state.tokens, share * module.options.batch_size
    if not share or not (is_new or state.replayed is not None):
        return None
    answers = has_learned_to_answer(start)
    # An open chat model replays its own answers. A stage that replays text notes that as an empty list.
    prefers_text = not (answers and start.base) if is_new else not state.replayed
    if prefers_text and (text := _pretraining_text(module, start)):
        state.replayed = []
        chat = sum(part.tokens for part in data.train.values()) // sum(map(len, data.train.values()))
        scored = [one for part in text.val.values() for one in part.for_scoring(HELD_OUT_TOKENS // len(text.val))]
        held_out = [Example(ids[: data.seq_len + 1]) for ids, _ in scored]
        return Replay(text, held_out, per_step, min(max(chat, SHORTEST_TEXT), data.seq_len))
    if is_new and answers:
        count = int(np.clip(HELD_OUT + share * data.planned_draws / REPEATS[0], *QUESTIONS))
        state.replayed = general_chats(module, count)
    if not state.replayed:
        if state.replayed is not None:
            log("The pretraining text is no longer at hand, so SFT goes on without replaying it.")
        return None
    chats = [Example.of_answer(*chat) for chat in state.replayed]
    held = even_picks(len(chats), HELD_OUT)
    trained = [chat for at, chat in enumerate(chats) if at not in held]
    most = REPEATS[1] * len(trained) * module.options.batch_size / data.planned_draws
    return Replay(trained, [chats[at] for at in held], min(per_step, most))


def _pretraining_text(module: StageModule, start: SavedModel) -> StageData | None:
    settings, run = module.settings, Run(module.settings.run_dir)
    path = starting_checkpoint(run, module.stage, settings.init) or user_path(settings.init or ".")
    if settings.sft.continues:  # once the new stage has begun, the earlier one's folder may be deleted
        path = earlier if (earlier := run.stage(settings.sft.continues).best).exists() else run.path
    with suppress(UserError, OSError):
        return next(data_of_stages(start, path, "text"), (None,))[0]
    return None


def general_chats(module: StageModule, count: int) -> list[tuple[list[int], list[int]]] | None:
    """The primer's questions with the model's answers, the same on all ranks. One that is cut has no stop token."""
    return module.trainer.strategy.broadcast(_own_answers(module, count) if module.trainer.is_global_zero else None)


def _own_answers(module: StageModule, count: int) -> list[tuple[list[int], list[int]]] | None:
    chats = (record.content for record in read_chats([str(PRIMER)], Dropped()))
    asked = {chat[0]["content"] for chat in chats if isinstance(chat, list) and chat[0]["role"] == "user"}
    general = sorted(text for text in asked if text.endswith("?") and not _PERSONAL.search(text))
    prompts = [module.prompt_ids(text) for text in np.random.default_rng(0).permutation(general)[:count].tolist()]
    prompts = [prompt for prompt in prompts if len(prompt) + ANSWER_TOKENS <= module.seq_len]
    if len(prompts) <= HELD_OUT:
        return None
    log(f"Asking the starting model {len(prompts)} general questions, to watch that it does not forget its answers")
    with module.evaluating():
        requests = [Request(prompt, ANSWER_TOKENS, module.stop_id) for prompt in prompts]
        answers = generate_ids(module.model, requests, module.precision.profile)
    return list(zip(prompts, answers, strict=True))
