"""The chat format of a model whose template is more than fixed text around each turn. It renders every chat."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from niels_gpt.data.template_sandbox import compiled_template
from niels_gpt.runtime.chat_format import ChatFormat, Encode, Message, Part
from niels_gpt.runtime.errors import UserError, library_reading

# This noncharacter is put into a control token that a message spells, so that it stays text in the rendered chat.
BREAK = "\ufdd0"
_SAMPLE = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]


@dataclass(frozen=True)
class TemplateFormat(ChatFormat):
    """Its template is `own_template`, which it always has. A bundle runs no Jinja, and so cannot hold it."""

    spellings: dict[str, int] = field(default_factory=dict)  # of the control tokens that the template may write
    answer_end: str = ""  # what stands between an answer and its stop id

    def __post_init__(self) -> None:
        if self.tools:
            raise UserError("Tool calls cannot be taught through this model's chat template. Choose another model.")

    @property
    def affixes(self) -> list[Part]:
        return self._prompt(_SAMPLE)[1:]  # the first may be the token that opens any text

    def encode_prompt(self, messages: Sequence[Message], encode: Encode) -> list[int]:
        return self._encode([(part, False) for part in self._prompt(self.as_text(messages))], encode)[0]

    def encode_last_turn(self, messages: Sequence[Message], encode: Encode) -> tuple[list[int], list[bool]]:
        *turns, answer = self.as_text(messages)
        return self._encode(self._exchange(self._prompt(turns), answer["content"]), encode)

    def encode_chat(self, messages: Sequence[Message], encode: Encode) -> tuple[list[int], list[bool]]:
        """Each answer follows what its prompt adds to the one before, since a template may rewrite earlier turns."""
        turns, parts, stops = self.as_text(messages), [], 0
        for at, turn in enumerate(turns):
            if turn["role"] == "assistant":
                prompt = self._prompt(turns[:at])
                ends = [0, *(place + 1 for place, part in enumerate(prompt) if part == self.stop_id)]
                if stops >= len(ends):
                    raise UserError("The chat template leaves turns out of a long chat. Set sft.last_turn_only=true.")
                parts += self._exchange(prompt[ends[stops] :], turn["content"])
                stops = len(ends)  # the prompt's own, and that of this answer
        return self._encode(parts, encode)

    def _exchange(self, prompt: list[Part], answer: str) -> list[tuple[Part, bool]]:
        header, answer = replace(self, generation_prompt=prompt).as_generated(answer)
        return [*((part, False) for part in header), (answer + self.answer_end, True), (self.stop_id, True)]

    def _prompt(self, turns: Sequence[Message]) -> list[Part]:
        """Render the turns, and cut the result into control ids and text."""
        assert self.own_template
        if self.default_system is not None and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": self.default_system}, *turns]
        controls = re.compile(f"({'|'.join(map(re.escape, sorted(self.spellings, key=len, reverse=True)))})")
        messages = [
            {"role": turn["role"], "content": controls.sub(lambda found: BREAK.join(found[0]), turn["content"])}
            for turn in turns
        ]
        with library_reading("The model's chat template refuses a chat"):
            template = compiled_template(self.own_template["jinja"])
            text = template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        return [self.spellings.get(part, part.replace(BREAK, "")) for part in controls.split(text) if part]


def stored_chat_format(values: Any, vocab_size: int, origin: object) -> ChatFormat:
    kind = TemplateFormat if isinstance(values, dict) and "spellings" in values else ChatFormat
    return kind.from_dict(values, vocab_size, origin)
