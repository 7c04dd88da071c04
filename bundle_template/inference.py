"""Run this bundle's model: `python inference.py --help`, or `from inference import load_bundle, generate`."""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
import threading
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

__all__ = ["generate", "load_bundle"]

_FOLDER = Path(__file__).resolve().parent
_importing = threading.Lock()


def load_bundle(path: str | Path) -> tuple[Any, Any]:
    """The model, on the CPU and in eval mode, and its tokenizer. A damaged bundle raises ValueError."""
    return _runtime().bundle.load_bundle(path)


def generate(
    model: Any, tokenizer: Any, messages: list[dict[str, str]], cap: int | None = None, profile: str | None = None
) -> dict[str, Any]:
    """Answer a chat with at most `cap` tokens, on the model's device. Bad input raises ValueError."""
    return _runtime().generation.generate(model, tokenizer, messages, cap, profile)


@cache
def _runtime() -> SimpleNamespace:
    """Load `src/` under a name of its own, so that it lives beside your `src` package and other bundles."""
    _verify_code()
    for package in ("torch", "numpy", "tokenizers", "safetensors.torch"):
        importlib.import_module(package)  # here, so that they may keep their bytecode
    name = "_niels_gpt_bundle_" + hashlib.sha256(os.fsencode(_FOLDER)).hexdigest()[:16]
    spec = importlib.util.spec_from_loader(name, loader=None, is_package=True)
    assert spec is not None
    spec.submodule_search_locations = [str(_FOLDER / "src")]
    with _importing:
        sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
        previous, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # the bundle stays as it was exported
        try:
            parts = ("bundle", "generation", "command")
            return SimpleNamespace(**{part: importlib.import_module(f"{name}.{part}") for part in parts})
        finally:
            sys.dont_write_bytecode = previous


def _verify_code() -> None:
    """`src/` verifies everything else, but damaged code must not run at all."""
    sums = _FOLDER / "SHA256SUMS"
    text = sums.read_text("utf-8-sig", errors="replace") if sums.is_file() else ""
    if not (listed := re.findall(r"^([0-9a-f]{64}) [ *](?:\./)?(src/\w+\.py)$", text, re.MULTILINE)):
        raise ValueError(f"{sums} is missing or damaged. Copy or export the bundle again.")
    for digest, name in listed:
        if not (_FOLDER / name).is_file() or hashlib.sha256((_FOLDER / name).read_bytes()).hexdigest() != digest:
            raise ValueError(f"{_FOLDER / name} is missing or does not match its checksum. Copy or export it again.")


def _main() -> int:
    try:
        command = _runtime().command
    except ValueError as error:
        print(error, file=sys.stderr)
    except ImportError as error:
        print(f"{error}. Run: pip install -r {_FOLDER / 'requirements-inference-tested.txt'}", file=sys.stderr)
    else:
        return command.main(_FOLDER)
    return 2


if __name__ == "__main__":
    sys.exit(_main())
