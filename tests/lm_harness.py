"""Running lm-evaluation-harness on local items."""

from pathlib import Path
from typing import Any

import lm_eval
import torch
from common import even_sample, read_lines, write_lines
from datasets import Dataset, DatasetDict
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._yaml_loader import load_yaml
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

MODEL = "HuggingFaceTB/SmolLM2-135M"
DEFINITIONS = {
    "blimp": "blimp/causative.yaml",  # All its paradigms share one definition.
    "lambada": "lambada/lambada_openai.yaml",
    "hellaswag": "hellaswag/hellaswag.yaml",
    "piqa": "piqa/piqa.yaml",
    "arc_easy": "arc/arc_easy.yaml",
}
METRICS = {"accuracy": "acc,none", "accuracy_norm": "acc_norm,none"}  # ours, and the harness's


def write_sample(folder: Path, count: int, out: Path) -> Path:
    """Write an even sample of a task's rows. PIQA's get their labels, which it keeps apart."""
    rows = [row for file in sorted(folder.glob("*.jsonl.gz")) for row in read_lines(file)]
    for labels in folder.glob("*-labels.lst"):
        rows = [row | {"label": int(label)} for row, label in zip(rows, labels.read_text().split(), strict=True)]
    return write_lines(out, even_sample(rows, count))


def their_model(name: str, batch_size: int) -> HFLM:
    """It gets the model's own `tokenizer.json`, since AutoTokenizer drops SmolLM2's splitting of digits."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return HFLM(model, tokenizer=PreTrainedTokenizerFast.from_pretrained(name), batch_size=batch_size)


def their_results(harness: HFLM, name: str, file: Path) -> Any:
    """Run the harness's own definition of a task, on `file` instead of the hub."""
    config = load_yaml(Path(lm_eval.__path__[0], "tasks", DEFINITIONS[name]), resolve_func=True)
    splits = DatasetDict(dict.fromkeys(("train", "validation", "test"), Dataset.from_list(read_lines(file))))
    task = ConfigurableTask(config=config | {"task": name, "custom_dataset": lambda **_: splits})
    return evaluate(harness, {name: task}, bootstrap_iters=0)
