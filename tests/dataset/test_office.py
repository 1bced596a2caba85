"""Word, PowerPoint, HTML, Markdown and email give the text that a reader sees, and name what they cannot read."""

import io
from email.message import EmailMessage
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from kindling.base.errors import UserError
from kindling.dataset.documents import read_document
from kindling.dataset.documents.html_text import html_paragraphs
from kindling.dataset.documents.paragraph import Reading
from kindling.dataset.documents.search.passages import MAX_PASSAGE_BYTES, read_passages
from support import records

HIDDEN = "<vanish/>"
RAISED = '<vertAlign val="superscript"/>'


def office(name, main, **parts):
    """Write an Office file in which each part links to all the others. A part's name is also its id and its type."""

    def links(names):
        return "<R>" + "".join(f'<L Id="{n}" Type="x/{n}" Target="/x/{n}.xml"/>' for n in names) + "</R>"

    parts["officeDocument"] = main
    with ZipFile(name, "w", ZIP_DEFLATED) as archive:
        archive.writestr("_rels/.rels", links(["officeDocument"]))
        for part, xml in parts.items():
            archive.writestr(f"x/{part}.xml", xml.replace(">", ' xmlns="urn:w" xmlns:r="urn:x/relationships">', 1))
            archive.writestr(f"x/_rels/{part}.xml.rels", links(parts))
    return Path(name)


def docx(body, **parts):
    return office("a.docx", f"<document><body>{body}</body></document>", **{k: f"<x>{v}</x>" for k, v in parts.items()})


def pptx(*slides, **parts):
    """A slide that is not whole is the content of its tree of shapes. The archive holds the slides backward."""
    order = "".join(f'<sldId id="9" r:id="s{n}"/>' for n in range(len(slides)))
    named = {f"s{n}": xml if xml.startswith("<sld") else sheet(xml) for n, xml in reversed(list(enumerate(slides)))}
    return office("a.pptx", f"<presentation><sldIdLst>{order}</sldIdLst></presentation>", **named, **parts)


def sheet(shapes, attributes=""):
    return f"<sld {attributes}><cSld><spTree>{shapes}</spTree></cSld></sld>"


def shape(content, role="", attributes=""):
    placeholder = f'<ph type="{role}"/>' if role else ""
    body = content if content.startswith("<p>") else p(content)
    return f"<sp><nvSpPr><cNvPr {attributes}/><nvPr>{placeholder}</nvPr></nvSpPr><txBody>{body}</txBody></sp>"


def r(text, properties=""):
    return f"<r><rPr>{properties}</rPr><t>{text}</t></r>"


def p(*runs, properties=""):
    return f"<p><pPr>{properties}</pPr>{''.join(run if run.startswith('<') else r(run) for run in runs)}</p>"


def item(text, number=1, depth=0):
    return p(text, properties=f'<numPr><ilvl val="{depth}"/><numId val="{number}"/></numPr>')


def tc(text, properties=""):
    return f"<tc><tcPr>{properties}</tcPr>{p(text)}</tc>"


def field(kind, content=""):
    return f'<r><fldChar fldCharType="{kind}">{content}</fldChar></r>'


def written(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def read(path):
    """Return a document's paragraphs as text, and the warnings about it."""
    notes = []
    return [each.text for each in read_document(io.BytesIO(path.read_bytes()), path, None, notes.append)], notes


def texts(path):
    found, notes = read(path)
    assert notes == []
    return found


def passages(path):
    return list(read_passages(path, path.name, print))


def shown(html):
    return [paragraph.text for paragraph in html_paragraphs(html, Reading(Path("a.html")))]


def mail(body="Hello.", subject="Café", **attachments):
    message = EmailMessage()
    message["Subject"], message["From"] = subject, "Zoë <z@example.org>"
    message.set_content(body, cte="base64")
    for name, data in attachments.items():
        message.add_attachment(data, "application", "octet-stream", filename=name.replace("_", "."))
    return message


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("10<sup>3</sup> H<sub>2</sub>O x<sup>n+1</sup> 10<sup>-</sup><sup>6</sup>", "10^3 H_2O x^(n+1) 10^-6"),
        ("1<sup>st</sup> Acme<sup>®</sup> 25<sup><a href='#n'>1</a></sup> a<sup>[2]</sup>", "1st Acme® 25[1] a[2]"),
        ("<style>.e{vertical-align:super}</style>2<span class=e>8</span>5", "2^8 5"),
        ("<math><mn>1</mn><mfrac> <mn>1</mn> <mn>2</mn> </mfrac></math>", "1 1/2"),
        ("<math><msup><mfrac><mi>a</mi><mi>b</mi></mfrac><mn>2</mn></msup><annotation>tex</annotation>", "(a/b)^2"),
        ("<span class=mathml style='display:none'><math><msqrt><mi>x</mi><mo>+</mo><mn>1</mn></msqrt>", "√(x+1)"),
    ],
)
def test_scripts_and_formulas_in_html_keep_their_meaning(html, expected):
    assert shown(html) == [expected]


def test_scripts_and_equations_in_word_keep_their_meaning():
    styles = f'<style styleId="Up"><rPr>{RAISED}</rPr></style>'
    fraction = f"<f><num>{r('a+b')}</num><den><rad><deg/><e>{r('2')}</e></rad></den></f>"
    body = p("10", r("-", RAISED), r("3", '<rStyle val="Up"/>'), " on the 2", r("nd", RAISED))
    body += p(f"<oMath>{fraction}</oMath>")
    assert texts(docx(body, styles=styles)) == ["10^-3 on the 2nd", "(a+b)/(√2)"]


def test_an_equation_that_cannot_be_written_whole_is_marked_and_named():
    total = f"<nary><sub>{r('n=1')}</sub><e>{r('n')}</e></nary>"
    found, (note,) = read(docx(p("So ", f"<oMath>{r('x=2')}{total}</oMath>")))
    assert (found, "equations are not read" in note) == (["So [equation]"], True)


def test_hidden_struck_and_deleted_text_in_word_is_left_out():
    styles = f'<style styleId="A"><rPr>{HIDDEN}</rPr></style><style styleId="B"><basedOn val="A"/></style>'
    styles += '<style styleId="Loop"><basedOn val="Loop"/></style>'
    unseen = [r("x", each) for each in (HIDDEN, "<strike/>", "<dstrike/>", '<rStyle val="B"/>')]
    body = p("a", *unseen, f"<del>{r('x')}</del><moveFrom>{r('x')}</moveFrom><ins>{r('b')}</ins>")
    body += p("x", r("c", '<vanish val="0"/>'), properties='<pStyle val="B"/>')
    body += p(r("d", f'<rStyle val="Loop"/><rPrChange><rPr>{HIDDEN}</rPr></rPrChange>'))
    assert texts(docx(body, styles=styles)) == ["ab", "c", "d"]


def test_hidden_and_struck_text_in_html_is_left_out_as_the_cascade_decides():
    css = """/* a */ p.on {display: block} .tab, a::after {display: none} .old {text-decoration: line-through}
        @media print {.web {display: none}} .wide {display: none} @media (min-width: 9px) {.wide {display: block}}"""
    body = "<p class=tab>x<p class='tab on'>a<del>x</del><s>x</s><b class=old>x</b><p class=web>b<p class=wide>c"
    assert shown(f"<style>{css}</style>{body}<p class=tab style='display:block'>d") == ["a", "b", "c", "d"]


def test_an_important_rule_beats_a_style_attribute():
    assert shown("<style>p {display: none !important}</style><p style='display:block'>x</p>a") == ["a"]


def test_a_panel_that_a_click_opens_is_read():
    assert shown("<style>div {display: none}</style><button>Why?</button><div class=faq-answer>a</div><div>x") == [
        "Why?",
        "a",
    ]


def test_markdown_is_searched_without_what_it_does_not_show():
    text = "Pay ~~200~~300 `~~a~~`.\n<!-- x\n\nx -->\n1. b\n2. c\n```\n<!-- d -->\n```\n# E\nf\n"
    found = [(passage.text, passage.line) for passage in passages(written("a.md", text))]
    assert found == [("Pay 300 `~~a~~`.\n1. b\n2. c\n```\n<!-- d -->\n```", 1), ("f", 11)]


def test_word_paragraphs_have_the_numbers_that_word_gives_them():
    forms = [("upperRoman", "%1."), ("decimal", "%1.%2"), ("lowerLetter", "(%3)"), ("bullet", "o")]
    levels = "".join(
        f'<lvl ilvl="{depth}"><start val="1"/><numFmt val="{form}"/><lvlText val="{text}"/></lvl>'
        for depth, (form, text) in enumerate(forms)
    )
    numbering = f'<abstractNum abstractNumId="0">{levels}</abstractNum><num numId="1"><abstractNumId val="0"/></num>'
    numbering += (
        '<num numId="2"><abstractNumId val="0"/><lvlOverride ilvl="0"><startOverride val="9"/></lvlOverride></num>'
    )
    styles = '<style styleId="H"><name val="heading 1"/><pPr><numPr><numId val="1"/></numPr></pPr></style>'
    heading = p("h", properties='<pStyle val="H"/>')
    body = heading + item("a", 1, 1) + item("b", 1, 2) + item(r("x", "<strike/>"), 1, 2) + item("c", 1, 2)
    body += heading + item("d", 1, 1) + item("e", 1, 3) + item("f", 2) + item("g", 2) + item("i", 0)
    path = docx(body, numbering=numbering, styles=styles)
    assert texts(path) == ["I. h", "I.1 a", "(a) b", "(c) c", "II. h", "II.1 d", "- e", "IX. f", "X. g", "i"]
    assert [passage.heading for passage in passages(path)] == ["I. h", "II. h"]


def test_html_items_have_the_numbers_that_a_browser_gives_them():
    html = "<ol start=3><li>a<ol type=i><li value=4>b<li><p>c</ol><li hidden>x<li>d</ol><ol reversed><li>e<li>f</ol>"
    html += "<ol start=27 style='list-style-type: upper-alpha'><li>g"
    assert shown(html) == ["3. a", "iv. b", "v. c", "4. d", "2. e", "1. f", "AA. g"]


def test_clauses_that_are_styled_as_headings_are_all_kept():
    clauses = [f"Clause {number} says what the tenant has to do about the garden." for number in range(9)]
    found = passages(written("a.html", "".join(f"<h2>{clause}</h2>" for clause in clauses)))
    assert all(any(clause in passage.with_heading for passage in found) for clause in clauses)


def long_table(extension, rows):
    if extension == ".md":
        return written("a.md", "\n".join(map(" | ".join, [rows[0], ["-", "-"], *rows[1:]])))
    if extension == ".html":
        return written("a.html", "<table>" + "".join(f"<tr><td>{a}<td>{b}" for a, b in rows))
    cell = tc if extension == ".docx" else lambda text: f"<tc><txBody>{p(text)}</txBody></tc>"
    table = "<tbl>" + "".join(f"<tr>{cell(a)}{cell(b)}</tr>" for a, b in rows) + "</tbl>"
    return docx(table) if extension == ".docx" else pptx(table)


@pytest.mark.parametrize("extension", [".docx", ".html", ".md", ".pptx"])
def test_each_passage_of_a_table_has_its_header_and_training_text_has_it_once(extension):
    rows = [["Item", "2024"], *([f"thing {number}", str(number)] for number in range(300)), ["long", "word " * 500]]
    path = long_table(extension, rows)
    found = [passage.text for passage in passages(path)]
    assert len(found) > 5
    assert all(text.startswith("Item | 2024\n") and text.count("Item") == 1 for text in found)
    assert max(len(text.encode()) for text in found) <= MAX_PASSAGE_BYTES
    assert str(records(path, "pretrain")).count("Item") == 1


def test_a_first_row_of_amounts_is_no_header():
    found = passages(long_table(".docx", [[f"thing {number}", str(number)] for number in range(300)]))
    assert sum("thing 0 " in passage.text for passage in found) == 1


def test_merged_cells_in_word_are_repeated_and_no_column_shifts():
    rows = [
        tc("a", '<gridSpan val="2"/>') + tc("b", '<vMerge val="restart"/>'),
        '<trPr><gridBefore val="1"/></trPr>' + tc("c") + tc("", "<vMerge/>"),
        "<trPr><del/></trPr>" + tc("x"),
        f"<sdt><sdtContent>{tc('d')}</sdtContent></sdt>" + tc(r("x", HIDDEN)) + tc("e"),
    ]
    table = "<tbl>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</tbl>"
    assert texts(docx(table)) == ["a | a | b", "| c | b", "d | | e"]


def test_merged_cells_in_html_are_repeated_and_no_column_shifts():
    html = "<table><tr><th colspan=3>T<tr><th rowspan=2>a<th colspan=2>b<tr><th>c<th>d"
    html += "<tr><td style='text-decoration:line-through'>x<td colspan=99999999>e"
    html += "<tr><td>f<td><table><tr><td>g<td>h</table><td><p>i<p>j<p>k"
    assert shown(html) == ["T", "a | b | b", "a | c | d", "| e | e", "f | g, h; | i j k"]
    assert html_paragraphs(html, Reading(Path("a.html")))[-1].table_header == "T\na | b | b\na | c | d"


def test_a_table_inside_a_layout_table_keeps_its_rows():
    assert shown("<table><tr><td><table><tr><th>a<th>b<tr><td>1<td>2</table></table>") == ["a | b", "1 | 2"]


@pytest.mark.parametrize("text", ["a" * 200, ""], ids=["long", "empty"])
def test_spans_cannot_grow_a_page_past_the_limit(text):
    html = f"<table><tr><td rowspan=0 colspan=900>{text}<td>b" + "<tr><td>c" * 2000
    with pytest.raises(UserError, match="limit of 50 MB"):
        read(written("a.html", html))


def test_a_page_that_nests_without_end_is_refused():
    assert texts(written("a.html", "<div></div>" * 6000 + "a")) == ["a"]
    with pytest.raises(UserError, match="more than 5,000 deep"):
        read(written("a.html", "<div>" * 100_000 + "a"))


def test_a_style_sheet_that_would_take_too_long_is_named_and_passed_over():
    css = "".join(f".c{number} {{display: none}}" for number in range(20_000))
    found, (note,) = read(written("a.html", f"<style>{css}</style>" + "<p>a" * 5000 + "<p style='display:none'>x"))
    assert (set(found), "too large to follow" in note) == ({"a"}, True)


def test_an_embedded_page_is_named_unless_it_is_hidden():
    assert texts(written("a.html", "a<iframe hidden src=b.html></iframe>")) == ["a"]
    found, (note,) = read(written("a.html", "a<iframe src=b.html>x</iframe>"))
    assert (found, "embedded in it are not read" in note) == (["a"], True)


def test_forms_give_what_is_filled_in():
    html = "Name<input value=Ann><input type=hidden value=x><input type=checkbox checked>Tea<input type=radio>Milk"
    assert shown(html + "<select><option>x<option selected>Red</select>") == ["Name Ann ☒ Tea ☐ Milk Red"]
    box = field("begin", "<ffData><checkBox><default val='0'/><checked/></checkBox></ffData>") + field("end")
    control = f"<sdt><sdtPr><alias val='x'/></sdtPr><sdtContent>{r('Ann')}</sdtContent></sdt>"
    code = "<r><instrText>DATE</instrText></r>"
    result = field("begin") + code + field("separate") + r("May") + field("end")
    body = p(box, " ", control, " ", result)
    assert texts(docx(body)) == ["☒ Ann May"]


def test_symbols_are_read_as_they_are_drawn_or_are_reported():
    symbols = '<r><sym font="Wingdings" char="F0FC"/><t>A</t><noBreakHyphen/><t>4</t><sym font="Odd" char="41"/></r>'
    found, (note,) = read(docx(p("5 ", r("m", '<rFonts ascii="Symbol"/>'), "g ", symbols)))
    assert (found, "symbols" in note) == (["5 μg ✓A-4\ufffd"], True)


def test_text_boxes_notes_headers_and_footers_are_read_once():
    box = f"<txbxContent>{p('Box')}</txbxContent>"
    both = f"<r><AlternateContent><Choice>{box}</Choice><Fallback>{box}</Fallback></AlternateContent></r>"
    section = '<sectPr><headerReference r:id="h"/><headerReference type="first" r:id="unused"/>'
    section += '<footerReference r:id="f"/></sectPr>'
    path = docx(
        p("One ", both, "line", '<r><endnoteReference id="2"/></r>', properties=section) + p("Two") + section,
        endnotes=f'<endnote id="2">{p("Note")}</endnote>',
        h=p("Acme"),
        unused=p("x"),
        f=p("Page ", f'<fldSimple instr="PAGE">{r("1")}</fldSimple>') + p("Form 7"),
    )
    assert texts(path) == ["Acme", "One line[i]", "Box", "[i] Note", "Two", "Form 7"]


def test_what_is_embedded_is_read_or_named():
    found, notes = read(docx(p("a", '<r><chart/><chart/><relIds r:dm="d"/></r>') + "<altChunk/>", d=p("Step")))
    assert (found, notes) == (["a", "Step"], ["its charts are not read", "its embedded documents are not read"])
    with pytest.raises(UserError, match="no text in it; its embedded documents are not read"):
        read(docx("<altChunk/>"))


def test_slides_come_in_order_under_their_titles_and_are_cited_by_number():
    footer = shape("Acme", "ftr")
    first = "<grpSp>" + shape("a") + shape("x", attributes='hidden="1"') + "</grpSp>" + shape("Plan", "title") + footer
    number = shape(p('<fld type="slidenum"><t>3</t></fld>'), "sldNum")
    path = pptx(first, sheet(shape("x"), 'show="0"'), shape("b") + footer + number)
    found = [(passage.source, passage.heading, passage.text) for passage in passages(path)]
    assert found == [("a.pptx, slide 1", "Plan", "a\nAcme"), ("a.pptx, slide 3", "", "b")]


def test_a_slide_has_its_numbers_scripts_merged_cells_and_notes():
    numbered = '<buAutoNum type="alphaLcParenR" startAt="2"/>'
    runs = '<r><rPr baseline="30000"/><t>3</t></r><r><rPr strike="sngStrike"/><t>x</t></r>'
    cells = f'<tc gridSpan="2"><txBody>{p("m")}</txBody></tc><tc hMerge="1"/><tc><txBody>{p("n")}</txBody></tc>'
    slide = shape(p("10", runs, properties=numbered) + p("y", properties=numbered)) + f"<tbl><tr>{cells}</tr></tbl>"
    path = pptx(slide, notesSlide=sheet(shape("Say", "body")), slideLayout=sheet(shape("x", "title") + shape("Draft")))
    assert texts(path) == ["b) 10^3", "c) y", "m | m | n", "Draft", "Say"]


def test_a_slide_has_the_numbers_that_its_layout_or_master_gives_it():
    def body(index, content):
        return f'<sp><nvSpPr><nvPr><ph idx="{index}"/></nvPr></nvSpPr><txBody>{content}</txBody></sp>'

    layout = sheet(body(1, '<lstStyle><lvl1pPr><buAutoNum type="arabicPeriod"/></lvl1pPr></lstStyle>'))
    master = '<m><txStyles><bodyStyle><lvl1pPr><buChar/></lvl1pPr><lvl2pPr><buAutoNum type="alphaLcParenR"/>'
    master += "</lvl2pPr></bodyStyle></txStyles></m>"
    items = p("a") + f'<p><pPr lvl="1"/>{r("b")}</p>' + p("c") + p("d", properties="<buNone/>")
    path = pptx(body(1, items) + body(2, p("e")), slideLayout=layout, slideMaster=master)
    assert texts(path) == ["1. a", "a) b", "2. c", "d", "e"]


def test_a_part_that_is_used_again_and_again_counts_each_time():
    order = '<sldId r:id="s"/>' * 60
    path = office("a.pptx", f"<presentation><sldIdLst>{order}</sldIdLst></presentation>", s=sheet(" " * 10**6))
    with pytest.raises(UserError, match="limit of 50 MB"):
        read(path)


def test_an_email_gives_its_headers_and_one_of_its_bodies():
    message = mail("It costs 120 €.")
    assert texts(written("a.eml", bytes(message))) == ["Café", "From: Zoë <z@example.org>", "It costs 120 €."]
    message.add_alternative("<p>It costs <s>120</s> 90 €.", subtype="html")
    assert texts(written("a.eml", bytes(message)))[2:] == ["It costs 90 €."]


def test_an_email_is_read_despite_a_wrong_charset_and_a_file_that_is_none_is_refused():
    raw = "Subject: Grüße\nContent-Type: text/plain; charset=nonsense\n\nSchöne Grüße"
    assert texts(written("a.eml", raw)) == ["Grüße", "Schöne Grüße"]
    with pytest.raises(UserError, match="is no email"):
        read(written("a.eml", b"\x00\x01 nothing"))


@pytest.mark.parametrize("ending", ["\r\n", "\r", "  \n"])
def test_an_email_is_whole_however_its_lines_end(ending):
    lines = ["Subject: A", "Content-Transfer-Encoding: quoted-printable", "", "one=20=", "two"]
    assert texts(written("a.eml", ending.join(lines))) == ["A", "one two"]


def test_a_forwarded_email_is_read_and_other_attachments_are_named():
    message = mail(b_pdf=b"%PDF-")
    message.add_attachment(mail("Pay in May.", subject="Terms"))
    path = written("a.eml", bytes(message))
    (note,) = read(path)[1]
    assert "b.pdf is not read" in note
    assert (passages(path)[-1].source, passages(path)[-1].text[-11:]) == ('a.eml, under "Terms"', "Pay in May.")
