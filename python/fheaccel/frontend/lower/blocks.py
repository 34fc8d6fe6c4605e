"""A linear map between two layouts, as an operation for each pair of ciphertexts it connects."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fheaccel.frontend.linear_map import LinearMap, is_uniform
from fheaccel.frontend.lower.layout import Layout, Packed
from fheaccel.graph import ops
from fheaccel.graph.builder import shortest
from fheaccel.graph.matrix import FactoredMatrix, HybridMatrix, RowMatrix
from fheaccel.support.arrays import Array, Plain

_MOST_ROW_ENTRIES = 1 << 28
_SMALL_COLUMNS = 512  # A general matrix is then cheaper than a level for a mask.
_LEAST_SAVED_DIAGONALS = 32


@dataclass(frozen=True, eq=False)
class Block:
    target: int
    source: int
    operation: ops.Scale | ops.Linear
    mask: Array | None = None  # That the source is multiplied by first.
    # The most that it gives for a source of ones, if that may be far more than the whole sum does.
    gain: float = 0.0


def blocks(linear: LinearMap, x: Packed, layout: Layout, room: int = 0) -> list[Block]:
    if is_in_place(linear, x.layout, layout):
        return list(_gains(linear, x, layout))
    if room and (hybrid := _hybrid_matrices(linear, x.layout, layout, room)):
        return hybrid
    in_rows = _row_matrices(linear, x, layout) if x.layout.row else None
    return list(_matrices(linear, x.layout, layout)) if in_rows is None else in_rows


def is_in_place(linear: LinearMap, source: Layout, target: Layout) -> bool:
    """Whether each element stays in its slot."""
    if linear.mixers or source.slots != target.slots:
        return False
    if linear.is_elementwise:
        return source is target or np.array_equal(source.places, target.places)
    return bool(((source.places[linear.source] == target.places) | (linear.source < 0)).all())


def largest_image(linear: LinearMap, magnitude: float | Array) -> float:
    ones = np.broadcast_to(np.float32(1), (1, linear.columns))
    return float(np.max(magnitude)) * float(linear.magnitudes().apply(ones).max())


def _gains(linear: LinearMap, x: Packed, layout: Layout) -> Iterator[Block]:
    count = x.layout.ciphertexts
    live = np.flatnonzero((linear.source >= 0) & (linear.gain != 0))
    pairs = layout.owners[live].astype(np.int64) * count + x.layout.owners[linear.source[live]]
    order, sizes = np.argsort(pairs, kind="stable"), np.bincount(x.layout.owners)
    distinct, starts = np.unique(pairs[order], return_index=True)
    for pair, elements in zip(distinct, np.split(live[order], starts[1:]), strict=False):
        (target, source), gains = divmod(int(pair), count), linear.gain[elements]
        weight: Plain = _snapped(float(gains[0]))
        if not (x.is_clean and len(elements) == sizes[source] and is_uniform(gains)):
            weight = np.zeros(layout.slots)
            weight[layout.places[elements]] = gains
        yield Block(target, source, ops.Scale(shortest(weight)))


def _snapped(weight: float) -> float:
    """Undoes the rounding in a weight that was meant to be whole."""
    return float(round(weight)) if abs(weight - round(weight)) < 1e-12 * abs(weight) else weight


def _row_matrices(linear: LinearMap, x: Packed, layout: Layout) -> list[Block] | None:
    """If it is one matrix on every token's row, whose diagonals repeat and so are small."""
    source, row = x.layout, layout.row
    shape = layout.ciphertexts * row, source.ciphertexts * row
    if (source.row, source.slots) != (row, layout.slots) or len(linear.mixers) > 1:
        return None
    if shape[0] * shape[1] > _MOST_ROW_ENTRIES:
        return None
    probe = np.random.default_rng(0).uniform(1, 2, linear.columns)
    image = _as_rows(layout, linear.apply(probe[None])[0])
    matrix = _in_one_row(
        linear, source, layout, int(np.count_nonzero(image, axis=1).argmax()), shape
    )
    is_live, rows = image.any(axis=1), _as_rows(source, probe)
    # Each sum is held to the size of its own terms, in the matrix's single precision.
    found, sizes = (rows[is_live].astype(each.dtype) @ each.T for each in (matrix, np.abs(matrix)))
    gains = _row_gains(found, image[is_live])
    if not is_live.any() or (np.abs(found - image[is_live] / gains[:, None]) > 4e-6 * sizes).any():
        return None
    by_row = np.zeros(len(image))
    by_row[is_live], matrix = gains / gains[-1], matrix * matrix.dtype.type(gains[-1])
    needs_mask = rows[~is_live].any() or not (x.is_clean or is_live.all()) or np.ptp(gains) > 0
    if needs_mask and linear.columns <= _SMALL_COLUMNS:
        return None
    mask = np.repeat(by_row, row) if needs_mask else None
    return [
        Block(target, column, ops.Linear(RowMatrix(weight, row, layout.slots)), mask)
        for target, column, weight in _parts(matrix, source, layout)
    ]


def _row_gains(found: Array, wanted: Array) -> Array:
    """The power of two between each pair of rows. A decoder's first token has its own range."""
    with np.errstate(all="ignore"):
        logs = np.log2(np.linalg.norm(wanted, axis=1) / np.linalg.norm(found, axis=1))
    return np.asarray(2 ** np.where(np.isfinite(logs), logs.round(), 0))


def _parts(matrix: Array, source: Layout, target: Layout) -> Iterator[tuple[int, int, Array]]:
    """Between each pair of ciphertexts that it connects, without the last rows and columns if
    those are zero."""
    for row, band in enumerate(np.vsplit(matrix, target.ciphertexts)):
        for column, block in enumerate(np.hsplit(band, source.ciphertexts)):
            if block.any():
                height, width = (np.flatnonzero(block.any(axis))[-1] + 1 for axis in (1, 0))
                yield row, column, block[:height, :width].copy()


def _hybrid_matrices(linear: LinearMap, source: Layout, target: Layout, room: int) -> list[Block]:
    """If it is one dense matrix, on a vector that leaves most of the room empty."""
    rows, length = target.slots, source.slots
    columns = min(room, rows * length // 2)
    saved = min(rows, length) - rows * length // max(columns, 1) - columns // rows
    if len(linear.mixers) != 1 or saved < _LEAST_SAVED_DIAGONALS:
        return []
    groups, taps, positions = (read := linear.mixers[0].source).shape
    if groups * positions > 1 or len(np.unique(read)) < taps:
        return []
    source, target = (replace(each, row=each.slots) for each in (source, target))
    shape = target.ciphertexts * rows, source.ciphertexts * length
    parts = _parts(_in_one_row(linear, source, target, 0, shape), source, target)
    return [Block(i, j, ops.Linear(HybridMatrix(x, rows, length, columns))) for i, j, x in parts]


def _precision(linear: LinearMap) -> np.dtype:
    return linear.mixers[0].weight.dtype if linear.mixers else np.dtype(np.float64)


def _as_rows(layout: Layout, values: Array) -> Array:
    rows = np.zeros((layout.slots // layout.row, layout.ciphertexts * layout.row))
    rows[layout.tokens, layout.features] = values
    return rows


def _in_one_row(
    linear: LinearMap, source: Layout, target: Layout, token: int, shape: tuple[int, int]
) -> Array:
    """The weights of one token's features, as if all that they read were in its row too."""
    matrix, columns = np.zeros(shape, _precision(linear)), source.features
    elements = np.flatnonzero((target.tokens == token) & (linear.source >= 0))
    rows, read, gains = target.features[elements], linear.source[elements], linear.gain[elements]
    if not linear.mixers:
        matrix[rows, columns[read]] = gains
        return matrix
    (mixer,) = linear.mixers
    group, output, position = np.unravel_index(
        read, (*mixer.weight.shape[:2], mixer.source.shape[2])
    )
    places = group * mixer.source.shape[2] + position
    for place in np.unique(places):
        chosen, (g, p) = places == place, divmod(place, mixer.source.shape[2])
        taps = np.flatnonzero(mixer.source[g, :, p] >= 0)
        weights = mixer.weight[g][np.ix_(output[chosen], taps)] * gains[chosen, None]
        matrix[np.ix_(rows[chosen], columns[mixer.source[g, taps, p]])] = weights
    return matrix


def _matrices(linear: LinearMap, source: Layout, target: Layout) -> Iterator[Block]:
    for column in range(source.ciphertexts):
        partial = source.reader(column).then(linear)
        # Calibration saw only whole sums, so a part of one gets the worst case.
        gain = largest_image(partial, 1.0) if source.ciphertexts > 1 else 0.0
        for row in np.unique(target.owners[_live_rows(partial)]).tolist():
            matrix = FactoredMatrix(partial.then(target.writer(row)).factors)
            yield Block(row, column, ops.Linear(matrix), gain=gain)


def _live_rows(linear: LinearMap) -> Array:
    """The rows that are not zero, found by a random probe instead of from the whole matrix."""
    probe = np.random.default_rng(0).uniform(1, 2, (1, linear.columns))
    return np.flatnonzero(np.abs(linear.apply(probe)) > 1e-13 * linear.magnitudes().apply(probe))
