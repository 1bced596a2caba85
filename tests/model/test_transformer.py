import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from kindling.device.kernels import attention, matmul, packed
from kindling.device.kernels.cross_entropy import IGNORED, cross_entropy_sum, label_log_probs
from kindling.device.kernels.linear import Linear
from kindling.formats.config import Yarn
from kindling.model import load
from kindling.model.experts import balance_loss
from kindling.model.loading import save
from kindling.model.transformer import RMSNorm, Transformer
from kindling.trainer.planning.presets import PRESETS
from support import CPU, MOE, logits, random_ids, random_model

SHAPES = {
    "dense": {},
    "untied": {"tie_word_embeddings": False},
    "moe": MOE,
    "top-1 moe": MOE | {"num_experts_per_tok": 1},
    "yarn": {"rope_scaling": Yarn(4, 128), "head_dim": 32},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_logits_equal_those_of_transformers(shape, tmp_path):
    model, ids = random_model(**SHAPES[shape]), random_ids(length=200)
    save(model, tmp_path)
    stock, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert (stock(ids).logits - logits(model, ids)).abs().max() < 1e-4
    assert torch.equal(logits(load(tmp_path), ids), logits(model, ids))


def test_yarn_changes_the_logits():
    plain, stretched = random_model(head_dim=32), random_model(**SHAPES["yarn"])
    assert (logits(plain, random_ids()) - logits(stretched, random_ids())).abs().max() > 1e-2


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_the_size_that_it_is_named_for(name):
    with torch.device("meta"):
        count = sum(weight.numel() for weight in Transformer(PRESETS[name]).parameters())
    assert count == PRESETS[name].parameters()
    named = int(next(part for part in name.split("-") if part[0].isdigit())[:-1])
    assert count / 1e6 == pytest.approx(named, rel=0.05, abs=0.6)


def test_no_position_sees_the_future():
    model, ids = random_model(), random_ids()
    changed = ids.clone()
    changed[:, 10] += 1
    moved = (logits(model, ids) - logits(model, changed)).abs().amax(dim=(0, 2))
    assert moved[:10].max() == 0
    assert moved[10:].min() > 1e-4


def test_packed_documents_do_not_leak():
    transformer, ids = random_model().backbone, random_ids(rows=1)
    changed = torch.cat([ids[:, :10].flip(1), ids[:, 10:]], dim=1)
    isolated = packed.packed_layout(np.array([[1] * 10 + [2] * 14]), None, CPU)()

    def movement(attend):
        before, after = (transformer.logits(transformer(row, attend).hidden)[:, 10:] for row in (ids, changed))
        return (before - after).abs().max()

    assert movement(isolated) < 1e-5
    assert movement(None) > 1e-2


def gradients(transformer):
    transformer.zero_grad()
    ids = random_ids()
    F.cross_entropy(transformer.logits(transformer(ids).hidden).flatten(0, 1), ids.flatten().flip(0)).backward()
    return {name: weight.grad.clone() for name, weight in transformer.named_parameters()}


def test_a_top_1_router_gets_a_gradient_from_the_labels_alone():
    assert gradients(random_model(**SHAPES["top-1 moe"]).backbone)["layers.0.mlp.router"].norm() > 1e-3


@pytest.mark.parametrize("shape", ["dense", "moe"])
def test_activation_checkpointing_changes_no_gradient(shape):
    transformer, calls = random_model(**SHAPES[shape]).backbone, []
    plain = gradients(transformer)
    transformer.gradient_checkpointing = True
    transformer.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(gradients(transformer), plain)
    assert len(calls) == 2


def test_the_balance_loss_is_1_when_even_and_the_number_of_experts_when_collapsed():
    even, collapsed = torch.eye(4), torch.eye(4)[[0, 0, 0, 0]]
    real = torch.ones(2, 4, dtype=torch.bool)
    assert balance_loss(torch.stack([even, collapsed])[None], real, top_k=1).tolist() == [1, 4]


def assert_same_values_and_gradients(fast, plain, inputs):
    upstream = torch.randn_like(plain)
    torch.testing.assert_close(fast, plain)
    expected = torch.autograd.grad(plain, inputs, upstream)
    torch.testing.assert_close(
        torch.autograd.grad(fast, inputs, upstream, retain_graph=True), expected, atol=1e-4, rtol=1e-4
    )


def test_the_chunked_loss_equals_the_plain_one():
    torch.manual_seed(0)
    hidden, head = torch.randn(37, 16, requires_grad=True), torch.randn(50, 16, requires_grad=True)
    labels = torch.randint(50, (37,)).masked_fill(torch.arange(37) % 3 == 0, IGNORED)
    plain = F.cross_entropy(hidden @ head.T, labels, reduction="sum")
    assert_same_values_and_gradients(cross_entropy_sum(hidden, head, labels, chunk=8), plain, (hidden, head))


@pytest.mark.parametrize("chunk", [8, 20, 64], ids=["most recomputed", "two kept", "one kept"])
def test_the_chunked_log_probs_equal_the_plain_ones_in_a_second_backward_pass_too(chunk):
    torch.manual_seed(0)
    hidden, head = torch.randn(37, 16, requires_grad=True), torch.randn(50, 16, requires_grad=True)
    labels = torch.randint(50, (37,)).masked_fill(torch.arange(37) % 3 == 0, IGNORED)
    log_probs = label_log_probs(hidden, head, labels, chunk)
    for _ in range(2):
        plain = -F.cross_entropy(hidden @ head.T, labels, reduction="none")
        assert_same_values_and_gradients(log_probs, plain, (hidden, head))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize("summed", [False, True])
def test_the_loss_over_a_vocabulary_that_takes_several_strips_is_close_to_float64s(summed, dtype, tolerance):
    torch.manual_seed(0)
    vocab_size = matmul.CPU_STRIP_SIZE // 10  # A chunk of 24 positions has two whole strips and a short one.
    hidden, head = torch.randn(60, 8, requires_grad=True), (torch.randn(vocab_size, 8) / 2).requires_grad_()
    labels = torch.randint(vocab_size, (60,)).masked_fill(torch.arange(60) % 7 == 0, IGNORED)
    weights = torch.ones(60) if summed else 100 * torch.randn(60)  # Under loss scaling, they are large.
    plain = F.cross_entropy(hidden.double() @ head.double().T, labels, reduction="none")
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        losses = cross_entropy_sum(hidden, head, labels, 24) if summed else -label_log_probs(hidden, head, labels, 24)
    total = losses if summed else losses @ weights
    results = (losses, *torch.autograd.grad(total, (hidden, head)))
    expected = (plain.sum() if summed else plain, *torch.autograd.grad(plain @ weights.double(), (hidden, head)))
    for result, exact in zip(results, expected, strict=True):
        assert (result - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize(("length", "earlier_keys"), [(257, 0), (384, 0), (300, 45)])
def test_a_long_row_on_a_cpu_gets_the_plain_attention(length, earlier_keys):
    torch.manual_seed(0)
    query = torch.randn(2, 4, length, 8, requires_grad=True)
    key, value = (torch.randn(2, 2, earlier_keys + length, 8, requires_grad=True) for _ in range(2))
    visible = torch.ones(1, 1, length, earlier_keys + length, dtype=torch.bool).tril(earlier_keys)
    mask = attention.additive_mask(visible, torch.float32) if earlier_keys else None
    plain = F.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)
    assert_same_values_and_gradients(attention.causal_attention(query, key, value, mask), plain, (query, key, value))


def test_a_long_row_can_be_trained_on_after_a_pass_in_inference_mode():
    attention._shared_causal_mask.cache_clear()
    heads = torch.randn(1, 2, 300, 8, requires_grad=True)
    with torch.inference_mode():
        attention.causal_attention(heads, heads, heads)
    plain = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    assert_same_values_and_gradients(attention.causal_attention(heads, heads, heads), plain, (heads,))


def test_the_written_out_norm_equals_the_plain_one():
    torch.manual_seed(0)
    norm, x = RMSNorm(16, 1e-6), torch.randn(2, 5, 16, requires_grad=True)
    torch.nn.init.normal_(norm.weight)
    assert_same_values_and_gradients(norm(x), F.rms_norm(x, (16,), norm.weight, 1e-6), (x, norm.weight))


def test_tiled_attention_equals_the_plain_one():
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, 21, 8, requires_grad=True) for heads in (4, 2, 2)]
    tiled = attention.tiled_attention(*inputs, None, tile=8)
    plain = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    assert_same_values_and_gradients(tiled, plain, inputs)


@pytest.mark.parametrize("shape", [{}, MOE, {"model_type": "qwen2", "tie_word_embeddings": False}, {"task": "steps"}])
def test_a_config_knows_the_networks_tensors_in_their_order(shape):
    """An adapter's fingerprint of its base depends on the order."""
    backbone = random_model(**shape).backbone
    config, weights = backbone.config, backbone.named_weights(backbone.state_dict())
    assert list(config.shapes().items()) == [(name, weight.shape) for name, weight in weights.items()]
    layers = {name: each.weight.shape for name, each in backbone.named_modules() if isinstance(each, Linear)}
    assert config.structure.linear_layers == layers
    assert config.parameters() == sum(weight.numel() for name, weight in weights.items() if "score" not in name)
