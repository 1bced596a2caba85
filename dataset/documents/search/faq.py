"""Read a table as passages. In a table of questions and answers, each row is one, and its answer is kept as it is."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ....base.errors import UserError
from ....base.wording import plural
from ...files.containers import RowStream, open_container
from ...files.file_types import JSON_SUFFIXES, suffix
from ...files.json_rows import BadJson
from ...files.json_shapes import unwrap_rows
from ...files.workbooks import SeveralSheets
from ...layouts.fields import BadField, as_text
from ..paragraph import CELL_SEPARATOR, Paragraph
from .passages import Passage, read_passages, split_passages

PREVIEW_ROWS = 50
MAX_TOPIC_CHARS = 60
QUESTION_MARKS = ("?", "？", "؟")
QUESTION_NAME = re.compile(
    r"question|^(q|faq|query|prompt|instruction)$|frage|pregunta|pergunta|domanda|вопрос|问题|質問|질문"
)
ANSWER_NAME = re.compile(r"answer|reply|response|^(output|completion)$|antwort|r[ei]sp[ou]e?sta|réponse|ответ|答|답변")

Note = Callable[[str], None]


class Row(NamedTuple):
    line: int
    number: int  # As a spreadsheet shows it, where a cell may have several lines.
    cells: dict[str, str]


def table_passages(path: Path, name: str, note: Note, is_named: bool, sheet: str | None = None) -> Iterator[Passage]:
    """Yield a table's passages. One with no questions and answers is read only if the user named that very file."""
    try:
        with open_container(path, None, sheet, set(), False, lambda remark: note(remark.partition("; if")[0])) as table:
            rows = list(_rows(table, path, note)) if isinstance(table, RowStream) else None
    except SeveralSheets as workbook:
        for each in workbook.names:
            yield from (passage._replace(sheet=each) for passage in table_passages(path, name, note, is_named, each))
        return
    if rows and (columns := _question_and_answer(rows[:PREVIEW_ROWS], note)):
        yield from _answers(rows, *columns, name, note)
    elif not is_named:
        what = f"its sheet {sheet!r}" if sheet else "it"
        note(f"not read, since {what} has no columns of questions and answers. To search it anyway, name the file")
    elif rows is None or suffix(path) in JSON_SUFFIXES:
        yield from read_passages(path, name, note)
    elif rows:
        header = CELL_SEPARATOR.join(rows[0].cells)
        lines = (Paragraph(CELL_SEPARATOR.join(row.cells.values()), line=row.line, table_header=header) for row in rows)
        yield from split_passages(lines, name, is_code=False)


def _rows(table: RowStream, path: Path, note: Note) -> Iterator[Row]:
    inner_lines = 0
    try:
        for count, (line, row) in enumerate(unwrap_rows(table.values), start=1):
            if isinstance(row, BadField):
                note(f"{table.unit} {line} is not read: {row}")
            elif isinstance(row, dict):
                flat = {str(key): value for key, value in row.items() if not isinstance(value, list | dict | bytes)}
                cells = {column: as_text(value, column).strip() for column, value in flat.items()}
                if table.format == "JSON" or isinstance(line, str):
                    yield Row(count, count, cells)
                else:
                    yield Row(line, line - inner_lines, cells)
                if table.unit == "line":
                    inner_lines += sum(str(value).count("\n") for value in flat.values())
    except (BadJson, BadField) as error:
        raise UserError(f"{path}, {error}") from None


def _question_and_answer(rows: list[Row], note: Note) -> tuple[str, str] | None:
    """Return the two columns. Without the usual names, one has to hold questions, and only one other any words."""
    columns = {column: [row.cells.get(column, "") for row in rows] for column in rows[0].cells}
    worded = [column for column, cells in columns.items() if any(map(str.isalpha, "".join(cells)))]
    asking = [column for column in worded if fmean(cell.endswith(QUESTION_MARKS) for cell in columns[column]) > 0.5]

    def named(pattern: re.Pattern[str], other: str | None = None) -> str | None:
        """Of "Answer" and "Answer notes" it is the plainer name, and of "Answer ID" and "Answer text" the latter."""
        found = [column for column in columns if pattern.search(column.strip().lower()) and column != other]
        return min(found, key=lambda column: (column not in worded, len(column)), default=None)

    question = named(QUESTION_NAME) or next(iter(asking), None)
    if question and (answer := named(ANSWER_NAME, question)):
        return question, answer
    others = [column for column in worded if column != question]
    if question and len(others) == 1 and (question in asking or others[0].lower() == "a"):
        if others[0].lower() != "a" and not question.endswith(QUESTION_MARKS):
            note(f"its column {others[0]!r} is taken for the answers")
        return question, others[0]
    return None


def _answers(rows: list[Row], question: str, answer: str, name: str, note: Note) -> Iterator[Passage]:
    """A question with several answers, such as one for each product, is told apart by the short cells beside it."""
    if question.endswith(QUESTION_MARKS):  # The table has no header, and this is its first row.
        rows = [Row(1, 1, {question: question, answer: answer}), *rows]
    if incomplete := [row.number for row in rows if not (row.cells.get(question) and row.cells.get(answer))]:
        note(f"not read: {plural(len(incomplete), 'row')} with no question or no answer, from row {incomplete[0]}")
    rows = [row for row in rows if row.cells.get(question) and row.cells.get(answer)]
    answers_to = defaultdict(set)
    for row in rows:
        answers_to[row.cells[question].casefold()].add(row.cells[answer])
    for _, number, cells in rows:
        asked = cells[question]
        if len(answers_to[asked.casefold()]) > 1:
            beside = (cell for column, cell in cells.items() if column not in (question, answer))
            if topics := [cell for cell in beside if len(cell) <= MAX_TOPIC_CHARS and any(map(str.isalpha, cell))]:
                asked = f"{', '.join(topics)}: {asked}"
            else:
                note(f"row {number} has the question of another row, with a different answer")
        yield Passage(name, asked, cells[answer], row=number)
