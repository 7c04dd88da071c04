"""How much is held out, and that a stage keeps its split."""

import json
import shutil

import pytest
from helpers import (
    ROOT,
    Settings,
    SourceSettings,
    chat,
    chats,
    command,
    documents,
    read_json,
    read_lines,
    tiny,
    write_chats,
    write_documents,
)

from niels_gpt.data.stage_caches import Reader

BOOKS, ABOUT = documents(10, words=4500), "My ten books.\n"


def pretrain(run, *args, changes=None):
    settings = tiny({"tokenizer.sample_bytes": 20_000, "pretrain.eval_tokens": "null"} | (changes or {}))
    command("fit", "--stage", "pretrain", "--run-dir", run, "--steps", 1, *args, *settings)
    return read_json(run / "pretrain/summary.json")


def scored(run, kind="text"):
    return json.loads(command("evaluate", "--model", run, "--json").out)[kind]


@pytest.mark.parametrize(
    ("texts", "apart", "least", "most"),
    [
        ([*BOOKS, ABOUT], False, 0.018, 0.03),
        ([*BOOKS, ABOUT], True, 0.018, 0.045),
        (["".join(BOOKS)], False, 0.018, 0.031),
        (BOOKS[:1], False, 0.09, 0.14),
        ([*BOOKS, *documents(12, seed=1)], False, 0.018, 0.03),
    ],
    ids=["ten books and a line", "as separate paths", "one book", "one short book", "books and notes"],
)
def test_about_two_percent_is_held_out_and_enough_to_measure(tmp_path, texts, apart, least, most):
    folder = write_documents(tmp_path / "text", texts)
    pretrain(tmp_path / "run", "--text", *(folder.iterdir() if apart else [folder]))
    rows = read_json(tmp_path / "run/pretrain/resolved_settings.json")["record"]["data"].values()
    tokens = scored(tmp_path / "run")["tokens"]
    assert least < tokens / sum(row["tokens"] for row in rows) < most
    assert tokens > 1000


def test_a_few_tokens_do_not_count_by_their_sources_weight(tmp_path, text_folder):
    tiny_source = write_documents(tmp_path / "few", ["你好", "再见"])
    summary = pretrain(tmp_path / "run", "--text", text_folder, tiny_source, changes={"pretrain.sources.few.weight": 1})
    large, few = (summary["val_sources"][name]["val_loss"] for name in ("text", "few"))
    assert abs(summary["val_loss"] - large) < abs(few - large) / 50


@pytest.mark.parametrize(
    "conversations",
    [chats(60), [chat("Bye", "Bye"), *(chat("Hi", "Hello", f"Say {n}", str(n)) for n in range(59))]],
    ids=["distinct", "opening alike"],
)
def test_sixty_chats_spare_six(tmp_path, chat_run, conversations):
    flags = "--init", chat_run, "--chat", write_chats(tmp_path / "mine.jsonl", conversations), "--steps", 1
    command("fit", "--stage", "sft", "--run-dir", tmp_path / "run", *flags, *tiny())
    assert read_json(tmp_path / "run/sft/resolved_settings.json")["record"]["data"]["mine"]["held_out"] == 6


def test_the_rows_of_a_long_chat_stay_on_one_side(tmp_path, chat_run):
    long = [chat("Hi", f"{n} " + "z" * 80, f"More {n}", "y" * 80) for n in range(30)]
    flags = "--init", chat_run, "--chat", write_chats(tmp_path / "mine.jsonl", long)
    command("fit", "--stage", "sft", "--run-dir", tmp_path / "run", *flags, "--steps", 1, *tiny())
    found = json.loads(command("evaluate", "--model", tmp_path / "run", *flags[2:], "--json").out)
    assert (found["chat"]["answers"], found["chat_trained_on"]["answers"]) == (3, 27)
    assert found["chat"]["tokens"] == scored(tmp_path / "run", "chat")["tokens"]


def test_the_demo_keeps_its_dialogues(tmp_path, chat_run):
    command("fit", "--stage", "sft", "--run-dir", tmp_path, "--init", chat_run, "--steps", 1, *tiny())
    row = read_json(tmp_path / "sft/resolved_settings.json")["record"]["data"]["primer"]
    assert row["held_out"] < row["documents"] * 0.03


def test_a_stage_of_format_1_keeps_its_split_in_evaluate_and_in_a_rebuilt_cache(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/format-1-unfinished.zip", tmp_path)
    run, unbroken = tmp_path / "run", read_lines(tmp_path / "unbroken-metrics.jsonl")
    assert scored(run / "pretrain/best.ckpt")["tokens"] < 15  # the one short note
    tokenizer = (run / "data/tokenizer/tokenizer.json").read_bytes()
    flags = "--stage", "pretrain", "--run-dir", run, "--text", tmp_path / "text"
    command("prepare", *flags)
    assert (run / "data/tokenizer/tokenizer.json").read_bytes() == tokenizer
    shutil.rmtree(run / "data")
    command("fit", *flags)
    assert read_json(run / "pretrain/summary.json")["val_loss"] == pytest.approx(unbroken[-1]["val_loss"], abs=1e-4)
    assert scored(run)["tokens"] < 15


def test_a_book_that_format_1_cut_is_cut_so_again(tmp_path):
    (tmp_path / "book.txt").write_text("".join(f"Line {n} of {n * n}.\n" for n in range(900)))
    reader, book = Reader("pretrain", Settings(), tmp_path), SourceSettings(path=[str(tmp_path / "book.txt")])
    assert reader.is_unchanged("book", book, "b0fb8ed60bb12b3654cd8c32383ddf64a75fcd2073f2173e205c93496aee161f")
    assert not reader.is_unchanged("book", book, "0" * 64)
