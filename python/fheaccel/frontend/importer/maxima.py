"""A maximum as a tournament along each axis, with max(a, b) = b + ReLU(a - b).

A round is one affine layer and one ReLU. Its winners are never computed: they stay sums of the
input's and the ReLUs' elements, which the next round reads directly, and that saves a level.
Signatures follow ATen's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fheaccel.frontend import ir
from fheaccel.frontend.importer import windows
from fheaccel.frontend.importer.builder import Builder, converts
from fheaccel.frontend.importer.values import Unsupported, View, axes_of, tensor_of
from fheaccel.frontend.linear_map import LinearMap, counting, uniform
from fheaccel.support.arrays import Array

# A stage finer than other ReLUs. Neighbouring pixels differ by far less than their range, so their
# differences crowd around the corner, where it errs the most.
_COMPARISON = ir.Function(ir.relu, (15, 15, 15, 15))


@dataclass(frozen=True, eq=False)
class _Term:
    """One layer's part in the candidates for each maximum."""

    layer: int
    source: Array  # Its elements, by candidate and then as the maxima lie. -1 reads zero.


@converts("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    build: Builder,
    x: View,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,  # The result's shape already shows it.
) -> list[View]:
    axes = windows.dimensions(build.target)
    sizes = (windows.per_axis(each, axes) for each in (kernel, stride or kernel, padding, dilation))
    sliding = list(map(windows.sliding, build.shape[-axes:], *sizes))
    return [_pool(build, x, windows.trimmed(sliding, x.shape))]


@converts("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(build: Builder, x: View, output_size: Sequence[int]) -> list[View]:
    return [_pool(build, x, windows.adaptive(x.shape, output_size))]


def maximum(build: Builder, x: View, dims: Sequence[int]) -> View:
    """Over some axes, which it keeps."""
    axes = tuple(sorted({axis % x.ndim for axis in dims}))
    x.batch.require_outside(axes, x.ndim)
    lasts, shape = tuple(range(-len(axes), 0)), x.shape
    x = x.moved(lambda labels: labels.movedim(axes, lasts).flatten(lasts[0]))
    x = _without_hidden(build, x) if x.masked else x
    largest = _pool(build, x, [np.arange(x.shape[-1])[:, None]])
    return largest.reshaped(*(1 if axis in axes else n for axis, n in enumerate(shape)))


@converts("amax")
def _largest(build: Builder, x: View, dim: Any = None, keepdim: bool = False) -> View:
    return maximum(build, x, axes_of(x, dim)).reshaped(*build.shape)


@converts("amin")
def _least(build: Builder, x: View, dim: Any = None, keepdim: bool = False) -> Any:
    return build.multiply(_largest(build, build.multiply(x, -1.0), dim), -1.0)


converts("max")(lambda *args, **kwargs: [_largest(*args, **kwargs)])
converts("min")(lambda *args, **kwargs: [_least(*args, **kwargs)])


def _without_hidden(build: Builder, x: View) -> View:
    """The first visible candidate takes the place of the hidden ones."""
    assert x.masked is not None
    scores, visible, client = x.masked.scores, x.masked.visible, build.client
    if isinstance(visible, View):
        is_first = client.elementwise("equal", client.reduce("cumsum", visible, -1), 1.0)
        is_empty = client.elementwise("equal", client.reduce("max", visible, -1), 0.0)
        message = f"the mask leaves {build.name} nothing to take the maximum of; keep one element"
        first: Any = client.refuse_if(
            is_empty, client.elementwise("logical_and", is_first, visible), message
        )
    elif not (shown := tensor_of(visible)).any(-1).all():
        raise Unsupported("its mask hides all of a row; keep one element")
    else:
        first = torch.logical_and(shown.cumsum(-1) == 1, shown)
    filler = build.total(build.multiply(scores, first), [-1])
    filled: View = build.add(filler, build.multiply(build.add(scores, filler, -1.0), visible))
    return filled


def _pool(build: Builder, x: View, coordinates: Sequence[Array]) -> View:
    """Over windows on the last axes."""
    x, axes = build.encrypted(x), len(coordinates)
    x.batch.require_outside(range(-axes, 0), x.ndim)
    before = build.network.layers[x.source]
    if isinstance(before.operation, ir.Function) and before.operation.function is ir.relu:
        # The two commute, and the maxima fill fewer ciphertexts.
        pooled = _pool(build, replace(x.plain(), source=before.inputs[0]), coordinates)
        return replace(build, name=before.name).function(pooled, ir.relu)
    terms = [_Term(x.source, x.elements[None])]
    for axis in range(-1, -axes - 1, -1):
        window = _without_padding(coordinates[axis], x.shape[axis])
        terms = [_candidates(term, window, axis) for term in terms]
        while len(terms[0].source) > 1:
            terms = _round(build, terms, axes)
    maps = [(term.layer, _sum(build, term, [(1, term.source)], 1)) for term in terms]
    return build.affine(maps, x.batch, terms[0].source.shape[1:])


def _without_padding(window: Array, length: int) -> Array:
    """Padding never wins, so a second copy of one of the window's elements can stand for it."""
    inside = (window >= 0) & (window < length)
    if not inside.any(axis=0).all():
        raise Unsupported("one of its windows holds only padding; use less padding or dilation")
    first = np.take_along_axis(window, inside.argmax(axis=0, keepdims=True), axis=0)
    return np.asarray(np.where(inside, window, first)[inside.any(axis=1)])


def _candidates(term: _Term, window: Array, axis: int) -> _Term:
    return _Term(term.layer, np.stack([term.source[0].take(tap, axis) for tap in window]))


def _round(build: Builder, terms: Sequence[_Term], axes: int) -> list[_Term]:
    """The first half of the candidates meets the second. An odd one out waits."""
    count, *shape = terms[0].source.shape
    half = count // 2
    # The matches lie one after another, like more channels.
    stacked = half * math.prod(shape[:-axes]), *shape[-axes:]
    sides = (
        (term, [(1, term.source[:half]), (-1, term.source[half : 2 * half])]) for term in terms
    )
    differences = {
        term: _sum(build, term, parts, stacked[0])
        for term, parts in sides
        if (term.source[: 2 * half] >= 0).any()
    }
    size, network = math.prod(stacked), build.network
    margins = ir.Affine(tuple(differences.values()), uniform(0.0, size))
    margin = network.add(
        ir.Layer(margins, tuple(x.layer for x in differences), stacked, build.name)
    )
    lead = network.add(ir.Layer(_COMPARISON, (margin,), stacked, build.name))
    source = np.full((count - half, *shape), -1, np.int32)
    source[:half] = counting(size).reshape(half, *shape)
    kept = (replace(term, source=term.source[half:]) for term in terms)
    return [*(term for term in kept if (term.source >= 0).any()), _Term(lead, source)]


def _sum(build: Builder, term: _Term, parts: Sequence[tuple[int, Array]], groups: int) -> LinearMap:
    """Of some of the term's elements, each with a sign."""
    signs, sources = zip(*(part for part in parts if (part[1] >= 0).any()), strict=True)
    size = build.network.layers[term.layer].size
    if len(signs) == 1:
        return LinearMap.gather(sources[0], size).scaled(signs[0])
    source = np.reshape(sources, (len(signs), groups, -1)).swapaxes(0, 1)
    return LinearMap.mixer(np.tile(np.array(signs, float), (groups, 1, 1)), source, size)
