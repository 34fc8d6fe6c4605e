import numpy as np
import pytest

import fheaccel as fa
from tests.helpers.service import Service

WEIGHTS = np.random.default_rng(0).normal(size=(8, 3))
X = np.random.default_rng(1).uniform(-1, 1, (64, 8))
PARAMS = fa.Params.ckks(3, log_n=12, insecure=True)


def function(x):
    return (x * x) @ WEIGHTS


@pytest.fixture(scope="session")
def program():
    return fa.compile(function, X, params=PARAMS)


@pytest.fixture
def path(program, tmp_path):
    fa.save(program, tmp_path / "model.program")
    return tmp_path / "model.program"


@pytest.fixture(scope="module")
def service(program, tmp_path_factory):
    fa.save(program, path := tmp_path_factory.mktemp("service") / "model.program")
    with Service(path, "--stall", 1, "--queue", 16) as running:
        running.store = path.with_suffix(".clients")
        yield running


@pytest.fixture
def client(program):
    return fa.Client(program.spec, insecure=True)


def assert_answers(remote, x=X[0]):
    client = remote.client
    np.testing.assert_allclose(client.decrypt(remote(client.encrypt(x))), function(x), atol=1e-3)
