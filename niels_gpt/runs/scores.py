"""The scores that `evaluate --json` prints: their layout as tables, and how a run stores them."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from niels_gpt.common.storage import locked, write_json
from niels_gpt.runs.folder import StageFolder
from niels_gpt.runtime.errors import UserError, read_json_object

TASK_NAME = r"[\w.-]{1,64}"
TASK_LEGEND = (
    "± is one standard error. Normalised accuracy compares the choices per character. By length is what the lengths "
    "of the choices alone score, plain / normalised. Above both asks for two standard errors over chance and length."
)
ABSENT = "–"
Z = 1.959964  # standard deviations that hold 95%

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Interval = Annotated[list[Share], Field(min_length=2, max_length=2)]
Cells = dict[str, str]  # the text of a row, by its columns' headings


def wilson_interval(share: float, count: int) -> list[float]:
    """Return the 95% confidence interval of a share that was measured on `count` rows."""
    pull = Z**2 / count
    middle, reach = share + pull / 2, Z * math.sqrt((share * (1 - share) + pull / 4) / count)
    return [max(0.0, min(share, (middle - reach) / (1 + pull))), min(1.0, max(share, (middle + reach) / (1 + pull)))]


class _Checked(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class TaskScore(_Checked):
    source: str | None = None
    items: Count
    chance: Share
    accuracy: Share
    accuracy_stderr: Share | None
    accuracy_by_length: Share | None = None
    accuracy_norm: Share | None = None
    accuracy_norm_stderr: Share | None = None
    accuracy_norm_by_length: Share | None = None

    @property
    def shows_skill(self) -> bool:
        """Whether either accuracy is two standard errors above both chance and the score by length."""
        plain = self._stands_out(self.accuracy, self.accuracy_stderr, self.accuracy_by_length)
        return plain or self._stands_out(self.accuracy_norm, self.accuracy_norm_stderr, self.accuracy_norm_by_length)

    def _stands_out(self, score: float | None, error: float | None, by_length: float | None) -> bool:
        floor = max(self.chance, by_length or 0)
        # A few items that are all right have a standard error of 0. A guesser's does not vanish.
        guessers = math.sqrt(floor * (1 - floor) / self.items)
        return score is not None and score > floor + 2 * max(error or 0, guessers)


class TextScore(_Checked):
    loss: float
    perplexity: float
    bits_per_byte: float
    tokens: Count
    seq_len: Count


class Agreement(_Checked):
    """How well the answers of a model or of a baseline agree with the right ones."""

    exact_match: Share | None = None
    exact_match_interval: Interval | None = None
    macro_f1: Share | None = None
    chrf: float | None = None
    valid_json: Share | None = None


class Confusion(_Checked):
    answer: str
    prediction: str
    rows: Count


class Mistake(_Checked):
    prompt: str
    answer: str
    prediction: str
    confidence: float | None = None


class Change(_Checked):
    """How the model that a stage began from did on the same rows."""

    exact_match: Share
    fixed: int  # rows that it got wrong, and that are now right
    broken: int


class CallScore(_Checked):
    rows: Count
    valid: Share
    right_name: Share
    exact: Share
    where_due: "CallScore | None" = None


class AnswerScore(Agreement):
    answers: Count
    stopped: Share
    empty: Share
    repetitive: Share
    known_prompts: int = 0
    baselines: dict[Literal["commonest_answer", "word_model"], Agreement] = {}
    confused: list[Confusion] = []
    mistakes: list[Mistake] = []
    fields: dict[str, Share] = {}  # the accuracy of each, where the answers are JSON objects with the same keys
    field_mistakes: dict[str, list[Confusion]] = {}
    tool_calls: CallScore | None = None
    before: Change | None = None

    @property
    def is_matched(self) -> bool:
        """Whether exact match says anything here. Free text is never right word for word."""
        return self.macro_f1 is not None or any(
            (one.exact_match or 0) >= 0.05 for one in (self, *self.baselines.values())
        )


class ChatScore(TextScore, AnswerScore):
    pass


class PreferenceScore(TextScore):
    """How often a model prefers the chosen answer of a pair, and its loss on the chosen answers."""

    pairs: Count
    accuracy: Share
    accuracy_interval: Interval


class Outcome(_Checked):
    """What `fit` found when it tried out a stage's model on held-out data."""

    checkpoint: Literal["best.ckpt", "last.ckpt"]
    step: Count
    xz_bits_per_byte: float | None = None
    answers: AnswerScore | None = None


class FileScore(_Checked):
    """The score of a run's model on files that it never trained on."""

    name: str
    fingerprint: str  # of what was scored, whatever the tokenizer
    step: Count
    score: Annotated[ChatScore | TextScore, Field(union_mode="left_to_right")]


class Scores(_Checked):
    weights_sha256: str
    quantize: str | None = None
    text: TextScore | None = None
    text_trained_on: TextScore | None = None
    chat: ChatScore | None = None
    chat_trained_on: ChatScore | None = None
    preferences: PreferenceScore | None = None
    preferences_trained_on: PreferenceScore | None = None
    tasks: dict[Annotated[str, StringConstraints(pattern=f"^{TASK_NAME}$")], TaskScore] = {}

    def by_name(self) -> list[tuple[str, TextScore | TaskScore]]:
        """Return each score with its kind of data, or with the name of its task."""
        return [*((kind, score) for kind, score in self if isinstance(score, TextScore)), *self.tasks.items()]


class ScoreTable(NamedTuple):
    """A table of text, which the terminal, the model card and the report each render in their own way."""

    title: str
    rows: list[tuple[str, Cells]]

    def lines(self) -> list[list[str]]:
        """Return the header and then the rows, each with a cell for every column."""
        headings = list(dict.fromkeys(heading for _, cells in self.rows for heading in cells))
        rows = [[name, *(cells.get(heading, ABSENT) for heading in headings)] for name, cells in self.rows]
        return [[self.title, *headings], *rows]


def score_tables(scores: Iterable[tuple[str, TextScore | TaskScore]]) -> list[ScoreTable]:
    """Lay out named scores as tables. A table in which no score has a row is left out."""
    tables: dict[str, ScoreTable] = {}
    for score_name, score in scores:
        for title, name, cells in _rows(score_name, score):
            tables.setdefault(title, ScoreTable(title, [])).rows.append((name, cells))
    return list(tables.values())


def _rows(name: str, score: TextScore | TaskScore) -> Iterator[tuple[str, str, Cells]]:
    """Yield the rows that show one score, each as its table's title, its name and its cells."""
    if isinstance(score, TaskScore):
        yield "task", name, _task_cells(score)
        return
    yield "data", name, _loss_cells(score)
    if isinstance(score, PreferenceScore):
        cells = {"pairs": f"{score.pairs:,}", "chosen is likelier": f"{score.accuracy:.1%}"}
        yield "preferences", name, cells | _interval_cell(score.accuracy_interval)
    if isinstance(score, ChatScore):
        yield "answers", name, {"rows": f"{score.answers:,}"} | _agreement_cells(score)
        for baseline, agreement in score.baselines.items():
            yield "answers", f"baseline: {baseline.replace('_', ' ')}", _agreement_cells(agreement)
        for field, share in score.fields.items():
            cells = {"accuracy": f"{share:.1%}"} | _interval_cell(wilson_interval(share, score.answers))
            yield "fields", f"{name}: {field}", cells
        if score.macro_f1 is None:
            cells = {key: f"{getattr(score, key):.0%}" for key in ("stopped", "empty", "repetitive")}
            yield "greedy answers", name, cells
        if calls := score.tool_calls:
            yield "tool calls", name, _call_cells(calls)
            if calls.where_due and calls.where_due.rows < calls.rows:
                yield "tool calls", "where a call is due", _call_cells(calls.where_due)


def _task_cells(score: TaskScore) -> Cells:
    def with_error(share: float | None, error: float | None) -> str:
        return ABSENT if share is None else f"{share:.1%}" + ("" if error is None else f" ± {error:.1%}")

    by_length = (score.accuracy_by_length, score.accuracy_norm_by_length)
    return {
        "items": f"{score.items:,}",
        "accuracy": with_error(score.accuracy, score.accuracy_stderr),
        "normalised": with_error(score.accuracy_norm, score.accuracy_norm_stderr),
        "chance": f"{score.chance:.1%}",
        "by length": " / ".join(f"{share:.1%}" for share in by_length if share is not None) or ABSENT,
        "above both": "yes" if score.shows_skill else "no",
    }


def _loss_cells(score: TextScore) -> Cells:
    return {
        "loss": f"{score.loss:.4f}",
        "perplexity": f"{score.perplexity:,.2f}",
        "bits per byte": f"{score.bits_per_byte:.4f}",
        "tokens": f"{score.tokens:,}",
        "sequence length": f"{score.seq_len:,}",
    }


def _agreement_cells(score: Agreement) -> Cells:
    cells = {"exact match": f"{score.exact_match:.1%}"} if score.exact_match is not None else {}
    cells |= _interval_cell(score.exact_match_interval)
    if score.macro_f1 is not None:
        cells["macro-F1"] = f"{score.macro_f1:.1%}"
    elif score.chrf is not None:
        cells["chrF"] = f"{score.chrf:.1f}"
    if score.valid_json is not None:
        cells["valid JSON"] = f"{score.valid_json:.1%}"
    return cells


def _interval_cell(interval: list[float] | None) -> Cells:
    return {"95% interval": f"{interval[0]:.1%} to {interval[1]:.1%}"} if interval else {}


def _call_cells(score: CallScore) -> Cells:
    shares = {"valid": score.valid, "right name": score.right_name, "exact": score.exact}
    return {"rows": f"{score.rows:,}"} | {heading: f"{share:.1%}" for heading, share in shares.items()}


def read_scores(path: Path) -> Scores:
    cure = "Write it with: niels-gpt evaluate --model M --task NAME --json > FILE"
    try:
        scores = Scores.model_validate(read_json_object(path))
    except UserError as error:
        raise UserError(f"{str(error).rstrip('.')}. {cure}") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise UserError(f"{path} is not what `evaluate` prints ({place:.100}: {first['msg']}). {cure}") from None
    if not scores.by_name():
        raise UserError(f"{path} holds no scores. {cure}")
    return scores


def kept_files(stage: StageFolder) -> dict[int, Path]:
    """Return the stage's files of task scores by step, since `best.ckpt` and `last.ckpt` change as it trains on."""
    steps = {file.stem.removeprefix("step-"): file for file in stage.path.glob("scores/step-*.json")}
    return dict(sorted((int(step), file) for step, file in steps.items() if step.isdecimal()))


def keep_file_score(stage: StageFolder, kept: FileScore) -> None:
    path = stage.path / "scores" / f"files-{kept.fingerprint}-{kept.step}.json"
    with locked(path.parent, "scores", wait=True):
        write_json(path, kept.model_dump(exclude_defaults=True))


def keep_tasks(stage: StageFolder, step: int, scores: Scores, sampled: bool) -> Path:
    """Add to the task scores of these weights. One that was `sampled` does not replace one on more items."""
    path = stage.path / "scores" / f"step-{step}.json"
    with locked(path.parent, "scores", wait=True):
        tasks = {}
        with suppress(UserError):
            if (earlier := read_scores(path)).weights_sha256 == scores.weights_sha256:
                tasks = earlier.tasks
        for name, task in scores.tasks.items():
            if not (sampled and name in tasks and tasks[name].items > task.items):
                tasks[name] = task
        write_json(path, Scores(weights_sha256=scores.weights_sha256, tasks=tasks).model_dump(exclude_unset=True))
    return path
