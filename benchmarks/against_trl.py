"""The supervised tokens a second of SFT, beside TRL's SFTTrainer, one side after the other.

    python benchmarks/against_trl.py DOLLY.jsonl --work runs/speed [--model openai-community/gpt2]

Both sides compute in BF16 if the CPU has it, and otherwise in FP32.
It needs the test dependencies. Keep the machine idle.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from common import BASE, even_sample, read_json, read_lines, user_turn, write_lines

from niels_gpt import api

TIMED_CHATS, PER_STEP = 32, 8
GPT2_CHARACTERS = 3000  # such a chat fits into GPT-2's context; a longer one would crash TRL


def apart(function: str, *args: Any) -> Any:
    """In a fresh process, so that no side inherits the other's memory or allocator."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_call, function, *args).result()


def _call(function: str, *args: Any) -> Any:
    return resolve_name(function)(*args)


def assistant_turn(text: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": text}]


def as_chat(row: dict[str, str]) -> dict[str, Any]:
    """Return a row of Dolly as a prompt and its completion."""
    prompt = "\n\n".join(filter(None, [row["instruction"], row.get("context")]))
    return {"prompt": user_turn(prompt), "completion": assistant_turn(row["response"])}


def our_seconds(run: Path, flags: dict[str, Any]) -> float:
    """Return the seconds in the steps of one epoch."""
    overrides = {"device": "cpu", "sft.batch_size": PER_STEP, "sft.eval_tokens": 1024, "sft.eval_every": 1000}
    summary = api.fit("finetune", stage="sft", run_dir=run, steps=TIMED_CHATS // PER_STEP, overrides=overrides, **flags)
    return summary["sft"]["train_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dolly", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--model", default=BASE)
    args = parser.parse_args()
    chats, model, work = read_lines(args.dolly), args.model, args.work
    if model != BASE:
        model = str(api.export(model=model, format="transformers", out=work / "start"))  # with a chat template
        chats = [row for row in chats if len(str(row)) <= GPT2_CHARACTERS]
    held_out, *sample = even_sample(chats, 1 + TIMED_CHATS)
    rows = list(map(as_chat, sample))
    files = {"chat": write_lines(work / "train.jsonl", rows), "val_chat": write_lines(work / "val.jsonl", [held_out])}
    seconds = apart("against_trl:our_seconds", work / "ours", files | {"init": model})
    # TRL computes in the precision that `fit` has chosen for this CPU.
    bf16 = read_json(work / "ours/sft/resolved_settings.json")["record"]["precision"] == "bf16"
    for at_once in (1, 2, 4):
        theirs, tokens = apart("trl_peer:sft_seconds", bf16, rows, at_once, PER_STEP, model)
        speeds = f"ours {tokens / seconds:.1f} besides its replay, TRL {tokens / theirs:.1f} with {at_once} at once"
        print(f"Supervised tokens a second: {speeds}. Ours is {theirs / seconds:.2f} times that", flush=True)


if __name__ == "__main__":
    main()
