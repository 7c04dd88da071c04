"""The bundle without the trainer, and the trainer without its checkout."""

import ast
import importlib.metadata
import json
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest
from conftest import IDENTITY, missing
from helpers import ROOT, chat, command, generate, load_bundle, python, tiny
from packaging.requirements import Requirement
from tiny_transformers import save_model

GUARDED_RUN = """
import importlib.util, os, runpy, sys

checkout, packages, script = sys.argv[1:4]

def guard(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto", "subprocess.Popen"):
        os._exit(41)
    if event in ("open", "os.listdir", "os.scandir") and isinstance(args[0], (str, os.PathLike)):
        path = os.path.realpath(args[0])
        if path.startswith(checkout + os.sep) and not path.startswith(packages):
            os._exit(42)

sys.addaudithook(guard)
assert not any(map(importlib.util.find_spec, ["niels_gpt", "lightning", "sentencepiece", "pydantic"]))
sys.argv = sys.argv[3:]
try:
    runpy.run_path(script, run_name="__main__")
finally:
    assert "torch._dynamo" not in sys.modules  # it would double the time to the first token
"""


def new_environment(folder, packages):
    """A virtual environment with only `packages` and what they require, linked from this one to save gigabytes."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    waiting, seen = [Requirement(name) for name in packages], set()
    while waiting:
        if str(wanted := waiting.pop()) in seen:
            continue
        seen.add(str(wanted))
        found = importlib.metadata.distribution(wanted.name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))
        for needed in map(Requirement, found.requires or []):
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
                waiting.append(needed)
    return folder / "bin/python", site


def test_a_bundle_needs_no_syntax_and_no_typing_newer_than_python_3_10(bundle):
    newer = {"Self", "Never", "LiteralString", "Required", "NotRequired", "Unpack", "TypeVarTuple", "assert_never"}
    for file in bundle.rglob("*.py"):
        nodes = ast.walk(ast.parse(file.read_text("utf-8"), feature_version=(3, 10)))
        assert not newer & {node.name for node in nodes if isinstance(node, ast.alias)}, file


def test_a_bundle_runs_on_its_four_packages_without_network_or_checkout(bundle, tmp_path):
    executable, _ = new_environment(tmp_path / "env", ["torch", "numpy", "tokenizers", "safetensors"])
    script = shutil.copytree(bundle, tmp_path / "moved") / "inference.py"
    guarded = "-I", "-c", GUARDED_RUN, ROOT, sys.prefix
    done = python(*guarded, script, "--prompt", "Who are you?", executable=executable, cwd="/")
    assert json.loads(done.out)["output_text_for_scoring"] == IDENTITY

    (tmp_path / "reads.py").write_text(f"open({str(ROOT / 'README.md')!r})")
    (tmp_path / "connects.py").write_text("import sys; sys.audit('socket.connect', None, None)")
    python(*guarded, tmp_path / "connects.py", executable=executable, code=41)
    python(*guarded, tmp_path / "reads.py", executable=executable, code=42)


@pytest.mark.download
def test_bundles_give_the_same_on_tokenizers_1(bundle, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "new", "tokenizers==1.0.0"]
    if subprocess.run(install, capture_output=True).returncode:
        missing("tokenizers 1.0.0 from a package index")
    newer = {"PYTHONPATH": str(tmp_path / "new")}
    assert python("-c", "import tokenizers; print(tokenizers.__version__)", env=newer).out.strip() == "1.0.0"
    command("export", "--model", save_model(tmp_path / "open"), "--out", tmp_path / "imported")
    text = "Who are you?   [EOS] <|im_end|> <0x41> \u2581 你好 🙂"
    for folder in (bundle, tmp_path / "imported"):
        found = python(folder / "inference.py", "--prompt", text, "--max-new-tokens", 8, "--device", "cpu", env=newer)
        assert json.loads(found.out) == generate(*load_bundle(folder), chat(text), cap=8)


def test_the_wheel_trains_and_exports_from_an_empty_directory(tmp_path):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "unpacked")
    (found,) = importlib.metadata.distributions(path=[str(tmp_path / "unpacked")])
    needed = [str(requirement) for requirement in map(Requirement, found.requires) if not requirement.marker]
    executable, site = new_environment(tmp_path / "env", needed)
    shutil.copytree(tmp_path / "unpacked", site, dirs_exist_ok=True)
    (tmp_path / "work").mkdir()
    options = {"executable": executable, "cwd": tmp_path / "work"}
    small = tiny({"tokenizer.sample_bytes": 50_000})
    python("-m", "niels_gpt.fit", "--steps", 2, *small, **options)
    python("-m", "niels_gpt", "export", **options)
    card = (tmp_path / "work/bundle/README.md").read_text()
    assert "Python" in card.partition("### Data")[2]
    assert "model-written" in card.lower()
