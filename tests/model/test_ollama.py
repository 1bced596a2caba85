"""The Go template for Ollama writes the prompt that the model's Jinja template does."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import httpx
import jinja2
import pytest
from chat_templates import with_template

from kindling.formats.export.go_template import GoTemplate
from kindling.formats.export.ollama import go_template
from kindling.formats.lookup import open_model
from kindling.model.loading import save
from kindling.text.dialect import dialect_of
from kindling.text.messages import tool_call
from kindling.text.replacement import with_extended_template
from support import exchange, kindling, random_model, tokenizer


def tool(name):
    parameters = {"type": "object", "properties": {"thing": {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": "Do it.", "parameters": parameters}}


def reply(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


TOOLS = [tool("find"), tool("ring"), tool("drop")]
CALLS = [tool_call(name, {"thing": "rope"}) for name in ("find", "ring", "drop")]
RESULTS = [{"role": "tool", "content": place} for place in ("shed", "hall", "attic")]
SYSTEM = {"role": "system", "content": "Be brief."}
PLAIN = [exchange("Q1"), [SYSTEM, *exchange("Q1", "One.", "Q2", "Two.", "Q3")]]
THINKING = [[*exchange("Q1"), reply("One.", reasoning_content="Hm."), *exchange("Q2")]]
CALLING = [
    exchange("Q1"),
    [SYSTEM, *exchange("Q1"), reply("Wait.", tool_calls=CALLS), *RESULTS],
    [*exchange("Q1"), reply(tool_calls=CALLS[:1], reasoning_content="Hm."), RESULTS[0]],
    [*exchange("Q1"), reply(tool_calls=CALLS[:1]), RESULTS[0], reply("One."), *exchange("Q2")],
]
# Each template's name, whether it thinks, and whether Ollama can read its calls.
TEMPLATES = [
    ("own", True, True),
    ("qwen2_5", False, True),
    ("qwen3", True, True),
    ("qwen3_thinking_2507", True, True),
    ("qwen3_5_think", True, False),
    ("deepseek_r1_distill", True, False),
    ("gemma", False, False),
    ("llama3_2", False, False),
    ("llama3_2 extended", False, True),
]


def vocabulary(name):
    if name.endswith(" extended"):
        return with_extended_template(with_template(name.split()[0]))
    return tokenizer() if name == "own" else with_template(name)


def requests(thinks, has_tools):
    """Yield the messages, tools and `think` of each request that a template is tried with."""
    for think in (True, False) if thinks else (None,):
        for messages in PLAIN + THINKING * thinks:
            yield messages, [], think
        for messages in CALLING * has_tools:
            if thinks or not any("reasoning_content" in message for message in messages):
                yield messages, TOOLS, think


def expected_prompt(vocabulary, messages, tools, think):
    dialect = dialect_of(vocabulary)
    if messages[0] == SYSTEM and not dialect.supports_system:
        messages = [messages[1] | {"content": "Be brief.\n\n" + messages[1]["content"]}, *messages[2:]]
    return dialect.render(messages, tools, add_generation_prompt=True, thinking=think)


GO_TO_JINJA = {
    r"^range \$(\w+), \$(\w+) := (.*)": r"for it in (\3) %}{% set v.\1 = loop.index0 %}{% set v.\2 = it",
    r"^range (.*)": r"for it in \1",
    r"^\$(\w+) :?= ": r"set v.\1 = ",
    r"^else if": "elif",
    r"and \((.*?)\) \(or (\S+) \((.*)\)\)": r"\1 and (\2 or \3 )",
    r"\b(eq|ne|gt|ge) (\S+) (\S+)": r"\2 is \1(\3)",
    r"\$\.": "",
    r"\$": "v.",
    r"(?<![\w)])\.(System|Messages)": r"\1",
    r"(?<![\w)])\.(?=[A-Z])": "it.",
    r"^json (.*)": r"dumps(\1)",
}


def run_go(source, messages, tools, think):
    """Run the few kinds of Go action that a generated template has, by rewriting each one in Jinja."""
    open_blocks = []

    def rewrite(action):
        code = action[1].removeprefix("-").strip()
        if code.startswith('"'):
            return "{{ " + code + " }}"
        for pattern, replacement in GO_TO_JINJA.items():
            code = re.sub(pattern, replacement, code)
        keyword = code.split()[0]
        if keyword in ("if", "for"):
            open_blocks.append(keyword)
        code = "end" + open_blocks.pop() if keyword == "end" else code
        return "{% " + code + " %}" if keyword in ("if", "elif", "else", "for", "set", "end") else "{{ " + code + " }}"

    def capitalized(function):
        return {
            "Function": {key.title(): json.dumps(value) if key == "arguments" else value for key, value in function}
        }

    turns = [
        {
            "Role": message["role"],
            "Content": message["content"],
            "Thinking": message.get("reasoning_content", ""),
            "ToolCalls": [capitalized(call["function"].items()) for call in message.get("tool_calls", [])],
        }
        for message in messages
    ]
    jinja = re.sub(r'\{\{((?:"[^"]*"|[^"}])*)\}\}', rewrite, source.replace("\n{{-", "{{-"))
    return jinja2.Template("{% set v = namespace() %}" + jinja).render(
        Messages=turns,
        Tools=[capitalized(tool["function"].items()) for tool in tools],
        System="".join(message["content"] for message in messages if message["role"] == "system"),
        Think=think,
        dumps=json.dumps,
    )


@pytest.mark.parametrize(("name", "thinks", "has_tools"), TEMPLATES)
def test_the_go_template_writes_the_models_own_prompt(name, thinks, has_tools):
    source = GoTemplate(vocabulary(name), thinks).source()
    assert ("<tool_call>{{ end }}" in source, "<think>{{ .Thinking }}</think>" in source) == (has_tools, thinks)
    for request in requests(thinks, has_tools):
        assert run_go(source, *request) == expected_prompt(vocabulary(name), *request)


@pytest.mark.parametrize("name", ["own", "gemma"])
def test_a_classifiers_go_template_writes_only_the_last_text(name):
    source = GoTemplate(vocabulary(name), thinks=False).source(classifies=True)
    assert run_go(source, PLAIN[1], [], None) == expected_prompt(vocabulary(name), [SYSTEM, *exchange("Q3")], [], None)


def test_ollama_is_not_told_to_think_with_a_model_that_never_has():
    save(random_model(), Path.cwd())
    saved = open_model(".", Path("out"))
    saved = replace(saved, lineage=replace(saved.lineage, chats=True))
    assert ".Thinking" not in go_template(saved)
    assert ".Thinking" in go_template(replace(saved, lineage=replace(saved.lineage, thinks=True)))
    assert ".Thinking" in go_template(
        replace(saved, tokenizer=replace(tokenizer(), template=with_template("qwen3").template))
    )


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A client of an Ollama server that has a port and a home of its own."""
    if not shutil.which("ollama"):
        pytest.skip("needs ollama on PATH")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        host = f"127.0.0.1:{unused.getsockname()[1]}"
    home = str(tmp_path_factory.mktemp("ollama"))
    environment = os.environ | {"OLLAMA_HOST": host, "HOME": home, "OLLAMA_MODELS": home, "OLLAMA_NO_CLOUD": "1"}
    server = subprocess.Popen(["ollama", "serve"], env=environment, stderr=subprocess.DEVNULL)
    try:
        while subprocess.run(["ollama", "list"], env=environment, capture_output=True, check=False).returncode:
            assert server.poll() is None
            time.sleep(0.2)
        with httpx.Client(base_url=f"http://{host}", timeout=120, trust_env=False) as client:
            yield client, environment
    finally:
        server.terminate()
        server.wait()


@pytest.mark.parametrize(("name", "thinks", "has_tools"), TEMPLATES)
def test_ollama_itself_writes_that_prompt(name, thinks, has_tools, ollama):
    client, environment = ollama
    Path("model").mkdir()
    save(random_model(max_position_embeddings=4096), Path("model"))
    kindling("export", load_from="model", output="model.gguf", quant="f32", verify=0)
    source = GoTemplate(vocabulary(name), thinks).source()
    Path("Modelfile").write_text(f'FROM ./model.gguf\nTEMPLATE """{source}"""\n', encoding="utf-8")
    subprocess.run(["ollama", "create", "tried"], env=environment, capture_output=True, check=True)

    capabilities = client.post("/api/show", json={"model": "tried"}).json()["capabilities"]
    assert ("tools" in capabilities, "thinking" in capabilities) == (has_tools, thinks)
    for messages, tools, think in requests(thinks, has_tools):
        turns = [message | {"thinking": message.get("reasoning_content", "")} for message in messages]
        body = {"model": "tried", "messages": turns, "tools": tools, "think": think, "stream": False}
        answer = client.post("/api/chat", json=body | {"_debug_render_only": True}).json()
        compact = expected_prompt(vocabulary(name), messages, tools, think)
        for value in (TOOLS[0]["function"]["parameters"], CALLS[0]["function"]["arguments"]):
            compact = compact.replace(json.dumps(value), json.dumps(value, separators=(",", ":")))
        assert answer["_debug_info"]["rendered_template"] == compact


def test_ollama_restores_a_system_prompt_that_a_modelfile_cannot_hold(ollama):
    client, environment = ollama
    system = 'Quote with """.\N{NO-BREAK SPACE}Always.'
    Path("model").mkdir()
    save(random_model(), Path("model"))
    kindling("export", load_from="model", output="model.gguf", quant="f32", verify=0, system=system)
    subprocess.run(["ollama", "create", "tried"], env=environment, capture_output=True, check=True)
    body = {"model": "tried", "messages": exchange("Q1"), "stream": False, "_debug_render_only": True}
    prompt = client.post("/api/chat", json=body).json()["_debug_info"]["rendered_template"]
    assert prompt == expected_prompt(tokenizer(), [SYSTEM | {"content": system}, *exchange("Q1")], [], None)
