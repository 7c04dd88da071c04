"""The Modelfile from which Ollama makes a model."""

import re

from niels_gpt.formats.gguf.tokenizer import Vocabulary
from niels_gpt.formats.gguf.weights import context_length
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runtime.chat_format import ROLES, ChatFormat, Part
from niels_gpt.runtime.tools import END_RESULT, RESULT

MAX_CONTEXT = 8192  # Ollama allocates the whole context at once, and Llama 3's would take gigabytes

_NOT_PLAIN = re.compile(r'[^ -~]|["\\]')
# Ollama finds the tag that it parses answers for in the plain text after `if .ToolCalls`.
_CALLS = (
    "{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>\n"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n</tool_call>{{ end }}{{ end }}'
)


def modelfile(saved: SavedModel, vocabulary: Vocabulary, model_file: str) -> str:
    chat, context = saved.tokenizer.chat_format, context_length(saved.model.config)
    lines = [
        f"FROM ./{model_file}",
        f'TEMPLATE """\n{_go_template(chat, vocabulary)}\n"""',
        f"PARAMETER num_ctx {min(context, MAX_CONTEXT)}",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
    ]
    # A parameter has no escapes. Without this one, Ollama still stops at the id that the GGUF file names.
    if not _NOT_PLAIN.search(stop := vocabulary.pieces[chat.stop_id]):
        lines.append(f'PARAMETER stop "{stop}"')
    return "\n".join(lines) + "\n"


def _go_template(chat: ChatFormat, vocabulary: Vocabulary) -> str:
    def write(parts: list[Part]) -> str:
        """Text goes into string constants, escaped so that neither the Modelfile nor Go can take it for syntax."""
        text = "".join(part if isinstance(part, str) else vocabulary.pieces[part] for part in parts)
        escaped = _NOT_PLAIN.sub(lambda match: r"\n" if match[0] == "\n" else rf"\U{ord(match[0]):08x}", text)
        return _action(f'"{escaped}"') if text else ""

    def turn(role: str, content: str) -> str:
        return write(chat.before[role]) + content + write(chat.after[role])

    default = chat.default_system
    default = default.strip() if default and chat.strips("system") else default
    stand_in = "" if default is None else turn("system", write([default]))
    lines, contents = [write(chat.start[1:] if vocabulary.adds_bos else chat.start)], dict.fromkeys(ROLES, "")
    given = _action("if $.System") + turn("system", _action("$.System")) + _action("else") + stand_in + _action("end")
    if way := chat.tools:
        kept = write([f"{default}\n\n"]) if default and way["keeps_default_system"] else ""
        offer = _action("if $.System") + _action("$.System") + write(["\n\n"]) + _action("else") + kept + _action("end")
        tool = write(['\n{"type": "function", "function": ']) + _action(".Function") + write(["}"])
        offer += write([way["before"]]) + _action("range $.Tools") + tool + _action("end") + write([way["after"]])
        given = _action("if $.Tools") + turn("system", offer) + _action("else") + given + _action("end")
    if chat.system_within:
        here = "le $i 1" if chat.system_within == "first" else "eq (len (slice $.Messages $i)) 1"
        contents = {"user": _action(f"if {here}") + given + _action("end"), "assistant": ""}
    elif way:
        lines.append(given)
        del contents["system"]
    elif stand_in:
        lines.append(_action("if not .System") + stand_in + _action("end"))
    lines.append(_action("range $i, $_ := .Messages"))
    turns = {role: turn(role, opening + _action(".Content")) for role, opening in contents.items()}
    if way:
        turns["assistant"] = turn("assistant", _action(".Content") + _CALLS)
        result = write([f"{way['before_results']}{RESULT}\n"]) + _action(".Content") + write([f"\n{END_RESULT}"])
        turns["tool"] = turn("user", result)
    lines += ["  " + _action(f'if eq .Role "{role}"') + written + _action("end") for role, written in turns.items()]
    lines += [_action("end"), write(chat.prompt_end)]
    return "\n".join(filter(None, lines))


def _action(code: str) -> str:
    return "{{- " + code + " -}}"
