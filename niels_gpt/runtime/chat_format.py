"""The chat format, as data, and the one encoder that training and inference share."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any, TypedDict

from .errors import UserError
from .tools import END_RESULT, HERMES, RESULT, ToolFormat, call_text, offer_text, parse_calls, plain_stand_ins

ROLES = ("system", "user", "assistant")
CONTROL_NAMES = ("[PAD]", "[UNK]", "[BOS]", "[EOS]", "<|system|>", "<|user|>", "<|assistant|>")
PAD, UNK, BOS, EOS, SYSTEM, USER, ASSISTANT = range(len(CONTROL_NAMES))
THINK, END_THINK = "<think>", "</think>"
# These keys are stored only if they are set, so that the hashes of earlier caches stay the same.
_LATER_KEYS = ("system_within", "generation_prompt", "cuts_thoughts", "labels", "tools", "own_template")

# A role and content. An answer may have OpenAI's tool_calls and reasoning_content, and any turn the chat's `tools`.
Message = dict[str, Any]
Part = int | str  # a control id, or text
Encode = Callable[[str], list[int]]


class OwnTemplate(TypedDict):
    """An imported model's Jinja template, which has its own wording for tools. Only exports use it."""

    jinja: str
    default_system: str | None  # the one that the template writes by itself
    end_ids: list[int]  # a call may end with another id than an answer does


@dataclass(frozen=True)
class ChatFormat:
    """The control ids and text that a model expects around each turn of a chat."""

    start: list[Part]  # opens a chat
    before: dict[str, list[Part]]  # by role
    after: dict[str, list[Part]]  # by role; the assistant's begins with `stop_id`
    stop_id: int
    document_start: int  # these two enclose a pretraining document
    document_end: int
    control_ids: list[int]
    default_system: str | None = None
    strip_content: bool | list[str] = False  # of all roles, or of these
    # For tokenizers that prepend a space to a whole text, but not after a control id. There this is encoded in front
    # of the text, takes the space, and is dropped.
    lead_in: str = ""
    system_within: str | None = None  # "first" or "last": the user turn that the system turn opens, as Gemma's does
    generation_prompt: list[Part] | None = None  # ends a prompt, if that is not how earlier answers begin
    cuts_thoughts: str | None = None  # in a prompt, answers lose all up to their </think>, and then these characters
    labels: dict[str, int] | None = None  # a specialist's answers, each of which is one id
    tools: ToolFormat | None = None
    own_template: OwnTemplate | None = None  # counts only until the model is trained with `tools`

    @classmethod
    def from_dict(cls, values: Any, vocab_size: int, origin: object) -> "ChatFormat":
        try:
            chat = cls(**values)
            ids = [part for part in (*chat.start, *chat.affixes) if not isinstance(part, str)]
            ids += [chat.stop_id, chat.document_start, chat.document_end, *chat.control_ids]
            ids += (chat.labels or {}).values()
            ids += chat.own_template["end_ids"] if chat.own_template else []
            valid = (
                all(type(token) is int and 0 <= token < vocab_size for token in ids)
                and chat.after["assistant"][:1] == [chat.stop_id]
                and isinstance(chat.default_system, str | None)
                and isinstance(chat.lead_in, str)
                and isinstance(chat.strip_content, bool | list)
                and isinstance(chat.cuts_thoughts, str | None)
                and (chat.own_template is None or isinstance(chat.own_template["jinja"], str))
                and chat.system_within in (None, "first", "last")
                and (chat.tools is None or all(type(chat.tools[key]) is type(HERMES[key]) for key in HERMES))  # type: ignore[literal-required]
            )
        except (TypeError, KeyError, AttributeError):
            valid = False
        if not valid:
            raise UserError(f"{origin} holds a damaged chat format. Export the model again.")
        return chat

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None or key not in _LATER_KEYS}

    @property
    def prompt_end(self) -> list[Part]:
        return self.before["assistant"] if self.generation_prompt is None else self.generation_prompt

    @property
    def affixes(self) -> list[Part]:
        """Every control id and text that the format puts before or after a turn."""
        return [part for role in ROLES for part in (*self.before[role], *self.after[role])] + self.prompt_end

    def strips(self, role: str) -> bool:
        return self.strip_content if isinstance(self.strip_content, bool) else role in self.strip_content

    @property
    def has_thoughts(self) -> bool:
        """Whether an answer has a place for reasoning. Where a prompt closes the thought, that is switched off."""
        end = str((self.prompt_end or [""])[-1])
        return (self.cuts_thoughts is not None or THINK in end) and END_THINK not in end

    def as_text(self, messages: Sequence[Message]) -> list[Message]:
        """Write the chat's tools, calls, results and reasoning into the content of plain turns."""
        tools, turns = next((turn["tools"] for turn in messages if turn.get("tools")), None), list[Message]()
        for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
            if is_result:
                results = "\n".join(f"{RESULT}\n{result['content']}\n{END_RESULT}" for result in run)
                lead = (self.tools or HERMES)["before_results"]
                turns.append({"role": "user", "content": lead + results, "is_result": True})
            else:
                turns += map(self._with_calls, run)
        if tools:
            way = self.tools or HERMES
            default = self.default_system if way["keeps_default_system"] else None
            system = turns.pop(0)["content"] if turns[0]["role"] == "system" else default
            opening = [system.strip() if self.strips("system") else system] if system else []
            turns.insert(0, {"role": "system", "content": "\n\n".join([*opening, offer_text(tools, way)])})
        return turns

    def _with_calls(self, message: Message) -> Message:
        rest = {key: value for key, value in message.items() if key not in ("tools", "tool_calls", "reasoning_content")}
        text = "\n".join(filter(None, [message.get("content"), *map(call_text, message.get("tool_calls") or ())]))
        thought = (message.get("reasoning_content") or "").strip("\n")
        if thought and self.has_thoughts:
            text = f"{THINK}\n{thought}\n{END_THINK}\n\n" + text.lstrip("\n")
        return rest | {"content": text}

    def encode_prompt(self, messages: Sequence[Message], encode: Encode) -> list[int]:
        """Encode a chat that ends in a user turn, up to where the answer begins."""
        return self._encode(self._parts(messages, False) + [(part, False) for part in self.prompt_end], encode)[0]

    def encode_last_turn(self, messages: Sequence[Message], encode: Encode) -> tuple[list[int], list[bool]]:
        """Encode a chat so that only the last answer is supervised, and it follows exactly its prompt."""
        *prompt, answer = self.as_text(messages)
        context = [(part, False) for part, _ in self._parts(prompt, False)]
        return self._encode(context + self._turn("assistant", answer["content"], training=True), encode)

    def encode_chat(self, messages: Sequence[Message], encode: Encode) -> tuple[list[int], list[bool]]:
        """Return the ids of a whole chat, and which are supervised: the assistant's text and its stop id.

        Every answer stands as the model is to generate it, and no turn depends on those that follow.
        """
        return self._encode(self._parts(messages, True), encode)

    def as_generated(self, answer: str) -> tuple[list[Part], str]:
        """Return the header and text of `answer` as the model would generate it. A prompt may have opened <think>."""
        *header, end = self.prompt_end or [""]
        *_, usual = self.before["assistant"] or [""]
        if isinstance(end, str) and THINK in end:
            if answer.lstrip().startswith(THINK):
                end = end.partition(THINK)[0]
            elif END_THINK not in end + answer:
                answer = f"{END_THINK}\n\n{answer}"
        elif str(usual).endswith(" ") and not str(end).endswith((" ", "\n")):  # as in Mistral's: the model writes it
            answer = f" {answer}"
        return [*header, end], answer

    def _parts(self, messages: Sequence[Message], training: bool) -> list[tuple[Part, bool]]:
        messages = self.as_text(messages)
        if self.default_system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.default_system}, *messages]
        # Between a request and the results of its calls, the model is still at its thought.
        asked = max(
            (at for at, turn in enumerate(messages) if turn["role"] == "user" and not turn.get("is_result")), default=0
        )
        turns = [self._turn(turn["role"], turn["content"], training, at > asked) for at, turn in enumerate(messages)]
        if self.system_within and messages[0]["role"] == "system":
            system, at = turns.pop(0), len(self.before["user"])
            turns[-1 if self.system_within == "last" and not training else 0][at:at] = system
        return [(part, False) for part in self.start] + [part for turn in turns for part in turn]

    def _turn(self, role: str, content: str, training: bool, thinking: bool = False) -> list[tuple[Part, bool]]:
        """Return a turn's control ids and texts, each with whether it is supervised."""
        header, answer = self.before[role], role == "assistant"
        if self.strips(role):
            content = content.strip()
        if answer and training:
            header, content = self.as_generated(content)
        elif answer and self.cuts_thoughts is not None and END_THINK in content and not thinking:
            content = content.rpartition(END_THINK)[2].lstrip(self.cuts_thoughts)
        ending = [(part, answer and index == 0) for index, part in enumerate(self.after[role])]
        said = self.labels.get(content, content) if answer and self.labels else content
        return [*((part, False) for part in header), (said, answer), *ending]

    def _encode(self, parts: list[tuple[Part, bool]], encode: Encode) -> tuple[list[int], list[bool]]:
        marked: list[tuple[int, bool]] = []
        for is_text, run in groupby(parts, key=lambda part: isinstance(part[0], str)):
            if is_text:
                marked += self._encode_text([(str(text), flag) for text, flag in run], encode, opens=not marked)
            else:
                marked += [(int(token), flag) for token, flag in run]
        return [token for token, _ in marked], [flag for _, flag in marked]

    def _encode_text(self, run: list[tuple[str, bool]], encode: Encode, opens: bool) -> list[tuple[int, bool]]:
        """Encode the text between two control ids as one string. The ids beyond those of the header are supervised."""

        def ids_of(text: str) -> list[int]:
            if text and self.lead_in and not opens:
                return encode(self.lead_in + text)[len(encode(self.lead_in)) :]
            return encode(text) if text else []

        ids = ids_of("".join(text for text, _ in run))
        header = ids_of("".join(text for text, is_answer in run if not is_answer)) if run[-1][1] else ids
        given = common_prefix_length(header, ids)
        return [(token, index >= given) for index, token in enumerate(ids)]


NATIVE_FORMAT = ChatFormat(
    start=[BOS],
    before={"system": [SYSTEM], "user": [USER], "assistant": [ASSISTANT]},
    after={"system": [], "user": [], "assistant": [EOS]},
    stop_id=EOS,
    document_start=BOS,
    document_end=EOS,
    control_ids=list(range(len(CONTROL_NAMES))),
)


def calls_in(answer: str) -> tuple[list[dict[str, Any]], list[str]]:
    """Return an answer's well-formed tool calls and its malformed ones. Calls within <think> do not count."""
    before, thinks, _ = answer.rpartition(THINK)
    if END_THINK in answer and (answer.lstrip().startswith(THINK) or not thinks):
        return parse_calls(answer.partition(END_THINK)[2])
    return parse_calls("" if thinks and not before.strip() else answer)


def common_prefix_length(first: list[int], second: list[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def validate_messages(messages: Any, takes_tools: bool = False) -> None:
    """Accept an optional system turn, then alternating user and assistant turns that end in user.

    The results of an answer's calls take the place of a user turn.
    """
    if not isinstance(messages, list) or not messages:
        raise UserError("Messages must be a non-empty JSON array")
    plain = plain_stand_ins(messages) if takes_tools else dict(enumerate(messages))
    if not all(isinstance(message, dict) and message.keys() == {"role", "content"} for message in plain.values()):
        raise UserError("Each message must contain only role and content")
    for index, message in plain.items():
        role, content = message["role"], message["content"]
        if role not in ROLES:
            raise UserError(f"message {index} has invalid role {role!r}")
        if not isinstance(content, str) or not content.strip():
            raise UserError(f"message {index} must have content that is a string and not blank")
        check_unicode(content, f"message {index}")
    roles = [message["role"] for message in plain.values()]
    first = int(roles[0] == "system")
    if roles[-1] == "assistant" or roles == ["system"]:
        raise UserError(f"chat must end with a non-empty user turn; got {roles[-1]!r}")
    for place, index in enumerate(plain):
        due = "assistant" if (place - first) % 2 else "user"
        if place >= first and roles[place] != due:
            raise UserError(
                f"message {index} has role {roles[place]!r} where {due!r} is due: "
                "after an optional system turn, user and assistant alternate"
            )


def check_unicode(text: str, origin: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{origin} holds a lone surrogate at character {error.start}, which is not Unicode text. Remove it."
        ) from None
