"""Learning from mistakes: the surest ones in the terminal, and training on what `predict` wrote."""

import csv
import json
import shutil

import pytest
from helpers import WORDS, chat, command, open_model, read_json, read_lines, sets, tiny
from tiny_transformers import save_model

from niels_gpt import api

CPU = sets({"device": "cpu", "precision": "fp32", "sft.sample_tokens": 2})
CUES = {"billing": "price", "repair": "broken", "shipping": "parcel"}


def tickets(cues, things=WORDS[:12]):
    pairs = [(one, other) for one in things for other in WORDS[:4]]
    return [{"Text": f"@shop {one} {other} {cue}", "team": team} for team, cue in cues.items() for one, other in pairs]


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def understood(run, table, *flags, code=0):
    """What `prepare` says of the table, which is the last source."""
    said = command("prepare", "--stage", "sft", "--run-dir", run, "--chat", table, *flags, code=code).err
    return said.rpartition("as understood")[2]


@pytest.fixture(scope="module")
def specialist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tickets")
    base, table = save_model(folder / "base", hidden_size=64, head_dim=16), write_csv(folder / "a.csv", tickets(CUES))
    flags = "--config", "task", "--run-dir", folder / "run", "--init", base, "--chat", table, "--steps", 80
    assert "before this training" not in command("fit", "--stage", "sft", *flags, *CPU).out
    return folder / "run"


def test_evaluate_prints_its_surest_mistakes(specialist, tmp_path):
    rows = [{"Text": f"{row['Text']}\x1b[2J", "team": "repair"} for row in tickets(CUES, WORDS[12:13])]
    flags = "--chat", write_csv(tmp_path / "test.csv", rows), "--predictions", tmp_path / "out.jsonl"
    shown = command("evaluate", "--model", specialist, *flags).out.partition("surest of:\n")[2].splitlines()
    wrong = [row for row in read_lines(tmp_path / "out.jsonl") if not row["correct"]]
    surest = max(wrong, key=lambda row: row["confidence"])
    assert len(wrong) > 5 and len(shown) == 10 and "\x1b" not in "".join(shown)
    assert shown[0].strip() == f"{surest['confidence']:.0%}  {surest['prompt']!r}"
    assert shown[1].strip() == f"got {surest['prediction']!r}, not 'repair'"


def test_corrected_predictions_train_as_they_are_and_fit_shows_before_and_after(specialist, tmp_path):
    run, out = shutil.copytree(specialist, tmp_path / "run"), tmp_path / "answered.csv"
    due = tickets({"refunds": "return", "billing": "invoice"})
    api.predict(model=run, input=[{"date": "today", "Text": row["Text"], "confidence": 1} for row in due], out=out)
    write_csv(out, [row | {"prediction": right["team"]} for row, right in zip(read_csv(out), due, strict=True)])
    assert api.evaluate(model=run, chat=out)["chat"] == api.evaluate(model=run, chat=due)["chat"]

    fit = "fit", "--stage", "sft", "--run-dir", run, "--chat", out, "--steps", 150
    said = command(*fit)
    assert "prompt: 'text'; answer: 'prediction'" in said.err and "user: '@" not in said.err
    assert "has already finished" in command(*fit).err
    assert open_model(str(run)).task["columns"] == open_model(str(specialist)).task["columns"]

    api.evaluate(model=run, predictions=tmp_path / "after.jsonl")
    after = read_lines(tmp_path / "after.jsonl")
    assert all(row["prompt"].startswith("@shop") for row in after)
    before = api.predict(model=run / "sft.old-1", input=[{"Text": row["prompt"]} for row in after])["data"]
    verdicts = [(old["prediction"] == new["answer"], new["correct"]) for old, new in zip(before, after, strict=True)]
    change = read_json(run / "sft/outcome.json")["answers"]["before"]
    assert change["fixed"] == verdicts.count((False, True)) > 0 and change["broken"] == verdicts.count((True, False))
    was, now = (sum(column) / len(verdicts) for column in zip(*verdicts, strict=True))
    line = f"Right on {was:.1%} before this training, and on {now:.1%} after"
    assert line in said.out and line in (run / "report.html").read_text("utf-8")


@pytest.mark.parametrize("start", ["same run", "init"])
@pytest.mark.parametrize(("team", "column"), [("repair", "team"), (None, "prediction")])
def test_the_models_own_answer_column_wins_unless_it_is_empty(specialist, tmp_path, start, team, column):
    rows = [row | {"team": team, "date": "today"} for row in tickets({"billing": "price"}, WORDS[:2])]
    api.predict(model=specialist, input=rows, out=tmp_path / "answered.xlsx")
    if start == "same run":
        shutil.copytree(specialist, tmp_path / "run")
    flags = ("--init", specialist, "--config", "task", *CPU) if start == "init" else ()
    said = understood(tmp_path / "run", tmp_path / "answered.xlsx", *flags)
    assert f"prompt: 'text'; answer: '{column}'" in said and f"assistant: {team or 'billing'}" in said


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        ({"instruction": "Add", "input": "1 and 2", "date": "today"}, ["user: Add\\n\\n1 and 2", "assistant: Fixed"]),
        ({"prompt": "Add", "response": "Mine"}, ["user: Add", "assistant: Mine"]),
        ({"id": 1, "body": "Add"}, ["user: Add", "assistant: Fixed"]),
        ({"messages": chat("Add")}, ["user: Add", "assistant: Fixed"]),
        ({"messages": chat("Add", "Mine")}, ["user: Add", "assistant: Mine"]),
        ({"question": "Add", "label": "Mine"}, None),
    ],
    ids=range(6),
)
def test_without_remembered_columns_the_usual_names_decide(chat_run, tmp_path, row, turns):
    table = tmp_path / "answered.jsonl"
    table.write_text(json.dumps(row | {"prediction": "Fixed", "confidence": 0.5, "prediction_note": None}))
    said = understood(tmp_path / "run", table, "--init", chat_run, *tiny(), code=0 if turns else 2)
    assert [line.strip() for line in said.splitlines()[2:4]] == turns if turns else "--answer-column" in said
