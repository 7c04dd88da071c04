"""The model card of every export: scores, credits, and settings that really train the model again."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from helpers import (
    ROOT,
    chats,
    command,
    documents,
    open_model,
    read_json,
    sets,
    tiny,
    with_measured_speed,
    write_chats,
    write_documents,
)
from safetensors.torch import load_file
from tiny_transformers import save_model

FORMATS = ["bundle", "transformers", "gguf"]
TASK = {"items": 1, "chance": 0.5, "accuracy": 0, "accuracy_stderr": 0}
CREDIT = 'Ann\'s "diary" $(touch x) `y` \\ ```\n[é🙂] <b> (CC0)'


def card(out, *args):
    command("export", "--out", out, *args)
    return (out / "README.md").read_text("utf-8").partition("## Model card")[2]


def configs_of(text):
    return re.findall(r"^```yaml\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def retrained(text, *paths):
    """Do what the card says, with `paths` in the place of each `<local>`, and return the weights."""
    paths = list(paths)
    for config in configs_of(text):
        args = config.splitlines()[0].removeprefix("# niels-gpt ").split()
        Path(args[-1]).write_text(re.sub("<local>", lambda _: json.dumps(str(paths.pop(0))), config), "utf-8")
        command(*args)
    assert not paths
    return open_model(re.search("The model is then `(.*?)`", text)[1]).model.state_dict()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def scores(chat_run, tmp_path_factory):
    """Measured on a copy of the checkpoint, so that the run stays as it is."""
    folder = tmp_path_factory.mktemp("scores")
    rows = [{"question": f"{number}?", "choices": ["a", "b", "c"], "answer": number % 2} for number in range(20)]
    (folder / "quiz.json").write_text(json.dumps(rows))
    model, asked = shutil.copy(chat_run / "sft/last.ckpt", folder), write_chats(folder / "chats.jsonl", chats(2))
    printed = command("evaluate", "--model", model, "--task", f"quiz={folder / 'quiz.json'}", "--chat", asked, "--json")
    (folder / "scores.json").write_text(printed.out, "utf-16")  # as PowerShell's > saves it
    return folder / "scores.json"


def test_the_settings_give_the_same_weights_and_name_nothing_local(tmp_path, text_folder):
    secret = tmp_path / "secret it's"
    second, held_out = (write_documents(secret / name, documents(8, len(name))) for name in ("secret", "secret-val"))
    notes, asked = secret / "vault", write_chats(secret / "dolly.jsonl", chats(30))
    notes.mkdir()
    (notes / "page.md").write_text(documents(1, 9)[0])
    changes = {"seed": 7, "model.qk_norm": "true", "pretrain.lr": 1e-2, "sft.weight_decay": 1e-5, "sft.epochs": 0.5}
    changes |= {"pretrain.steps": 4, "pretrain.sources.secret.credit": CREDIT, "pretrain.sample_prompts": "secret"}
    data = "--text", text_folder, second, "--val-text", held_out, "--notes", notes, "--chat", asked
    command("fit", "--run-dir", secret / "run", "--data-dir", secret / "data", *data, *tiny(changes))

    said = command("export", "--run-dir", secret / "run", "--out", "bundle").err
    files = {file.name: file.read_bytes() for file in (tmp_path / "bundle").iterdir() if file.is_file()}
    assert not any(part in data for data in files.values() for part in (b"secret", str(tmp_path.parent).encode()))
    text = files["README.md"].decode()
    assert all("Private files were in the training data" in place for place in (said, text))
    assert r"- Pretraining: Ann's " in text
    found = retrained(text.partition("## Model card")[2], text_folder, second, notes, held_out, asked)
    torch.testing.assert_close(dict(found), load_file("bundle/model.safetensors"), atol=0, rtol=0)
    assert read_json("runs/stage-1/run.json")["settings"]["pretrain"]["sources"]["files_2"]["credit"] == CREDIT

    card(tmp_path / "converted", "--model", secret / "run", "--format", "transformers")
    assert "Private files were in" in card(tmp_path / "converted-again", "--model", "converted", "--format", "gguf")


def test_the_settings_give_the_weights_of_an_auto_run_that_ended_at_its_last_epoch(tmp_path, monkeypatch):
    with_measured_speed(monkeypatch, lambda settings: 4e4)
    text = write_documents(tmp_path / "text", documents(4))
    changes = {"device": "cpu", "pretrain.sampled_softmax": 64, "pretrain.max_epochs": 2, "pretrain.sample_tokens": 1}
    command("fit", "--config", "auto", "--stage", "pretrain", "--text", text, "--time", "8h", *sets(changes))
    found = retrained(card(tmp_path / "out", "--format", "gguf"), text)
    torch.testing.assert_close(found, open_model("runs/auto").model.state_dict(), atol=0, rtol=0)


def test_fine_tuning_a_local_model_is_reproduced_from_it(tmp_path, chat_file):
    base = save_model(tmp_path / "base", template=None, tokens={"eos_token": "<|endoftext|>"})
    assert "has not learned to answer" in card(tmp_path / "untuned", "--model", base, "--format", "transformers")
    untuned = open_model("untuned")
    assert (untuned.untrained_ids, untuned.tokenizer) == ([1, 2], open_model("base").tokenizer)

    flags = "--stage", "sft", "--init", base, "--chat", chat_file, "--steps", 2
    command("fit", *flags, *sets({"sft.lora_rank": 2, "sft.batch_size": 2, "sft.sample_tokens": 1}))
    text = card(tmp_path / "tuned", "--format", "transformers")
    assert "has not learned to answer" not in text
    assert open_model("tuned").untrained_ids == []
    found = retrained(text, tmp_path / "untuned", chat_file)
    torch.testing.assert_close(found, open_model("tuned").model.state_dict(), atol=0, rtol=0)


def test_a_budget_in_time_becomes_steps_and_caveats_are_given(chat_run, tmp_path):
    checkpoint = torch.load(chat_run / "sft/last.ckpt", weights_only=True)
    checkpoint["settings"]["sft"] |= {"steps": None, "time": 60.0}
    checkpoint["tally"] |= {"progress": 0.5, "summary": None, "warmup_start": 3}
    torch.save(checkpoint, "edited.ckpt")
    text = card(tmp_path / "out", "--model", "edited.ckpt", "--format", "gguf")
    _, fine_tuning = map(yaml.safe_load, configs_of(text))
    assert fine_tuning["sft"]["steps"] == 160
    assert "time" not in fine_tuning["sft"]
    assert all(caveat in text for caveat in ("a budget in time", "had not finished", "a larger budget"))

    checkpoint["tally"]["warmup_start"] = checkpoint["global_step"]  # the larger budget allowed no further step
    torch.save(checkpoint, "edited.ckpt")
    assert "a larger budget" not in card(tmp_path / "out", "--model", "edited.ckpt", "--format", "gguf")

    checkpoint["settings"]["sft"]["unknown"] = 1  # a config without it would train another model
    torch.save(checkpoint, "edited.ckpt")
    assert "niels-gpt fit" not in card(tmp_path / "out", "--model", "edited.ckpt", "--format", "gguf")


def test_every_format_has_the_same_card_with_the_scores(chat_run, bundle, scores, tmp_path):
    cards = [card(tmp_path / name, "--model", chat_run, "--format", name, "--scores", scores) for name in FORMATS]
    cards.append(card(tmp_path / "again", "--model", bundle, "--format", "gguf", "--scores", scores))
    (text,) = set(cards)
    measured = json.loads(scores.read_bytes())
    quiz = measured["tasks"]["quiz"]
    assert f"| quiz | 20 | {quiz['accuracy']:.1%} ± {quiz['accuracy_stderr']:.1%} |" in text
    assert all(part in text for part in ("| 33.3% |", f"{measured['chat']['bits_per_byte']:.4f}", "| chat | 2 |"))
    assert "quiz (local files)" in text and "| Greedy answers | Stopped | Empty | Repetitive |" in text
    assert measured["weights_sha256"] in text
    assert "in the training data" in text  # its chats are a local file with no credit
    command("export", "--model", "transformers", "--format", "gguf", "--scores", scores)


def test_scores_of_another_model_are_refused(chat_run, scores, tmp_path):
    other = "export", "--model", chat_run / "pretrain/best.ckpt", "--format", "gguf", "--scores"
    assert "measured on other weights" in command(*other, scores, code=2).err
    assert not list(tmp_path.iterdir())
    (tmp_path / "old.json").write_text(json.dumps({"tasks": json.loads(scores.read_bytes())["tasks"]}))
    assert "weights_sha256" in command(*other, "old.json", code=2).err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read ~scores"),
        ("task  items", "is not valid JSON"),
        ('{"weights_sha256": "0"}', "holds no scores"),
        (json.dumps({"weights_sha256": "0", "tasks": {"a": TASK | {"accuracy": 45}}}), "tasks.a.accuracy"),
        (json.dumps({"weights_sha256": "0", "tasks": {"a\n# b": TASK}}), "should match"),
    ],
)
def test_a_wrong_file_of_scores_is_explained(chat_run, tmp_path, content, message):
    if content:
        (tmp_path / "~scores").write_text(content)
    said = command("export", "--model", chat_run, "--scores", "~scores", code=2).err
    assert message in said
    assert "--json > FILE" in said


def test_own_files_are_private_unless_they_have_a_credit(text_folder, tmp_path):
    for run, credit in {"private": "null", "public": "My blog (CC0)"}.items():
        flags = "--stage", "pretrain", "--run-dir", run, "--steps", 1
        command("fit", *flags, "--text", text_folder, *tiny({"pretrain.sources.text.credit": credit}))
        said = command("export", "--run-dir", run, "--format", "transformers", "--out", f"{run}-hf").err
        passed_on = card(tmp_path / f"{run}-gguf", "--model", f"{run}-hf", "--format", "gguf")
        for text in (said, (tmp_path / f"{run}-hf/README.md").read_text("utf-8"), passed_on):
            assert ("Private files were" in text) == (run == "private")


@pytest.mark.parametrize("model", ["run", "bundle", "transformers"])
def test_own_files_that_the_first_release_did_not_mark_are_private(tmp_path, model):
    shutil.unpack_archive(ROOT / "tests/stored/format-1.zip", tmp_path)
    shutil.copy("bundle/README.md", save_model(tmp_path / "transformers"))  # its card, which has no tag
    assert "Private files were" in card(tmp_path / "out", "--model", model, "--format", "gguf")


def test_a_checkpoint_of_the_first_release_gets_its_settings(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/format-1.zip", tmp_path)
    assert card(tmp_path / "new", "--model", "run", "--format", "gguf").count("niels-gpt fit") == 2
    assert "niels-gpt fit" not in card(tmp_path / "old", "--model", "bundle", "--format", "gguf")
