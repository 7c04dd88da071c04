"""What nanochat is asked to train, and how."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setting:
    """The defaults are where the search starts: a guess for 10 minutes on 2 cores."""

    vocabulary: int = 4096
    depth: int = 3
    width: int = 128
    heads: int = 2
    context: int = 256
    batch: int = 16
    lr: float = 0.01  # This is Muon's. The other learning rates keep their ratios to it.
    weight_decay: float = 0.1
    seed: int = 42
    precision: str = "fp32"
    compile: bool = False
