import re

import numpy as np
import pytest
from helpers import (
    Example,
    chat,
    command,
    documents,
    pack,
    plan_of,
    read_json,
    sets,
    tiny,
    write_chats,
    write_documents,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_in_hub import StandInHub, parquet

from niels_gpt.data.mix import Mixer


def texts_of(plan, examples):
    return [plan.start.tokenizer.decode(examples.cache.ids(number)[1:-1].tolist()) for number in examples.documents]


def three_sources(tmp_path, counts):
    values = {"pretrain.sources.stdlib": "null"}
    for seed, (name, count, weight) in enumerate(zip("abc", counts, (0.7, 0.2, 0.1), strict=True)):
        values[f"pretrain.sources.{name}.path"] = write_documents(tmp_path / name, documents(count, seed, words=60))
        values[f"pretrain.sources.{name}.weight"] = weight
    return ["--run-dir", tmp_path / "run", *tiny(values)]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 30)), min_size=1, max_size=4))
def test_the_mixer_draws_one_at_a_time_by_share_and_within_limits(sources):
    weights, limits = map(list, zip(*sources, strict=True))
    shares = [weight / sum(weights) for weight in weights]
    mixer = Mixer(shares, limits, [0] * len(limits))
    for position in range(sum(limits) + 10):
        counts = np.array(mixer.counts(position))
        assert sorted(mixer.counts(position + 1) - counts) == [0] * (len(sources) - 1) + [1]
        assert position > sum(limits) or (counts <= limits).all()
        if (counts < limits).all():
            assert np.abs(counts - np.array(shares) * position).max() <= 2


def test_the_tokens_drawn_follow_the_weights_and_the_seed(tmp_path):
    flags = [*three_sources(tmp_path, (60, 60, 60)), "--steps", 200]
    plan = plan_of("pretrain", *flags)
    drawn = [example.ids for step in range(200) for example in plan.data.examples_of_step(step)]
    tokenizer = plan.start.tokenizer
    for name, weight in zip("abc", (0.7, 0.2, 0.1), strict=True):
        ring = "".join(f"[BOS]{text}[EOS]" for text in texts_of(plan, plan.data.train[name])) * 2
        assert sum(tokenizer.decode(ids.tolist()) in ring for ids in drawn) / 800 == pytest.approx(weight, abs=0.01)
    first = [plan_of("pretrain", *flags, *sets({"seed": seed})).data.examples_of_step(0)[0].ids for seed in (0, 1)]
    assert [np.array_equal(ids, drawn[0]) for ids in first] == [True, False]


def test_a_small_source_is_repeated_at_most_max_repeats_times(tmp_path):
    flags = ["--stage", "pretrain", *three_sources(tmp_path, (2, 60, 60))]
    assert "Source a is spent after 4 repeats" in command("fit", *flags, "--steps", 40).err
    summary = read_json(tmp_path / "run/pretrain/summary.json")
    mix = summary["mix"]
    assert 3.8 < mix["a"]["repeats"] <= 4
    assert mix["b"]["share"] / mix["c"]["share"] == pytest.approx(2, abs=0.1)
    assert summary["val_sources"].keys() == {"a", "b", "c"}
    assert "All sources are spent" in command("prepare", *flags, "--steps", 5000).err


def test_an_epoch_covers_every_training_token(tmp_path, text_folder):
    examples = plan_of("pretrain", "--run-dir", tmp_path, "--text", text_folder, *tiny()).data.train["text"]
    everything = np.bincount(np.concatenate([examples.cache.ids(number) for number in examples.documents]))
    for epoch in range(2):
        targets = [examples.draw(epoch * len(examples) + number).ids[1:] for number in range(len(examples))]
        surplus = np.bincount(np.concatenate(targets)) - everything
        assert surplus.min() >= 0
        assert surplus.sum() < 32


def test_validation_takes_whole_documents_that_no_source_trains_on(tmp_path):
    texts = documents(80)
    folders = write_documents(tmp_path / "a", texts[:60]), write_documents(tmp_path / "b", texts[20:])
    plan = plan_of("pretrain", "--run-dir", tmp_path, "--text", *folders, *tiny({"pretrain.val_fraction": 0.2}))
    train, val = (
        [text for part in side.values() for text in texts_of(plan, part)] for side in (plan.data.train, plan.data.val)
    )
    assert sorted(train + val) == sorted(texts)
    assert 14 <= len(val) <= 19


def test_given_validation_text_leaves_training_and_is_counted(tmp_path):
    texts = documents(30)
    flags = "--text", write_documents(tmp_path / "a", texts), "--val-text", write_documents(tmp_path / "b", texts[:4])
    plan = plan_of("pretrain", "--run-dir", tmp_path, *flags, *tiny())
    assert sorted(texts_of(plan, plan.data.train["a"])) == sorted(texts[4:])
    assert plan.data.dropped["a"] == {"copies of validation data": 4}


def test_a_file_that_was_cut_is_still_found_whole_in_another_source(tmp_path):
    texts = documents(12, words=400)
    folders = write_documents(tmp_path / "book", texts[:1]), write_documents(tmp_path / "library", texts)
    plan = plan_of("pretrain", "--run-dir", tmp_path, "--text", *folders, *tiny())
    assert plan.data.dropped["library"] == {"duplicates": 1}
    assert set(texts_of(plan, plan.data.train["library"])) < set(texts[1:])


def test_editing_a_spent_source_does_not_move_the_limit_of_a_streamed_one(tmp_path):
    stories, notes = write_documents(tmp_path / "stories", documents(400)), tmp_path / "notes.md"
    flags = "--stage", "pretrain", "--run-dir", tmp_path, "--notes", notes, "--steps", 200
    flags += tuple(tiny({"pretrain.sources.stdlib": "null", "pretrain.sources.tinystories.path": stories}))
    notes.write_text("A note.")
    assert "tinystories was read up to a budget" in command("prepare", *flags).err
    notes.write_text("A note that has grown since. " * 9)
    command("prepare", *flags)
    assert len({read_json(file)["fingerprint"] for file in tmp_path.glob("data/cache/tinystories-*/meta.json")}) == 1


def test_chats_with_the_same_opening_stay_on_one_side(tmp_path, text_folder):
    threads = [chat(f"question {tree}", f"answer {branch}") for tree in range(20) for branch in range(3)]
    flags = "--run-dir", tmp_path, "--text", text_folder, "--chat", write_chats(tmp_path / "talk.jsonl", threads)
    plan = plan_of("sft", *flags, *tiny({"sft.val_fraction": 0.3}))
    train, val = (
        set(re.findall(r"question \d+", "".join(texts_of(plan, side["talk"]))))
        for side in (plan.data.train, plan.data.val)
    )
    assert len(val) > 3
    assert not train & val


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(2, 100), min_size=1, max_size=20))
def test_packing_keeps_every_sequence_whole(lengths):
    examples = [Example(np.arange(size) + 1000 * (at + 1), np.arange(size) % 2 == 1) for at, size in enumerate(lengths)]
    batch = pack(examples, 100)
    real = batch.inputs > 0
    assert sorted(batch.inputs[real].tolist()) == [token for example in examples for token in example.ids[:-1]]
    assert batch.targets[real].equal((batch.inputs + 1).masked_fill(batch.inputs % 2 == 1, -100)[real])
    assert (batch.targets[~real] == -100).all()
    assert batch.inputs.size(1) <= 100
    assert len(batch.inputs) == len(lengths) if batch.positions is None else batch.positions.equal(batch.inputs % 1000)


@pytest.mark.real_data
@pytest.mark.parametrize("batch_size", [4, 32])
def test_batches_of_real_chats_waste_little_on_padding(tmp_path_factory, shared_data, batch_size):
    flags = (
        "--text",
        shared_data / "wikitext/wiki.valid.raw.gz",
        "--chat",
        shared_data / "oasst1",
        shared_data / "chat/alpaca_en_demo.json",
    )
    changes = {
        "tokenizer.vocab_size": 2000,
        "tokenizer.sample_bytes": 200_000,
        "sft.seq_len": 512,
        "sft.batch_size": batch_size,
    }
    data = plan_of("sft", "--run-dir", tmp_path_factory.getbasetemp() / "padding", *flags, *tiny(changes)).data
    batches = [pack(data.examples_of_step(step), 1024) for step in range(50)]
    assert sum(batch.tokens for batch in batches) / sum(batch.inputs.numel() for batch in batches) > 0.9


@pytest.mark.parametrize("budget", [("--steps", 200), ("--time", "1s")])
def test_a_hub_source_is_streamed_only_as_far_as_the_budget_needs(tmp_path, monkeypatch, budget):
    monkeypatch.setattr("niels_gpt.training.speed.measure_tokens_per_second", lambda *args: 50_000.0)
    files = {
        f"data/train-{n:05}-of-00006.parquet": parquet([{"text": text} for text in documents(600, n)]) for n in range(6)
    }
    with StandInHub() as hub:
        hub.publish("someone/web", files)
        for name, value in hub.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        source = {"pretrain.sources.stdlib": "null", "pretrain.sources.web.id": "someone/web", "pretrain.batch_size": 8}
        data = plan_of("pretrain", "--run-dir", tmp_path / "run", *budget, *tiny(source)).data
    assert 0.2 < data.usage(data.planned_draws)["web"]["repeats"] <= 1


@pytest.mark.real_data
def test_the_laptop_preset_trains_on_local_copies_of_its_sources(tmp_path, shared_data):
    copies = {
        "pretrain.sources.fineweb_edu.path": shared_data / "fineweb_edu/fineweb_edu_150_rescored.csv.gz",
        "pretrain.sources.wikitext.path": shared_data / "wikitext/validation.parquet",
        "sft.sources.oasst1.path": shared_data / "oasst1",
        "sft.sources.dolly.path": shared_data / "dolly",
    }
    flags = (
        "--config",
        "laptop",
        "--run-dir",
        tmp_path,
        "--steps",
        25,
        *tiny(copies | {"tokenizer.vocab_size": 1000, "sft.eval_tokens": 1024, "sft.seq_len": 512}),
    )
    assert "No notes were given" in command("prepare", "--stage", "pretrain", *flags).err
    command("fit", *flags, "--notes", shared_data / "notes")
    asked = {"fineweb_edu": 0.7, "wikitext": 0.2, "notes": 0.1, "oasst1": 0.7, "dolly": 0.2, "primer": 0.1}
    mixes = [read_json(tmp_path / stage / "summary.json")["mix"] for stage in ("pretrain", "sft")]
    assert {name: use["share"] for mix in mixes for name, use in mix.items()} == pytest.approx(asked, abs=0.01)
