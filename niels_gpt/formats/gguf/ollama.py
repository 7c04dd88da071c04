"""The Modelfile from which Ollama makes a model, with its prompt template in Go's text/template.

Every action of the template trims the whitespace around it, so the layout of the code here does not reach the prompt.
Text that is to reach it goes into string constants.
"""

import re

from niels_gpt.formats.architectures import architecture_of, gguf_context_length
from niels_gpt.formats.gguf.tokenizer import Vocabulary
from niels_gpt.formats.model_card import has_learned_to_answer
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runtime.chat_format import END_THINK, THINK, ChatFormat, Part
from niels_gpt.runtime.request import checked_cap
from niels_gpt.runtime.tools import END_RESULT, RESULT, ToolFormat

MAX_CONTEXT = 8192  # Ollama allocates the whole context at once, and Llama 3's would take gigabytes
TESTED_VERSION = "0.24.0"
LLAMA_CPP_VERSION = "0.30.0"  # from here on, Ollama has no engine of its own, and can use the file's Jinja template

# What the Modelfile, Go or `_finished` could take for syntax.
_NEEDS_ESCAPE = re.compile(r'[^ -~]|["\\]|\{(?=\{)|\}(?=\})')
_IS_LAST_MESSAGE = "eq (len (slice $.Messages $i)) 1"

# Ollama gives a template no functions for strings, so these two go through theirs byte by byte.
_TRIM = r"""
{{ define "trim" }}
  {{ $text := . }}
  {{ range len $text }}
    {{ $last := len (slice $text 1) }}
    {{ if eq (slice $text 0 1) " " "\n" "\r" "\t" }}{{ $text = slice $text 1 }}
    {{ else if eq (slice $text $last) " " "\n" "\r" "\t" }}{{ $text = slice $text 0 $last }}
    {{ else }}{{ break }}{{ end }}
  {{ end }}
  {{ $text }}
{{ end }}
"""
# Go's JSON has no spaces and escapes <, > and &. This writes it as Python does, and so as the model has read it.
_JSON = r"""
{{ define "json" }}
  {{ $rest := json . }}{{ $quoted := false }}
  {{ range len $rest }}
    {{ if not $rest }}{{ break }}{{ end }}
    {{ $next := slice $rest 0 1 }}
    {{ if eq $next `\` }}{{ $next = slice $rest 0 2 }}{{ end }}
    {{ if eq $next `\u` }}{{ $next = slice $rest 0 6 }}{{ end }}
    {{ $rest = slice $rest (len $next) }}
    {{ if eq $next `"` }}{{ $quoted = not $quoted }}{{ end }}
    {{ if eq $next `\u003c` }}<{{ else if eq $next `\u003e` }}>{{ else if eq $next `\u0026` }}&
    {{ else }}{{ $next }}{{ end }}
    {{ if and (not $quoted) (eq $next "," ":") }}{{ " " }}{{ end }}
  {{ end }}
{{ end }}
"""
# Ollama forgets the order of `$object`'s keys. As in most schemas, the `$required` ones come first.
_OBJECT = r"""
{{ $comma := "" }}{{ `{` }}
{{ range $name := $required }}
  {{ range $key, $value := $object }}
    {{ if eq $key $name }}MEMBER{{ end }}
  {{ end }}
{{ end }}
{{ range $key, $value := $object }}
  {{ $optional := true }}
  {{ range $required }}{{ if eq . $key }}{{ $optional = false }}{{ end }}{{ end }}
  {{ if $optional }}MEMBER{{ end }}
{{ end }}
{{ `}` }}
""".replace("MEMBER", '{{ $comma }}{{ template "json" $key }}{{ ": " }}{{ template "json" $value }}{{ $comma = ", " }}')
_SCHEMAS = r"""
{{ range $.Tools }}
{{ "\n" }}{{ `{"type": "function", "function": {"name": ` }}{{ template "json" .Function.Name }}
{{ with .Function.Description }}{{ `, "description": ` }}{{ template "json" . }}{{ end }}
{{ with .Function.Parameters }}{{ if .Type }}
{{ `, "parameters": {"type": ` }}{{ template "json" .Type }}{{ `, "properties": ` }}
{{ $object := .Properties }}{{ $required := .Required }}
OBJECT
{{ with .Required }}{{ `, "required": ` }}{{ template "json" . }}{{ end }}
{{ with .Defs }}{{ `, "$defs": ` }}{{ template "json" . }}{{ end }}
{{ `}` }}
{{ end }}{{ end }}
{{ `}}` }}
{{ end }}
""".replace("OBJECT", _OBJECT)
# Ollama looks for calls by the plain text that follows `if .ToolCalls`, so no action may come before the tag.
_CALLS = r"""
{{ if .ToolCalls }}{{ range $j, $call := .ToolCalls }}<tool_call>
{{ "\n" }}{{ `{"name": ` }}{{ template "json" .Function.Name }}{{ `, "arguments": ` }}
{{ $object := .Function.Arguments }}{{ $required := slice $.Messages 0 0 }}
{{ range $.Tools }}
  {{ if eq .Function.Name $call.Function.Name }}{{ $required = .Function.Parameters.Required }}{{ end }}
{{ end }}
OBJECT
{{ "}\n" }}</tool_call>
{{ if gt (len (slice $message.ToolCalls $j)) 1 }}{{ "\n" }}{{ end }}
{{ end }}{{ end }}
""".replace("OBJECT", _OBJECT)
# It tells thoughts from answers by the plain text that begins and ends the block around `.Thinking`.
_THOUGHT = r"""
{{ if .Thinking }}<think>{{ "\n" }}{{ template "trim" .Thinking }}{{ "\n" }}</think>{{ end }}
{{ if $message.Thinking }}{{ "\n\n" }}{{ end }}
"""
# `$asked` is the user's last message. `$last_turn` is where the last turn of the user or of the tools begins.
_FIND_LAST_TURNS = r"""
{{ $asked := 0 }}{{ $last_turn := 0 }}{{ $previous := "" }}
{{ range $i, $_ := .Messages }}
  {{ if eq .Role "user" }}{{ $asked = $i }}{{ end }}
  {{ if and (eq .Role "user" "tool") (ne .Role $previous) }}{{ $last_turn = $i }}{{ end }}
  {{ $previous = .Role }}
{{ end }}
"""


def modelfile(saved: SavedModel, vocabulary: Vocabulary, model_file: str, temperature: float) -> str:
    chat, config = saved.tokenizer.chat_format, saved.model.config
    context = min(gguf_context_length(config), MAX_CONTEXT)
    parameters: dict[str, object] = {"num_ctx": context, "temperature": f"{temperature:g}"}
    if has_learned_to_answer(saved):
        template = _ChatTemplate(chat, vocabulary).whole()
        parameters["repeat_penalty"] = 1
    else:
        template = continuation_template(chat, vocabulary)
        parameters["num_predict"] = checked_cap(config, None)  # a document may never end
    # A parameter has no escapes. Without this one, Ollama still stops at the id that the GGUF file names.
    stop = vocabulary.tokens[vocabulary.stop_id]
    if not re.search(r'[^ -~]|["\\]', stop):
        parameters["stop"] = f'"{stop}"'
    lines = [f"FROM ./{model_file}"]
    if _needs_llama_cpp(saved, vocabulary):
        lines.append(f"REQUIRES {LLAMA_CPP_VERSION}")
    lines.append(f'TEMPLATE """\n{template}\n"""')
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join(lines) + "\n"


def version_remarks(saved: SavedModel, vocabulary: Vocabulary) -> list[str]:
    """Say what the model needs a newer Ollama for than the tested one."""
    chat, config = saved.tokenizer.chat_format, saved.model.config
    reasons = []
    if _needs_llama_cpp(saved, vocabulary):
        title = architecture_of(config).title
        reasons.append(f"Older ones read it with {title}'s tokenizer in place of its own, and answer with nonsense.")
    if config.family == "gemma3_text":
        reasons.append("In older ones the sliding window is one token longer.")
    if chat.own_template and not chat.tools and has_learned_to_answer(saved):
        reasons.append("Older ones refuse a request with tools.")
    if not reasons:
        return []
    need = f"This model needs Ollama {LLAMA_CPP_VERSION} or newer. That is untried: the tests run {TESTED_VERSION}."
    return [" ".join([need, *reasons])]


def _needs_llama_cpp(saved: SavedModel, vocabulary: Vocabulary) -> bool:
    """Tell whether Ollama's former engine would take another tokenizer than the one in the file."""
    return architecture_of(saved.model.config).ollama_pre_tokenizer not in (None, vocabulary.pre_tokenizer)


def continuation_template(chat: ChatFormat, vocabulary: Vocabulary) -> str:
    """Return the template of a model that was only pretrained: the last message begins a document."""
    start = _text([] if vocabulary.adds_bos else [vocabulary.tokens[chat.document_start]])
    return _finished(start, "{{ range $i, $_ := .Messages }}", _if(_IS_LAST_MESSAGE, "{{ .Content }}"), "{{ end }}")


class _ChatTemplate:
    """Builds the template that gives the prompts of `ChatFormat.encode_prompt`. Each method returns Go code."""

    def __init__(self, chat: ChatFormat, vocabulary: Vocabulary) -> None:
        self.chat, self.vocabulary = chat, vocabulary

    def whole(self) -> str:
        chat = self.chat
        turns = {"user": self.open_user_turn() + self.content("user") + self.write(chat.after["user"])}
        turns["assistant"] = self.turn("assistant", self.answer())
        if chat.tools:
            turns["tool"] = self.result(chat.tools)
        has_more_than_text = bool(chat.tools or chat.has_thoughts)
        return _finished(
            _TRIM if chat.strip_content or has_more_than_text else "",
            _JSON if chat.tools else "",
            _FIND_LAST_TURNS if chat.system_within or has_more_than_text else "",
            self.write(chat.start[1:] if self.vocabulary.adds_bos else chat.start),
            "" if chat.system_within else self.system_turn(),
            "{{ range $i, $message := .Messages }}",
            *(_if(f'eq .Role "{role}"', turn) for role, turn in turns.items()),
            "{{ $previous = .Role }}" if chat.tools else "",
            "{{ end }}",
            self.prompt_end(),
        )

    def write(self, parts: list[Part]) -> str:
        return _text([part if isinstance(part, str) else self.vocabulary.tokens[part] for part in parts])

    def turn(self, role: str, content: str) -> str:
        return self.write(self.chat.before[role]) + content + self.write(self.chat.after[role])

    def content(self, role: str, field: str = ".Content") -> str:
        return _action(f'template "trim" {field}' if self.chat.strips(role) else field)

    def system_turn(self) -> str:
        """Write the chat's own system turn or the default one, with the schemas of any tools."""
        chat, given = self.chat, self.content("system", "$.System")
        default = chat.default_system
        if default and chat.strips("system"):
            default = default.strip()
        default_turn = "" if default is None else self.turn("system", _text([default]))
        without_tools = _if("$.System", self.turn("system", given), default_turn)
        if not chat.tools:
            return without_tools
        kept = _text([default, "\n\n"]) if default and chat.tools["keeps_default_system"] else ""
        offer = _text([chat.tools["before"]]) + _SCHEMAS + _text([chat.tools["after"]])
        return _if(
            "$.Tools", self.turn("system", _if("$.System", given + _text(["\n\n"]), kept) + offer), without_tools
        )

    def open_user_turn(self) -> str:
        header = self.write(self.chat.before["user"])
        if not self.chat.system_within:
            return header
        return header + _if("le $i 1" if self.chat.system_within == "first" else "eq $i $last_turn", self.system_turn())

    def answer(self) -> str:
        chat, text = self.chat, self.content("assistant")
        if chat.tools:
            before_calls = _if(".Content", '{{ template "trim" .Content }}' + _text(["\n"]))
            text = _if("$message.ToolCalls", before_calls, text) + _CALLS
        if not chat.has_thoughts:
            return text
        return (_THOUGHT if chat.cuts_thoughts is None else _if("gt $i $asked", _THOUGHT)) + text

    def result(self, tools: ToolFormat) -> str:
        """Write a tool's result. Results that follow one another share a user turn."""
        opening = _if('eq $previous "tool"', _text(["\n"]), self.open_user_turn() + _text([tools["before_results"]]))
        is_last_result = f'or ({_IS_LAST_MESSAGE}) (ne (index (slice $.Messages $i) 1).Role "tool")'
        closing = _if(is_last_result, self.write(self.chat.after["user"]))
        return opening + _text([RESULT, "\n"]) + "{{ .Content }}" + _text(["\n", END_RESULT]) + closing

    def prompt_end(self) -> str:
        """Open the answer. With `think` off it gets an empty thought, or Ollama would take one for the answer."""
        usual = self.write(self.chat.prompt_end)
        if not self.chat.has_thoughts:
            return usual
        opening = "" if THINK in str(self.chat.prompt_end[-1]) else f"{THINK}\n\n"
        return usual + _if("and .IsThinkSet (not .Think)", _text([opening, END_THINK, "\n\n"]))


def _text(parts: list[str]) -> str:
    text = _NEEDS_ESCAPE.sub(lambda found: r"\n" if found[0] == "\n" else rf"\U{ord(found[0]):08x}", "".join(parts))
    return _action(f'"{text}"') if text else ""


def _action(code: str) -> str:
    return "{{ " + code + " }}"


def _if(condition: str, then: str, otherwise: str = "") -> str:
    return _action(f"if {condition}") + then + (_action("else") + otherwise if otherwise else "") + _action("end")


def _finished(*blocks: str) -> str:
    code = "\n".join(line for block in blocks for line in block.splitlines() if line)
    return code.replace("{{ ", "{{- ").replace(" }}", " -}}")
