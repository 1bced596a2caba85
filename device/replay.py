"""CUDA graphs. A decoding step is hundreds of tiny kernels, and launching them takes longer than running them."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class Replayer:
    """Records a function's kernels once for each key, then launches them as one. Off CUDA it just calls the function.

    Calls with one key must do the same work on inputs of the same shape, and never read a value back to the host.
    The function runs more than once on first use, so running it twice must do no harm.
    """

    def __init__(self, device: torch.device, enabled: bool = True) -> None:
        self.enabled = enabled and device.type == "cuda"
        self._recordings: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __call__(self, key: Hashable, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if not self.enabled:
            return function(inputs)
        if key not in self._recordings:
            function(inputs)  # Libraries allocate their workspaces on first use, which a recording forbids.
            graph, recorded_inputs = torch.cuda.CUDAGraph(), inputs.clone()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._recordings[key] = (graph, recorded_inputs, function(recorded_inputs))
        graph, recorded_inputs, outputs = self._recordings[key]
        recorded_inputs.copy_(inputs)
        graph.replay()
        return outputs.clone()

    def forget(self) -> None:
        """Call when a tensor that the recordings use has been replaced."""
        self._recordings.clear()
