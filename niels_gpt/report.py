"""Write one HTML page about a run, finished or not, or about several runs compared."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from niels_gpt.common.cli import CommandParser, run_command
from niels_gpt.common.console import printable
from niels_gpt.common.paths import PathLike, user_path
from niels_gpt.runtime.errors import UserError

COMPARISON = Path("comparison.html")


def report(*runs: PathLike, out: PathLike | None = None, samples: bool = False) -> Path:
    """Write one HTML page about a run (default: the newest), or several compared, and return its path."""
    if out and Path(out).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out names the page's file, so it must end in .html (found {out}).")
    if not all(isinstance(run, str | os.PathLike) for run in runs):
        raise UserError('report takes the folder of each run, such as report("runs/small", "runs/large").')
    from niels_gpt.common.storage import atomic_write, write_output
    from niels_gpt.reporting.page import render_report
    from niels_gpt.runs.folder import Run, StageFolder

    paths = [user_path(path) for path in runs]
    found = [Run(stage.path if (stage := StageFolder.named_by(path)) else path) for path in paths] or [Run.newest()]
    path = user_path(out) if out else found[0].report if len(found) == 1 else COMPARISON
    page = render_report(found, private_samples=samples)
    is_the_runs_own = path.resolve() == found[0].report.resolve()
    with atomic_write(path) if is_the_runs_own else write_output(path) as file:
        file.write(page)
    return path


def _run(args: argparse.Namespace) -> None:
    print(printable(str(report(*args.runs, out=args.out, samples=args.samples))))


def parser() -> CommandParser:
    parser = CommandParser("report", __doc__, "runs/auto", "runs/small runs/large --out comparison.html")
    parser.add_argument("runs", metavar="RUN", nargs="*", help="folders of runs or stages (default: the newest run)")
    parser.add_argument("--out", metavar="FILE", help=f"the page (default: RUN/report.html, or {COMPARISON})")
    parser.add_argument("--samples", action="store_true", help="also show the samples of a model that read --notes")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parser(), _run, argv)


if __name__ == "__main__":
    sys.exit(main())
