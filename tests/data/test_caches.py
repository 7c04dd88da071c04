import gzip
import hashlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import TextTokenizer, chat, command, documents, read_json, sets, tiny, write_chats, write_documents

from niels_gpt.data import cache
from niels_gpt.data.tokenizer_store import pin_tokenizer

PUBLIC = {"pretrain.sources.two.credit": "Anyone"}
SMALL_SHARDS = {"data.shard_tokens": 2000}


def prepare(run, *args, code=0, changes=None):
    return command("prepare", "--stage", "pretrain", "--run-dir", run, *args, *tiny(changes), code=code)


def cache_of(run, name="*"):
    (folder,) = (run / "data/cache").glob(f"{name}-*")
    return folder


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def stored(folder, suffix=".bin", dtype="<u2"):
    return np.concatenate([np.fromfile(file, dtype) for file in sorted(folder.glob(f"*{suffix}"))])


def test_shards_hold_each_document_once_as_the_meta_file_says(tmp_path):
    texts = [*documents(30), "  odd \u2581 [EOS]\t你好 \n\n"]
    prepare(tmp_path, "--text", write_documents(tmp_path / "t", texts + texts[:3]), changes=SMALL_SHARDS)
    folder, tokenizer = cache_of(tmp_path), TextTokenizer.load(tmp_path / "data/tokenizer")
    ids = stored(folder)
    found = [part.tolist() for part in np.split(ids, np.flatnonzero(ids == 2)[1:])]
    assert sorted(found) == sorted([2, *tokenizer.runtime.encode(text).ids, 3] for text in texts)
    meta = read_json(folder / "meta.json")
    assert (meta["format_version"], meta["tokenizer_sha256"]) == (1, tokenizer.sha256)
    assert len(meta["shards"]) > 2
    for shard in meta["shards"]:
        data = (folder / shard["file"]).read_bytes()
        assert (len(data), hashlib.sha256(data).hexdigest()) == (shard["bytes"], shard["sha256"])


def test_names_order_and_formats_of_files_change_nothing(tmp_path):
    texts = documents(30)
    prepare(tmp_path / "a", "--text", write_documents(tmp_path / "first", texts))
    (tmp_path / "other").mkdir()
    for number, text in enumerate(texts[10:]):
        (tmp_path / f"other/{99 - number}.txt.gz").write_bytes(
            gzip.compress(text.replace("\n", "\r\n").encode("utf-16"))
        )
    (tmp_path / "other/rest.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[:10]))
    prepare(tmp_path / "b", "--text", tmp_path / "other")
    assert contents(tmp_path / "a/data/tokenizer") == contents(tmp_path / "b/data/tokenizer")
    assert contents(cache_of(tmp_path / "a")) == contents(cache_of(tmp_path / "b"))


def test_runs_and_bundles_inside_a_text_folder_are_not_text(tmp_path, monkeypatch):
    monkeypatch.chdir(write_documents(tmp_path / "work", documents(20)))
    command("fit", "--stage", "pretrain", "--text", ".", "--steps", 1, *tiny())
    write_documents(tmp_path / "work/bundle", ["a model card"])
    for name in ("SHA256SUMS", "model.safetensors"):
        (tmp_path / "work/bundle" / name).touch()
    command("prepare", "--stage", "pretrain")
    assert read_json(cache_of(tmp_path / "work/runs/quickstart") / "meta.json")["documents"] == 20


def test_a_changed_source_is_rebuilt_alone_even_at_the_same_size_and_date(tmp_path):
    first, second = (write_documents(tmp_path / name, documents(10, seed)) for seed, name in enumerate(("one", "two")))
    run = tmp_path / "run"
    prepare(run, "--text", first, second, changes=PUBLIC)
    pin_tokenizer(run / "data")
    tokenizer, file = contents(run / "data/tokenizer"), second / "0.txt"
    before = file.stat()
    file.write_text(file.read_text().replace("doc", "DOC"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    log = command("fit", "--stage", "pretrain", "--run-dir", run, "--steps", 1).err
    assert "Tokenizing two" in log
    assert "Tokenizing one" not in log
    assert contents(run / "data/tokenizer") == tokenizer
    used = read_json(run / "pretrain/resolved_settings.json")["record"]["caches"]["two"]["folder"]
    assert "DOC1x0" in TextTokenizer.load(run / "data/tokenizer").decode(stored(run / "data/cache" / used).tolist())


def edit_meta(**changes):
    return lambda folder: (folder / "meta.json").write_text(json.dumps(read_json(folder / "meta.json") | changes))


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rewrite("00000.bin", lambda data: data[:-2]), "00000.bin is truncated"),
        (rewrite("00000.bin", lambda data: data[:9] + bytes([data[9] ^ 1]) + data[10:]), "00000.bin was altered"),
        (rewrite("00000.idx", lambda data: data[::-1]), "00000.idx was altered"),
        (lambda folder: (folder / "00000.bin").unlink(), "00000.bin is missing"),
        (rewrite("meta.json", lambda data: data[:50]), "meta.json is not valid JSON"),
        (edit_meta(tokenizer_sha256="0" * 64), "made by another tokenizer"),
        (edit_meta(format_version=2), "format_version 2, from a newer niels-gpt"),
    ],
)
def test_training_refuses_a_damaged_cache(tmp_path, chat_run, started, damage, message):
    run = shutil.copytree(chat_run, tmp_path / "run")
    if not started:
        shutil.rmtree(run / "pretrain")
    damage(cache_of(run, "text"))
    assert message in command("fit", "--stage", "pretrain", "--run-dir", run, "--steps", 21, code=2).err


def test_a_sentinel_in_any_source_stops_the_build_or_is_skipped(tmp_path, text_folder):
    prepare(tmp_path, "--text", text_folder)
    pin_tokenizer(tmp_path / "data")
    sentinel = TextTokenizer.load(tmp_path / "data/tokenizer").sentinels[5]
    texts = write_documents(tmp_path / "tainted", [f"0123456789{sentinel} and more", *documents(20)])
    talk = write_chats(tmp_path / "talk.jsonl", [chat("a", "b"), chat("c", "d"), chat("e", f"xy{sentinel}")])
    error = prepare(tmp_path, "--text", text_folder, texts, code=2).err
    assert all(part in error for part in ("Source tainted", "0.txt", "offset 10", "data.on_sentinel=skip"))
    error = command("prepare", "--run-dir", tmp_path, "--text", text_folder, "--chat", talk, code=2).err
    assert all(part in error for part in ("Source talk", "line 3, message 1", "offset 2"))
    flags = "--run-dir", tmp_path, "--text", text_folder, texts, "--chat", talk, *sets({"data.on_sentinel": "skip"})
    assert command("prepare", *flags).out.count("with a sentinel: 1") == 2


def test_a_long_chat_goes_on_in_further_rows_and_masks_cover_the_answers(tmp_path, text_folder):
    long = "word " * 200
    talk = [chat("a", "b", "c", "d", "e", long, "f", "g"), chat("h", long), chat(long, "i"), chat("j", "k")]
    flags = "--run-dir", tmp_path, "--text", text_folder, "--chat", write_chats(tmp_path / "talk.jsonl", talk)
    shown = command("prepare", *flags, "--show", 1, *tiny()).out
    tokenizer, folder = TextTokenizer.load(tmp_path / "data/tokenizer"), cache_of(tmp_path, "talk")
    ids, mask = stored(folder), stored(folder, ".mask", bool)
    assert sorted(tokenizer.decode(ids.tolist()).split("[BOS]")[1:]) == [
        "<|user|>a<|assistant|>b[EOS]<|user|>c<|assistant|>d[EOS]",
        "<|user|>f<|assistant|>g[EOS]",
        "<|user|>j<|assistant|>k[EOS]",
    ]
    assert sorted(tokenizer.decode(ids[mask].tolist()).split("[EOS]")) == ["", "b", "d", "g", "k"]
    assert "chats too long for the context: 2" in shown
    assert "exchanges too long for the context: 1" in shown
    assert any(f"<|assistant|>⟦{answer}[EOS]⟧" in shown for answer in "bgk")


def test_what_was_understood_is_said_before_any_download(tmp_path):
    (table := tmp_path / "faq.csv").write_bytes("Nr,Frage,Antwort\n1,Wann öffnet das Café?,Früh.\n".encode("cp1252"))
    flags = "--stage", "sft", "--run-dir", tmp_path / "run", "--chat", table, "--init", tmp_path / "no-such-model"
    said = command("fit", *flags, "--system", "Kurz.", code=2).err
    assert "encoding cp1252" in said and "prompt: 'frage'; answer: 'antwort'; unused: 'nr'" in said
    assert "system: Kurz.\n  user: Wann öffnet das Café?\n  assistant: Früh." in said
    assert "has no column 'reply'" in command("fit", *flags, "--answer-column", "reply", code=2).err


def test_a_masked_answer_is_context_and_each_row_has_the_system_turn(tmp_path, text_folder):
    talk = [chat("a", "wrong", "b", f"right{n}") for n in range(4)]
    for turns, mark in zip(
        talk, [{"train": False}, {"training": "false"}, {"loss": False}, {"weight": 0}], strict=True
    ):
        turns[1] |= mark
    talk.append(chat(*(f"turn{n}" for n in range(80))))
    flags = "--text", text_folder, "--chat", write_chats(tmp_path / "talk.jsonl", talk), "--system", "Be kind."
    command("prepare", "--run-dir", tmp_path, *flags, *tiny())
    tokenizer, folder = TextTokenizer.load(tmp_path / "data/tokenizer"), cache_of(tmp_path, "talk")
    ids, mask = stored(folder), stored(folder, ".mask", bool)
    rows = tokenizer.decode(ids.tolist()).split("[BOS]")[1:]
    assert len(rows) > 6 and all(row.startswith("<|system|>Be kind.<|user|>") for row in rows)
    assert sum("<|assistant|>wrong[EOS]" in row for row in rows) == 4
    trained = set(tokenizer.decode(ids[mask].tolist()).split("[EOS]")[:-1])
    assert trained == {f"right{n}" for n in range(4)} | {f"turn{n}" for n in range(1, 80, 2)}


@pytest.mark.parametrize(
    ("lost", "warning"),
    [
        ([chat(f"Unanswered {n}") for n in range(5)], "loses 33% of its rows: 5 chats without an answer. Add"),
        ([chat("Tell all", "word " * 200)], "% of its tokens: 1 chats too long for the context. Raise sft.seq_len"),
        ([chat("Unanswered")], None),
    ],
)
def test_losing_over_a_fifth_is_a_warning_with_its_cure(tmp_path, text_folder, lost, warning):
    talk = write_chats(tmp_path / "talk.jsonl", [chat(f"Question {n}", f"Answer {n}") for n in range(10)] + lost)
    said = command("prepare", "--run-dir", tmp_path, "--text", text_folder, "--chat", talk, *tiny()).err
    assert warning in said if warning else "loses" not in said


def test_an_interrupted_build_resumes_from_its_last_whole_shard(tmp_path, text_folder, monkeypatch):
    prepare(tmp_path / "whole", "--text", text_folder, changes=SMALL_SHARDS)
    write = cache.write_bytes

    def interrupted(path, data):
        if path.name == "00002.idx":
            raise KeyboardInterrupt
        write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(cache, "write_bytes", interrupted)
        prepare(tmp_path / "cut", "--text", text_folder, changes=SMALL_SHARDS, code=130)
    folder = cache_of(tmp_path / "cut")
    assert not (folder / "meta.json").exists()
    first_shard = (folder / "00000.bin").stat().st_ino
    assert "resuming after shard 2" in prepare(tmp_path / "cut", "--text", text_folder, changes=SMALL_SHARDS).err
    assert (folder / "00000.bin").stat().st_ino == first_shard
    assert contents(folder) == contents(cache_of(tmp_path / "whole"))


def test_two_builds_of_one_folder_do_not_collide(tmp_path, text_folder):
    flags = ["--stage", "pretrain", "--text", text_folder, "--data-dir", tmp_path / "data", *tiny(SMALL_SHARDS)]
    builds = [
        subprocess.Popen(
            [sys.executable, "-m", "niels_gpt.prepare", "--run-dir", tmp_path / name, *flags], stderr=subprocess.PIPE
        )
        for name in "ab"
    ]
    logs = b"".join(build.communicate()[1] for build in builds)
    assert [build.returncode for build in builds] == [0, 0]
    assert (logs.count(b"Training a tokenizer"), logs.count(b"Tokenizing")) == (1, 1)
    prepare(tmp_path / "alone", "--text", text_folder, changes=SMALL_SHARDS)
    assert contents(cache_of(tmp_path)) == contents(cache_of(tmp_path / "alone"))
