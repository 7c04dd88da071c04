"""Check this machine's devices, time them, and say what to change. The exit code is 1 if a check fails."""

import argparse
import json
import sys
from collections.abc import Sequence
from textwrap import indent
from typing import Any

from niels_gpt.common.cli import CommandParser, run_command
from niels_gpt.common.console import printable


def doctor(args: argparse.Namespace) -> None:
    from niels_gpt.autotune.diagnostics import diagnose

    found = diagnose()
    print(json.dumps(found, indent=2) if args.json else printable("\n".join(_lines(found))))
    if not all(check["ok"] for check in found["checks"]):
        sys.exit(1)


def _lines(found: dict[str, Any]) -> list[str]:
    """Plain text, which keeps its shape when it is pasted."""
    lines = [f"{name:<16}{version}" for name, version in found["versions"].items() if version]
    for device in found["devices"]:
        lines.append(f"{device['device']:<16}{device['name']}, {device['free_memory_bytes'] / 1e9:.1f} GB free")
    lines.append("")
    width = max(len(check["name"]) for check in found["checks"]) + 2
    for check in found["checks"]:
        detail = indent(check["detail"], " " * (width + 6)).lstrip()
        lines.append(f"{'ok' if check['ok'] else 'FAIL':<6}{check['name']:<{width}}{detail}")
    failed = sum(not check["ok"] for check in found["checks"])
    return [*lines, "", f"Checks that failed: {failed}." if failed else "All checks passed.", *found["advice"]]


def parser() -> CommandParser:
    parser = CommandParser("doctor", __doc__, "")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parser(), doctor, argv)


if __name__ == "__main__":
    sys.exit(main())
