import time
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from kindling.device.kernels.accumulation import AccumulatingLinear
from kindling.device.kernels.cross_entropy import label_log_probs
from kindling.device.kernels.matmul import dequantized_linear
from kindling.device.kernels.x86 import library, products
from kindling.device.kernels.x86.products import multiplying_in_integers, suits_integers, symmetric_bmm
from kindling.device.proof.ledger import Proof
from kindling.trainer.muon import QUICK_ITERATION, orthogonalize
from support import CPU, interrupted, kindling, on_x86, read_rows, with_capabilities

pytestmark = on_x86
sides = st.sampled_from([1, 8, 16, 24, 64, 67, 130, 257, 600, 1100])


def error(found, expected):
    return float((found.double() - expected).norm() / expected.norm())


def in_backward(function):
    results, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: results.append(function()))
    x.backward()
    return results[0]


def matrix(rows, columns, layout, *batch):
    if layout == "transposed":
        return torch.randn(*batch, columns, rows).mT
    return (
        torch.randn(*batch, rows, 2 * columns)[..., ::2] if layout == "strided" else torch.randn(*batch, rows, columns)
    )


@given(sides, sides, sides, *[st.sampled_from(["rows", "transposed", "strided"])] * 2, st.booleans())
def test_any_shape_and_layout_gives_the_product(rows, inner, columns, left, right, is_backward):
    torch.manual_seed(0)
    a, b, c = matrix(rows, inner, left), matrix(inner, columns, right), torch.randn(rows, columns)
    expected = a.double() @ b.double()

    def compute():
        not_numbers = torch.full_like(c, torch.nan)
        return a @ b, torch.mm(a, b, out=not_numbers), c.clone().addmm_(a, b, alpha=2, beta=3), torch.addmm(c[0], a, b)

    with multiplying_in_integers():
        found = in_backward(compute) if is_backward else compute()
    for one, other in zip(found, [expected, expected, 2 * expected + 3 * c, expected + c[0]], strict=True):
        assert error(one, other) < (0.02 if is_backward else 3e-4)


@pytest.mark.parametrize("batch", [1, 3, 9])
def test_batches_and_symmetric_products(batch):
    x = matrix(536, 130, "rows", batch)
    expected = x.double() @ x.double().mT
    with multiplying_in_integers():
        whole, halved, added = x @ x.mT, symmetric_bmm(x, x.mT), torch.baddbmm(expected.float(), x, x.mT, beta=-2)
    assert 1e-5 < error(whole, expected) < 3e-4 and error(added, -expected) < 3e-4
    assert torch.equal(halved, halved.mT) and torch.equal(halved.triu(), whole.triu())


@pytest.mark.parametrize("is_backward", [False, True])
def test_no_sum_overflows_even_for_parallel_vectors(is_backward):
    signs, places = torch.randn(32, 256).sign(), torch.arange(256)
    rows = torch.cat([torch.ones(1, 256), signs, signs * (places % 4 < 2), signs * (places < 2), signs * (places < 6)])
    a = torch.cat([rows, -rows]) * torch.logspace(-8, 8, 2 * len(rows))[:, None]
    with multiplying_in_integers():
        found = in_backward(lambda: a @ a.T) if is_backward else a @ a.T
    lengths = a.double().norm(dim=1)
    relative = (found - a.double() @ a.double().T) / lengths / lengths[:, None]
    assert 0 < relative.abs().max() < (0.04 if is_backward else 1e-3)


@pytest.mark.parametrize("is_backward", [False, True])
def test_zeros_stay_zero_and_what_is_not_a_number_spoils_only_its_row(is_backward):
    a, b = torch.randn(128, 128), torch.randn(128, 128)
    a[0], a[1, 70], a[2, 3] = 0, torch.nan, torch.inf
    with multiplying_in_integers():
        found = in_backward(lambda: a @ b) if is_backward else a @ b
    assert not found[0].any() and not found[1:3].isfinite().any() and found[3:].isfinite().all()


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, weight: torch.mm(x, weight.T.contiguous().T),
        lambda x, weight: dequantized_linear(x, lambda _: weight.T.contiguous()),
        lambda x, weight: AccumulatingLinear.apply(x, weight.T.contiguous(), torch.zeros_like(weight)),
    ],
)
def test_only_gradients_have_8_bits_and_torchs_kernels_return(layer):
    x, weight = torch.randn(128, 128, requires_grad=True), torch.randn(128, 128)
    exact, forwards = x.detach() @ weight, []

    def forward(x):
        forwards.append(layer(x, weight))
        return forwards[-1].square().sum()

    with pytest.raises(RuntimeError, match="cannot be multiplied"), multiplying_in_integers():
        checkpoint(forward, x, use_reentrant=False).backward()
        x @ weight[1:]
    assert torch.equal(*forwards) and 1e-5 < error(forwards[0].detach(), exact) < 3e-4
    assert 3e-3 < error(x.grad, 2 * exact @ weight.T) < 0.02
    assert torch.equal(x.detach() @ weight, exact)


def test_logits_that_are_computed_again_give_as_good_a_gradient():
    torch.manual_seed(0)
    hidden, head, labels = torch.randn(256, 128), torch.randn(512, 128) / 4, torch.randint(512, (256,))
    hidden[:, :2], head[:, :2] = 100, 0  # Such outliers would swamp their blocks in 8 bits.

    def gradient():
        return torch.autograd.grad(label_log_probs(hidden.requires_grad_(), head, labels, 64).sum(), hidden)[0]

    expected = gradient()
    with multiplying_in_integers():
        assert 1e-3 < error(gradient(), expected) < 0.025


@pytest.mark.parametrize("rank", [1, 4, 256])
def test_muon_bears_the_rounding_at_any_rank(rank):
    torch.manual_seed(0)
    x = torch.randn(2, 256, rank) @ torch.randn(2, rank, 256)
    expected = orthogonalize(x.double())
    with multiplying_in_integers():
        assert 1e-4 < error(QUICK_ITERATION(x), expected) < 0.1


@pytest.mark.parametrize("trouble", ["damaged", "unwritable"])
def test_the_kernels_are_built_anew_if_their_copy_is_of_no_use(trouble, tmp_path):
    path = tmp_path / "cache" / "kernels.so"
    command = [library.cpp_compiler(), *library.FLAGS.split()]
    if trouble == "damaged":
        path.parent.mkdir()
    (path if trouble == "damaged" else path.parent).write_text("no library")
    assert library._load(command, 'extern "C" int answer() { return 42; }', path).answer() == 42
    assert trouble == "unwritable" or library._load(command, "no source", path).answer() == 42


def test_the_result_does_not_depend_on_the_number_of_threads():
    a, b, threads, results = torch.randn(600, 1100), torch.randn(1100, 130), torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        with multiplying_in_integers():
            results.append(a @ b)
    assert torch.equal(*results[:2])


def test_other_paths_are_tried_in_floats_meanwhile(proving, caplog):
    head = torch.randn(4096, 128, requires_grad=True)
    with multiplying_in_integers():
        label_log_probs(torch.randn(4, 128), head, torch.arange(4), 256).sum().backward()
    assert "Going on without" not in caplog.text


@pytest.mark.parametrize("fault", ["wrong", "slightly wrong", "slow"])
def test_integers_are_used_only_where_they_are_right_and_faster(fault, proving, monkeypatch, caplog):
    kernel = products._in_integers
    faults = {
        "wrong": lambda *a, **k: kernel(*a, **k).mul_(1.1),
        "slightly wrong": lambda *a, **k: kernel(*a, **k).mul_(1.005),
        "slow": lambda *a, **k: time.sleep(0.05) or kernel(*a, **k),
    }
    monkeypatch.setattr(products, "_in_integers", faults[fault])
    assert not suits_integers(CPU.device, torch.float32, 512)
    assert ("Going on without products in integers" in caplog.text) == (fault != "slow")


def test_a_run_in_integers_learns_as_one_in_floats(files, tmp_path, monkeypatch):
    monkeypatch.setenv("KINDLING_FAST_PATHS", "all")  # They may be no faster at this width.
    flags = {
        "data_path": files / "text.jsonl",
        "hidden_size": 128,
        "num_hidden_layers": 1,
        "tokenizer": files / "tokenizer",
    }
    flags |= {
        "max_seq_len": 64,
        "batch_size": 2,
        "max_steps": 12,
        "log_interval": 1,
        "val_fraction": 0,
        "dtype": "float32",
    }
    assert "integers" in kindling("pretrain", save_weight="integers", **flags).err
    with_capabilities(monkeypatch, x86_kernels=False)
    assert "integers" not in kindling("pretrain", save_weight="floats", **flags).err
    found, expected = (
        [row["loss"] for row in read_rows(tmp_path / f"out/{name}/metrics.jsonl")] for name in ("integers", "floats")
    )
    assert found != expected and found == pytest.approx(expected, rel=0.01) and found[-1] < 0.9 * found[0]


@pytest.mark.parametrize("first", ["passed", "slow"])
def test_a_resumed_run_keeps_its_arithmetic_whatever_a_new_trial_says(first, pretraining, monkeypatch):
    flags = pretraining | {
        "hidden_size": 128,
        "num_hidden_layers": 1,
        "batch_size": 1,
        "max_steps": 4,
        "save_interval": 2,
        "dtype": "float32",
    }
    outcomes = iter([first, "slow" if first == "passed" else "passed"])
    monkeypatch.setattr(products, "INTEGER_PRODUCTS", Mock(prove=lambda _: Proof("", "", next(outcomes))))
    interrupted(monkeypatch, "pretrain", 3, **flags)
    assert ("integers" in kindling("pretrain", **flags, from_resume=1).err) == (first == "passed")
