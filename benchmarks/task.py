"""`--config task` beside another checkout: the accuracy after each one's time, and the rows a second of `predict`.

    python benchmarks/task.py ../earlier TRAIN.csv TEST.csv --work runs/task

The last column of both tables holds the answers, and the others make the prompt. Keep the machine idle.
"""

import argparse
import csv
import io
import json
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from common import THIS_CHECKOUT, even_sample, read_lines, read_text, run_command, timed, write_lines


def value_of(text: str) -> Any:
    """Return what an answer means, so that JSON is right however it is spaced."""
    with suppress(ValueError):
        return json.loads(text)
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--time", default="2m")
    parser.add_argument("--other-time", default="4m")
    parser.add_argument("--test-rows", type=int, default=300)
    args = parser.parse_args()
    rows = even_sample(list(csv.DictReader(io.StringIO(read_text(args.test)))), args.test_rows)
    *prompt_columns, answer_column = rows[0]
    questions = write_lines(args.work / "questions.jsonl", [{key: row[key] for key in prompt_columns} for row in rows])
    table = ["--chat", args.train, "--answer-column", answer_column, *(f"--prompt-column={c}" for c in prompt_columns)]
    sides = ("other", args.other, args.other_time, ["fp32"]), ("ours", THIS_CHECKOUT, args.time, ["fp32", "int8"])
    for name, checkout, budget, kinds in sides:
        run, flags = args.work / name, ("--stage=sft", "--config=task", "--time", budget, *table)
        seconds, _ = timed(run_command, "fit", "--run-dir", run, *flags, checkout=checkout)
        print(f"{name}: fit --time {budget} took {seconds:.0f} s", flush=True)
        for kind in kinds:
            out = args.work / f"{name}-{kind}.jsonl"
            options = ["--model", run, "--input", questions, "--out", out, *["--quantize=int8"] * (kind == "int8")]
            seconds, _ = timed(run_command, "predict", *options, checkout=checkout)
            pairs = zip(read_lines(out), rows, strict=True)
            right = fmean(value_of(said["prediction"]) == value_of(row[answer_column]) for said, row in pairs)
            print(
                f"  {kind}: {right:.1%} of {len(rows)} rows, {len(rows) / seconds:.2f} a second from cold", flush=True
            )


if __name__ == "__main__":
    main()
