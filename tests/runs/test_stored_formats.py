"""What an earlier release stored must keep opening. The files in `stored/` are never regenerated.

`format-1.zip` holds a tiny run of 10 steps a stage, its bundle, and `answer.json`: what that said to "Hello".

`runs-of-each-kind.tar.xz` was written by commit f62e529, with the `make.py` that is in it. It holds the runs `lora`,
`dpo`, `specialist`, `further` (SFT, and then a further `--chat`) and `unfinished`, and their model-written data.
`expected.json` has what that commit answered, and `resumed-*` what it ended with when it trained on: for 4 more steps
or, in `unfinished`, to the end. The paths of the runs' sources no longer exist, as after a copy to another machine.
"""

import json
import runpy
import shutil

import pytest
import torch
from helpers import ROOT, chat, command, python, read_json, read_lines, weights

from niels_gpt import api

MODELS = ["lora", "dpo", "specialist", "further", "further/sft.old-1/best.ckpt"]
LAST_STAGES = {"lora": ("sft", 30), "dpo": ("dpo", 10), "specialist": ("sft", 40), "further": ("sft", 20)}


def unpack(name, folder):
    shutil.unpack_archive(ROOT / "tests/stored" / name, folder, **({} if name.endswith(".zip") else {"filter": "data"}))
    return folder


@pytest.fixture
def stored(tmp_path):
    return unpack("format-1.zip", tmp_path)


@pytest.fixture
def runs(tmp_path):
    return unpack("runs-of-each-kind.tar.xz", tmp_path)


def bundle_answer(bundle, prompt, cap):
    inference = runpy.run_path(str(bundle / "inference.py"))
    return inference["generate"](*inference["load_bundle"](bundle), chat(prompt), cap, "fp32_math")


def held_out(runs, model):
    return runs / ("test-tickets.csv" if model.startswith("specialist") else "test-chats.jsonl")


def held_out_loss(runs, model):
    return api.evaluate(model=runs / model, chat=held_out(runs, model), device="cpu")["chat"]["loss"]


def predictions(runs, model):
    out = runs / "predicted.jsonl"
    api.predict(model=runs / model, input=held_out(runs, model), out=out, max_new_tokens=24, device="cpu")
    return read_lines(out)


def exported_answer(runs, model):
    prompt = "I lost my key in the barn" if model == "specialist" else "Has the fox the key in the barn?"
    return bundle_answer(api.export(model=runs / model, out=runs / "bundle"), prompt, 24)["generated_token_ids"]


@pytest.mark.parametrize("model", ["run", "run/sft/last.ckpt", "bundle"])
def test_a_stored_model_gives_its_answer(stored, model):
    bundle = api.export(model=stored / model, out=stored / "exported")
    assert read_json(stored / "answer.json").items() <= bundle_answer(bundle, "Hello", 8).items()


def test_a_stored_run_trains_on_from_its_caches_and_exports(stored):
    for stage in ("sft", "pretrain"):
        log = command("fit", "--run-dir", stored / "run", "--stage", stage, "--steps", 12).err
        assert "resuming from step 10" in log
        assert "Tokenizing" not in log
    command("export", "--model", stored / "run/sft/last.ckpt", "--out", stored / "bundle")
    assert json.loads(python(stored / "bundle/inference.py", "--prompt", "Hello").out)["generated_token_ids"]


def assert_same_metrics(path, expected_path):
    ours, expected = read_lines(path), read_lines(expected_path)
    for key in ("step", "tokens", "lr", "train_loss", "val_loss"):
        assert [line.get(key) for line in ours] == pytest.approx([line.get(key) for line in expected], abs=1e-4)


def test_a_run_that_was_left_half_finished_ends_as_it_would_have(tmp_path):
    """It was stopped after 6 of 12 steps. Its split, which held out one short note, is not one that we make today."""
    unpack("format-1-unfinished.zip", tmp_path)
    run, sources = tmp_path / "run", ("--text", tmp_path / "text", "--chat", tmp_path / "chats.jsonl")
    log = command("fit", "--run-dir", run, *sources).err
    assert "resuming from step 6" in log
    assert "Training a tokenizer" not in log
    assert_same_metrics(run / "pretrain/metrics.jsonl", tmp_path / "unbroken-metrics.jsonl")
    torch.testing.assert_close(
        weights(run / "pretrain/last.ckpt"), weights(tmp_path / "unbroken.ckpt"), atol=1e-4, rtol=0
    )
    assert read_json(run / "sft/summary.json")["steps"] == 4


def assert_resumed_weights(runs, run, stage):
    """To keep the archive small, it holds only every seventh value of each weight."""
    sampled = {name: weight.flatten()[::7] for name, weight in weights(runs / run / stage / "last.ckpt").items()}
    expected = torch.load(runs / "resumed-weights.pt", weights_only=True)[run]
    torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", MODELS)
def test_each_kind_of_model_gives_its_loss_and_answers_and_so_does_its_bundle(runs, model):
    expected = read_json(runs / "expected.json")[model]
    assert held_out_loss(runs, model) == pytest.approx(expected["loss"], abs=1e-4)
    rows = predictions(runs, model)
    assert [row["prediction"] for row in rows] == expected["predictions"]
    assert [row["confidence"] for row in rows] == pytest.approx(expected["confidences"], abs=1e-3)
    assert exported_answer(runs, model) == expected["bundle_token_ids"]


@pytest.mark.parametrize(
    ("run", "format", "file"),
    [("lora", "peft", "adapter_model.safetensors"), ("specialist", "gguf", "*.gguf"), ("dpo", "gguf", "*.gguf")],
)
def test_stored_runs_export_to_other_formats(runs, run, format, file):
    command("export", "--run-dir", runs / run, "--format", format, "--out", runs / "exported")
    assert list((runs / "exported").glob(file))


def test_runs_of_each_kind_are_reported(runs):
    names = [*LAST_STAGES, "unfinished"]
    command("report", *(runs / name for name in names), "--out", runs / "compared.html")
    page = (runs / "compared.html").read_text()
    assert [name for name in names if name not in page] == []


def test_a_specialist_that_learned_with_a_hinge_loss_trains_on_and_stays_as_accurate(runs):
    """Today's loss is another, so the weights are not those that the earlier release would have reached."""
    stage = runs / "specialist/sft"
    before, accuracy = weights(stage / "last.ckpt"), read_json(stage / "summary.json")["val_exact_match"]
    before = {name: weight.clone() for name, weight in before.items()}
    assert "resuming from step 40" in command("fit", "--run-dir", stage.parent, "--stage", "sft", "--steps", 44).err
    after, summary = weights(stage / "last.ckpt"), read_json(stage / "summary.json")
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 0.05
    assert summary["steps"] == 44 and summary["val_exact_match"] >= accuracy > 0.5


@pytest.mark.parametrize("run", ["lora", "dpo", "further"])
def test_each_kind_of_run_trains_on_as_it_would_have(runs, run):
    stage, steps = LAST_STAGES[run]
    log = command("fit", "--run-dir", runs / run, "--stage", stage, "--steps", steps + 4).err
    assert f"resuming from step {steps}" in log
    assert_resumed_weights(runs, run, stage)
    assert (runs / run / "report.html").exists()


def test_a_half_finished_run_with_every_speed_up_ends_as_it_would_have(runs):
    """It was stopped after 6 of 12 steps, with an induction head, a sampled softmax and a short context."""
    stage = runs / "unfinished/pretrain"
    loss = api.evaluate(model=stage / "last.ckpt", text=runs / "test-text.jsonl", device="cpu")["text"]["loss"]
    assert loss == pytest.approx(read_json(runs / "expected.json")["unfinished"]["loss"], abs=1e-4)
    assert "resuming from step 6" in command("fit", "--run-dir", stage.parent, "--stage", "pretrain").err
    assert_same_metrics(stage / "metrics.jsonl", runs / "resumed-metrics.jsonl")
    assert_resumed_weights(runs, "unfinished", "pretrain")
    assert (api.export(run_dir=stage.parent, out=runs / "bundle") / "inference.py").exists()
