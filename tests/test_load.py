"""`api.load`, beside the bundle and the commands of the same model."""

import json
import math
import shutil

import pytest
import torch
from conftest import IDENTITY
from helpers import chat, complete, generate, load_bundle, python, write_chats
from tiny_transformers import load_model, save_model, their_greedy_ids

from niels_gpt import api

HOT = {"temperature": 3.0, "seed": 1, "cap": 12}


@pytest.fixture
def model(chat_run):
    return api.load(chat_run)


def predicted(model, texts, folder):
    (folder / "new.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    api.predict(model=model, input=folder / "new.jsonl", out=folder / "out.jsonl", max_new_tokens=40)
    return [json.loads(line) for line in (folder / "out.jsonl").read_bytes().splitlines()]


def test_it_answers_as_its_bundle_does(model, bundle):
    assert model.generate("Who are you?") == model.generate(chat("Who are you?")) == IDENTITY
    assert model.generate(["Hello", chat("Who are you?")]) == ["Hello there!", IDENTITY]
    assert model.generate([]) == []
    assert "".join(model.stream("Who are you?")) == IDENTITY
    bundled = load_bundle(bundle)
    assert model.generate("Why?", details=True, **HOT) == generate(*bundled, chat("Why?"), **HOT)
    continued = complete(*bundled, "Once", **HOT)["output_text_for_scoring"]
    assert model.complete("Once", **HOT) == "".join(model.stream("Once", complete=True, **HOT)) == continued
    assert model.generate("Hello", choices=["yes", "Hello there!"], max_new_tokens=20) == "Hello there!"


def test_a_model_that_knows_no_chats_continues_a_string(chat_run, capsys):
    model = api.load(chat_run / "pretrain")
    assert model.generate("Once", **HOT) == "".join(model.stream("Once", **HOT)) == model.complete("Once", **HOT)
    assert "cut off" not in capsys.readouterr().err
    long = model.tokenizer.decode([300] * (model.model.config.max_seq_len - 9))
    assert model.complete(long, details=True)["max_new_tokens"] < 20  # a bundle would refuse
    model.complete(long)
    assert "cut off" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("Hi", {"temprature": 1}, "Unknown option 'temprature'"),
        ("Hi", {"stop": ""}, "stop must be"),
        ("Hi", {"logprobs": 5}, "True or False"),
        (["Hi", None], {}, "chat 1: Messages must be"),
        ("long " * 600, {}, "fill the context"),
    ],
    ids=range(5),
)
def test_a_mistake_is_a_value_error(model, prompt, options, words):
    with pytest.raises(ValueError, match=words):
        model.generate(prompt, **options)


def test_it_does_not_import_lightning(chat_run):
    code = "import sys; from niels_gpt import api; print(api.load(sys.argv[1]).generate('Hello'), *sys.modules)"
    said = python("-c", code, chat_run).out
    assert said.startswith("Hello there!")
    assert not {"lightning", "transformers", "torch._dynamo"} & set(said.split())


def test_its_confidence_is_that_of_predict_and_of_the_bundle(model, bundle, tmp_path):
    texts = ["Hello", "Who is it?"]
    for row, result in zip(predicted(model, texts, tmp_path), model.generate(texts, confidence=True), strict=True):
        assert row["confidence"] == pytest.approx(result["confidence"], abs=1e-5)
    flags = "--prompt", texts[-1], "--confidence", "--logprobs", "--stop", "never said"
    printed = json.loads(python(bundle / "inference.py", *flags).out)
    assert printed["confidence"] == pytest.approx(math.exp(sum(printed["logprobs"])))
    assert printed["confidence"] == pytest.approx(result["confidence"], abs=1e-5)


def test_a_quantized_model_is_evaluated_as_such_and_never_exported(chat_run, tmp_path):
    model, data = api.load(chat_run, quantize="int8"), write_chats(tmp_path / "c.jsonl", [chat("Why?", "Because.")])
    scores = api.evaluate(model=model, chat=data)
    assert scores["quantize"] == "int8"
    assert scores["chat"] == api.evaluate(model=chat_run, chat=data, quantize="int8")["chat"]
    with pytest.raises(ValueError, match="without quantize"):
        api.export(model=model, out=tmp_path / "out")


def test_the_commands_leave_a_loaded_model_as_it_was(model, bundle, tmp_path):
    before = model.generate("Why?", logprobs=True, **HOT)
    api.evaluate(model=model, quantize="int8", limit=1)
    api.export(model=model, format="transformers", dtype="bf16", out=tmp_path / "rounded")
    assert model.generate("Why?", logprobs=True, **HOT) == before
    sums = (api.export(model=model, out=tmp_path / "bundle") / "SHA256SUMS").read_text()
    assert sums == (bundle / "SHA256SUMS").read_text()


def test_changed_weights_are_the_ones_that_count(chat_run, tmp_path):
    run, data = shutil.copytree(chat_run, tmp_path / "run"), write_chats(tmp_path / "c.jsonl", [chat("Why?", "So.")])
    model, report = api.load(run), (run / "report.html").read_bytes()
    model.model.norm_f.weight.data *= 0.1
    scores, row = api.evaluate(model=model, chat=data), predicted(model, ["Hello"], tmp_path)[0]
    assert (run / "report.html").read_bytes() == report
    assert row["confidence"] < 0.01 < predicted(run, ["Hello"], tmp_path)[0]["confidence"]
    folder = api.export(model=model, format="transformers", out=tmp_path / "out")
    assert api.evaluate(model=folder, chat=data)["chat"]["loss"] == pytest.approx(scores["chat"]["loss"])
    assert "not measured" in (folder / "README.md").read_text()
    with pytest.raises(ValueError, match="no longer give the loaded model"):
        api.export(model=model, format="peft", out=tmp_path / "adapter")


def test_once_its_run_has_trained_again_that_no_longer_says_what_it_has_seen(flags, tmp_path, capsys):
    api.fit(**(first := flags("sft", steps=2)))
    model = api.load(tmp_path / "run")
    assert "chat_trained_on" in api.evaluate(model=model, chat=first["chat"], limit=1)
    other = write_chats(tmp_path / "other.jsonl", [chat(f"Is it {number}?", "Yes") for number in range(30)])
    api.fit(**first | {"chat": other}, restart=True)
    assert "chat_trained_on" not in api.evaluate(model=model, chat=other, limit=1)
    assert "The earlier model of" in capsys.readouterr().err
    with pytest.raises(ValueError, match="The earlier model of"):
        api.evaluate(model=model)


def test_a_hook_is_evaluated_and_never_exported(model, tmp_path):
    before = api.evaluate(model=model, limit=1)["chat"]["loss"]
    model.model.blocks[0].mlp.register_forward_hook(lambda layer, inputs, output: -output)
    assert api.evaluate(model=model, limit=1)["chat"]["loss"] > before
    with pytest.raises(ValueError, match="a hook or a layer"):
        api.export(model=model, format="transformers", out=tmp_path / "out")


@pytest.mark.parametrize("change", ["rare", "attribute"])
def test_no_other_change_of_a_layer_is_exported(model, tmp_path, change):
    if change == "rare":
        model.model.norm_f.register_forward_hook(lambda layer, inputs, output: output.clamp(max=1000))
    else:
        model.model.norm_f.eps = 10
    with pytest.raises(ValueError, match="a hook or a layer"):
        api.export(model=model, format="transformers", out=tmp_path / "out")


def test_a_model_of_another_family_answers_and_exports(tmp_path):
    model = api.load(save_model(tmp_path / "phi", "phi"))
    with torch.no_grad():
        model.model.lm_head.bias += torch.linspace(-1, 1, model.model.config.vocab_size)
    theirs = load_model(api.export(model=model, format="transformers", out=tmp_path / "out"))
    result = model.generate("Hello", cap=20, logprobs=True)
    assert result["generated_token_ids"] == their_greedy_ids(theirs, result["prompt_token_ids"], 20)
    stream = model.stream("Hello", **HOT)
    first = next(stream)
    assert stream.result is None  # the rest is still to come
    assert first + "".join(stream) == (whole := model.generate("Hello", **HOT))
    assert "".join(model.stream("Hello", stop=whole[-1], **HOT)) == whole.partition(whole[-1])[0]
