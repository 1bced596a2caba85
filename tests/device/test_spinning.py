import os
import re
import subprocess
import sys

import pytest

from kindling.device.threads import SHORT_SPIN, default_environment


def spin_count(program, **variables):
    """Return the count that torch's own OpenMP library reports as it is loaded."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GOMP_", "OMP_WAIT"))}
    environment |= variables | {"OMP_DISPLAY_ENV": "VERBOSE"}
    said = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    return re.search(r"GOMP_SPINCOUNT = '(\d+)'", said.stderr)[1]


@pytest.mark.skipif(sys.platform != "linux", reason="only there does torch use GNU OpenMP")
def test_a_command_spins_briefly_unless_the_user_chose_otherwise():
    command = "import kindling.app.cli, torch"
    assert spin_count(command) == SHORT_SPIN
    assert spin_count(command, OMP_WAIT_POLICY="PASSIVE") == "0"


def test_llama_cpp_inherits_only_the_users_own_spin(monkeypatch):
    monkeypatch.setenv("GOMP_SPINCOUNT", SHORT_SPIN)
    assert "GOMP_SPINCOUNT" not in default_environment()
    monkeypatch.setenv("GOMP_SPINCOUNT", "7")
    assert default_environment()["GOMP_SPINCOUNT"] == "7"
