"""Each stage, each export and a bundle, once. CI also runs this on Colab's library versions and on the newest torch."""

import json
import math

import pyarrow
import pytest
from conftest import IDENTITY
from gguf import GGUFReader
from helpers import WORDS, chat, command, python, read_json, sets
from peft import PeftModel
from pyarrow import parquet
from tiny_transformers import load_model, save_model
from transformers import AutoTokenizer

from niels_gpt import api

ASK_THE_BUNDLE = """
from inference import generate, load_bundle
print(generate(*load_bundle("."), [{"role": "user", "content": "Who are you?"}], cap=32)["output_text_for_scoring"])
"""


def test_the_bundles_command_answers(bundle):
    result = json.loads(python(bundle / "inference.py", "--prompt", "Who are you?").out)
    assert result["output_text_for_scoring"] == IDENTITY


def test_the_bundles_generate_answers(bundle):
    assert python("-B", "-c", ASK_THE_BUNDLE, cwd=bundle).out.strip() == IDENTITY


def test_the_transformers_export_answers(chat_run, tmp_path):
    folder = api.export(run_dir=chat_run, format="transformers", out=tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat("Who are you?"), add_generation_prompt=True, return_tensors="pt")
    ids = load_model(folder).generate(**prompt, max_new_tokens=32, do_sample=False)
    assert tokenizer.decode(ids[0, prompt["input_ids"].size(1) :], skip_special_tokens=True) == IDENTITY


def test_the_gguf_export_can_be_read(chat_run, tmp_path):
    (file,) = api.export(run_dir=chat_run, format="gguf", dtype="q8_0", out=tmp_path / "out").glob("*.gguf")
    assert "Q8_0" in {tensor.tensor_type.name for tensor in GGUFReader(file).tensors}


def test_lora_on_an_imported_model_exports_an_adapter(chat_file, tmp_path):
    base = save_model(tmp_path / "base")
    settings = {"device": "cpu", "sft.lora_rank": 2, "sft.batch_size": 4, "sft.replay": 0, "sft.sample_tokens": 2}
    api.fit(stage="sft", init=base, chat=chat_file, steps=3, run_dir=tmp_path / "run", overrides=settings)
    adapter = api.export(run_dir=tmp_path / "run", format="peft", out=tmp_path / "out")
    weights = PeftModel.from_pretrained(load_model(base), adapter).named_parameters()
    assert any(weight.any() for name, weight in weights if "lora_B" in name)


def test_dpo_learns_the_preferences(chat_run, tmp_path):
    pairs = [{"prompt": f"Say {word}", "chosen": f"Please, {word}.", "rejected": f"No {word}"} for word in WORDS[:40]]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    flags = "--stage", "dpo", "--init", chat_run, "--preferences", tmp_path / "pairs.jsonl", "--steps", 8
    command("fit", *flags, "--run-dir", tmp_path / "run", *sets({"device": "cpu", "dpo.sample_tokens": 2}))
    summary = read_json(tmp_path / "run/dpo/summary.json")
    assert summary["val_loss"] < summary["initial_val_loss"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_pretraining_and_sft_train_in_each_precision(fit, tmp_path, precision):
    fit("run", "--steps", 3, changes={"precision": precision})
    for stage in ("pretrain", "sft"):
        assert math.isfinite(read_json(tmp_path / "run" / stage / "summary.json")["val_loss"])


def test_a_model_is_evaluated(chat_run, chat_file):
    scores = api.evaluate(model=chat_run, chat=chat_file, limit=4, device="cpu")
    assert scores["chat"]["exact_match"] == 0  # it has never seen these random words


def test_a_model_answers_a_table(chat_run, tmp_path):
    parquet.write_table(pyarrow.table({"prompt": ["Who are you?"]}), tmp_path / "in.parquet")
    api.predict(model=chat_run, input=tmp_path / "in.parquet", out=tmp_path / "out.parquet", device="cpu")
    assert parquet.read_table(tmp_path / "out.parquet")["prediction"].to_pylist() == [IDENTITY]
