"""Choosing, checking and crediting sources, and those that need no download."""

import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import get_args

import pytest
from helpers import Dropped, SourceSettings, UserError, check_source, read_source

from niels_gpt.config.settings import ChatKind, TextKind
from niels_gpt.data.sources import BYTES_PER_TOKEN, KINDS, credit_of, is_private, is_streamed
from niels_gpt.data.sources.read import PRIMER


def read(name, path=None, content="text", dropped=None, **settings):
    source = SourceSettings(path=path and str(path), **settings)
    check_source(name, source, content)
    records = read_source(name, source, content, Path("unused"), Dropped() if dropped is None else dropped)
    return [record.content for record in records]


def test_every_kind_of_the_settings_is_known():
    for content, kinds in {"text": TextKind, "chat": ChatKind}.items():
        assert {name for name, kind in KINDS.items() if content in kind.contents} == set(get_args(kinds))


@pytest.mark.parametrize(
    ("name", "settings", "content", "message"),
    [
        ("mine", {"path": "no/such"}, "text", "no/such does not exist"),
        ("mine", {"path": "x" * 5000}, "text", "does not exist"),
        ("wikitxt", {}, "text", "needs a `path`.*wikitext"),
        ("mine", {"kind": "hub"}, "chat", "needs a `path`, or the `id`"),
        ("dolly", {}, "text", "does not hold text"),
        ("mine", {"kind": "notes", "path": "."}, "chat", "does not hold chats"),
        ("stdlib", {"path": "."}, "text", "no use for `path`"),
        ("mine", {"path": ".", "split": "test"}, "text", "no use for `split`"),
        ("mine", {"path": ".", "languages": ["da"]}, "text", "no use for `languages`"),
        ("primer", {"column": "a"}, "chat", "no use for `column`"),
        ("wikitext", {"path": ".", "split": "test"}, "text", "`split` would have no effect"),
    ],
)
def test_a_source_that_cannot_work_is_refused(name, settings, content, message):
    with pytest.raises(UserError, match=message):
        check_source(name, SourceSettings(**settings), content)


def test_a_suggested_setting_names_its_source(tmp_path):
    (tmp_path / "a.csv").write_text("english,french\nYes,Oui\n")
    with pytest.raises(UserError, match=r"--set pretrain\.sources\.mine\.column="):
        read("mine", tmp_path / "a.csv")
    assert not read("mine", tmp_path, dropped=(dropped := Dropped())) and ".sources.mine.column=" in str(dropped.files)


def test_kind_decides_before_name_and_name_before_id():
    assert is_streamed("wikitext", SourceSettings(path="copy")) and is_streamed("mine", SourceSettings(id="a/b"))
    assert not is_streamed("wikitext", SourceSettings(kind="files")) and not is_streamed(
        "dolly", SourceSettings(id="a/b")
    )


@pytest.mark.parametrize(
    ("name", "settings", "private"),
    [
        ("diary", {"path": "diary"}, True),
        ("wikitext", {"kind": "files", "path": "diary"}, True),
        ("mine", {"kind": "hub", "path": "rows.parquet"}, True),
        ("notes", {"path": "notes", "credit": "By me"}, True),
        ("novel", {"path": "novel", "credit": "By me"}, False),
        ("dolly", {"path": "copy"}, False),
        ("mine", {"id": "a/b"}, False),
        ("primer", {}, False),
    ],
)
def test_own_files_are_private_unless_they_are_given_a_credit(name, settings, private):
    assert is_private(name, SourceSettings(**settings)) == private


def test_credits():
    assert credit_of("mine", SourceSettings(path="a")) is None
    assert credit_of("dolly", SourceSettings(credit="By me")) == "By me"
    assert "CC BY-SA 3.0" in credit_of("dolly", SourceSettings(path="copy"))
    assert credit_of("dolly", SourceSettings(id="a/b")).startswith("a/b")
    assert "model-written" in credit_of("primer", SourceSettings())


def test_stdlib_holds_what_python_itself_reports():
    documents = read("stdlib")
    text = "\n".join(documents)
    assert 1_500_000 < len(text) < 3_500_000
    assert topics["lambda"].strip() in documents
    assert f"JSONDecoder.decode\n{json.JSONDecoder.decode.__doc__.splitlines()[0]}" in text
    assert not any(document.startswith(("test.", "pytest")) for document in documents)


def test_stdlib_imports_none_of_the_modules():
    program = (
        "import sys; from niels_gpt.data.sources.stdlib import read_stdlib\n"
        "assert any(record.origin == 'module cmd' for record in read_stdlib())\n"
        "assert sys.modules.keys().isdisjoint({'cmd', 'bdb', 'pydoc_data'})"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_whole_primer_is_read():
    dropped = Dropped()
    assert len(read("primer", content="chat", dropped=dropped)) == PRIMER.read_text("utf-8").count("<dialogue>") + 1
    assert not dropped


def test_max_tokens_stops_at_the_record_that_reaches_it(tmp_path):
    (tmp_path / "a.jsonl").write_text((json.dumps({"text": "é" * BYTES_PER_TOKEN}) + "\n") * 9)
    assert [len(read("mine", tmp_path, max_tokens=tokens)) for tokens in (1, 4, 5, 99)] == [1, 2, 3, 9]
    assert len(read("primer", content="chat", max_tokens=1)) == 1


def test_what_a_budget_takes_of_a_local_copy_does_not_depend_on_names(tmp_path):
    books = [f"The whole of book {number}." for number in range(8)]
    for folder, order in {"a": books, "b": books[::-1]}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "README.md").write_text("About these books.")
        for number, book in enumerate(order):
            (tmp_path / folder / f"{number}.txt").write_text(book)
    assert read("gutenberg", tmp_path / "a", max_tokens=10) == read("gutenberg", tmp_path / "b", max_tokens=10)
    assert sorted(read("gutenberg", tmp_path / "a")) == books


@pytest.mark.parametrize("names", ["wiki.{}.raw", "data/{}-00000-of-00001.jsonl", "{}/data.jsonl", "Set_{}.jsonl"])
@pytest.mark.parametrize(("name", "content"), [("fineweb_edu", "text"), ("dolly", "chat")])
def test_a_local_copy_is_read_without_its_held_out_splits(tmp_path, names, name, content):
    paths = {split: tmp_path / names.format(split) for split in ("train", "test", "validation")}
    for split, path in paths.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"text": split, "instruction": split, "response": "Yes"}))
    assert read(name, tmp_path, content, dropped := Dropped()) == read(name, paths["train"], content)
    assert dropped == {"files of test and validation splits": 2}
    assert len(read(name, tmp_path, content, kind="files")) == 3
    paths["train"].unlink()
    assert len(read(name, tmp_path, content)) == 2


def test_tinystories_text_file(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"One.\r\nMore.\r\n<|endoftext|>\r\n\r\n<|endoftext|>\r\n\r\nTwo.")
    dropped = Dropped()
    assert read("tinystories", tmp_path, dropped=dropped) == ["One.\nMore.", "Two."]
    assert dropped == {"blank documents": 1}


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "path", "content", "count"),
    [
        ("tinystories", "tinystories", "text", 2000),
        ("fineweb_edu", "fineweb_edu", "text", 160),
        ("dolly", "dolly", "chat", 15011),
    ],
)
def test_local_copies_are_read_whole(shared_data, name, path, content, count):
    assert len(read(name, shared_data / path, content)) == count
