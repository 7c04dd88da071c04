"""Exports in smaller types, and what `export` says that they cost."""

import re

import gguf
import pytest
import torch
from helpers import UserError, chats, command, export_transformers, open_model, sets, write_chats
from safetensors.torch import load_file
from tiny_transformers import save_model
from transformers import AutoModelForCausalLM

from niels_gpt import api


def export(model, out, format, dtype):
    return command("export", "--model", model, "--out", out, "--format", format, "--dtype", dtype).err


def losses(said):
    return [float(loss) for loss in re.search(r"held-out loss from (\S+) to (\S+)", said).groups()]


@pytest.mark.parametrize(("dtype", "kind"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_transformers_loads_the_type_and_it_has_the_stated_loss(chat_run, tmp_path, dtype, kind):
    said, held_out = export(chat_run, tmp_path / "out", "transformers", dtype), chat_run.parent / "held.jsonl"
    assert {tensor.dtype for tensor in load_file(tmp_path / "out/model.safetensors").values()} == {kind}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == kind
    measured = [api.evaluate(model=model, chat=held_out)["chat"]["loss"] for model in (chat_run, tmp_path / "out")]
    assert losses(said) == pytest.approx(measured, abs=6e-5)


def test_the_stated_loss_is_that_of_the_file_where_multipliers_were_folded_in(chat_file, tmp_path):
    base = save_model(tmp_path / "in", "granite", embedding_multiplier=3, residual_multiplier=0.3, logits_scaling=0.3)
    held_out, run = write_chats(tmp_path / "held.jsonl", chats(3, seed=9)), tmp_path / "run"
    flags = "--config", "finetune", "--run-dir", run, "--init", base, "--chat", chat_file
    command(
        "fit",
        *flags,
        "--steps",
        1,
        *sets({"device": "cpu", "sft.sample_tokens": 1, "sft.val_sources.held.path": held_out}),
    )
    _, stated = losses(export(run / "sft/last.ckpt", tmp_path / "out", "transformers", "bf16"))
    assert stated == pytest.approx(api.evaluate(model=tmp_path / "out", chat=held_out)["chat"]["loss"], abs=6e-5)


def test_four_bits_take_less_room_and_move_the_loss_more_than_eight(trained_variants, tmp_path):
    moved, sizes = [], []
    for dtype in ("q8_0", "q4_0"):
        before, after = losses(export(trained_variants["bpe-untied-plain-full"], tmp_path / dtype, "gguf", dtype))
        moved.append(abs(after - before))
        sizes.append(sum(tensor.n_bytes for tensor in gguf.GGUFReader(tmp_path / dtype / "model.gguf").tensors))
    assert moved[0] < moved[1] and sizes[1] < 0.75 * sizes[0]


def test_without_a_run_no_cost_is_claimed(tmp_path):
    assert "was not measured" in export(save_model(tmp_path / "in"), tmp_path / "out", "transformers", "bf16")


def test_weights_that_f16_cannot_hold_are_refused(chat_run, tmp_path):
    saved = open_model(str(chat_run))
    saved.model.state_dict()["norm_f.weight"][0] = -1e5
    with pytest.raises(UserError, match="too large for f16"):
        export_transformers(saved, tmp_path / "out", dtype="f16")
    assert not (tmp_path / "out").exists()
