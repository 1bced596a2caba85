import json
import weakref
from dataclasses import replace

import pytest
import torch

from families import FAMILIES, OTHERS, save_family
from kindling.base.errors import UserError
from kindling.device.kernels.quantized import int8
from kindling.device.kernels.quantized.matrix import FEWEST_PROMPT_ROWS
from kindling.device.kernels.quantized.weight import QuantizedWeight
from kindling.device.runtime import Runtime
from kindling.formats.lookup import open_model
from kindling.formats.weights import LazyWeights
from kindling.model import Sampling, generate, load
from kindling.model.inference.scheduler import Scheduler
from kindling.model.loading import load_saved, save
from kindling.model.quantized.filling import weight_bytes
from simulated import simulate
from support import (
    CPU,
    MOE,
    kindling,
    logits,
    on_x86,
    random_ids,
    random_model,
    refusal,
    with_capabilities,
)

WIDE = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}  # Whole strips, so that layers are fused.
SHAPES = {
    "fused": WIDE,
    "biases": WIDE | {"model_type": "qwen2", "tie_word_embeddings": False},
    "padded": {"intermediate_size": 80, "vocab_size": 520},
    "experts": MOE,
}
GREEDY = Sampling(temperature=0, max_new_tokens=6)
PROMPTS = [[5, 6, 7, 8, 9, 10, 11, 12, 13, 14], [20, 21], [30]]


@pytest.fixture(params=[pytest.param("tiles", marks=on_x86), "blocks", "rows", None])
def kernel(request, monkeypatch):
    layout = "blocks" if request.param == "tiles" else request.param
    with_capabilities(monkeypatch, int8_kernel=layout, x86_kernels=request.param == "tiles", native_bfloat16=False)
    return request.param


@pytest.fixture
def blocks(monkeypatch):
    with_capabilities(monkeypatch, int8_kernel="blocks", native_bfloat16=False)


def saved(folder, **shape):
    folder.mkdir()
    save(random_model(**shape), folder)
    return folder


def relative_error(found, expected):
    """The median over the positions, since rounding can send a few tokens to another expert."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def greedy_without_cache(model, prompt, length):
    ids = list(prompt)
    for _ in range(length):
        ids.append(int(logits(model, [ids])[0, -1, : len(model.tokenizer)].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize("shape", [(128, 64), (70, 96), (3, 40)])
def test_every_product_is_that_of_the_dequantized_matrix(shape, kernel, monkeypatch):
    with_capabilities(monkeypatch, working_set=1 << 10)  # The larger matrices then take two slices.
    torch.manual_seed(0)
    weight = torch.randn(shape)
    matrix = int8.quantize(weight, CPU)
    values = matrix.dequantize()
    assert 0 < (values - weight).abs().max() <= weight.abs().max() / 254 * 1.001  # Half of a step.
    torch.testing.assert_close(matrix.rows(torch.tensor([2, 0, len(weight) - 1])), values[[2, 0, -1]])
    for rows in (0, 1, 3, 200):
        x = torch.randn(rows, shape[1])
        torch.testing.assert_close(matrix.linear(x), x @ values.T, atol=2e-3 if kernel == "tiles" else 1e-4, rtol=1e-4)


def test_an_outlier_in_one_row_does_not_reach_another(kernel):
    torch.manual_seed(0)
    matrix, x = int8.quantize(torch.randn(64, 64), CPU), torch.randn(2, 64)
    before = matrix.linear(x)[0]
    x[1, 0] = 1e6
    assert torch.equal(matrix.linear(x)[0], before)


@pytest.mark.parametrize("shape", SHAPES)
def test_our_transformer_stays_close_and_decodes_alike_alone_and_in_a_batch(shape, kernel, tmp_path):
    folder = saved(tmp_path / "model", **SHAPES[shape])
    model = load(folder, quantize="int8")
    assert 1e-4 < relative_error(logits(model, random_ids()), logits(load(folder), random_ids())) < 0.08
    for prompt, in_batch in zip(PROMPTS, generate(model, PROMPTS, GREEDY), strict=True):
        assert in_batch.ids == generate(model, [prompt], GREEDY)[0].ids
        assert in_batch.ids == greedy_without_cache(model, prompt, len(in_batch.ids))


@pytest.mark.parametrize("family", FAMILIES | OTHERS)
def test_any_family_runs_in_8_bits(family, blocks, tmp_path, monkeypatch):
    stock, ids = save_family(family, tmp_path / "model"), random_ids()
    if family != "mamba":  # It alone multiplies by its layers' weights itself.
        monkeypatch.setattr(QuantizedWeight, "dequantize", lambda _: pytest.fail("A whole matrix was dequantized."))
    model = load("model", quantize="int8")
    assert 1e-4 < relative_error(logits(model, ids), stock(ids).logits.detach()) < 0.1
    assert weight_bytes(model.backbone) < 0.45 * sum(weight.nbytes for weight in stock.parameters())
    (reply,) = generate(model, PROMPTS[:1], replace(GREEDY, max_new_tokens=3))
    assert reply.ids == greedy_without_cache(model, PROMPTS[0], len(reply.ids))


def test_weights_take_under_0_3_of_float32_and_loading_keeps_no_float_matrix(kernel, tmp_path):
    source = open_model(str(saved(tmp_path / "model", **WIDE | {"num_hidden_layers": 6})), tmp_path)
    alive, most = weakref.WeakSet(), []

    def read(name):
        alive.add(tensor := source.weights[name])
        most.append(sum(each.nbytes for each in alive))
        return tensor

    model = load_saved(replace(source, weights=LazyWeights(source.weights, read), quantize="int8"), CPU)
    float32_bytes = weight_bytes(load_saved(source, CPU).backbone)
    assert float32_bytes == 4 * source.config.parameters()
    assert 0.25 < weight_bytes(model.backbone) / float32_bytes < 0.3
    assert max(most) < 0.2 * float32_bytes


def test_a_long_prompt_is_read_in_bfloat16_only_where_that_is_native_and_no_dtype_was_given(monkeypatch):
    torch.manual_seed(0)
    weight, x = torch.randn(64, 64), torch.randn(FEWEST_PROMPT_ROWS, 64)

    def error(native, dtype, rows=None):
        with_capabilities(monkeypatch, native_bfloat16=native, x86_kernels=False)
        matrix = int8.quantize(weight, Runtime.choose("cpu", dtype))
        return relative_error(matrix.linear(x[:rows]), x[:rows] @ matrix.dequantize().T)

    assert 1e-3 < error(True, "auto") < 1e-2
    assert max(error(False, "auto"), error(True, "float32"), error(True, "auto", rows=-1)) < 1e-5


@pytest.mark.parametrize("device", ["m1", "m4", "t4"])
def test_a_simulated_gpu_decodes_with_torchs_8_bit_product(device, tmp_path, monkeypatch):
    folder = saved(tmp_path / "model", **WIDE)
    expected = logits(load(folder), [PROMPTS[0]])[0, -1]
    calls, product = [], torch._weight_int8pack_mm
    monkeypatch.setattr(torch, "_weight_int8pack_mm", lambda *inputs: calls.append(1) or product(*inputs))
    with simulate(device):
        runner = Scheduler(load(folder, quantize="int8")).runner
        runner.prefill([0], [PROMPTS[0][:-1]], [0])
        assert not calls
        assert relative_error(runner.decode(PROMPTS[0][-1:], [9])[0], expected) < 0.1
    assert calls


def test_a_device_without_a_kernel_says_so(kernel, tuned):
    said = kindling("chat", load_from=tuned, prompt="Hi", max_new_tokens=2, quantize="int8").err
    assert ("no 8-bit kernel" in said) == (kernel is None)


def test_an_adapter_is_merged_before_quantizing(tuned, files):
    flags = {"data_path": files / "chats.jsonl", "max_steps": 3, "learning_rate": 0.03}
    kindling("lora", from_weight=tuned, **flags)
    expected = logits(load("lora"), random_ids())
    assert relative_error(logits(load("lora", quantize="int8"), random_ids()), expected) < 0.03
    assert relative_error(logits(load(tuned), random_ids()), expected) > 0.05


def test_evaluation_scores_the_quantized_model(tuned, files):
    flags = {"load_from": tuned, "task": "bpb", "data_path": files / "chats.jsonl", "limit": 8}
    plain, quantized = (json.loads(kindling("eval --json", **flags | more).out) for more in ({}, {"quantize": "int8"}))
    assert 0 < abs(quantized["score"] - plain["score"]) < 0.01


def test_what_cannot_be_done_in_8_bits_is_refused(tuned, tmp_path):
    assert "--quant q8_0" in refusal("export", load_from=tuned, quantize="int8")
    assert "at a URL" in refusal("eval", load_from="http://127.0.0.1:1/v1#name", task="toolcall", quantize="int8")
    assert "int8" in refusal("chat", load_from=tuned, quantize="int3")
    with pytest.raises(UserError, match="one of int8"):
        load(tuned, quantize="int3")
    with pytest.raises(UserError, match="cannot be saved"):
        save(load(tuned, quantize="int8"), tmp_path)
