"""Finds the chat format that a Jinja template stands for, from what it makes of a few probe chats."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations, cycle, product, takewhile
from typing import Any

from tokenizers import Tokenizer

from niels_gpt.data.template_format import TemplateFormat
from niels_gpt.data.template_sandbox import TODAY, TemplateError, render
from niels_gpt.formats.string_templates import jinja_string
from niels_gpt.runtime.chat_format import END_THINK, ROLES, THINK, ChatFormat, Encode, Message, OwnTemplate, Part
from niels_gpt.runtime.tokenizer import encode_text
from niels_gpt.runtime.tools import CALL, ToolFormat, as_json

Atoms = list[Part]  # control ids and single characters

_MARKS = ("Qsystemq", "Qfirstq", "Qanswerq", "Qsecondq")
_MARKUP = re.compile(r"[<\[].*[>\]]")
_PROBE_TEXTS = (
    "Hi",
    " Two  spaces, 12 digits\tand a tab ",
    "\n\ndef f(x):\n\n    return {'a': x[0]} < 2  # \"{{ 1 }}\" \\ &\r\n",
    "你好 🙂 café",
    "A long turn. " * 200,
    f"{THINK}\nLet me see.\n{END_THINK}\n\nYes",
)
# These fields of a ChatFormat do not show in the text around the turns, so each of their values is tried.
_OPTIONS: dict[str, list[Any]] = {
    "lead_in": ["", "\n"],
    "cuts_thoughts": [None, "\n", ""],
    "strip_content": [False, True, *(list(roles) for count in (1, 2) for roles in combinations(ROLES, count))],
}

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

_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
# llama-server sets these variables by itself. Under other names, they stay as they were in training.
_SERVER_VARIABLES = {"date_string": "fixed_date", "enable_thinking": "fixed_thinking"}


class IrregularTemplateError(TemplateError):
    """The template works, but no `ChatFormat` stands for it."""


def read_template(template: str, tokenizer: Tokenizer, variables: dict[str, Any]) -> ChatFormat:
    """Return the format that gives the template's prompt ids, or raise a TemplateError.

    `tokenizer` must read control tokens as such. Documents get the stop id on both sides.
    """
    marked, probes = _chat(_MARKS[0], _MARKS[1:]), _probe_chats()
    samples = [(marked[1:], True), (marked[1:2], False), (marked[1:3], False), (marked[:2], True)]
    contexts = [
        {**variables, "messages": messages, "add_generation_prompt": prompt, "tools": None, "documents": None}
        for messages, prompt in [*samples, *((chat, True) for chat in probes)]
    ]
    texts = render(template, contexts)
    controls = _controls(tokenizer)
    ordinary = {id_: token.content for id_, token in tokenizer.get_added_tokens_decoder().items() if not token.special}

    def gaps(sample: int) -> list[Atoms]:
        return [_atoms(gap, controls) for gap in _gaps(texts[sample], samples[sample][0])]

    # A template that rejects a system turn gets it as Gemma 3's does: as the first paragraph of the first user turn.
    around_system: list[Atoms] = gaps(3)[:2] if texts[3] else [gaps(0)[0], ["\n", "\n"]]
    guess = _guess(gaps(0), gaps(1)[-1], gaps(2)[-1], around_system, ordinary)

    encode = partial(encode_text, tokenizer)
    expected = [(chat, encode(text)) for chat, text in zip(probes, texts[len(samples) :], strict=True) if text]
    options: dict[str, Any] = _OPTIONS | {"system_within": ["first", "last"] if guess.system_within else [None]}
    for values in product(*options.values()):
        candidate = replace(guess, **dict(zip(options, values, strict=True)))
        if all(candidate.encode_prompt(chat, encode) == ids for chat, ids in expected):
            return replace(candidate, tools=read_tools(template, candidate, encode, variables))
    raise IrregularTemplateError("does not put the same text around every turn of a role, or alters what the turns say")


def _controls(tokenizer: Tokenizer) -> dict[str, int]:
    """Return the tokens that may mark a turn. Some models, such as DeepSeek's, do not flag those as special."""
    added = tokenizer.get_added_tokens_decoder()
    marks = {token.content: id_ for id_, token in added.items() if token.special or _MARKUP.fullmatch(token.content)}
    return {spelling: id_ for spelling, id_ in marks.items() if spelling not in (THINK, END_THINK)}  # answers hold them


def rendering_format(template: str, tokenizer: Tokenizer, variables: dict[str, Any], end_ids: list[int]) -> ChatFormat:
    """Return a format that renders the template for each chat, once that has passed the probes within the limits."""
    marked, probes, jinja = _chat(None, _MARKS[1:]), _probe_chats(), _self_contained(template, variables)
    long = _chat(None, [f"Q{number}q" for number in range(15)])
    samples = [(marked, True), (marked, False), (long, True), *((chat, True) for chat in probes)]
    contexts = [
        {"messages": chat, "add_generation_prompt": ask, "tools": None, "documents": None} for chat, ask in samples
    ]
    asking, plain, whole, *texts = render(jinja, contexts)
    _gaps(whole, long)
    controls = _controls(tokenizer)
    spellings = {
        spelling: id_ for spelling, id_ in controls.items() if any(spelling in text for text in (asking, *texts))
    }
    _, before_answer, after_answer, after_question = (_joined(_atoms(gap, spellings)) for gap in _gaps(asking, marked))
    if any(isinstance(part, int) and part not in after_question for part in before_answer):
        raise TemplateError("leaves control tokens before an answer for the model to write")
    answer_end = after_answer.pop(0) if after_answer and isinstance(after_answer[0], str) else ""
    if str(answer_end).strip() or not after_answer or not isinstance(stop_id := after_answer[0], int):
        raise TemplateError("does not end an answer with a control token")
    guess = TemplateFormat(
        start=[],
        before={role: [] for role in ROLES},
        after={"system": [], "user": [], "assistant": [stop_id]},
        stop_id=stop_id,
        document_start=stop_id,
        document_end=stop_id,
        control_ids=sorted(spellings.values()),
        generation_prompt=_joined(_atoms(asking.removeprefix(plain), spellings)),
        cuts_thoughts="" if END_THINK in template else None,
        own_template=OwnTemplate(jinja=jinja, default_system=None, end_ids=sorted({stop_id, *end_ids})),
        spellings=spellings,
        answer_end=str(answer_end),
    )
    encode = partial(encode_text, tokenizer)
    for candidate in (replace(guess, lead_in=lead_in) for lead_in in _OPTIONS["lead_in"]):
        pairs = zip(probes, texts, strict=True)
        if all(candidate.encode_prompt(chat, encode) == encode(text) for chat, text in pairs if text):
            return candidate
    raise TemplateError("gives other ids than its text does between the control tokens")


def _chat(system: str | None, turns: Sequence[str]) -> list[Message]:
    messages = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), turns)]
    return messages if system is None else [{"role": "system", "content": system}, *messages]


def _probe_chats() -> list[list[Message]]:
    """Return short and long chats, with and without a system turn, that put every probe text in every role."""
    rotations = [_PROBE_TEXTS[shift:] + _PROBE_TEXTS[:shift] for shift in range(len(_PROBE_TEXTS))]
    return [
        _chat(system, (texts * 3)[:length]) for texts in rotations for system in (None, texts[-1]) for length in (1, 15)
    ]


def _gaps(text: str, messages: list[Message]) -> list[str]:
    """Return the text that the template wrote before, between and after the turns."""
    gaps = []
    for message in messages:
        gap, found, text = text.partition(message["content"])
        if not found:
            raise TemplateError(f"drops, moves or alters a {message['role']} turn")
        gaps.append(gap)
    return [*gaps, text]


def _atoms(text: str, controls: dict[str, int]) -> Atoms:
    spellings = [re.escape(spelling) for spelling in sorted(controls, key=len, reverse=True) if spelling in text]
    return [controls.get(atom, atom) for atom in re.findall("|".join([*spellings, "."]), text, re.DOTALL)]


def _guess(
    gaps: list[Atoms], after_question: Atoms, after_answer: Atoms, around_system: list[Atoms], ordinary: dict[int, str]
) -> ChatFormat:
    """Guess the format from the `gaps` around the user, assistant and user turn of a prompt.

    A gap is one role's end and the next one's beginning. How chats end tells where to divide it.
    `ordinary` are added tokens that text may hold, such as `<tool_call>`.
    """
    (opening, user_to_answer, answer_to_user, user_to_prompt), (to_system, system_to_user) = gaps, around_system
    if not answer_to_user or not isinstance(stop_id := answer_to_user[0], int):
        raise IrregularTemplateError("does not end an answer with a control token")
    after_user = _common_start(user_to_answer, after_question, user_to_prompt)
    answer_end = max(1, len(_common_start(answer_to_user, after_answer)))
    within = bool(opening) and to_system[: len(opening)] == opening
    to_user = [answer_to_user[answer_end:], opening, *([] if within else [system_to_user])]
    before_user = _common_start(*(gap[::-1] for gap in to_user))[::-1]
    after_system, after_assistant, start = (
        gap[: len(gap) - len(before_user)] for gap in (system_to_user, answer_to_user, opening)
    )

    default_system = None
    middle = start[len(to_system) : len(start) - len(after_system)]
    if not within and (to_system or after_system) and start == [*to_system, *middle, *after_system]:
        if any(isinstance(atom, int) and atom not in ordinary for atom in middle):
            raise IrregularTemplateError("has control tokens within its default system turn")
        default_system = "".join(atom if isinstance(atom, str) else ordinary[atom] for atom in middle)
        start = [atom for atom in to_system[:1] if isinstance(atom, int) and atom not in user_to_answer]

    before = {
        "system": to_system[len(opening if within else start) :],
        "user": before_user,
        "assistant": user_to_answer[len(after_user) :],
    }
    after = {"system": system_to_user if within else after_system, "user": after_user, "assistant": after_assistant}
    return ChatFormat(
        start=_joined(start),
        before={role: _joined(atoms) for role, atoms in before.items()},
        after={role: _joined(atoms) for role, atoms in after.items()},
        stop_id=stop_id,
        document_start=stop_id,
        document_end=stop_id,
        control_ids=sorted(
            {atom for gap in (start, *gaps[1:], *around_system) for atom in gap if isinstance(atom, int)}
        ),
        default_system=default_system,
        system_within="first" if within else None,
        generation_prompt=None if user_to_prompt == user_to_answer else _joined(user_to_prompt[len(after_user) :]),
    )


def _common_start(*sequences: Atoms) -> Atoms:
    columns = zip(*sequences, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def _joined(atoms: Atoms) -> list[Part]:
    parts: list[Part] = []
    for atom in atoms:
        if parts and isinstance(parts[-1], str) and isinstance(atom, str):
            parts[-1] += atom
        else:
            parts.append(atom)
    return parts


def read_tools(template: str, chat: ChatFormat, encode: Encode, variables: dict[str, Any]) -> ToolFormat | None:
    """Return how the template writes tools, or None unless the Hermes convention gives exactly its ids."""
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
            tool_format = ToolFormat(before=before[2:], after=after, before_results=lead, keeps_default_system=keeps)
            encode_prompt = replace(chat, tools=tool_format).encode_prompt
            if all(
                encode_prompt([*turns[:-1], turns[-1] | {"tools": _TOOLS}], encode) == ids for turns, ids in expected
            ):
                return tool_format
    return None


def own_template(template: str, variables: dict[str, Any], chat: ChatFormat, end_ids: list[int]) -> OwnTemplate | None:
    """Return `template` for later exports, if it takes tools and `chat`, which was read from it, does not."""
    if chat.tools or not re.search(r"\btools\b", template):
        return None
    jinja = _self_contained(template, variables)
    return OwnTemplate(jinja=jinja, default_system=chat.default_system, end_ids=sorted({chat.stop_id, *end_ids}))


def _self_contained(template: str, variables: dict[str, Any]) -> str:
    """Write `variables` and the date into the template, so that it gives the same prompts wherever it runs."""
    jinja = _CLOCK.sub(lambda call: jinja_string(TODAY.strftime(call[2])), template)
    jinja = jinja.replace("strftime_now is defined", "true")
    for name, value in (variables | {"bos_token": variables.get("bos_token", "")}).items():  # an export always has one
        literal = jinja_string(value) if isinstance(value, str) else str(value).lower()
        assignment = f"{{% set {name} = {literal} %}}\n"
        if name.isidentifier() and name in jinja and assignment not in jinja:
            jinja = assignment + jinja
    for name, other in _SERVER_VARIABLES.items():
        jinja = re.sub(rf"\b{name}\b", other, jinja)
    return jinja
