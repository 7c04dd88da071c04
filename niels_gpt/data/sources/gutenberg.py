"""Reduces Project Gutenberg's files to the book: no licence, no production notes, no hard line wraps."""

import re
import textwrap
from itertools import pairwise

_START = re.compile(
    r"^[ \t]*(?:\*{3} ?START OF TH(?:E|IS) (?:COPYRIGHTED )?PROJECT GUTENBERG(?:[^*]{0,300}\*{3})?"
    r"|\*END\*? ?THE SMALL PRINT).*$",
    re.MULTILINE | re.IGNORECASE,
)
_END = re.compile(
    r"^[ *]{0,20}(?:(?:The )?End of (?:th(?:e|is) )?(?:copyrighted )?Project Gutenberg|START: FULL LICENSE)",
    re.MULTILINE | re.IGNORECASE,
)
_BRACKETED_NOTE = re.compile(
    r"\[(?:Illustration|Picture|Transcriber|Blank page|Decoration)(?:[^\[\]]|\[[^\[\]]{0,200}\]){0,5000}\]",
    re.IGNORECASE,
)
_NOTE_HEADING = r"(?ims)^[^\w\n]{0,80}+(?:Transcriber['’]?s?['’]? notes?\b|Typographical errors corrected)"
_GAP = r"\n{4}|\n *\*[ *]{4,}\n"
# A transcriber's note has no end mark. Before the book it is one paragraph, or a heading over a few up to a gap.
_NOTE_BEFORE = re.compile(rf"{_NOTE_HEADING}(?::?\n\s*+.{{0,1000}}?(?={_GAP})|[:\s]*+.*?(?=\n\n|\Z))")
_NOTE_AFTER = re.compile(rf"{_NOTE_HEADING}\s*+.{{0,5000}}?(?={_GAP}|\Z)")
_CREDIT = re.compile(
    r"\A\W*(?:(?:Produced|Prepared|Transcribed|Scanned|Digiti[sz]ed) (?:and \w+ )?(?:by|from)|Credits:)"
    r"|\be-?(?:text|book)s?\b|Proofread|https?://|\w@\w",
    re.IGNORECASE,
)
_BOILERPLATE = re.compile(r"project\s+gutenberg|gutenberg\.(?:org|net)|pgdp\.net")
_ITALICS = re.compile(r"_(?<!__)([^_\s][^_]{0,2000})_(?!_)")
_DASH_AT_BREAK = re.compile(r"\n(?:(?<=\S[-—]\n) *| *(?=--|—))")
_CREDIT_PARAGRAPHS = 5  # how far into a book the credits reach


def extract_books(text: str) -> list[str]:
    """Return the books in a file, usually one. Its header or footer may already be gone."""
    parts = _START.split(text)
    # What comes before the first marker is a header, unless a book ends there: some have their small print last.
    if len(parts) > 1 and not _END.search(parts[0]):
        del parts[0]
    return [book for part in parts if (book := _clean(part))]


def _clean(text: str) -> str:
    text = _END.split(text, maxsplit=1)[0]
    text = "\n".join(line.rstrip() for line in text.expandtabs().split("\n")).strip("\n")
    text = _BRACKETED_NOTE.sub("", text)
    middle = text.find("\n\n", len(text) // 2)
    text = _NOTE_BEFORE.sub("", text[:middle] + _NOTE_AFTER.sub("", text[middle:]))
    width = _wrap_width(text)
    paragraphs = [p for p in re.split(r"\n(?: *\n)+", text) if p.strip() and not _BOILERPLATE.search(p.lower())]
    paragraphs[:_CREDIT_PARAGRAPHS] = [p for p in paragraphs[:_CREDIT_PARAGRAPHS] if not _CREDIT.search(p)]
    return "\n\n".join(_ITALICS.sub(r"\1", _unwrap(paragraph, width)) for paragraph in paragraphs).strip("\n* ")


def _wrap_width(text: str) -> int:
    """Return the column at which the book is wrapped. The lines of a book of verse end long before it."""
    lengths = sorted(len(line) for line in text.split("\n") if line)
    return min(max(lengths[len(lengths) * 9 // 10], 60), 80) if lengths else 0


def _unwrap(paragraph: str, width: int) -> str:
    lines = [line for line in paragraph.split("\n") if line.strip()]
    if len(lines) > 1 and not _is_prose(lines, width):
        return textwrap.dedent("\n".join(lines))
    # A line that ends in a hyphen or a dash was broken where there was no space.
    return " ".join(_DASH_AT_BREAK.sub("", "\n".join(lines)).split())


def _is_prose(lines: list[str], width: int) -> bool:
    """Tell whether the lines end where the page did, unlike those of verse, lists and tables."""
    if 2 * sum("   " in line.lstrip() or "|" in line or "....." in line for line in lines) > len(lines):
        return False
    indents = {len(line) - len(line.lstrip()) for line in lines[1:]}
    capitals = sum(line.lstrip(" \"'“‘(_")[:1].isupper() or line.lstrip()[0].isdigit() for line in lines[1:])
    breaks = len(lines) - 1
    needed = [len(line) + 1 + len(following.split()[0]) for line, following in pairwise(lines)]
    if 2 * capitals <= breaks and len(indents) <= 2:
        return sum(needed) / breaks >= 0.6 * width
    starts_like_verse = capitals == breaks and (breaks >= 3 or lines[1].startswith(" "))
    return len(indents) == 1 and not starts_like_verse and min(needed) >= 0.85 * width
