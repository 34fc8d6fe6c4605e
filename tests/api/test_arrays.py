"""Encrypted arrays give what NumPy does, eagerly and compiled, or raise."""

import io
import math
import multiprocessing
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes

import fheaccel as fa
from fheaccel.support import errors

SMALL = {"log_n": 10, "insecure": True}
RANDOM = np.random.default_rng(0)
W = RANDOM.integers(-3, 4, (5, 3))


class Party:
    def __init__(self, params, device="cpu", slots=None):
        self.secret, self.slots = fa.SecretKey(params), slots
        self.context = fa.Context(self.secret.evaluation_keys(rotations="any"), device)

    def __call__(self, values):
        return self.secret.encrypt(values, self.slots).to(self.context)

    def check(self, x, expected, error=1e-5):
        found = self.secret.decrypt(x, signed=True)
        assert x.shape == np.shape(found) == np.shape(expected)
        np.testing.assert_allclose(found, expected, rtol=0, atol=error)


@pytest.fixture(scope="module")
def reals(device):
    return Party(fa.Params.ckks(16, max_value=2**16, **SMALL), device)


@pytest.fixture(scope="module", params=["ckks", "bgv", "bfv", "spanning"])
def party(request, device):
    if request.param in ("bgv", "bfv"):
        return Party(getattr(fa.Params, request.param)(8, **SMALL), device)
    params = fa.Params.ckks(8, max_value=2**16, **SMALL)
    return Party(params, device, 8 if request.param == "spanning" else None)


EXACT = [
    "x[2]",
    "x[:, 1:3].T",
    "x[::-1, [0, 0, 4]] + x[:, :3]",
    "x[1, -2] * x",
    "x.reshape(-1)[x.size // 2 :].sum()",
    "x.reshape(5, 4).sum(1) - x.sum(0)",
    "x.sum(1, keepdims=True) * x[0]",
    "x @ W",
    "W.T @ x.T",
    "x[0] @ W[:, 0]",
    "x @ x.T",
    "x[0].dot(x[1])",
    "np.stack([x, 2 * x]) @ W",
    "np.concatenate([x[0], [7, 8], x[:, 0]])",
    "np.polyval([2, 0, -1, 3], x)",
    "np.cumsum(x, 1) + np.outer(x[:, 0], W[:, 0])",
    "np.where(W[:, 0] > 0, x, 100) - np.triu(x)",
    "np.prod(x[:3], 0) + np.convolve(x[0], [1, -1, 2], 'same')",
]


@pytest.mark.parametrize("text", EXACT)
def test_exact_operations_in_every_scheme(party, text):
    values = RANDOM.integers(-3, 4, (4, 5))
    party.check(eval(text, globals(), {"x": party(values)}), eval(text, globals(), {"x": values}))


@pytest.mark.parametrize(
    "text",
    [
        "np.average(x, np.int64(0), [1, 2, 5])",
        "np.average(x, (0,), [1, 2, 5])",
        "np.average(x, (1, 0), W[:3] + 4)",
        "np.average(x[None], (2, 1), W[:3] + 4)",
        "np.correlate(W[:, 0], x[0] * 1j + 1)",
        "np.correlate(x[0] * 1j + 1, [1j, 2])",
        "np.tensordot(x, W[:3], np.int64(1))",
        "np.inner(x, 2.0)",
        "np.polyval(np.poly1d([1, 0, 2]), x)",
    ],
)
def test_numpys_other_ways_of_calling(reals, text):
    values = RANDOM.normal(size=(3, 3))
    reals.check(eval(text, globals(), {"x": reals(values)}), eval(text, globals(), {"x": values}))


def test_a_compiled_choice_takes_only_a_comparison():
    x = RANDOM.uniform(0.3, 1, (64, 3)) * RANDOM.choice([-1, 1], (64, 3))

    def choice(x):
        return np.where((x > 0)[::-1], x, 2)

    program = fa.compile(choice, x)
    np.testing.assert_allclose(program.simulate(x[0]), choice(x[0]), atol=program.max_error)
    with pytest.raises(fa.FheError, match="must be a comparison"):
        fa.compile(lambda x: np.where(2 * (x > 0), x, 2), x)
    with pytest.raises(fa.FheError, match="sort has no encrypted form"):
        fa.compile(np.sort, x)


def test_statistics_of_a_table_that_spans_ciphertexts(reals):
    table = RANDOM.normal(50, 10, (300, 6))
    x = reals(table)
    assert len(x.parts()) > 1 and (x.mean(0).level, x.var(0).level) == (15, 13)
    for axis in None, 0, 1, (0, -1):
        reals.check(x.mean(axis), table.mean(axis))
        reals.check(np.var(x, axis, ddof=1), table.var(axis, ddof=1), 1e-4)
    centred = x - x.mean(0)
    reals.check(centred.T @ centred / 299, np.cov(table.T), 1e-3)


def test_a_large_matrix_goes_by_a_product_and_a_sum(reals, monkeypatch):
    monkeypatch.setattr("fheaccel.frontend.lower.arrays._MOST_DIAGONALS", 8)
    matrix, values = RANDOM.normal(size=(40, 30)), RANDOM.normal(size=30)
    reals.check(product := matrix @ reals(values), matrix @ values)
    assert product.level == 14


def test_what_users_of_other_libraries_met(device):
    party = Party(fa.Params.ckks(1, max_value=128, **SMALL), device)
    party.check(party([-1, 0, 9, 6, 90]) @ party([-1, 3, 2, 3, 0]) + 1, 38)
    fa.save(party([1, 2, 3]), file := io.BytesIO())
    file.seek(0)
    party.check(fa.load(file) + party([2, 3, 4]), [3, 5, 7])
    rows = pickle.loads(pickle.dumps([*party(W)]))
    party.check(rows[3], W[3])
    party.check(fa.loads(fa.dumps(party(W).T)), W.T)
    integers = Party(fa.Params.bgv(1, **SMALL), device)
    assert integers.secret.decrypt(-1 * integers([1])) == [65536]
    integers.check(-1 * integers([1]), [-1])


def doubled(keys, x):
    return (x.to(fa.Context(keys, "cpu")) * 2).cpu()


def test_ciphertexts_and_keys_go_to_other_processes():
    secret = fa.SecretKey(fa.Params.ckks(1, **SMALL))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply(doubled, (secret.evaluation_keys(), secret.encrypt(W)))
    np.testing.assert_allclose(secret.decrypt(result), 2 * W, atol=1e-6)


def test_a_sum_shows_no_partial_sums(reals):
    total = reals(RANDOM.uniform(1, 2, (7, 9))).sum(0)[2:4]
    assert np.count_nonzero(np.abs(reals.secret.decrypt_slots(total.cpu().value)) > 1e-5) == 2


def test_vectors_keep_their_padding_and_arrays_broadcast(reals):
    x = reals([1, 2, 3])
    reals.check(x + reals([1, 1]), [2, 3, 3])
    reals.check(x - x.mean(keepdims=True), [-1, 0, 1])
    reals.check(x * reals(0.5), [0.5, 1, 1.5])
    reals.check(x.sum().rotate(0) + x[::-1].rotate(-1), [6, 3, 2, 1])
    reals.check(x.rotate(1).sum(), 5)
    reals.check(x.rotate(-77)[77:], [1, 2, 3])


@pytest.mark.parametrize(
    "function, interval, error",
    [(np.tanh, (-4, 4), 2e-4), (math.log, (0.5, 20), 2e-4), (np.abs, (-1, 3), 2e-3)],
)
def test_any_function_on_its_interval_and_an_error_outside_it(reals, function, interval, error):
    values = np.linspace(*interval, 12).reshape(3, 4)
    reals.check(reals(values).apply(function, interval), np.vectorize(function)(values), error)
    for stray in np.array(interval) + np.ptp(interval) * np.array([-0.02, 0.02]):
        result = fa.loads(
            fa.dumps((reals([values[1, 1], stray]).apply(function, interval) * 0.5)[0])
        )
        with pytest.raises(fa.RangeError, match="outside the interval"):
            reals.secret.decrypt(result)


def test_a_smooth_function_needs_no_interval(device):
    party = Party(fa.Params.ckks(8, max_value=4, **SMALL), device)
    party.check(np.tanh(party([0.5, -4])), np.tanh([0.5, -4]), 2e-4)


def test_other_operations_take_arrays(device):
    party = Party(fa.Params.ckks(4, bootstrap=True, **SMALL), device, 8)
    x, bit = party(W / 4), party.secret.encrypt_gsw(0)
    party.check((x * x * x).bootstrap().sum(0), ((W / 4) ** 3).sum(0), 1e-4)
    party.check(bit.select(x, x[0]) + bit * x, np.tile(W[0] / 4, (5, 1)))
    party.check((x * 1j).conjugate().var(0), W.var(0) / 16)


@pytest.mark.parametrize(
    "text, message",
    [
        ("x + x.T", r"shapes \(5, 3\) and \(3, 5\) do not broadcast"),
        ("x[0] + x[:, 0]", r"shapes \(3,\) and \(5,\)"),
        ("x @ W", "no matrix product"),
        ("x[5]", "out of bounds"),
        ("x[3:3]", r"shape \(0, 3\)"),
        ("x.sum(2)", "axis 2 is out of bounds"),
        ("x.reshape(4, 4)", "cannot reshape"),
        ("x.rotate(1)", "only a vector"),
        ("np.sort(x)", "np.sort has no encrypted form"),
        ("np.exp(x)", "x.apply"),
        ("1 / x", "x.apply"),
        ("x.apply(np.log, (-1, 1))", "not finite"),
        ("x.apply(np.exp, (0, 20))", "too large for max_value"),
        ("x.apply(np.exp, (1, 0))", "low below high"),
        ("(x**2**12).apply(np.tanh, (-4, 4))", "takes \\d levels, and the array has 4 left"),
        ("np.where(x, 1, 0)", "must be a comparison"),
        ("np.average(x, weights=[1, 2, 3])", "name the axes"),
        ("np.average(x, 0, [1, 2, 3])", "differ along those axes"),
        ("np.diff(x, -1)", "order is -1"),
        ("x[0] == [1, 2, 3]", "cannot be compared"),
        ("x[x]", "cannot be an index"),
    ],
)
def test_bad_input_is_named(reals, text, message):
    with pytest.raises(fa.FheError, match=message):
        eval(text, globals(), {"x": reals(W)})


def test_a_missing_key_names_the_small_set():
    secret = fa.SecretKey(fa.Params.bgv(2, **SMALL))
    x = secret.encrypt(W).to(fa.Context(secret.evaluation_keys()))
    with pytest.raises(errors.MissingKeyError, match='rotations="any"'):
        x.sum()
    with pytest.raises(errors.InputError, match="no fractions"):
        x.mean()
    assert len(secret.evaluation_keys("any").keys) <= 2 + 10


@st.composite
def programs(draw):
    """Steps that each take the values so far, as NumPy arrays or as encrypted ones."""
    random = np.random.default_rng(draw(st.integers(0, 1 << 16)))
    inputs = [random.integers(-2, 3, draw(shapes.array_shapes(max_dims=3, max_side=5)))]
    values, steps = [inputs[0]], []
    for _ in range(draw(st.integers(1, 4))):
        y = values[-1]
        axis = draw(shapes.valid_tuple_axes(y.ndim))
        index = draw(shapes.basic_indices(y.shape, allow_newaxis=True))
        order = draw(st.permutations(range(y.ndim)))
        partner = draw(shapes.broadcastable_shapes(y.shape, min_dims=1, max_dims=3, max_side=5))
        clear = random.integers(-2, 3, partner)
        matrix = random.integers(-2, 3, (*y.shape[-1:], draw(st.integers(1, 5))))
        inputs.append(random.integers(-2, 3, partner))
        options = [
            lambda y, z, axis=axis: y.sum(axis),
            lambda y, z, axis=axis: y - y.sum(axis, keepdims=True),
            lambda y, z, order=order: y.transpose(order),
            lambda y, z: y.reshape(-1, *y.shape[:1]),
            lambda y, z, clear=clear: clear * y + clear,
            lambda y, z: y * z,
            lambda y, z: z[None] - y,
        ]
        if y[index].size:
            options.append(lambda y, z, index=index: y[index])
        if y.ndim:
            options += [lambda y, z, w=matrix: y @ w, lambda y, z: y @ y[..., None]][
                : 1 + (y.ndim < 2)
            ]
            options.append(lambda y, z: y + np.flip(y, -1))
        steps.append(draw(st.sampled_from(options)))
        values.append(np.asarray(steps[-1](y, inputs[-1])))

    def function(y, *others):
        for step, z in zip(steps, others, strict=True):
            y = step(y, z)
        return y

    return function, inputs, values[-1]


def seeded(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


@seeded(25)
@given(programs())
def test_random_programs(party, case):
    function, inputs, expected = case
    party.check(function(*map(party, inputs)), expected, 1e-4)


@seeded(20)
@given(programs(), st.booleans())
def test_random_programs_compile(case, is_exact):
    function, inputs, expected = case
    params = fa.Params.bfv(8, **SMALL) if is_exact else None
    examples = tuple(np.stack([x, *RANDOM.integers(-2, 3, (15, *x.shape))]) for x in inputs)
    program = fa.compile(function, examples, params=params)
    found = program.simulate(*inputs)
    expected = expected % 65537 if is_exact else expected
    assert found.shape == expected.shape and np.abs(found - expected).max() <= program.max_error


def rotated(x):
    return np.r_[x[1:], 0] if isinstance(x, np.ndarray) else x.rotate(1)


FUNCTIONS = {
    "roots": lambda x: np.sqrt(np.maximum(x, 0)).sum() / (1 + np.exp(x[0])),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(),
    "network": lambda x: np.tanh(x[:5] @ W + 0.5) @ W.T,
    "statistics": lambda x: np.stack([x.std(), np.linalg.norm(x), x.reshape(2, 4).max()]),
    "matrices": lambda x: np.clip(x.reshape(2, 4) @ x.reshape(4, 2), -1, 1),
    "with a rotation": lambda x: np.sin(x + rotated(x)).mean(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_numpy_functions_compile(name):
    function, rows = FUNCTIONS[name], np.random.default_rng(0).normal(size=(264, 8))
    program = fa.compile(function, rows[8:])
    expected = np.array([*map(function, rows[:8])])
    assert np.abs(program.simulate(rows[:8]) - expected).max() <= program.max_error


def test_a_numpy_function_runs_encrypted_without_pytorch():
    script = """if True:
        import sys, numpy as np, fheaccel as fa
        def function(x):
            return np.tanh(x @ np.arange(6).reshape(3, 2) / 9).mean(0)
        tables = np.random.default_rng(0).normal(size=(64, 4, 3))
        program = fa.compile(function, tables)
        client = fa.Client(program.spec)
        results = fa.Server(program, client.evaluation_keys(), "cpu")(client.encrypt(tables[0]))
        assert np.abs(client.decrypt(results) - function(tables[0])).max() <= program.max_error
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)
