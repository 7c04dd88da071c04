"""`fit --config auto`. The machine's speed is a stand-in wherever the plan must be known."""

import json
import math
import re
import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import yaml
from helpers import (
    Settings,
    before_step,
    chats,
    command,
    documents,
    read_json,
    weights,
    with_measured_speed,
    write_chats,
    write_documents,
)

from niels_gpt.autotune import pretrain
from niels_gpt.autotune.planner import Planner
from niels_gpt.autotune.pretrain_rule import Machine, Rule, Size
from niels_gpt.common.clock import clock
from niels_gpt.config.settings import PretrainSettings
from niels_gpt.training.execution import rows_within
from niels_gpt.training.measure import meta_model, peak_bytes, random_ids, usual_micro_batch_size

CPU = ["--set", "device=cpu", "--set", "precision=fp32"]
MACHINES = [
    Machine("Mac", "mps", 1.5e12, 11 * 2**30),
    Machine("T4", "cuda", 2.3e13, 15 * 2**30),
    Machine("RTX 4090", "cuda", 5.8e13, 24 * 2**30),
    Machine("8 H100s", "cuda", 3.5e14, 80 * 2**30, devices=8),
]


def size_of(settings):
    return Size(settings.model.d_model // 64)


@pytest.fixture
def speed(monkeypatch):
    def set_speed(flops):
        with_measured_speed(monkeypatch, lambda settings: flops / size_of(settings).flops_per_token())
        monkeypatch.setattr(pretrain, "device_memory", lambda device: 80 * 2**30)

    set_speed(7e10)
    return set_speed


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("text"), documents(12))


def dry_run(run, *args):
    out = command("fit", "--config", "auto", "--run-dir", run, "--stage", "pretrain", "--dry-run", *CPU, *args).out
    return Settings.model_validate(yaml.safe_load(out)), out


def test_a_dry_run_measures_the_machine_prints_the_plan_and_writes_nothing(tmp_path):
    settings, out = dry_run(tmp_path / "run", "--time", "1m")
    assert "GFLOP/s" in out
    assert f"Depth {settings.model.d_model // 64}" in out
    assert not (tmp_path / "run").exists()


def test_more_time_buys_a_larger_model_and_batch_and_ends_near_published_sizes(tmp_path, speed):
    plans = [dry_run(tmp_path / "run", "--time", time) for time in ("2m", "1h", "8h", "30d")]
    depths, batches = ([settings.model.n_layers for settings, _ in plans], [s.pretrain.batch_size for s, _ in plans])
    assert depths == sorted(set(depths))
    assert batches == sorted(set(batches))
    assert ["extrapolated" in out for _, out in plans[::3]] == [False, True]
    speed(4e19 / 3600)  # nanochat trains a depth of 20 with this many operations
    settings, _ = dry_run(tmp_path / "run", "--time", "1h")
    assert 19 <= settings.model.n_layers <= 24
    assert not settings.pretrain.sampled_softmax


@pytest.mark.parametrize("machine", MACHINES[1:], ids=lambda machine: machine.name)
def test_a_gpu_gets_shapes_that_suit_its_kernels_and_micro_batches_that_fill_it(machine):
    size = Rule(machine, PretrainSettings(time=3 * 3600), {}).plan().size
    assert (size.config.head_dim, size.config.d_ff % 128) == (128, 0)
    assert micro_batch_size(size, machine.memory_bytes) * size.context >= 16_384


def micro_batch_size(size, memory):
    usual = usual_micro_batch_size("cuda", size.context, size.config)
    return rows_within(memory, meta_model(size.config), "cuda", "bf16", usual, size.context, False)


def test_the_plan_for_a_night_on_a_small_card_fits_it():
    card = replace(MACHINES[1], flops=3e13, memory_bytes=12 * 2**30)
    plan = Rule(card, PretrainSettings(time=8 * 3600), {}).plan()
    rows = plan.values.get("pretrain.micro_batch_size") or micro_batch_size(plan.size, card.memory_bytes)
    assert (
        0 < peak_bytes(meta_model(plan.size.config), "cuda", "bf16", rows, plan.size.context, False) < card.memory_bytes
    )
    assert rows >= 4


def test_a_hub_data_set_of_known_size_is_not_endless(tmp_path, speed):
    speed(3e15)
    assert "There is little text (46B bytes)" in dry_run(tmp_path / "run", "--time", "7d")[1]
    larger = "--set", "pretrain.sources.fineweb_edu.config=sample-350BT"
    assert "little text" not in dry_run(tmp_path / "run", "--time", "7d", *larger)[1]


def test_the_step_that_is_timed_is_the_planned_one_and_compiled_if_the_run_will_be(tmp_path, monkeypatch):
    timed = []

    def time_step(config, options, precision, seconds, compiled, ranks):
        timed.append((config.d_model, options.sampled_softmax, compiled))
        return SimpleNamespace(tokens_per_second=5e11 / Size(config.d_model // 64).flops_per_token())

    monkeypatch.setattr(pretrain, "time_step", time_step)
    monkeypatch.setattr("niels_gpt.training.speed.find_device", lambda name: torch.device("cuda"))
    for time, compiled in (("1h", True), ("2m", False)):
        settings, _ = dry_run(tmp_path / "run", "--time", time)
        assert timed[-1] == (settings.model.d_model, settings.pretrain.sampled_softmax, compiled)


def test_the_estimate_of_tokens_comes_from_timing_the_batch_size_that_is_planned(tmp_path, monkeypatch):
    def tokens_per_second(settings):
        tokens = settings.pretrain.batch_size * 512
        return tokens / (tokens / 100_000 + 0.02)  # the optimizer's step takes as long for any batch

    with_measured_speed(monkeypatch, tokens_per_second)
    settings, out = dry_run(tmp_path / "run", "--time", "90s")
    estimate = float(re.search(r"about ([\d.]+)M tokens in", out)[1]) * 1e6
    assert estimate == pytest.approx(tokens_per_second(settings) * 84, rel=0.1)


@pytest.mark.parametrize(
    ("vocabulary", "windows", "in_real_text"),
    [(32_000, 8, 1369), (32_000, 32, 3812), (16_000, 16, 2235), (8586, 8, 1076)],  # books, and last WikiText-2
)
def test_the_timed_step_has_as_many_different_tokens_as_a_real_one(vocabulary, windows, in_real_text):
    assert len(set(random_ids(vocabulary, windows, 512).flat)) == pytest.approx(in_real_text, rel=0.12)


def test_the_speed_counts_the_window_that_is_trained_and_not_a_longer_context(monkeypatch):
    monkeypatch.setattr(
        pretrain, "time_step", lambda _, options, *rest: SimpleNamespace(tokens_per_second=options.seq_len)
    )
    values = {"device": "cpu", "model": {"max_seq_len": 8192}, "pretrain": {"batch_size": 1}}
    assert pretrain.measure_step(Settings.model_validate(values)) == 2048


def test_the_plan_is_for_the_time_that_preparing_has_left_and_a_stage_without_any_says_so(
    tmp_path, text, speed, monkeypatch
):
    ahead, now, prepare_later = [0], clock.now, Planner._prepare_later_stages
    monkeypatch.setattr(clock, "now", lambda: now() + ahead[0])
    monkeypatch.setattr(Planner, "_prepare_later_stages", lambda *args: ahead.insert(0, 600) or prepare_later(*args))
    args = ["--run-dir", tmp_path / "run", "--stage", "pretrain"]
    err = command("fit", *args, "--config", "auto", "--text", text, "--time", "10m", *CPU).err
    assert "tokens in 0s" in err
    assert "for 10m00s (10m0" in err
    assert "WARNING: pretraining barely trained. It has taken 0s to reach step 1," in err
    spent = read_json(tmp_path / "run/pretrain/summary.json")["seconds"]
    err = command("fit", *args, "--time", f"{spent + 0.02:.2f}s").err
    assert "did not train on" in err
    advice = shlex.split(re.search(r"niels-gpt fit (--run-dir .*--time \w+)", err)[1])
    assert "WARNING" not in command("fit", *advice).err
    assert read_json(tmp_path / "run/pretrain/summary.json")["steps"] > 10


def test_the_plan_suits_what_the_user_has_set(tmp_path, speed):
    given = ["--set", "model.d_model=256", "--set", "model.tie_embeddings=true", "--set", "pretrain.seq_len=100"]
    settings, out = dry_run(tmp_path / "run", "--time", "2m", *given)
    assert (settings.model.d_model, settings.model.n_heads, settings.model.n_layers) == (256, 4, 4)
    assert (settings.pretrain.start_from_counts, settings.pretrain.short_context) == (False, None)
    assert "As you set them: model.d_model=256" in out


def test_only_a_run_that_is_not_hurried_counts_more_and_shares_its_updates(tmp_path, speed):
    def counting(time, *given):
        options = dry_run(tmp_path / "run", "--time", time, *given)[0].pretrain
        return options.counted_tokens, options.shared_updates

    assert [counting("1m"), counting("5m")] == [(2**24, None), (2**26, 128)]
    assert counting("5m", "--set=pretrain.start_from_counts=false")[1] is None


def test_an_hour_on_a_gpu_keeps_the_speed_ups_that_last_and_a_day_has_none():
    def speedups(seconds):
        values = Rule(replace(MACHINES[1], flops=5e13), PretrainSettings(time=seconds), {}).plan().values
        keys = "start_from_counts", "shared_updates", "sampled_softmax", "short_context"
        return values["model.n_layers"], *(values[f"pretrain.{key}"] for key in keys)

    assert speedups(300) == (6, True, 128, 2048, None)
    assert speedups(3600) == (8, True, 128, 2048, None)
    assert speedups(8 * 3600) == (12, False, None, 2048, None)
    assert speedups(24 * 3600) == (16, False, None, None, None)


def test_a_smaller_vocabulary_is_trained_on_the_same_sample_so_that_the_size_which_fitted_still_does():
    rules = (Rule(MACHINES[0], PretrainSettings(time=120), given) for given in ({}, {"tokenizer.vocab_size": 25_133}))
    assert [rule.plan().values["tokenizer.sample_bytes"] for rule in rules] == [8_000_000] * 2


def test_the_rate_suits_the_optimizer_and_the_start(tmp_path, speed):
    def rate(*given):
        return dry_run(tmp_path / "run", "--time", "1m", *(f"--set={each}" for each in given))[0].pretrain.lr

    assert rate() > rate("pretrain.start_from_counts=false") == rate("model.tie_embeddings=true") == 0.02
    assert 0.003 < rate("pretrain.optimizer=adamw") < 0.005
    assert "at a learning rate of 0.007" in dry_run(tmp_path / "run", "--time", "1m", "--set=pretrain.lr=0.007")[1]


@pytest.mark.parametrize(
    ("passes", "table_decay", "dropout"), [(0.5, False, False), (2, True, False), (6, True, True), (15, True, True)]
)
def test_the_more_often_the_text_is_read_the_more_the_plan_does_against_overfitting(passes, table_decay, dropout):
    rule = Rule(MACHINES[0], PretrainSettings(time=3600), {})
    endless = rule.plan()
    plan = replace(rule, text_bytes=endless.tokens * 3.8 / passes).plan()
    assert plan.tokens == endless.tokens  # all of the time is used
    assert ("pretrain.table_decay_steps" in plan.values, plan.values["model.dropout"] > 0) == (table_decay, dropout)
    assert (plan.values["pretrain.weight_decay"] > endless.values["pretrain.weight_decay"]) == table_decay
    assert plan.values["pretrain.max_epochs"] == (16 if dropout else 4)


@pytest.mark.parametrize(("given", "spent"), [({}, True), ({"pretrain.max_epochs": 2}, False)])
def test_more_time_is_called_useless_only_after_many_passes(given, spent):
    reasons = " ".join(Rule(MACHINES[0], PretrainSettings(time=3600), given, text_bytes=1e6).plan().reasons)
    assert "whatever time is left" in reasons
    assert ("More time would hardly" in reasons) == spent


def test_sft_samples_its_softmax_only_if_pretraining_does(tmp_path, speed):
    plans = (dry_run(tmp_path, "--time", "5m", *given)[0] for given in ((), ["--set=pretrain.sampled_softmax=null"]))
    assert [settings.sft.sampled_softmax for settings in plans] == [2048, None]


def test_a_new_plan_keeps_nothing_of_the_one_before(tmp_path, text, speed):
    args = "--config", "auto", "--stage", "pretrain", "--text", text, *CPU
    command("prepare", *args, "--run-dir", tmp_path / "run", "--steps", 5000)
    assert dry_run(tmp_path / "run")[0].pretrain.table_decay_steps
    again, fresh = (dry_run(tmp_path / run, "--text", text, "--restart", "--steps", 1)[0] for run in ("run", "new"))
    assert again.pretrain.table_decay_steps is None
    assert (again.pretrain, again.sft, again.model) == (fresh.pretrain, fresh.sft, fresh.model)


def test_steps_count_at_the_given_batch_size(tmp_path, speed):
    given = "--set=pretrain.batch_size=256", "--set=pretrain.seq_len=512"
    assert "about 130M tokens" in dry_run(tmp_path / "run", "--steps", 1000, *given)[1]


def test_little_text_ends_early_and_every_later_command_keeps_the_plan(tmp_path, text, speed):
    run, chat_file = tmp_path / "run", write_chats(tmp_path / "chats.jsonl", chats(12))
    args = ["--config", "auto", "--run-dir", run, "--text", text, "--chat", chat_file, "--time", "8h", *CPU]
    command("prepare", *args, "--set", "pretrain.batch_size=2")
    speed(1e15)
    err = command("fit", *args).err
    assert "There is little text" in err
    assert err.index("The plan:") < err.index("pretrain step")
    summary, settings = (read_json(run / "pretrain" / name) for name in ("summary.json", "resolved_settings.json"))
    assert 16 <= summary["epochs"] < 16.2
    assert "More time would hardly make a better model" in err
    assert "All sources are spent" not in err.partition("sft ")[0]
    assert (settings["model"]["dropout"], settings["record"]["recipe"]["table_decay_steps"]) == (0.1, 40)
    assert (settings["model"]["d_model"], settings["pretrain"]["batch_size"]) == (64, 2)
    assert command("fit", *args).err.count("already finished") == 2
    plans = err, command("fit", *args, "--dry-run").out, command("fit", *args, "--restart", "--dry-run").out
    trained, kept, anew = (int(re.search(r"([\d,]+) GFLOP/s", plan)[1].replace(",", "")) for plan in plans)
    assert trained == kept <= 70 < anew
    further = ["--run-dir", run, "--stage", "pretrain"]
    assert "A larger pretrain.max_epochs trains on" in command("fit", *further, "--time", "16h").err
    command("fit", *further, "--set", "pretrain.max_epochs=17")
    assert 17 <= read_json(run / "pretrain/summary.json")["epochs"] < 17.2
    assert dry_run(run, "--restart")[0].pretrain.max_epochs == 17

    other = yaml.safe_load(command("fit", "--run-dir", run, "--config", "laptop", "--restart", "--dry-run").out)
    assert other["model"]["d_model"] == 384
    assert not other["pretrain"].keys() & {"start_from_counts", "lr"}
    assert other["pretrain"]["max_epochs"] == 17  # the user's own


def test_a_run_that_outgrows_its_model_says_what_a_new_plan_would_be(tmp_path, text, speed, monkeypatch):
    args = "--config", "auto", "--stage", "pretrain", "--run-dir", tmp_path / "run", "--text", text, *CPU
    command("fit", *args, "--steps", 2, "--set", "pretrain.max_epochs=null")
    before_step(monkeypatch, lambda module: setattr(module.trainer, "should_stop", True))
    assert "A new plan" not in command("fit", *args, "--steps", 4).err
    err = command("fit", *args, "--time", "8h").err
    assert re.search(r"keeps its 2 layers of width 64.* A new plan would take \d+ of.*\n.* --restart --time 480m", err)


def test_a_run_that_ends_before_its_first_checkpoint_keeps_its_plan(tmp_path, text, speed, monkeypatch):
    def die(module):
        raise KeyboardInterrupt

    stage, whole, broken = ("--stage", "pretrain"), tmp_path / "whole", tmp_path / "broken"
    args = ["--config", "auto", *stage, "--text", text, "--steps", 4, "--set", "pretrain.seq_len=100", *CPU]
    command("fit", "--run-dir", whole, *args)
    with monkeypatch.context() as patch:
        before_step(patch, die)
        command("fit", "--run-dir", broken, *args, code=130)
    speed(1e6)
    command("fit", "--run-dir", broken, *stage)
    assert read_json(broken / "run.json")["settings"] == read_json(whole / "run.json")["settings"]
    torch.testing.assert_close(*(weights(run / "pretrain/last.ckpt") for run in (whole, broken)), atol=0, rtol=0)


@pytest.mark.parametrize(
    "record",
    [None, {"given": "lr"}, {"chosen": {"a": math.nan}}, {"flops": {"cpu": 1e-300}}, {"flops": {"cpu": 1e308}}],
)
def test_a_damaged_plan_is_named_with_its_cure(tmp_path, record):
    stored = {"format_version": 1, "config": {"name": "auto", "values": {}}, "settings": {"auto": True}, "auto": record}
    (tmp_path / "run.json").write_text(json.dumps(stored))
    assert "run.json is damaged\nWithout that file" in command("fit", "--run-dir", tmp_path, "--dry-run", code=2).err


def test_text_that_repeats_itself_gets_the_vocabulary_that_it_allows(tmp_path, speed):
    text = write_documents(tmp_path / "text", [f"{number} " + "the same words again " * 500 for number in range(20)])
    args = ["--config", "auto", "--run-dir", tmp_path / "run", "--stage", "pretrain", "--text", text, *CPU]
    assert "allows a vocabulary of only" in command("prepare", *args).err
    assert (
        "too small for a vocabulary"
        in command("prepare", *args, "--restart", "--set", "tokenizer.vocab_size=900", code=2).err
    )
