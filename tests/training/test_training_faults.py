"""Whatever befalls a run, the same command carries on."""

import ctypes
import io
import math
import os
import re
import resource
import select
import shutil
import signal
import sys
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import (
    GPT,
    ROOT,
    TINY,
    add_callback,
    before_step,
    command,
    documents,
    during_preparation,
    poison_gradient,
    read_json,
    read_lines,
    weights,
    without_time_and_memory,
)

from niels_gpt.common import clock as awake

PRETRAIN = "--stage", "pretrain", "--set", "pretrain.log_every=1"


def at_step(monkeypatch, step, action):
    """Once, just before that step, counted from 1."""
    due = {step}

    def once(module):
        if module.global_step + 1 in due:
            due.clear()
            action(module)

    before_step(monkeypatch, once)


def stop_at(monkeypatch, step, number=signal.SIGINT):
    at_step(monkeypatch, step, lambda module: signal.raise_signal(number))


def step_of(checkpoint):
    return torch.load(checkpoint, weights_only=True)["global_step"]


def assert_same_stage(one, other):
    torch.testing.assert_close(weights(one / "last.ckpt"), weights(other / "last.ckpt"), atol=0, rtol=0)
    assert without_time_and_memory(one / "metrics.jsonl") == without_time_and_memory(other / "metrics.jsonl")


@pytest.fixture
def clock(monkeypatch):
    """It moves only when a test moves it."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)

    def work(seconds):
        for _ in range(seconds):
            clock.now += 1
            awake.clock.now()  # as its thread does while the process runs

    clock.work = work
    return clock


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_finishes_the_step_saves_and_says_how_to_resume(fit, tmp_path, monkeypatch, number):
    previous = signal.signal(number, signal.SIG_DFL)  # the tests may run under nohup
    stop_at(monkeypatch, 3, number)
    log = fit("run", *PRETRAIN, "--restart", code=128 + number).err
    assert signal.signal(number, previous) == signal.SIG_DFL
    assert "saved after step 3. The same command resumes.\nAdd --finish" in log
    assert "To resume, leave out --restart" in log
    assert step_of(tmp_path / "run/pretrain/last.ckpt") == 3


def test_a_second_ctrl_c_and_a_signal_before_training_stop_at_once(fit, tmp_path, monkeypatch):
    at_step(monkeypatch, 2, lambda module: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert "The same command carries on" in fit("run", *PRETRAIN, code=130).err
    assert not (tmp_path / "run/pretrain/last.ckpt").exists()
    during_preparation(monkeypatch, lambda: signal.raise_signal(signal.SIGTERM))
    assert "The same command carries on" in fit("run", *PRETRAIN, code=143).err


def test_a_step_is_saved_though_ctrl_c_has_ended_the_reader_of_the_log(fit, tmp_path, monkeypatch):
    def end_tee(module):
        reader, writer = os.pipe()
        os.close(reader)
        sys.stderr = cleanup.enter_context(io.TextIOWrapper(io.FileIO(writer, "w")))
        signal.raise_signal(signal.SIGINT)

    at_step(monkeypatch, 3, end_tee)
    with ExitStack() as cleanup:
        fit("run", *PRETRAIN, changes={"pretrain.eval_every": 3}, code=130)
    assert step_of(tmp_path / "run/pretrain/last.ckpt") == 3


def test_checkpoints_come_every_ten_minutes(fit, tmp_path, monkeypatch, clock):
    saved = set()

    def take_four_minutes(module):
        clock.work(240)
        saved.update(step_of(file) for file in tmp_path.glob("run/pretrain/last.ckpt"))

    before_step(monkeypatch, take_four_minutes)
    fit("run", *PRETRAIN, "--steps", 10)
    assert saved == {3, 6, 9}


@pytest.mark.parametrize("during", ["preparation", "the first step", "an evaluation"])
def test_hours_of_sleep_are_not_counted(fit, tmp_path, monkeypatch, clock, during):
    naps = [8 * 3600]

    def nap(*_):
        clock.now += naps.pop() if naps else 0

    if during == "preparation":
        during_preparation(monkeypatch, nap)
    elif during == "the first step":
        before_step(monkeypatch, nap)
    else:
        add_callback(monkeypatch, on_validation_epoch_end=nap)
    before_step(monkeypatch, lambda module: clock.work(1000 if module.global_step == 2 else 200))  # slow, but awake
    fit("run", *PRETRAIN, "--time", "1900s")
    summary = read_json(tmp_path / "run/pretrain/summary.json")
    assert (summary["steps"], summary["seconds"], naps) == (6, pytest.approx(2000, abs=30), [])


def test_the_clock_is_read_while_a_long_step_waits_for_its_device(monkeypatch):
    readings, monotonic = [], time.monotonic
    monkeypatch.setattr(awake, "BEAT_SECONDS", 0.001)
    monkeypatch.setattr(time, "monotonic", lambda: readings.append(1) or 60.0 * len(readings))
    with awake.clock.watching():
        started, deadline = awake.clock.now(), monotonic() + 60
        while len(readings) < 20 and monotonic() < deadline:
            time.sleep(0.001)
        assert awake.clock.now() - started >= 10 * 60


def test_a_mac_is_kept_awake_for_as_long_as_it_trains(fit, tmp_path, monkeypatch):
    os.mkfifo(said := tmp_path / "said")
    (tmp_path / "caffeinate").write_text(f'#!/bin/sh\necho $$ "$@" > "{said}"\nexec sleep 600\n')
    (tmp_path / "caffeinate").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(awake, "sys", SimpleNamespace(platform="darwin"))
    words, reader = [], os.open(said, os.O_RDWR | os.O_NONBLOCK)

    def listen(module):
        assert select.select([reader], [], [], 60)[0]
        words.extend(os.read(reader, 100).decode().split())
        os.close(reader)

    at_step(monkeypatch, 1, listen)
    fit("run", *PRETRAIN, "--steps", 1)
    assert words[1:] == ["-i", "-s", "-w", str(os.getpid())]
    assert not psutil.pid_exists(int(words[0]))


@pytest.mark.parametrize("harm", ["cut short", "one bit", "deleted"])
def test_a_damaged_last_checkpoint_falls_back_to_the_one_before(fit, tmp_path, monkeypatch, harm):
    flags = *PRETRAIN, "--steps", 6, "--set", "pretrain.checkpoint_every=2"
    fit("whole", *flags)
    stop_at(monkeypatch, 5)
    fit("run", *flags, code=130)
    last = tmp_path / "run/pretrain/last.ckpt"
    data = bytearray(last.read_bytes())
    data[len(data) // 2] ^= 1
    last.unlink() if harm == "deleted" else last.write_bytes(data[:5000] if harm == "cut short" else data)
    assert "Falling back to the previous checkpoint, of step 4" in fit("run", *flags).err
    assert last.with_name("last.ckpt.old-1").exists() == (harm != "deleted")
    assert_same_stage(last.parent, tmp_path / "whole/pretrain")


def test_with_both_checkpoints_damaged_nothing_is_touched(chat_run, tmp_path):
    run = shutil.copytree(chat_run, tmp_path / "run")
    for name in ("last.ckpt", "previous.ckpt"):
        (run / "sft" / name).write_bytes(b"damaged")
    assert "--stage sft --restart" in command("fit", "--run-dir", run, code=2).err
    assert (run / "sft/last.ckpt").read_bytes() == b"damaged"


@contextmanager
def full_disk(size):
    """No file grows past `size`, and a write then fails as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def read_only(folder):
    """Root may write anywhere, so meanwhile this thread gives up that right."""
    with ExitStack() as undo:
        folder.chmod(0o555)
        undo.callback(folder.chmod, 0o755)
        if os.geteuid() == 0:
            libc, header, held = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
            assert libc.capget(header, held) == 0
            undo.callback(libc.capset, header, held)
            assert libc.capset(header, (ctypes.c_uint32 * 6)(0, *held[1:])) == 0
        yield


@pytest.mark.parametrize("fault", ["a checkpoint does not fit", "a line does not fit", "the folder is read-only"])
def test_a_failed_write_stops_the_run_and_keeps_the_last_checkpoint(fit, tmp_path, monkeypatch, fault):
    flags, folder = (*PRETRAIN, "--steps", 6, "--set", "pretrain.checkpoint_every=2"), tmp_path / "run/pretrain"
    fit("whole", *flags)
    name, faulty = {
        "a checkpoint does not fit": ("last.ckpt", lambda: full_disk(50_000)),
        "a line does not fit": ("metrics.jsonl", lambda: full_disk((folder / "metrics.jsonl").stat().st_size + 20)),
        "the folder is read-only": ("previous.ckpt", lambda: read_only(folder)),
    }[fault]
    with ExitStack() as cleanup:
        at_step(monkeypatch, 4, lambda module: cleanup.enter_context(faulty()))
        error = fit("run", *flags, code=2).err.splitlines()[-1]
    assert str(folder / name) in error
    assert "permissions and the free disk space" in error
    assert step_of(folder / "last.ckpt") == 2
    assert read_lines(folder / "metrics.jsonl")  # none is torn
    assert not list(folder.glob("*.partial"))
    fit("run", *flags)
    assert_same_stage(folder, tmp_path / "whole/pretrain")


def test_space_and_permissions_are_checked_before_the_first_step(fit, tmp_path, monkeypatch):
    flags = "--steps", 3, "--set", "pretrain.optimizer=adamw", "--set", "sft.optimizer=adamw"
    fit("whole", *flags, changes={"pretrain.checkpoint_every": 1, "sft.checkpoint_every": 1})
    taken = sum(file.stat().st_size for file in tmp_path.glob("whole/*/*.ckpt"))
    before_step(monkeypatch, lambda module: pytest.fail("it trained"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=taken - 1))
    assert "MB of disk space" in fit("run", *flags, code=2).err
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2 * taken))
    with read_only(tmp_path / "run"):
        assert f"Permission denied: '{tmp_path / 'run'}" in fit("run", *flags, "--steps", 4, code=2).err


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_skipped_step_changes_neither_the_weights_nor_the_optimizer(fit, tmp_path, monkeypatch, optimizer):
    def poison(module):
        poison_gradient(module, math.inf)

    at_step(monkeypatch, 3, poison)
    changes = {"pretrain.optimizer": optimizer, "pretrain.checkpoint_every": 1, "pretrain.weight_decay": 0.1}
    stop_at(monkeypatch, 3)
    fit("run", *PRETRAIN, "--steps", 4, changes=changes, code=130)
    folder = tmp_path / "run/pretrain"
    before, after = (
        [(saved := torch.load(folder / name, weights_only=True))["state_dict"], saved["optimizer_states"][0]["state"]]
        for name in ("previous.ckpt", "last.ckpt")
    )
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert read_lines(folder / "metrics.jsonl")[-1]["grad_norm"] is None
    fit("run", *PRETRAIN, "--steps", 4, changes=changes)
    assert read_json(folder / "summary.json")["skipped_steps"] == 1
    assert not (folder / "previous.ckpt").exists()


@pytest.mark.parametrize(("rate", "sign"), [(100, "the loss rose"), (1e4, "collapsed"), (1e20, "not finite")])
def test_divergence_leaves_a_good_checkpoint_from_which_a_lower_rate_goes_on(fit, tmp_path, monkeypatch, rate, sign):
    flags, folder = (*PRETRAIN, "--steps", 60, "--set", "pretrain.checkpoint_every=1"), tmp_path / "run/pretrain"
    stop_at(monkeypatch, 5)
    fit("run", *flags, code=130)
    good = (folder / "last.ckpt").read_bytes()
    error = fit("run", *flags, "--set", f"pretrain.lr={rate:.1f}", code=2).err
    assert re.search(f"Training diverged .*{sign}", error)
    assert "Lower pretrain.lr" in error
    assert (folder / "last.ckpt").read_bytes() == good
    assert "resuming from step 5" in fit("run", *flags, "--steps", 12, "--set", "pretrain.lr=0.02").err
    assert read_json(folder / "summary.json")["val_loss"] < math.log(400)


def test_a_spike_is_not_saved_and_does_not_stop_the_run(fit, tmp_path, monkeypatch):
    def scale_head(factor):
        return lambda module: module.model.lm_head.weight.data.mul_(factor)

    flags = *PRETRAIN, "--steps", 40, "--set", "pretrain.checkpoint_every=5"
    at_step(monkeypatch, 10, scale_head(100))
    stop_at(monkeypatch, 10, signal.SIGTERM)
    assert "Stopped without saving" in fit("run", *flags, code=143).err
    assert step_of(tmp_path / "run/pretrain/last.ckpt") == 5
    at_step(monkeypatch, 10, scale_head(100))
    at_step(monkeypatch, 11, scale_head(1 / 100))
    fit("run", *flags)
    losses = [line["train_loss"] for line in read_lines(tmp_path / "run/pretrain/metrics.jsonl")]
    assert losses[9] > 2 * losses[0] > 2 * losses[-1]


def with_memory_for(monkeypatch, tokens):
    """A larger forward pass fails as the allocator does, and so does the backward pass of one over half that."""
    hidden_states = GPT.hidden_states

    def allocating(self, ids, *args, **options):
        if ids.numel() > tokens and self.config.vocab_size == TINY["tokenizer.vocab_size"]:  # not a self-check's model
            torch.empty(2**60, dtype=torch.uint8)
        hidden = hidden_states(self, ids, *args, **options)
        if torch.is_grad_enabled() and ids.numel() > tokens / 2:  # by now the head has its gradient
            hidden.register_hook(lambda gradient: torch.empty(2**60, dtype=torch.uint8))
        return hidden

    monkeypatch.setattr(GPT, "hidden_states", allocating)


def test_lack_of_memory_halves_the_micro_batch_and_keeps_the_update(fit, tmp_path, monkeypatch):
    changes = {"pretrain.batch_size": 16}
    fit("roomy", *PRETRAIN, "--steps", 3, changes=changes | {"pretrain.micro_batch_size": 2})
    with_memory_for(monkeypatch, 4 * 32)
    stop_at(monkeypatch, 2)
    log = fit("tight", *PRETRAIN, "--steps", 3, changes=changes, code=130).err
    assert re.findall(r"micro-batch size is now (\d+)", log) == ["8", "4", "2"]
    assert "Out of memory" not in fit("tight", *PRETRAIN, "--steps", 3, changes=changes).err
    assert_same_stage(tmp_path / "tight/pretrain", tmp_path / "roomy/pretrain")
    # Fine-tuning begins with an evaluation.
    log = fit("tuned", *PRETRAIN, "--steps", 1, "--init", tmp_path / "roomy", changes=changes).err
    assert log.index("is now 4") < log.index("step 0: validation loss") < log.index("is now 2")


def test_when_halving_is_not_enough_the_settings_to_change_are_named(fit, monkeypatch):
    with_memory_for(monkeypatch, 32)
    log = fit("run", *PRETRAIN, code=2).err
    assert "activation checkpointing is now on" in log
    assert "a lower pretrain.seq_len" in log


def test_a_live_run_refuses_a_second_fit_even_one_that_restarts(fit, tmp_path, monkeypatch):
    errors = []
    at_step(monkeypatch, 2, lambda module: errors.extend(fit("run", *more, code=2).err for more in ([], ["--restart"])))
    fit("run", *PRETRAIN, "--steps", 2)
    assert ["Another command is working" in error for error in errors] == [True, True]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_another_model_tokenizer_or_list_of_sources_is_refused_with_each_difference(fit, tmp_path, monkeypatch):
    stop_at(monkeypatch, 2)
    fit("run", *PRETRAIN, "--steps", 4, code=130)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    changes = {"model.d_ff": 96, "tokenizer.vocab_size": 380, "tokenizer.type": "bpe"}
    error = fit("run", *PRETRAIN, "--text", ROOT / "README.md", changes=changes, code=2).err
    for part in ("d_ff: 64 -> 96", "vocab_size: 400 -> 380", "unigram -> bpe", "sources.README was added", "--restart"):
        assert part in error
    assert before == {file: file.read_bytes() for file in before}
    accepted = {"device": "auto", "precision": "bf16", "pretrain.micro_batch_size": 1}
    assert "resuming from step 2" in fit("run", *PRETRAIN, changes=accepted).err


@pytest.mark.parametrize("overnight", ["edited", "deleted"])
def test_a_moved_run_whose_notes_changed_resumes_exactly(fit, tmp_path, monkeypatch, overnight):
    (notes := tmp_path / "notes").mkdir()
    for number, text in enumerate(documents(10, seed=5)):
        (notes / f"{number}.md").write_text(text)
    flags = *PRETRAIN, "--steps", 8, "--notes", notes, "--set", "pretrain.sources.notes.weight=1"
    fit("whole", *flags)
    stop_at(monkeypatch, 3)
    fit("run", *flags, code=130)
    (tmp_path / "run").rename(tmp_path / "moved")
    (notes / "0.md").write_text("A new thought.") if overnight == "edited" else shutil.rmtree(notes)
    assert "Source notes has changed" in fit("moved", *flags).err
    assert_same_stage(tmp_path / "moved/pretrain", tmp_path / "whole/pretrain")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("stopped_at", [None, 9], ids=["finished", "stopped as the rate fell"])
def test_a_larger_budget_warms_up_again_and_decays_to_the_new_end(fit, tmp_path, monkeypatch, stopped_at):
    flags = *PRETRAIN, "--set", "pretrain.lr=0.02", "--set", "pretrain.decay_fraction=0.5"
    stop_at(monkeypatch, stopped_at)
    fit("run", *flags, "--steps", 10, code=130 if stopped_at else 0)
    stop_at(monkeypatch, 13)  # a resume must not begin the warm-up once more
    for code in (130, 0):
        fit("run", *flags, "--steps", 50, code=code)
    metrics = read_lines(tmp_path / "run/pretrain/metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, 51))
    rates = [line["lr"] for line in metrics[stopped_at or 10 :]]
    assert rates[:11] == pytest.approx([0.02 * step / 11 for step in range(1, 12)])
    assert rates[-3:] == pytest.approx([0.02 * left / 25 for left in (3, 2, 1)])


def test_a_failed_compilation_does_not_stop_training(fit, tmp_path, monkeypatch):
    def no_compiler(*args):
        raise torch._dynamo.exc.TorchDynamoException("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", lambda *args, **options: no_compiler)
    log = fit("run", *PRETRAIN, "--steps", 2, changes={"compile": "true"}).err
    assert "training goes on without it: No working C++ compiler" in log
    assert torch.load(tmp_path / "run/pretrain/last.ckpt", weights_only=True)["settings"]["record"]["compiled"] is False


def test_another_error_in_a_compiled_step_is_not_taken_for_a_failed_compilation(fit, monkeypatch):
    def faulty(*args):
        raise RuntimeError("a fault of ours")

    monkeypatch.setattr(torch, "compile", lambda *args, **options: faulty)
    with pytest.raises(RuntimeError, match="a fault of ours"):
        fit("run", *PRETRAIN, "--steps", 2, changes={"compile": "true"})


def test_a_finished_stage_whose_last_checkpoint_is_damaged_does_not_hold_up_the_next(chat_run, tmp_path):
    run = shutil.copytree(chat_run, tmp_path / "run")
    shutil.rmtree(run / "sft")
    (run / "pretrain/last.ckpt").write_bytes(b"damaged")
    assert "kept as last.ckpt.old-1" in command("fit", "--run-dir", run, "--set", "sft.steps=1").err
    assert read_json(run / "sft/summary.json")["steps"] == 1
