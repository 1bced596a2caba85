"""Structured output. A random model tries every way out of a grammar, and jsonschema is the referee."""

import json
import re
from dataclasses import replace
from functools import partialmethod

import jsonschema
import pytest

from kindling.app import api
from kindling.base.errors import UserError
from kindling.chat.conversation import Assistant
from kindling.chat.json_schema import MAX_SCHEMA_BYTES
from kindling.chat.reply import ReplyParser
from kindling.chat.structured import StructuredParser, reply_structure, text_grammar
from kindling.model import Sampling, generate
from kindling.model.inference.completion import TokenOptions
from kindling.model.inference.scheduler import Scheduler
from kindling.text.messages import CALCULATOR
from kindling.text.renderer import Renderer
from simulated import simulate
from support import kindling, random_model, refusal, tokenizer

WILD = Sampling(temperature=1, top_p=1, max_new_tokens=300, seed=0)


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


MOOD = record(mood={"enum": ["good", "坏 🦉", "a▁b", "<|im_end|>"]})
NESTED = record(
    名字={"type": "string", "maxLength": 4},
    scores={"type": "array", "items": {"$ref": "#/$defs/score"}, "minItems": 1, "maxItems": 2},
) | {"$defs": {"score": record(value={"type": "integer", "minimum": -3, "maximum": 12})}}


def run(scheduler):
    while scheduler.busy:
        scheduler.step()


def structure(*arguments, **options):
    return reply_structure(Renderer(tokenizer()), *arguments, **options)


def accepts(chosen, text, **thinking):
    """Whether the grammar allows this whole text, and then a stop token."""
    constraint = chosen.grammar(tokenizer(), **thinking).start()
    for token in tokenizer().encode(text):
        if constraint._matcher.validate_tokens([token]) == 0:
            return False
        constraint.advance(token)
    return constraint.allowed_tokens()[tokenizer().stop_ids[-1]]


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_every_reply_follows_its_schema_and_a_free_one_in_the_batch_is_unchanged(kind):
    model = random_model(kind)
    scheduler, short = Scheduler(model), replace(WILD, max_new_tokens=20)
    free = scheduler.add([7, 8], short)
    replies = []
    for schema in (MOOD, NESTED):
        options = TokenOptions(text_grammar(model.tokenizer, schema))
        replies += [(schema, scheduler.add([7, 8], WILD, stream_id=draw, options=options)) for draw in range(16)]
    run(scheduler)
    for schema, reply in replies:
        assert reply.finish == "stop"
        jsonschema.validate(json.loads(reply.text), schema)
    assert len({json.loads(reply.text)["mood"] for _, reply in replies[:16]}) > 2
    assert free.ids == generate(model, [[7, 8]], short)[0].ids
    with pytest.raises(json.JSONDecodeError):
        json.loads(free.text)


@pytest.mark.parametrize("device", ["rtx4090", "m4"])
def test_a_grammar_survives_the_padding_of_an_accelerator(device):
    model = random_model()
    options = TokenOptions(text_grammar(model.tokenizer, {"enum": [1, 2]}), top_log_probs=2)
    with simulate(device):
        scheduler = Scheduler(model)
        scheduler.add([5], Sampling(max_new_tokens=2))
        replies = [scheduler.add([7, 8], WILD, stream_id=draw, options=options) for draw in range(3)]
        run(scheduler)
    assert all(reply.text in ("1", "2") and len(reply.scored) == 2 for reply in replies)


def test_a_model_that_prefers_whitespace_still_finishes():
    model = random_model()
    blanks = {token: 100 for token, data in enumerate(model.tokenizer.token_bytes) if data.isspace()}
    scheduler = Scheduler(model)
    reply = scheduler.add([7], WILD, options=TokenOptions(text_grammar(model.tokenizer, MOOD), blanks))
    run(scheduler)
    assert reply.finish == "stop"
    assert re.match(r'\{\s+"mood"\s+:\s+"', reply.text)


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}])
def test_the_usual_layouts_of_json_are_allowed(layout):
    text = json.dumps({"名字": "悟空", "scores": [{"value": 1}, {"value": -3}]}, ensure_ascii=False, **layout)
    assert accepts(structure(NESTED), text)
    assert not accepts(structure(NESTED), text.replace("-3", "-4"))


def test_reasoning_is_free_and_comes_only_where_the_prompt_allows_it():
    chosen, answer = structure(MOOD), '{"mood": "good"}'
    thought = f"a {{ <b>\n</think>\n\n{answer}"
    assert accepts(chosen, thought, parser=ReplyParser(thinking=True))
    assert not accepts(chosen, "never closed", parser=ReplyParser(thinking=True))
    assert not accepts(chosen, f"</think>oh</think>{answer}", parser=ReplyParser(thinking=True))
    assert accepts(chosen, f"<think>{thought}", may_think=True)
    assert accepts(chosen, answer, may_think=True)
    assert not accepts(chosen, f"<think>{thought}")


@pytest.mark.parametrize(("thinking", "allowed"), [(None, True), (False, False)])
def test_a_model_that_opens_its_own_reasoning_may_unless_it_is_switched_off(thinking, allowed):
    turns = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    qwen_like = replace(tokenizer(), template=turns + "{% if enable_thinking is false %}<think></think>{% endif %}")
    grammar = structure(MOOD).prepare(Renderer(qwen_like), [7], thinking)[1]
    assert grammar.start().allowed_tokens()[qwen_like.encode("<think>")[0]] == allowed


def test_tags_inside_the_strings_of_a_call_stay_text():
    call = json.dumps({"name": "calculate_math", "arguments": {"expression": "</tool_call><tool_call>"}})
    text = "\n".join([f"<tool_call>\n{call}\n</tool_call>"] * 2)
    required = structure(None, [CALCULATOR], must_call=True)
    assert accepts(required, text)
    assert StructuredParser(tools=[CALCULATOR]).parse(text).calls == [call, call]
    assert StructuredParser(tools=[CALCULATOR]).parse(text[:30]).content == text[:30]
    assert not accepts(structure(None, [CALCULATOR], must_call="calculate_math"), text)
    assert not accepts(required, text.replace('"}}', '", "more": 1}}'))


def nested(depth):
    return record(a=nested(depth - 1)) if depth else {}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (record(a=record(b={"type": "strng"})), r"json_schema.properties.a.properties.b is .*strng"),
        (record(a={"anyOf": [{}, {"uniqueItems": True}]}), r"properties.a.anyOf\[1\] is .*uniqueItems"),
        (record(a={"items": {"pattern": "(?=a)"}}), r"properties.a.items is .*look-around"),
        (record(a={"type": "integer", "minimum": 3, "maximum": 1}), r"properties.a is .*Unsatisfiable"),
        (record(a={"oneOf": [{"type": "string"}, {"maxLength": 3}]}), r"properties.a is .*Use anyOf"),
        (record(a={"$ref": "#/$defs/b"}) | {"$defs": {"b": {"format": "zip"}}}, r"\$defs.b is .*zip"),
        (record(a={"$ref": "#/$defs/absent"}), r"properties.a.\$ref is .*does not exist"),
        (record(a={"$ref": "other.json"}), r"properties.a.\$ref points outside"),
        ({"$ref": "#"}, "No reply can follow"),
        ({"x-guidance": {"lenient": True}, "not": {}}, "x-guidance"),
        ({"enum": ["a" * MAX_SCHEMA_BYTES]}, "limit of 100,000 bytes"),
        (nested(40), "more than 64 levels"),
        ({"const": float("nan")}, "not JSON"),
        ([1], "must be a JSON Schema"),
    ],
)
def test_a_bad_schema_is_refused_with_its_place(schema, message):
    with pytest.raises(UserError, match=message):
        structure(schema).grammar(tokenizer())


def test_the_terminal_follows_a_schema_file(parrot, pretrained, tmp_path):
    file = tmp_path / "mood.json"
    file.write_text(json.dumps(MOOD))
    for model in (parrot, pretrained):
        reply = kindling("chat", load_from=model, prompt="ping", json_schema=file, tools=0, seed=0).out
        jsonschema.validate(json.loads(reply), MOOD)
        assert "cut off" in kindling("chat", load_from=model, prompt="ping", json_schema=file, max_new_tokens=2).err
    file.write_text("{")
    assert "not valid JSON" in refusal("chat", load_from=parrot, json_schema=file)
    assert "no file" in refusal("chat", load_from=parrot, json_schema="absent.json")


def test_python_calls_a_forced_tool_and_then_follows_the_schema(parrot, monkeypatch):
    def flip(heads: bool) -> str:
        """Flip a coin."""
        return f"flipped {heads}"

    model = api.load(parrot)
    # The parrot has never seen this tool, and might call it again and again.
    reluctant = TokenOptions(logit_bias={model.tokenizer.tokens.index("<tool_call>"): -100})
    monkeypatch.setattr(Assistant, "__init__", partialmethod(Assistant.__init__, options=reluctant))
    reply = api.chat(model, "ping", [flip], json_schema=MOOD, tool_choice="flip", tools=False, temperature=0)
    assert reply.messages[2]["content"] in ("flipped True", "flipped False")
    jsonschema.validate(json.loads(reply.text), MOOD)
    assert reply.finished
    jsonschema.validate(json.loads(api.generate(model, "Once", json_schema=MOOD, seed=0)), MOOD)
    with pytest.raises(UserError, match="cut off"):
        api.generate(model, "Once", json_schema=MOOD, max_new_tokens=2)
    with pytest.raises(UserError, match="tool_choice"):
        api.chat(model, "ping", tool_choice="flip")
