"""The windows of convolutions and pooling, as coordinates by (tap, position) along one axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fheaccel.support.arrays import Array


def dimensions(target: object) -> int:
    """That an ATen operation such as avg_pool2d acts on."""
    return 3 if "3d" in str(target) else 2


def per_axis(values: Sequence[int], axes: int) -> list[int]:
    return list(values) * (axes // len(values))


def sliding(count: int, taps: int, stride: int, padding: int, dilation: int = 1) -> Array:
    return np.arange(taps)[:, None] * dilation + np.arange(count) * stride - padding


def transposed(count: int, taps: int, stride: int, padding: int, dilation: int) -> Array:
    reach = np.arange(count) + padding - np.arange(taps)[:, None] * dilation
    return np.where(reach % stride, -1, reach // stride)


def adaptive(shape: Sequence[int], output_size: Sequence[int]) -> list[Array]:
    """On the last axes."""
    found = []
    for length, count in zip(shape[-len(output_size) :], output_size, strict=True):
        edges = np.arange(count + 1) * length
        starts, ends = edges[:-1] // count, -(-edges[1:] // count)
        window = starts + np.arange((ends - starts).max())[:, None]
        found.append(np.where(window < ends, window, -1))
    return found


def trimmed(windows: Sequence[Array], shape: Sequence[int]) -> list[Array]:
    """Without the taps that never meet the image. A global pool's window may be far larger."""
    pairs = zip(windows, shape[-len(windows) :], strict=True)
    return [each[((each >= 0) & (each < length)).any(axis=1)] for each, length in pairs]


def patches(elements: Array, windows: Sequence[Array]) -> Array:
    """By (channel, tap, position), for windows on the last axes. Padding is -1."""
    lengths = elements.shape[-len(windows) :]
    source = np.arange(elements.size // math.prod(lengths), dtype=np.int32).reshape(-1, 1, 1)
    for window, length in zip(windows, lengths, strict=True):
        outer, inner = source[:, :, None, :, None], window[:, None, :].astype(np.int32)
        inside = (outer >= 0) & (inner >= 0) & (inner < length)
        source = np.where(inside, outer * length + inner, -1).reshape(
            len(source), source.shape[1] * len(window), -1
        )
    return np.asarray(np.append(elements, np.int32(-1))[source])
