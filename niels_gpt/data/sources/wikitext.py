"""Makes articles of WikiText, which comes a line at a time with spaces around all punctuation."""

import re
from collections.abc import Iterable, Iterator

_TITLE = re.compile(r"= [^=].* =")
_HEADING = re.compile(r"(?:= ){1,6}([^=].*?)(?: =){1,6}")
# In order. Each pattern starts with a fixed character, which `re` finds quickly: WikiText-103 is half a gigabyte.
_REPAIRS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r" @([-,.])@(?: (?!@))?", r"\1"),
        (r" \( (?:[,;] )?\)", ""),  # what is left of a pronunciation
        (r" '(?: (?=s\b)|(?=(?:[stdm]|re|ve|ll)\b)|(?<=\b[B-HJ-Zb-z] ')(?=\w))", "'"),  # it 's, O 'Neill
        (r" ’ (?=(?:[stdm]|re|ve|ll)\b)", "’"),
        (r'"(?<!\S") ([^"]+) "(?!\S)', r'"\1"'),
        (r"""'(?<![^\s"]')(?:(?=\w)|(?<!s ') )((?:[^']|'\w){1,300}?) '(?![^\s"])""", r"'\1'"),
        (r" '(?<=s ')(?!\S)", "'"),
        (r" (–|:(?= \d\d\b))(?<=\d .) (?=\d)", r"\1"),
        (r" ([—/⁄‑]) ", r"\1"),
        (r"° (?=[CFNESW]\b)", "°"),
        (r"# (?=\d)", "#"),
        (r"([(\[“‘$£€¥₹₱]) ", r"\1"),
        (r" (?=[,;:!?%)\]”’°′″]|\.(?!\w))", ""),
    ]
]


def join_articles(rows: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Join rows, blank ones included, into articles. Each row and each article comes with its origin."""
    paragraphs: list[str] = []
    start = ""
    after_blank = keeps_blanks = False
    for line, origin in ((line.strip(), origin) for text, origin in rows for line in text.strip().split("\n")):
        if line:
            # A table's legend, such as "= Goals ; A =", looks like a title, but no blank line comes before it.
            stands_alone = after_blank if keeps_blanks else " ; " not in line
            if paragraphs and stands_alone and _TITLE.fullmatch(line):
                yield "\n\n".join(paragraphs), start
                paragraphs = []
            if not paragraphs:
                start = origin
            heading = _HEADING.fullmatch(line) if stands_alone or line.startswith("= =") else None
            paragraphs.append(repair_spacing(heading[1] if heading else line))
        after_blank = not line
        keeps_blanks |= after_blank
    if paragraphs:
        yield "\n\n".join(paragraphs), start


def repair_spacing(line: str) -> str:
    for pattern, replacement in _REPAIRS:
        line = pattern.sub(replacement, line)
    return line
