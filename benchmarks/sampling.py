"""What sampling settings do to a model's text: how often it ends and loops, and how likely another model finds it.

    python benchmarks/sampling.py MODEL [--table CSV] [--samples 24] [--settings NAME...]

A model that knows no chats continues the openings of stories, and any other answers questions. With `--table`, whose
two columns are prompts and answers, the measure is exact match instead. Loops are likely text too, so the judge's
bits per byte only compare settings that do not loop.
"""

import argparse
import csv
import math
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F

from niels_gpt import api

JUDGE, JUDGED_CHARACTERS = "HuggingFaceTB/SmolLM2-135M", 400
LOOP = 0.2  # a text loops if a larger fraction of its 4-grams came before in it
SETTINGS: dict[str, dict[str, float]] = {
    "greedy": {},
    "1.0": {"temperature": 1.0},
    **{
        f"{temperature}/{penalty}": {"temperature": temperature, "min_p": 0.05, "repetition_penalty": penalty}
        for temperature in (0.3, 0.5, 0.7, 0.9)
        for penalty in (1.0, 1.1, 1.2)
    },
}
# These prompts are model-written.
OPENINGS = ["Once upon a time", "One day, a little boy", "Tom and Lily were", "There was a big dog who"]
QUESTIONS = [
    "Why is the sky blue?",
    "Give me three tips for sleeping well.",
    "Write a short poem about rain.",
    "What is the difference between a frog and a toad?",
    "Write a two-sentence email that cancels a meeting.",
    "Tell me a very short story about a fox.",
]


@torch.no_grad()
def bits_per_byte(judge: Any, texts: list[str]) -> float:
    nats, texts = 0.0, [text[:JUDGED_CHARACTERS] for text in texts]
    for text in texts:
        ids = torch.tensor([0, *judge.tokenizer.encode(text).ids])  # its id 0 opens a document
        nats += float(F.cross_entropy(judge.model(ids[None, :-1])[0], ids[1:], reduction="sum"))
    return nats / math.log(2) / sum(len(text.encode()) for text in texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--table", type=Path)
    parser.add_argument("--samples", type=int, default=24)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="temperature/penalty")
    args = parser.parse_args()
    model, judge = api.load(args.model), None if args.table else api.load(JUDGE, device="cpu")
    answers = dict(list(csv.reader(args.table.read_text("utf-8").splitlines(keepends=True)))[1:]) if args.table else {}
    prompts = list(islice(cycle(answers or (QUESTIONS if model.knows_chats else OPENINGS)), args.samples))
    last = "Bits per byte" if judge else "Exact match"
    print(f"| Setting | Ends | Loops | Repeated 4-grams | Tokens | {last} |\n" + "| --- " * 6 + "|")
    for name in args.settings:
        results = model.generate(prompts, details=True, cap=448, seed=0, **SETTINGS[name])
        said = [(prompt, result["output_text_for_scoring"]) for prompt, result in zip(prompts, results, strict=True)]
        if judge:
            score = bits_per_byte(judge, [text if model.knows_chats else prompt + text for prompt, text in said])
        else:
            score = fmean(text.strip() == answers[prompt] for prompt, text in said)
        ends = fmean(result["stop_reason"] == "eos" for result in results)
        repeats = [result["repeated_4gram_fraction"] for result in results]
        loops = fmean(fraction > LOOP for fraction in repeats)
        tokens = fmean(len(result["generated_token_ids"]) for result in results)
        print(f"| {name} | {ends:.0%} | {loops:.0%} | {fmean(repeats):.1%} | {tokens:.0f} | {score:.3f} |", flush=True)


if __name__ == "__main__":
    main()
