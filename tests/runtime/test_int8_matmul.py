"""Products with rounded inputs: alone, in decoding, and in LoRA's training."""

import copy

import pytest
import torch
from gguf_models import own_tokenizer, random_model
from helpers import chats, quantize_model, read_lines, weights, write_chats
from tiny_transformers import save_model

from niels_gpt import api
from niels_gpt.runtime import int8_matmul
from niels_gpt.runtime.int8_matmul import Int8Matmul, has_int8_matmul
from niels_gpt.runtime.kernels import for_decoding

pytestmark = pytest.mark.skipif(not has_int8_matmul(1024, 1024), reason="needs FBGEMM on an x86 CPU")


def error(found, exact):
    return (found - exact).norm(dim=-1) / exact.norm(dim=-1)


@pytest.fixture
def small_matrices(monkeypatch):
    monkeypatch.setattr(int8_matmul, "LEAST_WEIGHTS", 0)


def test_an_outlier_or_a_large_row_does_not_spoil_the_others():
    torch.manual_seed(0)
    weight, x = torch.randn(100, 512), torch.randn(2, 5, 512) * torch.logspace(-6, 6, 5)[:, None]
    x[..., 7] *= 30
    weight[:, 7] = 0  # so the result rests on the small inputs
    assert error(Int8Matmul(weight)(x), x @ weight.T).max() < 0.07


def test_a_row_of_zeros_stays_zero_and_one_that_is_not_finite_stays_so():
    x = torch.ones(4, 64) * torch.tensor([0, torch.nan, torch.inf, 1])[:, None]
    zero, nan, infinite, plain = Int8Matmul(torch.ones(3, 64))(x)
    assert zero.abs().max() < 1e-20 and not nan.isfinite().any() and not infinite.isfinite().any()
    assert plain.tolist() == pytest.approx([64] * 3, rel=0.02)


@torch.no_grad()
def test_only_the_native_profile_rounds_a_prompt_and_only_a_little(small_matrices):
    model, ids = random_model(own_tokenizer("unigram"), d_ff=96).model, torch.arange(7, 1000, 31)[None]
    quantized = quantize_model(copy.deepcopy(model), "int8")
    exact = quantized(ids)
    assert 1e-3 < error(for_decoding(quantized, "fp32_native")(ids), exact).mean() < 0.1
    assert error(for_decoding(quantized, "fp32_math")(ids), exact).max() < 1e-4


def test_lora_learns_as_in_fp32_and_leaves_the_frozen_weights_exact(small_matrices, tmp_path):
    base = save_model(tmp_path / "base", hidden_size=64, head_dim=16, intermediate_size=96)
    table, losses = write_chats(tmp_path / "chats.jsonl", chats(60)), []
    for int8 in (False, True):
        run, values = tmp_path / str(int8), {"sft.lora_int8": int8, "sft.log_every": 1, "precision": "fp32"}
        api.fit("task", stage="sft", init=base, chat=table, steps=12, run_dir=run, overrides=values | {"device": "cpu"})
        losses.append([line["train_loss"] for line in read_lines(run / "sft/metrics.jsonl") if "train_loss" in line])
    assert losses[0] != losses[1] and losses[1] == pytest.approx(losses[0], rel=0.02)
    assert losses[1][-1] < losses[1][0] - 0.1
    plain, rounded = (weights(tmp_path / f"{int8}/sft/last.ckpt") for int8 in (False, True))
    assert plain.keys() == rounded.keys()
    assert all(plain[name].equal(rounded[name]) for name in plain if name.endswith("qkv.weight"))
