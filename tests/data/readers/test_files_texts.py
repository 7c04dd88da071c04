import contextlib
import csv
import gzip
import io
import json
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import Dropped, SourceSettings, UserError, read_chats, read_texts
from hypothesis import given, settings
from hypothesis import strategies as st

from niels_gpt.data.readers import input_file, json_rows
from niels_gpt.data.readers.files import read_tables
from niels_gpt.data.records import MAX_DOCUMENT_CHARS

TEXTS = ["Café; “au lait”, 3,50 €", 'Two lines,\nand a "quote"\twith a tab', " Spaces stay. ", "1984"]
ROWS = [{"id": number, "Text": text} for number, text in enumerate(TEXTS)]


def as_csv(rows=ROWS, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return buffer.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_arrow(open_writer):
    buffer, table = io.BytesIO(), pa.Table.from_pylist(ROWS)
    with open_writer(buffer, table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


FORMATS = {
    "lines.jsonl": as_lines(ROWS),
    "joined.jsonl": "\ufeff" + as_lines(ROWS[:2]) + "\n\ufeff" + as_lines(ROWS[2:]),
    "crlf inside.jsonl": as_lines({"text": text.replace("\n", "\r\n")} for text in TEXTS),
    "array.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "pretty objects.json": "".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapper.json": json.dumps({"version": "1", "Data": ROWS}),
    "other wrapper.json": json.dumps({"posts": ROWS}),
    "columns.json": json.dumps({"id": [0, 1, 2, 3], "Text": TEXTS}),
    "pandas.json": json.dumps({"Text": dict(enumerate(TEXTS))}),
    "comma.csv": as_csv(),
    "semicolon.csv": as_csv(delimiter=";").encode("cp1252"),
    "declared.csv": "sep=|\r\n" + as_csv(delimiter="|"),
    "titled.csv": "My texts,\r\n,\r\n" + as_csv() + ",\r\n\r\n",
    "title with a comma.csv": "My texts, March 2024\r\n" + as_csv(),
    "dated.csv": "Exported;2024-03-01\r\n" + as_csv(delimiter=";"),
    "tab.tsv": as_csv(delimiter="\t").encode("utf-16"),
    "table.parquet": as_arrow(pq.ParquetWriter),
    "table.parquet.gz": gzip.compress(as_arrow(pq.ParquetWriter)),
    "stream.arrow": as_arrow(pa.ipc.new_stream),
    "file.arrow": as_arrow(pa.ipc.new_file),
}


@pytest.fixture
def read(tmp_path):
    def read(name, data, column=None):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        dropped = Dropped()
        return [
            record.content for record in read_texts([str(tmp_path / name)], dropped, SourceSettings(column=column))
        ], dropped

    return read


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_documents_under_any_name(read, name):
    assert read(name, FORMATS[name])[0] == TEXTS
    assert read("export.txt", FORMATS[name])[0] == TEXTS


@pytest.mark.parametrize(
    "text",
    [
        "[1] A footnote.\n[2] Another.",
        "[Illustration]\n\nOnce upon a time",
        '["Hello," she said]\nand left.',
        '{"debug": true}\n\nPut that in your settings.',
        '{"name": value} is the syntax.',
        "[1, 2, 3]",
        "Well, hello\nYes, indeed\nNo, never\n",
        "Question, answer\nand then, silence\n",
        "text|note\n-|-\na|b\n",
        "Text\nMore text\n",
        "  Indented, with trailing space \n\n\n",
    ],
)
def test_prose_stays_as_it_is(read, text):
    assert read("a.txt", text) == ([text], {})


@pytest.mark.parametrize(
    ("name", "data", "column", "expected"),
    [
        ("a.json", '{"text": "One", "tags": [{"name": "x"}]}', None, ["One"]),
        ("a.csv", "id,sentence\n1,One\n", None, ["One"]),
        ("a.jsonl", '{"id": 1, "contents": "One"}', None, ["One"]),
        ("a.csv", "title,body\nA,One\n", None, ["One"]),
        ("a.csv", "title,My Notes\nA,One\n", "my notes", ["One"]),
        ("a.csv", "question,answer\nA,One\n", "Answer", ["One"]),
        ("a.csv", "text\nOne, two\nThree, four\n", None, ["One, two", "Three, four"]),
        ("a.csv", 'id, text\n1, "One, two"\n', None, ["One, two"]),
        ("a.csv", ",text,\n0,One,\n", None, ["One"]),
        ("a.csv", "kind,sentence\nstory,One\n", "sentence", ["One"]),
        ("a.csv", "kind, sentence\nstory, One\n", "sentence", ["One"]),
        ("a.csv", f"text\n{'long ' * 50_000}\n", None, ["long " * 50_000]),
        ("a.tsv", 'id\ttext\n1\t"Hi," she said\n2\t"Bye\n', None, ['"Hi," she said', '"Bye']),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_text_column_is_found(read, name, data, column, expected):
    assert read(name, data, column) == (expected, {})


def test_what_is_left_out_is_counted(read):
    rows = [{"text": "Kept"}, {"text": " "}, {"text": None}, {"other": "x"}, {"text": "\ud83d"}]
    dropped = {"blank documents": 2, "rows without the field 'text'": 1, "documents with broken Unicode": 1}
    assert read("a.jsonl", as_lines(rows)) == (["Kept"], dropped)
    dropped = {"rows above a table's header": 1, "blank rows": 2, "repeated headers": 1}
    assert read("a.csv", "Title\n\nid;text\n1;A\n;\nid;text\n2;B\n") == (["A", "B"], dropped)
    assert read("a.csv", "My texts\ncontent\nOne\n") == (["One"], {"rows above a table's header": 1})
    for name, data in [("a.txt", ""), ("a.txt", "\ufeff"), ("a.json", "[]"), ("a.csv", "id,text\n")]:
        assert read(name, data) == ([], {"empty files": 1})


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "english,french\nYes,Oui\n", r"'english', 'french'.*pretrain.sources.NAME.column="),
        ("a.csv", "The first sentence.\nThe second.\n", "needs a header row"),
        ("a.csv", "1,Hello\n2,Goodbye\n", "needs a header row"),
        ("a.json", '[{"title": "Page", "children": [{"string": "The text"}]}]', "page of Roam.*--notes"),
        ("a.csv", 'id,text\n1,"A\nB"\n2,C,D\n3,E\n', "a.csv, line 4 has 3 cells"),
        ("a.csv", 'id,text\n1,A\n2,"B\n3,C\n', "a.csv, line 3 begins a row that is not valid CSV"),
        ("a.csv", "text,Text\nA,B\n", "two fields named 'text'"),
        ("a.jsonl", '{"text": "A", "text": "B"}', "line 1 .* two fields named 'text'"),
        ("a.jsonl", '{"text": "A"}\n{"text": "B"}\n\n{"text": "C\n{"text": "D"}', "a.jsonl, line 4 is not valid JSON"),
        ("a.txt", '{"text": "A"}\n{"text": "B"}\n{"text": ', "a.txt, line 3 is not valid JSON"),
        ("a.json", '[{"text": "A"},\n{"text": "B"}', "line 2, .* ends inside an array"),
        ("a.json", '[{"text": "A"}, {text: "B"}]', "line 1, row 2"),
        ("a.json", "Just prose", "line 1 is not valid JSON"),
        ("a.json", "[" * 100_000, "recursion depth"),
        ("a.jsonl", '{"text": "A"}\n{"text": ["B"]}', "line 2 holds a list"),
        ("a.jsonl", '{"messages": []}', "--chat"),
        ("a.json", '[{"role": "user", "content": "Hi"}]', "--chat"),
        ("a.csv", "instruction,response\nA,B\n", "--chat"),
        ("a.parquet", FORMATS["table.parquet"][:-20], "damaged"),
        ("a.arrow", FORMATS["stream.arrow"][:-20], "damaged"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_is_broken_or_ambiguous_is_refused(read, name, data, message):
    with pytest.raises(UserError, match=message):
        read(name, data)


def test_a_wrong_column_is_refused_with_the_right_ones(read):
    with pytest.raises(UserError, match=r"no column 'txet'.*'id', 'text'"):
        read("a.csv", as_csv(), "txet")


def test_a_json_value_has_a_limit_but_an_array_has_none(read, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARS", 100_000)
    rows = [{"text": "word " * 200}] * 3000
    assert len(read("a.json", json.dumps(rows))[0]) == 3000
    with pytest.raises(UserError, match="more than 100,000 characters"):
        read("a.json", json.dumps({"data": rows}))


def test_a_folder_saved_by_datasets(tmp_path):
    import datasets

    datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": TEXTS})).save_to_disk(tmp_path)
    (tmp_path / "README.md").write_text("# A data set")
    dropped = Dropped()
    assert [row.values["text"] for row in read_tables([str(tmp_path)], dropped)] == TEXTS
    assert dropped == {"data set metadata files": 3, "files that are not tables": 1}


@pytest.mark.parametrize("line", ["A paragraph. " * 100 + "\n\n", json.dumps({"text": "word " * 300}) + "\n"], ids=len)
def test_a_large_file_is_streamed(tmp_path, line):
    (tmp_path / "large").write_text(line * 30_000)
    tracemalloc.start()
    try:
        sizes = [len(record.content) for record in read_texts([str(tmp_path)], Dropped())]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(sizes) == 30_000 * (1500 if line.startswith("{") else len(line))
    assert max(sizes) <= MAX_DOCUMENT_CHARS
    assert peak < len(line) * 30_000 / 2


def test_a_long_row_is_cut_like_a_long_file(read):
    text = "A paragraph.\n\n" * 200_000
    blocks, _ = read("a.txt", text)
    assert len(blocks) == 2 and "".join(blocks) == text
    assert read("a.jsonl", as_lines([{"text": text}]))[0] == blocks


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(VALUES, min_size=2, max_size=6), st.integers(1, 50), st.booleans())
def test_streamed_json_equals_the_standard_parser(tmp_path_factory, values, size, is_array):
    path = tmp_path_factory.getbasetemp() / "streamed.json"
    rows = values if is_array else [{"value": value} for value in values]
    path.write_text(json.dumps(rows, indent=1) if is_array else as_lines(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(input_file, "FIRST_CHUNK_BYTES", 1)
        patch.setattr(input_file, "CHUNK_BYTES", size)
        found = list(read_tables([str(path)], Dropped()))
    assert [row.values for row in found] == rows
    assert is_array or [row.origin for row in found] == [f"{path}, line {at + 1}" for at in range(len(rows))]


@pytest.mark.parametrize("name", FORMATS)
def test_damage_never_gives_a_traceback_or_a_blank_document(read, tmp_path, name):
    rng = random.Random(name)
    for _ in range(25):
        data = bytearray(FORMATS[name].encode() if isinstance(FORMATS[name], str) else FORMATS[name])
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(3)] = rng.choice([b"", b'"', b"\n", b",", b"[", b"\0", rng.randbytes(2)])
        with contextlib.suppress(UserError):
            assert all(text.strip() and "\r" not in text for text in read(name, bytes(data))[0])
        with contextlib.suppress(UserError):
            assert all(turn["content"] for chat, *_ in read_chats([str(tmp_path / name)], Dropped()) for turn in chat)
