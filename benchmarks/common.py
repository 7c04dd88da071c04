"""What the benchmarks of fine-tuning share: the command in a fresh process, and llama.cpp's server."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fit(run: Path, *flags: Any, stage: str = "sft") -> tuple[float, dict[str, Any]]:
    """The seconds by the wall, from the start of Python to its end, and the stage's summary."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "niels_gpt.fit", "--stage", stage, "--run-dir", run, *flags]
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    return time.perf_counter() - started, json.loads((run / stage / "summary.json").read_text())


def write_lines(path: Path, rows: list[Any]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def llama_server(folder: Path, *options: str) -> Any:
    """On loopback, as the tests start it."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    from llama_cpp import F32_ATTENTION, serving

    return serving(folder, "--jinja", *F32_ATTENTION, *options)
