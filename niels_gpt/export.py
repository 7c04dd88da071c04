"""Write a model as a folder that runs without the trainer."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from niels_gpt.cli import run_command
from niels_gpt.console import printable
from niels_gpt.runtime.errors import UserError


def export(args: argparse.Namespace) -> None:
    from niels_gpt.formats.bundle import export_bundle
    from niels_gpt.formats.loading import open_model
    from niels_gpt.run import Run

    if args.run_dir and not Run(args.run_dir).exists():
        raise UserError(f"{args.run_dir} is not a run directory. Give the one that `fit` used, or use --model.")
    out = args.out or Path("bundle")
    saved = open_model(args.model or str(args.run_dir or Run.newest().path))
    export_bundle(saved, out)
    print(printable(str(out)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("niels-gpt export", description=__doc__, allow_abbrev=False)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--run-dir", metavar="DIR", type=Path, help="default: the newest run in runs/")
    source.add_argument("--model", metavar="M", help="a run, checkpoint, bundle, Transformers folder or hub id")
    parser.add_argument("--out", metavar="DIR", type=Path, help="default: bundle")
    parser.add_argument("--format", choices=["bundle"], default="bundle")
    return run_command(parser, export, argv)


if __name__ == "__main__":
    sys.exit(main())
