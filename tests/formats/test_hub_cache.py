"""Opening a model from the hub's cache, without a network."""

import json

import pytest
from helpers import UserError, open_model
from tiny_transformers import save_model

COMMIT = "a" * 40


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """As `snapshot_download` leaves it when its patterns leave out the README."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--model"
    folder = save_model(repository / "snapshots" / COMMIT)
    listed = {name: {"size": 1, "blob_id": COMMIT} for name in ("README.md", *(file.name for file in folder.iterdir()))}
    for name, text in {
        "refs/main": COMMIT,
        f"trees/{COMMIT}.json": json.dumps({"format_version": 1, "files": listed}),
    }.items():
        (repository / name).parent.mkdir()
        (repository / name).write_text(text)
    return folder


def test_a_cache_without_the_readme_opens(snapshot):
    assert open_model("someone/model").base == {"name": "someone/model", "licence": None}


@pytest.mark.parametrize("name", ["chat_template.jinja", "config.json", "model.safetensors"])
def test_a_needed_file_that_was_never_fetched_is_named(snapshot, name):
    (snapshot / name).unlink()
    with pytest.raises(UserError, match=rf"only in part on this machine.*\({name}\)"):
        open_model("someone/model")
