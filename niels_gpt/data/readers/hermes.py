"""Tools, calls and results that a data set has written into the text of its turns, between Hermes tags."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from niels_gpt.data.readers.fields import parsed_cell
from niels_gpt.data.readers.tool_calls import calls_of, tools_of
from niels_gpt.runtime.chat_format import END_THINK, Message
from niels_gpt.runtime.tools import CALL, END_CALL, END_RESULT, RESULT


def split_off_tools(system: str) -> tuple[str, list[dict[str, Any]]]:
    """The system turn without its list of tools, and those tools. Its prose may mention the tags too."""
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
    """The messages with calls under `tool_calls`, and each result as a message of its own.

    A call that does not parse stays in the text.
    """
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
