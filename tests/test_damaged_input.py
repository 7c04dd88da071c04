"""Input that is damaged or oversized gets an error that names it, before it costs much time or memory."""

import gzip
import io
import json
import math
import os
import re
import shutil
import tracemalloc
import zipfile

import pyarrow
import pytest
import torch
from helpers import (
    ROOT,
    Dropped,
    Markup,
    UserError,
    chat,
    command,
    complete,
    describe,
    generate,
    load_bundle,
    open_model,
    read_json,
    read_texts,
    write_sums,
)
from pyarrow import ipc, parquet
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from niels_gpt import api
from niels_gpt.data.readers import input_file
from niels_gpt.runtime.cli import read_batch

ABSENT = object()


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/format-1.zip", tmp_path)
    return tmp_path


@pytest.fixture
def transformers(stored):
    return api.export(model=stored / "bundle", format="transformers", out=stored / "transformers")


def changed(values, place, value):
    *parents, last = (int(key) if key.isdigit() else key for key in place.split("/"))
    inner = values
    for key in parents:
        inner = inner[key]
    inner.pop(last) if value is ABSENT else inner.__setitem__(last, value)
    return values


def edit_json(path, place, value):
    path.write_text(json.dumps(changed(read_json(path), place, value)))


def sign(bundle):
    (bundle / "SHA256SUMS").unlink()
    write_sums(bundle)


def refusal(model):
    with pytest.raises(UserError) as error:
        open_model(str(model))
    return str(error.value)


def resume(stored):
    return command("fit", "--run-dir", stored / "run", "--stage", "sft", "--steps", 12, code=2).err


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def aliases(form):
    return "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {form.replace('@', f'*a{n}')}\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (aliases("[@, @]"), "too large"),
        (aliases("{<<: [@, @]}"), "Unknown setting a0"),
        (aliases("{? [@, @] : 1}"), "not valid YAML"),
        ("#" * 2**20 + "\n", "limit of 1 MiB"),
        ("seed: !!timestamp x", "not valid YAML"),
        ('seed: !!int ""', "not valid YAML"),
        ('init: "\\UFFFFFFFF"', "not valid YAML"),
        ('data_dir: "a\\0"', "holds a NUL"),
        ('data_dir: "\\ud800"', "broken Unicode"),
        ("1: 2", "the key 1 is no name"),
    ],
    ids=range(10),
)
def test_a_hostile_config_is_refused(tmp_path, text, message):
    (tmp_path / "my.yaml").write_text(text)
    error = command("fit", "--config", tmp_path / "my.yaml", "--run-dir", tmp_path / "run", code=2).err
    assert "my.yaml" in error
    assert message in error


def test_a_dotted_key_nests_only_so_deep(tmp_path):
    key = "model.rope_scaling" + ".a" * 2000
    assert "nested too deeply" in command("fit", "--run-dir", tmp_path, "--set", f"{key}=1", code=2).err


@pytest.mark.parametrize(
    "name",
    [
        "run.json",
        "sft/resolved_settings.json",
        "data/tokenizer/tokenizer.json",
        "data/tokenizer/spm.model",
        "data/tokenizer/chat_format.json",
        "data/cache/primer-49988758c85d/meta.json",
        "data/cache/primer-49988758c85d/00000.bin",
        "sft/last.ckpt",
        "sft/metrics.jsonl",
    ],
)
def test_a_pipe_or_a_device_in_a_run_is_not_opened(stored, name):
    for make in (os.mkfifo, lambda path: path.symlink_to("/dev/zero")):
        (stored / "run" / name).unlink(missing_ok=True)
        make(stored / "run" / name)
        assert name in resume(stored)


@pytest.mark.parametrize("name", ["tokenizer_config.json", "generation_config.json", "model.safetensors"])
def test_a_pipe_in_a_model_folder_is_not_opened(transformers, name):
    (transformers / name).unlink()
    os.mkfifo(transformers / name)
    assert name in refusal(transformers)


def test_stored_json_has_limits_of_size_and_depth(stored):
    edit_json(stored / "run/run.json", "config/values/model", nested(500))
    assert "run.json is nested too deeply" in resume(stored)
    os.truncate(stored / "run/run.json", 2**40)
    assert "run.json is larger than the limit of 64 MiB" in resume(stored)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("global_step", "10", "global_step is not valid"),
        ("global_step", ABSENT, "global_step is missing"),
        ("tally", [], "tally is not valid"),
        ("tally/summary/steps", ABSENT, "tally.summary.steps is missing"),
        ("state_dict/model.norm_f.weight", [1.0], "norm_f.weight is not valid"),
    ],
    ids=range(5),
)
def test_a_checkpoint_with_wrong_entries_is_refused(stored, place, value, message):
    path = stored / "run/sft/last.ckpt"
    torch.save(changed(torch.load(path, weights_only=True), place, value), path)
    assert re.search(f"last.ckpt is damaged.*{message}", refusal(path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state_dict/model.norm_f.weight": torch.full([16], math.inf)}, "not finite"),
        ({"model_config/d_model": 2**16}, "does not match its config"),
        ({"model_config/rope_theta": 10**400}, "rope_theta must be"),
        ({"provenance/untrained_ids": [400]}, "token ids beyond"),
        ({"tokenizer/spm_model": "é"}, "damaged tokenizer"),
        ({"tokenizer/chat_format/start": [400]}, "damaged chat format"),
    ],
    ids=range(6),
)
def test_a_checkpoint_whose_parts_disagree_is_refused(stored, changes, message):
    path = stored / "run/sft/last.ckpt"
    checkpoint = torch.load(path, weights_only=True)
    for place, value in changes.items():
        changed(checkpoint, place, value)
    torch.save(checkpoint, path)
    assert str(path) in (error := refusal(path))
    assert message in error


def test_a_checkpoint_from_a_newer_release_is_not_taken_for_a_damaged_one(stored):
    last = stored / "run/sft/last.ckpt"
    checkpoint = torch.load(shutil.copy(last, last.with_name("previous.ckpt")), weights_only=True)
    torch.save(checkpoint | {"format_version": 99}, last)
    before = last.read_bytes()
    assert "from a newer niels-gpt" in resume(stored)
    assert last.read_bytes() == before
    torch.save(checkpoint | {"format_version": "from a newer"}, last)
    assert "Falling back" in command("fit", "--run-dir", stored / "run", "--stage", "sft").err


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("pytorch-lightning_version", ABSENT),
        ("tally/seconds", math.nan),
        ("tally/metrics_size", -1),
        ("optimizer_states/0/state/0/momentum", torch.zeros(3)),
    ],
    ids=range(4),
)
def test_training_state_that_cannot_be_restored_is_named(stored, place, value):
    path = stored / "run/sft/last.ckpt"
    torch.save(changed(torch.load(path, weights_only=True), place, value), path)
    assert "last.ckpt holds training state that cannot be restored" in resume(stored)


def test_a_checkpoint_cannot_name_a_cache_outside_its_run(stored):
    path = stored / "run/sft/last.ckpt"
    torch.save(changed(torch.load(path, weights_only=True), "settings/record/caches/primer/folder", "../.."), path)
    assert "damaged" in resume(stored)


def test_a_checkpoint_with_unknown_settings_exports_without_its_commands(stored):
    path = stored / "run/sft/last.ckpt"
    torch.save(changed(torch.load(path, weights_only=True), "settings/sft/sources", 3), path)
    command("export", "--model", path, "--format", "transformers", "--out", stored / "out")
    assert "Training it again" not in (stored / "out/README.md").read_text("utf-8")


def test_a_stored_config_holds_only_what_can_be_stored_again(stored):
    edit_json(stored / "run/run.json", "config/values/seed", math.nan)
    assert "run.json is damaged" in resume(stored)


def test_a_summary_that_stands_in_for_a_lost_checkpoint_is_checked(stored):
    (stored / "run/sft/last.ckpt").unlink()
    edit_json(stored / "run/sft/summary.json", "tokens", "many")
    assert "summary.json is damaged" in resume(stored)


@pytest.mark.parametrize("text", ["", "[]", '{"a": NaN}'])
def test_a_damaged_record_of_speed_is_measured_again(stored, text):
    (stored / "run/speed.json").write_text(text)
    command("fit", "--run-dir", stored / "run", "--stage", "sft", "--time", "1h", "--set", "sft.steps=11")
    (speed,) = read_json(stored / "run/speed.json").values()
    assert speed > 0


def test_a_report_does_not_open_a_pipe_for_a_log(stored):
    (stored / "run/sft/samples.jsonl").unlink()
    os.mkfifo(stored / "run/sft/samples.jsonl")
    assert "samples.jsonl is a folder, a pipe" in command("report", stored / "run", code=2).err


def test_a_prompt_of_megabytes_is_refused_without_being_encoded(stored):
    model, tokenizer = load_bundle(stored / "bundle")
    text, blind = "a " * 2**20, Tokenizer(models.BPE())  # it would find no token there
    blind.chat_format = tokenizer.chat_format
    for ask in (lambda: generate(model, blind, chat(text)), lambda: complete(model, blind, text)):
        with pytest.raises(UserError, match="Context overflow"):
            ask()


def test_a_batch_echoes_only_json():
    assert read_batch(b'{"id": [1e999], "prompt": "a"}', "a", print) == [
        ({"line": 1, "error": "The id holds a number that is not finite"}, None)
    ]


def test_a_compressed_checkpoint_is_not_unpacked(stored):
    with zipfile.ZipFile(stored / "run/sft/last.ckpt") as whole, zipfile.ZipFile(stored / "a.ckpt", "w") as packed:
        for name in whole.namelist():
            packed.writestr(name, whole.read(name), zipfile.ZIP_DEFLATED)
    assert "it was compressed" in refusal(stored / "a.ckpt")


@pytest.mark.parametrize("kind", ["bundle", "transformers"])
@pytest.mark.parametrize("damage", ["header", "shape", "not finite"])
def test_damaged_weights_are_refused(stored, transformers, kind, damage):
    path = stored / kind / "model.safetensors"
    if damage == "header":
        path.write_bytes((2**60).to_bytes(8, "little") + path.read_bytes()[8:])
    elif damage == "shape":
        header = json.dumps({"a": {"dtype": "F32", "shape": [2**38], "data_offsets": [0, 2**40]}}).encode()
        path.write_bytes(len(header).to_bytes(8, "little") + header)
    else:
        save_file({name: tensor * math.nan for name, tensor in load_file(path).items()}, path)
    sign(path.parent)
    expected = "has weights that are not finite" if damage == "not finite" else "not a readable safetensors file"
    assert expected in refusal(path.parent)


def test_an_enormous_context_takes_no_memory_until_it_is_used(stored):
    edit_json(stored / "bundle/config.json", "max_seq_len", 2**24)
    sign(stored / "bundle")
    model = open_model(str(stored / "bundle")).model
    assert sum(buffer.numel() for buffer in model.buffers()) < 2**16
    edit_json(stored / "bundle/config.json", "max_seq_len", 2**40)
    sign(stored / "bundle")
    assert "config.json: max_seq_len must be 1..16777216" in refusal(stored / "bundle")


@pytest.mark.parametrize("name", ["model.safetensors", "src"])
def test_checksums_cannot_point_outside_through_a_link(stored, name):
    (stored / "bundle" / name).rename(stored / name)
    (stored / "bundle" / name).symlink_to(stored / name)
    assert "points outside its folder" in refusal(stored / "bundle")


def test_a_bundle_opens_through_a_link_and_from_the_hubs_cache(stored):
    (stored / "link").symlink_to("bundle")
    blobs = (stored / "models--a--b").joinpath("blobs")
    shutil.copytree(stored / "bundle", blobs)
    snapshot = shutil.copytree(blobs, blobs.parent / "snapshots/commit", copy_function=os.symlink)
    assert load_bundle(snapshot)[0].config == load_bundle(stored / "link")[0].config


def test_a_listed_name_that_no_file_can_have_is_missing(stored):
    with (stored / "bundle/SHA256SUMS").open("a") as sums:
        sums.write(f"{'0' * 64}  {'x' * 5000}.py\n")
    assert "is missing" in refusal(stored / "bundle")


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("normalizer", {"type": "Precompiled", "precompiled_charsmap": "AAAA"}),
        ("model/unk_id", None),
        ("model", {"type": "WordLevel", "vocab": {"[UNK]": 10**9}, "unk_token": "[UNK]"}),
    ],
    ids=range(3),
)
@pytest.mark.parametrize("kind", ["bundle", "transformers"])
def test_a_tokenizer_that_makes_its_library_fail_is_named(stored, transformers, kind, place, value):
    edit_json(stored / kind / "tokenizer.json", place, value)
    sign(stored / kind)
    with pytest.raises(UserError, match=kind):
        open_model(str(stored / kind)).tokenizer.encode("a 你")


def test_a_tokenizers_pattern_that_backtracks_gives_up(transformers):
    split = {"type": "Split", "pattern": {"Regex": "(z+z+)+y"}, "behavior": "Isolated", "invert": False}
    edit_json(transformers / "tokenizer.json", "pre_tokenizer", split)
    with pytest.raises(UserError, match="cannot encode all text"):
        open_model(str(transformers)).tokenizer.encode("z" * 100 + " y")


@pytest.mark.parametrize(
    "front", ["\n" * 65_000, '\nlicense: "\\UFFFFFFFF"\n---', '\nlicense: "\\ud800"\n---'], ids=len
)
def test_a_model_card_that_cannot_be_read_states_no_licence(transformers, front):
    (transformers / "README.md").write_text(f"---{front}")
    assert open_model(str(transformers)).base["licence"] is None


def test_an_unknown_users_home_is_a_missing_model():
    assert "does not exist" in refusal("~no-such-user/model")


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def as_parquet(column):
    parquet.write_table(pyarrow.table({"text": column}), buffer := io.BytesIO(), compression="zstd", store_schema=False)
    return buffer.getvalue()


def as_arrow(column):
    with ipc.new_file(buffer := io.BytesIO(), (table := pyarrow.table({"text": column})).schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


def one_value_repeated():
    return pyarrow.DictionaryArray.from_arrays([0] * 500, ["a" * 10_000])


BOMBS = {
    "gzip": lambda: gzip.compress(b"a" * 2**22),
    "gzip in gzip": lambda: gzip.compress(gzip.compress(b"a" * 2**22)),
    "zip": lambda: zipped({"a.txt": b"a" * 2**22}),
    "zips in a zip": lambda: zipped({f"{n}.zip": zipped({"a.txt": b"a" * 2**18}) for n in range(16)}),
    "gzips in a zip": lambda: zipped({f"{n}.gz": gzip.compress(b"a" * 2**18) for n in range(16)}),
    "parquet": lambda: as_parquet(one_value_repeated()),
    "parquet of nulls": lambda: as_parquet(pyarrow.nulls(10**6)),
    "arrow": lambda: as_arrow(one_value_repeated()),
    "arrow of nulls": lambda: as_arrow(pyarrow.nulls(10**6)),
}


@pytest.mark.parametrize("kind", BOMBS)
def test_a_file_that_unpacks_without_measure_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(input_file, "FREE_EXPANSION_BYTES", 2**20)
    (tmp_path / "bomb").write_bytes(BOMBS[kind]())
    with pytest.raises(UserError, match="bomb unpacks to more than 200 times its size"):
        [*read_texts([str(tmp_path / "bomb")], dropped := Dropped())]
        raise UserError(describe(dropped))  # an archive's members are left out, with the cause


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_member_that_understates_its_size_takes_little_memory(tmp_path, monkeypatch, method):
    monkeypatch.setattr(input_file, "FREE_EXPANSION_BYTES", 2**20)
    monkeypatch.setattr(input_file, "_PACKED_READ_BYTES", 64)
    monkeypatch.setattr(zipfile.ZipExtFile, "MIN_READ_SIZE", 64)  # so that a small file shows it
    size = 2**24 + 2**23
    data = zipped({"a.txt": b"a" * size}, method)
    (tmp_path / "a.zip").write_bytes(data.replace(size.to_bytes(4, "little"), (1000).to_bytes(4, "little")))
    tracemalloc.start()
    try:
        assert not list(read_texts([str(tmp_path)], dropped := Dropped())) and "a.zip" in describe(dropped)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_real_text_may_unpack_to_any_size(tmp_path, monkeypatch, method):
    monkeypatch.setattr(input_file, "FREE_EXPANSION_BYTES", 0)
    text = (ROOT / "README.md").read_text("utf-8")
    (tmp_path / "a.zip").write_bytes(zipped({"a.gz": gzip.compress(text.encode()), "b": as_parquet([text])}, method))
    assert [record.content for record in read_texts([str(tmp_path)], Dropped())] == [text, text]


def test_text_that_took_time_by_the_square_of_its_length_is_read():
    """These took minutes to hours."""
    assert Markup({}, Dropped()).to_text("{{or:" + " " * 100_000 + "x") == "{{or: x"
