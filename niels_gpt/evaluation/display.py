"""The results as tables."""

import sys

from rich import box
from rich.console import Console
from rich.table import Column, Table

from niels_gpt.common.console import printable
from niels_gpt.runs.scores import TASK_LEGEND, Scores, score_tables


def print_results(scores: Scores) -> None:
    console = Console(width=None if sys.stdout.isatty() else 160, highlight=False, markup=False, emoji=False)
    for number, score_table in enumerate(score_tables(scores.by_name())):
        (title, *headings), *rows = score_table.lines()
        columns = [Column(heading, justify="right") for heading in headings]
        table = Table(title, *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for row in rows:
            table.add_row(*row)
        if number:
            console.print()
        console.print(table)
    if scores.chat and (known := scores.chat.known_prompts):
        console.print(f"\nRows under chat whose prompt occurs in another training chat: {known:,}")
    if scores.chat and (pairs := scores.chat.confused):
        lines = (f"{pair.rows:6,}  {pair.answer!r} was taken for {pair.prediction!r}" for pair in pairs)
        console.print(printable("\n".join(["\nMost often confused:", *lines])))
    if scores.quantize:
        console.print(f"\nThe weights were quantised to {scores.quantize}.")
    if scores.tasks:
        console.print(f"\n{TASK_LEGEND}", style="dim", width=80)
