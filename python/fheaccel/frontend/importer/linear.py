"""Convolutions, matrix products, sums and resizing. Signatures follow ATen's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fheaccel.frontend import ir
from fheaccel.frontend.importer import elementwise, masks, maxima, windows
from fheaccel.frontend.importer.builder import Builder, converts
from fheaccel.frontend.importer.values import (
    Operand,
    Unsupported,
    View,
    axes_of,
    common_batch,
    moved,
    reals,
    weights,
    without_repeats,
)
from fheaccel.frontend.linear_map import LinearMap, counting
from fheaccel.support.arrays import Array


@converts("convolution")
def _convolution(
    build: Builder,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    kernels = weights(weight)
    assert isinstance(x, View)
    x, axes = build.encrypted(x), kernels.ndim - 2
    x.batch.require_outside(range(1, x.ndim), x.ndim)
    window = windows.transposed if transposed else windows.sliding
    options = (windows.per_axis(each, axes) for each in (stride, padding, dilation))
    coordinates = list(map(window, build.shape[2:], kernels.shape[2:], *options))
    # Several images in one sample, such as a film's frames, are so many more positions.
    count, channels = x.elements.shape[:2]
    patches = windows.patches(x.elements, coordinates).reshape(
        count, channels, -1, math.prod(build.shape[2:])
    )
    source = patches.transpose(1, 2, 0, 3).reshape(groups, -1, count * patches.shape[-1])
    grouped = kernels.reshape(groups, len(kernels) // groups, kernels.shape[1], -1)
    grouped = grouped.swapaxes(1, 2) if transposed else grouped
    linear = LinearMap.mixer(grouped.reshape(*grouped.shape[:2], -1), source, x.size)
    order = counting(linear.rows).reshape(build.shape[1], count, -1).swapaxes(0, 1)
    linear = linear.then(LinearMap.gather(order, linear.rows))
    result = build.affine([(x.source, linear)], x.batch, (count, *build.shape[1:]))
    return (
        result
        if bias is None
        else build.add(result, moved(bias, lambda b: b.reshape(-1, *[1] * axes)))
    )


@converts("linear")
def _linear(build: Builder, x: Operand, weight: Operand, bias: Operand | None = None) -> Any:
    if isinstance(x, View) and not isinstance(weight, View):
        result = along_last(build, x, np.atleast_2d(weights(weight))).reshaped(*build.shape)
    else:
        rows, columns = (
            moved(each, lambda t: t.reshape(1, -1, t.shape[-1])) for each in (x, weight)
        )
        result = matrix_product(build, rows, columns).reshaped(*build.shape)
    return result if bias is None else build.add(result, bias)


def along_last(build: Builder, x: View, matrix: Array) -> View:
    """One matrix on each row, or a stack with one for each index of the first axis."""
    x = build.encrypted(x)
    x.batch.require_outside([-1], x.ndim)
    stack = matrix if matrix.ndim == 3 else matrix[None]
    linear = LinearMap.along_last(stack, x.elements, x.size)
    return build.affine([(x.source, linear)], x.batch, (*x.elements.shape[:-1], stack.shape[1]))


def matrix_product(build: Builder, left: Operand, right: Operand) -> View:
    """Of (b, m, k) and (b, n, k), over k."""
    if not isinstance(left, View):
        return matrix_product(build, right, left).moved(lambda labels: labels.transpose(1, 2))
    if not isinstance(right, View):
        stack = weights(right)
        if len(without_repeats(stack)) > 1 and left.batch.axis == 0:
            stack = left.batch.own(stack)
        return along_last(build, left, stack[0] if (stack == stack[:1]).all() else stack)
    batch = common_batch([left, right])
    batch.require_outside([1, 2], 3)
    (count, m, k), n = left.elements.shape, right.shape[1]
    if min(m, n, k) == 1:
        rows, columns = left.moved(lambda x: x.unsqueeze(2)), right.moved(lambda x: x.unsqueeze(1))
        products = build.multiply(rows, columns)
        return (build.total(products, [3]) if k > 1 else products).reshaped(-1, m, n)
    inputs = build.whole(left), build.whole(right)
    return build.layer(ir.Contract((count, m, n, k)), inputs, batch, (count, m, n))


@converts("mm bmm")
def _multiply_matrices(build: Builder, left: Operand, right: Operand) -> View:
    rows, columns = (moved(x, lambda t: t if t.ndim == 3 else t[None]) for x in (left, right))
    product = matrix_product(build, rows, moved(columns, lambda t: t.transpose(1, 2)))
    return product.reshaped(*build.shape)


@converts("addmm baddbmm")
def _add_product(
    build: Builder, addend: Operand, left: Any, right: Any, beta: float = 1, alpha: float = 1
) -> Any:
    is_traced = isinstance(left, View) or isinstance(right, View)
    product = _multiply_matrices(build, left, right) if is_traced else left @ right
    product = product if alpha == 1 else build.multiply(product, alpha)
    if beta in (0, 1):
        return masks.add(build, product, addend) if beta else product
    return build.add(product, addend, beta)


@converts("sum")
def _sum(build: Builder, x: View, dim: Sequence[int] | None = None, *_: Any, **__: Any) -> View:
    return build.total(x, axes_of(x, dim)).reshaped(*build.shape)


@converts("mean")
def _mean(build: Builder, x: View, dim: Sequence[int] | None = None, *_: Any, **__: Any) -> View:
    return build.mean(x, axes_of(x, dim)).reshaped(*build.shape)


@converts("var")
def _variance(
    build: Builder, x: View, dim: Any = None, correction: float | None = None, keepdim: bool = False
) -> View:
    axes = axes_of(x, dim)
    centred = build.add(x, build.mean(x, axes), -1.0)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    if count <= 0:
        raise Unsupported("it has too few elements to be defined; pass correction=0")
    return build.total(build.multiply(centred, centred), axes, 1 / count).reshaped(*build.shape)


@converts("linalg_vector_norm")
def _norm(build: Builder, x: View, order: float = 2, dim: Any = None, *_: Any, **__: Any) -> Any:
    aten, axes = torch.ops.aten, axes_of(x, dim)
    if not order > 0:
        raise Unsupported("its order is not positive; use one that is")
    sizes = x if order % 2 == 0 else elementwise.applied(build, aten.abs.default, x)
    if order == math.inf:
        return maxima.maximum(build, sizes, axes).reshaped(*build.shape)
    total = build.total(elementwise.applied(build, aten.pow.Tensor_Scalar, sizes, order), axes)
    return elementwise.applied(build, aten.pow.Tensor_Scalar, total, 1 / order).reshaped(
        *build.shape
    )


@converts("any")
def _any(build: Builder, x: View, dim: Any = None, keepdim: bool = False) -> View:
    if x.dtype != torch.bool:
        raise Unsupported(
            "it tests encrypted numbers for equality with 0; compare them with > or <"
        )
    count = build.total(x, axes_of(x, dim)).reshaped(*build.shape)
    return elementwise.applied(build, torch.ops.aten.gt.Scalar, count, 0.5)


@converts("cumsum")
def _cumulative_sum(build: Builder, x: View, dim: int, dtype: Any = None) -> View:
    return along_last(build, x.with_last(dim), np.tri(x.shape[dim])).with_last_at(dim)


@converts("avg_pool2d avg_pool3d")
def _average_pool(
    build: Builder,
    x: View,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    *options: Any,
) -> View:
    axes = windows.dimensions(build.target)
    sizes = [windows.per_axis(each, axes) for each in (kernel, stride or kernel, padding)]
    # Pooling ones shows what ceil_mode, count_include_pad and divisor_override divide by.
    ones = torch.ones(1, 1, *x.shape[-axes:], dtype=torch.float64)
    totals = reals(build.target(ones, *sizes, *options)).ravel()
    return _averages(build, x, list(map(windows.sliding, build.shape[-axes:], *sizes)), totals)


@converts("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average_pool(build: Builder, x: View, output_size: Sequence[int]) -> View:
    return _averages(build, x, windows.adaptive(x.shape, output_size), 1.0)


def _averages(build: Builder, x: View, coordinates: Sequence[Array], totals: Any) -> View:
    x, axes = build.encrypted(x), len(coordinates)
    x.batch.require_outside(range(-axes, 0), x.ndim)
    source = windows.patches(x.elements, windows.trimmed(coordinates, x.shape))
    sums = LinearMap.mixer(np.ones((len(source), 1, source.shape[1])), source, x.size)
    gains = totals / np.maximum((source >= 0).sum(axis=1), 1)
    shape = *x.elements.shape[:-axes], *build.shape[-axes:]
    return build.affine([(x.source, sums.scaled(gains.ravel()))], x.batch, shape)


@converts(
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)
def _resize(build: Builder, x: View, *args: Any, **kwargs: Any) -> View:
    """Resizing acts on each axis alone, so resizing impulses shows its weights along one."""
    x = build.encrypted(x)
    x.batch.require_outside(range(2, x.ndim), x.ndim)
    linear, shape = LinearMap.gather(x.elements, x.size), x.elements.shape
    for axis in range(2, x.ndim):
        length = x.shape[axis]
        lengths = [length if each == axis else 1 for each in range(2, x.ndim)]
        impulses = torch.eye(length, dtype=torch.float64).reshape(1, length, *lengths)
        resized = build.target(impulses.expand(1, length, *x.shape[2:]), *args, **kwargs)
        matrix = resized[0].movedim(axis - 1, 0).reshape(build.shape[axis], length, -1)[..., 0]
        linear, shape = _along_sparsely(linear, shape, axis, matrix.numpy())
    return build.affine([(x.source, linear)], x.batch, shape)


def _along_sparsely(
    before: LinearMap, shape: tuple[int, ...], axis: int, matrix: Array
) -> tuple[LinearMap, tuple[int, ...]]:
    taps = np.argsort(matrix == 0, axis=1, kind="stable")[:, : (matrix != 0).sum(axis=1).max()]
    lines = np.moveaxis(counting(before.rows).reshape(shape), axis, 0)
    source = lines.reshape(len(lines), -1)[taps]
    linear = LinearMap.mixer(np.take_along_axis(matrix, taps, 1)[:, None], source, before.rows)
    order = np.moveaxis(counting(linear.rows).reshape(len(matrix), *lines.shape[1:]), 0, axis)
    return before.then(linear.then(LinearMap.gather(order, linear.rows))), order.shape
