"""Softmax and LayerNorm: both divide a row by a power of a sum over it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fheaccel.circuits import polynomial
from fheaccel.circuits.approximations import fit, inverse_power, power_ratio
from fheaccel.compiler import graph as ir
from fheaccel.core.arrays import Array, Reals
from fheaccel.core.errors import CompileError
from fheaccel.core.params import MAX_DEPTH
from fheaccel.nn.tokens.calibration import MOST_SQUARINGS, SCORE_MARGIN, Ranges
from fheaccel.nn.tokens.grid import Grid

VARIANCE_MARGIN = 4.0
FINE = 5e-4  # The relative error of a last normalisation,
_COARSE = 0.25  # and of one that only keeps values in range.
_MOST_LEVELS = 12
# A softmax's sums are bootstrapped, which limits how far apart they may be.
_WIDEST_COARSE, _WIDEST_FINE = power_ratio(6, _COARSE), power_ratio(7, FINE)
# A sum of squares spans a wide range, so it is held large, far above the rotations' noise.
_SQUARES_BOUND = 1024.0
# Scores are always bootstrapped: their products then run on few limbs, and their exponentials,
# which span a wide range, need not be.
_ALL_LEVELS = MAX_DEPTH


@dataclass(frozen=True)
class Inverse:
    """x^-exponent as `unit` times a series in x * gain + shift."""

    series: Reals
    gain: float
    shift: float
    unit: float
    high: float

    @staticmethod
    def covering(low: float, high: float, exponent: float, tolerance: float, name: str) -> Inverse:
        """In the fewest levels. What those allow beyond the range widens it."""
        for levels in range(1, _MOST_LEVELS + 1):
            if low > 0 and (ratio := power_ratio(levels, tolerance)) >= high / low:
                # Mostly downwards: room above costs precision.
                low = high * (ratio * low / high) ** 0.25 / ratio
                gain, series = 2 / (low * (ratio - 1)), inverse_power(exponent, levels, ratio)
                return Inverse(series, gain, -1 - gain * low, low**-exponent, low * ratio)
        raise CompileError(
            f"what {name} divides by must be positive, and with its margins within a factor of "
            f"{power_ratio(_MOST_LEVELS, tolerance):.0e}; add a constant to it, or normalise it"
        )

    @property
    def depth(self) -> int:
        return polynomial.depth(self.series)


def invert_sums(
    grid: Grid,
    groups: Sequence[Sequence[int]],
    width: int,
    gains: Sequence[Array],
    inverse: Inverse,
    factor: float = 1.0,
    offset: float = 0.0,
    reserve: int = 0,
) -> list[int]:
    """For each group and each run of `width` slots in it: factor * gain * inverse(gain * the run's
    sum over the group's ciphertexts + offset), in every slot of the run. A run's gain is that of
    its first place: at most 1, and 0 if it is not in use.

    The groups' sums share a ciphertext, so that they take one bootstrap and one polynomial.
    """
    if len(groups) > width:
        parts = (slice(first, first + width) for first in range(0, len(groups), width))
        options = inverse, factor, offset, reserve
        return [n for p in parts for n in invert_sums(grid, groups[p], width, gains[p], *options)]
    starts = [each * (np.arange(grid.row) % width == 0) for each in gains]
    sums, largest = [], inverse.gain * inverse.high
    for index, (g, group) in enumerate(grid.each(groups)):
        most = inverse.high / starts[index].min(initial=1.0, where=starts[index] > 0)
        total = g.fold(g.add(group, most), width, 1, 2 * most)
        sums.append(g.rotate(g.scale(total, starts[index] * inverse.gain, largest), -index))
    used = np.sum([np.roll(mask > 0, index) for index, mask in enumerate(starts)], axis=0)
    # A bootstrap errs least near zero, so it comes before the shift that takes small sums to -1.
    shift = ir.Add(used * (inverse.shift + offset * inverse.gain))
    packed = grid.node(shift, [grid.add(sums, largest)], 1.0, inverse.depth + 1 + reserve)
    inverted = grid.node(ir.Polynomial((inverse.series,)), [packed], 1.0)
    unit = factor * inverse.unit
    return [
        g.fold(g.scale(g.rotate(inverted, index), mask * unit), width, -1, unit)
        for index, (g, mask) in enumerate(grid.each(starts))
    ]


def layer_norm(
    grid: Grid,
    nodes: Sequence[int],
    unit: float,
    width: int,
    epsilon: float,
    centred: bool,
    seen: Ranges,
) -> list[int]:
    """The normalised tensor, in units of 1, of one whose unused places hold zero."""
    low, high = seen.span("variance")
    low, high = max(low / VARIANCE_MARGIN, epsilon), high * VARIANCE_MARGIN
    gain = math.sqrt(_SQUARES_BOUND / (2 * width * high))
    per_variance = width * gain**2
    inverse = Inverse.covering(low * per_variance, high * per_variance, 0.5, FINE, grid.name)
    bound, live = math.sqrt(_SQUARES_BOUND), grid.split(np.ones(width))

    # The small variances would not survive a bootstrap.
    xs = [g.scale(x, unit * gain, bound, inverse.depth + 5) for g, x in grid.each(nodes)]
    span = min(grid.row, 1 << (width - 1).bit_length())
    if centred:
        largest = grid.bound(nodes[0]) * math.sqrt(width)
        total = grid.fold(grid.add(nodes, largest), span, 1, largest)
        means = {}
        for g, (index, mask) in grid.each(list(enumerate(live))):
            if (count := int(mask.sum())) not in means:
                first = (np.arange(grid.row) == 0) * (-unit * gain / width)
                means[count] = _spread(grid, grid.scale(total, first, bound), count, bound)
            xs[index] = g.add([xs[index], means[count]], bound)
    squares = [g.node(ir.Multiply(), [x, x], _SQUARES_BOUND) for g, x in grid.each(xs)]
    first_run = (np.arange(grid.row) < span) * 1.0
    offset, factor = epsilon * per_variance, math.sqrt(width)
    (scale,) = invert_sums(grid, [squares], span, [first_run], inverse, factor, offset, reserve=1)
    return [g.node(ir.Multiply(), [x, scale], math.sqrt(width)) for g, x in grid.each(xs)]


def _spread(grid: Grid, node: int, count: int, bound: float) -> int:
    """Copies the first place of each row to its first `count`, by doubling."""
    copies, done = node, 1
    for bit in bin(count)[3:]:
        copies, done = grid.add([copies, grid.rotate(copies, -done)], bound), 2 * done
        if bit == "1":
            copies, done = grid.add([node, grid.rotate(copies, -1)], bound), done + 1
    return copies


@dataclass(frozen=True)
class SoftmaxPlan:
    """No maximum is subtracted. exp(score / 2^k) spans a range that is narrow enough to normalise;
    each of k squarings is normalised again, and has a sum between 1 / keys and 1."""

    middles: Reals  # Of each head.
    reach: float  # A head's scores lie within this of its middle.
    gains: Reals  # Bring each head's first sums into the range of the one inverse.
    exponential: Reals
    inverses: tuple[Inverse, ...]

    @staticmethod
    def of(seen: Ranges, keys: int, copies: int, name: str) -> SoftmaxPlan:
        """Each of the keys is there `copies` times."""
        low = SCORE_MARGIN * np.minimum(seen.low["scores"], 0, dtype=np.float64) - 1
        high = SCORE_MARGIN * np.maximum(seen.high["scores"], 0, dtype=np.float64) + 1
        least_largest = np.minimum(SCORE_MARGIN * seen.low["largest score"], 0, dtype=np.float64)
        for k in range(MOST_SQUARINGS + 1):
            # As logarithms. The calibration's rows may all be short.
            most = np.logaddexp(seen.high[f"log sums {k}"] + 1 / 2**k, math.log(2 * keys))
            least = least_largest / 2**k - 0.01
            if (spread := float((most - least).max())) <= math.log(
                _WIDEST_COARSE if k else _WIDEST_FINE
            ):
                break
        else:
            raise CompileError(
                f"the scores of {name} reach {high.max():.3g}, too far for a softmax"
            )
        # The heads share a polynomial. A narrower one spends its room on where the others reach.
        reach = float((high - low).max()) / 2
        middles = np.clip((high + low) / 2, low.min() + reach, high.max() - reach)
        least_sums = np.exp(least - (middles + reach) / 2**k)
        smallest = float(least_sums.min())
        tolerance = max(FINE / 4 / 2**k * smallest, 1e-9)
        exponential = fit(lambda t: np.exp(reach * (t - 1) / 2**k), tolerance)
        spans = [(copies * smallest, copies * smallest * math.exp(spread))]
        spans += [
            ((1 - _COARSE) ** 2 / (keys * copies) * 0.9, (1 + _COARSE) ** 2 * 1.1 / copies)
        ] * k
        tolerances = [_COARSE] * k + [FINE]
        inverses = (
            Inverse.covering(*s, 1.0, t, name) for s, t in zip(spans, tolerances, strict=True)
        )
        return SoftmaxPlan(middles, reach, smallest / least_sums, exponential, tuple(inverses))


def softmax(
    grid: Grid,
    plan: SoftmaxPlan,
    scores: Sequence[Sequence[int]],
    masks: Sequence[int | Array | None],
    width: int,
    reserve: int,
) -> tuple[list[list[int]], list[int]]:
    """The weights are each group's first result times its second, which the caller may apply after
    the `reserve` levels that it has in mind for the first.

    Scores are over `plan.reach`, and a head's lie in one run of each ciphertext of its group. The
    masks, one for each of those, are nodes or cleartexts.
    """
    *coarse, fine = plan.inverses
    remaining = 2 * len(coarse) + reserve
    exponential = ir.Polynomial((plan.exponential,))

    def by_place(of_heads: Array) -> list[Array]:
        return grid.split(np.repeat(of_heads, width))

    def start(g: Grid, shift: Array, score: int, mask: int | Array | None) -> int:
        y = g.node(exponential, [g.add([score], 1.0, shift)], 1.0, _ALL_LEVELS)
        if mask is None:
            return y
        return g.node(ir.Multiply(), [y, mask], 1.0) if isinstance(mask, int) else g.scale(y, mask)

    def squared(g: Grid, y: int, scale: int) -> int:
        normalised = g.node(ir.Multiply(), [y, scale], 1 + _COARSE)
        return g.node(ir.Multiply(), [normalised] * 2, (1 + _COARSE) ** 2)

    shifted = list(zip(scores, by_place(-plan.middles / plan.reach), strict=True))
    groups = [
        [start(g, shift, *each) for each in zip(group, masks, strict=True)]
        for g, (group, shift) in grid.each(shifted)
    ]
    gains = by_place(plan.gains)
    for inverse in coarse:
        scales = invert_sums(grid, groups, width, gains, inverse, reserve=remaining)
        gains = by_place(np.ones_like(plan.gains))
        pairs = list(zip(groups, scales, strict=True))
        groups = [[squared(g, y, scale) for y in group] for g, (group, scale) in grid.each(pairs)]
        remaining -= 2
    return groups, invert_sums(grid, groups, width, gains, fine, reserve=2)
