import signal
import sys
import time

import pytest
import torch

from kindling.model import load
from kindling.trainer.loop import Loop
from support import (
    interrupted,
    kindling,
    read_rows,
    read_run,
    refusal,
    snapshot,
    spawn,
    tokenizer,
    with_capabilities,
    write_rows,
)

POSIX = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def curve(folder):
    return [(row["step"], row["loss"], row["lr"], row["tokens"]) for row in read_rows(folder / "metrics.jsonl")]


@pytest.mark.parametrize(
    ("number", "changes"),
    [
        (signal.SIGINT, {}),
        (signal.SIGTERM, {"use_moe": 1}),
        (signal.SIGINT, {"optimizer": "adamw", "dtype": "float16"}),
    ],
)
def test_12_steps_equal_5_and_7(number, changes, pretraining, tmp_path, monkeypatch):
    flags = pretraining | changes | {"max_steps": 12, "batch_size": 2, "log_interval": 1}
    kindling("pretrain", **flags, save_weight="whole")
    stopped = interrupted(monkeypatch, "pretrain", 5, number, **flags)
    assert stopped.status == 128 + number
    assert "saved at step 5" in stopped.err
    assert "Resuming from step 5" in kindling("pretrain", from_resume=1).err
    assert weights(tmp_path / "out/pretrain") == weights(tmp_path / "out/whole")
    assert curve(tmp_path / "out/pretrain") == curve(tmp_path / "out/whole")


@POSIX
@pytest.mark.slow
def test_kill_9_and_resume_gives_bit_identical_weights(files, pretrained, tmp_path):
    flags = {"data_path": files / "chats.jsonl", "from_weight": pretrained, "max_steps": 150, "batch_size": 1}
    flags |= {"save_interval": 3, "log_interval": 1}
    folder = tmp_path / "out/full_sft"
    with spawn("sft", **flags) as process:
        while process.poll() is None and not any(folder.glob("checkpoints/step-*")):
            time.sleep(0.01)
        process.kill()
    assert read_run(folder)["status"] == "training"
    assert "Resuming from step" in kindling("sft", **flags, from_resume=1).err
    kindling("sft", **flags | {"save_interval": 1000}, save_weight="whole")
    assert weights(folder) == weights(tmp_path / "out/whole")
    assert curve(folder) == curve(tmp_path / "out/whole")


@POSIX
def test_a_full_disk_leaves_the_last_checkpoint_intact(pretraining, tmp_path, monkeypatch):
    import resource

    flags = pretraining | {"max_steps": 8, "batch_size": 2, "save_interval": 2}
    interrupted(monkeypatch, "pretrain", 2, **flags)
    before = snapshot(tmp_path / "out/pretrain/checkpoints")
    small_files = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))}
    process = spawn("pretrain", small_files, from_resume=1)
    assert "error: The disk is full" in process.communicate()[1]
    assert process.returncode == 2
    assert snapshot(tmp_path / "out/pretrain/checkpoints") == before
    assert "8 steps" in kindling("pretrain", from_resume=1).err


def test_finished_work_is_never_replaced_by_accident(pretraining, tmp_path):
    folder = tmp_path / "out/pretrain"
    kindling("pretrain", **pretraining, max_steps=2)
    (folder / "my notes.txt").write_text("mine")
    before = snapshot(folder)
    assert "--overwrite" in refusal("pretrain", **pretraining, max_steps=3)
    assert "already finished" in kindling("pretrain", **pretraining, max_steps=2, from_resume=1).err
    assert "no file or folder" in refusal("pretrain", data_path="typo.txt", overwrite=1)
    assert "which it reads" in refusal("pretrain", **pretraining, from_weight="pretrain", overwrite=1)
    assert snapshot(folder) == before
    kindling("pretrain", **pretraining, max_steps=3, overwrite=1)
    assert read_run(folder)["position"]["step"] == 3
    assert (folder / "my notes.txt").read_text() == "mine"


def test_a_finished_run_can_be_made_longer(pretraining, tmp_path):
    kindling("pretrain", **pretraining, max_steps=4, log_interval=1)
    kindling("pretrain", max_steps=9, from_resume=1)
    steps = curve(tmp_path / "out/pretrain")
    assert [step for step, *_ in steps] == list(range(1, 10))
    assert all(rate > 0 for _, _, rate, _ in steps)
    assert len(read_run(tmp_path / "out/pretrain")["lineage"]["stages"]) == 1


def test_resume_refuses_what_would_make_it_another_run(pretraining, tmp_path, monkeypatch):
    interrupted(monkeypatch, "pretrain", 2, **pretraining, max_steps=6, batch_size=4)
    other = write_rows(tmp_path / "other.jsonl", [{"text": "Other words."}])
    assert "--learning_rate is 0.5" in refusal("pretrain", from_resume=1, learning_rate=0.5)
    assert "data is not what" in refusal("pretrain", from_resume=1, data_path=other)
    assert "must still be 4" in refusal("pretrain", from_resume=1, batch_size=3)
    assert "has not finished" in refusal("chat", load_from="pretrain", prompt="a")
    assert "batch size 2, accumulation steps 2" in kindling("pretrain", from_resume=1, batch_size=2).err


def test_a_run_that_chose_to_compile_resumes_uncompiled_where_it_cannot(pretraining, tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(torch.nn.Module, "compile", lambda block: compiled.append(block))
    with_capabilities(monkeypatch, compile_obstacle=None, compile_pays_after=0)
    assert "Compile: on" in interrupted(monkeypatch, "pretrain", 2, **pretraining, max_steps=6, batch_size=2).err
    compiled.clear()
    assert "Compile: off" not in interrupted(monkeypatch, "pretrain", 4, from_resume=1).err
    assert compiled

    compiled.clear()
    with_capabilities(monkeypatch, compile_obstacle="Triton is missing")
    assert "--use_compile 1 cannot work here: Triton is missing" in refusal("pretrain", from_resume=1, use_compile=1)
    said = kindling("pretrain", from_resume=1).err
    assert "Compile: off (Triton is missing)" in said
    assert "Resuming from step 4" in said
    assert not compiled
    assert read_run(tmp_path / "out/pretrain")["position"]["step"] == 6


def test_two_runs_cannot_share_a_folder(pretraining, monkeypatch):
    original, refusals = Loop.run, []

    def train_beside_a_second_run(loop, monitor):
        refusals.append(refusal("pretrain", **pretraining, overwrite=1))
        original(loop, monitor)

    monkeypatch.setattr(Loop, "run", train_beside_a_second_run)
    kindling("pretrain", **pretraining, max_steps=1)
    assert "Another run is writing" in refusals[0]


def test_a_model_loads_from_its_folder_alone_and_refuses_another_tokenizer(files, tmp_path):
    shape = {"num_hidden_layers": 3, "hidden_size": 96, "vocab_size": 333}
    kindling("pretrain", data_path=files / "text.jsonl", **shape, max_steps=1)
    folder = (tmp_path / "out/pretrain").rename(tmp_path / "moved")
    assert shape.items() <= vars(load(folder).backbone.config).items()
    tuning = {"data_path": files / "chats.jsonl", "from_weight": folder}
    assert "another tokenizer" in refusal("sft", **tuning, tokenizer=files / "tokenizer")
    assert "--hidden_size asks for" in refusal("sft", **tuning, hidden_size=64)
    tokenizer().save(folder)
    assert "another tokenizer" in refusal("sft", **tuning)
