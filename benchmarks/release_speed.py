"""Tokens per second and peak memory of `fit`, beside those of another checkout, in turns.

    python benchmarks/release_speed.py ../other-checkout TEXT [--rounds 3] [--steps 200] [FLAGS OF FIT]

The other checkout prepares the run, so both train the same plan. Keep the machine idle.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from racing.processes import HERE


def run(checkout: Path, command: str, folder: Path, *flags: object) -> float:
    """The peak resident memory, in MB."""
    line = [sys.executable, "-P", "-m", f"niels_gpt.{command}", "--stage=pretrain", f"--run-dir={folder}", *flags]
    variables = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    with (log := folder.with_suffix(".log")).open("w") as file:
        process = subprocess.Popen(list(map(str, line)), env=variables, stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log.read_text())
    return usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200)
    args, flags = parser.parse_known_args()
    checkouts = {"other": args.other, "this": HERE}
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in checkouts}
    with tempfile.TemporaryDirectory() as scratch:
        prepared, folder = Path(scratch, "prepared"), Path(scratch, "run")
        run(args.other, "prepare", prepared, "--text", args.text, *flags)
        for name, checkout in checkouts.items():  # the first step settles the micro-batch, so each takes its own
            run(checkout, "fit", shutil.copytree(prepared, Path(scratch, name)), "--steps=1", "--set=auto=false")
        for turn in range(args.rounds):
            for name in sorted(checkouts, reverse=turn % 2 == 1):
                shutil.rmtree(folder, ignore_errors=True)
                begun = Path(scratch, name)
                memory = run(checkouts[name], "fit", shutil.copytree(begun, folder), f"--steps={args.steps + 1}")
                first, last = (json.loads((each / "pretrain/summary.json").read_text()) for each in (begun, folder))
                speed = (last["tokens"] - first["tokens"]) / (last["train_seconds"] - first["train_seconds"])
                found[name].append((speed, memory))
                print(f"{name:5} {speed:9,.0f} tokens/s {memory:7,.0f} MB, loss {last['val_loss']:.3f}", flush=True)
    for column, measure in enumerate(("Tokens per second", "Peak memory")):
        this, other = (median(row[column] for row in found[name]) for name in ("this", "other"))
        print(f"{measure}: {this:,.0f} against {other:,.0f}, a ratio of {this / other:.3f} (medians)")


if __name__ == "__main__":
    main()
