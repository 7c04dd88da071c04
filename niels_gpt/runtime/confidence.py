"""How sure a classifier is of a label: its calibrated probability, which is lowered for an unfamiliar prompt.

The hidden state of a familiar prompt points along the head's row for its label, and what remains of it lies mostly
in a few principal components of the training rows. Novelty is the size of the part that neither explains, relative
to the part along the label, on a log scale. Held-out rows say how much novelty is ordinary.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .model import GPT
from .precision import use_profile

EPSILON = 1e-6  # a probability is taken to be at least this far from 0 and 1
# The highest confidence at so many spreads above the median novelty. It falls slowly at first, since most of the
# ordinary rows there are still answered rightly.
SPREADS, FAMILIARITY = (1.0, 1.2, 2.5, 5.0, 8.0), (1.0, 0.9, 0.8, 0.4, 0.1)


class Classifier:
    """A model whose answers are `labels`, each of one token. `task` holds what training fitted on held-out rows."""

    def __init__(self, model: GPT, labels: Mapping[str, int], task: Mapping[str, Any], profile: str) -> None:
        self.model, self.task, self.profile = model, task, profile
        self.labels, self.ids = list(labels), list(labels.values())
        self.rows = model.lm_head.weight.detach()[self.ids].float().cpu()  # the head's other rows are not needed

    def hidden_states(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Return the hidden states (N, D) at the prompts' last positions, on the CPU."""
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True).to(self.model.device)
        with torch.no_grad(), use_profile(self.profile, self.model.device):
            hidden = self.model.hidden_states(ids)[range(len(prompts)), [len(prompt) - 1 for prompt in prompts]]
        return hidden.float().cpu()

    def choose(self, hidden: Tensor) -> Tensor:
        """Return the index (N) of each state's likeliest label."""
        return (hidden @ self.rows.T).argmax(-1)

    def confidence(self, hidden: Tensor, chosen: Tensor) -> list[float]:
        """Return the confidence in each state's `chosen` label."""
        probabilities = (hidden @ self.rows.T).softmax(-1)[range(len(chosen)), chosen].tolist()
        return list(map(min, map(self._calibrated, probabilities), self.familiarity(hidden, chosen)))

    def familiarity(self, hidden: Tensor, chosen: Tensor) -> list[float]:
        """Return the highest confidence that each state allows: 1 for an ordinary one, and less for a novel one."""
        if not (fitted := self.task.get("novelty")):
            return [1.0] * len(hidden)
        spreads = (novelty(hidden, self.rows[chosen], fitted["components"]) - fitted["median"]) / fitted["spread"]
        return np.interp(spreads.numpy(), SPREADS, FAMILIARITY).tolist()

    def _calibrated(self, probability: float) -> float:
        if "calibration" not in self.task:
            return probability
        slope, offset = self.task["calibration"]
        return (1 + math.tanh((slope * log_odds(probability) + offset) / 2)) / 2


def log_odds(probability: float) -> float:
    return math.log(max(probability, EPSILON) / max(1 - probability, EPSILON))


def novelty(hidden: Tensor, label_rows: Tensor, stored_components: str) -> Tensor:
    along, remainder = split_along_label(hidden, label_rows)
    values = np.frombuffer(base64.b64decode(stored_components), "<f2").reshape(-1, remainder.size(1))
    components = torch.tensor(values, dtype=torch.float32)
    unexplained = (remainder - remainder @ components.T @ components).norm(dim=-1)
    return (unexplained.clamp(min=1e-6) / along.clamp(min=0.1)).log()


def split_along_label(hidden: Tensor, label_rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return each state's length along its label's row (N), and the remainder (N, D - 1)."""
    # A classifier's first channel only marks the end of the prompt.
    hidden, direction = hidden[:, 1:], F.normalize(label_rows[:, 1:], dim=-1)
    along = (hidden * direction).sum(-1)
    return along, hidden - along[:, None] * direction
