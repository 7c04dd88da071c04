"""What follows a stage's last validation: saving, the trial of its answers, and the report.

All of it comes out of a budget in time, so `Schedule` stops early by this estimate.
"""

import random

from niels_gpt.common.clock import clock
from niels_gpt.common.console import progress
from niels_gpt.config.stages import STAGES
from niels_gpt.data.stage_data import StageData
from niels_gpt.evaluation.answers import Answerer, Prediction
from niels_gpt.evaluation.questions import Question
from niels_gpt.training.module import StageModule

# All held-out rows are answered. Of more than USUAL_ROWS, only as many as cost a small share of the training tokens.
USUAL_ROWS, SHARE_OF_TOKENS = 200, 0.03
FEWEST_ROWS, TRIAL_SHARE = 32, 0.1  # the second is of a budget in time, which may not afford even the usual rows
TIMED_ROWS = 16  # these are answered however long they take
SHORT_ANSWER, MOST_LONG_ANSWERS, LONG_ANSWER_ROWS = 96, 0.1, 8  # in tokens, a share of the rows, and rows

# These were measured on a CPU.
REPORT_SECONDS, BASELINE_SECONDS = 2.0, 1.5  # the first includes Python's own start and end
SAVED_PARAMETERS_PER_SECOND = 4e7  # written twice, and read again
ANSWERING_COST = 1.5  # of a row's token, in trained tokens
MOST_SHARE_OF_BUDGET = 0.5


def trial_rows(data: StageData, trained_tokens: float, tokens_per_second: float) -> int:
    """The number of held-out rows that the trial answers, if their answers are short. The speed is training's."""
    rows = float(USUAL_ROWS)
    if budget := data.settings.time:
        affordable = TRIAL_SHARE * budget * tokens_per_second / ANSWERING_COST
        rows = min(rows, max(FEWEST_ROWS, affordable / _tokens_per_row(data)))
    return min(int(max(rows, SHARE_OF_TOKENS * trained_tokens / _tokens_per_row(data))), _held_out_rows(data))


def answer_in_time(
    answerer: Answerer, questions: list[Question], budget: float | None
) -> tuple[list[Question], list[Prediction]]:
    """Answer the questions or, if the trial's share of the `budget` runs out, a random sample of them.

    `trial_rows` assumes answers as long as the right ones, but a model may not have learned to stop.
    """
    waiting, started = random.Random(0).sample(range(len(questions)), len(questions)), clock.now()
    answered, count = dict[int, Prediction](), TIMED_ROWS if budget else len(questions)
    with progress("answering") as update:
        while count > 0 and waiting:
            rows, waiting = waiting[:count], waiting[count:]
            said = answerer([questions[row] for row in rows], update, len(answered), len(questions))
            answered.update(zip(rows, said, strict=True))
            spent = max(clock.now() - started, 1e-3)
            count = int((TRIAL_SHARE * (budget or 0) - spent) * len(answered) / spent)
    return [questions[row] for row in sorted(answered)], [answered[row] for row in sorted(answered)]


def closing_seconds(module: StageModule, budget: float, validation_seconds: float) -> float:
    """Estimate the time from the end of the last validation to the end of the stage."""
    seconds = REPORT_SECONDS + sum(weight.numel() for weight in module.parameters()) / SAVED_PARAMETERS_PER_SECOND
    if STAGES[module.stage].content in ("chat", "preferences"):
        # Decoding even a few rows takes about as long as a validation with its samples.
        seconds += max(validation_seconds, _trial_seconds(module, budget))
    return min(seconds, MOST_SHARE_OF_BUDGET * budget)


def _trial_seconds(module: StageModule, budget: float) -> float:
    """The time to answer and grade many rows. Of long answers only a few are tried, which counts as none here."""
    data, state = module.datamodule.data, module.state
    if not (state.train_seconds and _has_short_answers(data)):
        return 0.0
    speed = state.tokens / state.train_seconds
    row_seconds = _tokens_per_row(data) * ANSWERING_COST / (speed / module.trainer.world_size)
    rows = min(trial_rows(data, speed * budget, speed), max(TIMED_ROWS, TRIAL_SHARE * budget / row_seconds))
    earlier = [stage["stage"] for stage in module.provenance["stages"][-1:]]
    models = 2 if earlier == ["sft"] else 1  # a fine-tuned starting model answers too
    return BASELINE_SECONDS + models * rows * row_seconds


def _held_out_rows(data: StageData) -> int:
    return sum(map(len, data.val.values()))


def _tokens_per_row(data: StageData) -> float:
    return sum(part.tokens for part in data.val.values()) / _held_out_rows(data)


def _has_short_answers(data: StageData) -> bool:
    long = sum(int((part.index["text_tokens"] > SHORT_ANSWER).sum()) for part in data.val.values())
    return STAGES[data.stage].content == "chat" and long <= MOST_LONG_ANSWERS * _held_out_rows(data)
