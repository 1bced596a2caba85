import gzip
import json
import textwrap
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from document_files import WRITERS, PdfText, save_article, write_pdf
from kindling.dataset.documents import read_document
from kindling.dataset.documents.html_text import html_paragraphs
from kindling.dataset.documents.paragraph import Reading
from support import kindling, real_data, records, refusal, stories, write_rows

PARAGRAPHS = [" ".join(story.split()) for story in stories(40)]
ODD = "Ångström wrote “<b>bold</b> & <|endoftext|>” in λόγος."
LEFT = (
    "The mill by the river ground the corn of all the farms in the valley until the great flood of that year took it."
)
RIGHT = (
    "The school on the hill taught the children of all those farms to read and to count for nearly ninety years more."
)


def read(path):
    with Path(path).open("rb") as file:
        return read_document(file, Path(path), None, print)


def texts(path):
    return [paragraph.text for paragraph in read(path)]


def column(text, x, top=700, width=28):
    return [PdfText(line, x, top - 12 * index) for index, line in enumerate(textwrap.wrap(text, width))]


def pdf_texts(*pages):
    write_pdf(Path("a.pdf"), pages)
    return texts("a.pdf")


def epub(path, chapters, **other_parts):
    """The manifest and the archive list the chapters backward, so only the spine has their order."""
    items = "".join(f'<item id="c{n}" href="t/c%20{n}.xhtml" media-type="application/xhtml+xml"/>' for n in (1, 0))
    spine = '<itemref idref="c0"/><itemref idref="c1"/>'
    with ZipFile(path, "w", ZIP_DEFLATED) as book:
        book.writestr("META-INF/container.xml", '<container xmlns="urn:c"><rootfile full-path="O/p.opf"/></container>')
        book.writestr("O/p.opf", f'<package xmlns="urn:p"><manifest>{items}</manifest><spine>{spine}</spine></package>')
        for number in (1, 0):
            page = f'<?xml version="1.0"?><html><head><title/></head><body><p>{chapters[number]}</p></body></html>'
            book.writestr(f"O/t/c {number}.xhtml", page)
        for name, content in other_parts.items():
            book.writestr(f"META-INF/{name}.xml", content)
    return path


@pytest.mark.parametrize("extension", [".pdf", ".docx", ".html"])
def test_every_format_gives_the_same_paragraphs_and_keeps_marks_as_text(extension, tmp_path):
    path = tmp_path / f"a{extension}"
    save_article(path, "Tales", [ODD, *PARAGRAPHS])
    whole = [{"text": "\n\n".join(["Tales", ODD, *PARAGRAPHS])}]
    assert records(path, "pretrain") == whole
    assert [paragraph.is_heading for paragraph in read(path)[:2]] == [True, False]
    packed = tmp_path / f"b{extension.upper()}.gz"
    packed.write_bytes(gzip.compress(path.read_bytes()))
    assert records(packed, "pretrain") == whole


def test_a_pdf_paragraph_knows_where_each_of_its_pages_begins():
    lines = column(LEFT, 70)
    write_pdf(Path("a.pdf"), [lines[:2], [], lines[2:]])
    (paragraph,) = read("a.pdf")
    assert (paragraph.text, paragraph.pages) == (LEFT, ((0, 1), (LEFT.index(lines[2].text), 3)))


@pytest.mark.parametrize("row_by_row", [False, True])
def test_columns_come_in_order_however_they_are_drawn(row_by_row):
    lines = column(LEFT, 70) + column(RIGHT, 230)
    lines.sort(key=lambda line: -line.y if row_by_row else 0)
    title = "A title that runs across both of the columns"
    assert pdf_texts([PdfText(title, 70, 740, 16), *lines]) == [title, LEFT, RIGHT]


def test_a_table_in_a_pdf_stays_in_rows():
    rows = [[f"The name of thing {n}", f"What thing {n} is used for", str(n)] for n in range(6)]
    cells = [PdfText(cell, 70 + 170 * x, 700 - 12 * y) for y, row in enumerate(rows) for x, cell in enumerate(row)]
    assert pdf_texts(cells) == [" | ".join(row) for row in rows]


def test_a_hyphen_at_the_end_of_a_line_stays_only_in_a_compound():
    lines = [
        "a well-known and extra-",
        "ordinarily well-",
        "known Anglo-",
        "Saxon of the years 800-",
        "850 was the mil-",
    ]
    page = [PdfText(line, 70, 700 - 12 * index) for index, line in enumerate(lines)]
    assert pdf_texts(page, [PdfText("ler here.", 70, 700)]) == [
        "a well-known and extraordinarily well-known Anglo-Saxon of the years 800-850 was the miller here."
    ]


def test_a_running_header_is_kept_once_and_page_numbers_are_left_out():
    bodies = [LEFT, RIGHT, PARAGRAPHS[0]]
    pages = [
        [PdfText("Annual report 2020", 70, 800), *column(body, 70), PdfText(f"Acme, sheet {number} of 9", 70, 40)]
        for number, body in enumerate(bodies, start=7)
    ]
    assert pdf_texts(*pages) == ["Annual report 2020", "Acme", *bodies]
    assert pdf_texts(pages[0])[0] == "Annual report 2020"  # Once is not a running header.


def test_chinese_lines_in_a_pdf_are_joined_without_a_space():
    assert pdf_texts([PdfText("花果山上有一块", 70, 700), PdfText("仙石。", 70, 688)]) == ["花果山上有一块仙石。"]


def test_real_documents_come_out_in_whole_paragraphs():
    folder = real_data("documents")
    two_columns = texts(folder / "multicolumn.pdf")
    lorem = [text for text in two_columns if len(text) > 400]
    assert [text.split()[0] for text in lorem[:6]] == ["Lorem", "Nam", "Nulla", "Quisque", "Fusce", "Suspendisse"]
    assert (len(lorem), any("-" in text for text in lorem)) == (10, False)
    assert "consectetuer adipiscing elit" in lorem[0]
    assert lorem[4].endswith("Nam feugiat lacus vel est. Curabitur consectetuer.")  # It goes on past a page number.
    assert "Austria | 8.9 | 83,879 | Vienna | German" in two_columns
    assert (
        len(texts(folder / "pdflatex-4-pages.pdf")) == len(texts(folder / "002-trivial-libre-office-writer.pdf")) == 1
    )
    assert texts(folder / "tables.docx") == ["Above", "Top left | Top right", "Bottom left | Bottom right", "Below"]
    assert texts(folder / "footnotes.docx") == ["Ouch[1].[2]", "[1] A tachyon walks into a bar.", "[2] Fin."]


def test_real_bad_documents_are_named_with_their_cause_and_the_rest_are_read():
    outcome = kindling("inspect --json", data_path=real_data("documents"))
    assert len(outcome.out.splitlines()) == 8
    for said in ("images.pdf is scanned", "password.pdf is locked", "empty.docx has no text"):
        assert said in outcome.err


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("<title>T</title><style>p{}</style><p>a <b>b</b>c\n d<script>x()</script><!-- e --></p>f", ["a bc d", "f"]),
        ("<p>&lt;i&gt; &amp; co&shy;op<br>next&nbsp;line", ["<i> & coop\nnext line"]),
        ("<nav>menu</nav><p hidden>a<p style='display: none'>b<p>c<a href='#c'>¶</a>", ["c"]),
        ("<header>Site</header><main><p>a</main><footer>legal</footer>", ["a"]),
        ("<pre>if a:\n    b</pre><ul><li>c<ul><li><p>d</ul></ul>", ["if a:\n    b", "- c", "- d"]),
        ("<table><tr><th>a<th>b<tr><td><p>1<td>2</table>", ["a | b", "1 | 2"]),
        ("<table><tr><td><h1>a</h1><p>b<td>c</table>", ["a", "b", "c"]),
        ("<span>" * 3000 + "deep", ["deep"]),
    ],
    ids=range(8),
)
def test_html_gives_the_text_that_a_browser_shows(html, expected):
    assert [paragraph.text for paragraph in html_paragraphs(html, Reading(Path("a.html")))] == expected


def test_a_book_is_read_in_the_order_of_its_spine_unless_it_is_locked():
    font = '<encryption><CipherReference URI="O/font.otf"/></encryption>'
    assert texts(epub("a.epub", ["first é", "second"], encryption=font)) == ["first é", "second"]
    locked = epub("b.epub", ["a", "b"], encryption=font.replace("font.otf", "t/c%200.xhtml"))
    assert "b.epub is locked by DRM. Use a copy without it." in refusal("inspect", data_path=locked)


def test_a_book_follows_its_style_sheets():
    book = epub("a.epub", ['<link href="../s.css"/>10<span class="up">3</span>', '10<span class="up">3</span>'])
    with ZipFile(book, "a") as archive:
        archive.writestr("O/s.css", ".up { vertical-align: super }")
    assert texts(book) == ["10^3", "103"]


def test_an_archive_past_the_limit_is_refused_without_being_unpacked(monkeypatch):
    epub("a.epub", ["a" * 51_000_000, "b"])
    for name in ("a.docx", "a.pptx"):
        Path(name).write_bytes(Path("a.epub").read_bytes())
    monkeypatch.delattr(ZipFile, "open")
    for name in ("a.epub", "a.docx", "a.pptx"):
        assert f"{name} unpacks to more than the limit of 50 MB" in refusal("inspect", data_path=name)


@pytest.mark.parametrize("extension", [".pdf", ".docx", ".epub", ".pptx"])
def test_a_damaged_document_stops_nothing_but_itself(extension, tmp_path):
    (tmp_path / "all").mkdir()
    bad = tmp_path / f"all/bad{extension}"
    save_article(bad, "T", PARAGRAPHS) if extension in WRITERS else epub(bad, PARAGRAPHS)
    bad.write_bytes(bad.read_bytes()[:300])
    assert f"{bad.name} is damaged" in refusal("inspect", data_path=bad)
    (tmp_path / "all/good.txt").write_text("good")
    outcome = kindling("inspect --json", data_path="all")
    assert (json.loads(outcome.out), f"{bad.name} is damaged" in outcome.err) == ({"text": "good"}, True)


def test_source_code_is_text_unless_it_only_lies_beside_rows(tmp_path):
    code = {"test.py": '{"a": 1}\n\nEND = "<|endoftext|>"', "train.py": "question,answer = 1,2\nif a:\n    b"}
    (tmp_path / "src/node_modules").mkdir(parents=True)
    (tmp_path / "src/node_modules/other.js").write_text("theirs")
    for name, text in code.items():
        (tmp_path / "src" / name).write_text(text)
    assert records("src", "pretrain") == [{"text": text} for text in code.values()]
    for name in "ab":
        write_rows(tmp_path / f"src/{name}.jsonl", [{"text": name}])
    assert records("src", "pretrain") == [{"text": "a"}, {"text": "b"}]
