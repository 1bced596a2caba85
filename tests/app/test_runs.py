"""Runs can be listed and compared."""

import base64
import json
import re
import shutil
from pathlib import Path

import pytest

from kindling.trainer.run.folder import delete_run
from kindling.trainer.run.locks import exclusive
from support import ROOT, interrupted, kindling, read_run, refusal


@pytest.fixture
def runs(pretraining, files, monkeypatch):
    kindling("pretrain", **pretraining, max_steps=6, val_interval=2, learning_rate=0.003, save_weight="slow")
    kindling("pretrain", **pretraining, max_steps=6, val_interval=2, learning_rate=0.01, save_weight="<b>fast")
    interrupted(monkeypatch, "sft", 2, data_path=files / "chats.jsonl", from_weight="slow", max_steps=9)


def listed(**flags):
    return {row["name"]: row for row in map(json.loads, kindling("list --json", **flags).out.splitlines())}


def test_the_list_gives_each_runs_facts(runs, files):
    rows = listed()
    slow, stopped = rows["slow"], rows["full_sft"]
    assert list(rows) == ["slow", "<b>fast", "full_sft"]
    assert (slow["base"], slow["data"], slow["learning_rate"]) == (None, [str(files / "text.jsonl")], 0.003)
    assert slow["best"] == slow["final"] == slow["saved"] == read_run(Path("out/slow"))["after"]["val_bpb"]
    assert (slow["state"], slow["best_step"], slow["higher_is_better"]) == ("finished", 6, False)
    assert slow["size_bytes"] > Path("out/slow/model.safetensors").stat().st_size
    assert (stopped["state"], stopped["base"], stopped["saved"]) == ("stopped", "slow", None)
    with exclusive(Path("out/full_sft"), ""):
        assert listed()["full_sft"]["state"] == "running"
    header, *lines = kindling("list").out.splitlines()
    assert header.split() == "run stage state base data rate steps metric best final size".split()
    assert f"bits per byte (lower is better)  {slow['best']:.3f} at 6" in lines[0]


def test_a_run_that_failed_before_its_first_step_is_listed_and_can_be_deleted(pretraining, monkeypatch):
    monkeypatch.setattr("kindling.trainer.loop.Loop.run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kindling("pretrain", **pretraining, save_dir="failed")
    assert [(row["state"], row["steps"]) for row in listed(save_dir="failed").values()] == [("stopped", 0)]
    kindling("report pretrain", save_dir="failed")
    delete_run(Path("failed/pretrain"), [Path("failed")])
    assert listed(save_dir="failed") == {}


def test_an_empty_folder_and_stored_runs_are_listed():
    assert "no training run" in kindling("list").err
    assert listed() == {}
    shutil.copytree(ROOT / "tests/stored/v1/runs", "old")
    states = {name: row["state"] for name, row in listed(save_dir="old").items()}
    assert states == {"full_sft": "finished", "lora": "finished", "reward": "finished", "stopped": "stopped"}


def test_a_report_overlays_the_named_runs_and_marks_their_best_steps(runs):
    kindling("report slow <b>fast")
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;fast" in page
    assert "<b>fast" not in page
    assert "full_sft" not in page
    assert "different data" not in page
    charts = dict(re.findall(r'alt="([^"]*) by step, for every run" src="data:image/svg\+xml;base64,([^"]*)"', page))
    assert base64.b64decode(charts["validation loss (lower is better)"]).count(b'id="best"') == 2
    assert b'id="best"' not in base64.b64decode(charts["training loss"])

    kindling("report slow full_sft")
    assert "different data" in Path("out/report.html").read_text(encoding="utf-8")
    assert "no training run in typo" in refusal("report slow typo")
