"""What the metrics say, in plain words."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import Any, Literal, NamedTuple

from niels_gpt.config.stages import STAGES
from niels_gpt.reporting.history import History, Series, latest
from niels_gpt.runs.scores import AnswerScore, ChatScore, FileScore, Outcome

RISE = 0.02  # of the validation loss above its lowest; less may be noise
MIN_RISE = 0.005  # in nats, since a loss near zero doubles by chance
FALL = 0.005  # of the validation loss over the end of the stage, to count as improving
END = 0.2  # the share of the steps, at least, that makes up that end
MANY_REPEATS = 5  # training allows itself four epochs, which are nearly as good as new text
FEW_STEPS = 20
FORGOTTEN = 0.5  # a rise of the loss on general data, in nats
SEED_NOISE = 1.01  # Two seeds of a short run differ by about this ratio in bits per byte.
FAULTY, ENDLESS = 0.2, 0.5  # the shares of answers that may loop or be empty, and that may not stop
COLLAPSED, NO_SIGNAL = 0.8, 0.9  # the shares of answers that are the same, and of groups with equal rewards
TOO_SHORT, IMPROVING = NEEDS_TIME = "Trained too little", "Still improving"


Tone = Literal["good", "note", "warning"]


class Finding(NamedTuple):
    tone: Tone
    headline: str
    detail: str


def of_stage(history: History) -> Iterator[Finding]:
    """Yield the findings on one stage of one run. Each rule speaks only if the stage has logged its metrics."""
    outcome, metrics = history.outcome, history.metrics
    if history.stale:
        detail = "The model that this stage started from has changed since. The next fit trains the stage anew."
        yield Finding("warning", "Stale", detail)
    if not history.summary:
        reached = f"The log ends at step {max(metrics['step']):,}" if metrics["step"] else "No step is logged yet"
        if validated := metrics[f"val_{STAGES[history.stage].metric}"]:
            reached += f". The validation metrics are those of step {max(validated):,}"
        yield Finding("note", "Unfinished", f"{reached}. If it has stopped, the same fit command resumes it.")
    if outcome and history.held_out and outcome.step in metrics["val_loss"]:
        yield from _verdict(history, outcome)
    yield from _reward_findings(history)
    yield from _groups_without_signal(history)
    if outcome and outcome.answers:
        yield from _faulty_answers(outcome.answers)
    yield from _forgetting(history)
    if not history.held_out:
        detail = "There was too little data, so the validation metrics are those of the training data."
        yield Finding("warning", "Nothing was held out", detail)
    if history.summary and history.summary.steps < FEW_STEPS and history.summary.epochs < 1:
        detail = f"It took {history.summary.steps:,} of the {FEW_STEPS} or more steps that a model needs to learn much."
        yield Finding("warning", TOO_SHORT, f"{detail} Give it a larger --time or --steps.")
    elif history.held_out and metrics["val_loss"]:
        yield _trend(history)
    yield from _task_findings(history)
    yield from _source_findings(history)
    if history.summary and (skipped := history.summary.skipped_steps):
        yield Finding("warning", f"Skipped steps: {skipped:,}", "Their gradients were not finite.")
    if damaged := history.damaged:
        yield Finding("warning", f"Damaged records: {len(damaged):,}", f"They are left out. The first is {damaged[0]}.")


def _verdict(history: History, outcome: Outcome) -> Iterator[Finding]:
    """Say what the stage's model can do, beside a baseline."""
    start, now, score = history.at(0), history.at(outcome.step), outcome.answers
    if "val_accuracy" in now:
        yield from _preference_findings(start or now, now)
    elif score and (calls := score.tool_calls):
        headline = f"The right tool, or rightly none, in {calls.right_name:.0%} of {calls.rows:,} held-out rows"
        detail = f"It is valid in {calls.valid:.0%}, and has the right arguments too in {calls.exact:.0%}."
        yield Finding("note", headline, detail)
    elif score and score.is_matched:
        yield from _exact_match_findings(score, "held-out rows")
    elif xz := outcome.xz_bits_per_byte:
        beats_xz = now["val_bits_per_byte"] < xz
        headline = f"{now['val_bits_per_byte']:.3f} bits per byte on held-out text"
        detail = f"That is {'better' if beats_xz else 'worse'} than the xz baseline ({xz:.2f})."
        yield Finding("good" if beats_xz else "warning", headline, detail)
    else:
        detail = f" The model that it began from had {start['val_loss']:.3f}." if "val_loss" in start else ""
        if score and (baseline := score.baselines.get("word_model")) and baseline.chrf and score.chrf:
            detail += (
                f" In likeness to the right answers (chrF, 0 to 100), {score.answers} of its own score "
                f"{score.chrf:.0f}, and those of the most similar training prompts {baseline.chrf:.0f}."
            )
        yield Finding("note", f"A loss of {now['val_loss']:.3f} on held-out answers", f"Lower is better.{detail}")


def _faulty_answers(score: AnswerScore) -> Iterator[Finding]:
    faults = {"repeat themselves": score.repetitive, "are empty": score.empty}
    faults = {fault: share for fault, share in faults.items() if share > FAULTY}
    faults |= {"do not stop in time": 1 - score.stopped} if 1 - score.stopped >= ENDLESS else {}
    if faults:
        counts = ", and ".join(f"{round(share * score.answers)} {fault}" for fault, share in faults.items())
        cure = "Train for longer, or start from an open model with --config finetune."
        yield Finding("warning", "Its answers are not usable yet", f"Of {score.answers} tried, {counts}. {cure}")


def _preference_findings(start: dict[str, float], now: dict[str, float]) -> Iterator[Finding]:
    before, after = start["val_accuracy"], now["val_accuracy"]
    headline = f"The chosen answer is likelier in {after:.1%} of held-out pairs"
    detail = (
        f"At the start it was {before:.1%}. Its reward is the higher in {now['val_reward_accuracy']:.1%}, by a margin "
        f"of {now['val_reward_margin']:.2f} on average. The log-probability of a chosen token went from "
        f"{start['val_chosen_log_prob']:.2f} to {now['val_chosen_log_prob']:.2f}."
    )
    yield Finding("good" if after > before else "note", headline, detail)
    if now["val_chosen_log_prob"] < start["val_chosen_log_prob"] * (1 + RISE):
        cure = "It may be unlearning both answers. Raise dpo.sft_weight, or lower dpo.lr."
        yield Finding("warning", "The chosen answers have become less likely", cure)


def _reward_findings(history: History) -> Iterator[Finding]:
    """Compare the answers of the stage's model with those at its start."""
    if len(rewards := history.metrics["val_reward"]) < 2:
        return
    step = history.outcome.step if history.outcome and history.outcome.step in rewards else max(rewards)
    start, now = history.at(min(rewards)), history.at(step)
    gain = now["val_reward"] - start["val_reward"]
    noise = 2 * math.hypot(now["val_reward_error"], start["val_reward_error"])
    prompts = f"{now['val_answers']:,.0f} {'held-out prompts' if history.held_out else 'prompts'}"
    doubt = ", and luck could explain the gain" if 0 < gain <= noise else ""
    detail = f"At the start it was {start['val_reward']:.3f}{doubt}."
    if len(functions := history.parts("val_rewards")) > 1:
        for name, own in functions.items():
            detail += f" {name} went from {own.get(min(rewards), 0):.3f} to {own.get(step, 0):.3f}."
    detail += (
        f" An answer has {now['val_answer_tokens']:.0f} tokens, and had {start['val_answer_tokens']:.0f}. "
        "Read some: a model can meet a reward in ways that you did not mean."
    )
    tone: Tone = "good" if gain > noise else "note" if gain > 0 else "warning"
    yield Finding(tone, f"A reward of {rewards[step]:.3f} on {prompts}", detail)
    if latest(rewards) < rewards[step] - noise:
        detail = f"The reward has fallen to {latest(rewards):.3f}. Try a lower {history.stage}.lr."
        yield Finding("warning", f"Getting worse since step {step:,}", detail)
    if now["val_commonest_answer"] >= COLLAPSED > start["val_commonest_answer"]:
        detail = "Make the reward depend on the prompt, or set grpo.beta=0.05. Then train again with --restart."
        yield Finding("warning", f"{now['val_commonest_answer']:.0%} of the answers are the same", detail)
    if now["val_cut_off"] >= ENDLESS:
        detail = "The reward sees only their start. Reward short answers, or --restart with more grpo.max_new_tokens."
        yield Finding("warning", f"{now['val_cut_off']:.0%} of the answers are cut off", detail)


def _groups_without_signal(history: History) -> Iterator[Finding]:
    share = fmean(history.metrics["groups_without_signal"].values() or [0])
    if share >= NO_SIGNAL:
        never = share == 1 and all(reward <= 0 for reward in history.metrics["train_reward"].values())
        yield Finding(
            "warning",
            "Nothing was ever rewarded" if never else f"{share:.0%} of the groups gave no signal",
            "GRPO learns only where the answers to one prompt get different rewards. If they are all wrong, train on "
            "a few right answers with SFT first, or add a reward for being partly right.",
        )


def _forgetting(history: History) -> Iterator[Finding]:
    losses = history.metrics["val_general_loss"]
    step = history.outcome.step if history.outcome else max(losses, default=0)
    if step and step in losses and 0 in losses:
        detail = (
            f"Its loss on general text went from {losses[0]:.2f} to {losses[step]:.2f}. That is held-out pretraining "
            "text, or the starting model's answers to general questions."
        )
        if losses[step] > losses[0] + FORGOTTEN:
            anchor = f"{history.stage}.{'replay' if history.stage == 'sft' else 'beta'}"
            cure = f"A higher {anchor} or a lower {history.stage}.lr helps."
            yield Finding("warning", "It has forgotten much", f"{detail} {cure}")
        else:
            yield Finding("good", "It has forgotten little", detail)


def _exact_match_findings(score: AnswerScore, rows: str) -> Iterator[Finding]:
    share, (low, high) = score.exact_match or 0, score.exact_match_interval or (0, 1)
    baselines = {f"the {name.replace('_', ' ')}": one.exact_match or 0 for name, one in score.baselines.items()}
    detail = f"The 95% confidence interval is {low:.1%} to {high:.1%}."
    if baselines:
        detail += f" On these rows, {' and '.join(f'{name} gets {theirs:.1%}' for name, theirs in baselines.items())}."
    if share < 1 and len(score.fields) > 1:
        weakest = min(score.fields, key=score.fields.__getitem__)
        detail += f" Its weakest field is {weakest!r}, at {score.fields[weakest]:.1%}."
    rival = max(baselines, key=baselines.__getitem__, default=None)
    tone: Tone = "good" if rival and baselines[rival] < low else "note"
    yield Finding(tone, f"Right on {share:.1%} of {score.answers:,} {rows}", detail)
    if before := score.before:
        # By McNemar's test, a gap within twice the root of the changed rows may be luck.
        gain, luck = before.fixed - before.broken, 2 * (before.fixed + before.broken) ** 0.5
        detail = f"On the same rows, {before.fixed:,} went from wrong to right, and {before.broken:,} the other way."
        yield Finding(
            "good" if gain > luck else "warning" if gain < -luck else "note",
            f"Right on {before.exact_match:.1%} before this training, and on {share:.1%} after",
            f"{detail} Luck could explain that." if 0 < abs(gain) <= luck else detail,
        )
    if rival and baselines[rival] > share:
        doubt = ", though luck could explain the gap" if baselines[rival] <= high else ""
        cure = "More training or more rows may help."
        yield Finding("warning", f"Behind {rival}", f"That baseline needs no language model{doubt}. {cure}")


def _trend(history: History) -> Finding:
    """Say where the validation loss is heading, and what would help."""
    losses, accuracies = history.metrics["val_loss"], history.metrics["val_exact_match"]
    lowest, last = min(losses, key=losses.__getitem__), max(losses)
    best = max(losses, key=lambda step: (accuracies.get(step, -1), -losses[step]))  # as for best.ckpt
    change, lower_lr = f"from {losses[lowest]:.3f} to {losses[last]:.3f}", f"Try a lower {history.stage}.lr."
    if lowest == best == 0 < last:
        return Finding("warning", "No better than at the start", f"The validation loss went {change}. {lower_lr}")
    if _has_risen(losses) and best != last:
        before, after = _training_loss(history, lowest), _training_loss(history, last)
        if before is None or after is None or after >= before:
            detail = f"The validation loss rose {change}, and the training loss did not fall. {lower_lr}"
            return Finding("warning", f"Getting worse since step {lowest:,}", detail)
        detail = (
            f"The validation loss rose {change} while the training loss fell from {before:.2f} to {after:.2f}. "
            f"More data would help, and more time would not. best.ckpt holds step {best:,}."
        )
        return Finding("warning", f"Overfitting since step {lowest:,}", detail)
    start = max((step for step in losses if step <= last * (1 - END)), default=0)
    if not start:
        return Finding("note", "Too few evaluations to tell a trend", "A longer run has more of them.")
    change = f"from {losses[start]:.3f} at step {start:,} to {losses[last]:.3f} at step {last:,}"
    if losses[last] < losses[start] * (1 - FALL):
        return Finding("good", IMPROVING, f"The validation loss fell {change}.{_what_would_help(history)}")
    advice = " More time alone may gain little." if history.summary else ""
    return Finding("note", "Levelled off", f"The validation loss went {change}.{advice}")


def _has_risen(losses: Series) -> bool:
    lowest = min(losses.values())
    return latest(losses) > lowest + max(lowest * RISE, MIN_RISE)


def reached_epoch_limit(history: History) -> str | None:
    """Return the setting, such as `sft.epochs=3`, if a limit on epochs ended the stage."""
    limits = {"max_epochs": history.options.max_epochs, "epochs": history.options.epochs}
    spent = history.summary.epochs if history.summary else 0
    return next((f"{history.stage}.{key}={most:g}" for key, most in limits.items() if most and spent >= most), None)


def _what_would_help(history: History) -> str:
    if not history.summary:
        return ""
    if limit := reached_epoch_limit(history):
        return f" The stage ended at {limit}, so more time alone would change nothing. More data is likely to help."
    return " More time is likely to help, though the decay of the learning rate made part of this gain."


def _training_loss(history: History, step: int) -> float | None:
    """Return the mean training loss of the last few steps logged up to `step`, since a single one is noisy."""
    losses = [loss for at, loss in history.metrics["train_loss"].items() if step * (1 - END) <= at <= step]
    return fmean(losses[-5:]) if losses else None


def _source_findings(history: History) -> Iterator[Finding]:
    by_source = history.parts("val_loss")
    for name, losses in by_source.items():  # One source can get worse while the whole still improves.
        if history.held_out and len(by_source) > 1 and _has_risen(losses):
            step = min(losses, key=losses.__getitem__)
            detail = f"Its validation loss rose from {losses[step]:.3f} to {latest(losses):.3f}."
            yield Finding("warning", f"Source {name} has got worse since step {step:,}", detail)
    for name, source in history.record.data.items():
        if source.warning:
            yield Finding("warning", f"Much of source {name} is not used", f"It {source.warning}")
    for name, use in history.mix.items():
        if round(use.repeats, 1) >= max(MANY_REPEATS, history.options.max_repeats + 1):
            headline = f"Source {name} {'was' if history.summary else 'will be'} repeated {use.repeats:,.1f} times"
            yield Finding("warning", headline, "The model may learn it by heart. More data avoids that.")


def _task_findings(history: History) -> Iterator[Finding]:
    scores = {name: by_step[max(by_step)] for name, by_step in history.tasks.items()}
    if skilled := [name for name, score in scores.items() if score.shows_skill]:
        detail = "By over two standard errors, and also above what the lengths of the choices alone score."
        yield Finding("good", f"Above chance on {', '.join(skilled)}", detail)
    if others := [name for name in scores if name not in skilled]:
        detail = "Luck, or the lengths of the choices alone, can explain the score."
        yield Finding("note", f"No skill shown on {', '.join(others)}", detail)


def of_files(kept: list[tuple[History, FileScore]]) -> Iterator[Finding]:
    """Judge the scores of one run on some files, or rank several runs by theirs."""
    scores = {history.run.name: one.score for history, one in kept}
    chats = {name: score for name, score in scores.items() if isinstance(score, ChatScore)}
    ranked = sorted(chats.items(), key=lambda pair: (-(pair[1].exact_match or 0), pair[1].bits_per_byte))
    if not any(score.is_matched for score in chats.values()):
        if len(scores) > 1:
            yield _fewest_bits({name: score.bits_per_byte for name, score in scores.items()}, "It needs")
    elif len(ranked) == 1:
        yield from _exact_match_findings(ranked[0][1], "rows")
    else:
        (leader, best), (runner_up, second), *_ = ranked
        detail = f"It is right on {best.exact_match or 0:.1%}, against {second.exact_match or 0:.1%} for {runner_up}."
        if (best.exact_match_interval or [0])[0] <= (second.exact_match_interval or [1])[-1]:
            detail += " Their intervals overlap."
        is_level = best.exact_match == second.exact_match
        yield Finding("note", f"{leader} and {runner_up} are level" if is_level else f"{leader} leads", detail)


def _fewest_bits(bits: dict[str, float], opening: str) -> Finding:
    """Name the run with the fewest bits per byte. `opening` begins the sentence that gives them."""
    (lowest, leader), (second, runner_up), *_ = sorted((value, name) for name, value in bits.items())
    if f"{lowest:.3f}" == f"{second:.3f}":
        return Finding("note", f"{leader} and {runner_up} are level", f"Both reached {lowest:.3f} bits per byte.")
    detail = f"{opening} {lowest:.3f} bits per byte, against {second:.3f} for {runner_up}."
    doubt = " Another seed alone can make such a difference." if second < lowest * SEED_NOISE else ""
    return Finding("note" if doubt else "good", f"{leader} leads", detail + doubt)


def compared(histories: list[History]) -> Iterator[Finding]:
    """Rank the runs by one stage's bits per byte. Rewards rank none, since functions of one name may differ."""
    evaluated = [history for history in histories if history.metrics["val_bits_per_byte"]]
    if len(evaluated) < 2:
        return
    if all(history.held_out and _validation_data(history) == _validation_data(evaluated[0]) for history in evaluated):
        bits = {history.run.name: min(history.metrics["val_bits_per_byte"].values()) for history in evaluated}
        yield _fewest_bits(bits, "At best it reached")
    else:
        detail = "They were not validated on the same held-out data, so their metrics do not rank them."
        yield Finding("warning", "These runs do not compare", detail)
    if len({history.record.tokenizer_sha256 for history in evaluated}) > 1:
        detail = "Loss and perplexity are per token. Only bits per byte compares across tokenizers."
        yield Finding("note", "The tokenizers differ", detail)


def _validation_data(history: History) -> Any:
    """Return a value that is equal for two stages exactly if they were validated on the same data."""
    options, caches = history.options, history.record.caches
    sources = options.val_sources or options.sources
    weights = {caches[name].fingerprint: source.weight for name, source in sources.items() if name in caches}
    versions = {cache.split_version for cache in caches.values()}
    if STAGES[history.stage].content == "text":  # version 3 splits text as version 2 does
        versions = {2 if version == 3 else version for version in versions}
    held_out = {cache.fingerprint: cache.held_out for cache in caches.values()}
    split = history.resolved.seed, options.val_fraction, versions, held_out
    return weights if options.val_sources else (weights, split)
