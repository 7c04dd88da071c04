"""Faults that only a GPU, a Mac or Windows would show, each with a stand-in for what is particular to it."""

import platform
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import GPT, Block, ModelConfig, SwiGLU, after_forward, command, python, read_json, sets, tiny
from safetensors.torch import load_file, save_file
from tiny_transformers import save_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from niels_gpt.common import memory
from niels_gpt.runtime import activation_checkpointing
from niels_gpt.training import amp, losses
from niels_gpt.training.callbacks.self_check import needs_explicit_mask

SHAPE = {"vocab_size": 50, "n_layers": 2, "d_model": 32, "n_heads": 4, "d_ff": 64, "max_seq_len": 64}


def gradients_with_dropout(device, checkpointing):
    torch.manual_seed(0)
    model = GPT(ModelConfig.from_dict(SHAPE | {"dropout": 0.5}, "test")).to(device)
    model.activation_checkpointing = checkpointing
    model(torch.arange(20, device=device)[None]).square().mean().backward()
    return [weight.grad for weight in model.parameters()]


def test_activation_checkpointing_keeps_the_gradients_of_dropout(device):
    torch.testing.assert_close(gradients_with_dropout(device, True), gradients_with_dropout(device, False))


def test_it_keeps_them_on_a_device_whose_generator_torch_does_not_restore(monkeypatch):
    monkeypatch.setattr(activation_checkpointing, "checkpoint", partial(checkpoint, preserve_rng_state=False))
    monkeypatch.setattr(activation_checkpointing, "UNRESTORED_DEVICE", "cpu")
    monkeypatch.setattr(torch.mps, "get_rng_state", torch.get_rng_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", torch.set_rng_state)
    torch.testing.assert_close(gradients_with_dropout("cpu", True), gradients_with_dropout("cpu", False))


class LongestSum(TorchDispatchMode):
    longest = 0

    def __torch_dispatch__(self, operator, types, args=(), options=None):
        if operator is torch.ops.aten.mm.default:
            self.longest = max(self.longest, args[0].size(1))
        return operator(*args, **options or {})


@pytest.mark.parametrize("loss", ["summed_loss", "token_log_probs", "logits"])
def test_no_way_through_the_head_sums_over_more_elements_than_an_m1_can(loss):
    hidden, head = (torch.empty(rows, 8, device="meta", requires_grad=True) for rows in (5, 49_152))
    targets = torch.zeros(5, dtype=torch.long, device="meta")
    model = SimpleNamespace(lm_head=SimpleNamespace(weight=head), finish_logits=lambda logits: logits)
    arguments = {
        "summed_loss": (hidden, head, targets),
        "token_log_probs": (model, hidden, targets),
        "logits": (model, hidden, head),
    }
    with pytest.MonkeyPatch.context() as patch, LongestSum() as products:
        patch.setattr(torch, "is_autocast_enabled", lambda device: False)  # the meta device has no autocast
        getattr(losses, loss)(*arguments[loss]).sum().backward()
    assert 8 < products.longest < 32_767


def test_dpo_trains_with_its_references_fp32_residual_on_a_device_that_prefers_bf16(tmp_path, chat_run, monkeypatch):
    monkeypatch.setattr(amp, "MEMORY_BOUND_DEVICES", {"cpu"})
    rows = "".join(f"Question {n},Yes it is {n},No {n}\n" for n in range(12))
    (pairs := tmp_path / "pairs.csv").write_text("prompt,chosen,rejected\n" + rows)
    changes = {"device": "cpu", "precision": "bf16", "dpo.sft_weight": 0, "dpo.sample_tokens": 1, "dpo.beta": 1}
    flags = "--stage", "dpo", "--init", chat_run, "--preferences", pairs, "--run-dir", tmp_path / "run"
    streams = set()
    with after_forward(Block, lambda block, inputs, output: streams.add(inputs[0].dtype)):
        command("fit", *flags, "--steps", 1, *sets(changes))
    assert streams == {torch.float32}


def test_a_model_that_overflows_fp16_trains_in_fp32(tmp_path, chat_file):
    file = save_model(tmp_path / "base") / "model.safetensors"
    save_file({name: x * (1e4 if "mlp." in name else 1) for name, x in load_file(file).items()}, file)
    flags = "--stage", "sft", "--init", file.parent, "--chat", chat_file, "--run-dir", tmp_path / "run", "--steps", 1
    changes = {"device": "cpu", "precision": "fp16", "sft.sample_tokens": 1, "sft.replay": 0, "sft.batch_size": 2}
    assert "goes on in FP32" in command("fit", *flags, *sets(changes)).err
    assert read_json(tmp_path / "run/sft/resolved_settings.json")["record"]["precision"] == "fp32"


def test_the_self_check_is_small_and_does_not_take_lack_of_memory_for_a_broken_kernel():
    rows = []
    config = ModelConfig.from_dict(SHAPE | {"vocab_size": 262_144, "tie_embeddings": False}, "test")
    with after_forward(torch.nn.Embedding, lambda embedding, *_: rows.append(embedding.num_embeddings)):
        assert not needs_explicit_mask(amp.PrecisionConfig(torch.device("cpu"), "fp32"), config, 8)
    assert max(rows) <= 16_384

    def short_of_memory(*_):
        if torch.is_autocast_enabled("cpu"):
            raise torch.OutOfMemoryError("CUDA out of memory")

    with after_forward(SwiGLU, short_of_memory), pytest.raises(torch.OutOfMemoryError):
        needs_explicit_mask(amp.PrecisionConfig(torch.device("cpu"), "bf16"), config, 8)


@pytest.mark.parametrize(
    ("system", "release", "capped"),
    [("win32", "11", True), ("linux", "6.6.87.2-microsoft-standard-WSL2", True), ("linux", "6.8.0", False)],
)
def test_where_the_driver_would_spill_to_host_memory_the_process_is_capped(monkeypatch, system, release, capped):
    shares = []
    monkeypatch.setattr(memory, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (9 * 2**30, 12 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 2**30)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, index: shares.append(share))
    memory.tune_allocator.__wrapped__(torch.device("cuda", 0))
    assert shares == ([pytest.approx(9.75 / 12)] if capped else [])


def test_several_devices_are_refused_on_windows(tmp_path, monkeypatch):
    monkeypatch.setattr("niels_gpt.training.distributed.sys", SimpleNamespace(platform="win32"))
    assert "does not work on Windows" in command("fit", "--run-dir", tmp_path, *tiny({"devices": 2}), code=2).err


def test_one_device_does_not_import_the_launcher_that_warns_on_a_mac(tmp_path, text_folder):
    flags = ["--stage", "pretrain", "--steps", 1, "--run-dir", tmp_path, "--text", text_folder, *tiny()]
    script = "import sys; from niels_gpt import fit; fit.main(sys.argv[1:]); print(sorted(sys.modules))"
    assert "elastic.multiprocessing.redirects" not in python("-c", script, *flags).out
