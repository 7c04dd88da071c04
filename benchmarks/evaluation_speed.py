"""The time to score HellaSwag and ARC-Easy, against lm-evaluation-harness at each batch size, as a Markdown table.

    python benchmarks/evaluation_speed.py FOLDER [--model M] [--items 48] [--batch-sizes 1 4 16]

FOLDER and the model are as for `evaluation_parity.py`. Both programs run in FP32 in this process, with the same
threads and allocator settings. Loading the models is not timed, nor is the harness's reading of its items; ours is.
Ours runs before and after the harness, and the slower time counts. Run it on an idle machine.
On so few items, larger batches are mostly padding: try them with more items.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from evaluation_parity import MODEL, their_model, their_results, their_task, write_sample

from niels_gpt.common.memory import tune_allocator
from niels_gpt.formats.loading import open_model
from niels_gpt.pipeline.evaluating import measure


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--items", type=int, default=48)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument("--tasks", nargs="+", default=["hellaswag", "arc_easy"])
    args = parser.parse_args()
    saved, harness = open_model(args.model), their_model(args.model)
    tune_allocator(saved.model.device)
    sizes = ", ".join(map(str, args.batch_sizes))
    print(f"| Task | Items | Ours, s | Harness at batch size {sizes}, s | Speed ratio to its best |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.tasks:
            file = write_sample(args.folder / name, 2, Path(scratch, "items.jsonl"))
            score = partial(measure, saved, args.model, {}, {name: str(file)}, None)
            score()  # both warm up on two items
            their_results(harness, their_task(name, file))
            write_sample(args.folder / name, args.items, file)
            ours, theirs = seconds(score), []
            for harness.batch_size_per_gpu in args.batch_sizes:
                theirs.append(seconds(partial(their_results, harness, their_task(name, file))))
            ours, listed = max(ours, seconds(score)), ", ".join(f"{value:.1f}" for value in theirs)
            print(f"| `{name}` | {args.items:,} | {ours:.1f} | {listed} | {min(theirs) / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
