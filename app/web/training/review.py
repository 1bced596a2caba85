"""Show the rows that a teacher wrote, to be corrected before they are trained on. Each change is saved at once."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr

from ....base.errors import UserError
from ....base.files import atomic_write
from ....base.wording import plural
from ....text.messages import is_valid_text
from ..widgets import Fields, Updates, fragment, text_area
from .run_state import ListedRun

ROWS_ON_A_PAGE = 12
COLUMNS = ("question", "answer", "text", "label")


class Review:
    def __init__(self) -> None:
        with gr.Column(visible=False) as self.panel:
            gr.HTML(fragment("heading", title="Check the generated rows"), padding=False)
            with gr.Row():
                self.search = gr.Textbox(label="Show only rows with", max_lines=1, scale=3)
                self.page = gr.Number(1, label="Page", precision=0, min_width=100)
            self.rows = text_area("rows")
            self.problem = text_area("rows-problem")
            self.train = gr.Button("Train on these rows", variant="primary")

    def show(self, run: ListedRun | None, search: str | None, page: int | None) -> Updates:
        if not (run and (path := run.rows_to_review)):
            return {self.panel: gr.update(visible=False), self.rows: ""}
        # What the teacher wrote comes first. The others are the user's own rows in lower case, and splices.
        lines = sorted(enumerate(_lines(path)), key=lambda pair: b'"teacher"' not in pair[1] or b'"spliced"' in pair[1])
        rows = [(number, texts) for number, line in lines if (texts := _texts(line))]
        found = [row for row in rows if (search or "").casefold() in " ".join(row[1].values()).casefold()]
        pages = max(1, -(-len(found) // ROWS_ON_A_PAGE))
        page = min(max(1, page or 1), pages)
        summary = (
            f"Page {page:,} of {pages:,}, of {plural(len(found), 'row')}. A teacher can be wrong: correct a text or "
            "remove its row, which is saved at once. Your own rows are trained on too."
        )
        shown = found[(page - 1) * ROWS_ON_A_PAGE :][:ROWS_ON_A_PAGE]
        return {
            self.panel: gr.update(visible=True),
            self.rows: fragment("rows", run=run.name, rows=shown, summary=summary),
        }


def correct(path: Path, fields: Fields) -> None:
    """Change or remove one generated row, if it still has the text that the user saw."""
    lines, number = _lines(path), int(fields["line"])
    texts = _texts(lines[number]) if 0 <= number < len(lines) else {}
    if fields["column"] not in texts or texts[fields["column"]].split() != fields["was"].split():
        raise UserError("That row has changed since it was shown, so nothing was saved. Try again.")
    if fields["action"] == "remove":
        del lines[number]
    elif fields["text"].strip() and is_valid_text(fields["text"]):
        row = json.loads(lines[number]) | {fields["column"]: fields["text"].strip()}
        lines[number] = json.dumps(row, ensure_ascii=False).encode()
    else:
        raise UserError("An empty text is not saved. Remove its row instead.")
    with atomic_write(path) as temporary:
        temporary.write_bytes(b"".join(line + b"\n" for line in lines))


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines()


def _texts(line: bytes) -> dict[str, str]:
    """Return a generated row's prompt and reply. The file is the user's to edit, and training reports damage."""
    with suppress(ValueError):
        row: Any = json.loads(line)
        if isinstance(row, dict) and row.get("generated"):
            return {column: str(row[column]) for column in COLUMNS if column in row}
    return {}
