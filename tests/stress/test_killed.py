"""`fit` and `export` are killed at seeded random moments: half by the clock, and half just before a file changes."""

import shutil
from random import Random

import pytest
from helpers import chats, documents, sets, weights, without_time_and_memory, write_chats, write_documents
from killing import run_killable
from rounds import ROUNDS

pytestmark = pytest.mark.stress

STAGES = ("pretrain", "sft")
SETTINGS = {"device": "cpu", "precision": "fp32", "tokenizer.vocab_size": 400, "data.shard_tokens": 4000}
MODEL = {"n_layers": 1, "d_model": 32, "n_heads": 2, "d_ff": 64, "dropout": 0.1}
EACH_STAGE = {
    "steps": 12,
    "seq_len": 64,
    "batch_size": 4,
    "micro_batch_size": 2,
    "log_every": 1,
    "checkpoint_every": 4,
    "eval_every": 6,
    "eval_tokens": 256,
    "sample_tokens": 2,
}
USERS_FILES = {"mine.txt": b"a user's file", "notes/deeper/todo.md": b"another"}


def moments(count, unbroken):
    """They reach a little past the unbroken run's changes, since clearing up after a kill takes further ones."""
    rng = Random(0)
    for _ in range(count * ROUNDS // 2):
        yield {"after_seconds": rng.uniform(0, unbroken.seconds)}
        yield {"at_change": rng.randint(1, unbroken.changes * 11 // 10)}


def fit_command(folder):
    """Both stages train with dropout, accumulation and a mix of two sources."""
    command = ["fit", "--run-dir", folder / "run", *sets(SETTINGS)]
    for seed in range(2):
        command += ["--text", write_documents(folder / f"text{seed}", documents(30, seed, words=80))]
        command += ["--chat", write_chats(folder / f"chats{seed}.jsonl", chats(40, seed))]
    for section, values in {"model": MODEL, "pretrain": EACH_STAGE, "sft": EACH_STAGE}.items():
        command += sets({f"{section}.{key}": value for key, value in values.items()})
    return command


def result_of(run):
    """All of a finished run that does not depend on the clock."""
    result = {"report.html": (run / "report.html").exists()}
    for stage in STAGES:
        for name in (f"{stage}/last.ckpt", f"{stage}/best.ckpt"):
            result[name] = {key: weight.numpy().tobytes() for key, weight in weights(run / name).items()}
        for name in (f"{stage}/metrics.jsonl", f"{stage}/samples.jsonl"):
            result[name] = without_time_and_memory(run / name)
    return result


def test_a_killed_fit_resumes_to_the_unbroken_run(tmp_path):
    command, run, log = fit_command(tmp_path), tmp_path / "run", tmp_path / "log"
    unbroken = run_killable(command, log)
    expected, kills = result_of(run), 0
    for moment in moments(20, unbroken):
        shutil.rmtree(run)
        kills += run_killable(command, log, **moment).killed
        for checkpoint in run.glob("*/*.ckpt"):
            assert weights(checkpoint), moment
        run_killable(command, log)
        assert [name for name, value in result_of(run).items() if value != expected[name]] == [], moment
    assert kills >= 10


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("format", ["bundle", "transformers", "gguf"])
def test_a_killed_export_leaves_the_old_folder_or_the_new_and_the_next_clears_up(chat_run, tmp_path, format):
    """Two checkpoints take turns in one folder, so each export meets what the killed one before it left behind."""
    out = tmp_path / "place/out"

    def export(model, **moment):
        checkpoint = chat_run / STAGES[model] / "last.ckpt"
        return run_killable(
            ["export", "--model", checkpoint, "--format", format, "--out", out], tmp_path / "log", **moment
        )

    export(0)
    for name, data in USERS_FILES.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(data)
    first = contents(out)
    unbroken = export(1)
    whole = [first, contents(out)]
    assert first != whole[1] and USERS_FILES.items() <= whole[1].items()

    held, kills = 1, 0
    for moment in moments(16, unbroken):
        kills += export(1 - held, **moment).killed
        assert contents(out) in whole, moment
        held = whole.index(contents(out))
    assert kills >= 8
    export(1 - held)
    assert contents(out) == whole[1 - held]
    assert list(out.parent.iterdir()) == [out]
