"""Presets and config files: reading them, and laying their values over each other."""

import copy
import re
from collections import Counter
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, ClassVar

import yaml

from niels_gpt.common.paths import CONFIGS, absolute_path, user_path
from niels_gpt.config.settings import MAX_CONFIG_DEPTH, Settings, Values, parse_duration
from niels_gpt.runtime.errors import UserError, parse_json, read_bytes

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_VALUES = 100_000  # with YAML aliases expanded
RECORD_KEY = "record"  # in resolved_settings.json: what was found, as opposed to what was set


_UNWRITABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for bytes in file names


def parse_yaml(text: str | bytes, origin: object) -> Any:
    return _checked(load_yaml(text, origin), origin)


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


def read_config(config: str, *, inherited: bool = True) -> Values:
    """The values that a preset or a file names, over those of the preset that it `extends`."""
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
    if (base := values.pop("extends", None)) is None or not inherited:
        return values
    if base not in preset_names():
        raise UserError(f"{path}: `extends` must name a preset ({', '.join(preset_names())}), not {base!r:.40}")
    return merged(read_config(base), values)


def merged(base: Values, changes: Values, *, whole_sources: bool = False) -> Values:
    """`changes` over `base`, section by section. With `whole_sources`, a list of sources replaces the other."""
    result = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict) and not (whole_sources and _lists_sources(key)):
            value = merged(base[key], value, whole_sources=whole_sources)
        result[key] = value
    return result


def flattened(values: Values, prefix: str = "") -> Values:
    """By dotted keys."""
    flat: Values = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def overridden(values: Values, overrides: Values) -> Values:
    """A copy of `values`, with `overrides` by dotted keys."""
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
        return isinstance(given, dict) and value.keys() == {name for name in given if given[name] is not None}
    if isinstance(given, str) and key.endswith("time"):
        with suppress(ValueError):
            return value == parse_duration(given)
    return value in (given, [given]) or (isinstance(given, str) and value == absolute_path(given))


def _lists_sources(key: str) -> bool:
    return key in ("sources", "val_sources")


SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,30})",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": "<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$")) for tag, pattern in SCALARS.items()]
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


def load_yaml(text: str | bytes, origin: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply") from None
    except Exception as error:  # a wrong tag can raise nearly anything
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        line = f", line {mark.line + 1}," if mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {problem!s:.200}") from None


DEMO = "quickstart"
BY_HEART = ("sft.steps", "sft.max_repeats", "sft.replay", "export.checkpoint")


def learns_the_primer(values: Values) -> bool:
    sources = values["sft"]["sources"].items()
    return all((source["kind"] or name) == "primer" for name, source in sources if source["weight"] != 0)


def suited_to_the_chats(values: Values, config: Values, given: set[str], started: list[str]) -> Values:
    """`values` with what `config` inherits from the demo if they train on the primer, and without it if not.

    The keys that the user has `given` stay as they are, and so does the training of a stage that has `started`.
    """
    demo, inherited, current = flattened(read_config(DEMO)), flattened(config), flattened(values)
    keys = {key for key in BY_HEART if inherited.get(key) == demo[key]} - given
    keys -= {key for key in keys if key.partition(".")[0] in started}
    if learns_the_primer(values):
        if current["sft.steps"] or current["sft.time"] or "sft.epochs" in given:
            keys.discard("sft.steps")
        return overridden(
            values, {key: demo[key] for key in keys} | ({"sft.epochs": None} if "sft.steps" in keys else {})
        )
    defaults = flattened(Settings().model_dump())
    return overridden(values, {key: defaults[key] for key in keys if current[key] == demo[key]})
