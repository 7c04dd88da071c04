"""Fine-tuning SmolLM2-135M-Instruct beside TRL, one side after the other.

    python benchmarks/against_trl.py sql TRAIN.jsonl TEST.jsonl --work runs/sql         # exact match on WikiSQL
    python benchmarks/against_trl.py sft DOLLY.jsonl --work runs/speed                  # supervised tokens a second
    python benchmarks/against_trl.py dpo TRAIN.json TEST.json --work runs/preferences   # speed, memory and accuracy

Both sides compute in BF16 if the CPU has it, and otherwise in FP32.
It needs the test dependencies, and Linux for the memory. Keep the machine idle.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from common import BASE, even_sample, fit, read_json, read_lines, user_turn, write_lines
from lightning.pytorch import Callback

from niels_gpt import api

RATES = {False: (1e-4, 3e-4, 1e-3), True: (3e-4, 1e-3, 3e-3)}  # without and with LoRA
SEARCH_SECONDS, SEARCH_ROWS, TEST_ROWS = 40, 32, 500
TIMED_CHATS, DPO_STEPS, TIMED_PAIRS, PER_STEP = 32, 100, 64, 8
GPT2_CHARACTERS = 3000  # such a chat fits into GPT-2's context; a longer one would crash TRL


def apart(function: str, *args: Any) -> Any:
    """In a fresh process, so that no side inherits the other's memory or allocator."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_call, function, *args).result()


def _call(function: str, *args: Any) -> Any:
    return resolve_name(function)(*args)


def used_bf16(stage: Path) -> bool:
    """TRL computes in the precision that `fit` has chosen for this CPU."""
    return read_json(stage / "resolved_settings.json")["record"]["precision"] == "bf16"


def assistant_turn(text: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": text}]


def instruction(row: dict[str, str]) -> list[dict[str, str]]:
    """Return the user's turn of a row in the layout of Dolly or Alpaca."""
    return user_turn("\n\n".join(filter(None, [row["instruction"], row.get("context") or row.get("input")])))


def search(bf16: bool, train: list[Any], val: list[Any]) -> dict[tuple[bool, float], Any]:
    from trl_peer import sft_for

    return {
        (lora, lr): sft_for(bf16, SEARCH_SECONDS, train, val, lora, lr, None) for lora in RATES for lr in RATES[lora]
    }


def sql(work: Path, train_file: Path, test_file: Path) -> None:
    def question(row: dict[str, str]) -> list[dict[str, str]]:
        return user_turn(f"columns: {row['columns']}\nquestion: {row['question']}")  # `fit` joins the columns so.

    tests = even_sample(read_lines(test_file), TEST_ROWS)
    test = write_lines(work / "test.jsonl", [{"messages": question(row)} for row in tests])
    # An empty system turn spares TRL the template's default one in every row.
    system = {"role": "system", "content": ""}
    rows = [
        {"prompt": [system, *question(row)], "completion": assistant_turn(row["sql"])} for row in read_lines(train_file)
    ]
    every = len(rows) // SEARCH_ROWS
    val, train = rows[::every], [row for at, row in enumerate(rows) if at % every]

    def exact_match(model: Path) -> str:
        api.predict(model=model, input=test, out=work / "said.jsonl", max_new_tokens=64)
        said = [row["prediction"] for row in read_lines(work / "said.jsonl")]
        return f"{sum(text == row['sql'] for text, row in zip(said, tests, strict=True)) / len(tests):.1%}"

    flags = "--prompt-column", "columns", "--prompt-column", "question", "--answer-column", "sql"
    seconds, summary = fit(
        work / "ours", "--config", "task", "--chat", train_file, *flags, "--time", "4m", "--set", "device=cpu"
    )
    seen = summary["epochs"] * len(rows)
    print(f"ours: {exact_match(work / 'ours')} of {len(tests)}, after {seen:.0f} rows and {seconds:.0f} s", flush=True)
    bf16 = used_bf16(work / "ours/sft")
    tried = apart("against_trl:search", bf16, train, val)
    lora, lr = min(tried, key=lambda setting: tried[setting]["val_loss"])
    print(f"TRL, by LoRA and rate, after {SEARCH_SECONDS} s each: {tried}", flush=True)
    seen = apart("trl_peer:sft_for", bf16, 600, train, val, lora, lr, work / "trl")["rows"]
    template = work / "trl/chat_template.jinja"  # it is asked as it was trained
    template.write_text(
        template.read_text().replace("You are a helpful AI assistant named SmolLM, trained by Hugging Face", "")
    )
    print(f"TRL (LoRA {lora}, rate {lr}): {exact_match(work / 'trl')}, after {seen} rows in 600 s of steps")


class Stopwatch(Callback):
    """This times what comes before the first validation, which for DPO is the scoring of the reference."""

    def on_fit_start(self, *_: Any) -> None:
        self.started = time.perf_counter()

    def on_sanity_check_start(self, *_: Any) -> None:
        self.before_steps = time.perf_counter() - self.started


def ours(stage: str, steps: int, run: Path, flags: dict[str, Any]) -> tuple[float, float, float]:
    """Return the seconds in steps, the seconds before them, and the peak memory in GB."""
    settings = {"batch_size": PER_STEP, "eval_tokens": 1024, "eval_every": 1000}
    overrides = {"device": "cpu"} | {f"{stage}.{key}": value for key, value in settings.items()}
    watch = Stopwatch()
    summary = api.fit(
        "finetune", stage=stage, run_dir=run, steps=steps, callbacks=[watch], overrides=overrides, **flags
    )
    return summary[stage]["train_seconds"], watch.before_steps, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def sft(work: Path, dolly: Path, model: str) -> None:
    """Both sides train for one epoch on the same chats."""
    chats = read_lines(dolly)
    if model != BASE:
        model = str(api.export(model=model, format="transformers", out=work / "start"))  # with a chat template
        chats = [row for row in chats if len(str(row)) <= GPT2_CHARACTERS]
    held_out, *sample = even_sample(chats, 1 + TIMED_CHATS)
    rows = [{"prompt": instruction(row), "completion": assistant_turn(row["response"])} for row in sample]
    files = {"chat": write_lines(work / "train.jsonl", rows), "val_chat": write_lines(work / "val.jsonl", [held_out])}
    seconds, _, _ = apart("against_trl:ours", "sft", TIMED_CHATS // PER_STEP, work / "ours", files | {"init": model})
    for at_once in (1, 2, 4):
        theirs, tokens = apart("trl_peer:sft_seconds", used_bf16(work / "ours/sft"), rows, at_once, PER_STEP, model)
        speeds = f"ours {tokens / seconds:.1f} besides its replay, TRL {tokens / theirs:.1f} with {at_once} at once"
        print(f"Supervised tokens a second: {speeds}. Ours is {theirs / seconds:.2f} times that", flush=True)


def dpo(work: Path, train_file: Path, test_file: Path) -> None:
    in_steps, before, memory = apart("against_trl:ours", "dpo", DPO_STEPS, work / "ours", {"preferences": train_file})
    speed = DPO_STEPS * PER_STEP / (in_steps + before)
    print(f"ours: {speed:.2f} pairs a second, {memory:.2f} GB", flush=True)
    pairs = [
        {
            "prompt": instruction(row),
            "chosen": assistant_turn(row["chosen"]),
            "rejected": assistant_turn(row["rejected"]),
        }
        for row in read_json(train_file)
    ]
    pairs = even_sample(sorted(pairs, key=lambda pair: len(str(pair))), TIMED_PAIRS)
    for at_once in (1, 4, 8):
        theirs = apart("trl_peer:dpo_speed", used_bf16(work / "ours/dpo"), pairs, at_once, PER_STEP)
        faster, leaner = speed / theirs["pairs_per_second"], memory / theirs["gigabytes"]
        ratios = f"{faster:.2f} times its speed in {leaner:.2f} of its memory"
        print(f"TRL, {at_once} at once: {theirs}. Ours is {ratios}", flush=True)
    prompts = write_lines(work / "prompts.jsonl", [{"messages": instruction(row)} for row in read_json(test_file)[::5]])
    for model in (BASE, work / "ours"):
        print(model, api.evaluate(model=model, preferences=test_file)["preferences"], flush=True)
        print("in 200 tokens:", api.predict(model=model, input=prompts, out=work / "said.jsonl", max_new_tokens=200))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["sql", "sft", "dpo"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--model", default=BASE, help="for sft, another one, such as openai-community/gpt2")
    args = parser.parse_args()
    {"sql": sql, "sft": partial(sft, model=args.model), "dpo": dpo}[args.what](args.work, *args.files)  # type: ignore[operator]
