"""Every family from end to end, against a tiny random model that Transformers wrote."""

import pytest
import torch
from helpers import Request, chat, command, decoded_logits, generate_ids, open_model, quantize_model, read_json, sets
from llama_cpp import F32_ATTENTION, serving
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tiny_transformers import (
    CHATS,
    GEMMA,
    INST,
    THINKING,
    byte_level,
    edit_json,
    gemma_like,
    load_model,
    logit_gap,
    our_prompt,
    save_model,
)

from niels_gpt import api

IDS = list(range(3, 300, 5))
WINDOW = 7
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.3, "logits_scaling": 2}


def qwen2(folder):
    tokenizer = byte_level(plain=["<think>", "</think>"])
    return save_model(folder, "qwen2", tokenizer, THINKING, tie_word_embeddings=True)


def mistral(folder):
    tokenizer, tokens = byte_level(["<s>", "</s>", "[INST]", "[/INST]"]), {"bos_token": "<s>", "eos_token": "</s>"}
    return save_model(folder, "mistral", tokenizer, INST, tokens, sliding_window=WINDOW)


def granite4(folder):
    """A base model, so that LoRA trains rows of its table too."""
    dense = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
    shape = {"shared_intermediate_size": 40, "mamba_n_heads": 4, "tie_word_embeddings": True, "eos_token_id": 0}
    return save_model(folder, "granitemoehybrid", **GRANITE | dense | shape)


def gemma3(folder, **changes):
    """As in the published ones, the tokenizer has one more token than the model has rows."""
    tokenizer, tokens = gemma_like(), {"bos_token": "<bos>", "eos_token": "<eos>"}
    shape = {"sliding_window": WINDOW, "query_pre_attn_scalar": 20, "num_key_value_heads": 1}
    shape["eos_token_id"] = [tokenizer.token_to_id(token) for token in ("<eos>", "<end_of_turn>")]
    tokenizer.add_special_tokens(["<image_soft_token>"])
    return save_model(folder, "gemma3_text", tokenizer, GEMMA, tokens, padding=-1, **shape | changes)


FAMILIES = {
    "qwen2": qwen2,
    "mistral": mistral,
    "granite": lambda folder: save_model(folder, "granite", **GRANITE),
    "granitemoehybrid": granite4,
    "gemma3_text": lambda folder: gemma3(folder, layer_types=["sliding_attention", "full_attention"]),
}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return FAMILIES[request.param](tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def saved(folder):
    return open_model(str(folder))


def test_logits_are_those_of_transformers_here_and_after_an_export(folder, saved, tmp_path):
    theirs = load_model(folder)
    assert logit_gap(saved.model, theirs, IDS) < 1e-4
    assert logit_gap(lambda ids: decoded_logits(saved.model, IDS), theirs, IDS) < 1e-4
    command("export", "--model", folder, "--format", "transformers", "--out", tmp_path / "out")
    exported = load_model(tmp_path / "out")
    assert type(exported) is type(theirs)
    assert logit_gap(lambda ids: exported(ids).logits, theirs, IDS) < 1e-4


def test_a_batch_decodes_as_single_requests_do_and_int8_stays_close(folder, saved):
    requests = [Request(IDS[:length], 12, -1) for length in (2, 20, 9)]
    alone = [generate_ids(saved.model, [request], None)[0] for request in requests]
    assert generate_ids(saved.model, requests, None) == alone
    rounded = quantize_model(type(saved.model).from_weights(saved.model.config, saved.model.state_dict(), ""), "int8")
    expected = saved.model(torch.tensor([IDS]))[0]
    assert (decoded_logits(rounded, IDS) - expected).norm() < 0.15 * expected.norm()


def test_a_lora_run_learns_and_loads_in_peft(folder, chat_file, tmp_path):
    flags = "--config", "finetune", "--run-dir", tmp_path / "run", "--init", folder, "--chat", chat_file, "--steps", 3
    changes = {"lora_rank": 2, "lr": 0.01, "warmup_steps": 0, "sample_tokens": 1, "batch_size": 2, "eval_every": 3}
    command("fit", *flags, *sets({"device": "cpu", "precision": "fp32"} | {f"sft.{k}": changes[k] for k in changes}))
    summary = read_json(tmp_path / "run/sft/summary.json")
    assert summary["val_loss"] < summary["initial_val_loss"]
    command("export", "--run-dir", tmp_path / "run", "--format", "peft", "--out", tmp_path / "peft")
    assert read_json(tmp_path / "peft/adapter_config.json")["base_model_name_or_path"] == str(folder)
    theirs = PeftModel.from_pretrained(load_model(folder), tmp_path / "peft")
    assert logit_gap(open_model(str(tmp_path / "run")).model, theirs, IDS) < 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about biases
def test_an_adapter_that_peft_saved_gives_its_logits(folder, tmp_path):
    options = {"target_modules": "all-linear", "use_dora": True, "bias": "all", "modules_to_save": ["input_layernorm"]}
    theirs = get_peft_model(load_model(folder), LoraConfig(r=4, lora_alpha=6, **options)).eval()
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    theirs.save_pretrained(tmp_path)
    assert logit_gap(open_model(str(tmp_path)).model, theirs, IDS) < 1e-4


@pytest.mark.parametrize(("lr", "expected"), [(None, 1e-4 * 0.14), (3e-4, 3e-4)])
def test_small_weights_get_a_lower_rate_unless_one_is_set(chat_file, tmp_path, lr, expected):
    """RMS 0.002 at width 32 is as Granite's 0.012 at 1,024, whose held-out loss the full rate raises."""
    file = save_model(tmp_path / "in") / "model.safetensors"
    save_file({name: weight * 0.01 for name, weight in load_file(file).items()}, file)
    overrides = {"sft.lr": lr, "sft.lora_rank": None}
    settings = api.load_settings("finetune", init=file.parent, chat=chat_file, overrides=overrides)
    assert api.SFTModule(settings).recipe.lr == pytest.approx(expected)


@pytest.mark.llama_cpp
def test_llama_cpp_runs_a_gemma_whose_layers_all_slide(tmp_path):
    folder = gemma3(tmp_path / "in")
    test_llama_cpp_gives_the_prompts_and_greedy_tokens_of_transformers(folder, open_model(str(folder)), tmp_path)


@pytest.mark.llama_cpp
def test_llama_cpp_gives_the_prompts_and_greedy_tokens_of_transformers(folder, saved, tmp_path):
    if windowed := saved.model.config.family == "mistral":  # its context ends with its window, so that is widened
        folder = mistral(tmp_path / "wide")
        edit_json(folder / "config.json", sliding_window=400)
    said = command("export", "--model", folder, "--format", "gguf", "--out", tmp_path / "gguf").err
    assert ("the context ends at 400 tokens" in said) == windowed
    tokenizer, prompt = saved.tokenizer, our_prompt(saved, CHATS[0])
    broken = [token for token in range(tokenizer.vocab_size) if "\ufffd" in tokenizer.decode([token])]
    banned = [*tokenizer.chat_format.control_ids, *broken]
    with serving(tmp_path / "gguf", *F32_ATTENTION) as server:
        for turns in (CHATS[1], CHATS[2], [{"role": "system", "content": "Be kind. "}, *chat("Hi", "Yes", "Bye")]):
            document = [tokenizer.chat_format.document_start, *tokenizer.encode(turns[-1]["content"])]
            is_base_model = saved.model.config.family == "granitemoehybrid"
            assert server.prompt_ids(turns) == (document if is_base_model else our_prompt(saved, turns))
        ids, text, log_probabilities = server.greedy(prompt, 40, banned)
    expected = load_model(folder)(torch.tensor([prompt + ids[:-1]])).logits[0, -40:].log_softmax(-1)
    assert ids == expected.index_fill(1, torch.tensor(banned), -torch.inf).argmax(-1).tolist()
    assert log_probabilities == pytest.approx(expected[range(40), ids].tolist(), abs=5e-3)
    assert text == tokenizer.decode(ids)


def test_gemmas_older_config_keys_and_a_bundle_give_the_same_model(tmp_path):
    older = gemma3(tmp_path / "older")
    changes = {"rope_theta": 300.0, "rope_local_base_freq": 20.0, "sliding_window_pattern": 2}
    edit_json(older / "config.json", "rope_parameters", "layer_types", "_sliding_window_pattern", **changes)
    command("export", "--model", older, "--out", tmp_path / "bundle")
    back = open_model(str(tmp_path / "bundle"))
    assert logit_gap(back.model, load_model(older), IDS) < 1e-4
