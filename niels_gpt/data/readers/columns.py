"""Chooses the columns of a table that hold the chat, and turns their cells into text."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from niels_gpt.common.paths import as_strings
from niels_gpt.config.settings import SourceSettings
from niels_gpt.data.readers import fields
from niels_gpt.data.readers.fields import Row, as_text, first_of, is_blank, is_message, parsed_cell, plain_name
from niels_gpt.data.readers.predictions import CHECKSUM, PREDICTION, checksum, without_remarks
from niels_gpt.data.readers.tool_calls import TOOLS, tools_of
from niels_gpt.data.readers.turns import TEXT_PARTS, role_of
from niels_gpt.data.records import TableColumns, listed
from niels_gpt.runtime.errors import UserError

CURE = "Name the user's turn with --prompt-column and the answer with --answer-column. Repeat either for several."
SAMPLE_ROWS = 200  # enough for a column of a hundred labels to repeat itself

_CHOICES = re.compile(r"(answer.?|mc.?)?(choices|options|candidates)|(opt?|option|choice|ans|answer)?[\W_]*[b2]\W*")
_ID = re.compile(r"(.*[\W_])?(id|uuid|idx|index|n[or]\.?|#)|.*(tion|er|row|item|age|et)id|(column|unnamed:) \d+|__.*")
_HEADER = re.compile(r"(?!\d+$)[\w()/.#-]+( [\w()/#-]+){0,3}(?<!\.)")
_CLASSES = ("label", "labels", "category", "intent", "class", "sentiment", "tag", "target", "tgt", "summary", "antwort")
_SPEAKERS = ("assistant", "gpt", "bot")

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


class Columns(NamedTuple):
    """The columns of a table that hold whole chats, or else prompts and answers."""

    messages: Sequence[str] = ()
    prompts: Sequence[str] = ()  # unless `asked`, they mean the same, and a row fills one of them
    answers: Sequence[str] = ()  # likewise; several that were `asked` for make one JSON object
    asked: bool = False  # by the user, or as the only two columns

    def uses(self) -> dict[str, list[str]]:
        prompts = [*map(plain_name, self.prompts), *(() if self.asked else (*fields.CONTEXT, "history"))]
        return {
            "turns": [*self.messages],
            "prompt": prompts,
            "answer": [*map(plain_name, self.answers)],
            "system": [*fields.SYSTEM],
            "tools": [*TOOLS],
        }

    def extras(self, names: Sequence[str]) -> dict[str, str]:
        """Return those of a table's columns that join the prompt by their usual names, each with its kind."""
        kinds = dict.fromkeys(fields.SYSTEM, "system")
        if not self.asked:
            kinds |= dict.fromkeys(fields.CONTEXT, "context") | {"history": "history"}
        joining = kinds.keys() - set(map(plain_name, self.prompts))
        return {name: kinds[plain_name(name)] for name in names if plain_name(name) in joining}

    def remembered(self) -> TableColumns:
        """Return the columns in the form that a model stores them in."""
        answers = [*self.answers] if len(self.answers) > 1 else self.answers[0]
        return {"prompt_columns": [*self.prompts], "answer_column": answers}


def known_columns(names: Sequence[str]) -> Columns | None:
    """Return the columns that have usual names, or None if those do not make a chat."""

    def among(*groups: Sequence[str]) -> list[str]:
        return next(filter(None, ([name for name in group if name in names] for group in groups)), [])

    prompts, answers = among(fields.QUESTION, fields.OTHER_QUESTION), among(fields.ANSWER, fields.OTHER_ANSWER)
    if len(prompts) > 1 and set(answers).isdisjoint(_SPEAKERS):
        prompts = [name for name in prompts if name != "user"]  # it is who asked
    if any(map(_CHOICES.fullmatch, names)) or not (prompts and answers):
        prompts = answers = []  # a quiz's answer means nothing without its choices
    return Columns(among(fields.MESSAGES), prompts, answers) if answers or among(fields.MESSAGES) else None


def table_columns(sample: list[Row], source: SourceSettings, named: bool) -> Columns | None:
    """Return the columns that the user named, or the only two. None leaves it to the usual names in each row."""
    names, origin = fields.column_names(sample), sample[0].origin
    prompts, answers = list(source.prompt_columns), as_strings(source.answer_column)
    asked = [plain_name(name) for name in (*prompts, *answers, source.column) if name]
    known = next(filter(None, (known_columns(tuple(row)) for row, _ in sample if isinstance(row, dict))), None)
    has_turns = any(fields.holds_turns(row.values) for row in sample)
    if missing := [name for name in asked if name not in names]:
        if source.column or not has_turns:
            raise UserError(f"{origin} has no column {missing[0]!r}. Its columns are {listed(names)}.")
        return None  # the flags are for another of the command's files
    if source.column:
        return Columns(messages=[plain_name(source.column)])
    for row in sample if not prompts else ():  # Only the user can say that the text is the whole prompt.
        if isinstance(row.values, dict):
            refuse_media({name: cell for name, cell in row.values.items() if name not in asked}, row.origin)
    taken = (*asked, *fields.SYSTEM, "username")
    rest = [name for name in without_remarks(names) if name not in taken and not _ID.fullmatch(name)]
    offered = [name for name in rest if name in (*TOOLS, "function") and _lists_tools(sample, name)]
    rest = [name for name in rest if name not in offered]
    if asked:
        usual = () if known is None or not known.prompts else (*known.prompts, *fields.CONTEXT)
        prompts = prompts or [name for name in rest if name in usual] or rest
        answers = [*dict.fromkeys(answers)] or [name for name in rest if name in fields.ANSWER] or rest
        if (source.answer_column or len(answers) == 1) and (source.prompt_columns or len(prompts) == 1):
            # The names of several columns are the keys of the answer, so they keep the user's spelling.
            return Columns((), prompts, answers if len(answers) > 1 else [plain_name(answers[0])], asked=True)
    elif predicted := _answered_by_prediction(names):
        return predicted
    elif has_turns or (known and not _is_a_name(known, rest, sample)):
        return None
    elif len(rest) == 2 and {"rejected", *fields.MEDIA}.isdisjoint(rest) and all(map(_HEADER.fullmatch, rest)):
        prompt, answer = sorted(rest, key=_rank)
        # In a folder, a budget or a package.json has two columns too.
        if named or _rank(prompt) < 0 or (fields.mean_words(sample, prompt) >= 2 and (sample[1:] or _rank(answer))):
            _refuse_labels_as_prompts(sample, prompt, answer)
            return Columns((), [prompt], [answer], asked=True)
    if offered and len({*rest, *asked}) < 2:
        cure = "Add the calls that are due, as `answers` or as the `tool_calls` of `messages`."
        raise UserError(f"{origin} has no answers: {offered[0]!r} only lists the tools that may be called. {cure}")
    cure = f"{CURE} A table needs a header row. Give plain text with --text."
    raise UserError(f"{origin}: cannot tell which of the columns {listed(names)} hold the chat. {cure}")


def _answered_by_prediction(names: list[str]) -> Columns | None:
    """Return the columns of a table from `predict` whose prompts have a usual name, unless it may have own answers."""
    if PREDICTION not in names or not {*fields.ANSWER, *fields.OTHER_ANSWER, *_CLASSES}.isdisjoint(names):
        return None
    usual = known_columns([*names, fields.ANSWER[0]])
    return usual and usual._replace(answers=[PREDICTION])


def refuse_media(values: dict[str, Any], origin: str) -> None:
    """Refuse a row with pictures or sound, from whose text alone a model would learn to make things up."""
    if name := next((name for name in fields.MEDIA if not fields.is_blank(fields.parsed_cell(values.get(name)))), None):
        cure = (
            "Remove the rows that need them. If the text is enough, remove the column, "
            "or name a table's columns with --prompt-column and --answer-column."
        )
        raise UserError(f"{origin} has pictures or recordings under {name!r}, and only text can be trained on. {cure}")


def _cells(sample: list[Row], name: str) -> list[Any]:
    return [row.values.get(name) for row in sample if isinstance(row.values, dict)]


def _lists_tools(sample: list[Row], name: str) -> bool:
    """Tell whether the column holds schemas. Calls have a name too, but no description and no schema."""
    try:
        functions = [tool["function"] for cell in _cells(sample, name) for tool in tools_of({"tools": cell})]
    except ValueError:
        return False
    return any("description" in function or "properties" in str(function.get("parameters")) for function in functions)


def _refuse_labels_as_prompts(sample: list[Row], prompt: str, answer: str) -> None:
    """Refuse short values that repeat before longer texts, which may be their labels or topics to write about."""
    prompts, answers = (len(set(map(str, _cells(sample, name)))) for name in (prompt, answer))
    is_shorter = fields.mean_words(sample, prompt) < fields.mean_words(sample, answer)
    if _rank(prompt) >= 0 and is_shorter and prompts < 0.8 * answers:
        raise UserError(
            f"{sample[0].origin}: {prompt!r} comes first, but it looks like labels, with {prompts} values in "
            f"{len(sample)} rows. To predict it, give --prompt-column {answer!r} --answer-column {prompt!r}. "
            "To write texts for it, swap the two."
        )


def _rank(name: str) -> int:
    """Rank a column's name, so that prompts sort before answers."""
    if name in fields.QUESTION + fields.OTHER_QUESTION:
        return -1
    return 2 if name in _CLASSES else int(name in fields.ANSWER + fields.OTHER_ANSWER)


def _is_a_name(known: Columns, rest: list[str], sample: list[Row]) -> bool:
    """Tell whether the column `user` names who asked, because another column is wordier."""
    others = [name for name in rest if name not in (*known.prompts, *known.answers, *fields.CONTEXT)]
    words = fields.mean_words(sample, "user")
    return known.prompts == ["user"] and words < 3 and any(fields.mean_words(sample, name) > words for name in others)


def is_message_list(cell: Any) -> bool:
    """Tell whether a cell holds messages. Other objects have a `role` or a `from` too, so one must name a speaker."""
    if not (isinstance(cell, list) and all(map(is_message, cell))):
        return False
    return any(role_of({fields.plain_name(key): value for key, value in item.items()}) for item in cell)


def nested_as_json(cell: Any) -> Any:
    """Turn a list or an object into JSON text, unless it is messages or the content parts of one."""
    if is_message_list([cell]):
        return [cell]
    is_request = isinstance(cell, dict) and is_message_list(first_of(cell, fields.MESSAGES))
    if as_text(cell) is not None or is_message_list(cell) or is_request or _is_content_parts(cell):
        return cell
    return _dumps(cell)


def json_object(cells: dict[str, Any]) -> str:
    """Join several cells into one JSON object, which is the same whether or not their file has types."""
    return "{" + ", ".join(f"{_dumps(name)}: {_json_value(cell)}" for name, cell in cells.items()) + "}"


def with_corrected_fields(rows: Iterable[Row], sample: list[Row]) -> Iterator[Row]:
    """Yield the rows of a table from `predict`, with the corrections in their field columns put into `prediction`."""
    objects = (fields.parsed_object(as_text(cell)) for cell in _cells(sample, PREDICTION))
    columns = {name: plain_name(f"{PREDICTION}.{name}") for name in next(filter(None, objects), ())}
    for values, origin in rows:
        if columns and isinstance(values, dict) and not values.keys().isdisjoint(columns.values()):
            text = as_text(values.get(PREDICTION))
            if text is not None and (is_blank(values.get(CHECKSUM)) or values[CHECKSUM] == checksum(text)):
                cells = {name: values[column] for name, column in columns.items() if column in values}
                values = values | {PREDICTION: _corrected(text, cells)}
        yield Row(values, origin)


def _corrected(text: str, cells: dict[str, Any]) -> str:
    """Return the answer `text` with the values of `cells`. One that was cut off and not filled in becomes blank."""
    if not (said := fields.parsed_object(text)):
        return "" if all(map(is_blank, cells.values())) else json_object(cells)
    changed = {}
    for name, cell in cells.items():
        if not (isinstance(was := said.get(name), str) and (written := as_text(cell)) is not None):
            changed[name] = json.loads(_json_value(cell))
        elif written != was:  # Text stays text, even where it looks like a number.
            changed[name] = written.strip() or None
    return text if said | changed == said else _dumps(said | changed)


def refuse_chat_template(cell: Any, origin: str) -> None:
    """Refuse text that holds a chat template's markers, which the model would learn to spell out."""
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
