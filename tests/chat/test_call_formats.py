"""A call in each family's own format is read by chat, rollouts, evaluation and the server."""

import json
from dataclasses import replace

import pytest
from chat_templates import with_template
from fastapi.testclient import TestClient

from kindling.app.server.engine import Engine
from kindling.app.server.routes import make_app
from kindling.chat.conversation import Assistant
from kindling.chat.tools import Toolbox, calculate_math
from kindling.dataset.records import Conversation, Problem
from kindling.eval.client import LocalClient
from kindling.eval.episodes.episode import RolloutRequest, sample_episodes
from kindling.eval.episodes.rewards import is_well_formed
from kindling.model.inference.completion import Completion
from kindling.model.inference.sampling import Sampling
from kindling.model.inference.scheduler import Scheduler
from kindling.text.messages import CALCULATOR
from kindling.text.renderer import Renderer, Span
from kindling.text.reply_format import CALL_FORMATS
from parrot import CALL, RESULT
from support import exchange, random_model

FUNCTION = '"name": "calculate_math", "arguments": {"expression": "6*7"}'
WRITTEN = {
    "qwen2_5": f"<tool_call>\n{{{FUNCTION}}}\n</tool_call>",  # Granite and SmolLM3 write the same.
    "qwen3_5_nothink": "<tool_call>\n<function=calculate_math>\n<parameter=expression>\n6*7\n</parameter>\n"
    "</function>\n</tool_call>",
    "gemma4": '<|tool_call>call:calculate_math{expression:<|"|>6*7<|"|>}<tool_call|>',
    "lfm2": '<|tool_call_start|>[calculate_math(expression="6*7")]<|tool_call_end|>',
    "olmo3_instruct": '<function_calls>calculate_math(expression="6*7")</function_calls>',
    "phi4_mini": f"<|tool_call|>[{{{FUNCTION}}}]<|/tool_call|>",
    "mistral_medium_3_5": '[TOOL_CALLS]calculate_math[ARGS]{"expression": "6*7"}',
    "llama3_2": '{"name": "calculate_math", "parameters": {"expression": "6*7"}}',
}
QUESTION = exchange("multiply")
ANSWER = {"role": "assistant", "content": "It is 42."}
SAMPLING = Sampling(max_new_tokens=200)


@pytest.fixture(params=WRITTEN)
def model(request, monkeypatch):
    """A model with the family's template. Whatever it samples, it writes the call, and then answers the result."""
    vocabulary = with_template(request.param)
    replies = (WRITTEN[request.param], ANSWER["content"])
    call, answer = (ids for ids, _ in Renderer(vocabulary).encode([[Span(text, in_loss=True)] for text in replies]))
    append = Completion.append

    def append_scripted(completion, _, model):
        script = answer if "42" in vocabulary.decode(completion.prompt[-40:]) else call
        append(completion, [*script, vocabulary.stop_ids[0]][len(completion.ids)], model)

    monkeypatch.setattr(Completion, "append", append_scripted)
    return replace(random_model(vocab_size=len(vocabulary), max_position_embeddings=2048), tokenizer=vocabulary)


def test_a_call_is_read_everywhere(model):
    assistant = Assistant(model, SAMPLING, Toolbox([calculate_math]))
    answer = assistant.stream(QUESTION)
    assert "".join(text for kind, text in answer if kind == "content") == ANSWER["content"]
    assert answer.messages == [CALL, RESULT, ANSWER]

    request = RolloutRequest(Problem(QUESTION, ["42"]), assistant, 0)
    [[episode]] = sample_episodes(Scheduler(model, record_log_probs=True), [request], 1)
    assert (episode.messages, is_well_formed(episode)) == ([CALL, RESULT, ANSWER], True)

    assert LocalClient(model).ask([Conversation(QUESTION, [CALCULATOR])], SAMPLING) == [CALL]

    with Engine(model, 1, 1) as engine:
        body = {"messages": QUESTION, "tools": [CALCULATOR], "stream": True}
        stream = TestClient(make_app(engine, "model", SAMPLING)).post("/v1/chat/completions", json=body).text
    deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in stream.splitlines() if line.startswith("data: {")]
    assert not any(delta.get("content") for delta in deltas)
    assert deltas[-1]["tool_calls"][0]["function"] == {"name": "calculate_math", "arguments": '{"expression": "6*7"}'}


def test_the_server_keeps_a_malformed_call_as_text_and_can_stop_after_one_call(monkeypatch):
    vocabulary, call = with_template("qwen2_5"), WRITTEN["qwen2_5"]
    model = replace(random_model(vocab_size=len(vocabulary), max_position_embeddings=2048), tokenizer=vocabulary)
    text = f"So.\n{call}\n<tool_call>\nnone\n</tool_call>"
    ((ids, _),) = Renderer(vocabulary).encode([[Span(text, in_loss=True)]])
    script, append = [*ids, vocabulary.stop_ids[0]], Completion.append
    monkeypatch.setattr(Completion, "append", lambda self, _, model: append(self, script[len(self.ids)], model))
    with Engine(model, 1, 1) as engine:
        client = TestClient(make_app(engine, "model", SAMPLING))
        whole, single, stream = (
            client.post("/v1/chat/completions", json={"messages": QUESTION, "tools": [CALCULATOR], **fields})
            for fields in ({}, {"parallel_tool_calls": False}, {"stream": True})
        )
    whole, single = (response.json()["choices"][0]["message"] for response in (whole, single))
    deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in stream.iter_lines() if line.startswith("data: {")]
    assert whole["content"] == "So.\n<tool_call>\nnone\n</tool_call>"
    assert "".join(delta.get("content", "") for delta in deltas) == whole["content"]
    assert (len(whole["tool_calls"]), len(single["tool_calls"]), single["content"]) == (1, 1, "So.")


@pytest.mark.parametrize("form", CALL_FORMATS, ids=lambda form: form.name)
def test_a_malformed_call_is_never_an_exception_or_code_that_runs(form):
    for block in ("", "{", "[" * 5000, "f(x=open('made', 'w'))", "f(x={1, 2})", "call:f{x:NaN}", '{"name": 1}', "f(1"):
        assert form.parse(block, [CALCULATOR]) == []
