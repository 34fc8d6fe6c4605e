"""Linear maps between flattened tensors, composed without multiplying any matrices out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from fheaccel.graph.matrix import Factor
from fheaccel.support.arrays import Array, Reals
from fheaccel.support.caching import cached_property


@dataclass(frozen=True, eq=False)
class LinearMap:
    """y = gain * z[source], where z is x after the `mixers`. A source of -1 reads zero.

    Only a layer that adds elements up, such as a convolution, is a mixer. Views, padding and
    gains end up in a neighbouring mixer's sources and weights.
    """

    columns: int
    mixers: tuple[Factor, ...]
    source: Array
    gain: Reals

    @staticmethod
    def gather(source: Array, columns: int) -> LinearMap:
        flat = source.ravel().astype(np.int32, copy=False)
        flat = counting(columns) if np.array_equal(flat, counting(columns)) else flat
        return LinearMap(columns, (), flat, uniform(1.0, flat.size))

    @staticmethod
    def identity(size: int) -> LinearMap:
        return LinearMap(size, (), counting(size), uniform(1.0, size))

    @staticmethod
    def mixer(weight: Array, source: Array, columns: int) -> LinearMap:
        factor = Factor(weight, np.ascontiguousarray(source, np.int32), columns)
        return LinearMap(columns, (factor,), counting(factor.rows), uniform(1.0, factor.rows))

    @staticmethod
    def sums(source: Array, columns: int, are_scattered: bool = False) -> LinearMap:
        """Of each row of `source`. A sum stays where its first term is, unless it takes fewer
        diagonals in a dense vector."""
        count, terms = source.shape
        if terms > count or are_scattered:
            return LinearMap.mixer(np.ones((count, 1, terms)), source[..., None], columns)
        return LinearMap.mixer(np.ones((1, 1, terms)), source.T[None], columns)

    @staticmethod
    def along_last(stack: Array, source: Array, columns: int) -> LinearMap:
        """Each matrix of the stack on its equal share of the rows of `source`."""
        by_rows = source.reshape(len(stack), -1, source.shape[-1]).swapaxes(1, 2)
        linear = LinearMap.mixer(stack, by_rows, columns)
        order = counting(linear.rows).reshape(*stack.shape[:2], -1).swapaxes(1, 2)
        return linear.then(LinearMap.gather(order, linear.rows))

    @property
    def rows(self) -> int:
        return self.source.size

    @cached_property
    def is_elementwise(self) -> bool:
        return not self.mixers and np.array_equal(self.source, counting(self.columns))

    @cached_property
    def is_permutation(self) -> bool:
        """With any gains."""
        if self.is_elementwise or self.mixers or self.rows != self.columns:
            return self.is_elementwise
        return bool(self.source.min() >= 0 and np.bincount(self.source).max() == 1)

    @property
    def only_gain(self) -> float | None:
        """If all its gains are the same."""
        return float(self.gain[0]) if is_uniform(self.gain) else None

    def scaled(self, gain: float | Array) -> LinearMap:
        return replace(self, gain=_times(self.gain, np.broadcast_to(gain, self.rows)))

    def then(self, after: LinearMap) -> LinearMap:
        if after.is_elementwise:
            return self.scaled(after.gain)
        if not after.mixers:
            gain = self.gain[:1] if is_uniform(self.gain) else _read(self.gain, after.source, 0.0)
            gain = _times(np.broadcast_to(gain, after.rows), after.gain)
            return LinearMap(self.columns, self.mixers, _read(self.source, after.source, -1), gain)
        mixers = (*self.mixers, *self._feed(after.mixers[0]), *after.mixers[1:])
        return LinearMap(self.columns, mixers, after.source, after.gain)

    def beside(self, other: LinearMap) -> LinearMap | None:
        """The sum of two gathers, if no row has a part of both."""
        if self.mixers or other.mixers or ((own := self.source >= 0) & (other.source >= 0)).any():
            return None
        source, gain = np.maximum(self.source, other.source), np.where(own, self.gain, other.gain)
        return LinearMap(self.columns, (), source, gain)

    def trimmed(self) -> LinearMap:
        """Without the last mixer's rows that nothing reads."""
        if not self.mixers or (self.source < 0).all():
            return self
        last, source = _without_unread_rows(self.mixers[-1], self.source)
        return replace(self, mixers=(*self.mixers[:-1], last), source=source)

    def magnitudes(self) -> LinearMap:
        """The map with every weight made positive, so that nothing cancels."""
        mixers = tuple(replace(mixer, weight=np.abs(mixer.weight)) for mixer in self.mixers)
        return replace(self, mixers=mixers, gain=np.abs(self.gain))

    def apply(self, batch: Array) -> Array:
        """To each row, in the batch's own type."""
        source, gain = self.source, self.only_gain
        for mixer in self.mixers[: -1 if self._rows_first is not None else None]:
            batch = replace(mixer, weight=mixer.weight.astype(batch.dtype, copy=False)).apply(batch)
        if self._rows_first is not None:
            weight, source = self.mixers[-1].weight[0], self._rows_first
            rows = batch.reshape(-1, weight.shape[1]) @ weight.T.astype(batch.dtype, copy=False)
            batch = rows.reshape(len(batch), -1)
        if source is not counting(batch.shape[1]):
            batch = batch.take(source, axis=1)
            batch[:, self._absent] = 0
        gains = self.gain[:1] if gain is not None else self.gain
        return batch if gain == 1 else np.asarray(batch * gains.astype(batch.dtype))

    def transposed(self, batch: Array) -> Array:
        """From each row of the batch, of this map's rows, back to its columns."""
        sizes = [self.columns, *(mixer.rows for mixer in self.mixers)]
        batch = _scattered(batch * self.gain, self.source, sizes.pop())
        for mixer in reversed(self.mixers):
            rows = batch.reshape(len(batch), *mixer.weight.shape[:2], -1).astype(mixer.weight.dtype)
            batch = _scattered(mixer.weight.swapaxes(1, 2) @ rows, mixer.source, sizes.pop())
        return batch

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        """The map in as few and as small factors as folding can reach."""
        if not self.mixers or (self.source < 0).all():
            return (_selection(self.source, self.gain, self.columns),)
        *others, last = (trimmed := self.trimmed()).mixers
        source, (groups, outputs, _) = trimmed.source, last.weight.shape
        read, gain = source >= 0, self.gain
        channels = source[read] // last.source.shape[2]
        channel_gains = np.zeros(groups * outputs)
        channel_gains[channels] = gain[read]
        if np.array_equal(channel_gains[channels], gain[read]):
            last = replace(last, weight=last.weight * channel_gains.reshape(groups, outputs, 1))
            gain = np.ones(self.rows)
            if np.array_equal(source, counting(last.rows)):
                return (*others, last)
        return (*others, last, _selection(source, gain, last.rows))

    @cached_property
    def _absent(self) -> Array:
        return np.flatnonzero(self.source < 0)

    @cached_property
    def _rows_first(self) -> Array | None:
        """If the last mixer is one matrix on each run of its input, which needs no copying: the
        source, for a result that is by runs too."""
        if not self.mixers or len((last := self.mixers[-1]).source) > 1:
            return None
        if not np.array_equal(last.source[0].T.ravel(), counting(last.columns)):
            return None
        output, position = np.divmod(self.source, last.source.shape[2])
        return LinearMap.gather(position * last.weight.shape[1] + output, last.rows).source

    def _feed(self, mixer: Factor) -> tuple[Factor, ...]:
        """`mixer`, reading through this map's sources and gains."""
        columns = self.mixers[-1].rows if self.mixers else self.columns
        source = _read(self.source, mixer.source, -1)
        gains, read = _read(self.gain, mixer.source, 0.0), source >= 0
        tap_gains = np.take_along_axis(gains, read.argmax(axis=2, keepdims=True), axis=2)
        if (read & (gains != tap_gains)).any():
            return _selection(self.source, self.gain, columns), mixer
        taps = _at_least_one(np.asarray(read.any(axis=(0, 2))))
        weight = mixer.weight
        if (tap_gains != 1).any():
            weight = weight * tap_gains.swapaxes(1, 2).astype(weight.dtype)
        if not taps.all():
            weight, source = weight.compress(taps, axis=2), source.compress(taps, axis=1)
        return (Factor(weight, source, columns),)


@lru_cache(maxsize=256)
def counting(size: int) -> Array:
    """0, 1, 2 and so on. Most maps have this source, so they share it."""
    numbers = np.arange(size, dtype=np.int32)
    numbers.setflags(write=False)
    return numbers


def uniform(value: float, size: int) -> Reals:
    """A vector that takes no room."""
    return np.broadcast_to(np.float64(value), size)


def is_uniform(values: Array) -> bool:
    return values.strides == (0,) or bool((values == values[0]).all())


def _times(a: Array, b: Array) -> Reals:
    if a.strides == b.strides == (0,):
        return uniform(a[0] * b[0], a.size)
    return np.asarray(a * b, np.float64)


def _read(values: Array, source: Array, absent: float) -> Array:
    return np.asarray(np.append(values, values.dtype.type(absent))[source])


def _scattered(batch: Array, source: Array, size: int) -> Array:
    """The transpose of reading the source."""
    places = source.ravel() + 1
    return np.stack([np.bincount(places, row.ravel(), size + 1)[1:] for row in batch])


def _at_least_one(keep: Array) -> Array:
    return keep if keep.any() else np.arange(keep.size) == 0


def _selection(source: Array, gain: Reals, columns: int) -> Factor:
    if (present := gain[source >= 0]).size and is_uniform(present):
        return Factor(present[:1].reshape(1, 1, 1), source.reshape(1, 1, -1), columns)
    return Factor(np.array(gain).reshape(-1, 1, 1), source.reshape(-1, 1, 1), columns)


def _without_unread_rows(mixer: Factor, source: Array) -> tuple[Factor, Array]:
    """`mixer` cut to the groups, outputs and positions that `source` reads, and the new source."""
    read = np.zeros(mixer.rows + 1, bool)
    read[source] = True
    read = read[:-1].reshape(*mixer.weight.shape[:2], -1)
    if read.all():
        return mixer, source
    groups, outputs, positions = (np.asarray(read.any(axes)) for axes in ((1, 2), (0, 2), (0, 1)))
    kept = groups[:, None, None] & outputs[:, None] & positions
    weight = mixer.weight[groups].compress(outputs, axis=1)
    cut = Factor(weight, mixer.source[groups].compress(positions, axis=2), mixer.columns)
    return cut, _read(np.cumsum(kept, dtype=np.int32) - 1, source, -1)
