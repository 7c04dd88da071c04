"""Which model a run stands for, when the commands refuse it, and that an earlier stage stays a model."""

import shutil

import pytest
from conftest import IDENTITY
from helpers import chat, command, read_json, read_lines, sets, tiny, write_chats, write_documents
from lightning.pytorch import Callback

from niels_gpt import api

HARMFUL = sets({"sft.lr": 0.5, "sft.warmup_steps": 0})


class KilledError(Exception):
    pass


class KillAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise KilledError


def kill_at(step, **flags):
    with pytest.raises(KilledError):
        api.fit(stage="sft", callbacks=[KillAt(step)], **flags)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "asked.csv").write_text("prompt\nWho are you?\n")
    write_chats(tmp_path / "more.jsonl", [chat(f"Count to {number}", f"up to {number}") for number in range(8)])


@pytest.fixture
def run(chat_run, tmp_path):
    return shutil.copytree(chat_run, tmp_path / "runs/mine")


def use(*model, code=0):
    """Return what `predict`, `evaluate` and `export` say of a model."""
    flags = {
        "predict": ("--input", "asked.csv", "--out", "out.jsonl", "--max-new-tokens", 40),
        "evaluate": ("--limit", 1),
        "export": ("--format", "transformers"),
    }
    return [command(name, *model, *more, code=code).err for name, more in flags.items()]


def test_after_further_chats_that_did_harm_the_earlier_stage_is_a_model_like_any_other(run, chat_run, tmp_path):
    log = command("fit", "--run-dir", run, "--stage", "sft", "--chat", "more.jsonl", "--steps", 2, *HARMFUL).err
    earlier = run / "sft.old-1"
    assert f"--model {earlier}" in log
    for error in use("--model", run, code=2):
        assert "The start was better" in error and f"--model {earlier / 'best.ckpt'}" in error

    use("--model", earlier)
    assert read_lines("out.jsonl")[0]["prediction"] == IDENTITY
    assert api.evaluate(model=earlier) == api.evaluate(model=chat_run)
    command("export", "--run-dir", earlier, "--format", "transformers")
    command("report", run, earlier)
    assert "mine/sft.old-1" in (tmp_path / "comparison.html").read_text("utf-8")
    assert command("report", earlier / "best.ckpt").out.strip() == str(earlier / "report.html")
    command(
        "fit", "--run-dir", "again", "--stage", "sft", "--init", earlier, "--chat", "more.jsonl", "--steps", 1, *tiny()
    )
    assert read_json("again/sft/summary.json")["steps"] == 1


def test_a_good_stage_does_not_hide_an_earlier_one_that_only_did_harm(run, tmp_path):
    command("fit", "--run-dir", run, "--stage", "sft", "--chat", "more.jsonl", "--steps", 2, *HARMFUL)
    last = write_chats(tmp_path / "last.jsonl", [chat("What is this?", IDENTITY)])
    flags = "--run-dir", run, "--stage", "sft", "--chat", last, "--steps", 10, "--set", "sft.lr=0.02"
    assert "The start was better" not in command("fit", *flags).err
    for error in use("--model", run, code=2):
        assert "began from a stage that only did harm" in error and f"--model {run / 'sft.old-1/best.ckpt'}" in error


def test_a_specialist_that_gained_a_label_still_knows_what_it_trained_on(chat_run, tmp_path):
    for name, labels in (("first.csv", "ab"), ("second.csv", "bc")):
        rows = (f"{name} {number} is {label},{label}\n" for number in range(15) for label in labels)
        (tmp_path / name).write_text("text,label\n" + "".join(rows))
    flags = "fit", "--run-dir", "run", "--stage", "sft", "--steps", 1
    command(*flags, "--init", chat_run, "--chat", "first.csv", *tiny({"sft.label_layers": 1}))
    command(*flags, "--chat", "second.csv")
    assert api.evaluate(model="run/sft/best.ckpt")["chat"]["answers"] > 0
    said = command("evaluate", "--model", "run/sft/best.ckpt", "--chat", "first.csv")
    assert "chat_trained_on" in said.err and "cannot be told" not in said.err


def test_further_chats_that_are_killed_before_a_checkpoint_point_to_the_earlier_stage(run):
    kill_at(1, run_dir=run, chat="more.jsonl", steps=600)
    for error in use(code=2):
        assert "has no checkpoint yet" in error and "--model runs/mine/sft.old-1/best.ckpt" in error
    assert "sft.old-1" in command("chat", code=2).err


def test_a_stage_that_stopped_early_is_used_only_by_the_name_of_its_checkpoint(run):
    kill_at(3, run_dir=run, restart=True, steps=600, overrides={"sft.checkpoint_every": 2})
    for error in use("--model", run, code=2):
        assert "only reached step 2" in error and f"--model {run / 'sft/last.ckpt'}" in error
    use("--model", run / "sft/last.ckpt")


@pytest.mark.parametrize("killed", ["while training", "while reading its data"])
def test_another_run_never_answers_for_the_newest(run, tmp_path, killed):
    if killed == "while training":
        kill_at(1, run_dir="runs/new", init=run, chat="more.jsonl", steps=600, overrides={"device": "cpu"})
    else:
        (tmp_path / "runs/new").mkdir()
        (tmp_path / "runs/new/.run.lock").touch()  # A kill at that time leaves no more than this.
    for error in use(code=2):
        assert "runs/new" in error and "runs/mine" not in error


def test_a_page_withholds_the_samples_of_a_model_whose_start_read_notes(tmp_path):
    notes = write_documents(
        tmp_path / "notes", [f"Note {number}: the door code is {number**3}.\n" * 9 for number in range(40)]
    )
    changes = {"tokenizer.vocab_size": 280, "pretrain.sources.stdlib": "null"}
    command("fit", "--run-dir", "first", "--stage", "pretrain", "--notes", notes, "--steps", 1, *tiny(changes))
    flags = "--run-dir", "second", "--stage", "sft", "--init", "first", "--chat", "more.jsonl", "--steps", 1
    command("fit", *flags, *tiny())
    page = (tmp_path / "second/report.html").read_text("utf-8")
    assert "Left out, since the model has read your notes" in page
