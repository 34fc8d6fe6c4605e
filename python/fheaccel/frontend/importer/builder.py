"""The few primitives from which every ATen operation is built."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch

from fheaccel.frontend import ir
from fheaccel.frontend.importer.client import ClientViews
from fheaccel.frontend.importer.values import (
    Batch,
    Constant,
    Operand,
    View,
    common_batch,
    expanded,
    reals,
    shape_of,
    tensor_of,
)
from fheaccel.frontend.linear_map import LinearMap, counting, uniform
from fheaccel.graph.preparation import REAL, Argument
from fheaccel.support.arrays import Array

_F = TypeVar("_F", bound=Callable[..., Any])
# By the name of an ATen operation. Each takes a Builder, and then the operation's own arguments.
CONVERTERS: dict[str, Callable[..., Any]] = {}


def converts(names: str) -> Callable[[_F], _F]:
    def register(converter: _F) -> _F:
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        return converter

    return register


@dataclass(frozen=True)
class Builder:
    """Adds the layers of one ATen call to a network. Shapes are PyTorch's, with all the samples."""

    network: ir.Network
    client: ClientViews
    name: str = "input"
    target: Callable[..., Any] = torch.clone
    shape: tuple[int, ...] = ()  # Of the call's first result.
    tables: frozenset[str] = frozenset()  # The learned tensors that its constants come from.
    _sent: dict[int, int] = field(default_factory=dict)  # The input layer of each client's step.

    def layer(
        self, operation: ir.Operation, inputs: Sequence[int], batch: Batch, shape: Sequence[int]
    ) -> View:
        """`shape` is one sample's."""
        own = tuple(n for axis, n in enumerate(shape) if axis != batch.axis or n > 1)
        index = self.network.add(ir.Layer(operation, tuple(inputs), own, self.name))
        size = math.prod(shape)
        return View(index, size, batch.labels(counting(size).reshape(shape), size))

    def encrypted(self, x: View) -> View:
        """The client encrypts what it has computed as soon as the server needs it."""
        if not x.at_client:
            return x
        x = self.client.compact(x)
        if x.source not in self._sent:
            self._sent[x.source] = self.network.add(
                ir.Layer(ir.Input(x.source, False), (), _unrepeated_shape(x), "input")
            )
        return replace(x, source=self._sent[x.source], at_client=False)

    def at_client(self, x: Operand) -> View | None:
        """If it is there, or is only part of an argument."""
        if not isinstance(x, View) or x.at_client:
            return x if isinstance(x, View) else None
        source = self.network.layers[x.source].operation
        if isinstance(source, ir.Input):
            return replace(x.plain(), source=source.step, at_client=True)
        return None

    def argument(self, index: int, argument: Argument, dtype: torch.dtype) -> View:
        shape = 1, *argument.shape
        if argument.kind != REAL:
            return replace(self.client.view(index, Batch.first(), shape, shape), dtype=dtype)
        named = replace(self, name=argument.name)
        return named.layer(ir.Input(index, True), (), Batch.first(), shape)

    def affine(
        self,
        terms: Sequence[tuple[int, LinearMap]],
        batch: Batch,
        shape: Sequence[int],
        constant: Array | float = 0.0,
    ) -> View:
        """A sum of maps of layers, for one sample of that shape."""
        size = math.prod(shape)
        constant = np.asarray(constant, np.float64)
        flat = np.broadcast_to(constant, shape).ravel() if np.ptp(constant) else None
        offset = uniform(constant.flat[0], size) if flat is None else flat
        inputs, maps = zip(*terms, strict=True)
        return self.layer(ir.Affine(maps, offset), inputs, batch, shape)

    def whole(self, x: View) -> int:
        """A layer that has one sample's elements, in their order."""
        x = self.encrypted(x)
        if (linear := LinearMap.gather(x.elements, x.size)).is_elementwise:
            return x.source
        return self.affine([(x.source, linear)], x.batch, x.elements.shape).source

    def weighted_sum(self, *terms: tuple[Operand, Constant]) -> Any:
        """The sum of operands times constants. It is a constant if they all are."""
        shape = shape_of(*(each for term in terms for each in term))
        views = [(self._spread(x, shape), weight) for x, weight in terms if isinstance(x, View)]
        constants = [(x, weight) for x, weight in terms if not isinstance(x, View)]
        if not views:
            return sum(tensor_of(x) * tensor_of(weight) for x, weight in constants)
        batch, own = common_batch([x for x, _ in views]), views[0][0].elements.shape
        maps = []
        for x, weight in views:
            gain = batch.own(reals(weight), len(shape))
            gains = np.broadcast_to(gain, own).ravel() if np.ptp(gain) else gain.flat[0]
            maps.append((x.source, LinearMap.gather(x.elements, x.size).scaled(gains)))
        constant = sum((reals(x) * reals(weight) for x, weight in constants), np.zeros(()))
        return self.affine(maps, batch, own, batch.own(np.asarray(constant), len(shape)))

    def add(self, left: Operand, right: Operand, alpha: Constant = 1.0) -> Any:
        return self.weighted_sum((left, 1.0), (right, alpha))

    def multiply(self, left: Operand, right: Operand) -> Any:
        if not isinstance(right, View):
            return self.weighted_sum((left, right))
        if not isinstance(left, View):
            return self.weighted_sum((right, left))
        x, y = (self._spread(each, shape_of(left, right)) for each in (left, right))
        if x.is_same(y):
            return self._elementwise(ir.Product(), x, operands=2)
        inputs = self.whole(x), self.whole(y)
        return self.layer(ir.Product(), inputs, common_batch([x, y]), x.elements.shape)

    def function(self, x: View, function: Callable[[Array], Array]) -> View:
        return self._elementwise(ir.Function(function), self.encrypted(x))

    def total(self, x: View, axes: Sequence[int], gain: float = 1.0) -> View:
        """The sum over some axes, which it keeps."""
        x, axes = self.encrypted(x), sorted({axis % x.ndim for axis in axes})
        x.batch.require_outside(axes, x.ndim)
        shape = [1 if axis in axes else n for axis, n in enumerate(x.elements.shape)]
        count = math.prod(shape)
        source = np.moveaxis(x.elements, axes, range(-len(axes), 0)).reshape(count, -1)
        sums = LinearMap.sums(source, x.size, len(axes) > 1)
        return self.affine([(x.source, sums.scaled(gain))], x.batch, shape)

    def mean(self, x: View, axes: Sequence[int]) -> View:
        return self.total(x, axes, 1 / math.prod(x.shape[axis] for axis in axes))

    def _spread(self, x: View, shape: Sequence[int]) -> View:
        spread = expanded(self.encrypted(x.plain()), shape)
        assert isinstance(spread, View)
        return spread

    def _elementwise(self, operation: ir.Operation, x: View, operands: int = 1) -> View:
        """On each of its distinct elements once, wherever the view has put them."""
        used = np.bincount(x.elements.ravel(), minlength=x.size) > 0
        if not used.all():
            first = np.sort(np.unique(x.elements, return_index=True)[1])
            picked = x.elements.ravel()[first]
            shape = x.elements.shape if len(picked) == x.elements.size else (1, len(picked))
            batch = x.batch if len(picked) == x.elements.size else Batch.first()
            source = self.affine(
                [(x.source, LinearMap.gather(picked, x.size))], batch, shape
            ).source
            places = np.zeros(x.size, np.int32)
            places[picked] = np.arange(len(picked))
            x = View(source, len(picked), x.batch.labels(places[x.elements], len(picked)))
        shape = self.network.layers[x.source].shape
        index = self.network.add(ir.Layer(operation, (x.source,) * operands, shape, self.name))
        return View(index, x.size, x.labels)


def _unrepeated_shape(x: View) -> tuple[int, ...]:
    elements = x.elements
    changing = (axis for axis in range(x.ndim) if (elements != elements.take([0], axis)).any())
    return tuple(elements.shape[axis] for axis in changing)
