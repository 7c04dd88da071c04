"""Locking a run for one command, after the quick checks, and moving aside a run that restarts."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from niels_gpt.common.console import log
from niels_gpt.common.storage import locked, move_aside
from niels_gpt.config.stages import STAGES
from niels_gpt.data.display import preview_sources
from niels_gpt.formats.load import open_model
from niels_gpt.runs.folder import Run
from niels_gpt.runs.lineage import check_can_start
from niels_gpt.runs.run_config import RunConfig
from niels_gpt.runtime.errors import UserError
from niels_gpt.training.precision import choose_precision


@contextmanager
def working_on(run_config: RunConfig) -> Iterator[None]:
    """Make the quick checks, move aside a run that restarts, and take the lock."""
    run, settings, first = run_config.run, run_config.settings, run_config.stages[0]
    choose_precision(settings.device, settings.precision)
    for stage in run_config.stages:
        if run_config.starts_anew(stage) or not (run.stage(stage).started or run.stage(stage).best.exists()):
            preview_sources(settings, stage)
    if not run.exists():
        check_can_start(run, first, settings.init)
    parent = STAGES[first].starts_from
    if run_config.restart and run.exists() and (not parent or (settings.init and not run.stage(parent).path.exists())):
        _move_run_aside(run_config)
    with locked(run.path, "run", wait=False):
        yield


def _move_run_aside(run_config: RunConfig) -> None:
    run, settings = run_config.run, run_config.settings
    sources = [
        source for stage in map(settings.stage, STAGES) for source in (stage.sources | stage.val_sources).values()
    ]
    paths = set(map(Path, filter(None, [".", settings.init, *(path for source in sources for path in source.path)])))
    stored_rows = {path for path in paths if path.parent == run.rows and path.is_file()}
    for path in sorted(paths - stored_rows):
        if path.exists() and path.resolve().is_relative_to(run.path.resolve()):
            raise UserError(f"--restart would move {path.resolve()} away with the run. Use another --run-dir.")
    if settings.init:
        open_model(settings.init, settings.code)  # a mistyped name must not cost the run its place
    with locked(run.path, "run", wait=False):
        pass  # no other command works there. Windows cannot rename a folder while the lock in it is held
    log(f"Moved the earlier run to {(earlier := move_aside(run.path))}")
    run.path.mkdir()
    for path in stored_rows:
        run.rows.mkdir(exist_ok=True)
        shutil.copy(Run(earlier).rows / path.name, path)
    run_config.store()  # they came in part from the run that has gone
