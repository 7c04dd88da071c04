"""The report's page: the values that it shows, and the template that they fill."""

import json
from collections.abc import Callable, Iterator
from functools import partial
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
from niels_gpt.reporting.history import History, Label, Sample, latest, read_histories
from niels_gpt.runs import scores
from niels_gpt.runs.folder import Run
from niels_gpt.runs.scores import ABSENT, Cells, FileScore, score_tables

SAMPLES_PER_PROMPT = 4
HASH_DIGITS = 12
PRIVATE_KEYS = {"path", "system", "sample_prompts"}  # the user's own places and words
KEY_METRICS: list[tuple[str, str, Callable[[float], str]]] = [
    ("bits per byte", "val_bits_per_byte", "{:.3f}".format),
    ("validation loss", "val_loss", "{:.3f}".format),
    ("perplexity", "val_perplexity", partial(format_count, digits=3)),
    ("validation reward", "val_reward", "{:.3f}".format),
    ("steps", "step", "{:,}".format),
    ("tokens", "tokens", partial(format_count, digits=3)),
    ("time", "seconds", format_duration),
]

Row = tuple[Label, str, Cells]  # of a table: its run, its name and its cells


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
    tables = (metric_rows, data_rows, task_rows, file_tables, settings_rows)
    for helper in (*tables, key_metrics, file_scores, samples_by_prompt, as_text):
        templates.globals[helper.__name__] = helper
    templates.globals |= {"findings": findings, "plots": plots, "scores": scores, "version": __version__}
    page = templates.get_template("page.html").render(
        all_histories=list(read_histories(runs)), all_stages=STAGES.values(), private_samples=private_samples
    )
    return printable(page).encode()


def write_report(run: Run) -> None:
    """Write the run's own page, which is replaced whenever the run changes."""
    write_bytes(run.report, render_report([run]))


def key_metrics(history: History) -> Cells:
    """Return the latest value of each headline metric that the stage has logged, and its usual speed."""
    cells = {heading: show(latest(history.metrics[key])) for heading, key, show in KEY_METRICS if history.metrics[key]}
    speeds, shares = ([*filter(None, history.metrics[key].values())] for key in ("tokens_per_second", "share_of_peak"))
    speed = history.summary.tokens_per_second if history.summary else median(speeds or [0])
    cells["tokens/s"] = format_count(speed, digits=3) if speed else ABSENT
    cells["of peak FLOP/s"] = f"{median(shares):.0%}" if shares else ABSENT
    return cells


def metric_rows(histories: list[History]) -> list[Row]:
    return [(history.run, "", key_metrics(history)) for history in histories]


def data_rows(histories: list[History]) -> Iterator[Row]:
    """Yield a row for each run and source. The first release recorded no sizes."""
    for history in histories:
        for name in history.record.caches:
            source, use = history.record.data.get(name), history.mix.get(name)
            cells = {
                UNITS[STAGES[history.stage].content]: f"{source.documents:,}" if source else ABSENT,
                "held out": f"{source.held_out:,}" if source else ABSENT,
                "tokens": f"{source.tokens:,}" if source else ABSENT,
                "bytes/token": f"{source.bytes_per_token:.2f}" if source else ABSENT,
                "share": f"{use.share:.1%}" if use else ABSENT,
                "repeats": f"{use.repeats:,.2f}" if use else ABSENT,
            }
            yield history.run, name, cells


def file_scores(histories: list[History]) -> list[list[tuple[History, FileScore]]]:
    """Return the latest score of every run, for each set of files that `evaluate` scored."""
    found: dict[str, dict[Label, tuple[History, FileScore]]] = {}
    for history in histories:
        for kept in sorted(history.file_scores, key=lambda kept: kept.step):
            found.setdefault(kept.fingerprint, {})[history.run] = history, kept
    return [list(by_run.values()) for by_run in found.values()]


def file_tables(kept: list[tuple[History, FileScore]]) -> dict[str, list[Row]]:
    """Return the rows of each table of scores on one set of files, by its title. Each row names its run."""
    tables: dict[str, list[Row]] = {}
    for history, one in kept:
        for title, rows in score_tables([(f"{history.stage} step {one.step:,}", one.score)]):
            tables.setdefault(title, []).extend((history.run, name, cells) for name, cells in rows)
    return tables


def task_rows(histories: list[History]) -> list[Row]:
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
