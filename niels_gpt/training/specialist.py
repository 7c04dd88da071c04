"""A specialist for labels: a model's first layers, then one that pools the prompt, and a token for each label.

It is an ordinary decoder throughout. Training only leaves out the work on its zeros: most of an MLP and of the head.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from niels_gpt.data.label_pieces import with_label_pieces
from niels_gpt.data.labels import MAX_LABELS, new_labels
from niels_gpt.data.stage_data import StageData
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runtime.chat_format import ChatFormat, Message
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT
from niels_gpt.training.frozen import freeze_tables, parts_of

FEW_LABELS = 5
MARGIN = 4.0  # the right label's logit is to be twice this above the others'
DECAY_PASSES, DECAY_STEPS = 0.7, 175  # how long the tables remember, and at least
MEAN_GAIN = 20.0  # so that the mean outweighs the last token
# The mean leaves one channel alone. The id that ends a prompt sets it high, the last MLP sets it low everywhere else,
# and the head reads it as a label's turn or the stop's. So a specialist stops, however little it has trained.
TURN, LABEL_WEIGHT, STOP_WEIGHT = 0, 60.0, -400.0
TRAINED_ROWS, COUNTED_TOKENS = 8192, 2**22  # of the embedding: those of the commonest tokens


def as_specialist(start: SavedModel, chats: list[list[Message]], layers: int | None) -> SavedModel:
    """One that is a specialist already keeps its weights, and gains the labels that are new."""
    known = start.tokenizer.chat_format.labels or {}
    answers = new_labels(chats, known)
    once = sum(count == 1 for count in answers.values())
    if len(answers) > MAX_LABELS or "" in answers or once > max(FEW_LABELS, answers.total() / 2):
        raise UserError(
            f"A specialist only chooses among labels, and these rows bring {len(answers):,} different answers. "
            "For a model that writes, use another --run-dir, and neither sft.label_layers nor a specialist as --init."
        )
    tokenizer = with_label_pieces(start.tokenizer, answers)
    chat = tokenizer.chat_format
    marker, new = chat.prompt_end[-1], [token for label, token in (chat.labels or {}).items() if label not in known]
    model = start.model if known else _first_layers(start.model, layers or 1, int(marker), chat.stop_id)
    weights = model.state_dict()
    config = replace(model.config, vocab_size=max(model.config.vocab_size, tokenizer.vocab_size))
    added = config.vocab_size - model.config.vocab_size
    weights["tok_emb.weight"] = torch.cat((table := weights["tok_emb.weight"], table.mean(0).expand(added, -1)))
    weights["lm_head.weight"] = F.pad(weights["lm_head.weight"], (0, 0, 0, added))
    weights["lm_head.weight"][new, TURN] = LABEL_WEIGHT / config.d_model**0.5
    model = GPT.from_weights(config, weights, "The specialist", own=True)
    return replace(start, model=model, tokenizer=tokenizer, untrained_ids=[])


@torch.no_grad()
def _first_layers(whole: GPT, layers: int, marker: int, stop_id: int) -> GPT:
    """With a blank head, and with the last of them turned into a mean over the tokens so far."""
    config, last = whole.config, min(layers, whole.config.n_layers) - 1
    sliding = [layer for layer in config.sliding_layers or () if layer < last]
    config = replace(config, n_layers=last + 1, tie_embeddings=False, sliding_layers=sliding or None)
    weights = {
        name: x.clone()
        for name, x in whole.state_dict().items()
        if "blocks." not in name or int(name.split(".")[1]) <= last
    }
    weights = {"tok_emb.weight": weights["lm_head.weight"], **weights}
    weights["lm_head.weight"] = torch.zeros_like(weights["lm_head.weight"])
    model = GPT.from_weights(config, weights, "The specialist", own=True)
    block: Any = model.blocks[-1]
    for name, weight in block.named_parameters():
        weight.fill_("norm" in name)
    model.norm_f.weight.fill_(1)

    residuals: list[Tensor] = []
    with model.norm_f.register_forward_pre_hook(lambda _, inputs: residuals.extend(inputs)):
        model.hidden_states(torch.linspace(0, config.vocab_size - 1, min(64, config.max_seq_len)).long()[None])
    gain = MEAN_GAIN * residuals[0].square().mean(-1).sqrt().median()
    # Attention whose queries are zero is a mean. It takes as many random directions as the values have room for.
    group, generator = config.n_heads // config.n_kv_heads, torch.Generator().manual_seed(0)
    values = torch.nn.init.orthogonal_(block.attn.qkv.weight[-config.qkv_sizes[2] :], generator=generator)
    values[:, TURN] = 0
    back = values.T.unflatten(1, (config.n_kv_heads, -1)).repeat_interleave(group, dim=1).flatten(1)
    block.attn.proj.weight.copy_(back * gain / group)
    if hasattr(block, "post_norm1"):  # Gemma's would undo the gain
        block.post_norm1.weight.fill_(gain / 4)
    size = gain * len(values) ** 0.5 / 4  # about half the length of the mean
    model.tok_emb.weight[marker, TURN] = 2 * size / getattr(model.blocks[0], "embedding_scale", 1)
    model.lm_head.weight[stop_id, TURN] = STOP_WEIGHT / config.d_model**0.5
    # Two neurons of opposite signs give the square of a channel, and the squares of a normed vector have a fixed sum.
    pairs = _squared_channels(config)
    for gate in (block.mlp.w1, block.mlp.w3):
        gate.weight[: 2 * pairs, 1 : pairs + 1] = torch.eye(pairs).repeat(2, 1)
        gate.weight[pairs:] *= -1
    block.mlp.w2.weight[TURN, : 2 * pairs] = -size / pairs
    if hasattr(block, "post_norm2"):
        block.post_norm2.weight.fill_(size / config.d_model**0.5)
    return model


def leave_out_zeros(model: GPT, chat: ChatFormat) -> None:
    freeze_tables(model, sorted({chat.stop_id, *(chat.labels or {}).values()}))
    block: Any = model.blocks[-1].requires_grad_(False)
    vars(block.mlp)["forward"] = partial(_turn_of_mlp, block.mlp, _squared_channels(model.config))
    vars(block.dropout)["forward"] = partial(_dropout, model)
    vars(model)["embed"] = partial(_embed, model, model.embed)
    block.register_forward_pre_hook(_keep_turn)


def _keep_turn(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The layers below would learn to cancel that channel, which leaves the others more of the final norm."""
    x, *others = inputs
    return _with_turn(x, x.detach()), *others


def _with_turn(x: Tensor, turn: Tensor | float) -> Tensor:
    """`x`, with that one channel taken from `turn`."""
    return x.where(torch.arange(x.size(-1), device=x.device) != TURN, turn)


def _squared_channels(config: ModelConfig) -> int:
    return min(config.d_ff // 2, config.d_model - 1)


def _turn_of_mlp(mlp: Any, channels: int, x: Tensor) -> Tensor:
    """All that it computes."""
    return x[..., 1 : channels + 1].square().sum(-1, keepdim=True) * mlp.w2.weight[:, 0]


def _dropout(model: GPT, x: Tensor) -> Tensor:
    return _with_turn(F.dropout(x, model.config.dropout, model.training), x)


def _embed(model: GPT, embed: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    return _dropout(model, embed(ids))


def train_rows_of(model: GPT, data: StageData) -> None:
    """The embedding rows of the tokens that occur."""
    counts, correction = np.bincount(data.sample_ids(COUNTED_TOKENS)), parts_of(model.tok_emb)[1]
    assert correction
    correction.extend(np.argsort(-counts, kind="stable")[: min(TRAINED_ROWS, np.count_nonzero(counts))].tolist())


def table_decay_steps(data: StageData) -> float:
    """Decay draws the trained rows back to their start."""
    return max(DECAY_STEPS, DECAY_PASSES * sum(map(len, data.train.values())) / data.settings.batch_size)


def label_loss(model: GPT, hidden: Tensor, targets: Tensor, stop_id: int) -> Tensor:
    """Summed: a linear SVM's squared hinge loss for each label against the rest, and cross-entropy for the stop."""
    head, correction = parts_of(model.lm_head)
    assert correction
    ids, weight = correction.ids, head[correction.ids] + correction.rows
    is_label, is_target = ids != stop_id, targets[:, None] == ids
    scores = (_with_turn(hidden, 0) @ weight.T).float() / MARGIN
    hinge = (F.relu((2 - scores).where(is_target, scores)).square() * is_label).sum(-1)
    logits = F.pad((hidden @ weight.T).float(), (0, 1), value=math.log(len(head) - len(ids)))  # all others are zero
    return hinge.where(targets != stop_id, -(logits.log_softmax(-1)[:, :-1] * is_target).sum(-1)).sum()
