"""Several ranks give one device's ciphertexts, and send no more than their dataflow says."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import fheaccel as fa
from fheaccel.api import server as server_module
from fheaccel.devices.machines import CPUS, Machine
from fheaccel.rlwe import keys as key_material
from tests.helpers.launcher import run_ranks
from tests.properties import ranks as random_cases

EXACT = ["broadcast", "input-broadcast", "ring"]
DATAFLOWS = [*EXACT, "output-aggregation", "auto"]
SIZES = [2, 3, 4, pytest.param(8, marks=pytest.mark.slow)]
SMALL = {"log_n": 10, "insecure": True}
# There the least traffic is the fastest plan.
SLOW_LINKS = Machine(ntt=1e-6, limb=1.0, latency=1e-3)


def residues(x):
    values = (
        [x.value]
        if isinstance(x, fa.Ciphertext)
        else [v for run in x.samples for port in run for v in port]
    )
    return np.concatenate([half.residues() for value in values for half in value.data])


def rms(errors):
    return np.sqrt(np.mean(np.abs(errors) ** 2))


def check(name, keyswitch, result, reference, decrypt, expected, tolerance=2**-14):
    alone = rms(decrypt(reference) - expected)
    assert alone < tolerance, name
    if keyswitch in EXACT:
        assert np.array_equal(residues(result), residues(reference)), (name, keyswitch)
    assert rms(decrypt(result) - expected) <= 2 * alone, (name, keyswitch)


def on_rank_0(group, make):
    return make() if group.rank == 0 else None


def operations(group, device, depth, digits, seeds=()):
    params = fa.Params.ckks(depth, digits=digits, **SMALL)
    rng = np.random.default_rng(0)
    a, b, w = rng.uniform(-0.7, 0.7, (3, 512)) + 1j * rng.uniform(-0.7, 0.7, (3, 512))
    cases = {
        "multiply": (lambda x, y: x * y, a * b),
        "rotate": (lambda x, y: x.rotate(3), np.roll(a, -3)),
        "conjugate": (lambda x, y: x.conjugate(), a.conj()),
        "cleartexts": (lambda x, y: 0.3j * x + w * y - w + 2, 0.3j * a + w * b - w + 2),
        "down to the last limbs": (
            lambda x, y: functools.reduce(lambda z, _: z * x, range(depth), y).rotate(3),
            np.roll(a**depth * b, -3),
        ),
    }
    secret = on_rank_0(group, lambda: fa.SecretKey(params))
    keys = secret and secret.evaluation_keys([3], ranks=group.size)
    inputs = [group.broadcast(secret and secret.encrypt(values)) for values in (a, b)]
    for keyswitch in DATAFLOWS:
        context = fa.Context(keys, device, group=group, keyswitch=keyswitch)
        assert context.device.startswith(device)
        for name, (operation, expected) in cases.items():
            result = operation(*(x.to(context) for x in inputs)).cpu()
            if secret:
                alone = fa.Context(keys, "cpu")
                reference = operation(*(x.to(alone) for x in inputs)).cpu()
                check(name, keyswitch, result, reference, secret.decrypt, expected)
    random_cases.check_on_ranks(group, device, seeds)


@pytest.mark.parametrize("size", SIZES)
def test_operations(size, device):
    run_ranks(size, operations, device, 7, 3, random_cases.usual_seeds(size))


@pytest.mark.parametrize("depth, digits", [(1, 1), (5, 100)], ids=["one digit", "a digit a limb"])
def test_operations_at_the_extremes_of_digits(depth, digits, device):
    run_ranks(4, operations, device, depth, digits)


def bootstraps(group, device):
    secret = on_rank_0(group, lambda: fa.SecretKey(fa.Params.ckks(2, bootstrap=True, **SMALL)))
    keys = secret and secret.evaluation_keys(ranks=group.size)
    real, imaginary = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 512))
    cases = []
    for values in real + 1j * imaginary, real[:64]:
        x = group.broadcast(secret and secret.encrypt(values, len(values)))
        cases.append((values, x, secret and x.to(fa.Context(keys, "cpu")).bootstrap().cpu()))
    for keyswitch in DATAFLOWS:
        context = fa.Context(keys, device, group=group, keyswitch=keyswitch)
        for values, x, reference in cases:
            result = x.to(context).bootstrap().cpu()
            # Only a complex bootstrap's halves move between teams before they are gathered.
            assert context.traffic()["move"]["calls"] == (3 if np.iscomplexobj(values) else 1)
            if secret:
                check("bootstrap", keyswitch, result, reference, secret.decrypt, values)


@pytest.mark.parametrize("size", SIZES)
def test_bootstraps(size, device):
    run_ranks(size, bootstraps, device)


def serve(group, device, program, inputs, expected, dataflows=DATAFLOWS, tolerance=2**-14):
    """Runs a program in each dataflow, checks it on rank 0, and returns what each one sent."""
    client = on_rank_0(group, lambda: fa.Client(program.spec, insecure=True))
    keys, x = client and client.evaluation_keys(), client and client.encrypt(*inputs)
    reference = client and fa.Server(program, keys, "cpu")(x)
    traffic = {}
    for keyswitch in dataflows:
        server = fa.Server(program, keys, device, group=group, keyswitch=keyswitch)
        result = server(x)
        traffic[keyswitch] = server.traffic()
        if client:
            check("program", keyswitch, result, reference, client.decrypt, expected, tolerance)
    return traffic


def network(group, device, kind, batch=1, dataflows=DATAFLOWS):
    import torch
    from torch import nn

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    torch.manual_seed(0)
    depth, tolerance = 14, 0.02
    if kind == "transform":
        model, shape, depth, tolerance = nn.Linear(200, 256), (200,), 3, 2**-14
    elif kind == "residual":
        block = Residual(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        model = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), block, nn.Flatten(), nn.Linear(64, 32))
        shape = 2, 8, 8
    elif kind == "encoder":
        # Two ciphertexts of heads, and three in the feed-forward layer.
        model = nn.TransformerEncoderLayer(64, 8, 80, activation="gelu", batch_first=True)
        shape = 16, 64
    else:
        # Four ciphertexts in the middle, and two at each end.
        layers = nn.Conv2d(4, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 4, 1)
        model, shape = nn.Sequential(*layers), (4, 16, 16)
    samples = torch.randn(32, *shape)
    deep, max_value = kind in ("residual", "encoder"), 2**14 if kind == "encoder" else 64
    params = fa.Params.ckks(depth, bootstrap=deep, max_value=max_value, **SMALL)
    # Every rank compiles for itself.
    options = {"batch": batch, "ranks": group.size, "params": params, "max_error": 0}
    machine = {"transform": SLOW_LINKS, "wide": CPUS}.get(kind)  # Their plans are checked.
    program = fa.compile(model.eval(), samples, machine=machine, **options)
    assert (program.bootstraps > 0) == deep
    inputs = samples[: 2 * batch - 1]
    return serve(
        group, device, program, [inputs], model(inputs).detach().numpy(), dataflows, tolerance
    )


@pytest.mark.parametrize("size", SIZES)
def test_a_transform_is_one_broadcast_and_two_aggregations(size, device):
    traffic = run_ranks(size, network, device, "transform")[0]
    cinnamon = traffic["auto"]
    # The second is of the limbs that the rescaling drops.
    assert cinnamon["broadcast"]["calls"] == 2
    assert cinnamon["aggregate"]["polynomials"] == 2
    sent = {name: sum(x["bytes"] for x in each.values()) for name, each in traffic.items()}
    assert sent["auto"] == min(sent.values())
    assert set(traffic["ring"]) == {"ring", "move"}


@pytest.mark.parametrize("size", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 4, 8))])
def test_a_small_residual_network(size, device):
    run_ranks(size, network, device, "residual")


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_a_small_encoder_layer(size, device):
    traffic = run_ranks(size, network, device, "encoder", 1, ["ring", "auto"])[0]
    assert size == 1 or traffic["auto"]["move"]["calls"] > 5


def resuming(group, device):
    def function(x):
        return sum(fa.streams(lambda i: x.rotate(i + 1) ** 4, 2)) * x

    program = fa.compile(function, [0.5] * 8, ranks=group.size, params=fa.Params.ckks(3, **SMALL))
    client = on_rank_0(group, lambda: fa.Client(program.spec, insecure=True))
    server = fa.Server(program, client and client.evaluation_keys(), device, group=group)
    x, snapshots = client and client.encrypt([[0.5] * 8, [0.25] * 8]), []
    whole = residues(server(x))
    assert np.array_equal(residues(server.resume(x, lambda *_: 0, None, snapshots.append)), whole)
    assert len({(len(each.results), each.step) for each in snapshots}) >= 4
    for snapshot in snapshots:
        assert np.array_equal(residues(server.resume(x, lambda *_: 0, snapshot, repr)), whole)


def test_a_run_on_ranks_resumes_from_each_of_its_snapshots(device):
    run_ranks(3, resuming, device)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_the_ciphertexts_of_a_tensor_are_streams(size, device):
    traffic = run_ranks(size, network, device, "wide", 1, ["ring", "auto"])[0]
    assert traffic["auto"]["move"]["calls"] > 2
    if size == 2:
        assert set(traffic["auto"]) == {"move"}


@pytest.mark.parametrize("size", [2, 4])
def test_the_samples_of_a_batch_are_streams(size, device):
    """Three samples on two groups: the second round leaves one idle."""
    traffic = run_ranks(size, network, device, "transform", 2)[0]
    assert all(each["move"]["calls"] == 2 for each in traffic.values())
    assert ("aggregate" in traffic["auto"]) == (size == 4)


def function_on_ranks(group, device, name, count):
    def rotations(x):
        return [x.rotate(i + 1) for i in range(count)]

    def rotation_sum(*xs):
        return sum(x.rotate(i + 1) for i, x in enumerate(xs))

    def streams(x, y):
        def stream(i):
            inner = fa.streams(lambda j: (x.rotate(i + j + 1) * y) ** 2, 2)
            return inner[0] + inner[1]

        return sum(fa.streams(stream, count)) * x

    values = np.random.default_rng(0).uniform(-0.5, 0.5, (max(count, 2), 1, 512))
    x, y = values[:2]
    function, inputs, expected = {
        "rotations": (rotations, [x], [np.roll(x, -i - 1) for i in range(count)]),
        "rotation_sum": (
            rotation_sum,
            values,
            sum(np.roll(v, -i - 1) for i, v in enumerate(values)),
        ),
        "streams": (
            streams,
            [x, y],
            sum((np.roll(x, -i - j - 1) * y) ** 2 for i in range(count) for j in range(2)) * x,
        ),
    }[name]
    params = fa.Params.ckks(3, **SMALL)
    compile = functools.partial(fa.compile, ranks=group.size, params=params, machine=SLOW_LINKS)
    program = on_rank_0(group, lambda: compile(function, tuple(inputs)))
    return serve(group, device, program, inputs, np.array(expected))


@pytest.mark.parametrize("size, count", [(2, 2), (4, 2), (4, 8), (4, 32)])
def test_rotations_of_one_ciphertext_take_one_broadcast(size, count, device):
    traffic = run_ranks(size, function_on_ranks, device, "rotations", count)[0]
    del traffic["auto"]["move"]
    sent = 4 * (size - 1) * 4096  # Four limbs, to each other rank.
    assert traffic["auto"] == {"broadcast": {"calls": 1, "polynomials": 1, "bytes": sent}}
    assert traffic["broadcast"]["broadcast"]["polynomials"] == 1 + 2 * count


@pytest.mark.parametrize("count", [2, 8, 32])
def test_a_sum_of_rotations_takes_two_aggregations_in_one_transfer(count, device):
    traffic = run_ranks(4, function_on_ranks, device, "rotation_sum", count)[0]
    # Two operands are less to broadcast.
    aggregated = traffic["auto" if count > 2 else "output-aggregation"]
    del aggregated["move"]
    # For each half, four limbs from three ranks, and a special one from each to each.
    assert aggregated == {"aggregate": {"calls": 1, "polynomials": 2, "bytes": 48 * 4096}}
    assert traffic["input-broadcast"]["broadcast"]["polynomials"] == count


@pytest.mark.parametrize("size, count", [(2, 2), (3, 2), (4, 5), (8, 2)])
def test_streams_of_a_function_may_nest(size, count, device):
    traffic = run_ranks(size, function_on_ranks, device, "streams", count)[0]
    assert traffic["auto"]["move"]["calls"] >= 3


def short_of_memory(group, device):
    def function(x):
        return fa.streams(lambda i: x.rotate(i + 1).rotate(5) ** 2, 4)

    params, values = fa.Params.ckks(8, **SMALL), np.linspace(-1, 1, 512)
    program = fa.compile(function, values, ranks=4, params=params)
    client = on_rank_0(group, lambda: fa.Client(program.spec, insecure=True))
    keys, x = client and client.evaluation_keys(), client and client.encrypt(values)
    held, take_seat = [], server_module.take_seat
    for room in 1 << 40, 0:
        server_module.take_seat = lambda *a, room=room: replace(take_seat(*a), room=room)
        server = fa.Server(program, keys, device, group=group, keyswitch="ring")
        result = server(x)
        if client:
            assert np.allclose(client.decrypt(result)[2], np.roll(values, -8) ** 2, atol=1e-6)
        held.append((server.evaluator.switcher.key_bytes, "ring" in server.traffic()))
    return held


def test_streams_give_way_to_limbs_when_their_keys_do_not_fit(device):
    for roomy, tight in run_ranks(4, short_of_memory, device):
        assert roomy[0] > tight[0] and (roomy[1], tight[1]) == (False, True)


def key_bytes(group, device, path):
    held = {}
    for keyswitch in EXACT:
        context = fa.Context(fa.load(path), device, group=group, keyswitch=keyswitch)
        context.evaluator.switcher.load_keys()
        held[keyswitch] = context.evaluator.switcher.key_bytes
    return held


def test_a_rank_holds_only_its_share_of_the_keys(device, tmp_path):
    params = fa.Params.ckks(14, bootstrap=True, digits=4, **SMALL)
    keys = fa.SecretKey(params).evaluation_keys([1])
    fa.save(keys, tmp_path / "keys")
    shapes = [key.shape for key in keys.keys.values()]
    whole = 2 * key_material.stored_bytes(shapes, 10)
    first_special = params.chain.special_basis(1)[0]
    for rank, held in enumerate(run_ranks(4, key_bytes, device, tmp_path / "keys")):
        assert whole / 5 < held["broadcast"] == held["ring"] <= 0.3 * whole
        others = sum(
            len(shape.digits) * sum(p >= first_special and p % 4 != rank for p in shape.basis)
            for shape in shapes
        )
        assert 0 < held["input-broadcast"] - held["broadcast"] <= 2 * 4096 * others
