"""The public interface to CKKS, against NumPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fheaccel as fa
from fheaccel import _native as native
from fheaccel.devices import backends
from fheaccel.support import errors

ROTATIONS = [-3, -2, 1, 4]


def setup(device, depth, rotations=(), **options):
    secret = fa.SecretKey(fa.Params.ckks(depth, **{"log_n": 11, "insecure": True, **options}))
    return secret, fa.Context(secret.evaluation_keys(rotations), device)


@pytest.fixture(scope="module")
def party(device):
    return setup(device, 6, ROTATIONS)


@pytest.fixture
def secret(party):
    return party[0]


@pytest.fixture
def encrypt(party):
    secret, context = party
    return lambda values, **options: secret.encrypt(values, **options).to(context)


def uniform(count, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, count)


def assert_close(actual, expected, error=1e-6):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=error)
    assert np.iscomplexobj(actual) == np.iscomplexobj(expected)


def test_slots_are_values_at_powers_of_a_root():
    coefficients = uniform(32)
    points = np.exp(2j * np.pi * np.array([pow(5, j, 64) for j in range(16)]) / 64)
    expected = np.polynomial.polynomial.polyval(points, coefficients)
    assert_close(native.coefficients_to_slots(coefficients), expected, 1e-13)
    roots = native.roots_of_unity()
    assert_close(roots, np.exp(2j * np.pi * np.arange(len(roots)) / len(roots)), 2e-15)


@pytest.mark.parametrize("slots", [None, 1, 2, 64, 1024])
@pytest.mark.parametrize("public", [False, True])
def test_encryption_round_trips(secret, slots, public):
    key = secret.public_key() if public else secret
    count = slots or 1000
    for values in (uniform(count), uniform(count) + 1j * uniform(count, 1), np.full(count, 64.0)):
        assert_close(secret.decrypt(key.encrypt(values, slots=slots)), values, 1e-8)


def test_encryption_is_randomised_and_adds_noise(secret):
    first, second = (secret.encrypt(np.zeros(1024)) for _ in range(2))
    for a, b in zip(first.value.data, second.value.data, strict=True):
        assert np.mean(a.residues() == b.residues()) < 0.01
    assert secret.decrypt_slots(first.value).real.std() * 2**40 == pytest.approx(
        3.2 * 1024**0.5, rel=0.2
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, w: x * x + 0.5 * x - w,
        lambda x, y, w: (x * y) * (x - y) + x,
        lambda x, y, w: w * x + (2 - y) / 3 - (w - x),
        lambda x, y, w: -(x**5) + y**2 * 3 + 1,
        lambda x, y, w: (x * 1j + y * (w + 2j) + (0.5 - 1j)).conjugate() * x,
        lambda x, y, w: sum([x, y, x * y]) / (w + 2),
    ],
)
def test_arithmetic_matches_numpy(secret, encrypt, function):
    x, y, w = (uniform(1024, seed) for seed in range(3))
    assert_close(secret.decrypt(function(encrypt(x), encrypt(y), w)), function(x, y, w))


@pytest.mark.parametrize("scale_bits", range(30, 61, 5))
@pytest.mark.parametrize("digits", [1, 3, 100])
def test_every_level_multiplies_rotates_and_mixes_with_the_top(device, scale_bits, digits):
    secret, context = setup(device, 7, [1], scale_bits=scale_bits, digits=digits, log_n=10)
    values = np.exp(2j * np.pi * uniform(512))
    x = y = secret.encrypt(values).to(context)
    expected = values
    for level in reversed(range(7)):
        y, expected = (y * x).rotate(1), np.roll(expected * values, -1)
        assert y.level == level
    assert_close(secret.decrypt(y + x), expected + values, max(2.0 ** (17 - scale_bits), 1e-13))


def test_a_product_at_depth_24_errs_by_less_than_2_to_the_minus_22(device):
    secret = fa.SecretKey(fa.Params.ckks(24))
    context = fa.Context(secret.evaluation_keys(), device)
    x, y = uniform(32768), uniform(32768, 1)
    product = secret.encrypt(x).to(context) * secret.public_key().encrypt(y).to(context)
    assert_close(secret.decrypt(product), x * y, 2**-22)


@pytest.mark.parametrize("slots", [8, 1024])
@pytest.mark.parametrize("steps", [*ROTATIONS, 0, 1025])
def test_rotation_is_cyclic_over_the_slots(secret, encrypt, slots, steps):
    values = uniform(slots)
    assert_close(
        secret.decrypt(encrypt(values, slots=slots).rotate(steps)), np.roll(values, -steps)
    )


def test_an_overflow_in_the_padding_is_explained(secret, encrypt):
    with pytest.raises(errors.RangeError, match="unused slots"):
        secret.decrypt(encrypt([11, 1, 2]).rotate(1) ** 2)


def test_noise_alone_is_no_overflow(secret, encrypt):
    assert_close(secret.decrypt(encrypt([1]) * 1e-14 * 1e3), [0.0], 1e-4)


def test_threads_and_instruction_sets_give_the_same_bits(secret, monkeypatch):
    keys, x = secret.evaluation_keys([1]), secret.encrypt(uniform(1024))
    results = []
    for threads, name in enumerate(native.cpu_instruction_sets(), 1):
        monkeypatch.setenv("FHEACCEL_CPU", name)
        context = fa.Context(keys, "cpu", threads)
        assert name in repr(context)
        y = x.to(context)
        results.append([half.residues() for half in (y * y * uniform(1024)).rotate(1).value.data])
    assert all(np.array_equal(result, results[0]) for result in results[1:])


def test_threads_may_share_a_context(secret, encrypt):
    inputs = [uniform(1024, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda values: secret.decrypt((encrypt(values) ** 4).rotate(1)), inputs)
    assert_close(np.array(list(results)), np.roll(np.array(inputs) ** 4, -1, axis=1))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, np.nan], "NaN"),
        ([np.inf], "NaN or infinity"),
        ([65], "too large for max_value=64"),
        ([10**40], "too large"),
        ([], "empty"),
        (np.zeros((1,) * 17), "axes"),
        ([[1], [1, 2]], "rectangular"),
        ("text", "must be numbers"),
        (None, "must be numbers"),
    ],
)
def test_bad_values_are_refused(secret, encrypt, values, message):
    x = encrypt([1])
    for use in (secret.encrypt, secret.public_key().encrypt, x.__add__):
        with pytest.raises(fa.FheError, match=message):
            use(values)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x**128, "no levels left.*raise the depth"),
        (lambda x: x.rotate(1.5), "whole number"),
        (lambda x: x.bootstrap(), "bootstrap=True"),
        (lambda x: x.cpu() * 2, r"\.to\(context\)"),
        (lambda x: x * np.nan, "NaN"),
        (lambda x: x * 1e300, "too large"),
        (lambda x: x / 0, "division by zero"),
        (lambda x: x / 1e-320, "division by zero"),
        (lambda x: 1 / x, "apply"),
        (lambda x: x**-1, "apply"),
        (lambda x: x.to("cuda"), "must be Context"),
        (bool, "cannot decide a branch"),
        (lambda x: x == 0, "cannot be compared"),
        (np.asarray, "NumPy cannot read"),
    ],
)
def test_misuse_names_its_cause(encrypt, misuse, message):
    with pytest.raises(fa.FheError, match=message):
        misuse(encrypt([0.5]))


@pytest.mark.parametrize("slots", [0, 3, 2048, -4, 2.0])
def test_slots_are_a_power_of_two_within_the_ring(secret, slots):
    with pytest.raises(errors.InputError, match="slots"):
        secret.encrypt([1], slots=slots)


@pytest.mark.parametrize(("depth", "message"), [(6, "secret keys"), (5, "parameters")])
def test_strangers_do_not_mix(party, encrypt, device, depth, message):
    other, other_context = setup(device, depth)
    x, y = encrypt([1]), other.encrypt([1]).to(other_context)
    for misuse in (lambda: x + y, lambda: x * y, lambda: y.to(party[1]), lambda: other.decrypt(x)):
        with pytest.raises(errors.MismatchError, match=f"different {message}"):
            misuse()


def test_operands_share_slots_and_a_context(secret, encrypt):
    x = encrypt([1])
    with pytest.raises(errors.MismatchError, match="same slots"):
        x + encrypt([1], slots=4)
    with pytest.raises(errors.MismatchError, match="different contexts"):
        x + x.to(fa.Context(secret.evaluation_keys(), "cpu"))
    assert_close(secret.decrypt(secret.encrypt([2]) * x), [2.0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "cannot use cuda:99.*'cpu'"),
        ({"device": "gpu"}, "unknown device"),
        ({"threads": 0}, "threads is 0"),
    ],
)
def test_a_context_needs_a_real_device(secret, options, message):
    with pytest.raises(fa.FheError, match=message):
        fa.Context(secret.evaluation_keys(), **options)


def test_auto_takes_only_a_supported_gpu_with_room(monkeypatch):
    def gpu(problem=""):
        return type("Gpu", (), {"problem": problem})

    status = type("Status", (), {"devices": [gpu("too old"), gpu(), gpu()], "problem": ""})
    monkeypatch.setattr(native, "cuda_status", lambda: status)
    monkeypatch.setattr(native, "cuda_free_bytes", [900, 100, 500].__getitem__)
    choices = [backends.choose_device("auto", needed, "it") for needed in (50, 200, 800)]
    assert choices == ["cuda:1", "cuda:2", "cpu"]
    with pytest.raises(errors.DeviceError, match="too old"):
        backends.choose_device("cuda", 0, "it")
    with pytest.raises(errors.DeviceError, match="cuda:1 has"):
        backends.choose_device("cuda:1", 200, "it")
