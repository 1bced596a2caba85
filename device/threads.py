"""Keep torch's CPU threads fast while another program takes one of their cores.

After each parallel operation, an OpenMP thread spins while it waits for the others. By default GNU OpenMP spins for
milliseconds, and so keeps its core from the very thread that it is waiting for.
"""

import os

SPIN_VARIABLE = "GOMP_SPINCOUNT"
SHORT_SPIN = "1000"  # Some tens of microseconds, which bridges the gap between two operations.


def spin_briefly() -> None:
    """Shorten the spin, unless the user has chosen how threads wait. It has an effect only before torch is imported."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault(SPIN_VARIABLE, SHORT_SPIN)


def default_environment() -> dict[str, str]:
    """Return the environment without the short spin, for a program that tunes its own threads."""
    return {name: value for name, value in os.environ.items() if (name, value) != (SPIN_VARIABLE, SHORT_SPIN)}
