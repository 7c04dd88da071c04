"""Calling the user's reward functions as TRL does, and explaining their faults."""

import asyncio
import hashlib
import inspect
import math
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

from niels_gpt.config.rewards import EXACT_MATCH, FunctionInFile, RewardFunction
from niels_gpt.config.settings import Settings
from niels_gpt.data.examples import Prompt
from niels_gpt.data.stage_data import StageData
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.evaluation.grades import is_right
from niels_gpt.evaluation.questions import Question
from niels_gpt.runtime.chat_format import END_THINK
from niels_gpt.runtime.errors import UserError
from niels_gpt.training.own_module import code_of

TRIAL_ROWS, TRIAL_ANSWER = 3, "I do not know."
ROW = "\n  prompt: {!r:.300}\n  answer: {!r:.300}"
NOT_COLUMNS = {"prompt", "completion"}  # TRL keeps these back too
FAILURES = Exception, SystemExit  # a function that runs the model's code may meet a `sys.exit()` in it


class RewardError(UserError):
    """A reward function has failed. The model is unharmed."""


def exact_match(completions: list[Any], right_answer: list[str | None]) -> list[float | None]:
    """Give 1 to the row's right answer and 0 to any other. What the model thought before it does not count."""
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    return [
        None if right is None else float(is_right(Question([], "", [right]), text.rpartition(END_THINK)[2].strip()))
        for text, right in zip(texts, right_answer, strict=True)
    ]


def rewards_sha256(settings: Settings) -> str:
    """A hash of the functions' code. Of a function that lies in a file, the whole file counts."""
    code = [
        each.file.sha256 if isinstance(each, FunctionInFile) else code_of(getattr(each, "func", each))
        for each in (settings.rewards or {EXACT_MATCH: EXACT_MATCH}).values()
    ]
    return hashlib.sha256(repr(code).encode()).hexdigest()


class Scorer:
    """Scores answers with the functions that the command names. Making one tries them on a few rows."""

    def __init__(self, settings: Settings, data: StageData, tokenizer: TextTokenizer) -> None:
        names, given = settings.grpo.rewards, settings.rewards
        if not names:
            raise UserError(f"GRPO needs a reward. Give --reward FILE:NAME, or --reward {EXACT_MATCH}.")
        if not given and names != [EXACT_MATCH]:
            flags = " ".join(f"--reward {name if name == EXACT_MATCH else f'FILE:{name}'}" for name in names)
            raise UserError(f"Reward functions run only when the command names them. Give {flags}.")
        self.functions: dict[str, RewardFunction] = {
            name: each.load() if isinstance(each, FunctionInFile) else each if callable(each) else exact_match
            for name, each in (given or {EXACT_MATCH: EXACT_MATCH}).items()
        }
        self.tokenizer, self.max_steps = tokenizer, data.max_steps

        # Every call gets every column, though a row of a JSON file may leave some out.
        self.columns, has_answers = set[str](), False
        for row in (cache.row(at) for cache in data.caches.values() for at in range(len(cache.index))):
            self.columns |= row.keys() - NOT_COLUMNS
            has_answers |= row["right_answer"] is not None
        if exact_match in self.functions.values() and not has_answers:
            raise UserError(f"{EXACT_MATCH} needs the right answers. Name their column with --answer-column.")

        prompts: Any = data.examples_between(0, TRIAL_ROWS)
        self.score(prompts, [tokenizer.encode(TRIAL_ANSWER)] * len(prompts), step=0)

    def score(self, prompts: Sequence[Prompt], answers: list[list[int]], step: int) -> list[dict[str, float | None]]:
        """What each function gives each answer. None means that it does not apply."""
        if not prompts:  # a rank may have none
            return []
        rows, stop = [prompt.row for prompt in prompts], [self.tokenizer.chat_format.stop_id]
        texts = [self.tokenizer.decode(ids[:-1] if ids[-1:] == stop else ids) for ids in answers]
        lists = {name: [row.get(name) for row in rows] for name in self.columns} | {
            "prompts": [row["prompt"] for row in rows],
            "completions": [
                text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
                for row, text in zip(rows, texts, strict=True)
            ],
            "completion_ids": answers,
        }
        state = SimpleNamespace(global_step=step, max_steps=self.max_steps)
        others = {"trainer_state": state, "log_metric": _ignore, "log_extra": _ignore}
        rewards = {name: _rewards(name, function, lists, others) for name, function in self.functions.items()}
        return [{name: values[at] for name, values in rewards.items()} for at in range(len(rows))]


def _ignore(*_: Any, **__: Any) -> None:
    """Stands in for TRL's functions that log."""


def _rewards(name: str, function: RewardFunction, lists: dict[str, list[Any]], others: dict[str, Any]) -> list[Any]:
    """Return a finite number or None for each answer, or raise an error that names the row and the cause."""
    count = len(lists["prompts"])

    def fault(what: str, at: int | None = None) -> RewardError:
        row = "" if at is None else ROW.format(lists["prompts"][at], lists["completions"][at])
        cure = "It must return one finite number, or None, for each answer. Mend it, and run the same command again."
        return RewardError(f"The reward {name} {what}.{row}\n{cure}")

    try:
        result = _call(function, lists, others)
    except FAILURES as error:
        if len(frames := traceback.extract_tb(error.__traceback__)) < 3 and isinstance(error, TypeError):
            raise fault(f"cannot be called ({error}). It can have {', '.join(sorted(lists))}") from error
        own = next((frame for frame in frames if frame.name == name), frames[-1])
        alone = ({key: values[at : at + 1] for key, values in lists.items()} for at in range(count))
        at = next((at for at, row in enumerate(alone) if _raises(function, row, others)), None)
        raise fault(f"raised {error!r:.300}, in line {own.lineno} of {own.filename}", at) from error
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != count:
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.100}"
        raise fault(f"returned {found} for {count} answers")
    for at, value in enumerate(values):
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise fault(f"returned {value!r:.100}", at)
    return [value if value is None else float(value) for value in values]


def _call(function: RewardFunction, lists: dict[str, list[Any]], others: dict[str, Any]) -> Any:
    """Call it with copies of the arguments that it takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    result = function(**deepcopy({key: x for key, x in (lists | others).items() if takes_all or key in parameters}))
    if inspect.iscoroutine(result):
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread runs an event loop already
            return thread.submit(asyncio.run, result).result()
    return result


def _raises(function: RewardFunction, lists: dict[str, list[Any]], others: dict[str, Any]) -> bool:
    try:
        _call(function, lists, others)
    except FAILURES:
        return True
    return False
