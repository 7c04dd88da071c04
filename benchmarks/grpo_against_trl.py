"""GRPO on SmolLM2-135M-Instruct beside TRL's GRPOTrainer, one side after the other.

    python benchmarks/grpo_against_trl.py short SQL.jsonl --work runs/grpo   # completions a second, of up to 20 tokens
    python benchmarks/grpo_against_trl.py long DOLLY.jsonl --work runs/grpo  # the same, of up to 200
    python benchmarks/grpo_against_trl.py format DOLLY.jsonl --work runs/grpo           # our 5 minutes against its 15
    python benchmarks/grpo_against_trl.py query SQL.jsonl TEST.jsonl --work runs/grpo   # the same, and SFT

Both sides compute in BF16 if the CPU has it, and otherwise in FP32.
It needs the test dependencies, and Linux for the memory. Keep the machine idle.
"""

import argparse
import re
import resource
import time
import zlib
from difflib import SequenceMatcher
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from against_trl import apart, assistant_turn
from common import BASE, even_sample, read_lines, user_turn, write_lines

from niels_gpt import api

BF16 = bool(torch.cpu.get_capabilities().get("avx512_bf16") or torch.cpu.get_capabilities().get("amx_bf16"))
GROUP, RACE_TOKENS, SEARCH_ROWS = 8, 48, 64
WORDS = 12
FORMAT = (f"Answer in one sentence of exactly {WORDS} words.",)
# An instruction and one example. Without the example, the model hardly ever does as told, so nothing is rewarded.
QUERY = (
    "Reply with nothing but a query.",
    "columns: City | Mayor\nquestion: Who is the mayor of Lyon?",
    "SELECT Mayor FROM table WHERE City = Lyon",
)


def arbitrary(completions: list[Any], **_: Any) -> list[float]:
    """It differs between any two answers, so that our side can skip no group."""
    return [zlib.crc32(str(each).encode()) / 2**32 for each in completions]


def is_one_sentence(completions: list[Any], **_: Any) -> list[float]:
    """Three quarters for how near it comes to the number of words, and a quarter for being one whole sentence."""

    def score(text: str) -> float:
        words = len(text.split())
        return 0.75 * min(words, WORDS) / max(words, WORDS) + 0.25 * bool(re.fullmatch(r"[A-Z][^.!?\n]*\.", text))

    return [score(turn["content"].strip()) for (turn,) in completions]


def is_query(completions: list[Any], sql: list[str], **_: Any) -> list[float]:
    """Half for the likeness of its words to the right query's, and half for being that query."""
    pairs = [(turn["content"].split(), right.split()) for (turn,), right in zip(completions, sql, strict=True)]
    return [(SequenceMatcher(None, *pair).ratio() + (pair[0] == pair[1])) / 2 for pair in pairs]


def chat(opening: tuple[str, ...], text: str) -> list[dict[str, str]]:
    turns = zip(("system", "user", "assistant"), opening, strict=False)
    return [{"role": role, "content": content} for role, content in turns] + user_turn(text)


def sql_rows(file: Path, opening: tuple[str, ...] = ()) -> list[dict[str, Any]]:
    return [
        {"prompt": chat(opening, f"columns: {row['columns']}\nquestion: {row['question']}"), "sql": row["sql"]}
        for row in read_lines(file)
    ]


def dolly_rows(file: Path, category: str, opening: tuple[str, ...] = ()) -> list[dict[str, Any]]:
    asked = {row["instruction"]: None for row in read_lines(file) if row["category"] == category}
    return [{"prompt": chat(opening, text)} for text in asked if len(text) < 400]


class Timed:
    """A reward function is called once in a step, so the time between its calls is that of whole steps."""

    __name__ = "arbitrary"

    def __init__(self) -> None:
        self.calls: dict[int, tuple[float, list[int]]] = {}  # by step

    def __call__(self, completions: list[Any], completion_ids: list[Any], trainer_state: Any, **_: Any) -> list[float]:
        if len(completions) >= GROUP:  # Our trial and our validation have fewer.
            self.calls[trainer_state.global_step] = time.perf_counter(), list(map(len, completion_ids))
        return arbitrary(completions)

    def figures(self) -> dict[str, float]:
        (start, _), *later = self.calls.values()
        lengths = [length for _, some in later for length in some]
        return {
            "completions_per_second": round(len(lengths) / (later[-1][0] - start), 2),
            "mean_tokens": round(fmean(lengths), 1),
            "gigabytes": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 2),
        }


def our_speed(run: Path, rows: list[Any], cap: int, lora: bool, prompts: int) -> dict[str, float]:
    settings = {"batch_size": prompts, "max_new_tokens": cap, "lora_rank": 32 if lora else None, "lr": 1e-6}
    overrides = {"device": "cpu"} | {f"grpo.{key}": value for key, value in settings.items()}
    data: Any = {"prompts": rows, "val_prompts": [{"prompt": user_turn("Hello")}], "reward": (timed := Timed())}
    api.fit("finetune", stage="grpo", run_dir=run, steps=len(rows) // prompts, overrides=overrides, **data)
    return timed.figures()


def trl_speed(rows: list[Any], cap: int, lora: bool, prompts: int, at_once: int) -> dict[str, float]:
    from trl_peer import grpo_trainer

    grpo_trainer(BF16, rows, timed := Timed(), cap, lora, prompts, at_once).train()
    return timed.figures()


def speed(args: Any, rows: list[Any], cap: int) -> None:
    """Both sides take the same prompts, at a learning rate so low that the answers keep their length."""
    results: dict[str, list[dict[str, float]]] = {"ours": [], "TRL": []}
    for prompts in args.prompts:
        some, run = even_sample(rows, prompts * (1 + args.steps)), args.work / f"{args.what}-{prompts}-{args.lora}"
        results["ours"].append(apart("grpo_against_trl:our_speed", run, some, cap, args.lora, prompts))
        print(f"ours, {prompts} prompts in a step: {results['ours'][-1]}", flush=True)
        for at_once in (size for size in args.at_once if size <= prompts * GROUP):
            results["TRL"].append(apart("grpo_against_trl:trl_speed", some, cap, args.lora, prompts, at_once))
            print(f"TRL, {prompts} prompts in a step, {at_once} answers at once: {results['TRL'][-1]}", flush=True)
    ours, theirs = (max(side, key=lambda each: each["completions_per_second"]) for side in results.values())
    faster, leaner = (ours[key] / theirs[key] for key in ("completions_per_second", "gigabytes"))
    print(f"Each at its fastest, ours has {faster:.2f} times TRL's speed, in {leaner:.2f} of its memory")


def held_out_reward(model: Path | str, rows: list[Any], reward: Any) -> tuple[float, str]:
    """Return the mean reward of greedy answers, and that with its standard error as text."""
    texts = api.load(model).generate([row["prompt"] for row in rows], max_new_tokens=RACE_TOKENS)
    rewards = reward(list(map(assistant_turn, texts)), sql=[row.get("sql") for row in rows])
    error, perfect = stdev(rewards) / len(rows) ** 0.5, rewards.count(1) / len(rows)
    return fmean(rewards), f"{fmean(rewards):.3f} ± {error:.3f}, and {perfect:.0%} of {len(rows)} are perfect"


def our_fit(config: str, flags: dict[str, Any]) -> dict[str, Any]:
    return api.fit(config, **flags)[flags["stage"]]


def race(args: Any, rows: list[Any], tests: list[Any], reward: Any) -> None:
    """Our time is that of `--time`, with reading, validating and saving. TRL's three times as much is all in steps."""
    work, seconds, tests = args.work / args.what, 60 * args.minutes, even_sample(tests, args.test_rows)
    val = even_sample(rows, SEARCH_ROWS)
    train = write_lines(work / "train.jsonl", rows := [row for row in rows if row not in val])

    def trl_for(seconds: float, lr: float, name: str) -> int:
        setup = BF16, rows, reward, RACE_TOKENS, args.lora, args.prompts[0], args.at_once[0]
        return apart("trl_peer:grpo_for", seconds, lr, work / name, *setup)

    def trial(lr: float) -> float:
        trl_for(seconds, lr, "trial")
        score, text = held_out_reward(work / "trial", val, reward)
        print(f"TRL at a rate of {lr}, after {seconds:.0f} s, on validation prompts: {text}", flush=True)
        return score

    print(f"At the start: {held_out_reward(BASE, tests, reward)[1]}", flush=True)
    flags = {"stage": "grpo", "run_dir": work / "ours", "prompts": train, "reward": reward, "time": seconds}
    overrides = {"device": "cpu", "grpo.max_new_tokens": RACE_TOKENS}
    summary = apart("grpo_against_trl:our_fit", "finetune", flags | {"overrides": overrides})
    scored = held_out_reward(work / "ours/grpo/best.ckpt", tests, reward)[1]
    print(f"ours, {summary['completions']} completions in {summary['seconds']:.0f} s: {scored}", flush=True)
    lr = max(args.rates, key=trial) if args.rates[1:] else args.rates[0]
    completions = trl_for(3 * seconds, lr, "trl")
    scored = held_out_reward(work / "trl", tests, reward)[1]
    print(f"TRL at a rate of {lr}, {completions} completions in {3 * seconds:.0f} s: {scored}", flush=True)
    if "sql" in rows[0]:
        chats = write_lines(
            work / "chats.jsonl", [{"messages": row["prompt"] + assistant_turn(row["sql"])} for row in rows]
        )
        flags = {"stage": "sft", "run_dir": work / "sft", "chat": chats, "time": seconds}
        summary = apart("grpo_against_trl:our_fit", "task", flags | {"overrides": {"device": "cpu"}})
        print(f"SFT in {summary['seconds']:.0f} s: {held_out_reward(work / 'sft', tests, reward)[1]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("what", choices=["short", "long", "format", "query"])
    add("files", type=Path, nargs="+")
    add("--work", type=Path, required=True)
    add("--lora", action=argparse.BooleanOptionalAction, default=True, help="rank 32, or else all weights")
    add("--prompts", type=int, nargs="+", default=[2, 4, 8], help="in a step. A race gives TRL the first")
    add("--at-once", type=int, nargs="+", default=[8, 16], help="TRL's micro-batch sizes. A race takes the first")
    add("--steps", type=int, default=4, help="that are timed")
    add("--minutes", type=float, default=5, help="of our side in a race")
    add("--rates", type=float, nargs="+", default=[1e-4, 3e-4, 1e-3], help="TRL's. Each of several gets a trial")
    add("--test-rows", type=int, default=300)
    args = parser.parse_args()
    if args.what == "short":
        speed(args, sql_rows(args.files[0]), cap=20)
    elif args.what == "long":
        speed(args, dolly_rows(args.files[0], "creative_writing"), cap=200)
    elif args.what == "format":
        rows = dolly_rows(args.files[0], "open_qa", FORMAT)
        race(args, [row for at, row in enumerate(rows) if at % 10], rows[::10], is_one_sentence)
    else:
        race(args, sql_rows(args.files[0], QUERY), sql_rows(args.files[1], QUERY), is_query)


if __name__ == "__main__":
    main()
