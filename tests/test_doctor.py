"""`doctor`, on smaller models than its own."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import command
from torch.nn.attention import SDPBackend, sdpa_kernel

from niels_gpt.autotune import diagnostics
from niels_gpt.data.varlen import VarlenAttention


def shrink_doctor(patch):
    small = {"n_layers": 1, "d_model": 32, "n_heads": 4, "n_kv_heads": 2, "d_ff": 64, "max_seq_len": 32}
    patch.setattr(diagnostics, "SMALL", small)
    patch.setattr(diagnostics, "DECODED", replace(diagnostics.DECODED, vocab_size=64, **small))
    patch.setattr(diagnostics, "VOCABULARY", 300)
    patch.setattr(diagnostics, "TIMED_SECONDS", 0.01)
    patch.setattr(diagnostics.psutil, "cpu_percent", lambda seconds: 0)


@pytest.fixture(autouse=True)
def small_cpu(monkeypatch, tmp_path):
    shrink_doctor(monkeypatch)
    monkeypatch.setattr(diagnostics, "device_counts", lambda: {"cpu": 1})
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.chdir(tmp_path)


def test_a_sound_machine_passes_with_figures_and_nothing_private(tmp_path):
    out = command("doctor", "--json").out
    found = json.loads(out)
    assert found["versions"]["torch"] == torch.__version__
    assert {(*check, check["ok"]) for check in found["checks"]} == {("name", "ok", "detail", True)}
    (cpu,) = found["devices"]
    (run,) = cpu["training"]
    assert run["attention"] == {"plain": "flash", "packed": "flash"}
    # Six operations for each weight of a product, and for each of the 32 x 32 of attention's causal half.
    operations = 6 * (32 * (64 + 32 + 3 * 64) + 32 * diagnostics.VOCABULARY + 32 * 32)
    assert run["share_of_peak"] == pytest.approx(run["tokens_per_second"] * operations / run["peak_flops"])
    assert cpu["decoding"]["tokens_per_second"] > 0
    assert str(tmp_path) not in out
    assert not list(tmp_path.iterdir())


def test_the_kernel_that_is_named_is_the_one_that_ran():
    with sdpa_kernel(SDPBackend.MATH):
        assert "math for text, math for packed chats" in command("doctor").out
    with pytest.raises(ValueError, match="far more memory"):
        diagnostics.judge_kernels("cuda", "flash", "math")


def test_chats_are_laid_out_as_fit_does_it(monkeypatch):
    def flash(q, *_, **__):
        return q.clone(), *(torch.empty(0) for _ in range(4))

    monkeypatch.setattr(diagnostics, "needs_explicit_mask", lambda *_: False)
    monkeypatch.setattr(VarlenAttention, "_one_by_one", VarlenAttention._flash)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash)
    assert "flash for text, varlen for packed chats" in command("doctor").out


def test_each_fault_fails_its_check_with_the_cure_and_the_others_go_on(monkeypatch):
    attention = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *qkv, **_: attention(*qkv, enable_gqa=True))
    monkeypatch.setattr(diagnostics, "gpu_fault", lambda index: "Found a V100.\npip install torch")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2e8))
    out = command("doctor", code=1).out
    failed = [line[6:].split("  ")[0] for line in out.splitlines() if line.startswith("FAIL")]
    assert failed == ["disk", "GPU", "cpu fp32 self-check", "cpu decoding"]
    assert all(part in out for part in ("Only 0.2 GB", "pip install torch", "Upgrade torch", "ok    memory"))


def test_advice_follows_from_the_findings():
    def device(name, **speeds):
        runs = [{"precision": key, "compiled": False, "tokens_per_second": speed} for key, speed in speeds.items()]
        return {"device": name, "precision": "bf16", "training": runs}

    assert diagnostics.advice([device("mps:0", bf16=10, fp32=11), device("cpu", bf16=1, fp32=2)], 0.1, 8) == []
    assert "devices=2" in str(diagnostics.advice([device("cuda:0"), device("cuda:1"), device("cpu")], 0, 0))
    notes = str(diagnostics.advice([device("cpu", bf16=10, fp32=15)], 0.6, 8))
    assert all(part in notes for part in ("precision=fp32, which is 1.5 times", "all 8 cores", "60% of the CPU"))
