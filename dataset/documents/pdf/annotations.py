"""Read what is filled in or typed onto a PDF page, which is stored apart from the page's own text."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, cast, create_string_buffer
from typing import Any

import pypdfium2.raw as pdfium
from pypdfium2 import PdfDocument, PdfPage

from .lines import Line

CHECKED, UNCHECKED = "[x]", "[ ]"
NOT_SHOWN = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
UNREAD = (pdfium.FPDF_ANNOT_STAMP, pdfium.FPDF_ANNOT_WATERMARK, pdfium.FPDF_ANNOT_TEXT)  # The last is a comment.
MAX_LABEL_DISTANCE = 60  # In points.


@contextmanager
def form_of(document: PdfDocument) -> Iterator[Any]:
    """Yield PDFium's handle on the fields. `init_forms` would skip those of a page copied out of a form."""
    settings = pdfium.FPDF_FORMFILLINFO(version=2)
    form = pdfium.FPDFDOC_InitFormFillEnvironment(document, settings)
    try:
        yield form
    finally:
        pdfium.FPDFDOC_ExitFormFillEnvironment(form)


def with_entries(pieces: list[Line], names: dict[Line, str]) -> list[Line]:
    """Return a page's pieces with each entry beside its label. One that has no label follows, with its field's name."""
    result = list(pieces)
    for entry in sorted(names, key=lambda entry: (-entry.baseline // 5, entry.left)):
        distances = [_distance(entry, piece) for piece in pieces]
        if min(distances, default=MAX_LABEL_DISTANCE) >= MAX_LABEL_DISTANCE:
            result.append(entry._replace(text=f"{names[entry]}: {entry.text}" if names[entry] else entry.text))
            continue
        index = distances.index(min(distances))
        label = result[index]
        is_before = entry.right < label.left + label.size
        text = f"{entry.text} {label.text}" if is_before else f"{label.text.rstrip('_ ')} {entry.text}"
        result[index] = label._replace(text=text.strip(), is_row=True)
    return result


def _distance(entry: Line, label: Line) -> float:
    """Return how far a label is from where one is expected: to the left or above, or on either side of a check box."""
    rise = label.baseline - entry.baseline
    if abs(rise) > 0.8 * label.size:
        return (1.5 * rise if rise > 0 else -2.5 * rise) + abs(label.left - entry.left)
    gap = max(0, entry.left - label.right, label.left - entry.right)
    is_expected = label.left < entry.left or entry.text in (CHECKED, UNCHECKED)
    return gap / 10 + abs(rise) / 4 + (0 if is_expected else MAX_LABEL_DISTANCE / 2)


def read_annotations(page: PdfPage, number: int, form: Any) -> tuple[dict[Line, str], bool]:
    """Return each entry with its field's name, and whether the page also shows a stamp, a comment or a signature."""
    names, has_unread = {}, False
    pdfium.FORM_OnAfterLoadPage(page, form)
    for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.FPDFPage_GetAnnot(page, index)
        pdfium.FPDFAnnot_GetRect(annotation, box := pdfium.FS_RECTF())
        is_shown = box.left != box.right and not pdfium.FPDFAnnot_GetFlags(annotation) & NOT_SHOWN
        if is_shown and _is_unread(form, annotation):
            has_unread = True
        elif is_shown and (text := _value(form, annotation)):
            name = _string(pdfium.FPDFAnnot_GetFormFieldAlternateName, form, annotation)
            name = name or _string(pdfium.FPDFAnnot_GetFormFieldName, form, annotation)
            baseline = max(box.top - 14, min(box.top, box.bottom) + 2)  # About that of its first line.
            names[Line(text, number, box.left, box.right, baseline, size=10, is_row=True)] = name
        pdfium.FPDFPage_CloseAnnot(annotation)
    pdfium.FORM_OnBeforeClosePage(page, form)
    return names, has_unread


def _is_unread(form: Any, annotation: Any) -> bool:
    if pdfium.FPDFAnnot_GetFormFieldType(form, annotation) == pdfium.FPDF_FORMFIELD_SIGNATURE:
        return bool(pdfium.FPDFAnnot_HasKey(annotation, b"V"))
    return pdfium.FPDFAnnot_GetSubtype(annotation) in UNREAD


def _value(form: Any, annotation: Any) -> str:
    if pdfium.FPDFAnnot_GetSubtype(annotation) == pdfium.FPDF_ANNOT_FREETEXT:
        return _string(pdfium.FPDFAnnot_GetStringValue, annotation, b"Contents")
    kind = pdfium.FPDFAnnot_GetFormFieldType(form, annotation)
    if kind in (pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON):
        states = {_string(pdfium.FPDFAnnot_GetStringValue, annotation, key) for key in (b"AS", b"V")}
        return CHECKED if states - {"", "Off"} else UNCHECKED
    if pdfium.FPDFAnnot_GetFormFieldFlags(form, annotation) & pdfium.FPDF_FORMFLAG_TEXT_PASSWORD:
        return ""
    # A choice may store a code, and show a label.
    options = range(pdfium.FPDFAnnot_GetOptionCount(form, annotation))
    chosen = [option for option in options if pdfium.FPDFAnnot_IsOptionSelected(form, annotation, option)]
    labels = ", ".join(_string(pdfium.FPDFAnnot_GetOptionLabel, form, annotation, option) for option in chosen)
    return labels or _string(pdfium.FPDFAnnot_GetFormFieldValue, form, annotation)


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    """Call one of PDFium's getters twice, for the length and then for the text, and return that as one line."""
    buffer = create_string_buffer(getter(*arguments, None, 0))
    getter(*arguments, cast(buffer, POINTER(pdfium.FPDF_WCHAR)), len(buffer))
    return " ".join(buffer.raw[:-2].decode("utf-16-le", "replace").split())
