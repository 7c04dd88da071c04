"""Variable-length attention: chats lie end to end in one unpadded row, and a shared prefix is computed once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from niels_gpt.data.examples import Example
from niels_gpt.data.packing import BUCKET_WIDTH_STEP, IGNORE_INDEX, bucket
from niels_gpt.runtime.model import attend

KEYS_SHARE = 1 / 8  # of a token's activations, at most. Each chat gets a copy of the shared keys and values


@dataclass
class VarlenAttention:
    """Attention within such a row. It stands in for a mask, and spends no time on another chat's keys."""

    queries: list[int]  # how many each chat has in the row
    keys: list[int]  # how many it attends to, with the shared ones
    key_columns: Tensor  # where in the row those are
    cu_seqlens: Tensor  # (2, chats + 1), the cumulative sums of both lists

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        """The tensors are (1, H, T, D). K and V may have fewer heads than Q."""
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        if self.keys != self.queries:
            k, v = k.index_select(0, self.key_columns), v.index_select(0, self.key_columns)
        return (self._one_by_one if q.is_cpu else self._flash)(q, k, v, window).transpose(0, 1)[None]

    def as_mask(self, width: int) -> Tensor:
        """The same attention as a mask (1, width, width), for devices without a kernel. Padding sees only itself."""
        mask = torch.eye(width, dtype=torch.bool)
        for first, queries, columns in zip(
            self.cu_seqlens[0], self.queries, self.key_columns.split(self.keys), strict=False
        ):
            mask[first : first + queries, columns] = columns <= torch.arange(first, first + queries)[:, None]
        return mask[None]

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Any:
        """Flash attention, which aligns a chat's last query with its last key."""
        from torch.nn.attention.varlen import varlen_attn  # it imports torch's compiler

        sizes: Any = *self.cu_seqlens, max(self.queries), max(self.keys)
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))  # torch 2.11 has no `enable_gqa`
        return varlen_attn(q, k, v, *sizes, window_size=((window or 0) - 1, 0))

    @torch.autocast("cpu", enabled=False)
    def _one_by_one(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        """One chat at a time, in FP32. In BF16, the backward pass would compile kernels for each new length."""
        results, dtype = [], v.dtype
        q, k, v = q.float(), k.float(), v.float()
        for chat in zip(q.split(self.queries), k.split(self.keys), v.split(self.keys), strict=True):
            queries, keys, mask = len(chat[0]), len(chat[1]), None
            if keys > min(queries, window or queries):
                mask = torch.ones(queries, keys, dtype=torch.bool).tril_(keys - queries)
                mask.triu_(keys - queries - (window or keys) + 1)
            q, k, v = (x.transpose(0, 1)[None] for x in chat)
            results.append(attend(q, k, v, mask).squeeze(0).transpose(0, 1))
        return torch.cat(results).to(dtype)


Row = tuple[Tensor, Tensor, Tensor, VarlenAttention]  # inputs, targets and positions, each (1, T)


def varlen_rows(chats: Sequence[Example], max_tokens: int, together: int = 1) -> Iterator[Row]:
    """Rows that take no more memory than `max_tokens` would. Each group of `together` chats stays in one row."""
    shared = [0, *(_shared_prefix(*neighbours) for neighbours in pairwise(chats))]
    costs = [len(ids) - 1 - common * (1 - KEYS_SHARE) for (ids, _), common in zip(chats, shared, strict=False)]
    first, tokens = 0, 0.0
    for at in range(0, len(chats), together):
        tokens += (cost := sum(costs[at : at + together]))
        if at > first and tokens > max_tokens:
            yield _joined(chats[first:at], shared[first + 1 : at])
            first, tokens = at, cost + shared[at] * (1 - KEYS_SHARE)
    if chats:
        yield _joined(chats[first:], shared[first + 1 :])


def padded_rows(rows: list[Row]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rows' inputs, targets and positions (B, T) and a mask (B, 1, T, T), for a device without a kernel."""
    width = BUCKET_WIDTH_STEP * bucket(math.ceil(max(row[0].numel() for row in rows) / BUCKET_WIDTH_STEP))
    inputs, targets, positions = (
        torch.cat([F.pad(row[at], (0, width - row[0].numel()), value=padding) for row in rows])  # type: ignore[arg-type]
        for at, padding in enumerate((0, IGNORE_INDEX, 0))
    )
    return inputs, targets, positions, torch.stack([row[3].as_mask(width) for row in rows])


def _shared_prefix(*chats: Example) -> int:
    """How many inputs are the same in both chats, and have no target in either."""
    limit = min(0 if supervised is None else int(supervised[1:].argmax()) for _, supervised in chats)
    return int((chats[0].ids[:limit] == chats[1].ids[:limit]).cumprod().sum())


def _joined(chats: Sequence[Example], shared: list[int]) -> Row:
    """Lay the chats into one row. Each leaves out the tokens that it has `shared` with the one before."""
    parts, key_columns, width = [], [np.arange(0)], 0
    for (ids, supervised), skipped in zip(chats, [0, *shared], strict=True):
        ids = ids.astype(np.int64)
        targets = ids[1:] if supervised is None else np.where(supervised[1:], ids[1:], IGNORE_INDEX)
        parts.append(np.stack((ids[:-1], targets, np.arange(len(targets))))[:, skipped:])
        own_columns = np.arange(width, width + len(targets) - skipped)
        key_columns.append(np.concatenate((key_columns[-1][:skipped], own_columns)))
        width += len(own_columns)
    queries, keys = [part.shape[1] for part in parts], list(map(len, key_columns[1:]))
    cu_seqlens = torch.tensor([[0, *queries], [0, *keys]]).cumsum(1, dtype=torch.int32)
    inputs, labels, positions = torch.from_numpy(np.concatenate(parts, axis=1))[:, None]
    attention = VarlenAttention(queries, keys, torch.from_numpy(np.concatenate(key_columns)), cu_seqlens)
    return inputs, labels, positions, attention
