"""Training on a narrow task says how many held-out answers are right, and what the model lost."""

import json
import math
import shutil
from importlib.resources import files as package_files
from random import Random

import pytest
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import tensor

from kindling.eval import exact_answers as answers
from kindling.eval.likelihood import general_bits_per_byte
from kindling.eval.verdict import verdict
from kindling.formats.run import HeldOutSize, Validation, read_training_run
from kindling.trainer.planning import plan
from support import exchange, interrupted, kindling, logits, random_model, read_rows, read_run, stories, write_rows

KINDS = {"cat": "animal", "dog": "animal", "cake": "food", "soup": "food"}


def table(path, count, seed, answer):
    rng = Random(seed)
    things = rng.choices(list(KINDS), k=count)
    rows = [{"messages": exchange(f"{rng.randrange(1000)} {thing}", answer(thing))} for thing in things]
    return write_rows(path, rows)


def train(folder, pretrained, answer, **flags):
    data = {"data_path": table(folder / "train.jsonl", 200, 0, answer)}
    data["val_path"] = table(folder / "val.jsonl", 40, 1, answer)
    defaults = {"from_weight": pretrained, "save_dir": folder, "device": "cpu", "batch_size": 2, "learning_rate": 5e-3}
    return kindling("sft", **data | defaults | flags).err, folder / "full_sft"


@pytest.fixture(scope="module")
def labeler(pretrained, tmp_path_factory):
    return train(tmp_path_factory.mktemp("labeler"), pretrained, KINDS.get, max_steps=60, val_interval=10)


def test_exact_match_is_reported_before_during_and_after(labeler):
    said, folder = labeler
    run = read_run(folder)
    before = run["before"]["exact_match"]
    assert (before < 0.7, run["after"]["exact_match"], run["after"]["macro_f1"]) == (True, 1, 1)
    assert sum("exact_match" in row for row in read_rows(folder / "metrics.jsonl")) == 6
    assert f"The model improved: the validation exact match went from {before:.3f} to 1.000" in said
    assert "Next: kindling eval --task match" in said
    (listed,) = map(json.loads, kindling("list --json", save_dir=folder.parent).out.splitlines())
    assert (listed["metric"], listed["higher_is_better"], listed["saved"]) == ("exact_match", True, 1)


def test_a_sample_shows_the_expected_answer(labeler):
    sample = read_rows(labeler[1] / "samples.jsonl")[-1]["text"]
    assert sample.endswith(("▸animal (expected: animal)", "▸food (expected: food)"))


def test_the_score_is_that_of_the_reloaded_model_although_likely_replies_are_not_generated(
    pretrained, tmp_path, monkeypatch
):
    generated, generate = [], answers.greedy_replies
    monkeypatch.setattr(answers, "greedy_replies", lambda *given: generated.append(len(given[1])) or generate(*given))
    rng = Random(0)
    path = table(tmp_path / "noisy.jsonl", 800, 0, lambda thing: KINDS[thing] if rng.random() < 0.7 else "other")
    kindling("sft", from_weight=pretrained, data_path=path, batch_size=2, learning_rate=5e-3, max_steps=60)
    run = read_run(tmp_path / "out/full_sft")
    result = json.loads(kindling("eval --task match --json --held_out", data_path=path).out)
    assert (result["score"], result["n"]) == (run["after"]["exact_match"], run["held_out"]["count"])
    assert 0.5 < result["score"] < 1
    assert 0 < generated[-1] < generated[0] == result["n"]


def test_json_answers_report_validity_and_f1_by_field(pretrained, tmp_path):
    _, folder = train(tmp_path, pretrained, lambda thing: json.dumps({"kind": KINDS[thing]}), max_steps=80)
    run = read_run(folder)
    assert (run["before"]["valid_json"], run["after"]["valid_json"]) == (0, 1)
    assert run["after"]["field_f1"] == pytest.approx(run["after"]["exact_match"])


def test_free_text_is_not_matched(pretrained, tmp_path):
    _, folder = train(tmp_path, pretrained, lambda thing: stories(1)[0][:100], max_steps=1)
    assert "exact_match" not in read_run(folder)["after"]


@pytest.mark.parametrize(
    ("answer", "flags", "expected"),
    [
        (KINDS.get, {}, ("muon", 0.0078, {"1", "2"})),
        (KINDS.get, {"optimizer": "adamw"}, ("adamw", 0.0035, {"1", "2"})),
        (KINDS.get, {"learning_rate": 1e-4, "lora_layers": 3}, ("muon", 1e-4, {"0", "1", "2"})),
        (lambda thing: stories(1)[0][:100], {}, ("adamw", 0.0012, {"0", "1", "2"})),
    ],
)
def test_an_adapter_for_a_narrow_task_has_its_own_defaults(answer, flags, expected, pretraining, tmp_path, monkeypatch):
    kindling("pretrain", **pretraining | {"hidden_size": 256, "num_hidden_layers": 3}, max_steps=1)
    public = shutil.copytree(tmp_path / "out/pretrain", tmp_path / "public", ignore=shutil.ignore_patterns("run.json"))
    path = table(tmp_path / "train.jsonl", 40, 0, answer)
    interrupted(monkeypatch, "lora", 1, from_weight=public, data_path=path, max_steps=3, batch_size=1, **flags)
    kindling("lora", from_resume=1)
    settings = read_run(tmp_path / "out/lora")["settings"]
    names = load_file(tmp_path / "out/lora/adapter_model.safetensors")
    blocks = {name.partition("layers.")[2][0] for name in names}
    assert (settings["optimizer"], settings["learning_rate"], blocks) == expected


@pytest.mark.parametrize(
    ("flags", "tokens_per_second", "count"),
    [({}, 1, 300), ({"val_samples": 7}, 1, 7), ({"minutes": 5}, 1, 100), ({"minutes": 5}, 1e6, 300)],
)
def test_a_run_with_little_time_validates_on_a_sample_and_resumes_with_it(
    flags, tokens_per_second, count, pretrained, tmp_path, monkeypatch
):
    monkeypatch.setattr(plan, "measured_speed", lambda *_: tokens_per_second)
    measured, measure = [], answers.measure_match
    monkeypatch.setattr(answers, "measure_match", lambda *given: measured.append(given[0]) or measure(*given))
    data = {
        "data_path": table(tmp_path / "train.jsonl", 100, 0, KINDS.get),
        "val_path": table(tmp_path / "val.jsonl", 300, 1, KINDS.get),
    }
    interrupted(monkeypatch, "sft", 2, from_weight=pretrained, **data, **flags, max_steps=4, batch_size=1)
    said = kindling("sft", from_resume=1).err
    assert len(measured[0]) == count
    assert measured[-1] == measured[0]
    assert f"Validation on {count} conversations" in said


def test_one_line_says_what_was_lost_on_general_text(labeler):
    said, folder = labeler
    before, after = (read_run(folder)[when]["general_bpb"] for when in ("before", "after"))
    (line,) = [line for line in said.splitlines() if "general" in line]
    assert f"from {before:.3f} to {after:.3f}, which is {after / before - 1:.1%} worse" in line


def test_general_bits_per_byte_equal_the_plain_computation():
    model = random_model()
    paragraphs = package_files("kindling.eval").joinpath("general_text.txt").read_text(encoding="utf-8").splitlines()
    nats = 0
    for paragraph in paragraphs:
        ids = [model.tokenizer.end_of_text, *model.tokenizer.encode(paragraph)]
        nats += F.cross_entropy(logits(model, [ids])[0, :-1], tensor(ids[1:]), reduction="sum").item()
    assert general_bits_per_byte(model) == pytest.approx(nats / math.log(2) / len("".join(paragraphs)), rel=1e-4)


@pytest.mark.parametrize(("last", "is_warning"), [(0.895, False), (0.8, True)])
def test_a_rising_loss_is_no_warning_while_exact_match_holds(last, is_warning, labeler):
    run = read_training_run(labeler[1])
    run.held_out = HeldOutSize(500, "conversation")
    run.baselines |= {"counts": [1] * 500, "trivial": {}, "start": {"totals": [0] * 500}}
    for name, step, loss, share in (("best", 30, 0.1, 0.9), ("last", 60, 0.2, last)):
        totals = [int(index < 500 * share) for index in range(500)]
        setattr(run, name, Validation(step, {"val_loss": loss, "exact_match": share}, {"totals": totals}))
    assert verdict(run, labeler[1]).is_warning == is_warning
