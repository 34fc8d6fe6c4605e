"""A model or a function with its calibration data, from which graphs are made and checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fheaccel.graph.ops import Graph
from fheaccel.support.arrays import Array, cell

_FAR = 100  # Times the spread of a column's middle values.


@dataclass(frozen=True)
class Tuning:
    errors: tuple[float, ...] | None = None  # That ReLUs may add to each output.
    spends_slack: bool = False  # Whether they may then be coarser than usual.
    is_wide: bool = False  # Whether ranges are wider where the calibration has few values.
    tolerance: float = 1.0  # Of the other polynomials, over the usual.
    scale_bits: int = 0  # The least.


class Source(Protocol):
    @property
    def batches(self) -> Sequence[Array]:
        """The calibration data, for each argument."""

    @property
    def outputs(self) -> Sequence[Array]:
        """Each one's values on that, or a sample of them."""

    @property
    def sizes(self) -> Sequence[int]:
        """Of each output, for one sample."""

    @property
    def finishes(self) -> Sequence[str | None]:
        """What the client does last to each output. Results and errors are those before it."""

    @property
    def approximates(self) -> bool:
        """Whether a tuning can change its graph."""

    @property
    def compares(self) -> bool:
        """Whether its last graph has a step, which raises very near its threshold."""

    def graph(self, tuning: Tuning) -> Graph: ...

    def results(self, rows: Array) -> Sequence[Array]:
        """The exact ones, with the samples first."""

    def strained(self, count: int) -> tuple[Sequence[Array], Sequence[Array]] | None:
        """Inputs somewhat beyond the calibration's and their results, if errors can grow there."""

    def continued(self, rows: Array) -> tuple[Array, Sequence[Array], Array] | None:
        """If its graph has a step: which of the rows have room for one, its inputs, its results."""


def outlier(batches: Sequence[Array]) -> str | None:
    """The value that lies farthest from the others of its column, if it is far."""
    found = []
    for argument, batch in enumerate(batches):
        if batch.dtype.kind != "b" and len(batch) > 4:
            low, middle, high = np.percentile(batch.real, [25, 50, 75], axis=0)
            distances = np.abs(batch.real - middle) / np.where(high > low, high - low, np.inf)
            index = np.unravel_index(distances.argmax(), batch.shape)
            place = cell(index, argument if batches[1:] else None)
            found.append((distances[index], f"{place} holds {batch[index]:g}"))
    distance, text = max(found, default=(0, ""))
    return text if distance > _FAR else None
