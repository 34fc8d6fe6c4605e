"""ATen's convolutions, matrix products, normalisation and pooling. Signatures follow ATen's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fheaccel.core.arrays import Array, Reals
from fheaccel.nn.builder import (
    Builder,
    MixesSamples,
    Operand,
    Unsupported,
    elements,
    reals,
)
from fheaccel.nn.linear_map import LinearMap
from fheaccel.nn.network import Value


def convolution(
    build: Builder,
    x: Value,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Value:
    weights = reals(weight)
    kernel = weights.shape[2:]
    if len(x.shape) != len(kernel) + 1:
        raise MixesSamples
    stride, dilation = per_axis(stride, len(kernel)), per_axis(dilation, len(kernel))
    if isinstance(padding, str):
        reach = [(taps - 1) * step for taps, step in zip(kernel, dilation, strict=True)]
        padding = [extent // 2 if padding == "same" else 0 for extent in reach]
    axes = zip(
        build.shape[1:], kernel, stride, per_axis(padding, len(kernel)), dilation, strict=True
    )
    source = _patches(x, [sliding_window(*axis) for axis in axes])
    linear = LinearMap.mixer(
        weights.reshape(groups, len(weights) // groups, -1),
        source.reshape(groups, -1, source.shape[2]),
        x.size,
    )
    constant = None if bias is None else _by_channel(build, reals(bias))
    return build.affine([(x, _strided(linear, stride))], constant)


def linear(build: Builder, x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    matrix = np.atleast_2d(reals(weight))
    return build.affine([(x, _along(x, -1, matrix))], None if bias is None else build.spread(bias))


def matmul(build: Builder, left: Operand, right: Operand) -> Value:
    if isinstance(left, Value) and isinstance(right, Value):
        raise Unsupported("both of its matrices depend on the input; make one a constant")
    if isinstance(left, Value):
        x, axis, matrix = left, -1, reals(right).T
    else:
        assert isinstance(right, Value)
        x, axis, matrix = right, -2, reals(left)
    if matrix.ndim > 2:
        raise Unsupported("its constant is a stack of matrices; multiply by one matrix at a time")
    return build.affine([(x, _along(x, axis, np.atleast_2d(matrix)))])


def addmm(
    build: Builder,
    addend: Operand,
    left: Operand,
    right: Operand,
    beta: float = 1,
    alpha: float = 1,
) -> Value:
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return build.weighted_sum((addend, beta), (left @ right, alpha))
    return build.weighted_sum((addend, beta), (matmul(build, left, right), alpha))


def batch_norm(
    build: Builder,
    x: Value,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> list[Value]:
    variance = reals(running_var) + eps
    if (variance <= 0).any():
        raise Unsupported("its running variance is not positive; load trained statistics")
    gain = (1.0 if weight is None else reals(weight)) / np.sqrt(variance)
    shift = (0.0 if bias is None else reals(bias)) - gain * reals(running_mean)
    gains = LinearMap.gains(_by_channel(build, gain))
    return [build.affine([(x, gains)], _by_channel(build, shift))]


def average_pool(
    axes: int,
    build: Builder,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    *options: Any,
) -> Value:
    if len(x.shape) < axes:
        raise MixesSamples
    kernel, stride, padding = (
        per_axis(sizes, axes) for sizes in (kernel, stride or kernel, padding)
    )
    windows = zip(build.shape[-axes:], kernel, stride, padding, strict=True)
    source = _patches(x, [sliding_window(*axis) for axis in windows])
    # Pooling ones shows what ceil_mode, count_include_pad and divisor_override divide by.
    ones = torch.ones(1, *x.shape, dtype=torch.float64)
    totals = reals(build.target(ones, kernel, stride, padding, *options))
    return build.affine([(x, _strided(_averages(x, source).scaled(totals.ravel()), stride))])


def adaptive_average_pool(build: Builder, x: Value, output_size: Sequence[int]) -> Value:
    if len(x.shape) < len(output_size):
        raise MixesSamples
    windows, stride = adaptive_windows(x, output_size)
    return build.affine([(x, _strided(_averages(x, _patches(x, windows)), stride))])


def reduction(
    average: bool,
    build: Builder,
    x: Value,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Value:
    axes = [axis % (len(x.shape) + 1) - 1 for axis in dim or [0]]
    if -1 in axes:
        raise MixesSamples
    taps = math.prod(x.shape[axis] for axis in axes)
    source = np.moveaxis(elements(x), axes, range(-len(axes), 0)).reshape(-1, taps, 1)
    return build.affine([(x, _averages(x, source).scaled(1 if average else taps))])


def per_axis(values: Sequence[int], axes: int) -> list[int]:
    return list(values) * (axes // len(values))


def _strided(linear: LinearMap, stride: Sequence[int]) -> LinearMap:
    return replace(linear, stride=(stride[-2] if len(stride) > 1 else 1, stride[-1]))


def _by_channel(build: Builder, values: Reals) -> Reals:
    return np.repeat(values, math.prod(build.shape[1:]))


def sliding_window(count: int, taps: int, stride: int, padding: int, dilation: int = 1) -> Array:
    return np.arange(taps)[:, None] * dilation + np.arange(count) * stride - padding


def adaptive_windows(x: Value, output_size: Sequence[int]) -> tuple[list[Array], list[int]]:
    """Coordinates by (tap, position) on the last axes, and about how far apart the windows are."""
    windows, stride = [], []
    for length, count in zip(x.shape[-len(output_size) :], output_size, strict=True):
        edges = np.arange(count + 1) * length
        starts, ends = edges[:-1] // count, -(-edges[1:] // count)
        window = starts + np.arange((ends - starts).max())[:, None]
        windows.append(np.where(window < ends, window, -1))
        stride.append(max(length // count, 1))
    return windows, stride


def _patches(x: Value, windows: Sequence[Array]) -> Array:
    """Sources by (channel, tap, position), from coordinates by (tap, position) on the last axes."""
    lengths = x.shape[-len(windows) :]
    source = np.arange(x.size // math.prod(lengths)).reshape(-1, 1, 1)
    for window, length in zip(windows, lengths, strict=True):
        outer, inner = source[:, :, None, :, None], window[:, None, :]
        inside = (outer >= 0) & (inner >= 0) & (inner < length)
        source = np.where(inside, outer * length + inner, -1).reshape(
            len(source), source.shape[1] * len(window), -1
        )
    return source


def _averages(x: Value, source: Array) -> LinearMap:
    sums = LinearMap.mixer(np.ones((len(source), 1, source.shape[1])), source, x.size)
    return sums.scaled(1 / np.maximum((source >= 0).sum(axis=1), 1).ravel())


def _along(x: Value, axis: int, matrix: Reals) -> LinearMap:
    """`matrix` applied along one axis, counted from the last."""
    if len(x.shape) < -axis:
        raise MixesSamples
    source = np.moveaxis(elements(x), axis, 0)
    product = LinearMap.mixer(matrix[None], source.reshape(1, len(source), -1), x.size)
    order = np.moveaxis(np.arange(product.rows).reshape(len(matrix), *source.shape[1:]), 0, axis)
    return product.then(LinearMap.gather(order, product.rows))
