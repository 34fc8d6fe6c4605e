"""The passes that prepare a program for few key reads and little communication."""

import numpy as np
import pytest

import fheaccel as fa
from fheaccel.graph import ops

PARAMS = fa.Params.ckks(4, log_n=10, insecure=True)


def steps(function, arguments):
    """What runs, once it has given NumPy's result."""
    values = tuple(np.random.default_rng(0).uniform(-0.5, 0.5, (arguments, 512)))
    program = fa.compile(function, values, params=PARAMS)
    client = fa.Client(program.spec, insecure=True)
    result = fa.Server(program, client.evaluation_keys(), "cpu")(client.encrypt(*values))
    expected = function(*(x.view(Clear) for x in values))
    np.testing.assert_allclose(client.decrypt(result), expected, atol=1e-6)
    np.testing.assert_allclose(program.simulate(*values), expected, atol=1e-6)
    return [step.node for step in program.placement.steps]


class Clear(np.ndarray):
    def rotate(self, count):
        return np.roll(self, -count)


def key_order(nodes):
    operations = (node.operation for node in nodes)
    keyed = (op for op in operations if isinstance(op, ops.Rotate | ops.Multiply))
    return [getattr(op, "steps", "multiply") for op in keyed]


def test_independent_operations_that_share_a_key_run_together():
    """F1's example: four inner products, written one after another."""

    def product(vector, *rows):
        results = []
        for row in rows:
            x = row * vector
            for count in 1, 2, 4:
                x = x + x.rotate(count)
            results.append(x)
        return results

    assert key_order(steps(product, 5)) == [key for key in ("multiply", 1, 2, 4) for _ in range(4)]


def test_the_rotations_of_one_ciphertext_stand_together():
    def stencil(x, y):
        return x.rotate(1) * y + x.rotate(2) * x + y.rotate(5) * x + x.rotate(3) * y

    assert key_order(steps(stencil, 2)) == [1, 2, 3, 5, *["multiply"] * 4]


def test_dependent_operations_keep_their_order():
    order = key_order(steps(lambda x: (x.rotate(1) * x).rotate(1).rotate(2) ** 2, 1))
    assert order == [1, "multiply", 1, 2, "multiply"]


@pytest.mark.parametrize(
    "function, fused, lone",
    [
        (lambda x, y: x.rotate(1) + 0.25 + (y + y.rotate(2)) + np.ones(512), [(1, 2)], []),
        (lambda x, y: x.rotate(1) + x.rotate(2) + (x * y).rotate(1), [(1, 2, 1)], []),
        (lambda x, y: x.rotate(512) + x.rotate(3) + y.rotate(0), [], [512, 3, 0]),
        (lambda x, y: ((z := x.rotate(1)) + y.rotate(2) + y.rotate(3), z), [(2, 3)], [1]),
        (lambda x, y: (z := x.rotate(1) + y.rotate(2)) + z + y.rotate(3), [(1, 2)], [3]),
        (lambda x, y: x.rotate(1) - y.rotate(2) + 3 * x.rotate(4), [(1, 2, 4)], []),
        (lambda x, y: [x.rotate(i) + x.rotate(-i) for i in (1, 2)], [], [1, -1, 2, -2]),
    ],
    ids=["constants", "levels", "identities", "a result", "a shared sum", "signs", "one operand"],
)
def test_sums_of_rotations_are_found(function, fused, lone):
    operations = [node.operation for node in steps(function, 2)]
    assert [op.steps for op in operations if isinstance(op, ops.SumRotations)] == fused
    assert sorted(op.steps for op in operations if isinstance(op, ops.Rotate)) == sorted(lone)


@pytest.mark.parametrize(
    "term",
    [
        lambda x, i: x.rotate(1 + i % 2) * 0.01,
        lambda x, i: (x * 0.01).rotate(1 + i % 2),
        lambda x, i: x.rotate(i) if i in (1, 2) else x * 0.01,
    ],
    ids=["rotations of one", "a sum of rotations", "mostly other terms"],
)
def test_a_long_sum_does_not_keep_all_its_terms(term):
    def peak(count):
        params = fa.Params.ckks(20)
        return fa.compile(
            lambda x: sum(term(x, i) for i in range(count)) ** 8,
            [0.01],
            params=params,
            max_error=1e-6,
        ).peak_bytes

    assert peak(2000) < 1.1 * peak(500)


def test_a_step_that_waits_for_another_stream_comes_after_those_that_need_not():
    def function(x):
        results = []

        def stream(i):
            borrowed = results[0] * 3 if i else x
            results.append(x.rotate(i + 1) + borrowed)

        fa.streams(stream, 2)
        return results

    names = [(type(node.operation).__name__, *node.stream) for node in steps(function, 1)[1:]]
    first, second = (0, 2), (1, 2)
    assert names[:3] == [("Rotate", first), ("Add", first), ("Rotate", second)]
    assert names[3:] == [("Scale", second), ("Add", second)]


@pytest.mark.parametrize("arguments", [(abs, 0), (abs, 1.5), (3, abs)])
def test_streams_take_a_function_and_a_count(arguments):
    with pytest.raises(fa.FheError, match="streams"):
        fa.streams(*arguments)


def test_a_program_is_known_by_its_contents():
    def identity(weight, **options):
        return fa.compile(lambda x: x * weight, [1.0], params=PARAMS, **options).program_id

    assert identity(0.5, ranks=4) == identity(0.5, ranks=4) != identity(0.25, ranks=4)
    assert identity(0.5) == identity(0.5) != identity(0.25)
