"""What `fit` says around each stage: what it will train, what you got, and what to do next."""

import lzma
import math
import shlex
import textwrap
from statistics import fmean
from typing import Any, TextIO

from niels_gpt.common.console import format_duration, log, log_stream, printable
from niels_gpt.common.storage import write_json
from niels_gpt.config.settings import Settings
from niels_gpt.config.stages import STAGES
from niels_gpt.data.display import print_table, warn_of_limits
from niels_gpt.data.stage_data import StageData
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.evaluation.answers import Answerer
from niels_gpt.evaluation.grades import answer_metrics, change_since, grade_answers
from niels_gpt.evaluation.held_out import data_of_stages
from niels_gpt.evaluation.questions import BASELINE_ROWS, cached_questions
from niels_gpt.reporting import findings
from niels_gpt.reporting.history import History, read_histories
from niels_gpt.reporting.page import write_report
from niels_gpt.runs.checkpoint import SavedModel, read_checkpoint, saved_model
from niels_gpt.runs.folder import Run
from niels_gpt.runs.lineage import export_blocker
from niels_gpt.runs.records import Summary, TrainState
from niels_gpt.runs.run_config import RunConfig
from niels_gpt.runs.scores import Outcome
from niels_gpt.runtime.devices import find_device
from niels_gpt.runtime.errors import UserError
from niels_gpt.training.closing import LONG_ANSWER_ROWS, MOST_LONG_ANSWERS, SHORT_ANSWER, answer_in_time, trial_rows
from niels_gpt.training.distributed import world_size
from niels_gpt.training.lora import describe_parameters
from niels_gpt.training.model_setup import starting_model
from niels_gpt.training.trainer import TrainingJob

BASELINE_FROM_ROWS = 16
CAP = 128  # tokens
ENOUGH_STEPS, MOST_EPOCHS = 100, 4
XZ_SEEN_TOKENS, XZ_SCORED_TOKENS = 200_000, 16_384
LEAST_SHARE_IN_STEPS = 0.25  # with less, a budget in time has bought next to nothing


def describe_job(job: TrainingJob, run_config: RunConfig, spent: float) -> None:
    """Show the data, the device and the budget, of which `spent` seconds are gone."""
    module, data, execution = job.module, job.datamodule.data, job.execution
    assert module
    asked, shape = run_config.settings.model_dump(), module.model.config.to_dict()
    for section, _, name in (key.partition(".") for key in run_config.overridden):
        if section in ("model", "tokenizer") and name in shape and asked[section][name] not in (None, shape[name]):
            log(f"--set {section}.{name}={asked[section][name]} has no effect: the starting model has {shape[name]}.")
    print_table(data, log_stream())
    warn_of_limits(data)
    within_reach = (data.max_steps or math.inf) * module.options.batch_size <= 2 * (data.expected_draws or math.inf)
    budgets = [f"{data.max_steps:,} steps"] if data.max_steps and within_reach else []
    if seconds := module.options.time:
        budgets.append(f"{format_duration(seconds)} ({format_duration(spent)} of them are spent)")
    log(f"Device {execution.device_name}, precision {execution.precision}: {execution.precision_reason}")
    log(
        f"{module.stage}: {describe_parameters(module)}, {module.recipe.optimizer}, "
        f"for {' or '.join(budgets)}" + (f", resuming from step {job.first_step:,}" if job.first_step else "")
    )
    if job.module_class:
        log(f"Training with your {job.module_class.__name__}")
    if (ranks := world_size(job.settings)) > 1:
        log(f"Training on {ranks} ranks, with one device each")
    if job.settings.init and "stdlib" in data.train:
        log("This continues pretraining on Python's documentation. To train on chats alone, give --stage sft.")


def warn_after_training(job: TrainingJob, values: dict[str, Any]) -> None:
    """Warn if a budget in time bought next to no training, and name the command that trains on."""
    summary, stage, budget = Summary(**values), job.datamodule.stage, job.datamodule.options.time
    if not budget or summary.finished_early or summary.steps == job.datamodule.data.max_steps:
        return
    trained = summary.steps > job.first_step
    if not trained or summary.steps < findings.FEW_STEPS or summary.train_seconds < budget * LEAST_SHARE_IN_STEPS:
        log(
            f"WARNING: {STAGES[stage].title} {'barely trained' if trained else 'did not train on'}. It has taken "
            f"{format_duration(summary.train_seconds)} to reach step {summary.steps:,}, and the rest of its "
            f"{format_duration(summary.seconds)} went into starting, preparing data, validating and saving. "
            f"To train on, close other programs and run:\n"
            f"  niels-gpt {_fit_command(job.settings, stage)} {_larger_time(summary)}{_code_flag(job.settings)}"
        )


def summarise_stage(run_config: RunConfig, stage: str, summary: dict[str, Any], stream: TextIO | None) -> None:
    """Try out a stage that has just finished, write the report, and print the stage's line."""
    run = run_config.run
    if not run.report.is_file():  # finishing a stage has deleted it
        try_out(run_config, stage)
        try:
            write_report(run)
            log(f"Report: {run.report}")
        except Exception as error:  # whatever is wrong with the page, the next stage must still train
            cure = f"The run is unharmed. `niels-gpt report {run.path}` tries again."
            log(f"Could not write {run.report}: {error}\n{cure}")
    if stream:
        spec = STAGES[stage]
        bits = f", {summary['val_bits_per_byte']:.3f} bits per byte" if spec.metric == "loss" else ""
        print(
            f"{stage}: {summary['steps']:,} steps, {summary['tokens']:,} tokens, "
            f"{summary['tokens_per_second']:,.0f} tokens/s, validation {spec.metric} {spec.shown(summary['val_loss'])}"
            + bits,
            file=stream,
            flush=True,
        )
    elif stage == run_config.stages[-1] and (blocker := _blocker(run)):  # no conclusion will be printed to say so
        log(f"{blocker}.")


def try_out(run_config: RunConfig, stage: str) -> None:
    """Try the checkpoint that stands for the stage on held-out data, and write `outcome.json`."""
    folder = run_config.run.stage(stage)
    try:
        path = folder.checkpoint()
        saved = saved_model(checkpoint := read_checkpoint(path), path, run_config.settings.code)
        data, _ = next(data_of_stages(saved, path))
        outcome: dict[str, Any] = {"checkpoint": path.name, "step": checkpoint["global_step"]}
        if STAGES[stage].content == "text":
            outcome["xz_bits_per_byte"] = _xz_bits_per_byte(data, saved.tokenizer)
        elif STAGES[stage].content in ("chat", "preferences"):  # GRPO's validation has tried its answers already
            saved.model.to(find_device(run_config.settings.device))
            outcome["answers"] = _answers(saved, data, TrainState(**checkpoint["tally"]), run_config.settings)
        write_json(folder.outcome, Outcome.model_validate(outcome).model_dump(exclude_none=True))
    except Exception as error:  # whatever went wrong, the next stage must still train
        log(f"Could not try out {folder.path}: {error}\nThe run is unharmed. `niels-gpt evaluate` measures it.")


def _xz_bits_per_byte(data: StageData, tokenizer: TextTokenizer) -> float:
    """Return the baseline: the bits per byte that xz needs for held-out text, once it has read training text."""

    def size(text: bytes) -> int:
        return len(lzma.compress(text, preset=4))

    seen, bits = tokenizer.decode(data.sample_ids(XZ_SEEN_TOKENS).tolist()).encode(), 0.0
    known = size(seen)
    for name, source in data.val.items():
        new = "".join(tokenizer.decode(ids[1:].tolist()) for ids, _ in source.for_scoring(XZ_SCORED_TOKENS)).encode()
        bits += data.val_weights[name] * 8 * (size(seen + new) - known) / len(new)
    return bits


def _answers(saved: SavedModel, data: StageData, state: TrainState, settings: Settings) -> dict[str, Any]:
    is_chats, is_classifier = STAGES[data.stage].content == "chat", bool(saved.tokenizer.chat_format.labels)
    rows = trial_rows(data, state.tokens, state.tokens / state.train_seconds if state.train_seconds else math.inf)
    questions = cached_questions(data.val, saved.tokenizer, rows)
    lengths = [len(saved.tokenizer.encode(question.answers[0])) for question in questions]
    cap = min(CAP, max(lengths) + CAP - SHORT_ANSWER)
    if not is_chats or fmean(length > SHORT_ANSWER for length in lengths) > MOST_LONG_ANSWERS:
        # Long answers are never matched, and take long. Those that should be brief show whether the model stops.
        brief = sorted(questions, key=lambda question: len(question.answers[0]))[:LONG_ANSWER_ROWS]
        scores = answer_metrics(saved, brief, [], cap)[0]
        return {key: scores[key] for key in ("answers", "stopped", "empty", "repetitive")}
    questions, predictions = answer_in_time(Answerer(saved, cap=cap), questions, data.settings.time)
    compares = data.held_out and (is_classifier or len(questions) >= BASELINE_FROM_ROWS)
    trained = cached_questions(data.train, saved.tokenizer, BASELINE_ROWS) if compares else []
    scores, predictions = grade_answers(saved, questions, predictions, trained)
    if data.held_out and (earlier := _earlier_model(saved, settings)):
        scores["before"] = change_since(earlier, questions, predictions, cap)
    return scores


def _earlier_model(saved: SavedModel, settings: Settings) -> SavedModel | None:
    """Return the fine-tuned model that SFT went on from, if it is still there and reads the same prompts."""
    is_there = (settings.run_dir / (settings.sft.continues or "")).exists()
    if not (is_there and [stage["stage"] for stage in saved.stages[-2:]] == ["sft", "sft"]):
        return None
    earlier = starting_model(settings, "sft", accept_labels=True)
    if not earlier or earlier.tokenizer.chat_format.before != saved.tokenizer.chat_format.before:
        return None
    earlier.model.to(saved.model.device)
    return earlier


def print_conclusion(run_config: RunConfig, stream: TextIO) -> None:
    """Print the report's findings on the last stage, and the commands to run next."""
    run, stage, code = run_config.run, run_config.stages[-1], _code_flag(run_config.settings)
    try:
        (history,) = (history for history in read_histories([run]) if history.stage == stage)
    except ValueError:  # the report has failed in the same way, and said so
        return
    found = list(findings.of_stage(history))
    model = run.stage(stage).path / (history.outcome.checkpoint if history.outcome else "best.ckpt")
    lines = ["", f"What you got: {model}" + (f", from step {history.outcome.step:,}" if history.outcome else "")]
    for tone, headline, detail in found:
        text = f"{'Warning: ' if tone == 'warning' else ''}{headline}. {detail}"
        lines += textwrap.wrap(text, 100, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False)
    commands = _training_commands(history, run_config, any(one.headline in findings.NEEDS_TIME for one in found))
    lines.append("What to do next:")
    if blocker := _blocker(run):
        lines.append(f"  {blocker}.")
    else:
        commands |= _model_commands(history, shlex.quote(str(run.path)))
    lines += [f"  niels-gpt {command}{code}  # {purpose}" for command, purpose in commands.items()]
    print(printable("\n".join(lines)), file=stream, flush=True)


def _blocker(run: Run) -> str | None:
    """Say why the commands that take this run would refuse its model."""
    try:
        path = run.final_checkpoint()
        return export_blocker(run, path, read_checkpoint(path))
    except UserError as error:
        return str(error).rstrip(".")


def _fit_command(settings: Settings, stage: str) -> str:
    rewards = [f" --reward {shlex.quote(str(each))}" for each in settings.rewards.values() if not callable(each)]
    return f"fit --run-dir {shlex.quote(str(settings.run_dir))} --stage {stage}" + "".join(rewards)


def _code_flag(settings: Settings) -> str:
    return f" --model-code {shlex.quote(str(settings.code.path))}" if settings.code else ""


def _larger_time(summary: Summary) -> str:
    """Return the `--time` flag that lets a stage train on: three times what it took, or enough for more steps."""
    for_more_steps = summary.seconds + ENOUGH_STEPS * summary.train_seconds / max(summary.steps, 1)
    return f"--time {math.ceil(max(3 * summary.seconds, for_more_steps) / 60)}m"


def _training_commands(history: History, run_config: RunConfig, needs_time: bool) -> dict[str, str]:
    """Return the `fit` commands that would improve the model, each with its purpose."""
    run, settings = run_config.run, run_config.settings
    commands, summary, fit = {}, history.summary, _fit_command(settings, history.stage)
    if needs_time and summary and not findings.reached_epoch_limit(history):
        budget = _larger_time(summary) if history.options.time else f"--steps {max(3 * summary.steps, ENOUGH_STEPS)}"
        commands[f"{fit} {budget}"] = "train on, to this total"
    elif needs_time and summary and not history.options.max_epochs and summary.epochs < MOST_EPOCHS - 1:
        commands[f"{fit} --set {history.stage}.epochs={MOST_EPOCHS}"] = "train on, for more epochs"
    if STAGES[history.stage].content != "text":
        return commands
    sft = _fit_command(settings, "sft")
    if chats := ", ".join(run.read_settings_file().settings["sft"]["sources"]):
        return commands | {sft: f"teach it to answer, from {chats}; --chat PATH takes others"}
    return commands | {f"{sft} --chat CHATS.jsonl": "teach it to answer"}


def _model_commands(history: History, run: str) -> dict[str, str]:
    """Return the commands that use the model, each with its purpose."""
    if STAGES[history.stage].content == "text":
        return {
            f'generate --model {run} "Once upon a time"': "have it continue a text",
            f"evaluate --model {run} --task blimp": "measure its grammar",
        }
    commands = {}
    answers = history.outcome and history.outcome.answers
    if answers and (answers.is_matched or answers.baselines):
        commands[f"evaluate --model {run} --chat TEST.csv"] = "measure it on a table of yours"
        commands[f"predict --model {run} --input NEW.csv --out answered.csv"] = "answer every row of a table"
    if not answers or answers.macro_f1 is None:
        commands[f"chat --model {run}"] = "talk to it"
    format = " --format transformers" if history.record.model.get("transformers") else ""
    return commands | {f"export --run-dir {run}{format}": "write a folder that runs without the trainer"}
