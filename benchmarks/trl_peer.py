"""TRL's trainers on SmolLM2-135M-Instruct, on the CPU. `against_trl.py` runs each in a process of its own."""

import time
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import torch
from common import BASE
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.trainer.utils import disable_dropout_in_model

# Its defaults are for a GPU. Without recomputation, it is much faster.
AT_ITS_BEST: dict[str, Any] = {
    "output_dir": str(Path(gettempdir(), "trl")),
    "use_cpu": True,
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "num_train_epochs": 1,
}


def _model(dtype: torch.dtype = torch.float32, name: str = BASE) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    disable_dropout_in_model(model)  # as on our side. GPT-2's would slow it down
    return model


def _adapters(lora: bool) -> LoraConfig | None:
    return LoraConfig(r=32, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None


def _save(trainer: Any, lora: bool, out: Path) -> None:
    (trainer.model.float().merge_and_unload() if lora else trainer.model).save_pretrained(out)
    trainer.processing_class.save_pretrained(out)


class _ByTheClock(TrainerCallback):
    """A short warm-up, and then TRL's usual straight line down to zero, over so many seconds."""

    def __init__(self, seconds: float, lr: float) -> None:
        self.seconds, self.lr = seconds, lr

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:  # type: ignore[override]
        spent = (time.perf_counter() - self.started) / self.seconds
        for group in optimizer.param_groups:
            group["lr"] = self.lr * max(0, 1 - spent) * min(1, (state.global_step + 1) / 4)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= time.perf_counter() - self.started >= self.seconds


def sft_seconds(bf16: bool, rows: list[Any], at_once: int, per_step: int, name: str) -> tuple[float, int]:
    """Return the seconds of one epoch, and its supervised tokens."""
    sizes: Any = {"per_device_train_batch_size": at_once, "gradient_accumulation_steps": per_step // at_once}
    config = SFTConfig(**AT_ITS_BEST, bf16=bf16, **sizes, max_length=None, train_sampling_strategy="group_by_length")
    trainer: Any = SFTTrainer(_model(name=name), config, train_dataset=Dataset.from_list(rows))
    tokens = sum(int((trainer.data_collator([row])["labels"] != -100).sum()) for row in trainer.train_dataset)
    return trainer.train().metrics["train_runtime"], tokens


def grpo_trainer(bf16: bool, rows: list[Any], reward: Any, cap: int, lora: bool, prompts: int, at_once: int) -> Any:
    """A step samples 8 answers to each of so many `prompts` in one batch, and trains on `at_once` of them at a time."""
    sizes: Any = {"per_device_train_batch_size": at_once, "gradient_accumulation_steps": 8 * prompts // at_once}
    config = GRPOConfig(**AT_ITS_BEST, bf16=bf16, **sizes, num_generations=8, max_completion_length=cap)
    model = _model(torch.bfloat16 if lora and bf16 else torch.float32)
    return GRPOTrainer(model, reward, config, Dataset.from_list(rows), peft_config=_adapters(lora))


def grpo_for(seconds: float, lr: float, out: Path, *setup: Any) -> int:
    """Train by the clock, save the model, and return how many answers it has sampled."""
    trainer = grpo_trainer(*setup)
    trainer.args.num_train_epochs = 100
    trainer.add_callback(_ByTheClock(seconds, lr))
    trainer.train()
    _save(trainer, hasattr(trainer.model, "peft_config"), out)
    return trainer.state.global_step * trainer.args.generation_batch_size
