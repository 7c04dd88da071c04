import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile
from functools import partial

import pyarrow
import pytest
from helpers import Dropped, UserError, read_texts

from niels_gpt.data.readers.files import walk

FILES = {
    "b.txt": b"Bee",
    "a/z.md.gz": gzip.compress(b"Zed"),
    "a/y.md": gzip.compress(b"Why"),
    "a b.txt": b"Space",
    "c.txt.gz": b"Unpacked by a browser",
    ".git/config": b"hidden",
    ".git/HEAD": b"hidden",
    "a/.DS_Store": b"hidden",
    "__MACOSX/._b.txt": b"hidden",
}
EXPECTED = [
    ("a/y.md", b"Why"),
    ("a/z.md", b"Zed"),
    ("a b.txt", b"Space"),
    ("b.txt", b"Bee"),
    ("c.txt", b"Unpacked by a browser"),
]
NUMBERS = " ".join(map(str, range(50_000))).encode()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def contents(path):
    dropped, found = Dropped(), []
    for file in list(walk([str(path)], dropped)):
        with file.open() as stream:
            found.append((str(file.relative), stream.read()))
    return found, dropped


def test_a_folder_is_sorted_unpacked_and_rid_of_hidden_files(tmp_path):
    for name, data in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert contents(tmp_path) == (EXPECTED, {"hidden files and folders": 3})


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("separator", "/\\")
def test_a_zip_of_any_name_reads_as_its_folder(tmp_path, pack, separator):
    (tmp_path / "export").write_bytes(pack(zipped({k.replace("/", separator): v for k, v in FILES.items()})))
    assert contents(tmp_path / "export") == (EXPECTED, {"hidden files and folders": 3})


@pytest.mark.parametrize(
    "pack", [bytes, gzip.compress, bz2.compress, lzma.compress, partial(pyarrow.compress, codec="zstd", asbytes=True)]
)
def test_a_tar_in_any_compression_reads_as_its_folder(tmp_path, pack):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in FILES.items():
            info = tarfile.TarInfo(f"./{name}")
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    (tmp_path / "export").write_bytes(pack(buffer.getvalue()))
    assert contents(tmp_path / "export") == (EXPECTED, {"hidden files and folders": 3})


def test_what_is_not_the_users_text_is_left_out_of_a_folder_and_named(tmp_path):
    others = {
        "budget.csv": "month,amount\nJan,3\n",
        "package.json": '{"name": "site", "version": "1.0.0"}',
        "cut.jsonl": '{"text": "A"}\n' * 50 + '{"text": ',
        "node_modules/a/b.js": "code",
        "tools/pyvenv.cfg": "home = /",
    }
    for name, text in (others | {"notes.md": "Mine.", "quotes.csv": "id,line\n1,So it goes on\n"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text)
    dropped = Dropped()
    assert [record.content for record in read_texts([str(tmp_path)], dropped)] == ["Mine.", "So it goes on"]
    assert dropped == {"files that cannot be used": 3, "folders of dependencies": 2}
    assert all(name.split("/")[0] in str(dropped.files) for name in others)


def test_a_zip_in_a_zip_is_named_in_full(tmp_path):
    (tmp_path / "outer.zip").write_bytes(zipped({"inner.zip": zipped({"a/b.md": "Text"})}))
    assert list(read_texts([str(tmp_path)], Dropped())) == [("Text", f"{tmp_path}/outer.zip/inner.zip/a/b.md", ())]


def test_loops_broken_links_and_pipes_are_counted(tmp_path):
    (tmp_path / "a.txt").write_text("A")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "broken").symlink_to("nowhere")
    (tmp_path / "itself").symlink_to("itself")
    os.mkfifo(tmp_path / "pipe")
    dropped = {"folders reached twice through links": 1, "broken links, locked folders and special files": 3}
    assert contents(tmp_path) == ([("a.txt", b"A")], dropped)
    with pytest.raises(UserError, match="pipe or a device"):
        contents(tmp_path / "pipe")


@pytest.mark.parametrize("path", ["", "no/such/file", "x" * 5000])
def test_a_wrong_path_is_refused(path):
    with pytest.raises(UserError, match="Check the path"):
        contents(path)


@pytest.mark.parametrize("archive", [gzip.compress(NUMBERS), zipped({"a.txt": NUMBERS})], ids=["gzip", "zip"])
@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: data[:50_000] + b"oops" + data[50_004:]])
def test_a_damaged_archive_is_refused(tmp_path, archive, damage):
    (tmp_path / "archive").write_bytes(damage(archive))
    with pytest.raises(UserError, match=r"archive.* is damaged"):
        contents(tmp_path / "archive")


def test_an_encrypted_zip_is_refused(tmp_path):
    data = bytearray(zipped({"a.txt": "Secret"}))
    data[data.index(b"PK\x01\x02") + 8] |= 1
    (tmp_path / "a.zip").write_bytes(data)
    found, dropped = contents(tmp_path / "a.zip")
    assert not found and "a.zip/a.txt is damaged, encrypted" in str(dropped.files)


def test_archives_nest_only_so_deep(tmp_path):
    data = b"Text"
    for _ in range(5):
        data = gzip.compress(data)
    (tmp_path / "a.gz").write_bytes(data)
    with pytest.raises(UserError, match="more than 4 archives"):
        contents(tmp_path / "a.gz")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("slides.pptx", zipped({"[Content_Types].xml": "<Types/>", "ppt/a.xml": "<a/>"})),
        ("letter.txt", b"{\\rtf1\\ansi Hello}"),
        ("photo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1\x08\x06\0\0\0"),
    ],
)
def test_a_binary_file_is_counted_in_a_folder_and_refused_when_named(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    dropped = Dropped()
    assert list(read_texts([str(tmp_path)], dropped)) == []
    assert dropped == {"binary files": 1}
    with pytest.raises(UserError, match="Save it as"):
        list(read_texts([str(tmp_path / name)], dropped))
