"""An export, used as its program is ordinarily used, answers as the model did in Kindling."""

import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
from chat_templates import NAMES, with_template
from transformers import AutoTokenizer, GenerationConfig

from kindling.app.api import export
from kindling.app.commands.export.llama_cpp import llama_server
from kindling.formats.export.defaults import exported_tokenizer
from kindling.formats.export.ollama import go_template
from kindling.formats.gguf import writer
from kindling.formats.lineage import Lineage
from kindling.model import load
from kindling.text.dialect import dialect_of
from kindling.text.template import ChatTemplate, without_defaults
from kindling.trainer.run.data_sample import prompts_to_check
from support import exchange, kindling, program, read_run, refusal, write_rows

SYSTEM = "Say 'é' or \"龍\".\r\n{{ x }} {% generation %} {# \\n \\ <think> [THINK]\t🦉"
TURNS = exchange("Q1", "One.", "Q2")


def system(text):
    return {"role": "system", "content": text}


def stand_in(name, **lineage):
    config = SimpleNamespace(task="text")
    return SimpleNamespace(tokenizer=with_template(name), config=config, lineage=Lineage(chats=True, **lineage))


def changed_copy(source, **fields):
    shutil.copytree(source, "model")
    Path("model/run.json").write_text(json.dumps(read_run(source) | fields))
    return "model"


@pytest.mark.parametrize("name", NAMES)
def test_every_familys_template_defaults_to_the_models_prompt(name):
    saved = stand_in(name, system=SYSTEM)
    dialect = dialect_of(saved.tokenizer)
    if not (dialect.supports_system and dialect.supports_replies):  # Training changes such a template.
        return
    source = exported_tokenizer(saved).template
    text = (lambda value: [{"type": "text", "text": value}]) if dialect.needs_parts else str
    turns = [turn | {"content": text(turn["content"])} for turn in TURNS]
    rendered = ChatTemplate(source, saved.tokenizer.roles).render(
        messages=turns, tools=None, add_generation_prompt=True
    )
    assert rendered == dialect.render([system(SYSTEM), *TURNS], add_generation_prompt=True)
    assert without_defaults(source) == saved.tokenizer.template


@pytest.mark.parametrize(
    ("name", "labels"), [("qwen3", []), ("qwen3", ["a", "b"]), ("qwen3_5_nothink", ["a", "b"]), ("llama3_1", [])]
)
def test_llama_cpp_renders_what_training_did(name, labels, parrot):
    program("llama-server")
    saved = stand_in(name, system=SYSTEM, labels=labels, stages=[{}])
    Path("template.jinja").write_text(exported_tokenizer(saved, for_llama_cpp=True).template, encoding="utf-8")
    kindling("export", load_from=parrot, output="model.gguf", verify=0)
    with llama_server(Path("model.gguf"), flags=["--chat-template-file", "template.jinja"]) as server:
        for given, used in [([], SYSTEM), ([system(" ")], SYSTEM), ([system("Mine.")], "Mine.")]:
            expected = dialect_of(saved.tokenizer).render([system(used), *TURNS[-1 if labels else 0 :]], (), True)
            prompt = server.call("/apply-template", {"messages": [*given, *TURNS]})["prompt"]
            assert prompt.endswith(expected.removeprefix("<s>"))


def test_ollama_does_not_think_with_a_model_that_was_tuned_with_thinking_off():
    assert ".Thinking" in go_template(stand_in("qwen3_5_nothink"))
    assert ".Thinking" not in go_template(stand_in("qwen3_5_nothink", stages=[{}]))


@pytest.mark.parametrize(("greedy", "temperature"), [(True, 0), (False, 0.7)])
def test_an_export_carries_its_sampling_defaults(greedy, temperature, parrot):
    program("llama-server")
    model = changed_copy(parrot, greedy=greedy)
    kindling("export", load_from=model, output="folder")
    config = GenerationConfig.from_pretrained("folder")
    assert (config.temperature if config.do_sample else 0) == temperature
    config.save_pretrained("again")
    kindling("export", load_from=model, output="model.gguf", verify=0)
    with llama_server(Path("model.gguf")) as server:
        used = server.call("/props")["default_generation_settings"]["params"]
    expected = {"temperature": temperature, "top_k": 0, "top_p": 0.9, "min_p": 0}
    assert {name: used[name] for name in expected} == pytest.approx(expected)
    assert f"PARAMETER temperature {temperature}\n" in Path("Modelfile").read_text()


@pytest.mark.parametrize("output", ["model.gguf", "folder"])
def test_an_export_loads_back_as_the_model_that_it_was(output, parrot):
    kindling("export", load_from=changed_copy(parrot, system=SYSTEM, labels=["a", "é"]), output=output, verify=0)
    back = load(output)
    assert (back.lineage.system, back.lineage.labels, back.lineage.is_greedy) == (SYSTEM, ["a", "é"], True)
    assert back.tokenizer.template == load(parrot).tokenizer.template


def test_a_classifiers_folder_renders_the_last_text_and_a_reply_to_it(parrot):
    kindling("export", load_from=changed_copy(parrot, system=SYSTEM, labels=["a", "b"]), output="folder")
    reply = {"role": "assistant", "content": "a"}
    rendered = AutoTokenizer.from_pretrained("folder").apply_chat_template([*TURNS, reply], tokenize=False)
    assert rendered == dialect_of(load(parrot).tokenizer).render([system(SYSTEM), TURNS[-1], reply])


def test_a_classifiers_grammar_keeps_llama_cpp_among_its_labels(parrot):
    program("llama-server")
    labels = ['a "b"', "é\\"]
    flags = {"load_from": changed_copy(parrot, labels=labels), "output": "model.gguf", "verify": 0}
    Path("model.gbnf").write_text("mine")
    assert "did not export it" in refusal("export", **flags)
    Path("model.gbnf").unlink()
    assert "--grammar-file model.gbnf" in kindling("export", **flags).err
    with llama_server(Path("model.gguf"), flags=["--grammar-file", "model.gbnf"]) as server:
        answer = server.call("/v1/chat/completions", {"messages": exchange("ping")})
    assert answer["choices"][0]["message"]["content"] in labels


def test_the_check_counts_the_answers_that_change(parrot, monkeypatch):
    program("llama-server")
    flags = {"load_from": changed_copy(parrot, greedy=True), "output": "model.gguf", "quant": "f32", "overwrite": 1}
    assert "6 prompts of the model's own data as a chat client would: 0 answers changed" in (
        kindling("export", **flags).err
    )
    hidden = replace(
        load(parrot).tokenizer, template="{{ '<|im_start|>user\\nping<|im_end|>\\n<|im_start|>assistant\\n' }}"
    )
    monkeypatch.setattr("kindling.app.commands.export.quantizing.exported_tokenizer", lambda *_, **__: hidden)
    said = kindling("export", **flags).err
    assert "6 answers changed" in said and "gets 'pong', where Kindling gives" in said


def test_the_prompts_to_check_are_few_and_lack_the_replies_and_the_models_own_prompt(parrot, monkeypatch):
    monkeypatch.setattr("kindling.trainer.run.data_sample.MAX_READ_BYTES", 7000)
    rows = write_rows(Path("rows.jsonl"), [{"prompt": str(number), "response": "Yes."} for number in range(200)])
    kindling("lora", from_weight=parrot, data_path=rows, system="Agree.", max_steps=1, val_fraction=0)
    numbers = {int(turn["content"]) for prompt in prompts_to_check(Path("out/lora"), "Agree.") for turn in prompt}
    assert len(numbers) == 32 and 32 <= max(numbers) < 62


def test_a_damaged_sample_is_named(parrot):
    program("llama-server")
    Path(changed_copy(parrot), "data_sample.jsonl").write_text("{")
    assert "data_sample.jsonl is damaged" in refusal("export", load_from="model")


def test_a_pretrained_model_continues_text(pretrained):
    kindling("export", load_from=pretrained, output="folder")
    assert AutoTokenizer.from_pretrained("folder").chat_template is None
    said = kindling("export", load_from=pretrained, output="model.gguf", quant="f32", verify=0).err
    assert gguf.GGUFReader("model.gguf").get_field("tokenizer.chat_template") is None
    assert not load("model.gguf").lineage.chats
    assert "llama-completion -m model.gguf -n 200 -p " in said
    command = [
        program("llama-completion"),
        "-m",
        "model.gguf",
        "-n",
        "5",
        "-p",
        "The",
        "--temp",
        "0",
    ]
    text = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout
    ours = kindling("chat", load_from=pretrained, prompt="The", temperature=0, max_new_tokens=5).out
    assert text.strip() == f"The{ours}".strip()


def test_an_unmerged_adapter_is_not_sent_to_ollama(parrot, files):
    kindling("lora", from_weight=parrot, data_path=files / "chats.jsonl", max_steps=1, val_fraction=0)
    said = kindling("export", load_from="lora", output="apart.gguf", merge=0, verify=0).err
    assert "--lora apart.gguf" in said and "ollama create" not in said


def test_two_exports_into_one_folder_are_both_whole(parrot, tmp_path, monkeypatch):
    write_model, second_has_come = writer.write_model, threading.Event()

    def slowly(*arguments):
        """Start the second export while the first has its drafts open, and go on once that waits or has ended."""
        if not started:
            started.append(pool.submit(export, parrot, output=tmp_path / "v1.b", format="gguf", verify=False))
            started[0].add_done_callback(lambda _: second_has_come.set())
            second_has_come.wait()
        write_model(*arguments)

    started = []
    monkeypatch.setattr(writer, "write_model", slowly)
    monkeypatch.setattr("kindling.formats.replacement.log.info", lambda _: second_has_come.set())
    with ThreadPoolExecutor(1) as pool:
        export(parrot, output=tmp_path / "v1.a", format="gguf", verify=False)
        started[0].result()
    export(parrot, output=tmp_path / "v1.c", format="gguf", verify=False)
    first_lines = {path.name: path.read_text().split("\n")[0] for path in tmp_path.glob("*Modelfile")}
    names = {"Modelfile": "v1.a", "v1.b.Modelfile": "v1.b", "v1.c.Modelfile": "v1.c"}
    assert first_lines == {modelfile: f'FROM "./{name}"' for modelfile, name in names.items()}
    assert not list(tmp_path.glob(".*"))
