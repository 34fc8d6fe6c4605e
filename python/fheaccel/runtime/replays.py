"""Circuits whose kernel calls are captured once, as CUDA graphs, and run again without Python."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from fheaccel import _native as native
from fheaccel.devices import teams
from fheaccel.devices.ranks.peers import Peers
from fheaccel.graph import operations, ops
from fheaccel.graph.executor import Held
from fheaccel.runtime.profiles import profiling
from fheaccel.schemes.evaluation.encrypted import EncryptedEvaluator
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.support.errors import DeviceError

_T = TypeVar("_T")
# It makes the same calls whatever the inputs hold, and keeps nothing that it computes from them.
Circuit: TypeAlias = Callable[[Held], Held]

_MOST_OPERATIONS = 1024


class Bytes(NamedTuple):
    device: int  # Of job tables, and of the plaintexts that only graphs keep.
    pinned: int = 0  # Of the slots that graphs stream in.

    def less(self, taken: Bytes) -> Bytes:
        return Bytes(max(self.device - taken.device, 0), max(self.pinned - taken.pinned, 0))


class Replay:
    """Of a circuit, for inputs of the same forms as these, whose data it does not read."""

    def __init__(
        self, ev: EncryptedEvaluator, circuit: Circuit, inputs: Held, budget: Bytes
    ) -> None:
        self._read = [(i, team) for i, team in inputs if ev.rank in team]
        bases = [teams.share(ev.basis_of(inputs[key]), key[1], ev.rank) for key in self._read]

        def computation(halves: Sequence[native.Poly]) -> list[native.Poly]:
            pairs = dict(zip(self._read, zip(halves[::2], halves[1::2], strict=True), strict=True))
            results = circuit({key: replace(x, data=pairs.get(key)) for key, x in inputs.items()})
            self.results = {key: replace(x, data=None) for key, x in results.items()}
            self._made = [key for key, x in results.items() if x.data is not None]
            return [half for key in self._made for half in results[key].data]

        self._graph = native.Replay(ev.ring, [b for b in bases for _ in "01"], computation, budget)

    @property
    def extra_bytes(self) -> Bytes:
        return Bytes(*self._graph.extra_bytes)

    def __call__(self, held: Held) -> Held:
        halves = self._graph.run([half for key in self._read for half in held[key].data])
        results = dict(self.results)
        for i, key in enumerate(self._made):
            x = results[key]
            results[key] = Value(halves[2 * i : 2 * i + 2], x.level, x.slots, x.noise)
        return results


def form_of(x: Value) -> Hashable:
    """All that a circuit may look at."""
    return x.level.bits, x.level.scale, x.slots, x.noise


# NCCL wants both ends of a transfer captured, or neither. So the ranks decide these two together.


def is_profiled(peers: Peers) -> bool:
    """A profile times each call, and so needs them made one by one."""
    own = profiling.is_recording()
    return any(peers.gather("a graph", own)) if peers.others else own


def captured_by_all(peers: Peers, capture: Callable[[], _T]) -> _T | None:
    try:
        result = capture()
    except DeviceError:  # If the cause is not memory, running call by call meets it again.
        result = None
    return result if all(peers.gather("a graph", result is not None)) else None


class Operations:
    """A context's. A bootstrap is captured at its first use, and others at their second."""

    def __init__(self, ev: EncryptedEvaluator, peers: Peers, budget: int = 0) -> None:
        self._ev, self._peers, self._budget = ev, peers, budget
        self._kept: dict[Hashable, Replay | None] = {}
        self._seen: set[Hashable] = set()
        self._lock = threading.Lock()

    def run(self, operation: ops.Operation, operands: Sequence[Value], level: int) -> Value:
        if replay := self.find(operation, operands, level):
            return replay(self._held(operands))[0, self._ev.team]
        return operations.run(self._ev, operation, operands, level)

    def find(
        self, operation: ops.Operation, operands: Sequence[Value], level: int
    ) -> Replay | None:
        ev, details = self._ev, tuple(vars(operation).values())
        # BGV's bootstrap follows its input's noise, which seldom recurs.
        is_long = isinstance(operation, ops.Bootstrap) and not ev.params.plain_modulus
        kinds = tuple(map(type, details))
        has_arrays = np.ndarray in kinds or isinstance(operation, ops.Polynomial)
        # For the ranks to agree takes longer than a short operation's calls.
        if self._budget <= 0 or has_arrays or (self._peers.others and not is_long):
            return None
        if is_profiled(self._peers):
            self._forget()
            return None
        places = tuple(map(operands.index, operands))
        forms = tuple(map(form_of, operands))
        name = type(operation).__name__, details, kinds, level, places, forms
        if replay := self._kept.get(name):
            return replay

        def circuit(held: Held) -> Held:
            inputs = [held[place, ev.team] for place in places]
            return {(0, ev.team): operations.run(ev, operation, inputs, level)}

        def capture() -> Replay | None:
            taken = sum(each.extra_bytes.device for each in [*self._kept.values()] if each)
            budget = Bytes(max(self._budget - taken, 0))
            return captured_by_all(
                self._peers, lambda: Replay(ev, circuit, self._held(operands), budget)
            )

        with self._lock:
            is_full = len(self._kept) >= _MOST_OPERATIONS
            if name in self._kept or not (is_long or (self._recurs(name) and not is_full)):
                return self._kept.get(name)
            replay = None if is_full else capture()
            if is_long and not replay and (is_full or any(self._kept.values())):
                self._forget()
                replay = capture()
            self._kept[name] = replay
            return replay

    def _held(self, operands: Sequence[Value]) -> Held:
        return {(operands.index(x), self._ev.team): x for x in operands}

    def _recurs(self, name: Hashable) -> bool:
        if name in self._seen:
            return True
        if len(self._seen) >= 4 * _MOST_OPERATIONS:
            self._seen.clear()
        self._seen.add(name)
        return False

    def _forget(self) -> None:
        """Running call by call needs as much room as the graphs' scratch takes."""
        if self._kept:
            self._ev.ring.synchronize()  # Here, where the wait lets other threads run.
            self._kept = {}
