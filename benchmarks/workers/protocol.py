"""Time several implementations in interleaved rounds, so that drift in the machine's speed affects them all equally.

Each implementation runs in a worker process. A worker prints a measurement, then waits for a line on standard input.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from ...base.errors import UserError
from ...device.memory import peak_memory
from ...device.runtime import Runtime

LINE_PREFIX = "measurement: "  # This tells a measurement apart from a worker's other output.


class Worker(NamedTuple):
    """A module of this package and its arguments. The module calls `RoundTimer.end_round` until it is stopped."""

    module: str
    arguments: dict[str, Any]


class Measurement(NamedTuple):
    """What one worker did in one round."""

    work: float  # In the workload's unit, such as tokens.
    seconds: float
    peak_memory: int | None
    rewards: Sequence[float] = ()  # In RL, the mean reward of every step so far.


class RoundTimer:
    """Times the rounds inside a worker process."""

    def __init__(self, runtime: Runtime) -> None:
        self.rewards: list[float] = []
        self._runtime = runtime
        self._start = time.perf_counter()

    def end_round(self, work: float, measure_memory: bool = True) -> None:
        """Report the work done in this round, and wait for the next round. Exit if there is none."""
        self._runtime.synchronize()
        peak = peak_memory(self._runtime.device) if measure_memory else None
        measurement = Measurement(work, time.perf_counter() - self._start, peak, self.rewards)
        print(f"\n{LINE_PREFIX}{json.dumps(measurement)}", flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self._start = time.perf_counter()


def run_interleaved(
    workers: Mapping[str, Worker], rounds: int, before_round: Callable[[], None]
) -> dict[str, list[Measurement]]:
    """Run the workers one at a time in each round, and return their measurements. A warmup round is discarded."""
    with ExitStack() as stack:
        errors = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        processes: dict[str, subprocess.Popen[str]] = {}

        def read_measurement(name: str) -> Measurement:
            for line in processes[name].stdout or ():
                if line.startswith(LINE_PREFIX):
                    return Measurement(*json.loads(line.removeprefix(LINE_PREFIX)))
            errors.seek(0)
            raise UserError(f"{name} stopped:\n{errors.read()[-2000:]}")

        for name, worker in workers.items():
            command = [sys.executable, "-m", f"{__package__}.{worker.module}", json.dumps(worker.arguments)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True)
            processes[name] = stack.enter_context(process)  # Exiting the stack closes stdin, which ends the worker.
            read_measurement(name)  # This is the warmup round, which includes loading the model.
        measurements: dict[str, list[Measurement]] = {name: [] for name in workers}
        for _ in range(rounds):
            before_round()
            for name, process in processes.items():
                print(file=process.stdin, flush=True)  # An empty line starts the worker's next round.
                measurements[name].append(read_measurement(name))
        return measurements
