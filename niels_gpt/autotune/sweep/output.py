"""What a sweep leaves its user: a table, and a config for `fit`."""

import sys
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from niels_gpt.common.console import format_duration, printable
from niels_gpt.common.storage import write_output
from niels_gpt.config.files import overridden, yaml_text
from niels_gpt.config.settings import BUDGETS, Settings, Values
from niels_gpt.runtime.errors import UserError

HEADER = b"# Written by `niels-gpt sweep`"


def check_replaceable(path: Path) -> None:
    if path.suffix == ".json":
        raise UserError(f"--out {path}: the config is YAML, so end its name in .yaml. --json prints the results.")
    if path.exists() and not (path.is_file() and path.read_bytes()[: len(HEADER)] in (HEADER, b"")):
        raise UserError(f"{path} is not a config that a sweep wrote, so it will not be replaced. Give another --out.")


def write_config(path: Path, settings: Settings, choices: Values) -> None:
    """`choices` has dotted keys. The model is spelled out, since the measurements hold for that shape alone."""
    values = settings.model_dump(exclude_defaults=True) | {"model": settings.model.model_dump(exclude_none=True)}
    values = overridden(values, choices)
    values["pretrain"] = {key: value for key, value in values["pretrain"].items() if value or key not in BUDGETS}
    check_replaceable(path)
    with write_output(path) as file:
        file.write(HEADER + b"\n" + yaml_text(values).encode())


def print_ranking(results: dict[str, Any]) -> None:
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
