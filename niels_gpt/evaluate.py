"""Measure a model on text, chats, preferences and tasks. Without any of them, on its run's validation data."""

import argparse
import json
import sys
from collections.abc import Sequence

from niels_gpt import api
from niels_gpt.common.cli import run_command
from niels_gpt.config.flags import add_reading_flags


def evaluate(args: argparse.Namespace) -> None:
    results = api.evaluate(**{flag: value for flag, value in vars(args).items() if flag != "json"})
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        from niels_gpt.evaluation.display import print_results
        from niels_gpt.runs.scores import Scores

        print_results(Scores.model_validate(results))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("niels-gpt evaluate", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model", metavar="M", help="a run (default: the newest), checkpoint, bundle, Transformers folder or hub id")
    for flag, metavar, what in (
        ("--text", "PATH", "files or folders of text"),
        ("--chat", "PATH", "files or folders of chats"),
        ("--preferences", "PATH", "pairs of a chosen and a rejected answer"),
        ("--task", "NAME[=PATH]", "blimp, lambada, hellaswag, piqa, arc_easy, or any name with your own questions"),
    ):
        add(flag, metavar=metavar, action="extend", nargs="+", default=[], help=what)
    add_reading_flags(parser)
    add("--limit", metavar="N", type=int, help="items of each task, and chats to answer (default: all)")
    add("--predictions", metavar="FILE", help="write each chat's answer to a .csv, .jsonl or .parquet file")
    add("--device", metavar="D", default="auto", help="auto (default), cpu, cuda, cuda:N or mps")
    add("--quantize", choices=["int8"], help="round the weights first, as a bundle's --quantize does")
    add("--json", action="store_true", help="print one JSON object instead of tables")
    return run_command(parser, evaluate, argv)


if __name__ == "__main__":
    sys.exit(main())
