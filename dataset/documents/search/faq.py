"""Read a table as passages. In a table of questions and answers, each row is one, and its answer is kept as it is."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from statistics import fmean

from ....base.errors import UserError
from ....base.wording import plural
from ...files.containers import RowStream, open_container
from ...files.file_types import JSON_SUFFIXES, suffix
from ...files.json_rows import BadJson
from ...files.json_shapes import unwrap_rows
from ...layouts.fields import BadField, as_text, normalize_name
from ...layouts.row import NAME_GROUPS
from ..paragraph import CELL_SEPARATOR, Paragraph
from .passages import Passage, read_passages, split_passages

PREVIEW_ROWS = 50
QUESTION_MARKS = ("?", "？", "؟")

Cells = dict[str, str]


def table_passages(path: Path, name: str, note: Callable[[str], None], is_named: bool) -> Iterator[Passage]:
    """Yield a table's passages. One with no questions and answers is read only if the user named that very file."""
    with open_container(path, None, None, set(), False, note) as table:
        if isinstance(table, RowStream):
            rows = _numbered_cells(table, path, note)
            first = list(islice(rows, PREVIEW_ROWS))
            if columns := _question_and_answer([cells for _, _, cells in first]):
                yield from _answers(chain(first, rows), *columns, name, note)
                return
            if not is_named:
                raise UserError(f"{path} has no columns of questions and answers. To search it anyway, name it.")
            if first and suffix(path) not in JSON_SUFFIXES:
                header = CELL_SEPARATOR.join(first[0][2])
                lines = ((line, CELL_SEPARATOR.join(cells.values())) for line, _, cells in chain(first, rows))
                yield from split_passages(
                    (Paragraph(text, line=line, table_header=header) for line, text in lines), name, False
                )
                return
    yield from read_passages(path, name, note)


def _numbered_cells(table: RowStream, path: Path, note: Callable[[str], None]) -> Iterator[tuple[int, int, Cells]]:
    """Yield each row with its line, and with its number in a spreadsheet, where a cell may have several lines."""
    inner_lines = 0
    try:
        for count, (line, row) in enumerate(unwrap_rows(table.values), start=1):
            if isinstance(row, BadField):
                note(f"{table.unit} {line} is not read: {row}")
            elif isinstance(row, dict):
                flat = {str(key): value for key, value in row.items() if not isinstance(value, list | dict | bytes)}
                cells = {column: as_text(value, column) for column, value in flat.items()}
                is_json = table.format == "JSON" or isinstance(line, str)
                yield (count, count, cells) if is_json else (int(line), int(line) - inner_lines, cells)
                inner_lines += sum(cell.count("\n") for cell in cells.values()) if table.unit == "line" else 0
    except (BadJson, BadField) as error:
        raise UserError(f"{path}, {error}") from None


def _question_and_answer(rows: list[Cells]) -> tuple[str, str] | None:
    """Return the two columns, by their usual names. Under others, most questions have to end in a question mark."""
    columns = {column: [row.get(column, "").strip() for row in rows] for row in rows[:1] for column in row}

    def named(part: str) -> str | None:
        usual = chain.from_iterable(NAME_GROUPS[part])
        return next((column for name in usual for column in columns if normalize_name(column) == name), None)

    asking = (column for column, cells in columns.items() if fmean(c.endswith(QUESTION_MARKS) for c in cells) > 0.5)
    question = named("prompt") or next(asking, None)
    others = [column for column in columns if column != question]
    answer = named("response")
    if not answer and question and fmean(cell.endswith(QUESTION_MARKS) for cell in columns[question]) > 0.5:
        answer = max(others, key=lambda column: sum(map(len, columns[column])), default=None)
    return (question, answer) if question and answer and question != answer else None


def _answers(
    rows: Iterable[tuple[int, int, Cells]], question: str, answer: str, name: str, note: Callable[[str], None]
) -> Iterator[Passage]:
    incomplete = []
    for _, number, cells in rows:
        asked, answered = cells.get(question, "").strip(), cells.get(answer, "").strip()
        if asked and answered:
            yield Passage(name, asked, answered, row=number)
        else:
            incomplete.append(number)
    if incomplete:
        note(f"not read: {plural(len(incomplete), 'row')} with no question or no answer, from row {incomplete[0]}")
