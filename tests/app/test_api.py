import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from kindling.app.api import UserError, chat, generate, load, train
from support import ROOT, kindling, read_run, stories


def test_the_manuals_examples_run(files, tmp_path):
    (tmp_path / "my_books").mkdir()
    (tmp_path / "my_books/one.txt").write_text("\n\n".join(stories(100)))
    shutil.copy(files / "chats.jsonl", "my_chats.jsonl")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(encoding="utf-8"), re.DOTALL):
        exec(example, names)
    assert [message["role"] for message in names["reply"].messages] == ["user", "assistant"] * 2
    assert names["file"].read_bytes().startswith(b"GGUF")


def test_it_says_what_the_command_says(pretrained):
    flags = {"temperature": 0, "max_new_tokens": 12}
    said = kindling("chat", load_from=pretrained, prompt="Once upon", **flags).out
    assert generate(load(pretrained), "Once upon", **flags) + "\n" == said


def test_a_conversation_goes_on_and_a_function_is_really_called(parrot):
    model, asked = load(parrot), []
    first = chat(model, "ping", temperature=0)
    assert chat(model, [*first.messages, {"role": "user", "content": "again"}], temperature=0).text == "pong twice"

    def calculate_math(expression: str) -> int:
        """Calculate a mathematical expression."""
        asked.append(expression)
        return 42

    reply = chat(model, "multiply", [calculate_math], tools=False, temperature=0)
    assert (asked, reply.text, reply.finished) == (["6*7"], "It is 42.", True)
    again = chat(model, chat(model, "ping", system="a", max_new_tokens=1).messages[:2], system="b", max_new_tokens=1)
    assert [turn["content"] for turn in again.messages if turn["role"] == "system"] == ["b"]
    assert not chat(model, "count", temperature=0, max_new_tokens=1).finished


def test_settings_may_be_paths_lists_and_numpys_numbers(pretraining):
    folder = train(
        "pretrain", **pretraining | {"data_path": [pretraining["data_path"]]}, max_steps=np.int64(2), epochs=None
    )
    assert folder == Path("out/pretrain").resolve()
    assert read_run(folder)["settings"]["max_steps"] == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: train("stf"), "Did you mean sft?"),
        (lambda model: train("serve"), "trains nothing"),
        (lambda model: train("sft", epoch=2), "Did you mean epochs?"),
        (lambda model: train("sft", epochs=1.5), "must be a whole number"),
        (lambda model: generate(model, "a", temperature=-1), "must be at least 0"),
        (lambda model: chat(model, []), "no message"),
        (lambda model: chat(model, [{"role": "owl", "content": "a"}]), "role"),
    ],
)
def test_a_mistake_is_a_user_error(call, message, tuned):
    with pytest.raises(UserError, match=re.escape(message)):
        call(load(tuned))
