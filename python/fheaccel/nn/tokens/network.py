"""A model whose tensors have a row for each token, and whose weights treat all tokens alike."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from fheaccel.core.arrays import Array, Reals, next_power_of_two


@dataclass(frozen=True, eq=False)
class Term:
    """An affine map of a layer's result. Its user scales it, so that it takes only one level."""

    layer: int
    weight: Array  # A gain for each feature, or a matrix from the layer's features to these.
    constant: Array  # One row, or one for each token.
    name: str

    @staticmethod
    def of(layer: int, width: int, name: str) -> Term:
        return Term(layer, np.ones(width, np.float32), np.zeros((1, width)), name)

    @property
    def width(self) -> int:
        return len(self.weight)

    @property
    def is_dense(self) -> bool:
        return self.weight.ndim == 2

    @property
    def matrix(self) -> Array:
        return self.weight if self.is_dense else np.diag(self.weight)

    def select(self, features: Array) -> Term:
        """A feature of -1 is zero."""
        if np.array_equal(features, np.arange(self.width)):
            return self
        picked = replace(self, weight=self.matrix[features], constant=self.constant[:, features])
        return picked.scaled(features >= 0)

    def scaled(self, gain: Array | float) -> Term:
        weight = (self.weight.T * gain).T.astype(np.float32)
        return replace(self, weight=weight, constant=self.constant * gain)

    def shifted(self, constant: Array | float) -> Term:
        return replace(self, constant=self.constant + constant)

    def then(self, matrix: Array, name: str) -> Term:
        weight = matrix @ self.weight if self.is_dense else matrix * self.weight
        return Term(self.layer, weight.astype(np.float32), self.constant @ matrix.T, name)

    def apply(self, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        mapped = rows @ self.weight.T if self.is_dense else rows * self.weight
        return np.asarray(mapped.reshape(*x.shape[:-1], -1) + self.constant.astype(x.dtype))


@dataclass(frozen=True)
class Source:
    pass


@dataclass(frozen=True)
class Sum:
    pass


@dataclass(frozen=True)
class Product:
    pass


@dataclass(frozen=True)
class Activation:
    function: Callable[[Reals], Reals]


@dataclass(frozen=True)
class InversePower:
    """Of positive values: the reciprocal, or the inverse square root."""

    exponent: float


@dataclass(frozen=True)
class Normalise:
    """LayerNorm without its weights, or if not `centred`, RMSNorm."""

    epsilon: float
    centred: bool


@dataclass(frozen=True)
class Softmax:
    """Over a token's features, which have a mean of zero."""


@dataclass(frozen=True)
class SumTokens:
    """Every row is the sum over the tokens."""


@dataclass(frozen=True)
class Scores:
    """For each head, every token's first term times every token's second: a matrix of pairs."""

    width: int  # Of a head; a power of two.
    softmax: bool
    masked: bool  # Whether padding is left out of the softmax.


@dataclass(frozen=True)
class Mix:
    """For each head, that layer's matrix of pairs times the term."""

    scores: int


Operation: TypeAlias = (
    Source
    | Sum
    | Product
    | Activation
    | InversePower
    | Normalise
    | Softmax
    | SumTokens
    | Scores
    | Mix
)


@dataclass(frozen=True, eq=False)
class Layer:
    operation: Operation
    terms: tuple[Term, ...]
    width: int
    name: str

    @property
    def inputs(self) -> list[int]:
        mixed = [self.operation.scores] if isinstance(self.operation, Mix) else []
        return [term.layer for term in self.terms] + mixed


@dataclass(frozen=True, eq=False)
class Output:
    """Where each element of a result is: a token and a feature, or a token, a head and a token."""

    layer: int
    places: tuple[Array, ...]


@dataclass(eq=False)
class Network:
    """Layers in an order in which they can run, after the one source."""

    count: int  # Of tokens.
    layers: list[Layer] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    real_in_mask: bool | None = None

    @property
    def rows(self) -> int:
        return next_power_of_two(self.count)

    def add(self, operation: Operation, terms: tuple[Term, ...], name: str) -> Term:
        self.layers.append(Layer(operation, terms, terms[0].width, name))
        return Term.of(len(self.layers) - 1, terms[0].width, name)
