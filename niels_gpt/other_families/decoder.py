"""Decoding with Transformers' `generate`, which knows each family's cache. Each `Answer` still chooses its tokens."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from niels_gpt.other_families.network import library
from niels_gpt.runtime.decoder import Answer, Decoder
from niels_gpt.runtime.precision import choose_profile, use_profile


class _Scout(Answer):
    """Goes ahead of an answer, draws the same tokens, and hands on the logits of each step."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer.request)
        self.generator, self.cancelled = copy.deepcopy(answer.generator), False
        self.logits: SimpleQueue[np.ndarray | None] = SimpleQueue()

    def add(self, logits: np.ndarray) -> None:
        self.logits.put(logits)
        super().add(logits)

    @property
    def done(self) -> bool:
        return super().done or (self.cancelled and bool(self.ids))


class TransformersDecoder(Decoder):
    """Only prompts of equal length share a batch, since padding would enter the state of a recurrent layer."""

    def __init__(self, model: Any, profile: str | None) -> None:
        self.config, self.device, self.network = model.config, model.device, model.network
        self.original, self.profile = model, choose_profile(profile, self.device)

    def run(self, answers: Sequence[Answer]) -> Iterator[None]:
        """Fill in `answers`, pausing after each batch."""
        by_length = defaultdict(list)
        for answer in answers:
            by_length[len(answer.request.prompt)].append(answer)
        for alike in by_length.values():
            for start in range(0, len(alike), self.max_rows):
                with torch.no_grad(), use_profile(self.profile, self.device), np.errstate(all="ignore"):
                    self._generate(alike[start : start + self.max_rows])
                yield

    def stream(self, answer: Answer) -> Iterator[None]:
        """`generate` cannot pause, so it runs in a thread."""
        scout = _Scout(answer)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(lambda: list(self.run([scout])))
            running.add_done_callback(lambda _: scout.logits.put(None))
            try:
                while not answer.done and (logits := scout.logits.get()) is not None:
                    with np.errstate(all="ignore"):
                        answer.add(logits)
                    yield
            finally:
                scout.cancelled = True
            running.result()

    def _generate(self, answers: list[Answer]) -> None:
        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            """Leave `generate` only the token that each answer has chosen. A schema may have put an answer ahead."""
            forced, at = torch.full_like(logits, -torch.inf), ids.size(1) - prompts.size(1)
            for row, (answer, its_logits) in enumerate(zip(answers, logits.float().cpu().numpy(), strict=True)):
                if at == len(answer.ids) and not answer.done:
                    answer.add(its_logits)
                forced[row, answer.ids[-1 if answer.done else at]] = 0
            return forced

        def are_done(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.tensor([answer.done for answer in answers], device=ids.device)

        transformers = library("transformers")
        self.network.generation_config = transformers.GenerationConfig()  # without the model's own penalties and stops
        prompts = torch.tensor([answer.request.prompt for answer in answers], device=self.device)
        self.network.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=max(answer.request.cap for answer in answers),
            logits_processor=transformers.LogitsProcessorList([choose]),
            stopping_criteria=transformers.StoppingCriteriaList([are_done]),
            use_cache=True,
        )
