"""On an M1 or M2, a matrix product that sums 32,767 terms or more is wrong. The simulated M1 has that fault planted."""

import json
import shutil
from random import Random

import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from kindling.base.errors import UserError
from kindling.dataset.starter import judgements
from kindling.device.kernels import cross_entropy
from kindling.device.kernels.attention import masked_attention
from kindling.model.batching.batch import Batch
from kindling.model.forward import labeled_states
from kindling.trainer.loop import Loop
from simulated import Arithmetic, simulate
from support import CPU, TINY, kindling, random_ids, random_model, write_rows

VOCAB_SIZE = 33_000


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("formula", "is_right"),
    [
        (lambda hidden, head, labels: F.cross_entropy(hidden @ head.T, labels, reduction="sum"), False),
        (lambda *inputs: cross_entropy.cross_entropy_sum(*inputs, chunk=4), True),
        (lambda *inputs: -cross_entropy.label_log_probs(*inputs, chunk=4).sum(), True),
    ],
    ids=["plain", "cross_entropy_sum", "label_log_probs"],
)
def test_the_fault_corrupts_the_plain_gradient_and_not_ours(formula, is_right):
    torch.manual_seed(0)
    hidden, head = torch.randn(8, 16, requires_grad=True), torch.randn(VOCAB_SIZE, 16, requires_grad=True)
    labels = torch.randint(VOCAB_SIZE, (8,))
    (expected,) = torch.autograd.grad(F.cross_entropy(hidden @ head.T, labels, reduction="sum"), hidden)
    with Arithmetic("m1"):
        (found,) = torch.autograd.grad(formula(hidden, head, labels), hidden)
    assert relative_error(found, expected) < 1e-5 if is_right else relative_error(found, expected) > 0.5


@pytest.fixture(scope="module")
def large_vocabulary(tmp_path_factory, files):
    """A model whose tokenizer has that many tokens too, since RL leaves out the spare rows of a head."""
    folder = tmp_path_factory.mktemp("large")
    tokenizer = Tokenizer.from_file(str(files / "tokenizer/tokenizer.json"))
    description = json.loads(tokenizer.to_str())
    description["model"]["vocab"] |= {f"spare{n}": n for n in range(tokenizer.get_vocab_size(), VOCAB_SIZE)}
    shutil.copytree(files / "tokenizer", folder / "tokenizer")
    (folder / "tokenizer/tokenizer.json").write_text(json.dumps(description), encoding="utf-8")
    flags = TINY | {"data_path": files / "chats.jsonl", "tokenizer": folder / "tokenizer", "val_fraction": 0}
    kindling("sft", **flags, from_weight="none", max_steps=1, batch_size=1, save_dir=folder, device="cpu")
    (folder / "reward.py").write_text("def checksum(reply):\n    return sum(reply.encode()) % 7\n")
    return folder / "full_sft"


class Enough(Exception):
    pass


@pytest.mark.parametrize("stage", ["pretrain", "sft", "lora", "distill", "dpo", "grpo", "ppo", "agent"])
def test_no_algorithms_gradient_is_corrupted(stage, large_vocabulary, files, tmp_path, monkeypatch):
    compute_gradient, errors = Loop.compute_gradient, {}

    def gradient(loop, examples):
        loop.optimizer.zero_grad()
        compute_gradient(loop, examples)
        return torch.cat([weight.grad.flatten() for name, weight in loop.optimizer.weights.items() if "layers" in name])

    def compare(loop, examples):
        expected = gradient(loop, examples)
        with Arithmetic("m1"):
            errors["sliced"] = relative_error(gradient(loop, examples), expected)
            monkeypatch.setattr(cross_entropy, "sliced_matmul", torch.matmul)
            errors["unsliced"] = relative_error(gradient(loop, examples), expected)
        raise Enough

    flags = {"from_weight": large_vocabulary, "data_path": files / "chats.jsonl", "batch_size": 2, "val_fraction": 0}
    if stage == "pretrain":
        flags["data_path"] = files / "text.jsonl"
    elif stage == "distill":
        flags["teacher"] = large_vocabulary
    elif stage == "dpo":
        flags["data_path"] = write_rows(tmp_path / "pairs.jsonl", [judgements.pair(Random(n)) for n in range(4)])
    elif stage in ("grpo", "ppo", "agent"):
        flags |= {"reward": f"{large_vocabulary.parent / 'reward.py'}:checksum", "max_gen_len": 4, "num_generations": 4}
    monkeypatch.setattr(Loop, "compute_gradient", compare)
    with pytest.raises(Enough):
        kindling(stage, **flags)
    assert errors["sliced"] < 1e-5 < 0.3 < errors["unsliced"]


def test_attention_over_a_longer_cache_than_that_is_right():
    torch.manual_seed(0)
    query, (key, value), mask = torch.randn(1, 2, 1, 8), torch.randn(2, 1, 1, 40_000, 8), torch.zeros(1, 1, 1, 40_000)
    expected = masked_attention(query, key, value, mask)
    with simulate("m1"):
        assert relative_error(masked_attention(query, key, value, mask), expected) < 1e-4
    with simulate("m1", max_reduction=50_000):
        assert relative_error(masked_attention(query, key, value, mask), expected) > 0.5


def test_a_mac_refuses_to_train_on_more_than_32000_tokens_in_one_pass():
    model = random_model(num_hidden_layers=1)

    def forward(rows):
        ids = random_ids(rows, 32)
        labeled_states(model, Batch(ids, ids, torch.ones_like(ids), isolated=False).to(CPU))

    with simulate("m1"):
        forward(rows=1000)
        with pytest.raises(UserError, match=r"32,032 tokens.*--batch_size"):
            forward(rows=1001)
        with torch.no_grad():
            forward(rows=1001)
