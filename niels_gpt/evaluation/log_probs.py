"""Log-probabilities of tokens and of whole continuations. The logits are computed in chunks, and never exist whole."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from niels_gpt.common.console import progress
from niels_gpt.data.packing import IGNORE_INDEX
from niels_gpt.runtime.kernels import for_decoding
from niels_gpt.runtime.model import GPT

CPU_CHUNK_ROWS, GPU_CHUNK_ROWS = 512, 4096
CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS = 2**25, 2**27  # so a large vocabulary gets fewer rows
CPU_TREE_TOKENS, GPU_TREE_TOKENS = 256, 2048  # in larger trees, attention costs more than batching gains
_ROOT = -1

Nodes = dict[tuple[int, int], int]  # (parent node, token id) -> node; a parent comes before its children


@torch.no_grad()
def token_losses(model: GPT, hidden: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy (N) of hidden states (N, C). It is 0 where the target is ignored."""
    head = model.lm_head.weight
    size = chunk_rows(hidden.device.type, len(head)) // 2 or 1  # with whole chunks, a small model's memory peaks here
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    return torch.cat([_scored(model.finish_logits(rows @ head.T), ids)[1] for rows, ids in chunks])


def log_probability_chunks(model: GPT, hidden: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each chunk's slice of the rows, their log-probabilities in FP32, and their losses."""
    for rows in row_chunks(hidden, head := model.lm_head.weight):
        yield rows, *_scored(model.finish_logits(hidden[rows] @ head.T), targets[rows])


def _scored(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    return log_probabilities, F.nll_loss(log_probabilities, targets, reduction="none", ignore_index=IGNORE_INDEX)


def row_chunks(hidden: Tensor, head: Tensor) -> list[slice]:
    size = chunk_rows(hidden.device.type, len(head))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def chunk_rows(device: str, vocab_size: int) -> int:
    rows, logits = (CPU_CHUNK_ROWS, CPU_CHUNK_LOGITS) if device == "cpu" else (GPU_CHUNK_ROWS, GPU_CHUNK_LOGITS)
    return min(rows, max(1, logits // vocab_size // 32) * 32)


class Continuation(NamedTuple):
    ids: tuple[int, ...]  # the context, then the continuation
    length: int  # of the continuation


class Likelihood(NamedTuple):
    log_probability: float
    greedy: bool  # each token is likelier than any other in its place


def likelihoods(model: GPT, groups: list[list[Continuation]], description: str) -> dict[Continuation, Likelihood]:
    """Score continuations in prefix trees, so that the tokens which they begin with are computed once.

    A group holds the continuations of one context, and stays in one tree. Equal continuations tie exactly.
    """
    size = CPU_TREE_TOKENS if model.device.type == "cpu" else GPU_TREE_TOKENS
    quick = for_decoding(model, "fp32_native")  # It has faster layers, but its head may lack a `weight`.
    found: dict[Continuation, Likelihood] = {}
    nodes: Nodes = {}
    predictions = {}  # each continuation's scored ids, each after the node that predicts it
    with progress(description) as update:
        for number, group in enumerate(sorted(groups), 1):
            for continuation in group:
                ids, path = continuation.ids, [_ROOT]
                for token in ids[:-1]:
                    path.append(nodes.setdefault((path[-1], token), len(nodes)))
                predictions[continuation] = list(zip(path, ids, strict=True))[-continuation.length :]
            if len(nodes) >= size or number == len(groups):
                found |= _score_tree(model, quick, nodes, predictions)
                nodes, predictions = {}, {}
                update(number / len(groups), f"{number:,} of {len(groups):,}")
    return found


def _score_tree(
    model: GPT, quick: GPT, nodes: Nodes, predictions: dict[Continuation, list[tuple[int, int]]]
) -> dict[Continuation, Likelihood]:
    sees = np.eye(len(nodes), dtype=bool)  # a node attends to itself and its ancestors
    for (parent, _), node in nodes.items():
        if parent != _ROOT:
            sees[node] |= sees[parent]
    ids = torch.tensor([[token for _, token in nodes]], device=model.device)
    mask = torch.from_numpy(sees).to(model.device)[None]
    hidden = quick.hidden_states(ids, positions=mask.sum(-1) - 1, mask=mask[None])[0]

    wanted = sorted(set().union(*predictions.values()))
    places, targets = torch.tensor(wanted, device=model.device).T.contiguous()
    chosen, best = dict[tuple[int, int], float](), dict[tuple[int, int], bool]()
    for rows, log_probabilities, losses in log_probability_chunks(model, hidden[places], targets):
        runners_up = log_probabilities.scatter_(1, targets[rows, None], -math.inf).amax(1)
        chosen.update(zip(wanted[rows], (-losses).tolist(), strict=True))
        best.update(zip(wanted[rows], (runners_up < -losses).tolist(), strict=True))
    return {
        continuation: Likelihood(math.fsum(chosen[at] for at in own), all(best[at] for at in own))
        for continuation, own in predictions.items()
    }
