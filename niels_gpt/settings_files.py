"""Reading presets, YAML files and the values of `--set`."""

import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar

import yaml

from niels_gpt.resources import CONFIGS
from niels_gpt.runtime.errors import UserError, read_json
from niels_gpt.settings import parse_duration

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_VALUES = 100_000  # with YAML aliases expanded
RECORD_KEY = "record"  # in resolved_settings.json: what was found, as opposed to what was set

Values = dict[str, Any]


class _Loader(yaml.SafeLoader):
    """YAML as people expect it: `1e-3` is a number, `no` and `1:30` are text, and a repeated key is an error."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (text := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {text!r} appears twice", problem_mark=key.start_mark)
            seen.add(text)
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,30})",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def parse_yaml(text: str | bytes, origin: object) -> Any:
    try:
        values = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, KeyError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        raise UserError(f"{origin}{f', line {mark.line + 1},' if mark else ''} is not valid YAML: {problem}") from None
    waiting = [(values, 0)]
    for _ in range(MAX_CONFIG_VALUES):
        value, depth = waiting.pop()
        children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        waiting += [(child, depth + 1) for child in children]
        if not waiting:
            return values
        if depth > 16:
            break
    raise UserError(f"{origin} is too large or nested too deeply to be settings")


def preset_names() -> list[str]:
    return sorted(file.stem for file in CONFIGS.glob("*.yaml"))


def read_config(config: str) -> Values:
    """The values that a preset or a file names, over those of the preset that it `extends`."""
    path = CONFIGS / f"{config}.yaml" if config in preset_names() else Path(os.path.expanduser(config))  # noqa: PTH111
    if not path.is_file():
        nearest = "".join(f" Did you mean {name}?" for name in get_close_matches(config, preset_names(), 1))
        raise UserError(f"--config {config} is neither a file nor a preset ({', '.join(preset_names())}).{nearest}")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is larger than the limit of 1 MiB for settings")
    # JSON is nearly YAML, but YAML would not join its surrogate pairs.
    values = read_json(path) if path.suffix == ".json" else parse_yaml(path.read_bytes(), path) or {}
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold lines of `key: value`")
    values.pop(RECORD_KEY, None)
    if (base := values.pop("extends", None)) is None:
        return values
    if base not in preset_names():
        raise UserError(f"{path}: `extends` must name a preset ({', '.join(preset_names())}), not {base!r}")
    return merged(read_config(base), values)


def merged(base: Values, changes: Values, *, whole_sources: bool = False) -> Values:
    """`changes` over `base`, section by section. With `whole_sources`, a list of sources replaces the other."""
    result = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict) and not (whole_sources and _lists_sources(key)):
            value = merged(base[key], value, whole_sources=whole_sources)
        result[key] = value
    return result


def changes_since(old: Values, new: Values) -> Values:
    """What `new` names and `old` had otherwise."""
    changed = {key: value for key, value in new.items() if key not in old or old[key] != value}
    for key, value in changed.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict) and not _lists_sources(key):
            changed[key] = changes_since(old[key], value)
    return changed


def without_withdrawn(values: Values, old: Values, new: Values) -> Values:
    """`values` without what they have from the config `old` and `new` no longer names. That takes its default again."""
    kept = dict(values)
    for key, given in old.items():
        if isinstance(given, dict) and isinstance(kept.get(key), dict) and not _lists_sources(key):
            kept[key] = without_withdrawn(kept[key], given, new[key] if isinstance(new.get(key), dict) else {})
        elif key not in new and key in kept and _still_as_given(key, kept[key], given):
            del kept[key]
    return kept


def _still_as_given(key: str, value: Any, given: Any) -> bool:
    if _lists_sources(key):
        return value.keys() == {name for name, source in given.items() if source is not None}
    if isinstance(given, str) and key.endswith("time"):
        return value == parse_duration(given)
    return value in (given, [given]) or (isinstance(given, str) and value == os.path.abspath(given))  # noqa: PTH100


def _lists_sources(key: str) -> bool:
    return key in ("sources", "val_sources")
