"""The compiler gives independent work its own ranks, by what that costs on the machine."""

from dataclasses import replace

import numpy as np
import pytest

import fheaccel as fa
from fheaccel.devices import machines
from tests.helpers.launcher import run_ranks

PARAMS = fa.Params.ckks(4, log_n=12, insecure=True)
X = tuple(np.random.default_rng(0).uniform(-1, 1, (2, 4, 64)))
SLOW_LINKS = replace(machines.CPUS, limb=1e-3, latency=1e-4)


def unmarked(x, y):
    return x**8 + y**8


def streams_of(program):
    return {step.node.stream for step in program.placement.steps} - {()}


def test_independent_work_is_split_only_where_links_cost():
    program = fa.compile(unmarked, X, params=PARAMS, ranks=2, machine=SLOW_LINKS)
    assert streams_of(program) == {((0, 2),), ((1, 2),)}
    assert fa.loads(fa.dumps(program)).machine == SLOW_LINKS
    free = replace(machines.CPUS, limb=0.0, latency=0.0, embedding=0.0)
    assert not streams_of(fa.compile(lambda x: x**8, X[0], params=PARAMS, ranks=2, machine=free))


def computes(group):
    program = fa.compile(unmarked, X, params=PARAMS, ranks=2, machine=SLOW_LINKS)
    client = None if group.rank else fa.Client(program.spec, insecure=True)
    server = fa.Server(program, client and client.evaluation_keys(), "cpu", group=group)
    result = server(client and client.encrypt(*X))
    return client and client.decrypt(result), set(server.traffic())


def test_the_ranks_send_only_operands_and_results():
    (found, kinds), _ = run_ranks(2, computes)
    assert np.abs(found - unmarked(*X)).max() < 1e-5 and kinds == {"move"}


def test_a_machine_comes_from_a_chip_with_a_network():
    assert fa.accel.machine("h100-8").latency == pytest.approx(8e-6)
    with pytest.raises(fa.FheError, match="no \\[network\\]"):
        fa.accel.machine("h100")
