"""Polynomials that stand in for activation functions on [-1, 1]."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy import fft, optimize

from fheaccel.circuits.minimax import compose, sign_stages
from fheaccel.core.arrays import Reals
from fheaccel.core.errors import ParameterError

MAX_LEVELS = 13

_ROUNDING = 1e-14  # Relative to a function's size: what the transform leaves of a zero term.


@cache
def relu_stages(degrees: tuple[int, ...] = (15, 15, 31)) -> tuple[Reals, ...]:
    """Chebyshev series p1 .. pn with ReLU(x) close to x * pn(.. p1(x)) on [-1, 1].

    A narrow gap in the sign leaves a large ripple, and a wide one rounds off the corner; the gap
    is the one that minimises ReLU's largest error. The arrays are shared, and so read-only.
    """
    resolution = 1 / math.prod(degrees)
    x = np.r_[np.geomspace(resolution / 10, 1, 2000), np.linspace(0, 1, 2000)]

    def error(log_gap: float) -> float:
        return float(np.abs(x * (compose(sign_stages(degrees, math.exp(log_gap)), x) - 1)).max())

    log_gaps = (math.log(resolution / 2), math.log(min(100 * resolution, 0.9)))
    best = optimize.minimize_scalar(error, bounds=log_gaps, options={"xatol": 0.01})
    *inner, sign = sign_stages(degrees, math.exp(best.x))
    step = sign / 2
    step[0] = 0.5
    for series in (*inner, step):
        series.setflags(write=False)
    return (*inner, step)


def fit(function: Callable[[Reals], Reals], tolerance: float) -> Reals:
    """The shortest Chebyshev series of `function` that errs by at most `tolerance` on [-1, 1].

    Its degree is at least 1. Terms that vanish by symmetry are exactly zero. Raises
    ParameterError if the series would take more than MAX_LEVELS levels.
    """
    intervals = 4 << MAX_LEVELS
    values = function(np.cos(np.linspace(0, np.pi, intervals + 1)))
    if not np.isfinite(values).all():
        raise ParameterError("the function is not finite on [-1, 1]; narrow its range")
    spectrum = fft.dct(values, type=1) / intervals
    spectrum[np.abs(spectrum) < _ROUNDING * np.abs(values).max()] = 0.0

    def suffices(degree: int) -> bool:
        truncated = fft.dct(spectrum[: degree + 1], type=1, n=intervals + 1) / 2
        return bool(np.abs(truncated - values).max() <= tolerance)

    levels = next((k for k in range(1, MAX_LEVELS + 1) if suffices((1 << k) - 1)), None)
    if levels is None:
        raise ParameterError(
            f"no polynomial of {MAX_LEVELS} levels comes within {tolerance:g} of the function; "
            "narrow its range or allow a larger error"
        )
    too_low, degree = (1 << levels - 1) - 1, (1 << levels) - 1
    while degree - too_low > 1:
        middle = (too_low + degree) // 2
        too_low, degree = (too_low, middle) if suffices(middle) else (middle, degree)
    series: Reals = spectrum[: degree + 1].copy()
    series[0] /= 2
    return series
