"""Faults that users of other FHE libraries have met, and the variations on each.

test_cuda.py runs those with "gpu" in their names again on GPUs.
"""

import copy
import importlib
import os
import pickle
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fheaccel as fa
from fheaccel import _native as native
from fheaccel.api import keyset
from fheaccel.circuits.bootstrap import reduction
from fheaccel.devices import backends
from fheaccel.params import bootstrap_levels, security
from fheaccel.rlwe import encryption
from fheaccel.support import errors
from fheaccel.support.text import format_bytes
from tests.helpers.launcher import run_ranks

SMALL = {"log_n": 10, "insecure": True}
SCHEMES = ["ckks", "bgv", "bfv"]


def setup(device, depth, rotations=(), scheme="ckks", **options):
    secret = fa.SecretKey(getattr(fa.Params, scheme)(depth, **SMALL | options))
    context = fa.Context(secret.evaluation_keys(rotations), device)
    return secret, lambda values, slots=None: secret.encrypt(values, slots).to(context)


@pytest.fixture(scope="module")
def refreshing(device):
    return setup(device, 3, [1], bootstrap=True, max_value=2048, log_n=11)


def uniform(count, is_complex=False):
    real, imaginary = np.random.default_rng(count).uniform(-1, 1, (2, count))
    return real + 1j * imaginary if is_complex else real


def assert_close(actual, expected, error=1e-6):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=error)


def parties(program, device):
    client = fa.Client(program.spec, insecure=True)
    return client, fa.Server(program, client.evaluation_keys(), device)


def run_encrypted(model, x, device, depth):
    client, server = parties(fa.compile(model, x, params=fa.Params.ckks(depth, **SMALL)), device)
    return client.decrypt(server(client.encrypt(x)))


def test_a_product_leaves_its_operands_as_they_were(device):
    secret, encrypt = setup(device, 2)
    x, y = encrypt([4]), encrypt([0.5])
    product = x * y
    total = x
    total += y
    assert_close([secret.decrypt(z)[0] for z in (product, total, x, y)], [2, 4.5, 4, 0.5])
    assert (x.level, product.level, (x * 3).level, (x * 0.3).level) == (2, 1, 2, 1)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_operation_changes_a_bit_of_an_operand(device, scheme):
    secret, encrypt = setup(device, 3, [1], scheme)
    weights, bit = np.array([1, 2, 3]), secret.encrypt_gsw(1)
    x, y = encrypt(weights), encrypt([2, 0, 1]) ** 2

    def contents():
        return [half.residues().tolist() for z in (x, y) for half in z.value.data]

    before = contents()
    for z in x * y, y - x, x * weights, weights - y, x.rotate(1), x.conjugate(), bit.select(x, y):
        secret.decrypt(z)[:] = 0
    assert contents() == before and weights.tolist() == [1, 2, 3]


def test_a_program_has_its_own_weights_and_leaves_its_inputs(device):
    weights, layer, x = np.array([1.0, 2.0]), nn.Linear(2, 2), np.ones((1, 2))
    expected = [weights.copy(), layer(torch.ones(2)).detach()]
    params = fa.Params.ckks(1, **SMALL)
    programs = [fa.compile(model, x, params=params) for model in (lambda x: x * weights, layer)]
    weights[:] = 0
    nn.init.zeros_(layer.weight)
    for program, right in zip(programs, expected, strict=True):
        client, server = parties(program, device)
        batch = client.encrypt(x)
        for result in [server(batch) for _ in range(2)]:
            assert_close(client.decrypt(result)[0], right)


def test_bootstraps_leave_their_operands_and_earlier_results_on_a_gpu_too(device):
    """A GPU records the second, and replays it as the third."""
    secret, encrypt = setup(device, 0, bootstrap=True, digits=1)
    operands = [encrypt([value], 1) for value in (0.25, -0.5, 0.75)]
    results = [x.bootstrap() for x in operands]
    found = [secret.decrypt(x + y)[0] for x, y in zip(operands, results, strict=True)]
    assert_close(found, [0.5, -1, 1.5], 2**-17)


@pytest.mark.parametrize("values", [uniform(512) / 2 + 1, np.ones(512), np.ones(1)])
def test_a_sum_of_2048_products_at_the_last_level(device, values):
    def total(max_value):
        secret, encrypt = setup(device, 1, max_value=max_value)
        x = encrypt(values, len(values))
        return secret.decrypt(sum([x * x] * 2048))

    assert_close(total(8192), values**2 * 2048, 1e-3)
    with pytest.raises(errors.RangeError, match="raise max_value"):
        total(64)


@pytest.mark.parametrize("depth", range(1, 4))
def test_a_constant_that_wraps_around_the_last_level_is_noticed(device, depth):
    """The modulus is near a power of two, so those land nearest to zero."""
    secret, encrypt = setup(device, depth, log_n=None, insecure=False)
    x = encrypt([1], 1) ** (1 << depth)
    for bits in range(7, 53):
        with pytest.raises(errors.RangeError, match="raise max_value"):
            secret.decrypt(x * 2**bits)


def test_an_overflow_is_not_hidden_by_scaling_it_down(device):
    secret, encrypt = setup(device, 2)
    with pytest.raises(errors.RangeError, match="raise max_value"):
        secret.decrypt(encrypt([60]) ** 2 / 100)


def test_a_compiled_sum_sizes_its_own_last_level():
    def total(x):
        return sum([x * x] * 2048)

    assert_close(fa.compile(total, [1.5]).simulate([1.5]), [4608], 1e-2)
    with pytest.raises(errors.CompileError, match="raise max_value"):
        fa.compile(total, [1.5], params=fa.Params.ckks(1))


def test_a_bootstrap_of_values_from_1000_to_2000(refreshing):
    secret, encrypt = refreshing
    values = 1500 + 500 * uniform(1024)
    assert_close(secret.decrypt(encrypt(values).bootstrap(bound=2000)), values, 2000 * 2**-18)


@pytest.mark.parametrize("max_value", [2048, 1e6])
def test_values_beyond_a_bootstraps_bound_are_noticed(device, max_value):
    secret, encrypt = setup(device, 2, bootstrap=True, max_value=max_value)
    x = encrypt(np.linspace(1000, 2000, 8), 8).bootstrap()
    for later in x, x * 0.5, (x * 1e-3) ** 2, x + 1, x.conjugate(), x.bootstrap(bound=2):
        with pytest.raises(errors.RangeError, match=r"bootstrap\(bound=|raise max_value"):
            secret.decrypt(later)


def test_a_bootstraps_own_noise_does_not_break_a_tiny_bound(device):
    secret, encrypt = setup(device, 1, bootstrap=True, scale_bits=60)
    assert_close(secret.decrypt(encrypt([1e-12], 4).bootstrap(bound=1e-12)), [0], 2**-21)
    program = fa.compile(lambda x: x**8, [1e-3], params=secret.params, max_error=2**-20)
    assert program.bootstraps == 2
    assert_close(program.simulate([1e-3]), [0], 2**-21)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("slots", [1 << log for log in range(11)])
def test_a_bootstrap_of_every_slot_count(refreshing, slots, is_complex):
    secret, encrypt = refreshing
    values = uniform(slots, is_complex)
    exhausted = encrypt(8 * values, slots) * 0.5 * 0.5 * 0.5
    refreshed = exhausted.bootstrap()
    assert (exhausted.level, refreshed.level) == (0, 3)
    assert_close(secret.decrypt_slots(refreshed.cpu().value), values, 2**-19)
    assert_close(secret.decrypt(refreshed), values, 2**-18)  # With the noise that this adds.
    assert_close(secret.decrypt((refreshed**8).rotate(1) / 1), np.roll(values**8, -1), 2**-12)
    assert_close(secret.decrypt(exhausted), values, 2**-25)


@pytest.mark.parametrize("down, up", [(2, 2), (3, 3), (6, 1), (1, 6), (4, 5)])
def test_a_bootstrap_of_64_slots_however_its_transforms_are_split(device, down, up, monkeypatch):
    monkeypatch.setattr(bootstrap_levels, "_TO_COEFFICIENTS_STAGES", down)
    monkeypatch.setattr(bootstrap_levels, "_TO_SLOTS_STAGES", up)
    monkeypatch.setattr(keyset, "_bootstrap_uses", keyset._bootstrap_uses.__wrapped__)
    secret, encrypt = setup(device, 0, bootstrap=True)
    values = uniform(64, is_complex=True) / 2
    assert_close(secret.decrypt(encrypt(values, 64).bootstrap()), values, 2**-18)


@pytest.fixture
def set_ephemeral_weight(monkeypatch):
    def set_weight(weight):
        monkeypatch.setattr(security, "EPHEMERAL_WEIGHT", weight)
        importlib.reload(reduction)

    yield set_weight
    monkeypatch.undo()
    importlib.reload(reduction)


@pytest.mark.parametrize("weight", [40, 64, 192])
def test_a_denser_ephemeral_secret_is_refused(refreshing, set_ephemeral_weight, weight):
    set_ephemeral_weight(weight)
    assert weight <= 2 * reduction.RADIUS
    with pytest.raises(errors.ParameterError, match=f"weight {weight}; lower the weight"):
        refreshing[1]([1], 1).bootstrap()


def test_the_reduction_follows_a_sparser_ephemeral_secret(device, set_ephemeral_weight):
    set_ephemeral_weight(30)
    secret, encrypt = setup(device, 0, bootstrap=True)
    assert_close(secret.decrypt(encrypt(uniform(512)).bootstrap()), uniform(512), 2**-18)


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("digits", [None, 128])
def test_all_ones_rotate_on_the_shortest_chains_on_a_gpu_too(device, depth, digits):
    secret, encrypt = setup(device, depth, [1], log_n=13, digits=digits, insecure=False)
    x = encrypt(np.ones(4096)).rotate(1)
    assert_close(secret.decrypt((x ** (1 + depth)).rotate(1)), np.ones(4096))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_negative_rotations_work_and_a_missing_key_is_named(device, scheme):
    secret, encrypt = setup(device, 1, [-3, -2, 1, 4], scheme)
    for slots in 8, 512:
        x = encrypt(values := np.arange(slots) % 8, slots)
        for steps in -3, np.int8(-2), slots - 3, 1 - slots, 2**70 + 4:
            expected = np.roll(values, -int(steps) % slots)
            assert_close(secret.decrypt((x * x).rotate(steps)), expected**2, 1e-5)
        for steps in 3, -1, 2:
            message = rf"rotation by {steps};.*\[-3, -2, 1, 4\].*evaluation_keys\(rotations"
            with pytest.raises(errors.MissingKeyError, match=message):
                x.rotate(steps)


def test_nothing_is_put_above_the_top_level(refreshing, tmp_path):
    secret, encrypt = refreshing
    x, ring = encrypt([1]), backends.host_ring(secret.params.chain)
    with pytest.raises(errors.LevelError, match="above the top"):
        x.bootstrap(level=4)
    program = fa.compile(lambda x: x.bootstrap(level=99) ** 8, [1.0], params=secret.params)
    assert max(step.level for step in program.placement.steps) == 3
    whole, top = x.cpu(), secret.params.levels[-1]
    for above in 40, 4000:
        raised = replace(whole.value, level=replace(top, bits=top.bits + above))
        fa.save(replace(whole, value=raised), tmp_path / "x")
        with pytest.raises(errors.FileError, match="damaged"):
            fa.load(tmp_path / "x")
    with pytest.raises(ValueError, match="the ring's primes"):
        native.encode(ring, range(len(secret.params.chain.primes) + 1), np.ones((1, 4)), 1.0)


def test_another_process_computes_on_loaded_ciphertexts(tmp_path):
    """It has no secret and no PyTorch, and other vector instructions."""
    secrets = {name: fa.SecretKey(getattr(fa.Params, name)(2, **SMALL)) for name in SCHEMES}
    for name, secret in secrets.items():
        x = secret.encrypt([1, 2, 3], slots=4).to(fa.Context(keys := secret.evaluation_keys([1])))
        for kind, obj in {"keys": keys, "public": secret.public_key(), "x": x * x}.items():
            fa.save(obj, tmp_path / f"{name}.{kind}")
    script = f"""if True:
        import sys, fheaccel as fa
        for name in {SCHEMES}:
            keys, public, x = (fa.load(f"{{name}}.{{kind}}") for kind in ("keys", "public", "x"))
            y = x.to(fa.Context(keys)) * public.encrypt([4, 5, 6], slots=4, insecure=True)
            fa.save(y.rotate(1), name)
        assert "torch" not in sys.modules
    """
    environment = os.environ | {"FHEACCEL_CPU": "portable"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    for name, secret in secrets.items():
        assert_close(secret.decrypt(fa.load(tmp_path / name)), [20, 54, 0], 1e-5)


def test_all_but_a_secret_can_be_pickled(same_bits):
    secret = fa.SecretKey(fa.Params.ckks(1, **SMALL))
    objects = secret.encrypt([1]), secret.encrypt_gsw(1), secret.public_key()
    for obj in *objects, secret.evaluation_keys():
        assert same_bits(pickle.loads(pickle.dumps(obj)), obj)
        assert same_bits(copy.deepcopy(obj), obj)
    with pytest.raises(errors.InputError, match=r"fheaccel\.save"):
        pickle.dumps(secret)
    x = objects[0].to(fa.Context(secret.evaluation_keys()))
    assert_close(secret.decrypt(copy.copy(x) + copy.deepcopy(x)), [2])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_products_with_zero_and_one(device, scheme):
    secret, encrypt = setup(device, 2, scheme=scheme)
    x = encrypt(values := np.array([1, 2, 3]))
    for zero in x * 0, x * 0.0 * x, np.zeros(3) * x, x - x, x * encrypt([0, 0, 0]):
        assert_close(secret.decrypt(zero), [0, 0, 0])
        assert_close(secret.decrypt(zero + x * 1), values)
    assert_close(secret.decrypt(x * np.ones(3)), values)
    for product in x @ np.eye(3), np.eye(3) @ x:
        assert_close(secret.decrypt(product), values)


def test_a_product_with_almost_zero_is_no_overflow(device):
    secret, encrypt = setup(device, 1, max_value=2**45)
    assert_close(
        secret.decrypt(encrypt(2**44 * uniform(512)) * (1e-11 * uniform(512)[::-1])), 0, 2**13
    )


@pytest.mark.parametrize("max_value", [0.01, 64])
def test_a_function_may_compute_zeros_or_values_that_it_drops(max_value):
    def function(x):
        x.rotate(-99) * np.ones(100)
        return x * 0 + x

    program = fa.compile(function, [1e-3], params=fa.Params.ckks(1, max_value=max_value))
    assert_close(program.simulate([1e-3]), [1e-3])


def test_a_function_that_scales_small_values_up_gets_a_larger_scale(device):
    def function(gain):
        return lambda x: (x / gain) ** 2 * gain * gain

    programs = [fa.compile(function(gain), [1.0]) for gain in (10, 1e5, 3e6)]
    assert [program.params.scale_bits for program in programs] == [40, 55, 60]
    client, server = parties(programs[-1], device)
    assert_close(client.decrypt(server(client.encrypt([0.5]))), [0.25], 2**-7)
    with pytest.raises(
        errors.CompileError, match=r"even at the best precision|errors take it out of range"
    ):
        fa.compile(function(1e12), [1.0])


class Layers(nn.Module):
    """Each on the same input, for one export."""

    def __init__(self, *layers):
        super().__init__()
        self.all, self.own = layers, nn.ModuleList(x for x in layers if isinstance(x, nn.Module))

    def forward(self, x):
        return tuple(layer(x) for layer in self.all)


def test_products_with_an_identity_or_a_zero_matrix(device):
    eye, x = torch.eye(20), torch.randn(2, 20)
    matrices = eye, 0 * eye, eye.roll(1, 0), eye[:, :3], torch.zeros(20, 600), eye.repeat(1, 30)
    model = Layers(*(lambda x, matrix=matrix: x @ matrix for matrix in matrices))
    for found, expected in zip(run_encrypted(model, x, device, 1), model(x), strict=True):
        assert_close(found, expected, 1e-5)


def test_an_activation_with_a_tiny_leading_coefficient(device):
    x = torch.linspace(-4, 4, 16, dtype=torch.float64)[None]
    activations = [lambda x, a=a: a * x**2 + 0.5 * x + 0.1 for a in (0.001, 1e-9, 1e-20, 0.0, -1.0)]
    secret, encrypt = setup(device, 2)
    compiled = run_encrypted(Layers(*activations), x, device, 3)
    for activation, as_a_layer in zip(activations, compiled, strict=True):
        expected = activation(x)
        assert_close(secret.decrypt(activation(encrypt(x[0]))), expected[0])
        assert_close(run_encrypted(activation, x, device, 2), expected)
        assert_close(as_a_layer, expected, 1e-5)


def test_what_would_not_fit_is_refused_with_its_bytes_before_any_key_is_made(monkeypatch):
    model, x = nn.Conv2d(8, 24, 3, padding=1), torch.randn(1, 8, 16, 16)
    program = fa.compile(model, x)
    assert_close(program.simulate(x), model(x).detach(), 1e-4)
    client, secret = fa.Client(program.spec), fa.SecretKey(program.params)
    monkeypatch.setattr(backends, "memory_of", lambda device: program.spec.peak_bytes - 1)
    monkeypatch.setattr(
        native, "cuda_status", lambda: type("Status", (), {"devices": [], "problem": "none"})
    )
    keys = client.evaluation_keys(remote=True)
    monkeypatch.delattr(encryption.Secret, "switch_keys")
    needed = re.escape(format_bytes(program.spec.peak_bytes))
    for use in (client.evaluation_keys, lambda: fa.Server(program, keys)):
        with pytest.raises(errors.DeviceError, match=f"would take {needed}.* larger machine"):
            use()
    monkeypatch.setattr(backends, "memory_of", lambda device: 1 << 20)
    with pytest.raises(errors.DeviceError, match=r"the keys would take [\d.]+ MiB"):
        secret.evaluation_keys(range(100))


def test_adaptive_average_pooling(device):
    sizes, x = [1, (3, None), (2, 4), (9, 7)], torch.randn(1, 3, 7, 5)
    model = Layers(*map(nn.AdaptiveAvgPool2d, sizes))
    for found, expected in zip(run_encrypted(model, x, device, 1), model(x), strict=True):
        assert_close(found, expected, 1e-5)


def test_all_unsupported_layers_are_listed_at_once():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = nn.Sequential(
                nn.Upsample((3, 4), mode="bilinear"), nn.Conv2d(4, 4, 1), nn.LeakyReLU()
            )
            self.norm = nn.BatchNorm2d(4, track_running_stats=False)
            self.head = nn.Sequential(nn.Flatten(), nn.LayerNorm(48), nn.Softmax(1))

        def forward(self, x):
            y = self.head(self.norm(self.features(x)))
            return F.dropout(y**0.5) / y, y.topk(2).values, y.argmax(1)

    with pytest.raises(errors.CompileError) as caught:
        fa.compile(Model(), torch.randn(3, 4, 7, 9))
    expected = [
        "norm (BatchNorm2d): it mixes the samples",
        "random even in evaluation mode",
        "topk (function topk): it sorts",
        "argmax (function argmax): it gives the place",
    ]
    for line, text in zip(str(caught.value).splitlines()[1:], expected, strict=True):
        assert text in line


def four_ranks_and_one(group, device):
    def function(x):
        return (x * x + 0.5 * x).rotate(3) * x

    values = uniform(512)
    program = fa.compile(function, values, params=fa.Params.ckks(2, **SMALL), ranks=4)
    client = fa.Client(program.spec, insecure=True) if group.rank == 0 else None
    keys, x = client and client.evaluation_keys(), client and client.encrypt(values)
    results = [
        fa.Server(program, keys, device, group=group, keyswitch=keyswitch)(x)
        for keyswitch in ("broadcast", "auto")
    ]
    if client:
        same, near = map(client.decrypt, results)
        assert np.array_equal(same, client.decrypt(fa.Server(program, keys, device)(x)))
        assert_close(near, np.roll(values**2 + values / 2, -3) * values)


def test_four_gpus_or_processes_give_the_result_of_one(device):
    run_ranks(4, four_ranks_and_one, device)


@pytest.mark.parametrize("scheme", [fa.Params.ckks, fa.Params.bgv])
def test_masked_values_are_not_taken_for_data(scheme):
    secret = fa.SecretKey(scheme(1, log_n=10, insecure=True))
    with pytest.raises(fa.FheError, match="masked values"):
        secret.encrypt(np.ma.array([1, 2], mask=[False, True]))
