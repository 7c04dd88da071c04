"""`--config task` on tables of unusual shapes, which are cut from public data.

    python benchmarks/odd_tables.py DATA --work runs/odd

DATA holds tasks/banking77/train.csv.gz, tasks/wikisql/train.jsonl.gz and languages/ru.txt.gz.
"""

import argparse
import csv
import json
from collections import Counter
from pathlib import Path

from common import read_json, read_text, write_lines

from niels_gpt import api


def tables(data: Path) -> dict[str, list[tuple[str, str]]]:
    def lines(name: str) -> list[str]:
        return read_text(data / name).splitlines(keepends=True)

    bank = [(row["text"], row["category"]) for row in csv.DictReader(lines("tasks/banking77/train.csv.gz"))]
    intents = list(dict.fromkeys(label for _, label in bank))
    first = [[row for row in bank if row[1] == label] for label in intents[:5]]
    sql = [(row["question"], row["columns"]) for row in map(json.loads, lines("tasks/wikisql/train.jsonl.gz"))]
    commonest = {columns for columns, _ in Counter(columns for _, columns in sql).most_common(1000)}
    paragraphs = [line for line in lines("languages/ru.txt.gz") if line.strip()][:50]  # five of each article
    return {
        "2 labels": [(text, str(number)) for number in (0, 1) for text, _ in first[number]],
        "1,000 labels": [row for row in sql if row[1] in commonest],
        "50 rows": [row for rows in first for row in rows[:10]],
        "a rare class": first[0] + first[1] + first[2] + first[3][:1],
        "Russian": [(part, f"статья {at // 5}") for at, text in enumerate(paragraphs) for part in text.split(". ")],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    for number, (name, rows) in enumerate(tables(args.data).items()):
        table = write_lines(args.work / f"{number}.jsonl", [{"text": text, "label": label} for text, label in rows])
        api.fit("task", stage="sft", chat=table, run_dir=(run := args.work / str(number)), time="1m")
        score = read_json(run / "sft/outcome.json")["answers"]
        ours, words = (one["exact_match"] for one in (score, score["baselines"]["word_model"]))
        print(f"| {name} | {len(rows):,} | {score['answers']} | {ours:.0%} | {words:.0%} |", flush=True)


if __name__ == "__main__":
    main()
