import time
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from kindling.device.capabilities import capabilities
from kindling.device.kernels import packed
from kindling.device.kernels.cross_entropy import label_log_probs
from kindling.device.kernels.x86 import attention, products
from kindling.device.kernels.x86.products import multiplying_in_integers, rounding_forward, suits_integers
from kindling.device.runtime import Runtime
from kindling.model.transformer import rms_norm, swiglu
from plants import Plant, planted
from support import CPU, kindling, on_x86, random_ids, random_model, read_rows, with_capabilities

HALF = torch.bfloat16
has_instructions = capabilities(CPU.device).bfloat16_and_vnni
pytestmark = [on_x86, pytest.mark.skipif(not has_instructions, reason="the kernel is for x86 with bfloat16 and VNNI")]
sides = st.sampled_from([64, 67, 130, 193, 257, 600, 1100])


def error(found, expected):
    return float((found.double() - expected).norm().detach() / expected.norm().detach())


def half(*shape):
    return torch.randn(*shape).to(HALF)


def in_bytes(a, b):
    with multiplying_in_integers(HALF), rounding_forward():
        return a @ b


def with_gradients(function, *inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    output = function(*inputs)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return [output, *torch.autograd.grad((output * direction).sum(), inputs)]


@given(sides, sides, sides, *[st.sampled_from(["rows", "transposed", "narrowed", "strided"])] * 2)
def test_any_shape_and_layout_gives_the_product(rows, inner, columns, left, right):
    def matrix(height, width, layout):
        wide = half(height, 2 * width)
        views = {"narrowed": wide[:, 1 : width + 1], "strided": wide[:, ::2], "transposed": half(width, height).T}
        return views.get(layout, half(height, width))

    torch.manual_seed(0)
    a, b, c = matrix(rows, inner, left), matrix(inner, columns, right), half(rows, columns)
    expected = a.double() @ b.double()
    with multiplying_in_integers(HALF), rounding_forward():
        not_numbers = torch.full_like(c, torch.nan)
        found = a @ b, torch.mm(a, b, out=not_numbers), c.clone().addmm_(a, b, alpha=2, beta=3), torch.addmm(c[0], a, b)
    for one, other in zip(found, [expected, expected, 2 * expected + 3 * c, expected + c[0]], strict=True):
        assert error(one, other) < 0.012


def test_an_outlier_does_not_swamp_its_block():
    torch.manual_seed(0)
    a, b = half(256, 192), half(192, 256)
    a[:, 5], b[5] = 100, 0
    steps = a.float().abs().amax(dim=1, keepdim=True) / 127
    expected = a.double() @ b.double()
    assert error(in_bytes(a, b), expected) < error((a / steps).round() * steps @ b.float(), expected) / 2


def test_zeros_stay_zero_and_what_is_not_a_number_spoils_only_its_row():
    a, b = half(128, 256), half(256, 128)
    a[0], a[1, 70], a[2, 203] = 0, torch.nan, torch.inf
    for found in (in_bytes(a, b), in_bytes(b.T, a.T).T):
        assert not found[0].any() and not found[1:3].isfinite().any() and found[3:].isfinite().all()


def test_a_rows_product_depends_neither_on_the_other_rows_nor_on_the_threads():
    a, b, threads, results = half(600, 1100), half(1100, 64), torch.get_num_threads(), []
    for count in (1, 5, threads):
        torch.set_num_threads(count)
        results.append(in_bytes(a, b))
    assert torch.equal(*results[:2]) and torch.equal(results[0][7:99], in_bytes(a[7:99], b))


@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_forward_pass_is_rounded_only_if_allowed_and_then_also_when_it_is_repeated(is_allowed):
    x, weight, forwards = half(128, 128).requires_grad_(), half(128, 128), []

    def forward(x):
        forwards.append(x @ weight.T)
        return forwards[-1].square().sum()

    with multiplying_in_integers(HALF), rounding_forward(is_allowed):
        checkpoint(forward, x, use_reentrant=False).backward()
    assert torch.equal(*forwards) and torch.equal(forwards[0], x @ weight.T) != is_allowed
    assert 5e-3 < error(x.grad, 2 * forwards[0].double() @ weight.double()) < 0.012


@pytest.mark.plants
@pytest.mark.parametrize("fault", ["wrong", "slow"])
def test_bytes_are_used_only_where_they_are_right_and_faster(fault, monkeypatch, caplog):
    kernel = products._in_bytes
    faults = {"wrong": lambda *a: kernel(*a).mul_(1.02), "slow": lambda *a: time.sleep(0.01) or kernel(*a)}
    monkeypatch.setattr(products, "_in_bytes", faults[fault])
    assert not suits_integers(CPU.device, HALF, 256)
    assert ("Going on without products in integers" in caplog.text) == (fault == "wrong")


@given(st.lists(st.sampled_from([1, 2, 31, 32, 33, 150]), min_size=1, max_size=4), st.sampled_from([1, 7, 24, 64, 136]))
def test_attention_and_its_gradients_are_the_equations(lengths, head_dim):
    torch.manual_seed(0)
    offsets = torch.tensor([0, 40, *lengths]).cumsum(0, dtype=torch.int32)
    heads = [half(int(offsets[-1]), count, head_dim) for count in (6, 2, 2)]
    found = with_gradients(lambda *each: packed.X86_ATTENTION.fast(*each, offsets, 0), *heads)
    expected = with_gradients(
        lambda *each: packed.X86_ATTENTION.plain(*each, offsets, 0), *map(torch.Tensor.float, heads)
    )
    assert max(map(error, found, expected)) < 0.01


def test_no_token_sees_its_future_or_another_sequence_however_large_their_scores():
    offsets, heads = torch.tensor([0, 45, 90], dtype=torch.int32), [half(90, 2, 16) for _ in range(3)]
    before = packed.X86_ATTENTION.fast(*heads, offsets, 0)
    for each in heads:
        each[20:45] *= 1e4
    is_same = (packed.X86_ATTENTION.fast(*heads, offsets, 0) == before).flatten(1).all(dim=1)
    assert is_same.tolist() == [True] * 20 + [False] * 25 + [True] * 45


@pytest.mark.plants
@pytest.mark.parametrize("fault", [None, "wrong", "error"])
@pytest.mark.parametrize("method", ["forward", "backward"])
def test_packed_rows_with_a_shared_prefix_outlive_a_planted_fault(method, fault, monkeypatch, caplog):
    monkeypatch.setattr(packed, "causal_attention", by_torch := Mock(wraps=packed.causal_attention))
    layout = np.repeat([[1, 1, 1, 2]], 20, axis=1), np.repeat([[0, 1, 2, 0]], 20, axis=1)
    heads = [half(80, count, 16) for count in (4, 2, 2)]
    expected = with_gradients(packed.packed_layout(*layout, CPU)(), *map(torch.Tensor.float, heads))
    by_torch.reset_mock()
    with planted(Plant("", None, attention.X86Attention, method, applies=lambda *_: fault), fault):
        found = with_gradients(packed.packed_layout(*layout, Runtime(CPU.device, HALF))(), *heads)
    assert max(map(error, found, expected)) < 0.02
    assert ("Going on without attention for x86" in caplog.text) == by_torch.called == bool(fault)


def test_the_elementwise_kernels_give_what_torch_gives(monkeypatch):
    torch.manual_seed(0)
    labels = torch.randint(1001, (37,))
    cases = [
        (swiglu, 4 * half(37, 301), half(37, 301)),
        (lambda x, weight: rms_norm(x, weight, 0.1, HALF), torch.randn(37, 72), torch.randn(72)),
        (lambda x, weight: rms_norm(x, weight, 0.1, HALF), half(37, 72), half(72)),
        (lambda hidden, head: label_log_probs(hidden, head, labels, 16), half(37, 8), half(1001, 8)),
    ]
    found = [each for case in cases for each in with_gradients(*case)]
    with_capabilities(monkeypatch, bfloat16_and_vnni=False)
    expected = [each for case in cases for each in with_gradients(*case)]
    assert 0 < max(map(error, found, expected)) < 0.006


def test_a_pass_without_gradients_rounds_as_one_with_them():
    model, ids = random_model(runtime=Runtime(CPU.device, HALF), hidden_size=128), random_ids(2, 70)
    with multiplying_in_integers(HALF), model.runtime.autocast():
        policy = model.backbone(ids).hidden
        with torch.no_grad():
            assert policy.requires_grad and torch.equal(model.backbone(ids).hidden, policy)


def test_a_run_in_bytes_learns_as_one_in_bfloat16(files, tmp_path, monkeypatch):
    monkeypatch.setenv("KINDLING_FAST_PATHS", "all")  # They are no faster at this width.
    flags = {"data_path": files / "text.jsonl", "tokenizer": files / "tokenizer", "dtype": "bfloat16"}
    flags |= {"hidden_size": 128, "num_hidden_layers": 1, "max_seq_len": 64, "batch_size": 2, "max_steps": 12}
    assert "integers" in kindling("pretrain", save_weight="bytes", log_interval=1, **flags).err
    monkeypatch.setattr("kindling.trainer.loop.suits_integers", lambda *_, **__: False)
    kindling("pretrain", save_weight="halves", log_interval=1, **flags)
    rows = [read_rows(tmp_path / f"out/{name}/metrics.jsonl") for name in ("bytes", "halves")]
    found, expected = ([row["loss"] for row in each if "loss" in row] for each in rows)
    assert found[0] != expected[0] and found == pytest.approx(expected, rel=0.01) and found[-1] < 0.9 * found[0]
