"""Read an email: who wrote to whom, its text, and the documents and emails that are attached to it."""

import codecs
import email
import email.policy
import io
from collections.abc import Callable
from dataclasses import dataclass
from email.errors import MessageError
from email.message import EmailMessage
from pathlib import Path
from typing import BinaryIO, cast

from ...base.errors import UserError
from ..files.charsets import as_text_stream, is_unicode
from ..files.file_types import DAMAGED_CONTENT, DOCUMENT_SUFFIXES, HTML_SUFFIXES, TABLE_SUFFIXES, TEXT_SUFFIXES, suffix
from .html_text import html_paragraphs
from .paragraph import Budget, Paragraph, UnreadableDocument
from .plain_text import text_paragraphs

MAX_DEPTH = 5  # Of emails that are attached to emails.
SUFFIXES = {"text/plain": ".txt", "text/html": ".html", "application/pdf": ".pdf"}  # For a part with none.
FIELDS = ("From", "To", "Cc", "Date")


@dataclass
class MailReader:
    read_attachment: Callable[[BinaryIO, Path, Callable[[str], None]], list[Paragraph]]
    note: Callable[[str], None]
    budget: Budget

    def paragraphs(self, file: BinaryIO, path: Path) -> list[Paragraph]:
        """The subject is a heading, and so is each attachment's name. Their pages and lines are not the email's."""
        data = file.read(self.budget.left + 1)
        self.budget.spend(len(data))
        try:
            message = _parse(data)
            if not any(field in message for field in (*FIELDS, "Subject", "Content-Type")):
                raise ValueError("it has no sender or subject")
            return [paragraph._replace(pages=(), line=None) for paragraph in self._message(message, 0)]
        except (*DAMAGED_CONTENT, MessageError, RecursionError) as error:
            raise UnreadableDocument(path, f"is damaged, or is no email ({error}). Save it again") from None

    def _message(self, message: EmailMessage, depth: int) -> list[Paragraph]:
        if depth > MAX_DEPTH:
            self.note(f"emails that are attached more than {MAX_DEPTH} deep are not read")
            return []
        subject = Paragraph(_one_line(message.get("Subject", "")), is_heading=True)
        fields = Paragraph("\n".join(f"{field}: {_one_line(message[field])}" for field in FIELDS if message[field]))
        return [paragraph for paragraph in (subject, fields) if paragraph.text] + self._part(message, depth)

    def _part(self, part: EmailMessage, depth: int) -> list[Paragraph]:
        kind = part.get_content_type()
        children = cast(list[EmailMessage], part.get_payload()) if part.is_multipart() else []
        if kind == "multipart/alternative":  # The last is the richest, and a plain one may only say to look at that.
            texts = [child for child in children if child.get_content_type() != "text/calendar"]
            return next(filter(None, (self._part(child, depth) for child in reversed(texts))), [])
        if kind.startswith("message/") and children:
            return [paragraph for child in children for paragraph in self._message(child, depth + 1)]
        if children:
            return [paragraph for child in children for paragraph in self._part(child, depth)]
        data = cast(bytes, part.get_payload(decode=True) or b"")
        name = _one_line(part.get_filename(""))
        path = Path(name if suffix(Path(name)) else (name or "part") + SUFFIXES.get(kind, ""))
        try:
            found = self._content(data, path, part.get_content_charset(), depth)
        except UserError as error:
            self.note(f"a part of it is not read: {str(error).removesuffix('.')}")
            return []
        if found is None and not (kind.startswith("image/") and "Content-ID" in part and not part.is_attachment()):
            self.note(f"its attachment {name or f'of the type {kind}'} is not read")
        return [Paragraph(name, is_heading=True), *found] if name and found else found or []

    def _content(self, data: bytes, path: Path, charset: str | None, depth: int) -> list[Paragraph] | None:
        """Return the paragraphs of a body or of an attachment, or None if it is no document."""
        if suffix(path) == ".eml":
            return self._message(_parse(data), depth + 1)
        if suffix(path) not in (*TEXT_SUFFIXES, *TABLE_SUFFIXES, *HTML_SUFFIXES):
            if suffix(path) not in DOCUMENT_SUFFIXES:
                return None
            return self.read_attachment(io.BytesIO(data), path, lambda remark: self.note(f"in {path}, {remark}"))
        try:
            text = data.decode("cp1252" if charset == "iso-8859-1" else charset or "ascii")  # As browsers read it.
            text.encode()  # UTF-7 can hold half of a character.
        except (LookupError, UnicodeError):
            with as_text_stream(io.BytesIO(data), path, None) as stream:
                text = stream.read()
                if not is_unicode(stream.encoding):
                    self.note(f"some of its text does not name its true encoding, and is read as {stream.encoding}")
        if suffix(path) in HTML_SUFFIXES:
            return html_paragraphs(text, self.budget)
        return list(text_paragraphs(io.StringIO(text, newline=None), suffix(path)))


def _parse(data: bytes) -> EmailMessage:
    # The decoder of quoted-printable drops text after a bare carriage return, and trips over a line's padding.
    lines = data.removeprefix(codecs.BOM_UTF8).lstrip().splitlines()
    return email.message_from_bytes(b"\n".join(line.rstrip() for line in lines), policy=email.policy.default)


def _one_line(header: str) -> str:
    """Return a header on one line. The parser keeps bytes that were sent without an encoding as surrogates."""
    return " ".join(header.encode(errors="surrogateescape").decode(errors="replace").split())
