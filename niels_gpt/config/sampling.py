"""How `generate` and the samples of training choose tokens. `benchmarks/sampling.py` measures the alternatives."""

from collections.abc import Mapping
from typing import Any

from niels_gpt.runtime.chat_format import ChatFormat
from niels_gpt.runtime.request import GREEDY
from niels_gpt.runtime.sampling import Sampling

FOR_TEXT = Sampling(temperature=0.5, min_p=0.05, repetition_penalty=1.2)
FOR_CHATS = Sampling(temperature=0.7, min_p=0.05, repetition_penalty=1.1)
# A table's answers often copy from their prompts, as a query does, and a penalty would spoil that.
FOR_TABLES = Sampling(temperature=0.3, min_p=0.05)


def default_sampling(chat_format: ChatFormat, task: Mapping[str, Any], continues_text: bool) -> Sampling:
    if chat_format.labels:  # a classifier's logits are margins, and not log-probabilities
        return GREEDY
    if continues_text:
        return FOR_TEXT
    return FOR_TABLES if "columns" in task else FOR_CHATS


def describe(sampling: Sampling) -> str:
    return ", ".join(f"{name.replace('_', '-')} {value}" for name, value in sampling.given().items())
