"""What the benchmarks share: running a command, opening a bundle, reading public data, and timing."""

import gzip
import json
import os
import runpy
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

THIS_CHECKOUT = Path(__file__).resolve().parents[1]
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def start_command(name: str, *flags: object, checkout: Path = THIS_CHECKOUT, **options: Any) -> subprocess.Popen[bytes]:
    """Start a command of niels-gpt in a new process, with the code of `checkout`. The options are Popen's."""
    line = [sys.executable, "-P", "-m", f"niels_gpt.{name}", *map(str, flags)]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())} | options.pop("env", {})
    return subprocess.Popen(line, env=environment, **options)


def run_command(name: str, *flags: object, checkout: Path = THIS_CHECKOUT) -> None:
    """Run a command, and show its output only if it fails."""
    process = start_command(name, *flags, checkout=checkout, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output, _ = process.communicate()
    if process.returncode:
        sys.exit(f"{name} of {checkout} failed:\n{output.decode()}")


def fit(run: Path, *flags: object) -> tuple[float, dict[str, Any]]:
    """Run SFT, and return the seconds from the start of Python to its end, and the stage's summary."""
    started = time.perf_counter()
    if start_command("fit", "--stage=sft", "--run-dir", run, *flags, stdout=sys.stderr).wait():
        sys.exit("fit failed")
    return time.perf_counter() - started, read_json(run / "sft/summary.json")


def duration(text: str) -> float:
    """Parse a time such as 25s, 10m or 1h into seconds."""
    if text[-1:] not in (units := {"s": 1, "m": 60, "h": 3600}):
        raise ValueError(text)
    return float(text[:-1]) * units[text[-1]]


def sets(values: dict[str, Any]) -> list[str]:
    return [f"--set={key}={value}" for key, value in values.items()]


class Bundle:
    """A loaded bundle. `functions` has those of its own `inference.py`."""

    def __init__(self, folder: Path, quantize: str | None = None) -> None:
        self.functions = SimpleNamespace(**runpy.run_path(str(folder / "inference.py")))
        self.model, self.tokenizer = self.functions.load_bundle(folder, quantize)

    def complete(self, text: str, cap: int) -> dict[str, Any]:
        return self.functions.complete(self.model, self.tokenizer, text, cap)

    def answer(self, prompts: Sequence[str], cap: int, **options: Any) -> list[dict[str, Any]]:
        return self.functions.generate_batch(self.model, self.tokenizer, list(map(user_turn, prompts)), cap, **options)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids


def user_turn(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def read_text(path: Path) -> str:
    """Read a UTF-8 file, which may be gzipped."""
    with (
        gzip.open(path, "rt", encoding="utf-8-sig") if path.suffix == ".gz" else path.open(encoding="utf-8-sig") as file
    ):
        return file.read()


def read_books(folder: Path) -> list[str]:
    return [read_text(file) for file in sorted(folder.iterdir()) if file.is_file()]


def read_json(path: Path) -> Any:
    return json.loads(read_text(path))


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in read_text(path).split("\n") if line]


def write_lines(path: Path, rows: list[Any]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def even_sample(rows: list[Any], count: int) -> list[Any]:
    count = min(count, len(rows))
    return [rows[number * len(rows) // count] for number in range(count)]


def middle(book: str, characters: int) -> str:
    return book[max(0, len(book) - characters) // 2 :][:characters]


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    """Return the seconds that a call took, and its result."""
    started = time.perf_counter()
    result = work(*arguments, **options)
    return time.perf_counter() - started, result


def decoding_speed(generate: Callable[[int], list[int]], cap: int) -> float:
    """Return the tokens a second after the first. `generate` takes a cap, and returns the ids that it has made."""
    (first, _), (whole, ids) = timed(generate, 1), timed(generate, cap)
    if len(ids) < cap // 4:
        sys.exit(f"The model stopped after {len(ids)} tokens, which are too few to time.")
    return (len(ids) - 1) / (whole - first)
