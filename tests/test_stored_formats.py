"""What an earlier release stored must keep opening. `stored/format-N.zip` is never regenerated.

Each holds a tiny run of 10 steps a stage, its bundle, and `answer.json`: what that bundle then said to "Hello".
"""

import json
import shutil

import pytest
from helpers import ROOT, chat, command, python, read_json

from niels_gpt.formats.loading import open_model
from niels_gpt.runtime.generation import generate


@pytest.fixture(params=["format-1.zip"])
def stored(request, tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored" / request.param, tmp_path)
    return tmp_path


@pytest.mark.parametrize("model", ["run", "run/sft/last.ckpt", "bundle"])
def test_a_stored_model_gives_its_answer(stored, model):
    saved, expected = open_model(str(stored / model)), read_json(stored / "answer.json")
    assert expected.items() <= generate(saved.model, saved.tokenizer.runtime, chat("Hello"), 8, "fp32_math").items()


def test_a_stored_run_trains_on_from_its_caches_and_exports(stored):
    for stage in ("sft", "pretrain"):
        log = command("fit", "--run-dir", stored / "run", "--stage", stage, "--steps", 12).err
        assert "resuming from step 10" in log
        assert "Tokenizing" not in log
    command("export", "--run-dir", stored / "run", "--out", stored / "bundle")
    assert json.loads(python(stored / "bundle/inference.py", "--prompt", "Hello").out)["generated_token_ids"]
