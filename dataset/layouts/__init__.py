"""Detect a row's layout (Alpaca, ShareGPT, GSM8K and so on) from its fields, and read it as a record."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

from ...base.errors import UserError
from ..records import STAGES, Passage, Record
from . import choices, labels, steps, unusable
from .chats import is_templated_text, read_conversation, read_pair, read_templated_text
from .fields import BadField, as_text
from .labels import LABEL_LAYOUT
from .problems import lacks_prompt, read_problem, read_without_prompt
from .row import Columns, Row, SkipRecord, WrongLayout


class Layout(NamedTuple):
    name: str
    stage: str
    matches: Callable[[Row], bool]
    read: Callable[[Row], Record]


def _read_text(row: Row) -> Passage:
    text = as_text(*row.get("text"))
    if not text.strip():
        raise SkipRecord("no text")
    return Passage(text)


def _has_prompt(row: Row) -> bool:
    return row.has("messages") or row.has("prompt")


def _prompt_with(*parts: str) -> Callable[[Row], bool]:
    return lambda row: _has_prompt(row) and row.has(*parts)


def _has_messages(row: Row) -> bool:
    """Return whether a row has a whole conversation. Beside chosen and rejected, messages are usually the prompt."""
    return row.has("messages") and ("messages" in row.columns or not row.has("chosen", "rejected"))


def _has_reply(row: Row) -> bool:
    """Return whether a row has a prompt and a reply. Beside choices, an answer is only a letter or a number."""
    return _has_prompt(row) and row.has("response") and (bool(row.columns) or not row.has("choices"))


TEXT = Layout("text", "pretrain", lambda row: row.has("text") and not is_templated_text(row), _read_text)
ENVIRONMENT_ROW = Layout("an environment's columns", "grpo", lacks_prompt, read_without_prompt)
# With no stage named, the first layout that matches is used.
LAYOUTS = [
    Layout("preference pairs", "dpo", lambda row: row.has("chosen", "rejected"), read_pair),
    Layout("steps with labels", "prm", _prompt_with("steps", "labels"), steps.read_labeled_steps),
    Layout("steps with first error index", "prm", _prompt_with("steps", "first_wrong"), steps.read_first_wrong),
    Layout("PRM800K", "prm", steps.is_prm800k, steps.read_prm800k),
    Layout("Math-Shepherd", "prm", steps.is_math_shepherd, steps.read_math_shepherd),
    Layout("questions with options", "sft", choices.has_option_columns, choices.read_quiz_conversation),
    Layout("questions with choices", "choice", choices.has_choices, choices.read_choices),
    Layout("PIQA", "choice", lambda row: row.fields.keys() >= {"goal", "sol1", "sol2"}, choices.read_piqa),
    Layout("HellaSwag", "choice", lambda row: row.fields.keys() >= {"ctx", "endings"}, choices.read_hellaswag),
    Layout("chat messages", "sft", _has_messages, read_conversation),
    Layout("questions with options", "sft", choices.is_quiz, choices.read_quiz_conversation),
    Layout("prompt and reply", "sft", _has_reply, read_conversation),
    Layout("chat template text", "sft", is_templated_text, read_templated_text),
    Layout(LABEL_LAYOUT, "sft", lambda row: labels.is_label_table(row, "response"), labels.read_label_conversation),
    Layout(f"{LABEL_LAYOUT} columns", "sft", labels.has_label_columns, labels.read_label_columns),
    TEXT,
    Layout("questions with options", "grpo", choices.is_quiz, choices.read_quiz_problem),
    Layout(LABEL_LAYOUT, "grpo", lambda row: labels.is_label_table(row, "answer"), labels.read_label_problem),
    Layout("problems with answers", "grpo", _prompt_with("answer"), read_problem),
]
PROMPT_PARTS = ("messages", "system", "history", "context", "tools")
# For each stage, the --columns parts that it needs and those that are optional.
STAGE_PARTS = {
    "pretrain": (("text",), ()),
    "sft": (("prompt", "response"), ("reasoning", "answer", "choices", "gold", *PROMPT_PARTS)),
    "dpo": (("prompt", "chosen", "rejected"), PROMPT_PARTS),
    "prm": (("prompt", "steps", "labels"), ("first_wrong", *PROMPT_PARTS)),
    "choice": (("prompt", "choices", "gold"), ()),
    "grpo": (("prompt", "answer"), ("response", "choices", "gold", *PROMPT_PARTS)),
}


def detect_layout(row: Row, stage: str | None) -> Layout:
    """Return the first layout that matches this row and this stage, or raise an error that says what the row holds."""
    if not row.columns:
        unusable.check_fields(row)
    stages = [stage] if stage else stages_for(row.columns)
    for layout in LAYOUTS:
        if layout.stage in stages and layout.matches(row):
            return layout
    # With no stage named, a bare prompt more likely has an answer under a name that is not known.
    if stage == "grpo" and _has_prompt(row) and not steps.is_math_shepherd(row):
        return Layout("prompts", "grpo", _has_prompt, read_problem)
    needed, _ = STAGE_PARTS[stages[0] if len(stages) == 1 else "sft"]
    example = ",".join(f"{part}=FIELD" for part in needed)
    other = next((layout.stage for layout in LAYOUTS if layout.matches(row)), None)
    if other and stage:
        raise WrongLayout(
            "the file",
            f"holds {STAGES[other]} (fields {row.field_list}), and this stage learns from {STAGES[stage]}",
            f"Use it for {other}, or name the fields: --columns {example}",
        )
    raise WrongLayout(
        "the layout", f"is unknown: its fields are {row.field_list}", f"Say which is which: --columns {example}"
    )


def read_row(row: Row, layout: Layout, stage: str | None) -> tuple[Layout, Record]:
    """Return a row's record, and the layout that it was read in.

    With no stage named, a `text` that cannot be read with a label is a document, and its category only describes it.
    """
    try:
        record = layout.read(row)
        if not row.columns:
            unusable.check_unread(row, record)
        return layout, record
    except (BadField, SkipRecord) as error:
        is_unlabeled = isinstance(error, SkipRecord) and None not in row.fields.values()
        if stage or row.columns or not layout.name.startswith(LABEL_LAYOUT) or not row.has("text") or is_unlabeled:
            raise
    row.used.clear()
    return TEXT, TEXT.read(row)


def stages_for(columns: Columns) -> list[str]:
    """Return the stages that can use every part that --columns names."""
    return [stage for stage, (needed, optional) in STAGE_PARTS.items() if columns.keys() <= {*needed, *optional}]


def check_columns(columns: Columns, stage: str | None) -> None:
    """Raise if --columns names a part that the stage cannot use."""
    stages = stages_for(columns)
    if not stages or (stage and stage not in stages):
        problem = f"{stage} takes {', '.join(chain(*STAGE_PARTS[stage]))}" if stage else "no stage takes all of them"
        raise UserError(f"--columns names {', '.join(columns)}, but {problem}. Leave the others out.")
