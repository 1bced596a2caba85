"""--quantize int4 and --base_dtype int4."""

import json
import os
import subprocess
import sys
import zlib
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from families import save_family
from kindling.device.kernels.quantized.int4 import Int4Matrix
from kindling.device.kernels.quantized.layers import QuantizedLinear
from kindling.device.kernels.quantized.tiles import TiledMatrix, has_tiled_product
from kindling.formats.gguf.container import GgufFile
from kindling.formats.lookup import open_model
from kindling.formats.rounding import round_to_nearest
from kindling.model import Sampling, generate, load
from kindling.model.loading import load_frozen, load_saved, save
from kindling.model.quantized.filling import weight_bytes
from simulated import DEVICES, simulate
from support import (
    CPU,
    MOE,
    kindling,
    logits,
    on_x86,
    random_ids,
    random_model,
    read_rows,
    read_run,
    refusal,
    sampled,
    with_capabilities,
    write_rows,
)

WIDE = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
LONG = random_ids(4, 24)  # So many rows are multiplied as floats, and not by the kernel.


@pytest.fixture(params=[(torch.bfloat16,), ()], ids=["kernel", "none"])
def kernel(request, monkeypatch):
    with_capabilities(monkeypatch, int4_dtypes=request.param, native_bfloat16=False)
    return bool(request.param)


def error(found, expected):
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def test_rounding_beats_llama_cpps_and_stays_what_stored_adapters_were_trained_on():
    weight = torch.from_numpy(np.random.RandomState(0).randn(16, 96)).float()
    weight[0] = weight[:, 5] = 0
    ours, q4_0 = round_to_nearest(weight), gguf.GGMLQuantizationType.Q4_0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), q4_0), q4_0))
    assert (ours.dequantize() - weight).norm() < (theirs - weight).norm()
    assert zlib.crc32(ours.data.numpy().tobytes()) == 2569140551


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", [(192, 64), (70, 96), (3, 32)])
def test_every_product_is_that_of_the_blocks(shape, training, kernel, monkeypatch):
    with_capabilities(monkeypatch, working_set=1 << 10)
    torch.manual_seed(0)
    blocks = round_to_nearest(torch.randn(shape))
    matrix, values = Int4Matrix.pack(blocks.codes, blocks.scales, CPU, training), blocks.dequantize()
    rounding = 2**-8 if kernel and not training else 0  # The kernel's table has the scales in bfloat16.
    torch.testing.assert_close(matrix.dequantize(), values, rtol=rounding, atol=0)
    assert torch.equal(matrix.rows(torch.tensor([2, 0, shape[0] - 1])), matrix.dequantize()[[2, 0, -1]])
    for rows in (1, 5, 200):
        x = torch.randn(rows, shape[1])
        assert error(matrix.linear(x), x @ values.T) < (0.01 if kernel and not training else 1e-5)


@on_x86
@pytest.mark.parametrize("shape", [(192, 64), (70, 96), (3, 32)])
def test_the_x86_kernel_multiplies_each_row_as_if_it_were_alone(shape):
    assert has_tiled_product(CPU)
    torch.manual_seed(0)
    blocks = round_to_nearest(torch.randn(shape))
    matrix, values = TiledMatrix.pack(blocks.codes, blocks.scales, CPU), blocks.dequantize()
    assert torch.equal(matrix.dequantize(), values)
    assert torch.equal(matrix.rows(torch.tensor([2, 0, shape[0] - 1])), values[[2, 0, -1]])
    x = torch.randn(39, shape[1]) * torch.logspace(-12, 12, 39)[:, None]
    x[5], x[6, 1], x[7, 2] = 0, torch.nan, torch.inf
    found = matrix.linear(x)
    assert error(found[8:], x[8:] @ values.T) < 1e-4
    assert not found[5].any() and found[6].isnan().all() and not found[7].isfinite().any()
    torch.testing.assert_close(
        torch.cat([matrix.linear(row) for row in x.split(1)]), found, rtol=0, atol=0, equal_nan=True
    )


@on_x86
def test_the_x86_kernel_stands_in_a_compiled_graph():
    blocks = round_to_nearest(torch.randn(70, 64))
    layer = QuantizedLinear(TiledMatrix.pack(blocks.codes, blocks.scales, CPU), None)
    x = torch.randn(2, 5, 64, requires_grad=True)
    output = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    output.sum().backward()
    assert error(output.detach(), x.detach() @ blocks.dequantize().T) < 1e-4
    assert error(x.grad, blocks.dequantize().sum(dim=0)) < 1e-5


@pytest.mark.parametrize("compiler", ["missing", "false"])
def test_without_a_working_compiler_torchs_kernel_serves(compiler, tmp_path):
    save(random_model(**WIDE), tmp_path / "model")
    code = "import kindling.model as m; print(m.load('model', quantize='int4').backbone.blocks[0].mlp.up_proj.matrix)"
    said = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"CXX": compiler}, capture_output=True, text=True
    )
    assert "Int4Matrix" in said.stdout and "The CPU will be slower" in said.stderr


@pytest.mark.parametrize("shape", [WIDE, WIDE | {"model_type": "qwen2", "tie_word_embeddings": False}, MOE])
def test_a_q4_0_file_is_loaded_as_it_is(shape, tmp_path, monkeypatch):
    save(random_model(**shape), tmp_path / "model")
    kindling("export", load_from="model", quant="q4_0", output="model.gguf", verify=0)
    expected, read = load("model.gguf"), GgufFile.read

    def read_others(file, name):
        assert file.tensors[name].tensor_type.name != "Q4_0"
        return read(file, name)

    monkeypatch.setattr(GgufFile, "read", read_others)
    model = load("model.gguf", quantize="int4")
    assert error(logits(model, LONG), logits(expected, LONG)) < 0.03
    assert error(logits(load("model", quantize="int4"), LONG), logits(expected, LONG)) > 0.06
    runners = [each.runner_class(each.backbone, CPU, 500) for each in (model, expected)]
    for runner in runners:
        runner.prefill([0], [[5, 6, 7]], [0])
    found, wanted = (torch.cat([runner.decode([at], [at]) for at in range(3, 10)]) for runner in runners)
    assert error(found, wanted) < 0.04


@pytest.mark.parametrize("family", ["granite4 mamba", "qwen3.5", "gpt2", "mixtral"])
def test_other_families_run_in_4_bits(family, tmp_path):
    save_family(family, tmp_path / "model")
    source = open_model("model", tmp_path)
    model = load_saved(replace(source, quantize="int4"), CPU)
    assert weight_bytes(model.backbone) < weight_bytes(load("model", quantize="int8").backbone)
    if not source.config.num_experts:
        assert error(logits(model, LONG), logits(load_saved(source.in_4_bits(), CPU), LONG)) < 0.05
    assert generate(model, [[5, 6, 7]], Sampling(temperature=0, max_new_tokens=3))[0].ids


@pytest.mark.parametrize(("layout", "bits"), [pytest.param("blocks", [4.5, 4.5], marks=on_x86), ("rows", [5, 4.5])])
def test_the_blocks_take_4_and_a_half_bits_and_torchs_kernel_half_a_bit_more(layout, bits, tmp_path, monkeypatch):
    with_capabilities(monkeypatch, int8_kernel=layout, x86_kernels=layout == "blocks")
    save(random_model(**WIDE), tmp_path / "model")
    generating, training = load("model", quantize="int4"), load_frozen(open_model("model", tmp_path), CPU, "int4")
    sizes = [model.backbone.layers[0].mlp.down_proj.weight.nbytes for model in (generating, training)]
    assert [8 * size / (128 * 192) for size in sizes] == bits


def test_a_width_that_32_does_not_divide_gets_8_bits_and_a_notice(tmp_path, caplog):
    save(random_model(intermediate_size=80), tmp_path / "model")
    assert error(logits(load("model", quantize="int4"), LONG), logits(load("model"), LONG)) < 0.6
    assert "2 tensors will have 8 bits" in caplog.text


@pytest.fixture
def adapter(tuned, files):
    flags = {"data_path": files / "chats.jsonl", "max_steps": 6, "learning_rate": 0.01, "val_fraction": 0.1}
    kindling("lora", from_weight=tuned, base_dtype="int4", **flags)
    return flags


def test_the_gradient_is_that_on_the_dequantized_blocks(adapter, tmp_path):
    def gradient(storage):
        backbone = load_frozen(open_model("lora", tmp_path / "out"), CPU, storage).backbone
        backbone.embed_tokens.weight.data = backbone.embed_tokens.weight.data.bfloat16()
        backbone(random_ids()).hidden[..., :8].sum().backward()
        return torch.cat([weight.grad.flatten() for weight in backbone.parameters() if weight.requires_grad])

    assert error(gradient("int4"), gradient("float32")) < 1e-4


def test_an_adapter_stays_on_the_blocks_that_it_was_trained_on(adapter, tuned, tmp_path):
    run = read_run(tmp_path / "out/lora")
    assert run["after"]["val_loss"] < run["before"]["val_loss"]
    expected = logits(load_frozen(open_model("lora", tmp_path / "out"), CPU, "int4"), LONG)
    assert error(logits(load("lora"), LONG), expected) < 0.01
    assert error(logits(load("lora", quantize="int4"), LONG), expected) < 0.02
    on_floats = replace(open_model(str(tuned), tmp_path), adapter=open_model("lora", tmp_path / "out").adapter)
    assert error(logits(load_saved(on_floats, CPU), LONG), expected) > 0.03

    kindling("lora", from_weight="lora", save_weight="later", **adapter)  # A later stage need not repeat the flag.
    assert json.loads((tmp_path / "out/later/base_model.json").read_text())["in_4_bits"]
    flags = {"load_from": "lora", "quant": "q4_0", "merge": 0, "verify": 0, "output": "apart.gguf"}
    assert "in Q4_0 already" in refusal("export", **flags, minutes=1)
    kindling("export", **flags)
    trained, shipped = (open_model(name, tmp_path / "out").blocks for name in ("lora", "apart-base.gguf"))
    assert len(trained) == 14 and all(torch.equal(trained[name].data, shipped[name].data) for name in trained)


@pytest.fixture(scope="module")
def on_cpu(tuned, files, tmp_path_factory):
    """The flags of a short run, and its held-out loss."""
    flags = {"from_weight": tuned, "data_path": files / "chats.jsonl", "base_dtype": "int4", "val_fraction": 0.03}
    flags |= {"max_steps": 2, "batch_size": 2, "replay": 0}
    kindling("lora", **flags, save_dir=(folder := tmp_path_factory.mktemp("int4")), device="cpu")
    return flags, read_run(folder / "lora")["after"]["val_loss"]


@pytest.mark.parametrize(("device",), sampled(zip(DEVICES), lambda name: name in ("m1", "t4", "rtx4090")))
def test_a_simulated_device_tunes_and_decodes_in_4_bits(device, on_cpu, tmp_path, monkeypatch):
    calls, product = [], torch._weight_int4pack_mm
    monkeypatch.setattr(torch, "_weight_int4pack_mm", lambda *inputs: calls.append(1) or product(*inputs))
    flags, loss = on_cpu
    with simulate(device):
        said = kindling("lora", **flags).err
        model = load("lora", quantize="int4")
        runner = model.runner_class(model.backbone, model.runtime, 500)
        runner.prefill([0], [[5, 6]], [0])
        found = runner.decode([7], [2])
    assert "Going on without the 4-bit" not in said
    assert bool(calls) == (device not in ("t4", "rx6600", "rx7900", "a770"))
    assert error(found[0].float(), logits(load("lora"), [[5, 6, 7]])[0, -1, :500]) < 0.05
    assert read_run(tmp_path / "out/lora")["after"]["val_loss"] == pytest.approx(loss, abs=0.01)


@pytest.mark.parametrize("stage", ["dpo", "reward", "grpo", "distill"])
def test_other_stages_tune_on_the_blocks(stage, tuned, spaces, tmp_path):
    pairs = [{"prompt": f"Count to {n}", "chosen": "one two", "rejected": "no"} for n in range(8)]
    flags = {"data_path": write_rows(tmp_path / "pairs.jsonl", pairs), "val_fraction": 0}
    if stage == "grpo":
        flags = spaces
    elif stage == "distill":  # The float base is a teacher that the rounded one has something to learn from.
        flags = {"data_path": spaces["data_path"], "teacher": tuned, "on_policy": 1, "max_gen_len": 6}
    kindling(stage, **flags | {"from_weight": tuned, "lora_rank": 2, "base_dtype": "int4", "max_steps": 2})
    saved = open_model(stage, tmp_path / "out")
    assert saved.blocks and any(b.any() for _, b in saved.adapter.matrices.values())
    assert stage != "distill" or read_rows(tmp_path / "out/distill/metrics.jsonl")[0]["loss"] > 1e-3
