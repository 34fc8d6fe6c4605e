"""Checks the numbers that users hand in."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fheaccel.api import origins
from fheaccel.support import limits
from fheaccel.support.arrays import Array
from fheaccel.support.errors import InputError, RangeError

# Called with the fraction that is done, and the name of what is under way.
Progress: TypeAlias = Callable[[float, str], None]


def no_progress(fraction: float, name: str) -> None:
    pass


def check_progress(progress: Any) -> None:
    if progress and not callable(progress):
        raise InputError(
            f"progress is {progress!r}; give a function of the fraction done and a name, or None"
        )


def padded(vector: Array, slots: int) -> Array:
    return np.pad(np.atleast_1d(vector), (0, slots - vector.size))


def require_within(values: Array, max_value: float, what: str) -> None:
    if (largest := np.abs(values).max()) > max_value:
        raise RangeError(
            f"{what} reaches {largest:.6g}, too large for max_value={max_value:g}; "
            "raise max_value in the parameters, or scale the values down"
        )


def as_integer(value: Any, what: str) -> int:
    if not isinstance(value, numbers.Integral):
        raise InputError(f"{what} must be a whole number, not {value!r}")
    return int(value)


def as_ranks(value: Any) -> int:
    if not 1 <= as_integer(value, "ranks") <= limits.RANKS.most:
        raise InputError(f"ranks is {value}; use a whole number from 1 to {limits.RANKS.most}")
    return int(value)


def require_type(value: Any, kind: type, what: str) -> None:
    if not isinstance(value, kind):
        raise InputError(
            f"{what} must be {kind.__name__}, not {type(value).__name__}{origins.cite(value)}"
        )
