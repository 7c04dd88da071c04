"""The race as a table and as one plot."""

from pathlib import Path
from typing import Any

from racing.ladder import describe_multiplier

NAMES = {"ours": "niels-gpt", "release": "an earlier niels-gpt", "nanochat": "nanochat"}
COLOURS = {"ours": "#0b62c4", "release": "#8fb4dd", "nanochat": "#1f8a4c"}

Runs = dict[str, dict[str, Any]]


def ladder_of(runs: Runs, trainer: str) -> dict[float, float]:
    """The bits per byte for each budget. nanochat's best setting counts, and niels-gpt's runs without --set."""
    ladder: dict[float, float] = {}
    for key, run in sorted(runs.items(), key=lambda item: (item[1]["budget"], item[1]["bits_per_byte"])):
        if run["trainer"] == trainer and (trainer == "nanochat" or key == f"{trainer} {run['budget']:g}s"):
            ladder.setdefault(run["budget"], run["bits_per_byte"])
    return ladder


def print_table(runs: Runs) -> None:
    print("\n| Run | Took, s | Parameters | Context | Tokens | Bits per byte | Time multiplier |")
    print("| --- " * 7 + "|")
    ladder = ladder_of(runs, "ours")
    for key, run in sorted(runs.items(), key=lambda item: (item[1]["budget"], item[1]["bits_per_byte"])):
        figures = f"{run['seconds']:.0f} | {run['parameters']:,} | {run['context']} | {run['tokens']:,}"
        is_reference = key == f"ours {run['budget']:g}s"
        multiplier = "" if is_reference else describe_multiplier(ladder, run["budget"], run["bits_per_byte"])
        print(f"| {key} | {figures} | {run['bits_per_byte']:.4f} | {multiplier} |")


def draw(runs: Runs, path: Path) -> None:
    from matplotlib.figure import Figure

    ladders = {trainer: ladder for trainer in NAMES if (ladder := ladder_of(runs, trainer))}
    if not ladders:
        return
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for trainer, ladder in ladders.items():
        colour = COLOURS[trainer]
        axes.plot(list(ladder), list(ladder.values()), color=colour, marker="o", label=NAMES[trainer])
        for budget, loss in ladder.items():
            offset = (-6, -14) if trainer == "ours" else (6, 7)  # so that the labels of close runs stay apart
            axes.annotate(f"{loss:.3f}", (budget, loss), offset, textcoords="offset points", ha="center", color=colour)
    budgets = sorted({budget for ladder in ladders.values() for budget in ladder})
    axes.set(xscale="log", ylabel="bits per byte on held-out books (lower is better)")
    axes.set_xlabel("minutes from the start of the process; each point is a separate run")
    axes.set_xticks(budgets, [f"{budget / 60:.3g}" for budget in budgets])
    axes.minorticks_off()
    axes.margins(0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=130)
    print(f"Plot: {path}")
