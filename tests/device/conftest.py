import pytest


@pytest.fixture(autouse=True)
def with_proofs(proving):
    """Which path a device takes depends on its trials."""
