import html
import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from conftest import missing
from helpers import ROOT, chat, command, locked, python, read_json, read_lines, sets, write_chats
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

from niels_gpt.common.memory import peak_memory_bytes
from niels_gpt.reporting.plots import progress_axis, value_axis

MARKUP = "</title></p><script>console.error('ran')</script><img src=x.png>{{ 7 * 7 }} &lt; \"'"
PLOTS = ["Loss against tokens", "Loss against time", "Learning rate", "Gradient norm", "Throughput", "Peak memory"]


@pytest.fixture
def copy(chat_run, tmp_path):
    """A copy of the run's logs, without SFT unless it is asked for."""

    def make(name, *left_out):
        ignored = shutil.ignore_patterns("data", "*.ckpt", "*.html", "scores", "outcome.json", *(left_out or ["sft"]))
        return shutil.copytree(chat_run, tmp_path / name, ignore=ignored)

    return make


def report(*args):
    return Path(command("report", *args).out.strip()).read_text("utf-8")


def texts(tag, page):
    found = re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", page, re.DOTALL)
    return [" ".join(html.unescape(re.sub("<[^>]+>", "", part)).split()) for part in found]


def rows(kind, page):
    table = re.search(rf'<table class="{kind}.*?</table>', page, re.DOTALL)[0]
    return [texts("td", row) for row in table.split("<tr>")[2:]]


def plot(title, page):
    return re.search(rf"<b>{title}</b>.*?</figure>", page, re.DOTALL)[0]


def curves(figure):
    lines = re.findall(r'points="([^"]*)"', figure)
    return [[tuple(map(float, point.split(","))) for point in line.split()] for line in lines]


def edit(path, changes):
    values = read_json(path)
    for dotted, value in changes.items():
        *parents, key = dotted.split(".")
        place = values
        for parent in parents:
            place = place[parent]
        place[key] = value
    path.write_text(json.dumps(values))


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def log_losses(run, validation, training=None, first_step=100, other_source=None):
    """Replace the log by one with an evaluation every 100 steps."""

    def metrics(loss):
        return {"val_loss": loss, "val_perplexity": math.exp(loss), "val_bits_per_byte": loss / 2}

    lines = []
    for at, loss in enumerate(validation):
        step = first_step + 100 * at
        sources = {"text": metrics(loss)} | ({"notes": metrics(other_source[at])} if other_source else {})
        position = {"step": step, "tokens": step * 128, "seconds": step / 10}
        lines.append(position | {"train_loss": (training or validation)[at], **metrics(loss), "val_sources": sources})
    write_lines(run / "pretrain/metrics.jsonl", lines)


def test_fit_leaves_the_page_that_the_command_writes(chat_run, tmp_path):
    done = python("-X", "importtime", "-m", "niels_gpt", "report", chat_run, "--out", tmp_path / "new/page.html")
    assert "torch" not in done.err
    page = (chat_run / "report.html").read_text("utf-8")
    assert page == (tmp_path / "new/page.html").read_text("utf-8")
    for stage, section in zip(("pretrain", "sft"), page.split("<section")[1:], strict=True):
        summary = read_json(chat_run / stage / "summary.json")
        shown = dict(zip(texts("dt", section), texts("dd", section), strict=True))
        assert shown["bits per byte"] == f"{summary['val_bits_per_byte']:.3f}"
        assert shown["validation loss"] == f"{summary['val_loss']:.3f}"
        assert shown["steps"] == shown[f"{stage}.steps"] == str(summary["steps"])
        assert {*PLOTS, *(f"Validation: {name}" for name in summary["val_sources"])} <= set(texts("b", section))
    last_sample = read_lines(chat_run / "sft/samples.jsonl")[-1]
    assert last_sample["text"].strip() in texts("p", page.rpartition(">step 80<")[2])


@pytest.mark.parametrize("home", ["/home/ann-lee/", "C:\\Users\\ann-lee\\", "~ann-lee/", "../ann-lee/", "ann-lee/"])
def test_a_page_names_no_folder_of_the_users_and_none_of_their_words(copy, tmp_path, home):
    runs = copy("ann-lee/run", "none"), copy("elsewhere/run", "none")
    changes = {"init": f"{home}base", "data_dir": f"{home}data", "sft.sample_prompts": ["Where is ann-lee?"]}
    changes |= {"sft.sources.taught.path": [f"{home}a.jsonl"], "sft.sources.taught.system": "You serve ann-lee."}
    edit(runs[0] / "sft/resolved_settings.json", changes | {"sft.val_sources.held.path": [f"{home}b.jsonl"]})
    for shown in (runs[:1], runs):
        page = report(*shown, "--out", tmp_path / "page.html")
        assert not any(part in page for part in ("ann-lee", "elsewhere", tmp_path.parent.name))
        assert "base" in texts("dd", page) + texts("td", page)


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({}, ["pretrain", "sft"]),
        ({"init": "runs/base"}, ["pretrain", "sft"]),
        ({"pretrain.sources.notes": {"weight": 0.1}}, ["pretrain", "sft"]),  # listed by a preset, but not given
        ({"pretrain.sources.text.kind": "notes"}, []),  # after SFT it still knows what pretraining read
    ],
)
def test_only_samples_that_may_recite_notes_must_be_asked_for(copy, changes, shown):
    run, stages = copy("run", "none"), ["pretrain", "sft"]
    for stage in stages:
        edit(run / stage / "resolved_settings.json", changes)
        write_lines(run / stage / "samples.jsonl", [{"step": 1, "prompt": "Dear", "text": f"secret of {stage}"}])
    assert re.findall(r"secret of (\w+)", report(run)) == shown
    assert re.findall(r"secret of (\w+)", report(run, "--samples")) == stages


def test_a_run_of_the_first_release_is_shown_without_its_paths(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/format-1-unfinished.zip", tmp_path)
    (path,) = read_json(tmp_path / "run/pretrain/resolved_settings.json")["pretrain"]["sources"]["text"]["path"]
    page = report(tmp_path / "run")
    assert "Unfinished." in texts("b", page) and "pretrain.sources.text.fingerprint" in texts("dt", page)
    assert "/" in path and path not in page


def test_each_stage_writes_the_page_and_a_failure_costs_nothing(chat_run, tmp_path):
    run = shutil.copytree(chat_run, tmp_path / "run", ignore=shutil.ignore_patterns("*.html"))
    command("fit", "--run-dir", run)
    assert (run / "report.html").read_bytes() == (chat_run / "report.html").read_bytes()
    log = command("fit", "--run-dir", run, "--stage", "pretrain", "--steps", 21).err
    page = (run / "report.html").read_text("utf-8")
    assert "Stale." in texts("b", page)
    assert rows("data", page) == [line.split() for line in log.splitlines() if re.match(r"text +\d", line)]

    (run / "report.html").unlink()
    (run / "report.html").mkdir()
    log = command("fit", "--run-dir", run, "--steps", 22, *sets({"sft.steps": 1})).err
    assert log.count(f"Could not write {run / 'report.html'}: ") == 2
    assert read_json(run / "sft/summary.json")["steps"] == 1


def test_dropped_and_missing_held_out_data_are_shown(chat_run, tmp_path):
    twice = write_chats(tmp_path / "twice.jsonl", [chat("a", "b")] * 2)
    flags = "--run-dir", tmp_path / "run", "--chat", twice, "--init", chat_run, "--set", "sft.batch_size=4"
    command("fit", "--stage", "sft", "--steps", 2, *flags, "--set", "sft.replay=0")
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "Dropped from twice (duplicates: 1)" in texts("p", page)
    assert texts("b", page)[:2] == ["Nothing was held out.", "Source twice was repeated 8.0 times."]
    (tmp_path / "run/sft/summary.json").unlink()
    planned = ["Unfinished.", "Nothing was held out.", "Source twice will be repeated 8.0 times."]
    assert texts("b", report(tmp_path / "run"))[:3] == planned


def test_a_source_that_loses_much_is_a_warning_that_names_no_file(chat_run, tmp_path):
    (folder := tmp_path / "talk").mkdir()
    write_chats(folder / "a.jsonl", [chat("a", "b"), chat("c", "d"), chat("unanswered")])
    (folder / "salaries.env").write_text("A=1")
    command("fit", "--stage", "sft", "--steps", 1, "--run-dir", tmp_path / "run", "--chat", folder, "--init", chat_run)
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "loses 33% of its rows: 1 chats without an answer. Add the answers." in page
    assert "salaries" not in page and b"salaries" not in (tmp_path / "run/sft/last.ckpt").read_bytes()


def test_a_run_in_progress_is_read_wherever_its_log_ends(copy):
    run = copy("run", "sft", "summary.json", "samples.jsonl")
    log = (run / "pretrain/metrics.jsonl").read_bytes()
    for size in range(0, len(log), 47):
        (run / "pretrain/metrics.jsonl").write_bytes(log[:size])
        with locked(run, "run", wait=False):
            found = " ".join(texts("li", report(run)))
        step = [None, 1, 10][log[:size].count(b"\n")]
        assert f"Unfinished. The log ends at step {step}." in found if step else "No step is logged yet" in found
        assert "Damaged" not in found
    log_losses(run, [5, 4])
    assert "The validation metrics are those of step 200." in texts("li", report(run))[0]


@pytest.mark.parametrize("line", [b'{"step": 3, "tok', b"\xff\0", b"[1]", b'{"step": 3, "tokens": 1, "seconds": NaN}'])
def test_a_damaged_line_is_named_and_left_out(copy, line):
    run = copy("run")
    whole, log = curves(report(run)), run / "pretrain/metrics.jsonl"
    log.write_bytes(log.read_bytes().replace(b"\n", b"\n" + line + b"\n", 1))
    page = report(run)
    assert "Damaged records: 1. They are left out. The first is metrics.jsonl, line 2." in texts("li", page)
    assert curves(page) == whole


def test_metrics_that_are_absent_or_null_are_left_out(copy):
    run = copy("run")
    lines, resolved = read_lines(run / "pretrain/metrics.jsonl"), read_json(run / "pretrain/resolved_settings.json")
    for line in lines:
        del line["peak_memory_bytes"]
    del resolved["record"]["data"]
    lines[1]["grad_norm"] = None
    write_lines(run / "pretrain/metrics.jsonl", lines)
    (run / "pretrain/resolved_settings.json").write_text(json.dumps(resolved))
    page = report(run)
    assert "Peak memory" not in page
    assert len(curves(plot("Gradient norm", page))[0]) == len(lines) - 1
    assert rows("data", page)[0][:6] == ["text", "–", "–", "–", "–", "100.0%"]


@pytest.mark.parametrize(
    ("log", "headlines"),
    [
        ({"validation": [5, 4, 3.5, 3.2, 3.1]}, ["Still improving."]),
        ({"validation": [5, 4, 3.5, 3.5, 3.49]}, ["Levelled off."]),
        ({"validation": [5, 4, 3.5, 3.5, 3.55], "training": [5, 4, 3, 2, 1]}, ["Levelled off."]),
        ({"validation": [5, 4, 3.5, 3.5, 3.6], "training": [5, 4, 3, 2, 1]}, ["Overfitting since step 300."]),
        ({"validation": [5, 4, 4.5, 6]}, ["Getting worse since step 200."]),
        ({"validation": [3, 4, 3.5], "first_step": 0}, ["No better than at the start."]),
        ({"validation": [8, 4], "first_step": 0}, ["Too few evaluations to tell a trend."]),
        (
            {"validation": [5, 4, 3], "other_source": [5, 4, 4.2]},
            ["Still improving.", "Source notes has got worse since step 200."],
        ),
    ],
)
def test_findings_follow_the_losses(copy, log, headlines):
    log_losses(run := copy("run"), **log)
    assert [text for text in texts("b", report(run)) if text.endswith(".")] == headlines


def test_the_curves_read_back_from_the_axes_as_the_logged_values(copy):
    log_losses(run := copy("run"), validation := [5, 4.5, 4.2, 4.1], training := [5.2, 4.4, 3.9, 3.6])
    figure = plot("Loss against time", report(run))
    (y0, low), *_, (y1, high) = (map(float, tick) for tick in re.findall(r'y="([\d.]+)%" dy="4">([\d.]+)<', figure))
    x1, end = map(float, re.findall(r'x="([\d.]+)%"[^>]*>(\d+) s<', figure)[-1])
    for curve, losses in zip(curves(figure), (training, validation), strict=True):
        assert [x / x1 * end for x, _ in curve] == pytest.approx([10, 20, 30, 40], abs=0.01)
        assert [low + (y - y0) / (y1 - y0) * (high - low) for _, y in curve] == pytest.approx(losses, abs=0.001)


@pytest.mark.parametrize(
    ("changes", "points"), [({}, 2), ({"init": "a"}, 3), ({"pretrain.start_from_counts": True}, 3)]
)
def test_step_0_is_plotted_unless_the_weights_are_random(copy, changes, points):
    log_losses(run := copy("run"), [8, 4, 3], first_step=0)
    edit(run / "pretrain/resolved_settings.json", changes)
    assert [len(curve) for curve in curves(plot("Validation: text", report(run)))] == [points]


def test_more_time_is_not_advised_after_the_last_epoch_and_speed_ups_are_named(copy):
    log_losses(run := copy("run"), [5, 4, 3])
    edit(run / "pretrain/resolved_settings.json", {"pretrain.max_epochs": 4})
    page = report(run)
    assert "More time is likely to help" in page
    assert "speed-up" not in page

    edit(run / "pretrain/summary.json", {"epochs": 4.1, "mix.text.repeats": 4.1})
    edit(run / "pretrain/resolved_settings.json", {"pretrain.sampled_softmax": 64, "pretrain.short_context": 16})
    page = report(run)
    (finding,) = texts("li", page)
    assert "ended at pretrain.max_epochs=4, so more time alone would change nothing" in finding
    assert all(note in page for note in ("an estimate from a sampled softmax", "sequences of 16 tokens"))


@pytest.mark.parametrize(("last", "verdict"), [(4.01, "Levelled off."), (4.2, "Overfitting since step 200.")])
def test_a_short_context_excuses_no_stall_or_rise(copy, last, verdict):
    log_losses(run := copy("run"), [5, 4, last], [5, 4, 3], other_source=[5, 4, 4.2])
    edit(run / "pretrain/resolved_settings.json", {"pretrain.short_context": 16})
    assert verdict in texts("b", report(run))
    (run / "pretrain/summary.json").unlink()
    assert {"Unfinished.", verdict} <= set(texts("b", report(run)))


def test_a_long_log_gives_a_small_page_that_keeps_a_spike(copy):
    run = copy("run")
    line = read_lines(run / "pretrain/metrics.jsonl")[0]
    changes = ({"step": n, "tokens": n, "seconds": n, "grad_norm": 50 if n == 777 else 1} for n in range(5000))
    write_lines(run / "pretrain/metrics.jsonl", (line | change for change in changes))
    page = report(run)
    assert len(page) < 60_000
    assert '">50</text>' in plot("Gradient norm", page)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.just(0.0) | st.floats(1e-12, 1e40), min_size=2, max_size=2).map(sorted))
def test_an_axis_covers_its_values_with_a_few_distinct_labels(ends):
    for axis in (value_axis(*ends), progress_axis(ends[1], False), progress_axis(ends[1], True)):
        assert all(0 <= axis.percent(value) <= 100 for value in (*ends, *axis.ticks))
        assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 7


def test_task_scores_are_kept_by_step_and_shown(chat_run, tmp_path):
    run = shutil.copytree(chat_run, tmp_path / "run")
    assert "None is scored yet" in report(run)
    known = {"context": "I am a small", "choices": ["language model.", "languish modal."], "answer": 0}
    write_lines(tmp_path / "rows.jsonl", [known] * 9)

    def evaluate(model, name, *flags):
        done = command("evaluate", "--model", model, "--task", f"{name}={tmp_path / 'rows.jsonl'}", "--json", *flags)
        return json.loads(done.out)

    def shown():
        return [row[:3] for row in rows("tasks", (run / "report.html").read_text("utf-8"))]

    last = run / "sft/last.ckpt"
    first = evaluate(last, "one")
    assert read_json(run / "sft/scores/step-80.json") == first
    accuracy = f"{first['tasks']['one']['accuracy']:.1%} ± 0.0%"
    assert [rows("tasks", report(run))[0][at] for at in (3, 5)] == [accuracy, "50.0%"]
    evaluate(run, "two", "--limit", 2)
    evaluate(last, "one", "--limit", 3)  # does not replace the score on all items
    evaluate(shutil.copy(last, run / "sft/copy.ckpt"), "three")
    assert shown() == [["one", "80", "9"], ["two", "80", "2"]]

    command("fit", "--run-dir", run, "--stage", "sft", "--steps", 81)
    evaluate(run, "one", "--limit", 3)
    assert shown() == [["one", "80", "9"], ["one", "81", "3"], ["two", "80", "2"]]
    (run / "sft/scores/step-80.json").write_text("{")
    assert "Damaged records: 1. They are left out. The first is scores/step-80.json." in texts("li", report(run))


def keep_scores(run, **tasks):
    (run / "pretrain/scores").mkdir()
    usual = {"items": 400, "chance": 0.25, "accuracy": 0.25, "accuracy_stderr": 0.022}
    scores = {"weights_sha256": "0", "tasks": {name: usual | changes for name, changes in tasks.items()}}
    (run / "pretrain/scores/step-20.json").write_text(json.dumps(scores))


def test_only_a_score_beyond_noise_and_length_counts_as_skill(copy):
    normalised = {"accuracy_norm": 0.31, "accuracy_norm_stderr": 0.023}
    keep_scores(
        run := copy("run"),
        plain={"accuracy": 0.30},
        normalised=normalised,
        noise={"accuracy": 0.29},
        length=normalised | {"accuracy_norm_by_length": 0.3},
        few={"items": 1, "accuracy": 1, "accuracy_stderr": None},
    )
    found = texts("b", report(run))
    assert {"Above chance on plain, normalised.", "No skill shown on noise, length, few."} <= set(found)


def test_runs_are_overlaid_with_only_the_settings_that_differ(copy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = copy("a/run", "none"), copy("b/run")
    log_losses(first, [5, 4, 3])
    log_losses(second, [5, 3, 2])
    edit(second / "pretrain/resolved_settings.json", {"record.recipe.lr": 0.5, "sft.steps": 7})
    page = report(first, second)
    assert [file.name for file in tmp_path.rglob("*.html")] == ["comparison.html"]
    assert len(curves(plot("Loss against tokens", page))) == 4
    assert rows("settings", page) == [["pretrain.lr", "0.02", "0.5"]]
    assert texts("li", page)[0] == "run (2) leads. At best it reached 1.000 bits per byte, against 1.500 for run (1)."


@pytest.mark.parametrize(
    ("changes", "headlines"),
    [
        ({}, ["a and b are level."]),
        ({"record.tokenizer_sha256": "other"}, ["a and b are level.", "The tokenizers differ."]),
        ({"record.caches.text.fingerprint": "other"}, ["These runs do not compare."]),
        ({"record.caches.text.split_version": 0}, ["These runs do not compare."]),
        ({"seed": 1}, ["These runs do not compare."]),
    ],
)
def test_runs_are_ranked_only_on_the_same_validation_data(copy, tmp_path, changes, headlines):
    first, second = copy("a"), copy("b")
    edit(second / "pretrain/resolved_settings.json", changes)
    assert texts("b", report(first, second, "--out", tmp_path / "page.html"))[: len(headlines)] == headlines


def test_mistakes_are_explained(copy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = copy("run")
    edit(copy("damaged") / "pretrain/resolved_settings.json", {"record.caches": 3})
    for args, message in [
        ([], "no trained run"),
        ([run, "~typo"], "~typo is not a run directory"),
        ([copy("prepared", "pretrain", "sft")], "has not begun to train"),
        (["damaged"], "resolved_settings.json is damaged at record.caches"),
        ([run, "--out", run / "run.json"], "must end in .html"),
        (range(13), "Compare fewer"),
    ]:
        assert message in command("report", *args, code=2).err
    assert not list(tmp_path.rglob("*.html"))


def test_peak_memory_is_in_bytes(device):
    held = torch.ones(2**26, dtype=torch.uint8, device=device)
    assert held.nbytes <= peak_memory_bytes(device) < held.nbytes * 1024


@pytest.mark.browser
def test_a_browser_shows_the_plots_and_takes_markup_as_text(copy, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or missing("Chromium")
    run = copy("<img src=x.png>", "none")
    write_lines(run / "sft/samples.jsonl", [{"step": 1, "prompt": MARKUP, "text": MARKUP + "x" * 300 + "\ud800\x1b"}])
    keep_scores(run, piqa={"accuracy_by_length": 0.5})
    edit(run / "sft/resolved_settings.json", {"init": MARKUP, f"sft.{MARKUP.replace('.', '')}": 1})
    command("report", run, "--samples", "--out", tmp_path / "one.html")
    command("report", run, copy("other", "none"), "--samples", "--out", tmp_path / "two.html")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        page, requests, complaints = browser.new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.message))
        addresses = [(tmp_path / name).as_uri() for name in ("one.html", "two.html")]
        for address in addresses:
            page.goto(address)
            assert page.locator("script, img").count() == 0
            assert page.locator("#sft .sample").first.inner_text() == MARKUP + "x" * 300 + r"\ud800\x1b"
            backgrounds = set()
            for width, scheme in ((1280, "light"), (360, "dark")):
                page.set_viewport_size({"width": width, "height": 800})
                page.emulate_media(color_scheme=scheme)
                backgrounds.add(page.evaluate("getComputedStyle(document.documentElement).backgroundColor"))
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                for title in PLOTS:
                    line = page.locator("#sft figure", has_text=title).locator("polyline").first
                    assert line.bounding_box()["width"] > 150
                    assert line.evaluate("line => getComputedStyle(line).stroke").startswith("rgb")
            assert len(backgrounds) == 2
    assert (requests, complaints) == (addresses, [])
