"""Direct preference optimisation (Rafailov et al., 2023), with the starting model as the reference."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import Tensor

from niels_gpt.common.console import progress
from niels_gpt.data.examples import Example, halves
from niels_gpt.data.packing import IGNORE_INDEX
from niels_gpt.data.varlen import padded_rows, varlen_rows
from niels_gpt.evaluation.log_probs import token_losses
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT
from niels_gpt.training.batch import MicroBatch
from niels_gpt.training.callbacks.schedule import Schedule
from niels_gpt.training.chat import ChatModule
from niels_gpt.training.datamodule import StageDataModule
from niels_gpt.training.distributed import from_all_ranks
from niels_gpt.training.speedups.induction_head import HoldInductionHead

SAME_MODEL = 0.02  # the most by which a reference's log-probability may move, as a share, when it is opened again

Reference = dict[int, list[float]]  # the log-probabilities of both answers, by the pair's hash


class Pair(NamedTuple):
    key: int  # its hash
    chosen_tokens: int
    rejected_tokens: int


@dataclass
class PairBatch(MicroBatch):
    """Its supervised positions are each pair's chosen answer and then its rejected one."""

    pairs: list[Pair] = field(default_factory=list)

    def sum_by_answer(self, values: Tensor) -> Tensor:
        """Add up a value for each supervised token into (pairs, 2)."""
        lengths = [length for pair in self.pairs for length in (pair.chosen_tokens, pair.rejected_tokens)]
        return torch.stack([part.sum() for part in values.split(lengths)]).view(-1, 2)


def _key(pair: Example) -> int:
    return int.from_bytes(hashlib.blake2b(pair.ids.tobytes(), digest_size=7).digest())


class DPODataModule(StageDataModule):
    """Collates preference pairs. A prompt is computed once, and both answers attend to it."""

    stage, batch_class = "dpo", PairBatch

    def loss_count(self, examples: list[Example]) -> int:
        return len(examples)

    def collate(self, examples: list[Example], max_batches: int) -> list[MicroBatch]:
        chats = [half for pair in examples for half in halves(pair)]
        per_batch = max(1, math.ceil(len(examples) / max_batches))
        longest = max((len(pair.ids) for pair in examples), default=1)
        max_tokens = max(self.usual_rows * self.data.seq_len, per_batch * longest)
        if self.pads:
            rows, size = list(varlen_rows(chats, 0, together=2)), max_tokens // longest  # a row for each pair
            parts = [padded_rows(rows[at : at + size]) for at in range(0, len(rows), size)]
            batches = [PairBatch.of(*part, bucketed=True) for part in parts]
            counts = [len(batch.inputs) for batch in batches]
        else:
            rows = list(varlen_rows(chats, max_tokens, together=2))
            batches, counts = [PairBatch.of(*row) for row in rows], [len(row[-1].queries) // 2 for row in rows]
        lengths = iter([int(chat.supervised.sum()) for chat in chats])  # type: ignore[union-attr]
        pairs = iter([Pair(_key(pair), next(lengths), next(lengths)) for pair in examples])
        return [replace(batch, pairs=[next(pairs) for _ in range(n)]) for batch, n in zip(batches, counts, strict=True)]


class DPOModule(ChatModule):
    """Makes each chosen answer likelier than its rejected one, beyond what it was under the starting model."""

    stage = "dpo"
    extra_metrics = ("val_loss", "val_accuracy", "val_reward_accuracy", "val_reward_margin", "val_chosen_log_prob")
    shown_metrics = ChatModule.shown_metrics | {"val_accuracy": "chosen is likelier in {:.1%}"}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.reference = Reference()

    def default_callbacks(self) -> list[Callback]:
        """No faster kernels and no BF16 residual: the loss is a small difference from a reference without them."""
        return [Schedule(), HoldInductionHead()]

    def compute_loss(self, batch: PairBatch) -> Tensor:  # type: ignore[override]
        """The loss, summed over the pairs."""
        log_probs = self.token_log_probs(batch)
        return self._losses(batch, batch.sum_by_answer(log_probs))[0].sum() if batch.pairs else log_probs.sum()

    def _losses(self, batch: PairBatch, log_probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each pair: the loss, the margin of the rewards, and both log-probabilities per token."""
        known = torch.tensor([[*self.reference[key], *lengths] for key, *lengths in batch.pairs])
        known = known.pin_memory() if log_probs.is_cuda else known
        reference, lengths = known.to(self.device, non_blocking=log_probs.is_cuda).chunk(2, 1)
        chosen, rejected = (self.settings.dpo.beta * (log_probs - reference)).unbind(1)
        margins, per_token = chosen - rejected, log_probs / lengths
        return -F.logsigmoid(margins) - self.settings.dpo.sft_weight * per_token[:, 0], margins, per_token

    def score_batch(self, batch: PairBatch, hidden: Tensor) -> None:  # type: ignore[override]
        """Perplexity and bits per byte are those of the chosen answers."""
        targets = self.targets(batch)
        token_loss = token_losses(self.model, hidden[: len(targets)], targets)
        sides = [[True] * pair.chosen_tokens + [False] * pair.rejected_tokens for pair in batch.pairs]
        is_chosen = torch.tensor(list(chain.from_iterable(sides))).to(self.device)
        self.meter.add_losses(batch.source, token_loss * is_chosen, targets.where(is_chosen, IGNORE_INDEX))
        losses, margins, per_token = self._losses(batch, batch.sum_by_answer(-token_loss))
        self.meter.add_examples(
            batch.source,
            val_loss=losses,
            val_accuracy=per_token[:, 0] > per_token[:, 1],
            val_reward_accuracy=margins > 0,
            val_reward_margin=margins,
            val_chosen_log_prob=per_token[:, 0],
        )

    def on_fit_start(self) -> None:
        self._score_ahead()

    def on_train_batch_start(self, batch: MicroBatch, batch_idx: int) -> None:
        """A budget in time, or one that has grown, can reach further than was scored."""
        super().on_train_batch_start(batch, batch_idx)
        if any(_key(pair) not in self.reference for pair in self.datamodule.data.examples_of_step(self.global_step)):
            self._score_ahead()

    def on_validation_start(self) -> None:
        self._score(self._validation_groups())

    def _validation_groups(self) -> list[list[Example]]:
        return [some for source in self.datamodule.data.val for some in self.datamodule.validation_groups(source)]

    def _score_ahead(self) -> None:
        """Score the pairs that the budget is expected to reach, which is at most one epoch more."""
        data, step = self.datamodule.data, self.global_step
        last = max(data.planned_draws // self.options.batch_size, math.ceil(1.5 * (step + 1)))
        epoch_steps = math.ceil(
            max(len(part) / data.shares[name] for name, part in data.train.items()) / self.options.batch_size
        )
        steps = range(step, min(last, data.max_steps or last, step + epoch_steps + 1))
        self._score(chain(self._validation_groups(), map(data.examples_of_step, steps)))

    @torch.no_grad()
    def _score(self, groups: Iterable[list[Example]]) -> None:
        """Add the pairs that the reference has not scored. Every rank calls this alike, and does its share."""
        missing, seen, trainer = list[list[Example]](), set(self.reference), self.trainer
        for group in groups:
            missing += filter(None, [[pair for pair in group if _key(pair) not in seen]])
            seen.update(map(_key, group))
        if not missing:
            return
        model, own, scored = self._reference_model(), missing[trainer.global_rank :: trainer.world_size], Reference()
        with progress("scoring the pairs with the starting model") as update:
            for number, group in enumerate(own):
                scored |= self._log_probs(model, group)
                if trainer.is_global_zero:
                    update(number / len(own), f"{len(scored) * trainer.world_size:,} pairs")
        parts = from_all_ranks(scored, trainer.world_size)
        self.reference |= {key: value for part in parts for key, value in part.items()}

    def _log_probs(self, model: GPT, pairs: list[Example]) -> Reference:
        training, scored = model.training, Reference()
        model.eval()
        for collated in self.datamodule.collate(pairs, len(pairs)):
            batch: Any = collated.to(self.device)
            with self.eager(), self.precision.autocast():
                losses = token_losses(model, batch.hidden_states(model), batch.targets)
            both = batch.sum_by_answer(-losses[: batch.supervised]).tolist()
            scored |= {key: values for (key, *_), values in zip(batch.pairs, both, strict=True)}
        model.train(training)
        return scored

    def _reference_model(self) -> GPT:
        """Before the first step it is the model itself. Later it is opened again, for as long as the scoring takes."""
        if not (self.state.tokens or self.loaded_from):
            return self.model
        model = self.reopen_starting_model()
        known = [pair for pair in self._validation_groups()[0] if _key(pair) in self.reference][:2]
        for key, values in self._log_probs(model, known).items() if known else ():
            if not all(
                math.isclose(*both, rel_tol=SAME_MODEL, abs_tol=0.1)
                for both in zip(values, self.reference[key], strict=True)
            ):
                raise UserError("The model that DPO began from has changed. Put it back, or use --stage dpo --restart.")
        return model

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["reference"] = torch.tensor([*self.reference]), torch.tensor([*self.reference.values()])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.reference = dict(zip(*(part.tolist() for part in checkpoint["reference"]), strict=True))
