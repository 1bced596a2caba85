"""`kindling doctor` passes a sound device, and names what is wrong with another."""

import json
import re
from functools import partial, partialmethod

import pytest
import torch

from kindling.device.kernels import norm, packed
from kindling.model import kv_cache as cache
from kindling.trainer.optimizer import Optimizer
from simulated import simulate
from support import attempt, config, kindling, sampled, with_capabilities

pytestmark = pytest.mark.usefixtures("proving")


@pytest.fixture
def quickly(monkeypatch):
    monkeypatch.setattr("kindling.app.commands.doctor.capacity.SPEED_PRESET", "1m")
    monkeypatch.setattr("kindling.app.commands.doctor.PUBLIC_SHAPES", {"135M": config(head_dim=64)})


@pytest.fixture
def without_computing(monkeypatch):
    """For tests of what is printed: every check passes at once."""
    monkeypatch.setattr("kindling.app.commands.doctor.run_checks", lambda *_: {"forward": None})
    monkeypatch.setattr("kindling.app.commands.doctor.check_quantized", lambda *_: None)
    monkeypatch.setattr("kindling.app.commands.doctor.rehearse", lambda *_: {"pretrain": None})
    monkeypatch.setattr("kindling.app.commands.doctor.training_speed", lambda runtime: 1000)


def sees_the_future(monkeypatch):
    """As MPS did: up to three tokens, in half precision alone."""
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def leaking(query, key, value, *rest, is_causal=False, **more):
        if is_causal:
            ahead = 0 if query.dtype == torch.float32 else 3
            rest = (torch.ones(query.size(2), query.size(2), dtype=torch.bool).tril(ahead),)
        return sdpa(query, key, value, *rest, **more)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", leaking)


def has_a_wrong_gradient(monkeypatch):
    backward = norm._RMSNormFunction.backward
    too_large = staticmethod(lambda ctx, upstream: backward(ctx, 1.05 * upstream))
    monkeypatch.setattr(norm._RMSNormFunction, "backward", too_large)


def leaks_between_documents(monkeypatch):
    monkeypatch.setattr(packed, "separate_attention", lambda *_: partial(packed.attend_in_rows, rows=1))


def forgets_its_cache(monkeypatch):
    with_capabilities(monkeypatch, x86_kernels=False)
    decode = cache._decode

    def decode_into_copies(kernel, keys, values, *rest):
        return decode(kernel, keys.clone(), values.clone(), *rest)

    monkeypatch.setattr(cache, "_decode", decode_into_copies)


def forgets_its_momentum(monkeypatch):
    monkeypatch.setattr(Optimizer, "load_state_dict", lambda *_: None)


@pytest.mark.parametrize(
    ("dtype",), sampled([("float32",), ("bfloat16",), ("float16",)], lambda name: name == "float32")
)
def test_a_sound_device_passes(dtype, quickly, monkeypatch):
    if dtype != "float32":  # On a CPU that emulates a type, its trials take longer than all the rest.
        monkeypatch.setenv("KINDLING_FAST_PATHS", "all")
    found = json.loads(kindling("doctor --json", compile=0, dtype=dtype).out)
    assert found["faults"] == []
    assert {"ppo", "agent", "distill", "resume"} <= found["checks"][f"training in {dtype}"].keys()
    assert found["tokens_per_second"][dtype] > 0
    tried = {proof["path"] for proof in found["fast_paths"]}
    assert ({"fused attention", "fused AdamW", "the fused loss"} <= tried) == (dtype == "float32")
    assert found["machine"]["torch"] == torch.__version__


@pytest.mark.parametrize(
    ("plant", "dtype", "named"),
    [
        (sees_the_future, "float16", "fused attention (float16, training"),
        (has_a_wrong_gradient, "float32", "the norm's handwritten gradient (float32, training"),
        (leaks_between_documents, "float32", "packed isolation (float32): it is"),
        (forgets_its_cache, "float32", "sampling (float32): it is"),
        (forgets_its_momentum, "float32", "resume (training in float32): the loss at step"),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_is_named(plant, dtype, named, quickly, monkeypatch):
    plant(monkeypatch)
    if "resume" not in named:
        monkeypatch.setattr("kindling.app.commands.doctor.rehearse", lambda *_: {})
    outcome = attempt("doctor", compile=0, dtype=dtype)
    assert outcome.status == 1
    assert outcome.out.partition("FAILED: ")[2].startswith(named)
    assert "All checks passed" not in outcome.out
    assert re.search(r"\n  fused AdamW +on, in \d+ case", outcome.out)
    assert bool(re.search(r"\n  fused attention +off in .*away from", outcome.out)) == (plant is sees_the_future)


def test_the_capabilities_are_printed_and_a_short_report_comes_last(without_computing):
    with simulate("rtx4090"):
        printed = kindling("doctor", compile=0).out
    assert re.search(r"Capabilities\n +native types +float32, bfloat16, float16", printed)
    assert re.search(r"kernels offered +varlen attention, norm, .*CUDA graphs", printed)
    title, *report = printed.rstrip().split("\n\n")[-1].splitlines()
    assert (title, report[-1].strip(), len(report)) == ("For a bug report", "All checks passed.", 4)
    assert torch.__version__ in report[0]


@pytest.mark.parametrize(
    ("name", "dtype", "reason"), [("rx6600", "bfloat16", "cannot compute in bfloat16"), ("a770", "float16", "float64")]
)
def test_a_precision_that_the_card_lacks_is_skipped_with_the_reason(name, dtype, reason, without_computing):
    with simulate(name):
        found = json.loads(kindling("doctor --json").out)
    assert reason in found["skipped"][dtype]
    assert found["tokens_per_second"].keys() == {"float32", "bfloat16", "float16"} - {dtype}
    assert dtype not in found["checks"]
    assert found["skipped"]["torch.compile"] == "a simulated device cannot compile"


@pytest.mark.parametrize("works", [True, False])
def test_compiling_is_tried_and_a_failure_is_named(works, without_computing, monkeypatch):
    """torch traces the blocks, and a stand-in takes the place of its slow code generator."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        if not works:
            raise RuntimeError("no code for this device")
        return graph

    with_capabilities(monkeypatch, compile_obstacle=None)
    monkeypatch.setattr(torch.nn.Module, "compile", partialmethod(torch.nn.Module.compile, backend=backend))
    torch.compiler.reset()
    assert "torch.compile" not in kindling("doctor", compile=0).out
    assert not graphs
    outcome = attempt("doctor --json")
    fault = json.loads(outcome.out)["checks"]["torch.compile"]["gradients"]
    assert graphs
    assert (outcome.status, "no code for this device" in str(fault)) == (int(not works), not works)


def test_a_gpu_that_torch_cannot_use_is_named_with_its_remedy(without_computing, monkeypatch):
    problem = "NVIDIA GeForce GTX 1080 is present, but this torch has no kernels for it."
    monkeypatch.setattr(
        "kindling.app.commands.doctor.unusable_gpus", lambda: [f"{problem}\n  pip install another-torch"]
    )
    findings, _, report = kindling("doctor", compile=0).out.partition("For a bug report")
    assert f"{problem}\n  pip install another-torch" in findings
    assert f"Not used: {problem}" in report
