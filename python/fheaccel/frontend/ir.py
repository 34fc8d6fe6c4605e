"""The tensor IR: a model as a few kinds of layer, each acting on one sample's flattened tensors."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TypeAlias

import numpy as np

from fheaccel.circuits.approximation.fitting import FINEST_RELU
from fheaccel.frontend.linear_map import LinearMap
from fheaccel.graph.ops import Scaling, finished, through
from fheaccel.support.arrays import Array

Shape: TypeAlias = tuple[int, ...]


class Kind(IntEnum):
    """Of an element-wise expression. Only a general one needs a Function."""

    LINEAR, POLYNOMIAL, GENERAL = range(3)


@dataclass(frozen=True, eq=False)
class Input:
    """What the client encrypts: the result of a step of its preparation."""

    step: int
    # An argument is sent once, as it is. The rest the client lays out as each reader wants it.
    is_argument: bool
    scaling: Scaling | None = None


@dataclass(frozen=True, eq=False)
class State(Input):
    """What stays on the server between calls. Its `step` is the number of a cache."""


@dataclass(frozen=True, eq=False)
class Affine:
    """A constant plus one linear map of each input."""

    maps: tuple[LinearMap, ...]
    constant: Array


@dataclass(frozen=True, eq=False)
class Product:
    """The element-wise product of two inputs of one size."""


@dataclass(frozen=True, eq=False)
class Function:
    """Any element-wise function."""

    function: Callable[[Array], Array]
    degrees: tuple[int, ...] = FINEST_RELU  # Of the stages at a corner.


@dataclass(frozen=True, eq=False)
class Contract:
    """y[b, m, n] is the sum over k of left[b, m, k] * right[b, n, k]."""

    sizes: tuple[int, int, int, int]  # Of b, m, n and k.
    # Whether right's mean over n is subtracted. A softmax over n is blind to that.
    is_centred: bool = False
    # The cache that right begins. A third input is then 1 at the tokens that belong in it.
    cache: int | None = None


@dataclass(frozen=True, eq=False)
class Attend:
    """One token's Contract with a cache c[head, token, feature], which first gains its row.

    The inputs are the other factor, the row, the State, and 1 at the token's position. The sum is
    over the features, or if it `mixes`, over the tokens.
    """

    sizes: tuple[int, int, int]
    mixes: bool


@dataclass(frozen=True, eq=False)
class Softmax:
    """Over each run of `length` elements. A second input is 1 where they count, and 0 elsewhere."""

    length: int
    heads: int = 1  # Equal parts of the tensor, each with ranges of its own.
    visible: Array | None = None  # In place of a second input.


@dataclass(frozen=True, eq=False)
class Normalise:
    """Each run of `length` elements as by LayerNorm, or if not `is_centred`, RMSNorm."""

    length: int
    epsilon: float
    is_centred: bool


@dataclass(frozen=True, eq=False)
class Refused:
    """It has no encrypted form, which matters only if an output depends on it."""

    cause: str | None  # None if it only follows another.


Operation: TypeAlias = (
    Input | Affine | Product | Function | Contract | Attend | Softmax | Normalise | Refused
)


def relu(x: Array) -> Array:
    return np.asarray(np.maximum(x, 0))


@dataclass(frozen=True, eq=False)
class Layer:
    operation: Operation
    inputs: tuple[int, ...]
    shape: Shape  # Only the layout depends on more than its product.
    name: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Output:
    layer: int
    shape: Shape
    batch_axis: int = 0  # Where PyTorch's result has the samples.
    finish: str | None = None  # What the client does to the layer's result.
    finish_axis: int = 0
    table: Array | None = None  # That the client multiplies it by.

    def result(self, values: Mapping[int, Array], is_finished: bool = True) -> Array:
        batch = through(self.table, values[self.layer].reshape(-1, *self.shape))
        return finished(batch, self.finish, self.finish_axis) if is_finished else batch


@dataclass(eq=False)
class Network:
    """Layers in an order in which they can run. A layer is named by its index."""

    layers: list[Layer] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    dtype: type[np.floating] = np.float64  # That it is evaluated in.

    def add(self, layer: Layer) -> int:
        self.layers.append(layer)
        return len(self.layers) - 1

    @property
    def inputs(self) -> dict[int, Input]:
        layers = enumerate(self.layers)
        return {i: each.operation for i, each in layers if isinstance(each.operation, Input)}

    def count_uses(self) -> Counter[int]:
        uses = Counter(index for layer in self.layers for index in layer.inputs)
        uses.update(output.layer for output in self.outputs)
        return uses

    def readers(self) -> list[list[Layer]]:
        found: list[list[Layer]] = [[] for _ in self.layers]
        for layer in self.layers:
            for index in layer.inputs:
                found[index].append(layer)
        return found

    def last_uses(self) -> dict[int, int]:
        """The last layer that reads each one, or for an output a layer beyond them all."""
        last = {source: index for index, layer in enumerate(self.layers) for source in layer.inputs}
        return last | {output.layer: len(self.layers) for output in self.outputs}

    def pruned(self) -> Network:
        """The inputs first, and then only what the outputs depend on."""
        inputs = self.inputs
        used = {output.layer for output in self.outputs}
        used |= {index for index, each in inputs.items() if each.is_argument}
        for index in reversed(range(len(self.layers))):
            if index in used:
                used.update(self.layers[index].inputs)
        return self.only(sorted(used, key=lambda index: (index not in inputs, index)))

    def only(self, order: Iterable[int]) -> Network:
        moved = {old: new for new, old in enumerate(order)}
        kept = (self.layers[index] for index in moved)
        return Network(
            [replace(layer, inputs=tuple(moved[i] for i in layer.inputs)) for layer in kept],
            [replace(output, layer=moved[output.layer]) for output in self.outputs],
            self.dtype,
        )
