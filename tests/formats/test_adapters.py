"""LoRA adapters, out to the real PEFT and in from it."""

import re
import shutil
from contextlib import chdir

import pytest
import torch
from helpers import UserError, command, open_model, read_json, sets
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from tiny_transformers import CHATML_TOKENS, CHATS, byte_level, edit_json, load_model, logit_gap, our_prompt, save_model
from transformers import AutoTokenizer

IDS = list(range(40))
WITHOUT_CHATML = {
    "tokenizer": byte_level(CHATML_TOKENS[:1]),
    "template": None,
    "tokens": {"eos_token": "<|endoftext|>"},
}


def tuned(base, folder, chat_file):
    """The merged model of a LoRA run, whose adapter is then in `folder / "out"`."""
    settings = sets({"device": "cpu", "precision": "fp32", "sft.sample_tokens": 1, "sft.lora_rank": 2, "sft.lr": 0.02})
    flags = "--config", "finetune", "--run-dir", folder / "run", "--init", base, "--chat", chat_file
    command("fit", *flags, "--steps", 3, *settings)
    command("export", "--model", folder / "run/sft/last.ckpt", "--format", "peft", "--out", folder / "out")
    return open_model(str(folder / "run/sft/last.ckpt"))


def readme_pipeline(folder):
    code = re.search("```python(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    with chdir(folder):
        exec(code.replace("128", "8"), names := {})
    return names["chat"]


def assert_opens_as(saved, folder):
    back = open_model(str(folder))
    assert (back.model.config, back.tokenizer, back.untrained_ids) == (saved.model.config, saved.tokenizer, [])
    torch.testing.assert_close(back.model.state_dict(), saved.model.state_dict())


@pytest.mark.parametrize(
    "options",
    [{"kind": "qwen3"}, WITHOUT_CHATML, WITHOUT_CHATML | {"tie_word_embeddings": True}],
    ids=["chat-model", "new-rows", "new-rows-tied"],
)
def test_peft_puts_our_adapter_on_the_original_and_gets_our_logits(tmp_path, chat_file, options):
    base = save_model(tmp_path / "original", **options)
    saved, out = tuned(base, tmp_path, chat_file), tmp_path / "out"
    assert read_json(out / "adapter_config.json")["base_model_name_or_path"] == str(base)
    assert [file.name for file in out.rglob("*.safetensors")] == ["adapter_model.safetensors"]
    theirs, ids = AutoPeftModelForCausalLM.from_pretrained(out), our_prompt(saved, CHATS[-1])
    assert logit_gap(saved.model, theirs, ids) < 1e-4
    with theirs.disable_adapter():
        assert logit_gap(saved.model, theirs, ids) > 0.1
    assert_opens_as(saved, out)
    assert readme_pipeline(out).model.generation_config.eos_token_id == saved.tokenizer.chat_format.stop_id

    shutil.rmtree(base)
    with pytest.raises(UserError, match=r"needs the model that base_model_name_or_path names.*original does not exist"):
        open_model(str(out))


def test_a_base_that_transformers_cannot_find_goes_with_the_adapter(chat_run, tmp_path, chat_file, capsys):
    saved = tuned(chat_run, tmp_path, chat_file)
    out = (tmp_path / "out").rename(tmp_path / "moved")
    assert logit_gap(saved.model, PeftModel.from_pretrained(load_model(out / "base"), out), IDS) < 1e-4
    assert_opens_as(saved, out)
    assert open_model(str(out)).base["private"]
    readme_pipeline(out)
    assert capsys.readouterr().out


def test_a_base_that_was_changed_since_is_not_named(tmp_path, chat_file):
    saved = tuned(save_model(tmp_path / "original"), tmp_path, chat_file)
    save_model(tmp_path / "original", intermediate_size=56)
    command("export", "--model", tmp_path / "run/sft/last.ckpt", "--format", "peft", "--out", tmp_path / "out")
    assert_opens_as(saved, tmp_path / "out")


def test_a_run_without_lora_is_refused(chat_run, tmp_path):
    assert "lora_rank" in command("export", "--model", chat_run, "--format", "peft", "--out", tmp_path, code=2).err


def their_adapter(folder, tied=True, added=(), **options):
    model = load_model(save_model(folder / "original", tie_word_embeddings=tied))
    if added:
        tokenizer = AutoTokenizer.from_pretrained(folder / "original")
        tokenizer.add_tokens(list(added))
        tokenizer.save_pretrained(folder / "adapter")
        model.resize_token_embeddings(len(tokenizer))
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder / "adapter")
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied tables
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"up_proj": 2}},
        {"alpha_pattern": {"1.self_attn.v_proj": 20}, "use_dora": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens", "lm_head"], "added": ["<new>"]},
        {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True, "tied": False},
        {"target_modules": ["embed_tokens", "o_proj"]},
        {"target_modules": ["embed_tokens", "o_proj"], "ensure_weight_tying": True},
        {"trainable_token_indices": [1, 2], "added": ["<new>"]},
        {"trainable_token_indices": [1, 2], "tied": False},
        {"trainable_token_indices": {"embed_tokens": [1], "lm_head": [2, 3]}},
    ],
    ids=str,
)
def test_an_adapter_that_peft_saved_gives_its_logits(tmp_path, options):
    theirs = their_adapter(tmp_path, **options)
    assert logit_gap(open_model(str(tmp_path / "adapter")).model, theirs, IDS) < 1e-4


def test_an_adapter_beside_its_base_is_not_overlooked(tmp_path):
    theirs = their_adapter(tmp_path)
    shutil.move(tmp_path / "original", tmp_path / "both")
    shutil.copytree(tmp_path / "adapter", tmp_path / "both", dirs_exist_ok=True)
    assert logit_gap(open_model(str(tmp_path / "both")).model, theirs, IDS) < 1e-4


@pytest.mark.parametrize(
    ("options", "cause"), [({"init_lora_weights": "pissa"}, "init_lora_weights"), ({"lora_bias": True}, "lora_B.bias")]
)
@pytest.mark.filterwarnings("ignore")
def test_what_would_be_computed_otherwise_is_refused(tmp_path, options, cause):
    their_adapter(tmp_path, **options)
    with pytest.raises(UserError, match=f"not a plain LoRA adapter.*{cause}"):
        open_model(str(tmp_path / "adapter"))


def test_a_pickled_adapter_is_refused(tmp_path):
    their_adapter(tmp_path).save_pretrained(tmp_path / "pickled", safe_serialization=False)
    with pytest.raises(UserError, match=r"adapter_model\.safetensors is missing.*never pickles"):
        open_model(str(tmp_path / "pickled"))


def test_the_wrong_base_is_named_as_the_cause(tmp_path):
    their_adapter(tmp_path)
    other = save_model(tmp_path / "other", hidden_size=64)
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(other))
    with pytest.raises(UserError, match="Check base_model_name_or_path"):
        open_model(str(tmp_path / "adapter"))
