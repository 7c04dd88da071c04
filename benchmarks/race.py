"""The race: the bits per byte that we, nanochat and an earlier release reach on held-out books in the same time.

    python benchmarks/race.py BOOKS [PART...] --nanochat PATH --release PATH --times 2m 8m 32m

BOOKS has the folders `train` and `heldout`. Results are kept in --work as they come, so any part can be run alone and
none is run twice. `search`, `nanochat`, `ours` and `release` need an idle machine. README.md has the method.
"""

import argparse
import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from common import THIS_CHECKOUT, Bundle, duration, read_books, read_json, run_command, start_command
from racing.drawing import draw, print_table
from racing.results import Results
from racing.scoring import bits_per_byte
from racing.search import KNOBS, descend, scale_model
from racing.setting import Setting
from racing.texts import for_scoring, peer_data

from niels_gpt import api

PARTS = ("search", "nanochat", "ours", "release", "score", "plot")
TIMING_SECONDS = 6
MAX_BITS_PER_BYTE = 100.0  # A trial that has diverged gets this.

Record = dict[str, Any]


def cold_environment(empty_folder: str) -> dict[str, str]:
    """A process with these variables runs on the CPU and finds nothing compiled, so that compiling counts."""
    return {"CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_CACHE_DIR": empty_folder, "TMPDIR": empty_folder}


class Race:
    """Each public method is one of the parts."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.work, self.seconds = args, args.work.absolute(), max(args.times)
        self.results = Results(self.work / "results.json")
        self.peer_changes = {name: yaml.safe_load(value) for name, value in (one.split("=") for one in args.peer_set)}

    def search(self) -> None:
        def trial(setting: Setting) -> float:
            data = peer_data(self.args.books, self.work, setting.vocabulary)
            self._ask_nanochat("train", setting, "search", tokens=data.search_train, seconds=self.args.trial)
            found = self._ask_nanochat("score", setting, "search", documents=data.tuning)
            return found["bits_per_byte"] if math.isfinite(found["bits_per_byte"]) else MAX_BITS_PER_BYTE

        def loss(setting: Setting) -> float:
            small = scale_model(setting, self.args.trial / self.seconds)
            return self.results.once("trials", key_of(self.args.trial, small), trial, small)

        def tokens_in_time(setting: Setting) -> float:
            tokens, seconds = peer_data(self.args.books, self.work, setting.vocabulary).search_train, TIMING_SECONDS
            job = "train", setting, "search"
            run = self.results.once(
                "speeds", key_of(seconds, setting), self._ask_nanochat, *job, tokens=tokens, seconds=seconds
            )
            return run["tokens_per_second"] * (self.seconds - run["seconds_to_first_step"])

        best = Setting(**self.peer_changes)
        if "precision" not in self.peer_changes:
            best = max(best, replace(best, precision="bf16"), key=tokens_in_time)
        best = descend(best, self.args.knobs, loss, self.args.turns)
        if "compile" not in self.peer_changes:
            best = max(best, replace(best, compile=True), key=tokens_in_time)
        self.results.put("best", "nanochat", asdict(best))

    def nanochat(self) -> None:
        def train(setting: Setting, seconds: float, key: str) -> Record:
            tokens = peer_data(self.args.books, self.work, setting.vocabulary).train
            run = self._ask_nanochat("train", setting, key, tokens=tokens, seconds=seconds, started=time.time())
            return run | {"trainer": "nanochat", "budget": seconds, "setting": asdict(setting)}

        best = Setting(**self.results.section("best").get("nanochat", {}) | self.peer_changes)
        for seconds in self.args.times:
            key = key_of(seconds, setting := scale_model(best, seconds / self.seconds))
            self.results.once("runs", key, train, setting, seconds, key)

    def ours(self) -> None:
        for seconds in self.args.times:
            self._race_checkout("ours", THIS_CHECKOUT, seconds)

    def release(self) -> None:
        for seconds in self.args.times:
            self._race_checkout("release", self.args.release, seconds)

    def score(self) -> None:
        for key, run in self.results.section("runs").items():
            if "bits_per_byte" not in run:
                found = self._score_nanochat(key, run) if run["trainer"] == "nanochat" else self._score_ours(key, run)
                self.results.put("runs", key, run | found)

    def plot(self) -> None:
        runs = {key: run for key, run in self.results.section("runs").items() if "bits_per_byte" in run}
        print_table(runs)
        draw(runs, self.args.plot or self.work / "race.png")

    def _folder(self, key: str) -> Path:
        return self.work / re.sub(r"[^\w.]+", "-", key)

    def _ask_nanochat(self, function: str, setting: Setting, key: str, **arguments: Any) -> Record:
        """Call a function of `racing/nanochat_trainer.py` in a new process."""
        (folder := self._folder(key)).mkdir(parents=True, exist_ok=True)
        job = json.dumps({"setting": asdict(setting), "folder": folder, **arguments}, default=str)
        path = os.pathsep.join([str(Path(__file__).resolve().parent), str(self.args.nanochat.absolute())])
        with TemporaryDirectory(ignore_cleanup_errors=True) as empty:
            environment = os.environ | cold_environment(empty) | {"PYTHONPATH": path}
            line = [sys.executable, "-m", "racing.nanochat_trainer", function, job]
            return json.loads(subprocess.check_output(line, env=environment).splitlines()[-1])

    def _race_checkout(self, trainer: str, checkout: Path, seconds: float) -> None:
        key = " ".join([trainer, f"{seconds:g}s", *self.args.set])
        self.results.once("runs", key, lambda: {"trainer": trainer} | self._fit(checkout, seconds, self._folder(key)))

    def _fit(self, checkout: Path, seconds: float, folder: Path) -> Record:
        """Run `prepare`, and then `fit` on the clock."""
        shutil.rmtree(folder, ignore_errors=True)  # A run that was cut short would resume.
        flags = ["--config=auto", "--stage=pretrain", f"--time={seconds}s", f"--text={self.args.books / 'train'}"]
        flags += [f"--run-dir={folder / 'run'}", *(f"--set={override}" for override in ["device=cpu", *self.args.set])]
        run_command("prepare", *flags, checkout=checkout)
        with TemporaryDirectory(ignore_cleanup_errors=True) as empty:
            started = time.monotonic()
            if start_command("fit", *flags, checkout=checkout, env=cold_environment(empty), stdout=sys.stderr).wait():
                sys.exit("fit failed")
            took = time.monotonic() - started
        stage = folder / "run/pretrain"
        record = read_json(stage / "resolved_settings.json")["record"]
        figures = {"seconds": took, "tokens": read_json(stage / "summary.json")["tokens"], "context": record["seq_len"]}
        return {"budget": seconds, **figures, "model": record["model"]}

    def _score_nanochat(self, key: str, run: Record) -> Record:
        setting = Setting(**run["setting"])
        documents = peer_data(self.args.books, self.work, setting.vocabulary).held_out
        return self._ask_nanochat("score", setting, key, documents=documents)

    def _score_ours(self, key: str, run: Record) -> Record:
        with TemporaryDirectory() as scratch:
            bundle = Bundle(api.export(model=self._folder(key) / "run/pretrain/best.ckpt", out=Path(scratch, "bundle")))
        text = for_scoring(read_books(self.args.books / "heldout"), bundle.tokenizer)
        return {
            "bits_per_byte": bits_per_byte(bundle.model, text, run["context"]),
            "parameters": sum(weight.numel() for weight in bundle.model.parameters()),
        }


def key_of(seconds: float, setting: Setting) -> str:
    """Name a run of nanochat by what differs from its starting setting."""
    usual = asdict(Setting())
    changes = [f"{name}={value}" for name, value in asdict(setting).items() if value != usual[name]]
    return " ".join(["nanochat", f"{seconds:g}s", *changes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("books", type=Path)
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all, in this order)")
    add("--nanochat", type=Path, help="a copy of karpathy/nanochat; without it, that peer is left out")
    add("--release", type=Path, help="a checkout of an earlier niels-gpt, which races like a peer")
    add("--work", type=Path, default=Path("runs/race"), help="for results.json and the weights")
    add("--times", type=duration, nargs="+", default=[120, 480, 1920], help="each trainer gets a run of each")
    add("--trial", type=duration, default=25, help="the length of each trial of the search (default: 25s)")
    add("--knobs", nargs="+", choices=KNOBS, default=list(KNOBS), help="the settings that the search varies")
    add("--turns", type=int, default=2, help="how far the search may move each of them")
    add("--peer-set", metavar="NAME=VALUE", action="append", default=[], help="a field of racing/setting.py")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="for all runs of niels-gpt")
    add("--plot", type=Path, help="default: race.png in --work")
    args = parser.parse_intermixed_args()
    needs = {"search": "nanochat", "nanochat": "nanochat", "release": "release"}
    possible = [part for part in PARTS if part not in needs or getattr(args, needs[part])]
    for part in set(args.parts) - set(possible):
        parser.error(
            f"{part} needs --{needs[part]} PATH" if part in needs else f"{part} is not one of {', '.join(PARTS)}"
        )
    race = Race(args)
    for part in args.parts or possible:
        getattr(race, part)()


if __name__ == "__main__":
    main()
