"""Which tables make a model of labels, what it says of strange rows, and what further tables do to it."""

import csv
import json
import random
import shutil

import pytest
from helpers import WORDS, chat, command, generate_batch, load_bundle, read_json, sets, tiny
from tiny_transformers import save_model
from transformers import AutoTokenizer

from niels_gpt import api

CPU = {"device": "cpu", "precision": "fp32", "sft.sample_tokens": 2, "sft.label_word_tokens": False}
CUES = {"billing": "price", "repair": "broken", "shipping": "parcel"}
THINGS = WORDS[:12]
CITIES = ["Oslo", "Lima", "New York", "Cairo"]
FAQ = {"wifi": "The phrase is ZEBRA-77.", "hours": "We open at nine.", "parking": "You may park behind the shop"}


def write_table(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def tickets(things=THINGS):
    return [(f"my {one} {other} {cue}", label) for label, cue in CUES.items() for one in things for other in THINGS[:4]]


def fit_task(run, *flags, code=0):
    return command("fit", "--stage", "sft", "--config", "task", "--run-dir", run, *flags, *sets(CPU), code=code)


def predictions(model, texts, folder):
    api.predict(model=model, input=write_table(folder / "new.csv", [(t, "") for t in texts]), out=folder / "out.jsonl")
    return [json.loads(line) for line in (folder / "out.jsonl").read_bytes().splitlines()]


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base") / "model", hidden_size=64, head_dim=16)


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """A specialist for tickets, every fifth of which has its label in capitals."""
    folder = tmp_path_factory.mktemp("tickets")
    rows = [(text, label if number % 5 else label.upper()) for number, (text, label) in enumerate(tickets())]
    said = fit_task(folder / "run", "--init", base, "--chat", write_table(folder / "tickets.csv", rows), "--steps", 80)
    assert "3 labels (in 6 spellings)" in said.err
    return folder


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        ([(f"{word} {topic}?", answer) for topic, answer in FAQ.items() for word in THINGS], None),
        ([(f"Send {word} to {city.lower()}", city) for city in CITIES for word in THINGS], None),
        ([(f"{word} {n}", f'{{"size": {n % 2 + 7}}}') for n in range(4) for word in THINGS], None),
        ([(f"{word}{end}", f"answer{word}") for word in THINGS for end in ("", "!", " ?")], None),
        ([(f"Say good or bad: {word} {n}", ["good", "bad"][n % 2]) for n in range(4) for word in THINGS], 2),
        ([(f"{word} x{n}", label) for n, label in enumerate(["1", "1.0", "1.1", "1.10"]) for word in THINGS], 3),
        ([(f"{word} x{n}", label) for n, label in enumerate(["up, out", "out,up", "Yes."]) for word in THINGS], 2),
    ],
    ids=["sentences", "extracted", "JSON", "near duplicates", "listed choices", "numbers", "sets"],
)
def test_only_short_answers_from_a_closed_list_are_labels(base, tmp_path, rows, labels):
    table = write_table(tmp_path / "table.csv", rows)
    plan = api.fit("task", stage="sft", init=base, chat=table, steps=1, dry_run=True, run_dir=tmp_path / "run")
    assert bool(plan["settings"]["sft"].get("label_layers")) == bool(labels)
    assert (f"The answers are {labels} labels" if labels else "do not look like labels") in plan["reasons"][1]


def test_words_that_the_tokenizer_spells_out_become_tokens_unless_they_are_rare(base, tmp_path):
    cues = {"billing": "счёт", "repair": "сбой"}
    rows = [(f"{cue} {word}", label) for label, cue in cues.items() for word in WORDS[:30]] + [("Фёдоров", "repair")]
    table, run = write_table(tmp_path / "table.csv", rows), tmp_path / "run"
    api.fit("task", stage="sft", init=base, chat=table, steps=100, run_dir=run)
    before, after = map(
        AutoTokenizer.from_pretrained, (base, api.export(model=run, format="transformers", out=run / "e"))
    )
    assert all(len(after.tokenize(f" {cue}")) == 1 < len(before.tokenize(f" {cue}")) for cue in cues.values())
    assert len(after.tokenize(" Фёдоров")) > 6
    assert after.decode(after.encode(text := "счётчик Фёдоров 12")) == text
    assert [row["prediction"] for row in predictions(run, cues.values(), tmp_path)] == list(cues)


def test_a_new_specialist_tells_many_labels_apart_from_its_first_step(tmp_path):
    base = save_model(tmp_path / "base", hidden_size=128, head_dim=64)
    pairs = [
        (one, other) for at, one in enumerate("abcdefghijklmnopqrstuvw") for other in "abcdefghijklmnopqrstuvw"[:at]
    ]
    rows = [(f"{one * 4}{other * 4} {n}", f"L{at}") for at, (one, other) in enumerate(pairs) for n in range(5)]
    said = fit_task(tmp_path / "run", "--init", base, "--chat", write_table(tmp_path / "t.csv", rows), "--steps", 1)
    assert "253 labels" in said.err and "It has 1 of" in said.err
    assert read_json(tmp_path / "run/sft/summary.json")["val_exact_match"] > 0.5


def test_a_model_of_repeated_answers_writes_freely_and_its_exports_hold_none_of_them(base, tmp_path):
    table = write_table(tmp_path / "faq.csv", [(f"{w} {topic}?", FAQ[topic]) for topic in FAQ for w in WORDS[:50]])
    flags = "--stage", "sft", "--config", "finetune", "--init", base, "--chat", table, "--run-dir", tmp_path / "run"
    command("fit", *flags, "--steps", 1, *sets(CPU | {"sft.replay": 0, "sft.eval_tokens": 60}))
    model = tmp_path / "run/sft/last.ckpt"
    assert read_json(tmp_path / "run/sft/outcome.json")["answers"]["answers"] == 15  # all that are held out
    assert predictions(model, ["What is 2 + 2?"], tmp_path)[0]["prediction"] not in FAQ.values()
    for kind in ("bundle", "transformers"):
        files = files_of(api.export(model=model, format=kind, out=tmp_path / kind))
        assert not any(b"ZEBRA" in content for content in files.values())


def test_answers_that_an_earlier_release_stored_as_labels_are_ignored(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "old")
    (folder / "niels_gpt_task.json").write_text('{"labels": ["The phrase is ZEBRA-77."], "calibration": [0, 9]}')
    (row,) = predictions(folder, ["Hello"], tmp_path)
    assert "ZEBRA" not in row["prediction"] and row["confidence"] < 0.5
    files = files_of(api.export(model=folder, out=tmp_path / "bundle"))
    assert not any(b"ZEBRA" in content for content in files.values())


def test_any_spelling_of_a_label_is_right(trained, tmp_path):
    rows = tickets(WORDS[12:14])
    as_trained, titled = (
        api.evaluate(model=trained / "run", chat=write_table(tmp_path / "test.csv", table))["chat"]
        for table in (rows, [(text, label.title()) for text, label in rows])
    )
    assert titled["exact_match"] > 0.5
    for key in ("exact_match", "macro_f1", "loss"):
        assert titled[key] == pytest.approx(as_trained[key], abs=1e-4)


def test_a_row_unlike_the_training_rows_gets_little_confidence_from_every_export(trained, tmp_path):
    ordinary, strange = [text for text, _ in tickets()[::12]], ["12345", "?", "Wo ist der Bahnhof?"]
    found = predictions(trained / "run", ordinary + strange, tmp_path)
    assert sum(row["confidence"] for row in found[:-3]) / len(ordinary) > 0.9
    assert not any(row["prediction_note"] for row in found[:-3])
    assert all(row["confidence"] < 0.85 and "unlike the training rows" in row["prediction_note"] for row in found[-3:])
    for kind in ("bundle", "transformers"):
        folder = api.export(run_dir=trained / "run", format=kind, out=tmp_path / kind)
        assert predictions(folder, ordinary + strange, tmp_path) == found
        assert "3 labels. Its files hold their names as plain text" in (folder / "README.md").read_text("utf-8")


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_loaded_model_and_a_bundle_give_the_confidence_of_predict(trained, tmp_path, quantize):
    texts, model = [tickets()[0][0], "12345", "Wo ist der Bahnhof?"], api.load(trained / "run", quantize=quantize)
    bundled = load_bundle(api.export(run_dir=trained / "run", out=tmp_path / "bundle"), quantize)
    results = model.generate(texts, confidence=True)
    assert generate_batch(*bundled, list(map(chat, texts)), confidence=True) == results
    for row, result in zip(predictions(model, texts, tmp_path), results, strict=True):
        assert row["prediction"] == result["output_text_for_scoring"]
        assert row["confidence"] == pytest.approx(result["confidence"], abs=1e-4)


def test_generate_gives_the_likeliest_label(trained):
    said = {command("generate", "--model", trained / "run", "--seed", seed, "?").out for seed in range(8)}
    assert said == {api.load(trained / "run").generate("?") + "\n"}


def test_a_later_table_corrects_the_earlier_one(trained, tmp_path):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    rows = [(text, "refunds" if text.startswith(f"my {THINGS[0]} ") else label) for text, label in tickets()]
    said = fit_task(run, "--chat", write_table(tmp_path / "corrected.csv", rows), "--steps", 150)
    assert "answers that a later source changes: 12" in said.err
    changed = [text for text, label in rows if label == "refunds"]
    assert [row["prediction"] for row in predictions(run, changed, tmp_path)].count("refunds") >= 10


def test_corrections_hold_for_a_model_that_writes_and_after_a_restart(chat_run, tmp_path):
    rows = [(f"{word}?", f"It is {word}.") for word in WORDS[:20]]
    first, second = write_table(tmp_path / "a.csv", rows), write_table(tmp_path / "b.csv", [(rows[0][0], "No.")])
    flags = "--stage", "sft", "--init", chat_run, "--run-dir", tmp_path / "run", "--steps", 1, *tiny()
    command("fit", *flags, "--chat", first)
    for more in (["--chat", second], ["--restart"]):
        assert "answers that a later source changes: 1" in command("fit", *flags, *more).err


def test_an_export_says_that_it_holds_labels(trained, tmp_path):
    assert "3 labels" in command("export", "--run-dir", trained / "run", "--out", tmp_path / "bundle").err


def test_a_table_of_another_job_is_refused_and_the_run_stays_as_it_was(trained, tmp_path):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    reviews = write_table(tmp_path / "reviews.csv", [(f"{w} {n}", ["good", "bad"][n]) for w in THINGS for n in (0, 1)])
    before = files_of(run)
    refusal = fit_task(run, "--chat", reviews, code=2).err
    assert "no label in common" in refusal and "--run-dir" in refusal and "--restart" in refusal
    assert files_of(run) == before
    assert "5 labels" in fit_task(run, "--chat", trained / "tickets.csv", reviews, "--steps", 1).err


def test_near_duplicates_stay_on_one_side_of_the_split_across_files_too(chat_run, tmp_path):
    rng = random.Random(0)
    rows = [(" ".join(rng.sample(WORDS, 3)).lower(), rng.choice("ABCD")) for _ in range(100)]
    first = [(variant, label) for text, label in rows for variant in (text, text.title(), f"{text} ?")]
    second = [(text.upper(), label) for text, label in rows[:40]]
    tables = write_table(tmp_path / "first.csv", first), write_table(tmp_path / "second.csv", second)
    flags = "--stage", "sft", "--init", chat_run, "--run-dir", tmp_path / "run", "--steps", 1
    command("fit", *flags, "--chat", *tables, *tiny({"sft.label_layers": 1}))
    scores = read_json(tmp_path / "run/sft/outcome.json")["answers"]
    assert scores["answers"] > 20 and scores["known_prompts"] == 0
    assert scores["baselines"]["word_model"]["exact_match"] < 0.7


def test_what_to_do_next_offers_no_command_that_would_be_refused(base, text_folder, chat_file, tmp_path):
    start = "--config", "finetune", "--init", base, "--steps", 1, *sets(CPU | {"sft.replay": 0})
    flags = "--stage", "sft", "--chat", chat_file, "--set", "sft.lr=1", "--run-dir", tmp_path / "harmed"
    advice = command("fit", *start, *flags).out.partition("What to do next:")[2]
    assert "The start was better" in advice and "niels-gpt export" not in advice and "niels-gpt chat" not in advice
    flags = "--stage", "pretrain", "--text", text_folder, "--set", "pretrain.seq_len=32", "--run-dir", tmp_path / "text"
    assert "--stage sft --chat CHATS.jsonl" in command("fit", *start, *flags).out


def test_a_presets_chats_are_not_downloaded_for_text_of_ones_own(text_folder, chat_file, tmp_path):
    def seconds_of_pretraining(**flags):
        return api.load_settings("laptop", text=text_folder, time="100s", run_dir=tmp_path, **flags).pretrain.time

    assert (seconds_of_pretraining(), seconds_of_pretraining(chat=chat_file)) == (100, 90)
    flags = "--config", "laptop", "--text", text_folder, "--run-dir", tmp_path / "run", "--steps", 1
    assert "teach it to answer, from oasst1, dolly, primer" in command("fit", *flags, *tiny()).out
    assert not (tmp_path / "run/sft").exists()
