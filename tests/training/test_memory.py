"""What LoRA and a frozen head save, and the estimate of a step's memory."""

import shutil
import weakref
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import GPT, ModelConfig, before_step, command, open_model, read_json, sets, weights
from safetensors.torch import load_file, save_file
from tiny_transformers import save_model
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from niels_gpt import api
from niels_gpt.training import execution, lora, speed
from niels_gpt.training.execution import rows_within
from niels_gpt.training.lora import add_adapters
from niels_gpt.training.losses import summed_loss
from niels_gpt.training.measure import WORKSPACE_BYTES, peak_bytes, time_step

SHAPE = {"vocab_size": 49_152, "n_layers": 24, "d_model": 2048, "n_heads": 32, "n_kv_heads": 32, "d_ff": 8192}
SMOLLM2_1_7B = ModelConfig.from_dict(SHAPE | {"max_seq_len": 8192, "tie_embeddings": True}, "test")


class Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors that are alive, which may be fake."""

    def __init__(self, existing):
        super().__init__()
        self.sizes = weakref.WeakKeyDictionary({tensor.untyped_storage(): 0 for tensor in existing})
        self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), options=None):
        result = operator(*args, **options or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.sizes.setdefault(tensor.untyped_storage(), tensor.untyped_storage().nbytes())
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def with_lora(config):
    """As if it had come in BF16."""
    add_adapters(model := GPT(config), 16, [1, 2])
    came = {name: weight.bfloat16() for name, weight in model.named_parameters("model")}
    lora.cast_frozen_weights(model, "bf16", came)
    return model


def peak_of_a_pass(model, tokens):
    """Besides the weights."""
    ids, (head, correction) = torch.zeros(1, tokens, dtype=torch.long), lora.split_weight(model.lm_head)
    with Allocations(model.parameters()) as allocations:
        with torch.autocast("cpu"):
            loss = summed_loss(model.hidden_states(ids), head, ids, trained_rows=correction)
        loss.backward()
    return allocations.peak


@pytest.mark.parametrize(("build", "checkpointing"), [(with_lora, True), (GPT, False)])
def test_the_estimate_is_a_little_over_what_a_pass_allocates(build, checkpointing):
    with FakeTensorMode():
        model = build(replace(SMOLLM2_1_7B, n_layers=3))
        model.activation_checkpointing = checkpointing
        held = sum(weight.nbytes * (1 + 2 * weight.requires_grad) for weight in model.parameters())
        allocated = held + peak_of_a_pass(model, 2048)
    assert 1 <= (peak_bytes(model, "cpu", "bf16", 1, 2048, checkpointing) - WORKSPACE_BYTES) / allocated < 1.4


@pytest.mark.parametrize(("device", "memory"), [("cuda", 7e9), ("mps", 10e9)], ids=["8 GB GPU", "16 GB Mac"])
def test_lora_on_a_large_model_fits_what_a_small_device_has_free(device, memory):
    with torch.device("meta"):
        model = with_lora(SMOLLM2_1_7B)
    assert rows_within(memory, model, device, "bf16", 8, 2048, checkpointing=False) == 0
    assert peak_bytes(model, device, "bf16", 1, 2048, checkpointing=True) < memory
    assert rows_within(40e9, model, "cuda", "bf16", 8, 2048, checkpointing=False) == 4


def test_a_huge_head_takes_less_in_a_pass_than_its_own_weights():
    with FakeTensorMode():
        model = with_lora(replace(SMOLLM2_1_7B, vocab_size=2**18, n_layers=1, d_model=640, d_ff=2048))
        assert lora.embeddings_dominate(model)
        assert peak_of_a_pass(model, 1024) < 2**18 * 640 * 2


def base_model(folder, dtype=torch.bfloat16):
    """Its control tokens have yet to be learned."""
    save_model(folder, template=None, tokens={"eos_token": "<|endoftext|>"})
    file = folder / "model.safetensors"
    save_file({name: tensor.to(dtype) for name, tensor in load_file(file).items()}, file)
    return folder


def fine_tune(run, base, chat_file, steps, changes):
    changes = {"device": "cpu", "sft.sample_tokens": 2, "sft.decay_fraction": 0, "sft.warmup_steps": 0} | changes
    flags = "--config", "finetune", "--run-dir", run, "--init", base, "--chat", chat_file
    command("fit", *flags, "--steps", steps, *sets(changes))
    return run / "sft/last.ckpt"


def frozen_dtypes(checkpoint):
    return {x.dtype for name, x in weights(checkpoint).items() if name.endswith(("w1.weight", "original"))}


def test_frozen_weights_stay_in_bf16_through_a_resume_and_the_checkpoint_alone_exports(tmp_path, chat_file):
    base, changes = base_model(tmp_path / "base"), {"sft.lora_rank": 2, "precision": "bf16"}
    whole = fine_tune(tmp_path / "whole", base, chat_file, 4, changes)
    fine_tune(tmp_path / "resumed", base, chat_file, 2, changes)
    resumed = fine_tune(tmp_path / "resumed", base, chat_file, 4, changes)
    assert frozen_dtypes(resumed) == {torch.bfloat16}
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)
    assert frozen_dtypes(fine_tune(tmp_path / "resumed", base, chat_file, 5, {"precision": "fp32"})) == {torch.float32}

    shutil.rmtree(base)
    command("export", "--model", shutil.move(whole, tmp_path), "--out", tmp_path / "bundle")
    module, ids = api.SFTModule.load_from_checkpoint(tmp_path / "last.ckpt"), torch.arange(20)[None]
    exported = open_model(str(tmp_path / "bundle")).model(ids)
    torch.testing.assert_close(exported, module.model(ids), atol=1e-4, rtol=0)
    lora.cast_frozen_weights(module.model, "bf16")
    torch.testing.assert_close(exported, module.model(ids).float(), atol=0.2, rtol=0)  # without autocast


def test_a_base_that_came_in_fp32_is_not_rounded(tmp_path, chat_file):
    base, changes = base_model(tmp_path / "base", torch.float32), {"sft.lora_rank": 2, "precision": "bf16"}
    assert frozen_dtypes(fine_tune(tmp_path / "run", base, chat_file, 1, changes)) == {torch.float32}


def test_the_rows_that_learn_get_the_gradient_that_the_whole_table_would_give_them():
    torch.manual_seed(0)
    model, ids = GPT(replace(SMOLLM2_1_7B, vocab_size=9, n_layers=1, d_model=32, head_dim=2, d_ff=8)), torch.arange(9)
    targets, table = ids.roll(-1).where(ids != 4, -100), model.lm_head.weight
    lora.freeze_embeddings(tuned := deepcopy(model), [1, 5])
    head, correction = lora.split_weight(tuned.lm_head)
    with torch.no_grad():
        table[[1, 5]] += correction.rows.normal_(std=0.1)
    F.cross_entropy(model(ids[None])[0], targets, reduction="sum").backward()
    summed_loss(tuned.hidden_states(ids[None]), head, targets, trained_rows=correction).backward()
    torch.testing.assert_close(correction.rows.grad, table.grad[[1, 5]], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(tuned.norm_f.weight.grad, model.norm_f.weight.grad)


def test_tables_that_take_most_of_the_weights_learn_only_their_new_control_rows(tmp_path, chat_file, monkeypatch):
    monkeypatch.setattr(lora, "HUGE_VOCABULARY", 100)
    start = open_model(str(base := base_model(tmp_path / "base")))
    for name, rows in (("null", sorted(start.untrained_ids)), ("false", list(range(start.model.config.vocab_size)))):
        tuned = open_model(str(fine_tune(tmp_path / name, base, chat_file, 2, {"sft.freeze_embeddings": name}))).model
        assert (tuned.lm_head.weight != start.model.lm_head.weight).any(dim=1).nonzero()[:, 0].tolist() == rows
        assert not tuned.norm_f.weight.equal(start.model.norm_f.weight)


def test_the_speed_of_lora_is_measured_with_lora_before_pretraining_too(fit, monkeypatch):
    learning = []

    def note(model):
        learning.append({name for name, weight in model.named_parameters() if weight.requires_grad})

    monkeypatch.setattr(speed, "time_step", lambda *args: note((timing := time_step(*args)).model) or timing)
    before_step(monkeypatch, lambda module: note(module.model))
    fit("run", changes={"pretrain.steps": 1, "sft.time": "0.01s", "sft.lora_rank": 2})
    probe, pretraining, sft = learning
    assert probe == sft
    assert "lm_head.weight" in pretraining - sft


def test_fit_checkpoints_activations_from_the_start_only_where_its_data_would_not_fit(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(execution, "free_memory_bytes", lambda device: WORKSPACE_BYTES + 4_000_000)
    changes = {"pretrain.seq_len": 512, "sft.seq_len": 512, "sft.batch_size": 1}
    assert "Activation checkpointing is on" in fit("run", "--steps", 1, changes=changes).err
    records = [
        read_json(tmp_path / "run" / stage / "resolved_settings.json")["record"] for stage in ("pretrain", "sft")
    ]
    assert [(one["micro_batch_size"], one["activation_checkpointing"]) for one in records] == [(1, True), (1, False)]
