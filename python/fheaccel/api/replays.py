"""Circuits that a GPU has seen, kept as CUDA graphs and run again without Python."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from fheaccel import _native as native
from fheaccel.accel import profiling
from fheaccel.compiler import executor
from fheaccel.compiler.executor import Observer, Ports
from fheaccel.compiler.placement import Placement
from fheaccel.core.errors import DeviceError
from fheaccel.schemes.evaluation.evaluator import Evaluator, Value

# It makes the same calls whatever the inputs hold, and keeps nothing that it computes from them.
Circuit: TypeAlias = Callable[[Sequence[Value]], Sequence[Value]]

_MOST_CIRCUITS = 8


@dataclass(frozen=True)
class _Captured:
    replay: native.Replay
    results: Sequence[Value]  # Without their data.


class Replays:
    """`budget` is for the graphs' tables, and the plaintexts that only they keep. Without one,
    circuits run call by call. So does one that does not fit, and so do all in a profile."""

    def __init__(self, ring: native.Ring, budget: int = 0) -> None:
        self._ring, self._budget = ring, budget
        self._kept: OrderedDict[Hashable, _Captured | None] = OrderedDict()
        self._lock = threading.RLock()

    def run(self, name: Hashable, circuit: Circuit, inputs: Sequence[Value]) -> Sequence[Value]:
        """Circuits of one name are the same."""
        if profiling.is_recording():
            self.forget()
        elif self._budget > 0 and (captured := self._find(name, circuit, inputs)):
            return _with_halves(captured.results, captured.replay.run(_halves(inputs)))
        return circuit(inputs)

    def forget(self) -> None:
        """Running call by call needs as much room as the graphs' scratch takes."""
        with self._lock:
            self._kept.clear()

    def execute(
        self, ev: Evaluator, placement: Placement, inputs: Ports, observe: Observer
    ) -> Ports:
        """As the executor's, but a replay is observed only at its last step."""
        is_replayed = True

        def circuit(values: Sequence[Value]) -> list[Value]:
            nonlocal is_replayed
            is_replayed = False
            ports = executor.execute(ev, placement, _as_ports(values, inputs), observe)
            return [x for port in ports for x in port]

        results = self.run(id(placement), circuit, [x for port in inputs for x in port])
        if is_replayed:
            observe(len(placement.steps) - 1, {})
        return _as_ports(results, placement.outputs)

    def _find(self, name: Hashable, circuit: Circuit, inputs: Sequence[Value]) -> _Captured | None:
        key = name, *((x.level, x.slots, *(tuple(half.basis) for half in x.data)) for x in inputs)
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key]
            self._kept[key] = captured = self._capture(circuit, inputs)
            while len(self._kept) > _MOST_CIRCUITS or self._extra_bytes() > self._budget:
                self._kept.popitem(last=False)
            return captured

    def _capture(self, circuit: Circuit, inputs: Sequence[Value]) -> _Captured | None:
        results: list[Value] = []

        def computation(halves: Sequence[native.Poly]) -> list[native.Poly]:
            values = circuit(_with_halves(inputs, halves))
            results.extend(replace(x, data=None) for x in values)
            return _halves(values)

        try:
            replay = native.Replay(self._ring, _halves(inputs), computation, self._budget)
        except DeviceError:  # If the cause is not memory, running call by call meets it again.
            return None
        return _Captured(replay, results)

    def _extra_bytes(self) -> int:
        return sum(each.replay.extra_bytes for each in self._kept.values() if each)


def _as_ports(values: Sequence[Value], shape: Sequence[Sequence[object]]) -> Ports:
    rest = iter(values)
    return [[next(rest) for _ in port] for port in shape]


def _halves(values: Sequence[Value]) -> list[native.Poly]:
    return [half for x in values for half in x.data]


def _with_halves(values: Sequence[Value], halves: Sequence[native.Poly]) -> list[Value]:
    return [replace(x, data=halves[2 * i : 2 * i + 2]) for i, x in enumerate(values)]
