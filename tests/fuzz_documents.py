"""The smallest documents of each format, for the fuzzer and the tests."""

import io
import zipfile
from typing import Any

import openpyxl


def zipped(files: dict[str, Any], method: int = zipfile.ZIP_DEFLATED) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return buffer.getvalue()


def page(*paragraphs: str, head: str = "<style>p {color: red}</style><script>var a;</script>") -> bytes:
    body = "".join(f"<p><b>{text[0]}</b>{text[1:].replace('&', '&amp;')}</p>\n" for text in paragraphs)
    return f"<!DOCTYPE html><html><head>{head}</head><body><nav>Home</nav>{body}</body></html>".encode()


def word(*paragraphs: str) -> bytes:
    body = "".join(f"<w:p><w:r><w:t>{text.replace('&', '&amp;')}</w:t></w:r></w:p>" for text in paragraphs)
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    document = f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>'
    return zipped({"[Content_Types].xml": "<Types/>", "word/document.xml": document})


def epub(*paragraphs: str) -> bytes:
    names = {f"{9 - at}.xhtml": text for at, text in enumerate(paragraphs)}  # the spine orders them
    items = "".join(f'<item id="{name}" href="text/part%20{name}"/>' for name in names)
    spine = "".join(f'<itemref idref="{name}"/>' for name in names)
    files: dict[str, Any] = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container xmlns="urn:c"><rootfile full-path="book/a.opf"/></container>',
        "book/a.opf": f'<package xmlns="urn:p"><manifest>{items}</manifest><spine>{spine}</spine></package>',
    }
    return zipped(files | {f"book/text/part {name}": page(text, head="<title/>") for name, text in names.items()})


def pdf(*pages: str) -> bytes:
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>>>>>"
    kids = " ".join(f"{3 + 2 * at} 0 R" for at in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>"]
    for text in pages:
        drawn = f"BT /F 12 Tf 50 700 Td ({text}) Tj ET"
        objects.append(f"<</Type/Page/Parent 2 0 R/Resources{font}/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(drawn)}>>stream\n{drawn}\nendstream")
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode("cp1252")


def workbook(**sheets: list[list[Any]]) -> bytes:
    book = openpyxl.Workbook()  # its first sheet stays empty
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()
