"""Every command on a device that is not the CPU, where a tensor in the wrong place is an error."""

import io
import json
import shutil
import signal
import sys
from collections import Counter
from functools import partial

import pytest
import second_device
import torch
from conftest import IDENTITY
from helpers import (
    SHORT_CUTS,
    WIRED,
    before_step,
    chat,
    command,
    generate_batch,
    load_bundle,
    read_json,
    read_lines,
    sets,
    tiny,
    write_chats,
)
from test_doctor import shrink_doctor
from torch.utils._pytree import tree_map_only

from niels_gpt.autotune.diagnostics import diagnose
from niels_gpt.runtime.kv_cache import RaggedCache
from niels_gpt.training import launcher, speed
from niels_gpt.training.measure import time_step

STAGES = "pretrain", "sft"
THERE = sets({"device": "auto"})
VARIANTS = {
    "plain": {"model.n_kv_heads": 1, "pretrain.micro_batch_size": 2},
    "short cuts and LoRA": SHORT_CUTS | {"sft.lora_rank": 2, "model.qk_norm": True, "precision": "bf16"},
}


@pytest.fixture(scope="module")
def there():
    with second_device.second_device() as run:
        yield run


def misplace():
    weights = torch.ones(3, device=second_device.NAME)
    assert (weights * torch.tensor(2.0)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        weights + torch.ones(3)
    with pytest.raises(TypeError, match="float64"):
        weights.double()
    second_device.waits.clear()
    weights.sum().item(), weights[weights > 0], weights.cpu(), torch.ones(1).to(weights.device)
    return {wait.operation for wait in second_device.waits}


def test_the_device_refuses_and_waits_as_a_gpu_does(there):
    assert there(misplace) == {"_local_scalar_dense", "index", "nonzero", "download", "upload"}


def interrupted_fit(*flags):
    """After the second step of pretraining."""
    with pytest.MonkeyPatch.context() as patch:
        before_step(patch, lambda module: module.global_step == 1 and signal.raise_signal(signal.SIGINT))
        return command("fit", *flags, code=130)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_stage_trains_and_resumes_as_on_the_cpu(there, fit, tmp_path, variant):
    changes = VARIANTS[variant] | {f"{stage}.log_every": 1 for stage in STAGES}
    fit("cpu", "--steps", 3, changes=changes)
    stored = "--config", tmp_path / "cpu/sft/resolved_settings.json", "--data-dir", tmp_path / "cpu/data"
    assert "Self-check passed" in there(interrupted_fit, "--run-dir", tmp_path / "run", *stored, *THERE).err
    assert "resuming from step 2" in there(command, "fit", "--run-dir", tmp_path / "run").err
    for stage in STAGES:
        assert read_json(tmp_path / "run" / stage / "resolved_settings.json")["record"]["device"] == second_device.NAME
        ours, theirs = (read_lines(tmp_path / run / stage / "metrics.jsonl") for run in ("run", "cpu"))
        for key in ("train_loss", "val_loss"):
            expected = pytest.approx([line.get(key) for line in theirs], abs=0.05 if "precision" in changes else 1e-3)
            assert [line.get(key) for line in ours] == expected


def test_grpo_samples_and_trains_as_on_the_cpu(there, tmp_path, chat_run, chat_file):
    (tmp_path / "checks.py").write_text("def length(completions): return [len(str(each)) for each in completions]")
    flags = "--stage", "grpo", "--init", chat_run, "--prompts", chat_file, "--reward", tmp_path / "checks.py:length"
    small = {"steps": 2, "batch_size": 2, "num_generations": 3, "max_new_tokens": 3, "temperature": 2, "beta": 0.1}
    flags += (*tiny({f"grpo.{key}": value for key, value in small.items()}), "--set", "grpo.sample_tokens=1")
    command("fit", "--run-dir", tmp_path / "cpu", *flags)
    there(command, "fit", "--run-dir", tmp_path / "run", *flags, *THERE)
    ours, theirs = (read_lines(tmp_path / run / "grpo/metrics.jsonl")[1] for run in ("run", "cpu"))
    assert ours["train_reward"] == theirs["train_reward"]
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3) != 0


def waits_of_a_step(*flags):
    """For each stage, from the start of its second step to that of its third. Batches are uploaded without a wait."""
    marks = {}
    with pytest.MonkeyPatch.context() as patch:
        before_step(patch, lambda module: marks.setdefault(module.stage, []).append(len(second_device.waits)))
        command("fit", *flags)
    steps = {stage: second_device.waits[starts[1] : starts[2]] for stage, starts in marks.items()}
    return {stage: [wait for wait in step if "batch.py" not in wait.place] for stage, step in steps.items()}


def test_the_host_never_waits_in_a_step_that_is_not_logged(there, tmp_path, text_folder, chat_file):
    each = {"micro_batch_size": 2, "steps": 4, "log_every": 10, "eval_every": 10, "sample_tokens": 1}
    changes = {f"{stage}.{key}": value for stage in STAGES for key, value in each.items()} | {"self_check": "never"}
    changes |= SHORT_CUTS | WIRED
    flags = "--run-dir", tmp_path, "--text", text_folder, "--chat", chat_file, *tiny(changes), *THERE
    assert there(waits_of_a_step, *flags) == {"pretrain": [], "sft": []}


def before_the_workers(*flags):
    events = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speed, "time_step", lambda *args: events.append((timing := time_step(*args)).tokens) or timing)
        patch.setattr(torch.get_device_module(second_device.NAME), "empty_cache", lambda: events.append("released"))
        patch.setattr(launcher, "run_in_workers", lambda *_: sys.exit(7))
        command("fit", *flags, code=7)
    return events


def test_the_speed_probe_takes_little_of_the_device_and_leaves_all_of_it_to_rank_0(there, tmp_path, text_folder):
    changes = {"devices": 2, "pretrain.batch_size": 64, "pretrain.micro_batch_size": 64}
    flags = "--run-dir", tmp_path, "--stage", "pretrain", "--text", text_folder, "--time", "1m", *tiny(changes), *THERE
    assert there(before_the_workers, *flags) == [8 * 32, "released"]


def test_evaluation_gives_the_cpus_scores(there, chat_run, text_folder, tmp_path):
    items = [{"question": f"Is it {number}?", "choices": ["Yes", "No, it is not"], "answer": 0} for number in range(3)]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, items)))
    chats = write_chats(tmp_path / "chats.jsonl", [chat("Hello", "Hello!"), chat("Who are you?", "A model.")])
    flags = "evaluate", "--model", shutil.copy(chat_run / "sft/last.ckpt", tmp_path), "--json"
    flags += "--text", text_folder / "0.txt", "--chat", chats, "--task", f"own={tmp_path / 'own.jsonl'}"
    ours, theirs = (json.loads(done.out) for done in (there(command, *flags), command(*flags, "--device", "cpu")))
    assert ours == tree_map_only(float, partial(pytest.approx, rel=1e-4), theirs)


def with_a_broken_cache(*args, code):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RaggedCache, "update", lambda self, layer, *_: (self.keys[layer], self.values[layer]))
        patch.setattr(sys, "stdin", io.StringIO("Who are you?\n"))
        return command(*args, code=code)


def test_a_device_that_decodes_wrongly_gives_way_to_the_cpu_unless_it_was_named(there, bundle):
    done = there(partial(with_a_broken_cache, code=0), "chat", "--model", bundle)
    assert IDENTITY in done.out
    assert "fails its self-check" in done.err
    named = there(partial(with_a_broken_cache, code=2), "chat", "--model", bundle, "--device", second_device.NAME)
    assert "use --device cpu" in named.err


def examined():
    with pytest.MonkeyPatch.context() as patch:
        shrink_doctor(patch)
        return diagnose()


def test_doctor_examines_each_device_in_each_precision(there):
    found = there(examined)
    assert not [check for check in found["checks"] if not check["ok"]]
    second, cpu = found["devices"]
    assert (second["device"], cpu["device"]) == ("second:0", "cpu")
    assert {run["precision"] for run in second["training"]} == {"fp32", "bf16", "fp16"}


def answers(bundle, device, profile, quantize):
    model, tokenizer = load_bundle(bundle, quantize)
    second_device.waits.clear()
    with pytest.MonkeyPatch.context() as patch:
        if device != "cpu":
            patch.setattr(torch.Tensor, "scatter_", None)  # slow on MPS with the torch that a bundle may have
        results = generate_batch(model.to(device), tokenizer, [chat("Who are you?"), chat("Hello")], 16, profile)
    waits = Counter(wait.operation for wait in second_device.waits)
    return [result["generated_token_ids"] for result in results], waits


@pytest.mark.parametrize(("profile", "quantize"), [("fp32_native", None), ("bf16_native", None), (None, "int8")])
def test_decoding_gives_the_cpus_tokens_and_reads_the_device_once_a_step(there, bundle, profile, quantize):
    ids, waits = there(answers, bundle, second_device.NAME, profile, quantize)
    assert ids == answers(bundle, "cpu", profile, quantize)[0]
    del waits["upload"]
    assert waits == {"download": len(ids) + max(map(len, ids)) - 1}  # a prefill each, and then steps together
