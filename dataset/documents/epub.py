"""Read an EPUB book, whose chapters are HTML."""

import io
import re
from functools import cache
from urllib.parse import unquote

from ..files.charsets import as_text_stream
from .archives import Archive, linked_name
from .html_text import html_paragraphs
from .paragraph import Paragraph, UnreadableDocument

ENCRYPTED_PARTS = "META-INF/encryption.xml"


def epub_paragraphs(archive: Archive) -> list[Paragraph]:
    """Return a book's chapters in their reading order."""
    package_name = archive.xml("META-INF/container.xml").findall(".//rootfile")[0].attrib["full-path"]
    package = archive.xml(package_name)
    items = {item.attrib["id"]: item.attrib for item in package.iterfind("manifest/item")}
    spine = [items[entry.attrib["idref"]] for entry in package.iterfind("spine/itemref")]
    chapters = dict.fromkeys(linked_name(package_name, item["href"]) for item in spine if "html" in item["media-type"])
    if ENCRYPTED_PARTS in archive:  # A book that anyone may read can still have encrypted fonts.
        references = archive.xml(ENCRYPTED_PARTS).iter("CipherReference")
        if any(unquote(reference.attrib["URI"]) in chapters for reference in references):
            raise UnreadableDocument(archive.reading.path, "is locked by DRM. Use a copy without it")
    style_sheet = cache(lambda name: archive.read(name).decode("utf-8-sig", "replace") if name in archive else "")
    paragraphs = []
    for name in chapters:
        with as_text_stream(io.BytesIO(archive.read(name)), archive.reading.path / name, None) as stream:
            html = stream.read()
        links = re.findall(r"""<link\s[^<>]*href=["']([^"'<>]+\.css)""", html)
        css = "".join(map(style_sheet, dict.fromkeys(linked_name(name, link) for link in links)))
        paragraphs += html_paragraphs(html, archive.reading, css)
    return paragraphs
