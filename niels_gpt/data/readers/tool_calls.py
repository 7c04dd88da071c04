"""Brings tools and calls into OpenAI's form, whether they are fields or stand between Hermes tags."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from niels_gpt.data.readers.fields import as_id, first_of, is_blank, parsed_cell
from niels_gpt.runtime.chat_format import END_THINK, Message
from niels_gpt.runtime.errors import is_nested_too_deeply
from niels_gpt.runtime.tools import CALL, END_CALL, END_RESULT, RESULT

TOOLS, CALLS = ("tools", "functions"), ("tool_calls", "function_call")


def tools_of(values: dict[str, Any], padded: bool = False) -> list[dict[str, Any]]:
    """Return the tools that a row or a turn offers, or raise ValueError if they are malformed.

    `datasets` pads each object with nulls for the fields of all others. A schema's own nulls are defaults or constants.
    """
    tools = _objects(values, TOOLS)
    if padded or _without_nulls(tools, kept=("default", "const")) != tools:
        tools = _without_nulls(tools)
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    if not all(isinstance(tool["function"], dict) and _is_name(tool["function"].get("name")) for tool in tools):
        raise ValueError
    for function in (tool["function"] for tool in tools if "parameters" in tool["function"]):
        function["parameters"] = _as_json(parsed_cell(function["parameters"]))  # some files hold it as a string
    return tools


def is_padded(turns: list[dict[str, Any]]) -> bool:
    """Tell whether `datasets` has given each turn the fields of all, as a null call on the first turn shows."""
    return any(name in turn and turn[name] is None for turn in turns[:1] for name in CALLS)


def without_padding(value: Any, schema: Any, padded: bool) -> Any:
    """Remove the null arguments that their schema has no place for. Where it says nothing, `padded` decides."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [without_padding(item, schema.get("items"), padded) for item in value]
    if not isinstance(value, dict):
        return value
    declared = schema["properties"] if isinstance(schema.get("properties"), dict) else {}

    def may_be_null(name: str) -> bool:
        return name in declared and not _schema_fault(None, declared[name]) if declared else not padded

    kept = {name: inner for name, inner in value.items() if inner is not None or may_be_null(name)}
    return {name: without_padding(inner, declared.get(name), padded) for name, inner in kept.items()}


def _without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner, kept) for key, inner in value.items() if inner is not None or key in kept}
    return [_without_nulls(item, kept) for item in value] if isinstance(value, list) else value


def call_ids(turn: dict[str, Any]) -> list[str]:
    calls = parsed_cell(turn.get("tool_calls"))
    calls = map(parsed_cell, calls if isinstance(calls, list) else [calls])
    return [as_id(call.get("id")) for call in calls if isinstance(call, dict)]


def calls_of(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a turn's calls, with the arguments parsed so that their spacing in the file makes no difference."""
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


def schemas_of(tools: list[dict[str, Any]]) -> dict[str, Any]:
    return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}


def call_fault(name: str, arguments: dict[str, Any], tools: list[dict[str, Any]]) -> str | None:
    """Return how a call does not fit the tools, or None. Any call fits a chat that offers no tools."""
    if name not in (schemas := schemas_of(tools)):
        return f"{name!r:.80} is not among its tools" if tools else None
    fault = _schema_fault(arguments, schemas[name])
    return fault and f"{name:.80}: {fault:.160}"


def _schema_fault(value: Any, schema: Any) -> str | None:
    try:
        error = next(_validator(json.dumps(schema)).iter_errors(value), None)
    except Exception:  # the schema is none, such as one with Python's names for types, and so cannot be broken
        return None
    return error and error.message


@lru_cache(maxsize=1024)
def _validator(schema: str) -> Any:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    return Draft202012Validator(json.loads(schema), registry=Registry())  # an empty one fetches no $ref


def split_off_tools(system: str) -> tuple[str, list[dict[str, Any]]]:
    """Return the system turn without its list of tools, and those tools. Its prose may mention the tags too."""
    for block in reversed(list(re.finditer(r"<tools>((?:(?!<tools>).)*?)</tools>", system, re.DOTALL))):
        listed = parsed_cell(block[1].strip())
        if isinstance(listed, str):  # one tool a line
            listed = [line for line in listed.split("\n") if line.strip()]
        with suppress(ValueError):
            if tools := tools_of({"tools": listed}):
                around = system[: block.start()].strip(), system[block.end() :].strip()
                return "\n".join(filter(None, around)), tools
    return system, []


def with_tags_read(messages: list[Message], offers_tools: bool) -> Iterator[Message]:
    """Move calls from the text to `tool_calls`, unless they do not parse, and make each result a message."""
    follows_call = False
    for message in messages:
        text = message["content"]
        if message["role"] == "assistant":
            # Where no tool is offered, an answer that goes on after the tags is talking about them.
            message = _with_calls(message) if offers_tools or text.endswith(END_CALL) else message
            follows_call = "tool_calls" in message
            yield message
        elif follows_call and text.startswith(RESULT) and text.endswith(END_RESULT):
            results = re.split(rf"{END_RESULT}\s*{RESULT}", text.removeprefix(RESULT).removesuffix(END_RESULT))
            yield from ({"role": "tool", "content": result.strip()} for result in results)
        else:
            yield message


def has_unread_call(message: Message) -> bool:
    return message["role"] == "assistant" and CALL in message["content"].rpartition(END_THINK)[2]


def _with_calls(answer: Message) -> Message:
    thought, end_of_thought, said = answer["content"].rpartition(END_THINK)  # a call in a thought is not made
    text, *blocks = said.split(CALL)
    calls = []
    for block in blocks:
        body, end, after = block.partition(END_CALL)
        try:
            found = calls_of({"tool_calls": body.strip()})
        except ValueError:
            return answer
        if not (found and end):
            return answer
        calls += found
        text += after
    if not calls:
        return answer
    # Some data sets have each call both in the text and under `tool_calls`.
    return answer | {
        "content": (thought + end_of_thought + text).strip(),
        "tool_calls": answer.get("tool_calls", calls),
    }
