"""Times `prepare` on the same rows as a CSV file, a list of dicts, a DataFrame and a Dataset.

    python benchmarks/rows_in_memory.py TRAIN.csv

The table has the columns `text` and `category`, as Banking77 does. Its rows are repeated, each time with a number.
"""

import argparse
import tempfile
from pathlib import Path

import datasets
import pandas as pd
from common import BASE, timed

from niels_gpt import api


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    frame = pd.read_csv(args.table).sample(args.rows, replace=True, random_state=0, ignore_index=True)
    frame["text"] += " #" + frame.index.astype(str)

    def seconds_for(chat: object) -> float:
        with tempfile.TemporaryDirectory() as run:
            return timed(api.prepare, "finetune", stage="sft", init=BASE, chat=chat, steps=1, run_dir=run)[0]

    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(file := Path(folder) / "table.csv", index=False)
        forms = {
            "CSV": file,
            "list": frame.to_dict("records"),
            "DataFrame": frame,
            "Dataset": datasets.Dataset.from_pandas(frame),
        }
        seconds_for(frame[:100])  # This pays for the imports.
        rounds = [{name: seconds_for(chat) for name, chat in forms.items()} for _ in range(args.rounds)]
    best = {name: min(times[name] for times in rounds) for name in forms}
    for name, seconds in best.items():
        print(f"| {name} | {seconds:.2f} | {seconds / best['CSV']:.2f} |")


if __name__ == "__main__":
    main()
