"""`niels-gpt generate`, and the samples of training, which are drawn alike."""

import io
import shlex

import pytest
from conftest import IDENTITY
from helpers import command, read_lines, tiny

from niels_gpt import api


def test_a_chat_model_answers(chat_run):
    def said(*args):
        return command("generate", "--model", chat_run, "--greedy", *args)

    assert said("Who are you?").out == IDENTITY + "\n"
    assert said("Who are you?", "--stop", " language").out == "I am a small\n"
    assert "Cut off after 2 tokens" in said("Who are you?", "--max-new-tokens", 2).err
    model, short = api.load(chat_run), ("--max-new-tokens", 9)
    assert said("Who", "--complete", *short).out == model.complete("Who", cap=9) + "\n"
    messages = [{"role": "system", "content": "Rhyme."}, {"role": "user", "content": "Why?"}]
    assert said("Why?", "--system", "Rhyme.", *short).out == model.generate(messages, cap=9) + "\n"


def test_a_pretrained_model_continues_the_text_and_samples_unless_told_not_to(chat_run):
    def said(*args, code=0):
        return command("generate", "--model", chat_run / "pretrain", "--max-new-tokens", 20, "Once", *args, code=code)

    assert said("--seed", 1).out == said("--seed", 1).out != said("--seed", 2).out
    greedy = api.load(chat_run / "pretrain").complete("Once", cap=20) + "\n"
    assert said("--greedy").out == said("--temperature", 0).out == greedy != said("--seed", 1).out
    assert "Leave out --system" in said("--system", "Rhyme.", code=2).err


def test_a_model_that_learned_a_table_gets_no_penalty(chat_run, tmp_path):
    table, run = tmp_path / "table.csv", tmp_path / "run"
    table.write_text("ticket,reply\n" + "".join(f"Say {number},a a a a a a {number}\n" for number in range(20)))
    columns = "--prompt-column", "ticket", "--answer-column", "reply"
    command("fit", "--stage=sft", "--init", chat_run, "--chat", table, *columns, "--run-dir", run, "--steps=3", *tiny())
    model = api.load(run)

    def said(seed):
        return command("generate", "--model", run, "Say 1", "--seed", seed, "--max-new-tokens", 30).out

    for seed in range(3):
        assert said(seed) == model.generate("Say 1", temperature=0.3, min_p=0.05, seed=seed, cap=30) + "\n"


def test_a_loop_is_cut_off(chat_run):
    assert "round in circles" in command("generate", "--model", chat_run / "pretrain", "--greedy", "Once").err


def test_the_samples_of_training_are_what_it_gives(chat_run):
    first, _ = read_lines(chat_run / "sft/samples.jsonl")[-2:]
    flags = "--model", chat_run / "sft/last.ckpt", "--seed", 0, "--max-new-tokens", 4
    assert command("generate", *flags, first["prompt"]).out == first["text"] + "\n"
    assert first["sampled"]


@pytest.mark.parametrize("name", ["fit", "chat"])
def test_other_commands_point_to_it_for_a_pretrained_model(fit, tmp_path, monkeypatch, name):
    said = fit("my run", "--stage", "pretrain", "--steps", 20).out
    if name == "chat":
        monkeypatch.setattr("sys.stdin", io.StringIO())
        said = command("chat", "--model", tmp_path / "my run").err
    suggested = shlex.split(said.partition("niels-gpt generate")[2].partition("\n")[0], comments=True)
    assert command("generate", *suggested, "--seed", 0, "--max-new-tokens", 5).out.strip()
