"""Noise that covers a CKKS result's own, which depends on the key (docs/internals/security.md)."""

from __future__ import annotations

import hashlib
import math
import numbers
import struct
from collections.abc import Callable

import numpy as np

from fheaccel import _native as native
from fheaccel.params import security
from fheaccel.params.parameters import Params
from fheaccel.rlwe.encryption import Secret
from fheaccel.support.arrays import Array
from fheaccel.support.errors import InputError

# What every decryption adds, over the estimate of the result's own noise.
MARGIN = 1.25
# The sum of 2^i times an error is a wide discrete Gaussian (Micciancio and Walter's convolution).
# With this many terms it is still exact in a double.
_FLOOD_TERMS = 48
_MOST = 2.0**64


def check(flood: float | None, params: Params, deviation: float) -> None:
    """`deviation` is that of the result's own noise."""
    if flood is None:
        return
    if params.plain_modulus:
        raise InputError(
            f"{params.scheme.upper()} decrypts to exact integers, which carry no noise to hide; "
            "leave flood out"
        )
    least = 2 * MARGIN * deviation
    if isinstance(flood, bool) or not (isinstance(flood, numbers.Real) and least <= flood <= _MOST):
        raise InputError(
            f"flood is {flood!r}; give the noise's standard deviation, from {least:.2g} to "
            f"{_MOST:.2g} and far above the result's error"
        )


def covered(slots: Array, deviation: float, secret: Secret) -> Array:
    """With noise that is a keyed function of the slots, so that repeating shows nothing new."""

    def seed(draw: int) -> bytes:
        keyed = hashlib.sha256(secret.coefficients.data)
        keyed.update(slots.data)
        keyed.update(struct.pack("<dq", deviation, draw))
        return keyed.digest()

    return _with_noise(slots, MARGIN * deviation, 1, secret.ring, seed)


def flooded(values: Array, flood: float | None, ring: native.Ring) -> Array:
    if flood is None:
        return values
    return _with_noise(values, float(flood), _FLOOD_TERMS, ring, lambda draw: None)


def _with_noise(
    values: Array,
    deviation: float,
    terms: int,
    ring: native.Ring,
    seed: Callable[[int], bytes | None],
) -> Array:
    """Rounded to a grid, plus a discrete Gaussian on it. Adding a Gaussian of floats would leave
    the values to be read from the sum's lowest bits."""
    parts = np.array(values, order="C").reshape(-1).view(np.float64)
    count, thresholds = terms * parts.size, security.gaussian_thresholds()
    draws = range(-(-count >> ring.log_n))
    errors = [native.small_coefficients(ring.vault, seed(draw), thresholds) for draw in draws]
    noise = np.zeros(parts.size, np.int64)
    for term in np.concatenate(errors)[:count].reshape(terms, -1):
        noise = 2 * noise + term
    step = deviation / (security.ERROR_WIDTH * math.sqrt((4**terms - 1) / 3))
    return (
        np.asarray((np.rint(parts / step) + noise) * step).view(values.dtype).reshape(values.shape)
    )
