"""Makes a graph of a function, operation for operation, on stand-ins that carry the examples."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from fheaccel.api.operators import Arrangement, Operators
from fheaccel.api.values import as_integer
from fheaccel.circuits.approximation.minimax import compose
from fheaccel.frontend import approximation
from fheaccel.frontend.approximation import Approximation
from fheaccel.frontend.arrays.like import Interval
from fheaccel.frontend.lower import arrays
from fheaccel.graph import ops
from fheaccel.graph.builder import GraphBuilder
from fheaccel.graph.source import Tuning
from fheaccel.params.parameters import Params
from fheaccel.passes.placement import depths
from fheaccel.support.arrays import Array, Plain, next_power_of_two, rounded_up
from fheaccel.support.errors import CompileError, InputError

# Each value, given or computed, may be this many times the largest that it is on the examples.
_MARGIN = 2.0

_T = TypeVar("_T")
# From stand-ins for the arguments to those for the results.
Call: TypeAlias = Callable[[list[Any]], list[Any]]
_stream: ContextVar[ops.Stream] = ContextVar("stream", default=())


def streams(fn: Callable[[int], _T], count: int) -> list[_T]:
    """Marks independent parts of a function that is being compiled, for ranks of their own.

    `compile` finds such parts by itself, and keeps these unless its own are clearly faster.

    Args:
        fn: A function of an index.
        count: The number of parts.

    Returns:
        The list of `fn(0)` to `fn(count - 1)`.

    Raises:
        FheError: If `count` is not a whole number from 1.
    """
    if not callable(fn):
        raise InputError(f"streams takes a function of an index, not {type(fn).__name__}")
    if as_integer(count, "the count of streams") < 1:
        raise InputError(f"the count of streams is {count}; use a whole number from 1")
    results = []
    for index in range(count):
        outer = _stream.set((*_stream.get(), (index, int(count))))
        try:
            results.append(fn(index))
        finally:
            _stream.reset(outer)
    return results


@dataclass
class _Tape:
    """What one call of the function has recorded."""

    build: GraphBuilder
    params: Params | None
    # Of any value, even one that leads to no result: its length, and the span of its rotations.
    longest: int = 0
    reach: int = 0

    @property
    def traced(self) -> ops.Graph:
        return self.build.graph

    def add(
        self,
        operation: ops.Operation,
        inputs: tuple[int, ...],
        examples: Array,
        length: int,
        is_complex: bool,
    ) -> int:
        nodes, self.longest = self.traced.nodes, max(self.longest, length)
        name = f"{type(operation).__name__.lower()} #{len(nodes)}" if inputs else "input"
        largest = float(np.abs(examples).max(initial=0))
        if not np.isfinite(largest):
            raise CompileError(f"{name} overflows on the examples; scale the data down")
        bound = _MARGIN * largest or (min(self.params.max_value, 1.0) if self.params else 1.0)
        if not inputs:
            return self.build.input(examples.shape[1], bound, is_complex)
        return replace(self.build, name=name, stream=_stream.get()).node(operation, inputs, bound)


@dataclass(frozen=True, eq=False)
class _Traced(Operators):
    _tape: _Tape
    _index: int
    _examples: Array  # A row of slots for each.
    length: int
    is_complex: bool
    _used: Array  # Which slots may hold anything but zero.
    _shifts: tuple[int, int] = (0, 0)  # The least and the greatest rotation that leads here.
    is_clean: bool = True
    arrangement: Arrangement | None = None
    _others: tuple[Self, ...] = ()

    @property
    def slots(self) -> int:
        return int(self._examples.shape[1])

    @property
    def plain_modulus(self) -> int:
        return self._tape.params.plain_modulus if self._tape.params else 0

    def _apply(
        self, operation: ops.Operation, others: list[Self], length: int, is_complex: bool
    ) -> Self:
        operands = [self, *others]
        examples = _evaluate(operation, [x._examples for x in operands])
        shifts = [shift for x in operands for shift in x._shifts]
        if isinstance(operation, ops.Rotate):
            shifts = [0, *(shift + operation.steps for shift in shifts)]
        self._tape.reach = max(self._tape.reach, max(shifts) - min(shifts))
        if isinstance(operation, ops.Bootstrap):
            calibrated = self._tape.traced.nodes[self._index].bound
            operation = replace(operation, bound=max(operation.bound, calibrated))
        inputs = tuple(x._index for x in operands)
        return replace(
            self,
            _index=self._tape.add(operation, inputs, examples, length, is_complex),
            _examples=examples,
            length=length,
            is_complex=is_complex,
            _used=_evaluate(_on_masks(operation), [x._used for x in operands]) != 0,
            _shifts=(min(shifts), max(shifts)),
            is_clean=all(x.is_clean for x in operands) and not isinstance(operation, ops.Rotate),
        )

    def is_beside(self, other: object) -> bool:
        return isinstance(other, _Traced) and other._tape is self._tape

    def parts(self) -> list[Self]:
        return [replace(self, arrangement=None, _others=()), *self._others]

    def _assembled(self, parts: Sequence[Self], arrangement: Arrangement, is_clean: bool) -> Self:
        self._tape.longest = max(self._tape.longest, int(arrangement.positions.max()) + 1)
        is_complex = any(part.is_complex for part in parts)
        first, *others = (
            replace(part, is_complex=is_complex, _shifts=(0, 0) if is_clean else part._shifts)
            for part in parts
        )
        return replace(first, is_clean=is_clean, arrangement=arrangement, _others=tuple(others))

    def _run(
        self, graph: ops.Graph, results: Sequence[int], reach: Callable[[float], float]
    ) -> list[Self]:
        return self._steps(graph, results)[0]

    def _watched(self, limits: ops.Range) -> Self:
        self._tape.build.watch(self._index, limits.usual, limits.limit)
        return self

    def _approximation(
        self, function: Callable[[Array], Array], name: str, within: Interval | None
    ) -> tuple[Approximation, float] | None:
        if not (seen := self._values).size:
            return None
        span = float(seen.min()), float(seen.max())
        if within and not within[0] <= span[0] <= span[1] <= within[1]:
            raise CompileError(
                f"on the examples the argument of {name} reaches from {span[0]:.3g} to "
                f"{span[1]:.3g}, beyond its interval; widen that"
            )
        fit = approximation.within if within else partial(approximation.around_span, looseness=1.0)
        plan = fit(function, within or span)
        return plan, max(float(np.abs(seen - plan.centre).max()) / plan.radius, 0.5)

    @property
    def _values(self) -> Array:
        slots = np.hstack([part._examples for part in self.parts()])
        return slots[:, self.layout.positions.reshape(self.shape)]

    def _masked(self) -> Self:
        """Zero beyond its length, where the client would otherwise read what is not for it."""
        if self.arrangement:
            return self if self.is_clean else self._placed(self.layout, self.shape)
        if not self._used[0, self.length :].any():
            return self
        params = self._tape.params
        if (
            params
            and not (params.bootstrap and params.depth)
            and depths(self._tape.traced)[self._index] == params.depth
        ):
            logging.getLogger("fheaccel").warning(
                "The client can read this result's unused slots, since params has no level left to "
                "clear them; raise its depth by one."
            )
            return self
        mask = ops.Scale((np.arange(self.slots) < self.length) * 1.0)
        return self._apply(mask, [], self.length, self.is_complex)

    def _port(self) -> ops.Port:
        nodes = tuple(part._index for part in self.parts())
        bound = rounded_up(max(map(self._tape.build.bound, nodes)))
        positions = self.layout.positions
        return ops.Port(self.shape, nodes, self.slots, positions, 1.0, bound, self.is_complex)


@dataclass(frozen=True)
class Function:
    """A `graph.source.Source`, whose one graph has no approximations."""

    _graph: ops.Graph
    batches: list[Array]
    outputs: list[Array]
    approximates = compares = False

    @property
    def sizes(self) -> list[int]:
        return [math.prod(each.shape[1:]) for each in self.outputs]

    @property
    def finishes(self) -> list[None]:
        return [None] * len(self.outputs)

    def graph(self, tuning: Tuning) -> ops.Graph:
        return self._graph

    def results(self, rows: Array) -> list[Array]:
        return [each[rows] for each in self.outputs]

    def strained(self, count: int) -> None:
        return None

    def continued(self, rows: Array) -> None:
        return None


def trace(call: Call, batches: list[Array], max_slots: int, params: Params | None) -> Function:
    """Integers have no ranges, so with a modulus the examples give only the shapes."""
    shapes = [batch[:0] for batch in batches]
    # A first call without examples finds how few slots keep rotations from wrapping around, so
    # that the function means what it would on ciphertexts with all the ring's slots.
    tape, _ = _call(call, shapes, max_slots, params)
    slots = min(next_power_of_two(tape.longest + tape.reach), max_slots)
    is_exact = params and params.plain_modulus
    tape, results = _call(call, shapes if is_exact else batches, slots, params)
    results = [x._masked() for x in results]
    tape.traced.outputs += [x._port() for x in results]
    return Function(tape.traced, batches, [x._values for x in results])


def _call(
    call: Call, batches: Sequence[Array], slots: int, params: Params | None
) -> tuple[_Tape, list[_Traced]]:
    tape, arguments = _Tape(GraphBuilder(), params), []
    for batch in batches:
        layout, is_complex = arrays.fresh(batch.shape[1:], slots), np.iscomplexobj(batch)
        rows = np.zeros((len(batch), layout.ciphertexts * slots), batch.dtype)
        rows[:, layout.positions] = batch.reshape(len(batch), layout.positions.size)
        length, parts = int(layout.places.max()) + 1, []
        for examples, used in zip(
            np.hsplit(rows, layout.ciphertexts), layout.place(1.0), strict=True
        ):
            index = tape.add(ops.Input(), (), examples, length, is_complex)
            parts.append(_Traced(tape, index, examples, length, is_complex, used[None] > 0))
        x = parts[0]
        if batch.ndim > 2 or parts[1:]:
            x = x._assembled(parts, Arrangement(batch.shape[1:], layout.positions), True)
        arguments.append(x)
    tape.traced.inputs += [x._port() for x in arguments]
    # A function that is compiled within a stream does not belong to it.
    context = copy_context()
    context.run(_stream.set, ())
    return tape, context.run(call, arguments)


def _on_masks(operation: ops.Operation) -> ops.Operation:
    """In which nothing cancels."""
    if isinstance(operation, ops.Polynomial):
        return ops.Add(1.0)
    return ops.Add(np.abs(operation.constant)) if isinstance(operation, ops.Add) else operation


def _evaluate(operation: ops.Operation, operands: Sequence[Array]) -> Array:
    match operation:
        case ops.Add(constant):
            return np.asarray(np.sum(operands, axis=0) + _repeated(constant, operands[0]))
        case ops.Scale(weight):
            return np.asarray(operands[0] * _repeated(weight, operands[0]))
        case ops.Multiply():
            return np.asarray(operands[0] * operands[1])
        case ops.Rotate(steps):
            return np.roll(operands[0], -steps, axis=1)
        case ops.Conjugate():
            return np.asarray(np.conj(operands[0]))
        case ops.Polynomial(stages, times_input):
            return np.asarray(compose(stages, operands[0]) * (operands[0] if times_input else 1))
    return operands[0]


def _repeated(plain: Plain, like: Array) -> Plain:
    return np.resize(plain, like.shape[1]) if isinstance(plain, np.ndarray) else plain
