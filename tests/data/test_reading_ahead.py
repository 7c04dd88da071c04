"""A long stream, of which only a first part is read before training begins."""

import shutil
import signal
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import before_step, command, documents, read_json, tiny, weights, write_documents

from niels_gpt.data import stage_caches, streams
from niels_gpt.data.stage_data import StageData
from niels_gpt.training import datamodule

STEPS = 24


@pytest.fixture(scope="module")
def stories(tmp_path_factory):
    folder = write_documents(tmp_path_factory.mktemp("inputs") / "stories", documents(700))
    (folder / ".#draft.txt").symlink_to("nowhere")  # as an editor leaves it
    return folder


@pytest.fixture
def run(monkeypatch, stories, text_folder):
    monkeypatch.setattr(streams, "FIRST_PART_TOKENS", 5000)
    changes = {"pretrain.sources.stdlib": "null", "model.n_layers": 1, "tokenizer.sample_bytes": 20_000}
    changes |= {"pretrain.sources.tinystories.path": stories, "pretrain.sources.tinystories.weight": 0.9}
    changes |= {"pretrain.sources.own.path": text_folder, "pretrain.sources.own.weight": 0.1}
    changes |= {"pretrain.batch_size": 16, "pretrain.seq_len": 128, "pretrain.checkpoint_every": 1}

    def start(name, folder, code=0, steps=STEPS, more=None):
        flags = "--stage", "pretrain", "--run-dir", folder, "--steps", steps, *tiny(changes | (more or {}))
        return command(name, *flags, code=code)

    return start


def parts(folder):
    return len(list(folder.glob("data/cache/tinystories-*/meta.json")))


def test_the_rest_is_read_while_training_and_the_weights_are_the_same_whoever_reads(tmp_path, run, monkeypatch):
    ahead, prepared, broken, found = tmp_path / "ahead", tmp_path / "prepared", tmp_path / "broken", []

    def wait_for_the_reader(module):
        found.append(parts(ahead))
        deadline = time.monotonic() + 120
        while parts(ahead) < 4 and time.monotonic() < deadline:  # the step waits, so only the reader can build them
            time.sleep(0.1)

    with monkeypatch.context() as patch:
        before_step(patch, wait_for_the_reader)
        assert "are spent" not in run("fit", ahead).err
    assert found[:2] == [1, 4]
    assert not [child for child in psutil.Process().children() if "data.streams" in str(child.cmdline())]
    mix = read_json(ahead / "pretrain/summary.json")["mix"]["tinystories"]
    assert mix["share"] == pytest.approx(0.9, abs=0.01)
    assert mix["repeats"] <= 1
    assert read_json(ahead / "pretrain/resolved_settings.json")["record"]["caches"]["tinystories"]["extensions"]

    monkeypatch.setattr(datamodule, "reading_ahead", lambda *_: nullcontext())  # as if it had died
    run("prepare", prepared)
    assert parts(prepared) == 4
    assert "Tokenizing" not in run("fit", prepared).err

    def die(module):
        if module.global_step == 13:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        before_step(patch, die)
        run("fit", broken, code=130)
    assert 1 < parts(broken) < 4
    shutil.rmtree(broken / "data/cache")
    drawn, examples_of_step = [], StageData.examples_of_step
    monkeypatch.setattr(StageData, "examples_of_step", lambda *args: drawn.append(args[1]) or examples_of_step(*args))
    run("fit", broken)
    assert min(drawn) == 13
    for other in (prepared, broken):
        torch.testing.assert_close(*(weights(one / "pretrain/last.ckpt") for one in (ahead, other)), atol=0, rtol=0)


@pytest.fixture
def readings(monkeypatch):
    """Each further part's source, and the thread that took it in. No other process reads."""
    noted, with_next_part = [], streams._with_next_part

    def noting(reader, tokenizer, data, name, *more):
        noted.append((name, threading.current_thread()))
        return with_next_part(reader, tokenizer, data, name, *more)

    monkeypatch.setattr(streams, "_with_next_part", noting)
    monkeypatch.setattr(datamodule, "reading_ahead", lambda *_: nullcontext())
    return noted


def test_a_stream_that_ends_early_changes_the_budget_between_steps_and_not_in_a_thread(
    tmp_path, run, readings, monkeypatch
):
    """Else the ranks of several GPUs would learn of it at different steps, and take different learning rates."""
    monkeypatch.setattr(datamodule, "NO_IDLE_CORE", set())
    more = {"pretrain.sources.tinystories.path": write_documents(tmp_path / "few", documents(60))}
    more |= {"pretrain.sources.own.weight": 0, "pretrain.max_epochs": 1, "pretrain.checkpoint_every": 99}
    run("fit", tmp_path / "run", steps=999, more=more)
    assert {thread for _, thread in readings} == {threading.main_thread()}
    assert read_json(tmp_path / "run/pretrain/summary.json")["epochs"] == pytest.approx(1.1, abs=0.1)


def test_two_streams_are_read_in_turns(tmp_path, run, readings):
    more = {"pretrain.sources.fineweb_edu.path": write_documents(tmp_path / "web", documents(300, seed=1))}
    run("prepare", tmp_path / "run", more=more | {"pretrain.sources.fineweb_edu.weight": 0.9})
    assert len({name for name, _ in readings[:2]}) == 2 < len(readings)


def test_a_resume_with_a_larger_budget_trains_before_it_reads_on(tmp_path, run, readings, monkeypatch):
    with monkeypatch.context() as patch:
        before_step(patch, lambda module: signal.raise_signal(signal.SIGINT))
        run("fit", tmp_path, steps=4, code=130)
    found = []
    before_step(monkeypatch, lambda module: found.append(parts(tmp_path)))
    run("fit", tmp_path, more={"pretrain.checkpoint_every": 99})
    assert found[0] == 1
    assert read_json(tmp_path / "pretrain/summary.json")["mix"]["tinystories"]["repeats"] <= 1


@pytest.mark.parametrize(("free", "words"), [(2e10, "GB more disk space"), (1e4, "The checkpoints need")])
def test_the_disk_is_checked_before_anything_is_downloaded(tmp_path, monkeypatch, free, words):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    monkeypatch.setattr(stage_caches, "read_stage_source", lambda *_: pytest.fail("it began to read"))
    changes = {"pretrain.sources.stdlib": "null", "pretrain.sources.fineweb_edu.weight": 1}
    flags = "--stage", "pretrain", "--run-dir", tmp_path, "--steps", 10**8
    assert words in command("fit", *flags, *tiny(changes), code=2).err
