"""GGUF exports as the real Ollama runs them, from their Modelfile."""

from dataclasses import replace

import ollama
import pytest
import yaml
from conftest import IDENTITY
from gguf_models import AWKWARD, byte_level, own_tokenizer, random_model, with_chatml, with_default_system
from helpers import ROOT, chat, command, export_gguf, generate, open_model, tiny, with_measured_speed, write_chats
from torch import no_grad, tensor

PRESETS = {file.stem: yaml.safe_load(file.read_text()) for file in sorted((ROOT / "configs").glob("*.yaml"))}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ollama.serving(tmp_path_factory.mktemp("ollama")) as started:
        yield started


def assert_answers_alike(server, saved, messages):
    expected, answer = generate(saved.model, saved.tokenizer.runtime, messages, 48), server.chat(messages, 48)
    assert answer["prompt_eval_count"] == len(expected["prompt_token_ids"])
    assert answer["message"]["content"] == expected["output_text_for_scoring"]
    assert (answer["done_reason"] == "stop") == (expected["stop_reason"] == "eos")
    return answer["message"]["content"]


@pytest.mark.ollama
@pytest.mark.parametrize("preset", [name for name, values in PRESETS.items() if "init" not in values])
def test_a_preset_answers_as_in_the_bundle(server, preset, text_folder, tmp_path):
    """Only its sizes and its budget are cut."""
    taught = write_chats(tmp_path / "taught.jsonl", [chat("Who are you?", IDENTITY), chat("Hello", "Hello there!")])
    held_out = write_chats(tmp_path / "held.jsonl", [chat("What are you?", IDENTITY)])
    changes = {"devices": 1, "model.n_kv_heads": 1, "pretrain.steps": 2, "sft.steps": 60, "sft.lr": 0.02}
    changes |= {"sft.max_repeats": 1000, "sft.eval_every": 60, "sft.val_sources.held.path": held_out}
    changes |= {f"{stage}.micro_batch_size": 4 for stage in ("pretrain", "sft")}
    run = tmp_path / "run"
    command("fit", "--config", preset, "--run-dir", run, "--text", text_folder, "--chat", taught, *tiny(changes))
    command("export", "--model", run / "sft/last.ckpt", "--format", "gguf", "--out", tmp_path / "gguf")
    server.create(tmp_path / "gguf")
    assert assert_answers_alike(server, open_model(str(run / "sft/last.ckpt")), chat("Who are you?")) == IDENTITY


@pytest.mark.ollama
@pytest.mark.download
def test_the_model_of_the_finetune_preset_answers_as_in_the_bundle(server, tmp_path):
    command("export", "--model", PRESETS["finetune"]["init"], "--format", "gguf", "--out", tmp_path / "gguf")
    server.create(tmp_path / "gguf")
    (tmp_path / "gguf/model.gguf").unlink()  # half a gigabyte, which pytest would keep
    saved = open_model(PRESETS["finetune"]["init"])
    assert "Paris" in assert_answers_alike(server, saved, chat("What is the capital of France?"))


@pytest.mark.parametrize("time", ["2m", "8h", "30d"])
def test_no_plan_of_auto_has_qk_norm(time, tmp_path, monkeypatch):
    with_measured_speed(monkeypatch, lambda settings: 1e6)
    flags = "--config", "auto", "--stage", "pretrain", "--dry-run", "--run-dir", tmp_path / "run", "--time", time
    model = yaml.safe_load(command("fit", *flags).out)["model"]
    assert model["n_layers"] > 2 and not model.get("qk_norm")


def test_every_model_gets_a_modelfile_that_names_a_newer_ollama_if_it_needs_one(trained_variants, tmp_path):
    for variant, needs_newer in {"unigram-tied-plain-full": False, "unigram-untied-qknorm-full": True}.items():
        said = command("export", "--model", trained_variants[variant], "--format", "gguf", "--out", tmp_path).err
        readme = (tmp_path / "README.md").read_text("utf-8")
        assert "ollama create" in readme
        assert ("\nREQUIRES 0.30.0\n" in (tmp_path / "Modelfile").read_text()) == needs_newer
        for text in (said, readme):
            assert ("needs Ollama 0.30.0 or newer. That is untried" in text) == needs_newer


@pytest.mark.ollama
@pytest.mark.parametrize("kind", ["unigram", "bpe", "smollm2", "qwen3"])
def test_a_default_system_turn_is_used_unless_the_chat_has_its_own(server, kind, tmp_path):
    tokenizer = own_tokenizer(kind) if kind in ("unigram", "bpe") else with_chatml(byte_level(kind))
    saved = replace(random_model(tokenizer, qk_norm=kind == "qwen3"), tokenizer=with_default_system(tokenizer, AWKWARD))
    # Ollama reports nothing for a token that is no text by itself, so those are made unlikely.
    broken = [token for token in range(tokenizer.vocab_size) if "\ufffd" in tokenizer.decode([token])]
    saved.model.lm_head.weight.data[[*broken, *tokenizer.chat_format.control_ids]] = 0
    export_gguf(saved, tmp_path, "f32")
    server.create(tmp_path)
    for messages in (chat("Hi"), [{"role": "system", "content": "Be kind."}, *chat("Hi", "Hello", "Bye")]):
        prompt = saved.tokenizer.chat_format.encode_prompt(messages, saved.tokenizer.encode)
        answer = server.chat(messages, 8, logprobs=True)
        with no_grad():
            likeliest = saved.model(tensor([prompt]))[0, -1].log_softmax(dim=-1).max().item()
        assert answer["prompt_eval_count"] == len(prompt)
        assert answer["logprobs"][0]["logprob"] == pytest.approx(likeliest, abs=0.01)
