"""Describing each token by counts: which tokens follow it, which come before it, and which share its passages.

Counting reads in seconds more text than a short run ever sees. Each table of counts is then reduced to a few columns
by an SVD. A passage is a window of the text, and a topic is a singular vector of the table of which passages hold which
tokens, as in latent semantic analysis.

Shapes: V vocabulary size, R rank, N the entries of a sparse matrix.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

DISCOUNT = 0.75  # Kneser-Ney's
EMPHASIS = 0.4  # a token's bigrams are fitted with a weight of its count to this power
PASSAGE_TOKENS = 256
LEAST_PASSAGES, PASSAGES_PER_TOPIC = 4096, 1000  # with fewer, topics describe single documents, and do harm
DAMPING = 0.3  # a token's column is divided by its document frequency to this power, so that common ones do not decide
PRIOR_PASSAGES = 30  # a token in fewer than these is given less of their topics
SPARE_COLUMNS, ROUNDS = 16, 2  # of the randomised SVD


@dataclass
class TokenFeatures:
    """The logit of token `b` after token `a` is about `base[b] + as_context[a] @ as_target[b]`."""

    counts: Tensor  # (V)
    base: Tensor  # (V)
    as_context: Tensor  # (V, R), with the most telling column first
    as_target: Tensor  # (V, R)
    topics: Tensor  # (V, topics), with a dot product that is high for tokens that occur near each other


def count_features(
    ids: np.ndarray, vocabulary: int, rank: int, topics: int, generator: torch.Generator
) -> TokenFeatures:
    """`ids` is training text. A small vocabulary lowers the rank, and little text the number of topics."""
    counts = torch.from_numpy(np.bincount(ids, minlength=vocabulary)).float() + 0.5
    emphasis = (counts / counts.mean()) ** EMPHASIS
    base, pairs, lifts = _bigram_model(ids, vocabulary)
    matrix = _SparseMatrix(pairs[0], pairs[1], lifts * emphasis[pairs].prod(0), (vocabulary, vocabulary))
    left, values, right = _truncated_svd(matrix, rank, generator)
    as_context, as_target = (side * values.sqrt() / emphasis[:, None] for side in (left, right))
    return TokenFeatures(counts, base, as_context, as_target, _topics(ids, vocabulary, topics, generator))


def _bigram_model(ids: np.ndarray, vocabulary: int) -> tuple[Tensor, Tensor, Tensor]:
    """Kneser-Ney's logits: a base for each token (V), the pairs (2, N) that were seen, and what each adds (N)."""
    kind = np.min_scalar_type(vocabulary**2)  # narrow keys sort faster
    keys, seen = np.unique(ids[:-1].astype(kind) * vocabulary + ids[1:], return_counts=True)
    first, second = pairs = torch.from_numpy(np.stack(np.divmod(keys.astype(np.int64), vocabulary)))
    followers, predecessors = (torch.bincount(side, minlength=vocabulary) + 0.5 for side in (first, second))
    base = predecessors / predecessors.sum()
    lifts = ((torch.from_numpy(seen) - DISCOUNT) / (DISCOUNT * followers[first] * base[second])).log1p()
    return base.log(), pairs, lifts


def _topics(ids: np.ndarray, vocabulary: int, count: int, generator: torch.Generator) -> Tensor:
    """For each token, the mean topics (V, count) of the passages that hold it."""
    passages = len(ids) // PASSAGE_TOKENS
    if passages < LEAST_PASSAGES:
        return torch.zeros(vocabulary, 0)
    tokens = np.sort(ids[: passages * PASSAGE_TOKENS].astype(np.int32).reshape(passages, -1))
    is_first = np.diff(tokens, prepend=np.int32(-1)) > 0  # a token counts once in a passage
    rows = torch.from_numpy(np.arange(passages, dtype=np.int32).repeat(is_first.sum(1)))
    columns = torch.from_numpy(tokens[is_first])
    frequency = torch.bincount(columns, minlength=vocabulary) + PRIOR_PASSAGES
    weights = frequency**-DAMPING
    matrix = _SparseMatrix(rows, columns, weights[columns], (passages, vocabulary))
    _, values, right = _truncated_svd(matrix, 1 + min(count, passages // PASSAGES_PER_TOPIC), generator)
    means = (right * values * passages**0.5 / (weights * frequency)[:, None])[:, 1:]  # the first is no topic
    return means / (1 + means.square().mean(1, keepdim=True)).sqrt()


class _SparseMatrix:
    """It multiplies with `embedding_bag`. With `torch.svd_lowrank`, the bigrams' SVD takes four times as long."""

    def __init__(self, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> None:
        """The entries must be sorted by row."""
        self.rows, self.columns, self.values, self.shape = rows, columns, values, shape
        self._starts = torch.searchsorted(rows, torch.arange(shape[0], dtype=rows.dtype)).to(columns.dtype)

    def __matmul__(self, dense: Tensor) -> Tensor:
        return F.embedding_bag(
            self.columns, dense.contiguous(), self._starts, mode="sum", per_sample_weights=self.values
        )

    def transposed(self) -> "_SparseMatrix":
        narrow = self.columns.numpy().astype(np.min_scalar_type(self.shape[1]))  # 16 bits get a radix sort
        order = torch.from_numpy(narrow.argsort(kind="stable"))
        return _SparseMatrix(self.columns[order], self.rows[order], self.values[order], self.shape[::-1])


def _truncated_svd(matrix: _SparseMatrix, rank: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """The leading left singular vectors, singular values and right singular vectors."""
    transposed, basis = matrix.transposed(), torch.randn(matrix.shape[1], rank + SPARE_COLUMNS, generator=generator)
    for _ in range(ROUNDS):
        basis = torch.linalg.qr(transposed @ (matrix @ basis)).Q
    left, values, right = torch.linalg.svd(matrix @ basis, full_matrices=False)
    return left[:, :rank], values[:rank], basis @ right[:rank].T
