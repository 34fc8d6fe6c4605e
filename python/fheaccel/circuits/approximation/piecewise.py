"""Any function on [-1, 1], as ReLUs at its corners, signs at its jumps and a smooth rest.

A polynomial converges slowly beside a corner, and never beside a jump, but the composite ones for
ReLU and the sign are cheap. The function is only ever called, so nothing here lists activations.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from fheaccel.support.arrays import Reals
from fheaccel.support.errors import ParameterError

Curve: TypeAlias = Callable[[Reals], Reals]

MOST_CORNERS = 16

_GRID, _ZOOM, _ZOOMS = 1 << 14, 64, 7
# A corner's two sides are measured this far from it, and again much nearer, where they must agree.
_SIDE, _NEARER = 2.0**-20, 16
_NEGLIGIBLE = 1e-5  # As a share of the function's size.


@dataclass(frozen=True)
class Corner:
    place: float
    bend: float  # The change of slope.
    jump: float


@dataclass(frozen=True)
class Pieces:
    function: Curve
    corners: tuple[Corner, ...] = ()

    @staticmethod
    def of(function: Curve) -> Pieces:
        """Raises ParameterError if it has more than MOST_CORNERS."""
        pieces = Pieces(function)
        size = float(np.abs(function(np.linspace(-1, 1, 1001))).max())
        while corner := _corner_at(pieces, _roughest(pieces.rest), size):
            if len(pieces.corners) == MOST_CORNERS:
                raise ParameterError(f"it has more than {MOST_CORNERS} corners and jumps")
            pieces = replace(pieces, corners=(*pieces.corners, corner))
        return pieces

    @property
    def has_cusp(self) -> bool:
        """Whether the rest somewhere rises as a root does."""
        place = _roughest(self.rest)
        far, near = (np.ptp(self.rest(place + _SIDE * np.array([-x, 0, x]))) for x in (1, 1 / 256))
        return bool(2 * near < far < 64 * near)

    def rest(self, x: Reals) -> Reals:
        """The function, less bend * ReLU(x - place) + jump * sign(x - place) / 2 at each corner."""
        for corner in self.corners:
            if corner.jump:
                near = np.abs(x - corner.place) < _SIDE / _NEARER
                x = np.where(near, corner.place + _SIDE / _NEARER, x)
        y = self.function(x)
        for corner in self.corners:
            past = x - corner.place
            y = y - corner.bend * np.maximum(past, 0) - corner.jump / 2 * np.sign(past)
        return y


def _roughest(function: Curve) -> float:
    low, high, count = -1.0, 1.0, _GRID
    for _ in range(_ZOOMS):
        # An uneven count, so that no point lands on a round number.
        x = np.linspace(low, high, count + 2)
        at = int(np.abs(np.diff(function(x), 3)).argmax())
        low, high, count = x[at], x[at + 3], _ZOOM
    return (low + high) / 2


def _corner_at(pieces: Pieces, place: float, size: float) -> Corner | None:
    place = 0.0 if abs(place) < 1e-10 else place
    if abs(place) > 1 - 2 * _SIDE or any(abs(place - c.place) < _SIDE for c in pieces.corners):
        return None

    def sides(step: float) -> tuple[float, float]:
        far_left, left, right, far_right = pieces.rest(place + step * np.array([-2, -1, 1, 2.0]))
        before, after = 2 * left - far_left, 2 * right - far_right
        return ((far_right - right) - (left - far_left)) / step, after - before

    (bend, jump), (near_bend, near_jump) = sides(_SIDE), sides(_SIDE / _NEARER)
    bend, jump = (
        _rounded(far) if abs(far) > _NEGLIGIBLE * size and abs(near - far) < abs(far) / 50 else 0.0
        for far, near in ((bend, near_bend), (jump, near_jump))
    )
    return Corner(place, bend, jump) if bend or jump else None


def _rounded(x: float) -> float:
    return float(f"{x:.8g}")
