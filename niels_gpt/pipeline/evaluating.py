"""What `evaluate` does: it measures a model, and leaves the scores in its run for the report."""

import math
from contextlib import ExitStack, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from niels_gpt.common.console import log
from niels_gpt.common.memory import tune_allocator
from niels_gpt.common.paths import user_path
from niels_gpt.common.storage import reserve_output
from niels_gpt.config.settings import SourceSettings
from niels_gpt.config.stages import Content
from niels_gpt.data.examples import even_picks
from niels_gpt.data.table_writer import check_table_name, write_table
from niels_gpt.evaluation.accuracy import score_task
from niels_gpt.evaluation.answering import Prediction
from niels_gpt.evaluation.held_out import TRAINED_ON, from_files, from_run
from niels_gpt.evaluation.questions import Question
from niels_gpt.evaluation.scoring import answer_metrics, loss_metrics
from niels_gpt.evaluation.tasks import TASKS, parse_tasks, read_task
from niels_gpt.evaluation.training_data import stage_folder
from niels_gpt.formats.load import open_model
from niels_gpt.reporting.page import write_report
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.folder import Run
from niels_gpt.runs.provenance import weights_sha256
from niels_gpt.runs.scores import FileScore, Scores, keep_file_score, keep_tasks
from niels_gpt.runtime.devices import device_of
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.precision import use_profile
from niels_gpt.runtime.quantization import QUANTIZATIONS, quantize_model


def evaluate(
    model: str | None,
    sources: dict[Content, SourceSettings],
    task: list[str],
    limit: int | None,
    device: str,
    quantize: str | None,
    predictions: Path | None,
) -> dict[str, Any]:
    sources = {content: source for content, source in sources.items() if source.path}
    if predictions:
        check_table_name(predictions, "--predictions", [path for source in sources.values() for path in source.path])
        if "chat" not in sources and (sources or task):
            raise UserError("--predictions writes the answers to chats. Give --chat too.")
    if limit is not None and limit < 1:
        raise UserError("--limit must be 1 or more.")
    if quantize not in (None, *QUANTIZATIONS):
        raise UserError(f"Unknown quantization {quantize!r}. Use one of: {', '.join(QUANTIZATIONS)}.")
    tasks, place = parse_tasks(task), device_of(device, quantize)
    name = model or str(Run.newest().path)
    saved = open_model(name, strict=True)
    saved.model.to(place)
    tune_allocator(place)
    with reserve_output(predictions) if predictions else nullcontext():
        results, files = measure(saved, name, sources, tasks, limit, quantize, predictions)
    keep_in_run(saved, user_path(name), Scores.model_validate(results), files, sampled=limit is not None)
    return results


def measure(
    saved: SavedModel,
    name: str,
    sources: dict[Content, SourceSettings],
    tasks: dict[str, str | None],
    limit: int | None,
    quantize: str | None = None,
    predictions: Path | None = None,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The results, and the makings of a `FileScore` for those on unseen files.

    `name` is what the model was opened by. `tasks` holds each one's path, or None for the hub.
    """
    results: dict[str, Any] = {"weights_sha256": weights_sha256(saved.model)}
    if quantize:  # after the hash, which ties the scores to the export that they describe
        quantize_model(saved.model, quantize)
        results["quantize"] = quantize
    with ExitStack() as cleanup:
        # A temporary folder that cannot be deleted must not cost the results.
        scratch = cleanup.enter_context(TemporaryDirectory(prefix="niels-gpt-", ignore_cleanup_errors=True))
        model = user_path(name)
        data = {} if sources or tasks else from_run(saved, model)
        for content, source in sources.items():
            data |= from_files(saved, model, content, source, Path(scratch), cleanup)
        # Every input is read before anything is scored, so that a mistake shows early.
        items = {task: read_task(task, path, limit) for task, path in tasks.items()}

        rows: dict[int, dict[str, Any]] = {}
        if predictions and not any(part.questions for part in data.values()):
            raise UserError(f"--predictions writes the answers to chats, and {name} has none. Give --chat.")
        with torch.no_grad(), use_profile("fp32_native", saved.model.device):
            for key, part in data.items():
                results[key] = loss_metrics(saved, part)
                if places := list(part.questions):
                    asked = {places[at]: part.questions[places[at]] for at in even_picks(len(places), limit)}
                    scores, said = answer_metrics(saved, list(asked.values()), part.trained)
                    results[key] |= scores
                    rows |= {at: _row(asked[at], one, key) for at, one in zip(asked, said, strict=True)}
            for task, path in tasks.items():
                origin = "local files" if path else TASKS[task].hub_id  # a local copy may be any part of a task
                results.setdefault("tasks", {})[task] = {"source": origin, **score_task(saved, task, items[task])}
    if not all(math.isfinite(results[key]["loss"]) for key in data):
        raise UserError(f"The loss of {name} is not a finite number. Use an earlier checkpoint.")
    if predictions:
        write_table(predictions, list(next(iter(rows.values()))), map(rows.__getitem__, sorted(rows)))
        log(f"Wrote {len(rows):,} rows to {predictions}")
    files = [
        {
            "name": ", ".join(Path(path).absolute().name for path in source.path[:3]),
            "fingerprint": f"{data[key].fingerprint:.16}x{results[key].get('answers', 0)}",
            "score": results[key],
        }
        for key, source in sources.items()
        if key in data and key != "preferences"
    ]
    return results, files


def _row(asked: Question, said: Prediction, key: str) -> dict[str, Any]:
    verdict = {"correct": said.text in asked.answers, "trained_on": key.endswith(TRAINED_ON)}
    return {"prompt": asked.text, "answer": asked.answers[0], **said.cells(), **verdict}


def keep_in_run(saved: SavedModel, path: Path, scores: Scores, files: list[dict[str, Any]], sampled: bool) -> None:
    """`path` is what the model was opened by. A failure here must not cost the caller the scores."""
    if not ((scores.tasks or files) and saved.stages) or scores.quantize:
        return
    stage = saved.stages[-1]
    folder = stage_folder(path, stage["stage"])
    run = Run(folder.path.parent)
    if not folder.resolved_settings.exists() or not (path.is_dir() or path.absolute() in (folder.best, folder.last)):
        return
    try:
        step = stage["figures"]["steps"]
        for kept in files:
            keep_file_score(folder, FileScore(**kept, step=step))
        if scores.tasks:
            log(f"Kept the task scores in {keep_tasks(folder, step, scores, sampled)}")
        write_report([run], run.report)
    except (OSError, UserError) as error:
        log(f"Could not add the scores to {run.report}: {error}")
