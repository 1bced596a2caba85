"""Read prompts with or without an answer to check (GSM8K, SVAMP, MiniMind), and GSM8K's calculator annotations."""

import re
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache

from ...text.messages import CALCULATOR, Message, tool_call
from ..records import Conversation, Problem
from .chats import add_system_and_tools, prompt_messages, read_prompt
from .fields import BadField, as_answer, as_text, is_blank, normalize_name, parse_if_string
from .row import Preview, Row, SkipRecord, select
from .turns import is_reply_turn, try_read_turns

ANNOTATION = re.compile(r"<<([^<>=\n]{1,200})=([-\d.,/]{1,50})>>")  # As in <<48/2=24>>.
ANSWER_LINE = re.compile(r"\n\s*#### *(\S.*)\s*$")
BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
# A few words that are no sentence, equation or "Answer: 4".
BARE_ANSWER = re.compile(r"(?!.*(?:[=，。]|: ))\S{1,30}(?:(?: \S{1,30}){1,4}(?<![.!?]))?")


def read_problem(row: Row) -> Problem:
    conversation = read_prompt(row)
    replies = (row.fields[name] for name in row.names("response"))
    if not row.has("answer") and any(isinstance(reply, dict) and not is_reply_turn(reply) for reply in replies):
        row.assigned["answer"] = row.names("response")
    value, name = row.get("answer")
    if name == "gt" and isinstance(value, str) and value.startswith("["):
        with suppress(BadField):
            value = parse_if_string(value, name)
    items = value if isinstance(value, list) else [value]
    if "answer" in row.assigned or any(isinstance(item, dict) for item in items):  # A label or an object is kept whole.
        answers = [text] if (text := as_answer(value, name).strip()) else []
    else:
        answers = [final_answer(text) for item in items if (text := as_answer(item, name)).strip()]
    if value is not None and not answers and name != "gt":  # MiniMind leaves gt empty where a reward model scores.
        raise SkipRecord("no answer")
    if not row.has("answer"):
        answers = _answer_in_reply(row, conversation)
    return Problem(prompt_messages(conversation), answers, conversation.tools)


def lacks_prompt(row: Row) -> bool:
    """TRL's data has an empty user message where an environment writes the prompt."""
    return not any(turn["role"] == "user" and turn["content"].strip() for turn in _prompt_turns(row))


def read_without_prompt(row: Row) -> Problem:
    system = [turn for turn in _prompt_turns(row) if turn["role"] == "system"]
    conversation = add_system_and_tools(row, Conversation(system))
    answer = as_answer(*row.get("answer")).strip() if row.has("answer") else ""
    return Problem(conversation.messages, [answer] if answer else [], conversation.tools)


def _prompt_turns(row: Row) -> list[Message]:
    """This only looks, so the row's fields can still be read afterwards."""
    name = next(iter(row.names("messages") or row.names("prompt")), None)
    value = select(row.fields, name) if name else None
    if is_blank(value):
        return []
    turns = try_read_turns(value, str(name))
    return turns.messages if turns else [{"role": "user", "content": str(value)}]


def _answer_in_reply(row: Row, conversation: Conversation) -> list[str]:
    """Return the answer in a row's own reply, if most of the file's replies have one. Prose cannot be checked."""
    name = next(iter(row.names("response") or row.names("messages")), "")
    if not _has_answers(row.preview, normalize_name(name)):
        return []
    return _checkable_answer(row.get("response")[0] if row.has("response") else conversation.messages)


@lru_cache(maxsize=1)
def _has_answers(preview: Preview, name: str) -> bool:
    values = preview.columns.get(name, [])
    return 2 * sum(bool(_checkable_answer(value)) for value in values) > len(values)


def _checkable_answer(value: object) -> list[str]:
    """Return the answer of a reply, or of the last of some turns, if it marks one or is nothing else."""
    try:
        turns = try_read_turns(value, "")
        last = turns.messages[-1] if turns else Message(role="assistant", content=as_text(value, ""))
    except (BadField, IndexError):  # A reward of the user's own needs no reply, so this may be anything.
        return []
    reply = last["content"].rpartition("</think>")[2].strip()
    has_answer = ANSWER_LINE.search(f"\n{reply}") or BOXED.search(reply) or BARE_ANSWER.fullmatch(reply)
    return [final_answer(reply)] if has_answer and last["role"] == "assistant" and "tool_calls" not in last else []


def final_answer(text: str) -> str:
    """Return the answer after #### or in \\boxed{}, or else the whole text. A number loses its commas and any .0."""
    text = str((ANSWER_LINE.findall(f"\n{text}") or BOXED.findall(text) or [text])[-1]).strip()
    if re.fullmatch(r"-?(\d+|\d{1,3}(,\d{3})+)(\.\d+)?", text):
        return re.sub(r"\.0+$", "", text.replace(",", ""))
    return text


def has_annotations(reply: str) -> bool:
    return "####" in reply and bool(ANSWER_LINE.search(reply) and ANNOTATION.search(reply))


def without_annotations(conversation: Conversation, as_calls: bool) -> Conversation:
    """Remove the last reply's annotations, or turn each into a call to the calculator and its result."""
    *messages, reply = conversation.messages
    if not as_calls:
        return Conversation([*messages, {**reply, "content": ANNOTATION.sub("", reply["content"])}], conversation.tools)
    *pieces, rest = ANNOTATION.split(reply["content"])
    for text, expression, result in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        calls = [tool_call("calculate_math", {"expression": expression})]
        turn: Message = {"role": "assistant", "content": text.rstrip(), "tool_calls": calls}
        messages += [turn, {"role": "tool", "content": _format_result(result)}]
    return Conversation([*messages, {"role": "assistant", "content": rest}], conversation.tools or [CALCULATOR])


def _format_result(result: str) -> str:
    """Return an annotation's result as the calculator tool would write it."""
    try:
        value = Fraction(result.replace(",", ""))
    except (ValueError, ZeroDivisionError):
        raise BadField("a calculator annotation", f"gives {result!r}, which is not a number") from None
    return str(value) if value.denominator == 1 else f"{float(value):.10g}"
