"""The report's page: the values that it shows, and the template that they fill."""

import json
from pathlib import Path, PureWindowsPath
from statistics import median
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from niels_gpt import __version__
from niels_gpt.common.console import format_count, format_duration, printable
from niels_gpt.common.storage import write_bytes
from niels_gpt.config.files import flattened
from niels_gpt.config.stages import STAGES, UNITS
from niels_gpt.reporting import findings, plots
from niels_gpt.reporting.history import History, Label, Sample, read_histories
from niels_gpt.runs import scores
from niels_gpt.runs.folder import Run
from niels_gpt.runs.scores import ABSENT, Cells, FileScore, score_tables

SAMPLES_PER_PROMPT = 4
HASH_DIGITS = 12
PRIVATE_KEYS = {"path", "system", "sample_prompts"}  # the user's own places and words


def render_report(runs: list[Run], private_samples: bool = False) -> bytes:
    """Return the page about some runs or stages.

    The same logs give the same bytes. Pages get sent around, so samples that may recite notes must be asked for.
    """
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,  # so that text from a corpus or a model stays text
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = (key_metrics, file_scores, file_tables, task_rows, samples_by_prompt, settings_rows, as_text)
    templates.globals |= {helper.__name__: helper for helper in helpers}
    templates.globals |= {"findings": findings, "plots": plots, "scores": scores, "version": __version__}
    page = templates.get_template("page.html").render(
        all_histories=list(read_histories(runs)),
        all_stages=STAGES.values(),
        units=UNITS,
        private_samples=private_samples,
    )
    return printable(page).encode()


def write_report(runs: list[Run], out: Path) -> None:
    """Write a page that belongs to a run, and is replaced whenever the run changes."""
    write_bytes(out, render_report(runs))


def key_metrics(history: History) -> dict[str, str]:
    last = history.metrics[-1] if history.metrics else None
    evaluation = history.evaluations[-1] if history.evaluations else None
    speeds = [line.tokens_per_second for line in history.metrics if line.tokens_per_second]
    speed = history.summary.tokens_per_second if history.summary else median(speeds) if speeds else None
    shares = [line.share_of_peak for line in history.metrics if line.share_of_peak]
    quality = {
        "bits per byte": f"{evaluation.val_bits_per_byte:.3f}" if evaluation else ABSENT,
        "validation loss": f"{evaluation.val_loss:.3f}" if evaluation else ABSENT,
        "perplexity": format_count(evaluation.val_perplexity, digits=3) if evaluation else ABSENT,
    }
    if STAGES[history.stage].metric == "reward":
        quality = {"validation reward": f"{evaluation.val_reward:.3f}" if evaluation else ABSENT}
    return quality | {
        "steps": f"{last.step:,}" if last else ABSENT,
        "tokens": format_count(last.tokens, digits=3) if last else ABSENT,
        "time": format_duration(last.seconds) if last else ABSENT,
        "tokens/s": format_count(speed, digits=3) if speed else ABSENT,
        "of peak FLOP/s": f"{median(shares):.0%}" if shares else ABSENT,
    }


def file_scores(histories: list[History]) -> list[list[tuple[History, FileScore]]]:
    """Return the latest score of every run, for each set of files that `evaluate` scored."""
    latest: dict[str, dict[Label, tuple[History, FileScore]]] = {}
    for history in histories:
        for kept in sorted(history.file_scores, key=lambda kept: kept.step):
            latest.setdefault(kept.fingerprint, {})[history.run] = history, kept
    return [list(by_run.values()) for by_run in latest.values()]


def file_tables(kept: list[tuple[History, FileScore]]) -> dict[str, list[tuple[Label, str, Cells]]]:
    """Return the rows of each table of scores on one set of files, by its title. Each row names its run."""
    tables: dict[str, list[tuple[Label, str, Cells]]] = {}
    for history, one in kept:
        for title, rows in score_tables([(f"{history.stage} step {one.step:,}", one.score)]):
            tables.setdefault(title, []).extend((history.run, name, cells) for name, cells in rows)
    return tables


def task_rows(histories: list[History]) -> list[tuple[Label, str, Cells]]:
    """Return a row for each task, run and step that was scored, in that order."""
    rows = []
    for task in dict.fromkeys(task for history in histories for task in history.tasks):
        for history in histories:
            for step, score in history.tasks.get(task, {}).items():
                (table,) = score_tables([(task, score)])
                rows += [(history.run, name, {"step": f"{step:,}"} | cells) for name, cells in table.rows]
    return rows


def samples_by_prompt(histories: list[History], only_last: bool) -> dict[str, list[tuple[Label, Sample]]]:
    """Choose for each prompt a few samples from the first to the last, or only the last of each run."""
    chosen: dict[str, list[tuple[Label, Sample]]] = {}
    for history in histories:
        for prompt in dict.fromkeys(sample.prompt for sample in history.samples):
            samples = [sample for sample in history.samples if sample.prompt == prompt]
            spread = {round(at * (len(samples) - 1) / (SAMPLES_PER_PROMPT - 1)) for at in range(SAMPLES_PER_PROMPT)}
            places = [-1] if only_last else sorted(spread)
            chosen.setdefault(prompt, []).extend((history.run, samples[place]) for place in places)
    return chosen


def settings_rows(histories: list[History]) -> dict[str, list[str]]:
    """Return each run's value for each setting. Several runs show only the settings in which they differ."""
    columns = [_settings_in_effect(history) for history in histories]
    return {
        key: [as_text(key, column.get(key, ABSENT)) for column in columns]
        for key in sorted(set().union(*columns))
        if len(columns) == 1 or any(column.get(key) != columns[0].get(key) for column in columns)
    }


def _settings_in_effect(history: History) -> dict[str, Any]:
    """Return the settings with what was chosen in place of `auto` and null, and only the sources that were read."""
    resolved, record = history.resolved, history.record
    options = history.options.model_dump(exclude_unset=True) | record.recipe
    options |= record.model_dump(include={"seq_len", "micro_batch_size", "eval_tokens"}, exclude_none=True)
    for key in ("sources", "val_sources"):
        options[key] = {
            name: source.model_dump(exclude_defaults=True) | {"fingerprint": cache.fingerprint[:HASH_DIGITS]}
            for name, source in getattr(history.options, key).items()
            if (cache := record.caches.get(name))
        }
    values = record.model_dump(include={"threads", "precision", "versions", "module"}) | {
        "seed": resolved.seed,
        "init": resolved.init,
        "device": record.device_name,
        "tokenizer": ({} if resolved.init else resolved.tokenizer) | {"sha256": record.tokenizer_sha256[:HASH_DIGITS]},
        "model": record.model | {"format_version": None, "transformers": None},
        "model_code": {"sha256": record.model_code_sha256 and record.model_code_sha256[:HASH_DIGITS]},
        history.stage: options,
    }
    shown = {key: value for key, value in flattened(values).items() if key.rpartition(".")[2] not in PRIVATE_KEYS}
    return {key: value for key, value in shown.items() if value not in (None, [])}


def as_text(key: str, value: Any) -> str:
    """Format a setting. A path is cut to its last part, by Windows' rules, which cover both kinds of slash."""
    if isinstance(value, str):
        path = PureWindowsPath(value)
        return path.name or "." if key == "init" or path.root else value
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
