"""`fit --finish` ends a stopped or running stage with a short decay, and leaves a stage like any other."""

import shutil
import signal

import pytest
import torch
from helpers import before_step, command, locked, read_json, read_lines, sets, weights

from niels_gpt import api

# The learning rate is still at its peak when these runs stop.
PLAN = sets({"pretrain.steps": 200, "pretrain.lr": 0.06, "pretrain.log_every": 1, "sft.steps": 2})


def once_before(monkeypatch, step, action):
    due = {step}

    def once(module):
        if module.global_step + 1 in due:
            due.clear()
            action()

    before_step(monkeypatch, once)


def crash():
    raise OSError("a crash with no checkpoint")


def learning_rates(run):
    return [line["lr"] for line in read_lines(run / "pretrain/metrics.jsonl")]


@pytest.fixture
def stopped(fit, tmp_path, monkeypatch):
    once_before(monkeypatch, 24, lambda: signal.raise_signal(signal.SIGINT))
    fit("run", *PLAN, code=130)
    return tmp_path / "run"


def test_a_stopped_stage_decays_to_zero_and_is_then_finished_like_any_other(fit, stopped, tmp_path):
    export = "export", "--run-dir", stopped, "--out", tmp_path / "bundle"
    assert "--finish" in command(*export, code=2).err
    summaries = api.fit(run_dir=stopped, finish=True)
    assert learning_rates(stopped) == pytest.approx([0.06] * 25 + [0.05, 0.04, 0.03, 0.02, 0.01])
    assert summaries["pretrain"]["best"]["step"] == 30
    assert [(each["steps"], each["finished_early"]) for each in summaries.values()] == [(30, True), (2, False)]
    command("export", "--model", stopped / "pretrain", "--out", tmp_path / "bundle")
    assert "ended early with `--finish`" in (tmp_path / "bundle/README.md").read_text()

    for again in ([], ["--finish"]):
        assert "pretrain has already finished early" in fit("run", *PLAN, *again).err
    summary = api.fit(run_dir=stopped, stage="pretrain", steps=60)["pretrain"]
    assert (summary["steps"], summary["finished_early"]) == (60, False)
    first, second = learning_rates(stopped)[30:32]
    assert 0 < first < second  # it warms up again


def test_a_running_stage_is_asked_and_ends_as_a_stopped_one_would(fit, stopped, tmp_path, monkeypatch):
    command("fit", "--run-dir", stopped, "--finish")
    answers = []
    once_before(monkeypatch, 24, lambda: answers.append(command("fit", "--run-dir", tmp_path / "live", "--finish")))
    assert "falls to zero in 6 steps" in fit("live", *PLAN).err
    assert "Asked the command that is training" in answers[0].err
    ours, theirs = (weights(run / "sft/last.ckpt") for run in (tmp_path / "live", stopped))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize("checkpoint_every", [None, 2])
def test_after_a_crash_in_the_decay_it_goes_on_unless_the_budget_is_new(stopped, monkeypatch, checkpoint_every):
    options = {"stage": "pretrain", "overrides": {"pretrain.checkpoint_every": checkpoint_every}}
    whole = shutil.copytree(stopped, stopped.with_name("whole"))
    api.fit(run_dir=whole, finish=True, **options)
    once_before(monkeypatch, 28, crash)
    with pytest.raises(OSError, match="a crash"):
        api.fit(run_dir=stopped, finish=True, **options)
    longer = shutil.copytree(stopped, stopped.with_name("longer"))
    assert api.fit(run_dir=longer, stage="pretrain", steps=45)["pretrain"]["steps"] == 45
    api.fit(run_dir=stopped, stage="pretrain")
    ours, theirs = (weights(run / "pretrain/last.ckpt") for run in (stopped, whole))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_a_budget_in_time_finishes_without_a_warning_that_it_barely_trained(fit, tmp_path, monkeypatch):
    once_before(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    flags = "--stage", "pretrain", "--time", "50m"
    fit("run", *flags, code=130)
    assert "WARNING" not in fit("run", *flags, "--finish").err
    assert read_json(tmp_path / "run/pretrain/summary.json")["steps"] == 7


def test_a_finish_that_is_refused_leaves_no_request(fit, stopped, tmp_path):
    assert "nothing to finish" in fit("new", "--finish", code=2).err
    for flags, cure in (
        (["--steps", 500], "no new budget"),
        (["--restart"], "Leave out --restart"),
        (["--stage", "sft"], "SFT has yet to begin"),
        (["--set", "seed=5"], "began with other settings"),
    ):
        assert cure in command("fit", "--run-dir", stopped, "--finish", *flags, code=2).err
    with locked(stopped, "run", wait=False):
        assert "no new budget" in command("fit", "--run-dir", stopped, "--finish", "--time", "1h", code=2).err
    assert not list(stopped.glob("*/finish*"))
