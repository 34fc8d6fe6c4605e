"""The few primitives from which every supported PyTorch operation is built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.fx.node import map_aggregate

from fheaccel.core.arrays import Array, Reals
from fheaccel.nn.linear_map import LinearMap
from fheaccel.nn.network import Activation, Affine, Layer, Network, Product, Shape, Value

# Models are traced on two samples: the fewest that show an operation mixing them.
SAMPLES = 2

Constant: TypeAlias = torch.Tensor | float
Operand: TypeAlias = Value | Constant


class Unsupported(Exception):
    """An operation that has no encrypted form. The message is the cure."""


class MixesSamples(Unsupported):
    def __init__(self) -> None:
        super().__init__(
            "it mixes the samples of a batch or moves the batch dimension, but each sample is "
            "evaluated alone; keep dimension 0 for the batch"
        )


def reals(constant: Operand) -> Reals:
    if isinstance(constant, Value):
        raise Unsupported("its weights depend on the input; make them parameters or constants")
    tensor = torch.as_tensor(constant, dtype=torch.float64 if type(constant) is float else None)
    if tensor.is_complex() or not tensor.isfinite().all():
        raise Unsupported("it has NaN, infinite or complex constants; use finite real ones")
    return np.array(tensor.detach().double().numpy())


def elements(value: Value) -> Array:
    """Each element's index in the flattened tensor."""
    return np.arange(value.size).reshape(value.shape)


@dataclass(frozen=True)
class Builder:
    """Adds the layers of one ATen call to a network."""

    network: Network
    name: str
    target: Callable[..., Any]
    shape: Shape  # Of one sample of the call's first result.

    def affine(
        self,
        terms: Sequence[tuple[Value, LinearMap]],
        constant: Reals | None = None,
        shape: Shape | None = None,
    ) -> Value:
        maps = tuple(linear for _, linear in terms)
        offset = np.zeros(maps[0].rows) if constant is None else constant.ravel()
        inputs = tuple(value.layer for value, _ in terms)
        shape = self.shape if shape is None else shape
        return self.network.add(Layer(Affine(maps, offset), inputs, shape, self.name))

    def product(self, left: Value, right: Value) -> Value:
        inputs = tuple(self._expand(value).layer for value in (left, right))
        return self.network.add(Layer(Product(), inputs, self.shape, self.name))

    def activation(self, x: Value, function: Callable[[Reals], Reals]) -> Value:
        return self.network.add(Layer(Activation(function), (x.layer,), x.shape, self.name))

    def weighted_sum(self, *terms: tuple[Operand, Constant]) -> Value:
        """The sum of operands times constants, all broadcast to the result's shape."""
        maps, constant = [], np.zeros(self.shape)
        for operand, weight in terms:
            if isinstance(operand, Value):
                maps.append((operand, self._broadcast(operand).scaled(self.spread(weight).ravel())))
            else:
                constant = constant + self.spread(operand) * self.spread(weight)
        return self.affine(maps, constant)

    def spread(self, constant: Operand) -> Reals:
        """A constant broadcast to one sample of the result."""
        return _same_for_all_samples(np.broadcast_to(reals(constant), (SAMPLES, *self.shape)))

    def rearrange(self, *args: Any, stride: tuple[int, int] = (1, 1), **kwargs: Any) -> Any:
        """Any call that only copies elements: running it on their labels shows where they go."""
        first_labels: dict[Value, int] = {}

        def labels(value: Value) -> torch.Tensor:
            used = sum(SAMPLES * known.size for known in first_labels)
            first = first_labels.setdefault(value, 1 + used)
            count = torch.arange(first, first + SAMPLES * value.size, dtype=torch.float64)
            return count.reshape(SAMPLES, *value.shape)

        def run(fill: Callable[[Value], torch.Tensor]) -> Any:
            def argument(x: Any) -> Any:
                if isinstance(x, torch.Tensor) and x.is_floating_point():
                    return x.double()
                return fill(x) if isinstance(x, Value) else x

            positional, named = map_aggregate((args, kwargs), argument)
            return self.target(*positional, **named)

        def result(labelled: torch.Tensor, blank: torch.Tensor) -> Value | torch.Tensor:
            constant = reals(blank)
            found = (reals(labelled) - constant).astype(np.int64)
            if not found.any():
                return blank
            if found.shape[:1] != (SAMPLES,):
                raise MixesSamples
            terms = []
            for value, first in first_labels.items():
                source = _source_within_sample(found - first, value.size)
                if (source >= 0).any():
                    linear = replace(LinearMap.gather(source, value.size), stride=stride)
                    terms.append((value, linear))
            return self.affine(terms, _same_for_all_samples(constant), found.shape[1:])

        labelled, blank = run(labels), run(lambda value: 0 * labels(value))
        if isinstance(labelled, torch.Tensor):
            return result(labelled, blank)
        return [result(*pair) for pair in zip(labelled, blank, strict=True)]

    def _broadcast(self, value: Value) -> LinearMap:
        if len(value.shape) != len(self.shape):
            raise MixesSamples
        return LinearMap.gather(np.broadcast_to(elements(value), self.shape), value.size)

    def _expand(self, value: Value) -> Value:
        return value if value.shape == self.shape else self.weighted_sum((value, 1.0))


def _same_for_all_samples(batch: Reals) -> Reals:
    if (batch != batch[0]).any():
        raise MixesSamples
    return np.asarray(batch[0])


def _source_within_sample(indices: Array, size: int) -> Array:
    """From indices into a whole batch of one tensor to indices into a sample, or -1."""
    indices = indices.reshape(SAMPLES, -1)
    present = (indices >= 0) & (indices < SAMPLES * size)
    source = np.where(present, indices % size, -1)
    strays = present & (indices // size != np.arange(SAMPLES)[:, None])
    if strays.any() or (source != source[0]).any():
        raise MixesSamples
    return np.asarray(source[0])
