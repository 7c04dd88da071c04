"""Turns messages, as people write them, into a chat that can be trained on."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from niels_gpt.data.readers import fields, tool_calls
from niels_gpt.data.readers.fields import as_id, as_text, first_of, is_blank, is_off, plain_name
from niels_gpt.data.readers.input_file import has_lone_surrogate, with_lf
from niels_gpt.data.records import MASKED, Dropped, Record
from niels_gpt.runtime.chat_format import END_THINK, THINK, Message
from niels_gpt.runtime.tools import CALL

TEXT_PARTS = ("text", "input_text", "output_text")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter", "customer"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", "agent"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
}
_CALLERS, _TRAINED = ("function_call", "tool_call"), ("train", "training", "loss", "weight", "loss_weight")
_TOOL_PARTS = {"tool_use", "tool_result", "functioncall", "functionresponse", "function_call", "function_response"}
_REASONING = ("reasoning_content", "reasoning", "thinking", "thought")
_GEMINI_TEXT_KEYS = {"text", "thought", "thoughtsignature", "thought_signature"}
_THOUGHT = re.compile(rf"\s*{THINK}(.*?){END_THINK}", re.DOTALL)
_NOT_TEXT = "chats with content that is not text"
_STRAY_RESULT = "chats with a tool's result that lacks its call or its answer"
_OTHER_FORM = "chats with tool calls in a form that is not known"
_MALFORMED = "chats with tools or calls that are malformed"


class _UnusableError(Exception):
    """Raised with the reason under which a chat is dropped."""


def make_chat(
    turns: list[dict[str, Any]],
    origin: str,
    dropped: Dropped,
    row: dict[str, Any] | None = None,
    rejected: bool = False,
) -> Iterator[Record]:
    """Yield the chat of these turns, or else count why they make none.

    `row` holds the fields beside them. The calls of a last answer that is `rejected` are not checked.
    """
    try:
        messages = [_message(turn, origin) for turn in turns]
        messages = [messages[at] for at in _call_order(turns)]
        chat = _with_tools(messages, turns, row or {}, rejected, origin, dropped)
        chat[-1] = _reasoning(row or {}) | chat[-1]
        yield Record(chat, origin, turns[-1].get("other answers", ()))
    except _UnusableError as unusable:
        dropped[str(unusable)] += 1
        dropped.lost_bytes += sum(len(str(first_of(turn, fields.CONTENT))) for turn in turns)


def role_of(turn: dict[str, Any]) -> str | None:
    return _ROLES.get(plain_name(first_of(turn, fields.ROLE)))


def is_labelled_bad(values: dict[str, Any]) -> bool:
    """Tell whether an answer is marked as bad. A number under `label` is a class, and no such mark."""
    return plain_name(values.get("label")) in ("false", "bad", "rejected") or is_off(values, ["kto_tag"])


def _with_tools(
    messages: list[Message],
    turns: list[dict[str, Any]],
    row: dict[str, Any],
    rejected: bool,
    origin: str,
    dropped: Dropped,
) -> list[Message]:
    """Return the chat, with the tools on its first user turn and its calls checked against them."""
    padded, tools_are_faulty = tool_calls.is_padded(turns), False
    try:
        tools = tool_calls.tools_of(row, padded) or tool_calls.tools_of(turns[0] if turns else {}, padded)
    except ValueError:
        tools, tools_are_faulty = [], True
    if messages and messages[0]["role"] == "system":  # the chat format writes the tools, so they stand only once
        messages[0]["content"], written = tool_calls.split_off_tools(messages[0]["content"])
        tools = tools or written
    chat = _in_order(list(tool_calls.with_tags_read(messages, bool(tools))), dropped)
    for call in _calls(chat):
        schema = tool_calls.schemas_of(tools).get(call["name"])
        call["arguments"] = tool_calls.without_padding(call["arguments"], schema, padded)
    checked = chat[:-1] if rejected else chat
    if tools:
        if any(map(tool_calls.has_unread_call, checked)):
            raise _UnusableError(_MALFORMED)
        next(turn for turn in chat if turn["role"] == "user")["tools"] = tools
    elif tools_are_faulty:
        if _calls(checked):
            raise _UnusableError(_MALFORMED)
        dropped["cells under `tools` that are no list of tools"] += 1
    if fault := next(filter(None, (tool_calls.call_fault(**call, tools=tools) for call in _calls(checked))), None):
        dropped.files[reason := "chats with a call that does not fit their tools"].append(f"{origin}: {fault}")
        raise _UnusableError(reason)
    return chat


def _calls(chat: list[Message]) -> list[dict[str, Any]]:
    return [call["function"] for turn in chat for call in turn.get("tool_calls", ())]


def _call_order(turns: list[dict[str, Any]]) -> list[int]:
    """Return the turns' positions, with results in the order of their calls, since the chat format has no ids."""
    order: list[int] = []
    ids: list[str] = []
    for role, run in groupby(range(len(turns)), lambda at: role_of(turns[at])):
        places = list(run)
        answered = [as_id(turns[at].get("tool_call_id")) for at in places]
        if role == "assistant":
            ids = [call_id for at in places for call_id in tool_calls.call_ids(turns[at])]
        elif role == "tool" and len(set(ids)) == len(ids) > 1 and set(ids) & set(answered) - {""}:
            if sorted(answered) != sorted(ids):
                raise _UnusableError(_STRAY_RESULT)
            places = [places[answered.index(call_id)] for call_id in ids]
        order += places
    return order


def _reasoning(values: dict[str, Any]) -> dict[str, str]:
    thought = first_of(values, _REASONING)
    is_text = isinstance(thought, str) and thought.strip() and not has_lone_surrogate(thought)
    return {"reasoning_content": with_lf(thought).strip()} if is_text else {}


def _message(turn: dict[str, Any], origin: str) -> Message:
    if not (role := role_of(turn)):
        raise _UnusableError("chats with an unknown role")
    if role == "assistant" and is_labelled_bad(turn):
        raise _UnusableError("chats with an answer labelled as bad")
    if not all(is_blank(turn.get(name)) for name in fields.MEDIA):  # Ollama keeps them beside the text
        raise _UnusableError(_NOT_TEXT)
    content, thoughts = first_of(turn, fields.CONTENT), list[Any]()
    if plain_name(first_of(turn, fields.ROLE)) in _CALLERS:  # ShareGPT's
        if isinstance(content, str) and (thought := _THOUGHT.match(content)):
            content, thoughts = content[thought.end() :], [thought[1]]
        if not (isinstance(content, str) and CALL in content):  # calls between tags are read later
            turn, content = turn | {"tool_calls": content}, None
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if role == "tool" and as_text(content) is None and not (is_parts and content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    parts = (_part_text(part, origin, thoughts) for part in (content if isinstance(content, list) else [content]))
    text = "\n".join(part for part in parts if part is not None)
    if has_lone_surrogate(text):
        raise _UnusableError("chats with broken Unicode")
    message: Message = {"role": role, "content": with_lf(text).strip()}
    if role != "assistant":
        return message
    thought_parts = "\n\n".join(thought for thought in thoughts if isinstance(thought, str))
    message |= _reasoning({"reasoning": thought_parts}) or _reasoning(turn)
    try:
        message |= {"tool_calls": calls} if (calls := tool_calls.calls_of(turn)) else {}
    except ValueError:
        raise _UnusableError(_MALFORMED) from None
    return message | (MASKED if is_off(turn, _TRAINED) or turn.get("masked") is True else {})


def _part_text(part: Any, origin: str, thoughts: list[Any]) -> str | None:
    if isinstance(part, dict):
        values = {name: value for name, value in fields.with_plain_names(part, origin).items() if value is not None}
        kind = plain_name(values.get("type") or "text")
        if not _TOOL_PARTS.isdisjoint((kind, *values)):
            raise _UnusableError(_OTHER_FORM)
        if kind in _REASONING or values.get("thought"):
            thoughts.append(first_of(values, ("text", "value", *_REASONING)))
            return None
        # An object without a type may have fields beside `text`, which must not get lost.
        if kind in TEXT_PARTS and ("type" in values or values.keys() <= _GEMINI_TEXT_KEYS):
            part = next((values[name] for name in ("text", "value", "content") if name in values), part)
    if (text := as_text(part)) is None:
        raise _UnusableError(_NOT_TEXT)
    return text


def _joined(run: list[Message]) -> Message:
    """Join consecutive turns of one role. The result is masked if any of them is."""
    calls = [call for turn in run for call in turn.get("tool_calls", ())]
    joined = {key: value for turn in run for key, value in turn.items()} | ({"tool_calls": calls} if calls else {})
    if thoughts := dict.fromkeys(turn["reasoning_content"] for turn in run if "reasoning_content" in turn):
        joined["reasoning_content"] = "\n\n".join(thoughts)
    return joined | {"content": "\n\n".join(turn["content"] for turn in run if turn["content"])}


def _in_order(messages: list[Message], dropped: Dropped) -> list[Message]:
    """Return the messages as an optional system turn and whole exchanges, or raise `_UnusableError`."""
    runs = [list(run) for _, run in groupby(messages, lambda message: message["role"])]
    turns = [run if run[0]["role"] == "tool" else [_joined(run)] for run in runs]  # results stay apart
    system = turns.pop(0) if turns and turns[0][0]["role"] == "system" else []
    greeting = turns.pop(0) if turns and turns[0][0]["role"] == "assistant" else []
    roles, answered = [first["role"] for first, *_ in turns], turns[: len(turns) // 2 * 2]
    if "system" in roles:
        raise _UnusableError("chats with a system turn in the middle")
    stray = (role == "tool" and not (at and "tool_calls" in turns[at - 1][0]) for at, role in enumerate(roles))
    if any(stray) or set(roles[1::2]) - {"assistant"}:
        raise _UnusableError(_STRAY_RESULT)
    if all(MASKED.keys() <= answer.keys() for (answer,) in answered[1::2]):
        raise _UnusableError("chats whose answers are all masked" if answered else "chats without an answer")
    chat = [turn for run in answered for turn in run]
    if not all(turn["content"] or turn["role"] == "tool" or "tool_calls" in turn for turn in chat):
        raise _UnusableError("chats with a blank turn")
    dropped.update(["greetings"] * len(greeting) + ["unanswered last turns"] * (len(turns) % 2))
    return [turn for turn in system if turn["content"]] + chat
