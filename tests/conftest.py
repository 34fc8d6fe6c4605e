import os

import pytest

import fheaccel as fa
from tests.helpers import ROOT
from tests.helpers.gpu import STATUS

# Between them these reach every layer, without starting ranks, servers or the virtual GPU.
QUICK = (
    *("params", "schemes", "circuits", "passes", "pipelines", "kernels/test_kernels.py"),
    *("api/test_arrays.py", "api/test_compile.py", "frontend/test_layers.py"),
    *("formats/test_stored_files.py", "test_architecture.py", "test_public.py"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_long = item.get_closest_marker("slow") or item.get_closest_marker("gpu")
        if not is_long and any(item.path.is_relative_to(ROOT / "tests" / each) for each in QUICK):
            item.add_marker(pytest.mark.quick)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not STATUS.built:
        pytest.skip(STATUS.problem)


@pytest.fixture(scope="session")
def device():
    """Where encrypted tests compute."""
    return os.environ.get("FHEACCEL_TEST_DEVICE", "cpu")


@pytest.fixture
def same_bits(tmp_path):
    def same_bits(first, second):
        fa.save(first, tmp_path / "first")
        fa.save(second, tmp_path / "second")
        return (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()

    return same_bits
