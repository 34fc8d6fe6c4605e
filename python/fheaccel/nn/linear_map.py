"""Linear maps between flattened tensors, composed without multiplying any matrices out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from fheaccel.compiler.matrix import Factor
from fheaccel.core.arrays import Array, Reals
from fheaccel.core.caching import cached_property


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
    stride: tuple[int, int] = (1, 1)  # Along height and width. Only a hint, for the layout.

    @staticmethod
    def gather(source: Array, columns: int) -> LinearMap:
        return LinearMap(columns, (), source.ravel(), np.ones(source.size))

    @staticmethod
    def gains(gain: Reals) -> LinearMap:
        return LinearMap(gain.size, (), np.arange(gain.size), gain.ravel())

    @staticmethod
    def mixer(weight: Reals, source: Array, columns: int) -> LinearMap:
        factor = Factor(weight, np.ascontiguousarray(source, np.int32), columns)
        return LinearMap(columns, (factor,), np.arange(factor.rows), np.ones(factor.rows))

    @property
    def rows(self) -> int:
        return self.source.size

    @property
    def is_elementwise(self) -> bool:
        return not self.mixers and np.array_equal(self.source, np.arange(self.columns))

    def scaled(self, gain: float | Reals) -> LinearMap:
        return replace(self, gain=self.gain * gain)

    def then(self, after: LinearMap) -> LinearMap:
        stride = (self.stride[0] * after.stride[0], self.stride[1] * after.stride[1])
        if not after.mixers:
            source = _read(self.source, after.source, -1)
            gain = _read(self.gain, after.source, 0.0) * after.gain
            return LinearMap(self.columns, self.mixers, source, gain, stride)
        mixers = (*self.mixers, *self._feed(after.mixers[0]), *after.mixers[1:])
        return LinearMap(self.columns, mixers, after.source, after.gain, stride)

    def magnitudes(self) -> LinearMap:
        """The map with every weight made positive, so that nothing cancels."""
        mixers = tuple(replace(mixer, weight=np.abs(mixer.weight)) for mixer in self.mixers)
        return replace(self, mixers=mixers, gain=np.abs(self.gain))

    def apply(self, batch: Reals) -> Reals:
        return reduce(lambda values, factor: factor.apply(values), self.factors, batch)

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        """The map in as few and as small factors as folding can reach."""
        if not self.mixers or (self.source < 0).all():
            return (_selection(self.source, self.gain, self.columns),)
        last, source = _without_unread_rows(self.mixers[-1], self.source)
        groups, outputs, _ = last.weight.shape
        read, gain = source >= 0, self.gain
        channels = source[read] // last.source.shape[2]
        channel_gains = np.zeros(groups * outputs)
        channel_gains[channels] = gain[read]
        if np.array_equal(channel_gains[channels], gain[read]):
            last = replace(last, weight=last.weight * channel_gains.reshape(groups, outputs, 1))
            gain = np.ones(self.rows)
            if np.array_equal(source, np.arange(last.rows)):
                return (*self.mixers[:-1], last)
        return (*self.mixers[:-1], last, _selection(source, gain, last.rows))

    def _feed(self, mixer: Factor) -> tuple[Factor, ...]:
        """`mixer`, reading through this map's sources and gains."""
        columns = self.mixers[-1].rows if self.mixers else self.columns
        source = _read(self.source, mixer.source, -1).astype(np.int32)
        gains, read = _read(self.gain, mixer.source, 0.0), source >= 0
        tap_gains = np.take_along_axis(gains, read.argmax(axis=2, keepdims=True), axis=2)
        if (read & (gains != tap_gains)).any():
            return _selection(self.source, self.gain, columns), mixer
        taps = _at_least_one(np.asarray(read.any(axis=(0, 2))))
        weight = mixer.weight * tap_gains.swapaxes(1, 2)
        return (Factor(weight.compress(taps, axis=2), source.compress(taps, axis=1), columns),)


def _read(values: Array, source: Array, absent: float) -> Array:
    return np.asarray(np.append(values, absent)[source])


def _at_least_one(keep: Array) -> Array:
    return keep if keep.any() else np.arange(keep.size) == 0


def _selection(source: Array, gain: Reals, columns: int) -> Factor:
    distinct = np.unique(gain[source >= 0])
    source = source.astype(np.int32)
    if distinct.size == 1:
        return Factor(distinct.reshape(1, 1, 1), source.reshape(1, 1, -1), columns)
    return Factor(gain.reshape(-1, 1, 1), source.reshape(-1, 1, 1), columns)


def _without_unread_rows(mixer: Factor, source: Array) -> tuple[Factor, Array]:
    """`mixer` cut to the groups, outputs and positions that `source` reads, and the new source."""
    read = np.zeros((*mixer.weight.shape[:2], mixer.source.shape[2]), bool)
    read.flat[source[source >= 0]] = True
    if read.all():
        return mixer, source
    groups, outputs, positions = (np.asarray(read.any(axes)) for axes in ((1, 2), (0, 2), (0, 1)))
    kept = groups[:, None, None] & outputs[:, None] & positions
    weight = mixer.weight[groups].compress(outputs, axis=1)
    cut = Factor(weight, mixer.source[groups].compress(positions, axis=2), mixer.columns)
    return cut, _read(np.cumsum(kept) - 1, source, -1)
