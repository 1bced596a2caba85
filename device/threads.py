"""Keep torch's CPU threads fast while another program takes one of their cores.

After each parallel operation, an OpenMP thread spins while it waits for the others. GNU OpenMP spins for milliseconds.
That is fastest on idle cores, but on busy ones it keeps a core from the very thread that is being waited for.

The spin cannot be set once torch is loaded. But GNU OpenMP cuts it short whenever a process has more OpenMP threads
than CPUs, as its manual says under GOMP_SPINCOUNT. So while the cores are busy, a team of sleeping threads is kept.
"""

import ctypes
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Event, Thread

import psutil
import torch

CHECK_SECONDS = 0.25
USER_SETTINGS = ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")


@cache
def adapt_to_other_programs() -> None:
    """Follow the machine's load from now on, unless the user has chosen how threads wait."""
    uses_gnu_openmp = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "GOMP_parallel")
    threads = torch.get_num_threads()
    if uses_gnu_openmp and threads > 1 and not any(name in os.environ for name in USER_SETTINGS):
        Thread(target=_follow_load, args=(threads,), name="load watcher", daemon=True).start()


def _follow_load(threads: int) -> None:
    while True:
        if lacks_a_core(threads):
            with short_spin():
                while lacks_a_core(threads):
                    pass


def lacks_a_core(threads: int) -> bool:
    """Watch for a moment, and return whether other programs took half a core or more from this many threads."""
    cpus = psutil.Process().cpu_affinity()
    started, before = time.monotonic(), _seconds_of_other_programs(cpus)
    time.sleep(CHECK_SECONDS)
    taken = (_seconds_of_other_programs(cpus) - before) / (time.monotonic() - started)
    return len(cpus) - taken <= threads - 0.5


def _seconds_of_other_programs(cpus: list[int]) -> float:
    """Return the time that these CPUs have spent on other processes."""
    by_cpu = (times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in cpus)
    return float(sum(times.user + times.nice + times.system for times in by_cpu)) - time.process_time()


@contextmanager
def short_spin() -> Iterator[None]:
    """Keep more OpenMP threads than there are CPUs. A team sleeps until the thread that started it ends."""
    started, finished = Event(), Event()

    def keep_team() -> None:
        process = ctypes.CDLL(None)
        process.GOMP_parallel(process.sched_yield, None, psutil.cpu_count() + 1, 0)  # Each member only yields once.
        started.set()
        finished.wait()

    keeper = Thread(target=keep_team, name="idle team", daemon=True)
    keeper.start()
    started.wait()
    try:
        yield
    finally:
        finished.set()
        keeper.join()
