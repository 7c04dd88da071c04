"""Write the manual's tables of flags, settings and functions from the code: make docs

Each table replaces what stands between `<!-- generated: NAME -->` and `<!-- end -->` in a page.
"""

import argparse
import ast
import importlib
import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from lightning.pytorch import Callback, LightningDataModule, LightningModule
from pydantic import BaseModel

from niels_gpt import api
from niels_gpt.__main__ import COMMANDS
from niels_gpt.config.settings import ModelSettings, Settings, SourceSettings
from niels_gpt.config.stages import STAGES
from niels_gpt.training import public

DOCS = Path(__file__).parent
LONGEST_DEFAULT = 30  # characters; a longer one is left to the description

Row = Sequence[str]


def table(header: Row, rows: Iterable[Row]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def summary(docstring: str | None) -> str:
    """Return the first paragraph on one line."""
    return " ".join(inspect.cleandoc(docstring or "").partition("\n\n")[0].split())


def flag_row(action: argparse.Action) -> Row:
    value = action.metavar or "|".join(action.choices or [])
    spelling = " ".join([*action.option_strings, str(value)]).strip()
    return f"`{spelling}`", (action.help or "").replace("%%", "%").replace("<", "&lt;")


def commands() -> Iterator[str]:
    """A flag that an earlier command has with the same meaning is only named."""
    described: set[Row] = set()
    for name in COMMANDS:
        parser = importlib.import_module(f"niels_gpt.{name}").parser()
        rows = [flag_row(action) for action in parser._actions if action.dest != "help"]
        yield f"## `{name}`\n\n{summary(parser.description)}\n\n    {parser.examples[0]}"
        if new := [row for row in rows if row not in described]:
            yield table(["Flag", "Meaning"], new)
        if shared := [row[0].strip("`").split()[0] for row in rows if row in described]:
            yield "It also takes " + ", ".join(f"`{flag}`" for flag in shared) + ", as above."
        described.update(rows)


def field_docstrings(section: type[BaseModel]) -> dict[str, str]:
    """Return the docstring under each field, inherited ones included."""
    found = {}
    for parent in reversed(section.__mro__[: section.__mro__.index(BaseModel)]):
        (definition,) = ast.parse(inspect.getsource(parent)).body
        for field, after in pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[ast.unparse(field.target)] = summary(ast.literal_eval(after.value))
    return found


def spelled(value: Any) -> str:
    """Return a value as `--set` takes it, or nothing if it is empty or long."""
    value = ", ".join(value) if isinstance(value, dict) else value
    text = value if isinstance(value, str) else json.dumps(value).removesuffix(".0")
    return "" if value in (None, [], "") or len(text) > LONGEST_DEFAULT else f"`{text}`"


def choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) if get_origin(part) is Literal for choice in get_args(part)]


def setting(section: type[BaseModel], key: str) -> tuple[str, str]:
    """Return the default and the meaning. A field without a docstring raises KeyError."""
    field, meaning = section.model_fields[key], field_docstrings(section)[key]
    if values := choices(field.annotation):
        meaning += f" Values: {', '.join(map(spelled, values))}."
    return spelled(field.default), meaning


def setting_rows(section: type[BaseModel], prefix: str = "") -> Iterator[Row]:
    for key, field in section.model_fields.items():
        if not isinstance(field.default, BaseModel):
            yield f"`{prefix}{key}`", *setting(section, key)
        elif key not in (*STAGES, "model"):
            yield from setting_rows(type(field.default), f"{key}.")


def stage_rows(of_all: bool) -> Iterator[Row]:
    """Yield a row for each key that all stages have, or for each that only some have."""
    sections = {name: type(Settings.model_fields[name].default) for name in STAGES}
    for key in dict.fromkeys(key for section in sections.values() for key in section.model_fields):
        entries = {name: setting(section, key) for name, section in sections.items() if key in section.model_fields}
        if of_all and len(entries) == len(STAGES):
            first, meaning = next(iter(entries.values()))
            others = [f"{name}: {default or 'none'}" for name, (default, _) in entries.items() if default != first]
            yield f"`{key}`", "; ".join([first, *others]), meaning
        elif not of_all and len(entries) < len(STAGES):
            for entry in dict.fromkeys(entries.values()):
                yield ", ".join(f"`{name}.{key}`" for name in entries if entries[name] == entry), *entry


def settings() -> Iterator[str]:
    header = "Key", "Default", "Meaning"
    yield "## General settings"
    yield table(header, setting_rows(Settings))
    yield "## Settings of the model"
    yield (
        "These go under `model.`, and are the keys of a bundle's `config.json`. Those without a default follow from "
        "the others, or are off. After training, only `dropout` can change."
    )
    defaults = {key: spelled(field.default) for key, field in ModelSettings.model_fields.items()}
    yield ", ".join(f"`{key}` ({default})" if default else f"`{key}`" for key, default in defaults.items()) + "."
    yield "## Settings of every stage"
    yield "These go under the stage's name, as in `pretrain.lr` or `sft.lr`."
    yield table(header, stage_rows(of_all=True))
    yield "## Settings of one stage"
    yield table(header, stage_rows(of_all=False))
    yield "## Settings of a source"
    yield "These go under the source's name, as in `pretrain.sources.books.weight`."
    yield table(header, setting_rows(SourceSettings))


def functions_and_classes() -> Iterator[str]:
    members = {name: getattr(api, name) for name in dir(api) if not name.startswith("_")}
    functions = {name: member for name, member in members.items() if inspect.isfunction(member)}
    functions = {name: member for name, member in functions.items() if member.__module__.count(".") == 1}
    yield table(["Function", "Purpose"], ((f"`{name}`", summary(each.__doc__)) for name, each in functions.items()))
    for kind, base in {"Modules": LightningModule, "Data modules": LightningDataModule, "Callbacks": Callback}.items():
        names = [name for name in public.__all__ if issubclass(getattr(api, name), base)]
        yield f"{kind}: " + ", ".join(f"`{name}`" for name in names) + "."


GENERATORS = {"commands": commands, "settings": settings, "api": functions_and_classes}


def regenerated(page: str) -> str:
    def fill(match: re.Match[str]) -> str:
        return "\n\n".join([f"<!-- generated: {match[1]} -->", *GENERATORS[match[1]](), "<!-- end -->"])

    return re.sub(r"<!-- generated: (\w+) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(regenerated(path.read_text("utf-8")), "utf-8")
