"""Holds an answer to a JSON schema: an object of strings, numbers, booleans, enums, nulls and lists of those.

The schema becomes an automaton over bytes. A token is allowed if the automaton accepts its bytes. Keys and punctuation
leave no choice, so their tokens are added without asking the model.
"""

import json
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from .errors import UserError
from .tokenizer import chat_format_of, encode_text, token_bytes

TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description", "default", "examples"}
# The comma, the colon and the indent. The model's first tokens choose among these, so it writes as it was taught to.
LAYOUTS = ((", ", ": ", ""), (",", ":", ""), (",", ": ", "  "), (",", ": ", "    "))

DIGIT, HEX, TAIL = b"0123456789", b"0123456789abcdefABCDEF", bytes(range(0x80, 0xC0))
CHARACTERS = (  # The bytes that each place in a string's character can have: ASCII, escapes, and the rest of UTF-8.
    [bytes(byte for byte in range(0x20, 0x80) if byte not in b'"\\')],
    [b"\\", b'"\\/bfnrt'],
    [b"\\", b"u", HEX, HEX, HEX, HEX],
    [bytes(range(0xC2, 0xE0)), TAIL],
    [b"\xe0", TAIL[0x20:], TAIL],
    [b"\xed", TAIL[:0x20], TAIL],
    [bytes([*range(0xE1, 0xED), 0xEE, 0xEF]), TAIL, TAIL],
    [b"\xf0", TAIL[0x10:], TAIL, TAIL],
    [b"\xf1\xf2\xf3", TAIL, TAIL, TAIL],
    [b"\xf4", TAIL[:0x10], TAIL, TAIL],
)


@dataclass(eq=False)
class Node:
    """A place in the answer, which takes one of the bytes that it `accepts`."""

    accepts: bytes
    then: "set[Node]"
    field: str | None = None  # whose value it belongs to


END = Node(b"", set())
State = frozenset[Node]  # all the places that the answer may have reached


class _Grammar:
    """Builds the automaton from back to front. Each method returns the first nodes of a part that leads to `then`."""

    def __init__(self, comma: str, colon: str, indent: str) -> None:
        self.comma, self.colon = comma, colon
        self.lines = ["\n" + indent * depth if indent else "" for depth in range(3)]
        self.field: str | None = None

    def object(self, schema: Mapping[str, Any]) -> set[Node]:
        """Every property is written, in order. That is valid whether or not it is required."""
        _check_keywords(schema, "type", "properties", "required", "additionalProperties")
        properties, required = schema.get("properties"), schema.get("required", [])
        if schema.get("type", "object") != "object" or not (properties and isinstance(properties, Mapping)):
            raise _too_rich("is not an object with properties")
        if not (isinstance(required, list) and all(name in [*properties] for name in required)):
            raise _too_rich("requires a key that is none of its properties")
        then = self.text(self.lines[0] + "}", {END})
        for place, name in reversed(list(enumerate(properties))):
            self.field = name
            then = self.value(properties[name], then)
            self.field = None
            then = self.literal(str(name), self.text(self.colon, then))
            then = self.text((self.comma if place else "") + self.lines[1], then)
        return then

    def value(self, schema: Any, then: set[Node], in_list: bool = False) -> set[Node]:
        _check_keywords(schema, "anyOf", "type", "enum", "const", "items")
        if schema.keys() - ANNOTATIONS == {"anyOf"} and isinstance(schema["anyOf"], list):
            choices = [self.value(option, then, in_list) for option in schema["anyOf"]]
        elif "anyOf" in schema or {"enum", "const"} <= schema.keys():
            raise _too_rich(f"combines several rules for {self.field!r}")
        elif isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            choices = [self.literal(value, then) for value in values if _has_type(value, _types_of(schema))]
        else:
            choices = [self.of_type(kind, schema, then, in_list) for kind in _types_of(schema)]
        if not choices:
            raise _too_rich(f"gives {self.field!r} neither a type nor a plain value")
        return set().union(*choices)

    def of_type(self, kind: Any, schema: Any, then: set[Node], in_list: bool) -> set[Node]:
        if kind == "string":
            inside = self.text('"', then)
            for character in CHARACTERS:
                inside |= self.sequence(character, inside)  # in place, so that each character leads to any other
            return self.text('"', inside)
        if kind in ("integer", "number"):
            if kind == "number":  # An exponent has at most two digits, since a longer one can overflow.
                exponent = self.sequence([DIGIT], then | self.sequence([DIGIT], then))
                then = then | self.sequence([b"eE"], exponent | self.sequence([b"+-"], exponent))
                then = then | self.sequence([b".", DIGIT], self.any_digits(then))
            unsigned = self.text("0", then) | self.sequence([DIGIT[1:]], self.any_digits(then))
            return unsigned | self.text("-", unsigned)
        if kind in ("boolean", "null"):
            return self.text("null", then) if kind == "null" else self.text("true", then) | self.text("false", then)
        if kind == "array" and not in_list:
            item: set[Node] = set()  # It is filled in below, since an item can lead to another.
            after_item = self.text(self.lines[1] + "]", then) | self.text(self.comma + self.lines[2], item)
            item |= self.value(schema.get("items", {}), after_item, in_list=True)
            return self.text("[]", then) | self.text("[" + self.lines[2], item)
        raise _too_rich(f"has a value of type {kind!r:.40} within {self.field!r}")

    def any_digits(self, then: set[Node]) -> set[Node]:
        loop = set(then)
        loop |= self.sequence([DIGIT], loop)
        return loop

    def literal(self, value: Any, then: set[Node]) -> set[Node]:
        spellings = {json.dumps(value), json.dumps(value, ensure_ascii=False)}
        return set().union(*(self.text(spelling, then) for spelling in spellings))

    def text(self, text: str, then: set[Node]) -> set[Node]:
        return self.sequence([bytes([byte]) for byte in text.encode(errors="backslashreplace")], then)

    def sequence(self, places: list[bytes], then: set[Node]) -> set[Node]:
        for accepts in reversed(places):
            then = {Node(accepts, then, self.field)}
        return then


def _types_of(schema: Mapping[str, Any]) -> list[Any]:
    return kinds if isinstance(kinds := schema.get("type", []), list) else [kinds]


def _has_type(value: Any, kinds: list[Any]) -> bool:
    kind = TYPES.get(type(value))
    return bool(kind) and (not kinds or kind in kinds or (kind == "integer" and "number" in kinds))


def _check_keywords(schema: Any, *known: str) -> None:
    if not isinstance(schema, Mapping):
        raise _too_rich(f"has {schema!r:.40} where an object belongs")
    if others := [keyword for keyword in schema if keyword not in (*known, *ANNOTATIONS)]:
        raise _too_rich(f"uses {others[0]!r:.40}")


def _too_rich(fault: str) -> UserError:
    return UserError(
        f"The schema {fault}. It must be an object of strings, numbers, booleans, enums, nulls and lists of those. "
        "For a richer one, export the model as GGUF and use llama-server."
    )


class Schema:
    """A schema that is compiled for a tokenizer. `opening` holds the ids that training gives the answer "{"."""

    def __init__(self, schema: Mapping[str, Any], tokenizer: Tokenizer, opening: tuple[int, ...]) -> None:
        self.body = frozenset().union(*(_Grammar(*layout).object(schema) for layout in LAYOUTS))
        self.fields: list[str] = list(schema["properties"])
        self.tokenizer, (self.spellings, self.in_order) = tokenizer, token_bytes(tokenizer)
        # Some chat formats have the model write a space first, or close an empty thought.
        lead = self.spell(opening).partition(b"{")[0].decode()
        self.start = frozenset(_Grammar(*LAYOUTS[0]).text(lead + "{", set(self.body)))
        self.step, self.allowed, self.forced = cache(self._step), cache(self._allowed), cache(self._forced)

    def can_write(self, text: str) -> bool:
        return text.startswith("{") and END in self.after(self.body, text[1:].encode())

    def spell(self, ids: Sequence[int]) -> bytes:
        return b"".join(self.spellings.get(token, b"") for token in ids)

    def accepts(self, state: State, token: int) -> bool:
        return token in self.spellings and bool(self.after(state, self.spellings[token]))

    def after(self, state: State, text: bytes) -> State:
        for byte in text:
            if not (state := self.step(state, byte)):
                break
        return state

    def _step(self, state: State, byte: int) -> State:
        return frozenset().union(*(node.then for node in state if byte in node.accepts))

    def _allowed(self, state: State) -> np.ndarray:
        if not (tokens := [token for token in self.spellings if self.accepts(state, token)]):
            raise UserError("This model's tokenizer cannot spell a key or a value of the schema. Rename it.")
        return np.array(tokens)

    def _forced(self, state: State) -> list[int]:
        """Return the ids of the keys and punctuation that must come next, as training would have encoded them."""
        text = b""
        while len(places := {(node.accepts, node.field) for node in state}) == 1:
            ((byte, field),) = places
            if field is not None or not byte:  # The model writes each value, so that its confidence is its own.
                break
            text, state = text + byte, self.step(state, byte[0])
        # A token may join the end of this text to what follows. From where one could begin, the model chooses.
        safe = next((at for at in range(len(text)) if self._begins_a_token(text[at:])), len(text))
        # Some tokenizers put a space before any text. A line break in front takes it, and is dropped.
        lead = "" if self.spell(encode_text(self.tokenizer, "{")) == b"{" else "\n"
        ids = encode_text(self.tokenizer, lead + text.decode(errors="ignore"))[len(encode_text(self.tokenizer, lead)) :]
        while not text[:safe].startswith(self.spell(ids)) or not all(token in self.spellings for token in ids):
            ids.pop()
        return ids

    def _begins_a_token(self, text: bytes) -> bool:
        at = bisect_right(self.in_order, text)
        return at < len(self.in_order) and self.in_order[at].startswith(text)


class Cursor:
    """Follows one answer through a schema."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.state = schema, schema.start
        self.fields: list[str | None] = []  # For each token so far, the field whose value it writes or ends.

    def advance(self, logits: np.ndarray, choose: Callable[[np.ndarray], int]) -> list[int]:
        """Choose an allowed token, and return it with those that must follow."""
        # The model's own choice mostly fits, and checking one token is far quicker than checking all.
        if not self.schema.accepts(self.state, token := choose(logits)):
            kept, allowed = np.full_like(logits, -np.inf), self.schema.allowed(self.state)
            kept[allowed] = logits[allowed]
            token = choose(kept)
        fields = []
        for byte in self.schema.spellings[token]:
            fields += [node.field for node in self.state if node.field is not None]
            self.state = self.schema.step(self.state, byte)
        # A bare space before a number has already chosen that over null.
        fields += [node.field for node in self.state if node.field is not None]
        ids = [token, *self.schema.forced(self.state)]
        self.state = self.schema.after(self.state, self.schema.spell(ids[1:]))
        if END in self.state:
            ids.append(chat_format_of(self.schema.tokenizer).stop_id)
        self.fields += [fields[0] if fields else None] + [None] * (len(ids) - 1)
        return ids
