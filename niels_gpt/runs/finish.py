"""`fit --finish`: which stage it means, and the file that asks that stage to finish.

A file reaches a command on any system, on another machine too, and outlasts a kill. Whichever `fit` trains the stage
acts on it: see `training/callbacks/finish.py`.
"""

from niels_gpt.common.console import log
from niels_gpt.common.storage import is_locked
from niels_gpt.config.settings import BUDGETS
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.runs.folder import StageFolder
from niels_gpt.runs.lineage import is_stale
from niels_gpt.runs.run_config import RunConfig
from niels_gpt.runtime.errors import UserError


def hand_over_finish(run_config: RunConfig) -> bool:
    """Refuse a `--finish` that cannot work. If another command is training the stage, ask that one and return True."""
    if not (folder := _stage_to_finish(run_config)):
        return False
    if is_locked(run_config.run.path, "run"):
        folder.finish_request.touch()
        log(f"Asked the command that is training {folder.path} to finish it. That command shows the rest.")
        return True
    if not folder.started:
        raise UserError(f"{folder.path} has no checkpoint to finish from. Leave out --finish to train it.")
    return False


def update_finish_request(run_config: RunConfig, stage: StageName, finish: bool, resumes: bool) -> None:
    """Make the request, or withdraw one that a new start or budget overrules. The old budget must still be stored."""
    request = run_config.run.stage(stage).finish_request
    if finish and resumes:
        request.touch()
    elif request.exists() and (not resumes or _has_new_budget(run_config, stage)):
        request.unlink()


def _stage_to_finish(run_config: RunConfig) -> StageFolder | None:
    """Return the one stage that has begun and not finished, or None if all have finished."""
    run = run_config.run
    if any(map(run_config.starts_anew, run_config.stages)):
        raise UserError("--finish ends a stage that has begun. Leave out --restart and any new chats.")
    folders = list(map(run.stage, run_config.stages))
    unfinished = [folder for folder in folders if not folder.summary.exists() or is_stale(run, folder.stage)]
    begun = [folder for folder in unfinished if folder.begun and not is_stale(run, folder.stage)]
    if unfinished and not begun:
        title = STAGES[unfinished[0].stage].title
        raise UserError(
            f"There is nothing to finish in {run.path}: {title} has yet to begin. "
            "Leave out --finish to train it, or name another run with --run-dir."
        )
    if begun[1:]:
        raise UserError(f"Several stages of {run.path} are unfinished. Name the one to finish with --stage.")
    for folder in begun or folders:
        if _has_new_budget(run_config, folder.stage):
            raise UserError("--finish ends the stage soon, so it takes no new budget. Leave out --time and --steps.")
    return begun[0] if begun else None


def _has_new_budget(run_config: RunConfig, stage: StageName) -> bool:
    run, options = run_config.run, run_config.settings.stage(stage)
    stored = run.read_settings_file().settings.get(stage) if run.settings_file.exists() else None
    return bool(stored and any(stored[key] != getattr(options, key) for key in (*BUDGETS, "max_epochs")))
