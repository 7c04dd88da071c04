"""Finds the chat format that a Jinja template stands for, from what it makes of a few probe chats."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import combinations, cycle, product, takewhile
from typing import Any

from tokenizers import Tokenizer

from niels_gpt.data.template_format import TemplateFormat
from niels_gpt.data.template_sandbox import TODAY, TemplateError, render
from niels_gpt.formats.jinja_template import jinja_string
from niels_gpt.runtime.chat_format import END_THINK, ROLES, THINK, ChatFormat, Message, OwnTemplate, Part
from niels_gpt.runtime.tokenizer import encode_text
from niels_gpt.runtime.tools import CALL, ToolFormat, as_json

Atoms = list[Part]  # control ids and single characters
Prompts = list[tuple[list[Message], str]]  # chats, each with the text that the template makes of it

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
# The words of these turns are easy to find in a rendered chat.
_SYSTEM, _RESULT = {"role": "system", "content": "Qsystemq"}, {"role": "tool", "content": "Qtoolq"}
_ASKED, _ANSWERED = {"role": "user", "content": "Qfirstq"}, {"role": "assistant", "content": "Qanswerq"}
_THREE_TURNS = [_ASKED, _ANSWERED, {"role": "user", "content": "Qsecondq"}]
_MARKED = {  # each chat with its `add_generation_prompt`
    "prompt": (_THREE_TURNS, True),
    "three turns": (_THREE_TURNS, False),
    "question": ([_ASKED], False),
    "answer": ([_ASKED, _ANSWERED], False),
    "system": ([_SYSTEM, _ASKED], True),
    "long": ([{"role": ROLES[1 + number % 2], "content": f"Q{number}q"} for number in range(15)], True),
}
_CALLING: list[Message] = [
    {"role": "assistant", "content": text, "tool_calls": _CALLS[:count]} for text, count in (("", 1), ("One moment", 2))
]
_TOOL_CHATS: list[list[Message]] = [
    [_SYSTEM, _ASKED],
    [_ASKED],
    [_ASKED, _CALLING[0], _RESULT],
    [_SYSTEM, _ASKED, _CALLING[1], _RESULT, _RESULT, {"role": "assistant", "content": "Done"}, _ASKED],
]

_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
# llama-server sets these variables by itself. Under other names, they stay as they were in training.
_SERVER_VARIABLES = {"date_string": "fixed_date", "enable_thinking": "fixed_thinking"}


def read_template(template: str, tokenizer: Tokenizer, variables: dict[str, Any], end_ids: list[int]) -> ChatFormat:
    """Return the format that gives the template's prompt ids, or raise a TemplateError.

    That is fixed text around each turn where possible, since a bundle can hold it. Otherwise it renders the template.
    `tokenizer` must read control tokens as such. Documents get the stop id on both sides.
    """
    probe = _Probe(_self_contained(template, variables), tokenizer)
    chat = _fixed_format(probe)
    if chat is None:
        return _rendered_format(probe, end_ids)
    if tools := _tool_format(probe, chat):
        return replace(chat, tools=tools)
    if re.search(r"\btools\b", template):  # it has a wording of its own for them, which exports keep
        return replace(chat, own_template=probe.own_template(chat.default_system, [chat.stop_id, *end_ids]))
    return chat


class _Probe:
    """What a template and its tokenizer make of the probe chats."""

    def __init__(self, jinja: str, tokenizer: Tokenizer) -> None:
        self.jinja, self.encode = jinja, cache(partial(encode_text, tokenizer))  # the same turns come many times
        self.added = tokenizer.get_added_tokens_decoder()
        # These tokens may mark a turn. DeepSeek's are not flagged as special, and <think> belongs to an answer.
        self.controls = {
            token.content: id_
            for id_, token in self.added.items()
            if (token.special or _MARKUP.fullmatch(token.content)) and token.content not in (THINK, END_THINK)
        }
        self.texts, self.prompts = _render_probes(jinja)

    def gaps(self, name: str) -> list[Atoms]:
        """Return what the template wrote before, between and after the turns of a marked chat."""
        text, gaps = self.texts[name], []
        for message in _MARKED[name][0]:
            gap, found, text = text.partition(message["content"])
            if not found:
                raise TemplateError(f"drops, moves or alters a {message['role']} turn")
            gaps.append(gap)
        return [self.atoms(gap) for gap in (*gaps, text)]

    def atoms(self, text: str) -> Atoms:
        longest_first = sorted(self.controls, key=len, reverse=True)
        spellings = [re.escape(spelling) for spelling in longest_first if spelling in text]
        return [self.controls.get(atom, atom) for atom in re.findall("|".join([*spellings, "."]), text, re.DOTALL)]

    def first_match(self, guess: ChatFormat, changes: Iterable[dict[str, Any]], prompts: Prompts) -> ChatFormat | None:
        """Try each of the `changes` to `guess`, and return the first format that gives the ids of all `prompts`."""
        expected = [(chat, self.encode(text)) for chat, text in prompts]
        for change in changes:
            candidate = replace(guess, **change)
            if all(candidate.encode_prompt(chat, self.encode) == ids for chat, ids in expected):
                return candidate
        return None

    def own_template(self, default_system: str | None, end_ids: list[int]) -> OwnTemplate:
        return OwnTemplate(jinja=self.jinja, default_system=default_system, end_ids=sorted(set(end_ids)))


def _fixed_format(probe: _Probe) -> ChatFormat | None:
    """Return the format with the same text around every turn of a role, if the template has one."""
    guess = _guess(probe)
    if guess is None:
        return None
    options: dict[str, Any] = _OPTIONS | {"system_within": ["first", "last"] if guess.system_within else [None]}
    changes = (dict(zip(options, values, strict=True)) for values in product(*options.values()))
    return probe.first_match(guess, changes, probe.prompts)


def _guess(probe: _Probe) -> ChatFormat | None:
    """Guess the format from the gaps around the user, assistant and user turn of a prompt.

    A gap is one role's end and the next one's beginning. How chats end tells where to divide it.
    """
    opening, user_to_answer, answer_to_user, user_to_prompt = probe.gaps("prompt")
    after_question, after_answer = probe.gaps("question")[-1], probe.gaps("answer")[-1]
    # A template that rejects a system turn gets it as Gemma 3's does: as the first paragraph of the first user turn.
    around_system: list[Atoms] = probe.gaps("system")[:2] if probe.texts["system"] else [opening, ["\n", "\n"]]
    to_system, system_to_user = around_system
    if not answer_to_user or not isinstance(stop_id := answer_to_user[0], int):
        return None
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
        if any(isinstance(atom, int) and probe.added[atom].special for atom in middle):
            return None  # a default system turn is text, which may hold only tokens such as <tool_call>
        default_system = "".join(atom if isinstance(atom, str) else probe.added[atom].content for atom in middle)
        start = [atom for atom in to_system[:1] if isinstance(atom, int) and atom not in user_to_answer]

    before = {
        "system": to_system[len(opening if within else start) :],
        "user": before_user,
        "assistant": user_to_answer[len(after_user) :],
    }
    after = {"system": system_to_user if within else after_system, "user": after_user, "assistant": after_assistant}
    written = [*start, *user_to_answer, *answer_to_user, *user_to_prompt, *to_system, *system_to_user]
    return ChatFormat(
        start=_joined(start),
        before={role: _joined(atoms) for role, atoms in before.items()},
        after={role: _joined(atoms) for role, atoms in after.items()},
        stop_id=stop_id,
        document_start=stop_id,
        document_end=stop_id,
        control_ids=sorted({atom for atom in written if isinstance(atom, int)}),
        default_system=default_system,
        system_within="first" if within else None,
        generation_prompt=None if user_to_prompt == user_to_answer else _joined(user_to_prompt[len(after_user) :]),
    )


def _rendered_format(probe: _Probe, end_ids: list[int]) -> ChatFormat:
    """Return a format that renders the template for each chat."""
    probe.gaps("long")  # it must keep every turn
    _, before_answer, after_answer, after_question = map(_joined, probe.gaps("prompt"))
    if any(isinstance(part, int) and part not in after_question for part in before_answer):
        raise TemplateError("leaves control tokens before an answer for the model to write")
    answer_end = str(after_answer.pop(0)) if after_answer and isinstance(after_answer[0], str) else ""
    if answer_end.strip() or not after_answer:
        raise TemplateError("does not end an answer with a control token")
    stop_id, prompt = int(after_answer[0]), probe.texts["prompt"]
    written = [prompt, *(text for _, text in probe.prompts)]
    spellings = {spelling: id_ for spelling, id_ in probe.controls.items() if any(spelling in text for text in written)}
    guess = TemplateFormat(
        start=[],
        before={role: [] for role in ROLES},
        after={"system": [], "user": [], "assistant": [stop_id]},
        stop_id=stop_id,
        document_start=stop_id,
        document_end=stop_id,
        control_ids=sorted(spellings.values()),
        generation_prompt=_joined(probe.atoms(prompt.removeprefix(probe.texts["three turns"]))),
        cuts_thoughts="" if END_THINK in probe.jinja else None,
        own_template=probe.own_template(None, [stop_id, *end_ids]),
        spellings=spellings,
        answer_end=answer_end,
    )
    if chat := probe.first_match(guess, ({"lead_in": text} for text in _OPTIONS["lead_in"]), probe.prompts):
        return chat
    raise TemplateError("gives other ids than its text does between the control tokens")


def _tool_format(probe: _Probe, chat: ChatFormat) -> ToolFormat | None:
    """Return how the template writes tools, or None unless the Hermes convention gives exactly its ids."""
    if CALL not in probe.jinja:
        return None
    contexts = [_context(_TOOL_CHATS[0]), *(_context(messages, tools=_TOOLS) for messages in _TOOL_CHATS)]
    try:
        plain, *texts = render(probe.jinja, contexts)
    except TemplateError:
        return None
    # What tools add between the system turn and the user's.
    system, question = _SYSTEM["content"], _ASKED["content"]
    usual, longer = (text.partition(system)[2].partition(question)[0] for text in (plain, texts[0]))
    before, _, after = longer.removesuffix(usual).partition("".join(f"\n{as_json(tool)}" for tool in _TOOLS))
    changes = (
        {"tools": ToolFormat(before=before[2:], after=after, before_results=lead, keeps_default_system=keeps)}
        for lead, keeps in product(("", "\n"), (True, False))
    )
    offering = [[*turns[:-1], turns[-1] | {"tools": _TOOLS}] for turns in _TOOL_CHATS]
    found = probe.first_match(chat, changes, list(zip(offering, texts, strict=True)))
    return found.tools if found else None


def _context(messages: list[Message], is_prompt: bool = True, tools: Any = None) -> dict[str, Any]:
    return {"messages": messages, "add_generation_prompt": is_prompt, "tools": tools, "documents": None}


@cache
def _render_probes(jinja: str) -> tuple[dict[str, str], Prompts]:
    """Render the marked chats, and chats that put every probe text in every role, with and without a system turn."""
    chats = []
    for shift, has_system, length in product(range(len(_PROBE_TEXTS)), (False, True), (1, 15)):
        contents = _PROBE_TEXTS[shift:] + _PROBE_TEXTS[:shift]
        turns = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), contents * 3)]
        system = [{"role": "system", "content": contents[-1]}] if has_system else []
        chats.append(system + turns[:length])
    texts = render(jinja, [_context(*sample) for sample in _MARKED.values()] + [_context(chat) for chat in chats])
    prompts = [(chat, text) for chat, text in zip(chats, texts[len(_MARKED) :], strict=True) if text]
    return dict(zip(_MARKED, texts, strict=False)), prompts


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
