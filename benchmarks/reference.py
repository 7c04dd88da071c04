"""The reference run's figures: bits per byte beside xz and an open model, and its loss curve.

    python benchmarks/reference.py RUN HELD_OUT_BOOKS --plot curve.png

The open model is slow on a CPU, so all three are also scored on the middle of each book, and it only there.
"""

import argparse
import lzma
import tempfile
from collections.abc import Iterable
from pathlib import Path

from common import middle, read_books, read_lines

from niels_gpt import api

EXCERPT_CHARACTERS = 16_000


def write_excerpts(books: Iterable[str], folder: Path) -> list[str]:
    excerpts = [middle(book, EXCERPT_CHARACTERS) for book in books]
    for number, excerpt in enumerate(excerpts):
        (folder / f"{number}.txt").write_bytes(excerpt.encode())
    return excerpts


def xz_bits_per_byte(texts: Iterable[str]) -> float:
    """As one stream, so that it can learn from one book for the next."""
    data = "".join(texts).encode()
    return 8 * len(lzma.compress(data, preset=9 | lzma.PRESET_EXTREME)) / len(data)


def model_bits_per_byte(model: str | Path, text: Path) -> float:
    return api.evaluate(model=model, text=text)["text"]["bits_per_byte"]


def draw(run: Path, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    stages = {"Pretraining": run / "pretrain", "Fine-tuning on chats": run / "sft"}
    for axes, (title, stage) in zip(figure.subplots(1, 2, width_ratios=(2.2, 1)), stages.items(), strict=True):
        lines = read_lines(stage / "metrics.jsonl")
        for key, label, style in (
            ("train_loss", "training, single steps", {"color": "#a9c4e4", "linewidth": 0.8}),
            ("val_loss", "validation", {"color": "#0b62c4", "marker": "o", "markersize": 4}),
        ):
            points = [(line["seconds"] / 60, line[key]) for line in lines if key in line]
            axes.plot(*zip(*points, strict=True), label=label, **style)
        axes.set(title=title, xlabel="minutes", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
    figure.axes[0].set_ylabel("loss, nats per token")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("books", type=Path)
    parser.add_argument("--models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M"], help="the open ones")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    run, books = args.run, read_books(args.books)
    if args.plot:
        draw(run, args.plot)
    with tempfile.TemporaryDirectory() as name:
        excerpts, ours = write_excerpts(books, folder := Path(name)), run / "pretrain/best.ckpt"
        print("| | Whole books | Excerpts |\n| --- | --- | --- |")
        print(f"| xz -9e | {xz_bits_per_byte(books):.3f} | {xz_bits_per_byte(excerpts):.3f} |")
        print(f"| This run | {model_bits_per_byte(ours, args.books):.3f} | {model_bits_per_byte(ours, folder):.3f} |")
        for model in args.models:
            print(f"| {model} | | {model_bits_per_byte(model, folder):.3f} |")


if __name__ == "__main__":
    main()
