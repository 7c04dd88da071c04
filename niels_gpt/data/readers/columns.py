"""Which columns of a table hold the chat. Among several that could, none is guessed."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from niels_gpt.config.settings import SourceSettings
from niels_gpt.data.readers import fields
from niels_gpt.data.readers.fields import Row, plain_name
from niels_gpt.data.sources.records import listed
from niels_gpt.runtime.errors import UserError

CURE = "Name the user's turn with --prompt-column (repeat it for several) and the answer with --answer-column."

_CHOICES = re.compile(r"(answer.?|mc.?)?(choices|options|candidates)|(opt?|option|choice|ans|answer)?[\W_]*[b2]\W*")
_ID = re.compile(r"(.*[\W_])?(id|uuid|idx|index|n[or]\.?|#)|.*(tion|er|row|item|age|et)id|(column|unnamed:) \d+|__.*")
_HEADER = re.compile(r"(?!\d+$)[\w()/.#-]+( [\w()/#-]+){0,3}(?<!\.)")
_CLASSES = ("label", "labels", "category", "intent", "class", "sentiment", "tag", "target", "tgt", "summary", "antwort")
_SPEAKERS = ("assistant", "gpt", "bot")


class Columns(NamedTuple):
    messages: Sequence[str] = ()
    prompts: Sequence[str] = ()  # unless `asked`, they mean the same, and a row fills one of them
    answers: Sequence[str] = ()
    asked: bool = False  # by the user, or as the only two columns

    def uses(self) -> dict[str, list[str]]:
        prompts = [*map(plain_name, self.prompts), *(() if self.asked else (*fields.CONTEXT, "history"))]
        return {
            "turns": [*self.messages],
            "prompt": prompts,
            "answer": [*self.answers],
            "system": [*fields.SYSTEM],
            "tools": ["tools", "functions"],
        }


def known_columns(names: Sequence[str]) -> Columns | None:
    """By their usual names."""

    def among(*groups: Sequence[str]) -> list[str]:
        return next(filter(None, ([name for name in group if name in names] for group in groups)), [])

    prompts, answers = among(fields.QUESTION, fields.OTHER_QUESTION), among(fields.ANSWER, fields.OTHER_ANSWER)
    if len(prompts) > 1 and set(answers).isdisjoint(_SPEAKERS):
        prompts = [name for name in prompts if name != "user"]  # it is who asked
    if any(map(_CHOICES.fullmatch, names)) or not (prompts and answers):
        prompts = answers = []  # a quiz's answer means nothing without its choices
    return Columns(among(fields.MESSAGES), prompts, answers) if answers or among(fields.MESSAGES) else None


def table_columns(sample: list[Row], source: SourceSettings, named: bool) -> Columns | None:
    """The columns that the user named, or the only two. None leaves it to the usual names in each row."""
    names, origin = fields.column_names(sample), sample[0].origin
    prompts, answers = list(source.prompt_columns), [source.answer_column] if source.answer_column else []
    asked = [plain_name(name) for name in (*prompts, *answers, source.column) if name]
    known = next(filter(None, (known_columns(tuple(row)) for row, _ in sample if isinstance(row, dict))), None)
    has_turns = any(fields.holds_turns(row.values) for row in sample)
    if missing := [name for name in asked if name not in names]:
        if source.column or not has_turns:
            raise UserError(f"{origin} has no column {missing[0]!r}. Its columns are {listed(names)}.")
        return None  # the flags are for another of the command's files
    if source.column:
        return Columns(messages=[plain_name(source.column)])
    rest = [name for name in names if name not in (*asked, *fields.SYSTEM, "username") and not _ID.fullmatch(name)]
    if asked:
        prompts = prompts or ([] if known is None else [name for name in rest if name in known.prompts]) or rest
        answers = answers or [name for name in rest if name in fields.ANSWER] or rest
        if len(answers) == 1 and (source.prompt_columns or len(prompts) == 1):
            return Columns((), prompts, [plain_name(answers[0])], asked=True)
    elif has_turns or (known and not _is_a_name(known, rest, sample)):
        return None
    elif len(rest) == 2 and "rejected" not in rest and all(map(_HEADER.fullmatch, rest)):
        prompt, answer = sorted(rest, key=_rank)
        # In a folder, a budget or a package.json has two columns too.
        if named or _rank(prompt) < 0 or (fields.mean_words(sample, prompt) >= 2 and (sample[1:] or _rank(answer))):
            return Columns((), [prompt], [answer], asked=True)
    cure = f"{CURE} A table needs a header row. Give plain text with --text."
    raise UserError(f"{origin}: cannot tell which of the columns {listed(names)} hold the chat. {cure}")


def _rank(name: str) -> int:
    """Prompts sort before answers."""
    if name in fields.QUESTION + fields.OTHER_QUESTION:
        return -1
    return 2 if name in _CLASSES else int(name in fields.ANSWER + fields.OTHER_ANSWER)


def _is_a_name(known: Columns, rest: list[str], sample: list[Row]) -> bool:
    """Whether `user` is rather who asked, because another column is wordier."""
    others = [name for name in rest if name not in (*known.prompts, *known.answers, *fields.CONTEXT)]
    words = fields.mean_words(sample, "user")
    return known.prompts == ["user"] and words < 3 and any(fields.mean_words(sample, name) > words for name in others)
