"""Threads spin briefly only while another program takes one of their cores."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kindling.device import threads

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="this needs GNU OpenMP and two cores"
)

# The program says itself whether a core is lacking. For each answer, it reports the CPU time of threads with no work.
SPINNING = """
import json, time, torch
from kindling.device import threads
from kindling.device.runtime import Runtime

def cpu_seconds(busy):
    threads.lacks_a_core = lambda _: time.sleep(0.01) or busy
    Runtime.choose("cpu")
    time.sleep(0.5)
    started = time.process_time() - time.thread_time()
    for _ in range(40):
        numbers.neg_()
        time.sleep(0.01)
    return time.process_time() - time.thread_time() - started

torch.set_num_threads(2)
numbers = torch.zeros(1 << 16)
print(json.dumps([cpu_seconds(busy) for busy in (False, True, False)]))
"""


def spinning_seconds(**variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GOMP_", "OMP_"))}
    command = [sys.executable, "-c", SPINNING]
    return json.loads(subprocess.check_output(command, env=environment | variables))


def test_threads_stop_spinning_while_a_core_is_lacking_and_then_spin_again():
    idle, busy, idle_again = spinning_seconds()
    assert busy < min(idle, idle_again) / 2


def test_the_users_own_spin_is_kept():
    idle, busy, _ = spinning_seconds(GOMP_SPINCOUNT="infinite")
    assert busy > idle / 5


@pytest.mark.parametrize(
    ("loads", "own_load", "allowed", "lacking"),
    [
        ([1, 1], 2, [0, 1], False),
        ([1, 1], 1.8, [0, 1], False),
        ([1, 1], 1.3, [0, 1], True),
        ([1, 1, 1, 0], 2, [0, 1, 2, 3], False),  # There is a core to spare.
        ([1, 1, 1, 1], 2, [0, 1], False),  # The other programs run on other cores.
    ],
)
def test_only_other_programs_on_our_cores_count_as_load(loads, own_load, allowed, lacking, monkeypatch):
    clock = SimpleNamespace(now=100.0)
    clock.monotonic = lambda: clock.now
    clock.process_time = lambda: own_load * clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    system = SimpleNamespace(
        cpu_times=lambda **_: [SimpleNamespace(user=load * clock.now, nice=0, system=0) for load in loads],
        Process=lambda: SimpleNamespace(cpu_affinity=lambda: allowed),
    )
    monkeypatch.setattr(threads, "time", clock)
    monkeypatch.setattr(threads, "psutil", system)
    assert threads.lacks_a_core(2) == lacking
