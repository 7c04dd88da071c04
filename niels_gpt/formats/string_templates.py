"""The Jinja chat template and its tokenizer, for runtimes that render a chat as text and then tokenize it.

No text can spell the control ids of our own tokenizers, so there they are spelled as sentinels, with a UUID.
"""

import json
import re
from dataclasses import replace

from tokenizers import AddedToken, Tokenizer, processors

from niels_gpt.data.tokenizer import SENTINEL_IDS, TextTokenizer, make_sentinels
from niels_gpt.runtime.chat_format import (
    BOS,
    CONTROL_NAMES,
    END_THINK,
    NATIVE_FORMAT,
    PAD,
    ROLES,
    UNK,
    ChatFormat,
    OwnTemplate,
    Part,
)
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.tokenizer import encode_text
from niels_gpt.runtime.tools import END_RESULT, RESULT

_SENTINEL = re.compile(r"<\|[a-z]+_[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\|>")
# Only the escapes that Jinja and llama.cpp's engine read alike.
_ESCAPES = str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r", "\t": r"\t"})

# `last.request` is the user's last message. `last.turn` is where the last turn of the user or of the tools begins.
_FIND_LAST_TURNS = """\
{%- set last = namespace(request=0, turn=0) -%}
{%- for message in messages -%}
    {%- if message['role'] == 'user' -%}{%- set last.request = loop.index0 -%}{%- set last.turn = loop.index0 -%}
    {%- elif message['role'] == 'tool' and messages[loop.index0 - 1]['role'] != 'tool' -%}
        {%- set last.turn = loop.index0 -%}
    {%- endif -%}
{%- endfor -%}"""
_TEXT_WITH_CALLS = r"""    {%- set turn = namespace(text=message['content'] or '') -%}
    {%- for call in message['tool_calls'] or [] -%}
        {%- set arguments = call['function']['arguments'] -%}
        {%- set turn.text = turn.text + ('\n' if turn.text else '') + '<tool_call>\n{"name": "'
            + call['function']['name'] + '", "arguments": '
            + (arguments if arguments is string else arguments | tojson) + '}\n</tool_call>' -%}
    {%- endfor -%}"""
_WITH_REASONING = r"""    {%- if message['reasoning_content'] -%}
        {%- set turn.text = '<think>\n' + message['reasoning_content'].strip('\n') + '\n</think>\n\n' + turn.text -%}
    {%- endif -%}"""


def _is_native_format(chat: ChatFormat) -> bool:
    """Tell whether this is our own chat format, with or without a default system turn, labels and tools."""
    return replace(chat, default_system=None, labels=None, tools=None) == NATIVE_FORMAT


def is_native(tokenizer: TextTokenizer) -> bool:
    """Tell whether niels-gpt trained the tokenizer."""
    return _is_native_format(tokenizer.chat_format) and not tokenizer.runtime.get_added_tokens_decoder()


def control_spellings(tokenizer: TextTokenizer) -> dict[int, str]:
    """Return how a template writes each control id. Runtimes would find our plain names in a user's text."""
    spellings = {token: str(tokenizer.runtime.id_to_token(token)) for token in tokenizer.chat_format.control_ids}
    if is_native(tokenizer):
        # A bundle has no spm.model, which is where the sentinels are kept.
        spellings |= tokenizer.sentinels or make_sentinels(bytes.fromhex(tokenizer.sha256))
        spellings |= {PAD: f"<|pad_{tokenizer.sha256[:32]}|>", UNK: f"<|unk_{tokenizer.sha256[:32]}|>"}
    return spellings


def jinja_string(text: str) -> str:
    return f"'{text.translate(_ESCAPES)}'"


def continuation_jinja_template(tokenizer: TextTokenizer) -> str:
    """Return the template of a model that was only pretrained: the last message begins a document."""
    start = control_spellings(tokenizer)[tokenizer.chat_format.document_start]
    return "{{- " + jinja_string(start) + " + messages[-1]['content'] -}}\n"


def _with_default_system(own: OwnTemplate, default_system: str | None) -> str:
    """Return the model's own template, with the default system turn that fine-tuning may have given it."""
    if default_system is None or default_system == own["default_system"]:
        return own["jinja"]
    turn = "{'role': 'system', 'content': " + jinja_string(default_system) + "}"
    insertion = "{% if messages[0]['role'] != 'system' %}{% set messages = [" + turn + "] + messages %}{% endif %}\n"
    return insertion + own["jinja"]


def jinja_template(tokenizer: TextTokenizer) -> str:
    """Return a chat template that Transformers and llama.cpp both render. It writes the opening ids itself."""
    chat, spellings = tokenizer.chat_format, control_spellings(tokenizer)
    if chat.own_template and not chat.tools:
        return _with_default_system(chat.own_template, chat.default_system)

    def literal(parts: list[Part]) -> str:
        return jinja_string("".join(part if isinstance(part, str) else spellings[part] for part in parts))

    def content(role: str, text: str) -> str:
        return f"({text} | trim)" if chat.strips(role) else text

    def write(*texts: str) -> str:
        return "{{- " + " + ".join(texts) + " -}}"

    def turn(role: str, text: str) -> str:
        return write(literal(chat.before[role]), text, literal(chat.after[role]))

    def system(text: str) -> str:
        return turn("system", content("system", text))

    said = "turn.text" if chat.tools else "message['content']"
    turns = {role: turn(role, content(role, said)) for role in ROLES}
    default = "" if chat.default_system is None else system(literal([chat.default_system]))
    lines = [write(literal(chat.start))]
    given = _if("messages[0]['role'] == 'system'", system("messages[0]['content']"), default)
    if tools := chat.tools:
        kept = chat.default_system if tools["keeps_default_system"] else None
        first, otherwise = (
            write(content("system", text), "'\\n\\n'") for text in ("messages[0]['content']", literal([kept or ""]))
        )
        offer = (
            write(literal(chat.before["system"]))
            + _if("messages[0]['role'] == 'system'", first, otherwise if kept else "")
            + write(literal([tools["before"]]))
            + "{%- for tool in tools -%}{{- '\\n' + (tool | tojson) -}}{%- endfor -%}"
            + write(literal([tools["after"], *chat.after["system"]]))
        )
        given = _if("tools", offer, given)
    user_header = write(literal(chat.before["user"]))
    if chat.system_within:
        here = "loop.index <= 2" if chat.system_within == "first" else "loop.index0 == last.turn"
        user_header += _if(here, given)
        turns |= {"system": "", "user": user_header + write(content("user", said), literal(chat.after["user"]))}
    elif tools:
        lines.append(given)
        turns["system"] = _if("not loop.first", turns["system"])
    elif default:
        lines.append(_if("messages[0]['role'] != 'system'", default))
    if tools:
        opens, closes = (
            f"loop.{end} or messages[loop.index0 {step}]['role'] != 'tool'"
            for end, step in (("first", "- 1"), ("last", "+ 1"))
        )
        turns["tool"] = (
            _if(opens, user_header + write(literal([tools["before_results"]])), write("'\\n'"))
            + write(literal([f"{RESULT}\n"]), said, literal([f"\n{END_RESULT}"]))
            + _if(closes, write(literal(chat.after["user"])))
        )
    thought = f"'{END_THINK}' in {said}"
    if chat.cuts_thoughts is not None:
        cut = f"{content('assistant', said)}.split('{END_THINK}')[-1]"
        cut += f".lstrip({literal([chat.cuts_thoughts])})" if chat.cuts_thoughts else ""
        earlier = "loop.index0 < last.request" if tools else "not loop.last"
        turns["assistant"] = _if(f"{earlier} and {thought}", turn("assistant", cut), turns["assistant"])
    header, closing = chat.as_generated("")
    if chat.generation_prompt:  # an answer that ends a chat is one to train on, so it follows that prompt
        plain = write(literal([*header, closing]), content("assistant", said), literal(chat.after["assistant"]))
        turns["assistant"] = _if(f"loop.last and not {thought}", plain, turns["assistant"])
    if chat.system_within == "last" or (tools and chat.cuts_thoughts is not None):
        lines.append(_FIND_LAST_TURNS)
    lines.append("{%- for message in messages -%}")
    lines += [_TEXT_WITH_CALLS] * bool(tools) + [_WITH_REASONING] * bool(tools and chat.has_thoughts)
    for role, written in turns.items():
        lines += [
            f"    {{%- {'if' if role == ROLES[0] else 'elif'} message['role'] == '{role}' -%}}",
            f"        {written}",
        ]
    lines += [
        "    {%- else -%}",
        "        {{- raise_exception('The roles are system, user and assistant, not ' + message['role']) -}}",
        "    {%- endif -%}",
        "{%- endfor -%}",
        _if("add_generation_prompt", write(literal(chat.prompt_end))),
    ]
    return "\n".join(lines) + "\n"


def _if(condition: str, then: str, otherwise: str = "") -> str:
    return f"{{%- if {condition} -%}}{then}{otherwise and '{%- else -%}'}{otherwise}{{%- endif -%}}"


def template_tokenizer(tokenizer: TextTokenizer) -> Tokenizer:
    """Return a tokenizer that reads each control id from its spelling in a rendered template."""
    spellings = control_spellings(tokenizer)
    if is_native(tokenizer):
        spellings = {token: spellings[token] for token in (PAD, *SENTINEL_IDS)}
        exported = _respelled(tokenizer.definition, spellings)
        exported.add_special_tokens([AddedToken(name, special=True, normalized=False) for name in spellings.values()])
    else:
        exported = Tokenizer.from_str(tokenizer.definition)
    if _is_native_format(tokenizer.chat_format):  # plain text opens as a pretraining document does
        exported.post_processor = processors.TemplateProcessing(
            single=["start", "$A"],
            pair=["start", "$A", "start", "$B"],
            special_tokens=[{"id": "start", "ids": [BOS], "tokens": [spellings[BOS]]}],
        )
    _check_spellings(exported, spellings, "The exported tokenizer")
    return exported


def has_sentinels(tokenizer: Tokenizer, origin: object) -> bool:
    """Tell whether `template_tokenizer` made this from one of our own, and no token was added since."""
    spellings = {token: str(tokenizer.id_to_token(token)) for token in SENTINEL_IDS}
    sentinels = {token: text for token, text in spellings.items() if _SENTINEL.fullmatch(text)}
    _check_spellings(tokenizer, sentinels, origin)
    return sentinels == spellings and tokenizer.get_added_tokens_decoder().keys() - {PAD} == spellings.keys()


def without_sentinels(tokenizer: Tokenizer, chat: ChatFormat) -> TextTokenizer:
    restored = _respelled(tokenizer.to_str(), {token: CONTROL_NAMES[token] for token in (PAD, *SENTINEL_IDS)})
    return TextTokenizer(restored.to_str(), chat)


def _check_spellings(tokenizer: Tokenizer, spellings: dict[int, str], origin: object) -> None:
    """Refuse a control token that would be read as text, which would silently garble every chat."""
    for token, spelling in spellings.items():
        if encode_text(tokenizer, spelling) != [token] or token not in tokenizer.get_added_tokens_decoder():
            raise UserError(f"{origin}: {spelling} does not encode to its single id {token}. Use a bundle instead.")


def _respelled(definition: str, spellings: dict[int, str]) -> Tokenizer:
    values = json.loads(definition) | {"added_tokens": [], "post_processor": None}
    model = values["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [[spellings.get(token, text), score] for token, (text, score) in enumerate(model["vocab"])]
    else:
        model["vocab"] = {spellings.get(token, text): token for text, token in model["vocab"].items()}
    return Tokenizer.from_str(json.dumps(values))
