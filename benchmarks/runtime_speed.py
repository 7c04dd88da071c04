"""The speed of a bundle beside Transformers and llama.cpp, as a Markdown table for each model.

    python benchmarks/runtime_speed.py FOLDER_OF_BOOKS [--models laptop M...] [--measures NAME...] [--rounds 3]

`laptop` stands for that preset's shape after one step of training. The prompts are passages of the books. Runtimes take
turns, and each result is the median of the rounds. `llama-bench` must be on PATH or in .tools. Keep the machine idle.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from common import BASE, THIS_CHECKOUT, Bundle, decoding_speed, middle, read_books, timed, write_lines

from niels_gpt import api

PROMPT_TOKENS, NEW_TOKENS, LONG_PROMPT_TOKENS = 32, 96, 448
BATCH_PROMPT_TOKENS, BATCH_NEW_TOKENS = range(8, 72, 4), 48
SCORED_CHARACTERS = 6000  # of each book

THEIR_SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
folder, prompt = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
print(tokenizer.decode(model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=1)[0, -1:]), flush=True)
"""
LOADING_SCRIPT = """
import sys
from niels_gpt import api
print(api.load(sys.argv[1], device="cpu").complete(sys.argv[2], cap=1), flush=True)
"""
FIRST_TOKEN = "--stream", "--max-new-tokens", 1, "--device", "cpu"


class Subject:
    """A model in each runtime's format, which is made when a measure first needs it."""

    def __init__(self, model: str | Path, books: list[str], folder: Path, rounds: int) -> None:
        self.model, self.books, self.folder, self.rounds = model, books, folder, rounds
        self.fp32, self.int8 = (Bundle(self.exported("bundle"), quantize) for quantize in (None, "int8"))
        self.ids = self.fp32.encode(" ".join(middle(books[0], 20_000).split()))

    def passage(self, number: int, tokens: int) -> str:
        return self.fp32.tokenizer.decode(self.ids[100 * number :][:tokens])

    def medians(self, *runs: Callable[[], float]) -> list[float]:
        """The first round only warms up."""
        rounds = [[run() for run in runs] for _ in range(1 + self.rounds)]
        return [statistics.median(values) for values in zip(*rounds[1:], strict=True)]

    def exported(self, format: str, dtype: str | None = None) -> Path:
        if not (self.folder / format).exists():
            api.export(model=self.model, format=format, dtype=dtype, out=self.folder / format)
        return self.folder / format

    @cached_property
    def theirs(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self.exported("transformers"), dtype=torch.float32)

    @torch.inference_mode()
    def their_ids(self, prompts: list[list[int]], cap: int) -> list[list[int]]:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        return self.theirs.generate(ids, attention_mask=mask, max_new_tokens=cap, do_sample=False)[:, width:].tolist()


def decoding(subject: Subject) -> Iterator[str]:
    prompt = subject.passage(0, PROMPT_TOKENS)
    result = subject.fp32.complete(prompt, NEW_TOKENS)

    def ours(bundle: Bundle) -> float:
        return decoding_speed(lambda cap: bundle.complete(prompt, cap)["generated_token_ids"], NEW_TOKENS)

    def their_ids(cap: int) -> list[int]:
        return subject.their_ids([result["prompt_token_ids"]], cap)[0]

    def llama_cpp() -> float:
        """The better of its two attention kernels counts. It feeds random tokens, and so is spared choosing them."""
        program = shutil.which("llama-bench") or THIS_CHECKOUT / ".tools/llama.cpp/bin/llama-bench"
        model = subject.exported("gguf", "q8_0") / "model.gguf"
        options = f"-p 0 -d {PROMPT_TOKENS} -n {NEW_TOKENS - 1} -t {torch.get_num_threads()} -fa 0,1 -r 1 -o json"
        output = subprocess.run([program, "-m", model, *options.split()], capture_output=True, check=True).stdout
        return max(run["avg_ts"] for run in json.loads(output))

    theirs = partial(decoding_speed, their_ids, NEW_TOKENS)
    fp32, their_fp32, int8, q8_0 = subject.medians(
        partial(ours, subject.fp32), theirs, partial(ours, subject.int8), llama_cpp
    )
    same = "the same tokens" if their_ids(NEW_TOKENS) == result["generated_token_ids"] else "OTHER TOKENS"
    yield table_row(f"FP32 decoding, tokens/s ({same})", fp32, "Transformers", their_fp32)
    yield table_row("int8 decoding, tokens/s", int8, "Transformers in FP32", their_fp32)
    yield table_row("int8 decoding, tokens/s", int8, "llama.cpp's Q8_0", q8_0)


def long_prompt(subject: Subject) -> Iterator[str]:
    def seconds(bundle: Bundle) -> float:
        return timed(bundle.complete, subject.passage(0, LONG_PROMPT_TOKENS), 1)[0]

    int8, fp32 = subject.medians(partial(seconds, subject.int8), partial(seconds, subject.fp32))
    yield table_row(f"A prompt of {LONG_PROMPT_TOKENS} tokens in int8, s", int8, "ours in FP32", fp32)


def int8_cost(subject: Subject) -> Iterator[str]:
    text = write_lines(
        subject.folder / "text.jsonl", [{"text": middle(book, SCORED_CHARACTERS)} for book in subject.books]
    )
    int8, fp32 = (
        api.evaluate(model=subject.model, text=text, quantize=quantize, device="cpu")["text"]["bits_per_byte"]
        for quantize in ("int8", None)
    )
    yield f"| int8 bits per byte | {int8:.4f} | ours in FP32: {fp32:.4f} | {int8 / fp32 - 1:+.2%} |"


def batch(subject: Subject) -> Iterator[str]:
    prompts = [subject.passage(number, tokens) for number, tokens in enumerate(BATCH_PROMPT_TOKENS)]
    results = subject.fp32.answer(prompts, BATCH_NEW_TOKENS)
    prompt_ids, answers = ([result[key] for result in results] for key in ("prompt_token_ids", "generated_token_ids"))
    tokens = sum(map(len, answers))
    ours, theirs = subject.medians(
        lambda: tokens / timed(subject.fp32.answer, prompts, BATCH_NEW_TOKENS)[0],
        lambda: tokens / timed(subject.their_ids, prompt_ids, BATCH_NEW_TOKENS)[0],
    )
    padded = subject.their_ids(prompt_ids, BATCH_NEW_TOKENS)
    same = sum(ids == other[: len(ids)] for ids, other in zip(answers, padded, strict=True))
    yield table_row(
        f"{len(prompts)} unequal prompts, tokens/s ({same} with the same tokens)", ours, "Transformers", theirs
    )


def first_output(*arguments: object) -> float:
    """Start Python on the CPU, and return the seconds until it prints."""
    command, started = [sys.executable, *map(str, arguments)], time.perf_counter()
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
        assert process.stdout and process.stdout.read(1), f"no output from {command}"
        elapsed = time.perf_counter() - started
        process.stdout.read()
    assert process.returncode == 0, f"{command} failed"
    return elapsed


def start(subject: Subject) -> Iterator[str]:
    prompt = "Who are you?"
    script = subject.exported("bundle") / "inference.py"
    ours, theirs = subject.medians(
        partial(first_output, script, "--complete", prompt, *FIRST_TOKEN),
        partial(first_output, "-c", THEIR_SCRIPT, subject.exported("transformers"), prompt),
    )
    yield table_row("Command start to first token, s", ours, "a Transformers script", theirs)


def loaded(subject: Subject) -> Iterator[str]:
    prompt, model = subject.passage(0, PROMPT_TOKENS), api.load(subject.model, device="cpu")
    script = subject.exported("bundle") / "inference.py"
    ours, theirs = subject.medians(
        partial(first_output, "-c", LOADING_SCRIPT, subject.model, prompt),
        partial(first_output, script, "--complete", prompt, *FIRST_TOKEN),
    )
    yield table_row("`api.load`: start to first token, s", ours, "the bundle's command", theirs)

    def speed(complete: Callable[..., dict[str, Any]]) -> float:
        return decoding_speed(lambda cap: complete(prompt, cap=cap)["generated_token_ids"], NEW_TOKENS)

    ours, theirs = subject.medians(
        partial(speed, partial(model.complete, details=True)), partial(speed, subject.fp32.complete)
    )
    yield table_row("`api.load`: decoding, tokens/s", ours, "the bundle", theirs)


def table_row(name: str, ours: float, baseline: str, theirs: float) -> str:
    first, second = (f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}" for value in (ours, theirs))
    return f"| {name} | {first} | {baseline}: {second} | {ours / theirs:.2f} |"


def laptop_model(books: Path, run: Path) -> Path:
    overrides = {"device": "cpu", "pretrain.batch_size": 1, "pretrain.eval_tokens": 512, "pretrain.sample_tokens": 1}
    api.fit("laptop", stage="pretrain", text=books, steps=1, run_dir=run, overrides=overrides)
    return run / "pretrain/last.ckpt"


MEASURES = {each.__name__: each for each in (decoding, long_prompt, int8_cost, batch, start, loaded)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("books", type=Path, help="a folder of text that the models were not trained on")
    parser.add_argument("--models", nargs="+", default=["laptop", BASE])
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"Threads: {torch.get_num_threads()}; torch {torch.__version__}; Transformers {transformers.__version__}")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            model = laptop_model(args.books, Path(folder, "run")) if name == "laptop" else name
            subject = Subject(model, read_books(args.books), Path(folder), args.rounds)
            rows = [row for measure in args.measures for row in MEASURES[measure](subject)]
            print(f"\n| {name} | Ours | Beside | Ratio |", "| --- | --- | --- | --- |", *rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
