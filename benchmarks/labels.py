"""`--config task` on a table of labels, beside an embedding model.

    python benchmarks/labels.py TRAIN.csv TEST.csv --work runs/labels

It needs the test dependencies. Keep the machine idle.
"""

import argparse
import csv
import io
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from common import BASE, even_sample, fit, read_lines, read_text, user_turn
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from niels_gpt import api

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, TIMED_ROWS, BINS = 64, 192, 10


def read(path: Path) -> tuple[list[str], list[str]]:
    """Return the texts and the labels, which are the two columns of a CSV file with a header."""
    _, *rows = csv.reader(io.StringIO(read_text(path)))
    return [text.strip() for text, _ in rows], [label for _, label in rows]


def by_length(texts: list[str]) -> list[np.ndarray]:
    return np.array_split(np.argsort(list(map(len, texts))), -(-len(texts) // BATCH))


@torch.no_grad()
def embedding_peer(train: tuple[list[str], list[str]], texts: list[str]) -> list[str]:
    tokenizer, model = AutoTokenizer.from_pretrained(EMBEDDING_MODEL), AutoModel.from_pretrained(EMBEDDING_MODEL)

    def embedded(texts: list[str]) -> torch.Tensor:
        vectors = torch.empty(len(texts), model.config.hidden_size)
        for rows in by_length(texts):
            batch = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
            vectors[rows] = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(vectors)

    return list(LogisticRegression(C=30, max_iter=500).fit(embedded(train[0]), train[1]).predict(embedded(texts)))


def transformers_speed(texts: list[str], cap: int) -> float:
    """Return the rows a second of the whole starting model's greedy `generate`, in batches of like length."""
    tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    started = time.perf_counter()
    for rows in by_length(texts):
        # An empty system turn is the shortest prompt that SmolLM2's template gives.
        chats = [[{"role": "system", "content": ""}, *user_turn(texts[row])] for row in rows]
        batch: Any = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        model.generate(**batch, max_new_tokens=cap, do_sample=False)
    return len(texts) / (time.perf_counter() - started)


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return np.abs(np.bincount(bins, confidence - right)).sum() / len(right)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--time", default="5m")
    args = parser.parse_args()
    (texts, labels), run = read(args.test), args.work / "run"
    seconds, summary = fit(run, "--config", "task", "--chat", args.train, "--time", args.time)
    print(f"fit: {seconds:.0f} s by the wall, {summary['epochs']:.1f} epochs")

    started = time.perf_counter()
    api.predict(model=run, input=args.test, out=args.work / "predicted.jsonl")
    ours = len(texts) / (time.perf_counter() - started)
    rows = read_lines(args.work / "predicted.jsonl")
    said = [row["prediction"] for row in rows]
    right = np.array(said) == np.array(labels)
    error = calibration_error(np.array([row["confidence"] for row in rows]), right)
    print(f"ours: {right.mean():.1%} of {len(right):,} rows, calibration error {error:.1%}", flush=True)
    cap = round(fmean(map(len, AutoTokenizer.from_pretrained(BASE)(labels)["input_ids"]))) + 1
    theirs = transformers_speed(even_sample(texts, TIMED_ROWS), cap)
    print(f"rows a second: predict {ours:.0f} with its loading, generate {theirs:.1f}: {ours / theirs:.1f} times")

    started = time.perf_counter()
    share = fmean(map(str.__eq__, map(str, embedding_peer(read(args.train), texts)), labels))
    print(f"{EMBEDDING_MODEL} and a logistic regression: {share:.1%} in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main()
