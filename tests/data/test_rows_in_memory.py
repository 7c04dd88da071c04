"""A list of dicts, a DataFrame or a Dataset in the place of a path."""

import json
import shutil
from datetime import datetime

import datasets
import numpy as np
import pandas as pd
import pytest
from helpers import TINY, WORDS, before_step, chats, command, documents, python, read_json, weights

from niels_gpt import api

TICKETS = [{"Ticket": f"my {word} is lost", "team": ["cards", "loans"][n % 2]} for n, word in enumerate(WORDS[:40])]
PAIRS = [{"prompt": f"{word}?", "chosen": f"It is {word}.", "rejected": "No."} for word in WORDS[:20]]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def caches(run):
    """Each cache's hash and its meta.json, which holds the hashes of its shards."""
    return {meta.parent.name.rpartition("-")[2]: read_json(meta) for meta in run.glob("data/cache/*/meta.json")}


def files_of(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def sft(chat_run, tmp_path):
    return {"stage": "sft", "init": chat_run, "run_dir": tmp_path / "run", "steps": 4, "overrides": TINY}


def test_the_four_forms_of_the_same_rows_give_the_same_caches(tmp_path):
    tables = {
        "text": [{"text": text} for text in documents(40)],
        "val_text": [{"text": text} for text in documents(3, seed=1)],
        "chat": [{"messages": messages} for messages in chats(30)],
        "val_chat": TICKETS,
        "preferences": PAIRS,
    }
    forms = {
        "file": lambda rows: write_lines(tmp_path / f"{len(rows)}{next(iter(rows[0]))}.jsonl", rows),
        "list": list,
        "frame": pd.DataFrame,
        "dataset": datasets.Dataset.from_list,
    }
    for name, form in forms.items():
        api.prepare(run_dir=tmp_path / name, overrides=TINY, **{key: form(rows) for key, rows in tables.items()})
        assert len(caches(tmp_path / name)) == 5 and caches(tmp_path / name) == caches(tmp_path / "file")


def test_what_notebooks_hold_is_read_as_the_file_that_it_came_from(sft, tmp_path):
    def prepared(name, chat, **columns):
        api.prepare(**sft | {"run_dir": tmp_path / name}, chat=chat, **columns)
        return caches(tmp_path / name)

    lines = [f"{word},2024-01-02 03:04:05,{n % 3 if n % 7 else ''}" for n, word in enumerate(WORDS[:30])]
    (table := tmp_path / "table.csv").write_text("\n".join(["text,0,label", *lines, ",,1"]))
    expected = prepared("file", table, prompt_column=["text", "0"], answer_column="label")
    frame = pd.read_csv(table, parse_dates=["0"], keep_default_na=False, na_values=[""]).rename(columns={"0": 0})
    assert frame["label"].dtype == float
    nullable = frame.astype({"label": "Int64", "text": "string"}).set_index(np.arange(31) // 2)
    with_na = [dict(zip(nullable, row, strict=True)) for row in nullable.itertuples(index=False)]
    for number, rows in enumerate([frame, nullable, frame.astype("category"), with_na]):
        assert prepared(str(number), rows, prompt_column=["text", 0], answer_column="label") == expected

    sizes = pd.DataFrame({"prompt": WORDS[:30], "response": np.arange(30, dtype="float32") + np.float32(0.1)})
    sizes.to_csv(table, index=False)
    expected = prepared("sizes", table)
    assert prepared("narrow", sizes) == prepared("narrow set", datasets.Dataset.from_pandas(sizes)) == expected

    expected = prepared("tickets", write_lines(tmp_path / "tickets.jsonl", TICKETS))
    labelled = datasets.Dataset.from_list(TICKETS).class_encode_column("team").shuffle(seed=0)
    assert prepared("classes", labelled.add_item({"Ticket": "unlabelled", "team": -1})) == expected

    expected = prepared("chats", write_lines(tmp_path / "chats.jsonl", chats(20)))
    assert prepared("arrays", pd.DataFrame({"messages": [np.array(chat) for chat in chats(20)]})) == expected
    assert prepared("bare", chats(20)) == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (pd.Series(["a", "b"]), r"got Series.*to_frame"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(TICKETS)), "one of its splits"),
        (datasets.Dataset.from_list(TICKETS).to_iterable_dataset(), r"data\.take"),
        (pd.DataFrame(TICKETS)[:0], "chat=<DataFrame> is empty"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two fields named 'text'"),
        ([*TICKETS, "tickets.csv"], "mixes dicts with other items"),
        ([pd.DataFrame(TICKETS), "How are you?"], r"How are you\? does not exist"),
        (pd.DataFrame(TICKETS).assign(more="x"), "^chat=<DataFrame>, row 1: cannot tell which of the columns"),
    ],
    ids=range(8),
)
def test_a_refused_call_says_why_and_leaves_nothing(sft, tmp_path, rows, message):
    with pytest.raises(ValueError, match=message):
        api.fit(**sft | {"run_dir": tmp_path / "runs/mine"}, chat=rows)
    assert files_of(tmp_path) == {}


def test_a_dry_run_leaves_nothing_and_settings_keep_their_rows(sft, tmp_path):
    api.fit(**sft, chat=TICKETS, dry_run=True)
    assert files_of(tmp_path) == {}
    (source,) = api.load_settings(**sft, chat=TICKETS).sft.sources.values()
    assert read_json(*source.path) == TICKETS


def test_a_run_resumes_with_or_without_its_rows_and_knows_what_it_trained_on(sft, tmp_path, monkeypatch):
    def interrupt(module):
        if module.global_step == 2:
            raise KeyboardInterrupt

    frame, run = pd.DataFrame(TICKETS), tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch, interrupt)
        api.fit(**sft | {"overrides": TINY | {"sft.checkpoint_every": 1}}, chat=frame)
    before = files_of(run / "rows")
    with pytest.raises(ValueError, match=r"(?s)rows-\w+ was added.*--restart"):
        api.fit(**sft, chat=frame[1:])
    assert files_of(run / "rows") == before

    copied = shutil.copytree(run, tmp_path / "copied")
    api.fit(**sft | {"run_dir": copied}, chat=frame)
    moved = run.rename(tmp_path / "moved")
    said = command("fit", "--stage", "sft", "--run-dir", moved).err
    assert "resuming from step 2" in said and "has changed" not in said
    ours, theirs = weights(moved / "sft/last.ckpt"), weights(copied / "sft/last.ckpt")
    assert all(ours[name].equal(theirs[name]) for name in ours)

    model = moved / "sft/last.ckpt"
    scores = api.evaluate(model=model, chat=frame, limit=1)
    assert scores == api.evaluate(model=model, chat=write_lines(tmp_path / "all.jsonl", TICKETS), limit=1)
    assert scores["chat_trained_on"]["tokens"] > scores["chat"]["tokens"]

    command("prepare", "--stage", "sft", "--run-dir", moved, "--restart")
    for folder in (moved, tmp_path / "moved.old-1"):
        assert [read_json(file) for file in folder.glob("rows/*")] == [TICKETS]
    api.prepare(**sft | {"run_dir": copied}, chat=frame[1:], restart=True)
    assert [read_json(file) for file in copied.glob("rows/*")] == [TICKETS[1:]]


def test_predict_returns_the_rows_as_they_were_given(chat_run, tmp_path):
    options = {"model": chat_run, "max_new_tokens": 12}
    when = datetime(2024, 1, 2)
    rows = [{"prompt": text, 7: when, "confidence": n} for n, text in enumerate(["Who are you?", None, "Hello"])]
    frame = pd.DataFrame(rows, index=["b", "a", "a"]).astype({"prompt": "category", "confidence": "Int8"})
    given = frame.copy()
    data = api.predict(input=frame, **options)["data"]
    pd.testing.assert_frame_equal(frame, given)
    pd.testing.assert_frame_equal(data.iloc[:, :3], frame.rename(columns={"confidence": "earlier_confidence"}))
    assert data["prediction"].iloc[2] == "Hello there!" and data["prediction_note"].iloc[1] == "the prompt is blank"

    listed = api.predict(input=rows, **options)["data"]
    assert listed[2] == data.iloc[2].to_dict() | {"prediction_note": None} and listed[0][7] is when
    assert "prediction" not in rows[0]
    one = [{"prompt": "Hello"}]
    for source in (datasets.Dataset.from_list(one), write_lines(tmp_path / "one.jsonl", one)):
        assert [row["prediction"] for row in api.predict(input=source, **options)["data"]] == ["Hello there!"]
    assert api.predict(input=frame, out=tmp_path / "out.csv", **options).keys() == {"out", "rows", "notes"}
    with pytest.raises(ValueError, match="one path, or one table"):
        api.predict(input=["Who are you?"], **options)
    with pytest.raises(ValueError, match=r"^input=<DataFrame> has no column 'body'"):
        api.predict(input=frame, prompt_column="body", **options)


def test_a_list_of_dicts_needs_neither_pandas_nor_datasets(tmp_path):
    script = "import sys; from niels_gpt import api; api.load_settings(text=[{'text': 'a'}]); print(*sys.modules)"
    assert {"pandas", "datasets"}.isdisjoint(python("-c", script, cwd=tmp_path).out.split())
