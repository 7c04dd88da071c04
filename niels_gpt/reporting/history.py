"""What one stage of one run has done so far, as its files tell. A key with a default may be absent from them."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from niels_gpt.config.settings import StageSettings
from niels_gpt.config.stages import STAGES
from niels_gpt.data.sources import is_notes
from niels_gpt.runs.folder import Run, StageFolder
from niels_gpt.runs.lineage import is_stale
from niels_gpt.runs.records import Count, Number, StageRecord, Summary
from niels_gpt.runs.scores import FileScore, Outcome, Scores, TaskScore, kept_files
from niels_gpt.runtime.errors import UserError, parse_json, read_bytes, read_json_object

MAX_RUNS = 12  # style.css has a colour for each
MAX_LOG_BYTES = 2**30  # millions of steps
OF_THE_LOSS = ("val_loss", "val_perplexity", "val_bits_per_byte")

Model = TypeVar("Model", bound=BaseModel)
Series = dict[int, float]  # the values of one metric, by step


class _Line(BaseModel, extra="allow"):
    """A line of `metrics.jsonl`. Any other number in it is a metric, which is null if it was not finite."""

    step: Count
    tokens: Count
    seconds: Number
    val_sources: dict[str, dict[str, Any]] = {}


class Sample(BaseModel):
    step: Count
    prompt: str
    text: str
    sampled: bool = False


class Options(StageSettings, extra="allow"):
    """Any stage's section of `resolved_settings.json`, with the speed-ups that only some stages have."""

    start_from_counts: bool = False
    sampled_softmax: Count | None = None
    short_context: Count | None = None


class Resolved(BaseModel):
    """The general part of `resolved_settings.json`, without the sections of the stages."""

    seed: int
    init: str | None
    tokenizer: dict[str, Any]
    record: StageRecord


class Label(NamedTuple):
    """The name and the colour that mark a run on the page."""

    name: str
    colour: int


class History:
    """The records of one stage. `metrics` gives the series of any metric, which is empty if it was not logged."""

    def __init__(self, folder: StageFolder, label: Label) -> None:
        stage = folder.stage
        self.folder, self.run, self.stage = folder, label, stage
        self.resolved = _read_file(folder.resolved_settings, Resolved)
        self.options = _read_file(folder.resolved_settings, Options, section=stage)
        self.record = self.resolved.record
        self.stale = folder.path.name == stage and is_stale(folder.run, stage)

        # Before the logs, which are whole once there is a summary.
        self.summary = _read_file(folder.summary, Summary) if folder.summary.exists() else None
        self.damaged: list[str] = []  # the places of lines and files that cannot be read
        self.metrics = self._read_metrics(folder.metrics)
        self.samples = list(self._read_log(folder.samples, Sample))
        self.outcome = self._read_optional(folder.outcome, Outcome) if self.summary else None
        self.tasks: dict[str, dict[int, TaskScore]] = {}  # by name, then by step
        for step, file in kept_files(folder).items():
            scores = self._read_optional(file, Scores)
            for name, score in scores.tasks.items() if scores else ():
                self.tasks.setdefault(name, {})[step] = score
        files = sorted(folder.path.glob("scores/files-*.json"))
        self.file_scores = list(filter(None, (self._read_optional(file, FileScore) for file in files)))

        planned = {name: source.planned for name, source in self.record.data.items() if source.planned}
        self.mix = self.summary.mix if self.summary else planned
        self.held_out = not self.record.data or any(source.held_out for source in self.record.data.values())
        short = self.options.short_context
        self.short_context = short if short and short < self.record.seq_len else None

        self.read_notes = _has_read_notes(folder, visited=set())

    def at(self, step: int) -> dict[str, float]:
        """Return the metrics of one step. Any that was not logged there reads as 0."""
        return defaultdict(float, {key: series[step] for key, series in self.metrics.items() if step in series})

    def parts(self, metric: str) -> dict[str, Series]:
        """Return the series that are named `metric/NAME`, by the name of their source or reward function."""
        prefix = f"{metric}/"
        return {key.removeprefix(prefix): one for key, one in self.metrics.items() if key.startswith(prefix) and one}

    def _read_metrics(self, path: Path) -> dict[str, Series]:
        metrics: dict[str, Series] = defaultdict(dict)
        # A loss that only stands in for a reward is left out, and so is never plotted, judged or compared.
        hidden = () if STAGES[self.stage].metric == "loss" else OF_THE_LOSS
        for line in self._read_log(path, _Line):
            values = dict(line)
            for name, own in line.val_sources.items():
                values |= {f"{key}/{name}": own.get(key) for key in OF_THE_LOSS}
            for key, value in values.items():
                if isinstance(value, int | float) and abs(value) < 1e100 and not key.startswith(hidden):
                    metrics[key][line.step] = value
        return metrics

    def _read_optional(self, path: Path, model: type[Model]) -> Model | None:
        try:
            return _read_file(path, model) if path.exists() else None
        except UserError:
            self.damaged.append(path.relative_to(self.folder.path).as_posix())
            return None

    def _read_log(self, path: Path, model: type[Model]) -> Iterator[Model]:
        """Parse the complete lines of a log, to which training may be appending."""
        for number, line in enumerate(read_bytes(path, MAX_LOG_BYTES).split(b"\n")[:-1] if path.exists() else [], 1):
            try:
                yield model.model_validate(parse_json(line, str(path)))
            except ValueError:
                self.damaged.append(f"{path.name}, line {number}")


def latest(series: Series) -> float:
    return series[max(series)]


def _has_read_notes(folder: StageFolder, visited: set[Path]) -> bool:
    """Tell whether the stage read notes, or an earlier stage of its run did, or a run that `--init` led from."""
    if folder.path.resolve() in visited or not folder.resolved_settings.exists():
        return False
    visited.add(folder.path.resolve())
    resolved = _read_file(folder.resolved_settings, Resolved)
    sources = _read_file(folder.resolved_settings, Options, section=folder.stage).sources
    if any(is_notes(name, source) and name in resolved.record.caches for name, source in sources.items()):
        return True
    earlier = [folder.run.stage(name) for name in takewhile(lambda name: name != folder.stage, STAGES)]
    if resolved.init and (init := Path(resolved.init)).is_absolute():
        stage = StageFolder.named_by(init)
        earlier += [stage] if stage else [Run(init).stage(name) for name in STAGES]
    return any(_has_read_notes(each, visited) for each in earlier)


def _read_file(path: Path, model: type[Model], section: str | None = None) -> Model:
    values = read_json_object(path)
    try:
        return model.model_validate(values.get(section) if section else values)
    except ValidationError as error:
        key = ".".join(str(part) for part in (section, *error.errors()[0]["loc"]) if part is not None)
        raise UserError(f"{path} is damaged at {key}. Put the run's own file back.") from None


def read_histories(runs: list[Run]) -> Iterator[History]:
    """Yield the history of every stage that has begun. A single stage's folder may be given in place of a run.

    A run is named by its folder alone, since those above it may name the user.
    """
    by_place = {run.path.resolve(): run for run in runs}
    if len(by_place) > MAX_RUNS:
        raise UserError(f"A page can tell {MAX_RUNS} runs apart, and {len(by_place)} were given. Compare fewer.")
    names = [f"{place.parent.name}/{place.name}" if StageFolder.named_by(place) else place.name for place in by_place]
    for number, (name, run) in enumerate(zip(names, by_place.values(), strict=True)):
        only_stage = StageFolder.named_by(run.path)
        if not (only_stage or run.exists()):
            raise UserError(f"{run.path} is not a run directory. Give the one that `fit` used, such as runs/NAME.")
        label = Label(name if names.count(name) == 1 else f"{name} ({number + 1})", colour=number)
        folders = [only_stage] if only_stage else [run.stage(stage) for stage in STAGES]
        begun = [folder for folder in folders if folder.resolved_settings.exists()]
        if not begun:
            cure = f"Wait for it, or start it: fit --run-dir {run.path}"
            earlier = [folder.path for stage in STAGES for folder in run.moved_aside(stage)]
            hint = f"\nThe earlier stage is still there: report {earlier[-1]}" if earlier else ""
            raise UserError(f"{run.path} has not begun to train. {cure}{hint}")
        yield from [History(folder, label) for folder in begun]
