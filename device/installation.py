"""Finds the GPUs that this machine has but this installation of torch cannot use, and the remedy for each."""

import os
import platform
import re
import subprocess
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from ..base.wording import plural

# The builds named below exist for this release, which constraints.txt pins. Later ones drop CUDA 12.6.
TORCH_RELEASE = "2.13.0"
MIN_DRIVER = {12: 525, 13: 580}  # NVIDIA's oldest driver for each major version of CUDA.
PCI_DEVICES = Path("/sys/bus/pci/devices")

# The PCI vendor and device IDs of the cards that some build of torch can use, which integrated graphics lie outside.
# Nothing else shows a card whose driver or build of torch is missing.
CARD_IDS = [
    ("NVIDIA", 0x10DE, range(0x1340, 0x10000)),  # From Maxwell on.
    ("AMD", 0x1002, range(0x7310, 0x7600)),  # From the Radeon RX 5000 on.
    ("Intel", 0x8086, range(0x5690, 0x5700)),  # Arc A.
    ("Intel", 0x8086, range(0xE200, 0xE300)),  # Arc B.
]


def unusable_gpus() -> list[str]:
    """Return a message for each GPU that torch cannot use: its name, the cause and the remedy."""
    if platform.system() == "Darwin":
        return [] if is_usable("mps") else _diagnose_mac()
    problems = list(cards_without_kernels().values())
    cards = _cards_on_bus()
    with _without_torchs_diagnosis():
        cuda_started = torch.cuda.is_available()
    if not (torch.version.cuda and cuda_started) and not _hidden("CUDA"):
        problems += _diagnose_nvidia(cards["NVIDIA"])
    if not (torch.version.hip and cuda_started) and not _hidden("CUDA", "HIP", "ROCR"):
        problems += map(_diagnose_amd, cards["AMD"])
    if not is_usable("xpu"):
        problems += map(_diagnose_intel, cards["Intel"])
    return list(dict.fromkeys(problems))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device) + (", ROCm" if torch.version.hip else "")
    if device.type == "xpu":
        return torch.xpu.get_device_name(device)
    if device.type == "mps":
        return torch.backends.mps.get_name()
    return f"{platform.machine()}, {plural(torch.get_num_threads(), 'thread')}"


def driver_name(device: torch.device) -> str:
    """Describe the software between torch and the hardware."""
    if device.type == "cuda" and not torch.version.hip:
        file = Path("/proc/driver/nvidia/version")  # Windows has no such file, and asking a program takes longer.
        said = (
            file.read_text() if file.is_file() else _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv")
        )
        version = re.search(r"\d+\.[\d.]+", said)
        return f"CUDA {torch.version.cuda}" + (f", NVIDIA driver {version[0]}" if version else "")
    if device.type == "xpu":
        return f"Intel driver {torch.xpu.get_device_properties(device).driver_version}"
    names = {"cuda": f"ROCm {torch.version.hip}", "mps": f"Metal on macOS {platform.mac_ver()[0]}"}
    return names.get(device.type, torch.backends.cpu.get_cpu_capability())


def is_usable(kind: str) -> bool:
    """Return whether torch can compute on some device of this kind, which `is_available` alone does not tell."""
    module = torch.get_device_module(kind)
    with _without_torchs_diagnosis():
        if not module.is_available():
            return False
    return kind != "cuda" or len(cards_without_kernels()) < module.device_count()


def cards_without_kernels() -> dict[int, str]:
    """Return a message, by device index, for each CUDA or ROCm card that torch sees but was not compiled for."""
    with _without_torchs_diagnosis():
        if not ((torch.version.cuda or torch.version.hip) and torch.cuda.is_available()):
            return {}
        try:
            cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        except RuntimeError:
            return {}  # CUDA did not start. Torch raises this again, with its reason, when a card is first used.
    if not (compiled := torch.cuda.get_arch_list()):
        return {}
    problems = {}
    for index, card in enumerate(cards):
        if torch.version.hip:
            architecture = card.gcnArchName.partition(":")[0]
            if not any(entry.partition(":")[0] == architecture or "generic" in entry for entry in compiled):
                cause = f"torch {torch.__version__} has no kernels for {architecture}"
                problems[index] = _message(card.name, cause, _rocm_remedy(architecture, compiled))
        elif not any(_runs_on(entry, card.major, card.minor) for entry in compiled):
            cause = f"torch {torch.__version__} has no kernels for compute capability {card.major}.{card.minor}"
            driver = MIN_DRIVER.get(_cuda_major(), 0)  # CUDA started, so the driver is at least this new.
            problems[index] = _message(card.name, cause, _cuda_remedy(card.major + card.minor / 10, driver))
    return problems


def _runs_on(entry: str, major: int, minor: int) -> bool:
    """Return whether code such as "sm_86" runs on a card: PTX on any later one, a binary within its major version."""
    built = divmod(int(re.sub(r"\D", "", entry)), 10)
    return built <= (major, minor) and (entry.startswith("compute_") or built[0] == major)


def _diagnose_nvidia(names_on_bus: list[str]) -> list[str]:
    listing = _output("nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader")
    cards = re.findall(r"^(.+), (\d+)[\d.]*, (\d+\.\d+)$", listing, re.MULTILINE)
    if not cards:
        remedy = "Install NVIDIA's current driver and restart, or give a container the card: docker run --gpus all"
        return [_message(name, "its driver is missing, very old or out of reach", remedy) for name in names_on_bus]
    problems = []
    for name, driver, capability in cards:
        remedy = _cuda_remedy(float(capability), int(driver))
        needed = MIN_DRIVER.get(_cuda_major(), 0)
        if not torch.version.cuda:
            cause = f"torch {torch.__version__} is built without CUDA"
        elif int(driver) < needed:
            cause = f"its driver is {driver}, and CUDA {torch.version.cuda} needs {needed} or newer"
        else:
            cause = f"CUDA does not start, though driver {driver} is new enough"
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            remedy = f"Check CUDA_VISIBLE_DEVICES, which is {visible!r}." if visible else "Restart the computer."
        problems.append(_message(name, cause, remedy))
    return problems


def _cuda_remedy(capability: float, driver: int) -> str:
    """Return how to get a build for this card. CUDA 12.6 has kernels for 5.0 to 9.0, and CUDA 13 for 7.5 to 12."""
    if not 5 <= capability < 13:
        return f"No build of torch {TORCH_RELEASE} is made for this card."
    use_cuda_12 = capability < 7.5 or (capability < 10 and MIN_DRIVER[12] <= driver < MIN_DRIVER[13])
    build, needed = ("cu126", MIN_DRIVER[12]) if use_cuda_12 else ("cu130", MIN_DRIVER[13])
    if driver >= needed:
        return f"Run: {_install_line(build)}"
    has_build = _cuda_major() == (12 if use_cuda_12 else 13)
    return f"Update NVIDIA's driver to {needed} or newer" + ("." if has_build else f", and run: {_install_line(build)}")


def _rocm_remedy(architecture: str, compiled: list[str]) -> str:
    """Return how to get kernels for an AMD card. On Linux, one can often borrow those of its family's first member."""
    family = re.fullmatch(r"gfx(1\d)(\d)\w", architecture)
    if family and f"gfx{family[1]}{family[2]}0" in compiled and platform.system() == "Linux":
        return f"Run: export HSA_OVERRIDE_GFX_VERSION={family[1]}.{family[2]}.0"
    return f"Install AMD's own build of torch for {architecture}: see https://rocm.docs.amd.com"


def _diagnose_amd(name: str) -> str:
    if torch.version.hip:
        cause, on_windows = "ROCm does not find it", "Install AMD's current driver."
        remedy = "Check that the amdgpu driver is loaded, and log in again after: sudo usermod -aG render,video $USER"
    else:
        cause, remedy = f"torch {torch.__version__} is built without ROCm", f"Run: {_install_line('rocm7.2')}"
        on_windows = "On Windows, install AMD's own build of torch: see https://rocm.docs.amd.com"
    return _message(name, cause, on_windows if platform.system() == "Windows" else remedy)


def _diagnose_intel(name: str) -> str:
    if torch.version.xpu:
        return _message(name, "torch finds no driver for it", "Install Intel's current GPU driver, with Level Zero.")
    return _message(name, f"torch {torch.__version__} is built without XPU", f"Run: {_install_line('xpu')}")


def _diagnose_mac() -> list[str]:
    version = platform.mac_ver()[0]
    if platform.machine() != "arm64":
        if _output("sysctl", "-n", "sysctl.proc_translated").strip() != "1":
            return []  # An Intel Mac, for which there is no remedy.
        cause = "this Python is built for Intel, and runs under Rosetta"
        remedy = "Install Kindling again with an arm64 Python: arch -arm64 /opt/homebrew/bin/brew install python@3.13"
    elif int(version.partition(".")[0]) < 14:
        cause, remedy = f"MPS needs macOS 14 or newer, and this is {version}", "Update macOS."
    elif not torch.backends.mps.is_built():
        cause = f"torch {torch.__version__} is built without MPS"
        remedy = f"In Kindling's folder, run: {_pip()} install --force-reinstall -c constraints.txt torch"
    else:
        cause, remedy = "Metal offers no device", "Run Kindling outside any virtual machine or sandbox."
    return [_message("This Mac's GPU", cause, remedy)]


def _cards_on_bus() -> dict[str, list[str]]:
    """Return the names of each vendor's cards, whether or not they have a driver."""
    cards = defaultdict(list)
    for vendor_id, device_id, name in _display_adapters():
        for vendor, known_id, devices in CARD_IDS:
            if vendor_id == known_id and device_id in devices:
                cards[vendor].append(name or f"The {vendor} card with PCI ID {vendor_id:04x}:{device_id:04x}")
    return cards


def _display_adapters() -> Iterator[tuple[int, int, str]]:
    """Yield each one's vendor ID and device ID, and on Windows its name."""
    if platform.system() == "Windows":  # The listing's labels are translated, so only its layout is read.
        listing = _output("pnputil", "/enum-devices", "/class", "Display", "/connected")
        for ids in re.findall(r"PCI\\VEN_([0-9A-F]{4})&DEV_([0-9A-F]{4}).*\n.*?: *(.+)", listing):
            yield int(ids[0], 16), int(ids[1], 16), ids[2].strip()
    for folder in sorted(PCI_DEVICES.glob("*")):
        with suppress(OSError):  # A sandbox may list a device and refuse to describe it.
            pci_class, vendor, device = (int((folder / name).read_text(), 16) for name in ("class", "vendor", "device"))
            if pci_class >> 16 == 0x03:  # Class 3 is display controllers.
                yield vendor, device, ""


def _hidden(*prefixes: str) -> bool:
    """Return whether the user has hidden every card on purpose."""
    return any(os.environ.get(f"{prefix}_VISIBLE_DEVICES") in ("", "-1") for prefix in prefixes)


def _cuda_major() -> int:
    return int((torch.version.cuda or "0").partition(".")[0])


def _install_line(build: str) -> str:
    """Return the command that installs a build. Without the "+build", pip would keep the torch that is there."""
    return f"{_pip()} install torch=={TORCH_RELEASE}+{build} --index-url https://download.pytorch.org/whl/{build}"


def _pip() -> str:
    """Return this environment's own pip, since `make` does not activate the environment."""
    return f'"{sys.executable}" -m pip' if " " in sys.executable else f"{sys.executable} -m pip"


def _message(name: str, cause: str, remedy: str) -> str:
    return f"{name} cannot be used: {cause}. {remedy}"


def _output(*command: str) -> str:
    """Return what a system program prints, or nothing if it is absent, fails or hangs."""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=5, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


@contextmanager
def _without_torchs_diagnosis() -> Iterator[None]:
    """Silence torch's own warnings about an old driver or missing kernels, which the messages here replace."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*(driver on your system is too old|Found GPU\d|CUDA capability sm_)")
        yield
