"""The settings that choose a device and a precision."""

from dataclasses import dataclass

from ..base.settings import Settings, setting
from .precision import DTYPES
from .runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    TITLE = "Device"

    device: str = setting("auto", "cuda, mps, xpu or cpu, or one GPU such as cuda:1; auto takes the first one present")
    dtype: str = setting("auto", "the precision to compute in", choices=("auto", *DTYPES))

    def runtime(self, training_width: int | None = None) -> Runtime:
        """Return the device and precision to use. For training, give the model's hidden size."""
        return Runtime.choose(self.device, self.dtype, training_width)
