"""Linear maps between slot vectors, stored about as compactly as the layers they come from."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import sparse

from fheaccel.support.arrays import Array
from fheaccel.support.caching import cached_property

# A convolution between two ciphertexts can have 10^8 entries. About this many exist at a time.
_BAND_ENTRIES = 1 << 22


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

    def distances(self, rows: Array) -> Iterator[Array]:
        """Every entry's column less its row, without listing the entries. `rows` is by (group,
        output, position), and an output's distance from the first is the same at all positions."""
        read = self.source >= 0
        taps = np.repeat(np.arange(read[..., 0].size), read.sum(axis=2).ravel())
        shifts = (self.source - rows[:, :1])[read]
        # In a good layout a tap is one rotation at all positions.
        is_new = (np.diff(taps, prepend=-1) != 0) | (np.diff(shifts, prepend=0) != 0)
        (g, k), shifts = np.divmod(taps[is_new], read.shape[1]), shifts[is_new]
        outputs, count = rows[:, :, 0] - rows[:, :1, 0], max(_BAND_ENTRIES // rows.shape[1], 1)
        for first in range(0, len(shifts), count):
            at = slice(first, first + count)
            yield (shifts[at, None] - outputs[g[at]])[self.weight[g[at], :, k[at]] != 0]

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
        present, half = np.zeros(self._cycle, bool), self._cycle // 2
        rows = self._mixer_rows()
        listed = (offsets for offsets, _, _ in self._entries())
        for offsets in listed if rows is None else self.factors[0].distances(rows):
            present[(offsets + half) & (self._cycle - 1)] = True
            if present.all():
                break
        return tuple((np.flatnonzero(present) - half).tolist())

    def diagonals(self) -> Array:
        """One row for each offset. They take far more room than the factors, so none is kept."""
        row_of_offset = np.zeros(self._cycle, np.int32)
        row_of_offset[list(self.offsets)] = np.arange(len(self.offsets))
        diagonals = np.zeros((len(self.offsets), self.period))
        for offsets, positions, values in self._entries():
            diagonals[row_of_offset[offsets], positions] = values
        return diagonals

    @property
    def _cycle(self) -> int:
        """Offsets count modulo this."""
        return min(self.rows, self.columns)

    def _mixer_rows(self) -> Array | None:
        """The row for each (group, output, position) of the first factor, if the rest only places
        those, and each output keeps one distance from the first, as an image's channels do."""
        mixer, *rest = self.factors
        rows = np.arange(mixer.rows)
        if rest:
            if rest[1:] or rest[0].weight.size > 1:
                return None
            source = rest[0].source.ravel()
            placed = np.flatnonzero(source >= 0)
            rows = placed[np.argsort(source[placed])]
            if not np.array_equal(source[rows], np.arange(mixer.rows)):
                return None
        rows = rows.reshape(*mixer.weight.shape[:2], -1)
        return None if np.ptp(rows - rows[:, :1], axis=2).any() else rows

    def _bands(self) -> Iterator[sparse.csr_array]:
        """The product of the factors, as a sum of matrices that each have some of its rows."""
        live = [np.ones(self.columns, bool)]
        for factor in self.factors[:-1]:
            live.append(factor.reached(live[-1]))
        widest = min(math.prod(factor.weight.shape[2] for factor in self.factors), self.columns)
        height = max(_BAND_ENTRIES // widest, 1)
        for first in range(0, self.rows, height):
            band = np.arange(first, min(first + height, self.rows), dtype=np.int32)
            product = sparse.csr_array((np.ones(len(band)), (band, band)), (self.rows, self.rows))
            for factor, columns in zip(self.factors[::-1], live[::-1], strict=True):
                rows = np.zeros(factor.rows, bool)
                rows[product.indices] = True
                product = product @ factor.to_sparse(rows, columns)
            yield product

    def _entries(self) -> Iterator[tuple[Array, Array, Array]]:
        """By bands: each entry's offset, its position along that diagonal, and its value."""
        half = self._cycle // 2
        for band in self._bands():
            entries = band.tocoo()  # A sparse product leaves no duplicates.
            offsets = ((entries.col - entries.row + half) & (self._cycle - 1)) - half
            if self.rows >= self.columns:
                yield offsets, entries.row, entries.data
            else:  # A wide matrix leaves partial sums in the slots congruent to their row.
                yield offsets, (entries.col - offsets) & (self.columns - 1), entries.data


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
class HybridMatrix:
    """A dense matrix on one short vector, with many of its diagonals in each plaintext (GAZELLE's
    hybrid method). It reads the copies that `spreading` makes, each rotated a little further."""

    weight: Array
    rows: int  # The slots of the result,
    length: int  # of the vector,
    columns: int  # and of its copies.

    @property
    def period(self) -> int:
        return self.columns

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(range(self.rows * self.length // self.columns))

    @property
    def spreading(self) -> FactoredMatrix:
        return FactoredMatrix((Factor.gather(self._elements(), self.length),))

    def diagonals(self) -> Array:
        outputs, inputs = self.weight.shape
        padded = np.pad(self.weight, [(0, self.rows - outputs), (0, self.length - inputs)])
        starts, elements = np.arange(self.columns) % self.rows * self.length, self._elements()
        entries = (padded.take(starts + np.roll(elements, -offset)) for offset in self.offsets)
        return np.array([*entries], np.float64)

    def apply(self, batch: Array) -> Array:
        outputs, inputs = self.weight.shape
        places = np.unique(self._elements(), return_index=True)[1][:inputs]
        return np.pad(batch[:, places] @ self.weight.T, [(0, 0), (0, self.rows - outputs)])

    def _elements(self) -> Array:
        """The one in each slot of the copies."""
        copy, place = np.divmod(np.arange(self.columns), self.rows)
        return np.asarray((place + len(self.offsets) * copy) % self.length)
