"""Tools and calls as people write them, brought into OpenAI's form."""

import json
from functools import lru_cache
from typing import Any

from niels_gpt.data.readers.fields import first_of, is_blank, parsed_cell
from niels_gpt.runtime.errors import is_nested_too_deeply

TOOLS, CALLS = ("tools", "functions"), ("tool_calls", "function_call")


def tools_of(values: dict[str, Any]) -> list[dict[str, Any]]:
    """Those that a row or a turn offers. ValueError if they are something else."""
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in _objects(values, TOOLS)]
    if not all(isinstance(tool["function"], dict) and _is_name(tool["function"].get("name")) for tool in tools):
        raise ValueError
    return tools


def calls_of(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """With the arguments as an object, so that their spacing in the file makes no difference."""
    calls = []
    for call in _objects(turn, CALLS):
        function = call.get("function") or call
        name, arguments = function.get("name"), first_of(function, ("arguments", "parameters"))
        arguments = {} if is_blank(arguments) else parsed_cell(arguments)
        if not (_is_name(name) and isinstance(arguments, dict)):
            raise ValueError
        calls.append({"function": {"name": name, "arguments": _as_json(arguments)}})
    return calls


def _objects(values: dict[str, Any], names: tuple[str, ...]) -> list[dict[str, Any]]:
    cell: Any = next((one for name in names if not is_blank(one := parsed_cell(values.get(name)))), [])
    items = [parsed_cell(item) for item in (cell if isinstance(cell, list) else [cell])]
    if not all(isinstance(item, dict) and isinstance(item.get("function") or {}, dict) for item in items):
        raise ValueError
    return _as_json(items)


def _as_json(value: Any) -> Any:
    if is_nested_too_deeply(value):
        raise ValueError
    return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False, default=str, skipkeys=True).encode())


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and bool(name.strip())


def call_fault(name: str, arguments: dict[str, Any], tools: list[dict[str, Any]]) -> str | None:
    """How the call misses the tools. Chats that offer none teach a model its tools by heart."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    if name not in schemas:
        return f"{name!r:.80} is not among its tools" if tools else None
    try:
        error = next(_validator(json.dumps(schemas[name])).iter_errors(arguments), None)
    except Exception:  # the schema is none, such as one with Python's names for types, and so cannot be broken
        return None
    return error and f"{name:.80}: {error.message:.160}"


@lru_cache(maxsize=1024)
def _validator(schema: str) -> Any:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    return Draft202012Validator(json.loads(schema), registry=Registry())  # an empty one fetches no $ref
