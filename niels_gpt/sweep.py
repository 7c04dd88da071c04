"""Measure how this machine trains fastest, rank the configurations, and write the best as a config for `fit`."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from tempfile import TemporaryDirectory

from niels_gpt.autotune.sweep.output import check_replaceable, print_ranking
from niels_gpt.common.cli import CommandParser, run_command
from niels_gpt.common.console import log
from niels_gpt.common.paths import user_path
from niels_gpt.config.files import DEMO
from niels_gpt.config.settings import check_together, parse_duration
from niels_gpt.runs.folder import Run
from niels_gpt.runs.run_config import RunConfig, resolve
from niels_gpt.runtime.errors import UserError


def sweep(args: argparse.Namespace) -> None:
    folder = user_path(args.run_dir)
    if Run(folder).exists():
        raise UserError(f"{folder} holds a training run. Give the sweep a --run-dir of its own.")
    check_replaceable(out := user_path(args.out) if args.out else folder / "fastest.yaml")
    if args.measure >= args.timeout:
        raise UserError("--measure leaves no candidate time to finish. Give a larger --timeout.")
    run_configs = {name: _run_config(name, args.overrides) for name in args.config or [DEMO]}
    from niels_gpt.autotune.sweep.runner import Sweep, explain_failure  # slow, so mistakes are answered first

    results = Sweep(folder, args.time, args.measure, args.timeout).run(run_configs, args.memory, out, args.restart)
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        print_ranking(results)
    log(f"To train with the best: niels-gpt fit --config {out}" if results["out"] else explain_failure(results))


def _run_config(config: str, overrides: list[str]) -> RunConfig:
    """What `fit` would make of the config in a new run."""
    with TemporaryDirectory() as empty:
        run_config = resolve(config, {"stage": "pretrain", "run_dir": empty, "overrides": overrides})
    if (
        run_config.settings.auto
        and not run_config.settings.init
        and "d_model" not in run_config.config.values.get("model", {})
    ):
        raise UserError(
            f"--config {config} chooses its model from the text, which a sweep has not got. Give a preset with a "
            "shape, or the pretrain/resolved_settings.json of a run that has begun."
        )
    run_config.settings = run_config.settings.model_copy(update={"auto": False})  # the measurements are of this shape
    check_together(run_config.settings, run_config.stages)
    return run_config


def parse_memory(text: str) -> int:
    """Bytes. GB is 10^9 of them and GiB 2^30."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mgt])(ib|i|b)?", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError("write an amount with its unit, such as 16GB, 7.5GiB or 900MB")
    return int(float(match[1]) * (1024 if "i" in (match[3] or "") else 1000) ** (2 + "mgt".index(match[2])))


def _seconds(text: str) -> float:
    try:
        seconds = parse_duration(text.strip())
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None
    if not 0 < seconds <= 10_000 * 86_400:
        raise argparse.ArgumentTypeError("give a time above zero and of at most 10000d")
    return seconds


def parser() -> CommandParser:
    parser = CommandParser("sweep", __doc__, "--config laptop --time 8h")
    add = parser.add_argument
    add("--config", metavar="NAME|FILE", action="extend", nargs="+", help="presets or files (default: quickstart)")
    add("--set", dest="overrides", metavar="KEY=VALUE", action="append", default=[], help="fix a setting")
    add("--time", metavar="90s|30m|8h", type=_seconds, help="the pretraining time to estimate for (default: 8h)")
    add("--memory", metavar="16GB", type=parse_memory, help="the memory limit (default: 90%% of what is free)")
    add("--measure", metavar="5s", type=_seconds, default="5s", help="how long steps are timed (default: 5s)")
    add("--timeout", metavar="3m", type=_seconds, default="3m", help="the time limit per candidate (default: 3m)")
    add("--run-dir", metavar="DIR", default="runs/sweep", help="for measurements and logs (default: runs/sweep)")
    add("--out", metavar="FILE", help="the config to write (default: <run-dir>/fastest.yaml)")
    add("--restart", action="store_true", help="move the earlier measurements aside and measure anew")
    add("--json", action="store_true", help="print one JSON object instead of a table")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parser(), sweep, argv)


if __name__ == "__main__":
    sys.exit(main())
