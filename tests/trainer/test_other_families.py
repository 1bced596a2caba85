"""Every algorithm trains the families that transformers runs. `make test-families` tries every pair of the two."""

import os
from dataclasses import replace
from functools import cache
from random import Random

import pytest
import torch

from families import FAMILIES, OTHERS, save_family
from kindling.dataset.starter.judgements import solution
from kindling.formats.lookup import open_model
from kindling.model import load
from kindling.model.loading import load_frozen, load_saved, save
from kindling.model.lora import new_adapter, select_layers
from kindling.trainer.planning.fitting import saved_bytes_per_token
from support import CPU, interrupted, kindling, logits, random_ids, read_run, refusal, stories, write_rows

ALGORITHMS = ["sft", "lora", "qlora", "dpo", "reward", "prm", "grpo", "ppo", "distill"]
if os.environ.get("KINDLING_EVERY_FAMILY"):
    PAIRS = [(name, algorithm) for name in FAMILIES | OTHERS for algorithm in ALGORITHMS]
else:
    PAIRS = [(name, ALGORITHMS[index * 4 % len(ALGORITHMS)]) for index, name in enumerate(FAMILIES)]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("family")
        save_family(name, folder)
        return folder

    return make


@pytest.fixture(scope="module")
def commands(files, tmp_path_factory):
    """Return the command and the flags of each algorithm."""
    folder, rng = tmp_path_factory.mktemp("data"), Random(0)
    texts = [text.split() for text in stories(24, seed=2)]
    pairs = [{"prompt": " ".join(t[:9]), "chosen": " ".join(t[9:14]), "rejected": " ".join(t[20:23])} for t in texts]
    (folder / "reward.py").write_text("def length(reply):\n    return len(reply)\n")
    chats = {"data_path": files / "chats.jsonl", "max_seq_len": 96, "val_fraction": 0.03}
    judged = {"data_path": write_rows(folder / "pairs.jsonl", pairs)}
    sampled = chats | {"reward": f"{folder / 'reward.py'}:length", "max_gen_len": 6, "num_generations": 3}
    return {
        "sft": ("sft", chats),
        "lora": ("lora", chats),
        "qlora": ("lora", chats | {"base_dtype": "nf4"}),
        "dpo": ("dpo", judged | {"lora_rank": 4}),
        "reward": ("reward", judged),
        "prm": ("prm", {"data_path": write_rows(folder / "steps.jsonl", [solution(rng) for _ in range(24)])}),
        "grpo": ("grpo", sampled | {"beta": 0.1}),
        "ppo": ("ppo", sampled | {"lora_rank": 4}),
        "distill": ("distill", chats),
    }


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr("kindling.trainer.algorithm.SAMPLE_TOKENS", 3)
    monkeypatch.setattr("kindling.trainer.algorithms.sft.general_bits_per_byte", lambda _: 1.0)


def weights(folder):
    return next(folder.glob("*model.safetensors")).read_bytes()


@pytest.mark.parametrize(("name", "algorithm"), PAIRS)
@pytest.mark.slow
def test_each_algorithm_steps_and_resumes_exactly(name, algorithm, folder_of, commands, monkeypatch, tmp_path):
    command, flags = commands[algorithm]
    flags = flags | {"from_weight": folder_of(name), "max_steps": 3, "batch_size": 2, "keep": "last"}
    if algorithm == "distill":
        flags["teacher"] = folder_of("gemma4" if name == "lfm2" else "lfm2")
    assert "transformers runs this family" in kindling(command, **flags, save_weight="whole").err
    assert "saved at step 1" in interrupted(monkeypatch, command, 1, **flags, save_weight="parts").err
    first_step = weights(next((tmp_path / "out/parts/checkpoints").iterdir()))
    kindling(command, from_resume=1, save_weight="parts")
    assert weights(tmp_path / "out/parts") == weights(tmp_path / "out/whole") != first_step


@pytest.mark.parametrize("name", [*FAMILIES, "gpt2"])
def test_peft_loads_the_adapter(name, folder_of, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    saved = open_model(str(folder_of(name)), tmp_path)
    adapter = new_adapter(saved.config, select_layers(saved.config, [], None), rank=4, alpha=8, dropout=0, seed=0)
    for _, b in adapter.matrices.values():
        b.normal_(std=0.05)
    adapted = replace(saved, adapter=adapter)
    save(load_frozen(adapted, CPU, "float32"), tmp_path / "adapter")

    ids, stock = random_ids(), AutoModelForCausalLM.from_pretrained(folder_of(name))
    untuned = stock(ids).logits
    expected = PeftModel.from_pretrained(stock, tmp_path / "adapter")(ids).logits
    assert not torch.allclose(expected, untuned, atol=1e-2)
    assert torch.allclose(logits(load("adapter"), ids), expected, atol=2e-4)
    assert torch.allclose(logits(load_saved(adapted.merged(), CPU), ids), expected, atol=2e-4)


def test_transformers_loads_a_reward_model_and_rl_uses_one_that_it_cannot(folder_of, commands):
    from transformers import AutoModelForSequenceClassification

    flags = commands["reward"][1] | {"max_steps": 2, "learning_rate": 0.01, "keep": "last"}
    assert "only Kindling" not in kindling("reward", **flags, from_weight=folder_of("mistral")).err
    ids, model = random_ids(1), load("reward")
    found = model.backbone.scores(model.backbone(ids).hidden)[0, -1]
    expected = AutoModelForSequenceClassification.from_pretrained("out/reward")(ids).logits[0, 0]
    assert found.item() == pytest.approx(expected.item(), abs=1e-4) and found != 0

    assert "only Kindling" in kindling("reward", **flags, from_weight=folder_of("lfm2"), save_weight="judge").err
    flags = {key: value for key, value in commands["grpo"][1].items() if key != "reward"}
    kindling("grpo", **flags, from_weight=folder_of("olmo2"), reward_model_path="judge", max_steps=1, batch_size=2)


@pytest.mark.parametrize("name", ["gemma4", "qwen3.5", "granite4 mamba", "mixtral"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_base_in_half_precision_trains_and_samples(name, dtype, folder_of, commands, tmp_path):
    flags = commands["grpo"][1] | {"from_weight": folder_of(name), "max_steps": 1, "batch_size": 2}
    said = kindling("grpo", **flags, lora_rank=4, base_dtype="bfloat16", dtype=dtype).err
    assert ("grouped by length" in said) == (name in ("qwen3.5", "granite4 mamba"))
    assert load("grpo", dtype=dtype).backbone.fast.batched_decoding


def test_rows_stay_within_a_table_of_learned_positions(files, tmp_path):
    save_family("gpt2", tmp_path / "model", max_position_embeddings=48)
    flags = {"from_weight": "model", "data_path": files / "chats.jsonl", "max_steps": 1}
    assert "at most 48" in refusal("sft", **flags, max_seq_len=64)
    assert "rows are cut to it" in kindling("sft", **flags).err
    assert read_run(tmp_path / "out/full_sft")["data"]["row_length"] == 48


def test_flags_that_only_our_transformer_follows_are_refused(folder_of, files):
    folder = folder_of("mixtral")
    assert "not supported" in refusal(
        "sft", from_weight=folder, data_path=files / "chats.jsonl", router_aux_loss_coef=1
    )
    assert "not supported" in refusal("chat", load_from=folder, prompt="Hello", inference_rope_scaling=1)


@pytest.mark.parametrize("name", ["olmo2", "qwen3.5"])
def test_the_measured_activations_are_what_a_forward_pass_keeps(name, folder_of):
    model, length = load(folder_of(name)), 127
    with torch.profiler.profile(profile_memory=True) as profile:
        hidden = model.backbone(random_ids(1, length)).hidden
    kept = sum(event.self_cpu_memory_usage for event in profile.events()) - hidden.nbytes
    assert saved_bytes_per_token(model, length) * length == pytest.approx(kept, rel=0.15)
