"""Generate conversations for SFT: a few questions in a row, typed as people type, with or without a calculator."""

import copy
from random import Random

from ...text.messages import CALCULATOR, Message, ToolSchema, tool_call
from ..records import Conversation
from . import questions
from .questions import Question

OTHER_DESCRIPTIONS = [
    "Evaluate a math expression",
    "A calculator.",
    "Compute the value of an arithmetic expression, such as 2 + 2",
]
SYSTEM_PROMPTS = ["You are a helpful assistant.", "You are Kindling.", "Answer briefly.", "Be kind and clear."]
NO_CALCULATOR = "I need my calculator for that, and I have not been given it."
# How often a three-number calculation is worked without the calculator. `kindling agent` learns to prefer the tool.
WORKED_REPLY_RATE = 0.8
TARGET_CHARS = 520  # No question is added past this length, so that conversations fit in 384 tokens.

KIND_WEIGHTS = {
    questions.fact: 8,
    questions.reading: 9,
    questions.step_by_step: 2.5,
    questions.remark: 2,
    questions.small_talk: 1.5,
    questions.unknown: 1.2,
    questions.story_request: 1,
}


def conversation(rng: Random) -> Conversation:
    tools = [_calculator(rng)] if rng.random() < 0.6 else []
    kinds = KIND_WEIGHTS | (
        {questions.arithmetic: 20, questions.calculation: 5} if tools else {questions.arithmetic: 0.5}
    )
    messages: list[Message] = [{"role": "system", "content": rng.choice(SYSTEM_PROMPTS)}] if rng.random() < 0.1 else []
    for kind in rng.choices(list(kinds), list(kinds.values()), k=4):
        if len(str(messages)) > TARGET_CHARS:
            break
        messages += exchange(rng, questions.draw(rng, kind), bool(tools))
    return Conversation(messages, tools)


def exchange(rng: Random, question: Question, has_calculator: bool) -> list[Message]:
    """Return the messages that ask and answer one question, with its punctuation and letter case varied."""
    text = question.text.rstrip("?.!") if rng.random() < 0.2 else question.text
    text = rng.choices([text, text[0].lower() + text[1:], text.lower()], [8, 1, 1])[0]
    reply: Message = {"role": "assistant", "content": question.reply}
    replies = [reply]
    if question.worked_reply and rng.random() < WORKED_REPLY_RATE:
        reply["content"] = question.worked_reply
    elif question.expression and has_calculator:
        call = tool_call("calculate_math", {"expression": question.expression})
        replies = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": question.answer or ""},
            reply,
        ]
    elif question.expression:
        reply["content"] = NO_CALCULATOR
    if rng.random() < 0.04:  # Rare enough that the model thinks aloud only when a reply is opened with <think>.
        replies[0]["reasoning_content"] = question.reasoning
    return [{"role": "user", "content": text}, *replies]


def _calculator(rng: Random) -> ToolSchema:
    """Return the calculator's schema, sometimes reworded, since other programs describe it in their own words."""
    schema = copy.deepcopy(CALCULATOR)
    if rng.random() < 0.25:
        schema["function"]["description"] = rng.choice(OTHER_DESCRIPTIONS)
    if rng.random() < 0.1:
        schema["function"]["parameters"]["properties"]["expression"]["description"] = rng.choice(OTHER_DESCRIPTIONS)
    return schema
