"""Choosing a device and a precision, and what is switched on while a model trains."""

import os
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
import torch

from kindling.base.errors import UserError
from kindling.device import capabilities, choice, compiler, precision, training
from kindling.device.choice import choose_device
from kindling.device.distributed import world
from kindling.device.runtime import Runtime
from kindling.trainer.planning.plan import choose_compile
from simulated import detected, simulate
from support import CPU, with_capabilities


@pytest.mark.parametrize("present", [["cuda", "mps", "xpu", "cpu"][start:] for start in range(4)])
def test_auto_takes_the_best_device_present(present, monkeypatch):
    monkeypatch.delenv("KINDLING_DEVICE")
    for kind in ("cuda", "mps", "xpu"):
        monkeypatch.setattr(torch.get_device_module(kind), "is_available", lambda kind=kind: kind in present)
        monkeypatch.setattr(torch.get_device_module(kind), "device_count", lambda: 1)
    assert choose_device().type == present[0]


def test_an_absent_device_is_refused_with_those_present(monkeypatch):
    monkeypatch.setattr(choice, "present_devices", lambda: ["cpu"])
    with pytest.raises(UserError, match=r"--device asks for 'mps'.*Present: cpu"):
        choose_device("mps")
    monkeypatch.setenv("KINDLING_DEVICE", "xpu")
    with pytest.raises(UserError, match="KINDLING_DEVICE asks for 'xpu'"):
        choose_device()
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("name", "native", "expected"),
    [
        ("rtx4090", True, torch.bfloat16),
        ("t4", False, torch.float16),
        ("a770", False, torch.float32),
        ("cpu", False, torch.float32),
        ("cpu", True, torch.bfloat16),
    ],
)
def test_auto_never_picks_emulated_bfloat16(name, native, expected):
    device = replace(CPU.capabilities if name == "cpu" else detected(name), native_bfloat16=native)
    assert precision.choose_dtype("auto", device, 512)[0] == expected


@pytest.mark.parametrize(("name", "expected"), [("m4", torch.bfloat16), ("m1", torch.float32)])
def test_on_a_mac_a_measurement_decides(name, expected, caplog):
    with simulate(name):
        assert Runtime.choose("cpu").dtype == expected
    assert not caplog.text


def test_muon_avoids_emulated_bfloat16(monkeypatch):
    with_capabilities(monkeypatch, native_bfloat16=False)
    assert Runtime(torch.device("cpu"), torch.bfloat16).matmul_dtype == torch.float32


@pytest.mark.parametrize("dtype", precision.DTYPES.values())
def test_autocast_computes_in_the_type_and_only_float16_is_scaled(dtype):
    chosen = Runtime(torch.device("cpu"), dtype)
    with chosen.autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == dtype
    assert chosen.grad_scaler().is_enabled() == (dtype == torch.float16)


def test_random_state_is_restored():
    state, first = CPU.rng_state(), torch.rand(3)
    assert not torch.equal(torch.rand(3), first)
    CPU.set_rng_state(state)
    assert torch.equal(torch.rand(3), first)


def test_compiling_without_a_compiler_is_off_by_default_and_an_error_if_asked_for(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(capabilities, "KNOWN", {})
    assert choose_compile(None, False, CPU, 1e6) == (False, "the C++ compiler no-such-compiler is missing")
    with pytest.raises(UserError, match="no-such-compiler"):
        choose_compile(True, True, CPU, 1e6)


def test_compiling_is_off_without_pythons_headers_or_on_an_old_card(monkeypatch, tmp_path):
    monkeypatch.setattr(compiler.shutil, "which", lambda name: name)
    monkeypatch.setattr(compiler, "_include_folders", lambda: [tmp_path])
    monkeypatch.setattr(capabilities, "KNOWN", {})
    assert choose_compile(None, False, CPU, 1e6) == (False, "Python's C headers are missing (on Debian, python3-dev)")
    monkeypatch.setattr(compiler.importlib.util, "find_spec", lambda name: name)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=6))
    card = Runtime(torch.device("cuda", 0), torch.float16)
    with_capabilities(monkeypatch, card.device, compile_obstacle=compiler.compile_obstacle(card.device))
    assert choose_compile(None, False, card, 1e6) == (False, "Triton needs a newer card")


@pytest.fixture
def two_cards(monkeypatch):
    monkeypatch.setattr(choice, "present_devices", lambda: ["cuda", "cpu"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


def test_each_rank_gets_its_own_card(two_cards, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert choose_device("cuda") == torch.device("cuda", 1)
    with pytest.raises(UserError, match="with no number"):
        choose_device("cuda:0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(UserError, match="--nproc_per_node 2"):
        choose_device("cuda")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"HIP": "0", "CUDA": "1"}, "both choose the same cards"),
        ({"ROCR": "1", "HIP": "1"}, "numbered again from 0"),
        ({"ROCR": "2,3", "CUDA": "2"}, "CUDA_VISIBLE_DEVICES=2 names one that is not there"),
        ({"ROCR": "2,3", "HIP": "1", "CUDA": "1"}, None),
    ],
)
def test_on_rocm_conflicting_visible_devices_are_explained(variables, message, monkeypatch):
    for name in ("ROCR", "HIP", "CUDA"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(UserError, match=message) if message else nullcontext():
        assert "cpu" in choice.present_devices()


def test_rocm_is_named_as_such(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "AMD Radeon RX 7900 XTX")
    card = Runtime(torch.device("cuda", 0))
    assert (card.name, card.driver) == ("AMD Radeon RX 7900 XTX, ROCm", "ROCm 7.0")


@pytest.mark.parametrize(("kind", "backend"), [("cuda", "nccl"), ("xpu", "xccl"), ("cpu", "gloo")])
def test_the_collective_backend_is_chosen_by_name(kind, backend, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(world, "dist", Mock())
    monkeypatch.setattr(torch.get_device_module(kind), "set_device", Mock())
    with world.process_group(torch.device(kind, 0)):
        world.dist.new_group.assert_called_once_with(backend=backend)
    world.dist.destroy_process_group.assert_called_once()


def test_a_mac_stays_awake_and_cuda_uses_tf32_only_while_training(monkeypatch):
    monkeypatch.setenv("KINDLING_FAST_PATHS", "all")
    monkeypatch.setattr(training, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(training.subprocess, "Popen", started := MagicMock())
    monkeypatch.setitem(capabilities.KNOWN, torch.device("cuda"), detected("rtx4090"))
    keeper = started.return_value.__enter__.return_value
    with training.awake(), training.training_on(torch.device("cuda")):
        assert started.call_args[0][0] == ["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]
        assert (torch.backends.cuda.matmul.allow_tf32, keeper.terminate.called) == (True, False)
    assert (torch.backends.cuda.matmul.allow_tf32, keeper.terminate.called) == (False, True)
