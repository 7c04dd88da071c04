"""Finding how a Jinja template writes tools, by what it makes of a few chats with calls."""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from niels_gpt.formats.hf.template_sandbox import TemplateError, render
from niels_gpt.runtime.chat_format import ChatFormat, Encode, Message
from niels_gpt.runtime.tools import CALL, ToolFormat, as_json

_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "It's <é> & more", "parameters": {"type": "object"}}}
    for name in ("find.city", "get_time")
]
_CALLS = [{"type": "function", "function": {"name": "find.city", "arguments": {"q": "Zü", "at": [1, None]}}}] * 2
_SYSTEM, _ASKED, _RESULT = ({"role": role, "content": f"Q{role}q"} for role in ("system", "user", "tool"))
_CALLING: list[Message] = [
    {"role": "assistant", "content": text, "tool_calls": _CALLS[:count]} for text, count in (("", 1), ("One moment", 2))
]
_CHATS: list[list[Message]] = [
    [_SYSTEM, _ASKED],
    [_ASKED],
    [_ASKED, _CALLING[0], _RESULT],
    [_SYSTEM, _ASKED, _CALLING[1], _RESULT, _RESULT, {"role": "assistant", "content": "Done"}, _ASKED],
]


def read_tools(template: str, chat: ChatFormat, encode: Encode, variables: dict[str, Any]) -> ToolFormat | None:
    """None unless the template follows the Hermes convention, and this gives its ids."""
    if CALL not in template:
        return None
    contexts = [
        {**variables, "messages": messages, "add_generation_prompt": True, "tools": tools, "documents": None}
        for messages, tools in [(_CHATS[0], None), *((messages, _TOOLS) for messages in _CHATS)]
    ]
    with suppress(TemplateError):
        plain, *texts = render(template, contexts)
        # What tools add between the system turn and the user's.
        usual, longer = (
            text.partition(_SYSTEM["content"])[2].partition(_ASKED["content"])[0] for text in (plain, texts[0])
        )
        before, _, after = longer.removesuffix(usual).partition("".join(f"\n{as_json(tool)}" for tool in _TOOLS))
        expected = [(messages, encode(text)) for messages, text in zip(_CHATS, texts, strict=True)]
        for lead, keeps in product(("", "\n"), (True, False)):
            way = ToolFormat(before=before[2:], after=after, before_results=lead, keeps_default_system=keeps)
            encode_prompt = replace(chat, tools=way).encode_prompt
            if all(
                encode_prompt([*turns[:-1], turns[-1] | {"tools": _TOOLS}], encode) == ids for turns, ids in expected
            ):
                return way
    return None
