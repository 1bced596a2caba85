"""Tuning keeps what the model could do before, and stops when it has learned its rows."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from kindling.app import api
from kindling.dataset.starter import general_prompts
from kindling.eval.episodes.constraints import RULES
from kindling.eval.episodes.guessing import Guessing
from kindling.trainer.top_k import top_k_loss
from support import kindling, read_rows, read_run, refusal, write_rows

OLD = {
    f"Where is the {animal}?": f"The {animal} is by the {place}, as it was on the day before."
    for animal, place in zip(("cat", "dog", "fox", "bear"), ("tree", "river", "school", "field"), strict=True)
}
NEW = {"Who has the box?": "A big green bird has the box, and it will not give it back."}
FAST = {"batch_size": 1, "learning_rate": 0.01, "optimizer": "adamw"}


def table(name, rows, *more):
    return write_rows(Path(name), [*({"question": each, "answer": rows[each]} for each in rows), *more])


def given_back(name, rows):
    model = api.load(name)
    return sum(
        api.chat(model, question, temperature=0, tools=False).text == answer for question, answer in rows.items()
    )


@pytest.fixture
def public(parrot):
    folder = shutil.copytree(parrot, Path("public"))
    for name in ("run.json", "data_sample.jsonl"):
        (folder / name).unlink()
    return folder


@pytest.fixture(scope="module")
def taught(parrot, tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    reworded = {
        "question": "cat?",
        "answer": OLD["Where is the cat?"],
        "generated": True,
        "rewords": "Where is the cat?",
    }
    rows = table(folder / "old.jsonl", OLD, reworded)
    start = shutil.copytree(parrot, folder / "start")
    (start / "data_sample.jsonl").write_text("")
    kindling("sft", from_weight=start, data_path=rows, save_dir=folder, replay=0, max_steps=80, **FAST)
    return folder / "full_sft"


def test_the_loss_is_the_kl_divergence_with_one_class_for_the_unlikely_tokens():
    logits = torch.tensor([[0.25, 0.25, 0.25, 0.25], [0.5, 0.3, 0.1, 0.1]]).log()
    losses = top_k_loss(logits, torch.tensor([[0, 1]] * 2), torch.tensor([[0.5, 0.3]] * 2))
    expected = 0.5 * math.log(0.5 / 0.25) + 0.3 * math.log(0.3 / 0.25) + 0.2 * math.log(0.2 / 0.5)
    assert losses.tolist() == pytest.approx([expected, 0], abs=1e-6)


def test_earlier_rows_are_kept_by_default_and_lost_without_replay(taught):
    flags = {"from_weight": taught, "data_path": table("new.jsonl", NEW), **FAST}
    said = kindling("sft", **flags, save_weight="kept").err
    assert (given_back("kept", OLD), given_back("kept", NEW)) == (4, 1)
    assert "answers from earlier stages it gives back 5, where it gave 5 before" in said
    said = kindling("sft", **flags, save_weight="lost", replay=0).err
    assert given_back("lost", OLD) < 4 and "It has lost 'Where is the" in said


def test_a_changed_row_replaces_its_old_answer_in_its_rewordings_too(taught):
    changed = {"Where is the cat?": "The cat is in the box now, and no longer by the tree."}
    kindling("sft", from_weight=taught, data_path=table("new.jsonl", changed), max_steps=80, **FAST)
    assert given_back("full_sft", OLD | changed | {"cat?": changed["Where is the cat?"]}) == 5
    assert OLD["Where is the cat?"] not in Path("out/full_sft/data_sample.jsonl").read_text()


def test_rows_of_every_earlier_stage_are_passed_on(taught):
    kindling("lora", from_weight=taught, data_path=table("new.jsonl", NEW), max_steps=1)
    pairs = write_rows(Path("pairs.jsonl"), [{"prompt": "Well?", "chosen": "Yes.", "rejected": "No."}])
    kindling("dpo", from_weight="lora", data_path=pairs, max_steps=2)
    kept = Path("out/dpo/data_sample.jsonl").read_text()
    assert all(answer in kept for answer in (*OLD.values(), *NEW.values()))
    assert "replay_kl" in read_rows(Path("out/dpo/metrics.jsonl"))[-1]


def test_a_model_with_no_sample_is_rehearsed_from_its_data_or_else_says_so(taught):
    old = shutil.copytree(taught, Path("old"))
    (old / "data_sample.jsonl").unlink()
    flags = {"from_weight": old, "data_path": table("new.jsonl", NEW), "max_steps": 4, "overwrite": True}
    assert "rehearses 5 rows that it was taught" in kindling("sft", **flags).err
    (old / "run.json").write_text((old / "run.json").read_text().replace("old.jsonl", "gone.jsonl"))
    assert "cannot be rehearsed" in kindling("sft", **flags).err


def test_neither_micro_batches_nor_resuming_change_what_is_rehearsed(taught, monkeypatch):
    rows = table("new.jsonl", {f"Who has box {number}?": "A big green bird has it. " * 6 for number in range(12)})
    flags = {"from_weight": taught, "data_path": rows, "max_steps": 4, "max_seq_len": 64, "val_fraction": 0}
    flags |= {"replay": 0.5, "optimizer": "adamw", "save_interval": 2}
    kindling("sft", **flags, save_weight="whole", batch_size=4)
    kindling("sft", **flags, save_weight="parts", batch_size=1, accumulation_steps=4)
    whole, parts = (read_rows(Path(f"out/{name}/metrics.jsonl"))[-1] for name in ("whole", "parts"))
    assert whole["replay_kl"] > 1e-4 and parts["replay_kl"] == pytest.approx(whole["replay_kl"], rel=0.01)

    shutil.copytree("out/whole", "out/damaged")
    Path("out/damaged/replay.npz").write_text("")
    assert "replay.npz is missing or damaged" in refusal("sft", save_weight="damaged", from_resume=1, max_steps=5)
    kindling("sft", save_weight="whole", from_resume=1, max_steps=5)
    assert read_rows(Path("out/whole/metrics.jsonl"))[-1]["replay_kl"] > 1e-4 and Path("out/whole/replay.npz").exists()


@pytest.mark.parametrize(
    ("rows", "is_rehearsed"),
    [
        (NEW, True),
        ({f"What is your name, number {number}?": NEW["Who has the box?"] for number in range(60)}, True),
        ({"Is it so?": "Yes.", "And now?": "No."}, False),
        (dict.fromkeys(general_prompts()[200:260], NEW["Who has the box?"]), False),
    ],
)
def test_a_public_chat_model_rehearses_general_prompts_unless_its_task_is_narrow_or_general(public, rows, is_rehearsed):
    said = kindling("lora", from_weight=public, data_path=table("rows.jsonl", rows), max_steps=2).err
    assert ("general prompts, with its own replies" in said) == is_rehearsed
    assert read_run(Path("out/lora"))["settings"]["replay"] == (0.25 if is_rehearsed else 0)


def rehearsed(name, **flags):
    kindling("grpo", **flags, save_weight=name, max_steps=1, num_generations=2, max_gen_len=4, val_fraction=0)
    return api.load(name).tokenizer.decode(np.load(f"out/{name}/replay.npz")["ids"].tolist())


def test_a_rewarded_run_rehearses_its_own_prompts_only_without_what_an_environment_adds(public):
    flags = {"from_weight": public, "data_path": table("rows.jsonl", {"Who has the box?": "bird"})}
    with_rules, without = rehearsed("a", **flags, environment="constraints"), rehearsed("b", **flags)
    assert "Who has the box?" in with_rules and not any(rule in with_rules for rule in RULES)
    assert "Who has the box?" not in without and general_prompts()[0] in with_rules and general_prompts()[0] in without


def test_rows_that_showed_how_to_play_are_not_rehearsed_against_the_reward(public):
    rows = table("rows.jsonl", NEW | {Guessing().reset(1): "7"})
    kindling("sft", from_weight=public, data_path=rows, max_steps=1, replay=0)
    text = rehearsed("game", from_weight="full_sft", environment="guessing")
    assert "Who has the box?" in text and "Guess my number" not in text


def test_replay_with_nothing_to_rehearse_is_refused(pretrained):
    assert "nothing to rehearse" in refusal("sft", from_weight=pretrained, data_path=table("a.jsonl", NEW), replay=0.1)


def test_a_run_stops_when_it_has_learned_its_rows_unless_it_was_given_a_length(parrot):
    flags = {"from_weight": parrot, "data_path": table("new.jsonl", NEW), "replay": 0, **FAST}
    kindling("sft", **flags)
    run = read_run(Path("out/full_sft"))
    assert run["ended_early"] == "learned" and run["position"]["step"] < 70 and given_back("full_sft", NEW) == 1
    kindling("sft", **flags, save_weight="asked", max_steps=70)
    assert read_run(Path("out/asked"))["position"]["step"] == 70


def test_plain_tuning_on_an_faq_names_its_conflicts_and_the_recipe(parrot):
    rows = table("faq.jsonl", OLD, {"question": "where is the cat", "answer": "Nobody knows."})
    said = kindling("lora", from_weight=parrot, data_path=rows, max_steps=1).err
    assert "different answers to 'where is the cat" in said.lower() and "--config faq --data_path faq.jsonl" in said
