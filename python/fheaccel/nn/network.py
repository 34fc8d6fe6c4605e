"""A model as four kinds of layer, each acting on one sample's flattened tensors."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from fheaccel.circuits.approximations import FINEST_RELU
from fheaccel.core.arrays import Reals
from fheaccel.nn.linear_map import LinearMap

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Source:
    """The model's next input."""


@dataclass(frozen=True, eq=False)
class Affine:
    """A constant plus one linear map of each input."""

    maps: tuple[LinearMap, ...]
    constant: Reals


@dataclass(frozen=True, eq=False)
class Product:
    """The element-wise product of two inputs of one size."""


@dataclass(frozen=True, eq=False)
class Activation:
    """An element-wise function. It maps 0 to 0, so that unused slots stay empty."""

    function: Callable[[Reals], Reals]
    degrees: tuple[int, ...] = FINEST_RELU  # Of a ReLU's stages, unless max_error lowers them.


def relu(x: Reals) -> Reals:
    return np.maximum(x, 0.0)


@dataclass(frozen=True, eq=False)
class Layer:
    operation: Source | Affine | Product | Activation
    inputs: tuple[int, ...]
    shape: Shape  # Only the layout depends on more than its product.
    name: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Value:
    """A layer's result, seen in a shape that leaves the batch dimension out."""

    layer: int
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Network:
    """Layers in an order in which they can run, sources first. A layer is named by its index."""

    layers: list[Layer] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def add(self, layer: Layer) -> Value:
        self.layers.append(layer)
        return Value(len(self.layers) - 1, layer.shape)

    def count_uses(self) -> Counter[int]:
        uses = Counter(index for layer in self.layers for index in layer.inputs)
        uses.update(output.layer for output in self.outputs)
        return uses

    def last_uses(self) -> dict[int, int]:
        """The last layer that reads each one, or for an output a layer beyond them all."""
        last = {source: index for index, layer in enumerate(self.layers) for source in layer.inputs}
        return last | {output.layer: len(self.layers) for output in self.outputs}
