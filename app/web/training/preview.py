"""Find the goals that the data suits, and show how it was understood, as `kindling inspect` does."""

import tempfile
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from ....base.errors import UserError
from ....base.wording import plural
from ....dataset.files.containers import RowStream
from ....dataset.reader import Reader, detect_stage
from ....dataset.settings import DataSettings
from ...cli.flags import parse
from ...commands.inspection import InspectSettings, open_corpus
from ...commands.inspection.view import LEGENDS, sample_records, summarize_corpus
from ...commands.quickstart import with_recipe
from ...commands.synthesis.seeds import read_seeds
from ..widgets import fragment, note
from ..wording import in_page_words
from .goals import GOALS, Goal, command_line

NUM_RECORDS = 3


def inspect_settings(flags: Mapping[str, str | Path]) -> InspectSettings:
    """Return the settings of `kindling inspect`, from those of a training command's flags that it has too."""
    own = {name: value for name, value in flags.items() if name in InspectSettings.flags()}
    return parse(InspectSettings, command_line("inspect", own)[1:], "inspect")


def suitable_goals(data: DataSettings) -> list[Goal]:
    """Return the goals whose reader takes the data's first record. Those of the stage that it is made for lead."""
    detected = detect_stage(data)
    kinds = {goal.records for goal in GOALS.values()}
    readable = {kind for kind in kinds if kind == detected or _reads(data, kind)}
    # Conversations can be read as plain text too, but they are no documents to search.
    goals = [goal for goal in GOALS.values() if goal.records in ({detected} if goal.recipe == "notes" else readable)]
    unlabeled = [goal for goal in GOALS.values() if goal.recipe == "task" and goal not in goals]
    return sorted(goals, key=lambda goal: goal.records != detected) + unlabeled


def _reads(data: DataSettings, stage: str) -> bool:
    try:
        next(iter(Reader(data.files(), data, stage, quiet=True)))
    except UserError:
        return False
    return True


def render_seeds(settings: Any) -> str:
    """Show the rows that a recipe's teacher will start from."""
    _, (synthesize,) = with_recipe(settings)
    seeds = read_seeds(synthesize.settings)
    pairs = [*seeds.answers.items(), *((text, "The teacher gives it.") for text in seeds.unlabeled)]
    rows = [dict(zip(seeds.columns, pair, strict=True)) for pair in pairs[:NUM_RECORDS]]
    return note(f"{plural(len(pairs), 'row')}, which begin:") + fragment("table", rows=rows)


@lru_cache(maxsize=4)  # An upload never changes. Start checks the data again, which then takes no time.
def render_preview(settings: InspectSettings, label: str) -> str:
    goal = GOALS[label]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        corpus = open_corpus(settings, goal.records, Path(scratch))
        seq_len = settings.max_seq_len or corpus.default_seq_len()
        summary = summarize_corpus(corpus, seq_len, with_zeros=False)[1:]  # The form already shows the stage.
        summary = [(heading, in_page_words(text)) for heading, text in summary]
        records = sample_records(corpus, seq_len, NUM_RECORDS)
    if not goal.recipe:
        return fragment("preview", summary=summary, legend=LEGENDS[goal.records], records=records)
    summary = [line for line in summary if line[0] not in ("Split", "Packed")]
    summary.append(("Next", "A teacher writes questions and answers about the passages, and the model learns those."))
    unmarked = [[(0, text) for _, text in spans] for spans in records]
    return fragment("preview", summary=summary, legend={}, records=unmarked)


def column_names(settings: DataSettings) -> list[str]:
    """Return the fields of the first row of a table or a JSON file. Other files, and unreadable ones, have none."""
    try:
        with Reader(settings.files(), settings, None).open(0) as container:
            _, first_row = next(iter(container.values), (0, None)) if isinstance(container, RowStream) else (0, None)
    except (UserError, ValueError):  # The preview reports the cause.
        return []
    return [str(name) for name in first_row] if isinstance(first_row, dict) else []
