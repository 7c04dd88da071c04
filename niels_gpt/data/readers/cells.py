"""The text that a table's cells give a prompt or an answer."""

import json
import re
from typing import Any

from niels_gpt.data.readers import fields
from niels_gpt.data.readers.fields import as_text, first_of, is_blank, is_message, parsed_cell
from niels_gpt.data.readers.turns import TEXT_PARTS, role_of
from niels_gpt.runtime.errors import UserError

# Longer runs of digits are identifiers, which a JSON parser would round.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?")
# In ChatML and the templates of Llama 3, Granite, Gemma, Mistral, DeepSeek, Zephyr and Phi.
_TEMPLATE_START = re.compile(
    r"\s*+(<s>|<bos>|<\|begin_of_text\|>|<.begin\u2581of\u2581sentence.>)?\s*"
    r"((<\|(im_start|start_header_id|start_of_role)\|>|<start_of_turn>)(system|user)"
    r"|\[INST\](?=.*\[/INST\])|<\uff5cUser\uff5c>|<\|(system|user)\|>\n)",
    re.DOTALL,
)
_TEMPLATE_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>")


def is_message_list(cell: Any) -> bool:
    """Other objects have a `role` or a `from` too, so at least one must name a speaker."""
    if not (isinstance(cell, list) and all(map(is_message, cell))):
        return False
    return any(role_of({fields.plain_name(key): value for key, value in item.items()}) for item in cell)


def nested_as_json(cell: Any) -> Any:
    """A list or an object becomes JSON text, unless it is messages or the content parts of one."""
    if is_message_list([cell]):
        return [cell]
    is_request = isinstance(cell, dict) and is_message_list(first_of(cell, fields.MESSAGES))
    if as_text(cell) is not None or is_message_list(cell) or is_request or _is_content_parts(cell):
        return cell
    return _dumps(cell)


def json_object(cells: dict[str, Any]) -> str:
    """Several cells as one JSON object. It is the same whether their file has types or, like CSV, only text."""
    return "{" + ", ".join(f"{_dumps(name)}: {_json_value(cell)}" for name, cell in cells.items()) + "}"


def refuse_chat_template(cell: Any, origin: str) -> None:
    """A chat template would be applied to such text a second time, and the model would learn to spell its markers."""
    if not isinstance(cell, str):
        return
    start = _TEMPLATE_START.match(cell)
    marker = start[0].strip() if start else next(filter(cell.rstrip().endswith, _TEMPLATE_ENDS), None)
    if marker:
        raise UserError(
            f"{origin} already holds the markers of a chat template ({marker!r}). Give the bare text, or lists of "
            "messages with `role` and `content`: the model's own template is applied in training."
        )


def _is_content_parts(cell: Any) -> bool:
    if not (isinstance(cell, list) and all(isinstance(part, dict) and "type" in part for part in cell)):
        return False
    return any(part["type"] in TEXT_PARTS and first_of(part, fields.CONTENT) is not None for part in cell)


def _json_value(cell: Any) -> str:
    if (text := as_text(cell := parsed_cell(cell))) is None:
        return _dumps(cell)
    if is_blank(text):
        return "null"
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    if _NUMBER.fullmatch(text):
        return text.removesuffix(".0")  # pandas turns whole numbers with gaps into floats
    return _dumps(cell if isinstance(cell, int | float) else text)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
