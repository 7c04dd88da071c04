"""A model's whole shape, from its depth."""

from typing import Any

from niels_gpt.runtime.config import ModelConfig
from niels_gpt.training.flops import flops_per_token

WIDTH_PER_LAYER = 64  # nanochat's
SMALL_DEPTH = 6  # up to here the head is a large part of the work, and runs are short enough for the speed-ups
DEPTHS = (*range(1, SMALL_DEPTH), *range(SMALL_DEPTH, 33, 2))
SMALL_ROPE_THETA = 100_000.0  # leaves enough low RoPE frequencies for the induction head to match tokens on
TILE = 128  # a GPU's attention and matrix products are at their best on multiples of this
DRAWN_ROWS_PER_CHANNEL, OWN_ROWS_PER_CHANNEL = 2, 6  # the second is an estimate, since batches grow with the width


class Size:
    def __init__(self, depth: int) -> None:
        self.depth, self.small = depth, depth <= SMALL_DEPTH
        self.layers = max(2, depth)  # one layer cannot copy from its context
        self.width = WIDTH_PER_LAYER * depth
        self.head_dim = WIDTH_PER_LAYER if self.small or self.width % TILE else TILE
        multiple = 32 if self.small else TILE
        self.feed_forward = round(self.width * 8 / 3 / multiple) * multiple
        self.context = 512 if self.small else 1024 if depth < 12 else 2048
        self.vocabulary = 32_000  # given enough text and time
        self.negatives = max(256, DRAWN_ROWS_PER_CHANNEL * self.width) if self.small else None
        self.block_parameters = self.layers * self.width * (4 * self.width + 3 * self.feed_forward)
        self.config = ModelConfig.from_dict(self.model_settings() | {"vocab_size": self.vocabulary}, "The plan")

    def flops_per_token(self, head_rows: int | None = None) -> int:
        sampled = self.negatives and self.negatives + OWN_ROWS_PER_CHANNEL * self.width
        return flops_per_token(self.config, head_rows or sampled or self.vocabulary, self.context)

    def model_settings(self) -> dict[str, Any]:
        return {
            "n_layers": self.layers,
            "d_model": self.width,
            "n_heads": self.width // self.head_dim,
            "d_ff": self.feed_forward,
            "max_seq_len": self.context,
            "tie_embeddings": False,
        } | ({"rope_theta": SMALL_ROPE_THETA} if self.small else {})
