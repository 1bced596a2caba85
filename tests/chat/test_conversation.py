import pytest

from kindling.app.commands.export.llama_cpp import llama_server
from kindling.chat.conversation import Assistant
from kindling.chat.tools import Toolbox, calculate_math
from kindling.model import Sampling, load
from kindling.text.messages import CALCULATOR
from kindling.text.renderer import Renderer
from parrot import WITH_CALLS
from support import exchange, kindling, program, refusal


@pytest.fixture
def assistant(parrot):
    return Assistant(load(parrot), Sampling(temperature=0), Toolbox([calculate_math]), max_turns=2)


def test_a_tool_is_called_and_its_result_is_used(assistant):
    answer = assistant.stream(exchange("multiply"))
    assert [kind for kind, _ in answer][:3] == ["call", "result", "content"]
    assert answer.messages == WITH_CALLS[0][1:]
    (trained,) = Renderer(assistant.model.tokenizer).examples(WITH_CALLS[0], [CALCULATOR])
    assert answer.completion.prompt + answer.completion.ids == trained.input_ids


def test_a_batch_answers_as_each_would_alone(assistant):
    answers = assistant.answer_all([exchange(text) for text in ("multiply", "ping", "think", "multiply")])
    assert [answer.text for answer in answers] == ["It is 42.", "pong", "Done.", "It is 42."]


def test_calling_ends_at_the_turn_limit(assistant):
    events = list(assistant.stream(exchange("forever")))
    assert [kind for kind, _ in events] == ["call", "result", "notice"]
    assert "limit of 2 turns" in events[-1].text


def test_the_oldest_turns_are_dropped_with_a_notice_and_the_system_prompt_stays(assistant):
    history = [{"role": "system", "content": "Be brief."}, *exchange(*["old", "older"] * 200, "ping")]
    answer = assistant.stream(history)
    prompt = assistant.model.tokenizer.decode(answer.completion.prompt)
    assert "earlier messages to fit the model's context" in next(iter(answer)).text
    assert "Be brief." in prompt
    assert prompt.endswith("ping\nassistant\n")
    assert 256 < len(answer.completion.prompt) < 512


def test_the_terminal_prints_only_the_reply_on_standard_output(parrot):
    outcome = kindling("chat", load_from=parrot, prompt="multiply", temperature=0)
    assert (outcome.out, "(tool result) 42" in outcome.err) == ("It is 42.\n", True)
    outcome = kindling("chat", load_from=parrot, prompt="think", temperature=0, open_thinking=1)
    assert (outcome.out, "(thinking) Hmm." in outcome.err) == ("Done.\n", True)
    assert "(tool result)" not in kindling("chat", load_from=parrot, prompt="multiply", tools=0, max_new_tokens=60).err
    assert "context is 2048 tokens" in refusal("chat", load_from=parrot, prompt="7" * 3000)


def test_llama_server_parses_the_tool_calls_and_the_reasoning(parrot, tmp_path):
    program("llama-server")
    kindling("export", load_from=parrot, output="parrot.gguf", quant="f32", verify=0)
    with llama_server(tmp_path / "parrot.gguf") as server:

        def reply(messages):
            request = {"messages": messages, "tools": [CALCULATOR], "temperature": 0}
            return server.call("/v1/chat/completions", request)["choices"][0]["message"]

        message = reply(exchange("multiply"))
        (call,) = message["tool_calls"]
        assert (call["function"]["name"], "6*7" in call["function"]["arguments"]) == ("calculate_math", True)
        result = {"role": "tool", "tool_call_id": call["id"], "content": "42"}
        assert reply([*exchange("multiply"), message, result])["content"] == "It is 42."
        assert reply(exchange("think"))["reasoning_content"].strip() == "Hmm."
