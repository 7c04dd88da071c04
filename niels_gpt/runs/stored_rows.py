"""Stores rows that were given in memory in the run, so that later commands find them there."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from niels_gpt.data.in_memory import Keywords, Result, rows_as_files
from niels_gpt.runs.run_config import run_of


def stores_rows(command: Callable[Keywords, Result]) -> Callable[Keywords, Result]:
    """Let a function that has the flags of `fit` take rows. A dry run or a refused call leaves none behind."""

    @wraps(command)
    def with_files(*args: Any, **flags: Any) -> Result:
        run, keep = run_of(args[0] if args else flags.get("config"), flags.get("run_dir")), False
        earlier_files = set(run.rows.glob("rows-*.json"))
        new_folders = [folder for folder in (run.rows, *run.rows.parents) if not folder.exists()]
        try:
            with rows_as_files(flags, run.rows) as replaced:
                result = command(*args, **replaced)
            keep = not flags.get("dry_run")
            return result
        finally:
            if not keep and (new_files := set(run.rows.glob("rows-*.json")) - earlier_files):
                # A call that was interrupted has stored its settings, and needs its rows to resume.
                settings = run.settings_file.read_bytes() if run.settings_file.exists() else b""
                for file in new_files:
                    if file.name.encode() not in settings:
                        file.unlink()
                with suppress(OSError):  # A folder that is not empty stays.
                    for folder in new_folders:
                        folder.rmdir()

    return with_files
