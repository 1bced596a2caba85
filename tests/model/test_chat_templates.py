"""Every chat template that trl ships trains the right tokens, or is replaced, and its replies can be read back."""

from dataclasses import replace
from functools import cache

import pytest
from chat_templates import NAMES, with_template

from kindling.chat.reply import ReplyParser
from kindling.text.dialect import dialect_of
from kindling.text.messages import tool_call
from kindling.text.renderer import Renderer
from kindling.text.replacement import what_is_lost, with_default_template, with_extended_template
from support import exchange

TYPES = {"thing": "string", "code": "string", "rooms": "array", "loud": "boolean", "times": "integer"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": "."} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Find it.", "parameters": PARAMETERS}}]
ROPE = tool_call("find", {"code": "12", "loud": True, "rooms": ["a, b", 2], "thing": "a rope (red)", "times": 3})
LAMP = tool_call("find", {"thing": "灯"})


def reply(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def result(content):
    return {"role": "tool", "content": content}


SYSTEM = {"role": "system", "content": "Be brief."}
THOUGHTS = [reply("One.", reasoning_content="Hm."), reply("Two.", reasoning_content="So.")]
TWO_CALLS = reply("Wait.", tool_calls=[ROPE, LAMP])
CONVERSATIONS = {
    "turns": ([SYSTEM, *exchange("Q1", "One.", "Q2", "Two.", "Q3", "Three.")], []),
    "thinking": ([*exchange("Q1"), THOUGHTS[0], *exchange("Q2"), THOUGHTS[1]], []),
    "tools": ([*exchange("Q1"), reply(tool_calls=[ROPE]), result("R1"), reply("One."), *exchange("Q2", "Two.")], TOOLS),
    "parallel": ([*exchange("Q1"), TWO_CALLS, result("R1"), result("R2"), reply("One.")], TOOLS),
}


def fitted(tokenizer, messages, tools):
    """Return the tokenizer that training would use, and what became of its template."""
    return widened(tokenizer) if what_is_lost(dialect_of(tokenizer), messages, tools) else (tokenizer, "kept")


@cache
def widened(tokenizer):
    extended = with_extended_template(tokenizer)
    return (extended, "extended") if extended else (with_default_template(tokenizer), "replaced")


def trained_replies(examples):
    """Yield each run of trained tokens, with all the tokens before it."""
    for ids, mask in examples:
        starts = [index for index in range(len(ids)) if mask[index] and not mask[index - 1]]
        for start in starts:
            yield ids[:start], ids[start : [*mask, False].index(False, start)]


@cache
def check_streaming(parser, has_tools, text):
    """Nothing that a stream has sent is taken back."""
    parser = replace(parser, tools=TOOLS if has_tools else None)
    whole = parser.parse(text)
    for end in range(len(text)):
        partial = parser.parse(text[:end], finished=False)
        assert whole.content.startswith(partial.content)
        assert whole.reasoning.startswith(partial.reasoning)


def check_training(tokenizer, messages, tools):
    renderer = Renderer(tokenizer)
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for turn, (prompt, ids) in zip(turns, trained_replies(renderer.examples(messages, tools)), strict=True):
        switches = (None, True) if "reasoning_content" in messages[turn] else (None,)
        assert any(prompt == renderer.prompt(messages[:turn], tools, thinking) for thinking in switches)
        assert [token in tokenizer.stop_ids for token in ids] == [False] * (len(ids) - 1) + [True]
        seen = tokenizer.decode(prompt)
        assert all(message["content"] in seen for message in messages[:turn] if message["role"] != "assistant")

        text = b"".join(tokenizer.output_bytes[token] for token in ids).decode()
        parser = ReplyParser.after(tokenizer, prompt, tools)
        parsed = parser.parse(text)
        assert parsed.message() | {"content": parsed.content.rstrip()} == messages[turn], text
        check_streaming(replace(parser, tools=None), bool(tools), text)

        if calls := messages[turn].get("tool_calls"):  # The results can follow the sampled ids.
            answered = messages[: turn + 1 + len(calls)]
            results = renderer.ids_after_reply(answered, tools)
            assert "R1" in tokenizer.decode(results)
            if not messages[turn]["content"]:  # Gemma 4 later moves a reply's text to after the results.
                assert renderer.prompt(answered, tools)[-len(results) :] == results


@pytest.mark.parametrize("name", NAMES)
def test_each_reply_is_trained_after_its_own_prompt_and_reads_back(name):
    for messages, tools in CONVERSATIONS.values():
        check_training(fitted(with_template(name), messages, tools)[0], messages, tools)
    second_turn = Renderer(with_template(name)).prompt(CONVERSATIONS["thinking"][0][:3])
    assert "Q2" in with_template(name).decode(second_turn)


def test_only_templates_that_cannot_write_plain_turns_lose_them():
    """Without this, the test above would also pass if every template were replaced."""
    outcomes = {name: fitted(with_template(name), *CONVERSATIONS["turns"])[1] for name in NAMES}
    replaced = [name for name, outcome in outcomes.items() if outcome == "replaced"]
    assert all(name.startswith(("gptoss", "muse")) for name in replaced)
    assert [outcomes[name] for name in ("gemma3", "gemma", "gptoss")] == ["kept", "extended", "replaced"]
