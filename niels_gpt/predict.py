"""Answer every row of a table, and write it again with `prediction` and `confidence`."""

import argparse
import sys
from collections.abc import Sequence

from niels_gpt import api
from niels_gpt.common.cli import run_command
from niels_gpt.common.console import printable


def predict(args: argparse.Namespace) -> None:
    done = api.predict(**vars(args))
    print(printable(f"Wrote {done['rows']:,} rows to {done['out']}"))
    for note, rows in done["notes"].items():
        print(printable(f"In {rows:,} of them, {note}."))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("niels-gpt predict", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model", metavar="M", help="a run (default: the newest), checkpoint, bundle, Transformers folder or hub id")
    add("--input", metavar="FILE", required=True, help="a table: CSV, Excel, JSON, JSON Lines or Parquet")
    add("--out", metavar="FILE", required=True, help="its name ends in .csv, .xlsx, .jsonl or .parquet")
    add("--prompt-column", metavar="C", action="append", help="the user's turn (default: as in training)")
    add("--system", metavar="TEXT", help="a system turn for rows that have none (default: as in training)")
    add("--encoding", metavar="NAME", help="of the input, where the detected one is wrong")
    add("--max-new-tokens", metavar="N", type=int, help="the longest answer; default: all that the context holds")
    add("--device", metavar="D", default="auto", help="auto (default), cpu, cuda, cuda:N or mps")
    return run_command(parser, predict, argv)


if __name__ == "__main__":
    sys.exit(main())
