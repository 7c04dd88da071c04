"""What `evaluate --json` prints, as a run keeps it and as the terminal, the report and the model card show it."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from niels_gpt.common.storage import locked, write_json
from niels_gpt.runs.folder import StageFolder
from niels_gpt.runtime.errors import UserError, read_json_object

TASK_NAME = r"[\w.-]{1,64}"
LOSS_HEADINGS = ["loss", "perplexity", "bits per byte", "tokens", "window"]
TASK_HEADINGS = ["items", "accuracy", "normalised", "chance", "by length", "above both"]
TASK_LEGEND = (
    "± is one standard error. Normalised accuracy compares the choices per character. By length is what the lengths "
    "of the choices alone score, plain / normalised. Above both asks for two standard errors over chance and length."
)
CALL_HEADINGS = ["rows", "valid", "right name", "exact"]
PAIR_HEADINGS = ["pairs", "chosen is likelier", "95% interval"]
ABSENT = "–"

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, lt=2**63)]


class _Checked(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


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
        plain = self._stands_out(self.accuracy, self.accuracy_stderr, self.accuracy_by_length)
        return plain or self._stands_out(self.accuracy_norm, self.accuracy_norm_stderr, self.accuracy_norm_by_length)

    def _stands_out(self, score: float | None, error: float | None, by_length: float | None) -> bool:
        floor = max(self.chance, by_length or 0)
        # A few items that are all right have a standard error of 0. A guesser's does not vanish.
        guessers = math.sqrt(floor * (1 - floor) / self.items)
        return score is not None and score > floor + 2 * max(error or 0, guessers)

    def cells(self) -> list[str]:
        """Under TASK_HEADINGS."""
        by_length = (self.accuracy_by_length, self.accuracy_norm_by_length)
        return [
            f"{self.items:,}",
            _with_error(self.accuracy, self.accuracy_stderr),
            _with_error(self.accuracy_norm, self.accuracy_norm_stderr),
            f"{self.chance:.1%}",
            " / ".join(f"{share:.1%}" for share in by_length if share is not None) or ABSENT,
            "yes" if self.shows_skill else "no",
        ]


def _with_error(score: float | None, error: float | None) -> str:
    return ABSENT if score is None else f"{score:.1%}" + ("" if error is None else f" ± {error:.1%}")


class TextScore(_Checked):
    loss: float
    perplexity: float
    bits_per_byte: float
    tokens: Count
    seq_len: Count

    def cells(self) -> list[str]:
        """Under LOSS_HEADINGS."""
        cells = [f"{self.loss:.4f}", f"{self.perplexity:,.2f}", f"{self.bits_per_byte:.4f}"]
        return [*cells, f"{self.tokens:,}", f"{self.seq_len:,}"]


class Agreement(_Checked):
    """Of a model's or a baseline's answers with the right ones."""

    exact_match: Share | None = None
    exact_match_interval: Annotated[list[Share], Field(min_length=2, max_length=2)] | None = None
    macro_f1: Share | None = None
    chrf: float | None = None
    valid_json: Share | None = None

    def agreement_cells(self) -> dict[str, str]:
        interval = self.exact_match_interval
        cells = {
            "exact match": self.exact_match is not None and f"{self.exact_match:.1%}",
            "95% interval": interval and f"{interval[0]:.1%} to {interval[1]:.1%}",
            "macro-F1": self.macro_f1 is not None and f"{self.macro_f1:.1%}",
            "chrF": self.chrf is not None and self.macro_f1 is None and f"{self.chrf:.1f}",
            "valid JSON": self.valid_json is not None and f"{self.valid_json:.1%}",
        }
        return {heading: cell for heading, cell in cells.items() if isinstance(cell, str)}


class Confusion(_Checked):
    answer: str
    prediction: str
    rows: Count


class Mistake(_Checked):
    prompt: str
    answer: str
    prediction: str


class CallScore(_Checked):
    rows: Count
    valid: Share
    right_name: Share
    exact: Share
    where_due: "CallScore | None" = None

    def call_rows(self, name: str) -> dict[str, list[str]]:
        """Under CALL_HEADINGS."""
        cells = [f"{self.rows:,}", *(f"{share:.1%}" for share in (self.valid, self.right_name, self.exact))]
        differs = self.where_due and self.where_due.rows < self.rows
        return {name: cells} | (self.where_due.call_rows("where a call is due") if self.where_due and differs else {})


class AnswerScore(Agreement):
    answers: Count
    stopped: Share
    empty: Share
    repetitive: Share
    known_prompts: int = 0
    baselines: dict[Literal["commonest_answer", "word_model"], Agreement] = {}
    confused: list[Confusion] = []
    mistakes: list[Mistake] = []
    tool_calls: CallScore | None = None

    @property
    def is_matched(self) -> bool:
        """Whether exact match says anything here. Free text is never right word for word."""
        return self.macro_f1 is not None or any(
            (one.exact_match or 0) >= 0.05 for one in (self, *self.baselines.values())
        )

    def answer_rows(self, name: str) -> dict[str, dict[str, str]]:
        """The cells of the model, called `name`, and of each baseline."""
        rules = {f"baseline: {rule.replace('_', ' ')}": one.agreement_cells() for rule, one in self.baselines.items()}
        return {name: {"rows": f"{self.answers:,}", **self.agreement_cells()}} | rules


class ChatScore(TextScore, AnswerScore):
    pass


class PreferenceScore(TextScore):
    """The loss is that of the chosen answers."""

    pairs: Count
    accuracy: Share
    accuracy_interval: Annotated[list[Share], Field(min_length=2, max_length=2)]

    def pair_cells(self) -> list[str]:
        """Under PAIR_HEADINGS."""
        return [f"{self.pairs:,}", f"{self.accuracy:.1%}", "{:.1%} to {:.1%}".format(*self.accuracy_interval)]


class Outcome(_Checked):
    """What `fit` found when it tried out a stage's model on held-out data."""

    checkpoint: Literal["best.ckpt", "last.ckpt"]
    step: Count
    xz_bits_per_byte: float | None = None
    answers: AnswerScore | None = None


class FileScore(_Checked):
    """Of a run's model on files that it never trained on."""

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

    @property
    def losses(self) -> dict[str, TextScore]:
        return {kind: score for kind, score in self if isinstance(score, TextScore)}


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
    if not (scores.losses or scores.tasks):
        raise UserError(f"{path} holds no scores. {cure}")
    return scores


def kept_files(stage: StageFolder) -> dict[int, Path]:
    """By step. `best.ckpt` and `last.ckpt` change as a stage trains on, so scores are filed under their step."""
    steps = {file.stem.removeprefix("step-"): file for file in stage.path.glob("scores/step-*.json")}
    return dict(sorted((int(step), file) for step, file in steps.items() if step.isdecimal()))


def keep_file_score(stage: StageFolder, kept: FileScore) -> Path:
    path = stage.path / "scores" / f"files-{kept.fingerprint}-{kept.step}.json"
    with locked(path.parent, "scores", wait=True):
        write_json(path, kept.model_dump(exclude_defaults=True))
    return path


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
