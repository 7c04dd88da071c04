"""Presets and config files: reading them, and laying their values over each other."""

import copy
import re
from collections import Counter
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import BaseModel, Field

from niels_gpt.common.paths import CONFIGS, absolute_path, user_path
from niels_gpt.config.settings import MAX_CONFIG_DEPTH, SOURCE_LISTS, Values, parse_duration, validated
from niels_gpt.runtime.errors import UserError, parse_json, read_bytes

DEMO = "quickstart"
MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_VALUES = 100_000  # with YAML aliases expanded
RECORD_KEY = "record"  # in resolved_settings.json: what was found, as opposed to what was set

_UNWRITABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for bytes in file names
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,30})",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": "<<",
}


class _Loader(yaml.SafeLoader):
    """YAML as people expect it: `1e-3` is a number, `no` and `1:30` are text, and a repeated key is an error."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$")) for tag, pattern in _SCALARS.items()]
    }

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        counts = Counter(key.value for key, _ in node.value)
        for key, _ in reversed(node.value):
            if counts[key.value] > 1:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark)
        super().flatten_mapping(node)
        node.value = list({key.value: (key, value) for key, value in node.value}.values())  # merges repeat keys


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers  # so that the text "1e3" is quoted


def yaml_text(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False)


def parse_yaml(text: str | bytes, origin: object) -> Any:
    try:
        values = yaml.load(text, _Loader)
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply") from None
    except Exception as error:  # a wrong tag can raise nearly anything
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        line = f", line {mark.line + 1}," if mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {problem!s:.200}") from None
    return _checked(values, origin)


def _checked(values: Any, origin: object) -> Any:
    """Refuse what no setting can hold, such as an alias that names itself."""
    waiting = [(values, 0)]
    for value, depth in waiting:
        if depth > MAX_CONFIG_DEPTH or len(waiting) > MAX_CONFIG_VALUES:
            raise UserError(f"{origin} is too large or nested too deeply to be settings")
        if isinstance(value, str) and _UNWRITABLE.search(value):
            raise UserError(f"{origin}: {value!r:.40} holds a NUL or broken Unicode")
        if isinstance(value, dict) and (odd := [key for key in value if not isinstance(key, str)]):
            raise UserError(f"{origin}: the key {odd[0]} is no name. Put it in quotes.")
        if isinstance(value, dict | list):
            waiting += [(child, depth + 1) for child in (value.values() if isinstance(value, dict) else value)]
    return values


def preset_names() -> list[str]:
    return sorted(file.stem for file in CONFIGS.glob("*.yaml"))


def describe_presets() -> dict[str, str]:
    """Return what each preset is for, which is the comment on the first line of its file."""
    texts = {name: (CONFIGS / f"{name}.yaml").read_text(encoding="utf-8") for name in preset_names()}
    return {name: text.partition("\n")[0].removeprefix("# ") for name, text in texts.items()}


class Config(BaseModel):
    """A preset or a config file, with the values of the preset that it extends."""

    name: str | None = None
    values: Values = {}
    with_primer: Values = {}  # the demo's settings, which hold only while SFT trains on the primer alone
    own_keys: set[str] = Field(default=set(), exclude=True)  # those that a user's file names itself


def load_config(name: str) -> Config:
    is_preset, own = name in preset_names(), read_config(name)
    base = own.pop("extends", None)
    if base is not None and base not in preset_names():
        raise UserError(f"{name}: `extends` must name a preset ({', '.join(preset_names())}), not {base!r:.40}")
    values = merged(read_config(base), own) if base else dict(own)
    with_primer = values.pop("with_primer", None) or {}
    for part in (values, with_primer):
        validated(part, name)
    own_keys = set() if is_preset else set(flattened(own))
    return Config(name=Path(name).name, values=values, with_primer=with_primer, own_keys=own_keys)


def read_config(config: str) -> Values:
    """Return the values that a preset or a file itself names."""
    path = CONFIGS / f"{config}.yaml" if config in preset_names() else user_path(config)
    if not path.is_file():
        nearest = "".join(f" Did you mean {name}?" for name in get_close_matches(config, preset_names(), 1))
        raise UserError(f"--config {config} is neither a file nor a preset ({', '.join(preset_names())}).{nearest}")
    data = read_bytes(path, MAX_CONFIG_BYTES)
    # JSON is nearly YAML, but YAML would not join its surrogate pairs.
    values = _checked(parse_json(data, str(path)), path) if path.suffix == ".json" else parse_yaml(data, path) or {}
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold lines of `key: value`")
    values.pop(RECORD_KEY, None)
    return values


def merged(base: Values, changes: Values) -> Values:
    """Return `base` with `changes` laid over it, section by section."""
    result = dict(base)
    for key, value in changes.items():
        both_are_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_are_sections else value
    return result


def flattened(values: Values, *, whole_sources: bool = False) -> Values:
    """Return nested values by dotted keys. With `whole_sources`, a stage's list of sources stays one value."""
    flat: Values = {}
    for key, value in values.items():
        if isinstance(value, dict) and not (whole_sources and key in SOURCE_LISTS):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flattened(value, whole_sources=whole_sources).items()}
        else:
            flat[key] = value
    return flat


def overridden(values: Values, overrides: Values) -> Values:
    """Return a copy of `values` in which each dotted key of `overrides` is set."""
    values = copy.deepcopy(values)
    for key, value in overrides.items():
        *sections, last = key.split(".")
        target = values
        for section in sections:
            if not isinstance(target.get(section), dict):
                target[section] = {}
            target = target[section]
        target[last] = value
    return values


def without_withdrawn(values: Values, old: Values, new: Values) -> Values:
    """Drop from `values` what the config `old` set and `new` no longer names, unless a flag has changed it since."""
    current, old, new = (flattened(each, whole_sources=True) for each in (values, old, new))
    withdrawn = {key for key in (old.keys() & current.keys()) - new.keys() if _is_as_given(key, current[key], old[key])}
    return overridden({}, {key: value for key, value in current.items() if key not in withdrawn})


def _is_as_given(key: str, value: Any, given: Any) -> bool:
    """Tell whether a stored value is what a config's `given` became when it was validated."""
    if key.endswith(SOURCE_LISTS):
        return isinstance(given, dict) and value.keys() == {name for name in given if given[name] is not None}
    if key.endswith("time"):
        with suppress(ValueError):
            return value == parse_duration(given)
    return value in (given, [given]) or (isinstance(given, str) and value == absolute_path(given))
