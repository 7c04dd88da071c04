"""What `--time` buys: how much of it goes into steps, and what it costs to end a longer plan with `--finish`.

    python benchmarks/time_budget.py BOOKS cold --time 60s
    python benchmarks/time_budget.py BOOKS finish score --time 8m

BOOKS has the folders `train` and `heldout`. Every run is `fit --config auto --stage pretrain` in an empty folder, and
its clock covers the whole process. `cold` is a plain run of --time. `finish` adds a run that is planned for four times
as long, and is asked to finish so that it ends after about --time, with its decay. `score` compares the two on
`heldout`, and is the only part that needs no idle machine. Results are kept in --work, and nothing is run twice.
"""

import argparse
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from common import duration, read_json, run_command, start_command
from racing.results import Results

from niels_gpt import api

LONGER = 4
ASK_AT = 0.82  # of --time. The rest is for the decay, the last validation and the report.


def train(books: Path, run: Path, budget: float, ask_after: float | None = None) -> dict[str, Any]:
    shutil.rmtree(run, ignore_errors=True)  # A run that was cut short would resume.
    flags = "--config=auto", "--stage=pretrain", f"--time={budget}s", f"--text={books / 'train'}", f"--run-dir={run}"
    started = time.monotonic()
    process = start_command("fit", *flags, stdout=sys.stderr)
    with suppress(subprocess.TimeoutExpired):
        process.wait(ask_after)
    if process.returncode is None:
        run_command("fit", *flags, "--finish")
    if process.wait():
        sys.exit("fit failed")
    seconds, summary = time.monotonic() - started, read_json(run / "pretrain/summary.json")
    model = read_json(run / "pretrain/resolved_settings.json")["model"]
    return {
        "seconds": round(seconds, 1),
        "share_in_steps": round(summary["train_seconds"] / seconds, 3),
        "shape": f"{model['n_layers']} x {model['d_model']}",
        **{key: summary[key] for key in ("steps", "tokens")},
    }


def score(books: Path, run: Path) -> float:
    return api.evaluate(model=run, text=books / "heldout")["text"]["bits_per_byte"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("books", type=Path)
    parser.add_argument("parts", nargs="+", choices=["cold", "finish", "score"])
    parser.add_argument("--time", type=duration, default=480, help="what each run takes (default: 8m)")
    parser.add_argument("--work", type=Path, default=Path("runs/time-budget"), help="for results.json and the runs")
    args = parser.parse_args()
    results = Results(args.work / "results.json")
    planned, finished = f"planned-{args.time:g}s", f"finished-{args.time:g}s"

    budgets: dict[str, tuple[float, float | None]] = {planned: (args.time, None)}
    if args.parts != ["cold"]:
        budgets[finished] = LONGER * args.time, ASK_AT * args.time
    for name, (budget, ask_after) in budgets.items():
        print(name, results.once("runs", name, train, args.books, args.work / name, budget, ask_after))
    if "score" in args.parts:
        short, long = (results.once("scores", name, score, args.books, args.work / name) for name in budgets)
        print(f"Bits per byte: {short:.4f} as planned, {long:.4f} finished early ({long / short - 1:+.1%})")


if __name__ == "__main__":
    main()
