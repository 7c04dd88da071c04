"""SFT of a classifier, which the docs call a specialist: a model's first layers, mean pooling, and a token per label.

It stays an ordinary decoder, so that every export runs it. Most of its last MLP and of its head are zeros, and
training leaves out the work on those.
"""

import math
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import Tensor, nn

from niels_gpt.common.console import log
from niels_gpt.config.settings import Settings
from niels_gpt.data.labels import MAX_LABELS, new_labels, prompts_of, stage_chats, with_label_tokens
from niels_gpt.data.word_tokens import with_word_tokens
from niels_gpt.evaluation.answers import Answerer, fit_calibration, fit_novelty
from niels_gpt.evaluation.questions import cached_questions, validation_questions
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.provenance import ChatTask, NoveltyModel
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT, SwiGLU
from niels_gpt.training.batch import MicroBatch
from niels_gpt.training.callbacks.base import StepCallback
from niels_gpt.training.callbacks.schedule import Schedule
from niels_gpt.training.chat import ChatModule
from niels_gpt.training.label_head import FitLabelHead
from niels_gpt.training.lora import PartlyFrozenGPT, freeze_embeddings, split_weight
from niels_gpt.training.model_setup import starting_model
from niels_gpt.training.optim import Recipe, default_recipe

FEW_LABELS = 5
LABEL_SMOOTHING, MOST_SMOOTHED_LABELS = 0.1, 200  # With 1,000 labels, even a little smoothing cost 4 points.
# With more labels than this, each is seldom the target, and its row of the head would drift and decay in between.
# So the head's learning rate is lower, and the weight decay weaker.
USUAL_LABELS = 100
DECAY_EPOCHS, DECAY_STEPS = 0.7, 175  # the timescale of the embedding's weight decay, and the least that it may be
MEAN_GAIN = 20.0  # so that the mean outweighs the last token
# The mean leaves one channel alone. The id that ends a prompt sets it high, the last MLP sets it low everywhere else,
# and the head reads it as a label's turn or the stop's. So a specialist stops, however little it has trained.
TURN, LABEL_WEIGHT, STOP_WEIGHT = 0, 60.0, -400.0
TRAINED_ROWS, COUNTED_TOKENS = 8192, 2**22  # of the embedding: those of the commonest tokens
NOVELTY_ROWS, NOVELTY_TOKENS = 1000, 16_384  # the most training data that the novelty model is fitted on


class ClassifierModule(ChatModule):
    """Trains a model that answers with one label, on the batches of `SFTDataModule`."""

    stage = "sft"
    _decay_steps: float | None = None  # of the embedding and the head. It follows from the size of the data

    def __init__(self, settings: Settings, start: SavedModel | None = None) -> None:
        if start is None:
            start = with_labels(starting_model(settings, self.stage, accept_labels=True), settings)
        super().__init__(settings, start)

    def prepare_weights(self) -> None:
        """Freeze what is fixed by construction, and swap in the modules that skip its zeros."""
        assert self.tokenizer
        chat, model = self.tokenizer.chat_format, self.model
        freeze_embeddings(model, sorted({chat.stop_id, *(chat.labels or {}).values()}))
        pooling: Any = model.blocks[-1].requires_grad_(False)
        model.__class__, pooling.mlp.__class__, pooling.dropout.__class__ = ClassifierGPT, ClosedFormMLP, TurnDropout
        pooling.register_forward_pre_hook(_detach_turn)

    def configure_model(self) -> None:
        """Let the embedding rows of the commonest tokens learn. Weight decay draws them back to their start."""
        if self.trainer.state.fn != "fit":
            return
        data, trained = self.datamodule.data, split_weight(self.model.tok_emb)[1]
        counts = np.bincount(data.sample_ids(COUNTED_TOKENS))
        assert trained
        trained.extend(np.argsort(-counts, kind="stable")[: min(TRAINED_ROWS, np.count_nonzero(counts))].tolist())
        steps_per_epoch = sum(map(len, data.train.values())) / self.options.batch_size
        self._decay_steps = max(DECAY_STEPS, DECAY_EPOCHS * steps_per_epoch) * self._label_excess**2

    @property
    def _label_excess(self) -> float:
        """How many times the usual number of labels the model has, and at least 1."""
        assert self.tokenizer
        return max(1, len(self.tokenizer.chat_format.labels or ()) / USUAL_LABELS)

    def default_callbacks(self) -> list[Callback]:
        """No speed-ups: the pooled residual is too large for BF16."""
        return [FitLabelHead(), Schedule(), LabelAccuracy()]

    def default_recipe(self) -> Recipe:
        options = self.options.model_copy(update={"optimizer": self.options.optimizer or "adamw"})
        recipe = default_recipe(options, self.model.config, self.provenance)
        head_lr = 0.25 / self.model.config.d_model / self._label_excess
        recipe = replace(recipe, lr=1e-3, embedding_lr=1e-2, head_lr=head_lr, norm_lr=1e-3)
        return replace(recipe, table_decay_steps=self._decay_steps)

    def remembered_task(self) -> ChatTask:
        task = super().remembered_task()
        task.pop("schema", None)  # Its starting model may have had one.
        if self.state.calibration:
            task["calibration"] = self.state.calibration
        if self.state.novelty:
            task["novelty"] = self.state.novelty
        return task

    def compute_loss(self, batch: MicroBatch) -> Tensor:
        """Cross-entropy. A label's is over the labels, with label smoothing. The stop token's is over all tokens."""
        hidden, targets = batch.hidden_states(self.model)[: batch.supervised], self.targets(batch)
        head, trained = split_weight(self.model.lm_head)
        assert trained
        ids, weight = trained.ids, head[trained.ids] + trained.rows
        is_label, is_target = ids != self.stop_id, targets[:, None] == ids
        scores, label_count = (_with_turn(hidden, 0) @ weight.T).float(), len(ids) - 1
        smoothing = LABEL_SMOOTHING if label_count <= MOST_SMOOTHED_LABELS else 0
        soft_targets = (1 - smoothing) * is_target + smoothing * is_label / label_count
        of_label = scores.where(is_label, -math.inf).logsumexp(-1) - (soft_targets * scores).sum(-1)
        # All other logits are zero, so one further column stands for them.
        logits = F.pad((hidden @ weight.T).float(), (0, 1), value=math.log(len(head) - len(ids)))
        of_stop = -(logits.log_softmax(-1)[:, :-1] * is_target).sum(-1)
        return of_label.where(targets != self.stop_id, of_stop).sum()


def has_labels(saved: SavedModel) -> bool:
    return bool(saved.tokenizer.chat_format.labels)


def with_labels(start: SavedModel | None, settings: Settings) -> SavedModel:
    """A classifier for the stage's labels. One that is a classifier already keeps its weights, and gains new labels."""
    assert start  # SFT always starts from a trained model
    known = start.tokenizer.chat_format.labels or {}
    if settings.code or not start.runs_in_a_bundle:
        raise UserError("A specialist needs the stock layers and a plain chat template. Leave out sft.label_layers.")
    if settings.sft.lora_rank:
        raise UserError("The starting model is a specialist, which trains whole layers. Leave out sft.lora_rank.")
    try:
        answers = new_labels(chats := stage_chats(settings, "sft"), known)
    except UserError:
        if known:  # a checkpoint opens without its data
            return start
        raise
    once = sum(count == 1 for count in answers.values())
    if len(answers) > MAX_LABELS or "" in answers or once > max(FEW_LABELS, answers.total() / 2):
        raise UserError(
            f"A specialist only chooses among labels, and these rows bring {len(answers):,} different answers. "
            "For a model that writes, use another --run-dir, and neither sft.label_layers nor a specialist as --init."
        )
    tokenizer, pieces = start.tokenizer, dict[int, list[int]]()
    if settings.sft.label_word_tokens and not known:
        tokenizer, pieces = with_word_tokens(tokenizer, prompts_of(chats))
    tokenizer = with_label_tokens(tokenizer, answers)
    chat = tokenizer.chat_format
    marker, new = chat.prompt_end[-1], [token for label, token in (chat.labels or {}).items() if label not in known]
    model = (
        start.model if known else _first_layers(start.model, settings.sft.label_layers or 1, int(marker), chat.stop_id)
    )
    weights = model.state_dict()
    config = replace(model.config, vocab_size=max(model.config.vocab_size, tokenizer.vocab_size))
    added = config.vocab_size - model.config.vocab_size
    weights["tok_emb.weight"] = torch.cat((rows := weights["tok_emb.weight"], rows.mean(0).expand(added, -1)))
    for word, ids in pieces.items():
        weights["tok_emb.weight"][word] = rows[ids].mean(0)
    weights["lm_head.weight"] = F.pad(weights["lm_head.weight"], (0, 0, 0, added))
    weights["lm_head.weight"][new, TURN] = LABEL_WEIGHT / config.d_model**0.5
    model = GPT.from_weights(config, weights, "The specialist", own=True)
    return replace(start, model=model, tokenizer=tokenizer, untrained_ids=[])


@torch.no_grad()
def _first_layers(whole: GPT, layers: int, marker: int, stop_id: int) -> GPT:
    """The first layers of `whole` under a blank head. The last of them becomes a mean over the tokens so far."""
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
    pairs = min(config.d_ff // 2, config.d_model - 1)
    for gate in (block.mlp.w1, block.mlp.w3):
        gate.weight[: 2 * pairs, 1 : pairs + 1] = torch.eye(pairs).repeat(2, 1)
        gate.weight[pairs:] *= -1
    block.mlp.w2.weight[TURN, : 2 * pairs] = -size / pairs
    if hasattr(block, "post_norm2"):
        block.post_norm2.weight.fill_(size / config.d_model**0.5)
    return model


class ClosedFormMLP(SwiGLU):
    """Closed form of the frozen last MLP: a sum of squares, which goes to the turn channel."""

    def forward(self, x: Tensor) -> Tensor:
        channels = min(self.w2.in_features // 2, self.w2.out_features - 1)
        return x[..., 1 : channels + 1].square().sum(-1, keepdim=True) * self.w2.weight[:, 0]


class TurnDropout(nn.Dropout):
    """Dropout that spares the turn channel."""

    def forward(self, x: Tensor) -> Tensor:
        return _with_turn(super().forward(x), x)


class ClassifierGPT(PartlyFrozenGPT):
    """Adds dropout on the embeddings."""

    def embed(self, ids: Tensor) -> Tensor:
        x = super().embed(ids)
        return _with_turn(F.dropout(x, self.config.dropout, self.training), x)


def _detach_turn(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The layers below would learn to cancel the turn channel, which leaves the others more of the final norm."""
    x, *others = inputs
    return _with_turn(x, x.detach()), *others


def _with_turn(x: Tensor, turn: Tensor | float) -> Tensor:
    """`x`, with the turn channel taken from `turn`."""
    return x.where(torch.arange(x.size(-1), device=x.device) != TURN, turn)


class LabelAccuracy(StepCallback):
    """Adds `val_exact_match`, which then chooses the best checkpoint, and fits the model's confidence.

    The loss would choose worse: it rises with a few sure mistakes while ever more rows come out right.
    """

    def on_validation_end(self, *_: Any) -> None:
        module, trainer = self.module, self.trainer
        is_finite = math.isfinite(module.val_metrics.get("val_loss", math.nan))  # else DivergenceGuard speaks
        if not (trainer.global_step and is_finite and isinstance(module, ClassifierModule)):
            return
        with module.eager():
            measured = trainer.strategy.broadcast(self._measure() if trainer.is_global_zero else None)
        assert measured
        module.val_metrics["val_exact_match"], module.state.calibration, module.state.novelty = measured

    def _measure(self) -> tuple[float, tuple[float, float], NoveltyModel]:
        """The accuracy on held-out rows, the calibration on them, and the novelty model."""
        module, data, tokenizer = self.module, self.module.datamodule.data, self.module.datamodule.tokenizer
        answerer = Answerer(SavedModel(module.model, tokenizer), module.precision.profile)
        held_out = validation_questions(data, tokenizer, module.datamodule.eval_tokens)
        said = answerer(held_out)
        right = [one.text in asked.answers for asked, one in zip(held_out, said, strict=True)]
        share, step = fmean(right), self.trainer.global_step
        log(f"{module.stage} step {step:,}: right on {share:.1%} of {len(right):,} held-out rows")

        affordable = int(NOVELTY_TOKENS / fmean(len(question.prompt) for question in held_out))
        trained = cached_questions(data.train, tokenizer, min(NOVELTY_ROWS, affordable + 1))
        novelty = fit_novelty(answerer.label_states(trained), answerer.label_states(held_out))
        return share, fit_calibration([one.confidence or 0 for one in said], right), novelty
