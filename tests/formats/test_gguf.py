"""GGUF export: the files themselves, and the models as the real llama.cpp runs them."""

import hashlib
from dataclasses import replace

import gguf
import pytest
import torch
from gguf_models import CHATS, own_tokenizer, random_model, same_but_for_ties
from helpers import UserError, export_gguf, generate, load_bundle, open_model
from llama_cpp import F32_ATTENTION, serving
from tiny_transformers import LLAMA3_ROPE

from niels_gpt import api
from niels_gpt.formats.gguf.writer import round_weights

WHO = [{"role": "user", "content": "Who are you?"}]


def continuations(saved, server, messages, count):
    """What llama.cpp generates, and our log-probabilities and greedy choice at each of its steps."""
    tokenizer = saved.tokenizer
    prompt = tokenizer.chat_format.encode_prompt(messages, tokenizer.encode)
    # llama-server would stop at a control id, and fails on an answer that is not valid UTF-8.
    broken = [token for token in range(tokenizer.vocab_size) if "\ufffd" in tokenizer.decode([token])]
    banned = [*tokenizer.chat_format.control_ids, *broken]
    ids, text, log_probabilities = server.greedy(prompt, count, banned)
    assert len(ids) == count
    assert text == tokenizer.decode(ids)
    with torch.no_grad():
        ours = saved.model(torch.tensor([prompt + ids[:-1]]))[0, -count:].log_softmax(dim=-1)
    error = (ours[range(count), ids] - torch.tensor(log_probabilities)).abs().max().item()
    return ids, ours.index_fill(1, torch.tensor(banned), -torch.inf).argmax(dim=-1).tolist(), error


def assert_runs_as_ours(saved, folder):
    export_gguf(saved, folder, "f32")
    with serving(folder, *F32_ATTENTION) as server:
        for messages in CHATS:
            prompt = saved.tokenizer.chat_format.encode_prompt(messages, saved.tokenizer.encode)
            their_prompt = server.prompt_ids(messages)
            assert same_but_for_ties(saved.tokenizer, prompt, their_prompt)
            assert sorted(prompt) == sorted(their_prompt)  # here a tie may only reorder the pieces of a run
            theirs, ours, error = continuations(saved, server, messages, 80)
            assert theirs == ours
            assert error < 1e-3


def storage_types(folder):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}


@pytest.mark.llama_cpp
def test_trained_models_give_the_same_prompt_ids_and_greedy_tokens(trained_variants, tmp_path):
    for name, checkpoint in trained_variants.items():
        as_chat_model = replace(open_model(str(checkpoint)), base={"name": "chat", "licence": None})
        assert_runs_as_ours(as_chat_model, tmp_path / name)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    "shape",
    [
        {"head_dim": 24, "n_kv_heads": 1, "rope_theta": 500.0, "norm_eps": 0.01},
        {"head_dim": 24, "qk_norm": True, "tie_embeddings": True},
        {"rope_scaling": LLAMA3_ROPE},
    ],
    ids=["llama", "qwen3", "llama3"],
)
def test_the_shapes_of_imported_models_run_as_ours(shape, tmp_path):
    assert_runs_as_ours(random_model(own_tokenizer("bpe"), **shape), tmp_path / "gguf")


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("dtype", "tolerance"), [("f16", 0.02), ("bf16", 0.2), ("q8_0", 0.4), ("q4_0", 0.4)])
def test_llama_cpp_computes_the_model_with_rounded_weights(dtype, tolerance, tmp_path):
    saved = random_model(own_tokenizer("bpe"), d_ff=80)
    export_gguf(saved, tmp_path / "gguf", dtype)
    round_weights(saved.model, dtype)
    with serving(tmp_path / "gguf") as server:
        _, _, error = continuations(saved, server, WHO, 64)
    assert 0 < error < tolerance


@pytest.mark.llama_cpp
def test_a_chat_request_gets_the_bundles_answer_and_stops(chat_run, tmp_path):
    api.export(run_dir=chat_run, out=tmp_path / "bundle")
    expected = generate(*load_bundle(tmp_path / "bundle"), WHO)
    assert expected["stop_reason"] == "eos" and not expected["empty_output"]
    for source in (chat_run, tmp_path / "bundle"):
        api.export(model=source, format="gguf", out=tmp_path / "gguf")
        with serving(tmp_path / "gguf") as server:
            answer = server.post("/v1/chat/completions", messages=WHO)
        assert answer["choices"][0]["message"]["content"] == expected["output_text_for_scoring"]
        assert answer["choices"][0]["finish_reason"] == "stop"
        assert answer["usage"]["prompt_tokens"] == len(expected["prompt_token_ids"])


@pytest.mark.llama_cpp
@pytest.mark.download
def test_smollm2_gives_the_same_prompt_ids_and_answer(tmp_path):
    saved = open_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    expected = generate(saved.model, saved.tokenizer.runtime, question, cap=64)
    export_gguf(saved, tmp_path / "gguf", "f32")
    with serving(tmp_path / "gguf", *F32_ATTENTION) as server:
        for messages in [question, *CHATS]:
            prompt = saved.tokenizer.chat_format.encode_prompt(messages, saved.tokenizer.encode)
            assert server.prompt_ids(messages) == prompt
        (choice,) = server.post("/v1/chat/completions", messages=question)["choices"]
    (tmp_path / "gguf" / "model.gguf").unlink()  # half a gigabyte, which pytest would keep
    assert "Paris" in choice["message"]["content"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (expected["output_text_for_scoring"], "stop")


def test_the_folder_is_whole_and_the_same_every_time(tmp_path):
    saved = random_model(own_tokenizer("unigram"))
    export_gguf(saved, tmp_path / "first", "q8_0")
    export_gguf(saved, tmp_path / "second", "f16")
    export_gguf(saved, tmp_path / "second", "q8_0")
    lines = (tmp_path / "first/SHA256SUMS").read_text().splitlines()
    sums = {name: digest for digest, name in map(str.split, lines)}
    assert sums.keys() == {"model.gguf", "Modelfile", "README.md"}
    assert sums == {name: hashlib.sha256((tmp_path / "second" / name).read_bytes()).hexdigest() for name in sums}
    assert "## Model card" in (tmp_path / "first" / "README.md").read_text()


def test_a_folder_of_the_users_is_left_alone(tmp_path):
    (tmp_path / "model.gguf").write_text("mine")
    with pytest.raises(UserError, match="left alone"):
        export_gguf(random_model(own_tokenizer("bpe")), tmp_path, "f32")
    assert (tmp_path / "model.gguf").read_text() == "mine"


@pytest.mark.parametrize("dtype", ["f16", "q8_0", "q4_0"])
def test_matrices_that_do_not_fit_a_type_get_a_wider_one(dtype, tmp_path, capsys):
    saved = random_model(own_tokenizer("bpe"), d_ff=80)
    saved.model.state_dict()["blocks.1.mlp.w3.weight"][0, 0] = -1e7
    export_gguf(saved, tmp_path / "gguf", dtype)
    types, said = storage_types(tmp_path / "gguf"), capsys.readouterr().err
    assert types["blk.0.ffn_up.weight"] == dtype.upper()
    assert types["blk.0.ffn_down.weight"] == "F16"
    assert types["blk.1.ffn_up.weight"] == types["output_norm.weight"] == "F32"
    assert "too large for F16 are stored as F32 (1 of them)" in said
    assert ("do not divide by 32 are stored as F16 (2 of them)" in said) == (dtype != "f16")
    assert types["output.weight"] == ("F16" if dtype == "f16" else "Q8_0")


def test_qk_norm_with_rope_scaling_is_refused(tmp_path):
    saved = random_model(own_tokenizer("bpe"), qk_norm=True, rope_scaling=LLAMA3_ROPE)
    with pytest.raises(UserError, match="Qwen3-type model with Llama 3's rope_scaling"):
        export_gguf(saved, tmp_path / "gguf", "f32")


@pytest.mark.parametrize(("kind", "template_writes_bos"), [("unigram", True), ("bpe", False)])
def test_the_modelfile_makes_for_one_bos_and_a_stop(kind, template_writes_bos, tmp_path):
    tokenizer = own_tokenizer(kind)
    export_gguf(random_model(tokenizer), tmp_path, "f32")
    recipe = (tmp_path / "Modelfile").read_text()
    adds_bos = gguf.GGUFReader(tmp_path / "model.gguf").fields["tokenizer.ggml.add_bos_token"].contents()
    assert (tokenizer.sentinels[2] in recipe, adds_bos) == (template_writes_bos, not template_writes_bos)
    assert {f'PARAMETER stop "{tokenizer.sentinels[3]}"', "PARAMETER num_ctx 512"} < {*recipe.splitlines()}
