"""A pytest plugin with which `gpu.py` runs the tests without all of the development dependencies."""

import re
from collections.abc import Generator

import pytest

missing: set[str] = set()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Skip a test file that imports a library which is not installed."""
    report = yield
    if found := re.search(r"No module named '(?!niels_gpt)(\w+)", report.longreprtext):
        missing.add(found[1])
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"needs {found[1]}")
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    if missing:
        terminalreporter.write_line(f"Skipped the test files that need: {', '.join(sorted(missing))}")
