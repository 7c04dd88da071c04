"""Writing that is killed, runs out of disk or meets another command leaves whole files, and loses none."""

import os
import resource
import shutil
from pathlib import Path

import pytest
from helpers import command, tiny, write_sums

from niels_gpt.common.storage import exchange, write_bytes
from niels_gpt.formats import export_folder as folder_module
from niels_gpt.formats.export_folder import replacing


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write(out, files):
    with replacing(out) as folder:
        for name, text in files.items():
            (folder / name).write_text(text)
        write_sums(folder)


@pytest.fixture(params=["one swap", "two renames"])
def out(request, tmp_path, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(folder_module, "exchange", lambda first, second: False)
    write(tmp_path / "out", {"README.md": "old", "weights": "old"})
    return tmp_path / "out"


@pytest.fixture
def small_disk():
    """No file grows past `size` bytes, and a write then fails as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def call(function, *args, size=20_000, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            return function(*args, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return call


def test_two_folders_are_swapped_in_one_step(tmp_path):
    for name in "ab":
        write(tmp_path / name, {"name": name})
    assert exchange(tmp_path / "a", tmp_path / "b")
    assert [(tmp_path / name / "name").read_text() for name in "ab"] == ["b", "a"]


@pytest.mark.parametrize("made_anew", [False, True])
def test_a_folder_that_was_left_between_two_renames_comes_back(out, made_anew):
    (out / "mine.txt").write_text("keep")
    (out.parent / ".out.export/new").mkdir(parents=True)
    out.rename(out.parent / ".out.export/old")
    if made_anew:
        out.mkdir()
    write(out, {"weights": "new"})
    assert (out / "weights").read_text() == "new"
    assert (out.with_name("out.old-1" if made_anew else "out") / "mine.txt").read_text() == "keep"
    assert not (out.parent / ".out.export").exists()


def test_nothing_that_the_user_added_is_lost(out):
    (out / "empty").mkdir()
    (out / "config").mkdir()
    (out / "config/mine.txt").write_text("in the way")
    (out / "link").symlink_to("nowhere")
    os.mkfifo(out / "pipe")
    with (out / "log").open("w") as log:
        write(out, {"README.md": "old", "weights": "old", "config": "new"})
        log.write("still open")
    assert ((out / "config").read_text(), (out / "log").read_text()) == ("new", "still open")
    assert ((out / "empty").is_dir(), (out / "link").readlink(), (out / "pipe").is_fifo()) == (1, Path("nowhere"), 1)
    assert (out.with_name("out.old-1") / "config/mine.txt").read_text() == "in the way"
    write(out, {"README.md": "old", "weights": "old", "config": "new"})
    assert sorted(path.name for path in out.parent.iterdir()) == ["out", "out.old-1"]


def test_a_file_that_is_added_at_the_last_moment_is_kept(out, monkeypatch):
    swap = folder_module.exchange
    monkeypatch.setattr(folder_module, "exchange", lambda *paths: (out / "late").write_text("keep") and swap(*paths))
    write(out, {"README.md": "old", "weights": "old"})
    assert (out.with_name("out.old-1") / "late").read_text() == "keep"


@pytest.mark.parametrize("step", range(1, 6))
def test_an_interruption_after_any_rename_keeps_another_models_export(out, step, monkeypatch):
    """What is on the disk at that moment is copied, as a kill would leave it, and the next export meets it."""
    earlier, rename, renames, left = contents(out), Path.rename, [], out.parent / "left"

    def watched(path, target):
        renames.append(moved := rename(path, target))
        if len(renames) == step:
            shutil.copytree(out.parent, left, ignore=shutil.ignore_patterns("left"))
        return moved

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", watched)
        write(out, {"weights": "new"})
    place = left if left.exists() else out.parent
    write(place / "out", {"weights": "newer"})
    assert earlier in [contents(folder) for folder in place.glob("out.old-*")]


def test_a_second_export_to_one_folder_is_refused(chat_run, tmp_path):
    with replacing(tmp_path / "out") as folder:
        (folder / "weights").write_text("first")
        assert "Another command" in command("export", "--run-dir", chat_run, "--out", tmp_path / "out", code=2).err
        write_sums(folder)
    assert (tmp_path / "out/weights").read_text() == "first"


@pytest.mark.parametrize("kind", ["bundle", "transformers", "gguf"])
def test_a_full_disk_replaces_nothing(chat_run, bundle, tmp_path, small_disk, kind):
    flags = "export", "--run-dir", chat_run, "--format", kind, "--out", tmp_path / "out"
    shutil.copytree(bundle, tmp_path / "out") if kind == "bundle" else command(*flags)
    before = contents(tmp_path)
    assert f"Cannot write {tmp_path / 'out'}" in small_disk(command, *flags, code=2).err
    assert contents(tmp_path) == before


def test_a_full_disk_while_data_is_prepared_leaves_nothing_that_passes_for_whole(tmp_path, text_folder, small_disk):
    def prepare(run, code=0):
        return command("prepare", "--stage", "pretrain", "--text", text_folder, "--run-dir", run, *tiny(), code=code)

    prepare(tmp_path / "whole")
    for size, failing in ((20_000, "data'"), (60_000, "00000.bin")):  # reading the source, and writing its shard
        assert failing in small_disk(prepare, tmp_path / "cut", code=2, size=size).err
    prepare(tmp_path / "cut")
    assert contents(tmp_path / "cut/data") == contents(tmp_path / "whole/data")


def test_a_full_disk_names_the_file_and_keeps_the_old_one(tmp_path, small_disk):
    write_bytes(tmp_path / "file", b"old")
    with pytest.raises(OSError, match=str(tmp_path / "file")):
        small_disk(write_bytes, tmp_path / "file", bytes(30_000))
    assert contents(tmp_path) == {"file": b"old"}
