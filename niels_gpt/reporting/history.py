"""What one stage of one run has done so far, as its files tell. A key with a default may be absent from them."""

from collections.abc import Callable, Iterator, Sequence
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
from niels_gpt.runs.scores import FileScore, Outcome, TaskScore, kept_files, read_scores
from niels_gpt.runtime.errors import UserError, parse_json, read_bytes, read_json_object

MAX_RUNS = 12  # style.css has a colour for each
MAX_LOG_BYTES = 2**30  # millions of steps

Model = TypeVar("Model", bound=BaseModel)


class Measurement(BaseModel):
    """A line of `metrics.jsonl`. A metric that was not finite is null."""

    step: Count
    tokens: Count
    seconds: Number
    train_loss: Number | None = None
    lr: Number | None = None
    grad_norm: Number | None = None
    tokens_per_second: Number | None = None
    share_of_peak: Number | None = None
    peak_memory_bytes: Number | None = None
    train_reward: Number | None = None  # this and the rest are GRPO's
    train_answer_tokens: Number | None = None
    groups_without_signal: Number | None = None
    by_function: dict[str, Number] = {}  # the keys `train_rewards/NAME` and `val_rewards/NAME`


class Validation(BaseModel):
    val_loss: Number
    val_perplexity: float
    val_bits_per_byte: Number


class Evaluation(Measurement, Validation):
    val_sources: dict[str, Validation]
    val_exact_match: Number | None = None
    val_general_loss: Number | None = None
    val_accuracy: Number | None = None  # this and the next are DPO's
    val_reward_accuracy: Number = 0
    val_reward_margin: Number = 0
    val_chosen_log_prob: Number = 0
    val_reward: Number = 0  # this and the rest are GRPO's
    val_reward_error: Number = 0
    val_answers: Number = 0
    val_answer_tokens: Number | None = None
    val_commonest_answer: Number = 0
    val_cut_off: Number = 0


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
    rewards: Sequence[str] = ()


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
    def __init__(self, folder: StageFolder, label: Label) -> None:
        stage = folder.stage
        self.run, self.stage = label, stage
        self.resolved = _read_file(folder.resolved_settings, Resolved)
        self.options = _read_file(folder.resolved_settings, Options, section=stage)
        self.record = self.resolved.record
        self.stale = folder.path.name == stage and is_stale(folder.run, stage)

        # Before the logs, which are whole once there is a summary.
        self.summary = _read_file(folder.summary, Summary) if folder.summary.exists() else None
        self.damaged: list[str] = []  # the places of lines and files that cannot be read
        self.metrics = self._read_log(folder.metrics, _parse_metrics)
        self.evaluations = [line for line in self.metrics if isinstance(line, Evaluation)]
        self.samples = self._read_log(folder.samples, Sample.model_validate)
        self.tasks: dict[str, dict[int, TaskScore]] = {}  # by name, then by step
        for step, file in kept_files(folder).items():
            try:
                for name, score in read_scores(file).tasks.items():
                    self.tasks.setdefault(name, {})[step] = score
            except UserError:
                self.damaged.append(f"scores/{file.name}")
        self.file_scores = list(self._read_files(sorted(folder.path.glob("scores/files-*.json")), FileScore))
        self.outcome = next(self._read_files([folder.outcome] if self.summary else [], Outcome), None)

        planned = {name: source.planned for name, source in self.record.data.items() if source.planned}
        self.mix = self.summary.mix if self.summary else planned
        self.held_out = not self.record.data or any(source.held_out for source in self.record.data.values())
        short = self.options.short_context
        self.short_context = short if short and short < self.record.seq_len else None

        self.read_notes = _has_read_notes(folder, visited=set())

    def _read_files(self, paths: list[Path], model: type[Model]) -> Iterator[Model]:
        for path in filter(Path.exists, paths):
            try:
                yield _read_file(path, model)
            except UserError:
                self.damaged.append(path.name)

    def _read_log(self, path: Path, parse: Callable[[Any], Model]) -> list[Model]:
        """Parse the complete lines of a log, to which training may be appending."""
        entries = []
        for number, line in enumerate(read_bytes(path, MAX_LOG_BYTES).split(b"\n")[:-1] if path.exists() else [], 1):
            try:
                entries.append(parse(parse_json(line, str(path))))
            except ValueError:
                self.damaged.append(f"{path.name}, line {number}")
        return entries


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


def _parse_metrics(values: Any) -> Measurement:
    if not isinstance(values, dict):
        raise ValueError("a line must be an object")
    by_function = {key: value for key, value in values.items() if "_rewards/" in key}
    return (Evaluation if "val_loss" in values else Measurement).model_validate(values | {"by_function": by_function})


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
