"""An export replaces only untouched files of its own run. All else is kept, and named."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT, command, write_sums

from niels_gpt import api


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def export(model, kind="transformers"):
    return command("export", "--model", model, "--format", kind, "--out", "place/out").err


def folders():
    return sorted(path.name for path in Path("place").iterdir())


@pytest.fixture(autouse=True)
def _two_runs(chat_run, tmp_path, monkeypatch):
    """`run` is the first release's, with its `bundle`."""
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(ROOT / "tests/stored/format-1.zip")
    shutil.copytree(chat_run, "other", ignore=shutil.ignore_patterns("exported.sha256"))


@pytest.mark.parametrize("kind", ["transformers", "gguf"])
def test_a_run_replaces_its_own_export_and_another_models_is_kept_whole(kind):
    export("run/pretrain/best.ckpt", kind)
    Path("place/out/mine.txt").write_text("keep")
    assert "stays there: mine.txt" in export("run", kind)
    assert folders() == ["out"]
    first = contents("place/out")
    assert "out.old-1" in export("other", kind)
    assert contents("place/out.old-1") == first != contents("place/out")
    assert Path("place/out/mine.txt").read_text() == "keep"


@pytest.mark.parametrize(
    ("kind", "name"), [("bundle", "inference.py"), ("transformers", "config.json"), ("gguf", "README.md")]
)
def test_an_edited_export_is_kept_whole(kind, name):
    export("run", kind)
    untouched = contents("place/out")
    Path("place/out", name).write_bytes(untouched[name] + b"\n# mine\n")
    if kind == "bundle":  # an edited bundle runs only with new checksums
        Path("place/out/SHA256SUMS").unlink()
        write_sums(Path("place/out"))
    edited = contents("place/out")
    said = export("run", kind)
    assert "out.old-1" in said and name in said
    assert (contents("place/out"), contents("place/out.old-1")) == (untouched, edited)


def test_without_a_run_only_the_same_bytes_are_replaced():
    for name in ("pretrain", "sft"):
        shutil.copy(f"run/{name}/last.ckpt", f"{name}.ckpt")
    export("pretrain.ckpt")
    first = contents("place/out")
    export("pretrain.ckpt")
    assert folders() == ["out"]
    export("sft.ckpt")
    assert contents("place/out.old-1") == first


def test_an_export_that_its_run_has_no_record_of_is_kept():
    before = contents(shutil.copytree("bundle", "place/out"))
    assert "out.old-1" in export("run/pretrain/best.ckpt", "bundle")
    assert contents("place/out.old-1") == before


def test_a_run_that_cannot_be_written_to_still_exports():
    Path("run/exported.sha256").mkdir()  # unlike a permission, this stops the superuser too
    assert "cannot record this export" in export("run/pretrain/best.ckpt")
    export("run")
    assert folders() == ["out", "out.old-1"]


def test_a_checkpoint_is_verified_once(monkeypatch):
    reads = []
    monkeypatch.setattr("zipfile.ZipFile.testzip", lambda archive: reads.append(archive.filename))
    export("run")
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "onnx"}, "--format must be one of"),
        ({"format": "gguf", "dtype": "int4"}, "--dtype must be one of"),
        ({"dtype": "f16"}, "--dtype is for"),
        ({"model": "bundle"}, "not both"),
    ],
)
def test_the_function_checks_what_the_command_does(options, message):
    with pytest.raises(ValueError, match=message):
        api.export(run_dir="run", out="place/out", **options)
    assert not Path("place").exists()
