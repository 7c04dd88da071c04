"""What each choice of `--config auto` is worth: the loss after equal time in steps, when it alone is taken back.

    python benchmarks/ablations.py BOOKS [speeds | losses]

`speeds` times each variant, and needs an idle machine. `losses` trains each for the steps that fit in --time, so that a
machine whose speed drifts adds no noise. Every twentieth book is set aside, and the middle of each of those is scored.
"""

import argparse
import contextlib
import io
import itertools
import json
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from racing.processes import sets
from racing.results import Results
from racing.texts import read_books
from reference import write_excerpts

from niels_gpt import evaluate, fit
from niels_gpt.config.files import read_config
from niels_gpt.config.validation import validated
from niels_gpt.runtime.errors import read_json_object

TIMED_STEPS, ROUNDS = 16, 4


def variants(plan: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        "the plan": {},
        "a random start": {"pretrain.start_from_counts": "false", "pretrain.lr": "null"},
        "the whole softmax": {"pretrain.sampled_softmax": "null"},
        "whole windows": {"pretrain.short_context": "null"},
        "a vocabulary of 4,096": {"tokenizer.vocab_size": 4096},
        "AdamW for Muon": {"pretrain.optimizer": "adamw", "pretrain.lr": "null"},
        "four times the batch": {"pretrain.batch_size": 4 * plan["pretrain"]["batch_size"]},
        "half the rates": {"pretrain.lr": plan["pretrain"]["lr"] / 2},
        "no weight decay": {"pretrain.weight_decay": 0},
        "a rate that holds for 70% of the run": {"pretrain.decay_fraction": 0.3},
        "twice the layers": {"model.n_layers": 2 * plan["model"]["n_layers"]},
    }


def output_of(command: Callable[[list[str]], int], *args: str) -> str:
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(err := io.StringIO()):
        code = command(list(args))
    if code:
        raise SystemExit(err.getvalue())
    return out.getvalue()


class Ablations:
    def __init__(self, books: Path, work: Path, seconds: float) -> None:
        self.work, self.seconds, self.config = work, seconds, work / "plan.yaml"
        self.results = Results(work / "results.json")
        if not self.config.exists():
            self._plan(read_books(books))
        self.variants = variants(validated(read_config(str(self.config))).model_dump())

    def _plan(self, books: list[str]) -> None:
        for name in ("train", "tuning"):
            (self.work / name).mkdir(parents=True, exist_ok=True)
        write_excerpts(books[::20], self.work / "tuning")
        for number, book in enumerate(books):
            if number % 20:
                (self.work / f"train/{number}.txt").write_bytes(book.encode())
        flags = ["--config=auto", f"--time={self.seconds}s", f"--text={self.work / 'train'}", "--set=device=cpu"]
        self.config.write_text(output_of(fit.main, *flags, "--stage=pretrain", f"--run-dir={self.work}", "--dry-run"))

    def _fit(self, changes: dict[str, Any], steps: int) -> Path:
        run, data = self.work / "run", self.work / f"data-{changes.get('tokenizer.vocab_size', 'planned')}"
        shutil.rmtree(run, ignore_errors=True)
        flags = [f"--config={self.config}", f"--run-dir={run}", f"--data-dir={data}", f"--steps={steps}"]
        output_of(fit.main, "--stage=pretrain", *flags, *sets(changes | {"pretrain.eval_every": steps}))
        return run

    def _step_seconds(self, changes: dict[str, Any]) -> float:
        return (
            read_json_object(self._fit(changes, TIMED_STEPS) / "pretrain/summary.json")["train_seconds"] / TIMED_STEPS
        )

    def _bits_per_byte(self, changes: dict[str, Any], steps: int) -> float:
        flags = [f"--model={self._fit(changes, steps)}", f"--text={self.work / 'tuning'}", "--json"]
        return json.loads(output_of(evaluate.main, *flags))["text"]["bits_per_byte"]

    def speeds(self) -> dict[str, float]:
        """In turns, so that a slow minute falls on all of them."""
        times: dict[str, list[float]] = {name: [] for name in self.variants}
        for turn, (name, changes) in itertools.product(range(ROUNDS), self.variants.items()):
            times[name].append(self.results.once("speeds", f"{name} {turn}", self._step_seconds, changes))
        return {name: statistics.median(each) for name, each in times.items()}

    def print_losses(self, seeds: int) -> None:
        rows, planned = ["| With | Steps | Bits per byte, by seed | Against the plan |", "| --- " * 4 + "|"], 0.0
        for name, step_seconds in self.speeds().items():
            steps, changes = round(self.seconds / step_seconds), self.variants[name]
            losses = [
                self.results.once("losses", f"{name} {seed}", self._bits_per_byte, changes | {"seed": seed}, steps)
                for seed in range(seeds)
            ]
            planned = planned or statistics.mean(losses)
            each = ", ".join(f"{loss:.3f}" for loss in losses)
            rows.append(f"| {name} | {steps:,} | {each} | {statistics.mean(losses) / planned - 1:+.1%} |")
        print("\n".join(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("books", type=Path)
    parser.add_argument("part", nargs="?", choices=["speeds", "losses"], default="losses", help="losses does both")
    parser.add_argument("--work", type=Path, default=Path("runs/ablations"), help="keeps the results as they come")
    parser.add_argument("--time", type=float, default=30, help="in seconds")
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    ablations = Ablations(args.books, args.work.absolute() / f"{args.time:g}s", args.time)
    if args.part == "speeds":
        ablations.speeds()
    else:
        ablations.print_losses(args.seeds)


if __name__ == "__main__":
    main()
