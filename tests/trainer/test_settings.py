import os

import pytest

from kindling.trainer.algorithms.pretrain import PretrainSettings
from kindling.trainer.planning.presets import PRESETS
from kindling.trainer.settings import PRESET_NAMES, SIZES
from support import kindling, program, read_rows, read_run, refusal, write_rows

BASE = {"hidden_size": 32, "num_hidden_layers": 1, "max_seq_len": 32, "max_steps": 4, "vocab_size": 350}
CHANGES_THE_WEIGHTS = {
    "muon_block_size": 8,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "use_moe": 1,
    "vocab_size": 380,
    "tokenizer_type": "sentencepiece",
    "preset": "minimind-64m",
    "max_steps": 5,
    "minutes": 1e-6,
    "max_seq_len": 40,
    "batch_size": 2,
    "accumulation_steps": 7,
    "optimizer": "adamw",
    "learning_rate": 1e-4,
    "weight_decay": 0,
    "grad_clip": 1e-3,
    "decay_embeddings": 1,
    "embedding_init": "cooccurrence",
    "seed": 1,
    "dtype": "bfloat16",
    "val_fraction": 0.3,
}
FOR_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "router_aux_loss_coef": 1}


@pytest.fixture(scope="module")
def weights_with(files, tmp_path_factory):
    def train(**changes):
        folder = tmp_path_factory.mktemp("run")
        kindling(
            "pretrain", **BASE | {"data_path": files / "text.jsonl", "dtype": "float32"} | changes, save_dir=folder
        )
        return (folder / "pretrain/model.safetensors").read_bytes()

    return train


@pytest.fixture(scope="module")
def usual(weights_with):
    return weights_with()


def test_the_same_settings_give_the_same_weights(weights_with, usual):
    assert weights_with() == usual


@pytest.mark.parametrize("name", CHANGES_THE_WEIGHTS)
def test_a_setting_changes_the_run(name, weights_with, usual):
    assert weights_with(**{name: CHANGES_THE_WEIGHTS[name]}) != usual


def test_averaging_changes_a_run_that_is_longer_than_its_window(weights_with):
    assert weights_with(max_steps=20, average_weights=1) != weights_with(max_steps=20, average_weights=0)


@pytest.mark.parametrize("name", FOR_EXPERTS)
def test_a_setting_for_experts_changes_a_mixture_and_is_refused_without_one(name, weights_with, files):
    assert weights_with(use_moe=1, **{name: FOR_EXPERTS[name]}) != weights_with(use_moe=1)
    assert f"--{name}" in refusal("pretrain", **BASE, data_path=files / "text.jsonl", **{name: FOR_EXPERTS[name]})


def test_intervals_and_workers_take_effect(pretraining, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")
    kindling("pretrain", **pretraining, max_steps=9, log_interval=4, val_interval=3, num_workers=1)
    logged = {row["step"]: "val_loss" in row for row in read_rows(tmp_path / "out/pretrain/metrics.jsonl")}
    assert logged == {1: False, 3: True, 4: False, 6: True, 8: False, 9: True}
    assert os.environ["RAYON_NUM_THREADS"] == "1"


def test_val_path_is_what_is_measured_and_its_overlap_is_reported(pretraining, files, tmp_path):
    copied = write_rows(tmp_path / "val.jsonl", read_rows(files / "text.jsonl")[:7])
    said = kindling("pretrain", **pretraining, val_path=copied, max_steps=1).err
    assert "60 passages" in said
    assert "7 held out but also in the training data" in said


@pytest.mark.parametrize("flag", ["use_compile", "gradient_checkpointing"])
def test_a_faster_or_smaller_path_learns_the_same(flag, pretraining, tmp_path):
    if flag == "use_compile":
        program("g++")
    for value in (0, 1):
        kindling("pretrain", **pretraining, **{flag: value}, max_steps=5, batch_size=2, save_weight=f"run{value}")
    plain, other = (read_run(tmp_path / f"out/run{value}") for value in (0, 1))
    assert other["settings"][flag]
    assert other["after"] == pytest.approx(plain["after"], rel=1e-4)


def test_every_setting_has_a_test():
    elsewhere = """data_path columns skip_bad_rows calculator_calls encoding system split sheet num_workers val_path
        save_dir save_weight overwrite device tokenizer from_weight
        from_resume epochs gradient_checkpointing use_compile log_interval val_interval save_interval use_wandb
        wandb_project use_tensorboard lora_rank lora_alpha lora_dropout lora_targets lora_layers base_dtype
        max_memory shard keep patience shift_sequences average_weights data_version"""
    tested = {*CHANGES_THE_WEIGHTS, *FOR_EXPERTS, *elsewhere.split()}
    assert PretrainSettings.flags().keys() == tested


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"hidden_size": 100}, "does not divide"),
        ({"num_attention_heads": 3}, "does not divide into 3 heads"),
        ({"num_attention_heads": 4, "num_key_value_heads": 3}, "cannot share"),
        ({"use_moe": 1, "num_experts_per_tok": 5}, "5 of 4 experts"),
        ({"learning_rate": "nan"}, "finite"),
        ({"optimizer": "adamw", "muon_block_size": 64}, "cannot apply"),
        ({"batch_size": 0}, "at least 1"),
        ({"save_weight": "../elsewhere"}, "plain name"),
        ({"wandb_project": "p"}, "--use_wandb"),
        ({"device": "tpu"}, "Present: "),
    ],
)
def test_a_setting_that_cannot_work_is_refused(flags, message, pretraining):
    assert message in refusal("pretrain", **pretraining | flags)


def test_every_preset_can_be_asked_for_and_the_automatic_ones_grow():
    assert tuple(PRESETS) == PRESET_NAMES
    sizes = [PRESETS[name].parameters() for name in SIZES]
    assert sizes == sorted(sizes)
