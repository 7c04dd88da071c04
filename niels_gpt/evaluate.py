"""Measure a model on text, chats, preferences and tasks. Without any of them, on its run's validation data."""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from niels_gpt.common.cli import CommandParser, run_command
from niels_gpt.common.console import log, printable
from niels_gpt.common.paths import Data, PathLike, as_strings, user_path
from niels_gpt.common.storage import reserve_output
from niels_gpt.config.flags import add_model_flags, add_reading_flags
from niels_gpt.config.settings import SourceSettings
from niels_gpt.config.stages import Content
from niels_gpt.data.in_memory import accepts_rows
from niels_gpt.runs.scores import TASK_LEGEND, ChatScore, FileScore, Scores, keep_file_score, keep_tasks, score_tables
from niels_gpt.runtime.cli import add_device_flags
from niels_gpt.runtime.errors import UserError

if TYPE_CHECKING:
    from niels_gpt.evaluation.held_out import ScoredData
    from niels_gpt.formats.load import LoadedModel
    from niels_gpt.runs.checkpoint import SavedModel


@accepts_rows
def evaluate(
    *,
    model: "PathLike | LoadedModel | None" = None,
    model_code: PathLike | None = None,
    text: Data = None,
    chat: Data = None,
    preferences: Data = None,
    task: str | Sequence[str] | None = None,
    prompt_column: str | Sequence[str] | None = None,
    answer_column: str | Sequence[str] | None = None,
    system: str | None = None,
    encoding: str | None = None,
    limit: int | None = None,
    device: str = "auto",
    quantize: str | None = None,
    predictions: PathLike | None = None,
) -> dict[str, Any]:
    """Measure a model, and return what `evaluate --json` prints."""
    if limit is not None and limit < 1:
        raise UserError("--limit must be 1 or more.")
    columns = {"prompt_columns": as_strings(prompt_column), "answer_column": as_strings(answer_column) or None}
    given: dict[Content, dict[str, Any]] = {
        "text": {"path": as_strings(text), "encoding": encoding},
        "chat": {"path": as_strings(chat), "encoding": encoding, "system": system, **columns},
        "preferences": {"path": as_strings(preferences), "encoding": encoding, "system": system},
    }
    sources = {kind: SourceSettings().model_copy(update=values) for kind, values in given.items() if values["path"]}

    # These imports take seconds, so `--help` and a mistake in the flags are answered before them.
    import torch

    from niels_gpt.common.memory import tune_allocator
    from niels_gpt.data.table_writer import check_table_name, write_table
    from niels_gpt.evaluation.held_out import from_files, from_run
    from niels_gpt.evaluation.loss import loss_metrics
    from niels_gpt.evaluation.tasks import parse_tasks, read_task, score_task
    from niels_gpt.formats.load import LoadedModel, open_for_command
    from niels_gpt.runs.provenance import weights_sha256
    from niels_gpt.runtime.devices import device_of
    from niels_gpt.runtime.precision import use_profile
    from niels_gpt.runtime.quantization import QUANTIZATIONS, quantization_of, quantize_model

    out = None if predictions is None else user_path(predictions)
    if out:
        check_table_name(out, "--predictions", [path for source in sources.values() for path in source.path])
        if "chat" not in sources and (sources or task):
            raise UserError("--predictions writes the answers to chats. Give --chat too.")
    if quantize not in (None, *QUANTIZATIONS):
        raise UserError(f"Unknown quantization {quantize!r}. Use one of: {', '.join(QUANTIZATIONS)}.")
    tasks, place = parse_tasks(as_strings(task)), device_of(device, quantize)
    saved, name = open_for_command(model, model_code)
    path = user_path(name)
    saved.model.to(place)
    tune_allocator(place)
    results: dict[str, Any] = {"weights_sha256": weights_sha256(saved.model)}
    if quantize:  # after the hash, which ties the scores to the export that they describe
        quantize_model(saved.model, quantize)
    if rounded := quantization_of(saved.model):
        results["quantize"] = rounded

    with ExitStack() as cleanup:
        if out:
            cleanup.enter_context(reserve_output(out))
        # Every input is read before anything is scored, so that a mistake shows early.
        data = {} if sources or tasks else from_run(saved, path)
        for content, source in sources.items():
            data |= from_files(saved, path, content, source, cleanup)
        items = {task_name: read_task(task_name, file, limit) for task_name, file in tasks.items()}
        if out and not any(part.questions for part in data.values()):
            raise UserError(f"--predictions writes the answers to chats, and {name} has none. Give --chat.")

        rows: dict[int, dict[str, Any]] = {}
        with torch.no_grad(), use_profile("fp32_native", saved.model.device):
            for key, part in data.items():
                results[key] = loss_metrics(saved, part)
                if not math.isfinite(results[key]["loss"]):
                    raise UserError(f"The loss of {name} is not a finite number. Use an earlier checkpoint.")
                if part.questions:
                    scores, answered = _answer_chats(saved, key, part, limit)
                    results[key] |= scores
                    rows |= answered
            for task_name, file in tasks.items():
                results.setdefault("tasks", {})[task_name] = score_task(saved, task_name, file, items[task_name])
        if out:
            write_table(out, list(next(iter(rows.values()))), (rows[at] for at in sorted(rows)))
            log(f"Wrote {len(rows):,} rows to {out}")

    unseen_files = [
        {
            "name": ", ".join(Path(file).absolute().name for file in source.path[:3]),
            "fingerprint": f"{data[key].fingerprint:.16}x{results[key].get('answers', 0)}",
            "score": results[key],
        }
        for key, source in sources.items()
        if key in data and key != "preferences"
    ]
    if not isinstance(model, LoadedModel):  # which may no longer be the run's
        _keep_in_run(saved, path, Scores.model_validate(results), unseen_files, sampled=limit is not None)
    return results


def _answer_chats(
    saved: "SavedModel", key: str, data: "ScoredData", limit: int | None
) -> tuple[dict[str, Any], dict[int, dict[str, Any]]]:
    """Return the scores of the model's answers, and the rows for `--predictions` by their places in the input."""
    from niels_gpt.data.examples import even_picks
    from niels_gpt.evaluation.grades import answer_metrics, is_right
    from niels_gpt.evaluation.held_out import TRAINED_ON

    places = list(data.questions)
    places = [places[pick] for pick in even_picks(len(places), limit)]
    questions = [data.questions[place] for place in places]
    scores, predictions = answer_metrics(saved, questions, data.trained)
    rows = {}
    for place, asked, said in zip(places, questions, predictions, strict=True):
        verdict = {"correct": is_right(asked, said.text), "trained_on": key.endswith(TRAINED_ON)}
        rows[place] = {"prompt": asked.text, "answer": asked.answers[0], **said.cells(), **verdict}
    return scores, rows


def _keep_in_run(saved: "SavedModel", path: Path, scores: Scores, files: list[dict[str, Any]], sampled: bool) -> None:
    """Add the scores to the report, if the model at `path` is a run's own. A failure must not cost the scores."""
    from niels_gpt.evaluation.held_out import stage_folder
    from niels_gpt.reporting.page import write_report

    if not ((scores.tasks or files) and saved.stages) or scores.quantize:
        return
    stage = saved.stages[-1]
    folder = stage_folder(path, stage["stage"])
    run = folder.run
    if not folder.resolved_settings.exists() or not (path.is_dir() or path.absolute() in (folder.best, folder.last)):
        return
    try:
        step = stage["figures"]["steps"]
        for kept in files:
            keep_file_score(folder, FileScore(**kept, step=step))
        if scores.tasks:
            log(f"Kept the task scores in {keep_tasks(folder, step, scores, sampled)}")
        write_report(run)
    except (OSError, UserError) as error:
        log(f"Could not add the scores to {run.report}: {error}")


def _print_scores(scores: Scores) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    console = Console(width=None if sys.stdout.isatty() else 160, highlight=False, markup=False, emoji=False)
    for number, score_table in enumerate(score_tables(scores.by_name())):
        (title, *headings), *rows = score_table.lines()
        columns = [Column(heading, justify="right") for heading in headings]
        table = Table(title, *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for row in rows:
            table.add_row(*map(printable, row))
        if number:
            console.print()
        console.print(table)
    for line in _mistake_lines(scores.chat) if scores.chat else ():
        print(printable(line))
    if scores.quantize:
        print(f"\nThe weights were quantised to {scores.quantize}.")
    if scores.tasks:
        console.print(f"\n{TASK_LEGEND}", style="dim", width=80)


def _mistake_lines(score: ChatScore) -> Iterator[str]:
    if score.known_prompts:
        yield f"\nRows under chat whose prompt occurs in another training chat: {score.known_prompts:,}"
    if score.confused:
        yield "\nMost often confused:"
        yield from (f"{pair.rows:6,}  {pair.answer!r} was taken for {pair.prediction!r}" for pair in score.confused)
    for field, pairs in score.field_mistakes.items():
        if pairs:
            yield f"\nThe commonest mistakes in {field!r}:"
            yield from (f"{pair.rows:6,}  got {pair.prediction}, not {pair.answer}" for pair in pairs)
    if score.is_matched and score.mistakes:
        yield "\nThe mistakes that it was surest of:"
        for one in score.mistakes:
            yield f"{one.confidence:6.0%}  {one.prompt!r}\n{'':8}got {one.prediction!r}, not {one.answer!r}"


def _run(args: argparse.Namespace) -> None:
    results = evaluate(**{flag: value for flag, value in vars(args).items() if flag != "json"})
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        _print_scores(Scores.model_validate(results))


def parser() -> CommandParser:
    parser = CommandParser(
        "evaluate", __doc__, "--model runs/task --chat test.csv", "--model runs/auto --text unseen/ --task blimp"
    )
    add = parser.add_argument
    add_model_flags(parser)
    for flag, metavar, what in (
        ("--text", "PATH", "files or folders of text"),
        ("--chat", "PATH", "files or folders of chats"),
        ("--preferences", "PATH", "pairs of a chosen and a rejected answer"),
        ("--task", "NAME[=PATH]", "blimp, lambada, hellaswag, piqa, arc_easy, or any name with your own questions"),
    ):
        add(flag, metavar=metavar, action="extend", nargs="+", default=[], help=what)
    add_reading_flags(parser)
    add("--limit", metavar="N", type=int, help="items of each task, and chats to answer (default: all)")
    add("--predictions", metavar="FILE", help="write each chat's answer to a .csv, .jsonl or .parquet file")
    add_device_flags(parser)
    add("--json", action="store_true", help="print one JSON object instead of tables")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parser(), _run, argv)


if __name__ == "__main__":
    sys.exit(main())
