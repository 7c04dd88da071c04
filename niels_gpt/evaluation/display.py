"""The results as tables."""

import sys

from rich import box
from rich.console import Console
from rich.table import Column, Table

from niels_gpt.common.console import printable
from niels_gpt.runs.scores import (
    CALL_HEADINGS,
    LOSS_HEADINGS,
    PAIR_HEADINGS,
    TASK_HEADINGS,
    TASK_LEGEND,
    ChatScore,
    PreferenceScore,
    Scores,
)


def print_results(scores: Scores) -> None:
    chats = {kind: score for kind, score in scores.losses.items() if isinstance(score, ChatScore)}
    answers = {name: cells for kind, score in chats.items() for name, cells in score.answer_rows(kind).items()}
    headings = list(dict.fromkeys(heading for cells in answers.values() for heading in cells))
    manners = {
        kind: [f"{share:.0%}" for share in (score.stopped, score.empty, score.repetitive)]
        for kind, score in chats.items()
        if score.macro_f1 is None
    }
    tables = [
        ("data", LOSS_HEADINGS, {kind: score.cells() for kind, score in scores.losses.items()}),
        ("answers", headings, {name: [cells.get(key, "") for key in headings] for name, cells in answers.items()}),
        ("answers", ["stopped", "empty", "repetitive"], manners),
        (
            "tool calls",
            CALL_HEADINGS,
            {
                name: cells
                for kind, one in chats.items()
                if one.tool_calls
                for name, cells in one.tool_calls.call_rows(kind).items()
            },
        ),
        (
            "preferences",
            PAIR_HEADINGS,
            {kind: one.pair_cells() for kind, one in scores if isinstance(one, PreferenceScore)},
        ),
        ("task", TASK_HEADINGS, {name: task.cells() for name, task in scores.tasks.items()}),
    ]
    console = Console(width=None if sys.stdout.isatty() else 160, highlight=False, markup=False, emoji=False)
    for number, (subject, headings, rows) in enumerate(table for table in tables if table[2]):
        columns = [Column(heading, justify="right") for heading in headings]
        table = Table(subject, *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for name, cells in rows.items():
            table.add_row(name, *cells)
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
