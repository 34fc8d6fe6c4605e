import os

import pytest


@pytest.fixture(scope="session")
def device():
    """Where encrypted tests compute."""
    return os.environ.get("FHEACCEL_TEST_DEVICE", "cpu")
