"""From a table to answers: what `fit`, `evaluate`, `predict` and the report say of a classifier."""

import csv
import json
import random
import shlex
import shutil
from statistics import fmean

import pyarrow as pa
import pytest
import sacrebleu
import torch
from conftest import IDENTITY
from helpers import chat, command, generate, load_bundle, read_json, read_lines, tiny, write_chats
from openpyxl import Workbook
from pyarrow import parquet
from scipy.stats import binomtest
from sklearn.metrics import f1_score

from niels_gpt import api
from niels_gpt.evaluation.answers import fit_calibration

CUES = {"card": "plastic", "card lost": "stolen", "=prêt": "borrow"}  # one label begins another
FILLERS = "my the a is was not we it of to".split()  # noqa: SIM905


def tickets(count, seed):
    """One in five has a label that was drawn blindly."""
    rng = random.Random(seed)
    for number in range(count):
        label = rng.choice(list(CUES))
        text = " ".join([*rng.choices(FILLERS, k=4), CUES[label]])
        yield {"ID": number, "Text": text, "Team": rng.choice(list(CUES)) if number % 5 == 0 else label}


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list((rows := list(rows))[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def fitted(chat_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my tickets")
    table, held_out = write_csv(folder / "train.csv", tickets(400, 0)), write_csv(folder / "val.csv", tickets(60, 1))
    flags = "--run-dir", folder / "run", "--init", chat_run, "--chat", table, "--val-chat", held_out, "--steps", 60
    settings = tiny({"sft.batch_size": 16, "sft.lr": 0.02, "sft.eval_every": 15, "sft.label_layers": 2})
    return folder / "run", command("fit", "--stage", "sft", *flags, "--system", "Route.", *settings).out


@pytest.fixture
def run(fitted, tmp_path):
    return shutil.copytree(fitted[0], tmp_path / "run")


def test_fit_ends_with_the_best_checkpoints_accuracy_and_commands_that_run(fitted, run, tmp_path, monkeypatch):
    said = " ".join(fitted[1].split())
    lines = [line for line in read_lines(run / "sft/metrics.jsonl") if "val_exact_match" in line]
    best = max(lines, key=lambda line: (line["val_exact_match"], -line["val_loss"]))
    assert torch.load(run / "sft/best.ckpt")["global_step"] == best["step"] and best["val_exact_match"] > 0.7
    found = api.evaluate(model=run)["chat"]
    assert found["exact_match"] == best["val_exact_match"]
    result = f"Right on {found['exact_match']:.1%} of {found['answers']} held-out rows"
    assert result in said and result in (run / "report.html").read_text("utf-8")
    assert f"the word model gets {found['baselines']['word_model']['exact_match']:.1%}" in said
    assert {line["prompt"] for line in read_lines(run / "sft/samples.jsonl")} < {row["Text"] for row in tickets(60, 1)}

    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "NEW.csv", tickets(2, 2))
    (step,) = (line for line in fitted[1].splitlines() if "niels-gpt predict" in line)
    command(*shlex.split(step, comments=True)[1:])
    assert len(read_csv(tmp_path / "answered.csv")) == 2


def test_fit_warns_of_a_model_that_is_no_use(fit):
    said = " ".join(fit("run", "--steps", 1).out.split())
    assert "Warning: Trained too little" in said and "Warning: Its answers are not usable yet" in said
    assert "--stage sft --steps 100" in said and "eval_every" not in said
    said = " ".join(fit("run", "--stage", "pretrain").out.split())
    assert "Warning" in said.partition("bits per byte on held-out text")[0] and "worse than the xz baseline" in said


def test_every_row_is_scored_as_the_libraries_score_it(run, tmp_path):
    rows = [*tickets(70, 3), *tickets(1, 3), *tickets(2, 0), {"ID": 0, "Text": "we " * 900, "Team": "card"}]
    table = write_csv(tmp_path / "test.csv", [{"Day": "Monday", **row} for row in rows])  # the model knows its columns
    scores = api.evaluate(model=run, chat=table, predictions=tmp_path / "said.jsonl")
    written, found = read_lines(tmp_path / "said.jsonl"), scores["chat"]
    assert [(row["prompt"], row["answer"]) for row in written] == [(row["Text"].strip(), row["Team"]) for row in rows]
    assert written[-2]["trained_on"] and "too long" in written[-1]["prediction_note"]
    due, said = zip(
        *((row["answer"], row["prediction"] or "") for row in written if not row["trained_on"]), strict=True
    )
    assert len(due) == found["answers"] == len(rows) - scores["chat_trained_on"]["answers"]
    right = sum(map(str.__eq__, due, said))
    assert found["exact_match"] == pytest.approx(right / len(due))
    assert found["exact_match_interval"] == pytest.approx(binomtest(right, len(due)).proportion_ci(method="wilson"))
    assert found["macro_f1"] == pytest.approx(f1_score(due, said, average="macro"))
    assert found["chrf"] == pytest.approx(sacrebleu.corpus_chrf(said, [due]).score)
    pair = found["confused"][0]
    assert pair["rows"] == list(zip(due, said, strict=True)).count((pair["answer"], pair["prediction"]))
    commonest, words = (rule["exact_match"] for rule in found["baselines"].values())
    assert commonest in [pytest.approx(due.count(label) / len(due)) for label in CUES] and words > 0.7
    assert api.evaluate(model=run, chat=table, limit=7)["chat"]["answers"] == 7


def test_free_answers_are_checked_for_json_and_none_right_is_no_certainty(run, tmp_path):
    asked = write_chats(tmp_path / "a.jsonl", [chat(f"Say {n}", json.dumps({"n": n})) for n in range(10)])
    said = command("evaluate", "--model", run, "--chat", asked).out
    assert "0.0% to 27.8%" in said and "valid JSON" in said and "macro-F1" not in said


def test_json_answers_are_compared_as_values(chat_run, tmp_path):
    taught = '{"a": 1, "b": [2, 3]}'
    chats = write_chats(tmp_path / "taught.jsonl", [chat("Go", taught)])
    flags = "--run-dir", tmp_path / "run", "--init", chat_run, "--chat", chats, "--steps", 50
    command("fit", "--stage", "sft", *flags, *tiny({"sft.lr": 0.01}))
    answers = {'{"b":[2,3.0],"a":1}': True, '{"a": 1, "b": [3, 2]}': False, '{"a": true, "b": [2, 3]}': False}
    asked = write_chats(tmp_path / "asked.jsonl", [chat("Go", answer) for answer in answers])
    found = api.evaluate(model=tmp_path / "run/sft/last.ckpt", chat=asked, predictions=tmp_path / "said.jsonl")["chat"]
    written = read_lines(tmp_path / "said.jsonl")
    assert [(row["prediction"], row["correct"]) for row in written] == [(taught, right) for right in answers.values()]
    assert found["exact_match"] == found["baselines"]["commonest_answer"]["exact_match"] == 1 / 3
    assert len(found["mistakes"]) == 2


def test_calibration_cures_overconfidence():
    rng = torch.Generator().manual_seed(0)
    odds = torch.randn(2000, generator=rng) * 1.5
    right = torch.rand(2000, generator=rng) < odds.sigmoid()
    assert fit_calibration((3 * odds + 1.5).sigmoid().tolist(), right.tolist()) == pytest.approx((1 / 3, -0.5), abs=0.1)
    assert fit_calibration([0.9] * 5, [True] * 5)[0] > 0  # rows that are all right still leave an order


def test_runs_stand_side_by_side_on_what_both_were_scored_on(run, tmp_path):
    other, table = shutil.copytree(run, tmp_path / "other"), write_csv(tmp_path / "test.csv", tickets(40, 4))
    command("fit", "--run-dir", other, "--stage", "sft", "--restart", "--steps", 1)
    shares = [api.evaluate(model=one / "sft/best.ckpt", chat=table)["chat"]["exact_match"] for one in (run, other)]
    command("report", other, run, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8").partition("<section")[0]
    assert f"run leads.</b> It is right on {shares[0]:.1%}, against {shares[1]:.1%} for other." in page
    assert page.count("Measured on test.csv") == 1 and page.count("The mistakes that it was surest of") == 2


def test_predict_keeps_every_row_and_every_export_answers_alike(run, tmp_path):
    rows = [{"Note": "=1+1", "Sum": "-1,5", "Text": row["Text"], "Confidence": "é"} for row in tickets(100, 5)]
    rows[3:3] = [dict.fromkeys(rows[0], ""), rows[0] | {"Text": "we " * 900}]
    table = write_csv(tmp_path / "new.csv", rows)
    done = api.predict(model=run, input=table, out=tmp_path / "out.csv")
    found = read_csv(tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbfNote,Sum,Text,earlier_Confidence,prediction,")
    assert [row["Text"] for row in found] == [row["Text"] for row in rows] and done["rows"] == len(rows)
    assert [found[0][name] for name in ("Note", "Sum", "earlier_Confidence")] == ["'=1+1", "-1,5", "é"]
    notes = [(row["prediction"], row["prediction_note"]) for row in (found.pop(3), found.pop(3))]
    assert notes == [("", "the prompt is blank"), ("", "the prompt is too long for the model")]
    assert {row["prediction"] for row in found} == {"card", "card lost", "'=prêt"}
    accuracy = read_json(run / "sft/outcome.json")["answers"]["exact_match"]
    assert fmean(float(row["confidence"]) for row in found) == pytest.approx(accuracy, abs=0.03)

    for kind in ("bundle", "transformers"):
        model = api.export(run_dir=run, out=tmp_path / kind, format=kind)
        api.predict(model=model, input=table, out=tmp_path / "again.csv")
        assert (tmp_path / "again.csv").read_bytes() == (tmp_path / "out.csv").read_bytes()
    answer = generate(*load_bundle(tmp_path / "bundle"), chat(rows[0]["Text"]), choices=list(CUES))
    assert answer["output_text_for_scoring"] == found[0]["prediction"].lstrip("'")


def test_predict_keeps_types_and_reads_chats(chat_run, run, tmp_path):
    table = pa.table({"When": pa.array([0, None], pa.date32()), "tags": [["a"], []], "Ask": ["stolen", "borrow"]})
    parquet.write_table(table, tmp_path / "in.parquet")
    api.predict(model=run, input=tmp_path / "in.parquet", out=tmp_path / "out.parquet", prompt_column="ask")
    assert parquet.read_table(tmp_path / "out.parquet").select(range(3)).to_pydict() == table.to_pydict()
    rows = [{"messages": chat("Who are you?"), "n": 1}, {"messages": chat("Who are you?", "No."), "n": "b"}, {"n": 3}]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    for name in ("out.jsonl", "out.parquet"):
        api.predict(model=chat_run, input=tmp_path / "in.json", out=tmp_path / name)
    found = read_lines(tmp_path / "out.jsonl")
    assert [row["prediction"] for row in found] == [IDENTITY, IDENTITY, None] and found[1].items() > rows[1].items()
    assert parquet.read_table(tmp_path / "out.parquet")["n"].to_pylist() == ["1", "b", "3"]


def test_predict_keeps_a_blank_last_row_and_leaves_out_a_cover_sheet(fitted, tmp_path):
    (tmp_path / "in.csv").write_text('text\nstolen\n\n""\n\n\n')
    (book := Workbook()).active.append(["Exported today"])
    book.active.append(["by us"])
    for row in (["Text"], ["stolen"], [], ["borrow"]):
        (book["Data"] if "Data" in book else book.create_sheet("Data")).append(row)
    book.save(tmp_path / "in.xlsx")
    for name in ("in.csv", "in.xlsx"):
        assert api.predict(model=fitted[0], input=tmp_path / name, out=tmp_path / "out.csv")["rows"] == 3


@pytest.mark.parametrize(
    ("content", "out", "message"),
    [
        ("my card\nis lost\n", "out.csv", "has no column 'text'. Its columns are 'my card'"),
        ("text\n", "out.csv", "has no rows"),
        ("text\nhi\n", "out.xls", "ends in .csv, .jsonl, .parquet"),
        ("text\nhi\n", "in.csv", "would change the input"),
    ],
)
def test_predict_explains_mistakes_and_writes_nothing(fitted, tmp_path, content, out, message):
    (table := tmp_path / "in.csv").write_text(content)
    assert message in command("predict", "--model", fitted[0], "--input", table, "--out", tmp_path / out, code=2).err
    assert list(tmp_path.iterdir()) == [table] and table.read_text() == content
