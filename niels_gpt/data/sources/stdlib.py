"""Reads text that every Python has: the standard library's docstrings and help topics. Nothing is imported."""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from niels_gpt.data.records import Record
from niels_gpt.runtime.errors import UserError

_NO_DOCUMENTATION = {"test", "tests", "encodings", "pydoc_data"}
_OPTIONAL = {"ensurepip", "idlelib", "lib2to3", "turtledemo", "turtle", "tkinter"}  # some distributions leave them out
_SKIPPED = _NO_DOCUMENTATION | _OPTIONAL
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def read_stdlib() -> Iterator[Record]:
    root = Path(sysconfig.get_path("stdlib"))
    modules = _modules(root)
    if not modules:
        raise UserError(f"This Python has no source files in {root}. Give text of your own with --text.")
    yield from _topics(root / "pydoc_data" / "topics.py")
    for name, path in modules:
        if text := "\n\n".join(_docstrings(name, ast.parse(path.read_bytes()))):
            yield Record(text, f"module {name}")


def _modules(root: Path) -> list[tuple[str, Path]]:
    modules = []
    for name in sys.stdlib_module_names - _SKIPPED:
        for path in (*root.glob(f"{name}.py"), *(root / name).rglob("*.py")):
            parts = path.relative_to(root).with_suffix("").parts
            if _SKIPPED.isdisjoint(parts):
                modules.append((".".join(parts).removesuffix(".__init__"), path))
    return sorted(modules)


def _topics(path: Path) -> Iterator[Record]:
    if not path.is_file():
        return
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Assign):
            for topic, text in sorted(ast.literal_eval(node.value).items()):
                yield Record(text.strip(), f"help topic {topic}")


def _docstrings(name: str, node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    """Yield each docstring under the name of what it describes, in the order of the source."""
    if text := (ast.get_docstring(node) or "").strip():
        # An escape in a docstring can spell a lone surrogate or a carriage return.
        text = text.encode(errors="backslashreplace").decode().replace("\r", "\\r")
        yield f"{name}\n{text}"
    for child in node.body:
        if isinstance(child, _DEFINITIONS):
            yield from _docstrings(child.name if isinstance(node, ast.Module) else f"{name}.{child.name}", child)
