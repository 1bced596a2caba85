"""Read an email: who wrote to whom, its text, and any email that it forwards. Other attachments are only named."""

import codecs
import email
import email.policy
import io
from email.errors import MessageError
from email.message import EmailMessage
from typing import BinaryIO, cast

from ..files.charsets import as_text_stream, is_unicode
from ..files.file_types import DAMAGED_CONTENT
from .html_text import html_paragraphs
from .paragraph import Paragraph, Reading, UnreadableDocument
from .plain_text import text_paragraphs

FIELDS = ("From", "To", "Cc", "Date")


def mail_paragraphs(file: BinaryIO, reading: Reading) -> list[Paragraph]:
    """Return an email's text, with its subject as the heading."""
    data = file.read(reading.bytes_left + 1)
    reading.spend(len(data))
    # The decoder of quoted-printable drops text after a bare carriage return, and trips over a line's padding.
    lines = [line.rstrip() for line in data.removeprefix(codecs.BOM_UTF8).lstrip().splitlines()]
    try:
        message = email.message_from_bytes(b"\n".join(lines), policy=email.policy.default)
        if not any(field in message for field in (*FIELDS, "Subject", "Content-Type")):
            raise ValueError("it has no sender or subject")
        return _message(message, reading)
    except UnreadableDocument:
        raise
    except (*DAMAGED_CONTENT, MessageError, RecursionError) as error:
        raise UnreadableDocument(reading.path, f"is damaged, or is no email ({error}). Save it again") from None


def _message(message: EmailMessage, reading: Reading) -> list[Paragraph]:
    subject = Paragraph(_one_line(message.get("Subject", "")), is_heading=True)
    fields = Paragraph("\n".join(f"{field}: {_one_line(message[field])}" for field in FIELDS if message[field]))
    return [paragraph for paragraph in (subject, fields) if paragraph.text] + _part(message, reading)


def _part(part: EmailMessage, reading: Reading) -> list[Paragraph]:
    kind = part.get_content_type()
    children = cast(list[EmailMessage], part.get_payload()) if part.is_multipart() else []
    if kind == "multipart/alternative":  # The last is the richest, and a plain one may only say to look at that.
        texts = [child for child in children if child.get_content_type() != "text/calendar"]
        return next(filter(None, (_part(child, reading) for child in reversed(texts))), [])
    if children:
        read = _message if kind.startswith("message/") else _part
        return [paragraph for child in children for paragraph in read(child, reading)]
    if kind == "text/html" and not part.is_attachment():
        return html_paragraphs(_decode(part, reading), reading)
    if kind == "text/plain" and not part.is_attachment():  # Its lines are not numbered as the file's are.
        text = io.StringIO(_decode(part, reading), newline=None)
        return [paragraph._replace(line=None) for paragraph in text_paragraphs(text, ".txt")]
    is_logo = kind.startswith("image/") and "Content-ID" in part and not part.is_attachment()
    if not is_logo:
        reading.note(f"its attachment {_one_line(part.get_filename(kind))} is not read; save it as a file of its own")
    return []


def _decode(part: EmailMessage, reading: Reading) -> str:
    data = cast(bytes, part.get_payload(decode=True))
    charset = part.get_content_charset("ascii")
    try:
        text = data.decode("cp1252" if charset == "iso-8859-1" else charset)  # As browsers read it.
        text.encode()  # UTF-7 can hold half of a character.
        return text
    except (LookupError, UnicodeError):
        with as_text_stream(io.BytesIO(data), reading.path, None) as stream:
            if not is_unicode(stream.encoding):
                reading.note(f"some of its text does not name its true encoding, and is read as {stream.encoding}")
            return stream.read()


def _one_line(header: str) -> str:
    """Return a header on one line. The parser keeps bytes that were sent without an encoding as surrogates."""
    return " ".join(header.encode(errors="surrogateescape").decode(errors="replace").split())
