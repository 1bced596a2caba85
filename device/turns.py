"""Let threads take turns with the device.

On an Apple GPU, two threads at once abort the process (pytorch/pytorch#197805). Under CUDA, one would spoil a graph
that the other is recording. On a CPU, they would only slow each other down.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Lock, local

QUIET_SECONDS = 0.3
MAX_WAIT_SECONDS = 5

_device = Lock()
_next_in_line = Lock()  # Without it, a thread that asks again at once could keep the device for ever.
_this_thread = local()
_last_needed = 0.0


@contextmanager
def device_turn() -> Iterator[None]:
    """Have the device to this thread alone. Turns may be nested."""
    global _last_needed
    if getattr(_this_thread, "has_turn", False):
        yield
        return
    with _next_in_line:
        _device.acquire()
    _this_thread.has_turn = True
    try:
        yield
    finally:
        if not getattr(_this_thread, "gives_way", False):
            _last_needed = time.monotonic()
        _this_thread.has_turn = False
        _device.release()


def give_way(stop: Event) -> bool:
    """Wait a while for a pause in the turns of the threads that never call this. Return whether `stop` is set."""
    _this_thread.gives_way = True
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while (_device.locked() or time.monotonic() < _last_needed + QUIET_SECONDS) and time.monotonic() < deadline:
        if stop.wait(QUIET_SECONDS):
            break
    return stop.is_set()
