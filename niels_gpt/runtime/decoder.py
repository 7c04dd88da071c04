"""From prompts to tokens: a model with a KV cache, and the one loop that decodes single requests and batches."""

import math
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from .chat_format import common_prefix_length
from .errors import UserError
from .kernels import for_decoding
from .kv_cache import KVCache, PackedCache, RaggedCache
from .model import GPT
from .precision import choose_profile, use_profile
from .prompt_lookup import PromptLookup
from .quantization import quantization_of
from .request import DEFAULT_CAP, Request
from .schema import Cursor

MAX_BATCH_SIZE = 32
MAX_CACHE_BYTES = 2**30  # a batch takes fewer rows if they would need more
LOOP_CHECK_EVERY = 256  # tokens
LOOP_REPETITION = 2 / 3  # an answer with a larger fraction of repeated 4-grams is stuck in a loop
# On an M1 or M2, a product that sums over more elements than this adds stray memory, unless it has under 16 rows.
MPS_LONGEST_SUM, MPS_SAFE_ROWS = 32_766, 15

_capturing = threading.Lock()  # a process can capture one CUDA graph at a time


class Answer:
    """An answer in progress: its request, and the ids generated so far."""

    def __init__(self, request: Request) -> None:
        self.request, self.generator = request, np.random.default_rng(request.sampling.seed)
        self.ids: list[int] = []
        self.logprobs: list[float] = []  # of `ids`, among the choices and before any sampling; only if asked for
        self.choices = request.choices  # those that begin with `ids`
        self.cursor = Cursor(request.schema) if request.schema else None
        self.is_looping = False

    def allowed(self, logits: np.ndarray) -> np.ndarray:
        """Return `logits` with -inf for the tokens that continue none of the request's choices."""
        if not self.choices:
            return logits
        kept, tokens = np.full_like(logits, -np.inf), [choice[len(self.ids)] for choice in self.choices]
        kept[tokens] = logits[tokens]
        return kept

    def add(self, logits: np.ndarray) -> None:
        """Choose the next token, and add it with any that must follow, which need no model."""
        logits, before = self.allowed(logits), len(self.ids)
        # Many chat formats end the user's turn with the stop token. A penalty on it would keep the answer going.
        earlier = self.request.prompt + self.ids if self.request.sampling.repetition_penalty else []
        seen = [token for token in earlier if token != self.request.stop_id]
        choose = partial(self.request.sampling.choose, seen=seen, generator=self.generator)
        token, *forced = self.cursor.advance(logits, choose) if self.cursor else [choose(logits)]
        self.choices = tuple(choice for choice in self.choices if choice[before] == token)
        self.ids += self.choices[0][before:] if len(self.choices) == 1 else [token, *forced]
        del self.ids[self.request.cap :]
        if self.request.logprobs or self.request.confidence:
            shifted = logits - logits.max()
            self.logprobs.append(float(shifted[token]) - math.log(np.exp(shifted).sum()))
            self.logprobs += [0.0] * (len(self.ids) - len(self.logprobs))  # what is forced is certain
        if self.request.open_ended and len(self.ids) // LOOP_CHECK_EVERY > before // LOOP_CHECK_EVERY:
            self.is_looping = repeated_4gram_fraction(self.ids) > LOOP_REPETITION

    @cached_property
    def lookup(self) -> PromptLookup:
        return PromptLookup(self.request.prompt)

    @property
    def probability(self) -> float:
        return math.exp(sum(self.logprobs))

    @property
    def field_probabilities(self) -> dict[str, float]:
        """The probability of each field's value. It is low where the schema overruled the model, and 0 if cut off."""
        if not self.cursor:
            return {}
        sums = dict.fromkeys(self.cursor.schema.fields, 0.0)
        for field, logprob in zip(self.cursor.fields, self.logprobs, strict=False):
            if field is not None:
                sums[field] += logprob
        return {field: math.exp(total) * self.stopped for field, total in sums.items()}

    @property
    def stopped(self) -> bool:
        return self.ids[-1:] == [self.request.stop_id]

    @property
    def done(self) -> bool:
        return self.stopped or self.is_looping or len(self.ids) == self.request.cap


def repeated_4gram_fraction(ids: list[int]) -> float:
    grams = [tuple(ids[start : start + 4]) for start in range(len(ids) - 3)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


class Decoder:
    """Decodes answers with continuous batching. It serves one caller, and keeps its KV cache between runs."""

    max_rows = MAX_BATCH_SIZE

    def __init__(self, model: GPT, profile: str | None) -> None:
        self.config, self.device = model.config, model.device
        self.profile = choose_profile(profile, self.device)
        self.dtype = torch.bfloat16 if self.profile == "bf16_native" else torch.float32
        if (dtype := model.dtype) != torch.float32 and self.profile != "bf16_native":
            raise UserError(f"The profile {self.profile} needs FP32 weights, not {dtype}. Use bf16_native.")
        self.original, self.model = model, for_decoding(model, self.profile)
        self.cache = KVCache(self.config, 0, self.device, self.dtype, batch_size=0)
        self.cached_ids: list[list[int]] = []  # by row of the cache
        self.last_prefill: tuple[list[int], Tensor] | None = None  # a prompt and its logits, for further samples of it
        self.static_shapes = self.device.type != "cpu"  # CUDA graphs need them, and MPS keeps memory for each shape
        self.static_step: Callable[[], Tensor] | None = None
        self.longest_sum = MPS_LONGEST_SUM if self.device.type == "mps" else self.config.max_seq_len
        # Elsewhere a pass over several tokens is much slower than one over a single token, or rounds differently.
        is_plain = not (self.static_shapes or self.config.model_code or quantization_of(model))
        self.speculates = is_plain and self.profile == "fp32_native"

    def run(self, answers: Sequence[Answer]) -> Iterator[None]:
        """Fill in `answers`, pausing after each step. Between steps, nothing in the process is locked or changed."""
        self._reserve(answers)
        waiting, active = deque(answers), list[Answer]()  # active[n] has row n of the cache
        while waiting or active:
            with torch.inference_mode(), use_profile(self.profile, self.device), np.errstate(all="ignore"):
                if any(len(one.request.prompt) + len(one.ids) >= self.cache.capacity for one in active):
                    waiting.extendleft(reversed(active))  # each finds its row again, if the longer cache has it
                    active.clear()
                    self._reserve(waiting)
                if waiting and len(active) < len(self.cached_ids):
                    active.append(new := waiting.popleft())
                    _add_tokens([new], self._prefill(len(active) - 1, new.request.prompt + new.ids))
                elif draft := self._draft(active):
                    self._verify(active[0], draft)
                else:
                    _add_tokens(*self._step(active))
                for row in reversed(range(len(active))):
                    if active[row].done:
                        self._move(len(active) - 1, row)
                        active[row] = active[-1]
                        active.pop()
            yield

    def stream(self, answer: Answer) -> Iterator[None]:
        """Fill in one answer, pausing after each forward pass, even where `run` would not."""
        return self.run([answer])

    @torch.inference_mode()
    def _reserve(self, answers: Sequence[Answer]) -> None:
        """Make the cache long enough for `answers`. It grows by doubling, since a whole context can take gigabytes."""
        lengths = (len(one.request.prompt) + min(one.request.cap, len(one.ids) + DEFAULT_CAP) for one in answers)
        config, old, old_rows = self.config, self.cache, len(self.cached_ids)
        if (tokens := max(lengths, default=1)) <= old.capacity:
            return
        capacity = max(tokens, min(2 * old.capacity, config.max_seq_len))
        row_bytes = 2 * config.n_layers * config.qkv_sizes[1] * capacity * self.dtype.itemsize
        rows = max(1, min(max(old_rows, len(answers)), self.max_rows, MAX_CACHE_BYTES // row_bytes))
        self.cache, self.static_step = KVCache(config, capacity, self.device, self.dtype, rows), None
        self.cache.view(slice(old_rows), old.capacity).entries.copy_(old.entries[:, :, :rows])
        self.cached_ids = self.cached_ids[:rows] + [[] for _ in range(rows - old_rows)]

    def _prefill(self, row: int, prompt: list[int]) -> Tensor:
        """Return the logits (1, V) after `prompt`. A prefix that any row has cached is not computed again."""
        shared = [common_prefix_length(cached, prompt) for cached in self.cached_ids]
        self._move(row if shared[row] == max(shared) else shared.index(max(shared)), row)
        cached = self.cached_ids[row]
        del cached[max(shared) :]
        if self.last_prefill and self.last_prefill[0] == prompt == cached:
            return self.last_prefill[1]
        del cached[len(prompt) - 1 :]
        while True:
            # Attention sums over all keys so far, so past `longest_sum` of them a pass takes only a few queries.
            end = max(self.longest_sum, len(cached) + MPS_SAFE_ROWS)
            logits = self._append(row, prompt[len(cached) : end])
            if end >= len(prompt):
                self.last_prefill = prompt, logits
                return logits

    def _append(self, row: int, ids: list[int], last: int = 1) -> Tensor:
        """Feed `ids` to one row of the cache, and return the logits (last, V) after the `last` of them."""
        cached = self.cached_ids[row]
        cache = self.cache.view(slice(row, row + 1), len(cached) + len(ids), length=len(cached))
        hidden = self.model.hidden_states(torch.tensor([ids], device=self.device), cache=cache)
        cached += ids
        # With a slice's strides, BF16 would copy the head.
        return self.model.lm_head(hidden[0, -last:].flatten().view(1, last, -1))[0]

    def _draft(self, active: list[Answer]) -> list[int]:
        """Guess how a lone answer goes on. A batch keeps the CPU busy without that, and plain text copies little."""
        answer, *others = active
        if others or not self.speculates or answer.request.continues_text:
            return []
        ids = answer.request.prompt + answer.ids
        return answer.lookup.draft(ids)[: self.cache.capacity - len(ids)]

    def _verify(self, answer: Answer, draft: list[int]) -> None:
        """Feed the draft in one pass, and choose tokens from its logits for as long as they agree with it."""
        cached, ids, first = self.cached_ids[0], answer.request.prompt + answer.ids, len(answer.ids)
        logits = self._append(0, ids[len(cached) :] + draft, last=len(draft) + 1).numpy()
        while not answer.done and (chosen := answer.ids[first:]) == draft[: len(chosen)]:
            answer.add(logits[len(chosen)])
        del cached[len(ids) + common_prefix_length(answer.ids[first:], draft) :]

    def _step(self, active: list[Answer]) -> tuple[list[Answer], Tensor]:
        """Feed the model the ids that it has not seen. Return the answers that need a token, and their logits."""
        unseen = [one.ids[len(self.cached_ids[row]) - len(one.request.prompt) :] for row, one in enumerate(active)]
        if all(len(ids) == 1 for ids in unseen):
            return active, self._decode([ids[0] for ids in unseen])
        # A schema has forced some tokens. Fixed shapes take them one by one, and so may the user's own attention.
        if self.static_shapes or self.config.model_code:
            rows = [row for row, ids in enumerate(unseen) if len(ids) == 1]
            return [active[row] for row in rows], self._decode([ids[0] for ids in unseen])[rows]
        packed = PackedCache(self.cache, [len(cached) for cached in self.cached_ids[: len(active)]], unseen)
        hidden = self.model.hidden_states(packed.ids[None], packed.positions[None], packed, packed.attend)
        for ids, cached in zip(unseen, self.cached_ids, strict=False):
            cached += ids
        return active, self.model.lm_head(hidden[0, packed.last, None])[:, 0]

    def _decode(self, ids: list[int]) -> Tensor:
        """Append one id to each of the cache's first rows, and return their logits (B, V)."""
        if len(ids) == 1 and not self.static_shapes:
            return self._append(0, ids)
        inputs = [[token, len(cached)] for token, cached in zip(ids, self.cached_ids, strict=False)]
        if self.static_shapes:
            idle = [[0, len(cached)] for cached in self.cached_ids[len(ids) :]]  # they write just past what they hold
            logits = self._decode_whole_cache(torch.tensor(inputs + idle))[: len(ids)]
        else:
            cache = self.cache.view(slice(len(ids)), 1 + max(position for _, position in inputs))
            logits = ragged_step(self.model, cache, torch.tensor(inputs, device=self.device))
        for token, cached in zip(ids, self.cached_ids, strict=False):
            cached.append(token)
        return logits

    def _decode_whole_cache(self, inputs: Tensor) -> Tensor:
        """Run a step with fixed shapes and addresses, which CUDA replays as one graph."""
        if self.static_step is None:  # made only now, because its trial runs write to the cache too
            self.static_inputs = inputs.to(self.device)
            step = partial(ragged_step, self.model, self.cache, self.static_inputs)
            self.static_step = cuda_graph(step, self.device) if self.device.type == "cuda" else step
        self.static_inputs.copy_(inputs)
        return self.static_step()

    def _move(self, source: int, target: int) -> None:
        if source != target:
            entries = self.cache.entries[..., : len(self.cached_ids[source]), :]
            entries[:, :, target] = entries[:, :, source]
            self.cached_ids[target] = self.cached_ids[source].copy()


def _add_tokens(answers: list[Answer], logits: Tensor) -> None:
    for answer, its_logits in zip(answers, logits.float().cpu().numpy(), strict=True):
        answer.add(its_logits)


def decoder_for(model: GPT, profile: str | None) -> Decoder:
    return (model.decoder_class or Decoder)(model, profile)


def ragged_step(model: GPT, cache: KVCache, inputs: Tensor) -> Tensor:
    """Return the logits (B, V) for `inputs` (B, 2), which holds each row's new id and its position."""
    ids, positions = inputs[:, :1], inputs[:, 1:]
    ragged = RaggedCache(cache, positions)
    return model.lm_head(model.hidden_states(ids, positions, ragged, ragged.mask))[:, 0]


def cuda_graph(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Capture `step` as a CUDA graph. If that fails or changes the result, warn and return `step` itself."""
    try:
        with _capturing, torch.cuda.device(device):
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):  # also restores the current stream if the capture fails
                expected = step()  # libraries set themselves up on their first call in a stream
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    logits = step()

        def replay() -> Tensor:
            graph.replay()
            return logits

        if not torch.allclose(replay(), expected, rtol=0.02, atol=0.02):
            raise RuntimeError("the graph gives other logits")
        return replay
    except RuntimeError as error:
        warnings.warn(f"Decoding without a CUDA graph, which is slower: {error}", stacklevel=1)
        return step
