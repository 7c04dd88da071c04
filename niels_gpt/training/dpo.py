"""Direct preference optimisation (Rafailov et al., 2023), with the starting model as the reference."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from niels_gpt.common.console import progress
from niels_gpt.data.examples import Example, halves
from niels_gpt.data.packing import BUCKET_WIDTH_STEP, IGNORE_INDEX, bucket
from niels_gpt.evaluation.log_probs import token_losses
from niels_gpt.evaluation.metrics import loss_sums
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT
from niels_gpt.training.batches import MicroBatch
from niels_gpt.training.data_modules import StageDataModule
from niels_gpt.training.sft import ChatModule
from niels_gpt.training.start import seed_stop_row, starting_point
from niels_gpt.training.unpadded import unpadded_rows

SAME_MODEL = 0.02  # the most by which a reference's log-probability may move, as a share, when it is opened again

Reference = dict[int, list[float]]  # the log-probabilities of both answers, by the pair's hash


def _key(pair: Example) -> int:
    return int.from_bytes(hashlib.blake2b(pair.ids.tobytes(), digest_size=7).digest())


class DPODataModule(StageDataModule):
    """Preference pairs. A prompt is computed once, and both answers attend to it."""

    stage, counts_examples = "dpo", True

    def laid_out(self, examples: list[Example], room: int, count: int) -> list[MicroBatch]:
        chats, size = [half for pair in examples for half in halves(pair)], max(1, math.ceil(len(examples) / count))
        longest = max((len(pair.ids) for pair in examples), default=1)
        if self.needs_padding:
            size = max(size, room // longest)
            batches = [_one_to_a_row(chats[at : at + 2 * size]) for at in range(0, len(chats), 2 * size)]
            sizes = [len(batch.inputs) for batch in batches]
        else:
            rows = list(unpadded_rows(chats, max(room, size * longest), together=2))
            batches, sizes = [MicroBatch.of(*row) for row in rows], [len(row[-1].queries) // 2 for row in rows]
        answers = iter([int(chat.supervised.sum()) for chat in chats])  # type: ignore[union-attr]
        pairs = iter([(_key(pair), next(answers), next(answers)) for pair in examples])
        return [replace(batch, pairs=[next(pairs) for _ in range(n)]) for batch, n in zip(batches, sizes, strict=True)]


def _one_to_a_row(chats: list[Example]) -> MicroBatch:
    rows = list(unpadded_rows(chats, 0, together=2))
    width = BUCKET_WIDTH_STEP * bucket(math.ceil(max(row[0].numel() for row in rows) / BUCKET_WIDTH_STEP))
    inputs, targets, positions = (
        torch.cat([F.pad(row[at], (0, width - row[0].numel()), value=padding) for row in rows])  # type: ignore[arg-type]
        for at, padding in enumerate((0, IGNORE_INDEX, 0))
    )
    mask = torch.stack([row[3].as_mask(width) for row in rows])
    return replace(MicroBatch.of(inputs, targets, positions, bucketed=True), mask=mask)


def _by_answer(batch: MicroBatch, values: Tensor) -> Tensor:
    """(pairs, 2): the sums of a value for each supervised token."""
    return torch.stack([part.sum() for part in values.split([n for _, *both in batch.pairs for n in both])]).view(-1, 2)


class DPOModule(ChatModule):
    """Makes each chosen answer likelier than its rejected one, beyond what it was under the starting model."""

    stage = "dpo"
    further_metrics = ("val_loss", "val_accuracy", "val_reward_accuracy", "val_reward_margin", "val_chosen_log_prob")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.reference = Reference()

    @property
    def rounds_exactly(self) -> bool:
        return True  # the reference is scored as in validation, and the loss is a small difference from it

    def compute_loss(self, batch: MicroBatch) -> Tensor:
        """Summed over the pairs."""
        log_probs = self.token_log_probs(batch)
        return self._losses(batch, _by_answer(batch, log_probs))[0].sum() if batch.pairs else log_probs.sum()

    def _losses(self, batch: MicroBatch, log_probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of each pair: the loss, the margin of the rewards, and both log-probabilities per token."""
        known = torch.tensor([[*self.reference[key], *lengths] for key, *lengths in batch.pairs])
        reference, lengths = (
            (known.pin_memory() if log_probs.is_cuda else known)
            .to(self.device, non_blocking=log_probs.is_cuda)
            .chunk(2, 1)
        )
        chosen, rejected = (self.settings.dpo.beta * (log_probs - reference)).unbind(1)
        per_token = log_probs / lengths
        return (
            -F.logsigmoid(chosen - rejected) - self.settings.dpo.sft_weight * per_token[:, 0],
            chosen - rejected,
            per_token,
        )

    def validation_sums(self, batch: MicroBatch, hidden: Tensor) -> Tensor:
        targets = self.targets(batch)
        token_loss = token_losses(hidden[: len(targets)], self.model.lm_head.weight, targets)
        losses, margins, per_token = self._losses(batch, _by_answer(batch, -token_loss))
        sides = [
            side
            for _, *lengths in batch.pairs
            for side, n in zip((True, False), lengths, strict=True)
            for _ in range(n)
        ]
        chosen = torch.tensor(sides).to(self.device)
        further = (
            torch.ones_like(losses),
            losses,
            per_token[:, 0] > per_token[:, 1],
            margins > 0,
            margins,
            per_token[:, 0],
        )
        of_chosen = loss_sums(token_loss * chosen, targets.where(chosen, IGNORE_INDEX), self.stop_id)
        return torch.cat((of_chosen, torch.stack([values.sum().float() for values in further])))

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
        data, step = self.datamodule.data, self.global_step
        last = max(data.planned_draws // self.options.batch_size, math.ceil(1.5 * (step + 1)))
        once_round = math.ceil(
            max(len(part) / data.shares[name] for name, part in data.train.items()) / self.options.batch_size
        )
        steps = range(step, min(last, data.max_steps or last, step + once_round + 1))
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
        parts = [scored] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(parts, scored)
        self.reference |= {key: value for part in parts for key, value in part.items()}

    def _log_probs(self, model: GPT, pairs: list[Example]) -> Reference:
        data, training, scored = self.datamodule, model.training, Reference()
        model.eval()
        for batch in data.laid_out(pairs, data.micro_batch_size * data.data.seq_len, len(pairs)):
            batch = batch.to(self.device)
            with self.uncompiled(), self.precision.autocast():
                losses = token_losses(batch.hidden_states(model), model.lm_head.weight, batch.targets)
            both = _by_answer(batch, -losses[: batch.supervised]).tolist()
            scored |= {key: values for (key, *_), values in zip(batch.pairs, both, strict=True)}
        model.train(training)
        return scored

    def _reference_model(self) -> GPT:
        """Before the first step it is the model itself. Later it is opened again, for as long as the scoring takes."""
        if not (self.state.tokens or self.loaded_from):
            return self.model
        start = starting_point(self.settings, self.stage)[0]
        assert start
        seed_stop_row(start)
        model = start.model.to(self.device)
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
