"""Which floating-point type to compute in. Trainable weights stay float32 whatever is chosen here."""

import torch
from torch import Tensor

from ..base.errors import UserError
from .capabilities import Capabilities

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
AS_ASKED = "as asked"  # The reason for a type that Kindling did not choose.

# Below this width a CPU spends more on casting than its bfloat16 instructions save.
NARROWEST_FOR_CPU_BFLOAT16 = 128


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the type that a matrix product with this tensor would run in, which autocast may change."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def dtype_obstacle(dtype: torch.dtype, device: Capabilities, training: bool) -> str | None:
    """Return why the device cannot compute in this type, or None if it can."""
    if dtype not in device.dtypes:
        return f"this card cannot compute in {dtype_name(dtype)}"
    if dtype == torch.float16 and training and not device.loss_scaling:
        return "this card lacks float64, which torch needs to scale a float16 loss"
    return None


def choose_dtype(request: str, device: Capabilities, training_width: int | None) -> tuple[torch.dtype, str]:
    """Return the type and the reason for it. `training_width` is the hidden size, or None when only generating."""
    if request != "auto":
        if request not in DTYPES:
            raise UserError(f"Unknown --dtype {request!r}. Choose auto, {', '.join(DTYPES)}.")
        if obstacle := dtype_obstacle(DTYPES[request], device, training=training_width is not None):
            raise UserError(f"--dtype {request} cannot work here: {obstacle}. Leave --dtype out.")
        return DTYPES[request], AS_ASKED
    if device.native_bfloat16 is False:  # Emulating it is up to 80 times slower than float32.
        return torch.float16 if device.native_float16 else torch.float32, "no native bfloat16"
    if device.accelerator:
        return torch.bfloat16, "native on this device" if device.native_bfloat16 else "faster on this device"
    if training_width is None:
        return torch.float32, "replies then do not depend on the batch"
    if training_width < NARROWEST_FOR_CPU_BFLOAT16:
        return torch.float32, "the model is too narrow to gain from bfloat16"
    return torch.bfloat16, "native on this device"
