"""Compare answers that are held to a schema with free ones: each field's accuracy, and the rows a second.

The table's first column holds the prompts, and its second the right answers as JSON.
"""

import argparse
import csv
import time
from pathlib import Path
from statistics import median

from niels_gpt import api
from niels_gpt.evaluation.fields import grade_fields


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("table", type=Path)
    parser.add_argument("--json-schema", help="default: the one that the model remembers")
    parser.add_argument("--quantize")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--single", type=int, default=5, help="rows that are also answered one at a time")
    args = parser.parse_args()
    _, *rows = csv.reader(args.table.read_text("utf-8-sig").splitlines())
    prompts, answers = [row[0] for row in rows], [row[1] for row in rows]
    model = api.load(args.model, device="cpu", quantize=args.quantize)
    ways = {"free": None, "schema": args.json_schema or model.model.task["schema"]}
    speeds: dict[str, list[tuple[float, float]]] = {way: [] for way in ways}
    accuracies = {}
    for _ in range(args.rounds):
        for way, schema in ways.items():
            start = time.perf_counter()
            texts = model.generate(prompts, schema=schema)
            middle = time.perf_counter()
            for prompt in prompts[: args.single]:
                model.generate(prompt, schema=schema)
            speeds[way].append((len(prompts) / (middle - start), args.single / (time.perf_counter() - middle)))
            accuracies[way] = grade_fields(answers, texts)["fields"]
    for way, measured in speeds.items():
        batched, single = map(median, zip(*measured, strict=True))
        shares = ", ".join(f"{name} {share:.1%}" for name, share in accuracies[way].items())
        print(f"{way}: {batched:.1f} rows a second in batches, {single:.2f} one at a time; {shares}")


if __name__ == "__main__":
    main()
