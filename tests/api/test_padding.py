"""The slots beyond a vector's length never change an answer, on ciphertexts or compiled."""

import numpy as np
import pytest

import fheaccel as fa
from fheaccel.support.errors import InputError

SMALL = {"log_n": 10, "insecure": True}


@pytest.fixture(params=["eager", "compiled"])
def run(request, device):
    def run(function, *inputs, scheme="ckks"):
        params = getattr(fa.Params, scheme)(3, **SMALL)
        if request.param == "compiled":
            program = fa.compile(function, inputs, params=params)
            client = fa.Client(program.spec, insecure=True)
            server = fa.Server(program, client.evaluation_keys(), device)
            return client.decrypt(server(client.encrypt(*inputs)))
        secret = fa.SecretKey(params)
        context = fa.Context(secret.evaluation_keys([1, 2, 4, -1, -2, -3, -6, -9, -12]), device)
        return secret.decrypt(function(*(secret.encrypt(x).to(context) for x in inputs)))

    return run


def test_a_variance_by_rotations(run):
    def variance(x):
        total = (x - 4.4) ** 2
        for steps in 4, 2, 1:
            total += total.rotate(steps)
        return total / 5

    assert run(variance, [2, 4, 4, 5, 7])[0] == pytest.approx(2.64)


@pytest.mark.parametrize("scheme", ["ckks", "bgv", "bfv"])
@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda x: x * np.array([2]), [2, 4, 6]),
        (lambda x: np.array([10]) - x, [9, 8, 7]),
        (lambda x: (x + 1).rotate(1), [3, 4, 0]),
        (lambda x: (5 - x).rotate(-1), [0, 4, 3, 2]),
        (lambda x: x.rotate(-1) + 1, [1, 2, 3, 4]),
        (lambda x: x * x.rotate(-1), [0, 2, 6, 0]),
        (lambda x: (x.rotate(1) * 2).rotate(-1), [2, 4, 6, 0]),
    ],
)
def test_one_value_stands_for_each_of_the_vectors(run, scheme, function, expected):
    assert run(function, [1, 2, 3], scheme=scheme) == pytest.approx(expected, abs=1e-6)


def test_rotations_to_the_right_pack(run):
    def packed(*triples):
        return sum(x.rotate(-3 * i) for i, x in enumerate(triples))

    assert run(packed, *np.arange(15).reshape(5, 3)) == pytest.approx(np.arange(15), abs=1e-6)


def test_ciphertexts_of_unequal_length_add_with_zeros(run):
    assert run(lambda x, y: x + y, [1, 2, 3], [1]) == pytest.approx([2, 2, 3])


def test_other_lengths_are_refused(run):
    for function in (lambda x: x * [1, 2], lambda x: np.ones(4) + x, lambda x: x / [1, 2]):
        with pytest.raises(InputError, match=r"shapes .*\(3,\).* do not broadcast"):
            run(function, [1, 2, 3])


def test_one_encrypted_value_multiplies_all_of_a_vector(run):
    for inputs in ([0.5], [1, 2, 3]), ([1, 2, 3], [0.5]):
        assert run(lambda x, y: x * y, *inputs) == pytest.approx([0.5, 1, 1.5], abs=1e-6)


def test_a_rotation_lengthens_a_vector_only_up_to_its_slots():
    secret = fa.SecretKey(fa.Params.ckks(0, **SMALL))
    x = secret.encrypt([1, 2, 3], slots=4).to(fa.Context(secret.evaluation_keys([-2])))
    assert secret.decrypt(x.rotate(-2)) == pytest.approx([3, 0, 1, 2], abs=1e-6)


@pytest.mark.parametrize("params", [None, fa.Params.ckks(2, **SMALL), fa.Params.bgv(2, **SMALL)])
def test_a_client_cannot_read_a_functions_unused_slots(params):
    program = fa.compile(lambda x: (x * [7, 8, 9]).rotate(1), [1, 2, 3], params=params)
    client = fa.Client(program.spec, insecure=True)
    results = fa.Server(program, client.evaluation_keys())(client.encrypt([1, 2, 3]))
    slots = client.key.decrypt_slots(results.samples[0][0][0])
    assert slots.real == pytest.approx([16, 27, 0, 0], abs=1e-5)


def test_only_slots_that_may_hold_something_cost_a_level(caplog):
    assert fa.compile(lambda x: (x + 1).rotate(-1) * x, [1, 2, 3]).params.depth == 1
    assert not caplog.text
    fa.compile(lambda x: (x * x).rotate(1), [1, 2, 3], params=fa.Params.ckks(1, **SMALL))
    assert "no level left to clear them" in caplog.text
