"""What the metrics say, in plain words."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import Any, Literal, NamedTuple

from niels_gpt.config.stages import STAGES
from niels_gpt.reporting.history import Evaluation, History
from niels_gpt.runs.scores import AnswerScore, ChatScore, FileScore, Outcome, TextScore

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


def of_one(history: History) -> Iterator[Finding]:
    if history.stale:
        detail = "The model that this stage started from has changed since. The next fit trains the stage anew."
        yield Finding("warning", "Stale", detail)
    if not history.summary:
        reached = f"The log ends at step {history.metrics[-1].step:,}" if history.metrics else "No step is logged yet"
        if history.evaluations:
            reached += f". The validation metrics are those of step {history.evaluations[-1].step:,}"
        yield Finding("note", "Unfinished", f"{reached}. If it has stopped, the same fit command resumes it.")
    has_rewards = STAGES[history.stage].metric == "reward"
    if has_rewards:
        yield from _reward_findings(history)
    elif history.outcome and history.held_out:
        yield from _result(history, history.outcome)
    if history.outcome and history.outcome.answers:
        yield from _faulty_answers(history.outcome.answers)
    yield from _forgetting(history)
    if not history.held_out:
        detail = "There was too little data, so the validation metrics are those of the training data."
        yield Finding("warning", "Nothing was held out", detail)
    elif history.evaluations and not has_rewards:
        yield next(_too_short(history), None) or _trend(history)
        yield from _worsening_sources(history.evaluations)
    yield from _task_findings(history)
    for name, source in history.record.data.items():
        if source.warning:
            yield Finding("warning", f"Much of source {name} is not used", f"It {source.warning}")
    for name, use in history.mix.items():
        if round(use.repeats, 1) >= max(MANY_REPEATS, history.options.max_repeats + 1):
            headline = f"Source {name} {'was' if history.summary else 'will be'} repeated {use.repeats:,.1f} times"
            yield Finding("warning", headline, "The model may learn it by heart. More data avoids that.")
    if history.summary and (skipped := history.summary.skipped_steps):
        yield Finding("warning", f"Skipped steps: {skipped:,}", "Their gradients were not finite.")
    if damaged := history.damaged:
        yield Finding("warning", f"Damaged records: {len(damaged):,}", f"They are left out. The first is {damaged[0]}.")


def _result(history: History, outcome: Outcome) -> Iterator[Finding]:
    """Say what the stage's model can do, beside a baseline."""
    by_step = {line.step: line for line in history.evaluations}
    if not (line := by_step.get(outcome.step)):
        return
    if line.val_accuracy is not None:
        yield from _preference_findings(by_step.get(0, line), line)
    elif outcome.answers and (calls := outcome.answers.tool_calls):
        detail = f"It is valid in {calls.valid:.0%}, and has the right arguments too in {calls.exact:.0%}."
        yield Finding(
            "note",
            f"The right tool, or rightly none, in {calls.right_name:.0%} of {calls.rows:,} held-out rows",
            detail,
        )
    elif outcome.answers and outcome.answers.is_matched:
        yield from _exact_match_findings(outcome.answers, "held-out rows")
    elif xz := outcome.xz_bits_per_byte:
        beats_xz = line.val_bits_per_byte < xz
        headline = f"{line.val_bits_per_byte:.3f} bits per byte on held-out text"
        detail = f"That is {'better' if beats_xz else 'worse'} than the xz baseline ({xz:.2f})."
        yield Finding("good" if beats_xz else "warning", headline, detail)
    else:
        detail = f" The model that it began from had {by_step[0].val_loss:.3f}." if 0 in by_step else ""
        if (score := outcome.answers) and (rule := score.baselines.get("word_model")) and rule.chrf and score.chrf:
            detail += (
                f" In likeness to the right answers (chrF, 0 to 100), {score.answers} of its own score "
                f"{score.chrf:.0f}, and those of the most similar training prompts {rule.chrf:.0f}."
            )
        yield Finding("note", f"A loss of {line.val_loss:.3f} on held-out answers", f"Lower is better.{detail}")


def _faulty_answers(score: AnswerScore) -> Iterator[Finding]:
    faults = {"repeat themselves": score.repetitive, "are empty": score.empty}
    faults = {fault: share for fault, share in faults.items() if share > FAULTY}
    faults |= {"do not stop in time": 1 - score.stopped} if 1 - score.stopped >= ENDLESS else {}
    if faults:
        counts = ", and ".join(f"{round(share * score.answers)} {fault}" for fault, share in faults.items())
        cure = "Train for longer, or start from an open model with --config finetune."
        yield Finding("warning", "Its answers are not usable yet", f"Of {score.answers} tried, {counts}. {cure}")


def _preference_findings(start: Evaluation, now: Evaluation) -> Iterator[Finding]:
    before, after = start.val_accuracy or 0, now.val_accuracy or 0
    detail = (
        f"At the start it was {before:.1%}. Its reward is the higher in {now.val_reward_accuracy:.1%}, by a margin of "
        f"{now.val_reward_margin:.2f} on average. The log-probability of a chosen token went from "
        f"{start.val_chosen_log_prob:.2f} to {now.val_chosen_log_prob:.2f}."
    )
    yield Finding(
        "good" if after > before else "note", f"The chosen answer is likelier in {after:.1%} of held-out pairs", detail
    )
    if now.val_chosen_log_prob < start.val_chosen_log_prob * (1 + RISE):
        cure = "It may be unlearning both answers. Raise dpo.sft_weight, or lower dpo.lr."
        yield Finding("warning", "The chosen answers have become less likely", cure)


def _reward_findings(history: History) -> Iterator[Finding]:
    """Compare the answers of the stage's model with those at its start, and say what kept it from learning."""
    if len(history.evaluations) > 1:
        start, last = history.evaluations[0], history.evaluations[-1]
        step = history.outcome.step if history.outcome else last.step
        now = next((line for line in history.evaluations if line.step == step), last)
        gain, noise = now.val_reward - start.val_reward, 2 * math.hypot(now.val_reward_error, start.val_reward_error)
        keys = {name: f"val_rewards/{name}" for name in history.options.rewards if history.options.rewards[1:]}
        parts = (
            f" {name} went from {start.by_function.get(key, 0):.3f} to {now.by_function.get(key, 0):.3f}."
            for name, key in keys.items()
        )
        yield Finding(
            "good" if gain > noise else "note" if gain > 0 else "warning",
            f"A reward of {now.val_reward:.3f} on {now.val_answers:,.0f} {'held-out ' * history.held_out}prompts",
            f"At the start it was {start.val_reward:.3f}{', and luck could explain the gain' * (0 < gain <= noise)}."
            f"{''.join(parts)} An answer has {now.val_answer_tokens or 0:.0f} tokens, and had "
            f"{start.val_answer_tokens or 0:.0f}. Read some: a model can meet a reward in ways that you did not mean.",
        )
        if last.val_reward < now.val_reward - noise:
            detail = f"The reward has fallen to {last.val_reward:.3f}. Try a lower {history.stage}.lr."
            yield Finding("warning", f"Getting worse since step {now.step:,}", detail)
        if now.val_commonest_answer >= COLLAPSED > start.val_commonest_answer:
            detail = "If the reward lets one answer do for all prompts, make it ask for more. Or set grpo.beta=0.05."
            yield Finding("warning", f"{now.val_commonest_answer:.0%} of the answers are the same", detail)
        if now.val_cut_off >= ENDLESS:
            detail = "The reward sees only their start. Raise grpo.max_new_tokens, or reward short answers."
            yield Finding("warning", f"{now.val_cut_off:.0%} of the answers are cut off", detail)
    steps = [line for line in history.metrics if line.groups_without_signal is not None]
    if steps and (share := fmean(line.groups_without_signal or 0 for line in steps)) >= NO_SIGNAL:
        never = share == 1 and all((line.train_reward or 0) <= 0 for line in steps)
        yield Finding(
            "warning",
            "Nothing was ever rewarded" if never else f"{share:.0%} of the groups gave no signal",
            "GRPO learns only where the answers to one prompt get different rewards. If they are all wrong, train on "
            "a few right answers with SFT first, or add a reward for being partly right.",
        )
    yield from _too_short(history)


def _forgetting(history: History) -> Iterator[Finding]:
    losses = {line.step: line.val_general_loss for line in history.evaluations if line.val_general_loss is not None}
    if 0 in losses and (step := history.outcome.step if history.outcome else max(losses)) and step in losses:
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
    rules = {f"the {name.replace('_', ' ')}": rule.exact_match or 0 for name, rule in score.baselines.items()}
    beside = " and ".join(f"{name} gets {theirs:.1%}" for name, theirs in rules.items())
    detail = f"The 95% confidence interval is {low:.1%} to {high:.1%}." + f" On these rows, {beside}." * bool(rules)
    if share < 1 and len(score.fields) > 1:
        weakest = min(score.fields, key=score.fields.__getitem__)
        detail += f" Its weakest field is {weakest!r}, at {score.fields[weakest]:.1%}."
    rival = max(rules, key=rules.__getitem__, default=None)
    tone: Tone = "good" if rival and rules[rival] < low else "note"
    yield Finding(tone, f"Right on {share:.1%} of {score.answers:,} {rows}", detail)
    if before := score.before:
        # By McNemar's test, a gap within twice the root of the changed rows may be luck.
        gain, luck = before.fixed - before.broken, 2 * (before.fixed + before.broken) ** 0.5
        detail = f"On the same rows, {before.fixed:,} went from wrong to right, and {before.broken:,} the other way."
        yield Finding(
            "good" if gain > luck else "warning" if gain < -luck else "note",
            f"Right on {before.exact_match:.1%} before this training, and on {share:.1%} after",
            detail + " Luck could explain that." * (0 < abs(gain) <= luck),
        )
    if rival and rules[rival] > share:
        doubt = ", though luck could explain the gap" if rules[rival] <= high else ""
        cure = "More training or more rows may help."
        yield Finding("warning", f"Behind {rival}", f"That baseline needs no language model{doubt}. {cure}")


def of_files(kept: list[tuple[History, FileScore]]) -> Iterator[Finding]:
    """Judge the scores of one or more runs on the same files."""
    *others, (leader, best) = sorted(((one.run, it) for one, it in kept), key=lambda pair: _merit(pair[1].score))
    matched = best.score if isinstance(best.score, ChatScore) and best.score.is_matched else None
    if not others:
        yield from _exact_match_findings(matched, "rows") if matched else ()
        return
    runner_up, second = others[-1]
    if matched and isinstance(second.score, ChatScore):
        detail = (
            f"It is right on {matched.exact_match:.1%}, against {second.score.exact_match:.1%} for {runner_up.name}."
        )
        clear = (matched.exact_match_interval or [0])[0] > (second.score.exact_match_interval or [1])[-1]
        detail += "" if clear else " Their intervals overlap."
        level = matched.exact_match == second.score.exact_match
    else:
        bits = [f"{one.score.bits_per_byte:.3f}" for one in (best, second)]
        detail, level = f"It needs {bits[0]} bits per byte, against {bits[1]} for {runner_up.name}.", len({*bits}) == 1
    yield Finding("note", f"{leader.name} and {runner_up.name} are level" if level else f"{leader.name} leads", detail)


def _merit(score: TextScore) -> tuple[float, float]:
    return score.exact_match or 0 if isinstance(score, ChatScore) and score.is_matched else 0, -score.bits_per_byte


def _too_short(history: History) -> Iterator[Finding]:
    if history.summary and history.summary.steps < FEW_STEPS and history.summary.epochs < 1:
        detail = f"It took {history.summary.steps:,} of the {FEW_STEPS} or more steps that a model needs to learn much."
        yield Finding("warning", TOO_SHORT, f"{detail} Give it a larger --time or --steps.")


def _trend(history: History) -> Finding:
    evaluations, lower_lr = history.evaluations, f"Try a lower {history.stage}.lr."
    best, last = min(evaluations, key=lambda line: line.val_loss), evaluations[-1]
    change = f"from {best.val_loss:.3f} to {last.val_loss:.3f}"
    labelled = [line for line in evaluations if line.val_exact_match is not None]
    peak = max(labelled, key=lambda line: (line.val_exact_match, -line.val_loss), default=best)  # as for best.ckpt
    if best.step == peak.step == 0 < last.step:
        return Finding("warning", "No better than at the start", f"The validation loss went {change}. {lower_lr}")
    if _has_risen(best.val_loss, last.val_loss) and peak is not last:
        before, after = _training_loss(history, best.step), _training_loss(history, last.step)
        if before is None or after is None or after >= before:
            detail = f"The validation loss rose {change}, and the training loss did not fall. {lower_lr}"
            return Finding("warning", f"Getting worse since step {best.step:,}", detail)
        return Finding(
            "warning",
            f"Overfitting since step {best.step:,}",
            f"The validation loss rose {change} while the training loss fell from {before:.2f} to {after:.2f}. "
            f"More data would help, and more time would not. best.ckpt holds step {peak.step:,}.",
        )
    if not (earlier := [line for line in evaluations if 0 < line.step <= last.step * (1 - END)]):
        return Finding("note", "Too few evaluations to tell a trend", "A longer run has more of them.")
    start = earlier[-1]
    change = f"from {start.val_loss:.3f} at step {start.step:,} to {last.val_loss:.3f} at step {last.step:,}"
    if last.val_loss < start.val_loss * (1 - FALL):
        return Finding("good", IMPROVING, f"The validation loss fell {change}.{_what_would_help(history)}")
    advice = " More time alone may gain little." if history.summary else ""
    return Finding("note", "Levelled off", f"The validation loss went {change}.{advice}")


def _has_risen(lowest: float, now: float) -> bool:
    return now > lowest + max(lowest * RISE, MIN_RISE)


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
    logged = [line for line in history.metrics if step * (1 - END) <= line.step <= step]
    losses = [line.train_loss for line in logged if line.train_loss is not None][-5:]
    return fmean(losses) if losses else None


def _worsening_sources(evaluations: list[Evaluation]) -> Iterator[Finding]:
    """Warn of each source whose validation loss has risen, as it can while the whole still improves."""
    if len(last := evaluations[-1].val_sources) > 1:
        for name, now in last.items():
            loss, step = min((at.val_sources[name].val_loss, at.step) for at in evaluations if name in at.val_sources)
            if _has_risen(loss, now.val_loss):
                detail = f"Its validation loss rose from {loss:.3f} to {now.val_loss:.3f}."
                yield Finding("warning", f"Source {name} has got worse since step {step:,}", detail)


def _task_findings(history: History) -> Iterator[Finding]:
    latest = {name: by_step[max(by_step)] for name, by_step in history.tasks.items()}
    if skilled := [name for name, score in latest.items() if score.shows_skill]:
        detail = "By over two standard errors, and also above what the lengths of the choices alone score."
        yield Finding("good", f"Above chance on {', '.join(skilled)}", detail)
    if others := [name for name in latest if name not in skilled]:
        detail = "Luck, or the lengths of the choices alone, can explain the score."
        yield Finding("note", f"No skill shown on {', '.join(others)}", detail)


def compared(histories: list[History]) -> Iterator[Finding]:
    evaluated = [history for history in histories if history.evaluations]
    if len(evaluated) < 2:
        return
    if STAGES[evaluated[0].stage].metric == "reward":  # functions of the same name need not be the same
        return
    if all(history.held_out and _validation_data(history) == _validation_data(evaluated[0]) for history in evaluated):
        (lowest, winner), (second, runner_up), *_ = sorted(
            (min(line.val_bits_per_byte for line in history.evaluations), history.run.name) for history in evaluated
        )
        if f"{lowest:.3f}" == f"{second:.3f}":
            yield Finding("note", f"{winner} and {runner_up} are level", f"Both reached {lowest:.3f} bits per byte.")
        else:
            detail = f"At best it reached {lowest:.3f} bits per byte, against {second:.3f} for {runner_up}."
            doubt = " Another seed alone can make such a difference." if second < lowest * SEED_NOISE else ""
            yield Finding("note" if doubt else "good", f"{winner} leads", detail + doubt)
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
