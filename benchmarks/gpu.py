"""Check and time niels-gpt on this machine's GPU, and write one Markdown page to paste into an issue.

    pip install . pytest hypothesis transformers peft
    python benchmarks/gpu.py

It needs no network and no data. It goes on after a part fails or runs out of time, and then exits with 1.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

HERE = Path(__file__).resolve().parent
# Each is a function in gpu_parts.py. It gets a process of its own, so that a crash or a hang ends only that part.
PARTS = {
    "doctor": "`doctor`",
    "tests": "The tests marked `gpu`",
    "demo": "The demo, killed and resumed",
    "pretraining": "Pretraining",
    "fine_tuning": "SFT and LoRA, beside Transformers and PEFT",
    "decoding": "Decoding, beside Transformers",
}
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
SECONDS_TO_CLEAN_UP = 15
LOG_LINES = 25


def find_gpu() -> str:
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    sys.exit("torch finds no GPU. `niels-gpt doctor` says why, and --device cpu runs this small on the CPU.")


def run_part(name: str, device: str, seconds: float) -> tuple[str, bool]:
    """Return the part's section of the page, with what it printed before any failure, and whether it passed."""
    started = time.monotonic()
    with TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        folder = Path(temporary).resolve()
        command = [sys.executable, str(HERE / "gpu_parts.py"), name, device]
        with (folder / "out").open("w") as out, (folder / "log").open("w") as log:
            process = subprocess.Popen(command, cwd=folder, env=os.environ | ENVIRONMENT, stdout=out, stderr=log)
        try:
            outcome = "passed" if process.wait(seconds) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
        finally:
            kill_with_children(process)
        text = (folder / "out").read_text("utf-8", errors="replace")
        if outcome != "passed":
            lines = (folder / "log").read_text("utf-8", errors="replace").splitlines()[-LOG_LINES:]
            text += "\nThe end of its log:\n\n```\n" + "".join(f"{line:.300}\n" for line in lines) + "```\n"
    heading = f"## {PARTS[name]}: {outcome} after {time.monotonic() - started:.0f} s"
    return f"{heading}\n\n{without_paths(text, folder)}\n", outcome == "passed"


def kill_with_children(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.wait()


def without_paths(text: str, folder: Path) -> str:
    """The page is meant to be posted, and paths often hold the user's name."""
    for path, name in (folder, "TEMP"), (sys.prefix, "PYTHON"), (HERE.parent, "CLONE"), (Path.home(), "HOME"):
        text = text.replace(f"{path}{os.sep}", f"{name}/")
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "mps", "cpu"], help="default: the GPU; cpu uses tiny models")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="run only these parts")
    parser.add_argument("--minutes", type=float, default=9, help="the time limit of the whole run (default: 9)")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"), help="default: gpu-report.md")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes - SECONDS_TO_CLEAN_UP
    device = args.device or find_gpu()

    page, all_passed = f"# niels-gpt on `{device}`\n\n", True
    for done, name in enumerate(args.only):
        # A part may take nearly twice its even share of the time that is left, and the last takes it all.
        seconds = max(0, deadline - time.monotonic()) * 2 / (len(args.only) - done + 1)
        print(f"Running {name}, for at most {seconds:.0f} s", file=sys.stderr)
        section, passed = run_part(name, device, seconds)
        page += section
        all_passed &= passed
        args.out.write_text(page, "utf-8")
    print(f"Wrote {args.out}. Please paste it into an issue.")
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
