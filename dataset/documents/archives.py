"""Open the ZIP archive of XML parts that an Office document or an EPUB book is, within the limit on its size."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO
from urllib.parse import unquote
from xml.etree.ElementTree import Element, fromstring
from zipfile import ZipFile

from ..files.file_types import DAMAGED_ARCHIVE, DAMAGED_CONTENT, OFFICE_97_MAGIC, suffix
from .paragraph import Reading, UnreadableDocument


class Archive:
    def __init__(self, zip_file: ZipFile, reading: Reading) -> None:
        self._zip = zip_file
        self._members = {unquote(member.filename).lower(): member for member in zip_file.infolist()}
        self.reading = reading

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._members

    def read(self, name: str) -> bytes:
        member = self._members[name.lower()]
        self.reading.spend(member.file_size)
        with self._zip.open(member) as file:
            return file.read(member.file_size)  # Given a size, zipfile never unpacks more than that.

    def xml(self, name: str) -> Element:
        """Parse a part without its namespaces, which differ between editions."""
        root = fromstring(self.read(name))
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
            element.attrib = {_attribute_name(key): value for key, value in element.items()}
        return root

    def links(self, name: str) -> dict[str, str]:
        """Return the parts that an Office part links to, by each link's id and by its type, such as "styles"."""
        listing = posixpath.join(posixpath.dirname(name), "_rels", f"{posixpath.basename(name)}.rels")
        return {
            key: linked_name(name, link.attrib["Target"])
            for link in (self.xml(listing) if listing in self else ())
            for key in (link.attrib["Id"], posixpath.basename(link.attrib["Type"]))
        }


def _attribute_name(name: str) -> str:
    """Drop a name's namespace. That of links becomes "r:", since an element may have both an `id` and an `r:id`."""
    namespace, _, name = name.rpartition("}")
    return f"r:{name}" if namespace.endswith("relationships") else name


def linked_name(name: str, link: str) -> str:
    """Return the name of the part that a link in another part leads to."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), unquote(link))).lstrip("/")


@contextmanager
def open_archive(file: BinaryIO, reading: Reading) -> Iterator[Archive]:
    """Open an archive that is within the limit. Only growth counts toward it, so pictures hardly do."""
    path, kind = reading.path, suffix(reading.path)
    if file.read(len(OFFICE_97_MAGIC)) == OFFICE_97_MAGIC:
        raise UnreadableDocument(path, f"has a password, or is in Office's old format. Save it as {kind}, without one")
    try:
        with ZipFile(file) as zip_file:
            reading.check(sum(max(0, member.file_size - member.compress_size) for member in zip_file.infolist()))
            yield Archive(zip_file, reading)
    except UnreadableDocument:  # It is a ValueError too, but it already names its cause.
        raise
    except (*DAMAGED_ARCHIVE, *DAMAGED_CONTENT) as error:
        cause = f"is damaged, or is no {kind} file ({error}). Save or download it again"
        raise UnreadableDocument(path, cause) from None
