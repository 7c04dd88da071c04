"""Reads the text of a PDF, without its running heads and page numbers."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from niels_gpt.data.readers.decoding import MAX_ROW_CHARS
from niels_gpt.data.readers.input_file import InputFile, OtherKindError
from niels_gpt.data.sources.records import Dropped
from niels_gpt.runtime.errors import UserError

# These are fractions of a page's height. Some layouts have wide margins, in which only the outermost line is a head.
_MARGIN, _WIDE_MARGIN, _SAME_HEIGHT = 0.08, 0.2, 0.005
_PAGES_APART = (-2, -1, 1, 2)  # Left and right pages may have different heads.
_NUMBER = re.compile(r"\d{1,9}")


class _Line(NamedTuple):
    text: str
    in_margin: bool


def pdf_text(file: InputFile, dropped: Dropped) -> str:
    pages, texts = list(_pages(file)), []
    margins = {number: [line.text for line in lines if line.in_margin] for number, lines in enumerate(pages)}

    def is_running_head(line: _Line, number: int) -> bool:
        nearby = ((other, apart) for apart in _PAGES_APART for other in margins.get(number + apart, ()))
        return line.in_margin and any(_is_same_head(line.text, other, apart) for other, apart in nearby)

    for number, lines in enumerate(pages):
        body = [line for line in lines if not is_running_head(line, number)] or lines
        if len(body) < len(lines):
            dropped["running heads and page numbers of PDFs"] += len(lines) - len(body)
        # PDFium marks a hyphen at which a word was broken across lines.
        texts.append(re.sub("[\x02\ufffe]", "", "\n".join(line.text for line in body)).replace("\f", "\n").strip())
    if not any(texts):
        raise OtherKindError(f"{file.name} is scanned: it holds no text. Run it through OCR first.", "scanned PDFs")
    dropped.update("PDF pages without text" for text in texts if not text)
    return "\n\n".join(filter(None, texts))


def _is_same_head(line: str, other: str, pages_apart: int) -> bool:
    """Tell whether two lines are the same, but for a number that counts the pages."""
    if _NUMBER.split(line.strip()) != _NUMBER.split(other.strip()):
        return False
    numbers = zip(_NUMBER.findall(line), _NUMBER.findall(other), strict=True)
    return all(int(there) - int(here) in (0, pages_apart) for here, there in numbers)


def _pages(file: InputFile) -> Iterator[list[_Line]]:
    from pypdfium2 import PdfDocument

    size = 0
    with file.open_seekable() as stream:
        for page in PdfDocument(stream):
            lines = _lines(page)
            if (size := size + sum(len(line.text) for line in lines)) > MAX_ROW_CHARS:
                raise UserError(f"{file.name} is longer than the limit of {MAX_ROW_CHARS:,} characters. Split it.")
            yield lines


def _lines(page: Any) -> list[_Line]:
    from pypdfium2.raw import FPDFText_GetCharIndexFromTextIndex

    text_page, (_, bottom, _, top) = page.get_textpage(), page.get_bbox()
    texts, heights, offset = text_page.get_text_range().split("\r\n"), {}, 0
    for number, text in enumerate(texts):
        if text.strip() and (first := FPDFText_GetCharIndexFromTextIndex(text_page, offset)) >= 0:
            _, low, _, high = text_page.get_charbox(first, loose=True)
            heights[number] = ((low + high) / 2 - bottom) / ((top - bottom) or 1)
        offset += len(text.encode("utf-16-le", "replace")) // 2 + len("\r\n")  # PDFium counts UTF-16 units.
    lower = max(_MARGIN, min(_WIDE_MARGIN, min(heights.values(), default=0) + _SAME_HEIGHT))
    upper = min(1 - _MARGIN, max(1 - _WIDE_MARGIN, max(heights.values(), default=1) - _SAME_HEIGHT))
    return [_Line(text, not lower < heights.get(number, 0.5) < upper) for number, text in enumerate(texts)]
