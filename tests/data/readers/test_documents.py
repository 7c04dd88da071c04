import datetime
import io

import openpyxl
import pytest
from fuzz_documents import epub, page, pdf, word, workbook, zipped
from helpers import Dropped, UserError, chat, read_chats, read_texts

from niels_gpt.data.readers import input_file

FIRST, SECOND = "The café opens at six.", "Bread & tea."


@pytest.fixture
def read(tmp_path):
    def read(data, reader=read_texts):
        (tmp_path / "file").write_bytes(data)
        return [record.content for record in reader([str(tmp_path / "file")], Dropped())]

    return read


@pytest.mark.parametrize("write", [page, word, epub, pdf])
def test_a_document_gives_its_text_under_any_name(read, write):
    assert read(write(FIRST, SECOND)) == read(zipped({"a": write(FIRST, SECOND)})) == [f"{FIRST}\n\n{SECOND}"]
    assert read(write("Q: When?", "A: At six."), read_chats) == [chat("When?", "At six.")]


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<!-- saved --><html><p hidden>No</p><select><option>Jan</select><p>One</p>", "One"),
        ("<html><body><p>One</p></body></html><p>Two</p>", "One\n\nTwo"),
        ("<html>" + "<font>a " * 300 + "end", "a " * 300 + "end"),
        ("<html><table><tr><td>One<br>two<td>Three<br>four<tr><td>5<td>6</table>", "One\ntwo | Three\nfour\n5 | 6"),
    ],
    ids=len,
)
def test_a_page_gives_all_that_it_shows_in_order(read, html, text):
    assert read(html.encode()) == read(html.encode("utf-16")) == [text]


def test_a_pdf_without_text_is_named_as_scanned(read, tmp_path):
    with pytest.raises(UserError, match="file is scanned"):
        read(pdf("", ""))
    assert not list(read_texts([str(tmp_path)], dropped := Dropped()))
    assert dropped.files == {"scanned PDFs": [str(tmp_path / "file")]}


def test_each_visible_sheet_is_a_table(read):
    header = ["Question", "Answer"]
    hours = [["Our hours"], [], header, ["Since; when?", datetime.date(2020, 3, 1)], ["Open?", True, None, "a remark"]]
    data = workbook(hours=hours, prices=[header, ["Tea?", 3.0]], hidden=[header, ["Pin?", 1]])
    assert read(data, read_chats) == [chat("Since; when?", "2020-03-01"), chat("Open?", "True"), chat("Tea?", "3")]
    with pytest.raises(UserError, match=r"sheet a, line 2.*--prompt-column"):
        read(workbook(a=[["x", "y", "z"], ["A", "B", "C"]]), read_chats)


@pytest.mark.parametrize(("value", "shown", "text"), [(0.07, "0%", "7%"), (1067, "00000", "01067"), (3.5, "0", "3.5")])
def test_a_cell_keeps_its_percent_sign_and_leading_zeros(read, value, shown, text):
    book = openpyxl.load_workbook(io.BytesIO(workbook(a=[["question", "answer"], ["Which?", value]])))
    book["a"]["B2"].number_format = shown
    book.save(buffer := io.BytesIO())
    assert read(buffer.getvalue(), read_chats) == [chat("Which?", text)]


@pytest.mark.parametrize("data", [word(FIRST), epub(FIRST), pdf(FIRST), workbook(a=[["text"], [FIRST]])], ids=len)
def test_a_document_that_is_cut_short_is_refused(read, data):
    with pytest.raises(UserError, match="file is damaged"):
        read(data[:100])


@pytest.mark.parametrize("write", [word, epub, lambda text: workbook(a=[[text[:30_000]]] * 200)])
def test_a_document_may_not_unpack_without_measure(read, monkeypatch, write):
    monkeypatch.setattr(input_file, "FREE_EXPANSION_BYTES", 2**20)
    with pytest.raises(UserError, match="unpacks to more than 200 times"):
        read(write("a" * 2**22))
