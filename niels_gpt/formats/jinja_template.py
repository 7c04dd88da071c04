"""The Jinja chat template of an export, for runtimes that render a chat as text and then tokenize it.

No text can spell the control ids of our own tokenizers, so there they are spelled as sentinels, with a UUID.
"""

from dataclasses import replace

from niels_gpt.data.tokenizer import TextTokenizer, make_sentinels
from niels_gpt.runtime.chat_format import END_THINK, NATIVE_FORMAT, PAD, UNK, ChatFormat, OwnTemplate, Part
from niels_gpt.runtime.tools import END_RESULT, RESULT, ToolFormat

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
_END_OF_LOOP = """\
    {%- else -%}
        {{- raise_exception('The roles are system, user and assistant, not ' + message['role']) -}}
    {%- endif -%}
{%- endfor -%}"""


def is_native_format(chat: ChatFormat) -> bool:
    """Tell whether this is our own chat format, with or without a default system turn, labels and tools."""
    return replace(chat, default_system=None, labels=None, tools=None) == NATIVE_FORMAT


def is_native(tokenizer: TextTokenizer) -> bool:
    """Tell whether niels-gpt trained the tokenizer."""
    return is_native_format(tokenizer.chat_format) and not tokenizer.runtime.get_added_tokens_decoder()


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
    chat = tokenizer.chat_format
    if chat.own_template and not chat.tools:
        return _with_default_system(chat.own_template, chat.default_system)
    return _ChatTemplate(chat, control_spellings(tokenizer)).whole()


class _ChatTemplate:
    """Builds the template that gives the prompts of `ChatFormat.encode_prompt`. Each method returns Jinja code."""

    def __init__(self, chat: ChatFormat, spellings: dict[int, str]) -> None:
        self.chat, self.spellings = chat, spellings
        self.said = "turn.text" if chat.tools else "message['content']"  # the text of the loop's message

    def whole(self) -> str:
        chat = self.chat
        lines = [self.write(chat.start)]
        turns = {"system": self.turn("system", self.said), "user": self.user_turn(), "assistant": self.answer()}
        if chat.system_within:
            turns["system"] = ""
        elif chat.tools:
            lines.append(self.system_turn())
            turns["system"] = _if("not loop.first", turns["system"])
        elif chat.default_system is not None:
            lines.append(_if("messages[0]['role'] != 'system'", self.default_system_turn()))
        if chat.system_within == "last" or (chat.tools and chat.cuts_thoughts is not None):
            lines.append(_FIND_LAST_TURNS)
        lines.append("{%- for message in messages -%}")
        if chat.tools:
            turns["tool"] = self.result(chat.tools)
            lines += [_TEXT_WITH_CALLS, _WITH_REASONING] if chat.has_thoughts else [_TEXT_WITH_CALLS]
        for role, turn in turns.items():
            keyword = "if" if role == "system" else "elif"
            lines += [f"    {{%- {keyword} message['role'] == '{role}' -%}}", f"        {turn}"]
        lines += [_END_OF_LOOP, _if("add_generation_prompt", self.write(chat.prompt_end))]
        return "\n".join(lines) + "\n"

    def literal(self, *parts: Part) -> str:
        return jinja_string("".join(part if isinstance(part, str) else self.spellings[part] for part in parts))

    def write(self, parts: list[Part]) -> str:
        return _output(self.literal(*parts))

    def content(self, role: str, text: str) -> str:
        return f"({text} | trim)" if self.chat.strips(role) else text

    def between(self, before: list[Part], text: str, after: list[Part]) -> str:
        return _output(self.literal(*before), text, self.literal(*after))

    def turn(self, role: str, text: str) -> str:
        return self.between(self.chat.before[role], self.content(role, text), self.chat.after[role])

    def default_system_turn(self) -> str:
        default = self.chat.default_system
        return "" if default is None else self.turn("system", self.literal(default))

    def system_turn(self) -> str:
        """Write the chat's own system turn or the default one, with the schemas of any tools."""
        chat, is_given, given = self.chat, "messages[0]['role'] == 'system'", "messages[0]['content']"
        without_tools = _if(is_given, self.turn("system", given), self.default_system_turn())
        if not chat.tools:
            return without_tools

        def paragraph(text: str) -> str:
            return _output(self.content("system", text), self.literal("\n\n"))

        default = chat.default_system if chat.tools["keeps_default_system"] else None
        with_tools = (
            self.write(chat.before["system"])
            + _if(is_given, paragraph(given), paragraph(self.literal(default)) if default else "")
            + self.write([chat.tools["before"]])
            + "{%- for tool in tools -%}{{- '\\n' + (tool | tojson) -}}{%- endfor -%}"
            + self.write([chat.tools["after"], *chat.after["system"]])
        )
        return _if("tools", with_tools, without_tools)

    def open_user_turn(self) -> str:
        header = self.write(self.chat.before["user"])
        if not self.chat.system_within:
            return header
        here = "loop.index <= 2" if self.chat.system_within == "first" else "loop.index0 == last.turn"
        return header + _if(here, self.system_turn())

    def user_turn(self) -> str:
        if not self.chat.system_within:
            return self.turn("user", self.said)
        return self.open_user_turn() + _output(self.content("user", self.said), self.literal(*self.chat.after["user"]))

    def answer(self) -> str:
        chat, text, turn = self.chat, self.content("assistant", self.said), self.turn("assistant", self.said)
        has_thought = f"'{END_THINK}' in {self.said}"
        if chat.cuts_thoughts is not None:
            cut = f"{text}.split('{END_THINK}')[-1]"
            if chat.cuts_thoughts:
                cut += f".lstrip({self.literal(chat.cuts_thoughts)})"
            is_earlier = "loop.index0 < last.request" if chat.tools else "not loop.last"
            without_thought = self.between(chat.before["assistant"], cut, chat.after["assistant"])
            turn = _if(f"{is_earlier} and {has_thought}", without_thought, turn)
        if chat.generation_prompt:  # an answer that ends a chat is one to train on, so it follows that prompt
            header, closing = chat.as_generated("")
            as_generated = self.between([*header, closing], text, chat.after["assistant"])
            turn = _if(f"loop.last and not {has_thought}", as_generated, turn)
        return turn

    def result(self, tools: ToolFormat) -> str:
        """Write a tool's result. Results that follow one another share a user turn."""
        is_first = "loop.first or messages[loop.index0 - 1]['role'] != 'tool'"
        is_last = "loop.last or messages[loop.index0 + 1]['role'] != 'tool'"
        return (
            _if(is_first, self.open_user_turn() + self.write([tools["before_results"]]), self.write(["\n"]))
            + self.between([RESULT, "\n"], self.said, ["\n", END_RESULT])
            + _if(is_last, self.write(self.chat.after["user"]))
        )


def _output(*expressions: str) -> str:
    return "{{- " + " + ".join(expressions) + " -}}"


def _if(condition: str, then: str, otherwise: str = "") -> str:
    return f"{{%- if {condition} -%}}{then}{otherwise and '{%- else -%}'}{otherwise}{{%- endif -%}}"
