import re

import pytest

from kindling.dataset import reader
from support import exchange, kindling, refusal, write_rows


@pytest.fixture
def inspect(files, tmp_path):
    def run(rows, **flags):
        return kindling(
            "inspect", data_path=write_rows(tmp_path / "a.jsonl", rows), tokenizer=files / "tokenizer", **flags
        ).out

    return run


def test_it_shows_what_is_trained_cut_and_skipped(inspect, tmp_path):
    chats = [
        exchange("Hi [bold]\x1b[2J", "Hello."),
        exchange("Go", "on " * 99),
        exchange("long " * 99, "a"),
        exchange("?"),
    ]
    shown = inspect([{"messages": chat} for chat in chats], max_seq_len=64, val_fraction=0)
    assert "3 of 4 records, as chat messages in JSON" in shown
    assert re.search(r"1 skipped for having no reply\s+\S+a.jsonl, line 4", shown)
    assert "1 skipped because the prompt fills --max_seq_len 64" in shown
    assert "1 truncated at --max_seq_len 64" in shown
    assert "Hi [bold][2J<|im_end|>\n<|im_start|>assistant\n[+Hello.<|im_end|>+]" in shown
    assert re.search(r"\+\]\[cut: [on ]+<\|im_end\|>\]", shown)
    assert sum(int(count) for count in re.findall(r"\d to \d+ +(\d+)", shown)) == 3
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


def test_on_a_terminal_the_trained_tokens_are_in_color(tuned, files, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    shown = kindling("inspect", data_path=files / "chats.jsonl", load_from=tuned, rows=1).out
    assert re.search(r"\x1b\[1;32m[^\x1b]+<\|im_end\|>\x1b\[0m", shown)
    assert "[+" not in shown


def test_pairs_and_steps_show_which_side_each_token_is_on(inspect):
    pair = {"prompt": exchange("Hi", "earlier", "Why?"), "chosen": "Because.", "rejected": "No."}
    assert (
        "earlier<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n[+Because.<|im_end|>+][-No.<|im_end|>-]"
        in inspect([pair])
    )
    assert "7[+↵\n+]8[-↵\n-]" in inspect([{"prompt": "Why?", "steps": ["7", "8", "9"], "first_wrong": 1}])


def test_it_needs_no_model(files):
    assert "plain text" in kindling("inspect", data_path=files / "text.jsonl").out
    assert "--rows does not apply" in refusal("inspect --json", data_path=files / "text.jsonl", rows=1)


def test_a_long_read_shows_how_far_it_is(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": exchange("Hi", "Hello.")}] * 2)
    monkeypatch.setattr(reader, "PROGRESS_SECONDS", 0)
    assert "a.jsonl: 2 records so far" in kindling("inspect", data_path=path).err
