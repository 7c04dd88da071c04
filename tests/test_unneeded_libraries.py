"""Training on plain text and chats, evaluating, and exporting a bundle need few of the required libraries."""

import json
import sys

from helpers import ROOT, TINY, python
from packaging.requirements import Requirement
from test_isolation import new_environment
from test_requirements import REQUIRED

DOCUMENT_READERS = {"inscriptis", "mammoth", "openpyxl", "pypdfium2"}  # sacrebleu needs lxml too
UNNEEDED = {"datasets", "gguf", "jsonschema", *DOCUMENT_READERS}
TRAIN_EVALUATE_EXPORT = """
import json, sys
from niels_gpt import api

text, chat, settings = sys.argv[1:]
api.fit(text=text, chat=chat, steps=2, run_dir="run", overrides=json.loads(settings))
api.evaluate(model="run", text=text, chat=chat, limit=2, device="cpu")
api.export(model="run/sft/last.ckpt", out="bundle")
print(*sys.modules)
"""


def imported_modules(executable, folder, text, chat):
    arguments = "-c", TRAIN_EVALUATE_EXPORT, text, chat, json.dumps(TINY)
    return set(python(*arguments, executable=executable, cwd=folder, env={"PYTHONPATH": str(ROOT)}).out.split())


def test_they_are_not_imported(tmp_path, text_folder, chat_file):
    modules = imported_modules(sys.executable, tmp_path, text_folder, chat_file)
    assert "lightning" in modules
    assert modules & UNNEEDED == set()


def test_they_may_be_absent(tmp_path, text_folder, chat_file):
    requirements = [each for each in map(Requirement, REQUIRED) if not each.marker or each.marker.evaluate()]
    executable, site = new_environment(tmp_path / "env", {each.name for each in requirements} - UNNEEDED)
    assert not {path.name for path in site.iterdir()} & UNNEEDED
    imported_modules(executable, tmp_path, text_folder, chat_file)
    assert (tmp_path / "bundle/model.safetensors").is_file()
