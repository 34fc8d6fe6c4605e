"""Max pooling as a tournament along each axis, with max(a, b) = b + ReLU(a - b).

A round is one affine layer and one ReLU. Its winners are never computed: they stay sums of the
input's and the ReLUs' elements, which the next round reads directly, and that saves a level.
Signatures follow ATen's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fheaccel.core.arrays import Array
from fheaccel.nn.builder import Builder, MixesSamples, Unsupported, elements
from fheaccel.nn.linear_map import LinearMap
from fheaccel.nn.linear_ops import adaptive_windows, per_axis, sliding_window
from fheaccel.nn.network import Activation, Layer, Value, relu

# A stage finer than other ReLUs. Neighbouring pixels differ by far less than their range, so their
# differences crowd around the corner, where it errs the most.
_COMPARISON = Activation(relu, (15, 15, 15, 15))


@dataclass(frozen=True, eq=False)
class _Term:
    """One tensor's part in the candidates for each maximum."""

    value: Value
    source: Array  # Its elements, by candidate and then as the maxima lie. -1 reads zero.
    stride: tuple[int, int] = (1, 1)


def max_pool(
    axes: int,
    build: Builder,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,  # The result's shape already shows it.
) -> Value:
    if len(x.shape) < axes:
        raise MixesSamples
    stride = per_axis(stride or kernel, axes)
    kernel, padding, dilation = (per_axis(sizes, axes) for sizes in (kernel, padding, dilation))
    shapes = zip(build.shape[-axes:], kernel, stride, padding, dilation, strict=True)
    return _pool(build, x, [sliding_window(*axis) for axis in shapes], stride)


def adaptive_max_pool(build: Builder, x: Value, output_size: Sequence[int]) -> Value:
    if len(x.shape) < len(output_size):
        raise MixesSamples
    return _pool(build, x, *adaptive_windows(x, output_size))


def _pool(build: Builder, x: Value, windows: Sequence[Array], stride: Sequence[int]) -> Value:
    before = build.network.layers[x.layer]
    if isinstance(before.operation, Activation) and before.operation.function is relu:
        # The two commute, and the maxima fill fewer ciphertexts.
        pooled = _pool(build, Value(before.inputs[0], x.shape), windows, stride)
        return replace(build, name=before.name).activation(pooled, relu)
    terms = [_Term(x, elements(x)[None])]
    for axis in range(-1, -len(windows) - 1, -1):
        window = _without_padding(windows[axis], x.shape[axis])
        terms = [_candidates(term, window, axis, stride[axis]) for term in terms]
        while len(terms[0].source) > 1:
            terms = _round(build, terms)
    return build.affine([(term.value, _sum(term, [(1, term.source)])) for term in terms])


def _without_padding(window: Array, length: int) -> Array:
    """Padding never wins, so a second copy of one of the window's elements can stand for it."""
    inside = (window >= 0) & (window < length)
    if not inside.any(axis=0).all():
        raise Unsupported("one of its windows holds only padding; use less padding or dilation")
    first = np.take_along_axis(window, inside.argmax(axis=0, keepdims=True), axis=0)
    return np.asarray(np.where(inside, window, first)[inside.any(axis=1)])


def _candidates(term: _Term, window: Array, axis: int, step: int) -> _Term:
    source = np.stack([term.source[0].take(tap, axis) for tap in window])
    down, across = term.stride
    return _Term(term.value, source, (down, across * step) if axis == -1 else (down * step, across))


def _round(build: Builder, terms: Sequence[_Term]) -> list[_Term]:
    """The first half of the candidates meets the second. An odd one out waits."""
    count, *shape = terms[0].source.shape
    half = count // 2
    differences = [
        (term.value, _sum(term, [(1, term.source[:half]), (-1, term.source[half : 2 * half])]))
        for term in terms
        if (term.source[: 2 * half] >= 0).any()
    ]
    # The matches lie one after another, like more channels.
    stacked = (half * shape[0], *shape[1:]) if len(shape) > 2 else (half, *shape)
    margin = build.affine(differences, shape=stacked)
    lead = build.network.add(Layer(_COMPARISON, (margin.layer,), stacked, build.name))
    source = np.full((count - half, *shape), -1)
    source[:half] = elements(lead).reshape(half, *shape)
    kept = (replace(term, source=term.source[half:]) for term in terms)
    return [*(term for term in kept if (term.source >= 0).any()), _Term(lead, source)]


def _sum(term: _Term, parts: Sequence[tuple[int, Array]]) -> LinearMap:
    """Of some of the term's elements, each with a sign."""
    signs, sources = zip(*(part for part in parts if (part[1] >= 0).any()), strict=True)
    if len(signs) == 1:
        linear = LinearMap.gather(sources[0], term.value.size).scaled(signs[0])
    else:
        weight, source = np.array([[signs]], float), np.reshape(sources, (1, len(signs), -1))
        linear = LinearMap.mixer(weight, source, term.value.size)
    return replace(linear, stride=term.stride)
