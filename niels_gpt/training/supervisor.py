"""The callback that runs a stage: after each step it logs, evaluates, saves and stops, in that order.

Lightning's own callbacks count batches and epochs, not a budget in time, and leave the order among them open.
"""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from niels_gpt.console import format_duration, say
from niels_gpt.data.packing import Batch
from niels_gpt.provenance import Stage
from niels_gpt.runtime.errors import UserError
from niels_gpt.storage import write_json
from niels_gpt.training.data_modules import PretrainDataModule
from niels_gpt.training.journal import Journal
from niels_gpt.training.machine import peak_memory_bytes
from niels_gpt.training.modules import PretrainModule
from niels_gpt.training.plan import StagePlan
from niels_gpt.training.validation import validate

EVALUATIONS = 10  # over the budget at most, unless `eval_every` is set
MIN_STEPS_BETWEEN_EVALUATIONS = 25
MAX_SKIPPED_IN_A_ROW = 30  # an FP16 scaler needs fewer to find its scale


@dataclass
class Tally:
    """What a checkpoint remembers of the stage so far."""

    tokens: int = 0
    padding: int = 0
    skipped_steps: int = 0
    train_seconds: float = 0.0  # in steps alone
    seconds: float = 0.0
    preparing_seconds: float = 0.0
    warmup_start: int = 0
    evaluated_step: int = 0
    evaluated_progress: float = 0.0
    initial_val_loss: float | None = None
    best: dict[str, Any] = field(default_factory=dict)
    metrics_size: int = 0
    samples_size: int = 0
    summary: dict[str, Any] | None = None  # once the stage has finished


class Supervisor(Callback):
    def __init__(
        self,
        plan: StagePlan,
        module: PretrainModule,
        data_module: PretrainDataModule,
        show_progress: Callable[[float, str], None],
        stop_requested: Callable[[], bool],
    ) -> None:
        self.plan, self.options, self.module, self.data_module = plan, plan.options, module, data_module
        self.budget = module.schedule.budget
        self.show_progress, self.stop_requested = show_progress, stop_requested
        self.tally = Tally()
        self.figures: dict[str, Any] = {}  # of the weights as they are now, if they were just evaluated
        self.skipped_in_a_row = 0

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.tally = Tally(**checkpoint["tally"])
        self.budget.started -= self.tally.seconds
        if self.tally.summary:
            self.tally.summary, self.tally.warmup_start = None, checkpoint["global_step"]
        self.module.schedule.warmup_start = self.tally.warmup_start

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder, tally, step = self.plan.folder, self.tally, trainer.global_step
        self.resolved = self.plan.resolved_settings()
        write_json(folder.resolved_settings, self.resolved)
        folder.summary.unlink(missing_ok=True)
        self.metrics = Journal(folder.metrics, tally.metrics_size)
        self.samples = Journal(folder.samples, tally.samples_size)
        if step == 0 and (self.plan.start.trained or self.budget.seconds):  # for a baseline, or to learn what one costs
            self._evaluate(step)
            tally.initial_val_loss = self.figures["val_loss"]
            self.metrics.append({"step": 0, "tokens": 0, "seconds": self.budget.elapsed(), **self.figures})
        self.budget.preparing = tally.preparing_seconds = (
            tally.preparing_seconds + self.budget.elapsed() - tally.seconds
        )
        progress = self.budget.progress(step)
        tally.evaluated_progress = min(tally.evaluated_progress, progress)  # the budget may have grown
        self.saved_at = self.step_started = time.monotonic()
        if progress == 1 and step == 0:
            say("The time ran out before training could begin, so it takes a single step. Give a larger --time.")
        elif progress == 1:
            self._conclude_step(trainer, {}, progress)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        tally, step, self.figures = self.tally, trainer.global_step, {}
        seconds = time.monotonic() - self.step_started
        tally.tokens += batch.tokens
        tally.padding += batch.inputs.numel() - batch.tokens
        tally.train_seconds += seconds
        skipped = not math.isfinite(outputs["grad_norm"])
        tally.skipped_steps += skipped
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        if self.skipped_in_a_row == MAX_SKIPPED_IN_A_ROW:
            raise self._diverged(step, f"{MAX_SKIPPED_IN_A_ROW} gradients in a row were not finite")

        loss, speed, progress = float(outputs["loss"]), tally.tokens / tally.train_seconds, self.budget.progress(step)
        left = format_duration(self.budget.seconds_left(step))
        self.show_progress(progress, f"step {step:,}, loss {loss:.3f}, {speed:,.0f} tokens/s, {left} left")
        measured = {"train_loss": loss, "lr": outputs["lr"], "grad_norm": outputs["grad_norm"]}
        self._conclude_step(trainer, measured | {"tokens_per_second": batch.tokens / seconds}, progress)
        self.step_started = time.monotonic()

    def _conclude_step(self, trainer: Trainer, measured: dict[str, float], progress: float) -> None:
        tally, step, options = self.tally, trainer.global_step, self.options
        finished = progress == 1
        if finished or self._evaluation_is_due(step, progress):
            tally.evaluated_step, tally.evaluated_progress = step, progress
            self._evaluate(step)
        if self.figures or step % options.log_every == 0 or step == 1:
            line = {"step": step, "tokens": tally.tokens, "seconds": self.budget.elapsed()}
            memory = {"peak_memory_bytes": peak_memory_bytes(self.plan.policy.device)}
            self.metrics.append(line | measured | memory | self.figures)

        stopping = finished or self.stop_requested()
        due = options.checkpoint_every and step % options.checkpoint_every == 0
        if stopping or due or self.figures or time.monotonic() - self.saved_at >= options.checkpoint_time:
            self._save(trainer, finished)
        trainer.should_stop = stopping

    def _evaluation_is_due(self, step: int, progress: float) -> bool:
        if self.options.eval_every:
            return step % self.options.eval_every == 0
        crossed = int(progress * EVALUATIONS) > int(self.tally.evaluated_progress * EVALUATIONS)
        return crossed and step - self.tally.evaluated_step >= MIN_STEPS_BETWEEN_EVALUATIONS

    def _evaluate(self, step: int) -> None:
        started = time.monotonic()
        self.module.eval()
        self.figures = figures = validate(self.module, self.data_module)
        if not math.isfinite(figures["val_loss"]):
            raise self._diverged(step, "the validation loss is not finite")
        by_source = ", ".join(f"{name} {source['val_loss']:.3f}" for name, source in figures["val_sources"].items())
        say(
            f"{self.plan.name} step {step:,}: validation loss {figures['val_loss']:.3f}"
            + (f" ({by_source})" if len(figures["val_sources"]) > 1 else "")
            + f", perplexity {figures['val_perplexity']:,.1f}, {figures['val_bits_per_byte']:.3f} bits per byte"
        )
        for number, prompt in enumerate(self.options.sample_prompts):
            if (text := self.module.sample(prompt, self.options.sample_tokens)) is not None:
                self.samples.append({"step": step, "prompt": prompt, "text": text})
                if number == 0 and step:
                    say(f"  {prompt!r} -> {text[:100]!r}")
        self.module.train()
        self.budget.reserve = time.monotonic() - started

    def _save(self, trainer: Trainer, finished: bool) -> None:
        """`last.ckpt` comes after `best.ckpt` and the logs, so that a resume can redo whatever it lacks."""
        tally, folder, started = self.tally, self.plan.folder, time.monotonic()
        tally.seconds, tally.metrics_size, tally.samples_size = (
            self.budget.elapsed(),
            self.metrics.size,
            self.samples.size,
        )
        if self.figures and self.figures["val_loss"] < tally.best.get("val_loss", math.inf):
            tally.best = {"step": trainer.global_step, **self.figures}
            self._write_checkpoint(trainer, folder.best, weights_only=True)
        if finished:
            tally.summary = self._summary(trainer.global_step)
        self._write_checkpoint(trainer, folder.last, weights_only=False)
        self.saved_at = time.monotonic()
        if self.figures:
            self.budget.reserve += self.saved_at - started

    def _write_checkpoint(self, trainer: Trainer, path: Path, *, weights_only: bool) -> None:
        figures: Any = {"steps": trainer.global_step, "tokens": self.tally.tokens, **self.figures}
        figures.pop("val_sources", None)  # their names come from local files
        data = self.plan.data
        stage = Stage(
            stage=data.stage, seq_len=data.seq_len, figures=figures, held_out=data.held_out, sources=data.credits()
        )
        saved = replace(self.plan.start, stages=[*self.plan.start.stages, stage])
        self.module.checkpoint_entries = saved.checkpoint_entries() | {
            "settings": self.resolved,
            "tally": asdict(self.tally),
        }
        trainer.save_checkpoint(path, weights_only=weights_only)

    def _summary(self, step: int) -> dict[str, Any]:
        tally = self.tally
        return {
            "stage": self.plan.name,
            "steps": step,
            "epochs": step * self.options.batch_size / sum(map(len, self.plan.data.train.values())),
            "tokens": tally.tokens,
            "train_seconds": tally.train_seconds,
            "seconds": tally.seconds,
            "tokens_per_second": tally.tokens / tally.train_seconds,
            **self.figures,
            "val_held_out": self.plan.data.held_out,
            "initial_val_loss": tally.initial_val_loss,
            "best": tally.best,
            "mix": self.plan.data.usage(step * self.options.batch_size),
            "padding_fraction": tally.padding / (tally.tokens + tally.padding),
            "skipped_steps": tally.skipped_steps,
        }

    def _diverged(self, step: int, sign: str) -> UserError:
        return UserError(
            f"Training diverged at step {step}: {sign}. The checkpoints were left as they were. "
            f"Lower {self.plan.name}.lr (now {self.plan.recipe.lr:g}), or use precision=fp32."
        )
