"""Write a model as a folder that runs without the trainer."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from niels_gpt.cli import run_command
from niels_gpt.console import printable, say
from niels_gpt.runtime.errors import UserError, read_json_object

DEFAULT_FOLDERS = {"bundle": "bundle", "transformers": "bundle-transformers", "gguf": "bundle-gguf"}


def export(args: argparse.Namespace) -> None:
    if args.dtype and args.format != "gguf":
        raise UserError("--dtype is for --format gguf. The other formats hold FP32.")
    from niels_gpt.formats.loading import open_model
    from niels_gpt.run import Run, never_improved

    run = Run(Path(args.model or args.run_dir).expanduser()) if args.model or args.run_dir else Run.newest()
    if args.run_dir and not run.exists():
        raise UserError(f"{args.run_dir} is not a run directory. Give the one that `fit` used, or use --model.")
    saved = open_model(args.model or str(run.path))
    if run.sft_is_stale():
        say("This SFT checkpoint is stale: pretraining has gone on since. `fit --stage sft` brings it up to date.")
    summary = run.final_checkpoint().with_name("summary.json") if run.exists() else None
    if summary and summary.exists() and never_improved(read_json_object(summary)):
        say("On its validation data, this checkpoint is no better than the model that its stage began with.")
    out = Path(args.out or DEFAULT_FOLDERS[args.format]).expanduser()
    if args.format == "bundle":
        from niels_gpt.formats.bundle import export_bundle

        export_bundle(saved, out)
    elif args.format == "transformers":
        from niels_gpt.formats.transformers_export import export_transformers

        export_transformers(saved, out)
    else:
        from niels_gpt.formats.gguf_export import export_gguf

        export_gguf(saved, out, args.dtype or "f32")
    print(printable(str(out)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("niels-gpt export", description=__doc__, allow_abbrev=False)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--run-dir", metavar="DIR", help="default: the newest run in runs/")
    source.add_argument("--model", metavar="M", help="a run, checkpoint, bundle, Transformers folder or hub id")
    parser.add_argument("--out", metavar="DIR", help="default: bundle, bundle-transformers or bundle-gguf")
    parser.add_argument("--format", choices=list(DEFAULT_FOLDERS), default="bundle", help="default: bundle")
    parser.add_argument("--dtype", choices=["f32", "f16", "q8_0"], help="for GGUF (default: f32)")
    return run_command(parser, export, argv)


if __name__ == "__main__":
    sys.exit(main())
