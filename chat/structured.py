"""Structured output: a reply that must be JSON under a schema, or must call a tool. It may think first."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..base.errors import UserError
from ..model.inference.constraints import Grammar
from ..text.dialect import QUESTION
from ..text.messages import ToolCall, ToolSchema
from ..text.renderer import Renderer
from ..text.tokenizer import Tokenizer
from .call_grammar import call_layout, call_rules
from .json_schema import Schema, check_size, literal, schema_rule
from .reply import ReplyParser, ReplyParts


@dataclass(frozen=True)
class Structure:
    """What a reply may be: JSON that follows a schema, tool calls, or either."""

    json_rule: str | None = None
    call_rules: str | None = None
    tools: Sequence[ToolSchema] = ()

    def grammar(self, tokenizer: Tokenizer, parser: ReplyParser | None = None, may_think: bool = False) -> Grammar:
        """Compile the grammar of the replies that `parser` reads. `may_think` lets them open their own reasoning."""
        parser = parser or ReplyParser()
        marks = parser.form.reasoning
        start = ""
        if parser.thinking:
            start = "thought"
        elif may_think:
            start = f"({literal(marks.start)} thought)?"
        if parser.form.leading_space or not tokenizer.is_byte_level:  # Such a model is used to beginning with a space.
            start += r" /[ \n]/?"
        answers = filter(None, [self.json_rule, self.call_rules and "calls"])
        rules = [
            f"start: {start} ({' | '.join(answers)})",
            f"reasoning[lazy]: /(?s:.*)/ {literal(marks.end)}",
            r"thought: reasoning /\n{1,2}/?",
            self.call_rules or "",
        ]
        return Grammar(tokenizer, "\n".join(rules))

    def prepare(self, renderer: Renderer, prompt: list[int], thinking: bool | None) -> tuple[ReplyParser, Grammar]:
        """Return the parser and the grammar for replies to `prompt`, which was rendered with the switch `thinking`."""
        parser = StructuredParser.after(renderer.tokenizer, prompt, self.tools)
        # The model may open its own reasoning, as Qwen3 does, unless its prompt forbids that.
        may_think = renderer.prompt([QUESTION], thinking=thinking) != renderer.prompt([QUESTION], thinking=False)
        return parser, self.grammar(renderer.tokenizer, parser, may_think)


class StructuredParser(ReplyParser):
    """Parses replies that follow a grammar. They are JSON or calls, never both, so marks inside strings stay text."""

    def parse(self, text: str, finished: bool = True) -> ReplyParts:
        reply = ReplyParser(self.form, self.thinking).parse(text, finished)
        rest = reply.content.lstrip()
        start = self.form.calls.start or "{"
        if not (self.tools and start.startswith(rest[: len(start)])):
            return replace(reply, content=rest)
        if not finished:
            return ReplyParts(reply.reasoning)
        calls = []
        while found := self._first_block(rest):
            calls += [json.dumps(call["function"], ensure_ascii=False) for call in found[0]]
            rest = found[1].lstrip()
        return ReplyParts(reply.reasoning, rest, calls, self.form.calls)  # A call that was cut off stays as content.

    def _first_block(self, text: str) -> tuple[list[ToolCall], str] | None:
        """Return the calls of the shortest block that can be read at the start of `text`, and the text after it."""
        form = self.form.calls
        tools = self.tools or ()
        if not text.startswith(form.start):
            return None
        text = text.removeprefix(form.start)
        mark = form.end or form.start
        ends = [match.start() for match in re.finditer(re.escape(mark), text)] if mark else []
        names = [tool["function"]["name"] for tool in tools]
        for end in [*ends, len(text)]:
            calls = form.parse(text[:end], tools)
            if calls and all(call["function"]["name"] in names for call in calls):
                return calls, text[end + len(form.end) :]
        return None


def reply_structure(
    renderer: Renderer,
    schema: Schema | None,
    tools: Sequence[ToolSchema] = (),
    must_call: bool | str = False,
    parallel_calls: bool = True,
    place: str = "json_schema",
) -> Structure | None:
    """Check the schemas, and return a chat reply's structure, or None if the reply is free.

    `must_call` is True to require a call, or the name of the one tool to call once. `place` names `schema` in messages.
    """
    if schema is None and not must_call:
        return None
    json_rule = None if schema is None else schema_rule(schema, place)
    is_named = isinstance(must_call, str)
    chosen = {f"tools[{index}]": tool for index, tool in enumerate(tools)}
    if is_named:
        chosen = {key: tool for key, tool in chosen.items() if tool["function"]["name"] == must_call}
    if must_call and not chosen:
        raise UserError("tool_choice asks for a tool that is not in tools.")
    if not chosen:
        return Structure(json_rule)
    renderer.require_tools()
    check_size([tool["function"].get("parameters") for tool in chosen.values()], "tools")
    rules = call_rules(call_layout(renderer.dialect), chosen, parallel_calls and not is_named)
    return Structure(None if must_call else json_rule, rules, list(chosen.values()))


def text_grammar(tokenizer: Tokenizer, schema: Schema | None, place: str = "json_schema") -> Grammar | None:
    """Return the grammar for continuing plain text with JSON that follows the schema, if there is one."""
    return None if schema is None else Structure(schema_rule(schema, place)).grammar(tokenizer)
