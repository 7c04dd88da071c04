"""The reward functions that a command names. Their code is never stored, and runs only when GRPO calls it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from niels_gpt.common.paths import user_path
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model_code import ModelCode

EXACT_MATCH = "exact_match"  # the one that is built in

RewardFunction = Callable[..., Any]
GivenRewards = str | RewardFunction | Sequence[str | RewardFunction] | None


@dataclass(frozen=True)
class FunctionInFile:
    file: ModelCode
    name: str

    def __str__(self) -> str:
        return f"{self.file.path}:{self.name}"

    def load(self) -> RewardFunction:
        try:
            function = getattr(self.file.run(), self.name, None)
        except Exception as error:
            raise UserError(f"--reward {self}: the file cannot be run. {type(error).__name__}: {error}") from error
        if not callable(function):
            raise UserError(f"--reward {self}: the file defines no function {self.name}.")
        return function


Rewards = dict[str, FunctionInFile | RewardFunction | str]  # by name. A string is a built-in one


def read_rewards(given: GivenRewards) -> Rewards:
    """Return what `--reward` or `reward=` names, each under a name of its own."""
    rewards = Rewards()
    for each in given if isinstance(given, list | tuple) else filter(None, [given]):
        if callable(each):
            name = getattr(getattr(each, "func", each), "__name__", type(each).__name__).strip("<>")
        elif each == EXACT_MATCH:
            name = each
        else:
            path, _, name = str(each).rpartition(":")
            if not (path and name.isidentifier()):
                raise UserError(f"--reward {each} is neither FILE:NAME, such as checks.py:is_right, nor {EXACT_MATCH}.")
            each = FunctionInFile(ModelCode.read(user_path(path)), name)
        if name in rewards:
            name = next(f"{name}_{number}" for number in count(2) if f"{name}_{number}" not in rewards)
        rewards[name] = each
    return rewards
