"""Timing the steps, and writing `metrics.jsonl`."""

import operator
from typing import Any

from niels_gpt.common.clock import clock
from niels_gpt.common.memory import peak_memory_bytes
from niels_gpt.training.batch import MicroBatch
from niels_gpt.training.callbacks.jsonl_logger import JsonlLogger
from niels_gpt.training.callbacks.schedule import Schedule
from niels_gpt.training.flops import flops_per_token, peak_flops
from niels_gpt.training.frozen import split_weight

LOGGED_BY_THE_MODULE = ("step", "train_loss", "lr", "grad_norm")


class MetricsWriter(JsonlLogger):
    """Writes a line for each `log_every` steps and each validation."""

    name = "metrics"

    def __init__(self) -> None:
        self._line: dict[str, Any] = {}  # it waits for the validation that may follow its step
        self._step_started: float | None = None  # None while validating or saving, which is no step's time
        self._flops = 0  # of the steps so far, on all ranks

    def on_fit_start(self, *_: Any) -> None:
        self._measured, self._peak = self._totals(), peak_flops(self.module.precision) * self.trainer.world_size
        super().on_fit_start()

    def on_train_batch_start(self, *_: Any) -> None:
        self._flush()
        if self._step_started is None:
            self._step_started = clock.now()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: MicroBatch, *_: Any) -> None:
        if not self.module.step_metrics:
            return
        self._flops += self._step_flops(batch)
        if self.step_is_logged:
            self._measure()
            self._line = self._step_line()
        else:
            self._count_seconds()

    def on_validation_start(self, *_: Any) -> None:
        if self._step_started is not None and self.module.step_metrics:
            self._measure()

    def on_validation_end(self, *_: Any) -> None:
        if self.module.val_metrics and self.trainer.state.fn == "fit":
            self._line = self._step_line() | self.module.val_metrics
        self._step_started = None

    def on_train_end(self, *_: Any) -> None:
        self._flush()
        self._step_started = None

    def state_dict(self) -> dict[str, Any]:
        self._flush()
        self._step_started = None
        return super().state_dict()

    def _step_flops(self, batch: MicroBatch) -> int:
        """The FLOPs of the batch's whole step, without padding, Muon and what is computed twice."""
        model, step = self.module.model, batch.step
        head_rows = len(batch.negatives.ids) if batch.negatives else model.config.vocab_size
        head = (6 if split_weight(model.lm_head)[0].requires_grad else 4) * model.config.d_model * head_rows
        blocks = flops_per_token(model.config, 0, step.mean_length, frozen=bool(self.module.options.lora_rank))
        return (step.tokens - step.shared) * blocks + step.supervised * head

    def _totals(self) -> tuple[float, ...]:
        return self.module.state.tokens, self._flops, self.module.state.train_seconds

    def _count_seconds(self) -> None:
        now = clock.now()
        self.module.state.train_seconds += max(now - (now if self._step_started is None else self._step_started), 1e-9)
        self._step_started = now

    def _measure(self) -> None:
        """Note the speed since the last line. Reading the loss comes first, as the clock runs ahead of a GPU."""
        metrics = self.module.step_metrics
        metrics["train_loss"] = float(metrics["train_loss"])
        self._count_seconds()
        earlier, self._measured = self._measured, self._totals()
        tokens, flops, seconds = map(operator.sub, self._measured, earlier)
        if tokens:
            metrics |= {"tokens_per_second": tokens / seconds, "share_of_peak": flops / seconds / self._peak}

    def _step_line(self) -> dict[str, Any]:
        tokens, seconds = self.module.state.tokens, self.sibling(Schedule).elapsed()
        line = {"step": self.trainer.global_step, "tokens": tokens, "seconds": seconds}
        memory = {"peak_memory_bytes": peak_memory_bytes(self.module.device)} if self.trainer.global_step else {}
        return line | {name: float(value) for name, value in self.module.step_metrics.items()} | memory

    def _flush(self) -> None:
        line, self._line = self._line, {}
        if not (line and self.trainer.is_global_zero):
            return
        self.append(line)
        # Lightning passes on what the module logs, but not from the validation before the first step.
        others = {key: line[key] for key in line.keys() - LOGGED_BY_THE_MODULE if isinstance(line[key], int | float)}
        for logger in self.trainer.loggers:
            logger.log_metrics(
                {k: v for k, v in others.items() if not (line["step"] and k.startswith("val_"))}, line["step"]
            )
