"""A small model on a GPU is bound by its kernel launches, its waits and its distinct shapes. These are the ceilings."""

import json
from contextlib import nullcontext
from functools import cache
from random import Random

import pytest
import torch

from kindling.app.commands.doctor.checks import run_checks
from kindling.benchmarks import kernels
from kindling.benchmarks.kernel_counter import KernelCounter
from kindling.dataset.starter import judgements
from kindling.device.kernels import packed
from kindling.device.runtime import Runtime
from kindling.model.transformer import Transformer
from kindling.trainer.algorithms.sft import NextTokenPrediction
from kindling.trainer.loop import Loop
from simulated import simulate
from support import CPU, MOE, config, kindling, random_ids, random_model, read_rows, with_capabilities, write_rows

pytestmark = pytest.mark.usefixtures("proving")

# The counts follow from the depth and the vocabulary, which are those of --preset 26m, and not from the width.
NARROW = config(vocab_size=6400, num_hidden_layers=8)
PASSES = ("forward and backward", "forward and backward, packed chats")
TOKENS = ("decoded token, greedy", "decoded token, sampled")


def count(name, **changes):
    with simulate(name, **changes):
        runtime = Runtime.choose("cpu", training_width=NARROW.hidden_size)
        return kernels.count_training(NARROW, runtime, batch_size=2, seq_len=256) | kernels.count_decoding(
            NARROW, runtime
        )


counted = cache(count)


@pytest.mark.parametrize(("name", "ceiling"), [("rtx4090", 700), ("t4", 700), ("m4", 1031), ("m1", 1031)])
@pytest.mark.slow
def test_kernels_waits_and_shapes_stay_under_their_ceilings(name, ceiling):
    counts = counted(name)
    for work in PASSES:
        assert 300 < counts[work].kernels.total() <= ceiling, counts[work].kernels
        assert counts[work].waits == 0
        assert len(counts[work].shapes) <= 140
    for work in TOKENS:
        assert 100 < counts[work].kernels.total() <= 200, counts[work].kernels
        assert counts[work].waits == 1
        assert len(counts[work].shapes) <= 60
    assert kernels.ACCUMULATION_STEPS > 1
    assert counts["whole step"].waits == 1
    assert len(counts["whole step"].shapes) <= 220


def test_the_ceilings_notice_an_unfused_norm_and_a_stray_read(monkeypatch):
    loss = NextTokenPrediction.loss

    def loss_that_reads(algorithm, batch):
        result = loss(algorithm, batch)
        result.total.item()
        return result

    monkeypatch.setattr(NextTokenPrediction, "loss", loss_that_reads)
    counts = count("rtx4090", fused_norm=False, fused_norm_backward=False)
    assert counts[PASSES[0]].kernels.total() > 700
    assert counts[TOKENS[0]].kernels.total() > 200
    assert counts["whole step"].waits == 1 + kernels.ACCUMULATION_STEPS


def test_the_counter_passes_over_views_and_counts_a_blocking_copy_behind_a_kernel():
    counter, x = KernelCounter(CPU), torch.ones(4, 4)
    with counter.counting():
        CPU.put(x)
        for rows in (2, 2, 3):
            x[:rows].T.exp()
        CPU.put(x)
    assert (counter.kernels.total(), len(counter.shapes), counter.waits) == (3, 2, 1)


def test_the_benchmark_reports_each_kind_of_work(monkeypatch):
    monkeypatch.setattr(kernels, "PRESETS", {kernels.PRESET: config()})
    monkeypatch.setattr(kernels, "SEQ_LEN", 128)
    report = json.loads(kindling("bench kernels --json").out)
    assert [row["work"] for row in report["rows"]] == ["whole step", *PASSES, "optimizer", *TOKENS]
    assert all(row["kernels"] >= row["shapes"] > 0 for row in report["rows"])


def test_a_dense_supervised_step_reads_from_the_device_once(pretraining, monkeypatch):
    """This counts in another way than the benchmark does, and in a real run."""
    monkeypatch.setenv("KINDLING_FAST_PATHS", "all")  # A trial reads its results.
    reads, step = [], Loop.step

    def counted(loop, learning_rate):
        with monkeypatch.context() as patch:
            for name in ("item", "tolist", "__bool__", "__float__", "numpy"):
                read = getattr(torch.Tensor, name)
                patch.setattr(
                    torch.Tensor, name, lambda x, read=read: (x.is_floating_point() and reads.append(x)) or read(x)
                )
            return step(loop, learning_rate)

    monkeypatch.setattr(Loop, "step", counted)
    kindling("pretrain", **pretraining, max_steps=3, batch_size=1, accumulation_steps=4)
    assert len(reads) == 3


@pytest.mark.parametrize("stage", ["sft", "dpo", "grpo"])
def test_rounded_shapes_are_few_and_change_no_loss(stage, spaces, tmp_path, monkeypatch):
    flags, shapes, forward, rng = {**spaces}, set(), Transformer.forward, Random(0)
    if stage != "grpo":
        flags = {name: spaces[name] for name in ("from_weight", "data_path", "batch_size")}
    if stage == "dpo":
        flags["data_path"] = write_rows(tmp_path / "pairs.jsonl", [judgements.pair(rng) for _ in range(80)])
    kindling(stage, **flags, dtype="float32", max_steps=12, log_interval=1, save_weight="exact")
    with_capabilities(monkeypatch, accelerator=True, x86_kernels=False)
    monkeypatch.setattr(
        Transformer,
        "forward",
        lambda self, ids, *rest: (self.training and shapes.add(ids.shape)) or forward(self, ids, *rest),
    )
    kindling(stage, **flags, dtype="float32", max_steps=12, log_interval=1, save_weight="rounded")
    exact, rounded = (
        [row["loss"] for row in read_rows(tmp_path / f"out/{name}/metrics.jsonl")] for name in ("exact", "rounded")
    )
    assert rounded[:3] == pytest.approx(exact[:3], abs=1e-4)
    assert 0 < len(shapes) <= 5


@pytest.mark.parametrize(("name", "reads"), [("rtx4090", 2), ("m4", 2), ("h100", 0)])
def test_experts_read_their_counts_once_a_layer_unless_one_kernel_serves_them_all(name, reads):
    with simulate(name):
        runtime = Runtime(CPU.device, torch.bfloat16)
        model, counter, ids = random_model(runtime=runtime, **MOE), KernelCounter(runtime), random_ids(2, 64)
        with runtime.autocast():
            model.backbone(ids)  # The first pass has the trials.
        with counter.counting():
            with runtime.autocast():
                hidden = model.backbone(ids).hidden
            hidden.sum().backward()
    assert (counter.waits, "aten::_grouped_mm" in counter.kernels) == (reads, reads == 0)


def test_the_experts_shares_are_rounded_to_few_shapes_and_give_the_same_result(monkeypatch):
    experts = random_model(**MOE).backbone.layers[0].mlp
    batches = torch.randn(20, 512, 32, generator=torch.Generator().manual_seed(0))
    outputs, shapes = [], []
    for accelerator in (False, True):
        with_capabilities(monkeypatch, accelerator=accelerator)
        counter = KernelCounter(CPU)
        with counter.counting():
            outputs.append([experts(batch)[0] for batch in batches])
        shapes.append(sum(name == "aten::mm" for name, *_ in counter.shapes))
    torch.testing.assert_close(*outputs)
    assert shapes[1] <= 10 < 40 < shapes[0]


@pytest.mark.parametrize(("name", "by_rows"), [("m1", True), ("rtx4090", False)])
def test_on_a_mac_a_matrix_is_not_reduced_to_one_number_in_one_kernel(name, by_rows):
    """Apple's GPU gives each result of a reduction to one core. Elsewhere, one kernel takes all the gradients."""
    launches = counted(name)["optimizer"].shapes
    norms = [(tensors[0][0], tensors[-1][0]) for kernel, *tensors in launches if "norm" in kernel]
    assert any(len(inputs) == 3 for inputs, _ in norms)  # Muon's stacked matrices are among them.
    assert all(outputs == inputs[:-1] for inputs, outputs in norms) == by_rows


@pytest.mark.parametrize(("max_masked_length", "one_call"), [(1024, True), (256, False)])
def test_on_a_mac_short_packed_rows_take_one_mask_and_one_call_a_layer(max_masked_length, one_call):
    sequences = torch.tensor([[1] * 300 + [2] * 212, [3] * 40 + [4] * 472]).numpy()
    completions = torch.tensor([[0] * 100 + [1] * 150 + [2] * 50 + [0] * 212, [0] * 512]).numpy()
    counter = KernelCounter(CPU)
    with simulate("m1", max_masked_length=max_masked_length):
        for counting in (nullcontext(), counter.counting()):  # The first pass has the trials.
            with counting:
                attend = packed.packed_layout(sequences, completions, CPU)()
                random_model().backbone(random_ids(2, 512), attend).hidden.sum().backward()
    calls = counter.kernels["aten::_scaled_dot_product_flash_attention_for_cpu"]
    assert (calls == config().num_hidden_layers, counter.kernels["aten::tril_"]) == (one_call, one_call)


def test_cudas_varlen_kernel_is_given_the_right_sequences():
    """This goes through torch's own `varlen_attn`, over CPU kernels that take only head sizes in multiples of 8."""
    runtime = Runtime(CPU.device, torch.bfloat16)
    counter = KernelCounter(runtime)
    with simulate("rtx4090"), counter.counting():
        assert not any(run_checks(config(head_dim=12), runtime).values())
    assert {tensors[0][0][-1] for name, *tensors in counter.shapes if "varlen" in name} == {16}
