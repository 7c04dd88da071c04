"""The flags of `fit` and `prepare`, and what they mean for the settings."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from pydantic_core import to_jsonable_python

from niels_gpt.common.cli import CommandParser
from niels_gpt.common.paths import Data, PathLike, Paths, absolute_path, as_strings, user_path
from niels_gpt.config.files import describe_presets, parse_yaml
from niels_gpt.config.rewards import GivenRewards
from niels_gpt.config.settings import BUDGETS, Values, validated
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model_code import ModelCode

MAX_SEPARATE_PATHS = 10
NOTES_WEIGHT = 0.1
TEXT_KEYS = (
    *("path", "id", "config", "split", "revision", "credit", "init", "data_dir"),
    *("column", "prompt_columns", "answer_column", "system", "encoding"),
)
SOURCE_FLAGS = {
    "text": "text to pretrain on, instead of the preset's",
    "val_text": "text to validate on, instead of a held-out part",
    "chat": "chats to fine-tune on, instead of the preset's",
    "val_chat": "chats to validate on, instead of a held-out part",
    "preferences": "pairs of a chosen and a rejected answer, for DPO",
    "val_preferences": "pairs to validate on, instead of a held-out part",
    "prompts": "prompts whose answers --reward scores, for GRPO",
    "val_prompts": "prompts to validate on, instead of a held-out part",
    "notes": "Roam, Obsidian or Markdown notes that join the mix",
}


class Flags(TypedDict, total=False):
    """The flags of `fit` and `prepare` as keywords of the API. None is the same as leaving one out."""

    stage: str | None
    run_dir: PathLike | None
    data_dir: PathLike | None
    text: Data
    val_text: Data
    chat: Data
    val_chat: Data
    preferences: Data
    val_preferences: Data
    prompts: Data
    val_prompts: Data
    reward: GivenRewards
    notes: Paths
    prompt_column: str | Sequence[str] | None
    answer_column: str | Sequence[str] | None
    system: str | None
    encoding: str | None
    steps: int | None
    time: str | float | None
    init: PathLike | None
    model_code: PathLike | None
    restart: bool
    overrides: Mapping[str, Any] | Sequence[str] | None  # by dotted key, or as `--set` spells them


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt-column", metavar="C", action="append", help="a table's column that holds the user's turn")
    add("--answer-column", metavar="C", action="append", help="the column that holds the answer (several: as JSON)")
    add("--system", metavar="TEXT", help="a system turn for chats that have none")
    add("--encoding", metavar="NAME", help="the encoding of the files, where the detected one is wrong")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--model` and `--model-code` to a command that runs a trained model."""
    kinds = "a run (default: the newest), checkpoint, bundle, Transformers folder or hub id"
    parser.add_argument("--model", metavar="M", help=kinds)
    add_model_code_flag(parser)


def add_model_code_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model-code", metavar="FILE", help="a Python file whose modify(model) changes the model")


def read_model_code(path: PathLike | None) -> ModelCode | None:
    return None if path is None else ModelCode.read(user_path(path))


def training_parser(name: str, description: str | None, *examples: str) -> CommandParser:
    parser = CommandParser(name, description, *examples)
    parser.usage = "%(prog)s [options]"
    parser.appendix = "\npresets:\n" + "".join(f"  {name:12}{line}\n" for name, line in describe_presets().items())
    add = parser.add_argument
    add("--stage", choices=[*STAGES, "all"], default="all", help="what to train (default: all, one after the other)")
    add("--config", metavar="NAME|FILE", help="a preset or a YAML file (default: quickstart)")
    add("--run-dir", metavar="DIR", help="the folder of checkpoints and logs (default: runs/<config name>)")
    add("--data-dir", metavar="DIR", help="tokenizer and caches, which runs may share (default: <run-dir>/data)")
    for flag, what in SOURCE_FLAGS.items():
        add(
            f"--{flag.replace('_', '-')}", metavar="PATH", action="extend", nargs="+", help=f"{what} (files or folders)"
        )
    add("--reward", metavar="FILE:NAME", action="append", help="a function that scores answers, or exact_match")
    add_reading_flags(parser)
    add("--steps", metavar="N", type=int, help="optimizer steps of each stage")
    add("--time", metavar="90s|30m|8h", help="time for all the command's work, summed over resumes")
    add("--init", metavar="M", help="start from a run, checkpoint, bundle, Transformers folder or hub id")
    add_model_code_flag(parser)
    add("--restart", action="store_true", help="move the run aside and start anew (with --stage sft, that stage)")
    add("--set", dest="overrides", metavar="KEY=VALUE", action="append", help="a setting, such as model.n_layers=4")
    return parser


def check_flags(flags: Flags) -> None:
    """Refuse an unknown keyword or stage from the API, as the parser does on the command line."""
    if unknown := flags.keys() - Flags.__annotations__.keys():
        raise UserError(f"Unknown keyword {min(unknown)}. Use overrides= or one of {', '.join(Flags.__annotations__)}.")
    if flags.get("stage") not in (*STAGES, "all", None):
        raise UserError(f"stage must be {', '.join(STAGES)} or all, not {flags['stage']!r}.")


def overrides_of(flags: Flags) -> Values:
    given = flags.get("overrides") or {}
    if isinstance(given, Mapping):
        return to_jsonable_python(dict(given), fallback=str)
    return dict(map(parse_override, as_strings(given)))


def parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise UserError(f"--set {text} is not of the form KEY=VALUE, such as model.n_layers=4")
    if key.rpartition(".")[2] in TEXT_KEYS and value not in ("null", "") and not value.startswith("["):
        return key, value
    return key, parse_yaml(value, f"The value of --set {key}")


def apply_data_flags(values: Values, flags: Mapping[str, Any]) -> None:
    """Put the flags that name sources, their columns, `--init` and `--data-dir` into `values`."""
    columns = {
        "prompt_columns": as_strings(flags.get("prompt_column")),
        "answer_column": as_strings(flags.get("answer_column")),
    }
    for stage in STAGES.values():
        section = values[stage.name]
        notes = section["sources"].get("notes")
        for key, prefix in (("sources", ""), ("val_sources", "val_")):
            if paths := as_strings(flags.get(prefix + stage.content)):
                section[key] = _as_sources(paths, prefix.replace("_", "-"), section[key])
        if stage.content == "text" and (paths := as_strings(flags.get("notes"))):
            notes = (notes or {"weight": NOTES_WEIGHT}) | {"path": paths}
        if notes and notes["path"]:
            section["sources"]["notes"] = notes
        options = {"encoding": flags.get("encoding")}
        options |= {"system": flags.get("system")} if stage.content != "text" else {}
        options |= columns if stage.content in ("chat", "prompts") else {}
        for source in (*section["sources"].values(), *section["val_sources"].values()):
            if source["path"]:
                source |= {key: value for key, value in options.items() if value}
    values |= {key: os.fspath(flags[key]) for key in ("init", "data_dir") if flags.get(key) is not None}


def _as_sources(paths: list[str], prefix: str, earlier: Values) -> Values:
    """Return a source for each path, named after its file. Many paths, as from a wildcard, make one source."""
    sources: Values = {}
    for group in [paths] if len(paths) > MAX_SEPARATE_PATHS else [[path] for path in dict.fromkeys(paths)]:
        stem = Path(group[0]).absolute().name.lstrip(".").partition(".")[0] if len(group) == 1 else ""
        stem = "" if user_path(group[0]).absolute() == Path.home() else stem  # or reports would show the user's name
        name = base = prefix + (re.sub(r"[^\w-]+", "_", stem)[:40] or "files")
        while name in sources or name == "notes":  # that name belongs to --notes
            name = f"{base}-{len(sources) + 1}" if name == base else f"{name}_"
        named_again = name in earlier and earlier[name]["path"] == list(map(absolute_path, group))
        sources[name] = earlier[name] if named_again else {"kind": "files", "path": group}
    return sources


def budget_overrides(flags: Flags, stages: list[StageName], overrides: Values) -> Values:
    """Return each stage's budget by dotted keys. One given by a flag or `--set` replaces all three earlier ones."""
    steps, time = flags.get("steps"), flags.get("time")
    budgets: Values = {
        name: dict.fromkeys(BUDGETS)
        for name in STAGES
        if any(overrides.get(f"{name}.{budget}") is not None for budget in BUDGETS)
    }
    if steps is not None or time is not None:
        budgets |= {name: {"steps": steps, "time": time, "epochs": None} for name in stages}
    if time is not None and len(stages) > 1:
        seconds = validated({stages[0]: {"time": time}}, "--time").stage(stages[0]).time or 0
        for stage in (STAGES[name] for name in stages):
            share = stage.time_share / sum(STAGES[name].time_share for name in stages)
            budgets[stage.name] |= {"time": seconds * share} | stage.budget_within_time
    return {f"{name}.{key}": value for name, budget in budgets.items() for key, value in budget.items()}
