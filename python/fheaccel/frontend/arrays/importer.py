"""From a NumPy function to the tensor IR, by calling it on stand-ins for one sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import numpy as np

from fheaccel.frontend import ir
from fheaccel.frontend.arrays.dispatch import COMPARISONS
from fheaccel.frontend.arrays.like import ArrayLike, Interval
from fheaccel.frontend.client_steps import ClientSteps
from fheaccel.frontend.linear_map import LinearMap, counting
from fheaccel.frontend.traced import Traced
from fheaccel.graph.preparation import Argument
from fheaccel.support.arrays import Array, broadcast_shape

_MOST_CALLS = 48  # In one function. Those that follow start another.


class _InSlots(BaseException):
    """The function speaks of slots, which the IR has not. Its own handlers must not stop this."""


@dataclass(frozen=True)
class _Curve:
    """An array as an element-wise function of an earlier one."""

    root: _View
    function: Callable[[Array], Array] = np.asarray
    kind: ir.Kind = ir.Kind.LINEAR
    calls: int = 0


@dataclass
class _Tape:
    network: ir.Network = field(default_factory=ir.Network)
    is_elementwise: bool = True  # It has only sums and products.


@dataclass(frozen=True, eq=False)
class _View(ArrayLike):
    """Some of a layer's elements."""

    tape: _Tape
    layer: int
    elements: Array
    curve: _Curve | None = None
    is_boolean: bool = False
    is_complex = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    def rotate(self, *args: Any, **options: Any) -> NoReturn:
        raise _InSlots

    bootstrap = rotate
    slots = property(rotate)

    def is_beside(self, other: object) -> bool:
        return isinstance(other, _View) and other.tape is self.tape

    def conjugate(self) -> Self:
        return self

    def picked(self, elements: Array) -> Self:
        self.tape.is_elementwise = False
        chosen = np.append(self.elements, -1)[elements]
        if elements.min() < 0:
            return self._affine([(self.layer, self._reading(chosen))], 0.0, elements.shape, "pad")
        curve = self.curve and replace(self.curve, root=self.curve.root.picked(elements))
        return replace(self, elements=np.asarray(chosen), curve=curve)

    def plus(self, other: Self | Array) -> Self:
        x, y = self._broadcast(other)
        terms = [(each.layer, each._reading()) for each in (x, y) if isinstance(each, _View)]
        total = self._affine(terms, 0.0 if isinstance(y, _View) else y, x.shape, "add")
        return x._noted(total, np.add, y, ir.Kind.LINEAR)

    def times(self, other: Self | Array) -> Self:
        x, y = self._broadcast(other)
        if isinstance(y, np.ndarray):
            scaled = [(x.layer, x._reading().scaled(y.ravel()))]
            product = self._affine(scaled, 0.0, x.shape, "multiply")
            return x._noted(product, np.multiply, y, ir.Kind.LINEAR)
        curve = x._joined(np.multiply, y, ir.Kind.POLYNOMIAL)
        if curve and curve.kind == ir.Kind.GENERAL:
            return replace(self._function(curve, "multiply"), curve=curve)
        left = x._whole()
        inputs = left, left if x._is(y) else y._whole()
        return replace(self._layer(ir.Product(), inputs, x.shape, "multiply"), curve=curve)

    def totals(self, gain: float) -> Self:
        self.tape.is_elementwise = False
        sums = LinearMap.sums(self.elements.reshape(-1, self.shape[-1]), self._columns)
        return self._affine([(self.layer, sums.scaled(gain))], 0.0, self.shape[:-1], "sum")

    def contracted(self, other: Self | Array) -> Self:
        (m, k), n = self.shape[-2:], other.shape[-2]
        stack = np.broadcast_shapes(self.shape[:-2], other.shape[:-2])
        left: Any = np.broadcast_to(self, (*stack, m, k))
        right = other if other.ndim == 2 else np.broadcast_to(other, (*stack, n, k))
        if isinstance(right, np.ndarray):
            _leave_if_complex(right)
            linear = LinearMap.along_last(right.reshape(-1, n, k), left.elements, self._columns)
            return self._affine([(self.layer, linear)], 0.0, (*stack, m, n), "matmul")
        if min(m, n, k) == 1:
            return super().contracted(other)
        sides: list[Any] = [np.broadcast_to(x, (*stack, r, k)) for x, r in ((left, m), (right, n))]
        inputs = [x._whole() for x in sides]
        return self._layer(
            ir.Contract((math.prod(stack), m, n, k)), inputs, (*stack, m, n), "matmul"
        )

    def mapped(
        self, function: Callable[[Array], Array], name: str, within: Interval | None
    ) -> Self:
        self.tape.is_elementwise, before = False, self._curve
        if before.calls >= _MOST_CALLS:
            before = _Curve(replace(self, curve=None))
        curve = _Curve(
            before.root, lambda x: function(before.function(x)), ir.Kind.GENERAL, before.calls + 1
        )
        # After a linear step, a corner lies where its polynomials are most precise.
        alone = _Curve(self, function) if before.kind == ir.Kind.LINEAR else curve
        return replace(self._function(alone, name), curve=curve, is_boolean=name in COMPARISONS)

    @property
    def _columns(self) -> int:
        return self.tape.network.layers[self.layer].size

    @property
    def _curve(self) -> _Curve:
        return self.curve or _Curve(self)

    def _is(self, other: _View) -> bool:
        return self.layer == other.layer and np.array_equal(self.elements, other.elements)

    def _broadcast(self, other: Self | Array) -> tuple[Self, Self | Array]:
        if isinstance(other, np.ndarray):
            _leave_if_complex(other)
        elif self.tape.is_elementwise and self.ndim == other.ndim == 1 and self.size != other.size:
            raise _InSlots  # The shorter goes on with zeros.
        shape = broadcast_shape(self.shape, other.shape)
        x, y = (
            each if each.shape == shape else np.broadcast_to(each, shape) for each in (self, other)
        )
        return x, y  # type: ignore[return-value]

    def _joined(self, ufunc: np.ufunc, other: _View | Array, kind: ir.Kind) -> _Curve | None:
        """If the other is one number, or a function of the same array."""
        own = self._curve
        if isinstance(other, np.ndarray):
            number = float(other.flat[0])
            second = None if np.ptp(other) else _Curve(own.root, lambda _: np.asarray(number))
        else:
            second = other._curve if other._curve.root._is(own.root) else None
        if second is None or (calls := own.calls + second.calls + 1) >= _MOST_CALLS:
            return None
        function = second.function
        kind = max(kind, own.kind, second.kind)
        return _Curve(own.root, lambda x: ufunc(own.function(x), function(x)), kind, calls)

    def _noted(self, result: Self, ufunc: np.ufunc, other: _View | Array, kind: ir.Kind) -> Self:
        return replace(result, curve=self._joined(ufunc, other, kind))

    def _function(self, curve: _Curve, name: str) -> Self:
        """Of each distinct element once."""
        distinct, places = np.unique(curve.root.elements, return_inverse=True)
        source = replace(curve.root, elements=distinct)._whole()
        shape = self.tape.network.layers[source].shape
        result = self._layer(ir.Function(curve.function), [source], shape, name.removeprefix("np."))
        return replace(result, elements=places.reshape(curve.root.shape))

    def _reading(self, elements: Array | None = None) -> LinearMap:
        return LinearMap.gather(self.elements if elements is None else elements, self._columns)

    def _whole(self) -> int:
        """A layer that has just its elements, in their order."""
        if (linear := self._reading()).is_elementwise:
            return self.layer
        return self._affine([(self.layer, linear)], 0.0, self.shape, "index").layer

    def _affine(
        self,
        terms: Sequence[tuple[int, LinearMap]],
        constant: Array | float,
        shape: ir.Shape,
        name: str,
    ) -> Self:
        inputs, maps = zip(*terms, strict=True)
        affine = ir.Affine(maps, np.broadcast_to(np.float64(constant), shape).ravel())
        return self._layer(affine, inputs, shape, name)

    def _layer(
        self, operation: ir.Operation, inputs: Sequence[int], shape: ir.Shape, name: str
    ) -> Self:
        layer = ir.Layer(operation, tuple(inputs), shape, name)
        index = self.tape.network.add(layer)
        return type(self)(self.tape, index, counting(layer.size).reshape(shape))


def _leave_if_complex(values: Array) -> None:
    if np.iscomplexobj(values):
        raise _InSlots


def trace(call: Callable[[list[Any]], Sequence[Any]], batches: list[Array]) -> Traced | None:
    """None for a function that only adds and multiplies vectors, or that speaks of their slots."""
    tape, arguments, views = _Tape(), [], []
    for index, batch in enumerate(batches):
        arguments.append(Argument(f"input {index}", shape := batch.shape[1:]))
        layer = tape.network.add(ir.Layer(ir.Input(index, True), (), shape, "input"))
        views.append(_View(tape, layer, counting(math.prod(shape)).reshape(shape)))
    try:
        for batch in batches:
            _leave_if_complex(batch)
        results = call(views)
    except _InSlots:
        return None
    if tape.is_elementwise:
        return None
    tape.network.outputs += [ir.Output(each._whole(), each.shape) for each in results]
    return Traced.of(tape.network.pruned(), ClientSteps(arguments), batches)
