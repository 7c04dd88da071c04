import json
import shutil

import pytest
import torch
from helpers import add_callback, chat, command, open_model, python, read_json, read_lines, sets, weights
from tiny_transformers import CHATML_TOKENS, byte_level, save_model

SMALL = sets({"device": "cpu", "precision": "fp32", "sft.sample_tokens": 2, "pretrain.sample_tokens": 2})


def fine_tune(tmp_path, base, chat_file, *args):
    flags = "--config", "finetune", "--run-dir", tmp_path / "run", "--init", base, "--chat", chat_file
    return command("fit", *flags, *SMALL, *args)


def test_an_imported_model_keeps_its_tokenizer_and_format_through_sft_and_export(tmp_path, chat_file):
    base = save_model(tmp_path / "base")
    original = open_model(str(base))
    fine_tune(tmp_path, base, chat_file, "--steps", 4)
    shutil.rmtree(base)
    command("fit", "--stage", "sft", "--run-dir", tmp_path / "run", "--steps", 8)
    summary = read_json(tmp_path / "run/sft/summary.json")
    assert summary["val_loss"] < summary["initial_val_loss"]
    assert not (tmp_path / "run/data/tokenizer/spm.model").exists()
    command("export", "--run-dir", tmp_path / "run", "--out", tmp_path / "bundle")
    result = json.loads(python(tmp_path / "bundle/inference.py", "--prompt", "<|im_end|>", "--max-new-tokens", 1).out)
    assert (
        original.tokenizer.decode(result["prompt_token_ids"])
        == "<|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n"
    )
    assert result["prompt_token_ids"].count(original.tokenizer.chat_format.stop_id) == 1


def test_only_the_answer_and_its_stop_are_supervised_in_chatml(tmp_path, chat_file):
    flags = "--config", "finetune", "--run-dir", tmp_path / "run", "--init", save_model(tmp_path / "base")
    shown = command("prepare", *flags, "--chat", chat_file, "--show", 20).out
    assert shown.count("<|im_start|>assistant\n⟦") == shown.count("<|im_end|>⟧") == shown.count("assistant") > 20


def test_imported_weights_get_gentle_rates_in_both_stages_under_any_preset(tmp_path, text_folder, chat_file):
    base = save_model(tmp_path / "base")
    command(
        "fit",
        "--run-dir",
        tmp_path / "run",
        "--init",
        base,
        "--text",
        text_folder,
        "--chat",
        chat_file,
        "--steps",
        3,
        *SMALL,
    )
    start = open_model(str(base)).model.state_dict()
    moved = [
        (tensor - start[name.removeprefix("model.")]).abs().max()
        for name, tensor in weights(tmp_path / "run/sft/last.ckpt").items()
    ]
    assert 0 < min(moved) <= max(moved) < 1e-3
    assert read_lines(tmp_path / "run/pretrain/metrics.jsonl")[0]["step"] == 0


@pytest.mark.parametrize("tied", [True, False])
def test_lora_trains_adapters_and_new_control_rows_and_is_merged_exactly(tmp_path, chat_file, monkeypatch, tied):
    base = save_model(
        tmp_path / "base",
        tokenizer=byte_level(CHATML_TOKENS[:1]),
        template=None,
        tokens={"eos_token": "<|endoftext|>"},
        tie_word_embeddings=tied,
    )
    trained = []
    add_callback(monkeypatch, on_fit_end=lambda trainer, module: trained.append(module.model.eval()))
    fine_tune(tmp_path, base, chat_file, "--steps", 6, *sets({"sft.lora_rank": 2}))
    start, merged = open_model(str(base)), open_model(str(tmp_path / "run/sft/last.ckpt"))
    ids = torch.tensor([merged.tokenizer.chat_format.encode_prompt(chat("Hello"), merged.tokenizer.encode)])
    torch.testing.assert_close(merged.model(ids), trained[0](ids), atol=1e-4, rtol=0)

    change = {name: tensor - start.model.state_dict()[name] for name, tensor in merged.model.state_dict().items()}
    assert torch.linalg.matrix_rank(change["blocks.0.attn.qkv.weight"], atol=1e-5) == 2
    assert not change["norm_f.weight"].any()
    control_rows = sorted(merged.tokenizer.runtime.token_to_id(token) for token in CHATML_TOKENS[1:])
    for table in {"lm_head.weight", "tok_emb.weight"} & change.keys():
        assert change[table].any(dim=1).nonzero().flatten().tolist() == control_rows
    moments = torch.load(tmp_path / "run/sft/last.ckpt", weights_only=True)["optimizer_states"][0]["state"]
    assert sum(state["exp_avg"].numel() for state in moments.values()) < sum(map(torch.numel, change.values())) / 8


def test_a_model_that_got_worse_is_not_exported_in_silence_and_another_can_take_its_place(tmp_path, chat_file):
    log = fine_tune(
        tmp_path, save_model(tmp_path / "base"), chat_file, "--steps", 3, *sets({"sft.lr": 0.8, "sft.replay": 0})
    ).out
    assert "The start was better" in log
    flags = "--run-dir", tmp_path / "run", "--out", tmp_path / "out", "--format", "transformers"
    assert "The start was better" in command("export", *flags, code=2).err
    other = save_model(tmp_path / "other", tokenizer=byte_level([*CHATML_TOKENS, "<|extra|>"]))
    fine_tune(tmp_path, other, chat_file, "--stage", "sft", "--steps", 1, "--restart")
    assert (tmp_path / "run.old-1/sft/last.ckpt").exists()


def test_a_bundle_is_a_starting_point(tmp_path, bundle, chat_file):
    fine_tune(tmp_path, bundle, chat_file, "--steps", 1)
    assert open_model(str(tmp_path / "run")).tokenizer == open_model(str(bundle)).tokenizer
