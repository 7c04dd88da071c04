"""The choice of precision and the self-check. Devices that are absent are stood in for."""

import contextlib
import ctypes
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import ModelConfig, SwiGLU, after_forward, before_step, command, read_json, tiny

from niels_gpt.config.settings import validated
from niels_gpt.runtime.devices import decoding_fault, device_of, find_device
from niels_gpt.runtime.kv_cache import RaggedCache
from niels_gpt.runtime.precision import choose_profile
from niels_gpt.runtime.request import PROFILES
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.callbacks.self_check import needs_explicit_mask
from niels_gpt.training.precision import choose_precision, stage_precision, trial_seconds

SHAPE = {"vocab_size": 500, "n_layers": 2, "d_model": 64, "n_heads": 4, "n_kv_heads": 2, "d_ff": 96, "max_seq_len": 64}
CONFIG = ModelConfig.from_dict(SHAPE, "test")
ATTENTION = F.scaled_dot_product_attention


def leaking_attention(*qkv, is_causal=False, **rest):
    return ATTENTION(*qkv, **rest)


@pytest.mark.parametrize(
    ("real", "precision", "profile"), [(True, "bf16", "bf16_native"), (False, "fp16", "fp32_native")]
)
def test_cuda_takes_bf16_only_where_it_is_not_emulated(monkeypatch, real, precision, profile):
    with_card(monkeypatch, "A GPU", (8, 0), 13000, CU130)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: real or including_emulation)
    chosen = choose_precision("auto", "auto")
    assert (chosen.device.type, chosen.precision) == ("cuda", precision)
    assert choose_profile(None, chosen.device) == profile


CU130 = "13.0", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CU126 = "12.6", ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


def with_card(monkeypatch, name, capability, driver, build):
    """What NVIDIA's driver library and torch say of it. A `driver` of 12040 runs CUDA 12.4."""

    def init():
        if driver // 1000 < float(build[0]) // 1:
            raise RuntimeError("The NVIDIA driver on your system is too old")

    library = SimpleNamespace(cuInit=lambda flags: 0)
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda file: library if "cuda" in str(file) else load(file))
    monkeypatch.setattr(torch.version, "cuda", build[0])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(build[0])))
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: build[1])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index=None: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index=None: capability)


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        (("RTX 4090", (8, 9), 12040, CU130), "driver on your system is too old"),
        (("Tesla V100", (7, 0), 13000, CU130), "V100, but this torch has no kernels for its compute capability 7.0"),
        (("RTX 5090", (12, 0), 13000, CU126), "5090, but this torch has no kernels for its compute capability 12.0"),
        (("RTX 3060", (8, 6), 13000, (None, [])), "built without CUDA"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_named_with_the_cause_and_the_cure(monkeypatch, capsys, card, cause):
    cures = [f"pip install torch=={torch.__version__.partition('+')[0]}+{tag} " for tag in ("cu130", "cu126")]
    with_card(monkeypatch, *card)
    assert find_device("cpu").type == "cpu"
    assert not capsys.readouterr().err
    assert find_device("auto").type == find_device("auto").type == "cpu"
    with pytest.raises(ValueError, match="not available") as refusal:
        find_device("cuda")
    for message in (capsys.readouterr().err, str(refusal.value)):
        assert [message.count(part) for part in (cause, *cures)] == [1, 1, 1]


@pytest.mark.parametrize(("capability", "build"), [((8, 9), CU130), ((7, 0), CU126), ((13, 0), CU130)])
def test_a_gpu_runs_kernels_for_an_earlier_one(monkeypatch, capability, build):
    with_card(monkeypatch, "A GPU", capability, 13000, build)
    assert find_device("auto").type == "cuda"


def test_a_night_is_not_spent_on_the_cpu_beside_a_gpu_unless_that_is_asked_for(monkeypatch, fit, tmp_path):
    with_card(monkeypatch, "Tesla V100-SXM2", (7, 0), 13000, CU130)
    refusal = fit("run", "--time", "8h", changes={"device": "auto"}, code=2).err
    assert all(part in refusal for part in ("Tesla V100", "pip install", "--set device=cpu"))
    assert "pip install" in fit("run", "--stage", "pretrain", "--steps", 1, changes={"device": "auto"}).err


def test_a_card_whose_driver_does_not_answer_is_not_a_device(monkeypatch, capsys):
    def fail():
        raise RuntimeError("CUDA unknown error")

    with_card(monkeypatch, "A GPU", (8, 0), 13000, CU130)
    monkeypatch.setattr(torch.cuda, "init", fail)
    assert find_device("auto").type == "cpu"
    message = capsys.readouterr().err
    assert "CUDA unknown error" in message and "nvidia-smi" in message


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize(("bf16_seconds", "precision"), [(0.6, "bf16"), (1.05, "bf16"), (1.2, "fp32")])
def test_mps_takes_bf16_unless_it_is_timed_as_slower(mac, monkeypatch, bf16_seconds, precision):
    monkeypatch.setattr("niels_gpt.training.precision.trial_seconds", lambda device: {"bf16": bf16_seconds, "fp32": 1})
    settings = validated({"device": "mps", "sft": {"lora_rank": 8}})
    assert stage_precision(settings, "pretrain").precision == precision
    assert stage_precision(settings, "sft").precision == "bf16"


def test_the_trial_times_each_precision_and_draws_no_random_numbers(monkeypatch):
    clock, before = [0], torch.get_rng_state()

    def take_time(layer, inputs, output):
        clock[0] += 3 if output.dtype == torch.bfloat16 else 2

    monkeypatch.setattr("niels_gpt.training.measure.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr("niels_gpt.training.precision.TRIAL", replace(CONFIG, n_layers=1, max_seq_len=8))
    with after_forward(SwiGLU, take_time):
        assert trial_seconds.__wrapped__(torch.device("cpu")) == {"bf16": 3, "fp32": 2}
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("given", "high", "low"),
    [({}, 1, 0.8), ({"HIGH": "0.5"}, 0.5, 0.4), ({"HIGH": "0"}, 0, 0.8), ({"LOW": "1.2"}, 1.2, 1.2)],
)
def test_mps_gets_a_low_watermark_that_suits_the_high_one(mac, given, high, low):
    name = "PYTORCH_MPS_{}_WATERMARK_RATIO".format
    os.environ.update({name(mark): ratio for mark, ratio in given.items()})
    find_device("mps")
    assert [float(os.environ[name(mark)]) for mark in ("HIGH", "LOW")] == [high, low]


@pytest.mark.parametrize(
    ("name", "weights", "chosen"), [("auto", 2e7, "cpu"), ("auto", 2e9, "mps"), ("mps", 2e7, "mps")]
)
def test_a_mac_decodes_a_small_model_on_its_cpu(mac, monkeypatch, name, weights, chosen):
    monkeypatch.setattr("niels_gpt.runtime.devices.decoding_fault", lambda device, profile: None)
    assert device_of(name, None, None, weights).type == chosen


@pytest.mark.parametrize("profile", PROFILES)
def test_the_self_check_of_decoding_tells_sound_kernels_from_faulty_ones(monkeypatch, device, profile):
    assert decoding_fault(device, profile) is None
    with monkeypatch.context() as patch:  # a step's keys never reach the cache
        patch.setattr(RaggedCache, "update", lambda self, layer, *_: (self.keys[layer], self.values[layer]))
        assert "logits differ" in decoding_fault(device, profile)
    monkeypatch.setattr(F, "scaled_dot_product_attention", leaking_attention)
    assert decoding_fault(device, profile) or device.type == "mps"  # where decoding always has a mask


@pytest.mark.parametrize(("flag", "precision"), [("avx512_bf16", "bf16"), ("amx_bf16", "bf16"), ("avx512_f", "fp32")])
def test_a_cpu_takes_bf16_only_with_the_instructions(monkeypatch, flag, precision):
    real = torch.cpu.get_capabilities()
    assert flag in real or real["architecture"] != "x86_64"
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {flag: True})
    assert choose_precision("cpu", "auto").precision == precision


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16), ("fp32", torch.float32)]
)
def test_layers_really_compute_in_the_chosen_precision(tmp_path, text_folder, monkeypatch, device, precision, dtype):
    seen = set()

    def note(layer, inputs, output):
        if torch.is_grad_enabled():
            seen.add(output.dtype)

    before_step(monkeypatch, lambda module: [block.mlp.register_forward_hook(note) for block in module.model.blocks])
    changes = {"precision": precision, "device": device.type, "self_check": "never"}
    command("fit", "--stage", "pretrain", "--run-dir", tmp_path, "--text", text_folder, "--steps", 1, *tiny(changes))
    assert seen == {dtype}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_sound_kernels_pass_the_self_check(device, precision):
    assert needs_explicit_mask(PrecisionConfig(device, precision, "test"), CONFIG, 64) in (False, device.type == "mps")


def test_a_run_with_a_leaking_kernel_takes_an_explicit_mask(tmp_path, text_folder, monkeypatch):
    flags = "--stage", "pretrain", "--text", text_folder, "--steps", 10, *tiny({"self_check": "always"})
    command("fit", "--run-dir", tmp_path / "sound", *flags)
    monkeypatch.setattr(F, "scaled_dot_product_attention", leaking_attention)
    log = command("fit", "--run-dir", tmp_path / "leaking", *flags).err
    assert "attention sees future tokens" in log
    assert "passed in fp32 with an explicit attention mask" in log
    sound, leaking = (read_json(tmp_path / name / "pretrain/summary.json")["val_loss"] for name in ("sound", "leaking"))
    assert leaking == pytest.approx(sound, abs=1e-3)


def test_wrong_gradients_in_half_precision_lead_to_fp32(tmp_path, text_folder, monkeypatch):
    def faulty(q, k, v, **rest):
        return ATTENTION(q, k.detach() if k.dtype == torch.bfloat16 else k, v, **rest)

    monkeypatch.setattr(F, "scaled_dot_product_attention", faulty)
    changes = {"self_check": "always", "precision": "bf16"}
    command("fit", "--stage", "pretrain", "--run-dir", tmp_path, "--text", text_folder, "--steps", 1, *tiny(changes))
    record = read_json(tmp_path / "pretrain/resolved_settings.json")["record"]
    assert (record["precision"], record["explicit_mask"]) == ("fp32", False)
    assert "gradient" in record["precision_reason"]


def test_a_device_that_always_leaks_is_refused(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *qkv, **_: ATTENTION(*qkv, enable_gqa=True))
    with pytest.raises(ValueError, match="fails its self-check"):
        needs_explicit_mask(PrecisionConfig(torch.device("cpu"), "bf16", "test"), CONFIG, 64)
