"""Run this bundle's model: `python inference.py --help`, or `from inference import load_bundle, generate`.

The functions raise ValueError for bad input or a damaged bundle. They compute on the model's device, and `options`
stands for stop, confidence, logprobs, temperature, top_k, top_p, min_p, repetition_penalty and seed. With a chat, they
also take `choices` or `schema`, and `tools` if the model has tool turns. README.md has the details.
"""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path
from typing import Any

__all__ = ["complete", "generate", "generate_batch", "load_bundle", "stream"]

_FOLDER = Path(__file__).resolve().parent
_Chat = list[dict[str, Any]]


def load_bundle(path: str | Path, quantize: str | None = None) -> tuple[Any, Any]:
    """Return the model, on the CPU and in eval mode, and its tokenizer. `quantize` may be "int8"."""
    loaded = _module("bundle").load_bundle(path, quantize)
    _module("generation")  # now, while the folder is as it was verified
    return loaded


def generate(
    model: Any, tokenizer: Any, messages: _Chat, cap: int | None = None, profile: str | None = None, **options: Any
) -> dict[str, Any]:
    """Answer a chat with at most `cap` tokens."""
    return _module("generation").generate(model, tokenizer, messages, cap, profile, **options)


def generate_batch(
    model: Any, tokenizer: Any, chats: list[_Chat], cap: int | None = None, profile: str | None = None, **options: Any
) -> list[dict[str, Any]]:
    """Answer each chat as `generate` does, in less time."""
    return _module("generation").generate_batch(model, tokenizer, chats, cap, profile, **options)


def complete(
    model: Any, tokenizer: Any, text: str, cap: int | None = None, profile: str | None = None, **options: Any
) -> dict[str, Any]:
    """Continue a document that begins with `text`."""
    return _module("generation").complete(model, tokenizer, text, cap, profile, **options)


def stream(
    model: Any,
    tokenizer: Any,
    messages: _Chat | str,
    cap: int | None = None,
    profile: str | None = None,
    **options: Any,
) -> Iterator[str]:
    """Yield the text of `generate` or, for a string, of `complete`, as it comes. Then `.result` holds the rest."""
    return _module("generation").stream(model, tokenizer, messages, cap, profile, **options)


def _module(name: str) -> Any:
    return importlib.import_module(f"{_package()}.{name}")


class _SourceOnly(SourceFileLoader):
    """Neither writes bytecode, so that the bundle stays as it was exported, nor reads any, which has no checksum."""

    def get_code(self, fullname: str) -> Any:
        return self.source_to_code(self.get_data(self.path), self.path)


@cache
def _package() -> str:
    """Give `src/` a name of its own, so that it lives beside your `src` package and other bundles."""
    _verify_code()
    name, source = "_niels_gpt_bundle_" + hashlib.sha256(os.fsencode(_FOLDER)).hexdigest()[:16], str(_FOLDER / "src")
    spec = importlib.util.spec_from_loader(name, loader=None, is_package=True)
    assert spec is not None
    spec.submodule_search_locations = [source]
    sys.path_importer_cache[source] = FileFinder(source, (_SourceOnly, [".py"]))
    sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    return name


def _verify_code() -> None:
    """Check the code's checksums before any of it runs. It verifies the other files itself."""
    sums = _FOLDER / "SHA256SUMS"
    text = sums.read_text("utf-8-sig", errors="replace") if sums.is_file() else ""
    if not (listed := re.findall(r"^([0-9a-f]{64}) [ *](?:\./)?(src/\w+\.py)$", text, re.MULTILINE)):
        raise ValueError(f"{sums} is missing or damaged. Copy or export the bundle again.")
    for digest, name in listed:
        if not (_FOLDER / name).is_file() or hashlib.sha256((_FOLDER / name).read_bytes()).hexdigest() != digest:
            raise ValueError(f"{_FOLDER / name} is missing or does not match its checksum. Copy or export it again.")


def _main() -> int:
    try:
        _package()
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    try:
        return _module("cli").main(_FOLDER)
    except ImportError as error:
        print(f"{error}. Run: pip install -r {_FOLDER / 'requirements-inference-tested.txt'}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(_main())
