"""One request at a time in int8, beside `llama-server` with the same model in Q8_0, on the CPU.

    python benchmarks/one_request.py RUN QUESTIONS.jsonl --work runs/request

A prompt holds all of a row's columns, as in `predict`. Both sides get the model's schema, if it has one.
The server runs once with each kind of n-gram drafting, and its best counts. Keep the machine idle.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import torch
from common import even_sample, read_lines, timed, user_turn

from niels_gpt import api

CAP, WARM_UP_ROWS = 128, 4
# The server's own n-grams and drafts are far longer than these answers, so they are set shorter.
DRAFTING = [
    "--spec-type none",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3",
    "--spec-type ngram-cache --spec-draft-n-max 4",
    "--spec-type ngram-mod --spec-ngram-mod-n-match 2 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 3",
    "--spec-type ngram-mod --spec-ngram-mod-n-match 3 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 7",
]

Ask = Callable[[str], str]


@contextmanager
def llama_server(model: Path, drafting: str, schema: Any) -> Iterator[Ask]:
    """Start the server on a free port of this machine, and yield a function that asks it."""
    command = ["llama-server", "--model", str(model), "--host", "127.0.0.1", "--port", "0", "--offline"]
    command += ["--ctx-size", "1024", "--parallel", "1", "--threads", str(torch.get_num_threads()), *drafting.split()]
    log = model.parent.with_suffix(".log")
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not (ready := re.search(r"listening on (http://127.0.0.1:\d+)\s", log.read_text(errors="replace"))):
                if server.poll() is not None:
                    sys.exit(f"llama-server failed: see {log}")
                time.sleep(0.05)

            def ask(prompt: str) -> str:
                body = {"messages": user_turn(prompt), "temperature": 0, "max_tokens": CAP}
                body |= {"json_schema": schema} if schema else {}
                request = Request(f"{ready[1]}/v1/chat/completions", json.dumps(body).encode())
                with build_opener(ProxyHandler({})).open(request) as response:
                    return json.load(response)["choices"][0]["message"]["content"]

            yield ask
        finally:
            server.kill()


def measure(ask: Ask, prompts: list[str]) -> tuple[float, list[str]]:
    """Return the mean seconds of a request, and the answers. The first rows only warm up, and fill the n-grams."""
    results = [timed(ask, prompt) for prompt in prompts][WARM_UP_ROWS:]
    return sum(seconds for seconds, _ in results) / len(results), [text for _, text in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("rows", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--count", type=int, default=16)
    args = parser.parse_args()
    prompts = [
        "\n".join(f"{name}: {value}" if len(row) > 1 else value for name, value in row.items())
        for row in even_sample(read_lines(args.rows), args.count + WARM_UP_ROWS)
    ]
    gguf = api.export(model=args.model, format="gguf", dtype="q8_0", out=args.work / "gguf") / "model.gguf"
    model = api.load(args.model, device="cpu", quantize="int8")
    schema = model.model.task.get("schema")
    ours, answers = measure(lambda prompt: model.generate(prompt, cap=CAP, schema=schema), prompts)
    print(f"ours: {ours:.3f} s a request", flush=True)
    for drafting in DRAFTING:
        with llama_server(gguf, drafting, schema) as ask:
            theirs, texts = measure(ask, prompts)
        same = sum(map(str.__eq__, answers, texts))
        print(f"{drafting}: {theirs:.3f} s, {theirs / ours:.2f} times ours; {same} answers are the same", flush=True)


if __name__ == "__main__":
    main()
