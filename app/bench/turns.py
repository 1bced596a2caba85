"""Contenders in processes of their own, which take turns: a machine whose speed drifts then treats them all alike."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from ...device.errors import UserError
from ...device.memory import peak_memory
from ...device.runtime import Runtime

MARK = "turn: "


class Contender(NamedTuple):
    module: str  # In this package. It is run with the job, and calls `Clock.lap` for as long as it is left to.
    job: dict[str, Any]


class Lap(NamedTuple):
    work: float
    seconds: float
    peak_memory: int | None


class Clock:
    """A contender's side."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._start = runtime, time.perf_counter()

    def lap(self, work: float, measured: bool = True) -> None:
        """Report the work done since the last lap, and wait for the next turn."""
        self._runtime.synchronize()
        peak = peak_memory(self._runtime.device) if measured else None
        print(f"\n{MARK}{json.dumps(Lap(work, time.perf_counter() - self._start, peak))}", flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self._start = time.perf_counter()


def take_turns(contenders: Mapping[str, Contender], rounds: int, between: Callable[[], None]) -> dict[str, list[Lap]]:
    """Each one's laps. Its first, with the loading and warming up, is left out."""
    with ExitStack() as stack:
        errors = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        processes: dict[str, subprocess.Popen[str]] = {}

        def next_lap(name: str) -> Lap:
            for line in processes[name].stdout or ():
                if line.startswith(MARK):
                    return Lap(*json.loads(line.removeprefix(MARK)))
            errors.seek(0)
            raise UserError(f"{name} stopped:\n{errors.read()[-2000:]}")

        for name, (module, job) in contenders.items():
            command = [sys.executable, "-m", f"{__package__}.{module}", json.dumps(job)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True)
            processes[name] = stack.enter_context(process)  # Leaving closes its input, which ends it.
            next_lap(name)
        laps: dict[str, list[Lap]] = {name: [] for name in contenders}
        for _ in range(rounds):
            between()
            for name, process in processes.items():
                print(file=process.stdin, flush=True)
                laps[name].append(next_lap(name))
        return laps
