"""A device and the type to compute in, with all that the other folders need to know about the two."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .capabilities import Capabilities, capabilities
from .choice import choose_device
from .precision import AS_ASKED, choose_dtype, dtype_name
from .text import plural
from .threads import adapt_to_other_programs


@dataclass(frozen=True)
class Runtime:
    """A device and the type to compute in."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    dtype_reason: str = AS_ASKED

    @classmethod
    def choose(cls, device: str = "auto", dtype: str = "auto", training_width: int | None = None) -> "Runtime":
        """Follow --device and --dtype. `training_width` is the model's hidden size, or None when only generating."""
        chosen = choose_device(device)
        if chosen.type in ("cuda", "xpu"):
            torch.get_device_module(chosen).set_device(chosen)
        if chosen.type == "cpu":
            adapt_to_other_programs()
        return cls(chosen, *choose_dtype(dtype, capabilities(chosen), training_width))

    def __str__(self) -> str:
        return f"{self.device} ({self.name}), {dtype_name(self.dtype)} ({self.dtype_reason})"

    @property
    def capabilities(self) -> Capabilities:
        return capabilities(self.device)

    @property
    def is_accelerator(self) -> bool:
        return self.capabilities.accelerator

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device) + (", ROCm" if torch.version.hip else "")
        if self.device.type == "xpu":
            return torch.xpu.get_device_name(self.device)
        if self.device.type == "mps":
            return torch.backends.mps.get_name()
        return f"{platform.machine()}, {plural(torch.get_num_threads(), 'thread')}"

    @property
    def driver(self) -> str:
        """The software between torch and the hardware, for a bug report."""
        if self.device.type == "cuda" and not torch.version.hip:
            file = Path("/proc/driver/nvidia/version")
            version = re.search(r"\d+\.[\d.]+", file.read_text()) if file.is_file() else None
            return f"CUDA {torch.version.cuda}" + (f", NVIDIA driver {version[0]}" if version else "")
        if self.device.type == "xpu":
            return f"Intel driver {torch.xpu.get_device_properties(self.device).driver_version}"
        names = {"cuda": f"ROCm {torch.version.hip}", "mps": f"Metal on macOS {platform.mac_ver()[0]}"}
        return names.get(self.device.type, torch.backends.cpu.get_cpu_capability())

    @property
    def matmul_dtype(self) -> torch.dtype:
        """The type for products that tolerate rounding but need float32's range, such as Muon's."""
        return torch.bfloat16 if self.dtype == torch.bfloat16 and self.capabilities.native_bfloat16 else torch.float32

    @property
    def prompt_dtype(self) -> torch.dtype:
        """The type in which 8-bit weights meet a long prompt: bfloat16 where it is native, unless --dtype was given."""
        return torch.bfloat16 if self.capabilities.native_bfloat16 and self.dtype_reason != AS_ASKED else self.dtype

    @property
    def row_multiple(self) -> int:
        """What a row's length is rounded up to. In half precision, a CPU too builds a kernel for each shape."""
        if self.is_accelerator:
            return 64
        return 1 if self.dtype == torch.float32 else 32

    def round_up(self, size: int) -> int:
        """Round a varying size up to a power of two on an accelerator, which keeps a kernel for each shape."""
        return 1 << (size - 1).bit_length() if self.is_accelerator else size

    def logits_chunk(self, vocab_size: int) -> int:
        """Return how many positions' logits to hold at once. The head's gradient sums over them."""
        positions = min(self.capabilities.working_set // vocab_size, self.capabilities.max_reduction)
        return max(256, 1 << positions.bit_length() - 1)

    def autocast(self, enabled: bool = True) -> torch.amp.autocast:
        if self.dtype == torch.float32 or not enabled:
            return torch.amp.autocast(self.device.type, enabled=False)
        # Each weight is used once in a pass, so cached casts would only hold memory, and CUDA graphs forbid them.
        return torch.amp.autocast(self.device.type, self.dtype, cache_enabled=False)

    def grad_scaler(self) -> torch.amp.GradScaler:
        """Return a loss scaler. It is active only in float16, whose small gradients would otherwise round to zero."""
        return torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)

    def put(self, tensor: Tensor | np.ndarray) -> Tensor:
        """Copy to the device. A blocking copy waits for all queued work, so copy before launching any."""
        tensor = torch.as_tensor(tensor)
        if self.capabilities.async_copies:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def rng_state(self) -> dict[str, Tensor]:
        state = {"cpu": torch.get_rng_state()}
        if self.device.type != "cpu":
            state[self.device.type] = torch.get_device_module(self.device).get_rng_state(self.device)
        return state

    def set_rng_state(self, state: dict[str, Tensor]) -> None:
        """Restore what `rng_state` returned. A state from another kind of device restores only the CPU's part."""
        torch.set_rng_state(state["cpu"])
        if self.device.type != "cpu" and self.device.type in state:
            torch.get_device_module(self.device).set_rng_state(state[self.device.type], self.device)
