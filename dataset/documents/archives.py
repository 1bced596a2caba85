"""Read Word documents and EPUB books. Each is a ZIP archive, whose text becomes HTML or is HTML already."""

import io
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote
from xml.etree import ElementTree
from zipfile import ZipFile

from ..files.charsets import as_text_stream
from ..files.file_types import DAMAGED_ARCHIVE, DAMAGED_CONTENT, OFFICE_97_MAGIC
from .html_text import html_paragraphs
from .paragraph import Paragraph, UnreadableDocument

MAX_UNPACKED_BYTES = 50_000_000
TOO_LARGE = f"unpacks to more than the limit of {MAX_UNPACKED_BYTES // 10**6} MB. Split it, or save it as plain text"
ENCRYPTED_PARTS = "META-INF/encryption.xml"


def docx_paragraphs(file: BinaryIO, path: Path) -> list[Paragraph]:
    """Return a Word document's text, with its tables and then its footnotes."""
    import mammoth

    if file.read(len(OFFICE_97_MAGIC)) == OFFICE_97_MAGIC:
        raise UnreadableDocument(path, "has a password, or is in Word's old format. Save it as .docx, without one")
    with _open_archive(file, path, "Word document"):
        html = mammoth.convert_to_html(
            file,
            convert_image=lambda image: [],
            style_map="p[style-name='Title'] => h1:fresh",
            include_embedded_style_map=False,
        )
    return html_paragraphs(html.value)


def epub_paragraphs(file: BinaryIO, path: Path) -> list[Paragraph]:
    """Return a book's chapters in their reading order."""
    paragraphs = []
    with _open_archive(file, path, "EPUB book") as archive:
        chapters = _chapter_names(archive)
        if ENCRYPTED_PARTS in archive.namelist():  # A book that anyone may read can still have encrypted fonts.
            references = _xml(archive, ENCRYPTED_PARTS).iterfind(".//{*}CipherReference")
            if any(unquote(reference.attrib["URI"]) in chapters for reference in references):
                raise UnreadableDocument(path, "is locked by DRM. Use a copy without it")
        for name in chapters:
            with as_text_stream(io.BytesIO(_read(archive, name)), path / name, None) as stream:
                paragraphs += html_paragraphs(stream.read())
    return paragraphs


def _chapter_names(archive: ZipFile) -> list[str]:
    container = _xml(archive, "META-INF/container.xml")
    package_name = container.findall(".//{*}rootfile")[0].attrib["full-path"]
    package = _xml(archive, package_name)
    items = {item.attrib["id"]: item.attrib for item in package.iterfind("{*}manifest/{*}item")}
    in_order = (items[entry.attrib["idref"]] for entry in package.iterfind("{*}spine/{*}itemref"))
    links = dict.fromkeys(unquote(item["href"]) for item in in_order if "html" in item["media-type"])
    return [posixpath.normpath(posixpath.join(posixpath.dirname(package_name), link)) for link in links]


def _xml(archive: ZipFile, name: str) -> ElementTree.Element:
    return ElementTree.fromstring(_read(archive, name))


def _read(archive: ZipFile, name: str) -> bytes:
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size)  # Given a size, zipfile never unpacks more than that.


@contextmanager
def _open_archive(file: BinaryIO, path: Path, kind: str) -> Iterator[ZipFile]:
    """Open an archive that is within the limit. Only growth counts toward it, so pictures hardly do."""
    try:
        with ZipFile(file) as archive:
            growth = sum(max(0, member.file_size - member.compress_size) for member in archive.infolist())
            if growth > MAX_UNPACKED_BYTES:
                raise UnreadableDocument(path, TOO_LARGE)
            yield archive
    except (*DAMAGED_ARCHIVE, *DAMAGED_CONTENT) as error:
        raise UnreadableDocument(path, f"is damaged, or is no {kind} ({error}). Save or download it again") from None
