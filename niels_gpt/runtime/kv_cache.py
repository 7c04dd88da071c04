"""Keys and values of the tokens seen so far. The caller owns the cache, so the model holds no state."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from .config import ModelConfig


class KVCache:
    def __init__(
        self, config: ModelConfig, capacity: int, device: torch.device, dtype: torch.dtype, batch_size: int = 1
    ) -> None:
        shape = (2, config.n_layers, batch_size, config.n_kv_heads, capacity, config.head_dim)
        self._set_entries(torch.zeros(shape, device=device, dtype=dtype))
        self.length = 0

    def _set_entries(self, entries: Tensor) -> None:
        self.entries, self.capacity = entries, entries.size(4)
        self.keys, self.values = entries[0].unbind(), entries[1].unbind()  # by layer: (B, H, capacity, D)

    def view(self, rows: slice, capacity: int, length: int = 0) -> "KVCache":
        """Return a cache of some rows and their first `capacity` tokens, which shares this one's memory."""
        view = copy.copy(self)
        view._set_entries(self.entries[:, :, rows, :, :capacity])
        view.length = length
        return view

    def update(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store one layer's new entries and return all that it has. The model advances `length` after the last."""
        start, count = self.length, keys.size(2)
        if start + count > self.capacity:
            raise ValueError(f"The KV cache holds {self.capacity} tokens; {start + count} do not fit")
        all_keys, all_values = self.keys[layer], self.values[layer]
        all_keys.narrow(2, start, count).copy_(keys)
        all_values.narrow(2, start, count).copy_(values)
        if start + count == self.capacity:
            return all_keys, all_values
        return all_keys.narrow(2, 0, start + count), all_values.narrow(2, 0, start + count)


class RaggedCache(KVCache):
    """A cache for one step of rows that differ in length. `positions` (B, 1) says where each new token goes.

    No shape depends on the positions, so a CUDA graph can replay the step.
    """

    def __init__(self, cache: KVCache, positions: Tensor) -> None:
        vars(self).update(vars(cache))
        self.indices = torch.arange(len(positions), device=positions.device), slice(None), positions[:, 0]
        positions = positions[..., None, None]
        self.scatter_index = positions.expand_as(self.keys[0][:, :, :1])
        self.mask = torch.arange(self.capacity, device=positions.device) <= positions  # (B, 1, 1, capacity)

    def update(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        all_keys, all_values = self.keys[layer], self.values[layer]
        for held, new in ((all_keys, keys), (all_values, values)):
            if held.is_cpu and held.dtype == torch.float32:
                held.scatter_(2, self.scatter_index, new.to(held.dtype))
            else:  # `scatter_` is slow on MPS before torch 2.13, and on a CPU it would copy all of a BF16 cache
                held[self.indices] = new[:, :, 0].to(held.dtype)
        return all_keys, all_values


class PackedCache(KVCache):
    """A cache for one pass on the CPU, in which each row gets its own number of `new` ids behind those that it `has`.

    The ids lie end to end, as one sequence of N tokens. Only attention pads them to rows, so the rest wastes no work.
    """

    def __init__(self, cache: KVCache, has: list[int], new: list[list[int]]) -> None:
        counts, columns = torch.tensor([len(ids) for ids in new]), torch.arange(max(map(len, new)))
        self.ids, self.last = torch.tensor([token for ids in new for token in ids]), counts.cumsum(0) - 1
        self.rows, self.columns = (columns < counts[:, None]).nonzero(as_tuple=True)  # (N) each
        padded = torch.tensor(has)[:, None] + columns
        self.positions = padded[self.rows, self.columns]
        vars(self).update(vars(cache.view(slice(len(new)), int(self.positions.max()) + 1)))
        self.distances = padded[:, None, :, None] - torch.arange(self.capacity)  # (B, 1, T, capacity)

    def update(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        for held, new in ((self.keys[layer], keys), (self.values[layer], values)):
            held[self.rows, :, self.positions] = new[0].transpose(0, 1).to(held.dtype)
        return self.keys[layer], self.values[layer]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        """Let the packed queries (1, H, N, D) attend to their own rows of the cache."""
        padded = q.new_zeros(len(k), q.size(1), self.distances.size(2), q.size(3))
        padded[self.rows, :, self.columns] = q[0].transpose(0, 1)
        mask = (self.distances >= 0) & (self.distances < (window or self.capacity))
        # A group's heads become the queries of one head, which gives the kernel fewer and larger products.
        grouped, mask = padded.view(*k.shape[:2], -1, q.size(3)), mask.repeat(1, 1, q.size(1) // k.size(1), 1)
        y = F.scaled_dot_product_attention(grouped, k, v, attn_mask=mask).reshape(padded.shape)
        return y[self.rows, :, self.columns].transpose(0, 1)[None]
