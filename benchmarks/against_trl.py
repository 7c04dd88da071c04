"""Fine-tuning SmolLM2-135M-Instruct beside TRL, one side after the other.

    python benchmarks/against_trl.py sql TRAIN.jsonl TEST.jsonl --work runs/sql         # exact match on WikiSQL
    python benchmarks/against_trl.py sft DOLLY.jsonl --work runs/speed                  # supervised tokens a second
    python benchmarks/against_trl.py dpo TRAIN.json TEST.json --work runs/preferences   # speed, memory and accuracy

Both sides compute in BF16 if the CPU has it, and otherwise in FP32.
It needs the test dependencies, and Linux for the memory. Keep the machine idle.
"""

import argparse
import json
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from common import BASE, fit, write_lines
from lightning.pytorch import Callback

from niels_gpt import api
from niels_gpt.config.settings import SourceSettings
from niels_gpt.data.examples import even_picks
from niels_gpt.data.sources import read_source
from niels_gpt.data.sources.records import Dropped

RATES = {False: (1e-4, 3e-4, 1e-3), True: (3e-4, 1e-3, 3e-3)}  # without and with LoRA
SEARCH_SECONDS, SEARCH_ROWS, TEST_ROWS = 40, 32, 500
SFT_STEPS, DPO_STEPS, TIMED_PAIRS, PER_STEP = 4, 100, 64, 8


def apart(function: str, *args: Any) -> Any:
    """In a fresh process, so that no side inherits the other's memory or allocator."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_call, function, *args).result()


def _call(function: str, *args: Any) -> Any:
    return resolve_name(function)(*args)


def read(path: Path, content: Any = "chat", **columns: Any) -> list[Any]:
    source = SourceSettings(path=[str(path)], **columns)
    return [record.content for record in read_source("rows", source, content, Path(), Dropped())]


def search(train: list[Any], val: list[Any]) -> dict[tuple[bool, float], Any]:
    from trl_peer import sft_for

    return {(lora, lr): sft_for(SEARCH_SECONDS, train, val, lora, lr, None) for lora in RATES for lr in RATES[lora]}


def sql(work: Path, train_file: Path, test_file: Path) -> None:
    columns = {"prompt_columns": ["columns", "question"], "answer_column": "sql"}
    chats, tests = read(train_file, **columns), read(test_file, **columns)
    tests = [tests[at] for at in even_picks(len(tests), TEST_ROWS)]
    test = write_lines(work / "test.jsonl", [{"messages": chat} for chat in tests])
    # An empty system turn spares TRL the template's default one in every row.
    system = {"role": "system", "content": ""}
    rows = [{"prompt": [system, asked], "completion": [answer]} for asked, answer in chats]
    val, train = (
        rows[:: len(rows) // SEARCH_ROWS],
        [row for at, row in enumerate(rows) if at % (len(rows) // SEARCH_ROWS)],
    )

    def exact_match(model: Path) -> str:
        api.predict(model=model, input=test, out=work / "said.jsonl", max_new_tokens=64)
        said = [json.loads(line)["prediction"] for line in (work / "said.jsonl").read_text().splitlines()]
        return f"{sum(text == chat[-1]['content'] for text, chat in zip(said, tests, strict=True)) / len(tests):.1%}"

    flags = "--prompt-column", "columns", "--prompt-column", "question", "--answer-column", "sql"
    seconds, summary = fit(
        work / "ours", "--config", "task", "--chat", train_file, *flags, "--time", "4m", "--set", "device=cpu"
    )
    seen = summary["epochs"] * len(chats)
    print(f"ours: {exact_match(work / 'ours')} of {len(tests)}, after {seen:.0f} rows and {seconds:.0f} s", flush=True)
    tried = apart("against_trl:search", train, val)
    lora, lr = min(tried, key=lambda setting: tried[setting]["val_loss"])
    print(f"TRL, by LoRA and rate, after {SEARCH_SECONDS} s each: {tried}", flush=True)
    seen = apart("trl_peer:sft_for", 600, train, val, lora, lr, work / "trl")["rows"]
    template = work / "trl/chat_template.jinja"  # it is asked as it was trained
    template.write_text(
        template.read_text().replace("You are a helpful AI assistant named SmolLM, trained by Hugging Face", "")
    )
    print(f"TRL (LoRA {lora}, rate {lr}): {exact_match(work / 'trl')}, after {seen} rows in 600 s of steps")


class Stopwatch(Callback):
    """The seconds in steps and in DPO's reference pass, and the chats of the user's data that they trained on."""

    def __init__(self) -> None:
        self.rows: list[dict[str, list[int]]] = []

    def on_fit_start(self, *_: Any) -> None:
        self.started = time.perf_counter()

    def on_sanity_check_start(self, *_: Any) -> None:
        self.before_steps = time.perf_counter() - self.started

    def on_train_end(self, trainer: Any, module: Any) -> None:
        chats = module.datamodule.data.examples_between(0, trainer.global_step * PER_STEP)
        self.rows = [{"input_ids": ids.tolist(), "completion_mask": on.astype(int).tolist()} for ids, on in chats]


def ours(stage: str, steps: int, run: Path, flags: dict[str, Any]) -> tuple[Stopwatch, dict[str, Any], float]:
    overrides = {"device": "cpu", f"{stage}.eval_tokens": 1024, f"{stage}.eval_every": 1000}
    summary = api.fit(
        "finetune",
        stage=stage,
        run_dir=run,
        steps=steps,
        callbacks=[watch := Stopwatch()],
        overrides=overrides,
        **flags,
    )[stage]
    kept = Stopwatch()
    kept.rows, kept.before_steps = watch.rows, watch.before_steps
    return kept, summary, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def sft(work: Path, chats: Path) -> None:
    watch, summary, _ = apart("against_trl:ours", "sft", SFT_STEPS, work / "ours", {"chat": chats})
    tokens = sum(sum(row["completion_mask"]) for row in watch.rows)
    print(f"ours: {(speed := tokens / summary['train_seconds']):.1f} supervised tokens a second, besides replay")
    for at_once in (1, 2):
        theirs = tokens / apart("trl_peer:sft_seconds", watch.rows, at_once, PER_STEP)
        print(
            f"TRL on the same chats, {at_once} at once: {theirs:.1f}. Ours is {speed / theirs:.2f} times that",
            flush=True,
        )


def dpo(work: Path, train_file: Path, test_file: Path) -> None:
    watch, summary, memory = apart("against_trl:ours", "dpo", DPO_STEPS, work / "ours", {"preferences": train_file})
    speed = DPO_STEPS * PER_STEP / (summary["train_seconds"] + watch.before_steps)
    print(f"ours: {speed:.2f} pairs a second, {memory:.2f} GB", flush=True)
    chats = sorted(read(train_file, "preferences"), key=lambda chat: len(str(chat)))
    pairs = [
        {"prompt": prompt, "rejected": [last.pop("rejected")], "chosen": [last]}
        for *prompt, last in (chats[at] for at in even_picks(len(chats), TIMED_PAIRS))
    ]
    for at_once in (1, 4, 8):
        theirs = apart("trl_peer:dpo_speed", pairs, at_once, PER_STEP)
        faster, leaner = speed / theirs["pairs_per_second"], memory / theirs["gigabytes"]
        ratios = f"{faster:.2f} times its speed in {leaner:.2f} of its memory"
        print(f"TRL, {at_once} at once: {theirs}. Ours is {ratios}", flush=True)
    tests = read(test_file, "preferences")
    prompts = write_lines(work / "prompts.jsonl", [{"prompt": chat[-2]["content"]} for chat in tests[::5]])
    for model in (BASE, work / "ours"):
        print(model, api.evaluate(model=model, preferences=test_file)["preferences"], flush=True)
        print("in 200 tokens:", api.predict(model=model, input=prompts, out=work / "said.jsonl", max_new_tokens=200))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["sql", "sft", "dpo"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    {"sql": sql, "sft": sft, "dpo": dpo}[args.what](args.work, *args.files)  # type: ignore[operator]
