"""What Windows does differently, as far as Linux can show it."""

import sys

import pytest

from kindling.base import wording as text
from kindling.formats.weights import open_tensors
from simulated import simulate
from support import attempt, interrupted, kindling, read_run


def resume(flags, monkeypatch):
    interrupted(monkeypatch, "sft", 2, **flags, max_steps=4, save_interval=1)
    with simulate("rtx3060-windows"):
        return attempt("sft", from_resume=1)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_resumed_run_can_delete_the_checkpoint_that_it_started_from(lora_rank, tuned, files, tmp_path, monkeypatch):
    outcome = resume({"from_weight": tuned, "data_path": files / "chats.jsonl", "lora_rank": lora_rank}, monkeypatch)
    assert outcome.status == 0, outcome.err
    assert [path.name for path in tmp_path.glob("out/full_sft/checkpoints/*")] == ["step-000000004"]
    with simulate("rtx3060-windows"):
        kindling("sft", from_resume=1, max_steps=6)
    assert read_run(tmp_path / "out/full_sft")["position"]["step"] == 6


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists the mapped files")
def test_it_could_not_if_the_adapter_stayed_mapped(tuned, files, monkeypatch):
    def read_mapped(path):
        file = open_tensors(path)
        return {name: file.get_tensor(name) for name in file.offset_keys()}

    monkeypatch.setattr("kindling.formats.adapter_folder.read_tensors", read_mapped)
    outcome = resume({"from_weight": tuned, "data_path": files / "chats.jsonl", "lora_rank": 4}, monkeypatch)
    assert "which is mapped" in outcome.err


@pytest.mark.parametrize(
    ("word", "in_cmd", "in_powershell"),
    [
        (r"out\lora-q8_0.gguf", r"out\lora-q8_0.gguf", None),
        ("--load_from", "--load_from", None),
        (r"C:\My Models\it's.gguf", '"C:\\My Models\\it\'s.gguf"', None),
        ("a&b,c", '"a&b,c"', None),
        ("", '""', None),
        ('Say "hi"', '"Say ""hi"""', "'Say \"hi\"'"),
        ("it's $5", '"it\'s $5"', "'it''s $5'"),
        ("%PATH%", '""^%"PATH"^%""', '"%PATH%"'),
    ],
)
def test_a_word_is_quoted_for_the_shell_in_use(word, in_cmd, in_powershell, monkeypatch):
    for shell, expected in (("cmd", in_cmd), ("powershell", in_powershell or in_cmd)):
        monkeypatch.setattr(text, "_shell", lambda shell=shell: shell)
        assert text.quoted(word) == expected


def test_powershell_is_told_to_call_a_quoted_program(monkeypatch):
    monkeypatch.setattr(text, "_shell", lambda: "powershell")
    assert text.shell_line("my tools/kindling", "chat") == '& "my tools/kindling" chat'


def test_the_commands_after_an_export_suit_windows(tuned, monkeypatch):
    monkeypatch.setattr(text, "_shell", lambda: "cmd")
    said = kindling("export", load_from=tuned, output="my model.gguf", verify=0).err
    assert 'llama-cli -m "my model.gguf"' in said
    assert "&&" not in said and "'" not in said.partition("llama-cli")[2]
