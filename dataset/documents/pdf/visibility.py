"""Leave out the text of a PDF page that a reader does not see."""

from ctypes import c_int, c_uint, c_ulong

import numpy as np
import pypdfium2.raw as pdfium
from pypdfium2 import PdfObject, PdfPage

Box = tuple[float, float, float, float]  # Its left, bottom, right and top.
UNPAINTED = (pdfium.FPDF_TEXTRENDERMODE_INVISIBLE, pdfium.FPDF_TEXTRENDERMODE_CLIP)
PALE = 240  # Out of 255.
MIN_COVER_WIDTH, MIN_COVER_HEIGHT = 15, 5  # In points. A smaller shape is a rule or a dot.
PIXELS = 400  # Along the page's longer side.


def hide_unseen_text(page: PdfPage) -> None:
    """Deactivate the text that leaves no mark on the page, unless it is the recognized text of a scanned picture."""
    covers: list[Box] = []
    plain, unpainted, doubtful, pictures = [], [], [], []
    red, green, blue, alpha, fill = c_uint(), c_uint(), c_uint(), c_uint(), c_int()
    for item in reversed(list(page.get_objects())):  # The topmost comes first.
        if item.type == pdfium.FPDF_PAGEOBJ_TEXT:
            pdfium.FPDFPageObj_GetFillColor(item, red, green, blue, alpha)
            if not alpha.value or pdfium.FPDFTextObj_GetTextRenderMode(item) in UNPAINTED:
                unpainted.append(item)
            elif green.value > PALE or _is_in_layer(item) or (covers and _is_within(_box(item), covers)):
                doubtful.append(item)
            else:
                plain.append(item)
        elif item.type == pdfium.FPDF_PAGEOBJ_IMAGE:
            pictures.append(item)
        elif pdfium.FPDFPath_GetDrawMode(item, fill, c_int()) and fill.value:
            left, bottom, right, top = box = _box(item)
            if right - left > MIN_COVER_WIDTH and top - bottom > MIN_COVER_HEIGHT:
                covers.append(box)
    if doubtful:
        _keep_if_seen(page, doubtful)
    if unpainted:  # A scan is a picture with more of this text on it than of painted text.
        boxes, painted = list(map(_box, unpainted)), list(map(_box, plain))
        scans = [box for box in map(_box, pictures) if _width_in(box, boxes) >= _width_in(box, painted)]
        for text in unpainted:
            pdfium.FPDFPageObj_SetIsActive(text, _is_within(_box(text), scans))


def _keep_if_seen(page: PdfPage, texts: list[PdfObject]) -> None:
    """Draw the page with and without some texts, and keep only those that make a difference."""
    scale = PIXELS / max(page.get_size())
    before = page.render(scale, draw_annots=False, grayscale=True)
    for text in texts:
        pdfium.FPDFPageObj_SetIsActive(text, False)
    changed = before.to_numpy() != page.render(scale, draw_annots=False, grayscale=True).to_numpy()
    to_pixel = before.get_posconv(page).to_bitmap
    for text in texts:
        box = _box(text)
        (left, top), (right, bottom) = np.sort([to_pixel(*box[:2]), to_pixel(*box[2:])], axis=0).clip(0)
        pdfium.FPDFPageObj_SetIsActive(text, bool(changed[top : bottom + 1, left : right + 1].any()))


def _is_in_layer(item: PdfObject) -> bool:
    """Return whether an object is marked as optional content, which may be switched off."""
    for index in range(pdfium.FPDFPageObj_CountMarks(item)):
        name = (pdfium.FPDF_WCHAR * 3)()
        pdfium.FPDFPageObjMark_GetName(pdfium.FPDFPageObj_GetMark(item, index), name, 6, c_ulong())
        if bytes(name) == "OC\0".encode("utf-16-le"):
            return True
    return False


def _box(item: PdfObject) -> Box:
    """Return an object's place on the page, where each group that holds it has moved it."""
    box: Box = item.get_bounds()
    while item := item.container:
        box = item.get_matrix().on_rect(*box)
    return box


def _is_within(box: Box, others: list[Box]) -> bool:
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return any(left <= x <= right and bottom <= y <= top for left, bottom, right, top in others)


def _width_in(picture: Box, texts: list[Box]) -> float:
    return sum(box[2] - box[0] for box in texts if _is_within(box, [picture]))
