"""Reads a Word document as HTML, and the rows of its tables."""

import io
import zipfile
from typing import Any

from niels_gpt.data.readers.input_file import InputFile

Table = list[list[str]]

_MAX_COLUMNS = 63  # Word allows no more.
_HIDDEN_RUNS = (
    "//*[local-name()='r'][*[local-name()='rPr']/*[local-name()='vanish'][not(@*[.='0' or .='false' or .='off'])]]"
)


def read_word(members: dict[str, InputFile]) -> tuple[str, list[Table]]:
    """Return the document as HTML in which each row of a table is one line, and the cells of those tables."""
    import mammoth
    from lxml import html

    converted = mammoth.convert_to_html(_without_hidden_text(members), convert_image=lambda image: []).value
    page = html.document_fromstring(f"<body>{converted}</body>", html.HTMLParser(huge_tree=True))
    tables = []
    # A table that holds another, or has only one column, is a frame around ordinary text.
    for table in page.xpath("//table[not(.//table)][.//tr[count(*) > 1]]"):
        tables.append(rows := _rows(table))
        table.clear(keep_tail=True)
        table.tag = "pre"
        table.text = "\n" + "\n".join(" ".join(" | ".join(row).split()) for row in rows) + "\n\n"
    return html.tostring(page, encoding="unicode"), tables


def _rows(table: Any) -> Table:
    """Return the text of each cell. A cell that is merged over several rows gives its text to each."""
    grid: list[dict[int, str]] = [{} for _ in table.iter("tr")]
    for number, row in enumerate(table.iter("tr")):
        column = 0
        for cell in row:
            while column in grid[number]:
                column += 1
            for block in cell.iter("p", "br", "li", "h1", "h2", "h3", "h4", "h5", "h6"):
                block.text = "\n" + (block.text or "")
            texts = [cell.text_content().strip()] + [""] * (min(int(cell.get("colspan", 1)), _MAX_COLUMNS) - 1)
            for covered in grid[number : number + int(cell.get("rowspan", 1))]:
                covered.update(enumerate(texts, column))
    return [[row.get(column, "") for column in range(max(row, default=-1) + 1)] for row in grid]


def _without_hidden_text(members: dict[str, InputFile]) -> io.BytesIO:
    """Return a copy of the document without the text that Word hides, which mammoth would show."""
    from lxml import etree

    with zipfile.ZipFile(copy := io.BytesIO(), "w") as archive:
        for path, member in members.items():
            with member.open() as stream:
                data = stream.read()
            if path.endswith(".xml") and b"vanish" in data:
                root = etree.fromstring(data, etree.XMLParser(resolve_entities=False))
                for run in root.xpath(_HIDDEN_RUNS):
                    run.getparent().remove(run)
                data = etree.tostring(root)
            archive.writestr(path, data)
    return copy
