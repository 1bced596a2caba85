"""A run never hands back a worse model without saying so."""

import json
import math
from pathlib import Path
from random import Random

import pytest
import torch

from kindling.dataset.corpus import read_corpus
from kindling.dataset.settings import SplitSettings
from kindling.model import load
from kindling.trainer.algorithms.pretrain import Pretraining
from kindling.trainer.averaging import WeightAverage
from kindling.trainer.planning import optimization
from support import exchange, interrupted, kindling, read_rows, read_run, refusal, stories, tokenizer, write_rows

OUT = Path("out")


@pytest.fixture
def overfitting(pretraining, files, tmp_path):
    """The flags of a run that learns for a while, and then memorizes its few stories."""
    few = write_rows(tmp_path / "few.jsonl", [{"text": text} for text in stories(4, seed=5)])
    others = write_rows(tmp_path / "others.jsonl", [{"text": text} for text in stories(6, seed=6)])
    unregularized = {"weight_decay": 0, "decay_embeddings": 0, "average_weights": 0, "shift_sequences": 0}
    flags = {"data_path": few, "val_path": others, "max_steps": 120, "batch_size": 2, "val_interval": 10}
    return pretraining | unregularized | flags | {"learning_rate": 0.02}


def validation_losses(name):
    return {row["step"]: row["val_loss"] for row in read_rows(OUT / name / "metrics.jsonl") if "val_loss" in row}


def reloaded_loss(name, data, seq_len=64):
    return json.loads(kindling("eval --task bpb --json", load_from=name, data_path=data, max_seq_len=seq_len).out)[
        "loss"
    ]


def weights(name):
    return load(name).backbone.state_dict()


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), atol=0, rtol=0)


def test_pretraining_saves_the_best_weights_and_says_so(overfitting):
    said = kindling("pretrain", **overfitting).err
    losses, run = validation_losses("pretrain"), read_run(OUT / "pretrain")
    best_step = min(losses, key=losses.get)
    assert losses[120] > 1.05 * losses[best_step]
    assert (run["after"]["val_loss"], run["last"]["metrics"]["val_loss"]) == (losses[best_step], losses[120])
    assert reloaded_loss("pretrain", overfitting["val_path"]) == pytest.approx(losses[best_step], abs=1e-4)
    assert run["lineage"]["stages"][-1]["steps"] == best_step
    assert f"The weights of step {best_step} were saved" in said
    assert "overfitting" in said

    kindling("pretrain", **overfitting, keep="last", save_weight="last")
    assert reloaded_loss("last", overfitting["val_path"]) == pytest.approx(losses[120], abs=1e-4)
    assert_same_weights("last/best", "pretrain")


@pytest.mark.parametrize("command", ["sft", "lora"])
def test_tuning_keeps_what_it_memorized_with_a_warning_and_the_best_at_hand(command, tuned, files, tmp_path):
    words = Random(0)
    chats = [exchange(f"Code {n}?", " ".join(words.choices(stories(1)[0].split(), k=7))) for n in range(4)]
    data = {"data_path": write_rows(tmp_path / "faq.jsonl", [{"messages": turns} for turns in chats])}
    data["val_path"] = files / "chats.jsonl"
    flags = {"from_weight": tuned, "max_steps": 100, "learning_rate": 0.02, "save_weight": "faq"}
    said = kindling(command, **data, **flags).err
    run = read_run(OUT / "faq")
    assert "warning: The model got worse" in said and "The model is overfitting" in said
    assert f"--load_from {OUT / 'faq/best'}" in said
    assert reloaded_loss("faq", data["data_path"]) < 0.5 * reloaded_loss("faq/best", data["data_path"])
    if command == "sft":  # An adapter on so small a model cannot learn every word.
        assert kindling("chat", load_from="faq", prompt="Code 1?", temperature=0).out.strip() == chats[1][1]["content"]
    best = reloaded_loss("faq/best", data["val_path"], seq_len=256)
    assert best == pytest.approx(run["best"]["metrics"]["val_loss"], abs=1e-4)
    assert best < run["after"]["val_loss"]


def test_best_is_the_saved_model_where_the_last_weights_are_best(pretrained):
    assert not (pretrained / "best").exists()
    assert_same_weights(pretrained / "best", pretrained)


@pytest.mark.parametrize(
    "flags",
    [{}, {"patience": 2, "average_weights": 1, "shift_sequences": 1}, {"val_interval": None, "max_steps": 200}],
    ids=str,
)
def test_resuming_gives_the_same_best_and_the_same_end(flags, overfitting, monkeypatch):
    flags = {name: value for name, value in (overfitting | flags).items() if value is not None}
    kindling("pretrain", **flags, save_weight="whole")
    whole = read_run(OUT / "whole")
    best, last = whole["best"]["step"], whole["last"]["step"]
    interrupted(monkeypatch, "pretrain", best, **flags)
    interrupted(monkeypatch, "pretrain", last - 2, from_resume=1)
    kindling("pretrain", from_resume=1)
    assert validation_losses("pretrain") == validation_losses("whole")
    assert_same_weights("pretrain", "whole")


def test_patience_decays_the_rate_and_ends_the_run(overfitting):
    said = kindling("pretrain", **overfitting | {"max_steps": 1000, "log_interval": 1}, patience=2).err
    run, rows = read_run(OUT / "pretrain"), read_rows(OUT / "pretrain/metrics.jsonl")
    assert run["position"]["step"] == math.ceil(1.2 * (run["best"]["step"] + 20)) < 1000
    assert rows[-1]["lr"] < 0.1 * max(row["lr"] for row in rows)
    assert "More data is what would help" in said
    assert "already finished" in kindling("pretrain", from_resume=1).err


def test_an_extension_is_never_worse_than_the_run_that_it_extends(overfitting):
    kindling("pretrain", **overfitting | {"max_steps": 30})
    before = read_run(OUT / "pretrain")["after"]["val_loss"]
    kindling("pretrain", from_resume=1, max_steps=150)
    assert validation_losses("pretrain")[150] > before
    assert reloaded_loss("pretrain", overfitting["val_path"]) <= before + 1e-4


def test_a_run_with_more_time_than_its_data_can_use_ends_early(overfitting, monkeypatch):
    monkeypatch.setattr(optimization, "MAX_USEFUL_EPOCHS", 6)
    flags = {name: overfitting[name] for name in ("data_path", "val_path", "tokenizer", "hidden_size", "max_seq_len")}
    said = kindling("pretrain", **flags, minutes=60, log_interval=1).err
    run, rates = read_run(OUT / "pretrain"), [row["lr"] for row in read_rows(OUT / "pretrain/metrics.jsonl")]
    assert run["position"]["step"] == math.ceil(6 * run["data"]["rows"] / run["rows_per_step"])
    assert rates[-1] < 0.1 * max(rates)
    assert "More data is what would help" in said


def test_many_epochs_are_regularized_and_one_is_not(pretraining, overfitting):
    kindling("pretrain", **pretraining, epochs=1, save_weight="once")
    once = read_run(OUT / "once")["settings"]
    assert [once[name] for name in ("weight_decay", "decay_embeddings", "average_weights")] == [0.1, 0, 0]
    automatic = pretraining | {name: overfitting[name] for name in ("data_path", "val_path", "max_steps", "batch_size")}
    kindling("pretrain", **automatic | {"max_steps": 240}, keep="last")
    kindling("pretrain", **overfitting | {"max_steps": 240}, keep="last", save_weight="plain")
    assert read_run(OUT / "pretrain")["after"]["val_loss"] < 0.85 * read_run(OUT / "plain")["after"]["val_loss"]


def test_each_epoch_has_new_cuts_whatever_the_micro_batch(pretraining, overfitting, monkeypatch):
    flags = pretraining | {"data_path": overfitting["data_path"], "val_fraction": 0, "epochs": 3, "overwrite": 1}
    collate = Pretraining.collate

    def sequences(**changes):
        seen = []

        def record(algorithm, examples):
            batch = collate(algorithm, examples)
            seen.extend(map(tuple, batch.tokens.input_ids.tolist()))
            return batch

        monkeypatch.setattr(Pretraining, "collate", record)
        kindling("pretrain", **flags | changes)
        return seen

    shifted = sequences(batch_size=4)
    assert shifted == sequences(batch_size=1, accumulation_steps=4)
    assert len(set(shifted)) == len(shifted) == 3 * len(set(sequences(batch_size=4, shift_sequences=0)))


def test_the_average_is_of_recent_weights_and_leaves_training_alone(overfitting):
    weights = {"w": torch.zeros(1)}
    average = WeightAverage(weights)
    for value in (*[1.0] * 23, 3.0):
        weights["w"].fill_(value)
        average.update()
    with average.swapped_in():
        assert weights["w"].item() == 2
    assert weights["w"].item() == 3

    flags = overfitting | {"max_steps": 40, "keep": "last"}
    kindling("pretrain", **flags, save_weight="plain")
    kindling("pretrain", **flags | {"average_weights": 1})
    assert_same_weights("pretrain/checkpoints/step-000000040", "plain")
    saved = read_run(OUT / "pretrain")["after"]["val_loss"]
    assert saved == pytest.approx(reloaded_loss("pretrain", flags["val_path"]), abs=1e-4)
    assert saved != pytest.approx(read_run(OUT / "plain")["after"]["val_loss"], abs=1e-3)


@pytest.mark.parametrize("shift", [0, 1, 37])
def test_a_shifted_epoch_still_has_every_token_as_a_label_once(shift, files):
    corpus = read_corpus(SplitSettings(data_path=(str(files / "text.jsonl"),)), tokenizer(), "pretrain", OUT)
    rows, _ = corpus.rows(64, seed=0)
    plain, shifted = (rows.batch(range(len(rows)), [by] * len(rows)) for by in (0, shift))
    labels = shifted.labels.flatten()[: rows.tokens]
    assert torch.equal(labels, plain.labels.flatten()[: rows.tokens].roll(-shift))
    assert torch.equal(shifted.input_ids.flatten()[1 : rows.tokens], labels[:-1])
    assert shifted.num_labels == rows.tokens


def test_a_huge_learning_rate_is_called_divergence(pretraining, tuned, files):
    assert "diverged" in refusal("pretrain", **pretraining, max_steps=20, learning_rate=10)
    chats = {"from_weight": tuned, "data_path": files / "chats.jsonl", "val_fraction": 0}
    assert "training loss rose" in refusal("sft", **chats, max_steps=20, learning_rate=10)
    assert not list(OUT.glob("*/config.json"))


@pytest.mark.parametrize("command", ["dpo", "reward"])
def test_a_tie_counts_half_and_the_number_of_pairs_is_shown(command, tuned, tmp_path):
    rows = [{"prompt": f"Say {number}.", "chosen": "Yes.", "rejected": "No."} for number in range(10)]
    said = kindling(command, from_weight=tuned, data_path=write_rows(tmp_path / "pairs.jsonl", rows), max_steps=3).err
    assert read_run(OUT / command)["before"]["accuracy"] == 0.5
    assert "Validation on 1 pair," in said
    assert "With 1 pair the data is too little to tell" in said


@pytest.mark.parametrize("data", ["text.jsonl", "chats.jsonl"])
def test_the_interval_of_bits_per_byte_does_not_depend_on_the_packing(data, tuned, files):
    flags = {"load_from": tuned, "data_path": files / data, "limit": 8}
    scores = [json.loads(kindling("eval --task bpb --json", **flags, max_seq_len=n).out) for n in (128, 256, 2048)]
    widths = [score["high"] - score["low"] for score in scores]
    assert [score["n"] for score in scores] == [8] * 3
    # Text is cut at other places, so its tokens get other contexts, and their losses really differ a little.
    assert widths == pytest.approx([widths[0]] * 3, rel=1e-3 if data == "chats.jsonl" else 0.3)


def test_a_run_of_200_steps_has_a_curve_and_samples(pretraining):
    kindling("pretrain", **pretraining, max_steps=200, batch_size=1)
    assert len(validation_losses("pretrain")) >= 5
    assert [row["step"] for row in read_rows(OUT / "pretrain/samples.jsonl")] == list(validation_losses("pretrain"))


def test_a_run_ends_with_a_verdict_and_a_command_that_works(pretraining):
    *_, verdict, suggestion = kindling("pretrain", **pretraining, max_steps=10).err.splitlines()
    assert verdict.startswith("The model improved")
    assert suggestion.startswith(f"Next: kindling chat --load_from {OUT / 'pretrain'} --prompt")
    *_, verdict, _ = kindling("pretrain", **pretraining, max_steps=2, learning_rate=1e-7, overwrite=1).err.splitlines()
    assert verdict.startswith("warning: No difference was shown")


def test_bare_chat_takes_the_newest_model_only_if_the_default_is_absent(pretraining, files):
    assert "no model 'full_sft'" in refusal("chat", prompt="a")
    for name in ("older", "newer"):
        kindling("pretrain", **pretraining, max_steps=1, save_weight=name)
    assert f"newest one is used: {OUT / 'newer'}" in kindling("chat", prompt="a", max_new_tokens=1).err
    assert "no model 'full_sft'" in refusal("chat", prompt="a", load_from="full_sft")
    kindling("sft", data_path=files / "chats.jsonl", from_weight="older", max_steps=1)
    kindling("pretrain", **pretraining, max_steps=1, save_weight="newest")
    assert "newest" not in kindling("chat", prompt="a", max_new_tokens=1).err
