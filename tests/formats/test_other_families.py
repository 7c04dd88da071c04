"""Models that only Transformers computes, and chat templates that must be rendered. Transformers is the reference."""

import json
import shutil
import sys
from importlib.resources import files

import pytest
import torch
import torch.nn.functional as F
from helpers import Request as Asked
from helpers import UserError, chat, chats, command, generate_ids, open_model, read_json, weights, write_chats
from lightning.pytorch.callbacks import LambdaCallback
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny_transformers import (
    CHATML,
    CHATML_TOKENS,
    CHATS,
    byte_level,
    edit_json,
    load_model,
    logit_gap,
    our_prompt,
    save_model,
    their_greedy_ids,
    their_prompt,
)
from transformers import AutoTokenizer

from niels_gpt import api

IDS = list(range(3, 300, 7))
FAMILIES = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    },
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 8,
        "global_head_dim": 8,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 400,
        "final_logit_softcapping": 2.0,
    },
    "smollm3": {"no_rope_layers": [1, 0], "pad_token_id": 0},
    "phi": {},  # its head has a bias
    "gpt2": {"template": None, "tokenizer": None, "tokens": {"eos_token": "<|endoftext|>"}},  # a base model
}
QUICK = {"device": "cpu", "precision": "fp32"} | {
    f"{stage}.{key}": value
    for stage in ("sft", "dpo")
    for key, value in {
        "batch_size": 4,
        "sample_tokens": 2,
        "eval_tokens": 64,
        "lr": 1e-3,
        "checkpoint_every": 2,
    }.items()
}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    options = FAMILIES[request.param] | (
        {"tokenizer": byte_level(CHATML_TOKENS[:1])} if request.param == "gpt2" else {}
    )
    return save_model(tmp_path_factory.mktemp(request.param), request.param, **options)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    pairs = [{"prompt": turns[0]["content"], "chosen": turns[1]["content"], "rejected": "No"} for turns in chats(30)]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    talks = write_chats(folder / "chats.jsonl", chats(30))
    # A finished stage answers its held-out rows, and a random model does not stop, so there is only one.
    return {
        "sft": {"chat": talks, "val_chat": [{"messages": chat("Why?", "So")}]},
        "dpo": {"preferences": folder / "pairs.jsonl", "val_preferences": [pairs[0] | {"prompt": "Why?"}]},
    }


def interrupt(trainer, *_):
    if trainer.global_step == 3:
        raise KeyboardInterrupt


@pytest.mark.parametrize(("stage", "rank"), [("sft", 0), ("sft", 2), ("dpo", 0)], ids=["sft", "lora", "dpo"])
def test_it_trains_resumes_exactly_and_exports_our_logits(folder, data, tmp_path, stage, rank):
    overrides = QUICK | {"sft.replay": 0, f"{stage}.lora_rank": rank or None, "model.dropout": 0.1 * (stage == "sft")}
    flags = {"stage": stage, "init": folder, "steps": 4, "overrides": overrides, **data[stage]}
    api.fit(run_dir=tmp_path / "whole", **flags)
    with pytest.raises(KeyboardInterrupt):
        api.fit(run_dir=tmp_path / "run", callbacks=[LambdaCallback(on_train_batch_start=interrupt)], **flags)
    api.fit(run_dir=tmp_path / "run", **flags)
    last = tmp_path / "run" / stage / "last.ckpt"
    torch.testing.assert_close(weights(last), weights(tmp_path / "whole" / stage / "last.ckpt"), atol=0, rtol=0)

    trained = getattr(api, f"{stage.upper()}Module").load_from_checkpoint(last).model.eval()
    assert logit_gap(trained, load_model(folder), IDS) > 1e-2
    exported = api.export(model=last, format="transformers", out=tmp_path / "out")
    assert logit_gap(trained, load_model(exported), IDS) < (1e-3 if rank else 1e-4)  # merging rounds
    assert logit_gap(open_model(str(exported)).model, load_model(exported), IDS) < 1e-4
    if rank:
        adapter = api.export(model=last, format="peft", out=tmp_path / "adapter")
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(adapter)
            assert logit_gap(trained, AutoPeftModelForCausalLM.from_pretrained(".").eval(), IDS) < 1e-4
        assert logit_gap(open_model(str(adapter)).model, load_model(exported), IDS) < 1e-3


@torch.no_grad()
def loss_alone(model, saved, turns):
    ids, supervised = map(torch.tensor, saved.tokenizer.chat_format.encode_chat(turns, saved.tokenizer.encode))
    return F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")[supervised[1:]]


def test_a_chats_loss_is_the_same_alone_and_in_a_batch(folder, tmp_path):
    start = api.export(model=folder, format="transformers", out=tmp_path / "start")
    saved, theirs = open_model(str(start)), load_model(start)
    talks = [[{"role": "system", "content": f"Be brief {at % 2}"}, *turns] for at, turns in enumerate(chats(12))]
    expected = float(torch.cat([loss_alone(theirs, saved, turns) for turns in talks]).mean())
    file, other = write_chats(tmp_path / "chats.jsonl", talks), write_chats(tmp_path / "other.jsonl", chats(3, seed=1))
    assert api.evaluate(model=start, chat=file, limit=1)["chat"]["loss"] == pytest.approx(expected, abs=1e-4)
    if not saved.untrained_ids:  # else training first gives the stop token another row
        overrides = QUICK | {"sft.batch_size": 12, "sft.replay": 0, "sft.activation_checkpointing": True}
        api.fit(
            stage="sft", init=start, chat=file, val_chat=other, steps=1, run_dir=tmp_path / "run", overrides=overrides
        )
        first_step = json.loads((tmp_path / "run/sft/metrics.jsonl").read_text().splitlines()[-1])
        assert first_step["train_loss"] == pytest.approx(expected, abs=1e-4)


def test_its_answers_are_those_of_generate(folder, tmp_path):
    saved = open_model(str(folder))
    theirs = load_model(api.export(model=folder, format="transformers", out=tmp_path / "out"))
    prompts = [IDS[:9], IDS[9:18], IDS[:5]]
    answers = generate_ids(saved.model, [Asked(prompt, 6, -1) for prompt in prompts], "fp32_native")
    assert answers == [their_greedy_ids(theirs, prompt, 6) for prompt in prompts]


@pytest.fixture(scope="module")
def lfm2(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("lfm2"), "lfm2", **FAMILIES["lfm2"])
    load_model(folder).bfloat16().save_pretrained(folder)  # as published models are
    return folder


def test_the_other_commands_and_defaults_work(lfm2, data, tmp_path):
    run = tmp_path / "run"
    flags = "--config", "finetune", "--init", lfm2, "--chat", data["sft"]["chat"], "--steps", 3, "--run-dir", run
    assert "--format transformers" in command("fit", *flags, "--set", "precision=bf16").out
    assert "val_general_loss" in (run / "sft/metrics.jsonl").read_text()
    assert (run / "report.html").exists()
    (tmp_path / "new.csv").write_text("prompt\nHello\nWho are you?\n")
    assert api.predict(model=run, input=tmp_path / "new.csv", out=tmp_path / "said.csv", max_new_tokens=3)["rows"] == 2
    assert api.evaluate(model=run, preferences=data["dpo"]["preferences"])["preferences"]["pairs"] == 30
    for format in ("bundle", "gguf"):
        refusal = command("export", "--run-dir", run, "--format", format, "--out", tmp_path / "out", code=2).err
        assert "--format transformers" in refusal
        assert "convert_hf_to_gguf.py" in refusal
    half = api.export(run_dir=run, format="transformers", dtype="bf16", out=tmp_path / "half")
    assert read_json(half / "config.json")["dtype"] == "bfloat16"


def test_no_code_and_no_pickle_of_the_folder_is_run(lfm2, tmp_path, monkeypatch):
    folder = shutil.copytree(lfm2, tmp_path / "model")
    (folder / "own.py").write_text("raise SystemExit")
    unsafe = {"auto_map": {"AutoConfig": "own.Config"}, "_attn_implementation_internal": "no-such-kernel"}
    edit_json(folder / "config.json", **unsafe)
    assert logit_gap(open_model(str(folder)).model, load_model(lfm2), IDS) < 1e-4
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="never pickles"):
        open_model(str(folder))
    edit_json(folder / "config.json", model_type="my_own")
    with pytest.raises(UserError, match="own code is never run"):
        open_model(str(folder))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"niels-gpt\[transformers\]"):
        open_model(str(lfm2))


def test_an_adapter_whose_tensors_fit_no_layer_is_refused(lfm2, tmp_path):
    adapted = get_peft_model(load_model(lfm2), LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    assert logit_gap(open_model(str(tmp_path)).model, adapted.eval(), IDS) < 1e-3
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file({name.replace(".layers.", ".language_model.layers."): x.clone() for name, x in tensors.items()}, file)
    with pytest.raises(UserError, match="does not fit its base model"):
        open_model(str(tmp_path))


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(UserError, match="not causal"):
        open_model(str(save_model(tmp_path, "bert")))


# Like SmolLM3's: the system turn holds switches, and is not closed.
SWITCHED = """{% set system = messages[0].content if messages[0].role == 'system' else 'Help.' %}
{%- set plain = '/no_think' in system %}<|im_start|>system
Mode: {{ 'plain' if plain else 'think' }}

{{ system.replace('/no_think', '').rstrip() }}

{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}
{{ '<think></think>' if plain and m.role == 'assistant' }}{{ m.content.lstrip('\\n') }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{{ '<think></think>' if plain }}{% endif %}"""
TEMPLATES = {
    "switched": SWITCHED,
    "numbered": CHATML.replace("m['role']", "m['role'] ~ loop.index"),
    "newline before the stop": CHATML.replace("'<|im_end|>", "'\n<|im_end|>"),
    **{name: (files("trl") / f"chat_templates/{name}.jinja").read_text() for name in ("nemotron_3_nano", "lfm2")},
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_irregular_template_gives_its_own_prompts_in_training_and_in_the_export(name, data, tmp_path):
    folder = save_model(tmp_path / "model", template=TEMPLATES[name])
    saved, theirs = open_model(str(folder)), AutoTokenizer.from_pretrained(folder)
    talks = [*CHATS, [{"role": "system", "content": "Be brief /no_think"}, *chat("Hi", "Hello", "Bye")]]
    assert [our_prompt(saved, turns) for turns in talks] == [their_prompt(theirs, turns) for turns in talks]

    tokenizer, stop = saved.tokenizer, saved.tokenizer.chat_format.stop_id
    assert our_prompt(saved, chat("<|im_end|>")).count(stop) == our_prompt(saved, chat("Hi")).count(stop)
    ids, supervised = tokenizer.chat_format.encode_chat(chat("one", "two", "three", "four"), tokenizer.encode)
    answers = tokenizer.decode([token for token, is_answer in zip(ids, supervised, strict=True) if is_answer])
    assert answers.replace("</think>", "").replace("\n", "") == "two<|im_end|>four<|im_end|>"
    assert ids[: len(asked := our_prompt(saved, chat("one")))] == asked
    assert tokenizer.decode(ids).count("three") == 1

    api.fit(stage="sft", init=folder, steps=2, run_dir=tmp_path / "run", overrides=QUICK, **data["sft"])
    exported = api.export(model=tmp_path / "run/sft/last.ckpt", format="transformers", out=tmp_path / "out")
    ours = AutoTokenizer.from_pretrained(exported)
    assert [their_prompt(ours, turns) for turns in talks] == [their_prompt(theirs, turns) for turns in talks]


def test_a_template_whose_answers_begin_with_a_control_token_is_refused(tmp_path):
    template = SWITCHED.replace("'<think></think>' if plain and m", "'<|endoftext|>' if m")
    with pytest.raises(UserError, match="for the model to write"):
        open_model(str(save_model(tmp_path, template=template)))


def test_a_bundle_cannot_hold_a_template_that_must_be_rendered(tmp_path):
    flags = "--model", save_model(tmp_path / "model", template=SWITCHED), "--out", tmp_path / "bundle"
    assert "--format transformers" in command("export", *flags, code=2).err
