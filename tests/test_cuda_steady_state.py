"""What a GPU does beyond kernels: graphs, streamed keys and key generation, with the CPU's bits."""

import gc
import weakref

import numpy as np
import pytest

import fheaccel as fa
from fheaccel import _native as native
from fheaccel._native import Ring, Term
from fheaccel.api import replays
from fheaccel.api import server as servers
from fheaccel.compiler import operations
from fheaccel.core import devices, keygen
from fheaccel.core.ranks.seating import Seat
from fheaccel.schemes.evaluation import streaming
from test_cuda import on_a_gpu, pytestmark, run_python, same_bits, virtual_gpu
from test_kernels import FEW, PRIMES, SEED

__all__ = ["pytestmark", "same_bits"]

SHALLOW = fa.Params.ckks(3, log_n=10, insecure=True)
X = np.random.default_rng(0).uniform(-1, 1, (8, 512))


def function(x, y):
    turned = sum(x.rotate(steps) * y for steps in (1, 2, 5)) * np.linspace(0, 1, 512)
    return (turned.rotate(7) * turned).rotate(3) + np.cos(np.arange(512)), x


def small_job():
    program = fa.compile(function, (X, X), params=SHALLOW)
    client = fa.Client(program.spec, insecure=True)
    return program, client, client.evaluation_keys()


def forbid_python(monkeypatch):
    monkeypatch.delattr(operations, "run")
    monkeypatch.delattr(native, "sum_products")


@on_a_gpu
def test_bootstraps_are_replayed_on_new_values(same_bits, monkeypatch):
    secret = fa.SecretKey(fa.Params.ckks(depth=1, log_n=10, bootstrap=True, insecure=True))
    keys = secret.evaluation_keys()
    cpu, cuda = (fa.Context(keys, device, threads=1) for device in ("cpu", "cuda"))
    inputs = [secret.encrypt(row[:4] / 2, slots=4) for row in X[:2]]
    cases = [(x, bound) for x in inputs for bound in (0.5, 1)]
    expected = [x.to(cpu).bootstrap(bound).cpu() for x, bound in cases]
    results = [x.to(cuda).bootstrap(bound) for x, bound in cases[:2]]
    # The graphs keep what they read, whatever else lets go of it or takes its place.
    cuda._evaluator.plaintexts._kept.clear()
    clutter = [inputs[0].to(cuda) * X[i, :4] for i in range(8)]
    forbid_python(monkeypatch)
    results += [x.to(cuda).bootstrap(bound) for x, bound in cases[2:]]
    assert clutter and all(map(same_bits, expected, (x.cpu() for x in results)))


@on_a_gpu
def test_a_server_replays_its_program_and_allocates_nothing(same_bits, monkeypatch):
    program, client, keys = small_job()
    cpu, cuda = (fa.Server(program, keys, device, threads=1) for device in ("cpu", "cuda"))
    inputs = [client.encrypt(X[i : i + 2], X[i + 2 : i + 4]) for i in range(3)]
    expected = [*map(cpu, inputs)]
    assert same_bits(cuda(inputs[0]), expected[0])
    with fa.profile() as profile:
        assert same_bits(cuda(inputs[1]), expected[1])
    assert profile.totals["convert"].limbs > 0
    assert same_bits(cuda(inputs[2]), expected[2])

    reserved, reports = cuda._evaluator.ring.reserved_bytes, []
    forbid_python(monkeypatch)
    for x, result in zip(inputs, expected, strict=True):
        assert same_bits(cuda(x, progress=lambda done, _: reports.append(done)), result)
    assert cuda._evaluator.ring.reserved_bytes == reserved
    assert 0 < reports[0] < reports[1] <= reports[2] == 1


@on_a_gpu
def test_graphs_stay_within_their_budget_and_their_number(same_bits):
    program, client, keys = small_job()
    x, server = client.encrypt(X[:1], X[1:2]), fa.Server(program, keys, "cuda")
    expected, ring = server(x), server._evaluator.ring
    needed = server._replays._extra_bytes()
    for budget in (needed, needed - 1):
        server._replays = replays.Replays(ring, budget)
        assert same_bits(server(x), expected) and same_bits(server(x), expected)
        assert server._replays._extra_bytes() == (needed if budget == needed else 0)

    kept, value = replays.Replays(ring, 1 << 30), server._scatter(x._samples[0][0][0], (0,))
    for name in range(20):
        kept.run(name, lambda values: values, [value])
    assert len(kept._kept) == replays._MOST_CIRCUITS


def test_a_capture_that_runs_out_of_memory_gives_it_back():
    script = """if True:
        from test_cuda import *
        from fheaccel.api.replays import Replays
        from fheaccel.schemes.evaluation.evaluator import Value
        ring = Ring.cuda(16, PRIMES, 0)
        x = native.sample_uniform(ring, FEW, SEED, 0)
        def circuit(inputs):
            terms = [[Term(inputs[0].data[0], i)] for i in range(20)]
            return [Value(native.sum_products(ring, FEW, terms)[:2], None, 1)]
        circuit([Value([x, x], None, 1)])
        reserved, replays = ring.reserved_bytes, Replays(ring, 1 << 30)
        (y,) = replays.run("too large", circuit, [Value([x, x], None, 1)])
        assert np.array_equal(y.data[1].residues(), x.residues())
        assert [*replays._kept.values()] == [None] and ring.reserved_bytes == reserved
    """
    run_python(virtual_gpu("--memory", "0.035"), "-c", script)


@on_a_gpu
def test_a_captured_computation_cannot_look_at_its_values():
    x = native.sample_uniform(Ring.cuda(10, PRIMES, 0), FEW, SEED, 0)
    with pytest.raises(RuntimeError, match="cannot reach the host"):
        native.Replay(x.ring, [x], lambda inputs: inputs[0].residues(), 1 << 20)
    assert np.array_equal(native.inverse_ntt(native.ntt(x)).residues(), x.residues())


@on_a_gpu
def test_fetched_limbs_arrive_before_their_use_and_after_the_last():
    ring, host = Ring.cuda(10, PRIMES, 0), Ring.cpu(10, PRIMES, 1, native.cpu_instruction_sets()[0])
    polys = [native.sample_uniform(host, FEW, SEED, stream) for stream in range(12)]
    for ahead_limbs in (0, 4):
        pinned = [*map(native.Feed(ring, ahead_limbs).pin, polys)]
        copies = [native.sum_products(ring, FEW[1:], [[Term(p.fetch(FEW[1:]))]]) for p in pinned]
        for (copy,), poly in zip(copies, polys, strict=True):
            assert np.array_equal(copy.residues(), poly.residues()[1:])
    with pytest.raises(ValueError, match="lacks a limb"):
        pinned[0].fetch([1])


@on_a_gpu
def test_keys_that_do_not_fit_are_streamed(same_bits, monkeypatch):
    program, client, keys = small_job()
    x = client.encrypt(X[:2], X[2:4])
    expected, pinned, pin = fa.Server(program, keys, "cpu")(x), [], streaming._pinned
    monkeypatch.setattr(servers, "take_seat", lambda *_: Seat("cuda:0", 1, 0))
    monkeypatch.setattr(streaming, "_pinned", lambda *args: pinned.append(args) or pin(*args))
    for room, counts in (1 << 30, [len(keys._keys)]), (program.key_bytes // 2, range(1, 6)):
        monkeypatch.setattr(devices, "host_memory", lambda part=1, room=room: room)
        pinned.clear()
        server = fa.Server(program, keys, "cuda")
        assert len(pinned) in counts and server._evaluator.switcher.key_bytes == 0
        assert same_bits(server(x), expected)


@on_a_gpu
def test_a_client_makes_keys_on_a_ring_that_no_server_sees(monkeypatch):
    rings, make_ring = [], devices.make_ring

    def noted(*args):
        ring = make_ring(*args)
        rings.append((ring.device, weakref.ref(ring)))
        return ring

    monkeypatch.setattr(keygen, "_LEAST_GPU_BYTES", 0)
    monkeypatch.setattr(devices, "make_ring", noted)
    gc.disable()  # The secret must leave the GPU at once.
    try:
        program, client, keys = small_job()
        assert [ring() for device, ring in rings if device != "cpu"] == [None]
    finally:
        gc.enable()
    result, _ = client.decrypt(fa.Server(program, keys, "cpu")(client.encrypt(X[:1], X[1:2])))
    turned = sum(np.roll(X[0], -steps) * X[1] for steps in (1, 2, 5)) * np.linspace(0, 1, 512)
    expected = np.roll(np.roll(turned, -7) * turned, -3) + np.cos(np.arange(512))
    assert np.abs(result[0] - expected).max() < 2**-14
