"""A device of this machine as a chip: the rates at which its kernels ran in some real operations.

Those are products and rotations at three levels, and one matrix. No bootstrap or model is timed.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median

import numpy as np

from fheaccel import _native as native
from fheaccel.accel import analytic
from fheaccel.accel.chip import (
    EMBEDDED_SLOTS,
    Chip,
    Converter,
    Core,
    Memory,
    Multiplier,
    Network,
    Ntt,
    Unit,
    Units,
)
from fheaccel.api.context import Context
from fheaccel.api.group import Group
from fheaccel.api.secret import SecretKey
from fheaccel.devices import backends, machines
from fheaccel.graph import operations, ops
from fheaccel.graph.matrix import RowMatrix
from fheaccel.params.parameters import Params
from fheaccel.runtime.profiles.profiling import profile
from fheaccel.runtime.profiles.tracks import Track
from fheaccel.schemes.evaluation.evaluator import Value

_LEVELS, _MATRIX_LEVEL, _MATRIX_SIDE = (24, 16, 8), 4, 512
_REPEATS = 3
_MEASURED = "Measured on "
_CLOCK = 1e9  # Nominal, so that lanes are words a nanosecond.
_WORD_BYTES = 4


def measure(device: str, threads: int | None) -> Chip:
    params = Params.ckks(_LEVELS[0], log_n=machines.LOG_N)
    secret = SecretKey(params)
    context = Context(secret.evaluation_keys([1, 2, 3, 32]), device, threads)
    ring, x = context.evaluator.ring, secret.encrypt(0.5).to(context).value
    launch = _launch(ring) if ring.device != "cpu" else 0.0
    # With every rate at 1, a kernel's time on this chip is its work.
    unit = Chip(
        name=ring.device,
        # No cache is counted: the rates already have what it gives.
        core=Core(
            clock=_CLOCK,
            word=32,
            scratchpad=1,
            largest_log_n=machines.LOG_N,
            execution="kernels",
            launch=launch,
            source=f"{_MEASURED}{ring.device} ({ring.description})",
        ),
        memory=Memory(bandwidth=1, short_plaintexts=True, capacity=_capacity(ring.device)),
        units=Units(
            ntt=Ntt(lanes=1, lane="butterfly"),
            multiply=Multiplier(lanes=1, accumulates=True),
            convert=Converter(lanes=1, inputs=1, buffers=2),
            matrix=Unit(lanes=1),
        ),
    )
    runs = [_run(context, x) for _ in range(1 + _REPEATS)][1:]  # The first fills the pool.
    times = np.median([track.kernels["seconds"] for track, _ in runs], axis=0)
    host = median(seconds - track.kernels["seconds"].sum() for track, seconds in runs)
    return _fitted(unit, runs[0][0], np.maximum(times - launch, times / 8), host, _hot(ring))


def with_links(chip: Chip, group: Group, device: str, threads: int | None) -> Chip:
    """Every rank gathers a large ciphertext, and a small one."""
    secret = SecretKey(Params.ckks(_LEVELS[0], log_n=machines.LOG_N)) if not group.rank else None
    keys = secret.evaluation_keys() if secret else None
    context = Context(keys, device, threads, group=group, keyswitch="broadcast")
    ev, top = context.evaluator, group.broadcast(secret and secret.encrypt(0.5)).to(context).value

    def gathered(level: int) -> tuple[float, float]:
        x = operations.lower(ev, top, level)
        seconds = _timed(ev.ring, lambda: ev.move([(x, ev.team, (rank,)) for rank in ev.team]))
        words = 2 * len(ev.basis_of(x)) << ev.params.log_n
        return _WORD_BYTES * words * (1 - 1 / group.size), seconds

    with group.peers.in_step():
        (most, long), (least, short) = gathered(_LEVELS[0]), gathered(0)
    latency = min(max(short - least * (long - short) / (most - least), 0), short, long / 2)
    network = Network(
        chips=group.size,
        topology="switch",
        bandwidth=most / (long - latency),
        latency=latency,
        source=f"{_MEASURED}{group.size} ranks",
    )
    return replace(chip, network=network)


def provenance(chip: Chip) -> str:
    source, whence = chip.core.source, "are from its file, and not measured"
    if source.startswith(_MEASURED):
        whence = f"were {source[0].lower()}{source[1:]}"
    return f"The chip's rates {whence}. {chip.remark}".rstrip()


def _run(context: Context, top: Value) -> tuple[Track, float]:
    ev, half = context.evaluator, _MATRIX_SIDE // 2
    weight = np.triu(np.random.default_rng(0).uniform(-1, 1, (_MATRIX_SIDE, _MATRIX_SIDE)))
    product = ops.Linear(RowMatrix(weight / half, _MATRIX_SIDE, top.slots), span=1)
    with profile() as made, context.working("measuring"):
        for level in _LEVELS:
            x = operations.lower(ev, top, level)
            operations.run(ev, ops.Multiply(), [x, x], level - 1)
            ev.turn([(x, steps) for steps in (1, 2, 3)])
        operations.run(ev, product, [x], _MATRIX_LEVEL)
        ev.ring.synchronize()
    return made.tracks[0], made.seconds or 0.0


def _fitted(unit: Chip, track: Track, seconds: np.ndarray, host: float, multiply: float) -> Chip:
    """Each rate is some kernels' work over the time that the rates before it leave unexplained."""
    work = analytic.unit_seconds(track, unit)
    is_dense, lanes = track.kernels["matrix_terms"] > 0, {"multiply": multiply}
    for name, chosen in (
        ("ntt", track.of_kind("inverse_ntt")),
        ("convert", track.of_kind("convert")),
        ("matrix", is_dense),
    ):
        spent = seconds[chosen].sum()
        known = sum(work[each][chosen].sum() / rate for each, rate in lanes.items())
        lanes[name] = float(work[name][chosen].sum() / max(spent - known, spent / 8))
    streams, encodes = track.of_kind("products") & ~is_dense, track.of_kind("encode")
    bandwidth = analytic.streamed_bytes(track, unit)[streams].sum() / seconds[streams].sum()
    host += seconds[encodes].sum() - work["ntt"][encodes].sum() / lanes["ntt"]
    embedding = max(host, 0) / analytic.embedded_slots(track).sum() * EMBEDDED_SLOTS
    units = {name: replace(each, lanes=lanes[name]) for name, each in unit.units.present.items()}
    return replace(
        unit,
        core=replace(unit.core, embedding=float(embedding)),
        memory=replace(unit.memory, bandwidth=float(bandwidth)),
        units=replace(unit.units, **units),  # type: ignore[arg-type]
    )


def _hot(ring: native.Ring) -> float:
    """The lanes of products whose operands stay in cache."""
    x, terms = native.sample_uniform(ring, range(16), bytes(32), 0), 32
    seconds = _timed(
        ring, lambda: native.sum_products(ring, x.basis, [[native.Term(x, x)] * terms])
    )
    return terms * len(x.basis) * x.size / seconds / _CLOCK


def _launch(ring: native.Ring) -> float:
    """Of kernels with next to no work, in a graph."""

    def chain(halves: list[native.Poly]) -> list[native.Poly]:
        for _ in range(count):
            halves = native.sum_products(ring, [0], [[native.Term(halves[0], 3)]])
        return halves

    count, x = 256, native.sample_uniform(ring, [0], bytes(32), 0)
    graph = native.Replay(ring, [[0]], chain, (1 << 24, 0))
    return _timed(ring, lambda: graph.run([x])) / count


def _capacity(device: str) -> float:
    """A CPU encodes its weights in every run."""
    index = backends.parse_device(device)[1]
    return 0 if device == "cpu" else native.cuda_status().devices[index or 0].total_bytes


def _timed(ring: native.Ring, run: Callable[[], object]) -> float:
    times = []
    for _ in range(1 + 2 * _REPEATS):
        start = time.perf_counter()
        run()
        ring.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[1:])
