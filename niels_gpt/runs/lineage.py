"""Which weights a stage starts from, and whether its result still stands for the run."""

from pathlib import Path
from typing import Any

from niels_gpt.config.demo import learns_the_primer
from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.runs.folder import Run
from niels_gpt.runtime.checksums import sha256_file
from niels_gpt.runtime.errors import UserError, read_json_object


def starting_checkpoint(run: Run, stage: StageName, init: str | None) -> Path | None:
    """The best checkpoint of the stage before this one, unless `init` names another model than that began from."""
    if not (parent := _parent(run, stage)) or not (earlier := run.stage(parent)).best.exists():
        return None
    same_init = earlier.resolved_settings.exists() and init == read_json_object(earlier.resolved_settings).get("init")
    return earlier.best if same_init or not init else None


def _parent(run: Run, stage: StageName) -> StageName | None:
    """A run that starts from a model may leave a stage out."""
    parent = STAGES[stage].starts_from
    return parent if not parent or run.stage(parent).best.exists() else _parent(run, parent) or parent


def check_can_start(run: Run, stage: StageName, init: str | None) -> None:
    if (parent := STAGES[stage].starts_from) and not (init or (earlier := run.stage(parent)).best.exists()):
        cure = f"Give --init {earlier.last}" if earlier.started else f"Run --stage {parent} first, or give --init"
        raise UserError(
            f"{STAGES[stage].title} needs a model to start from, and {earlier.best} does not exist. {cure}."
        )


def is_stale(run: Run, stage: StageName) -> bool:
    """Whether the stage would start from other weights today than it did."""
    parent, file = _parent(run, stage), run.stage(stage).resolved_settings
    if not (parent and file.exists() and (best := run.stage(parent).best).exists()):
        return False
    values = read_json_object(file)
    if not (hashes := str(values.get(RECORD_KEY, {}).get("pretraining") or "").split()):
        return starting_checkpoint(run, stage, values.get("init")) is not None
    if sha256_file(best) not in hashes:  # the file's hash is quicker to check, but that of the weights decides
        from niels_gpt.runs.checkpoint import read_checkpoint, saved_model  # a report needs no torch until here
        from niels_gpt.runs.provenance import weights_sha256

        if weights_sha256(saved_model(read_checkpoint(best), best).model) not in hashes:
            return True
    return is_stale(run, parent)


def objection(run: Run, path: Path, checkpoint: dict[str, Any]) -> str | None:
    """Why `checkpoint`, the run's final one at `path`, should not be taken for the run's result. With the cure."""
    stage = path.parent.name
    if is_stale(run, stage):
        return (
            f"{path} is stale: the {STAGES[str(STAGES[stage].starts_from)].title} has changed since it began. "
            f"Bring it up to date with `niels-gpt fit --stage {stage} --run-dir {run.path}`"
        )
    *earlier, last = checkpoint["provenance"]["stages"]
    before, after = checkpoint["tally"].get("initial_val_loss"), last["figures"].get("val_loss")
    worse = (earlier or checkpoint["provenance"]["base"]) and before and after and after >= before
    if worse and not (STAGES[stage].content == "chat" and learns_the_primer(checkpoint["settings"])):
        return (
            f"The start was better: the validation loss of {path} is {after:.3f}, and it was {before:.3f} before "
            f"this training. Train again with --stage {stage} --restart and a lower {stage}.lr or more data"
        )
    return None
