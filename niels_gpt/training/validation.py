"""Adding up validation batches into metrics, for each source and overall."""

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from niels_gpt.data.stage_data import StageData
from niels_gpt.evaluation.loss import Means, loss_sums

Metrics = dict[str, float]
LOSS_SUMS = 4  # the length of what `loss_sums` returns


class ValidationMeter:
    """Holds a row for each source: the sums of the loss, a count of examples, and the sum of each extra metric."""

    def __init__(self, data: StageData, stop_id: int, extra_metrics: tuple[str, ...]) -> None:
        self.data, self.stop_id, self.extra_metrics = data, stop_id, extra_metrics
        self.sums = torch.zeros(len(data.val), LOSS_SUMS + 1 + len(extra_metrics), dtype=torch.float64)
        self.rows = dict(zip(data.val, self.sums, strict=True))
        self.other_metrics: Metrics = {}  # of anything but the stage's own sources

    def add_losses(self, source: str, token_losses: Tensor, targets: Tensor) -> None:
        self.rows[source][:LOSS_SUMS] += loss_sums(token_losses, targets, self.stop_id).cpu()

    def add_examples(self, source: str, **values: Tensor) -> None:
        """Each keyword is an extra metric, with one value for each example."""
        sums = torch.stack([values[name].sum().float() for name in self.extra_metrics])
        self.rows[source][LOSS_SUMS] += len(values[self.extra_metrics[0]])
        self.rows[source][LOSS_SUMS + 1 :] += sums.cpu()

    def compute(self, trainer: Trainer) -> tuple[Metrics, dict[str, Metrics]]:
        """The overall metrics, in which each source counts by its weight, and those of each source."""
        sums = self.sums
        if trainer.world_size > 1:
            sums = trainer.strategy.reduce(sums.to(trainer.strategy.root_device), reduce_op="sum").cpu()
        # With `limit_val_batches`, a source may not have had its turn.
        rows = {name: row for name, row in zip(self.data.val, sums, strict=True) if row[LOSS_SUMS - 1]}
        total_weight = sum(self.data.val_weights[name] for name in rows)
        weights = {name: self.data.val_weights[name] / total_weight for name in rows}
        means = {name: Means.of(row[:LOSS_SUMS], self.data.val[name]) for name, row in rows.items()}
        overall = Means.weighted(means, weights).metrics("val_")
        by_source = {name: means[name].metrics("val_") for name in sorted(rows)}
        for column, key in enumerate(self.extra_metrics, LOSS_SUMS + 1):
            for name, row in rows.items():
                by_source[name][key] = float(row[column] / row[LOSS_SUMS])
            overall[key] = sum(weights[name] * by_source[name][key] for name in rows)
        return overall | self.other_metrics, by_source
