"""What a started stage allows: which settings may change, and whether anything is left to do."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from niels_gpt.common.console import format_duration, log
from niels_gpt.common.storage import locked, move_aside, write_json
from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.settings import Settings, Values
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.data.in_memory import is_rows_file
from niels_gpt.data.preparation import recorded_sources
from niels_gpt.data.stage_caches import Reader
from niels_gpt.runs.checkpoint import read_checkpoint, saved_model, settings_of
from niels_gpt.runs.folder import Run, StageFolder
from niels_gpt.runs.lineage import is_stale
from niels_gpt.runs.records import Summary
from niels_gpt.runs.run_config import RunConfig
from niels_gpt.runtime.errors import NewerFormatError, UserError, read_json_object

# These decide what the weights, the optimizer's state or the stored best loss mean.
FIXED_IN_A_STAGE = (
    *("sources", "val_sources", "val_fraction", "max_repeats", "seq_len", "batch_size"),
    *("optimizer", "lora_rank", "lora_lr_ratio", "freeze_embeddings", "eval_tokens", "label_layers", "best_by"),
    *("label_word_tokens", "last_turn_only", "beta", "sft_weight", "rewards", "num_generations", "max_new_tokens"),
    "shared_updates",
)


def restart_flags(stage: StageName) -> str:
    return f"--stage {stage} --restart" if STAGES[stage].starts_from else "--restart"


def may_resume(run_config: RunConfig, stage: StageName) -> bool:
    """Tell whether the stage goes on from where it is. If it begins at step 0 without `--restart`, say why."""
    if run_config.restart:
        return False
    if run_config.adds_chats(stage):
        log("SFT has finished, so a new stage goes on from its model, on the earlier chats and the new ones.")
        return False
    if is_stale(run_config.run, stage):
        log(f"{STAGES[stage].title} is stale, since the model that it began from has changed, so it starts anew.")
        return False
    return True


def checkpoint_to_resume(settings: Settings, stage: StageName) -> dict[str, Any] | None:
    """Return the stage's last checkpoint, if it has one. Settings that it cannot go on with are refused."""
    folder, restart = Run(settings.run_dir).stage(stage), restart_flags(stage)
    if not (folder.started or (folder.previous.exists() and not folder.summary.exists())):
        return None
    checkpoint = _last_whole_checkpoint(folder, cure=f"Start anew with {restart}, or from {folder.best} with --init.")
    if checkpoint and "optimizer_states" not in checkpoint:
        raise UserError(f"{folder.last} holds no training state. Put the run's own file back, or use {restart}.")
    if checkpoint:
        refuse_changes(checkpoint, settings, stage, f", use another --run-dir, or start anew with {restart}")
    if checkpoint and (settings.code or checkpoint["model_config"].get("model_code")):  # even if it has finished
        saved_model(checkpoint, folder.last, settings.code).refuse_unneeded(settings.code, folder.path)
    return checkpoint


def _last_whole_checkpoint(folder: StageFolder, cure: str) -> dict[str, Any] | None:
    """Read `last.ckpt`, or else `previous.ckpt`. Return None if a finished stage has only `best.ckpt` left."""
    try:
        return read_checkpoint(folder.last, cure)
    except NewerFormatError:
        raise
    except UserError as error:
        spare = folder.best if folder.summary.exists() and not folder.previous.exists() else folder.previous
        try:
            checkpoint = read_checkpoint(spare)
        except UserError:
            raise error from None
    problem = f"is damaged (kept as {move_aside(folder.last).name})" if folder.started else "is missing"
    if spare == folder.best:
        log(f"{folder.last} {problem}.")
        return None
    log(f"{folder.last} {problem}. Falling back to the previous checkpoint, of step {checkpoint['global_step']:,}.")
    folder.summary.unlink(missing_ok=True)
    folder.previous.replace(folder.last)
    return checkpoint


def seconds_spent(checkpoint: dict[str, Any] | None) -> float:
    with suppress(LookupError, TypeError, ValueError):  # resuming says what is wrong with it
        return float((checkpoint or {})["callbacks"]["Schedule"]["seconds"])
    return 0.0


def mark_finished(folder: StageFolder, summary: dict[str, Any]) -> None:
    """Write the stage's summary. What it outdates goes first, so that a kill in between leaves none of that."""
    for outdated in (Run(folder.path.parent).report, folder.outcome, folder.previous, folder.finish_request):
        with suppress(OSError):
            outdated.unlink()
    write_json(folder.summary, summary)


def finished_summary(settings: Settings, stage: StageName, checkpoint: dict[str, Any] | None) -> dict[str, Any] | None:
    """If the stage has nothing left to do, say so and return its summary."""
    folder = Run(settings.run_dir).stage(stage)
    if checkpoint and (summary := checkpoint["tally"]["summary"]):
        began = checkpoint["settings"]
    elif not checkpoint and folder.summary.exists():
        summary, began = read_json_object(folder.summary), read_json_object(folder.resolved_settings)
        try:
            Summary.model_validate(summary)
        except ValidationError:
            raise UserError(f"{folder.summary} is damaged. Put the run's own file back, or use --restart.") from None
    else:
        return None
    old, new = began[stage], settings.stage(stage).model_dump()
    spent = {"steps": summary["steps"], "time": summary["seconds"], "epochs": summary["epochs"]}
    spent["max_epochs"] = spent["epochs"]
    used_up = [key for key in spent if spent[key] >= (new[key] or math.inf)]
    if not used_up and any(old.get(key) != new[key] for key in spent):
        if not checkpoint:
            cure = f"Start from {folder.best} with --init and another --run-dir, or anew with {restart_flags(stage)}."
            raise UserError(f"Without {folder.last}, the {stage} stage cannot train on. {cure}")
        return None
    if not folder.summary.exists():  # a kill came between the last checkpoint and this file
        mark_finished(folder, summary)
    limit = f"{stage}.max_epochs" if "max_epochs" in used_up else "budget"
    took = f" and {format_duration(summary['seconds'])}" if "time" in used_up else ""
    early = summary.get("finished_early") and not used_up
    how, cure = (" early, by --finish", "Another budget") if early else ("", f"A larger {limit}")
    log(f"{stage} has already finished{how}, after {summary['steps']:,} steps{took}. {cure} trains on.")
    record = began[RECORD_KEY]["caches"]
    with locked(settings.data_folder, "data", wait=True):
        for name, source in recorded_sources(settings, stage, record).items():
            Reader(stage, settings, settings.data_folder).is_unchanged(name, source, record[name]["fingerprint"])
    return summary


def refuse_changes(checkpoint: dict[str, Any], settings: Settings, stage: StageName, other_cures: str = "") -> None:
    if changes := changes_since_start(checkpoint, settings, stage):
        raise UserError(
            f"The {stage} stage began with other settings:\n  " + "\n  ".join(changes) + "\n"
            f"Leave them as they were to resume{other_cures}."
        )


def changes_since_start(checkpoint: dict[str, Any], settings: Settings, stage: StageName) -> list[str]:
    """Describe each setting that has changed since the stage began, and that a resume would refuse."""
    old = settings_of(checkpoint)
    fixed: Any = {"seed": True, "init": True, "enable_thinking": True, stage: set(FIXED_IN_A_STAGE)}
    if not (STAGES[stage].starts_from or old.init):
        fixed |= {"model": True, "tokenizer": True}
    return list(_differences(old.model_dump(include=fixed), settings.model_dump(include=fixed), ""))


def _differences(old: Values, new: Values, prefix: str) -> Iterator[str]:
    for key in sorted(old.keys() | new.keys()):
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(before, after, f"{prefix}{key}.")
        elif prefix.endswith("sources."):
            yield f"{prefix}{key} was {'removed' if after is None else 'added'}"
        elif before != after and key != "credit" and not _merely_moved(key, before, after):
            yield f"{prefix}{key}: {before} -> {after}"


def _merely_moved(key: str, before: Any, after: Any) -> bool:
    """A path that is gone may be given anew. Whether a source's content is the same is checked when it is read."""
    if key not in ("path", "init") or not (before and after):
        return False
    if key == "path" and all(map(is_rows_file, before)):  # They are named by their content, wherever the run is.
        return [Path(path).name for path in before] == [Path(path).name for path in after]
    return any(Path(path).is_absolute() and not Path(path).exists() for path in ([before] if key == "init" else before))
