"""Importing weights and shapes, against tiny models that Transformers wrote."""

import json
import shutil
import sys

import pytest
import torch
from helpers import CONTROL_NAMES, UserError, command, open_model, python, write_sums
from huggingface_hub import ModelCard
from huggingface_hub.utils import are_progress_bars_disabled, tqdm
from safetensors.torch import load_file, save_file
from tiny_transformers import LLAMA3_ROPE, TEXTS, byte_level, edit_json, load_model, logit_gap, our_prompt, save_model

IDS = list(range(3, 300, 2))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tiny")


def edit_weights(folder, changes):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
    kept = {name: tensor for name, tensor in weights.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="untied"),
        pytest.param({"tie_word_embeddings": True, "num_key_value_heads": 4, "dtype": "float16"}, id="tied-f16"),
        pytest.param({"dtype": "bfloat16", "saving": {"max_shard_size": "10KB"}}, id="sharded-bf16"),
        pytest.param({"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}, "rms_norm_eps": 0.1}, id="llama3"),
        pytest.param({"kind": "qwen3", "head_dim": 16, "tie_word_embeddings": True, "padding": 21}, id="qwen3-padded"),
    ],
)
def test_logits_are_those_of_transformers(tmp_path, options):
    saved = open_model(str(save_model(tmp_path, **options)))
    assert (tmp_path / "model.safetensors.index.json").exists() == ("saving" in options)
    assert saved.model.config.vocab_size == saved.tokenizer.vocab_size + options.get("padding", 0)
    assert saved.untrained_ids == []
    assert logit_gap(saved.model, load_model(tmp_path), IDS) < 1e-4


def test_the_keys_and_tensors_of_older_versions_are_read(folder):
    dropped = ["rope_parameters", "head_dim", "tie_word_embeddings", "mlp_bias", "attention_bias"]
    edit_json(folder / "config.json", *dropped, rope_theta=777, rope_scaling=LLAMA3_ROPE)
    edit_weights(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    assert logit_gap(open_model(str(folder)).model, load_model(folder), IDS) < 1e-4


@pytest.mark.parametrize("wrapper", ["_orig_mod.{}", "module._orig_mod.{}", "{}"])
def test_the_names_that_a_wrapper_leaves_behind_are_read(folder, original, wrapper):
    edit_json(folder / "config.json", architectures=["FSDPLlamaForCausalLM"])
    weights = {
        wrapper.format(name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")): tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(weights, folder / "model.safetensors")
    assert logit_gap(open_model(str(folder)).model, load_model(original), IDS) < 1e-4


def test_a_tied_embedding_may_be_stored_twice_unless_the_copies_differ(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.raises(UserError, match="but they differ"):
        open_model(str(folder))
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].clone()
    edit_weights(folder, {"lm_head.weight": embedding})
    assert torch.equal(open_model(str(folder)).model.lm_head.weight, embedding)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "another architecture .model_type is 'gpt2'"),
        ({"model_type": "mixtral", "num_local_experts": 8}, "uses experts"),
        ({"model_type": "falcon_h1", "mamba_d_state": 16}, "uses state-space layers"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention", "mamba"]}, "uses state-space layers"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2}, "uses experts"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2, "num_local_experts": 0}, "no RoPE"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling must be a positive number"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window of 1 or more"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "soft-capped"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "both directions"),
        ({"model_type": "gemma3_text", "rope_scaling": LLAMA3_ROPE}, "RoPE scaling 'llama3'"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"attention_bias": True}, "biases .attention_bias"),
        ({"mlp_bias": True}, "biases .mlp_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"sliding_window": 128}, "sliding window"),
        ({"model_type": "qwen3", "architectures": None, "use_sliding_window": True}, "sliding window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "RoPE scaling 'yarn'"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "RoPE scaling 'linear'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "RoPE scaling"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial rotary"),
        ({"rope_interleaved": True}, "interleaved"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": 2**16, "vocab_size": 2**22, "intermediate_size": 2**18}, "GiB of memory"),
        ({"vocab_size": 100}, "the model only 100"),
        ({"intermediate_size": 64}, r"mlp.down_proj.weight is \[32, 48\] but should be \[32, 64\]"),
    ],
)
def test_without_transformers_what_we_do_not_compute_is_refused_by_name(folder, changes, named, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        open_model(str(folder))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("model.layers.0.self_attn.q_proj.bias", torch.zeros(32)),
        ("model.layers.1.self_attn.k_proj.weight", None),
        ("model.norm.weight", torch.ones(32, dtype=torch.int8)),
    ],
)
def test_an_odd_tensor_is_refused_by_name(folder, name, tensor):
    edit_weights(folder, {name: tensor})
    with pytest.raises(UserError, match=name):
        open_model(str(folder))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_a_file_that_was_cut_short_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(UserError, match=name):
        open_model(str(folder))


def test_pickled_weights_are_not_read(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="never pickles"):
        open_model(str(folder))


@pytest.mark.parametrize("shard", ["../outside.safetensors", "{outside}", "..\\outside.safetensors", 7])
def test_an_index_cannot_point_outside_its_folder(folder, shard):
    outside = (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    shard = str(outside) if shard == "{outside}" else shard
    index = {"weight_map": dict.fromkeys(load_file(outside), shard)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="no safetensors file in its folder"):
        open_model(str(folder))


def test_importing_needs_no_transformers_and_runs_none_of_the_folders_code(folder):
    for name in ("jinja2.py", "json.py", "modeling_llama.py"):
        (folder / name).write_text("raise SystemExit('the folder ran')")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_llama.Mine"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["modeling_llama.Mine", None]})
    code = "import sys; sys.modules['transformers'] = None; import niels_gpt.formats.load as m; m.open_model('.')"
    assert python("-P", "-c", code, cwd=folder).err.count("own code (auto_map) is not run") == 2


@pytest.mark.parametrize(
    ("readme", "licence"),
    [
        ("---\r\ntags:\r\n- a\r\nlicense: apache-2.0\r\n---\r\nText", "apache-2.0"),
        ("---\nlicense: other\nlicense_name: own-terms\n---\n", "own-terms"),
        ("---\nlicense: [mit, cc0-1.0]\n---\n", "mit, cc0-1.0"),
        ("---\nlicense: [\n---\n", None),
        ("license: mit", None),
    ],
)
def test_the_credit_is_the_bare_name_and_the_stated_licence(folder, readme, licence):
    (folder / "README.md").write_bytes(readme.encode())
    custom = {"custom_licence": True} if "license_name" in readme else {}
    assert open_model(str(folder)).base == {"name": "tiny", "licence": licence} | custom


@pytest.mark.parametrize("stated", [{"license": "other", "license_name": "own-terms"}, {"license": ["mit", "cc0-1.0"]}])
def test_an_export_states_the_licence_as_the_hub_asks(folder, tmp_path, stated):
    (folder / "README.md").write_text(f"---\n{json.dumps(stated)}\n---\n")
    command("export", "--model", folder, "--out", tmp_path / "bundle")
    command("export", "--model", tmp_path / "bundle", "--format", "transformers", "--out", tmp_path / "out")
    assert stated.items() <= ModelCard.load(tmp_path / "out/README.md").data.to_dict().items()


@pytest.mark.parametrize("name", ["typo", "./models/typo", "runs/typo", "here/typo", "a/best.ckpt", "a/b/c", "~/typo!"])
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.model_info", lambda *args, **options: pytest.fail("The hub was asked."))
    (tmp_path / "here").mkdir()
    with pytest.raises(UserError, match=r"does not exist\. Give a run directory"):
        open_model(name)


def test_an_unknown_name_fails_clearly_without_a_network(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="modles/mine does not exist here, and the Hugging Face hub cannot be asked"):
        open_model("modles/mine")


def test_a_download_draws_no_bar_into_a_log_and_leaves_the_users_own_bars_on(original, monkeypatch, capsys):
    def download(hub_id, tqdm_class=tqdm, **options):
        list(tqdm_class(range(3), desc="Fetching"))
        return original

    monkeypatch.setattr("huggingface_hub.model_info", lambda hub_id, timeout: None)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[tqdm.__module__], "progress_bar_states", {})
        assert open_model("someone/model").base["name"] == "someone/model"
        assert not are_progress_bars_disabled()
    assert "Fetching" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "changes"),
    [("config.json", {"rope_scaling": 3}), ("tokenizer_config.json", {"added_tokens_decoder": {"1": {"content": 1}}})],
)
def test_a_value_of_the_wrong_type_gives_no_traceback(folder, name, changes):
    edit_json(folder / name, **changes)
    with pytest.raises(UserError, match="tiny is damaged"):
        open_model(str(folder))


@pytest.fixture
def petitgpt(tmp_path):
    """A bundle laid out as PetitGPT's is, and the Transformers model whose weights it has."""
    tokenizer = byte_level(CONTROL_NAMES)
    reference = load_model(save_model(tmp_path / "llama", "llama", tokenizer, None, {}, tie_word_embeddings=True))
    weights = {"lm_head.weight": reference.lm_head.weight, "norm_f.weight": reference.model.norm.weight}
    for number, layer in enumerate(reference.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        block = {
            "norm1": layer.input_layernorm.weight,
            "norm2": layer.post_attention_layernorm.weight,
            "attn.qkv": torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]),
            "attn.proj": attention.o_proj.weight,
            "mlp.w1": mlp.gate_proj.weight,
            "mlp.w3": mlp.up_proj.weight,
            "mlp.w2": mlp.down_proj.weight,
        }
        weights |= {f"blocks.{number}.{name}.weight": weight for name, weight in block.items()}
    config = {"vocab_size": tokenizer.get_vocab_size(), "n_layers": 2, "d_model": 32, "n_heads": 4, "n_kv_heads": 2}
    config |= {"d_ff": 48, "max_seq_len": 512, "dropout": 0.0, "tie_embeddings": True}
    config |= {"rope_theta": 10000.0, "rope_pct": 1.0}
    folder = tmp_path / "petit"
    folder.mkdir()
    save_file(weights, folder / "model.safetensors", metadata={"tok_emb.weight": "lm_head.weight"})
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "special_tokens_map.json").write_text('{"bos_token": "[BOS]", "eos_token": "[EOS]"}')
    (folder / "inference.py").write_text("raise SystemExit('the folder ran')")
    write_sums(folder)
    return folder, reference


@pytest.mark.parametrize("absent", [[], ["SHA256SUMS", "inference.py", "special_tokens_map.json"]])
def test_a_petitgpt_bundle_opens(petitgpt, absent):
    folder, reference = petitgpt
    for name in absent:
        (folder / name).unlink()
    saved = open_model(str(folder))
    assert logit_gap(saved.model, reference, IDS) < 1e-4
    start, user, *text, assistant = our_prompt(saved, [{"role": "user", "content": TEXTS[-1]}])
    assert [start, user, assistant] == [2, 5, 6]
    assert min(text) > 6 and saved.tokenizer.decode(text) == TEXTS[-1]


def test_a_petitgpt_bundle_is_checked(petitgpt):
    folder, _ = petitgpt
    byte_level().save(str(folder / "tokenizer.json"))
    with pytest.raises(UserError, match=r"tokenizer\.json does not match its checksum"):
        open_model(str(folder))
    (folder / "SHA256SUMS").unlink()
    with pytest.raises(UserError, match=r"must begin with \[PAD\]"):
        open_model(str(folder))
