"""Linear maps between slot vectors, stored about as compactly as the layers they come from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from scipy import sparse

from fheaccel.circuits.correlation import Skew
from fheaccel.core.arrays import Array


@dataclass(frozen=True, eq=False)
class Factor:
    """y[g, o, p] = sum over k of weight[g, o, k] * x[source[g, k, p]], with y flattened.

    A source of -1 reads zero. Convolutions, dense layers, pooling, per-element gains, slicing,
    padding and changes of layout all have this form.
    """

    weight: Array
    source: Array
    columns: int

    @staticmethod
    def gather(source: Array, columns: int) -> Factor:
        return Factor(np.ones((1, 1, 1)), source.astype(np.int32).reshape(1, 1, -1), columns)

    @staticmethod
    def gain(gains: Array) -> Factor:
        source = np.arange(gains.size, dtype=np.int32).reshape(-1, 1, 1)
        return Factor(gains.astype(np.float64).reshape(-1, 1, 1), source, gains.size)

    @property
    def rows(self) -> int:
        return int(self.weight.shape[0] * self.weight.shape[1] * self.source.shape[2])

    def apply(self, batch: Array) -> Array:
        """Maps each row of `batch`."""
        padded = np.concatenate([batch, np.zeros((len(batch), 1), batch.dtype)], axis=1)
        patches = padded.take(self.source, axis=1)
        product = self.weight * patches if self.weight.shape[2] == 1 else self.weight @ patches
        return np.asarray(product).reshape(len(batch), -1)

    def reached(self, columns: Array) -> Array:
        """A mask of the rows that may read one of the columns in a mask."""
        reading = np.append(columns, False)[self.source].any(axis=1)
        return np.repeat(reading, self.weight.shape[1], axis=0).ravel()

    def to_sparse(self, rows: Array, columns: Array) -> sparse.csr_array:
        """At least the entries in both masks. Between two of a wide layer's many ciphertexts, those
        are a small part of them all."""
        wanted = rows.reshape(*self.weight.shape[:2], -1)
        g, o, p = (np.flatnonzero(wanted.any(axis=axes)) for axes in ((1, 2), (0, 2), (0, 1)))
        source = self.source.take(g, axis=0).take(p, axis=2)
        live = np.append(columns, False)[source]
        k = np.flatnonzero(live.any(axis=(0, 2)))
        shape = (len(g), len(o), len(p), len(k))
        weights = np.broadcast_to(self.weight[np.ix_(g, o, k)][:, :, None], shape)
        sources = np.broadcast_to(np.where(live, source, -1)[:, k].swapaxes(1, 2)[:, None], shape)
        present = (sources >= 0) & (weights != 0)
        counts = np.zeros(wanted.shape, np.int32)
        counts[np.ix_(g, o, p)] = present.sum(axis=3)
        starts = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
        return sparse.csr_array(
            (weights[present], sources[present], starts), shape=(self.rows, self.columns)
        )


@dataclass(frozen=True, eq=False)
class FactoredMatrix:
    """Factors applied first to last. Its rows and its columns each number a power of two."""

    factors: tuple[Factor, ...]

    @property
    def rows(self) -> int:
        return self.factors[-1].rows

    @property
    def columns(self) -> int:
        return self.factors[0].columns

    @property
    def period(self) -> int:
        return max(self.rows, self.columns)

    def apply(self, batch: Array) -> Array:
        return reduce(lambda values, factor: factor.apply(values), self.factors, batch)

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """The diagonals that are not zero; the cost of the map grows with their number."""
        present = np.flatnonzero(np.bincount(self._entries()[0] + self._cycle // 2))
        return tuple((present - self._cycle // 2).tolist())

    def diagonals(self) -> Array:
        """One row for each offset. They take far more room than the factors, so none is kept."""
        offsets, positions, values = self._entries()
        row_of_offset = np.zeros(self._cycle, np.int32)
        row_of_offset[list(self.offsets)] = np.arange(len(self.offsets))
        diagonals = np.zeros((len(self.offsets), self.period))
        diagonals[row_of_offset[offsets], positions] = values
        return diagonals

    @property
    def _cycle(self) -> int:
        """Offsets count modulo this."""
        return min(self.rows, self.columns)

    def _product(self) -> sparse.csr_array:
        live = [np.ones(self.columns, bool)]
        for factor in self.factors[:-1]:
            live.append(factor.reached(live[-1]))
        product = sparse.csr_array(sparse.identity(self.rows))
        for factor, columns in zip(self.factors[::-1], live[::-1], strict=True):
            rows = np.zeros(factor.rows, bool)
            rows[product.indices] = True
            product = product @ factor.to_sparse(rows, columns)
        return product

    def _entries(self) -> tuple[Array, Array, Array]:
        """Each entry's offset, its position along that diagonal, and its value."""
        entries = self._product().tocoo()  # A sparse product leaves no duplicates.
        half = self._cycle // 2
        offsets = ((entries.col - entries.row + half) & (self._cycle - 1)) - half
        if self.rows >= self.columns:
            return offsets, entries.row, entries.data
        # A wide matrix leaves partial sums in the slots congruent to their row.
        return offsets, (entries.col - offsets) & (self.columns - 1), entries.data


@dataclass(frozen=True, eq=False)
class RowMatrix:
    """One dense matrix applied to every run of `period` slots, such as a token's features.

    Its diagonals repeat, so they encode to a few KiB a limb. A rotation carries values into the
    neighbouring run, which is why there are up to twice as many as it has columns.
    """

    weight: Array
    period: int
    rows: int  # The slots.

    @property
    def columns(self) -> int:
        return self.rows

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        present = np.flatnonzero(self._by_diagonals().any(axis=1))
        return tuple((present - len(self.weight) + 1).tolist()) or (0,)

    def diagonals(self) -> Array:
        rows = self._by_diagonals()[np.array(self.offsets) + len(self.weight) - 1]
        return np.pad(rows.astype(np.float64), [(0, 0), (0, self.period - len(self.weight))])

    def apply(self, batch: Array) -> Array:
        runs = batch.reshape(-1, self.period)
        result = np.zeros_like(runs)
        result[:, : len(self.weight)] = runs[:, : self.weight.shape[1]] @ self.weight.T
        return result.reshape(batch.shape)

    def _by_diagonals(self) -> Array:
        outputs, inputs = self.weight.shape
        padded = np.pad(self.weight, [(0, 0), (outputs - 1, outputs - 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, outputs + inputs - 1, axis=1)
        return np.asarray(windows.diagonal())


@dataclass(frozen=True, eq=False)
class Interleaved:
    """A matrix for each of `width` vectors, whose slots take turns."""

    matrix: FactoredMatrix | RowMatrix | Skew
    width: int

    @property
    def rows(self) -> int:
        return self.matrix.rows * self.width

    @property
    def columns(self) -> int:
        return self.matrix.columns * self.width

    @property
    def period(self) -> int:
        return self.matrix.period * self.width

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        return tuple(offset * self.width for offset in self.matrix.offsets)

    def diagonals(self) -> Array:
        return np.repeat(self.matrix.diagonals(), self.width, axis=1)

    def apply(self, batch: Array) -> Array:
        vectors = batch.reshape(len(batch), -1, self.width).swapaxes(1, 2)
        images = self.matrix.apply(vectors.reshape(len(batch) * self.width, -1))
        return images.reshape(len(batch), self.width, -1).swapaxes(1, 2).reshape(len(batch), -1)
