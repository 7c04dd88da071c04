"""Running the commands, in this process for speed or in a new one, and making small data for them.

The internal names that many tests need are imported here and nowhere else, so that moving one changes one line.
"""

# ruff: noqa: F401

import contextlib
import importlib
import io
import json
import os
import pydoc_data.topics
import random
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from niels_gpt.common.storage import locked
from niels_gpt.config.flags import training_parser
from niels_gpt.config.settings import Settings, SourceSettings, TokenizerSettings
from niels_gpt.data.encoder import Encoder
from niels_gpt.data.examples import Example
from niels_gpt.data.packing import pack
from niels_gpt.data.readers.chats import read_chats
from niels_gpt.data.readers.files import data_files
from niels_gpt.data.readers.texts import read_texts
from niels_gpt.data.records import Dropped, describe
from niels_gpt.data.sources import check_source
from niels_gpt.data.sources.notes import Markup
from niels_gpt.data.sources.read import read_source
from niels_gpt.data.tokenizer import TextTokenizer, train_tokenizer
from niels_gpt.export import write_export
from niels_gpt.formats.export_folder import write_sums
from niels_gpt.formats.load import open_model
from niels_gpt.runs.run_config import resolve
from niels_gpt.runtime.bundle import load_bundle
from niels_gpt.runtime.chat_format import BOS, CONTROL_NAMES, EOS, NATIVE_FORMAT, PAD, UNK
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.decoder import Answer, Decoder
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.generation import complete, generate, generate_batch, generate_ids
from niels_gpt.runtime.model import GPT, Block, SwiGLU
from niels_gpt.runtime.quantization import quantize_model
from niels_gpt.runtime.request import Request
from niels_gpt.runtime.sampling import Sampling
from niels_gpt.runtime.tokenizer import load_tokenizer

ROOT = Path(__file__).resolve().parent.parent

TINY = {
    "device": "cpu",
    "precision": "fp32",
    "tokenizer.vocab_size": 400,
    "model.n_layers": 2,
    "model.d_model": 32,
    "model.n_heads": 2,
    "model.d_ff": 64,
    "pretrain.seq_len": 32,
    "pretrain.batch_size": 4,
    "pretrain.eval_tokens": 1024,
    "pretrain.sample_tokens": 4,
    "sft.seq_len": 128,
    "sft.batch_size": 4,
    "sft.sample_tokens": 4,
    "sft.replay": 0,
}
WORDS = sorted({word for word in pydoc_data.topics.topics["types"].split() if word.isalpha() and word.isascii()})


def sets(values):
    return [part for key, value in values.items() for part in ("--set", f"{key}={value}")]


SHORT_CUTS = {
    "pretrain.start_from_counts": True,
    "pretrain.shared_updates": 16,
    "pretrain.sampled_softmax": 64,
    "pretrain.short_context": 8,
}
WIRED = {"pretrain.start_from_counts": True, "model.d_model": 128}  # wide enough for the induction head


def tiny(changes=None):
    return sets(TINY | (changes or {}))


def command(name, *args, code=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            found = importlib.import_module(f"niels_gpt.{name}").main([str(arg) for arg in args])
        except SystemExit as stop:
            found = stop.code
    assert found == code, err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue())


def python(*args, code=0, executable=sys.executable, env=None, **options):
    done = subprocess.run(
        [executable, *map(str, args)], capture_output=True, text=True, env=os.environ | (env or {}), **options
    )
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return SimpleNamespace(out=done.stdout, err=done.stderr)


def documents(count, seed=0, words=120):
    """Distinct texts, each with a first word that tells which it is."""
    rng = random.Random(seed)
    return [f"doc{seed}x{number} " + " ".join(rng.choices(WORDS, k=words)) + ".\n" for number in range(count)]


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": content} for role, content in zip(roles, turns, strict=False)]


def chats(count, seed=0):
    rng = random.Random(seed)
    return [
        chat(*(f"{number} " + " ".join(rng.choices(WORDS, k=rng.randint(1, 5))) for _ in range(rng.choice([2, 2, 4]))))
        for number in range(count)
    ]


def write_documents(folder, texts):
    folder.mkdir(parents=True, exist_ok=True)
    for number, text in enumerate(texts):
        (folder / f"{number}.txt").write_text(text, "utf-8")
    return folder


def write_chats(path, conversations):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    return path


def read_json(path):
    return json.loads(Path(path).read_text())


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def decoded_logits(model, ids):
    """The logits (T, V) that generation sees, when its choices are made to be `ids`."""
    answer, seen = Answer(Request(ids[:1], len(ids), -1)), []

    def add(logits):
        seen.append(torch.tensor(logits))
        answer.ids.append(ids[len(seen) % len(ids)])

    answer.add = add
    list(Decoder(model, "fp32_native").run([answer]))
    return torch.stack(seen)


def without_time_and_memory(path):
    varying = "seconds", "tokens_per_second", "share_of_peak", "peak_memory_bytes"
    return [{key: value for key, value in line.items() if key not in varying} for line in read_lines(path)]


_added_callbacks = {}


def added_callbacks():
    """Every new Trainer calls this, through the entry point in `lightning_plugin/`. The latest callback is first."""
    return list(reversed(_added_callbacks))


def add_callback(monkeypatch, **hooks):
    """Give each Trainer of this process a callback with these hooks, after its own.

    Unlike `api.fit(callbacks=...)`, this works for the command too, and `fit` trains as it does without callbacks.
    """
    from lightning.pytorch.callbacks import LambdaCallback  # Lightning takes seconds to import

    monkeypatch.syspath_prepend(ROOT / "tests/lightning_plugin")
    monkeypatch.setitem(_added_callbacks, LambdaCallback(**hooks), None)


def before_step(monkeypatch, action):
    """Call `action(module)` before the first micro-batch of each optimizer step."""

    def on_train_batch_start(trainer, module, batch, batch_idx):
        if batch_idx % trainer.accumulate_grad_batches == 0:
            action(module)

    add_callback(monkeypatch, on_train_batch_start=on_train_batch_start)


def trained_inputs(monkeypatch, stage):
    """A list that gets the token ids of each micro-batch that `stage` trains on."""
    inputs = []

    def note(trainer, module, batch, batch_idx):
        if module.stage == stage:
            inputs.append(batch.inputs)

    add_callback(monkeypatch, on_train_batch_start=note)
    return inputs


def after_forward(layer_class, action):
    """A context in which `action(layer, inputs, output)` follows each call of such a layer, in any model."""

    def hook(layer, inputs, output):
        if isinstance(layer, layer_class):
            action(layer, inputs, output)

    return torch.nn.modules.module.register_module_forward_hook(hook)


def during_preparation(monkeypatch, action):
    """Call `action()` once `fit` holds its run, and before each stage's data is ready. No Trainer exists yet."""
    from niels_gpt.autotune.planner import Planner

    plan = Planner.plan

    def preceded(*args):
        action()
        return plan(*args)

    monkeypatch.setattr(Planner, "plan", preceded)


def with_measured_speed(monkeypatch, tokens_per_second):
    """Stand in for the device that `auto` times. `tokens_per_second` is a function of the timed settings."""
    monkeypatch.setattr("niels_gpt.autotune.pretrain.measure_step", tokens_per_second)


def poison_gradient(module, value):
    """Of the next backward pass."""

    def once(gradient):
        hook.remove()
        return torch.full_like(gradient, value)

    hook = module.model.norm_f.weight.register_hook(once)


def greedy_ids(model, prompt, cap, stop_id, profile):
    return generate_ids(model, [Request(prompt, cap, stop_id)], profile)[0]


def export_saved(format, saved, out, dtype="f32"):
    """Export a model that is in memory. `api.export` takes only one that is stored."""
    write_export(saved, out, out, format, dtype, None)


export_bundle, export_transformers, export_gguf = (partial(export_saved, f) for f in ("bundle", "transformers", "gguf"))


def request_of(*args):
    flags = vars(training_parser("fit", None).parse_args([str(arg) for arg in args]))
    return resolve(flags.pop("config"), flags)


def plan_of(stage, *args):
    """What `fit` would train that stage on."""
    from niels_gpt.autotune.planner import Planner

    planner = Planner(request_of(*args, "--stage", "all" if stage == "sft" else stage))
    (datamodule,) = (each for each in planner.prepare_all() if each.stage == stage)
    return SimpleNamespace(data=datamodule.data, start=datamodule)
