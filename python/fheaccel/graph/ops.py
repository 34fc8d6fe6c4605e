"""A computation on ciphertexts, before levels are assigned."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
from scipy import special

from fheaccel.circuits.linear.correlation import Skew
from fheaccel.circuits.linear.interleaving import Interleaved
from fheaccel.graph.matrix import FactoredMatrix, HybridMatrix, RowMatrix
from fheaccel.graph.preparation import Preparation
from fheaccel.support.arrays import Array, Plain, Reals


@dataclass(frozen=True, eq=False)
class Input:
    """The next ciphertext that the client sends."""


@dataclass(frozen=True, eq=False)
class Keep:
    """Leaves its input with the server, for the next step of a conversation. Takes no level."""

    index: int
    level: int


@dataclass(frozen=True, eq=False)
class Recall:
    """What the last step kept under the same index."""

    index: int
    level: int


@dataclass(frozen=True, eq=False)
class Expand:
    """Completes an input of which one coefficient in `stride` was sent. Only transit writes it."""

    stride: int


@dataclass(frozen=True, eq=False)
class Add:
    """The sum of any number of inputs and a constant. Takes no level."""

    constant: Plain = 0.0


@dataclass(frozen=True, eq=False)
class Scale:
    """The product with a cleartext. Takes one level, or none for a whole number."""

    weight: Plain


@dataclass(frozen=True, eq=False)
class Multiply:
    """The product of two inputs. Takes one level."""


@dataclass(frozen=True, eq=False)
class Rotate:
    steps: int


@dataclass(frozen=True, eq=False)
class Conjugate:
    pass


@dataclass(frozen=True, eq=False)
class SumRotations:
    """The sum of each input rotated by its steps. Only the key-switch pass writes it."""

    steps: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Linear:
    """From `matrix.columns` slots to `matrix.rows` slots. Takes one level."""

    matrix: FactoredMatrix | RowMatrix | HybridMatrix | Skew | Interleaved
    fold: int = 0  # Unless 0, its input is real, and diagonals this far apart are taken as one.
    span: int = 0  # As a schedule's.


@dataclass(frozen=True, eq=False)
class Correlate:
    """A product of two matrices for each head, as in circuits.correlation. Takes two levels."""

    skew: Skew
    transposed: bool
    is_folded: bool = False  # Whether two shifts are taken as one complex product.


@dataclass(frozen=True, eq=False)
class Polynomial:
    """Chebyshev series applied one after another, each to values in [-1, 1].

    A stage of degree d takes d.bit_length() levels. With `times_input` the result is multiplied
    by the input, which costs no further level but needs at least two stages.
    """

    stages: tuple[Reals, ...]
    times_input: bool = False


@dataclass(frozen=True, eq=False)
class Bootstrap:
    bound: float  # The largest magnitude going in.
    is_complex: bool
    level: int | None = None  # The most that it need leave.
    leads_pair: bool = False  # Whether it shares its work with the step after it.


@dataclass(frozen=True, eq=False)
class Watch:
    """Near zero where a value is within `quiet`, and `gain` or more from `limit` on."""

    levels: int
    quiet: float
    limit: float
    gain: float = 1.0


@dataclass(frozen=True, eq=False)
class Probe:
    """A bootstrap's result less its input, times random weights of about `gain`."""

    gain: float
    seed: int
    is_complex: bool


@dataclass(frozen=True, eq=False)
class Pack:
    """Each input's sum over the slots of each of `width` samples, in one ciphertext."""

    width: int = 1


Operation: TypeAlias = (
    Input
    | Keep
    | Recall
    | Expand
    | Add
    | Scale
    | Multiply
    | Rotate
    | Conjugate
    | SumRotations
    | Linear
    | Correlate
    | Polynomial
    | Bootstrap
    | Watch
    | Probe
    | Pack
)
# An index and a count for each of some nested streams, outermost first.
Stream: TypeAlias = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Node:
    operation: Operation
    inputs: tuple[int, ...]
    slots: int  # A power of two. Only Linear and Pack change it.
    bound: float  # The largest magnitude in any slot, with calibration's margin.
    name: str  # The user's name for the layer, for progress and errors.
    is_complex: bool = False
    stream: Stream = ()
    # Levels that the inputs should have, because what follows is a poor place to bootstrap.
    reserve: int = 0


@dataclass(frozen=True)
class Range:
    """What follows is right only while a node's slots are within the limit."""

    node: int
    usual: float  # The largest magnitude that calibration gives it.
    limit: float
    since: int  # The polynomial that needs it is the first from this node on.


@dataclass(frozen=True)
class LayerFacts:
    name: str
    low: float
    high: float
    error: float | None  # Its share of the outputs' squared error.


@dataclass(frozen=True, eq=False)
class Scaling:
    """A client encrypts each element less its centre, over its spread."""

    centres: Array
    spreads: Array

    def apply(self, batch: Array) -> Array:
        return np.asarray((batch.reshape(len(batch), -1) - self.centres) / self.spreads)


SIGMOID, SOFTMAX = "sigmoid", "softmax"
# The most that each changes by, for errors of 1 in its input.
STEEPEST = {None: 1.0, SIGMOID: 0.25, SOFTMAX: 0.5}
THRESHOLD = "'s threshold"  # Ends the name of a comparison's witness.


def finished(batch: Array, finish: str | None, axis: int) -> Array:
    """What a client does last. The axis is one of a sample's."""
    if finish is None:
        return batch
    return np.asarray(
        special.expit(batch) if finish == SIGMOID else special.softmax(batch, axis + 1)
    )


def through(table: Array | None, batch: Array) -> Array:
    """The products with each row of a table, in the model's own precision."""
    if table is None:
        return batch
    rows = batch.reshape(-1, table.shape[1]).astype(table.dtype) @ table.T
    return np.asarray(rows.reshape(*batch.shape[:-1], -1), batch.dtype)


@dataclass(frozen=True, eq=False)
class Port:
    """How one sample of an input or output tensor lies in ciphertexts."""

    shape: tuple[int, ...]
    nodes: tuple[int, ...]
    slots: int  # Of each ciphertext.
    positions: Array  # Of each element, in the ciphertexts' slots laid end to end.
    unit: float  # The element is its slot times this.
    bound: float  # The largest magnitude of an element, with calibration's margin.
    is_complex: bool = False
    batch_axis: int = 0  # Where a batch of them has its samples.
    scaling: Scaling | None = None  # Of an input, before its unit and its bound.
    finish: str | None = None  # Of an output, after them.
    finish_axis: int = 0
    table: Array | None = None  # Of an output: embeddings, which the client multiplies it by.

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.shape if self.table is None else (*self.shape[:-1], len(self.table))

    def scaled(self, batch: Array) -> Array:
        """With a row for each sample."""
        return self.scaling.apply(batch) if self.scaling else batch.reshape(len(batch), -1)

    def pack(self, batch: Array) -> Array:
        """From (samples, *shape) to (ciphertexts, samples, slots)."""
        packed = np.zeros((len(batch), len(self.nodes) * self.slots), np.result_type(batch, 1.0))
        packed[:, self.positions] = self.scaled(batch) / self.unit
        return packed.reshape(len(batch), len(self.nodes), self.slots).swapaxes(0, 1)

    def unpack(self, packed: Array) -> Array:
        slots = packed.swapaxes(0, 1).reshape(packed.shape[1], -1)
        batch = np.asarray(slots[:, self.positions] * self.unit).reshape(-1, *self.shape)
        return through(self.table, batch)


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run. A node is named by its index."""

    nodes: list[Node] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    preparation: Preparation | None = None  # Unless the arguments are its ports, as they are.
    scale_bits: int = 40  # The least that leaves the noise well below its approximations' errors.
    layers: tuple[LayerFacts, ...] = ()
    ranges: list[Range] = field(default_factory=list)  # Those that nothing proves. Not stored.
    is_model: bool = False  # Then only its outputs' error counts, not each step's. Not stored.
    step: Graph | None = None  # A language model's, for each further token. Not stored.

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def renumbered(self, moved: Sequence[int]) -> Graph:
        """With its ports at their nodes' new places."""

        def ports(old: list[Port]) -> list[Port]:
            return [replace(port, nodes=tuple(moved[i] for i in port.nodes)) for port in old]

        return replace(self, inputs=ports(self.inputs), outputs=ports(self.outputs))
