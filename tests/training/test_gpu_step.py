"""What a step does for the sake of a GPU, shown on the CPU."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    GPT,
    SHORT_CUTS,
    WIRED,
    Example,
    ModelConfig,
    add_callback,
    before_step,
    pack,
    poison_gradient,
    read_json,
    read_lines,
    weights,
)
from torch.utils.flop_counter import FlopCounterMode

from niels_gpt.training import amp
from niels_gpt.training.batch import MicroBatch
from niels_gpt.training.callbacks import logs
from niels_gpt.training.callbacks.base import StepCallback
from niels_gpt.training.losses import _compiled_errors
from niels_gpt.training.measure import published_peak_flops
from niels_gpt.training.speedups import bf16_residual

SHAPE = {"vocab_size": 50, "n_layers": 1, "d_model": 32, "n_heads": 4, "n_kv_heads": 2, "d_ff": 64, "max_seq_len": 64}
CONFIG = ModelConfig.from_dict(SHAPE, "test")
PRETRAIN = "--stage", "pretrain"


@pytest.fixture
def graphs(monkeypatch):
    """Those that `torch.compile` captures. A break in one is an error."""
    captured = []

    def backend(graph, inputs):
        captured.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    yield captured
    torch.compiler.reset()
    _compiled_errors.cache_clear()


@pytest.mark.parametrize("packed", [True, False])
def test_a_gpu_gets_no_grouped_heads_since_only_its_math_kernel_always_takes_them(monkeypatch, packed):
    heads = []
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, **_: heads.append(k.size(1)) or q)
    for device in ("cpu", "meta"):
        ids = torch.zeros(1, 8, dtype=torch.long, device=device)
        GPT(CONFIG).to(device).hidden_states(ids, ids if packed else None)
    assert heads == [2, 4]


def test_a_block_is_one_graph_at_any_length(graphs):
    model = GPT(CONFIG)
    model.blocks[0].compile()
    for length in (8, 12, 20, 33):
        model(torch.zeros(2, length, dtype=torch.long))
    assert len(graphs) == 2  # for the first length, and for all others


def test_a_wholly_compiled_step_gives_the_same_weights_and_is_captured_once(fit, tmp_path, monkeypatch, graphs):
    changes, counts = {"pretrain.weight_decay": 0.1, "model.d_ff": 32}, []
    fit("eager", *PRETRAIN, "--steps", 4, changes=changes)
    monkeypatch.setattr(amp, "MEMORY_BOUND_DEVICES", {"cpu"})
    before_step(monkeypatch, lambda module: counts.append(len(graphs)))
    fit("compiled", *PRETRAIN, "--steps", 4, changes=changes | {"compile": "true"})
    assert counts == [0, *[len(graphs)] * 3]
    for part in ("scaled_dot_product_attention", "softmax", "lerp_", "baddbmm", "sub_"):
        assert any(part in graph.code for graph in graphs)
    torch.testing.assert_close(*(weights(tmp_path / name / "pretrain/last.ckpt") for name in ("eager", "compiled")))


def test_the_speed_ups_of_a_large_run_compile_nothing_after_the_first_step(fit, monkeypatch, graphs):
    changes, counts = SHORT_CUTS | WIRED | {"pretrain.short_context": "null", "pretrain.batch_size": 64}, []
    monkeypatch.setattr(amp, "MEMORY_BOUND_DEVICES", {"cpu"})
    before_step(monkeypatch, lambda module: counts.append(len(graphs)))
    fit("compiled", *PRETRAIN, "--steps", 4, changes=changes | {"compile": "true"})
    assert counts == [0, *[len(graphs)] * 3]
    assert graphs


def test_a_bf16_residual_stream_learns_as_well(fit, tmp_path, monkeypatch):
    streams = []

    def watch_blocks(trainer, module):
        for block in module.model.blocks:
            block.register_forward_pre_hook(lambda block, inputs: streams.append(inputs[0].dtype))

    add_callback(monkeypatch, on_fit_start=watch_blocks)
    with monkeypatch.context() as patch:
        patch.setattr(bf16_residual, "residual_dtype", lambda precision: None)
        fit("wide", *PRETRAIN, "--steps", 10, changes={"precision": "bf16"})
    assert set(streams) == {torch.float32}
    fit("narrow", *PRETRAIN, "--steps", 10, changes={"precision": "bf16"})
    assert streams.count(torch.bfloat16) == 10 * 2  # steps and layers; validation keeps FP32
    wide, narrow = (read_json(tmp_path / name / "pretrain/summary.json")["val_loss"] for name in ("wide", "narrow"))
    assert narrow == pytest.approx(wide, abs=0.02)


def test_buckets_leave_few_shapes():
    rng, shapes, padding = np.random.default_rng(0), {False: set(), True: set()}, []
    for _ in range(110):
        lengths = rng.lognormal(5, 0.8, 8).clip(10, 2048).astype(int)
        examples = [Example(np.ones(length, int), np.arange(length) > length // 2) for length in lengths]
        for bucketed, seen in shapes.items():
            (part,) = pack(examples, 4096, bucketed).micro_batches(16_384)
            batch = MicroBatch.of(*part, bucketed=bucketed)
            seen |= {batch.inputs.shape, len(batch.targets)}
        padding.append(1 - lengths.sum() / batch.inputs.numel())
    assert len(shapes[True]) < 30 < 100 < len(shapes[False])
    assert np.mean(padding) < 0.2


def test_buckets_do_not_change_the_update(fit, tmp_path, monkeypatch):
    fit("tight", "--steps", 3)
    monkeypatch.setattr("niels_gpt.training.module.supports_varlen", lambda *_: False)
    fit("bucketed", "--steps", 3)
    tight, bucketed = (read_json(tmp_path / name / "sft/summary.json") for name in ("tight", "bucketed"))
    assert bucketed["padding_fraction"] > tight["padding_fraction"] == 0
    assert bucketed["val_loss"] == pytest.approx(tight["val_loss"], abs=1e-4)


def test_losses_that_are_read_late_still_stop_a_run_before_it_saves(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(StepCallback, "may_read_metrics", StepCallback.step_is_logged)
    before_step(monkeypatch, lambda module: module.global_step >= 32 and poison_gradient(module, torch.nan))
    changes = {"pretrain.log_every": 100, "pretrain.eval_every": 32}
    assert "32 gradients in a row" in fit("run", *PRETRAIN, "--steps", 99, changes=changes, code=2).err
    assert torch.load(tmp_path / "run/pretrain/last.ckpt", weights_only=True)["global_step"] == 32


def test_the_share_of_the_peak_counts_the_products_that_torch_counts(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "peak_flops", lambda precision: 1e10)
    fit("run", *PRETRAIN, "--steps", 3)
    model = GPT(
        ModelConfig.from_dict(read_json(tmp_path / "run/pretrain/resolved_settings.json")["record"]["model"], "")
    )
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 32, dtype=torch.long)).sum().backward()
    attention = 2 * 3 * 2 * 32 * 32  # layers, passes, products, width and keys, of which a query sees half
    per_token = counter.get_flop_counts()["Global"][torch.ops.aten.mm] / 32 + attention
    lines = read_lines(tmp_path / "run/pretrain/metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 3]
    for line in lines:
        assert line["share_of_peak"] == pytest.approx(line["tokens_per_second"] * per_token / 1e10)
    assert f"<dd>{np.mean([line['share_of_peak'] for line in lines]):.0%}</dd>" in (
        tmp_path / "run/report.html"
    ).read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_a_published_peak_is_taken_only_for_that_very_card(name, teraflops):
    assert published_peak_flops(name, "bf16") == (teraflops and teraflops * 1e12)
