import gc
import os
import pydoc_data.topics
import shutil

import pytest
import torch
from helpers import ROOT, TINY, chat, chats, command, documents, tiny, write_chats, write_documents

from niels_gpt import api

# The models here are too small to gain from a second thread, and a busy core would stall it.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

IDENTITY = "I am a small language model."


def pytest_make_parametrize_id(val, argname):
    """Archives hold the time at which they were made, and xdist gives up if its workers name a test differently."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_modifyitems(items):
    """The long files go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("training", "tests"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection visits all that torch, Lightning and Transformers have imported


def missing(what):
    """Skip for lack of `what`. CI provides everything but a GPU, so there it is a failure."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        missing("the sample data in ../shared/data")
    return folder


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "mps"))])
def device(request):
    if not {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}[request.param]:
        pytest.skip(f"needs a {request.param} device")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def text_folder(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("inputs") / "text", documents(60))


@pytest.fixture(scope="session")
def chat_file(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("inputs") / "chats.jsonl", chats(80))


@pytest.fixture(scope="session")
def chat_run(tmp_path_factory, text_folder):
    """A run, not to be changed, whose model answers "Who are you?" with IDENTITY and stops."""
    folder = tmp_path_factory.mktemp("chat")
    taught = write_chats(folder / "taught.jsonl", [chat("Who are you?", IDENTITY), chat("Hello", "Hello there!")])
    held_out = write_chats(folder / "held.jsonl", [chat("What are you?", IDENTITY)])
    settings = tiny({"pretrain.steps": 20, "sft.steps": 80, "sft.lr": 0.02, "sft.val_sources.held.path": held_out})
    command("fit", "--run-dir", folder / "run", "--text", text_folder, "--chat", taught, *settings)
    return folder / "run"


@pytest.fixture
def fit(tmp_path, text_folder, chat_file, chat_run):
    """Start a small run in `tmp_path / name`, with a tokenizer that is already trained."""

    def start(name, *args, changes=None, code=0):
        if not (tmp_path / name).exists():
            shutil.copytree(chat_run / "data/tokenizer", tmp_path / name / "data/tokenizer")
        flags = "--run-dir", tmp_path / name, "--text", text_folder, "--chat", chat_file
        return command("fit", *flags, *tiny(changes), *args, code=code)

    return start


@pytest.fixture(scope="session")
def trained_variants(tmp_path_factory):
    """Checkpoints in which each of these choices meets both sides of every other."""
    folder = tmp_path_factory.mktemp("variants")
    text = write_documents(folder / "text", [topic[:2000] for topic in pydoc_data.topics.topics.values()])
    checkpoints = {}
    for name in (
        "unigram-tied-plain-full",
        "unigram-untied-qknorm-full",
        "unigram-untied-plain-grouped",
        "bpe-tied-qknorm-grouped",
        "bpe-untied-plain-full",
    ):
        kind, head, norm, queries = name.split("-")
        changes = {
            "tokenizer.type": kind,
            "tokenizer.vocab_size": 800,
            "model.d_model": 64,
            "model.n_heads": 4,
            "model.n_kv_heads": 2 if queries == "grouped" else 4,
            "model.tie_embeddings": head == "tied",
            "model.qk_norm": norm == "qknorm",
            "pretrain.seq_len": 128,
        }
        places = "--run-dir", folder / name, "--data-dir", folder / kind
        command("fit", "--stage", "pretrain", "--text", text, "--steps", 60, *places, *tiny(changes))
        checkpoints[name] = folder / name / "pretrain" / "best.ckpt"
    return checkpoints


@pytest.fixture(scope="session")
def bundle(chat_run):
    command("export", "--run-dir", chat_run, "--out", chat_run.parent / "bundle")
    return chat_run.parent / "bundle"


@pytest.fixture
def flags(tmp_path, text_folder, chat_file, chat_run):
    def make(stage="pretrain", changes=None, run="run", steps=8):
        if not (tmp_path / run).exists():
            shutil.copytree(chat_run / "data/tokenizer", tmp_path / run / "data/tokenizer")
        data = {"text": text_folder} if stage == "pretrain" else {"chat": chat_file, "init": chat_run}
        overrides = TINY | {f"{stage}.batch_size": 5} | (changes or {})
        return {"stage": stage, "run_dir": tmp_path / run, "steps": steps, "overrides": overrides, **data}

    return make


@pytest.fixture
def train(flags, tmp_path):
    import lightning as L  # it takes seconds, which the other tests need not wait for
    from stock_trainer import CLASSES

    def run(stage="pretrain", changes=None, module=None, ckpt_path=None, **options):
        settings = api.load_settings(**flags(stage, changes))
        module_class, data_class = (getattr(api, name) for name in CLASSES[stage])
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = L.Trainer(accelerator="cpu", default_root_dir=tmp_path, **quiet | options)
        trainer.fit((module or module_class)(settings), datamodule=data_class(settings), ckpt_path=ckpt_path)
        return trainer

    return run
