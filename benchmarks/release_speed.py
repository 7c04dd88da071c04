"""The speed of pretraining, SFT and decoding, beside that of another checkout. The two take turns.

    python benchmarks/release_speed.py ../other-checkout [--rounds 3] [--measures NAME...] [--set KEY=VALUE]

It needs no data: a model of 3 layers reads Python's documentation with all of `auto`'s speed-ups, and then the primer.
With --init, that model is the one that is fine-tuned and decodes. Keep the machine idle.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from common import THIS_CHECKOUT, Bundle, decoding_speed, read_lines, run_command, sets, start_command

MEASURES = ("pretrain", "sft", "decoding")
WARM_UP_STEPS, NEW_TOKENS, DECODINGS_PER_ROUND = 4, 128, 5
PROMPT = "The standard library has a module for"
EACH_STAGE = {"batch_size": 16, "log_every": 1, "eval_every": 10**6, "eval_tokens": 2048, "sample_tokens": 1}
NEW_MODEL = {
    "tokenizer.vocab_size": 8192,
    "model.n_layers": 3,
    "model.rope_theta": 100_000.0,
    "pretrain.start_from_counts": True,
    "pretrain.sampled_softmax": 512,
    "pretrain.short_context": 128,
}

Figures = dict[str, float]


def compare(name: str, measure: Callable[[Path], Figures], other: Path, rounds: int) -> list[str]:
    """Return rows of the table, with the medians of the rounds. The checkout that goes first alternates."""
    checkouts = {"other": other, "this": THIS_CHECKOUT}
    found: dict[str, list[Figures]] = {side: [] for side in checkouts}
    for number in range(rounds):
        for side in sorted(checkouts, reverse=number % 2 == 1):
            found[side].append(figures := measure(checkouts[side]))
            print(
                f"{name}, {side}:", ", ".join(f"{value:.6g} {key}" for key, value in figures.items()), file=sys.stderr
            )
    rows = []
    for key in found["this"][0]:
        ours, theirs = (median(figures[key] for figures in found[side]) for side in ("this", "other"))
        rows.append(f"| {name}, {key} | {ours:,.5g} | {theirs:,.5g} | {ours / theirs:.3f} |")
    return rows


def train(stage: str, flags: list[object], scratch: Path, checkout: Path) -> Figures:
    """Train a new run on the tokenizer that both checkouts share. Its first steps and its last are not timed."""
    run, log = scratch / "run", scratch / "log"
    shutil.rmtree(run, ignore_errors=True)
    with log.open("w") as output:
        process = start_command("fit", f"--run-dir={run}", *flags, checkout=checkout, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log.read_text())
    lines = {line["step"]: line for line in read_lines(run / stage / "metrics.jsonl")}
    first, last, validated = lines[WARM_UP_STEPS], lines[max(lines) - 1], lines[max(lines)]
    return {
        "tokens/s": (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"]),
        "MB at the peak": usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3),
        "validation loss": validated["val_loss"],
    }


def decoding(model: object, scratch: Path, other: Path) -> Callable[[Path], Figures]:
    """Each checkout exports the same model, and so puts its own runtime into a bundle."""
    bundles = {}
    for number, checkout in enumerate((other, THIS_CHECKOUT)):
        folder = scratch / f"bundle-{number}"
        run_command("export", "--model", model, "--out", folder, checkout=checkout)
        bundles[checkout] = {"FP32": Bundle(folder), "int8": Bundle(folder, "int8")}

    def speed(bundle: Bundle) -> float:
        return decoding_speed(lambda cap: bundle.complete(PROMPT, cap)["generated_token_ids"], NEW_TOKENS)

    for bundle in (bundle for both in bundles.values() for bundle in both.values()):
        bundle.complete(PROMPT, 4)  # The first call is slow.
    return lambda checkout: {f"tokens/s in {kind}": speed(bundle) for kind, bundle in bundles[checkout].items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="another checkout of niels-gpt")
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20, help="timed steps of each run (default: 20)")
    parser.add_argument("--text", type=Path, help="to pretrain on, in place of Python's documentation")
    parser.add_argument("--chat", type=Path, help="to fine-tune on, in place of the primer")
    parser.add_argument("--init", help="a model for SFT and decoding, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="for every run")
    args = parser.parse_args()
    if not (args.other / "niels_gpt").is_dir():
        parser.error(f"{args.other} is not a checkout of niels-gpt")

    with tempfile.TemporaryDirectory() as folder:
        scratch, rows = Path(folder), []

        def flags_of(stage: str, *own: object) -> list[object]:
            common = {"device": "cpu", "compile": False} | {
                f"{stage}.{key}": value for key, value in EACH_STAGE.items()
            }
            places = f"--stage={stage}", f"--data-dir={scratch / stage}", f"--steps={WARM_UP_STEPS + args.steps + 1}"
            return [*places, *sets(common), *own, *(f"--set={override}" for override in args.set)]

        pretrain = flags_of("pretrain", *sets(NEW_MODEL), *(["--text", args.text] if args.text else []))
        model = args.init or scratch / "start/pretrain/last.ckpt"
        if "pretrain" in args.measures or not args.init:  # This trains the tokenizer, so that no timed run does.
            run_command("fit", f"--run-dir={scratch / 'start'}", *pretrain, "--steps=2", checkout=args.other)
        sft = flags_of("sft", "--init", model, *(["--chat", args.chat] if args.chat else []))
        for stage, flags in {"pretrain": pretrain, "sft": sft}.items():
            if stage in args.measures:
                rows += compare(stage, partial(train, stage, flags, scratch), args.other, args.rounds)
        if "decoding" in args.measures:
            rows += compare(
                "decoding", decoding(model, scratch, args.other), args.other, args.rounds * DECODINGS_PER_ROUND
            )
    print("| Median | This checkout | The other | Ratio |", "| --- | --- | --- | --- |", *rows, sep="\n")


if __name__ == "__main__":
    main()
