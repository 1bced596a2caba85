"""The student samples, and the teacher's predictions are the signal at every token."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kindling.trainer.algorithms.distillation import on_policy
from support import TINY, exchange, interrupted, kindling, read_run, refusal, write_rows


@pytest.fixture(scope="module")
def flags(coin, files, tmp_path_factory):
    """The student says tails, unless its system prompt says heads. It is its own teacher."""
    folder, asked = tmp_path_factory.mktemp("told"), [f"Toss {number}" for number in range(80)]
    chats = [{"messages": exchange(text, "tails")} for text in asked]
    chats += [{"messages": [{"role": "system", "content": "heads"}, *exchange(text, "heads")]} for text in asked]
    told = {"data_path": write_rows(folder / "chats.jsonl", chats), "tokenizer": files / "tokenizer", "batch_size": 8}
    kindling("sft", **told | TINY, from_weight="none", max_steps=100, save_dir=folder, device="cpu")
    model = folder / "full_sft"
    return coin | {"from_weight": model, "teacher": model, "on_policy": 1, "teacher_system": "heads", "replay": 0}


def heads(model, flags):
    return json.loads(kindling("eval --json", task="reward", load_from=model, data_path=flags["val_path"]).out)["score"]


@pytest.mark.parametrize("rank", [0, 8])
def test_the_student_learns_what_only_the_teacher_was_told(rank, flags, monkeypatch):
    if rank:  # The teacher is then the student's own base, and is not loaded again.
        monkeypatch.setattr(on_policy, "load_saved", None)
    kindling("distill", **flags | {"lora_rank": rank, "learning_rate": 1e-2 if rank else 3e-3, "max_steps": 30})
    run = read_run(Path("out/distill"))
    assert heads(flags["from_weight"], flags) < 0.1 < 0.9 < heads("distill", flags)
    assert run["verdict"]["outcome"] == "improved" and not run.get("system") and run["settings"]["kl"] == "reverse"


def test_a_teacher_that_sees_nothing_more_than_the_student_has_nothing_to_teach(flags):
    kindling("distill", **{name: value for name, value in flags.items() if name != "teacher_system"} | {"max_steps": 1})
    assert read_run(Path("out/distill"))["verdict"]["before"] == pytest.approx(0, abs=1e-6)


def test_resume_is_exact(flags, monkeypatch):
    given = flags | {"max_steps": 4}
    kindling("distill", **given, save_weight="whole")
    assert interrupted(monkeypatch, "distill", 2, **given).status == 130
    assert "has changed or gone" not in kindling("distill", from_resume=1).err
    resumed, whole = (load_file(f"out/{name}/model.safetensors") for name in ("distill", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize("given", [{"on_policy": 1, "alpha": 0.1}, {"teacher_system": "Hm."}])
def test_a_flag_of_the_other_kind_of_distillation_is_refused(given):
    assert "does not apply with --on_policy" in refusal("distill", **given)
