"""Reads chats that are not laid out as tables: transcripts, OASST trees, and the exports of chat apps."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from niels_gpt.data.readers.fields import Row, as_id, is_blank, is_off, with_plain_names
from niels_gpt.data.readers.input_file import InputFile, OtherKindError, explaining_damage, text_chunks, text_lines
from niels_gpt.data.readers.turns import make_chat
from niels_gpt.data.records import Dropped, Record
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
    """Map each label to its role. A file has one pair of labels, so that `A:` inside an answer is only text."""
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


def is_oasst(values: Any) -> bool:
    values = values if isinstance(values, dict) else {}
    if isinstance(values.get("prompt"), dict):
        return "message_tree_id" in values or "replies" in values["prompt"]
    in_tree = not values.keys().isdisjoint(("parent_id", "message_tree_id", "replies"))
    return values.keys() >= {"message_id", "role", "text"} and (in_tree or values["role"] == "prompter")


def oasst_chats(rows: Iterable[Row], languages: Sequence[str], dropped: Dropped) -> Iterator[Record]:
    """Yield a chat for each thread that takes the best reply to every prompt, and count all other messages."""
    replies, seen = defaultdict(list), set()
    for message in (message for row in rows for message in _messages(row)):
        if flaw := "messages with a repeated id" if message["id"] in seen else _flaw(message, languages):
            dropped[flaw] += 1
        else:
            replies[message["parent"]].append(message)
        seen.add(message["id"])
    pending: list[list[Any]] = [[]]
    while pending:
        thread, longer = pending.pop(), []
        for prompt in replies.pop(thread[-1]["id"] if thread else "", []):
            # The text breaks ties, so that the order of the rows does not.
            answers = sorted(replies.pop(prompt["id"], []), key=lambda answer: (answer["rank"], str(answer["text"])))
            dropped.update(["lower-ranked replies"] * len(answers[1:]) if answers else ["unanswered prompts"])
            longer += [[*thread, prompt, best] for best in answers[:1]]
        pending += longer[::-1]
        if thread and not longer:
            yield from make_chat(thread, thread[-1]["origin"], dropped)
    dropped.update("messages that follow none that is kept" for left in replies.values() for _ in left)


def _messages(row: Row) -> Iterator[dict[str, Any]]:
    is_tree = is_oasst(row.values) and isinstance(row.values.get("prompt"), dict)
    pending, count = [(row.values["prompt"] if is_tree else row.values, "")], 0
    while pending:
        (message, parent), count = pending.pop(), count + 1
        try:
            values = with_plain_names(message, row.origin)
            own = as_id(values.get("message_id")) or f"{row.origin}, message {count}"
            links = {"id": own, "parent": parent or as_id(values.get("parent_id")), "origin": row.origin}
            kept = {name: values.get(name) for name in ("text", "lang", "deleted", "review_result")}
            pending += [(reply, own) for reply in reversed(values.get("replies") or [])]
            yield links | kept | {"role": values["role"], "rank": float(as_id(values.get("rank")) or "inf")}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise UserError(f"{row.origin} is no OASST message, with a role, a text and a numeric rank.") from None


def _flaw(message: dict[str, Any], languages: Sequence[str]) -> str | None:
    language = as_id(message["lang"]).lower()
    if as_id(message["deleted"]).lower() in ("true", "1"):
        return "deleted messages"
    if is_off(message, ["review_result"]):
        return "messages that failed review"
    if languages and language and not {language, language.partition("-")[0]} & set(map(str.lower, languages)):
        return "messages in other languages"
    return "blank messages" if is_blank(message["text"]) else None


def exported_turns(values: dict[str, Any], origin: str) -> list[dict[str, Any]] | None:
    """Return the turns of a chat that ChatGPT, Claude or Gemini exported: of edits and retries, the kept branch."""
    with explaining_damage(origin):
        if isinstance(values.get("mapping"), dict):
            branch = _branch(values["mapping"], values.get("current_node"), "parent")
            return [turn for node in branch if node.get("message") and (turn := _chatgpt_turn(node["message"]))]
        if isinstance(messages := values.get("chat_messages"), list):
            if any(message.get("parent_message_uuid") for message in messages):
                nodes = {message["uuid"]: message for message in messages}
                messages = _branch(nodes, values.get("current_leaf_message_uuid"), "parent_message_uuid")
            return [message | {"content": message.get("content") or message.get("text")} for message in messages]
    return values.get("contents")


def _branch(nodes: dict[str, Any], leaf: str | None, parent: str) -> list[Any]:
    """Return the nodes from the root to `leaf`, or else to the last node."""
    path: dict[str, Any] = {}
    key = leaf or next(reversed(nodes), "")
    while key in nodes and key not in path:
        path[key], key = nodes[key], nodes[key].get(parent)
    return list(path.values())[::-1]


def _chatgpt_turn(message: dict[str, Any]) -> dict[str, Any] | None:
    role, content = message["author"]["role"], message["content"]
    if (message.get("metadata") or {}).get("is_visually_hidden_from_conversation"):
        return None
    if message.get("recipient") not in (None, "all"):
        return {"role": "tool"}
    if content.get("content_type") in ("thoughts", "reasoning_recap"):
        return {"role": role, "reasoning": content.get("thoughts")}
    parts = content.get("parts") or content.get("text")
    return {"role": role, "content": parts} if parts and parts != [""] else None
