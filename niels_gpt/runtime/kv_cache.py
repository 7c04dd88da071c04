"""Keys and values of the tokens seen so far. The caller owns the cache, so the model holds no state."""

import torch
from torch import Tensor

from .config import ModelConfig


class KVCache:
    def __init__(
        self, config: ModelConfig, capacity: int, device: torch.device, dtype: torch.dtype, batch_size: int = 1
    ) -> None:
        shape = (config.n_layers, batch_size, config.n_kv_heads, capacity, config.head_dim)
        self.keys = torch.zeros(shape, device=device, dtype=dtype)
        self.values = torch.zeros(shape, device=device, dtype=dtype)
        self.capacity = capacity
        self.length = 0

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store one layer's new entries and return all that it has. The model advances `length` after the last."""
        end = self.length + keys.size(2)
        if end > self.capacity:
            raise ValueError(f"The KV cache holds {self.capacity} tokens; {end} do not fit")
        self.keys[layer, :, :, self.length : end] = keys
        self.values[layer, :, :, self.length : end] = values
        return self.keys[layer, :, :, :end], self.values[layer, :, :, :end]
