"""The speed of a bundle beside Transformers and llama.cpp, as a Markdown table for each model.

    python benchmarks/runtime_speed.py FOLDER_OF_BOOKS [--models M...] [--measures NAME...] [--rounds 3]

The prompt is a passage of the first book. Runtimes take turns, and each result is the median of the rounds.
`llama-bench` must be on PATH or in .tools. Keep the machine idle.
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
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from common import BASE, THIS_CHECKOUT, Bundle, decoding_speed, middle, read_books

from niels_gpt import api

PROMPT_TOKENS, NEW_TOKENS = 32, 96
LOADING_SCRIPT = """
import sys
from niels_gpt import api
print(api.load(sys.argv[1], device="cpu").complete(sys.argv[2], cap=1), flush=True)
"""
FIRST_TOKEN = "--stream", "--max-new-tokens", 1, "--device", "cpu"


class Subject:
    """A model in each runtime's format, which is made when a measure first needs it."""

    def __init__(self, model: str, book: str, folder: Path, rounds: int) -> None:
        self.model, self.folder, self.rounds = model, folder, rounds
        self.fp32 = Bundle(self.exported("bundle"))
        ids = self.fp32.encode(" ".join(middle(book, 20_000).split()))
        self.prompt = self.fp32.tokenizer.decode(ids[:PROMPT_TOKENS])

    def medians(self, *runs: Callable[[], float]) -> list[float]:
        """The first round only warms up."""
        rounds = [[run() for run in runs] for _ in range(1 + self.rounds)]
        return [statistics.median(values) for values in zip(*rounds[1:], strict=True)]

    def exported(self, format: str, dtype: str | None = None) -> Path:
        if not (self.folder / format).exists():
            api.export(model=self.model, format=format, dtype=dtype, out=self.folder / format)
        return self.folder / format


def decoding(subject: Subject) -> Iterator[str]:
    prompt, quantized = subject.prompt, Bundle(subject.exported("bundle"), "int8")
    result = subject.fp32.complete(prompt, NEW_TOKENS)
    peer: Any = transformers.AutoModelForCausalLM.from_pretrained(subject.exported("transformers"), dtype=torch.float32)

    def ours(bundle: Bundle) -> float:
        return decoding_speed(lambda cap: bundle.complete(prompt, cap)["generated_token_ids"], NEW_TOKENS)

    @torch.inference_mode()
    def their_ids(cap: int) -> list[int]:
        ids = torch.tensor([result["prompt_token_ids"]])
        output = peer.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=cap, do_sample=False)
        return output[0, ids.size(1) :].tolist()

    def llama_cpp() -> float:
        """The better of its two attention kernels counts. It feeds random tokens, and so is spared choosing them."""
        program = shutil.which("llama-bench") or THIS_CHECKOUT / ".tools/llama.cpp/bin/llama-bench"
        model = subject.exported("gguf", "q8_0") / "model.gguf"
        options = f"-p 0 -d {PROMPT_TOKENS} -n {NEW_TOKENS - 1} -t {torch.get_num_threads()} -fa 0,1 -r 1 -o json"
        output = subprocess.run([program, "-m", model, *options.split()], capture_output=True, check=True).stdout
        return max(run["avg_ts"] for run in json.loads(output))

    theirs = partial(decoding_speed, their_ids, NEW_TOKENS)
    fp32, their_fp32, int8, q8_0 = subject.medians(
        partial(ours, subject.fp32), theirs, partial(ours, quantized), llama_cpp
    )
    same = "the same tokens" if their_ids(NEW_TOKENS) == result["generated_token_ids"] else "OTHER TOKENS"
    yield table_row(f"FP32 decoding, tokens/s ({same})", fp32, "Transformers", their_fp32)
    yield table_row("int8 decoding, tokens/s", int8, "Transformers in FP32", their_fp32)
    yield table_row("int8 decoding, tokens/s", int8, "llama.cpp's Q8_0", q8_0)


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


def loaded(subject: Subject) -> Iterator[str]:
    prompt, model = subject.prompt, api.load(subject.model, device="cpu")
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


MEASURES = {"decoding": decoding, "loaded": loaded}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("books", type=Path, help="a folder of text")
    parser.add_argument("--models", nargs="+", default=[BASE])
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"Threads: {torch.get_num_threads()}; torch {torch.__version__}; Transformers {transformers.__version__}")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            subject = Subject(name, read_books(args.books)[0], Path(folder), args.rounds)
            rows = [row for measure in args.measures for row in MEASURES[measure](subject)]
            print(f"\n| {name} | Ours | Beside | Ratio |", "| --- | --- | --- | --- |", *rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
