"""Leave out the text of a PDF page that a reader does not see."""

from collections.abc import Iterator
from ctypes import c_float, c_int, c_uint, c_ulong
from typing import Any

import numpy as np
import pypdfium2.raw as pdfium
from pypdfium2 import PdfMatrix, PdfPage

Box = tuple[float, float, float, float]  # Its left, bottom, right and top.
Drawn = tuple[Any, PdfMatrix | None]  # One of PDFium's objects, and what places it on the page if it is nested.
UNPAINTED = (pdfium.FPDF_TEXTRENDERMODE_INVISIBLE, pdfium.FPDF_TEXTRENDERMODE_CLIP)
PALE = 240  # Out of 255.
MIN_COVER_WIDTH, MIN_COVER_HEIGHT = 15, 5  # In points. A smaller shape is a rule or a dot.
PIXELS = 400  # Along the page's longer side.


def hide_unseen_text(page: PdfPage) -> None:
    """Deactivate the text that leaves no mark on the page, unless it is the recognized text of a scanned picture."""
    covers: list[Box] = []
    plain, unpainted, doubtful, pictures = [], [], [], []
    red, green, blue, alpha, fill = c_uint(), c_uint(), c_uint(), c_uint(), c_int()
    for kind, each in _topmost_first(page.raw, None):
        item = each[0]
        if kind == pdfium.FPDF_PAGEOBJ_TEXT:
            pdfium.FPDFPageObj_GetFillColor(item, red, green, blue, alpha)
            if not alpha.value or pdfium.FPDFTextObj_GetTextRenderMode(item) in UNPAINTED:
                unpainted.append(each)
            elif green.value > PALE or _is_in_layer(item) or (covers and _is_within(_box(each), covers)):
                doubtful.append(each)
            else:
                plain.append(each)
        elif kind == pdfium.FPDF_PAGEOBJ_IMAGE:
            pictures.append(each)
        elif pdfium.FPDFPath_GetDrawMode(item, fill, c_int()) and fill.value:
            left, bottom, right, top = box = _box(each)
            covers += [box] if right - left > MIN_COVER_WIDTH and top - bottom > MIN_COVER_HEIGHT else []
    if doubtful:
        boxes = list(map(_box, doubtful))
        unrelated = plain + [each for each in pictures if not _width_in(_box(each), boxes)]
        _activate(unrelated, False)  # Drawing these would take most of the time.
        _keep_if_seen(page, doubtful)
        _activate(unrelated, True)
    if unpainted:
        _keep_if_recognized(unpainted, plain, pictures)


def _keep_if_recognized(texts: list[Drawn], painted: list[Drawn], pictures: list[Drawn]) -> None:
    """Keep only the unpainted texts that lie on a scan, which is a picture with more of those than of painted ones."""
    boxes, others = list(map(_box, texts)), list(map(_box, painted))
    scans = [picture for picture in map(_box, pictures) if _width_in(picture, boxes) >= _width_in(picture, others)]
    _activate([each for each, box in zip(texts, boxes, strict=True) if not _is_within(box, scans)], False)


def _keep_if_seen(page: PdfPage, texts: list[Drawn]) -> None:
    """Draw the page with and without some texts, and keep only those that make a difference."""
    scale = PIXELS / max(page.get_size())
    before = page.render(scale, draw_annots=False, grayscale=True)
    _activate(texts, False)
    changed = before.to_numpy() != page.render(scale, draw_annots=False, grayscale=True).to_numpy()
    to_pixel = before.get_posconv(page).to_bitmap
    for each in texts:
        box = _box(each)
        (left, top), (right, bottom) = np.sort([to_pixel(*box[:2]), to_pixel(*box[2:])], axis=0).clip(0)
        _activate([each], bool(changed[top : bottom + 1, left : right + 1].any()))


def _activate(drawn: list[Drawn], is_active: bool) -> None:
    for item, _ in drawn:
        pdfium.FPDFPageObj_SetIsActive(item, is_active)


def _topmost_first(parent: Any, matrix: PdfMatrix | None) -> Iterator[tuple[int, Drawn]]:
    """Yield what a page or a nested group draws, with its kind. `PdfPage.get_objects` is several times slower."""
    count = pdfium.FPDFFormObj_CountObjects if matrix else pdfium.FPDFPage_CountObjects
    get = pdfium.FPDFFormObj_GetObject if matrix else pdfium.FPDFPage_GetObject
    for index in reversed(range(count(parent))):
        item = get(parent, index)
        if (kind := pdfium.FPDFPageObj_GetType(item)) == pdfium.FPDF_PAGEOBJ_FORM:
            pdfium.FPDFPageObj_GetMatrix(item, own := pdfium.FS_MATRIX())
            yield from _topmost_first(item, PdfMatrix.from_raw(own).multiply(matrix or PdfMatrix()))
        else:
            yield kind, (item, matrix)


def _is_in_layer(item: Any) -> bool:
    """Return whether an object is marked as optional content, which may be switched off."""
    for index in range(pdfium.FPDFPageObj_CountMarks(item)):
        name = (pdfium.FPDF_WCHAR * 3)()
        pdfium.FPDFPageObjMark_GetName(pdfium.FPDFPageObj_GetMark(item, index), name, 6, c_ulong())
        if bytes(name) == "OC\0".encode("utf-16-le"):
            return True
    return False


def _box(drawn: Drawn) -> Box:
    item, matrix = drawn
    left, bottom, right, top = c_float(), c_float(), c_float(), c_float()
    pdfium.FPDFPageObj_GetBounds(item, left, bottom, right, top)
    box = left.value, bottom.value, right.value, top.value
    return matrix.on_rect(*box) if matrix else box


def _is_within(box: Box, others: list[Box]) -> bool:
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return any(left <= x <= right and bottom <= y <= top for left, bottom, right, top in others)


def _width_in(picture: Box, texts: list[Box]) -> float:
    return sum(box[2] - box[0] for box in texts if _is_within(box, [picture]))
