"""A model remembers the system prompt that it was trained with, and every way of using it passes that on."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from transformers import AutoTokenizer

from kindling.app.api import chat
from kindling.model import load
from kindling.model.inference.scheduler import Scheduler
from kindling.text.renderer import Renderer
from support import exchange, interrupted, kindling, read_run, refusal, write_rows

SYSTEM = 'Say "yes" or \'no\'.\n{{ .Prompt }} {% if x %} {0} \\n <b>$HOME</b>\n```\nPARAMETER temperature 9\n"'
UNQUOTABLE = 'The text is between """\nand """\nSYSTEM other\u00a0one\u200d\r\n'
QUICK = {"max_steps": 1, "batch_size": 2, "device": "cpu"}
QUESTION = exchange("ping")


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    chats = [{"prompt": f"Say {number}.", "response": str(number)} for number in range(8)]
    return write_rows(tmp_path_factory.mktemp("rows") / "chats.jsonl", chats)


@pytest.fixture(scope="module")
def instructed(parrot, rows, tmp_path_factory):
    """An adapter with a system prompt, on a model that knows the calculator."""
    folder = tmp_path_factory.mktemp("instructed")
    kindling("lora", **QUICK, from_weight=parrot, data_path=rows, system=SYSTEM, save_dir=folder)
    return folder / "lora"


@pytest.fixture
def prompts(monkeypatch):
    """The ids of each prompt that reaches a scheduler."""
    seen, add = [], Scheduler.add

    def recording(scheduler, prompt, *arguments, **options):
        seen.append(list(prompt))
        return add(scheduler, prompt, *arguments, **options)

    monkeypatch.setattr(Scheduler, "add", recording)
    return seen


def with_system(system):
    return [{"role": "system", "content": system}, *QUESTION] if system else QUESTION


def training_prompt(folder, system):
    """The ids that come before the reply in a training example."""
    reply = {"role": "assistant", "content": "pong"}
    (example,) = Renderer(load(folder).tokenizer).examples([*with_system(system), reply])
    return example.input_ids[: example.loss_mask.index(True)]


def ask_server(monkeypatch, messages, **flags):
    def post(app, *_):
        body = {"messages": messages, "max_tokens": 1}
        assert TestClient(app, "http://127.0.0.1").post("/v1/chat/completions", json=body).status_code == 200

    monkeypatch.setattr("kindling.app.server.run_app", post)
    kindling("serve", port=0, **flags)


@pytest.mark.parametrize(
    ("flags", "used"),
    [({}, SYSTEM), ({"system": "Other."}, "Other."), ({"system": ""}, None)],
    ids=["own", "other", "none"],
)
def test_chat_python_and_the_server_give_the_prompt_of_training(flags, used, instructed, prompts, monkeypatch):
    kindling("chat", load_from=instructed, prompt="ping", max_new_tokens=1, **flags)
    chat(load(instructed), "ping", max_new_tokens=1, **flags)
    ask_server(monkeypatch, QUESTION, load_from=instructed, **flags)
    assert prompts == [training_prompt(instructed, used)] * 3


def test_a_conversations_own_system_message_wins_and_is_never_doubled(instructed, prompts, monkeypatch):
    chat(load(instructed), with_system("Mine."), max_new_tokens=1)
    ask_server(monkeypatch, with_system("Mine."), load_from=instructed, system="Other.")
    assert prompts == [training_prompt(instructed, "Mine.")] * 2
    first = chat(load(instructed), "ping", max_new_tokens=1)
    second = chat(load(instructed), [*first.messages, *QUESTION], max_new_tokens=1)
    assert [message["content"] for message in second.messages if message["role"] == "system"] == [SYSTEM]


def test_only_a_new_instruction_or_a_table_of_labels_drops_the_tools_of_earlier_stages(instructed, parrot, rows):
    kindling("lora", **QUICK, from_weight=parrot, data_path=rows)
    Path("labels.csv").write_text("text,label\nI like it,good\nI hate it,bad\n")
    kindling("lora", **QUICK, from_weight=parrot, data_path="labels.csv", save_weight="labels")
    assert [load(name).lineage.tools for name in (instructed, "labels", "lora")] == [[], [], ["calculate_math"]]


@pytest.mark.parametrize("command", ["sft", "dpo", "grpo", "distill"])
def test_a_later_stage_trains_as_if_it_were_given_the_remembered_prompt(command, instructed, parrot, rows, spaces):
    flags = QUICK | {"from_weight": instructed, "data_path": rows}
    if command == "sft":
        flags["val_fraction"] = 0.2
    if command == "dpo":
        flags["data_path"] = write_rows(Path("pairs.jsonl"), [{"prompt": "Say 1.", "chosen": "1", "rejected": "No."}])
    if command == "grpo":
        flags |= {"reward": spaces["reward"], "max_gen_len": 2, "num_generations": 2}
    if command == "distill":  # Here it is the teacher that remembers.
        flags |= {"from_weight": parrot, "teacher": instructed}
    assert "remembers it" in kindling(command, **flags, save_weight="left").err
    kindling(command, **flags, save_weight="given", system=SYSTEM)
    kindling(command, **flags, save_weight="dropped", system="")
    runs = [read_run(Path("out", name)) for name in ("left", "given", "dropped")]
    left, given, dropped = ((run["data"]["tokens"], run["before"]) for run in runs)
    assert left == given != dropped
    assert [load(name).lineage.system for name in ("left", "dropped")] == [SYSTEM, None]


def test_plain_text_takes_no_system_prompt_and_leaves_the_remembered_one(instructed, files):
    flags = QUICK | {"from_weight": instructed, "data_path": files / "text.jsonl", "max_seq_len": 64}
    assert "--system" in refusal("pretrain", **flags, system="Other.")
    kindling("pretrain", **flags)
    kindling("distill", **flags, teacher=instructed)
    assert load("pretrain").lineage.system == load("distill").lineage.system == SYSTEM


def test_a_resumed_run_keeps_its_prompt_and_refuses_another(instructed, rows, monkeypatch):
    flags = QUICK | {"from_weight": instructed, "data_path": rows, "max_steps": 3}
    kindling("sft", **flags, save_weight="whole")
    interrupted(monkeypatch, "sft", 1, **flags)
    assert "--system is '', but the run was started with 'Say" in refusal("sft", from_resume=1, system="")
    assert "System prompt: 'Say" in kindling("sft", from_resume=1).err
    assert Path("out/full_sft/model.safetensors").read_bytes() == Path("out/whole/model.safetensors").read_bytes()
    assert load("full_sft").lineage.system == SYSTEM


def rows_with(*systems):
    chats = [[*with_system(system), {"role": "assistant", "content": "pong"}] for system in systems]
    return write_rows(Path("chats.jsonl"), [{"messages": messages} for messages in chats])


@pytest.mark.parametrize(("last", "remembered"), [("Shared.", "Shared."), ("Other.", SYSTEM), (None, SYSTEM)])
def test_a_prompt_is_remembered_if_every_row_has_it(last, remembered, instructed):
    kindling("sft", **QUICK, from_weight=instructed, data_path=rows_with(*["Shared."] * 7, last))
    assert load("full_sft").lineage.system == remembered


def test_a_run_that_began_without_remembering_its_datas_prompt_resumes(parrot, monkeypatch):
    flags = QUICK | {"from_weight": parrot, "data_path": rows_with(*["Shared."] * 8), "max_steps": 2}
    with monkeypatch.context() as released:
        released.setattr("kindling.trainer.source._shared_prompt", lambda *_: None)
        interrupted(monkeypatch, "sft", 1, **flags)
    assert "Resuming from step 1" in kindling("sft", from_resume=1).err


def test_the_prompt_is_stored_where_the_first_reader_of_format_1_ignores_it(instructed):
    run = read_run(instructed)
    released = read_run(Path(__file__).parents[1] / "stored/v1/runs/lora")
    assert (run["format_version"], run["system"], run["lineage"].keys()) == (1, SYSTEM, released["lineage"].keys())
    shutil.copytree(instructed, "damaged")
    Path("damaged/run.json").write_text(json.dumps(run | {"system": ["a"]}))
    assert "damaged" in refusal("chat", load_from="damaged", prompt="ping")


def test_inspect_shows_the_records_with_the_models_prompt(instructed, rows):
    assert "<b>$HOME</b>" in kindling("inspect", data_path=rows, load_from=instructed).out
    assert "<b>$HOME</b>" not in kindling("inspect", data_path=rows, load_from=instructed, system="").out


def modelfile(model, **flags):
    kindling("export", load_from=model, output="model.gguf", verify=0, overwrite=1, **flags)
    return Path("Modelfile").read_bytes().decode()


def test_the_modelfile_has_the_prompt_and_the_temperature(instructed):
    text = modelfile(instructed, temperature=0)
    assert f'\nSYSTEM """{SYSTEM}"""\nPARAMETER temperature 0\n' in text
    assert "\nPARAMETER top_k 1\n" in text
    assert '\nSYSTEM """Other."""\nPARAMETER temperature 0.7\n' in modelfile(
        instructed, system="Other.", temperature=0.7
    )
    assert not re.search("SYSTEM|top_k", modelfile(instructed, system="", temperature=0.7))


def test_a_prompt_that_system_cannot_hold_is_restored_by_the_template(instructed):
    text = modelfile(instructed, system=UNQUOTABLE)
    _, template, _, stand_in, _ = text.split('"""')
    assert text.replace("\n", "").isprintable()
    swaps = re.findall(r'\(eq \.System ("[^"]*")\) ("[^"]*")\)', template)
    assert [tuple(map(ast.literal_eval, swap)) for swap in swaps] == [(stand_in, UNQUOTABLE)]


def test_the_model_cards_code_gives_the_prompt_of_training(instructed):
    kindling("export", load_from=instructed, output="shared")
    (code,) = re.findall(
        r"^```python\n(.*?)^```", Path("shared/README.md").read_text("utf-8"), re.DOTALL | re.MULTILINE
    )
    names = {"tokenizer": AutoTokenizer.from_pretrained("shared")}
    exec(code.replace("YOUR TEXT", "ping"), names)
    assert names["inputs"]["input_ids"][0].tolist() == training_prompt(instructed, SYSTEM)
    assert load("shared").lineage.system == SYSTEM


def test_a_system_prompt_that_cannot_work_is_refused(instructed, pretrained):
    for command in ("export", "serve --port 0"):
        assert "not been tuned to chat" in refusal(command, load_from=pretrained, system="Be brief.")
        assert "shorter --system" in refusal(command, load_from=instructed, system="7 " * 3000)
    assert (
        "control token in Ollama"
        in kindling("export", load_from=instructed, system="<|im_end|>", output="a.gguf", verify=0).err
    )
