import copy

import pytest
import torch
import torch.nn.functional as F
from gguf_models import own_tokenizer, random_model
from helpers import Block, SwiGLU, decoded_logits, quantize_model

from niels_gpt.runtime import kernels, quantization
from niels_gpt.runtime.model import Attention, RMSNorm
from niels_gpt.runtime.quantization import Int8Linear


@pytest.fixture(params=["kernel", "missing"])
def kernel(request, monkeypatch):
    """torch's kernel, or a build without it."""
    assert quantization.EMBEDDING_BAG is not None
    if request.param == "missing":
        monkeypatch.setattr(quantization, "EMBEDDING_BAG", None)
        monkeypatch.setattr(kernels, "EMBEDDING_BAG", None)


@pytest.mark.parametrize("shape", [(96, 32), (1, 1), (97, 7), (320, 50)], ids=str)
def test_any_shape_is_rounded_by_half_a_step_and_multiplied_as_rounded(kernel, device, shape, monkeypatch):
    monkeypatch.setattr(quantization, "EXPANDED_WEIGHTS", 2 * 96 * 50)
    torch.manual_seed(0)
    weight = torch.randn(shape) * torch.logspace(2, -3, shape[1])  # inputs differ much in scale
    weight[:, 3:4] = 0
    layer = Int8Linear(weight).to(device)
    assert ((layer.weight.cpu() - weight).abs() <= 1.001 * weight.abs().amax(0) / 255).all()
    for rows in ((), (0,), (1, 1), (3, 1), (2, 9)):
        x = torch.randn(*rows, shape[1], device=device)
        torch.testing.assert_close(layer(x), F.linear(x, layer.weight), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("shape", [(96, 32), (1, 1), (97, 7), (320, 50)], ids=str)
def test_a_few_rows_are_multiplied_as_rounded_without_expanding_the_weights(shape):
    layer = Int8Linear(torch.randn(shape))
    decoding = kernels.Int8BagLinear(layer, kernels.new_scratch())
    for rows in ((1, 1), (3, 1), (1, 4), (5, 1)):
        x = torch.randn(*rows, shape[1])
        torch.testing.assert_close(decoding(x), F.linear(x, layer.weight), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"tie_embeddings": True, "vocab_size": 1056, "d_ff": 100, "qk_norm": True},
        {"family": "qwen2", "n_kv_heads": 1, "head_dim": 6, "norm_eps": 0.5},
        {"family": "mistral", "sliding_window": 5, "sliding_layers": [1]},
        {"family": "gemma3_text", "qk_norm": True},
    ],
    ids=str,
)
@torch.no_grad()
def test_decoding_and_scoring_both_compute_the_fp32_model_with_rounded_weights(kernel, shape):
    model, ids = random_model(own_tokenizer("unigram"), **shape).model, torch.arange(7, 1000, 31)[None]
    quantized, exact = quantize_model(copy.deepcopy(model), "int8"), model(ids)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            assert [tensor.dtype for tensor in quantized.get_submodule(name).state_dict().values()] == [torch.uint8]
            layer.weight.copy_(quantized.get_submodule(name).weight)
    rounded = model(ids)
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.03

    decoded = decoded_logits(quantized, ids[0].tolist())[None]
    scored = quantized.hidden_states(ids) @ quantized.lm_head.weight.T
    for logits in (decoded, scored):
        torch.testing.assert_close(logits, rounded, atol=1e-4, rtol=0)


@pytest.mark.parametrize("change", ["hook", "moved", "layer"])
@torch.no_grad()
def test_a_changed_block_takes_part_in_every_step(change):
    model, ids = quantize_model(random_model(own_tokenizer("unigram")).model, "int8"), list(range(7, 200, 13))
    mlp = model.blocks[1].mlp
    if change == "hook":
        mlp.w2.register_forward_hook(lambda layer, inputs, output: -output)
    elif change == "moved":
        mlp.w1, mlp.w3 = mlp.w3, mlp.w1
    elif change == "layer":
        mlp.w2 = torch.nn.Sequential(mlp.w2, torch.nn.Tanh())
    torch.testing.assert_close(decoded_logits(model, ids), model(torch.tensor([ids]))[0], atol=1e-4, rtol=0)


def parallel_block(self, x, rope, mask, cache):
    return x + self.attn(self.norm1(x), rope, mask, cache) + self.mlp(self.norm2(x))


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize(
    ("layer", "method", "edited"),
    [
        (SwiGLU, "forward", lambda self, x: self.w2(F.gelu(self.w1(x)) * self.w3(x))),
        (Block, "forward", parallel_block),
        (Attention, "rotate", lambda self, x, rope: x),
        (RMSNorm, "forward", lambda self, x: F.layer_norm(x, self.weight.shape, self.weight)),
    ],
)
@torch.no_grad()
def test_an_edit_of_the_models_source_takes_part_in_every_step(monkeypatch, quantize, layer, method, edited):
    model, ids = quantize_model(random_model(own_tokenizer("unigram")).model, quantize), list(range(7, 200, 13))
    before = decoded_logits(model, ids)
    monkeypatch.setattr(layer, method, edited)
    expected = model(torch.tensor([ids]))[0]
    assert (expected - before).abs().max() > 0.01
    torch.testing.assert_close(decoded_logits(model, ids), expected, atol=1e-4, rtol=0)


@pytest.mark.skipif(not quantization.BAG_IS_THREADED, reason="elsewhere a timing chooses the kernel")
@pytest.mark.parametrize("shape", [{}, {"qk_norm": True, "d_ff": 100}, {"family": "qwen2", "n_kv_heads": 1}], ids=str)
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_unedited_blocks_go_on_in_numpy_after_one_comparison(monkeypatch, shape, quantize):
    model, calls, forward = random_model(own_tokenizer("unigram"), **shape).model, [], Block.forward
    monkeypatch.setattr(Block, "forward", lambda *args: calls.append(args) or forward(*args))
    decoded_logits(quantize_model(model, quantize), list(range(7, 200, 13)))
    assert len(calls) == 2 * len(model.blocks)  # the prompt and the first step
