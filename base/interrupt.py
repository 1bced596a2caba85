"""Turn Ctrl-C, SIGTERM and a closed terminal into a request to stop, which a run answers when it can be saved."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int, message: str = "") -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


class StopSignals:
    """A signal handler that only notes the first signal in `received`. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.received = 0

    def __call__(self, number: int, _frame: object) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number


@contextmanager
def deferring_signals() -> Iterator[StopSignals]:
    signals = StopSignals()
    with _handling([signal.SIGINT, *TERMINATION_SIGNALS], signals):
        yield signals


@contextmanager
def raising_on_termination() -> Iterator[None]:
    """Make SIGTERM and a hang-up raise `Interrupted`, so that child processes and temporary files are cleaned up."""

    def interrupt(number: int, _frame: object) -> None:
        raise Interrupted(number)

    with _handling(TERMINATION_SIGNALS, interrupt):
        yield


def request_stop() -> bool:
    """Ask the run that is training to save and stop, as SIGTERM does. Return False if none is."""
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(handler, StopSignals):
        handler(signal.SIGTERM, None)
    return isinstance(handler, StopSignals)


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Python takes signals only in this thread.
            for number in numbers:
                is_nohup = number not in (signal.SIGINT, signal.SIGTERM) and signal.getsignal(number) == signal.SIG_IGN
                if not is_nohup:
                    stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
