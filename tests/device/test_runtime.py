import pytest
import torch

from kindling.device import precision, runtime
from kindling.device.compiler import choose_compile
from kindling.device.errors import UserError
from kindling.device.runtime import Runtime, choose_device, is_out_of_memory
from support import CPU


@pytest.mark.parametrize("present", [["cuda", "mps", "xpu", "cpu"][start:] for start in range(4)])
def test_auto_takes_the_best_device_present(present, monkeypatch):
    monkeypatch.delenv("KINDLING_DEVICE")
    for kind in ("cuda", "mps", "xpu"):
        monkeypatch.setattr(torch.get_device_module(kind), "is_available", lambda kind=kind: kind in present)
        monkeypatch.setattr(torch.get_device_module(kind), "device_count", lambda: 1)
    assert choose_device().type == present[0]


def test_an_absent_device_is_refused_with_those_present(monkeypatch):
    monkeypatch.setattr(runtime, "present_devices", lambda: ["cpu"])
    with pytest.raises(UserError, match=r"--device asks for 'mps'.*Present: cpu"):
        choose_device("mps")
    monkeypatch.setenv("KINDLING_DEVICE", "xpu")
    with pytest.raises(UserError, match="KINDLING_DEVICE asks for 'xpu'"):
        choose_device()
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("kind", "native", "expected"),
    [
        ("cuda", True, torch.bfloat16),
        ("cuda", False, torch.float16),
        ("xpu", False, torch.float32),
        ("cpu", False, torch.float32),
        ("cpu", True, torch.bfloat16),
    ],
)
def test_auto_never_picks_emulated_bfloat16(kind, native, expected, monkeypatch):
    monkeypatch.setattr(precision, "has_native_bfloat16", lambda device: native)
    assert precision.choose_dtype("auto", torch.device(kind), 512)[0] == expected


@pytest.mark.parametrize(("seconds", "expected"), [(0.76, torch.bfloat16), (1.2, torch.float32)])
def test_on_a_mac_a_measurement_decides(seconds, expected, monkeypatch):
    monkeypatch.setattr(precision, "_seconds", lambda device, dtype: seconds if dtype == torch.bfloat16 else 1)
    assert precision.choose_dtype("auto", torch.device("mps"), 512)[0] == expected


def test_muon_avoids_emulated_bfloat16(monkeypatch):
    monkeypatch.setattr(runtime, "has_native_bfloat16", lambda device: False)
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
    assert choose_compile(None, CPU, 1e6) == (False, "the C++ compiler no-such-compiler is missing")
    with pytest.raises(UserError, match="no-such-compiler"):
        choose_compile(True, CPU, 1e6)


def test_running_out_of_memory_is_recognised():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(1 << 55)
    assert is_out_of_memory(failure.value)
    assert is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 8.1 GB)"))
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))
