"""Transcripts: lines that begin with `user:` and `assistant:`, `Q:` and `A:` or the like."""

import re
from collections.abc import Iterator

from niels_gpt.data.readers.decoding import text_chunks, text_lines
from niels_gpt.data.readers.input_file import InputFile, OtherKindError
from niels_gpt.data.readers.turns import make_chat
from niels_gpt.data.sources.records import Dropped, Record
from niels_gpt.runtime.errors import UserError

# Only at the margin, so that indented code such as `user: str` stays inside its turn.
_LABEL = re.compile(r"^(?:##+ |\*\*)?([A-Za-z]{1,9})\d*(?:\*\*)?[ \xa0]?:(?:\*\*(?=\s))?", re.MULTILINE)
_SPEAKERS = ("assistant", "ai", "bot", "gpt", "chatgpt", "model", "agent")
_ANSWERERS = {"user": _SPEAKERS, "human": _SPEAKERS, "customer": _SPEAKERS, "q": ("a",), "question": ("answer",)}
_SEPARATOR = re.compile(r"^[ \t]*</?dialogue>[ \t]*$", re.IGNORECASE | re.MULTILINE)
# What stands between two chats: a rule, a heading, or a title such as "Chat 2".
_BREAK = re.compile(
    r"(?i)(\n[ \t]*+(([-=*_#~—─])(?>( ?\3){2,})|[-=]{3,}+ .{1,60} [-=]{3,}|##+ .*+|<\|endoftext\|>"
    r"|[#*\[ ]{0,4}(chat|conversation|dialog(ue)?|session) #?\d++[]*:]{0,3})\s*?){1,3}\Z"
)
_MAX_TITLE_LINES = 3


def read_dialogues(file: InputFile, dropped: Dropped) -> Iterator[Record]:
    for origin, turns in _dialogues(file, dropped):
        if messages := [{"role": role, "content": "".join(lines)} for role, lines in turns]:
            messages[-1]["content"] = _BREAK.sub("", messages[-1]["content"])
            yield from make_chat(messages, origin, dropped)


def _roles(file: InputFile) -> dict[str, str]:
    """The role of each label. A file has one pair of them, so that `A:` in an assistant's answer is only text."""
    head = next(text_chunks(file), "").lstrip().lower()
    labels = _LABEL.findall(head)
    asker = next((label for label in labels if label in _ANSWERERS), "user")
    answerer = next((label for label in _ANSWERERS[asker] if label in labels), "assistant")
    roles = {"system": "system", asker: "user", answerer: "assistant"}
    opening = "\n".join([line for line in head.split("\n") if line.strip()][: _MAX_TITLE_LINES + 1])
    if roles.keys().isdisjoint(_LABEL.findall(opening)) and not _SEPARATOR.search(head):
        cure = "Chats are tables, or lines that begin with `user:` and `assistant:`. Give plain text with --text."
        raise OtherKindError(f"{file.name} holds no chats. {cure}", "files without chats")
    return roles


def _dialogues(file: InputFile, dropped: Dropped) -> Iterator[tuple[str, list[tuple[str, list[str]]]]]:
    roles, origin = _roles(file), ""
    is_faq = not roles.keys().isdisjoint(("q", "question"))
    turns: list[tuple[str, list[str]]] = []
    for number, line in enumerate(text_lines(file), 1):
        label = _LABEL.match(line if turns else (line := line.lstrip()))
        if _SEPARATOR.match(line):
            yield origin, turns
            turns = []
        elif label and (role := roles.get(label[1].lower())):
            # A rule ends a chat only before a new question: inside an answer it is Markdown.
            follows_answer = role == "user" and turns and turns[-1][0] == "assistant"
            if role == "system" or (follows_answer and (is_faq or _BREAK.search("".join(turns[-1][1])))):
                yield origin, turns
                turns = []
            origin = origin if turns else f"{file.name}, line {number}"
            turns.append((role, [line[label.end() :]]))
        elif turns:
            turns[-1][1].append(line)
        elif line and origin:
            raise UserError(f"{file.name}, line {number} belongs to no turn. Begin a dialogue with `user:`.")
        elif line:
            dropped["lines above a transcript"] += 1
    yield origin, turns
