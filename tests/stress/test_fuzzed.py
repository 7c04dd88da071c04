"""No damaged input ends in a traceback. What earlier fuzzing found is in test_damaged_input.py."""

import hashlib
import importlib
import io
import json
import os
import runpy
import shutil
from functools import partial
from pathlib import Path

import huggingface_hub.constants
import pytest
import samples
from fuzzing import fuzz
from helpers import chats, command, documents, write_chats, write_documents

from niels_gpt import api

pytestmark = [pytest.mark.stress, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """A damaged path can look like a hub id."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "whole").mkdir()
    return tmp_path / "whole"


def exit_code(name, *args):
    return importlib.import_module(f"niels_gpt.{name}").main([str(arg) for arg in args])


def fuzz_files(folder, files, read, inputs):
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return fuzz(folder, list(files), read, inputs)


def test_the_fuzzer_tells_a_traceback_from_a_refusal(folder):
    assert fuzz_files(folder, {"a.txt": b"0"}, lambda file: 0 if file.read_bytes() == b"0" else 2, 20) == {}
    findings = fuzz_files(folder, {"a.txt": b"0"}, lambda file: 0 * int(file.read_bytes()), 20)
    assert [place.split()[0] for place in findings] == ["ValueError"]


@pytest.fixture(scope="module")
def prepare(bundle, tmp_path_factory):
    """`prepare` with a tokenizer that is trained already, and with validation data, so that one row is enough."""
    held_out = tmp_path_factory.mktemp("held_out")
    flags = {
        "pretrain": ["--val-text", write_documents(held_out / "text", documents(1)), "--set", "pretrain.seq_len=2"],
        "sft": ["--val-chat", write_chats(held_out / "chats.jsonl", chats(2)), "--set", "sft.replay=0"],
    }
    same = "--run-dir", "run", "--init", bundle, "--steps", 1, "--set", "device=cpu"
    return lambda stage, *source: exit_code("prepare", "--stage", stage, *same, *flags[stage], *source)


@pytest.mark.parametrize("kind", ["PLAIN", "JSON", "CSV", "ARROW", "ARCHIVES", "DOCUMENTS"])
def test_text(folder, prepare, kind):
    assert fuzz_files(folder, getattr(samples, kind), partial(prepare, "pretrain", "--text"), 80) == {}


@pytest.mark.parametrize("kind", ["NOTES", "CORPORA"])
def test_notes_and_copies_of_public_corpora(folder, prepare, kind):
    def read(file):
        name = "notes" if kind == "NOTES" else file.stem
        return prepare("pretrain", "--set", f"pretrain.sources={{{name}: {{path: {file}}}, stdlib: null}}")

    assert fuzz_files(folder, getattr(samples, kind), read, 80) == {}


def test_chats(folder, prepare):
    assert fuzz_files(folder, samples.CHATS, partial(prepare, "sft", "--chat"), 200) == {}


def test_preferences(folder, bundle):
    assert (
        fuzz_files(folder, samples.PREFERENCES, partial(exit_code, "evaluate", "--model", bundle, "--preferences"), 60)
        == {}
    )


def test_tasks(folder, bundle):
    def read(file):
        return exit_code("evaluate", "--model", bundle, "--task", f"{file.stem}={file}")

    assert fuzz_files(folder, samples.TASKS, read, 80) == {}


def test_tables_to_predict(folder, bundle):
    tables = {name: samples.CHATS[name] for name in ("two.csv", "alpaca.jsonl", "openai.jsonl", "a.parquet")}
    read = partial(exit_code, "predict", "--model", bundle, "--out", "out.csv", "--max-new-tokens", 1, "--input")
    assert fuzz_files(folder, tables, read, 80) == {}


def settings_exit_code(config=None, **flags):
    """Settings are only resolved. Training on damaged ones could read or write wherever they happen to point."""
    try:
        api.load_settings(config, run_dir="run", **flags)
    except ValueError as error:
        if type(error).__module__.startswith("niels_gpt"):
            return 2
        raise
    return 0


def test_config_files(folder):
    assert fuzz_files(folder, samples.CONFIGS, settings_exit_code, 200) == {}


def test_overrides(folder):
    def read(file):
        lines = os.fsdecode(file.read_bytes().replace(b"\0", b"")).split("\n")  # No argument can hold a NUL.
        return settings_exit_code(overrides=lines[:20])

    assert fuzz_files(folder, {"overrides": samples.OVERRIDES}, read, 100) == {}


EVALUATE = partial(exit_code, "evaluate", "--limit", 1, "--model")
READERS_OF_A_RUN = {
    "settings": (["run.json", "*/resolved_settings.json"], settings_exit_code, 100),
    "logs": (["*/*.jsonl", "*/*.json"], partial(exit_code, "report", "run"), 15),
    "data": (["data/tokenizer/*", "data/cache/*/*", "*/*.json"], partial(EVALUATE, "run"), 80),
    "checkpoint": (["sft/last.ckpt"], partial(EVALUATE, "run/sft/last.ckpt"), 40),
    "resume": (["sft/last.ckpt"], partial(exit_code, "fit", "--run-dir", "run", "--stage", "sft", "--steps", 81), 15),
}


@pytest.mark.parametrize("part", READERS_OF_A_RUN)
def test_the_files_of_a_run(folder, chat_run, part):
    patterns, read, inputs = READERS_OF_A_RUN[part]
    shutil.copytree(chat_run, folder / "run")
    assert fuzz(folder, [f"run/{pattern}" for pattern in patterns], lambda _: read(), inputs) == {}


def test_scores_for_the_model_card(folder, bundle, text_folder):
    measured = api.evaluate(model=bundle, text=text_folder / "0.txt")["weights_sha256"]
    files = {"scores.json": samples.SCORES.replace(b"0" * 64, measured.encode())}
    assert (
        fuzz_files(folder, files, partial(exit_code, "export", "--model", bundle, "--format", "gguf", "--scores"), 40)
        == {}
    )


@pytest.mark.parametrize(("patterns", "inputs"), [(["*.json", "*.md", "*.safetensors"], 40), (["*.jinja"], 10)])
def test_a_transformers_folder(folder, chat_run, patterns, inputs):
    command("export", "--run-dir", chat_run, "--format", "transformers", "--out", folder / "model")
    write_chats(folder / "chats.jsonl", chats(1))
    patterns = [f"model/{pattern}" for pattern in patterns]
    assert fuzz(folder, patterns, lambda _: EVALUATE("model", "--chat", "chats.jsonl"), inputs) == {}


@pytest.fixture
def inference(bundle, monkeypatch):
    """The command of an undamaged bundle, in this process."""

    def run(*args, typed=b""):
        monkeypatch.setattr("sys.argv", ["inference.py", "--device=cpu", "--max-new-tokens=1", *map(str, args)])
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(typed))))
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(bundle / "inference.py"), run_name="__main__")
        return stop.value.code

    return run


def test_what_a_bundle_is_asked(folder, inference):
    def read(file):
        if file.name == "typed":
            return inference("--chat", typed=b"".join(file.read_bytes().splitlines(keepends=True)[:10]))
        return inference("--messages-json" if file.name == "messages.json" else "--batch", file)

    files = samples.BATCHES | {"messages.json": json.dumps(samples.MESSAGES).encode(), "typed": samples.TYPED}
    assert fuzz_files(folder, files, read, 200) == {}


def update_checksum(file):
    """Otherwise the checksums would be all that is tested."""
    sums = file.with_name("SHA256SUMS")
    others = [line for line in sums.read_text().splitlines(keepends=True) if line[66:].strip() != file.name]
    sums.write_text("".join(others) + f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n")


def test_the_files_of_a_bundle(folder, bundle, inference):
    def read(file):
        if file != Path("bundle/SHA256SUMS"):
            update_checksum(file)
        exported = exit_code("export", "--model", "bundle", "--format", "gguf")
        return inference("--model-directory", "bundle", "--prompt", "Hello") or exported

    shutil.copytree(bundle, folder / "bundle")
    assert fuzz(folder, ["bundle/SHA256SUMS", "bundle/*.json", "bundle/*.safetensors"], read, 80) == {}
