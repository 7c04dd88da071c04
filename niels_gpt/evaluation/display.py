"""The results as tables."""

import sys
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def print_results(results: dict[str, Any]) -> None:
    tables = []
    if kinds := [kind for kind in ("text", "chat") if kind in results]:
        formats = {"loss": ".4f", "perplexity": ",.2f", "bits_per_byte": ".4f", "tokens": ",", "seq_len": ","}
        rows = [[kind, *(format(results[kind][key], spec) for key, spec in formats.items())] for kind in kinds]
        tables.append(_table(["data", "loss", "perplexity", "bits per byte", "tokens", "window"], rows))
    if chat := results.get("chat"):
        shares = ["stopped", "empty", "repetitive"]
        tables.append(_table(["answers", *shares], [[f"{chat['answers']:,}", *(f"{chat[key]:.0%}" for key in shares)]]))
    if tasks := results.get("tasks"):
        rows = [
            [
                name,
                f"{task['items']:,}",
                _score(task, "accuracy"),
                _score(task, "accuracy_norm"),
                f"{task['chance']:.1%}",
            ]
            for name, task in tasks.items()
        ]
        tables.append(_table(["task", "items", "accuracy", "normalised", "chance"], rows))

    console = Console(width=None if sys.stdout.isatty() else 160)
    for number, table in enumerate(tables):
        if number:
            console.print()
        console.print(table)


def _table(headings: list[str], rows: list[list[str]]) -> Table:
    table = Table(headings[0], box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings[1:]:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*row)
    return table


def _score(task: dict[str, Any], key: str) -> str:
    if key not in task:
        return "-"
    error = task[f"{key}_stderr"]
    return f"{task[key]:.1%}" + ("" if error is None else f" ± {error:.1%}")
