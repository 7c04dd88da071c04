"""What counts as unseen really is, and no stage is added or relied on behind the user's back."""

import random
import shutil

import pytest
from helpers import ROOT, WORDS, chat, command, read_lines, sets, tiny, write_chats

from niels_gpt import api

rng = random.Random(0)
ROWS = [(" ".join(rng.sample(WORDS, 3)).lower(), rng.choice(["yes", "no"])) for _ in range(100)]
SUMS = [("2+3", "5"), ("2*3", "6")]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def write(tmp_path):
    return lambda name, rows: write_chats(tmp_path / name, [chat(*row) for row in rows])


def fine_tune(*flags):
    return command("fit", "--run-dir", "run", "--stage", "sft", "--steps", 1, *flags)


def held_out_prompts(checkpoint):
    api.evaluate(model=checkpoint, predictions="held-out.jsonl")
    return {row["prompt"] for row in read_lines("held-out.jsonl")}


def test_further_chats_that_repeat_earlier_ones_hold_out_none_that_were_trained_on(chat_run, write):
    fine_tune("--init", chat_run, "--chat", write("first.jsonl", ROWS[:60]), *tiny())
    trained = {prompt for prompt, _ in ROWS[:60]} - held_out_prompts("run/sft/best.ckpt")
    fine_tune("--chat", write("second.jsonl", [row for row in ROWS if row[0] in trained]))
    held_out = held_out_prompts("run/sft/best.ckpt")
    assert len(held_out) >= 6 and held_out.isdisjoint(trained)


def test_further_chats_on_a_stored_run_hold_out_none_that_it_trained_on(tmp_path, write):
    shutil.unpack_archive(ROOT / "tests/stored/runs-of-each-kind.tar.xz", tmp_path, filter="data")
    shutil.move("lora", "run")
    fine_tune("--chat", "chats.jsonl", "--steps", 31)  # This tells the run where its chats are now.
    earlier = held_out_prompts("run/sft/best.ckpt")
    fine_tune("--chat", write("more.jsonl", ROWS[:20]))
    held_out = held_out_prompts("run/sft/best.ckpt") - {prompt for prompt, _ in ROWS}
    assert held_out and held_out <= earlier


def test_near_copies_of_training_chats_are_neither_validated_on_nor_scored_as_unseen(chat_run, write):
    def shouted(rows):
        return [(f"{prompt.upper()} !", answer) for prompt, answer in rows]

    train, val = write("train.jsonl", [*ROWS[:20], SUMS[0]]), write("val.jsonl", [*shouted(ROWS[:4]), SUMS[1]])
    assert (
        "copies of validation data: 4" in fine_tune("--init", chat_run, "--chat", train, "--val-chat", val, *tiny()).err
    )
    scores = api.evaluate(model="run/sft/best.ckpt", chat=write("test.jsonl", [*shouted(ROWS[:10]), SUMS[1]]))
    assert (scores["chat"]["answers"], scores["chat_trained_on"]["answers"]) == (5, 6)


def test_chats_whose_prompts_grpo_trained_on_are_not_scored_as_unseen(chat_run, write):
    first = write("first.jsonl", ROWS[:40])
    fine_tune("--init", chat_run, "--chat", first, *tiny())
    held_out = held_out_prompts("run/sft/best.ckpt")
    rewarded = [row for row in ROWS if row[0] in held_out][:2] + ROWS[40:50]
    prompts = {"prompts": write("prompts.jsonl", rewarded), "val_prompts": write("val.jsonl", ROWS[50:55])}
    small = {"grpo.batch_size": 1, "grpo.num_generations": 2, "grpo.max_new_tokens": 2}
    api.fit(stage="grpo", run_dir="run", reward="exact_match", steps=1, overrides=small, **prompts)

    asked = write("test.jsonl", [(prompt.upper(), "another answer") for prompt, _ in ROWS[40:60]])
    api.evaluate(model="run/grpo/last.ckpt", chat=[asked, first], predictions="said.jsonl")
    unseen = {row["prompt"].lower() for row in read_lines("said.jsonl") if not row["trained_on"]}
    assert unseen == (held_out | {prompt for prompt, _ in ROWS[50:60]}) - {prompt for prompt, _ in rewarded}
    assert "GRPO trained on the prompts of 2 held-out chats" in command("evaluate", "--model", "run/grpo/last.ckpt").err


def test_a_finished_stage_does_not_hide_an_unfinished_start(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/format-1-unfinished.zip", tmp_path)
    sources = "--text", "text", "--chat", "chats.jsonl"
    fine_tune(*sources, "--steps", 4)
    assert "pretrain, which is unfinished" in command("export", "--run-dir", "run", code=2).err
    command("fit", "--run-dir", "run")
    command("evaluate", "--model", "run", "--limit", 1)


def test_a_starting_model_with_chats_is_not_pretrained_on_the_demos_text(chat_run, chat_file):
    said = command("prepare", "--run-dir", "run", "--init", chat_run, "--chat", chat_file, *sets({"device": "cpu"}))
    assert "stdlib" not in said.out + said.err


def test_a_starting_model_with_pairs_is_trained_on_none_of_the_demos_data(chat_run, tmp_path):
    rows = "".join(f"Is it {number}?,Yes,No\n" for number in range(20))
    (tmp_path / "pairs.csv").write_text(f"prompt,chosen,rejected\n{rows}")
    command("fit", "--run-dir", "run", "--init", chat_run, "--preferences", "pairs.csv", "--steps", 1)
    assert [folder.parent.name for folder in tmp_path.glob("run/*/last.ckpt")] == ["dpo"]


def test_only_naming_the_prompt_says_that_the_pictures_are_not_needed(chat_run, tmp_path):
    (tmp_path / "a.csv").write_text("question,image,verdict\nWhat is this?,a.png,A cat\nAnd this?,b.png,A dog\n")
    flags = "prepare", "--run-dir", "run", "--stage", "sft", "--init", chat_run, "--chat", "a.csv", *tiny()
    assert "has pictures" in command(*flags, code=2).err
    assert "has pictures" in command(*flags, "--answer-column", "verdict", code=2).err
    command(*flags, "--prompt-column", "question", "--answer-column", "verdict")
