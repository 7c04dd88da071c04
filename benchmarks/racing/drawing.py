"""The race as a table and as one plot."""

from pathlib import Path
from typing import Any

from racing.ladder import describe_multiplier

NAMES = {"ours": "niels-gpt", "release": "an earlier niels-gpt", "nanochat": "nanochat"}
COLOURS = {"ours": "#0b62c4", "release": "#8fb4dd", "nanochat": "#1f8a4c"}

Run = dict[str, Any]


def best_of(runs: list[Run], trainer: str, budget: float) -> Run | None:
    chosen = [run for run in runs if run["trainer"] == trainer and run["budget"] == budget]
    return min(chosen, key=lambda run: run["bits_per_byte"], default=None)


def print_table(runs: dict[str, Run]) -> None:
    print("\n| Run | Took, s | Parameters | Context | Tokens | Bits per byte | Time multiplier |")
    print("| --- " * 7 + "|")
    ours = [run for key, run in runs.items() if key == f"ours {run['budget']:g}s"]  # those without --set
    ladder = {run["budget"]: run["bits_per_byte"] for run in ours}
    for key, run in sorted(runs.items(), key=lambda item: (item[1]["budget"], item[1]["bits_per_byte"])):
        figures = f"{run['seconds']:.0f} | {run['parameters']:,} | {run['context']} | {run['tokens']:,}"
        multiplier = "" if run in ours else describe_multiplier(ladder, run["budget"], run["bits_per_byte"])
        print(f"| {key} | {figures} | {run['bits_per_byte']:.4f} | {multiplier} |")


def draw(runs: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    budgets = sorted({run["budget"] for run in runs}, reverse=True)
    shown = [run for trainer in COLOURS for budget in budgets if (run := best_of(runs, trainer, budget))]
    if not shown:
        return
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for run in shown:
        minutes, losses = [seconds / 60 for seconds, _ in run["curve"]], [loss for _, loss in run["curve"]]
        label = f"{NAMES[run['trainer']]}, given {run['budget'] / 60:.3g} min: {run['bits_per_byte']:.3f}"
        style = "-" if run["budget"] == budgets[0] else "--"
        axes.plot(minutes, losses, style, color=COLOURS[run["trainer"]], marker="o", markevery=[-1], label=label)
    if peer := best_of(runs, "nanochat", budgets[0]):
        axes.axhline(peer["bits_per_byte"], color=COLOURS[peer["trainer"]], linewidth=0.8, linestyle=":")
    finals = [run["bits_per_byte"] for run in shown]
    axes.set(xlabel="minutes since the process started", ylabel="bits per byte on held-out books (lower is better)")
    axes.set(xlim=(0, None), ylim=(min(finals) * 0.97, max(finals) * 1.25))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=130)
    print(f"Plot: {path}")
