"""Out-of-distribution detection for a classifier: how unlike its training rows a prompt is.

The hidden state of a familiar prompt points along the head's row for its label, and what remains of it lies mostly
in a few principal components of the training rows. Novelty is the size of the part that neither explains, relative
to the part along the label, on a log scale. Held-out rows say how much novelty is ordinary.
"""

import base64

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from niels_gpt.runs.provenance import NoveltyModel

COMPONENTS = 16
ORDINARY_SHARE = 0.85  # of the held-out rows lie within one spread above their median
MIN_SPREAD = 0.25  # a few held-out rows, or ones that are all alike, would make every other row seem strange
# The highest confidence at so many spreads above the median. It falls slowly at first, since most of the
# ordinary rows there are still answered rightly.
SPREADS, FAMILIARITY = (1.0, 1.2, 2.5, 5.0, 8.0), (1.0, 0.9, 0.8, 0.4, 0.1)
NOTED_BELOW = 0.84  # of familiarity, which is about two spreads


def fit_novelty(train: tuple[Tensor, Tensor], held_out: tuple[Tensor, Tensor]) -> NoveltyModel:
    """Fit the novelty model. Each argument holds hidden states (N, D), and the head's rows for their labels (N, D)."""
    _, remainder = _split_along_label(*train)
    count = max(1, min(COMPONENTS, min(remainder.shape) // 4))
    components = torch.linalg.svd(remainder, full_matrices=False).Vh[:count]
    stored = base64.b64encode(components.numpy().astype("<f2").tobytes()).decode()
    novelty = _novelty(*held_out, stored)
    median = float(novelty.quantile(0.5))
    spread = max(float(novelty.quantile(ORDINARY_SHARE)) - median, MIN_SPREAD)
    return {"components": stored, "median": median, "spread": spread}


def familiarity(hidden: Tensor, label_rows: Tensor, model: NoveltyModel) -> Tensor:
    """Return the highest confidence (N) that each prompt allows: 1 for an ordinary one, and less for a novel one."""
    spreads = (_novelty(hidden, label_rows, model["components"]) - model["median"]) / model["spread"]
    return torch.from_numpy(np.interp(spreads.numpy(), SPREADS, FAMILIARITY))


def _novelty(hidden: Tensor, label_rows: Tensor, stored: str) -> Tensor:
    along, remainder = _split_along_label(hidden, label_rows)
    values = np.frombuffer(base64.b64decode(stored), "<f2").reshape(-1, remainder.size(1))
    components = torch.tensor(values, dtype=torch.float32)
    unexplained = (remainder - remainder @ components.T @ components).norm(dim=-1)
    return (unexplained.clamp(min=1e-6) / along.clamp(min=0.1)).log()


def _split_along_label(hidden: Tensor, label_rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return each state's length along its label's row (N), and the remainder (N, D - 1)."""
    # A classifier's first channel only marks the end of the prompt.
    hidden, direction = hidden[:, 1:], F.normalize(label_rows[:, 1:], dim=-1)
    along = (hidden * direction).sum(-1)
    return along, hidden - along[:, None] * direction
