import pytest

from kindling.device.proof import ledger
from kindling.device.proof.trial import Trial

PASSED = {}


@pytest.fixture(autouse=True)
def with_proofs(proving, request, monkeypatch):
    """Which path a device takes depends on its trials. Tests that plant no fault share those that passed."""
    if request.node.get_closest_marker("plants"):
        return
    run = Trial.run

    def run_once(trial):
        key = (ledger._fingerprint(trial.case.device), trial.path.name, trial.path.max_slowdown, trial.case)
        proof = PASSED.get(key) or run(trial)
        if proof.outcome == "passed":
            PASSED[key] = proof
        return proof

    monkeypatch.setattr(Trial, "run", run_once)
