"""A published model in each export format, each time beside Transformers.

    python benchmarks/real_family.py CHATS [--model ibm-granite/granite-4.0-350m] [--checks NAME...] [--steps 20]

The checks: the greedy answers of a bundle and of llama.cpp, and a short LoRA run on CHATS that PEFT then loads.
It needs the test dependencies, `.ci/install llama.cpp`, and 6 GB of memory.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from common import Bundle, llama_server, user_turn
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from niels_gpt import api

QUESTIONS = ["What is the capital of France?", "Why is the sky blue?", "Write a Python function that adds 12 to x."]
CHATS = [user_turn(question) for question in QUESTIONS]
CAP = 40


def their_answers(name: str) -> list[tuple[list[int], list[int]]]:
    model, tokenizer = _theirs(name), AutoTokenizer.from_pretrained(name)
    prompts: Any = tokenizer.apply_chat_template(CHATS, add_generation_prompt=True, return_dict=False)
    answers = [model.generate(torch.tensor([ids]), max_new_tokens=CAP, do_sample=False)[0] for ids in prompts]
    return [(ids, answer[len(ids) :].tolist()) for ids, answer in zip(prompts, answers, strict=True)]


def bundle(args: argparse.Namespace, scratch: Path) -> None:
    script = api.export(model=args.model, out=scratch / "bundle") / "inference.py"
    for question, expected in zip(QUESTIONS, their_answers(args.model), strict=True):
        command = [sys.executable, str(script), "--prompt", question, f"--max-new-tokens={CAP}"]
        result = json.loads(subprocess.check_output(command))
        assert (result["prompt_token_ids"], result["generated_token_ids"]) == expected
        print(f"Bundle, the same {len(expected[1])} ids: {result['output_text_for_scoring']!r}")


def gguf(args: argparse.Namespace, scratch: Path) -> None:
    expected = their_answers(args.model)
    with llama_server(api.export(model=args.model, out=scratch / "gguf", format="gguf")) as server:
        for messages, (prompt, answer) in zip(CHATS, expected, strict=True):
            ids, text, _ = server.greedy(prompt, CAP, banned=[])
            assert (server.prompt_ids(messages), ids) == (prompt, answer)
            print(f"llama.cpp, the same {len(ids)} ids: {text!r}")


def lora(args: argparse.Namespace, scratch: Path) -> None:
    sft = {"lora_rank": 16, "batch_size": 2, "seq_len": 256, "eval_tokens": 1024, "eval_every": args.steps}
    overrides = {f"sft.{key}": value for key, value in (sft | {"sample_tokens": 1}).items()}
    run = scratch / "run"
    api.fit(
        "finetune", stage="sft", init=args.model, chat=args.chats, run_dir=run, steps=args.steps, overrides=overrides
    )
    summary = json.loads((run / "sft/summary.json").read_text())
    print(f"LoRA, held-out loss: {summary['initial_val_loss']:.3f} -> {summary['val_loss']:.3f}")
    adapter, ids = api.export(run_dir=run, out=scratch / "peft", format="peft"), torch.arange(300, 4000, 37)[None]
    with torch.no_grad():
        ours, base = Bundle(api.export(run_dir=run, out=scratch / "bundle")).model(ids), _theirs(args.model)
        moved = (base(ids).logits - ours).abs().max()
        gap = (PeftModel.from_pretrained(base, adapter)(ids).logits - ours).abs().max()
    print(f"Largest difference from our logits: {gap:.1e} in PEFT, and {moved:.1f} without the adapter")
    assert summary["val_loss"] < summary["initial_val_loss"] and gap < 1e-3


def _theirs(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def main() -> None:
    checks = {check.__name__: check for check in (bundle, gguf, lora)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chats", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--checks", nargs="+", choices=checks, default=list(checks))
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    for name in args.checks:
        with tempfile.TemporaryDirectory() as scratch:
            checks[name](args, Path(scratch))


if __name__ == "__main__":
    main()
