"""Tool calls in the Hermes convention, in which schemas, calls and results are text within the usual three roles."""

import json
import re
from typing import Any, TypedDict

from .errors import UserError, is_nested_too_deeply

CALL, END_CALL, RESULT, END_RESULT = "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"
MARKS = (CALL, END_CALL, RESULT, END_RESULT, "<tools>", "</tools>")
_CALL = re.compile(rf"{CALL}\s*")
_ENDED = re.compile(rf"\s*{END_CALL}")
_KEYS = {"tool": {"tool_call_id", "name"}, "assistant": {"tool_calls", "reasoning_content"}}  # beside role and content


class ToolFormat(TypedDict):
    before: str  # these two enclose the schemas, at the end of the system turn
    after: str
    before_results: str
    keeps_default_system: bool  # where tools are offered


# The instruction comes first, so that it is among the tokens that all chats begin with.
HERMES = ToolFormat(
    before=f'To call a function, answer with\n{CALL}\n{{"name": <name>, "arguments": <object>}}\n{END_CALL}\n<tools>',
    after="\n</tools>",
    before_results="",
    keeps_default_system=True,
)


def as_json(value: Any) -> str:
    """Write JSON as chat templates do, without escaping non-ASCII characters."""
    return json.dumps(value, ensure_ascii=False)


def offer_text(tools: list[Any], tool_format: ToolFormat) -> str:
    return tool_format["before"] + "".join(f"\n{as_json(tool)}" for tool in tools) + tool_format["after"]


def call_text(call: dict[str, Any]) -> str:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    arguments = arguments if isinstance(arguments, str) else as_json(arguments)
    return f'{CALL}\n{{"name": {as_json(name)}, "arguments": {arguments}}}\n{END_CALL}'


def parse_calls(text: str) -> tuple[list[dict[str, Any]], list[str]]:
    """Return an answer's calls in OpenAI's form, and the text of those that are malformed. None is repaired."""
    calls, malformed, at = [], [], 0
    while start := _CALL.search(text, at):
        try:
            call, end = json.JSONDecoder().raw_decode(text, start.end())
            arguments = json.dumps(call["arguments"], ensure_ascii=False, allow_nan=False)
            is_whole = call.keys() == {"name", "arguments"} and isinstance(call["name"], str) and arguments[0] == "{"
        except (ValueError, LookupError, TypeError, RecursionError):
            is_whole = False
        if is_whole and (ended := _ENDED.match(text, end)):
            calls.append({"type": "function", "function": {"name": call["name"], "arguments": arguments}})
            at = ended.end()
        else:
            following = text.find(CALL, start.end())
            body, closing, _ = text[start.start() : following if following >= 0 else None].partition(END_CALL)
            malformed.append(body + closing)
            at = start.start() + len(malformed[-1])
    return calls, malformed


def check_tools(tools: Any) -> None:
    if not (isinstance(tools, list) and all(map(_names_a_function, tools)) and _is_json(tools)):
        raise UserError('tools must be a JSON array of objects like {"type": "function", "function": {"name": ...}}')


def plain_stand_ins(messages: list[Any]) -> dict[int, Any]:
    """Check the tool turns, and return the messages by index, with plain turns standing in for calls and results."""
    plain, may_follow = {}, False
    for index, message in enumerate(messages):
        role = str(message.get("role")) if isinstance(message, dict) else ""
        if role not in _KEYS:
            plain[index], may_follow = message, False
            continue
        # OpenAI's client sets its other fields to null.
        if any(message[key] is not None for key in message.keys() - {"role", "content"} - _KEYS[role]):
            raise UserError(f"message {index} may only have role, content, {' and '.join(sorted(_KEYS[role]))}")
        calls, content = message.get("tool_calls") or [], message.get("content")
        if role == "tool" and not (may_follow and isinstance(content, str)):
            raise UserError(f"message {index} has role 'tool', so it must follow a call, and have a string as content")
        if not (isinstance(calls, list) and all(map(_is_call, calls))):
            raise UserError(f"message {index}: each of tool_calls must have a function with a name and JSON arguments")
        if not (isinstance(message.get("reasoning_content"), str | None) and _is_json(message)):
            raise UserError(f"message {index} must hold Unicode text and JSON alone")
        if role == "assistant":
            said = "call" if calls and isinstance(content, str | None) else content
            plain[index], may_follow = {"role": role, "content": said}, bool(calls)
        elif messages[index - 1]["role"] != "tool":
            plain[index] = {"role": "user", "content": "result"}
    return plain


def _names_a_function(value: Any) -> bool:
    function = value.get("function") if isinstance(value, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str) and bool(function["name"])


def _is_call(call: Any) -> bool:
    try:
        arguments = call["function"]["arguments"]
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, LookupError, TypeError, RecursionError):
        return False
    return _names_a_function(call) and isinstance(arguments, dict)


def _is_json(value: Any) -> bool:
    try:
        return not is_nested_too_deeply(value) and bool(as_json(value).encode())
    except (ValueError, TypeError):
        return False
