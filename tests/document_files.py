"""Write the smallest PDF, DOCX, HTML and Markdown files that real readers open."""

import html
import textwrap
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

LINE_CHARS = 85
PAGE_TOP = 780
PAGE_BOTTOM = 70
WORD_NAMESPACE = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
PACKAGE_NAMESPACE = "http://schemas.openxmlformats.org/package/2006"


class PdfText(NamedTuple):
    text: str
    x: float
    y: float
    size: float = 10


def write_pdf(path: Path, pages: Sequence[Sequence[PdfText]]) -> None:
    """Write lines of Helvetica. Letters that it lacks are drawn wrongly, but are copied rightly, up to 128 of them."""
    others = sorted({char for page in pages for line in page for char in line.text if not char.isascii()})[:128]
    codes = {ord(char): 128 + index for index, char in enumerate(others)}
    letters = {code: chr(code) for code in range(32, 127)} | dict(enumerate(others, start=128))
    pairs = " ".join(f"<{code:02x}> <{char.encode('utf-16-be').hex()}>" for code, char in letters.items())
    page_ids = " ".join(f"{5 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Count {len(pages)} /Kids [{page_ids}] /MediaBox [0 0 595 842] >>".encode(),
        b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding /ToUnicode 4 0 R >>",
        _pdf_stream(f"begincmap {len(letters)} beginbfchar {pairs} endbfchar endcmap"),
    ]
    for page in pages:
        resources = "/Resources << /Font << /F 3 0 R >> >>"
        objects.append(f"<< /Type /Page /Parent 2 0 R {resources} /Contents {len(objects) + 2} 0 R >>".encode())
        drawn = (
            f"BT /F {size} Tf {x} {y} Td <{text.translate(codes).encode('latin-1', 'replace').hex()}> Tj ET"
            for text, x, y, size in page
        )
        objects.append(_pdf_stream("\n".join(drawn)))
    data = bytearray(b"%PDF-1.4\n")
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, start=1):
        table += f"{len(data):010} 00000 n \n"
        data += b"%d 0 obj\n%b\nendobj\n" % (number, content)
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(data)}\n%%EOF\n"
    path.write_bytes(data + (table + trailer).encode())


def _pdf_stream(content: str) -> bytes:
    packed = zlib.compress(content.encode())
    return b"<< /Length %d /Filter /FlateDecode >>\nstream\n%b\nendstream" % (len(packed), packed)


def _save_pdf(path: Path, title: str, paragraphs: Sequence[str]) -> None:
    pages = [[PdfText(title, 70, PAGE_TOP, 16)]]
    y = PAGE_TOP - 30
    for paragraph in paragraphs:
        for line in textwrap.wrap(paragraph, LINE_CHARS):
            if y < PAGE_BOTTOM:
                pages.append([])
                y = PAGE_TOP
            pages[-1].append(PdfText(line, 70, y))
            y -= 14
        y -= 8
    write_pdf(path, [[*page, PdfText(str(number), 295, 35)] for number, page in enumerate(pages, start=1)])


def _save_docx(path: Path, title: str, paragraphs: Sequence[str]) -> None:
    def paragraph(text: str, style: str = "") -> str:
        return f"<w:p>{style}<w:r><w:t>{html.escape(text)}</w:t></w:r></w:p>"

    body = paragraph(title, '<w:pPr><w:pStyle w:val="Heading1"/></w:pPr>') + "".join(map(paragraph, paragraphs))
    main_type = "application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"
    relation = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"
    parts = {
        "[Content_Types].xml": f'<Types xmlns="{PACKAGE_NAMESPACE}/content-types">'
        '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
        f'<Override PartName="/word/document.xml" ContentType="{main_type}"/></Types>',
        "_rels/.rels": f'<Relationships xmlns="{PACKAGE_NAMESPACE}/relationships">'
        f'<Relationship Id="r1" Type="{relation}" Target="word/document.xml"/></Relationships>',
        "word/document.xml": f'<w:document xmlns:w="{WORD_NAMESPACE}"><w:body>{body}</w:body></w:document>',
    }
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def _save_html(path: Path, title: str, paragraphs: Sequence[str]) -> None:
    head = '<!doctype html><meta charset="utf-8"><script>let menu = "<p>";</script><nav><a href="/">Home</a></nav>'
    body = "".join(f"<p>{html.escape(paragraph)}</p>\n" for paragraph in paragraphs)
    path.write_text(f"{head}<h1>{html.escape(title)}</h1>\n{body}", encoding="utf-8")


def _save_markdown(path: Path, title: str, paragraphs: Sequence[str]) -> None:
    path.write_text("\n\n".join([f"# {title}", *paragraphs]) + "\n", encoding="utf-8")


WRITERS: dict[str, Callable[[Path, str, Sequence[str]], None]] = {
    ".pdf": _save_pdf,
    ".docx": _save_docx,
    ".html": _save_html,
    ".md": _save_markdown,
}


def save_article(path: Path, title: str, paragraphs: Sequence[str]) -> None:
    """Save an article in the format that the path's extension names."""
    WRITERS[path.suffix](path, title, paragraphs)
