import math
import os
import shutil
import signal
import time

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    NATIVE_FORMAT,
    Block,
    Sampling,
    after_forward,
    before_step,
    chat,
    command,
    documents,
    locked,
    open_model,
    poison_gradient,
    read_json,
    read_lines,
    sets,
    tiny,
    weights,
    without_time_and_memory,
    write_chats,
    write_documents,
)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"pretrain.optimizer": "adamw", "sft.optimizer": "adamw"},
        {"model.tie_embeddings": True},
        {"precision": "bf16"},
    ],
    ids=str,
)
def test_both_stages_learn_and_measure_themselves(fit, tmp_path, changes):
    log = fit("run", "--steps", 20, changes=changes | {"pretrain.eval_every": 10, "sft.eval_every": 10})
    assert "Device cpu, precision" in log.err
    assert "\x1b" not in log.err
    for stage in ("pretrain", "sft"):
        folder = tmp_path / "run" / stage
        summary, metrics = read_json(folder / "summary.json"), read_lines(folder / "metrics.jsonl")
        assert summary["steps"] == torch.load(folder / "last.ckpt", weights_only=True)["global_step"] == 20
        assert summary["val_loss"] < (summary["initial_val_loss"] or math.log(400)) - 0.2
        assert summary["val_perplexity"] == pytest.approx(math.exp(summary["val_loss"]))
        assert summary["tokens_per_second"] == summary["tokens"] / summary["train_seconds"]
        assert [line["step"] for line in metrics if "train_loss" in line] == [1, 10, 20]
        assert {line["step"] for line in read_lines(folder / "samples.jsonl")} >= {10, 20}
    assert read_json(tmp_path / "run/pretrain/summary.json")["tokens"] == 20 * 4 * 32


def test_the_figures_equal_a_plain_computation(fit, tmp_path):
    texts = ["Short.", "naïve 你好 " * 30, *documents(2, seed=9)]
    talk = [chat("one", "ünï", "two", "three four"), chat("five", "six")]
    held_out = {"sft.val_sources.held.path": write_chats(tmp_path / "held.jsonl", talk)}
    fit(
        "run",
        "--steps",
        5,
        "--val-text",
        write_documents(tmp_path / "val", texts),
        changes=held_out | {"pretrain.eval_tokens": "null"},
    )

    def losses(saved, ids):
        return F.cross_entropy(
            saved.model(torch.tensor([ids[:-1]]))[0], torch.tensor(ids[1:]), reduction="none"
        ).tolist()

    saved, nats = open_model(str(tmp_path / "run/pretrain/last.ckpt")), []
    for text in texts:
        ids = [2, *saved.tokenizer.encode(text)]
        nats += [loss for at in range(0, len(ids) - 1, 32) for loss in losses(saved, ids[at : at + 33])]
    summary = read_json(tmp_path / "run/pretrain/summary.json")
    assert summary["val_loss"] == pytest.approx(sum(nats) / len(nats), rel=1e-5)
    assert summary["val_bits_per_byte"] == pytest.approx(
        sum(nats) / math.log(2) / len("".join(texts).encode()), rel=1e-5
    )

    saved, answers = open_model(str(tmp_path / "run/sft/last.ckpt")), []
    for messages in talk:
        ids = [2]
        for user, assistant in zip(messages[::2], messages[1::2], strict=True):
            answer = [*saved.tokenizer.encode(assistant["content"]), 3]
            ids += [5, *saved.tokenizer.encode(user["content"]), 6, *answer]
            answers.append(losses(saved, ids)[-len(answer) :])
    summary = read_json(tmp_path / "run/sft/summary.json")
    assert summary["val_loss"] == pytest.approx(sum(map(sum, answers)) / sum(map(len, answers)), rel=1e-5)
    text_nats = sum(sum(answer[:-1]) for answer in answers)
    assert summary["val_bits_per_byte"] == pytest.approx(
        text_nats / math.log(2) / len("ünïthree foursix".encode()), rel=1e-5
    )


def test_the_update_does_not_depend_on_the_micro_batch_size(fit, tmp_path):
    for size in (1, 3, 8):
        changes = {
            f"{stage}.{key}": value
            for stage in ("pretrain", "sft")
            for key, value in [("batch_size", 8), ("micro_batch_size", size), ("embedding_lr", 0.02)]
        }
        fit(str(size), "--steps", 4, changes=changes)
    for size in "13":
        torch.testing.assert_close(
            weights(tmp_path / size / "sft/last.ckpt"), weights(tmp_path / "8/sft/last.ckpt"), atol=2e-4, rtol=0
        )


def test_blocks_start_as_the_identity_and_gradients_are_clipped(fit, monkeypatch):
    zeros, norms = [], []

    def watch(module):
        if module.global_step == 0:
            zeros.extend(name for name, weight in module.model.blocks[0].named_parameters() if not weight.any())
            gradients = lambda: [weight.grad for weight in module.parameters() if weight.grad is not None]  # noqa: E731
            clip = module.configure_gradient_clipping
            module.configure_gradient_clipping = lambda *args, **options: (
                clip(*args, **options),
                norms.append(float(torch.nn.utils.get_total_norm(gradients()))),
            )

    before_step(monkeypatch, watch)
    fit("run", "--stage", "pretrain", "--steps", 2, changes={"pretrain.grad_clip": 0.01})
    assert zeros == ["attn.proj.weight", "mlp.w2.weight"]
    assert max(norms) == pytest.approx(0.01, rel=1e-3)


def test_the_rate_decays_to_the_end_of_a_budget_in_steps(fit, tmp_path):
    fit("run", "--stage", "pretrain", "--steps", 10, changes={"pretrain.log_every": 1, "pretrain.lr": 0.07})
    rates = [line["lr"] for line in read_lines(tmp_path / "run/pretrain/metrics.jsonl")]
    assert rates == pytest.approx([0.07] * 4 + [0.06, 0.05, 0.04, 0.03, 0.02, 0.01])


def test_a_budget_in_time_counts_across_resumes_and_the_rate_decays_with_it(fit, tmp_path, monkeypatch):
    clock = {"now": 0.0}
    monkeypatch.setattr(time, "monotonic", lambda: clock["now"])

    def take_a_minute(module):
        clock["now"] += 60
        if module.global_step == 7:
            os.kill(os.getpid(), signal.SIGINT)

    before_step(monkeypatch, take_a_minute)
    flags = "--stage", "pretrain", "--time", "20m", *sets({"pretrain.log_every": 1})
    fit("run", *flags, code=130)
    clock["now"] += 86_400
    fit("run", *flags)
    rates = [line["lr"] for line in read_lines(tmp_path / "run/pretrain/metrics.jsonl")[1:]]
    assert len(rates) == 20
    assert rates == sorted(rates, reverse=True)
    assert rates[-2:] == pytest.approx([rates[0] / 7, rates[0] / 14], rel=0.04)  # less the report's seconds


@pytest.mark.parametrize("stops", [True, False])
def test_the_closing_trial_comes_out_of_a_budget_in_time(chat_run, chat_file, tmp_path, monkeypatch, stops):
    clock = {"now": 0.0}
    for name in ("monotonic", "process_time"):  # Without the second, a long pass would look like a sleeping laptop.
        monkeypatch.setattr(time, name, lambda: clock["now"])

    def take_time(layer, inputs, output):
        # Each token takes time, in training and in answering. The self-check's model has no second layer.
        clock["now"] += inputs[0].shape[:-1].numel() / 50 * layer.attn.layer

    held_out = write_chats(tmp_path / "held.jsonl", [chat(f"Question {number}?", "Yes.") for number in range(150)])
    flags = "--stage", "sft", "--init", chat_run, "--chat", chat_file, "--val-chat", held_out, "--time", "400s"
    changes = {"sft.eval_tokens": 256, "sft.eval_every": 999, "sft.replay": 0}
    monkeypatch.setattr(Sampling, "choose", lambda *_, **__: NATIVE_FORMAT.stop_id if stops else 99)
    with after_forward(Block, take_time):
        command("fit", "--run-dir", tmp_path / "run", *flags, *tiny(changes))
    rows = read_json(tmp_path / "run/sft/outcome.json")["answers"]["answers"]
    if stops:
        assert 320 < clock["now"] < 400 and 80 <= rows < 150
    else:
        assert clock["now"] == pytest.approx(400, rel=0.05) and 16 <= rows < 80


@pytest.mark.parametrize(
    "changes",
    [{"model.dropout": 0.1, "pretrain.micro_batch_size": 2}, {"sft.lora_rank": 2}, {"precision": "fp16"}],
    ids=str,
)
def test_a_stopped_run_resumes_to_the_same_weights_and_logs(fit, tmp_path, monkeypatch, changes):
    changes |= {f"{stage}.{key}": 3 for stage in ("pretrain", "sft") for key in ("eval_every", "log_every")}
    fit("whole", "--steps", 8, changes=changes)
    stops = [(2, signal.SIGINT), (7, None), (4, signal.SIGTERM)]

    def stop(module):
        if stops and module.global_step == stops[0][0]:
            if (number := stops.pop(0)[1]) is None:
                raise OSError("a crash with no checkpoint")
            os.kill(os.getpid(), number)

    before_step(monkeypatch, stop)
    for code in (130, 2, 143, 0):
        fit("cut", "--steps", 8, changes=changes, code=code)
    for stage in ("pretrain", "sft"):
        whole, cut = tmp_path / "whole" / stage, tmp_path / "cut" / stage
        torch.testing.assert_close(weights(cut / "last.ckpt"), weights(whole / "last.ckpt"), atol=0, rtol=0)
        for log in ("metrics.jsonl", "samples.jsonl"):
            assert without_time_and_memory(cut / log) == without_time_and_memory(whole / log)


def test_a_finished_run_changes_nothing_until_its_budget_grows(chat_run, tmp_path):
    run = shutil.copytree(chat_run, tmp_path / "moved")
    files = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    assert command("fit", "--run-dir", run).err.count("has already finished") == 2
    assert files == {file: file.read_bytes() for file in files}
    assert "resuming from step 20" in command("fit", "--run-dir", run, "--stage", "pretrain", "--steps", 40).err
    assert "SFT is stale" in command("fit", "--run-dir", run, "--stage", "sft", "--steps", 2).err
    assert read_json(run / "sft/summary.json")["steps"] == 2
    assert read_json(run / "sft.old-1/summary.json")["steps"] == 80


def test_other_settings_are_refused_and_restart_deletes_nothing(chat_run, tmp_path, chat_file):
    run = shutil.copytree(chat_run, tmp_path / "run")
    flags = "--run-dir", run, "--steps", 1, *sets({"model.n_layers": 1})
    error = command("fit", *flags, code=2).err
    assert "model.n_layers: 2 -> 1" in error
    assert "--restart" in error
    for stage in ((), ("--stage", "sft")):
        error = command("fit", "--run-dir", run, *stage, "--val-chat", chat_file, code=2).err
        assert "sft.val_sources.val-chats was added" in error
    for init in (tmp_path / "typo.ckpt", run / "pretrain/best.ckpt"):
        command("fit", *flags, "--restart", "--init", init, code=2)
    assert "keeps them" in command("prepare", "--run-dir", run, "--chat", chat_file).err
    assert command("fit", "--run-dir", run).err.count("has already finished") == 2
    command("fit", *flags, "--restart")
    assert "model.blocks.1.norm1.weight" not in weights(run / "sft/last.ckpt")
    assert (tmp_path / "run.old-1/sft/last.ckpt").read_bytes() == (chat_run / "sft/last.ckpt").read_bytes()


def test_each_stage_keeps_its_own_seed_and_starting_point(chat_run, bundle, tmp_path):
    run = shutil.copytree(chat_run, tmp_path / "run")
    changes = sets({"seed": 7, "model.dropout": 0.1, "model.n_layers": 5})
    log = command("fit", "--run-dir", run, "--stage", "sft", "--restart", "--steps", 1, "--init", bundle, *changes).err
    assert "model.n_layers=5 has no effect" in log
    assert command("fit", "--run-dir", run).err.count("has already finished") == 2


def test_a_finished_stage_survives_the_loss_of_its_last_checkpoint(chat_run, tmp_path):
    run = shutil.copytree(chat_run, tmp_path / "run")
    (run / "pretrain/last.ckpt").unlink()
    assert command("fit", "--run-dir", run).err.count("has already finished") == 2
    assert (run / "pretrain/best.ckpt").read_bytes() == (chat_run / "pretrain/best.ckpt").read_bytes()


def test_another_pretraining_of_the_same_length_makes_sft_stale(chat_run, tmp_path):
    run = shutil.copytree(chat_run, tmp_path / "run")
    shutil.rmtree(run / "pretrain")
    assert "SFT is stale" in command("fit", "--run-dir", run, *sets({"pretrain.lr": 0.01, "sft.steps": 1})).err


def test_a_budget_that_has_already_run_out_still_gives_a_step_that_learns(fit, tmp_path):
    assert "single step" in fit("run", "--stage", "pretrain", "--time", "0.001s").err
    summary = read_json(tmp_path / "run/pretrain/summary.json")
    assert summary["val_loss"] < summary["initial_val_loss"]


def test_with_nothing_to_hold_out_the_figures_say_what_they_are(fit, tmp_path):
    one = write_chats(tmp_path / "one.jsonl", [chat("a", "b")] * 9)
    log = fit("run", "--steps", 1, changes={"sft.sources.chats.path": one}).err
    assert "those of the training data" in log
    assert read_json(tmp_path / "run/sft/summary.json")["val_held_out"] is False


def test_a_started_stage_keeps_its_cache_when_the_source_changes(tmp_path):
    folder = write_documents(tmp_path / "text", documents(20))
    flags = "--stage", "pretrain", "--run-dir", tmp_path / "run", "--text", folder, *tiny()
    command("fit", *flags, "--steps", 1)
    shutil.rmtree(tmp_path / "run/data")
    assert "Tokenizing text" in command("fit", *flags, "--steps", 2).err
    (folder / "0.txt").write_text("edited overnight")
    for steps in (2, 3):
        assert "Source text has changed" in command("fit", *flags, "--steps", steps).err
    shutil.rmtree(folder)
    assert "Source text has changed" in command("fit", *flags, "--steps", 4).err
    assert len(list((tmp_path / "run/data/cache").iterdir())) == 1


def test_a_bad_gradient_skips_its_step_and_many_stop_the_run(fit, tmp_path, monkeypatch):
    bad_steps = {2}

    def poison(module):
        if module.global_step in bad_steps:
            poison_gradient(module, math.nan)

    before_step(monkeypatch, poison)
    assert "Skipped steps: 1" in fit("run", "--stage", "pretrain", "--steps", 5).out
    assert all(weight.isfinite().all() for weight in weights(tmp_path / "run/pretrain/last.ckpt").values())
    bad_steps |= set(range(100))
    assert "Training diverged" in fit("run", "--stage", "pretrain", "--steps", 100, code=2).err


def test_a_damaged_checkpoint_is_named(chat_run, tmp_path):
    data = bytearray((chat_run / "sft/best.ckpt").read_bytes())
    data[data.index(weights(chat_run / "sft/best.ckpt")["model.norm_f.weight"].numpy().tobytes())] ^= 1
    (tmp_path / "flipped.ckpt").write_bytes(data)
    (tmp_path / "short.ckpt").write_bytes(data[:1000])
    torch.save({"code": Exception()}, tmp_path / "pickled.ckpt")
    torch.save({"format_version": 99}, tmp_path / "newer.ckpt")
    for name, message in [("flipped", "damaged"), ("short", "damaged"), ("pickled", "damaged"), ("newer", "a newer")]:
        error = command("export", "--model", tmp_path / f"{name}.ckpt", "--out", tmp_path / "out", code=2).err
        assert f"{name}.ckpt" in error
        assert message in error


def test_a_live_run_is_not_entered_twice(fit, tmp_path):
    with locked(tmp_path / "run", "run", wait=False):
        assert "Another command is working" in fit("run", code=2).err
