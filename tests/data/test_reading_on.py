"""A larger budget on a source that was read only in part."""

import json
import shutil

import pytest
import torch
from helpers import (
    Settings,
    TextTokenizer,
    chat,
    command,
    documents,
    read_json,
    tiny,
    weights,
    write_chats,
    write_documents,
)
from stand_in_hub import StandInHub, parquet

from niels_gpt.data.preparation import Preparation
from niels_gpt.data.stage_data import StageData

LARGE_STEPS = {"pretrain.batch_size": 16, "pretrain.seq_len": 256, "tokenizer.sample_bytes": 20_000}


@pytest.fixture(scope="module")
def stories(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("inputs") / "stories", documents(1500))


@pytest.fixture
def drawn(monkeypatch):
    """The sequences of each step, as training asked for them."""
    steps, examples_of_step = {}, StageData.examples_of_step

    def watched(self, step, *args):
        steps[step] = [tuple(example.ids.tolist()) for example in examples_of_step(self, step)]
        return examples_of_step(self, step, *args)

    monkeypatch.setattr(StageData, "examples_of_step", watched)
    return steps


def fit(run, stories, *args, changes=None):
    source = {"pretrain.sources.stdlib": "null", "pretrain.sources.tinystories.path": stories, "model.n_layers": 1}
    return command("fit", "--stage", "pretrain", "--run-dir", run, *args, *tiny(source | LARGE_STEPS | (changes or {})))


def row(run):
    return read_json(run / "pretrain/resolved_settings.json")["record"]["data"]["tinystories"]


def test_each_larger_budget_trains_on_new_text_and_validates_on_the_same(tmp_path, stories, drawn):
    rows, scores = [], []
    for steps in (2, 30, 60):
        fit(tmp_path, stories, "--steps", steps)
        rows.append(row(tmp_path))
        scores.append(json.loads(command("evaluate", "--model", tmp_path, "--json").out)["text"]["tokens"])
    assert rows[0]["documents"] < rows[1]["documents"] < rows[2]["documents"] < 1400
    assert len({(one["held_out"], tokens) for one, tokens in zip(rows, scores, strict=True)}) == 1
    # A repeat would shift its windows, so look for each window's middle in all the others.
    texts = ["".join(map(chr, ids)) for step in range(60) for ids in drawn[step]]
    everything = "\0".join(texts)
    assert sum(everything.count(text[100:140]) > 1 for text in texts) <= 3  # each part's ring closes on its start
    assert read_json(tmp_path / "pretrain/summary.json")["mix"]["tinystories"]["repeats"] <= 1


def test_a_stage_that_has_read_on_resumes_exactly_even_without_its_caches(tmp_path, stories, text_folder, drawn):
    changes = {"pretrain.sources.own.path": text_folder, "pretrain.sources.own.weight": 0.2, "pretrain.max_repeats": 1}
    one, other = tmp_path / "one", tmp_path / "other"
    fit(one, stories, "--steps", 2, changes=changes)
    assert "Read on in source tinystories" in fit(one, stories, "--steps", 24, changes=changes).err
    shutil.copytree(one, other, ignore=shutil.ignore_patterns("cache"))
    for run in (one, other):
        fit(run, stories, "--steps", 26, changes=changes)
    torch.testing.assert_close(*(weights(run / "pretrain/last.ckpt") for run in (one, other)), atol=0, rtol=0)
    assert read_json(one / "pretrain/summary.json")["mix"]["own"]["repeats"] <= 1


def test_a_budget_in_time_reads_on_too(tmp_path, stories):
    fit(tmp_path, stories, "--steps", 2)
    before = row(tmp_path)["documents"]
    assert "Read on" in command("fit", "--stage", "pretrain", "--run-dir", tmp_path, "--time", "1h", "--steps", 20).err
    assert row(tmp_path)["documents"] > before


def test_a_limit_that_the_user_set_stays(tmp_path, stories):
    for steps in (2, 12):
        log = fit(tmp_path, stories, "--steps", steps, changes={"pretrain.sources.tinystories.max_tokens": 5000}).err
    assert "Read on" not in log


def test_an_unfinished_stage_ends_its_first_part_before_the_new_chats(tmp_path, chat_run):
    threads = [chat(f"question {number % 900}", f"answer {number} " + "so " * 20) for number in range(4000)]
    source = {"smoltalk": {"path": str(write_chats(tmp_path / "talk.jsonl", threads))}}
    tokenizer = TextTokenizer.load(chat_run / "data/tokenizer")

    def preparation(steps):
        values = {"tokenizer": {"vocab_size": 265}, "sft": {"sources": source, "steps": steps, "batch_size": 4}}
        return Preparation("sft", Settings.model_validate(values), tmp_path, 128, None)

    def taken(data, steps):
        return [tokenizer.decode(one.ids.tolist()) for step in steps for one in data.examples_of_step(step)]

    first, _ = preparation(20).fresh(tokenizer)
    assert preparation(20).resumed(tokenizer, first.record(), 10).record() == first.record()
    later = preparation(600).resumed(tokenizer, first.record(), 10)
    texts = taken(first, range(10)) + taken(later, range(10, 600))
    assert len(set(texts)) == 2400 > len(first.train["smoltalk"])
    assert taken(preparation(600).resumed(tokenizer, later.record(), 300), range(300, 600)) == texts[1200:]
    held_out = [tokenizer.decode(one.ids.tolist()) for one in later.val["smoltalk"].for_scoring(None)]
    assert not {text.split("<|assistant|>")[0] for text in texts} & {
        text.split("<|assistant|>")[0] for text in held_out
    }


def test_a_hub_source_is_read_on(tmp_path, monkeypatch):
    files = {f"data/train-{n}.parquet": parquet([{"text": text} for text in documents(200, n)]) for n in range(4)}
    changes = {"pretrain.sources.tinystories.path": "null", "pretrain.sources.tinystories.id": "someone/web"}
    with StandInHub() as hub:
        hub.publish("someone/web", files)
        for name, value in hub.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        for steps in (2, 25):
            fit(tmp_path / "run", None, "--steps", steps, changes=changes)
    assert read_json(tmp_path / "run/pretrain/summary.json")["mix"]["tinystories"]["repeats"] <= 1


def test_a_larger_budget_reads_far_enough_in_long_documents(tmp_path):
    """The first book alone is several times as long as the first budget needs."""
    books = write_documents(tmp_path / "books", documents(6, words=22_000))
    for steps in (1, 44):
        fit(tmp_path / "run", books, "--steps", steps, changes={"tokenizer.vocab_size": 300})
    assert read_json(tmp_path / "run/pretrain/summary.json")["mix"]["tinystories"]["repeats"] <= 1


def test_a_new_stage_reads_on_if_its_first_part_falls_short(tmp_path):
    """Nearly all of what the budget first reads are copies, which are dropped."""
    rows = [json.dumps({"text": text}) + "\n" for text in documents(20) * 15 + documents(200, seed=1)]
    (tmp_path / "rows.jsonl").write_text("".join(rows))
    fit(tmp_path / "run", tmp_path / "rows.jsonl", "--steps", 8)
    assert read_json(tmp_path / "run/pretrain/summary.json")["mix"]["tinystories"]["repeats"] <= 1
