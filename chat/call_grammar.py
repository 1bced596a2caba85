"""Write the grammar of a model's tool calls, in the layout that its chat template gives them.

Most families write the arguments as one JSON object, which llguidance compiles whole. The others write each argument
by itself, and some of them have no JSON quotes around a string, so there the schema is translated here.
"""

import json
import re
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from ..base.errors import UserError
from ..text.call_syntax import takes_text
from ..text.dialect import TOOLS, Dialect, calling
from ..text.messages import Message, ToolSchema, tool_call
from .json_schema import Schema, json_rule, literal, schema_rule

MAX_PROPERTIES = 200
NAME = r"[\w.-]+"  # The names of tools and arguments that can be read back where they have no quotes.
TYPES = ("string", "number", "boolean", "null", "array", "object")
DEFINITIONS = ("$defs", "definitions")
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", *DEFINITIONS}
UNTRANSLATED = {"allOf", "prefixItems", "patternProperties", "minProperties", "maxProperties"}
UNIONS = ("$ref", "anyOf", "oneOf")
# What the parts of a schema's pattern become in a grammar, whose own classes would take all of Unicode.
IN_LARK = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}


class CallLayout(NamedTuple):
    """The text around the names and values of tool calls. The examples are those of <|call|>[f(a=1, b="x"), g()]."""

    opening: str  # <|call|>[
    before_arguments: str  # (
    no_arguments: str  # What stands there in a call that has none.
    after_key: str  # =
    quote: str  # "
    after_value: str  # Only XML closes a value.
    between_arguments: str  # ,
    between_calls: str | None  # ), or None if the template writes only one call.
    closing: str  # )]

    @property
    def is_json(self) -> bool:
        return self.before_arguments.endswith('{"')


def call_layout(dialect: Dialect) -> CallLayout:
    """Find the layout by having the template write calls whose names and values are known."""
    one = re.fullmatch(
        r"(.*?)probe_call(.*?)count(.*?)2(.*?)text(.*?)a b(.*)", _written(dialect, calling(1)), re.DOTALL
    )
    if not one:
        raise UserError("This model's template lays out tool calls in a way that no grammar can be made from.")
    opening, before_arguments, after_key, comma, before_text, after_text = one.groups()
    quote = before_text.removeprefix(after_key)
    tail = after_text.removeprefix(quote)
    after_value = commonprefix([comma, tail])  # noqa: RUF071  These are not paths.
    closing = tail.removeprefix(after_value)
    bare = _written(dialect, {**calling(1), "tool_calls": [tool_call("probe_call", {})]})
    no_arguments = bare.partition("probe_call")[2].removesuffix(closing)
    between_calls = None
    if dialect.supports_parallel_calls:
        after_first = _written(dialect, calling(2)).partition(f"a b{quote}{after_value}")[2]
        between_calls = after_first.partition("probe_call")[0]
    comma = comma.removeprefix(after_value)
    return CallLayout(
        opening, before_arguments, no_arguments, after_key, quote, after_value, comma, between_calls, closing
    )


def _written(dialect: Dialect, reply: Message) -> str:
    return dialect.as_generated(reply, TOOLS).strip()


def call_rules(layout: CallLayout, tools: Mapping[str, ToolSchema], parallel: bool) -> str:
    """Return the rules of `calls`, which is one call or several. Each tool's key is its place, for messages."""
    rules: list[str] = []
    calls = [_call(layout, tool["function"], place, rules) for place, tool in tools.items()]
    skipped = int(layout.is_json)  # The object's closing brace belongs to the JSON.
    more = f"({literal(layout.between_calls[skipped:])} call)*" if parallel and layout.between_calls else ""
    opening = literal(layout.opening)
    closing = literal(layout.closing[skipped:])
    return "\n".join([f"calls: {opening} call {more} {closing}", f"call: {' | '.join(calls)}", *rules])


def _call(layout: CallLayout, function: dict[str, Any], place: str, rules: list[str]) -> str:
    """Return the expression for one call, from its name on. A function takes only the arguments that it lists."""
    place = f"{place}.function.parameters"
    parameters = function.get("parameters") or {"properties": {}}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise UserError(f'{place} must be a schema of the type "object".')
    closed = {"additionalProperties": False} if "properties" in parameters else {}
    parameters = {"type": "object"} | closed | parameters
    whole = schema_rule(parameters, place)  # This also checks the schema.
    name = function["name"]
    if layout.is_json:
        escaped = json.dumps(name, ensure_ascii=False)[1:-1]
        return f"{literal(escaped + layout.before_arguments[:-2])} {whole}"
    _check_name(name, place)
    return f"{literal(name)} {_Translator(layout, parameters, rules).arguments(place)}"


class _Translator:
    """Turns one checked schema into expressions, and adds the rules that they use to `rules`."""

    def __init__(self, layout: CallLayout, root: Schema, rules: list[str]) -> None:
        self._layout = layout
        self._root = root
        self._rules = rules
        self._names: dict[str, str] = {}  # The rule of each schema that has been seen.

    def arguments(self, place: str) -> str:
        layout = self._layout
        _refuse(self._root.keys() & {*UNTRANSLATED, *UNIONS, "enum", "const"}, place)
        choices = [] if self._root.get("required") else [literal(layout.no_arguments)]
        if members := self._members(self._root, place):
            choices.append(f"{literal(layout.before_arguments)} {members}")
        return _any_of(choices)

    def _members(self, schema: Schema, place: str) -> str:
        """Return the expression for one or more of an object's properties, in order, or "" if it has none."""
        layout = self._layout
        required = schema.get("required", [])
        properties = dict(schema.get("properties", {}))
        properties |= {key: schema.get("additionalProperties", True) for key in required if key not in properties}
        if len(properties) > MAX_PROPERTIES:
            raise UserError(f"{place} has more than {MAX_PROPERTIES} properties. Give the tool fewer.")
        members = []
        for key, inner in properties.items():
            _check_name(key, place)
            if inner is not False:
                value = self._argument({} if inner is True else inner, f"{place}.properties.{key}")
                members.append((self._add("member", f"{literal(key + layout.after_key)} {value}"), key in required))
        comma = literal(layout.between_arguments)
        later = [f"({comma} {member}){'' if is_required else '?'}" for member, is_required in members]
        choices = []
        for index, (member, is_required) in enumerate(members):  # Any can come first, up to the first required one.
            choices.append(" ".join([member, *later[index + 1 :]]))
            if is_required:
                break
        return _any_of(choices) if choices else ""

    def _argument(self, schema: Schema, place: str) -> str:
        quote = self._layout.quote
        is_json = quote in ('"', "'") if quote else not takes_text(schema)
        if is_json:
            return f"{self._json(schema, place)} {literal(self._layout.after_value)}"
        return self._value(schema, place)

    def _json(self, schema: Schema, place: str) -> str:
        definitions = {key: self._root[key] for key in DEFINITIONS if key in self._root}
        if '"$ref"' not in json.dumps(schema):
            return json_rule(schema)
        for target in re.findall(r'"\$ref": "([^"]*)"', json.dumps([schema, definitions])):
            self._resolve(json.loads(f'"{target}"'), place)
        return json_rule({**schema, **definitions})

    def _value(self, schema: Schema | bool, place: str) -> str:
        """Return the rule for a value whose strings have no JSON quotes. A schema may refer to itself."""
        key = json.dumps(schema)
        if key not in self._names:
            index = len(self._rules)
            name = self._names[key] = self._add("value", "")
            choices = self._choices(schema if isinstance(schema, Mapping) else {}, place)
            self._rules[index] = f"{name}: {_any_of(choices)}"
        return self._names[key]

    def _choices(self, schema: Schema, place: str) -> list[str]:
        _refuse(schema.keys() & UNTRANSLATED, place)
        if union := next((keyword for keyword in UNIONS if keyword in schema), None):
            _refuse(schema.keys() - ANNOTATIONS - {union}, place)
            inner = [self._resolve(schema[union], place)] if union == "$ref" else schema[union]
            return [self._value(each, f"{place}.{union}") for each in inner if each is not False]
        has_quotes = bool(self._layout.quote)  # Without them, all but null would be read back as a string.
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            readable = [value for value in values if has_quotes or isinstance(value, str | None)]
            spelled = [literal(self._spell(value) + self._layout.after_value) for value in readable]
            return [self._add("ENUM", _any_of(spelled))]  # One terminal, since the parser limits its alternatives.
        types = schema.get("type", TYPES)
        types = [types] if isinstance(types, str) else types
        return [self._typed(schema, kind, place) for kind in types if has_quotes or kind in ("string", "null")]

    def _typed(self, schema: Schema, kind: str, place: str) -> str:
        layout = self._layout
        comma = literal(layout.between_arguments)
        if kind == "string":
            return self._string(schema, place)
        if kind == "array":
            _refuse({"items"} if isinstance(schema.get("items"), list) else set(), place)
            least, most = schema.get("minItems", 0), schema.get("maxItems")
            if most == 0 or schema.get("items") is False:
                return '"[" "]"'
            item = self._value(schema.get("items", True), f"{place}.items")
            more = "" if most == 1 else f"({comma} {item}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
            return f'"[" ({item} {more}){"" if least else "?"} "]"'
        if kind == "object":
            members = self._members(schema, place)
            if not (members or schema.get("additionalProperties") is False):
                value = self._value(schema.get("additionalProperties", True), f"{place}.additionalProperties")
                member = f"/{NAME}/ {literal(layout.after_key)} {value}"
                members = f"{member} ({comma} {member})*"
            return f'"{{" ({members or literal("")}){"" if schema.get("required") else "?"} "}}"'
        scalar = {key: value for key, value in schema.items() if key not in ("items", "properties", "required")}
        return f"{self._json(scalar | {'type': kind}, place)} {literal(layout.after_value)}"

    def _string(self, schema: Schema, place: str) -> str:
        """Return a terminal for a string and the mark that ends it, since the lexer cannot go back over that mark."""
        _refuse(schema.keys() & {"format"}, place)
        end = self._layout.quote + self._layout.after_value
        mark = literal(end[end.index("<") : end.index(">") + 1])
        parts = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
        parts.append(f"~(/(?s:.*)/ {mark} /(?s:.*)/)")
        if pattern := schema.get("pattern"):  # In JSON Schema, a pattern may match any part of the string.
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") else "(?s:.*)"
            escaped = re.sub(r"\\.|[/\n]", lambda part: IN_LARK.get(part[0], part[0]), pattern)
            parts.append(f"/{before}{escaped}{after}/")
        return f"{literal(self._layout.quote)} " + self._add("STRING", f"({' & '.join(parts)}) {literal(end)}")

    def _spell(self, value: Any) -> str:
        layout = self._layout
        if isinstance(value, str):
            return layout.quote + value + layout.quote
        if isinstance(value, list):
            return f"[{layout.between_arguments.join(map(self._spell, value))}]"
        if isinstance(value, dict):
            members = (key + layout.after_key + self._spell(inner) for key, inner in value.items())
            return f"{{{layout.between_arguments.join(members)}}}"
        return json.dumps(value)

    def _resolve(self, reference: str, place: str) -> Any:
        section, _, name = reference.removeprefix("#/").partition("/")
        if section not in DEFINITIONS or name not in self._root.get(section, {}):
            raise UserError(f"{place} has a $ref to {reference[:80]}. This model's tool calls need it to be in $defs.")
        return self._root[section][name]

    def _add(self, kind: str, expression: str) -> str:
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name


def _any_of(choices: list[str]) -> str:
    return f"({' | '.join(choices)})" if choices else r"/[^\s\S]/"  # The latter matches nothing.


def _check_name(name: str, place: str) -> None:
    if not re.fullmatch(NAME, name):
        raise UserError(f"{place}: this model's tool calls cannot hold the name {name!r:.80}. Use letters and digits.")


def _refuse(keywords: set[str], place: str) -> None:
    if keywords:
        raise UserError(f"{place}.{min(keywords)} is not supported there in this model's tool calls. Leave it out.")
