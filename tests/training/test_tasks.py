"""`--config task`, and what `finetune` does for little data."""

import csv
import random
import shutil

import pytest
import torch
from helpers import (
    WORDS,
    chat,
    chats,
    command,
    generate,
    load_bundle,
    open_model,
    read_json,
    read_lines,
    sets,
    weights,
    write_chats,
)
from llama_cpp import F32_ATTENTION, serving
from tiny_transformers import GEMMA, gemma_like, load_model, save_model, their_prompt
from transformers import AutoTokenizer

from niels_gpt import api

CPU = sets({"device": "cpu", "precision": "fp32", "sft.sample_tokens": 2})
SIGNS = {"a": "Hello", "card arrival": "token", "späť_你好": "spaces"}  # the first label is a piece already


def table(path, count, signs=SIGNS, seed=0):
    rng, labels = random.Random(seed), list(signs) * count
    rows = [(" ".join(rng.sample([signs[label], *rng.sample(WORDS[:9], 2)], 3)), label) for label in labels[:count]]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path, rows


def task(run, base, rows, *more, code=0):
    return command(
        "fit",
        "--stage",
        "sft",
        "--config",
        "task",
        "--run-dir",
        run,
        "--init",
        base,
        "--chat",
        rows,
        *CPU,
        *more,
        code=code,
    )


@pytest.fixture(scope="module", params=["llama", "ours", "word tokens"])
def specialist(request, tmp_path_factory, chat_run):
    folder = tmp_path_factory.mktemp("specialist")
    base = chat_run if request.param == "ours" else save_model(folder / "base", hidden_size=64, head_dim=16)
    flags = sets({"sft.label_word_tokens": False}) if request.param == "llama" else []
    said = task(folder / "run", base, table(folder / "a.csv", 300)[0], "--steps", 100, *flags).err
    assert "3 labels" in said and ("tokenizer gains" in said) == (request.param == "word tokens")
    return folder


def test_a_specialist_gives_its_label_and_stops_in_a_bundle_and_in_transformers(specialist):
    for kind in ("bundle", "transformers"):
        command("export", "--run-dir", specialist / "run", "--format", kind, "--out", specialist / kind)
    path, rows = table(specialist / "test.csv", 12, seed=1)
    model, tokenizer = load_bundle(specialist / "bundle")
    theirs, their_tokenizer = (
        load_model(specialist / "transformers"),
        AutoTokenizer.from_pretrained(specialist / "transformers"),
    )
    for text, label in rows:
        result = generate(model, tokenizer, chat(text), 4)
        assert (result["output_text_for_scoring"], result["generated_tokens_including_eos"]) == (label, 2)
        prompt = their_prompt(their_tokenizer, chat(text))
        answer = theirs.generate(torch.tensor([prompt]), attention_mask=torch.ones(1, len(prompt)), max_new_tokens=4)[
            0, len(prompt) :
        ]
        assert (prompt, their_tokenizer.decode(answer, skip_special_tokens=True)) == (result["prompt_token_ids"], label)
    assert len(tokenizer.encode("card arrival", add_special_tokens=False).ids) > 1
    for kind in ("run", "bundle", "transformers"):
        api.predict(model=specialist / kind, input=path, out=specialist / "out.jsonl")
        assert [row["prediction"] for row in read_lines(specialist / "out.jsonl")] == [label for _, label in rows]


def test_a_specialist_does_not_learn_to_cancel_the_channel_that_ends_a_prompt(tmp_path):
    base = save_model(tmp_path / "base", hidden_size=64, head_dim=16)
    task(tmp_path / "run", base, table(tmp_path / "a.csv", 300)[0], "--steps", 20, "--set", "sft.label_layers=2")
    command("export", "--run-dir", tmp_path / "run", "--format", "transformers", "--out", tmp_path / "out")
    before, after = (load_model(folder).model.layers[0].mlp.down_proj.weight for folder in (base, tmp_path / "out"))
    assert (before != after).any(1).tolist() == [False] + [True] * 63


@pytest.mark.llama_cpp
def test_a_specialist_gives_its_label_in_llama_cpp(specialist):
    command("export", "--run-dir", specialist / "run", "--format", "gguf", "--out", specialist / "gguf")
    with serving(specialist / "gguf", "--jinja", *F32_ATTENTION) as server:
        for text, label in table(specialist / "test.csv", 6, seed=1)[1]:
            (answer,) = server.post("/v1/chat/completions", messages=chat(text), max_tokens=4)["choices"]
            assert (answer["message"]["content"], answer["finish_reason"]) == (label, "stop")


def test_a_specialist_resumes_and_gains_labels(specialist, tmp_path, chat_file):
    run = shutil.copytree(specialist / "run", tmp_path / "run")
    command("fit", "--stage", "sft", "--run-dir", run, "--steps", 104)
    assert (
        api.SFTModule.load_from_checkpoint(run / "sft/last.ckpt").state_dict().keys()
        == weights(run / "sft/last.ckpt").keys()
    )
    more, _ = table(tmp_path / "more.csv", 100, {"new one": "return"})
    command("fit", "--stage", "sft", "--run-dir", run, "--chat", specialist / "a.csv", more, "--steps", 150)
    assert set(open_model(str(run)).tokenizer.chat_format.labels) == {*SIGNS, "new one"}
    assert read_json(run / "sft/summary.json")["val_exact_match"] > 0.9
    free_text = "fit", "--stage", "sft", "--run-dir", run, "--chat", more, chat_file
    assert "only chooses among labels" in command(*free_text, code=2).err


def test_labels_that_prompts_spell_keep_their_meaning_and_further_rows_their_columns(tmp_path):
    def rows(name, count):
        lines = (
            f"{WORDS[n % 7]} {n % 2} {name},{n % 2},{n}x\n" + f"{WORDS[n]} {n % 2},{n % 2},x\n" for n in range(count)
        )
        (tmp_path / name).write_text("said,team,note\n" + "".join(lines))
        return tmp_path / name

    columns = "--prompt-column", "said", "--answer-column", "team", "--set", "sft.label_layers=2"
    task(tmp_path / "run", save_model(tmp_path / "base"), rows("a.csv", 150), *columns, "--steps", 60)
    assert read_json(tmp_path / "run/sft/summary.json")["val_exact_match"] > 0.8
    shown = command(
        "fit", "--stage", "sft", "--run-dir", tmp_path / "run", "--chat", rows("b.csv", 9), "--steps", 1
    ).err
    assert shown.count("prompt: 'said'; answer: 'team'") == 2


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "gemma3_text", "granite"])
def test_a_specialist_of_another_family_is_still_of_it(tmp_path, kind):
    gemma = {
        "tokenizer": gemma_like(),
        "template": GEMMA,
        "tokens": {"bos_token": "<bos>", "eos_token": "<end_of_turn>"},
    }
    base = save_model(tmp_path / "base", kind, **gemma if kind == "gemma3_text" else {})
    task(tmp_path / "run", base, table(tmp_path / "a.csv", 60)[0], "--steps", 5)
    command("export", "--model", tmp_path / "run/sft/last.ckpt", "--format", "transformers", "--out", tmp_path / "out")
    ids = torch.arange(9)[None]
    torch.testing.assert_close(
        open_model(str(tmp_path / "run/sft/last.ckpt")).model(ids),
        load_model(tmp_path / "out")(ids).logits,
        atol=1e-4,
        rtol=1e-4,
    )


def test_other_answers_get_a_model_that_writes_and_is_chosen_by_exact_match(tmp_path, chat_run, chat_file):
    held_out = write_chats(
        tmp_path / "held.jsonl", [chat("Who are you?", "I am a small language model."), chat("Hello", "Never")]
    )
    shown = task(tmp_path / "run", chat_run, chat_file, "--steps", 2, "--val-chat", held_out).err
    assert "learns to write the answers" in shown
    assert "val_general_loss" not in read_lines(tmp_path / "run/sft/metrics.jsonl")[0]
    assert read_lines(tmp_path / "run/sft/metrics.jsonl")[0]["val_exact_match"] == 0.5
    one_label = table(tmp_path / "one.csv", 20, {"same": "x"})[0]
    assert "Every row has the same answer" in task(tmp_path / "other", chat_run, one_label, code=2).err


def test_under_adamw_a_tasks_a_matrices_learn_more_slowly_than_its_b_matrices(tmp_path, chat_run, chat_file):
    task(tmp_path / "run", chat_run, chat_file, "--steps", 2, "--set", "sft.optimizer=adamw")
    checkpoint = torch.load(tmp_path / "run/sft/last.ckpt", weights_only=True)
    (optimizer,) = checkpoint["optimizer_states"]
    b, a, *_ = optimizer["param_groups"]
    assert (b["peak_lr"] / a["peak_lr"], b["betas"][0], a["betas"][0]) == pytest.approx((12, 0.7, 0.7))
    assert {optimizer["state"][at]["exp_avg"].size(0) for at in a["params"]} == {16}
    assert {optimizer["state"][at]["exp_avg"].size(1) for at in b["params"]} == {16}


def test_little_data_gets_more_passes_and_little_time_smaller_steps(tmp_path):
    base = save_model(tmp_path / "base")

    def chosen(count, **flags):
        rows = write_chats(tmp_path / f"{count}.jsonl", chats(count))
        return api.fit("finetune", stage="sft", init=base, chat=rows, dry_run=True, run_dir=tmp_path / "run", **flags)[
            "settings"
        ]["sft"]

    assert (chosen(80)["epochs"], chosen(3000)["epochs"], chosen(80, overrides={"sft.epochs": 1})["epochs"]) == (
        6,
        2,
        1,
    )
    assert (chosen(3000)["batch_size"], chosen(3000, time="1s")["batch_size"] <= 8) == (8, True)


@pytest.mark.parametrize("start", ["pretrained", "chat model"])
def test_replay_counters_forgetting_which_is_measured(tmp_path, chat_run, start):
    base = chat_run / "pretrain/best.ckpt" if start == "pretrained" else save_model(tmp_path / "base")
    rows = write_chats(tmp_path / "a.jsonl", [chat(f"Price {number}?", "99 99 99") for number in range(40)])

    def forgotten(share):
        flags = "--stage", "sft", "--run-dir", tmp_path / str(share), "--init", base, "--chat", rows, "--steps", 30
        out = command("fit", *flags, *CPU, *sets({"sft.replay": share, "sft.batch_size": 4, "sft.lr": 0.01})).out
        first, *_, last = (
            line["val_general_loss"]
            for line in read_lines(tmp_path / str(share) / "sft/metrics.jsonl")
            if "val_loss" in line
        )
        assert "It has forgotten" in out
        return last - first

    assert forgotten(1) < forgotten(0.001) - 0.1


def test_further_chats_go_on_from_the_finished_model(fit, tmp_path, chat_file, chat_run):
    fit("run", "--steps", 4)
    run, more = tmp_path / "run", write_chats(tmp_path / "chats.jsonl", chats(20, seed=1))  # of the same name
    earlier = weights(run / "sft/best.ckpt")
    adding = "fit", "--stage", "sft", "--run-dir", run, "--chat", more
    command(*adding, "--set", "sft.lr=1e-9")
    torch.testing.assert_close(weights(run / "sft/best.ckpt"), earlier)
    torch.testing.assert_close(weights(run / "sft.old-1/best.ckpt"), earlier)
    sources = read_json(run / "sft/resolved_settings.json")["sft"]["sources"].values()
    assert [source["path"] for source in sources] == [[str(chat_file)], [str(more)]]
    shutil.rmtree(run / "sft.old-1")
    assert "has already finished" in command(*adding).err
    other_start = "--chat", write_chats(tmp_path / "c.jsonl", chats(9, seed=2)), "--init", chat_run
    assert "began with other settings" in command(*adding[:5], *other_start, code=2).err
    assert [stage["stage"] for stage in open_model(str(run / "sft/best.ckpt")).stages] == ["pretrain", "sft", "sft"]
    command(*adding[:5], "--restart")
    assert [stage["stage"] for stage in open_model(str(run / "sft/best.ckpt")).stages] == ["pretrain", "sft"]
