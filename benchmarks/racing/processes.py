"""Starting the trainers' processes and our own commands."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from racing.setting import Setting

BENCHMARKS = Path(__file__).resolve().parent.parent
HERE = BENCHMARKS.parent
LLAMA_PEERS = ("litgpt", "transformers")  # they train the same model as we do
PEERS = (*LLAMA_PEERS, "nanochat")

Ask = Callable[..., dict[str, Any]]


@contextmanager
def environment(cold: bool, checkout: Path = HERE) -> Iterator[dict[str, str]]:
    """On the CPU. A `cold` process finds nothing that was compiled before, so that compiling counts."""
    paths = os.pathsep.join(filter(None, [str(BENCHMARKS), str(checkout.absolute()), os.environ.get("PYTHONPATH")]))
    with TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        caches = {"TORCHINDUCTOR_CACHE_DIR": empty, "TMPDIR": empty} if cold else {}
        yield os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""} | caches


@contextmanager
def worker(trainer: str, peers_python: str, folder: Path, cold: bool = False) -> Iterator[Ask]:
    """Yield `ask(job, setting, **arguments)`, which runs a function of `jobs.py` with that trainer."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [peers_python if trainer in PEERS else sys.executable, "-m", "racing.worker", trainer]
    log, pipe = folder / f"{trainer}.log", subprocess.PIPE
    with (
        log.open("a") as errors,
        environment(cold) as variables,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=variables, text=True) as process,
    ):

        def ask(job: str, setting: Setting, **arguments: Any) -> dict[str, Any]:
            assert process.stdin and process.stdout
            request = {"job": job, "setting": asdict(setting), "folder": folder, **arguments}
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or "null") or sys.exit(f"{trainer} failed: see {log}")

        yield ask


def our_command(
    name: str, *flags: object, log: Path, meanwhile: Callable[[float], None] | None = None, checkout: Path = HERE
) -> str:
    """What the command prints. While it runs, `meanwhile` is given the seconds since its start."""
    log.parent.mkdir(parents=True, exist_ok=True)
    command, output = [sys.executable, "-P", "-m", f"niels_gpt.{name}", *map(str, flags)], log.with_suffix(".out")
    with log.open("a") as errors, output.open("w") as results, environment(True, checkout) as variables:
        started = time.monotonic()
        with subprocess.Popen(command, stdout=results, stderr=errors, env=variables) as process:
            while meanwhile and process.poll() is None:
                meanwhile(time.monotonic() - started)
                time.sleep(0.2)
    if process.returncode:
        sys.exit(f"{name} failed: see {log}")
    return output.read_text()


def sets(values: dict[str, Any]) -> list[str]:
    return [f"--set={key}={value}" for key, value in values.items()]
