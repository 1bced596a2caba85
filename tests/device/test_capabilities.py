"""What Kindling makes of each kind of hardware, given what torch reports of it."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kindling.device import capabilities
from kindling.device.kernels.attention import has_fused_attention
from kindling.device.precision import choose_dtype
from kindling.trainer.optimizer import Optimizer, OptimizerConfig
from simulated import DEVICES, detected, simulate
from support import CPU, random_model, refusal


def test_a_device_is_asked_only_once(monkeypatch):
    asked = []
    monkeypatch.setattr(capabilities, "KNOWN", {})
    monkeypatch.setattr(capabilities, "detect", lambda device: asked.append(device) or capabilities.GPU)
    assert (CPU.capabilities, CPU.capabilities, asked) == (capabilities.GPU, capabilities.GPU, [CPU.device])


@pytest.mark.parametrize(("name", "expected"), [("rx6600", torch.float16), ("rx7900", torch.bfloat16)])
def test_a_gfx10_radeon_gets_float16(name, expected):
    assert choose_dtype("auto", detected(name), training_width=512)[0] == expected


@pytest.mark.parametrize(
    ("name", "dtype", "reason"), [("rx6600", "bfloat16", "cannot"), ("a770", "float16", "float64")]
)
def test_a_type_that_the_card_cannot_train_in_is_refused(name, dtype, reason, pretraining):
    with simulate(name):
        message = refusal("pretrain", **pretraining, dtype=dtype)
    assert f"--dtype {dtype} cannot work here" in message
    assert reason in message.partition(":")[2]


def test_an_arc_still_generates_in_float16():
    assert choose_dtype("float16", detected("a770"), training_width=None)[0] == torch.float16


def test_an_arc_steps_without_fused_adamw(caplog):
    def step():
        optimizer = Optimizer(random_model(), OptimizerConfig("adamw", 0.01))
        for weight in optimizer.weights.values():
            weight.grad = torch.ones_like(weight)
        optimizer.step(0.01)

    with simulate("a770"):
        step()
    assert not caplog.text
    with simulate("a770", fused_adamw=True):
        step()
    assert "fp64 is not supported" in caplog.text


def test_varlen_attention_needs_an_ampere_card_and_a_torch_that_was_built_with_it():
    assert {name for name in DEVICES if detected(name).varlen_attention} == {"rtx4090", "h100"}


@pytest.mark.plants
@pytest.mark.parametrize(("backend", "fused"), [(SDPBackend.FLASH_ATTENTION, True), (SDPBackend.MATH, False)])
def test_fused_attention_is_recognized_by_what_torch_saves(backend, fused, caplog):
    with sdpa_kernel(backend), torch.no_grad():
        assert has_fused_attention(CPU.device, torch.float32) == fused
    assert not caplog.text


def test_torch_is_asked_which_kernels_it_has():
    assert [capabilities.has_kernel(name, "CPU") for name in ("mm", "_fused_rms_norm_backward")] == [True, False]
