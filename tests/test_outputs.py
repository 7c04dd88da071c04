"""What `predict`, `evaluate` and `report` read from a user's table, and what they do to a user's files."""

import csv
import datetime
import os
import subprocess
import sys
from decimal import Decimal

import pyarrow as pa
import pytest
from filelock import FileLock
from helpers import command, python, read_lines, tiny
from openpyxl import Workbook, load_workbook
from pyarrow import parquet

from niels_gpt import api

TEAMS = {"parcel": "shipping", "invoice": "billing"}


def write_csv(path, *rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def tickets(numbers):
    return [(f"my {thing} {number}", team) for number in numbers for thing, team in TEAMS.items()]


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="module")
def model(chat_run, tmp_path_factory):
    """A checkpoint that trained on the columns `text` and `team`."""
    folder = tmp_path_factory.mktemp("tickets")
    table = write_csv(folder / "train.csv", ("text", "team"), *tickets(range(30)))
    flags = "--run-dir", folder / "run", "--init", chat_run, "--chat", table, "--steps", 4
    command("fit", "--stage", "sft", *flags, *tiny({"sft.lr": 0.02}))
    return folder / "run/sft/best.ckpt"


@pytest.fixture
def table(tmp_path):
    return write_csv(tmp_path / "new.csv", ("text", "team"), *tickets([70]))


def predict(model, table, out, *flags, code=0):
    return command(
        "predict", "--model", model, "--input", table, "--out", out, "--max-new-tokens", 4, *flags, code=code
    )


@pytest.mark.parametrize("name", ["predict", "evaluate", "report"])
def test_only_an_untouched_earlier_output_is_replaced(model, chat_run, tmp_path, name):
    out = tmp_path / "place" / ("mine.html" if name == "report" else "mine.csv")

    def write(number):
        table = write_csv(tmp_path / "new.csv", ("text", "team"), *tickets([number]))
        flags = {
            "predict": ("--model", model, "--input", table, "--out", out),
            "evaluate": ("--model", model, "--chat", table, "--predictions", out),
            "report": (chat_run / ("sft" if number % 2 else "pretrain"), "--out", out),
        }
        return command(name, *flags[name]).err

    out.parent.mkdir()
    out.write_text("a week of labelling")
    assert f"{out}.old-1" in write(70)
    first = out.read_bytes()
    assert ".old-" not in write(71) and out.read_bytes() != first
    out.write_bytes(edited := out.read_bytes() + b"checked")
    assert f"{out}.old-2" in write(72)
    kept = {file.name: file.read_bytes() for file in out.parent.iterdir() if file != out}
    assert kept == {f"{out.name}.old-1": b"a week of labelling", f"{out.name}.old-2": edited}


def test_a_second_job_with_the_same_output_is_refused(model, table, tmp_path):
    out = tmp_path / "out.csv"
    with FileLock(tmp_path / ".out.csv.lock"):  # as the first job holds it
        assert "Another command is writing" in predict(model, table, out, code=2).err
        error = command("evaluate", "--model", model, "--chat", table, "--predictions", out, code=2).err
        assert "Another command is writing" in error
    assert not out.exists()


def test_a_write_leaves_a_live_process_its_file_and_clears_up_after_a_dead_one(chat_run, tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        ended.wait()
    live, dead = (tmp_path / f".page.html.{pid}.partial" for pid in (os.getppid(), ended.pid))
    for file in (live, dead):
        file.write_text("half a page")
    command("report", chat_run, "--out", tmp_path / "page.html")
    assert live.read_text() == "half a page" and not dead.exists()


@pytest.mark.parametrize("name", ["predict", "evaluate"])
def test_another_column_never_stands_in_for_the_one_that_the_model_trained_on(model, tmp_path, name):
    table = write_csv(tmp_path / "new.csv", ("user", "description", "answer"), ("ann lee jr", "my parcel", "shipping"))
    flags = ("--input", table, "--out") if name == "predict" else ("--chat", table, "--predictions")
    flags = "--model", model, *flags, tmp_path / "out.jsonl"
    error = command(name, *flags, code=2).err
    assert "has no column 'text'" in error and "--prompt-column" in error
    command(name, *flags, "--prompt-column", "description")
    assert read_lines(tmp_path / "out.jsonl")[0]["prediction"]


def test_the_models_columns_choose_the_sheet(model, tmp_path):
    book = Workbook()
    for row in [("question", "answer"), *tickets(range(5))]:
        book.active.append(row)
    sheet = book.create_sheet("New")
    for row in [("id", "text"), (1, "my parcel")]:
        sheet.append(row)
    book.save(tmp_path / "new.xlsx")
    predict(model, tmp_path / "new.xlsx", tmp_path / "out.jsonl")
    assert [row["text"] for row in read_lines(tmp_path / "out.jsonl")] == ["my parcel"]


def test_a_users_name_is_not_taken_for_a_prompt(chat_run, tmp_path):
    table = write_csv(tmp_path / "new.csv", ("user", "description"), ("ann", "Who are you?"))
    assert "--prompt-column" in predict(chat_run, table, tmp_path / "out.csv", code=2).err


@pytest.mark.parametrize(
    ("trained", "extra", "joins"),
    [
        (("text", "team"), "system", False),
        (("text", "team", "system"), "system", True),
        (("question", "answer"), "context", False),
    ],
)
def test_a_column_joins_the_prompt_only_if_the_model_trained_on_one(chat_run, tmp_path, trained, extra, joins):
    rows = [(*row, f"desk {number % 2}")[: len(trained)] for number, row in enumerate(tickets(range(10)))]
    table = write_csv(tmp_path / "train.csv", trained, *rows)
    flags = "--run-dir", tmp_path / "run", "--init", chat_run, "--chat", table, "--steps", 1
    command("fit", "--stage", "sft", *flags, *tiny())
    model, out = tmp_path / "run/sft/best.ckpt", tmp_path / "out.jsonl"
    table = write_csv(tmp_path / "new.csv", (*trained[:2], extra), *[("my box", "x", text) for text in ("", "invoice")])
    assert repr(extra) in predict(model, table, out).err
    assert (len({row["confidence"] for row in read_lines(out)}) == 2) == joins
    flags = "--model", model, "--chat", table, "--predictions", out
    if extra == "context":
        assert "--prompt-column" in command("evaluate", *flags, code=2).err
    else:
        command("evaluate", *flags)
        assert (len({row["confidence"] for row in read_lines(out)}) == 2) == joins


def test_parquet_columns_keep_their_types(model, tmp_path):
    columns = {
        "id": pa.array([2**63 + 1, None], pa.uint64()),
        "small": pa.array([1, 2], pa.int8()),
        "share": pa.array([0.1, None], pa.float32()),
        "when": pa.array([1_700_000_000_000_000_001, None], pa.timestamp("ns", "UTC")),
        "price": pa.array([Decimal("2.50"), None], pa.decimal128(9, 2)),
        "counts": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int64())),
        "empty": pa.array([None, None], pa.date32()),
        "text": ["my parcel", "my invoice"],
        "confidence": pa.array([1, 2], pa.int16()),
    }
    parquet.write_table(pa.table(columns), tmp_path / "in.parquet")
    predict(model, tmp_path / "in.parquet", tmp_path / "out.parquet")
    given, found = (parquet.read_table(tmp_path / name) for name in ("in.parquet", "out.parquet"))
    assert found.columns[: len(columns)] == given.columns
    assert found.column_names[len(columns) - 1 :][:3] == ["earlier_confidence", "prediction", "confidence"]


def test_csv_counts_its_apostrophes_and_excel_keeps_text_unchanged(model, tmp_path):
    cells = ("+1 555 0199", "@ann", "=1+1", "007", "12345678901234567890", "#N/A", " two\nlines ", "my parcel")
    table = write_csv(tmp_path / "new.csv", (*"abcdefg", "text"), cells)
    assert "formulas: 3." in predict(model, table, tmp_path / "out.csv").err
    assert "apostrophe" not in predict(model, table, tmp_path / "out.xlsx").err
    header, row = load_workbook(tmp_path / "out.xlsx").active.rows
    assert [(cell.value, cell.data_type) for cell in row[: len(cells)]] == [(text, "s") for text in cells]
    assert header[len(cells) + 1].value == "confidence" and 0 <= row[len(cells) + 1].value <= 1


def test_excel_gets_as_text_what_it_would_round_and_is_refused_what_it_would_cut(model, tmp_path):
    day = datetime.datetime(2024, 5, 6)
    values = {"big": 10**17 + 1, "count": 3, "day": day, "zoned": day.replace(tzinfo=datetime.UTC), "bell": "a\x07"}
    parquet.write_table(pa.Table.from_pylist([values | {"text": "my parcel"}]), tmp_path / "in.parquet")
    api.predict(model=model, input=tmp_path / "in.parquet", out=tmp_path / "out.xlsx", max_new_tokens=4)
    _, row = load_workbook(tmp_path / "out.xlsx").active.values
    assert row[:5] == (str(10**17 + 1), 3, day, "2024-05-06 00:00:00+00:00", "a_x0007_")

    table = write_csv(tmp_path / "long.csv", ("text", "log"), ("my parcel", "x" * 40_000))
    error = predict(model, table, tmp_path / "long.xlsx", code=2).err
    assert "32,767" in error and "Answering" not in error


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_evaluate_unmaps_its_shards_before_deleting_them_and_a_bundle_needs_no_gguf(model, table, tmp_path):
    script = """
import pathlib, sys
sys.modules["gguf"] = None
from niels_gpt import api

def watch(event, arguments):
    if event == "shutil.rmtree" and "niels-gpt-" in str(arguments[0]):
        print("mapped" if str(arguments[0]) in pathlib.Path("/proc/self/maps").read_text() else "free")

sys.addaudithook(watch)
api.evaluate(model=sys.argv[1], chat=sys.argv[2])
api.export(model=sys.argv[1], out=sys.argv[3])
"""
    assert set(python("-c", script, model, table, tmp_path / "bundle").out.split()) == {"free"}
