import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def device():
    """Where encrypted tests compute."""
    return os.environ.get("FHEACCEL_TEST_DEVICE", "cpu")


@pytest.fixture(scope="session")
def data():
    """The folder of public weights and data sets."""
    if "FHEACCEL_DATA" not in os.environ:
        pytest.skip("set FHEACCEL_DATA to the folder of public weights and data sets")
    return Path(os.environ["FHEACCEL_DATA"])
