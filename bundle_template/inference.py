"""Run this bundle's model: `python inference.py --help`, or `from inference import load_bundle, generate`."""

import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

__all__ = ["generate", "load_bundle"]

_FOLDER = Path(__file__).resolve().parent


def _import_runtime(*modules: str) -> list[ModuleType]:
    """Load `src/` under a name of its own, so that it lives beside your `src` package and other bundles."""
    name = "_niels_gpt_bundle_" + hashlib.sha256(os.fsencode(_FOLDER)).hexdigest()[:16]
    spec = importlib.util.spec_from_loader(name, loader=None, is_package=True)
    assert spec is not None
    spec.submodule_search_locations = [str(_FOLDER / "src")]
    sys.modules[name] = importlib.util.module_from_spec(spec)
    # Third-party packages come first: they may keep their bytecode, while the bundle stays as it was exported.
    for package in ("torch", "tokenizers", "safetensors.torch"):
        importlib.import_module(package)
    previous, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return [importlib.import_module(f"{name}.{module}") for module in modules]
    except (ImportError, SyntaxError) as error:
        raise ImportError(f"The code in {_FOLDER / 'src'} is damaged ({error}). Copy or export it again.") from None
    finally:
        sys.dont_write_bytecode = previous


try:
    _bundle, _generation, _command = _import_runtime("bundle", "generation", "command")
except ImportError as error:
    if __name__ != "__main__":
        raise
    cure = f". Run: pip install -r {_FOLDER / 'requirements-inference-tested.txt'}" if error.name else ""
    print(f"{error}{cure}", file=sys.stderr)
    sys.exit(2)

load_bundle = _bundle.load_bundle
generate = _generation.generate

if __name__ == "__main__":
    sys.exit(_command.main(_FOLDER))
