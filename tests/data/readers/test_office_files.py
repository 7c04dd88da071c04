"""Workbooks, Word tables, PDF running heads and end-of-text lines, as `prepare --show` reads them."""

import io
import re
import shutil

import openpyxl
import pytest
from fuzz_documents import pdf, workbook, zipped
from helpers import command, tiny

TICKETS = [["text", "label"], *([f"parcel {number} is late", f"team{number // 3}"] for number in range(6))]
CONTACTS = [["team lead", "phone"], *([f"Kim Doe {number}", "555-0199"] for number in range(9))]


@pytest.fixture
def prepare(tmp_path, chat_run):
    """Return all that `prepare` prints of a file, with every training sequence."""
    held_out = {"text": "Something else.", "chat": "user: Something else?\nassistant: No."}

    def run(data, content, *flags, code=0):
        (tmp_path / "file").write_bytes(data)
        (tmp_path / "held").write_text(held_out[content])
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        flags += "--run-dir", tmp_path / "run", f"--{content}", tmp_path / "file", f"--val-{content}", tmp_path / "held"
        if content == "chat":
            flags += "--stage", "sft", "--init", chat_run, "--set", "sft.replay=0"
        else:
            flags += "--stage", "pretrain", *tiny({"tokenizer.vocab_size": 275, "pretrain.seq_len": 400})
        done = command("prepare", *flags, "--show", 99, code=code)
        return done.out + done.err

    return run


def answers(shown):
    return dict(re.findall(r"<\|user\|>(.*?)<\|assistant\|>⟦(.*?)\[EOS]", shown, re.DOTALL))


def word(*blocks):
    """A block is a paragraph, or a table as a list of rows. The cell "^" is merged with the one above."""

    def paragraphs(text):
        hidden = "<w:rPr><w:vanish/></w:rPr>" * text.startswith("hidden")
        return "".join(f"<w:p><w:r>{hidden}<w:t>{line}</w:t></w:r></w:p>" for line in text.split("\n"))

    def cell(text):
        return "<w:tc><w:tcPr><w:vMerge/></w:tcPr><w:p/></w:tc>" if text == "^" else f"<w:tc>{paragraphs(text)}</w:tc>"

    def table(rows):
        return "<w:tbl>" + "".join(f"<w:tr>{''.join(map(cell, row))}</w:tr>" for row in rows) + "</w:tbl>"

    body = "".join(paragraphs(block) if isinstance(block, str) else table(block) for block in blocks)
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    document = f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>'
    return zipped({"[Content_Types].xml": "<Types/>", "word/document.xml": document})


def test_sheets_with_other_columns_are_left_out_and_named(prepare):
    shown = prepare(workbook(people=CONTACTS, may=TICKETS[:4], june=[TICKETS[0], *TICKETS[4:]]), "chat")
    assert answers(shown) == dict(TICKETS[1:])
    assert re.search(r"sheets with other columns: 1 \[.*sheet people]", shown)


def test_a_workbook_in_which_either_sheet_could_be_the_data_is_refused(prepare):
    data = workbook(first=[["complaint", "desk"], *TICKETS[1:]], people=CONTACTS)
    assert "either could be the data" in prepare(data, "chat", code=2)
    shown = prepare(data, "chat", "--prompt-column", "Complaint", "--answer-column", "desk")
    assert answers(shown) == dict(TICKETS[1:])


def test_merged_cells_fill_down_and_formula_errors_are_blank(prepare):
    book = openpyxl.load_workbook(io.BytesIO(workbook(a=[["Late parcels"], *TICKETS, ["no desk yet", "#N/A"]])))
    for cells in ("A1:B1", "B3:B5", "B6:B8"):
        book["a"].merge_cells(cells)
    book.save(buffer := io.BytesIO())
    assert answers(prepare(buffer.getvalue(), "chat")) == dict(TICKETS[1:])


FAQ = [["Question", "Answer"], ["Dogs?", "Yes.\nOn a lead."], ["Cats?", "^"], ["Bikes?", "No."]]
FEES = [["Boat", "Hour", "Day"], ["Canoe", "", "30"], ["Punt", "8", ""]]


def test_a_word_table_keeps_its_rows_and_hidden_text_stays_out(prepare):
    shown = prepare(word("Fees", FEES, "hidden remark", "Rules", FAQ), "text")
    assert "Fees\n\nBoat | Hour | Day\nCanoe | | 30\nPunt | 8 |\n\nRules\n\nQuestion | Answer\nDogs? | Yes. On" in shown
    assert "hidden remark" not in shown


def test_a_word_table_of_questions_and_answers_holds_chats(prepare):
    shown = prepare(word("Fees", FEES, "Rules", FAQ), "chat")
    assert answers(shown) == {"Dogs?": "Yes.\nOn a lead.", "Cats?": "Yes.\nOn a lead.", "Bikes?": "No."}


def test_a_pdf_loses_its_running_heads_and_keeps_lines_that_repeat_in_its_body(prepare):
    def page(number):
        head = ("Harbour rules", "Moorings")[number % 2]
        return f"{head}) Tj 0 -40 Td (Row {number}) Tj 0 -14 Td (Tie up.) Tj 0 -600 Td (Page {number + 7} of 20"

    shown = prepare(pdf(*map(page, range(4))), "text")
    assert "[BOS]" + "\n\n".join(f"Row {number}\nTie up." for number in range(4)) + "[EOS]" in shown


def test_end_of_text_lines_part_documents(prepare):
    shown = prepare(
        b"One.\r\n<|endoftext|>\r\nTwo names <|endoftext|> too.\n <|endoftext|> \nThree.\n<|endoftext|>", "text"
    )
    assert set(re.findall(r"\[BOS]([^[]*)\[EOS]", shown)) == {"One.\n", "Two names <|endoftext|> too.\n", "Three.\n"}
