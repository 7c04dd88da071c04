"""Task scores and the time that they take, beside lm-evaluation-harness on the same local items.

    python benchmarks/against_harness.py FOLDER [--model M] [--items 48] [--batch-sizes 16 32 64] [--tasks NAME...]

FOLDER holds a folder for each task, with gzipped JSON Lines. The model is a Transformers folder or a hub id. Both
programs run in FP32 in this process, and each loads the model and reads the items on the clock. Ours runs before and
after the harness, and the slower time counts. Keep the machine idle.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import lm_eval
import torch
from common import even_sample, read_lines, timed, write_lines
from datasets import Dataset, DatasetDict
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._yaml_loader import load_yaml
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from niels_gpt import api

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


def our_scores(model: str, name: str, file: Path) -> dict[str, float]:
    return api.evaluate(model=model, task=f"{name}={file}", device="cpu")["tasks"][name]


def their_scores(model: str, name: str, file: Path, batch_size: int) -> dict[str, float]:
    return their_results(their_model(model, batch_size), name, file)["results"][name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--items", type=int, default=48)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 32, 64], help="of the harness")
    parser.add_argument("--tasks", nargs="+", choices=DEFINITIONS, default=["hellaswag", "arc_easy"])
    args = parser.parse_args()
    print("| Task | Accuracy: ours, harness | Ours, s | Harness at each batch size, s | Speed ratio to its best |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.tasks:
            file = write_sample(args.folder / name, 2, Path(scratch, "items.jsonl"))
            ours, theirs = partial(our_scores, args.model, name, file), partial(their_scores, args.model, name, file)
            ours(), theirs(2)  # Both warm up on two items.
            write_sample(args.folder / name, args.items, file)
            first, scores = timed(ours)
            times, results = zip(*(timed(theirs, size) for size in args.batch_sizes), strict=True)
            seconds = max(first, timed(ours)[0])
            right = "; ".join(
                f"{scores[key]:.1%}, {results[0][its]:.1%}" for key, its in METRICS.items() if its in results[0]
            )
            listed = ", ".join(f"{value:.1f}" for value in times)
            print(f"| `{name}` | {right} | {seconds:.1f} | {listed} | {min(times) / seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
