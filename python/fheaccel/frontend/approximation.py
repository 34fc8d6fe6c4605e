"""Chooses the interval on which a function is approximated, and the polynomials for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fheaccel.circuits.approximation.fitting import fit
from fheaccel.circuits.approximation.piecewise import Corner, Curve, Pieces
from fheaccel.support.arrays import Reals
from fheaccel.support.errors import ParameterError

TOLERANCE = 1e-4  # Absolute, or relative if the values stay below 1.
RELATIVE_TOLERANCE = 5e-4  # Beside a pole, where a small value is as useful as a large one.
_EDGE_TOLERANCE = 2e-3  # As a share of the values, where a root's domain ends inside the range.
_CUSP_TOLERANCE = 4e-3  # The same where it starts inside. All but the nearest values err far less.
_FINEST = 1e-7  # Noise is about this share of the largest value.
# A margin may not make a function this many times as large as it was in calibration.
_MOST_GROWTH = 16.0
_EDGE = 1e-4  # Noise may take a value this share of the range beyond it.
_FOR_NOISE = 1 + 1.5e-6  # Too near the ends for those to count as corners.
_POINTS = 2001


@dataclass(frozen=True, eq=False)
class Approximation:
    """f(centre + radius * t) / unit for t in [-1, 1], as its corners' parts plus a series."""

    centre: float
    radius: float
    unit: float
    corners: tuple[Corner, ...]
    series: Reals
    error: float  # Of the series.
    pieces: Pieces

    @property
    def room(self) -> float:
        """Slots hold t / room, and so stay within 1 of every corner."""
        reach = max((abs(corner.place) for corner in self.corners), default=0)
        return 1 + reach + 1e-3 * any(corner.jump for corner in self.corners)

    def exact(self, t: Reals) -> Reals:
        """What the parts would give, if each had no error."""
        total = np.polynomial.chebyshev.chebval(t, self.series)
        for corner in self.corners:
            total += corner.bend * np.maximum(t - corner.place, 0)
            total += corner.jump / 2 * np.sign(t - corner.place - self.side(corner) * 1e-7)
        return np.asarray(total)

    def side(self, corner: Corner) -> int:
        """1 if the function has not yet jumped at the very place, -1 if it has, 0 if halfway."""
        place = float(f"{self.centre + self.radius * corner.place:.9g}")
        at, before = (place - self.centre) / self.radius, corner.place - 1e-7
        made = np.diff(self.pieces.function(np.array([before, at])))[0] / (corner.jump or 1)
        return 1 if made < 0.25 else -1 if made > 0.75 else 0


def around_zero(
    function: Curve, span: tuple[float, float], radius: float, looseness: float = 1.0
) -> Approximation | None:
    """If the function is tame on the whole of [-radius, radius]."""
    if not _is_tame(function, -radius, radius, span):
        return None
    try:
        return _approximate(function, 0.0, radius, looseness)
    except ParameterError:
        return None


def around_span(function: Curve, span: tuple[float, float], looseness: float) -> Approximation:
    """With as much room on each side as the function allows. Raises ParameterError."""
    low, high = span
    width = high - low or abs(high) or 1.0
    lows, highs = (
        [x for x in _outwards(end, sign, width, low * high > 0) if _is_tame(function, end, x, span)]
        for end, sign in ((low, -1), (high, 1))
    )
    start, end = (lows or [low])[0], (highs or [high])[0]
    room = _EDGE * (end - start or width)
    if low - start >= room / 64 and end - high >= room / 64:
        return _approximate(
            function, (start + end) / 2, (end - start) / 2, looseness, is_relative=low * high > 0
        )
    # The domain ends with the data, as a root's does at zero.
    outer = min(start, low - room), max(end, high + room)

    def clipped(x: Reals) -> Reals:
        return function(np.clip(x, start, end))

    sizes = np.abs(function(np.array([start, end, (start + end) / 2])))
    if (sizes[:2] > _MOST_GROWTH * sizes[2]).any():
        raise ParameterError("it is too steep there")
    return _approximate(
        clipped, sum(outer) / 2, (outer[1] - outer[0]) / 2, looseness, is_rough=True
    )


def within(function: Curve, span: tuple[float, float]) -> Approximation:
    """On just that span. Raises ParameterError."""
    low, high = span

    def clipped(x: Reals) -> Reals:
        return function(np.clip(x, low, high))

    return _approximate(
        clipped, (low + high) / 2, (high - low) / 2 * _FOR_NOISE, 1.0, is_rough=True
    )


def _outwards(end: float, sign: int, width: float, is_one_sided: bool) -> Iterator[float]:
    """The widest first. What never changes sign may be a divisor, and is widened by factors."""
    if is_one_sided:
        return (end * factor ** (sign * np.sign(end)) for factor in (4, 2, 1.1))
    return (end + sign * share * width for share in (0.5, 0.1, 0.01, 2e-3, 3e-4))


def _is_tame(function: Curve, start: float, end: float, span: Sequence[float]) -> bool:
    with np.errstate(all="ignore"):
        seen = np.abs(function(np.linspace(span[0], span[1], _POINTS)))
        found = np.abs(function(np.linspace(start, end, _POINTS)))
    usual = np.max(seen, where=np.isfinite(seen), initial=0)
    return bool(found.max() <= max(_MOST_GROWTH * usual * 1.01, 2 * abs(start), 2 * abs(end)))


def _approximate(
    function: Curve,
    centre: float,
    radius: float,
    looseness: float,
    is_relative: bool = False,
    is_rough: bool = False,
) -> Approximation:
    def on_unit_interval(t: Reals) -> Reals:
        with np.errstate(all="ignore"):
            return function(centre + radius * t)

    values = on_unit_interval(np.linspace(-1, 1, _POINTS))
    if not np.isfinite(values).all():
        raise ParameterError("it is not finite there")
    unit = float(np.abs(values).max()) or 1.0
    pieces = Pieces.of(lambda t: on_unit_interval(t) / unit)
    tolerance = looseness * TOLERANCE / max(unit, 1.0)
    if is_relative and (values.min() > 0 or values.max() < 0):
        tolerance = min(tolerance, looseness * RELATIVE_TOLERANCE * np.abs(values).min() / unit)
    # A corner's ReLU errs by this much anyway.
    tolerance = max(
        tolerance, _FINEST, *(looseness * TOLERANCE / 2 * abs(x.bend) for x in pieces.corners)
    )
    if is_rough and not _fits(pieces.rest, tolerance):
        tolerance = max(looseness * _EDGE_TOLERANCE, tolerance)
    if pieces.has_cusp and not _fits(pieces.rest, tolerance):
        tolerance = max(_CUSP_TOLERANCE, tolerance)
    series = fit(pieces.rest, tolerance)
    series[np.abs(series) < _FINEST / 10] = 0.0
    found = Approximation(centre, radius, unit, pieces.corners, series, tolerance, pieces)
    return found if series[2:].any() else replace(found, error=0.0)


def _fits(function: Curve, tolerance: float) -> bool:
    try:
        return fit(function, tolerance) is not None
    except ParameterError:
        return False
