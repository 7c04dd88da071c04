import random
import re

import pytest
from helpers import Dropped, UserError, data_files, read_texts
from hypothesis import given, settings
from hypothesis import strategies as st

from niels_gpt.data.readers import input_file
from niels_gpt.data.readers.input_file import read_text

WESTERN = [
    "It’s a “quote” – and it costs 5 € or £4…",
    "Il a dit «\xa0un café\xa0» à l’hôtel, où l’été est très doux.",
    "„Das ist groß“, sagte er über die Größe.",
    "¿Qué pasó? ¡El niño está aquí, señor!",
    "A informação não é fácil: “IRMÃ”, AÇÃO.",
    "Blåbærsyltetøy på brød er godt.",
    "Það er mjög gott veður í dag, þú veist. Nýtt ár, ný von.",
    "Hyvää päivää, määränpää on lähellä.",
    "café",
    "§ 12. Of the mill.",
    "CHAPTER IV. ZOË",
]
FOREIGN = [
    ("Привет, это обычный русский текст.", ["cp1251", "koi8-r", "cp866"]),
    ("Καλημέρα, αυτό είναι ένα κείμενο.", ["cp1253"]),
    ("Sutra će ići kući, jer čeka večeru i đake.", ["cp1250"]),
    ("Malūnas stovėjo prie upės, ir ji ten eidavo kiekvieną dieną.", ["cp1257"]),
    ("שלום, זהו טקסט פשוט בעברית.", ["cp1255"]),
    ("مرحبا، هذا نص عربي بسيط.", ["cp1256"]),
    ("今天天气很好，我们去公园散步。", ["gbk"]),
    ("今天天氣很好，我們去公園散步。", ["big5"]),
    ("今日はとても良い天気ですね。", ["shift_jis", "euc_jp"]),
    ("오늘은 날씨가 아주 좋습니다.", ["euc_kr"]),
    ("Był piękny dzień, więc poszłam już do miasta.", ["cp1250", "iso8859-2"]),
    ("Dobře, děkuji. Přijdu večer, ještě něco dělám.", ["cp1250"]),
    ("Bugün hava çok güzel, dışarı çıkalım mı?", ["cp1254"]),
    ("It’s the café’s résumé.", ["mac_roman"]),
    ("Le problème est réglé, désolé.", ["cp850"]),
]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("decoding") / "a.txt"

    def read(data, encoding=None):
        path.write_bytes(data)
        return "".join(map(read_text, data_files([str(path)], Dropped(), encoding)))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_unicode_in_any_encoding(read, encoding, mark):
    for text in [*WESTERN, *(text for text, _ in FOREIGN), "Good 👩‍🔧 work"]:
        assert read(f"{mark}{text}\r\n".encode(encoding)) == text + "\n"


@pytest.mark.parametrize("text", WESTERN)
@pytest.mark.parametrize("lines_before", [0, 20_000])
def test_windows_1252(read, text, lines_before):
    text = "ASCII\n" * lines_before + text
    assert read(text.encode("cp1252")) == text


@pytest.mark.parametrize(("text", "encoding"), [(text, name) for text, names in FOREIGN for name in names])
def test_other_code_pages(read, text, encoding):
    assert read(text.encode(encoding)) == text


def test_a_given_encoding_wins_over_all_but_plain_unicode(read):
    assert read("café".encode("cp1252"), "cp1251") == "cafй"
    assert read("café".encode(), "cp1251") == read("café".encode("utf-16"), "cp1251") == "café"
    with pytest.raises(UserError, match=r"line 2 .* not ascii.*--encoding"):
        read("a\ncafé".encode("cp1252"), "ascii")


@pytest.mark.parametrize("good", ["café", "à", "it’s", "😀", "Привет", "好", "\ufeff"])
@pytest.mark.parametrize("gap", [1, 40_000])
def test_damaged_utf8_is_refused_with_its_line(read, good, gap):
    lines = b"\r\n" * gap
    with pytest.raises(UserError, match=f"line {gap + 1} has bytes that are not utf-8"):
        read(good.encode() + lines + b"caf\xe9 noir")
    if good != "\ufeff":
        with pytest.raises(UserError, match="line 1 has bytes that are not utf-8"):
            read(b"caf\xe9 noir" + lines + good.encode())


@pytest.mark.parametrize(("text", "encoding"), [("Olé\ncafé", "utf-8"), ("Olé\nit’", "utf-8"), ("One\nTwo", "utf-16")])
def test_a_file_cut_inside_a_character_is_refused(read, text, encoding):
    with pytest.raises(UserError, match=r"line 2 .* cut short"):
        read(text.encode(encoding)[:-1])


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("\r\n aé好😀\f\u2028"), st.integers(1, 5), st.sampled_from(["utf-8", "utf-16"]))
def test_line_ends_do_not_depend_on_chunks(read, text, size, encoding):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(input_file, "FIRST_CHUNK_BYTES", 4)
        patch.setattr(input_file, "CHUNK_BYTES", size)
        assert read(text.encode(encoding)) == re.sub(r"\r\r\n|\r\n|\r", "\n", text)


def test_random_bytes_and_token_shards_are_binary(read):
    rng = random.Random(0)
    for _ in range(30):
        with pytest.raises(UserError, match="not in a format"):
            read(rng.randbytes(1000))
        ids = [2, *rng.choices(range(7, rng.choice([400, 16_000])), k=400), 3] * 5
        with pytest.raises(UserError, match="not in a format"):
            read(b"".join(token.to_bytes(2, "little") for token in ids))


def test_a_git_lfs_pointer_is_not_taken_for_the_text(read):
    with pytest.raises(UserError, match="git lfs pull"):
        read(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")


@pytest.mark.real_data
def test_real_books_in_every_encoding(shared_data):
    paths = sorted((shared_data / "gutenberg" / "formats").iterdir())
    expected = [path.read_bytes().decode("cp1252" if "latin1" in path.name else "utf-8-sig") for path in paths]
    records = read_texts([str(paths[0].parent)], Dropped())
    assert [record.content for record in records] == [re.sub(r"\r+\n|\r", "\n", text) for text in expected]
