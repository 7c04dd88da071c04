"""Running the commands, in this process for speed or in a new one, and making small data for them."""

import contextlib
import importlib
import io
import json
import os
import pydoc_data.topics
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from niels_gpt.config.flags import training_parser
from niels_gpt.runs.run_config import resolve
from niels_gpt.runtime.decoder import Answer, Decoder
from niels_gpt.runtime.request import Request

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


def before_step(monkeypatch, action):
    """Call `action(module)` before the first micro-batch of each optimizer step."""
    from niels_gpt.training.module import StageModule  # Lightning takes seconds to import

    earlier = StageModule.on_train_batch_start

    def preceded(self, batch, batch_idx):
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            action(self)
        return earlier(self, batch, batch_idx)

    monkeypatch.setattr(StageModule, "on_train_batch_start", preceded)


def poison_gradient(module, value):
    """Of the next backward pass."""

    def once(gradient):
        hook.remove()
        return torch.full_like(gradient, value)

    hook = module.model.norm_f.weight.register_hook(once)


def request_of(*args):
    flags = vars(training_parser("fit", None).parse_args([str(arg) for arg in args]))
    return resolve(flags.pop("config"), flags)


def plan_of(stage, *args):
    """What `fit` would train that stage on."""
    from niels_gpt.autotune.planner import Planner

    planner = Planner(request_of(*args, "--stage", "all" if stage == "sft" else stage))
    (datamodule,) = (each for each in planner.prepare_all() if each.stage == stage)
    return SimpleNamespace(data=datamodule.data, start=datamodule)
