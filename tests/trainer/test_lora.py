import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from kindling.formats.lookup import open_model
from kindling.model import load
from kindling.model.loading import load_frozen, save
from support import (
    CPU,
    MOE,
    interrupted,
    kindling,
    logits,
    random_ids,
    random_model,
    read_run,
    refusal,
    snapshot,
    stock_model,
)


@pytest.fixture
def tuning(files, pretrained):
    return {"data_path": files / "chats.jsonl", "from_weight": pretrained, "max_steps": 8, "batch_size": 1}


def adapter(tmp_path, name="lora"):
    return (tmp_path / "out" / name / "adapter_model.safetensors").read_bytes()


@pytest.mark.parametrize("choice", [{}, {"lora_targets": "q_proj,down_proj", "lora_layers": 1, "lora_alpha": 5.5}])
def test_peft_and_the_merged_model_give_the_adapters_logits(choice, tuning, pretrained, tmp_path):
    before = snapshot(pretrained)
    kindling("lora", **tuning, **choice, lora_rank=4)
    assert snapshot(pretrained) == before
    assert len(load_file("out/lora/adapter_model.safetensors")) == (4 if choice else 28)
    ours = logits(load("lora"), random_ids())
    assert (ours - logits(load(pretrained), random_ids())).abs().max() > 0.05

    stock = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(pretrained), "out/lora")
    assert (stock(random_ids()).logits - ours).abs().max() < 1e-4
    kindling("export", load_from="lora", output="merged")
    assert (AutoModelForCausalLM.from_pretrained("merged")(random_ids()).logits - ours).abs().max() < 1e-4


def peft_adapter(tmp_path, **options):
    stock_model("qwen2", tmp_path / "base")
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config).eval()
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    return model


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True, "target_modules": ["v_proj"], "layers_to_transform": [1]}]
)
def test_pefts_adapters_load_here(options, tmp_path):
    expected = peft_adapter(tmp_path, **options)(random_ids()).logits
    assert (logits(load("adapter"), random_ids()) - expected).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"alpha_pattern": {"q_proj": 3}}, "alpha_pattern"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_that_does_more_than_lora_is_refused(options, message, tmp_path):
    peft_adapter(tmp_path, **options)
    assert message in refusal("chat", load_from="adapter", prompt="a")


def test_an_adapter_for_another_base_is_refused(tuning, tuned, pretrained, tmp_path):
    kindling("lora", **tuning)
    kindling("chat", weight=pretrained, lora_weight="lora", prompt="a", max_new_tokens=1)
    assert "adapter for another base" in refusal("chat", weight=tuned, lora_weight="lora", prompt="a")
    peft_adapter(tmp_path)
    assert "this base model calls for" in refusal("chat", weight=tuned, lora_weight="adapter", prompt="a")


def test_an_adapter_finds_a_base_that_moved_with_it(tuning, pretrained, tmp_path):
    shutil.copytree(pretrained, tmp_path / "out/full_sft")
    kindling("lora", **tuning | {"from_weight": "full_sft"}, lora_name="mine")
    expected = logits(load("mine"), random_ids())
    (tmp_path / "out").rename(tmp_path / "moved")
    assert torch.equal(logits(load("moved/mine"), random_ids()), expected)
    shutil.rmtree(tmp_path / "moved/full_sft")
    assert "--lora_weight" in refusal("chat", load_from="moved/mine", prompt="a")


def test_the_base_of_a_users_adapter_is_not_replaced_unasked(files, little_starter_data):
    kindling("sft", hidden_size=16, num_hidden_layers=1, max_steps=1)
    kindling("lora", data_path=files / "chats.jsonl", max_steps=1)
    assert "Your adapter" in refusal("sft", max_steps=1)
    assert "Your adapter" in refusal("sft", from_weight="lora", overwrite=1)


def test_resuming_is_exact_with_dropout(tuning, tmp_path, monkeypatch):
    kindling("lora", **tuning, lora_dropout=0.2, save_weight="whole")
    kindling("lora", **tuning, save_weight="no_dropout")
    interrupted(monkeypatch, "lora", 3, **tuning, lora_dropout=0.2)
    kindling("lora", from_resume=1)
    assert adapter(tmp_path) == adapter(tmp_path, "whole") != adapter(tmp_path, "no_dropout")


@pytest.mark.parametrize("command", ["lora", "sft"])
def test_training_goes_on_from_an_adapter(command, tuning, tmp_path):
    kindling("lora", **tuning, lora_rank=4)
    kindling(command, **tuning | {"from_weight": "lora"}, save_weight="next")
    first, second = read_run(tmp_path / "out/lora"), read_run(tmp_path / "out/next")
    assert second["before"] == pytest.approx(first["after"], rel=1e-4)
    assert (tmp_path / "out/next/adapter_config.json").exists() == (command == "lora")
    assert "of rank 4" in refusal(command, **tuning | {"from_weight": "lora"}, lora_rank=8, save_weight="other")


def test_every_algorithm_takes_a_rank(files, tmp_path):
    save(random_model(**MOE), tmp_path / "experts")
    flags = {"from_weight": "experts", "data_path": files / "text.jsonl", "max_steps": 2, "base_dtype": "bfloat16"}
    assert "the experts" in kindling("pretrain", **flags, lora_rank=2, gradient_checkpointing=1, optimizer="muon").err
    assert json.loads((tmp_path / "out/pretrain/adapter_config.json").read_text())["r"] == 2


@pytest.mark.parametrize(("storage", "bytes_per_weight", "error"), [("bfloat16", 2, 0.03), ("nf4", 0.5, 0.6)])
def test_a_narrow_base_is_held_narrow_and_gives_nearly_the_same_gradient(
    storage, bytes_per_weight, error, tuning, tmp_path
):
    stock_model("qwen2", tmp_path / "base")
    kindling("lora", **tuning | {"from_weight": "base", "val_fraction": 0.1}, base_dtype=storage)
    run = read_run(tmp_path / "out/lora")
    assert run["after"]["val_loss"] < run["before"]["val_loss"]

    def gradient(held_as):
        transformer, kept = load_frozen(open_model("lora", tmp_path / "out"), CPU, held_as).backbone, []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda x: x):
            transformer(random_ids()).hidden[..., :8].sum().backward()
        assert ((64, 96) in kept) == (held_as == "float32")  # The shape of a wide copy of a matrix.
        return transformer, torch.cat(
            [weight.grad.flatten() for weight in transformer.parameters() if weight.requires_grad]
        )

    (narrow, found), (_, expected) = gradient(storage), gradient("float32")
    assert narrow.layers[0].mlp.up_proj.base.stored.nbytes == 64 * 96 * bytes_per_weight
    assert 0 < (found - expected).norm() < error * expected.norm()


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("sft", {"lora_alpha": 8}, "applies only to LoRA"),
        ("lora", {"from_weight": "none"}, "already trained"),
        ("lora", {"lora_targets": "query"}, "q_proj"),
        ("lora", {"lora_layers": 9}, "only 2"),
    ],
)
def test_a_lora_setting_that_cannot_work_is_refused(command, flags, message, tuning):
    assert message in refusal(command, **tuning | flags)
