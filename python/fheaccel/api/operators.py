"""Arrays in slots, as operations of the graph: for ciphertexts, and for their stand-ins in a
function that is compiled operation for operation.

A vector fills the first slots of one ciphertext. Any other array has an arrangement, and is worked
on as its parts, which are such vectors.
"""

from __future__ import annotations

import numbers
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from fheaccel.api.values import as_integer, padded
from fheaccel.frontend.approximation import Approximation
from fheaccel.frontend.arrays.like import ArrayLike, Interval
from fheaccel.frontend.lower import arrays, function
from fheaccel.frontend.lower.layout import Layout, Packed
from fheaccel.graph import ops
from fheaccel.graph.builder import GraphBuilder
from fheaccel.support.arrays import Array, Plain, broadcast_shape
from fheaccel.support.errors import InputError, ParameterError
from fheaccel.support.shortage import survives_shortage

# Among integers, a larger factor grows the noise by so much that it takes a level.
_LARGEST_FREE_FACTOR = 16


@dataclass(frozen=True, eq=False)
class Arrangement:
    shape: tuple[int, ...]
    positions: Array  # Of each element, in the parts' slots laid end to end.


@survives_shortage
class Operators(ArrayLike):
    length: int  # Of a vector.
    arrangement: Arrangement | None
    is_clean: bool  # Whether the other slots are known to hold zero. A rotation ends that.

    @abstractmethod
    def _apply(
        self, operation: ops.Operation, others: list[Self], length: int, is_complex: bool
    ) -> Self:
        """On vectors."""

    @abstractmethod
    def parts(self) -> list[Self]: ...

    @abstractmethod
    def _assembled(
        self, parts: Sequence[Self], arrangement: Arrangement, is_clean: bool
    ) -> Self: ...

    @abstractmethod
    def _run(
        self, graph: ops.Graph, results: Sequence[int], reach: Callable[[float], float]
    ) -> list[Self]:
        """A graph of its parts. `reach` bounds the results, from a bound of this array."""

    @abstractmethod
    def _watched(self, limits: ops.Range) -> Self:
        """With a witness that it keeps to them."""

    @abstractmethod
    def _approximation(
        self, function: Callable[[Array], Array], name: str, within: Interval | None
    ) -> tuple[Approximation, float] | None:
        """With the share of its interval that is usually taken."""

    @property
    @abstractmethod
    def slots(self) -> int: ...

    @property
    def _row(self) -> int:
        """The slots that a rotation goes round."""
        return self.slots

    @property
    def _has_levels(self) -> bool:
        return True

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self.arrangement.shape if self.arrangement else (self.length,)

    @property
    def layout(self) -> Layout:
        own = self.arrangement.positions if self.arrangement else np.arange(self.length)
        return Layout(own, self.slots, int(own.max()) // self.slots + 1)

    def rotate(self, steps: int) -> Self:
        """Moves a vector's values to the left, cyclically over its slots.

        Args:
            steps: How far. A negative count moves them to the right, and lengthens the vector.

        Returns:
            The rotated vector.

        Raises:
            FheError: If there is no key for that rotation, or this is no vector of one ciphertext.
        """
        steps, row, x = as_integer(steps, "a rotation"), self._row, self._vector()
        length = min(x.length + max(-steps, 0) % row, -(-x.length // row) * row)
        return x._apply(ops.Rotate(steps), [], length, self.is_complex)

    def conjugate(self) -> Self:
        """Takes no level.

        Returns:
            The complex conjugates. Of exact integers with two rows, the rows exchanged.
        """
        return self._each(ops.Conjugate())

    def bootstrap(self, bound: float = 1.0, level: int | None = None) -> Self:
        """Gives the same values new levels.

        Args:
            bound: The largest magnitude among them. The error is in proportion to it.
            level: The multiplications to leave. By default the parameters' depth.

        Returns:
            The refreshed array.

        Raises:
            FheError: If the parameters cannot bootstrap, or have no such level.
        """
        if not (isinstance(bound, numbers.Real) and 0 < bound < np.inf):
            raise InputError(f"bound is {bound!r}; use a positive number")
        if level is not None and as_integer(level, "level") < 0:
            raise InputError(f"level is {level}; use a whole number from 0")
        return self._each(ops.Bootstrap(float(bound), self.is_complex, level))

    def picked(self, elements: Array) -> Self:
        write = partial(arrays.picked, elements=elements)
        return self._written(write, elements.shape)

    def plus(self, other: Self | Array) -> Self:
        if isinstance(other, np.ndarray):
            return self._with_plain(ops.Add, other)
        return self.paired(other, lambda x, y: x._with(ops.Add(), y), pads=True)

    def times(self, other: Self | Array) -> Self:
        if isinstance(other, np.ndarray):
            return self._with_plain(ops.Scale, other)
        pads = self.size == other.size or 1 not in (self.size, other.size)
        return self.paired(other, lambda x, y: x._with(ops.Multiply(), y), pads)

    def totals(self, gain: float) -> Self:
        *shape, length = self.shape
        write = partial(arrays.totals, length=length, gain=gain)
        if (self.size, gain) == (length, 1) and self.is_clean and not self._has_levels:
            write = partial(arrays.total_everywhere)
        return self._written(write, tuple(shape), lambda bound: bound * length * gain)

    def contracted(self, other: Self | Array) -> Self:
        is_matrix = isinstance(other, np.ndarray) and other.ndim == 2
        if not (is_matrix and (write := arrays.by_diagonals(self.layout, np.asarray(other)))):
            return super().contracted(other)
        gain = float(np.abs(other).sum(axis=1).max())
        return self._written(write, (*self.shape[:-1], len(other)), lambda bound: bound * gain)

    def mapped(self, curve: Callable[[Array], Array], name: str, within: Interval | None) -> Self:
        x = self if self.is_clean else self._placed(self.layout, self.shape)
        try:
            found = x._approximation(curve, name, within)
        except ParameterError as refusal:
            raise InputError(
                f"no polynomial serves {name} on that interval ({str(refusal).partition(';')[0]}); "
                "narrow it, and keep a divisor away from zero"
            ) from None
        if found is None:
            return x

        def write(build: GraphBuilder, packed: Packed) -> Packed:
            return Packed(function.on_interval(build, packed, *found), packed.layout, 1.0, 1.0)

        return x._written(write, self.shape, lambda _: found[0].unit)

    def paired(self, other: Self, combine: Callable[[Self, Self], Self], pads: bool) -> Self:
        """Part by part. With `pads`, the shorter of two vectors goes on with zeros, unless only
        array operations made one of them."""
        if pads and not (self.arrangement or other.arrangement):
            return combine(self, other)
        if pads and self.ndim == other.ndim == 1 and not (self.is_clean and other.is_clean):
            return combine(self._vector(), other._vector())
        shape = broadcast_shape(self.shape, other.shape)
        # Moving may take a level, which the one that has more can spare.
        stays = max(self, other, key=lambda x: (x.size, -getattr(x, "level", 0)))
        layout = arrays.widened(stays.layout, stays.shape, shape)
        x, y = (each._spread(layout, shape) for each in (self, other))
        parts = list(map(combine, x.parts(), y.parts()))
        return self._assembled(
            parts, Arrangement(shape, layout.positions), x.is_clean and y.is_clean
        )

    def with_parts(self, parts: Sequence[Self]) -> Self:
        own = self.arrangement
        return self._assembled(parts, own, self.is_clean) if own else parts[0]

    def _vector(self) -> Self:
        if not self.arrangement:
            return self
        if self.ndim > 1 or self.size > self.slots:
            raise InputError(
                f"only a vector of at most {self.slots} values rotates, and this has shape "
                f"{self.shape}; use np.roll"
            )
        (part,) = self._placed(arrays.fresh((self.size,), self.slots), self.shape).parts()
        return part._apply(ops.Rotate(0), [], self.size, self.is_complex)

    def _spread(self, layout: Layout, shape: tuple[int, ...]) -> Self:
        if np.array_equal(self.layout.positions, layout.positions):
            return self._assembled(
                self.parts(), Arrangement(shape, layout.positions), self.is_clean
            )
        return self._placed(layout, shape)

    def _placed(self, layout: Layout, shape: tuple[int, ...]) -> Self:
        elements = np.broadcast_to(np.arange(self.size).reshape(self.shape), shape).ravel()
        return self._written(partial(arrays.placed, elements=elements, layout=layout), shape)

    def _written(
        self,
        write: Callable[[GraphBuilder, Packed], Packed],
        shape: tuple[int, ...],
        reach: Callable[[float], float] = float,
    ) -> Self:
        if self._row < self.slots:
            raise InputError(
                f"integers in two rows of slots are no array; encrypt them with slots={self._row}"
            )
        build, layout = GraphBuilder(), self.layout
        nodes = tuple(build.input(self.slots, 1.0) for _ in range(layout.ciphertexts))
        y = write(build, Packed(nodes, layout, 1.0, 1.0, is_clean=self.is_clean))
        parts = self._run(build.graph, y.nodes, reach)
        return self._assembled(parts, Arrangement(shape, y.layout.positions), y.is_clean)

    def _steps(self, graph: ops.Graph, results: Sequence[int]) -> tuple[list[Self], list[Self]]:
        """The values of those nodes, and those that were watched."""
        values, watched = dict(enumerate(self.parts())), list[Self]()
        last_use = {i: at for at, node in enumerate(graph.nodes) for i in node.inputs}
        for index, node in enumerate(graph.nodes):
            if node.inputs:
                first, *others = (values[i] for i in node.inputs)
                values[index] = first._step(node.operation, others)
            watched += (values[index]._watched(each) for each in graph.ranges if each.node == index)
            for i in {i for i in node.inputs if last_use[i] == index}.difference(results):
                del values[i]
        return [values[i] for i in results], watched

    def _step(self, operation: ops.Operation, others: list[Self]) -> Self:
        if isinstance(operation, ops.Scale) and not isinstance(operation.weight, np.ndarray):
            operation = ops.Scale(self._factor(operation.weight))
        plain = getattr(operation, "weight", getattr(operation, "constant", 0.0))
        is_complex = np.iscomplexobj(plain) or any(x.is_complex for x in (self, *others))
        return self._apply(operation, others, self.length, is_complex)

    def _each(self, operation: ops.Operation) -> Self:
        return self.with_parts([part._step(operation, []) for part in self.parts()])

    def _with(self, operation: ops.Operation, other: Self) -> Self:
        length = max(self.length, other.length)
        return self._apply(operation, [other], length, self.is_complex or other.is_complex)

    def _with_plain(self, kind: type[ops.Add | ops.Scale], values: Array) -> Self:
        shape, x = broadcast_shape(self.shape, values.shape) if values.ndim else self.shape, self
        if shape != self.shape:
            x = self._spread(arrays.widened(self.layout, self.shape, shape), shape)
        # The padding stays as it is, unless it holds a scalar's copies.
        is_everywhere = kind is ops.Scale or not values.any() or not (x.is_clean or shape)
        if values.size == 1 and (is_everywhere or (x.size, x.arrangement) == (x.slots, None)):
            return x._each(kind(values.item()))
        flat = np.broadcast_to(values, shape).ravel()
        if not x.arrangement:
            return x._step(kind(padded(flat, x.slots)), [])
        rows = zip(x.parts(), x.layout.place(flat), strict=True)
        parts = [part._step(kind(row), []) for part, row in rows]
        return x._assembled(parts, x.arrangement, x.is_clean or kind is ops.Scale)

    def _factor(self, number: float | complex) -> Plain:
        is_large = self.plain_modulus and abs(number) > _LARGEST_FREE_FACTOR
        return np.array([number]) if is_large else number
