"""Writing `metrics.jsonl` and `samples.jsonl`."""

import json
import math
import operator
import os
from contextlib import suppress
from dataclasses import replace
from statistics import mean
from typing import Any, ClassVar

from pydantic import NonNegativeInt, TypeAdapter

from niels_gpt.common.clock import clock
from niels_gpt.common.console import log
from niels_gpt.common.memory import peak_memory_bytes
from niels_gpt.common.storage import sync
from niels_gpt.config.sampling import default_sampling
from niels_gpt.config.settings import ChatSettings
from niels_gpt.config.stages import STAGES
from niels_gpt.evaluation.questions import Question, cached_questions
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.generation import generate_ids
from niels_gpt.runtime.request import Request
from niels_gpt.training.batch import MicroBatch
from niels_gpt.training.callbacks.base import StepCallback
from niels_gpt.training.callbacks.schedule import Schedule
from niels_gpt.training.lora import split_weight
from niels_gpt.training.measure import flops_per_token, peak_flops
from niels_gpt.training.own_layers import counted_block_flops, is_changed

LOGGED_BY_THE_MODULE = ("step", "train_loss", "lr", "grad_norm")


class JsonlLogger(StepCallback):
    """Appends JSON Lines to a log, which a resume cuts back to its checkpoint. CSVLogger would delete it."""

    name: ClassVar[str]  # of the file in a `StageFolder`
    size = 0

    def on_fit_start(self, *_: Any) -> None:
        self.path = getattr(self.claim_folder(), self.name)
        if self.path.exists() and not self.path.is_file():
            raise UserError(f"{self.path} is a folder, a pipe or a device, where a log belongs. Remove it.")
        if self.trainer.is_global_zero:
            with self.path.open("a+b") as file:
                file.seek(0)
                self.size = file.truncate(file.read(min(self.size, self.path.stat().st_size)).rfind(b"\n") + 1)

    def append(self, entry: dict[str, Any]) -> None:
        entry = entry | {
            key: None for key, value in entry.items() if isinstance(value, float) and not math.isfinite(value)
        }
        try:
            with self.path.open("ab") as file:
                file.write(json.dumps(entry).encode() + b"\n")
        except OSError as error:
            with suppress(OSError):
                os.truncate(self.path, self.size)  # a full disk takes part of a line
            error.filename = str(self.path)
            raise
        self.size = self.path.stat().st_size

    def state_dict(self) -> dict[str, Any]:
        if self.size:  # so that a checkpoint never counts on lines that a power cut would lose
            sync(self.path)
        return {f"{self.name}_size": self.size}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.size = TypeAdapter(NonNegativeInt).validate_python(state_dict[f"{self.name}_size"])


class MetricsWriter(JsonlLogger):
    """Writes a line for each `log_every` steps and each validation."""

    name = "metrics"

    def __init__(self) -> None:
        self._line: dict[str, Any] = {}  # it waits for the validation that may follow its step
        self._step_started: float | None = None  # None while validating or saving, which is no step's time
        self._flops = 0  # of the steps so far, on all ranks
        self._added_flops = 0  # of a token, in a changed model

    def on_fit_start(self, *_: Any) -> None:
        self._measured, self._peak = self._totals(), peak_flops(self.module.precision) * self.trainer.world_size
        if is_changed(model := self.module.model):
            with self.module.eager():
                counted = counted_block_flops(model, self.module.precision)
            self._added_flops = 3 * counted - flops_per_token(model.config, 0, 0)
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
        head_rows = round(mean(batch.negatives.row_counts)) if batch.negatives else model.config.vocab_size
        head = (6 if split_weight(model.lm_head)[0].requires_grad else 4) * model.config.d_model * head_rows
        blocks = flops_per_token(model.config, 0, step.mean_length, frozen=bool(self.module.options.lora_rank))
        return (step.tokens - step.shared) * (blocks + self._added_flops) + step.supervised * head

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


class SampleWriter(JsonlLogger):
    """After each validation, a sample for each of `sample_prompts`, drawn as `niels-gpt generate` draws it."""

    name = "samples"

    def on_validation_end(self, *_: Any) -> None:
        module, step = self.module, self.trainer.global_step
        if not (self.trainer.is_global_zero and self.trainer.state.fn == "fit" and module.val_metrics):
            return
        is_text = STAGES[module.stage].content == "text"
        sampling = default_sampling(module.datamodule.tokenizer.chat_format, module.remembered_task(), is_text)
        for number, (ids, prompt, *_rest) in enumerate(self._questions()):
            if (cap := min(module.options.sample_tokens, module.model.config.max_seq_len - len(ids))) < 1:
                continue
            # A prompt keeps its seed, so that its samples differ only by what the model has learned.
            request = Request(ids, cap, module.stop_id, replace(sampling, seed=number))
            with module.eager():
                (answer,) = generate_ids(module.model, [request], module.precision.profile)
            text = module.datamodule.tokenizer.decode(answer)
            self.append({"step": step, "prompt": prompt, "text": text, "sampled": sampling.is_random})
            if number == 0 and step:
                log(f"  {prompt[:100]!r} -> {text[:100]!r}")

    def _questions(self) -> list[Question]:
        """A user's own chats are tried with held-out ones of theirs, unless they name prompts."""
        data, prompts = self.module.datamodule, self.module.options.sample_prompts
        own = {name: part for name, part in data.data.val.items() if data.data.listed[name].path}
        if own and isinstance(self.module.options, ChatSettings) and prompts == ChatSettings().sample_prompts:
            return cached_questions(own, data.tokenizer, len(prompts))
        return [Question(self.module.prompt_ids(prompt), prompt) for prompt in prompts]
