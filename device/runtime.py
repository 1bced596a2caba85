"""One object that answers every question about the device, so that no other folder has to ask which it is."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .choice import choose_device
from .precision import choose_dtype, dtype_name, has_native_bfloat16


@dataclass(frozen=True)
class Runtime:
    """A device and the type to compute in."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    dtype_reason: str = "as asked"

    @classmethod
    def choose(cls, device: str = "auto", dtype: str = "auto", training_width: int | None = None) -> "Runtime":
        chosen = choose_device(device)
        if chosen.type in ("cuda", "xpu"):
            torch.get_device_module(chosen).set_device(chosen)
        return cls(chosen, *choose_dtype(dtype, chosen, training_width))

    def __str__(self) -> str:
        return f"{self.device} ({self.name}), {dtype_name(self.dtype)} ({self.dtype_reason})"

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device) + (", ROCm" if torch.version.hip else "")
        if self.device.type == "xpu":
            return torch.xpu.get_device_name(self.device)
        if self.device.type == "mps":
            return "Apple GPU"
        return f"{platform.machine()}, {torch.get_num_threads()} threads"

    @property
    def is_accelerator(self) -> bool:
        return self.device.type != "cpu"

    @property
    def matmul_dtype(self) -> torch.dtype:
        """The type for products that tolerate rounding but need float32's range, such as Muon's."""
        fast = self.dtype == torch.bfloat16 and (self.device.type == "mps" or has_native_bfloat16(self.device))
        return torch.bfloat16 if fast else torch.float32

    @property
    def micro_batch_tokens(self) -> int:
        """How many tokens one forward pass should hold to keep the device busy, if memory allows.

        A CPU is fastest while the activations stay in its cache.
        """
        return {"cpu": 2048, "mps": 8192}.get(self.device.type, 65536)

    def sound_rows(self, rows: int, length: int) -> int:
        """How many of these rows one pass may take. MPS has computed wrong gradients past 32,768 tokens."""
        return min(rows, max(1, 32768 // length)) if self.device.type == "mps" else rows

    @property
    def keeps_scores(self) -> bool:
        """Whether attention may keep its length x length scores for the backward pass, as it does on MPS and XPU."""
        return self.device.type in ("mps", "xpu")

    @property
    def allocator_slack(self) -> float:
        """A CPU's heap is left with holes by tensors that come and go, measured at a third of their size."""
        return 1 if self.is_accelerator else 1.35

    @property
    def working_set(self) -> int:
        """How many numbers a passing result should hold: enough to keep the device busy, and no more."""
        return {"cpu": 1 << 22, "mps": 1 << 24}.get(self.device.type, 1 << 26)

    def logits_chunk(self, vocab_size: int) -> int:
        """How many positions' logits to hold at once."""
        return max(256, 1 << (self.working_set // vocab_size).bit_length() - 1)

    @property
    def typical_flops(self) -> float:
        """What training reaches on an ordinary device of this kind, for choices that a guess is good enough for."""
        return {"cpu": 2e11, "mps": 2e12}.get(self.device.type, 3e13)

    def round_up(self, size: int) -> int:
        """Accelerators build and keep kernels for each new shape, so there sizes that vary become powers of two."""
        return 1 << (size - 1).bit_length() if self.is_accelerator else size

    @property
    def row_multiple(self) -> int:
        """For rows whose length varies. In half precision, a CPU too builds and keeps a kernel for each shape."""
        return 64 if self.is_accelerator else 1 if self.dtype == torch.float32 else 32

    def autocast(self, enabled: bool = True) -> torch.amp.autocast:
        if self.dtype == torch.float32 or not enabled:
            return torch.amp.autocast(self.device.type, enabled=False)
        # Each weight is used once in a pass, so cached casts would only hold memory, and CUDA graphs forbid them.
        return torch.amp.autocast(self.device.type, self.dtype, cache_enabled=False)

    def grad_scaler(self) -> torch.amp.GradScaler:
        """Active with float16 alone, whose small gradients would otherwise round to zero."""
        return torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)

    def put(self, tensor: Tensor) -> Tensor:
        """Copy to the device. Only CUDA is trusted to do so in the background: MPS has corrupted such copies."""
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def rng_state(self) -> dict[str, Tensor]:
        state = {"cpu": torch.get_rng_state()}  # torch.cpu has no get_rng_state of its own.
        if self.is_accelerator:
            state[self.device.type] = torch.get_device_module(self.device).get_rng_state(self.device)
        return state

    def set_rng_state(self, state: dict[str, Tensor]) -> None:
        """Restore what `rng_state` returned. A state from another kind of device restores the CPU's part."""
        torch.set_rng_state(state["cpu"])
        if self.is_accelerator and self.device.type in state:
            torch.get_device_module(self.device).set_rng_state(state[self.device.type], self.device)

    @property
    def driver(self) -> str:
        """What stands between torch and the hardware, for a bug report."""
        if self.device.type == "cuda" and not torch.version.hip:
            file = Path("/proc/driver/nvidia/version")
            version = re.search(r"\d+\.[\d.]+", file.read_text()) if file.is_file() else None
            return f"CUDA {torch.version.cuda}" + (f", NVIDIA driver {version[0]}" if version else "")
        if self.device.type == "xpu":
            return f"Intel driver {torch.xpu.get_device_properties(self.device).driver_version}"
        names = {"cuda": f"ROCm {torch.version.hip}", "mps": f"Metal on macOS {platform.mac_ver()[0]}"}
        return names.get(self.device.type, torch.backends.cpu.get_cpu_capability())
