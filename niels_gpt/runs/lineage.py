"""Which weights a stage starts from, and whether its result still stands for the run."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.settings import trains_on_primer_alone
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.runs.folder import Run, StageFolder
from niels_gpt.runs.provenance import weights_sha256
from niels_gpt.runtime.bundle import sha256_file
from niels_gpt.runtime.errors import UserError, read_json_object


def starting_checkpoint(run: Run, stage: StageName, init: str | None) -> Path | None:
    """Return the previous stage's best checkpoint, unless `init` names a model that it did not begin from."""
    if not (earlier := _earlier_stage(run, stage)):
        return None
    return earlier.best if not init or init == _stored(earlier).get("init") else None


def _earlier_stage(run: Run, stage: StageName) -> StageFolder | None:
    """Return the nearest earlier stage that has a model. A run that starts from `--init` may leave one out."""
    if not (parent := STAGES[stage].starts_from):
        return None
    return run.stage(parent) if run.stage(parent).best.exists() else _earlier_stage(run, parent)


def _stored(folder: StageFolder) -> dict[str, Any]:
    return read_json_object(folder.resolved_settings) if folder.resolved_settings.exists() else {}


def _start_hashes(settings: dict[str, Any]) -> list[str]:
    """Return the hashes of the earlier stage's checkpoint that a stage began from. With `--init` there are none."""
    return str(settings.get(RECORD_KEY, {}).get("pretraining") or "").split()


def check_can_start(run: Run, stage: StageName, init: str | None) -> None:
    parent = STAGES[stage].starts_from
    while parent and STAGES[parent].optional:
        parent = STAGES[parent].starts_from
    if parent and not (init or (earlier := run.stage(parent)).best.exists()):
        cure = f"Give --init {earlier.last}" if earlier.started else f"Run --stage {parent} first, or give --init"
        raise UserError(
            f"{STAGES[stage].title} needs a model to start from, and {earlier.best} does not exist. {cure}."
        )


def is_stale(run: Run, stage: StageName) -> bool:
    """Tell whether the stage would start from other weights today than it did."""
    earlier = _earlier_stage(run, stage)
    if not (earlier and (settings := _stored(run.stage(stage)))):
        return False
    if not (hashes := _start_hashes(settings)):
        return starting_checkpoint(run, stage, settings.get("init")) is not None
    if sha256_file(earlier.best) not in hashes:  # the file's hash is quicker to check, but that of the weights decides
        from niels_gpt.runs.checkpoint import model_weights, read_checkpoint  # a report needs no torch until here

        if weights_sha256(model_weights(read_checkpoint(earlier.best), earlier.best)) not in hashes:
            return True
    return is_stale(run, earlier.stage)


def export_blocker(run: Run, path: Path, checkpoint: dict[str, Any]) -> str | None:
    """Say why `checkpoint`, which stands for its stage at `path`, should not be taken for the run's result.

    The text names the cure and has no full stop. It names any earlier model that can be used instead.
    """
    folder = StageFolder(path.parent)
    stage, is_current = folder.stage, folder.path.name == folder.stage
    fit = f"niels-gpt fit --stage {stage} --run-dir {run.path}"
    if is_current and (earlier := _earlier_stage(run, stage)) and is_stale(run, stage):
        parent = STAGES[earlier.stage].title
        return f"{path} is stale: the {parent} has changed since it began. Bring it up to date with `{fit}`"
    if (step := _unfinished_step(folder, path, checkpoint)) is not None:
        problem = f"{folder.path} is unfinished: it has only reached step {step:,}"
        if not is_current:
            return problem
        cure = f"If it has stopped, resume it with `{fit}`. Add --finish to end it soon, even while it is running"
        return f"{problem}. {cure}.{run.earlier_model_hint(stage)}".removesuffix(".")
    if is_current and (earlier := _unfinished_start(run, stage)):
        cure = f"Finish it, and train this stage anew, with `niels-gpt fit --run-dir {run.path}`"
        return f"{path} began from {earlier.path}, which is unfinished. {cure}"
    return _harm_done(folder, path, checkpoint)


def _unfinished_start(run: Run, stage: StageName) -> StageFolder | None:
    """Return an unfinished stage of the run that this one began from, directly or by way of another."""
    earlier = _earlier_stage(run, stage)
    if not (earlier and _start_hashes(_stored(run.stage(stage)))):
        return None
    if not earlier.summary.exists() and _unfinished_step(earlier, earlier.best, _read(earlier.best)) is not None:
        return earlier
    return _unfinished_start(run, earlier.stage)


def _unfinished_step(folder: StageFolder, path: Path, checkpoint: dict[str, Any]) -> int | None:
    """Return the step of the stage's last checkpoint, unless the stage has finished."""
    if folder.summary.exists():
        return None
    if folder.started and path != folder.last:  # A user's own Trainer may finish a stage and write no summary.
        checkpoint = _read(folder.last)
    state = checkpoint["tally"]
    return None if state["summary"] or state.get("progress") == 1 else checkpoint["global_step"]


def _harm_done(folder: StageFolder, path: Path, checkpoint: dict[str, Any]) -> str | None:
    """Describe the earliest stage that only did harm, among this one and those of the run that it began from."""
    start = _starting_stage(folder, checkpoint)
    *earlier_stages, last = checkpoint["provenance"]["stages"]
    if start and (checkpoint["provenance"]["base"] or len(earlier_stages) > 1):  # Random weights cannot be harmed.
        earlier = _read(start.best)
        is_its_start = len(earlier["provenance"]["stages"]) == len(earlier_stages)
        if is_its_start and (problem := _harm_done(start, start.best, earlier)):
            return f"{path} began from a stage that only did harm. {problem}"
    before, after = checkpoint["tally"].get("initial_val_loss"), last["figures"].get("val_loss")
    began_trained = earlier_stages or checkpoint["provenance"]["base"]
    if not began_trained or before is None or after is None or after < before:
        return None
    if STAGES[folder.stage].content == "chat" and trains_on_primer_alone(checkpoint["settings"]):
        return None
    if _kept_its_accuracy(folder, last["figures"]["steps"]):
        return None
    spec = STAGES[folder.stage]
    problem = (
        f"The start was {'better' if after > before else 'as good'}: the validation {spec.metric} of {path} is "
        f"{spec.shown(after)}, and it was {spec.shown(before)} before this training. "
        f"Train again with --stage {folder.stage} --restart and a lower {folder.stage}.lr or more data"
    )
    return f"{problem}. The earlier model is still there: --model {start.best}" if start else problem


def _starting_stage(folder: StageFolder, checkpoint: dict[str, Any]) -> StageFolder | None:
    """Return the stage of the same run whose best checkpoint this one began from, if that is still there."""
    run, settings = folder.run, checkpoint["settings"]
    if name := settings.get(folder.stage, {}).get("continues"):
        return run.stage(name) if run.stage(name).best.exists() else None
    return _earlier_stage(run, folder.stage) if _start_hashes(settings) else None


def _kept_its_accuracy(folder: StageFolder, step: int) -> bool:
    """Tell whether exact match is as high at `step` as at the start. Where it is measured, it outranks the loss."""
    accuracy = {}
    with suppress(OSError, ValueError, KeyError, TypeError), folder.metrics.open("rb") as log:
        for metrics in map(json.loads, log):
            if "val_exact_match" in metrics:
                accuracy[metrics["step"]] = float(metrics["val_exact_match"])
    return 0 in accuracy and accuracy.get(step, 0) > 0 and accuracy[step] >= accuracy[0]


def _read(path: Path) -> dict[str, Any]:
    from niels_gpt.runs.checkpoint import read_checkpoint  # It imports torch, which a report does not need.

    return read_checkpoint(path, "Name another checkpoint with --model.")
