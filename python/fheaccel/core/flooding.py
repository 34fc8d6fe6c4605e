"""Noise that drowns a CKKS result's own, which depends on the key. See docs/security.md."""

from __future__ import annotations

import math
import numbers

import numpy as np

from fheaccel import _native as native
from fheaccel.core import security
from fheaccel.core.arrays import Array
from fheaccel.core.errors import InputError
from fheaccel.core.params import Params

# The sum of 2^i times an error is a wide discrete Gaussian (Micciancio and Walter's convolution).
# With this many terms it is still exact in a double.
_TERMS = 48
_WIDTH = security.ERROR_WIDTH * math.sqrt((4**_TERMS - 1) / 3)
_MOST = 2.0**64


def check(flood: float | None, params: Params) -> None:
    if flood is None:
        return
    if params.plain_modulus:
        raise InputError(
            f"{params.scheme.upper()} decrypts to exact integers, which carry no noise to hide; "
            "leave flood out"
        )
    least = 2.0**-params.scale_bits
    if isinstance(flood, bool) or not (isinstance(flood, numbers.Real) and least <= flood <= _MOST):
        raise InputError(
            f"flood is {flood!r}; give the noise's standard deviation, from {least:.2g} to "
            f"{_MOST:.2g} and far above the result's error"
        )


def flooded(values: Array, flood: float | None, ring: native.Ring) -> Array:
    """Rounded to a fine grid, plus a discrete Gaussian on it. Adding a Gaussian of floats would
    leave the values to be read from the sum's lowest bits."""
    if flood is None:
        return values
    if np.iscomplexobj(values):
        return flooded(values.real, flood, ring) + 1j * flooded(values.imag, flood, ring)
    step = float(flood) / _WIDTH
    noise = _wide_gaussian(ring, values.size).reshape(values.shape)
    return np.asarray((np.rint(values / step) + noise) * step)


def _wide_gaussian(ring: native.Ring, count: int) -> Array:
    thresholds, draws = security.gaussian_thresholds(), -(-_TERMS * count >> ring.log_n)
    errors = [native.small_coefficients(ring.vault, None, thresholds) for _ in range(draws)]
    total = np.zeros(count, np.int64)
    for term in np.concatenate(errors)[: _TERMS * count].reshape(_TERMS, count):
        total = 2 * total + term
    return total
