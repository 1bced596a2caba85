"""Which floating-point type to compute in. Trainable weights stay float32 whatever is chosen here."""

import time

import torch

from .errors import UserError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

# Below this width a CPU spends more on casting than its bfloat16 instructions save.
NARROWEST_FOR_CPU_BFLOAT16 = 128


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_native_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulation is up to 80 times slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "xpu":
        return torch.xpu.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return False  # Apple does not say, so MPS is measured instead.


def choose_dtype(request: str, device: torch.device, training_width: int | None) -> tuple[torch.dtype, str]:
    """The type and the reason for it. `training_width` is the hidden size, or None when only generating."""
    if request != "auto":
        if request not in DTYPES:
            raise UserError(f"Unknown --dtype {request!r}. Choose auto, {', '.join(DTYPES)}.")
        return DTYPES[request], "as asked"
    if device.type == "mps":
        speedup = _seconds(device, torch.float32) / _seconds(device, torch.bfloat16)
        return torch.bfloat16 if speedup > 1.1 else torch.float32, f"bfloat16 measured {speedup:.2f}x float32's speed"
    if not has_native_bfloat16(device):
        if device.type == "cuda":
            return torch.float16, "this card predates bfloat16"
        return torch.float32, "no native bfloat16"
    if device.type == "cpu" and training_width is None:
        return torch.float32, "replies then do not depend on the batch"
    if device.type == "cpu" and (training_width or 0) < NARROWEST_FOR_CPU_BFLOAT16:
        return torch.float32, "the model is too narrow to gain from bfloat16"
    return torch.bfloat16, "native on this device"


def _seconds(device: torch.device, dtype: torch.dtype) -> float:
    """The best of a few timings of a small layer, forward and backward, with autocast's casts included."""
    inputs = torch.linspace(-1, 1, 2048 * 512, device=device).view(2048, 512)
    weight = torch.linspace(-0.1, 0.1, 1536 * 512, device=device).view(1536, 512).requires_grad_()
    timings = []
    for _ in range(6):
        start = time.perf_counter()
        with torch.enable_grad(), torch.amp.autocast(device.type, dtype, enabled=dtype != torch.float32):
            output = torch.nn.functional.silu(inputs @ weight.T) @ weight
            (gradient,) = torch.autograd.grad(output.float().square().mean(), weight)
        gradient.sum().item()  # Waits for the device.
        timings.append(time.perf_counter() - start)
    return min(timings)
