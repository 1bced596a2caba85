"""Reading a device's memory, and keeping a process inside it."""

import os
from types import SimpleNamespace

import pytest
import torch

from kindling.device import capabilities, choice, memory
from kindling.device.memory import is_out_of_memory
from simulated import detected, simulate
from support import CPU, kindling

MAC = torch.device("mps")


def test_running_out_of_memory_is_recognized():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(1 << 55)
    assert is_out_of_memory(failure.value)
    assert is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 8.1 GB)"))
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


def test_missing_memory_statistics_are_tolerated(monkeypatch):
    def unsupported(*_):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    for name in ("mem_get_info", "memory_allocated", "memory_reserved", "max_memory_allocated"):
        monkeypatch.setattr(torch.xpu, name, unsupported)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: SimpleNamespace(total_memory=8e9))
    assert (memory.free_memory(torch.device("xpu")), memory.peak_memory(torch.device("xpu"))) == (8e9, None)


@pytest.mark.parametrize(("free_in_system", "expected"), [(20e9, 8e9), (3e9, 4e9)])
def test_a_mac_counts_the_memory_of_other_programs(free_in_system, expected, monkeypatch):
    """Apple recommends at most 10 GB here. Tensors hold 2, and the allocator has cached 1 more."""
    for name, size in {"recommended_max": 10e9, "current_allocated": 2e9, "driver_allocated": 3e9}.items():
        monkeypatch.setattr(torch.mps, f"{name}_memory", lambda size=size: size)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=free_in_system, active=0))
    assert memory.free_memory(torch.device("mps")) == expected


@pytest.fixture
def small_mac(monkeypatch):
    """It has 8 GB, of which Apple recommends 5.3 for the GPU. A browser is open, and 1.5 GB are free."""
    for name, size in {"recommended_max": 5.3e9, "current_allocated": 0, "driver_allocated": 0}.items():
        monkeypatch.setattr(torch.mps, f"{name}_memory", lambda size=size: size)
    monkeypatch.setattr(
        memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=8e9, available=1.5e9, active=4.2e9)
    )
    monkeypatch.setattr(memory.psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=0.2e9))
    monkeypatch.setattr(torch.mps, "set_per_process_memory_fraction", (caps := []).append)
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "MPS" not in name})
    monkeypatch.setitem(capabilities.KNOWN, MAC, detected("m1"))
    return caps


@pytest.mark.parametrize(
    ("max_memory", "planned", "cap"), [(None, 3.5e9, 3.5e9), (2, 2e9, 3.5e9), (6, 6e9, 6e9), (64, 8e9, 8e9)]
)
def test_a_mac_counts_on_compressing_and_max_memory_can_raise_its_limit(max_memory, planned, cap, small_mac):
    with memory.memory_cap(MAC, max_memory):
        assert (memory.usable_memory(MAC, max_memory, held=0), small_mac) == (planned, [pytest.approx(cap / 5.3e9)])


@pytest.mark.parametrize("high", [None, "0.0", "0.1", "0.9", "1.3"])
def test_a_macs_low_watermark_leaves_room_for_a_heap_and_is_never_above_the_high_one(high, small_mac, monkeypatch):
    monkeypatch.setattr(choice, "present_devices", lambda: ["mps", "cpu"])
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    os.environ.update({memory.MPS_CAP_VARIABLE: high} if high else {})
    choice.choose_device("mps")
    low = float(os.environ[memory.MPS_THRIFT_VARIABLE])
    assert 0 < low < (float(high or 0) or 1.7)
    assert low * 5.3e9 + 2**30 < memory.free_memory(MAC)


def test_a_low_watermark_of_the_users_own_stays(small_mac):
    os.environ[memory.MPS_THRIFT_VARIABLE] = "1.0"
    memory.set_low_watermark()
    assert os.environ[memory.MPS_THRIFT_VARIABLE] == "1.0"


@pytest.fixture
def six_of_ten_gigabytes(monkeypatch):
    monkeypatch.delenv(memory.MPS_CAP_VARIABLE, raising=False)
    for name, size in {"total_memory": 10e9, "held_memory": 2e9, "free_memory": 4e9}.items():
        monkeypatch.setattr(memory, name, lambda device, size=size: size)


@pytest.mark.parametrize(
    ("name", "caps", "emptied"), [("m4", [0.6, 1.7], 2), ("rtx3060-windows", [0.6, 1.0], 0), ("rtx4090", [], 0)]
)
def test_training_is_capped_where_memory_would_swap_or_spill_and_a_mac_empties_a_full_cache(
    name, caps, emptied, six_of_ten_gigabytes, pretraining, monkeypatch
):
    monkeypatch.setattr(memory, "_reserved_memory", lambda device: 5e9)
    with simulate(name) as calls:
        kindling("pretrain", **pretraining, max_steps=2, batch_size=1, val_fraction=0)
    assert (calls.caps, calls.emptied) == (caps, emptied)


def test_a_mac_keeps_a_small_cache_and_the_users_own_cap(six_of_ten_gigabytes, monkeypatch):
    monkeypatch.setattr(memory, "_reserved_memory", lambda device: 4e9)
    monkeypatch.setenv(memory.MPS_CAP_VARIABLE, "0.0")
    with simulate("m4") as calls, memory.memory_cap(CPU.device):
        memory.trim_cache(CPU.device)
    assert (calls.caps, calls.emptied) == ([], 0)
