"""The API in a real Jupyter kernel. One kernel serves all tests, since its imports take seconds."""

import html
import json
import re
import shutil

import nbformat
import pytest
from helpers import ROOT, TINY, read_json
from nbclient import NotebookClient
from tiny_transformers import save_model

MARKUP = "<img src=x.png> & co"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A copy of the examples, in which a tiny model's folder has the name of the one that `task` downloads."""
    folder = shutil.copytree(ROOT / "examples", tmp_path_factory.mktemp("notebook") / "examples")
    save_model(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    return folder


@pytest.fixture(scope="module")
def run_cell(folder):
    """Runs code as the next cell, and returns its outputs. `drawn` gets the HTML of every display and update."""

    class Client(NotebookClient):
        def process_message(self, message, *args):
            if message["msg_type"].endswith("display_data"):
                run.drawn.append(message["content"]["data"].get("text/html", ""))
            return super().process_message(message, *args)

    def run(source, fails=False):
        run.drawn, client.allow_errors = [], fails
        client.nb.cells.append(cell := nbformat.v4.new_code_cell(source))
        return client.execute_cell(cell, len(client.nb.cells) - 1).outputs

    client = Client(nbformat.v4.new_notebook(), timeout=600, shutdown_kernel="immediate")
    with client.setup_kernel(cwd=str(folder)):
        run("import pandas as pd; from niels_gpt import api")
        yield run


@pytest.fixture
def flags(text_folder, tmp_path):
    """The source of keywords for a small pretraining."""
    values = {"stage": "pretrain", "run_dir": str(tmp_path), "text": str(text_folder), "steps": 6, "overrides": TINY}
    return f"**{values!r}"


def printed(outputs):
    return "".join(output.text for output in outputs if output.output_type == "stream")


@pytest.mark.guides
def test_the_quickstart_notebook_runs(run_cell, folder):
    cells = [cell for cell in nbformat.read(folder / "quickstart.ipynb", 4).cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    outputs = [output for cell in cells for output in run_cell(cell.source)]
    assert re.search(r"Accuracy: \d+%", printed(outputs))
    assert any("<th>confidence</th>" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert (folder / "bundle/inference.py").exists()


def test_from_a_dataframe_to_answers_in_five_lines(run_cell):
    run_cell("""
cues = {"card": "my card has not come", "refund": "I want my money back", "pin": "I forgot my number"}
frame = pd.DataFrame([{"text": f"{cue} ({n})", "label": label} for label, cue in cues.items() for n in range(12)])
new_rows = pd.DataFrame({"text": ["my card has not come", "I want my money back"]})
""")
    *_, result = run_cell("""
run = api.fit("task", stage="sft", chat=frame, run_dir="runs/tickets", time="2m")    # a DataFrame
model = api.load("runs/tickets")                       # any M; device=, quantize=, model_code=
model.generate("My card has not come")                 # -> str. Takes messages too, and the bundle's options
model.complete("Once upon a time", temperature=0.8)    # -> str, without the prompt
api.predict(model=model, input=new_rows)["data"]       # the rows with their new columns
""")
    assert re.search(r"not come +card.*money back +refund", result.data["text/plain"], re.DOTALL)


def test_fit_draws_one_growing_curve_and_its_result_shows_the_report(run_cell, flags, tmp_path):
    run_cell("import niels_gpt.common.console as console; console.REDRAW_SECONDS = 0")
    outputs = run_cell(f"result = api.fit({flags})\nresult")
    lines = [found[1].split() for page in run_cell.drawn if (found := re.search('<polyline points="(.*?)"', page))]
    assert [len(points) for points in lines] == [1, 2, 3, 4, 5, 6, 6]
    (bar,) = (output.data["text/html"] for output in outputs if "<progress" in str(output))
    assert all(part in bar for part in ('value="1.000"', "<circle"))
    assert "validation loss" in printed([output for output in outputs if output.get("name") == "stdout"])

    framed = re.fullmatch('<iframe sandbox [^<>]* srcdoc="([^"<>]*)"></iframe>', outputs[-1].data["text/html"])
    assert html.unescape(framed[1]).endswith((tmp_path / "report.html").read_text("utf-8").partition("<head>")[2])
    summaries = json.loads(printed(run_cell("import json; print(json.dumps(result))")))
    assert summaries == {"pretrain": read_json(tmp_path / "pretrain/summary.json")}

    run_cell(f"with console.live_bar({MARKUP!r}) as update: update(None, {MARKUP!r})")
    assert run_cell.drawn[0].count(html.escape(MARKUP)) == 2
    run_cell("console.REDRAW_SECONDS = 1")


def test_a_mistake_or_an_interruption_is_one_short_error_and_a_bug_keeps_its_traceback(run_cell, flags):
    (error,) = run_cell('api.fit(stage="\\x1b[2Jsft", run_dir="runs/none")', fails=True)
    (line,) = error.traceback
    assert "stage must be" in line
    assert "\x1b[2J" not in line

    run_cell("import signal; from lightning.pytorch.callbacks import LambdaCallback")
    for action, words in (("1 / 0", "ZeroDivisionError"), ("signal.raise_signal(signal.SIGINT)", "Interrupted")):
        callback = f"LambdaCallback(on_train_batch_start=lambda *_: {action})"
        *_, error = run_cell(f"api.fit({flags}, callbacks=[{callback}])", fails=True)
        assert words in error.traceback[-1]
        assert (len(error.traceback) == 1) == (words == "Interrupted")


def test_a_class_from_a_cell_trains_on_two_devices_and_resumes_on_one(run_cell, flags, folder, tmp_path):
    (folder / "beside.py").write_text("def doubled(loss):\n    return 2 * loss\n")
    run_cell(f"""
from beside import doubled

class Doubled(api.PretrainModule):
    def compute_loss(self, batch):
        return doubled(super().compute_loss(batch))

flags = dict({flags})
api.fit(**flags | {{"overrides": flags["overrides"] | {{"devices": 2}}}}, module=Doubled)
""")
    record = read_json(tmp_path / "pretrain/resolved_settings.json")["record"]
    assert (record["ranks"], record["module"]) == (2, "Doubled")
    first = json.loads((tmp_path / "pretrain/metrics.jsonl").read_text().splitlines()[0])
    assert first["train_loss"] == pytest.approx(2 * 5.99, abs=0.1)  # twice the log of 400 tokens
    said = printed(run_cell('api.fit(**flags | {"steps": 8, "overrides": {"devices": 1}}, module=Doubled)'))
    assert "resuming from step 6" in said
    assert "has changed" not in said
