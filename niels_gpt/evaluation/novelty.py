"""Fits a classifier's out-of-distribution detection, which `runtime/confidence.py` explains and applies."""

import base64

import torch
from torch import Tensor

from niels_gpt.runs.provenance import NoveltyModel
from niels_gpt.runtime.confidence import novelty, split_along_label

COMPONENTS = 16
ORDINARY_SHARE = 0.85  # of the held-out rows lie within one spread above their median
MIN_SPREAD = 0.25  # a few held-out rows, or ones that are all alike, would make every other row seem strange


def fit_novelty(train: tuple[Tensor, Tensor], held_out: tuple[Tensor, Tensor]) -> NoveltyModel:
    """Fit the novelty model. Each argument holds hidden states (N, D), and the head's rows for their labels (N, D)."""
    _, remainder = split_along_label(*train)
    count = max(1, min(COMPONENTS, min(remainder.shape) // 4))
    components = torch.linalg.svd(remainder, full_matrices=False).Vh[:count]
    stored = base64.b64encode(components.numpy().astype("<f2").tobytes()).decode()
    found = novelty(*held_out, stored)
    median = float(found.quantile(0.5))
    spread = max(float(found.quantile(ORDINARY_SHARE)) - median, MIN_SPREAD)
    return {"components": stored, "median": median, "spread": spread}
