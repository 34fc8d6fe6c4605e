"""What a chip file's [paper] table selects is real code, and decrypts."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pytest

import fheaccel as fa
from fheaccel.api.values import no_progress
from fheaccel.circuits.linear import bsgs
from fheaccel.devices import backends
from fheaccel.devices.algorithms import Algorithms
from fheaccel.devices.dataflows import Policy
from fheaccel.graph import operations, ops
from fheaccel.graph.matrix import RowMatrix
from fheaccel.params.bootstrap_levels import BootstrapSizes
from fheaccel.schemes.evaluation.encrypted import EncryptedEvaluator
from fheaccel.schemes.evaluation.recorder import Recorder
from fheaccel.schemes.evaluation.switching import Switcher

CHOICES = [
    Algorithms("none"),
    Algorithms("single"),
    Algorithms("double"),
    Algorithms("double", minimum_keys=True),
    Algorithms("none", minimum_keys=True, limb_extension=True),
]


def run(params, algorithms, operation, values, level):
    """With just the keys that it asks for."""
    secret, policy = fa.SecretKey(params), Policy(algorithms=algorithms)
    x, recorder = secret.encrypt(values, len(values)).value, Recorder(params, policy)
    operations.run(recorder, operation, [replace(x, data=None)], level)
    keys = secret.switch_keys(recorder.ledger.all_keys, no_progress)
    ev = EncryptedEvaluator(params, Switcher(backends.host_ring(params.chain), keys), policy)
    return secret.decrypt_slots(operations.run(ev, operation, [x], level)), len(keys)


def test_a_matrix_product_by_each_algorithm():
    params, random = fa.Params.ckks(4, log_n=10, insecure=True), np.random.default_rng(0)
    weight, x = random.uniform(-1, 1, (64, 64)), random.uniform(-1, 1, 64)
    product, counts = ops.Linear(RowMatrix(weight, 64, 64)), []
    for algorithms in CHOICES:
        found, count = run(params, algorithms, product, x, 3)
        assert np.abs(found - weight @ x).max() < 1e-6
        counts.append(count)
    assert counts[0] >= len(bsgs.schedule(product.matrix).babies) > 4 >= counts[-1]


@dataclass(frozen=True, repr=False)
class RaisingFirst(fa.Params):
    @property
    def bootstrap_sizes(self) -> BootstrapSizes:
        return replace(super().bootstrap_sizes, raises_first=True)


@pytest.mark.parametrize("slots", [4, 512])
@pytest.mark.parametrize("algorithms", [CHOICES[1], CHOICES[-1]])
def test_a_bootstrap_that_raises_first(slots, algorithms):
    roomy = fa.Params.ckks(8, log_n=10, bootstrap=True, max_value=1, insecure=True)
    params = RaisingFirst(**{x.name: getattr(roomy, x.name) for x in fields(roomy)})
    x = np.array([1, 1j]) @ np.random.default_rng(0).uniform(-0.7, 0.7, (2, slots))
    found, _ = run(params, algorithms, ops.Bootstrap(1.0, True), x, 1)
    assert np.abs(found - x).max() < 2**-12
