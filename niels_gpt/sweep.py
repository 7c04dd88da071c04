"""Measure how this machine trains fastest, rank the configurations, and write the best as a config for `fit`."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from niels_gpt.common.cli import CommandParser, run_command
from niels_gpt.common.clock import keeping_awake
from niels_gpt.common.console import format_duration, log, printable
from niels_gpt.common.paths import user_path
from niels_gpt.common.storage import locked, move_aside, write_output
from niels_gpt.config.files import DEMO, yaml_text
from niels_gpt.config.settings import BUDGETS, Settings, check_together, parse_duration
from niels_gpt.runs.folder import Run
from niels_gpt.runs.run_config import RunConfig, resolve
from niels_gpt.runtime.errors import UserError

DEFAULT_SECONDS = 8 * 3600.0
HEADER = b"# Written by `niels-gpt sweep`"
CURES = {
    "oom": "Give more --memory, a smaller model or a lower pretrain.seq_len.",
    "timeout": "Give a larger --timeout.",
    "error": "The logs in the sweep's folder say why; once that is mended, give --restart.",
}


def sweep(args: argparse.Namespace) -> None:
    folder = user_path(args.run_dir)
    out = user_path(args.out) if args.out else folder / "fastest.yaml"
    if Run(folder).exists():
        raise UserError(f"{folder} holds a training run. Give the sweep a --run-dir of its own.")
    if out.suffix == ".json":
        raise UserError(f"--out {out}: the config is YAML, so end its name in .yaml. --json prints the results.")
    if out.exists() and not (out.is_file() and out.read_bytes()[: len(HEADER)] in (HEADER, b"")):
        raise UserError(f"{out} is not a config that a sweep wrote, so it will not be replaced. Give another --out.")
    if args.measure >= args.timeout:
        raise UserError("--measure leaves no candidate time to finish. Give a larger --timeout.")
    run_configs = {name: _run_config(name, args.overrides) for name in args.config or [DEMO]}
    device, *other_devices = {run_config.settings.device for run_config in run_configs.values()}
    if other_devices:
        raise UserError("These configs name different devices. Sweep each by itself, or give --set device=auto.")

    from niels_gpt.autotune.sweep import Sweep  # It imports torch, so mistakes are answered first.

    measurements, seconds = folder / "measurements.json", args.time or DEFAULT_SECONDS
    with locked(folder, "sweep", wait=False), keeping_awake():
        if args.restart and measurements.exists():
            log(f"Moved the earlier measurements to {move_aside(measurements)}")
        sweeper = Sweep(measurements, device, args.memory, args.measure, args.timeout)
        rows = [row for name, run_config in run_configs.items() for row in sweeper.search(name, run_config, seconds)]
    rows.sort(key=lambda row: (-row.get("estimated_tokens", 0), -row.get("tokens_per_second", 0)))
    best = rows[0]
    if best["status"] == "ok":
        _write_config(out, run_configs[best["config"]].settings, best, args.time)
        advice = f"To train with the best: niels-gpt fit --config {out}"
    else:
        cures = dict.fromkeys(CURES[row["status"]] for row in rows)
        advice = f"No candidate worked, so no config was written. {' '.join(cures)}"
    results = {
        "machine": asdict(sweeper.machine),
        "seconds": seconds,
        "memory_cap_bytes": sweeper.memory_cap,
        "out": str(out) if best["status"] == "ok" else None,
        "candidates": rows,
    }
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        _print_ranking(results)
    log(advice)


def _run_config(config: str, overrides: list[str]) -> RunConfig:
    """What `fit` would make of the config in a new run."""
    with TemporaryDirectory() as empty:
        run_config = resolve(config, {"stage": "pretrain", "run_dir": empty, "overrides": overrides})
    settings = run_config.settings
    if settings.auto and not settings.init and "d_model" not in run_config.config.values.get("model", {}):
        raise UserError(
            f"--config {config} chooses its model from the text, which a sweep has not got. Give a preset with a "
            "shape, or the pretrain/resolved_settings.json of a run that has begun."
        )
    run_config.settings = settings.model_copy(update={"auto": False})  # the measurements are of this shape
    check_together(run_config.settings, run_config.stages)
    return run_config


def _write_config(path: Path, settings: Settings, best: dict[str, Any], time: float | None) -> None:
    """Write the settings with the best candidate's choices. Without a `time`, they keep their own budget."""
    values = settings.model_dump(exclude_defaults=True)
    values["model"] = settings.model.model_dump(exclude_none=True)  # The measurements hold for this shape alone.
    values |= {key: best[key] for key in ("precision", "compile")}
    values["pretrain"] |= {key: best[key] for key in ("micro_batch_size", "activation_checkpointing")}
    if time:
        values["pretrain"] = {key: value for key, value in values["pretrain"].items() if key not in BUDGETS}
        values["pretrain"]["time"] = time
    elif best["compile"]:
        log("The config compiles, which may not pay in a run of minutes. Give --time to rank for a shorter run.")
    with write_output(path) as file:
        file.write(HEADER + b"\n" + yaml_text(values).encode())


def _print_ranking(results: dict[str, Any]) -> None:
    machine, rows = results["machine"], results["candidates"]
    console = Console(width=None if sys.stdout.isatty() else 200, markup=False, highlight=False, emoji=False)
    several = len({row["config"] for row in rows}) > 1
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in ["config"] * several + ["precision", "with", "status"]:
        table.add_column(heading, overflow="fold")
    for heading in ("micro-batch", "tokens/s", f"in {format_duration(results['seconds'])}", "memory", "of peak"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        extras = ", ".join(["compile"] * row["compile"] + ["checkpointing"] * row["activation_checkpointing"])
        cells = [printable(row["config"])] * several
        cells += [row["precision"], extras, row["status"], str(row["micro_batch_size"])]
        if tokens := row.get("estimated_tokens"):
            cells += [f"{row['tokens_per_second']:,.0f}", f"{tokens / 1e6:,.1f}M" if tokens >= 1e6 else f"{tokens:,}"]
            cells += [f"{row['peak_memory_bytes'] / 1e9:.2f} GB", f"{row['share_of_peak']:.0%}"]
        table.add_row(*cells)
    console.print(table)
    console.print(
        f"\n{machine['device_name']}: matrix products peak at {machine['peak_flops'] / 1e9:,.0f} GFLOP/s, "
        f"and memory was capped at {results['memory_cap_bytes'] / 1e9:.2f} GB."
    )
    if any(row.get("devices", 1) > 1 for row in rows):
        console.print("One device was measured. Tokens are that times their number, with no time for communication.")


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
