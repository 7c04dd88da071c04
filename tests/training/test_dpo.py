"""Preference tuning, against TRL's DPOTrainer."""

import json
import shutil
import signal

import lightning as L
import pytest
import torch
from conftest import IDENTITY
from helpers import WORDS, Dropped, before_step, chat, command, data_files, open_model, read_json, read_lines, sets
from tiny_transformers import CHATML, load_model, save_model
from transformers import AutoTokenizer

from niels_gpt import api
from niels_gpt.data.readers.preferences import file_pairs
from niels_gpt.formats.weights import to_transformers

PAIRS = [{"prompt": f"Say {word}", "chosen": f"Please, {word}.", "rejected": f"No {word}"} for word in WORDS[:40]]
SMALL = {"device": "cpu", "precision": "fp32", "dpo.batch_size": 4, "dpo.sample_tokens": 2, "dpo.lr": 0.01}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    dropped = Dropped()
    return [record.content for record in file_pairs(data_files([str(path)], dropped), dropped)], dropped


def test_every_form_of_a_pair_gives_the_same_one(tmp_path):
    (asked, good), bad = chat("Hi", "Hello"), chat("Hi", "No")[1]
    rows = [
        {"prompt": "Hi", "chosen": "Hello", "rejected": "No"},
        {"prompt": [asked], "chosen": [good], "rejected": [bad]},
        {"chosen": [asked, good], "rejected": [asked, bad]},
        {"prompt": "Hi", "chosen": json.dumps([asked, good]), "rejected": json.dumps([asked, bad])},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Hello", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
        {"instruction": "Hi", "input": "", "output": "Unused", "chosen": "Hello", "rejected": "No"},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Hello"},
            "rejected": {"from": "gpt", "value": "No"},
        },
        {"input": {"messages": [asked]}, "preferred_output": [good], "non_preferred_output": [bad]},
        {"prompt": "Hi", "messages": [asked, good], "chosen": "Hello", "rejected": "No"},
        {"prompt": "\n\nHuman: Hi\n\nAssistant:", "chosen": " Hello", "rejected": " No"},
        {"prompt": "Hi", "chosen": "Same", "rejected": "Same "},
        {"chosen": [asked, good], "rejected": chat("Other", "No")},
    ]
    pairs, dropped = read(write(tmp_path / "a.jsonl", rows))
    assert pairs == [[asked, good | {"rejected": bad}]] * 10
    assert dropped == {"pairs of identical answers": 1, "pairs whose answers do not follow the same prompt": 1}
    calls = {side: [{"role": "assistant", "tool_calls": [{"name": side}]}] for side in ("chosen", "rejected")}
    assert len(read(write(tmp_path / "c.jsonl", [{"prompt": "Hi", "tools": [{"name": "chosen"}]} | calls]))[0]) == 1
    with pytest.raises(ValueError, match="need a table or JSON with `chosen` and `rejected`"):
        read(write(tmp_path / "b.jsonl", [{"prompt": "Hi", "answer": "Hello"}]))


@pytest.mark.parametrize("padded", [False, True])
def test_the_loss_and_its_gradients_are_those_of_trl(tmp_path, monkeypatch, padded):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    # TRL would also score the line end after the stop token, which no model generates.
    base = save_model(tmp_path / "base", template=CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    rows = [*PAIRS[:3], {"prompt": "Hi", "chosen": "A longer answer than the others", "rejected": "A"}]
    overrides = SMALL | {"dpo.sft_weight": 0, "dpo.beta": 0.3}
    files = {
        "preferences": write(tmp_path / "a.jsonl", rows),
        "val_preferences": write(tmp_path / "b.jsonl", PAIRS[9:11]),
    }
    settings = api.load_settings(stage="dpo", init=base, run_dir=tmp_path / "run", overrides=overrides, **files)
    module, data = api.DPOModule(settings), api.DPODataModule(settings)
    L.Trainer(max_steps=1, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(
        module, data
    )
    data.pads = padded
    (batch,) = data.micro_batches(0)
    ours = module.compute_loss(batch) / len(rows)
    ours.backward()
    gradients = to_transformers({name: x.grad for name, x in module.model.named_parameters()}, module.model.config)

    policy = load_model(base)
    policy.load_state_dict(to_transformers(module.model.state_dict(), module.model.config))
    turns = [{key: chat(row["prompt"], row[key])[key != "prompt" :][:1] for key in row} for row in rows]
    config = DPOConfig(
        tmp_path / "trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none"
    )
    trainer = DPOTrainer(
        policy,
        load_model(base),
        config,
        train_dataset=Dataset.from_list(turns),
        processing_class=AutoTokenizer.from_pretrained(base),
    )
    theirs = trainer.compute_loss(policy, trainer.data_collator(list(trainer.train_dataset)))
    theirs.backward()
    assert abs(ours.item() - 0.6931) > 0.05
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(
        dict(gradients), {name: x.grad for name, x in policy.named_parameters()}, rtol=1e-3, atol=1e-5
    )
    if not padded:
        assert batch.inputs.numel() < 0.7 * batch.step.tokens


def test_all_ends_in_dpo_which_is_measured_and_exported(fit, tmp_path):
    pairs = write(tmp_path / "a.jsonl", PAIRS)
    out = fit(
        "run",
        "--steps",
        30,
        "--preferences",
        pairs,
        changes=SMALL | {"pretrain.steps": 2, "sft.steps": 2, "sft.sources.chats.system": "Be kind"},
    ).out
    first, *_, last = (line for line in read_lines(tmp_path / "run/dpo/metrics.jsonl") if "val_loss" in line)
    assert first["val_loss"] == pytest.approx(0.6931 - first["val_chosen_log_prob"], abs=1e-3)
    assert last["val_reward_margin"] > 0.5 > abs(first["val_reward_margin"])
    assert last["val_chosen_log_prob"] > first["val_chosen_log_prob"]
    assert "The chosen answer is likelier in 100.0% of held-out pairs" in out
    assert open_model(str(tmp_path / "run")).tokenizer.chat_format.default_system == "Be kind"
    assert "Reward margin" in (tmp_path / "run/report.html").read_text()
    assert (
        "dpo/best.ckpt"
        in command(
            "export", "--run-dir", tmp_path / "run", "--format", "gguf", "--dtype", "f16", "--out", tmp_path / "out"
        ).err
    )

    scores = api.evaluate(model=tmp_path / "run", preferences=pairs)
    assert (scores["preferences"]["pairs"], scores["preferences_trained_on"]["pairs"]) == (4, 36)
    assert scores["preferences"]["accuracy"] == last["val_accuracy"]
    assert scores["preferences"]["bits_per_byte"] == pytest.approx(last["val_bits_per_byte"], rel=1e-3)
    swapped = write(
        tmp_path / "b.jsonl", [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in PAIRS]
    )
    assert "0.0%" in command("evaluate", "--model", tmp_path / "run", "--preferences", swapped).out


def test_without_the_likelihood_term_a_falling_answer_is_warned_of(tmp_path, chat_run):
    flags = "--stage", "dpo", "--run-dir", tmp_path / "run", "--init", chat_run, "--steps", 10
    pairs = [{"prompt": "Who are you?", "chosen": IDENTITY, "rejected": f"{IDENTITY} {word}"} for word in WORDS[:9]]
    out = command(
        "fit",
        *flags,
        "--preferences",
        write(tmp_path / "a.jsonl", pairs),
        *sets(SMALL | {"dpo.sft_weight": 0, "dpo.lr": 0.05}),
    ).out
    assert "Warning: The chosen answers have become less likely" in out


@pytest.mark.parametrize("lora", ["null", 2])
def test_a_resume_is_exact_and_a_larger_budget_scores_on_with_the_starting_model(tmp_path, monkeypatch, lora):
    base, pairs = save_model(tmp_path / "base"), write(tmp_path / "a.jsonl", PAIRS)

    def train(name, steps, code=0):
        flags = "--stage", "dpo", "--run-dir", tmp_path / name, "--init", base, "--preferences", pairs, "--steps", steps
        shown = command("fit", *flags, *sets(SMALL | {"dpo.lora_rank": lora}), code=code).err
        checkpoint = torch.load(tmp_path / name / "dpo/last.ckpt", weights_only=True)
        return shown, checkpoint["state_dict"], checkpoint["reference"]

    whole = train("whole", 6)
    train("short", 2)
    shutil.copytree(tmp_path / "short", tmp_path / "changed")
    torch.testing.assert_close(train("short", 6)[2], whole[2])
    before_step(monkeypatch, lambda module: module.global_step == 2 and signal.raise_signal(signal.SIGINT))
    train("stopped", 6, code=130)
    monkeypatch.undo()
    torch.testing.assert_close(train("stopped", 6)[1], whole[1], rtol=0, atol=0)
    if lora != "null":
        command("export", "--model", tmp_path / "whole/dpo/last.ckpt", "--format", "peft", "--out", tmp_path / "peft")
        assert read_json(tmp_path / "peft/adapter_config.json")["r"] == 2
    save_model(base, intermediate_size=64)
    assert "The model that DPO began from has changed" in train("changed", 6, code=2)[0]
