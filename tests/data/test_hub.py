"""Hub sources, through the real `datasets` client against a stand-in on loopback."""

import gzip
import json
import os
import random
import subprocess
import sys
from importlib.metadata import version

import pytest
from helpers import Dropped, SourceSettings, UserError, check_source, read_source
from stand_in_hub import StandInHub, card, json_lines, parquet

from niels_gpt.data.sources import BYTES_PER_TOKEN
from niels_gpt.data.sources import hub as hub_module

PAGES = [f"Page {number:03} of the web, with é.".ljust(49, ".") for number in range(300)]  # 50 bytes each
FINEWEB = "HuggingFaceFW/fineweb-edu"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    # The client's retries are real; only its pauses between them are skipped.
    (tmp_path / "sitecustomize.py").write_text("import time\ntime.sleep = lambda seconds: None\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(hub_module, "PART_BYTES", 2000)
    with StandInHub() as server:
        for name, value in server.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def read(tmp_path):
    def contents(name, content="text", dropped=None, **settings):
        source = SourceSettings(**settings)
        check_source(name, source, content)
        records = read_source(name, source, content, tmp_path / "downloads", Dropped() if dropped is None else dropped)
        return [record.content for record in records]

    return contents


def publish_fineweb(hub, pages=PAGES):
    files = {"README.md": card(**{"default": {"train": "data/*"}, "sample-10BT": {"train": "sample/10BT/*"}})}
    files["data/0.parquet"] = parquet([{"text": "Of another config.", "id": "x", "score": 3.0}])
    for number in range(3):
        texts = ["", *pages[number * 100 : (number + 1) * 100], None]
        rows = [{"text": text, "id": "<urn:uuid:0>", "score": 3.5} for text in texts]
        files[f"sample/10BT/{number}.parquet"] = parquet(rows, row_group_size=30)
    hub.publish(FINEWEB, files)


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def test_a_budget_stops_the_download_and_a_larger_one_extends_it_from_the_same_commit(hub, read, monkeypatch):
    publish_fineweb(hub)
    assert read("fineweb_edu", max_tokens=30 * 50 // BYTES_PER_TOKEN) == PAGES[:30]

    publish_fineweb(hub, [page.upper() for page in PAGES])
    dropped = Dropped()
    assert read("fineweb_edu", dropped=dropped) == PAGES
    assert dropped == {"blank documents": 6}

    monkeypatch.delattr(subprocess, "Popen")
    assert read("fineweb_edu") == PAGES
    assert read("fineweb_edu", max_tokens=1) == PAGES[:1]


def test_only_what_is_read_is_downloaded_and_exit_is_quiet(hub, tmp_path):
    rows = parquet([{"text": "A long page. " * 500}] * 1000, row_group_size=100)
    hub.publish("a/large", {f"train-{number}.parquet": rows for number in range(4)})
    program = (
        "import collections, pathlib, sys\n"
        "from niels_gpt.data.records import Dropped\n"
        "from niels_gpt.data.sources.read import read_source\n"
        "from niels_gpt.config.settings import SourceSettings\n"
        "records = read_source('a', SourceSettings(id='a/large'), 'text', pathlib.Path(sys.argv[1]), "
        "Dropped())\n"
        "print(next(records).content[:12], flush=True)\n"
        "import os; os._exit(0)\n"  # as if killed: the client must end by itself, or it would hold our pipe open
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("A long page.\n", "")
    assert hub.fetched("train-0.parquet") and not hub.fetched("train-3.parquet")


@pytest.mark.parametrize(("fault", "message"), [("cut", "the connection to .* failed"), (429, "HTTP 429")])
def test_a_lasting_fault_is_explained_and_the_download_resumes(hub, read, tmp_path, fault, message):
    publish_fineweb(hub)
    hub.fail("10BT/2.parquet", fault)
    with pytest.raises(UserError, match=f"(?s){message}.*goes on from there.*pretrain.sources.fineweb_edu.path"):
        read("fineweb_edu")

    # A kill can also leave a part that was not yet recorded.
    [folder] = (tmp_path / "downloads").iterdir()
    (folder / f"{len(list(folder.glob('*.jsonl'))):05}.jsonl").write_text('{"text": "Never recorded."}\n')
    hub.mend()
    hub.fail("10BT/2.parquet", fault, times=2)  # a passing fault is retried
    first_time = hub.fetched("10BT/0.parquet")
    hub.requests.clear()
    assert read("fineweb_edu") == PAGES
    assert hub.fetched("10BT/0.parquet") < first_time  # only for its schema

    whole = (folder / "progress.json").read_text()
    (folder / "progress.json").write_text(whole[:-10])
    with pytest.raises(UserError, match="is damaged"):
        read("fineweb_edu")
    (folder / "progress.json").write_text(whole)
    (folder / "00001.jsonl").write_text("")
    with pytest.raises(UserError, match="is damaged"):
        read("fineweb_edu")


def test_parquet_is_read_and_resumed_by_row_group(hub, read, monkeypatch):
    monkeypatch.setattr(hub_module, "PART_BYTES", 20_000)
    pages = [random.Random(number).randbytes(2500).hex() for number in range(1000)]
    hub.publish("a/large", {"train.parquet": (file := parquet([{"text": page} for page in pages], row_group_size=20))})

    def share_fetched(wanted):
        hub.bytes_sent = 0
        assert read("mine", id="a/large", max_tokens=wanted * 5000 // BYTES_PER_TOKEN) == pages[:wanted]
        return hub.bytes_sent / len(file)

    assert share_fetched(30) < 0.2
    assert share_fetched(910) < 1.1
    assert share_fetched(1000) < 0.2


def test_a_half_done_download_of_the_first_release_goes_on_with_the_same_rows(hub, tmp_path):
    """The stream of `datasets` wrote those parts. It casts to the card's types, and fills in absent columns."""
    features = [{"name": "text", "dtype": "string"}, {"name": "id", "dtype": "string"}]
    files = {"README.md": f"---\ndataset_info: {json.dumps({'features': features})}\n---\n".encode()}
    files["train-0.parquet"] = parquet([{"id": number, "text": PAGES[number]} for number in range(7)], row_group_size=2)
    files["train-1.parquet"] = parquet([{"text": PAGES[7]}])
    commit = hub.publish("a/b", files)
    rows = [{"text": PAGES[number], "id": str(number) if number < 7 else None} for number in range(8)]
    (folder := tmp_path / "a-b-e17f680846fc").mkdir()
    size = (folder / "00000.jsonl").write_bytes(json_lines(rows[:3]))
    progress = {"commit": commit, "file": 0, "row": 3, "complete": False, "part_sizes": [size]}
    (folder / "progress.json").write_text(json.dumps(progress))

    parts = list(hub_module.download_parts(hub_module.HubSplit("a/b", None, "train", None), tmp_path, ""))
    assert parts[0] == folder / "00000.jsonl"
    assert [json.loads(line) for part in parts for line in part.read_bytes().splitlines()] == rows


@pytest.mark.skipif(version("huggingface_hub").startswith("1."), reason="it does not repeat a listing that failed")
def test_a_silent_hub_is_not_waited_for_after_a_connection_error(hub, read, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    commit = hub.publish("a/b", {"train.jsonl": json_lines([{"text": "A."}])})
    hub.fail(f"tree/{commit}", "refuse", times=1)
    hub.fail(f"tree/{commit}", "stall", times=1)
    assert read("mine", id="a/b") == ["A."]
    assert hub.fetched(f"tree/{commit}") >= 3 and not hub.waited_for_ever


def test_a_hub_that_is_busy_at_first_is_asked_again(hub, read):
    hub.publish("a/b", {"train.jsonl": json_lines([{"text": "A."}])})
    hub.fail("a/b/revision/main", 429, times=2)
    assert read("mine", id="a/b") == ["A."]
    assert hub.fetched("a/b/revision/main") >= 3


def test_wikitext_articles_span_files(hub, read):
    lines = ["", " = One = \n", "", " It 's well @-@ known . \n", " More . \n", "", " = Two = \n", "", " End . \n"]
    files = {"README.md": card(**{"wikitext-103-raw-v1": {"train": "103/train-*", "test": "103/test-*"}})}
    for name, part in {"train-0": lines[:4], "train-1": lines[4:], "test-0": [" Held out . \n"]}.items():
        files[f"103/{name}.parquet"] = parquet([{"text": line} for line in part])
    hub.publish("Salesforce/wikitext", files)
    assert read("wikitext") == ["One\n\nIt's well-known.\n\nMore.", "Two\n\nEnd."]


def test_tinystories(hub, read):
    texts = {"train-0": ["Tom said, â€œHi!â€\n", ""], "train-1": ["Sue ran."], "validation-0": ["Held out."]}
    files = {f"data/{name}.parquet": parquet([{"text": text} for text in part]) for name, part in texts.items()}
    hub.publish("roneneldan/TinyStories", files)
    assert read("tinystories") == ["Tom said, “Hi!”", "Sue ran."]
    with pytest.raises(UserError, match=r"no column 'story'.*'text'"):
        read("tinystories", column="story")


def test_gutenberg(hub, read):
    book = "Terms.\r\n*** START OF THE PROJECT GUTENBERG EBOOK A ***\r\n\r\nA tale.\r\n\r\nEnd of Project Gutenberg's A"
    files = {
        f"books-{number}.jsonl.gz": gzip.compress(json_lines([{"id": "1", "text": text, "metadata": {"title": "A"}}]))
        for number, text in enumerate([book, "", "Another."])
    }
    hub.publish("common-pile/project_gutenberg", files)
    assert read("gutenberg") == ["A tale.", "Another."]


def test_dolly(hub, read):
    rows = [
        {"instruction": "Who?", "context": "Ada wrote it.", "response": "Ada.", "category": "closed_qa"},
        {"instruction": "Why?", "context": "", "response": "", "category": "open_qa"},
        {"instruction": "Hi", "context": "", "response": "Hello", "category": "open_qa"},
    ]
    hub.publish("databricks/databricks-dolly-15k", {"databricks-dolly-15k.jsonl": json_lines(rows)})
    dropped = Dropped()
    assert read("dolly", "chat", dropped) == [chat("Who?\n\nAda wrote it.", "Ada."), chat("Hi", "Hello")]
    assert dropped.total() == 1


def test_smoltalk(hub, read):
    chats = [chat("a", "b", "c", "d"), [], chat("e", "f")]
    files = {f"data/train-{n}.parquet": parquet([{"messages": m} for m in chats[n * 2 :][:2]]) for n in range(2)}
    hub.publish("HuggingFaceTB/smol-smoltalk", files)
    assert read("smoltalk", "chat") == [chats[0], chats[2]]


def test_oasst1_trees_span_files_and_parts(hub, read, monkeypatch):
    monkeypatch.setattr(hub_module, "PART_BYTES", 1)

    def message(name, parent, rank=None, lang="en"):
        role = "assistant" if parent else "prompter"
        values = {"message_id": name, "parent_id": parent, "message_tree_id": parent or name, "role": role}
        return values | {"text": name, "lang": lang, "rank": rank, "deleted": False, "review_result": True}

    first = [message("Why?", None), message("Worse.", "Why?", 1), message("¿Qué?", None, lang="es")]
    second = [message("Best.", "Why?", 0), message("Eso.", "¿Qué?", 0, "es")]
    hub.publish(
        "OpenAssistant/oasst1", {"data/train-0.parquet": parquet(first), "data/train-1.parquet": parquet(second)}
    )
    assert read("oasst1", "chat") == [chat("Why?", "Best.")]
    assert read("oasst1", "chat", languages=["es"]) == [chat("¿Qué?", "Eso.")]


def test_any_data_set_by_config_split_revision_and_column(hub, read, tmp_path, monkeypatch):
    def publish(body):
        rows = [{"title": "A title", "body": body, "scan": b"\xff", "talk": chat("Q", "A")}]
        files = {"README.md": card(en={"train": "other.parquet"}, da={"extra": "da.parquet"})}
        return hub.publish("a/b", files | {"da.parquet": parquet(rows), "other.parquet": parquet([{"body": "No."}])})

    (tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)  # a folder that is named like the data set is not the data set
    settings = {"id": "a/b", "config": "da", "split": "extra", "revision": publish("Old.")}
    publish("New.")
    assert read("mine", column="body", **settings) == ["Old."]
    assert read("mine", "chat", column="talk", **settings) == [chat("Q", "A")]
    with pytest.raises(UserError, match=r"no column 'text'.*'body'"):
        read("mine", column="text", **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"id": "a/missing"}, "no such data set"),
        ({"id": "a/b", "revision": "v9"}, "no such revision"),
        ({"id": "a/b"}, "'en', 'da'.*Set `config`"),
        ({"id": "a/b", "config": "fr"}, "'fr' not found.*'en', 'da'.*Set `config`"),
        ({"id": "a/b", "config": "en", "split": "dev"}, "no split 'dev'.*train"),
        ({"id": "a/gated"}, "it is gated"),
    ],
)
def test_mistakes_are_explained(hub, read, settings, message):
    files = {"README.md": card(en={"train": "0.jsonl"}, da={"train": "0.jsonl"}), "0.jsonl": b'{"text": "A."}\n'}
    hub.publish("a/b", files)
    hub.publish("a/gated", files)
    hub.gated.add("a/gated")
    with pytest.raises(UserError, match=message):
        read("mine", **settings)


def test_without_a_network_the_message_names_the_local_copy(hub, read, capfd):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(UserError, match=r"(?s)connection to .* failed.*--set sft\.sources\.dolly\.path="):
        read("dolly", "chat")
    assert capfd.readouterr().err == ""  # nothing was retried
