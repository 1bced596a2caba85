"""Stand-in programs, files and builds of torch play each machine. No GPU is used."""

import logging
import os
import platform
import sys
import tomllib
import warnings
from types import SimpleNamespace

import pytest
import torch
import yaml
from packaging.requirements import Requirement

from kindling.base.errors import UserError
from kindling.device import choice, installation
from kindling.device.choice import choose_device, present_devices
from kindling.device.installation import unusable_gpus
from support import ROOT

CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
ROCM = ["gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1200"]
RTX_3060 = "NVIDIA GeForce RTX 3060, 581.29, 8.6"


def nvidia(name, major, minor):
    return SimpleNamespace(name=name, major=major, minor=minor)


def install_line(build):
    return f"-m pip install torch==2.13.0+{build} --index-url https://download.pytorch.org/whl/{build}"


class Machine:
    """A Linux machine with no GPU and a CPU build of torch, until a test adds to it."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.patch = folder, monkeypatch
        for prefix in ("CUDA", "HIP", "ROCR"):
            monkeypatch.delenv(f"{prefix}_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("KINDLING_DEVICE")
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.setattr(installation, "PCI_DEVICES", folder / "pci")
        self.system("Linux")
        self.build()
        self.available("mps", False)
        self.available("xpu", False)

    def system(self, name):
        self.patch.setattr(platform, "system", lambda: name)

    def available(self, kind, answer):
        self.patch.setattr(torch.get_device_module(kind), "is_available", lambda: answer)

    def build(self, cuda=None, hip=None, xpu=None, kernels=(), sees=()):
        for name, version in {"cuda": cuda, "hip": hip, "xpu": xpu}.items():
            self.patch.setattr(torch.version, name, version)
        self.available("cuda", bool(sees))
        self.patch.setattr(torch.cuda, "device_count", lambda: len(sees))
        self.patch.setattr(torch.cuda, "get_device_properties", lambda index: sees[index])
        self.patch.setattr(torch.cuda, "get_arch_list", lambda: list(kernels))

    def program(self, name, output, status=0):
        if os.name == "nt":
            pytest.skip("the stand-in programs are shell scripts")
        path = self.folder / name
        path.write_text(f"#!/bin/sh\necho {name} >> '{self.folder}/calls'\nprintf '%s\\n' '{output}'\nexit {status}\n")
        path.chmod(0o755)

    def calls(self):
        return (self.folder / "calls").read_text().split() if (self.folder / "calls").exists() else []

    def plug(self, vendor, device, pci_class=0x030000):
        slot = self.folder / "pci" / f"{vendor}-{device}-{pci_class}"
        slot.mkdir(parents=True)
        for name, value in {"vendor": vendor, "device": device, "class": pci_class}.items():
            (slot / name).write_text(f"{value:#06x}\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    choice._warn_of_unusable_gpus.cache_clear()
    yield Machine(tmp_path, monkeypatch)
    choice._warn_of_unusable_gpus.cache_clear()


@pytest.mark.parametrize(
    ("cuda", "card", "cause", "driver", "build"),
    [
        (None, RTX_3060, "built without CUDA", None, "cu130"),
        (None, "NVIDIA GeForce RTX 3060, 566.36, 8.6", "built without CUDA", None, "cu126"),
        (None, "NVIDIA GeForce GTX 1060 6GB, 581.29, 6.1", "built without CUDA", None, "cu126"),
        (None, "NVIDIA GeForce RTX 5090, 576.02, 12.0", "built without CUDA", 580, "cu130"),
        ("13.0", "Tesla T4, 550.54.15, 7.5", "its driver is 550, and CUDA 13.0 needs 580", None, "cu126"),
        ("13.0", "NVIDIA GeForce RTX 5090, 570.86.16, 12.0", "its driver is 570", 580, None),
        ("13.0", "NVIDIA GeForce GTX 1080, 515.43.04, 6.1", "its driver is 515", 525, "cu126"),
        ("12.6", "NVIDIA GeForce GTX 1080, 515.43.04, 6.1", "CUDA 12.6 needs 525", 525, None),
        ("13.0", RTX_3060, "CUDA does not start", None, None),
    ],
)
def test_an_nvidia_card_is_named_with_the_driver_and_the_build_that_it_needs(machine, cuda, card, cause, driver, build):
    machine.build(cuda=cuda)
    machine.program("nvidia-smi", card)
    [message] = unusable_gpus()
    assert message.startswith(f"{card.split(',')[0]} cannot be used")
    assert cause in message
    assert f"driver to {driver} or newer" in message if driver else "Update" not in message
    assert message.endswith(install_line(build)) and sys.executable in message if build else "pip" not in message


def test_an_nvidia_card_without_a_working_driver_is_found_on_the_bus(machine):
    machine.program("nvidia-smi", "Failed to initialize NVML: Driver/library version mismatch", status=18)
    assert unusable_gpus() == []
    machine.plug(0x10DE, 0x2504, pci_class=0x030200)
    [message] = unusable_gpus()
    assert "NVIDIA card with PCI ID 10de:2504" in message
    assert "Install NVIDIA's current driver" in message


@pytest.mark.parametrize(
    ("cuda", "kernels", "capability", "build"),
    [
        ("13.0", CUDA_13, (6, 1), "cu126"),
        ("13.0", CUDA_13, (7, 0), "cu126"),
        ("12.6", CUDA_12, (12, 0), "cu130"),
        ("12.6", CUDA_12, (6, 1), None),
        ("13.0", CUDA_13, (8, 9), None),
        ("13.0", CUDA_13, (13, 0), None),
        ("13.0", ["sm_90a"], (9, 0), None),
    ],
)
def test_an_available_card_is_passed_over_only_if_the_build_lacks_its_kernels(
    machine, cuda, kernels, capability, build
):
    machine.build(cuda=cuda, kernels=kernels, sees=[nvidia("GeForce", *capability)])
    assert choose_device().type == ("cpu" if build else "cuda")
    assert [message.endswith(install_line(build)) for message in unusable_gpus()] == ([True] if build else [])


def test_of_two_cards_the_one_with_kernels_is_chosen_and_the_other_is_refused(machine, monkeypatch):
    machine.build(cuda="13.0", kernels=CUDA_13, sees=[nvidia("GTX 1080", 6, 1), nvidia("RTX 3060", 8, 6)])
    assert choose_device() == choose_device("cuda") == torch.device("cuda", 1)
    with pytest.raises(UserError, match=r"GTX 1080 cannot be used.*compute capability 6\.1.*cu126"):
        choose_device("cuda:0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(UserError, match="GTX 1080 cannot be used"):
        choose_device()


@pytest.mark.parametrize(
    ("architecture", "remedy"),
    [
        ("gfx1032", "HSA_OVERRIDE_GFX_VERSION=10.3.0"),
        ("gfx1010:xnack-", "build of torch for gfx1010:"),
        ("gfx1100", ""),
    ],
)
def test_a_radeon_is_checked_against_the_builds_architectures(machine, architecture, remedy):
    machine.plug(0x1002, 0x73FF)
    machine.build(hip="7.2", kernels=ROCM, sees=[SimpleNamespace(name="Radeon", gcnArchName=architecture)])
    assert ("cuda" in present_devices()) == (not remedy)
    assert [remedy in message for message in unusable_gpus()] == ([True] if remedy else [])


@pytest.mark.parametrize(
    ("pci_id", "build", "remedy"),
    [
        ((0x1002, 0x744C), {"cuda": "13.0"}, install_line("rocm7.2")),
        ((0x1002, 0x744C), {"hip": "7.2"}, "usermod -aG render,video"),
        ((0x8086, 0x56A0), {"cuda": "13.0"}, install_line("xpu")),
        ((0x8086, 0xE20B), {"xpu": "20260000"}, "Intel's current GPU driver"),
    ],
)
def test_an_amd_or_intel_card_is_named_with_its_remedy(machine, pci_id, build, remedy):
    machine.plug(*pci_id)
    machine.build(**build)
    [message] = unusable_gpus()
    assert "{:04x}:{:04x}".format(*pci_id) in message
    assert remedy in message


def test_a_working_arc_is_not_reported(machine):
    machine.plug(0x8086, 0x56A0)
    machine.build(xpu="20260000")
    machine.available("xpu", True)
    assert unusable_gpus() == []


def test_integrated_virtual_and_obsolete_adapters_are_not_reported(machine):
    integrated = [(0x8086, 0x9A49), (0x8086, 0x7D55), (0x1002, 0x1636), (0x1002, 0x15BF)]
    virtual = [(0x15AD, 0x0405), (0x1234, 0x1111), (0x1414, 0x008E), (0x1A03, 0x2000)]
    obsolete = [(0x10DE, 0x128B), (0x1002, 0x67DF)]
    for pci_id in integrated + virtual + obsolete:
        machine.plug(*pci_id)
    machine.plug(0x10DE, 0x228E, pci_class=0x040300)  # A card's audio function.
    (machine.folder / "pci/undescribed").mkdir()
    assert unusable_gpus() == []
    machine.plug(0x1002, 0x744C)
    assert len(unusable_gpus()) == 1


@pytest.mark.parametrize("labels", [("Instance ID", "Device Description"), ("Instanz-ID", "Gerätebeschreibung")])
def test_on_windows_only_discrete_cards_are_named_in_any_language(machine, labels):
    adapters = {
        r"ROOT\DISPLAY\0000": "Virtual Display Adapter",
        r"PCI\VEN_1002&DEV_1900&REV_C5\4&1": "AMD Radeon 780M Graphics",
        r"PCI\VEN_1002&DEV_747E&REV_C8\4&2": "AMD Radeon RX 7800 XT",
        r"PCI\VEN_8086&DEV_56A0&REV_08\4&3": "Intel(R) Arc(TM) A770 Graphics",
        r"PCI\VEN_10DE&DEV_2504&REV_A1\4&4": "NVIDIA GeForce RTX 3060",
    }
    entries = [f"{labels[0]}:    {place}\r\n{labels[1]}:  {name}\r\n" for place, name in adapters.items()]
    machine.system("Windows")
    machine.program("pnputil", "\r\n".join(entries))
    machine.program("nvidia-smi", RTX_3060 + "\r")
    geforce, radeon, arc = unusable_gpus()
    assert geforce.startswith("NVIDIA GeForce RTX 3060 cannot") and geforce.endswith(install_line("cu130"))
    assert radeon.startswith("AMD Radeon RX 7800 XT cannot") and "AMD's own build" in radeon
    assert arc.startswith("Intel(R) Arc(TM) A770 Graphics cannot") and arc.endswith(install_line("xpu"))


@pytest.mark.parametrize(
    ("processor", "translated", "version", "built", "words"),
    [
        ("x86_64", "1", "15.1", True, "under Rosetta"),
        ("arm64", "0", "13.6", True, "macOS 14 or newer, and this is 13.6"),
        ("arm64", "0", "26.0", False, "built without MPS"),
        ("arm64", "0", "14.0", True, "virtual machine or sandbox"),
        ("x86_64", "", "15.1", True, None),
    ],
)
def test_a_mac_without_mps_is_told_why(machine, monkeypatch, processor, translated, version, built, words):
    machine.system("Darwin")
    machine.program("sysctl", translated)
    monkeypatch.setattr(platform, "machine", lambda: processor)
    monkeypatch.setattr(platform, "mac_ver", lambda: (version, ("", "", ""), processor))
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: built)
    assert [words in message for message in unusable_gpus()] == ([True] if words else [])
    machine.available("mps", True)
    assert unusable_gpus() == []


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_auto_warns_once_and_goes_on_with_the_cpu(machine, caplog):
    machine.program("nvidia-smi", f"{RTX_3060}\n{RTX_3060}")
    with caplog.at_level(logging.WARNING, "kindling"):
        assert [choose_device().type for _ in range(3)] == ["cpu"] * 3
    [warning] = warnings_in(caplog)
    assert warning.count("RTX 3060 cannot be used") == 1
    assert "Going on with the CPU" in warning
    assert machine.calls() == ["nvidia-smi"]


@pytest.mark.parametrize(
    ("flag", "variables"),
    [("cpu", {}), ("cpu:0", {}), ("auto", {"KINDLING_DEVICE": "cpu"}), ("auto", {"CUDA_VISIBLE_DEVICES": "-1"})],
)
def test_whoever_asks_for_the_cpu_is_not_warned_and_waits_for_nothing(machine, monkeypatch, caplog, flag, variables):
    machine.program("nvidia-smi", RTX_3060)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with caplog.at_level(logging.WARNING, "kindling"):
        assert choose_device(flag).type == "cpu"
    assert (warnings_in(caplog), machine.calls()) == ([], [])


def test_a_machine_without_a_gpu_is_not_warned(machine, caplog):
    with caplog.at_level(logging.WARNING, "kindling"):
        assert choose_device().type == "cpu"
    assert warnings_in(caplog) == []


def test_asking_for_an_unusable_card_is_an_error_with_the_remedy(machine):
    with pytest.raises(UserError, match=r"which this machine lacks\. Present: cpu\.$"):
        choose_device("cuda")
    machine.program("nvidia-smi", RTX_3060)
    with pytest.raises(UserError, match=r"(?s)--device asks for 'cuda', which torch cannot use.*RTX 3060.*\+cu130"):
        choose_device("cuda")


def test_only_the_warnings_of_torch_that_are_replaced_are_silenced(machine, monkeypatch):
    def is_available():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        warnings.warn("CUDA initialization: CUDA unknown error", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    with pytest.warns(UserWarning) as seen:
        present_devices()
    assert [str(warning.message) for warning in seen] == ["CUDA initialization: CUDA unknown error"]


def torch_versions(lines, system):
    requirements = [Requirement(line) for line in lines if line.startswith("torch")]
    [versions] = [each.specifier for each in requirements if each.marker.evaluate({"sys_platform": system})]
    return versions


@pytest.mark.parametrize(("system", "oldest"), [("linux", "2.11.0"), ("win32", "2.11.0"), ("darwin", "2.14.0")])
def test_each_system_has_one_floor_and_one_pin_that_the_remedies_agree_with(system, oldest):
    floor = torch_versions(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"], system)
    [pin] = torch_versions((ROOT / "constraints.txt").read_text().splitlines(), system)
    assert next(floor.filter(f"2.{minor}.0" for minor in range(20))) == oldest
    assert pin.version in floor
    assert pin.contains(f"{installation.TORCH_RELEASE}+cu126") == (system != "darwin")


def form_faults(form):
    """Return which of GitHub's rules for an issue form of text areas this one breaks."""
    fields = form.get("body", [])
    labels = [field["attributes"].get("label") for field in fields]
    rules = {
        "required keys": all(form.get(key) for key in ("name", "description", "body")),
        "known keys": set(form) <= {"name", "description", "body", "title", "labels", "assignees", "projects", "type"},
        "text areas": all(field["type"] == "textarea" for field in fields),
        "field keys": all(set(field) <= {"type", "id", "attributes", "validations"} for field in fields),
        "attributes": all(
            set(field["attributes"]) <= {"label", "description", "placeholder", "value", "render"} for field in fields
        ),
        "distinct ids": len({field["id"] for field in fields}) == len(fields),
        "distinct labels": all(labels) and len(set(labels)) == len(labels),
    }
    return [rule for rule, holds in rules.items() if not holds]


def test_the_issue_form_is_valid_and_asks_for_the_doctors_report():
    form = yaml.safe_load((ROOT / ".github/ISSUE_TEMPLATE/bug_report.yml").read_text())
    assert form_faults(form) == []
    assert form_faults(form | {"body": form["body"] * 2}) == ["distinct ids", "distinct labels"]
    assert form_faults(form | {"about": "A bug"}) == ["known keys"]
    [field] = [field for field in form["body"] if "`kindling doctor`" in field["attributes"]["description"]]
    assert '"For a bug report"' in field["attributes"]["description"]
    assert field["validations"]["required"]
