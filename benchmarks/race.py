"""The race: the bits per byte that we, nanochat, litgpt and Transformers reach on held-out books in the same time.

    python benchmarks/race.py BOOKS [PART ...] --peers-python PYTHON --nanochat PATH

BOOKS has the folders `train` and `heldout`. Results are kept in --work as they come, so any part can be run alone and
none is run twice. All but `tokens`, `score` and `plot` need an idle machine. See docs/results.md.
"""

import argparse
import json
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from racing.drawing import draw, print_table
from racing.processes import HERE, PEERS, our_command, sets, worker
from racing.results import Results
from racing.search import KNOBS, descend, scale_model, ways_to_run
from racing.setting import NANOCHAT_START, Setting
from racing.texts import peer_data, read_books, write_documents

from niels_gpt.config.flags import parse_override
from niels_gpt.config.settings import parse_duration
from niels_gpt.runtime.errors import read_json_object

PARTS = ("tokens", "search", *PEERS, "ours", "release", "estimate", "grid", "score", "plot")
GRID = ("2x64", "2x192", "4x128", "3x192")  # around the 2x128 of `auto`
PRECISIONS = ("fp32", "bf16")
SNAPSHOTS, TIMING_SECONDS = 10, 6
CURVE_EVERY = 32  # points on the way are scored on one window in so many
MAX_BITS_PER_BYTE = 100.0  # for a trial that diverged


class Race:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.work, self.seconds = args, args.work.absolute(), max(args.times)
        self.results = Results(self.work / "results.json")
        self.named = dict(map(parse_override, args.peer_set))

    def tokens(self) -> None:
        peer_data(self.args.books, self.work, Setting(**self.named).vocabulary)

    def search(self) -> None:
        """Transformers starts from litgpt's best, since they train the same model."""
        best = Setting(**self.named)
        for peer in self.args.peers:
            best = self._search(peer, Setting(**NANOCHAT_START | self.named) if peer == "nanochat" else best)
            self.results.put("best", peer, asdict(best))

    def litgpt(self) -> None:
        self._race("litgpt")

    def transformers(self) -> None:
        self._race("transformers")

    def nanochat(self) -> None:
        self._race("nanochat")

    def ours(self) -> None:
        for seconds in self.args.times:
            self._our_run("ours", seconds)

    def release(self) -> None:
        self._our_run("release", self.seconds)

    def grid(self) -> None:
        for seconds in self.args.times:
            for size in self.args.grid:
                self._our_run("grid", seconds, size)

    def estimate(self) -> None:
        """`sweep` is asked about the very settings of our longest run."""
        key, run = self._our_run("ours", self.seconds)
        self.results.once("estimates", key, self._estimate, key, run)

    def score(self) -> None:
        for key, run in self.results.section("runs").items():
            self.results.once("scores", key, self._score, key, run)

    def plot(self) -> None:
        print_table(self.results)
        draw(self.results, self.args.plot or self.work / "race.png")

    def _folder(self, key: str) -> Path:
        return self.work / re.sub(r"[^\w.]+", "-", key)

    def _run(self, key: str, train: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if key not in self.results.section("runs"):
            self.results.forget(key, "scores", "estimates")  # of a run that is being repeated
        return self.results.once("runs", key, train)

    def _our_run(self, trainer: str, seconds: float, size: str = "") -> tuple[str, dict[str, Any]]:
        config = "" if self.args.config == "auto" else self.args.config
        key = " ".join(filter(None, [trainer, f"{seconds:g}s", size, config, *self.args.set]))
        return key, self._run(key, lambda: self._fit(trainer, key, seconds, _size_settings(size) if size else {}))

    def _search(self, peer: str, start: Setting) -> Setting:
        args, seconds = self.args, self.args.trial
        with worker(peer, args.peers_python, self.work / "search", cold=True) as ask:

            def trial(setting: Setting) -> dict[str, Any]:
                data = peer_data(args.books, self.work, setting.vocabulary)
                trained = ask("train", setting, tokens=data.search_train, seconds=seconds)
                loss = ask("score", setting, weights=trained.pop("snapshots")[-1]["file"], documents=data.tuning)
                finite = math.isfinite(loss["bits_per_byte"])
                return trained | {"bits_per_byte": loss["bits_per_byte"] if finite else MAX_BITS_PER_BYTE}

            def loss(setting: Setting) -> float:
                small = scale_model(setting, seconds / self.seconds)
                return self.results.once("trials", _key(peer, seconds, small), trial, small)["bits_per_byte"]

            def tokens_in_time(setting: Setting) -> float:
                tokens = peer_data(args.books, self.work, setting.vocabulary).search_train
                job = {"tokens": tokens, "seconds": (timed := min(seconds, TIMING_SECONDS))}
                speed = self.results.once("speeds", _key(peer, timed, setting), ask, "train", setting, **job)
                return speed["tokens_per_second"] * (self.seconds - speed["seconds_to_first_step"])

            ways = [replace(way, precision=kind) for way in ways_to_run(peer, start, (False,)) for kind in PRECISIONS]
            knobs = [knob for knob in args.knobs if (peer, knob) != ("nanochat", "tied")]
            best = descend(max(ways, key=tokens_in_time), knobs, loss, args.turns)
            return max(ways_to_run(peer, best, (False, True)), key=tokens_in_time)

    def _race(self, peer: str) -> None:
        start = NANOCHAT_START if peer == "nanochat" else {}
        setting = Setting(**self.results.section("best").get(peer, start) | self.named)
        data, key = peer_data(self.args.books, self.work, setting.vocabulary), _key(peer, self.seconds, setting)

        def run() -> dict[str, Any]:
            job = {"tokens": data.train, "seconds": self.seconds, "snapshots": SNAPSHOTS, "started": time.time()}
            with worker(peer, self.args.peers_python, self._folder(key), cold=True) as ask:
                return {
                    "trainer": peer,
                    "budget": self.seconds,
                    "setting": asdict(setting),
                    **ask("train", setting, **job),
                }

        self._run(key, run)

    def _fit(self, trainer: str, key: str, seconds: float, changes: dict[str, Any]) -> dict[str, Any]:
        folder = self._folder(key)
        shutil.rmtree(folder, ignore_errors=True)  # a run that was cut short would resume
        stage, settings = (
            folder / "run/pretrain",
            {"device": "cpu"} | dict(map(parse_override, self.args.set)) | changes,
        )
        flags = [f"--config={self.args.config}", f"--time={seconds}s", "--stage=pretrain", *sets(settings)]
        flags += [f"--text={self.args.books / 'train'}", f"--run-dir={folder / 'run'}"]
        checkout = self.args.release if trainer == "release" else HERE
        our_command("prepare", *flags, log=folder / "prepare.log", checkout=checkout)
        snapshots: list[dict[str, Any]] = []

        def keep_new_checkpoint(elapsed: float) -> None:
            with suppress(FileNotFoundError):
                if not snapshots or not (stage / "best.ckpt").samefile(snapshots[-1]["file"]):
                    os.link(stage / "best.ckpt", kept := folder / f"weights-{len(snapshots)}.ckpt")
                    snapshots.append({"seconds": elapsed, "file": str(kept)})

        started = time.monotonic()
        our_command("fit", *flags, log=folder / "fit.log", meanwhile=keep_new_checkpoint, checkout=checkout)
        keep_new_checkpoint(took := time.monotonic() - started)
        summary, resolved = (read_json_object(stage / f"{name}.json") for name in ("summary", "resolved_settings"))
        figures = {name: summary[name] for name in ("steps", "tokens", "tokens_per_second")}
        plan = {name: resolved["record"][name] for name in ("model", "recipe", "precision", "compiled")}
        return {"trainer": trainer, "budget": seconds, "seconds": took, **figures, **plan, "snapshots": snapshots}

    def _estimate(self, key: str, run: dict[str, Any]) -> dict[str, Any]:
        folder = self._folder(key)
        config = folder / "run/pretrain/resolved_settings.json"
        settings = read_json_object(config)
        fixed = {
            "precision": run["precision"],
            "compile": run["compiled"],
            "pretrain.micro_batch_size": settings["record"]["micro_batch_size"],
            "pretrain.activation_checkpointing": settings["pretrain"]["activation_checkpointing"],
        }
        flags = [f"--config={config}", f"--time={run['budget']}s", f"--run-dir={folder / 'sweep'}", *sets(fixed)]
        measure = f"--measure={min(5, run['budget'] / 20)}s"
        best = json.loads(our_command("sweep", *flags, measure, "--json", log=folder / "sweep.log"))["candidates"][0]
        return {
            "estimated_tokens": best["estimated_tokens"],
            "tokens": run["tokens"],
            "step_tokens_per_second": best["tokens_per_second"],
            "fit_tokens_per_second": run["tokens"] / run["seconds"],
        }

    def _score(self, key: str, run: dict[str, Any]) -> dict[str, Any]:
        """The last weights on all the held-out text. Those before on a sample, scaled so that the last would agree."""
        folder, setting, peer = self._folder(key), Setting(**run.get("setting", {})), run["trainer"] in PEERS
        if peer:
            documents = peer_data(self.args.books, self.work, setting.vocabulary).held_out
        else:
            books = read_books(self.args.books / "heldout")
            documents = write_documents(folder / "heldout.json", books, folder / "run/data/tokenizer")
        points = run["snapshots"][-1:] if run["trainer"] == "grid" else run["snapshots"]
        with worker(run["trainer"] if peer else "our", self.args.peers_python, folder) as ask:
            final = ask("score", setting, weights=points[-1]["file"], documents=documents)
            sampled = [
                ask("score", setting, weights=point["file"], documents=documents, every=CURVE_EVERY)["bits_per_byte"]
                for point in points
            ]
        scale = final["bits_per_byte"] / sampled[-1]
        return final | {
            "curve": [[point["seconds"], loss * scale] for point, loss in zip(points, sampled, strict=True)]
        }


def _key(peer: str, seconds: float, setting: Setting) -> str:
    always, usual = ("depth", "width", "batch", "lr"), asdict(Setting())
    words = [f"{name}={value}" for name, value in asdict(setting).items() if name in always or value != usual[name]]
    return " ".join([peer, f"{seconds:g}s", *words])


def _size_settings(size: str) -> dict[str, Any]:
    if "=" in size:
        return dict(map(parse_override, size.split(",")))
    depth, width = map(int, size.split("x"))
    heads = max(1, width // (32 if width % 64 else 64))
    shape = {"n_layers": depth, "d_model": width, "n_heads": heads, "d_ff": round(width * 8 / 3 / 32) * 32}
    return {f"model.{key}": value for key, value in shape.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("books", type=Path)
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all, in this order)")
    add("--peers-python", default=sys.executable, help="a Python that has litgpt and Transformers")
    add("--nanochat", type=Path, help="a copy of karpathy/nanochat; without it, that peer is left out")
    add("--release", type=Path, help="a checkout of an earlier niels-gpt, which races like a peer")
    add("--work", type=Path, default=Path("runs/race"), help="for results.json, weights and logs")
    add("--times", type=parse_duration, nargs="+", default=[120, 600], help="ours; the peers get the longest")
    add("--trial", type=parse_duration, default=25, help="the length of each trial of the search (default: 25s)")
    add("--knobs", nargs="+", choices=KNOBS, default=list(KNOBS))
    add("--turns", type=int, default=2, help="how far the search may turn each knob")
    add("--peers", nargs="+", choices=PEERS, default=PEERS, help="those to search and, by default, to race")
    add("--peer-set", metavar="NAME=VALUE", action="append", default=[], help="a field of racing/setting.py")
    add("--config", default="auto", help="ours")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="for all our runs")
    add("--grid", nargs="+", default=GRID, help="each DEPTHxWIDTH or KEY=VALUE,KEY=VALUE")
    add("--plot", type=Path, help="default: race.png in --work")
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)}: choose from {', '.join(PARTS)}")
    if args.nanochat:
        os.environ["PYTHONPATH"] = os.pathsep.join([str(args.nanochat.absolute()), os.getenv("PYTHONPATH", ".")])
    absent = {part for part in ("nanochat", "release") if not getattr(args, part)}
    for part in absent.intersection(args.parts):
        parser.error(f"the part {part} needs --{part} PATH")
    args.peers = [peer for peer in PEERS if peer in args.peers and peer not in absent]
    race, left_out = Race(args), absent | (set(PEERS) - set(args.peers))
    for part in args.parts or [part for part in PARTS if part not in left_out]:
        getattr(race, part)()


if __name__ == "__main__":
    main()
