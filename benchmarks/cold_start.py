"""Time every command and API function in a new process, on a small and a large input.

    python benchmarks/cold_start.py BOOKS/train SQL.jsonl [--sizes small large] [--through command api]

Small is a tiny model, one book and 100 chats. Large is all of the books, and SmolLM2-135M-Instruct with all of the
chats. `fit` takes two steps, so its time is that of starting and ending. Keep the machine idle.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import BASE, read_lines, timed, write_lines

ONLY_COMMANDS, ONLY_FUNCTIONS = {"generate", "chat", "doctor", "sweep"}, {"load", "load_settings"}
POSITIONAL = {"prompt", "runs"}

Job = tuple[str, str, dict[str, Any]]  # what the table calls it, the command, and its flags


def jobs(work: Path, books: Path, rows: list[Any], large: bool) -> Iterator[Job]:
    chats = [{"prompt": f"{row['columns']}\n{row['question']}", "answer": row["sql"]} for row in rows]
    train = write_lines(work / "train.jsonl", chats[64:] if large else chats[64:164])
    test = write_lines(work / "test.jsonl", chats[: 64 if large else 8])
    text = {"stage": "pretrain", "run_dir": work / "text", "text": books if large else min(books.iterdir())}
    run = work / "chats"
    sft = {"stage": "sft", "run_dir": run, "chat": train, "init": BASE if large else work / "text"}
    yield "prepare", "prepare", text
    yield "load_settings", "load_settings", text
    yield "fit, pretraining", "fit", text | {"steps": 2}
    yield "fit, SFT", "fit", sft | {"steps": 2} | ({"config": "task"} if large else {})
    yield "report", "report", {"runs": run}
    model = {"model": run / "sft/last.ckpt"}
    yield "evaluate", "evaluate", model | {"chat": test}
    yield "predict", "predict", model | {"input": test, "out": work / "answers.csv", "max_new_tokens": 32}
    for format in ("bundle", "transformers", "gguf"):
        yield f"export, {format}", "export", model | {"format": format, "out": work / format}
    yield "export, gguf in q8_0", "export", model | {"format": "gguf", "dtype": "q8_0", "out": work / "q8_0"}
    yield "load", "load", model
    yield "generate", "generate", model | {"prompt": "Hello", "max_new_tokens": 16}
    yield "chat", "chat", model | {"max_new_tokens": 16}
    if not large:  # These two take no input.
        yield "doctor", "doctor", {}
        yield "sweep", "sweep", {"run_dir": work / "sweep", "measure": "0.2s"}


def seconds(name: str, flags: dict[str, Any], through: str) -> float:
    if through == "api":
        values = {key: str(x) if isinstance(x, Path) else x for key, x in flags.items()}
        spelled = (repr(x) if key in POSITIONAL else f"{key}={x!r}" for key, x in values.items())
        arguments = ["-c", f"from niels_gpt import api; api.{name}({', '.join(spelled)})"]
    else:
        spelled = (str(x) if key in POSITIONAL else f"--{key.replace('_', '-')}={x}" for key, x in flags.items())
        arguments = ["-m", f"niels_gpt.{name}", *spelled]
    took, done = timed(subprocess.run, [sys.executable, *arguments], input="Hello\n", capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr}")
    return took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("books", type=Path)
    parser.add_argument("sql", type=Path)
    parser.add_argument("--sizes", nargs="+", choices=["small", "large"], default=["small", "large"])
    parser.add_argument("--through", nargs="+", choices=["command", "api"], default=["command", "api"])
    args = parser.parse_args()
    print(f"Importing torch takes {timed(subprocess.run, [sys.executable, '-c', 'import torch'])[0]:.1f} s.")
    for size in args.sizes:
        for through in args.through:
            print(f"\n| {size}, through the {through} | Seconds |\n| --- | --- |")
            with tempfile.TemporaryDirectory() as work:
                for title, name, flags in jobs(Path(work), args.books, read_lines(args.sql), size == "large"):
                    if name not in (ONLY_COMMANDS if through == "api" else ONLY_FUNCTIONS):
                        print(f"| {title} | {seconds(name, flags, through):.1f} |", flush=True)


if __name__ == "__main__":
    main()
