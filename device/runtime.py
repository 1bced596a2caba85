"""A device and the type to compute in, with all that the other folders need to know about the two."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..base.errors import UserError
from .capabilities import Capabilities, capabilities
from .choice import choose_device
from .installation import device_name, driver_name
from .precision import AS_ASKED, choose_dtype, dtype_name
from .proof import arithmetic
from .proof.fast_path import FastPath, ledger
from .proof.ledger import Proof
from .proof.trial import Case, Draw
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
        runtime = cls(chosen, *choose_dtype(dtype, capabilities(chosen), training_width))
        arithmetic.prove_float32(chosen)
        if runtime.dtype == torch.float32 or runtime.dtype_reason == AS_ASKED:
            return runtime
        return runtime.following(arithmetic.prove_half_is_worthwhile(chosen, runtime.dtype))

    def proved_for(self, width: int, inner: int, training: bool) -> "Runtime":
        """Return this runtime, or one in float32 if half precision fails at the sizes of a feed-forward layer."""
        if self.dtype == torch.float32:
            return self
        return self.following(arithmetic.prove_half_is_right(self.device, self.dtype, width, inner, training))

    def following(self, proof: Proof) -> "Runtime":
        """Return the runtime to use after a trial of its half precision. One that the user named is never changed."""
        if proof.outcome == "passed" or (self.dtype_reason == AS_ASKED and not proof.is_fault):
            return self
        name = dtype_name(self.dtype)
        if self.dtype_reason == AS_ASKED:
            raise UserError(f"--dtype {name} cannot work here ({proof.path}): {proof.reason}. Try --dtype float32.")
        ledger(self.device).report(proof)
        return Runtime(self.device, torch.float32, f"{name} is off: {proof.reason}")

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
        return device_name(self.device)

    @property
    def driver(self) -> str:
        return driver_name(self.device)

    @property
    def matmul_dtype(self) -> torch.dtype:
        """The type for products that tolerate rounding but need float32's range, such as Muon's."""
        is_emulated = self.capabilities.native_bfloat16 is False
        return torch.bfloat16 if self.dtype == torch.bfloat16 and not is_emulated else torch.float32

    @property
    def prompt_dtype(self) -> torch.dtype:
        """The type in which quantized weights meet a long prompt: bfloat16 where native, unless --dtype was given."""
        if self.is_accelerator or not self.capabilities.native_bfloat16 or self.dtype_reason == AS_ASKED:
            return self.dtype
        works = arithmetic.HALF_PRECISION.works(arithmetic.layer_case(self.device, torch.bfloat16))
        return torch.bfloat16 if works else self.dtype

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
        if self.capabilities.async_copies:
            return PINNED_COPY.run(Case(self.device), tensor, self.device)
        return _copy(tensor, self.device)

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


def _copy(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    return torch.as_tensor(values).to(device)


def _copy_in_background(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Pinning keeps a tensor's strides, and so refuses an expanded one unless it is made contiguous first."""
    return torch.as_tensor(values).contiguous().pin_memory().to(device, non_blocking=True)


def _token_ids(draw: Draw) -> tuple[np.ndarray, torch.device]:
    return torch.randint(1 << 16, (16, 1024), generator=draw.generator).numpy(), draw.case.device


# Its gain is in not waiting for a busy device, which a trial on an idle one does not show.
PINNED_COPY = FastPath("pinned copies", _copy_in_background, _copy, _token_ids, tolerance=0, max_slowdown=20)
