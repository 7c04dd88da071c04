"""Write one HTML page about a run, finished or not, or about several runs compared."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from niels_gpt.common.cli import CommandParser, run_command
from niels_gpt.common.console import printable
from niels_gpt.common.paths import user_path
from niels_gpt.runtime.errors import UserError

COMPARISON = Path("comparison.html")


def report(args: argparse.Namespace) -> None:
    if args.out and Path(args.out).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out names the page's file, so it must end in .html (found {args.out}).")
    from niels_gpt.common.storage import atomic_write, write_output
    from niels_gpt.reporting.page import render_report
    from niels_gpt.runs.folder import Run, StageFolder

    paths = [user_path(path) for path in args.runs]
    runs = [Run(stage.path if (stage := StageFolder.named_by(path)) else path) for path in paths] or [Run.newest()]
    out = user_path(args.out) if args.out else runs[0].report if len(runs) == 1 else COMPARISON
    page = render_report(runs, private_samples=args.samples)
    is_the_runs_own = out.resolve() == runs[0].report.resolve()
    with atomic_write(out) if is_the_runs_own else write_output(out) as file:
        file.write(page)
    print(printable(str(out)))


def parser() -> CommandParser:
    parser = CommandParser("report", __doc__, "runs/auto", "runs/small runs/large --out comparison.html")
    parser.add_argument("runs", metavar="RUN", nargs="*", help="folders of runs or stages (default: the newest run)")
    parser.add_argument("--out", metavar="FILE", help=f"the page (default: RUN/report.html, or {COMPARISON})")
    parser.add_argument("--samples", action="store_true", help="also show the samples of a model that read --notes")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parser(), report, argv)


if __name__ == "__main__":
    sys.exit(main())
