"""A PDF gives what a reader sees in it, and says what it cannot give."""

import textwrap
from pathlib import Path

import pytest

from document_files import PdfText, write_pdf
from kindling.dataset.documents import read_document
from kindling.dataset.documents.search.passages import read_passages

PROSE = (
    "The mill by the river ground the corn of all the farms in the valley until the great flood of that year took it "
    "away, and the miller went to live with his daughter Mary in the town, where he kept a shop for twenty years."
)
PICTURE = "q 400 0 0 300 50 500 cm BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID C0> EI Q "
BOLD = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica-Bold >>"
LAYER_OFF = "/OCProperties << /OCGs [4 0 R] /D << /OFF [4 0 R] >> >>"


def stream(content, entries=""):
    return f"<< {entries} /Length {len(content)} >>\nstream\n{content}\nendstream"


def write_page(content, annotations=(), catalog="", letters="", others=()):
    """Write one page. Annotations are objects 8 and on, `others` follow them, and `letters` is a ToUnicode map."""
    references = " ".join(f"{8 + index} 0 R" for index in range(len(annotations)))
    resources = f"/Resources << /Font << /F 5 0 R /B {BOLD} >> /Properties << /L 4 0 R >> /XObject << /X 8 0 R >> >>"
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog or f'/AcroForm << /Fields [{references}] >>'} >>",
        "<< /Type /Pages /Count 1 /Kids [3 0 R] /MediaBox [0 0 595 842] >>",
        f"<< /Type /Page /Parent 2 0 R {resources} /Contents 7 0 R /Annots [{references}] >>",
        "<< /Type /OCG /Name (Draft) >>",
        f"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica {'/ToUnicode 6 0 R' if letters else ''} >>",
        stream(f"begincmap {letters.count('<') // 2} beginbfchar {letters} endbfchar endcmap"),
        stream(content),
        *(f"<< /Type /Annot {annotation} >>" for annotation in annotations),
        *others,
    ]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, start=1))
    Path("a.pdf").write_text(f"%PDF-1.7\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n", encoding="ascii")


def shown(text, x=70, y=700, state=""):
    return f"q {state} BT /F 10 Tf {x} {y} Td ({text}) Tj ET Q "


def field(entries, x=200, y=697, width=150):
    return f"/Subtype /Widget /DA (/F 10 Tf) /Rect [{x} {y} {x + width} {y + 12}] {entries}"


def read():
    notes = []
    with Path("a.pdf").open("rb") as file:
        return read_document(file, Path("a.pdf"), None, notes.append), notes


def page_texts(*arguments, **options):
    write_page(*arguments, **options)
    paragraphs, notes = read()
    assert notes == []
    return [paragraph.text for paragraph in paragraphs]


def by_page(pages):
    write_pdf(Path("a.pdf"), pages)
    return [(paragraph.text, *(page for _, page in paragraph.pages)) for paragraph in read()[0]]


def sheet(top, bottom):
    body = [PdfText("The goods were sent.", 70, 700), PdfText("Pay in thirty days.", 70, 680)]
    return [PdfText(top, 70, 760), *body, PdfText(bottom, 70, 620)]


@pytest.mark.parametrize(
    "values",
    [
        [f"Invoice {number}" for number in range(1, 7)],
        [f"Invoice {number}" for number in range(1000, 1006)],
        [f"Invoice no. {number} of 6" for number in range(1, 7)],
        [f"{day} March 2024" for day in range(1, 7)],
        [f"2024-03-0{day}" for day in range(1, 7)],
        [str(year) for year in range(2019, 2025)],
        [f"Balance sheet {year}" for year in range(2019, 2025)],
        ["120", "75", "310", "48", "9", "200"],
        ["Total: 120"] * 4 + ["Total: 157"] * 2,
        ["paid", "unpaid"] * 3,
    ],
    ids=lambda values: values[0],
)
def test_what_differs_from_page_to_page_stays_with_its_own_page(values):
    paragraphs = by_page([sheet(value, value) for value in values])
    assert [each for each in paragraphs if each[0] in values] == [
        (value, page) for page, value in enumerate(values, start=1) for _ in range(2)
    ]


@pytest.mark.parametrize(("x", "expected"), [(150, ["Acme | 1", "Acme | 2", "Acme | 3"]), (500, ["Acme"])])
def test_a_number_beside_a_label_stays_and_one_in_the_far_corner_is_the_page_s(x, expected):
    label, *body = sheet("Acme", "Thanks.")
    paragraphs = by_page([[label, PdfText(str(page), x, label.y), *body] for page in (1, 2, 3)])
    assert [each[0] for each in paragraphs if "Acme" in each[0]] == expected


@pytest.mark.parametrize("first", [1, 41])
@pytest.mark.parametrize("form", ["{}", "- {} -", "Page {} of 50", "{}/50", "Acme | {}", "Acme, page {}", "第 {} 页"])
def test_page_numbers_are_left_out_and_a_running_header_is_kept_once(form, first):
    paragraphs = by_page([sheet("Acme", form.format(first + index)) for index in range(4)])
    assert [each for each in paragraphs if not each[0].endswith(".")] == [("Acme", 1)]


@pytest.mark.parametrize(("lead", "number"), [("We are now:", "4817"), ("We are now:", "1"), ("We are now", "48")])
def test_a_figure_on_the_last_line_is_no_page_number(lead, number):
    assert by_page([[PdfText(lead, 70, 700), PdfText(number, 70, 664)]])[-1] == (number, 1)


@pytest.mark.parametrize("footer", ["Acme | {}", "Acme {}", "{} Acme"])
def test_a_paragraph_goes_on_past_a_running_footer_and_header(footer):
    lines = textwrap.wrap(PROSE, 45)
    bodies = [[PdfText(line, 70, 700 - 12 * y) for y, line in enumerate(lines[at : at + 2])] for at in (0, 2, 4)]
    pages = [[PdfText("Tales", 70, 800), *body, PdfText(footer.format(n), 70, 40)] for n, body in enumerate(bodies, 1)]
    assert by_page(pages) == [("Tales", 1), ("Acme", 1), (PROSE, 1, 2, 3)]


def test_roman_page_numbers_are_left_out():
    paragraphs = by_page([sheet("Acme", number) for number in ("ii", "iii", "iv", "v")])
    assert [each for each in paragraphs if not each[0].endswith(".")] == [("Acme", 1)]


def prose_lines(top, text=PROSE):
    return [PdfText(line, 70, top - 12 * y) for y, line in enumerate(textwrap.wrap(text, 45))]


def test_a_paragraph_is_whole_and_the_footnote_or_caption_that_interrupts_it_follows():
    lines = prose_lines(700)
    note = [PdfText("1", 70, 104, 6), PdfText("See the map.", 73.5, 100, 8)]
    caption = "Figure 1: The mill and the river as they were in that year"
    pages = [lines[:2] + note, [PdfText(caption, 70, 760), *lines[2:]]]
    assert by_page(pages) == [(PROSE, 1, 2), ("1 See the map.", 1), (caption, 2)]


def test_a_number_in_brackets_or_small_capitals_do_not_end_a_paragraph():
    lines = ["The miller ground all of the corn so as to", "(1) feed the town and the villages near it"]
    assert by_page([[PdfText(line, 70, 700 - 12 * y) for y, line in enumerate(lines)]]) == [(" ".join(lines), 1)]
    capitals = "BT /F 10 Tf 70 688 Td (Mary and the ) Tj /F 8 Tf (OLD) Tj /F 10 Tf ( miller left it.) Tj ET"
    assert len(page_texts(shown("The mill was shut in the year that") + capitals)) == 1


def test_a_justified_line_is_no_table():
    assert page_texts("BT /F 10 Tf 70 700 Td [(The)-1200(road)-1200(to)-1200(town)] TJ ET") == ["The road to town"]


@pytest.mark.parametrize(
    ("line", "size", "is_heading"),
    [
        ("2.1 The mill", 11, True),
        ("II. THE MILL", 8, True),
        ("Abstract", 11, True),
        ("2. Buy corn", 10, False),
        ("2 SEE THE MAP", 8, False),
    ],
)
def test_a_section_s_name_is_a_heading_if_it_stands_out(line, size, is_heading):
    write_pdf(Path("a.pdf"), [[PdfText(line, 70, 730, size), *prose_lines(700)]])
    assert read()[0][0].is_heading == is_heading


@pytest.mark.parametrize("font", ["B", "F"])
def test_a_font_of_its_own_makes_a_numbered_line_a_heading(font):
    write_page(f"BT /{font} 10 Tf 70 730 Td (2. The mill) Tj ET " + shown(PROSE[:80]))
    assert read()[0][0].is_heading == (font == "B")


def test_a_footnote_keeps_its_number_on_the_page_of_that_number():
    lines = prose_lines(700)
    pages = [[PdfText(str(page), 500, 800), *lines[2 * page - 2 : 2 * page]] for page in (1, 2, 3)]
    pages[1].append(PdfText("2 See the map.", 70, 100, 8))
    assert by_page(pages) == [(PROSE, 1, 2, 3), ("2 See the map.", 2)]


def test_a_large_total_is_not_the_heading_of_the_next_page():
    write_pdf(Path("a.pdf"), [[PdfText(PROSE[:80], 70, 700), PdfText("Total 120", 70, 600, 16)]] * 2)
    assert not any(paragraph.is_heading for paragraph in read()[0])


@pytest.mark.parametrize(
    ("base", "size", "rise", "script", "rest", "expected"),
    [
        ("About 10", 7, 4, "3", " cells", "About 10^3 cells"),
        ("About 10", 10, 4, "3", " cells", "About 10^3 cells"),
        ("About 10", 7, 7, "3", " cells", "About 10^3 cells"),
        ("Only 10", 7, 4, "-12", ", or less", "Only 10^-12, or less"),
        ("So x", 7, 4, "n+1", " grows", "So x^(n+1) grows"),
        ("So x", 7, 4, "abc", " grows", "So x^abc grows"),
        ("It cost 500.", 6, 3, "2", " Then", "It cost 500.^2 Then"),
        ("The 21", 7, 4, "st", " day", "The 21st day"),
        ("Pure H", 7, -2, "2", "O", "Pure H2O"),
        ("It is 101", 7, -2, "2", " here", "It is 101_2 here"),
        ("About 10", 7, 0, "3", " cells", "About 103 cells"),
    ],
)
def test_a_superscript_does_not_run_into_its_base(base, size, rise, script, rest, expected):
    content = f"({base}) Tj /F {size} Tf {rise} Ts ({script}) Tj /F 10 Tf 0 Ts ({rest}) Tj"
    assert page_texts(f"BT /F 10 Tf 70 700 Td {content} ET") == [expected]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ("/FT /Tx /V (Robin)", "Name: Robin"),
        ("/FT /Tx /V (Robin) /AP << /N 9 0 R >>", "Name: Robin"),
        ("/FT /Tx /V <FEFF00C5000D0042> /Ff 4096", "Name: Å B"),
        ("/FT /Ch /Ff 131072 /V (r) /Opt [[(a) (Ann)] [(r) (Robin)]]", "Name: Robin"),
        ("/FT /Ch /Ff 2097152 /V [(Ann) (Cyd)] /Opt [(Ann) (Bob) (Cyd)]", "Name: Ann, Cyd"),
        ("/FT /Btn /V /Yes /AS /Yes /AP << /N << /Yes 9 0 R >> >>", "Name: [x]"),
        ("/FT /Btn /V /Yes", "Name: [x]"),
        ("/FT /Btn /V /Off", "Name: [ ]"),
        ("/FT /Btn", "Name: [ ]"),
        ("/FT /Btn /Ff 65536", "Name:"),
        ("/FT /Tx", "Name:"),
        ("/FT /Tx /V (hidden) /F 2", "Name:"),
        ("/FT /Tx /V (password) /Ff 8192", "Name:"),
    ],
)
def test_a_field_gives_what_it_shows_beside_its_label(entries, expected):
    appearance = stream(shown("Robin", 2, 2), "/Subtype /Form /BBox [0 0 150 12]")
    content = shown("Name:") + shown("Town:", y=660)
    found = page_texts(content, [field(f"/T (f1) {entries}")], others=[appearance])
    assert " ".join(found) == f"{expected} Town:"


def test_radio_buttons_say_which_is_chosen():
    buttons = [field(f"/Parent 10 0 R /AS /{state}", x, width=10) for x, state in ((70, "Off"), (130, "B"))]
    group = "<< /FT /Btn /Ff 32768 /T (size) /V /B /Kids [8 0 R 9 0 R] >>"
    content = shown("Small", 84) + shown("Large", 144)
    catalog = "/AcroForm << /Fields [10 0 R] >>"
    assert page_texts(content, buttons, catalog, others=[group]) == ["[ ] Small | [x] Large"]


def test_values_find_labels_above_them_and_between_blanks():
    fields = [field("/FT /Tx /T (a) /V (Robin)", 105, 697, 50), field("/FT /Tx /T (b) /V (Leeds)", 195, 697, 50)]
    assert page_texts(shown("Name: __________ Town: __________"), fields) == ["Name: Robin Town: Leeds"]
    assert page_texts(shown("Name", 105, 713) + shown("Town", 195, 713), fields) == ["Name Robin | Town Leeds"]


def test_a_value_with_no_label_has_its_field_s_name():
    assert page_texts("", [field("/FT /Tx /T (f1) /TU (Applicant) /V (Robin)")]) == ["Applicant: Robin"]


def test_text_that_is_typed_onto_a_page_is_read():
    typed = "/Subtype /FreeText /DA (/F 10 Tf) /Rect [200 697 300 709] /Contents (Robin)"
    assert page_texts(shown("Name:"), [typed]) == ["Name: Robin"]


@pytest.mark.parametrize("kind", ["/Subtype /Stamp", "/Subtype /Text", "/Subtype /Widget /FT /Sig /T (s) /V << >>"])
def test_a_stamp_a_comment_or_a_signature_gets_a_notice_unless_it_is_hidden(kind):
    annotation = f"{kind} /Rect [200 600 300 650]"
    assert page_texts(shown("Invoice"), [f"{annotation} /F 2"]) == ["Invoice"]
    write_page(shown("Invoice"), [annotation])
    assert read()[1] == ["not read: the stamps, signatures or comments on page 1"]


def test_an_xfa_form_gets_a_notice():
    catalog = "/NeedsRendering true /AcroForm << /Fields [] /XFA 8 0 R >>"
    write_page(shown("Please wait..."), catalog=catalog, others=[stream("<xdp/>")])
    assert "not read: its XFA form" in read()[1][0]


@pytest.mark.parametrize("code", ["0000", "0002", "000C", "E001", "FFFD"])
def test_a_glyph_with_no_character_leaves_a_mark_and_a_warning(code):
    write_page(shown("The o#ce is shut"), letters=f"<23> <{code}>")
    (paragraph,), (note,) = read()
    assert paragraph.text == "The o\ufffdce is shut"
    assert "missing or wrong on page 1," in note


def test_the_warning_names_only_the_pages_that_lost_letters():
    lines = ["The o\ue001ce is shut.", "\uf0b7 A bullet is no loss.", "The sta\ue002 are away."]
    write_pdf(Path("a.pdf"), [[PdfText(line, 70, 700)] for line in lines])
    assert "on pages 1, 3," in read()[1][0]


def test_radicals_and_ligatures_become_the_letters_that_people_type():
    page = [PdfText("\u2ec4\u2ed4\u2f00\u2f54\u2ed3\u2ecb\u2ef0", 70, 700), PdfText("o\ufb03ce ①", 70, 600)]
    assert by_page([page]) == [("西门一水长车龙", 1), ("office ①", 1)]


@pytest.mark.parametrize(
    "unseen",
    [
        shown("Secret", y=600, state="3 Tr"),
        shown("Secret", state="3 Tr"),
        shown("Secret", y=600, state="1 g"),
        shown("Secret", y=-600),
        shown("Secret", y=600) + "60 590 100 25 re f ",
        shown("Secret") + "q 1 g 60 690 100 25 re f Q ",
        f"/OC /L BDC {shown('Secret', y=600)} EMC ",
        PICTURE + shown("No", y=600, state="3 Tr"),
        "q 1 0 0 1 0 -100 cm /X Do Q ",
    ],
    ids=["unpainted", "behind", "white", "outside", "blacked out", "corrected", "layer", "background", "nested"],
)
def test_text_that_a_reader_does_not_see_is_left_out(unseen):
    group = stream(shown("Secret", state="1 g"), "/Subtype /Form /BBox [0 0 595 842]")
    assert page_texts(unseen + shown("Plain words"), catalog=LAYER_OFF, others=[group]) == ["Plain words"]


@pytest.mark.parametrize(
    "seen",
    [
        PICTURE + shown("Plain words", state="3 Tr"),
        shown("Plain words") + PICTURE,
        PICTURE + shown("Plain words", state="1 g"),
        "60 690 100 25 re f " + shown("Plain words", state="1 g"),
        shown("Plain words", state="1 g 1 Tr"),
        f"/OC /L BDC {shown('Plain words')} EMC",
    ],
    ids=["over a scan", "under a scan", "white on a picture", "white on black", "outlined", "layer"],
)
def test_text_that_a_reader_sees_or_that_was_recognized_in_a_scan_stays(seen):
    assert page_texts(seen) == ["Plain words"]


@pytest.mark.parametrize(
    "rows",
    [
        [["apples", "12"], ["pears", "7"], ["plums", "130"]],
        [["Item", "Debit", "Credit"], ["rent", "400", "0"], ["wages", "", "900"], ["", "15", "20"]],
    ],
    ids=["two columns", "empty cells"],
)
def test_a_table_keeps_its_rows_and_columns(rows):
    cells = [PdfText(cell, 70 + 90 * x, 700 - 12 * y) for y, row in enumerate(rows) for x, cell in enumerate(row)]
    assert by_page([[cell for cell in cells if cell.text]]) == [(" | ".join(row).strip(), 1) for row in rows]


def test_each_invoice_is_cited_with_its_own_page():
    write_pdf(Path("a.pdf"), [sheet(f"Invoice {page}", f"Total: {page}20") for page in (1, 2, 3)])
    found = [(each.source, each.text[:9], each.text[-3:]) for each in read_passages(Path("a.pdf"), "a", print)]
    assert found == [(f"a, page {page}", f"Invoice {page}", f"{page}20") for page in (1, 2, 3)]


def test_a_table_s_rows_know_its_header_on_later_pages_too():
    def row(y, name, price):
        return [PdfText(name, 70, y), PdfText(price, 300, y)]

    write_pdf(Path("a.pdf"), [row(700, "Item", "Price") + row(688, "Tea", "4"), row(700, "Jam", "7")])
    assert [paragraph.table_header for paragraph in read()[0]] == ["", "Item | Price", "Item | Price"]
