"""Read multiple-choice questions: to train on, with the options in the prompt, or to score each option."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from ..records import Choice, Conversation, Problem
from .chats import add_system_and_tools, with_context
from .fields import BadField, as_fields, as_list, as_text, as_texts, first_present, parse_if_string
from .row import MAX_OPTIONS, DoubtfulGuess, Row

LETTER_ANSWER = re.compile(r"(?:OPTION[ _]?|CHOICE[ _]?)?\(?([A-Z])[).]?")


class Quiz(NamedTuple):
    question: str
    question_field: str
    options: list[str]
    gold: int
    answered_by_text: bool


def is_quiz(row: Row) -> bool:
    """Return whether a row has options and says which is correct. --columns response=FIELD names another reply."""
    return has_choices(row) and row.has("gold") and not row.columns.keys() & {"response", "answer"}


def read_quiz_conversation(row: Row) -> Conversation:
    """Return the question and the correct option's letter, or its text if that is how the file gives the answer."""
    quiz = read_quiz(row)
    if len(quiz.options) > MAX_OPTIONS:
        raise BadField("the question", f"has more than {MAX_OPTIONS} options, so they cannot be lettered")
    question = re.sub(r"^Question: *|\s*Answer:\s*$", "", quiz.question)
    options = [f"{letter}. {option}" for letter, option in zip(ascii_uppercase, quiz.options, strict=False)]
    prompt = "\n".join([with_context(row, question, "question"), *options])
    reply = quiz.options[quiz.gold] if quiz.answered_by_text else ascii_uppercase[quiz.gold]
    conversation = Conversation([{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}])
    return add_system_and_tools(row, conversation)


def read_quiz_problem(row: Row) -> Problem:
    *prompt, reply = read_quiz_conversation(row).messages
    return Problem(prompt, [reply["content"]])


def read_choices(row: Row) -> Choice:
    """Return a question to evaluate, worded as in lm-evaluation-harness so that scores can be compared."""
    quiz = read_quiz(row)
    text = quiz.question
    # MosaicML's query may be a sentence to complete.
    if quiz.question_field != "query" and not text.startswith("Question:"):
        text = f"Question: {text}"
    if text.startswith("Question:") and not text.rstrip().endswith("Answer:"):
        text += "\nAnswer:"
    return Choice(text, quiz.options, quiz.gold)


def read_quiz(row: Row) -> Quiz:
    """Read a column for each option, MosaicML's layout, MMLU's, or AI2's, whose choices may be in the question."""
    question, name = row.get("prompt")
    columns = {} if row.has("choices") else row.option_columns
    if columns:
        options = [_read_field(row, column) for column in columns.values()]
        while options and not options[-1].strip():  # This question has fewer options than others.
            options.pop()
        labels: list[Any] = list(columns)
    else:
        value, options_name = row.get("choices")
        if isinstance(question, dict):
            value = question.get("choices")
            question = question.get("stem")
        options, labels = _listed_options(value, options_name)
    text = as_text(question, name)
    return Quiz(text, name, options, *_find_gold(row, text, options, labels, in_columns=bool(columns)))


def has_option_columns(row: Row) -> bool:
    return "response" not in row.columns and bool(row.option_columns) and row.has("prompt", "gold")


def _listed_options(value: Any, name: str) -> tuple[list[str], list[Any]]:
    """Return the options in a field that holds them all, and their labels if they have any."""
    options = parse_if_string(value, name)
    labels: list[Any] = []
    if isinstance(options, dict) and "text" in options:
        labels = as_list(options.get("label"), name)
        options = options["text"]
    elif isinstance(options, dict):
        labels = list(options)
        options = list(options.values())
    options = as_list(options, name)
    if options and isinstance(options[0], dict):
        labeled = [as_fields(option, name) for option in options]
        options = [option.get("text") for option in labeled]
        labels = [option.get("label") for option in labeled]
    return as_texts(options, name), labels


def read_piqa(row: Row) -> Choice:
    goal, *options = (_read_field(row, name) for name in ("goal", "sol1", "sol2"))
    question = f"Question: {goal}\nAnswer:"
    return Choice(question, options, _find_gold(row, question, options)[0])


def read_hellaswag(row: Row) -> Choice:
    if "ctx_a" in row.fields:
        context = f"{_read_field(row, 'ctx_a')} {_read_field(row, 'ctx_b').capitalize()}"
    else:
        context = _read_field(row, "ctx")
    if topic := _read_field(row, "activity_label"):
        context = f"{topic}: {context}"
    context, *options = map(_remove_wikihow_tags, [context, *as_texts(*row.get("choices"))])
    return Choice(context, options, _find_gold(row, context, options)[0])


def has_choices(row: Row) -> bool:
    question = first_present(row.fields, "question")
    nested = isinstance(question, dict) and "choices" in question
    return row.has("prompt", "choices") or nested or has_option_columns(row)


def _remove_wikihow_tags(text: str) -> str:
    """Remove the bracketed tags, such as [title], from HellaSwag's wikiHow items."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _read_field(row: Row, name: str) -> str:
    row.used[name] = None
    return as_text(row.fields.get(name), name)


def _find_gold(
    row: Row, question: str, options: list[str], labels: Sequence[Any] = (), in_columns: bool = False
) -> tuple[int, bool]:
    """Return the correct option's index, and whether the row gives it by its text.

    The row may also give it by its label, by its letter or, in a list of options, by its index from 0.
    """
    value, name = row.get("gold")
    key = as_text(value, name).strip()
    if len(options) < 2 or not all(map(str.strip, options)) or not question.strip():
        raise BadField("the question", "needs some text, and two or more choices that are not empty")
    if not key:
        raise BadField(name, "is missing", "Give the right choice; for PIQA, put NAME-labels.lst beside NAME.jsonl.")
    texts = [option.strip() for option in options]
    letters = list(ascii_uppercase)
    indices = [] if in_columns else [str(index) for index in range(len(options))]
    for keys in (list(map(str, labels)), indices, letters):
        if key in keys[: len(options)]:
            if in_columns and key.isdigit() and key in texts and texts.index(key) != keys.index(key):
                raise BadField(name, f"is {key}, which is one option's number and another's text", "Give its letter.")
            return keys.index(key), False
    if key in texts:
        return texts.index(key), True
    if (letter := LETTER_ANSWER.fullmatch(key.upper())) and letter[1] in letters[: len(options)]:
        return letters.index(letter[1]), False
    if in_columns:
        raise (DoubtfulGuess if key == "0" else BadField)(  # If it counts from 0, every other row was misread.
            name,
            f"is {key[:30]!r}, which is none of the {len(options)} options",
            "Give its letter or its text, or name the reply: --columns response=FIELD",
        )
    raise BadField(name, f"is {key[:30]!r}, which is none of the {len(options)} choices (counted from 0)")
