"""Translate a Jinja chat template into the Go template that older releases of Ollama need.

The Jinja source is never read. Small conversations are rendered with a placeholder for each field, and the text around
the placeholders becomes the Go template. Where that text depends on a condition, it is rendered both ways.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from os.path import commonprefix

from ...base.errors import UserError
from ...text.dialect import dialect_of
from ...text.messages import Message, Role, ToolSchema, tool_call
from ...text.reply_format import TAGGED_JSON
from ...text.tokenizer import Tokenizer

GO_ESCAPES = {"\\": r"\\", '"': r"\x22", "\n": r"\n"}

# A placeholder in rendered text is either the content of a turn, or a field of the template's current value.
FIRST = "KindlingFirst"
NEXT = "KindlingNext"
FIELDS = {
    "KindlingSystem": "$system",
    "KindlingContent": "$message.Content",
    "KindlingThinking": "$message.Thinking",
    '"KindlingName"': "json .Function.Name",
    '"KindlingDescription"': "json .Function.Description",
    "KindlingParameters": "json .Function.Parameters",
    "KindlingArguments": ".Function.Arguments",
}
FIELD = re.compile(f"({'|'.join(FIELDS)})")
PARAMETERS = {"type": "object", "properties": {"KindlingKey": {"type": "string"}}}
TOOL = {
    "type": "function",
    "function": {"name": "KindlingName", "description": "KindlingDescription", "parameters": PARAMETERS},
}
CALL = tool_call("KindlingName", {"KindlingKey": "value"})
# Each of these matches one whole item of a list: a tool without its wrapper, and a call.
TOOL_ITEM = re.compile('"name": "KindlingName", "description": "KindlingDescription", "parameters": KindlingParameters')
CALL_ITEM = re.compile('"name": "KindlingName", "arguments": KindlingArguments')


class GoTemplate:
    """`thinks` offers Ollama's `think` option. `bos` is text that Ollama puts before the prompt by itself."""

    def __init__(self, tokenizer: Tokenizer, thinks: bool, bos: str = "") -> None:
        self._dialect = dialect_of(tokenizer)
        self._thinks = thinks
        self._bos = bos
        # Ollama reads a call's arguments only as JSON.
        self.has_tools = self._dialect.call_format is TAGGED_JSON and self._lists_tools_first()

    def source(self, system: str = ".System", classifies: bool = False) -> str:
        """Return the template. `system` is the Go expression of the system prompt. A classifier gets one text."""
        think = "$.Think" if self._thinks else None
        tools, calls = ("$.Tools", "$message.ToolCalls") if self.has_tools else (None, None)
        reasoning = "$message.Thinking" if self._thinks else None
        after_result = 'eq $last "tool"' if self.has_tools else None
        reply = _branch([think, "gt $index $question", reasoning, calls, "$message.Content"], self._reply)
        content = _code("$message.Content")
        assistant = _branch([after_result], lambda after: _with_fields(self._header_text(after))) + reply
        user = _branch([after_result], partial(self._after_result, _turn("user", NEXT))) + content
        result = _branch([after_result], partial(self._after_result, _turn("tool", NEXT))) + content
        is_shown = 'ne .Role "system"'
        if classifies:
            is_shown = f'and (ne .Role "system") (or {tools or "false"} (ge $index $question))'
        return "\n".join(
            [
                self._declarations() + _code(f"$system := {system}"),
                '{{- $question := 0 }}{{ range $index, $message := .Messages }}{{ if eq .Role "user" }}',
                "{{- $question = $index }}{{ end }}{{ end }}",
                '{{- $last := "" }}' + _branch([think, tools, "$system"], self._head),
                "{{- range $index, $message := .Messages }}" + _code(f"if {is_shown}"),
                '{{- if eq .Role "assistant" }}' + assistant,
                '{{- else if eq .Role "tool" }}' + result,
                "{{- else }}" + user,
                "{{- end }}{{ $last = .Role }}{{ end }}",
                "{{- end }}" + _branch([think, after_result], self._generation_prompt),
            ]
        )

    def _declarations(self) -> str:
        """Return code that never runs. Ollama learns the marks of calls and reasoning from the text by these fields."""
        start, end, _ = self._dialect.marks
        calls = "{{ if .ToolCalls }}" + TAGGED_JSON.start + "{{ end }}" if self.has_tools else ""
        thinking = "{{ range .Messages }}" + start + "{{ .Thinking }}" + end + "{{ end }}" if self._thinks else ""
        return "{{ if false }}" + calls + thinking + "{{ end }}" if calls or thinking else ""

    def _head(self, think: bool, has_tools: bool, has_system: bool) -> str:
        """Return the code for all that precedes the first question."""
        takes_system = has_system and self._dialect.supports_system
        messages = [_turn("system", "KindlingSystem")] * takes_system + [_turn("user", FIRST)]
        text = self._render(messages, think, has_tools).partition(FIRST)[0].removeprefix(self._bos)
        if has_system and not takes_system:
            text += "KindlingSystem\n\n"
        return _with_list(text, TOOL_ITEM, "$.Tools")

    def _header_text(self, after_result: bool) -> str:
        """Return the text from the end of a question or a result to where the reply's own text begins."""
        history = _history(after_result)
        replied = self._between([*history, _turn("assistant", NEXT), _turn("user", "?")], think=False)
        shared = commonprefix([self._between(history, think=False), replied])  # noqa: RUF071
        return shared.partition(self._dialect.marks.start)[0]

    def _reply(self, think: bool, is_current: bool, has_reasoning: bool, has_calls: bool, has_content: bool) -> str:
        """Return the code from a reply's header to the next turn's content. A current reply follows the last question.

        Many templates drop the reasoning of replies to earlier questions.
        """
        reply = _turn("assistant", "KindlingContent" if has_content or not has_calls else "")
        if has_reasoning:
            reply["reasoning_content"] = "KindlingThinking"
        following = [_turn("user", NEXT)]
        if has_calls:
            reply["tool_calls"] = [CALL, CALL]
            following = [_turn("tool", NEXT), _turn("tool", "?")]
            following += [] if is_current else [_turn("assistant", "."), _turn("user", "?")]
        text = self._between([_turn("user", FIRST), reply, *following], think)
        return _with_list(text.removeprefix(self._header_text(False)), CALL_ITEM, "$message.ToolCalls")

    def _after_result(self, turn: Message, after_result: bool) -> str:
        """Return the code between a tool's result and another turn. After a reply, `_reply` has written that text."""
        return _with_fields(self._between([*_history(True), turn], think=False)) if after_result else ""

    def _generation_prompt(self, think: bool, after_result: bool) -> str:
        return _with_fields(self._between(_history(after_result), think))

    def _lists_tools_first(self) -> bool:
        """Return whether the tools come before the first question, and tools and calls are JSON in the usual order."""
        try:
            head = self._render([_turn("user", FIRST)], think=False, has_tools=True).partition(FIRST)[0]
            calls = self._render([_turn("user", FIRST), _calling(2)], think=False)
        except UserError:
            return False
        return len(TOOL_ITEM.findall(head)) == len(CALL_ITEM.findall(calls)) == 2

    def _between(self, messages: Sequence[Message], think: bool) -> str:
        """Return the text after FIRST, up to NEXT or to the end of the prompt."""
        return self._render(messages, think).partition(FIRST)[2].partition(NEXT)[0]

    def _render(self, messages: Sequence[Message], think: bool, has_tools: bool = False) -> str:
        tools: list[ToolSchema] = [TOOL, TOOL] if has_tools else []
        text = self._dialect.render(messages, tools, True, thinking=think if self._thinks else None)
        if text.count(FIRST) != 1:
            raise UserError(
                "The model's chat template does not write each turn once, so it cannot be converted for Ollama."
            )
        text = text.replace(str(TOOL), json.dumps(TOOL))  # SmolLM3 lists tools in Python's syntax, which Go lacks.
        text = text.replace(json.dumps(PARAMETERS), "KindlingParameters")
        return text.replace(json.dumps(CALL["function"]["arguments"]), "KindlingArguments")


def go_string(text: str) -> str:
    """Return a Go string literal without quotes or unprintable characters inside, so a Modelfile can hold it."""
    escaped = (GO_ESCAPES.get(char, char if char.isprintable() else f"\\U{ord(char):08x}") for char in text)
    return '"' + "".join(escaped) + '"'


def _turn(role: Role, content: str) -> Message:
    return {"role": role, "content": content}


def _calling(count: int) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [CALL] * count}


def _history(after_result: bool) -> list[Message]:
    """Return a conversation whose last turn, a tool's result or a question, has the content FIRST."""
    return [_turn("user", "?"), _calling(1), _turn("tool", FIRST)] if after_result else [_turn("user", FIRST)]


def _branch(conditions: Sequence[str | None], write: Callable[..., str]) -> str:
    """Return code that runs `write`'s code for the values of the conditions. A condition of None is always false."""
    if not conditions:
        return write()
    condition, *others = conditions
    otherwise = _branch(others, partial(write, False))
    then = _branch(others, partial(write, True)) if condition else otherwise
    if then == otherwise:
        return then
    return _code(f"if {condition}") + then + (_code("else") + otherwise if otherwise else "") + _code("end")


def _with_list(text: str, item: re.Pattern[str], values: str) -> str:
    """Return the code for a text. If it has two items of a list, they become a loop over `values`."""
    if not (found := item.search(text)):
        return _with_fields(text)
    before, between, after = item.split(text)
    loop = _code(f"range $place, $_ := {values}") + _code("if $place") + _with_fields(between) + _code("end")
    return _with_fields(before) + loop + _with_fields(found[0]) + _code("end") + _with_fields(after)


def _with_fields(text: str) -> str:
    """Return the code that writes a text, with a field for each placeholder."""
    return "".join(_code(FIELDS.get(piece) or go_string(piece)) for piece in FIELD.split(text) if piece)


def _code(action: str) -> str:
    return "{{ " + action + " }}"
