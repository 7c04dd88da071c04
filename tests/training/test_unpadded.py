"""Chats in one row without padding must give what each gives alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import GPT, Example, ModelConfig, read_json, trained_inputs

from niels_gpt.data.varlen import VarlenAttention, varlen_rows
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.batch import MicroBatch, supports_varlen

SHAPE = {"vocab_size": 50, "n_layers": 2, "d_model": 32, "n_heads": 4, "n_kv_heads": 2, "d_ff": 64, "max_seq_len": 64}
LLAMA = ModelConfig.from_dict(SHAPE, "test")
SLIDING = replace(LLAMA, family="gemma3_text", sliding_window=4, sliding_layers=[0], qk_norm=True)


def examples(shared, answer_from):
    rng = np.random.default_rng(0)
    rows = [np.r_[:shared, 40 + length, rng.integers(40, size=length)].astype(np.uint16) for length in (9, 3, 1, 7, 8)]
    return [Example(ids, np.arange(len(ids)) >= answer_from) for ids in rows]


@pytest.mark.parametrize("config", [LLAMA, SLIDING], ids=["llama", "sliding"])
@pytest.mark.parametrize(("shared", "answer_from", "saved"), [(0, 1, 0), (5, 6, 5), (5, 3, 2)])
def test_the_gradients_are_those_of_each_chat_alone(config, shared, answer_from, saved):
    torch.manual_seed(0)
    model, talks = GPT(config), examples(shared, answer_from)
    batches = [MicroBatch.of(*row) for row in varlen_rows(talks, 25)]
    computed = sum(batch.inputs.numel() for batch in batches)
    assert computed == sum(len(ids) - 1 for ids, _ in talks) - saved * (len(talks) - len(batches))
    assert len(batches) == 2
    ours = [F.cross_entropy(model.lm_head(one.hidden_states(model)), one.targets, reduction="none") for one in batches]
    rows = [torch.from_numpy(ids.astype(np.int64)) for ids, _ in talks]
    plain = [F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none")[answer_from - 1 :] for ids in rows]
    torch.testing.assert_close(torch.cat(ours), torch.cat(plain))
    gradients = (torch.autograd.grad(torch.cat(losses).mean(), list(model.parameters())) for losses in (ours, plain))
    torch.testing.assert_close(*gradients)


def flash_attention(q, k, v, query_starts, key_starts, most_queries, most_keys, dropout, causal, **options):
    """What CUDA's operator is documented to compute."""
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (most_queries, most_keys) == (query_starts.diff().max(), key_starts.diff().max())
    assert options["window_size_right"] == 0
    chat_of_query, chat_of_key = (torch.repeat_interleave(starts.diff()) for starts in (query_starts, key_starts))
    distance = (torch.arange(len(q)) + (key_starts - query_starts)[chat_of_query + 1])[:, None] - torch.arange(len(k))
    mask = (chat_of_query[:, None] == chat_of_key) & (distance >= 0)
    mask &= causal or distance <= options["window_size_left"]
    y = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), mask, enable_gqa=True)
    return y.transpose(0, 1), *(torch.empty(0) for _ in range(4))


@torch.no_grad()
def test_flash_attention_is_asked_for_the_same(monkeypatch):
    model, (batch,) = GPT(SLIDING), (MicroBatch.of(*row) for row in varlen_rows(examples(5, 6), 99))
    expected = batch.hidden_states(model)
    monkeypatch.setattr(VarlenAttention, "_one_by_one", VarlenAttention._flash)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_attention)
    torch.testing.assert_close(batch.hidden_states(model), expected)


@pytest.mark.parametrize(
    ("kind", "precision", "flash", "expected"),
    [
        ("cuda", "bf16", True, True),
        ("cuda", "bf16", False, False),
        ("cuda", "fp16", True, False),
        ("mps", "bf16", True, False),
    ],
)
def test_a_gpu_takes_such_rows_only_with_flash_attention(monkeypatch, kind, precision, flash, expected):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: flash)
    assert supports_varlen(GPT(LLAMA), PrecisionConfig(torch.device(kind), precision, "")) == expected


def test_fit_computes_a_system_turn_once_in_a_step(fit, tmp_path, monkeypatch):
    computed = trained_inputs(monkeypatch, "sft")
    fit("run", "--steps", 2, "--system", "Answer in a few words. " * 3)
    computed_tokens = sum(inputs.numel() for inputs in computed)
    assert 0 < computed_tokens < 0.7 * read_json(tmp_path / "run/sft/summary.json")["tokens"]
