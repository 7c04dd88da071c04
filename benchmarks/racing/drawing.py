"""The race as a table and as one plot."""

from pathlib import Path
from typing import Any

from racing.processes import PEERS
from racing.results import Results

NAMES = {
    "ours": "niels-gpt",
    "release": "an earlier niels-gpt",
    "nanochat": "nanochat",
    "litgpt": "litgpt",
    "transformers": "Transformers",
}
COLOURS = {
    "ours": "#0b62c4",
    "release": "#8fb4dd",
    "nanochat": "#1f8a4c",
    "litgpt": "#d9730d",
    "transformers": "#5d6570",
}

Run = dict[str, Any]


def scored_runs(results: Results) -> list[Run]:
    runs = results.section("runs")
    return [runs[key] | scores | {"key": key} for key, scores in results.section("scores").items() if key in runs]


def best_of(runs: list[Run], trainers: tuple[str, ...], budget: float) -> Run | None:
    chosen = [run for run in runs if run["trainer"] in trainers and run["budget"] == budget]
    return min(chosen, key=lambda run: run["bits_per_byte"], default=None)


def print_table(results: Results) -> None:
    runs = sorted(scored_runs(results), key=lambda run: (run["budget"], run["bits_per_byte"]))
    print("\n| Run | Took, s | Parameters | Context | Tokens | Bits per byte |\n" + "| --- " * 6 + "|")
    for run in runs:
        figures = f"{run['seconds']:.0f} | {run['parameters']:,} | {run['context']} | {run['tokens']:,}"
        print(f"| {run['key']} | {figures} | {run['bits_per_byte']:.4f} |")
    print()
    budgets = sorted({run["budget"] for run in runs})
    peer = best_of(runs, PEERS, max((run["budget"] for run in runs if run["trainer"] in PEERS), default=0))
    for budget in budgets:
        ours, grid = best_of(runs, ("ours",), budget), best_of(runs, ("grid",), budget)
        release = best_of(runs, ("release",), budget)
        for rival, name in ((peer, "the best peer"), (release, NAMES["release"]), (grid, "the best of the grid")):
            if ours and rival:
                difference = ours["bits_per_byte"] / rival["bits_per_byte"] - 1
                print(f"Ours after {budget:g} s against {name} after {rival['budget']:g} s: {difference:+.1%}")
    for key, found in results.section("estimates").items():
        print(
            f"{key}: sweep estimated {found['estimated_tokens']:,} tokens, and the run had {found['tokens']:,} "
            f"({found['estimated_tokens'] / found['tokens'] - 1:+.1%}). The whole command had "
            f"{found['fit_tokens_per_second'] / found['step_tokens_per_second']:.1%} of the bare step's speed."
        )


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    runs = scored_runs(results)
    budgets = sorted({run["budget"] for run in runs}, reverse=True)
    shown = [run for trainer in COLOURS for budget in budgets if (run := best_of(runs, (trainer,), budget))]
    if not shown:
        return
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for run in shown:
        minutes, losses = [seconds / 60 for seconds, _ in run["curve"]], [loss for _, loss in run["curve"]]
        label = f"{NAMES[run['trainer']]}, given {run['budget'] / 60:.3g} min: {run['bits_per_byte']:.3f}"
        style = "-" if run["budget"] == budgets[0] else "--"
        axes.plot(minutes, losses, style, color=COLOURS[run["trainer"]], marker="o", markevery=[-1], label=label)
    if peer := best_of(runs, PEERS, budgets[0]):
        axes.axhline(peer["bits_per_byte"], color=COLOURS[peer["trainer"]], linewidth=0.8, linestyle=":")
    finals = [run["bits_per_byte"] for run in shown]
    axes.set(xlabel="minutes since the process started", ylabel="bits per byte on held-out books (lower is better)")
    axes.set(xlim=(0, None), ylim=(min(finals) * 0.97, max(finals) * 1.25))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=130)
    print(f"Plot: {path}")
