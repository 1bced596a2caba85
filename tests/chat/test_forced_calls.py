"""A forced tool call is written in the model's own format, reads back, and has valid arguments."""

import json
from dataclasses import replace
from functools import cache

import jsonschema
import numpy as np
import pytest
from chat_templates import with_marks, with_template

from kindling.base.errors import UserError
from kindling.chat.structured import reply_structure
from kindling.text.messages import tool_call
from kindling.text.renderer import Renderer
from kindling.text.reply_format import CALL_FORMATS
from support import exchange

TEMPLATES = ["qwen3", "qwen3_5_think", "glm4moe", "glm5", "lfm2", "lfm2_2_5", "olmo3_instruct", "gemma4"]
TEMPLATES += ["mistral_medium_3_5", "phi4_mini", "llama3_2", "functiongemma"]
SHORT = {"type": "string", "maxLength": 6}
ROOM = {"type": "object", "properties": {"floor": {"type": "integer", "minimum": -1, "maximum": 9}, "name": SHORT}}
PROPERTIES = {
    "code": {"type": "string", "pattern": r"^\d{2}/[a-c]$"},
    "from": {"type": "string", "enum": ["here", "那里"]},
    "loud": {"type": "boolean"},
    "note": {"anyOf": [SHORT, {"type": "null"}]},
    "rooms": {"type": "array", "items": {"$ref": "#/$defs/room"}, "minItems": 1, "maxItems": 2},
    "weight": {"type": "number", "minimum": 0, "maximum": 1},
}
DEFINITIONS = {"room": ROOM | {"required": ["name"], "additionalProperties": False}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["loud", "rooms"], "$defs": DEFINITIONS}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "description": ".", "parameters": parameters}}


TOOLS = [tool("find", PARAMETERS), tool("find-all", {"type": "object", "properties": {}})]


@cache
def renderer_for(name):
    if name != "functiongemma":
        return Renderer(with_template(name))
    marks = {"<|tool_call>": "<start_function_call>", "<tool_call|>": "<end_function_call>", '<|"|>': "<escape>"}
    gemma = with_template("gemma4")
    template = gemma.template
    for old, new in marks.items():
        template = template.replace(old, new)
    return Renderer(with_marks(template, [*gemma.control, *marks.values()]))


def prepared(name, tools=TOOLS, must_call=True, schema=None):
    """Return the parser and the grammar, after any reasoning that the prompt opens."""
    renderer = renderer_for(name)
    structure = reply_structure(renderer, schema, tools, must_call)
    parser, _ = structure.prepare(renderer, renderer.prompt(exchange("Go")), False)
    parser = replace(parser, thinking=False)
    return parser, structure.grammar(renderer.tokenizer, parser)


def random_reply(name, grammar, rng):
    """Return a text that the grammar allows. Punctuation and marks are favored, since they could end a string."""
    tokenizer = renderer_for(name).tokenizer
    weights = np.array([1 if data.strip().isalpha() else 5 for data in tokenizer.output_bytes])
    constraint, data = grammar.start(), b""
    while True:
        chances = weights * constraint.allowed_tokens()
        token = int(rng.choice(len(chances), p=chances / chances.sum()))
        if token in tokenizer.stop_ids:
            return data.decode()
        constraint.advance(token)
        data += tokenizer.output_bytes[token]


def test_every_format_has_a_template_here():
    assert {renderer_for(name).dialect.call_format for name in TEMPLATES} == set(CALL_FORMATS)


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_the_grammar_allows_is_a_valid_call(name):
    parser, grammar = prepared(name)
    rng = np.random.default_rng(0)
    seen = set()
    for _ in range(20):
        text = random_reply(name, grammar, rng)
        message = parser.parse(text).message()
        assert not message["content"], text
        assert not parser.parse(text[: len(text) // 2], finished=False).content
        for call in message["tool_calls"]:
            function = call["function"]
            seen |= {function["name"], *function["arguments"]}
            jsonschema.validate(function["arguments"], PARAMETERS if function["name"] == "find" else {"const": {}})
    assert seen == {"find", "find-all", *PROPERTIES}


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "lfm2_2_5"])  # Its quotes are not JSON's.
def test_the_tokens_that_the_model_was_trained_on_are_allowed(name):
    renderer = renderer_for(name)
    parameters = {"type": "object", "properties": {"count": {"type": "integer"}, "text": {"type": "string"}}}
    tools = [tool("find", parameters)]
    calls = [tool_call("find", {"count": 3, "text": "a rope"}), tool_call("find", {})]
    reply = {"role": "assistant", "content": "", "tool_calls": calls[: 1 + renderer.dialect.supports_parallel_calls]}
    ids, mask = renderer.examples([*exchange("Go"), reply], tools)[-1]
    structure = reply_structure(renderer, None, tools, must_call=True)
    _, grammar = structure.prepare(renderer, renderer.prompt(exchange("Go"), tools), None)
    constraint = grammar.start()
    for index in np.flatnonzero(mask):
        assert constraint.allowed_tokens()[ids[index]], renderer.tokenizer.decode(ids[: index + 1])
        constraint.advance(ids[index])


@pytest.mark.parametrize("name", ["mistral_medium_3_5", "llama3_2"])
def test_json_that_begins_like_a_call_is_content(name):
    parser, _ = prepared(name, must_call=False, schema={})
    for text in ("[1]", json.dumps({"name": "Ada", "parameters": {}})):
        assert parser.parse(text).message() == {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"day": {"type": "string", "format": "date"}}, r"tools\[0\].function.parameters.properties.day.format"),
        ({"a b": {}}, "cannot hold the name 'a b'"),
        ({"a": {"$ref": "#"}}, r"properties.a has a \$ref"),
    ],
)
def test_what_a_format_without_json_cannot_enforce_is_refused(properties, message):
    tools = [tool("find", {"properties": properties})]
    prepared("qwen3", tools)
    for name in ("gemma4", "qwen3_5_think"):
        with pytest.raises(UserError, match=message):
            prepared(name, tools)
