"""Supervised fine-tuning computes a beginning that all conversations share once, and learns the same from it."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from kindling.device.distributed.world import SINGLE_PROCESS
from kindling.device.kernels import attention
from kindling.device.runtime import Runtime
from kindling.model.batching.batch import Batch
from kindling.trainer.algorithms.sft import SFT, SftSettings
from kindling.trainer.data import DataSource
from simulated import simulate
from support import CPU, MOE, exchange, kindling, random_model, read_run, stories, write_rows

SYSTEM = {"role": "system", "content": stories(1, seed=5)[0][:200]}


@pytest.fixture
def chats(tmp_path):
    words = [story.split() for story in stories(24)]
    turns = [exchange(" ".join(text[: 3 + number % 7]), text[9]) for number, text in enumerate(words)]
    turns[0] += exchange("And then?", "The end.", "A question that nobody answers")
    return write_rows(tmp_path / "chats.jsonl", [{"messages": [SYSTEM, *messages]} for messages in turns])


def algorithm_for(model, path, **flags):
    defaults = {"data_path": (str(path),), "val_fraction": 0, "max_seq_len": 256}
    settings = SftSettings.from_flat(defaults | flags)
    return SFT.algorithm(
        settings, SFT.read_data(settings, DataSource(settings.data, model.tokenizer)), model, SINGLE_PROCESS
    )


def epoch(algorithm, micro_batch_size=99):
    """The gradient of all the data, its number of labels, and the tokens that went through the model."""
    transformer, rows = algorithm.model.backbone, range(len(algorithm.data.train))
    transformer.zero_grad()
    batches = [algorithm.collate(rows[start : start + micro_batch_size]) for start in rows[::micro_batch_size]]
    count = sum(batch.count for batch in batches)
    for batch in batches:
        with algorithm.model.runtime.autocast():
            loss = algorithm.loss(batch).total
        (loss / count).backward()
    gradient = torch.cat([weight.grad.flatten() for weight in transformer.parameters()])
    return gradient, count, sum(batch.tokens.input_ids.numel() for batch in batches)


def difference(gradient, expected):
    return float((gradient - expected).norm() / expected.norm())


@pytest.mark.parametrize("seq_len", [256, 128], ids=["whole", "truncated"])
@pytest.mark.parametrize("shape", [{}, MOE], ids=["dense", "moe"])
def test_the_gradient_is_the_same_from_far_fewer_tokens(shape, seq_len, chats):
    model = random_model(**shape)
    flags = {"max_seq_len": seq_len} | ({"router_aux_loss_coef": 0} if shape else {})
    expected, labels, tokens = epoch(algorithm_for(model, chats, share_prefix=False, **flags))
    gradient, shared_labels, shared_tokens = epoch(algorithm_for(model, chats, **flags))
    assert difference(gradient, expected) < 1e-5
    assert shared_labels == labels
    assert shared_tokens < tokens / 3


def test_a_prefix_that_went_unseen_would_change_the_gradient(chats, monkeypatch):
    model, to_device = random_model(), Batch.to
    expected, *_ = epoch(algorithm_for(model, chats))
    monkeypatch.setattr(Batch, "to", lambda batch, runtime: to_device(replace(batch, prefix_ids=None), runtime))
    assert difference(epoch(algorithm_for(model, chats))[0], expected) > 0.1


def test_micro_batch_size_does_not_change_the_gradient_of_the_balance_loss(chats):
    algorithm = algorithm_for(random_model(**MOE), chats, router_aux_loss_coef=1.0)
    assert difference(epoch(algorithm, 1)[0], epoch(algorithm)[0]) < 1e-5


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [(None, torch.bfloat16, 0.05), ("m1", torch.float32, 1e-5), ("rtx4090", torch.bfloat16, 0.05)],
)
def test_every_kind_of_attention_sees_the_prefix(device, dtype, tolerance, chats, monkeypatch):
    expected, *_ = epoch(algorithm_for(random_model(), chats, share_prefix=False))
    monkeypatch.setattr(attention, "RECOMPUTED_TILE", 50)
    with simulate(device) if device else nullcontext():
        gradient, *_ = epoch(algorithm_for(random_model(runtime=Runtime(CPU.device, dtype)), chats))
    assert difference(gradient, expected) < tolerance


def test_a_short_common_beginning_is_left_in_each_conversation(tmp_path):
    rows = [{"messages": exchange(story[:60], story[60:200])} for story in stories(20)]
    assert algorithm_for(random_model(), write_rows(tmp_path / "long.jsonl", rows)).data.train.prefix_len == 0


def test_a_run_says_what_it_shares_and_validates_as_it_would_without(chats, pretrained, tmp_path):
    flags = {"from_weight": pretrained, "data_path": chats, "val_fraction": 0.3, "max_steps": 1, "max_seq_len": 256}
    assert "Shared prefix: the first" in kindling("sft", **flags, save_weight="shared").err
    assert "Shared prefix" not in kindling("sft", **flags, save_weight="plain", share_prefix=0).err
    shared, plain = (read_run(tmp_path / "out" / name)["before"] for name in ("shared", "plain"))
    assert shared == pytest.approx(plain, rel=1e-5)
