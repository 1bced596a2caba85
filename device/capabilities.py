"""What a device offers. It is asked once, and the answer says which fast paths are worth a trial.

Other code asks about a capability and never about a device's name, so a test can run any device's path on a CPU.
"""

import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from .compiler import compile_obstacle

ALL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# On an M1 or M2, a matrix product that sums 32,767 terms or more reads past its operands (pytorch/pytorch#195163).
SAFE_REDUCTION = 32_000


@dataclass(frozen=True)
class Capabilities:
    """The defaults describe a CPU."""

    # An accelerator runs kernels behind the host's back, and builds and keeps a kernel for each new tensor shape.
    accelerator: bool = False

    # Precision.
    dtypes: tuple[torch.dtype, ...] = ALL_DTYPES  # The types that work at all, even if they are emulated.
    native_bfloat16: bool | None = False  # None if the device does not say, so that its speed has to decide.
    native_float16: bool = False
    float64: bool = True
    loss_scaling: bool = True  # Whether torch's GradScaler works, which training in float16 needs.
    max_reduction: int = sys.maxsize  # The most terms that a matrix product sums correctly.

    # Kernels.
    fused_grouped_queries: bool = True  # Whether fused attention takes fewer key-value heads than query heads.
    varlen_attention: bool = False  # FlashAttention, which takes sequences end to end, in half precision.
    fused_norm: bool = False
    fused_norm_backward: bool = False
    fused_adamw: bool = True
    foreach: bool = False  # Whether one kernel can work on a list of tensors.
    grouped_matmul: bool = False  # Whether one kernel multiplies by every expert, without waiting for the host.
    slow_vector_products: bool = False  # Whether a matrix times a single row runs on one core.
    int8_kernel: Literal["blocks", "rows"] | None = None  # The layout of 8-bit weights that it has a product for.
    int4_dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,)  # The inputs that its int4 product is fast for, if any.
    x86_kernels: bool = False  # Whether those of kernels/x86/ can run, once they are compiled.
    bfloat16_and_vnni: bool = False  # Whether AVX-512 has both extensions, which their bfloat16 library needs.

    # Launching work.
    graphs: bool = False  # CUDA graphs.
    async_copies: bool = False  # Whether a copy to the device can be trusted to run in the background.
    compile_obstacle: str | None = None  # Why torch.compile cannot run here.
    compile_pays_after: float | None = 900  # The seconds of training that repay compiling; None if it is not known to.

    # What happens when memory runs out: the system kills the process, torch raises an error, the system swaps to disk
    # long before torch would raise, or the driver quietly spills into main memory.
    out_of_memory: Literal["killed", "raises", "swaps", "spills"] = "killed"

    # Sizes that suit the device.
    micro_batch_tokens: int = 2048  # A CPU is fastest while the activations stay in its cache.
    max_masked_length: int = 384  # In longer packed rows, a mask costs more than taking the sequences apart.
    working_set: int = 1 << 22  # How many numbers a temporary result should hold to keep the device busy.
    typical_flops: float = 2e11  # What training reaches on an ordinary device of this kind.


GPU = Capabilities(
    accelerator=True,
    compile_pays_after=None,
    out_of_memory="raises",
    micro_batch_tokens=65536,
    max_masked_length=1024,
    working_set=1 << 26,
    typical_flops=3e13,
)

KNOWN: dict[torch.device, Capabilities] = {}


def capabilities(device: torch.device) -> Capabilities:
    """Return what the device can do, asking it only the first time."""
    if device not in KNOWN:
        KNOWN[device] = detect(device)
    return KNOWN[device]


# This is what `torch.compiler.assume_constant_result` does, without the two seconds that importing the compiler takes.
capabilities._dynamo_marked_constant = True  # type: ignore[attr-defined]


def detect(device: torch.device) -> Capabilities:
    """Ask torch what the device can do. A kind of device that is not known here is given no special kernel."""
    detectors = {"cpu": _detect_cpu, "cuda": _detect_cuda, "mps": _detect_mps, "xpu": _detect_xpu}
    if device.type not in detectors:
        return GPU
    return replace(detectors[device.type](device), compile_obstacle=compile_obstacle(device))


def _detect_cpu(device: torch.device) -> Capabilities:
    cpuinfo = Path("/proc/cpuinfo")
    vendor = cpuinfo.read_text()[:200] if cpuinfo.is_file() else platform.processor()
    return Capabilities(
        native_bfloat16=torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported(),
        slow_vector_products=torch.backends.mkl.is_available() and "AuthenticAMD" in vendor,
        int8_kernel=_cpu_int8_kernel(),
        x86_kernels=sys.platform == "linux" and _has_avx2(),
        bfloat16_and_vnni=torch.cpu._is_avx512_bf16_supported() and torch.cpu._is_vnni_supported(),
    )


def _has_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _cpu_int8_kernel() -> Literal["blocks", "rows"] | None:
    """On x86, FBGEMM's embedding bags are vectorized. On Arm, torch's own 8-bit product is."""
    if _has_avx2() and "fbgemm" in torch.backends.quantized.supported_engines:
        return "blocks"
    return "rows" if platform.machine().lower() in ("arm64", "aarch64") else None


def _detect_cuda(device: torch.device) -> Capabilities:
    """Describe an NVIDIA card, or an AMD one: ROCm presents itself as CUDA."""
    properties = torch.cuda.get_device_properties(device)
    is_nvidia = not torch.version.hip
    dtypes: tuple[torch.dtype, ...] = ALL_DTYPES
    if is_nvidia:
        native_bfloat16 = properties.major >= 8
    else:
        # ROCm claims bfloat16 for every card, but the RX 5000 and 6000 series abort on it.
        native_bfloat16 = not properties.gcnArchName.startswith("gfx10")
        dtypes = ALL_DTYPES if native_bfloat16 else (torch.float32, torch.float16)
    return replace(
        GPU,
        dtypes=dtypes,
        native_bfloat16=native_bfloat16,
        native_float16=True,
        fused_grouped_queries=False,
        # torch is built without FlashAttention for Windows.
        varlen_attention=is_nvidia and properties.major >= 8 and torch.backends.cuda.is_flash_attention_available(),
        fused_norm=True,
        fused_norm_backward=has_kernel("_fused_rms_norm_backward", "CUDA"),
        foreach=True,
        # On other cards, `grouped_mm` is a loop that waits for the device in every call.
        grouped_matmul=is_nvidia and properties.major in (9, 10) and sys.platform != "win32",
        int8_kernel="rows" if has_kernel("_weight_int8pack_mm", "CUDA") else None,
        int4_dtypes=(torch.bfloat16,) if is_nvidia and properties.major >= 8 else (),
        graphs=True,
        async_copies=True,
        compile_pays_after=120,
        out_of_memory="spills" if sys.platform == "win32" or "microsoft" in platform.release() else "raises",
    )


def _detect_mps(device: torch.device) -> Capabilities:
    return replace(
        GPU,
        native_bfloat16=None,
        float64=False,  # torch's GradScaler and fused AdamW avoid it on this device.
        max_reduction=SAFE_REDUCTION,
        fused_norm=True,
        fused_norm_backward=has_kernel("_fused_rms_norm_backward", "MPS"),
        int8_kernel="rows",
        int4_dtypes=ALL_DTYPES,
        out_of_memory="swaps",
        micro_batch_tokens=8192,
        working_set=1 << 25,
        typical_flops=2e12,
    )


def _detect_xpu(device: torch.device) -> Capabilities:
    """Describe an Intel GPU. The Arc A series lacks float64, in which GradScaler and fused AdamW compute there."""
    float64 = bool(torch.xpu.get_device_properties(device).has_fp64)
    fused_norm = has_kernel("_fused_rms_norm_backward", "XPU")
    return replace(
        GPU,
        native_bfloat16=torch.xpu.is_bf16_supported(including_emulation=False),
        float64=float64,
        loss_scaling=float64,
        fused_adamw=float64,
        fused_norm=fused_norm,
        fused_norm_backward=fused_norm,
        int8_kernel="rows" if has_kernel("_weight_int8pack_mm", "XPU") else None,
        int4_dtypes=(),
        foreach=True,
    )


def has_kernel(operator: str, backend: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", backend)
