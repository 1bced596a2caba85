"""Every family trains and chats in both half precisions, under the argument checks of a GPU's kernels."""

import math
import os

import pytest
import torch

from families import FAMILIES, OTHERS, save_family
from kindling.device.runtime import Runtime
from kindling.formats.lookup import open_model
from kindling.model import Sampling, generate, load
from kindling.model.batching.shared_prefix import LabeledCompletion, next_token_group
from kindling.model.forward import forward_in_batches, token_log_probs
from kindling.model.hf import probe
from kindling.model.inference.scheduler import Scheduler
from kindling.model.loading import load_saved
from simulated import DEVICES, simulate
from support import CPU, STOCK_SHAPES, kindling, read_rows, read_run, stock_model

NAMES = [*FAMILIES, *OTHERS, "llama", "qwen2", "qwen3", "qwen3 moe"]
if os.environ.get("KINDLING_EVERY_FAMILY"):
    PAIRS = [(name, device) for name in NAMES for device in DEVICES]
else:  # One card defaults to bfloat16, and the other to float16. Only the first has FlashAttention's limits.
    PAIRS = [("granite", "t4"), ("gemma4", "rtx4090"), ("qwen3 moe", "rtx4090")]


def save(name, folder):
    if name in STOCK_SHAPES:
        stock_model(name, folder)
    else:  # Gemma 4's real global layers have wider heads than FlashAttention takes.
        save_family(name, folder, **{"global_head_dim": 512} if name == "gemma4" else {})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("name", "device"), PAIRS)
def test_a_family_takes_lora_and_grpo_steps_and_chats_and_keeps_its_fast_paths(
    name, device, spaces, tmp_path, monkeypatch
):
    monkeypatch.setattr("kindling.trainer.algorithm.SAMPLE_TOKENS", 1)
    monkeypatch.setattr("kindling.trainer.algorithms.sft.general_bits_per_byte", lambda _: 1.0)
    folder = save(name, tmp_path / "base")
    (tmp_path / "reward.py").write_text("def checksum(reply):\n    return sum(reply.encode())\n")
    flags = {
        "from_weight": folder,
        "data_path": spaces["data_path"],
        "val_fraction": 0,
        "max_steps": 1,
        "batch_size": 1,
    }
    sampling = {"reward": "reward.py:checksum", "max_gen_len": 3, "num_generations": 2, "lora_rank": 4}

    def paths(model):
        fast = getattr(model.backbone, "fast", None)
        return fast and (fast.packing, fast.batched_decoding)

    on_a_cpu = paths(load(folder))
    with simulate(device):
        said = kindling("lora", **flags, max_seq_len=128).err + kindling("grpo", **flags | sampling).err
        model = load("lora")
        (completion,) = generate(model, [[5, 6, 7]], Sampling(temperature=0, max_new_tokens=3))
    assert "Going on without" not in said
    assert ("packed rows and shared prefixes give" in said) == bool(on_a_cpu and on_a_cpu[0])
    assert (paths(model), bool(completion.ids)) == (on_a_cpu, True)
    expected = {"t4": "float16", "rx6600": "float16", "m1": "float32"}.get(device, "bfloat16")
    for stage in ("lora", "grpo"):
        (step,) = read_rows(tmp_path / "out" / stage / "metrics.jsonl")
        assert read_run(tmp_path / "out" / stage)["settings"]["dtype"] == expected
        assert math.isfinite(step["loss"]) and step["tokens"] > 0


@pytest.mark.parametrize("name", ["gpt2", "olmo2", "granite4 mamba"])
def test_a_rollout_in_half_precision_casts_only_what_training_casts(name, tmp_path):
    """The norms of GPT-2 and of OLMo 2 have no "layernorm" in their names, and Mamba's decay rates need float32."""
    saved = open_model(str(save(name, tmp_path / "base")), tmp_path)
    model = load_saved(saved, Runtime(CPU.device, torch.bfloat16), torch.float32)
    scheduler = Scheduler(model, record_log_probs=True)
    completion = scheduler.add([5, 6, 7], Sampling(temperature=1, top_p=1, max_new_tokens=4, seed=0))
    while scheduler.busy:
        scheduler.step()
    group = next_token_group(completion.prompt, [LabeledCompletion(completion.ids, completion.ids)])
    in_training = forward_in_batches(model, [group], token_log_probs)[: len(completion.ids)]
    assert completion.log_probs == pytest.approx(in_training.tolist(), abs=0.1)
    cast = {name for name, weight in scheduler.runner._backbone.named_parameters() if weight.dtype == torch.bfloat16}
    assert cast and all(any(part in name for part in ("proj", "c_attn", "c_fc", "linear")) for name in cast)


def test_an_error_in_a_familys_probe_is_shown(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(probe, "pack_groups", lambda groups: 1 / 0)
    assert not load(save("olmo2", tmp_path / "base")).backbone.fast.packing
    assert "Going on without packing (olmo2): it raised ZeroDivisionError" in caplog.text


@pytest.mark.plants
@pytest.mark.parametrize("name", ["olmo2", "gemma2"])
def test_a_family_outlives_a_fault_in_torchs_attention(name, tmp_path, monkeypatch):
    """transformers' own attention calls that kernel too, so it cannot be the plain form."""
    folder, ids = save(name, tmp_path / "base"), torch.tensor([[5, 6, 7, 8]])
    expected = load(folder).backbone(ids).hidden
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda query, *_, **__: query)
    assert torch.allclose(load(folder, save_dir="other").backbone(ids).hidden, expected, atol=1e-4)
