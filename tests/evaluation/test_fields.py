"""Answers with fields: the remembered schema, the scores and columns of each field, and their corrections."""

import csv
import json
import shutil

import jsonschema
import pytest
from helpers import WORDS, Dropped, SourceSettings, command, open_model, read_chats, read_lines, tiny

from niels_gpt import api
from niels_gpt.data.table_writer import write_table

TEAMS = {"price": "billing", "broken": "repair"}
FIELDS = ["Word", "team", "count"]


def orders(count):
    rows = [(WORDS[at % 3], [*TEAMS][at % 2], at) for at in range(count)]
    return [
        {"text": f"{at} {word} {cue}", "Word": word, "team": TEAMS[cue], "count": 7 if at % 2 else None}
        for word, cue, at in rows
    ]


def fit(folder, start, rows, steps):
    write_table(folder / "orders.csv", [*rows[0]], rows)
    columns = [part for name in [*rows[0]][1:] for part in ("--answer-column", name)]
    flags = "--init", start, "--chat", folder / "orders.csv", "--prompt-column", "text", *columns, "--steps", steps
    command("fit", "--stage", "sft", "--run-dir", folder / "run", *flags, *tiny({"sft.lr": 0.02}))
    return folder / "run/sft/last.ckpt"


@pytest.fixture(scope="module")
def model(tmp_path_factory, chat_run):
    return fit(tmp_path_factory.mktemp("fields"), chat_run, orders(160), 150)


def test_every_export_remembers_the_schema_and_says_that_it_holds_labels(model, tmp_path):
    properties = {
        "Word": {"type": "string"},  # It is copied from the prompt.
        "team": {"type": "string", "enum": ["billing", "repair"]},
        "count": {"anyOf": [{"type": "null"}, {"type": "number"}]},
    }
    due = {"type": "object", "properties": properties, "required": FIELDS, "additionalProperties": False}
    for kind in ("bundle", "transformers"):
        said = command("export", "--model", model, "--format", kind, "--out", tmp_path / kind).err
        assert json.dumps(open_model(str(tmp_path / kind)).task["schema"]) == json.dumps(due)
        card = (tmp_path / kind / "README.md").read_text()
        assert json.dumps(due) in card and "as plain text" in card and "as plain text" in said


@pytest.mark.parametrize(
    "rows", [orders(40), [*orders(150), *(orders(1)[0] | {"team": t, "text": t * 2} for t in "xyz")]]
)
def test_a_small_table_or_a_value_seen_once_makes_no_enum(chat_run, tmp_path, rows):
    assert open_model(str(fit(tmp_path, chat_run, rows, 1))).task["schema"]["properties"]["team"] == {"type": "string"}


def test_later_training_on_fewer_kinds_of_values_or_on_a_reward_keeps_the_schema(model, tmp_path):
    learned = open_model(str(model)).task
    without_null = fit(tmp_path, model, [row for row in orders(24) if row["count"]], 1)
    fields = open_model(str(without_null)).task["schema"]["properties"]
    assert {"type": "null"} in fields["count"]["anyOf"]

    prompts = [{"text": row["text"]} for row in orders(24)]
    overrides = {"device": "cpu", "grpo.batch_size": 1, "grpo.max_new_tokens": 4}
    flags = {"stage": "grpo", "init": model, "prompt_column": "text", "steps": 1, "overrides": overrides}
    api.fit(**flags, prompts=prompts, reward=lambda completions, **_: [*map(len, completions)], run_dir=tmp_path / "rl")
    assert open_model(str(tmp_path / "rl/grpo/last.ckpt")).task["schema"] == learned["schema"]


@pytest.mark.parametrize(
    "answers",
    [['{ "a" : 1 }'] * 2, ['{"a": 1}', '{"a": NaN}'], ['{"a": {"b": 1}}'] * 2, ['{"a": 1}', '{"b": 1}']],
)
def test_odd_spacing_nested_objects_or_other_keys_make_no_schema(chat_run, tmp_path, answers):
    rows = [{"text": f"Row {at}", "answer": answer} for at, answer in enumerate(answers * 6)]
    assert "schema" not in open_model(str(fit(tmp_path, chat_run, rows, 1))).task


def test_evaluate_scores_each_field(model, tmp_path):
    model = shutil.copytree(model.parents[1], tmp_path / "run") / "sft/last.ckpt"
    rows = [row | {"text": f"9{row['text']}", "team": "<legal>\x1b"} for row in orders(12)]
    write_table(tmp_path / "test.csv", [*rows[0]], rows)
    flags = "--model", model, "--chat", tmp_path / "test.csv"
    scores = json.loads(command("evaluate", *flags, "--json", "--predictions", tmp_path / "out.jsonl").out)["chat"]
    said = [json.loads(row["prediction"]) for row in read_lines(tmp_path / "out.jsonl")]
    right = {name: sum(a[name] == b[name] for a, b in zip(rows, said, strict=True)) / 12 for name in FIELDS}
    assert scores["fields"] == pytest.approx(right) and right["team"] == 0 < right["count"]
    assert sum(pair["rows"] for pair in scores["field_mistakes"]["team"]) == 12
    shown = command("evaluate", *flags).out
    assert "chat: team" in shown and "commonest mistakes in 'team'" in shown and "\x1b" not in shown
    page = (tmp_path / "run/report.html").read_text()
    assert "The mistakes in each field" in page and "&lt;legal&gt;" in page


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_predict_adds_a_column_and_a_confidence_for_each_field(model, quantize):
    asked = [{"text": row["text"], "prediction.word": "mine"} for row in orders(6)] + [{"text": ""}]
    *rows, blank = api.predict(model=model, input=asked, quantize=quantize)["data"]
    for row in rows:
        jsonschema.validate(said := json.loads(row["prediction"]), open_model(str(model)).task["schema"])
        assert said == {name: row[f"prediction.{name}"] for name in FIELDS} and row["earlier_prediction.word"] == "mine"
        assert all(row["confidence"] <= row[f"confidence.{name}"] <= 1 for name in FIELDS)
    cut = api.predict(model=model, input=asked[:1], max_new_tokens=9)["data"][0]
    assert cut["prediction_note"] == "the answer was cut off" and cut["prediction"].startswith("{")
    assert {row[name] for row in (blank, cut) for name in ("prediction.Word", "confidence.Word")} == {None}


def test_corrections_count_in_the_field_columns_and_in_the_prediction(model, tmp_path):
    run, out = shutil.copytree(model.parents[1], tmp_path / "run"), tmp_path / "answered.csv"
    api.predict(model=model, input=[{"text": f"8{row['text']}"} for row in orders(6)], out=out)
    rows = list(csv.DictReader(out.read_text("utf-8-sig").splitlines()))
    due = [json.loads(row["prediction"]) for row in rows]
    rows[0] |= {"prediction.Word": "123", "prediction.count": "2.5"}
    due[0] |= {"Word": "123", "count": 2.5}
    rows[1]["prediction.team"], due[1]["team"] = "", None
    due[2]["team"] = "legal"
    rows[2]["prediction"] = json.dumps(due[2])
    write_table(out, [*rows[0]], rows)
    records = read_chats([str(out)], Dropped(), SourceSettings(answer_column="prediction"))
    assert [record.content[-1]["content"] for record in records] == [*map(json.dumps, due)]
    assert api.evaluate(model=model, chat=out)["chat"]["exact_match"] == 0.5
    command("fit", "--stage", "sft", "--run-dir", run, "--chat", out, "--steps", 2)
    assert open_model(str(run / "sft/last.ckpt")).task["schema"]["required"] == FIELDS
