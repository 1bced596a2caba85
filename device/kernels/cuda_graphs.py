"""CUDA graphs. A decoding step is hundreds of tiny kernels, and launching them takes longer than running them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..proof.fast_path import FastPath
from ..proof.trial import Case


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    outputs: Tensor


class CudaGraphs:
    """Captures a function's kernels once for each case, and then launches them as one.

    Calls in one case must do the same work on inputs of the same shape, and never read a value back to the host.
    On first use the function runs several times, once with zeros for `inputs[0]`. That must do no harm.

    Graphs that are captured on one stream share a cuBLAS workspace, and destroying any of them frees it
    (pytorch/pytorch#193402). So these graphs have a stream of their own, and they are only ever dropped together.
    """

    def __init__(self, device: torch.device) -> None:
        self._captured: dict[Case, Captured] = {}
        self._stream = torch.cuda.Stream(device)
        self._can_capture = True

    def run(self, case: Case, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Return `function(inputs)`. A case's graph is used only if it has given the function's own result."""
        return GRAPH.run(case, self, case, function, inputs) if self._can_capture else function(inputs)

    def _replay(self, case: Case, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if case not in self._captured:
            self._captured[case] = self._capture(function, inputs.clone())
        captured = self._captured[case]
        captured.inputs.copy_(inputs)
        captured.graph.replay()
        return captured.outputs.clone()  # The graphs share their memory, so the next replay may write over this.

    def clear(self) -> None:
        """Drop every graph. Call this when a tensor that they use has been replaced."""
        self._captured.clear()

    def _capture(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Captured:
        inputs[0] = 0  # Else a graph that ignored its inputs would pass its trial.
        function(inputs)  # Libraries set themselves up on first use, which capturing forbids.
        pool = next((captured.graph.pool() for captured in self._captured.values()), None)
        graph = torch.cuda.CUDAGraph()
        self._can_capture = False  # It stays so if this capture fails, since later ones would fail alike.
        with (
            torch.cuda.stream(self._stream),  # After a failure, `torch.cuda.graph` would stay on that stream.
            torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"),
        ):
            outputs = function(inputs)
        self._can_capture = True
        return Captured(graph, inputs, outputs)


GRAPH = FastPath("CUDA graphs", CudaGraphs._replay, lambda _graphs, _case, function, inputs: function(inputs), None)
