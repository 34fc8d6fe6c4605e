"""Array types that every layer shares."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fheaccel.support.errors import InputError, RangeError

Array: TypeAlias = NDArray[Any]
Reals: TypeAlias = NDArray[np.float64]

# A cleartext operand: one number for all slots, or a vector whose length is a power of two and
# which repeats over the slots.
Plain: TypeAlias = float | complex | Array

MOST_ELEMENTS, MOST_AXES = 1 << 27, 16


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def rounded_up(size: float) -> float:
    """To three significant bits, for a range that a client sees. An exact one would tell it one of
    the server's calibration values."""
    mantissa, exponent = math.frexp(size)
    return math.ldexp(math.ceil(8 * mantissa), exponent - 3)


def broadcast_shape(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return checked_size(np.broadcast_shapes(left, right))
    except ValueError:
        raise InputError(
            f"shapes {left} and {right} do not broadcast; along each axis from the last, give as "
            "many values, or one for them all"
        ) from None


def checked_size(shape: tuple[int, ...]) -> tuple[int, ...]:
    if not 0 < math.prod(shape) <= MOST_ELEMENTS or len(shape) > MOST_AXES:
        raise InputError(
            f"the result would have shape {shape}; an encrypted array has from 1 to "
            f"{MOST_ELEMENTS:,} elements, on at most {MOST_AXES} axes"
        )
    return shape


def cell(index: Iterable[int], argument: int | None = None, row: str = "row") -> str:
    """The name of a place in a batch, counted from 0."""
    first, *rest = map(int, index)
    column = f", column {rest[0]}" if len(rest) == 1 else f", element {tuple(rest)}" * bool(rest)
    return f"{row} {first}{column}" + ("" if argument is None else f" of input {argument}")


def as_numbers(values: Any, what: str) -> Array:
    """A finite float64 or complex128 copy of a number, a sequence, an array or a tensor."""
    _refuse_mask(values, what)
    try:
        array = np.asarray(_without_tensors(values))
        if array.dtype.kind == "O" and all(isinstance(x, numbers.Real) for x in array.flat):
            array = array.astype(np.float64)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InputError(f"{what} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biufc":
        raise InputError(f"{what} must be numbers, not {type(values).__name__} of {array.dtype}")
    if array.size == 0:
        raise InputError(f"{what} is empty; give at least one number")
    if not (is_finite := np.isfinite(array)).all():
        place = np.argwhere(~is_finite)[0]
        where = f", first at {cell(place)}" if array.ndim > 1 else ""
        raise InputError(
            f"{what} contains NaN or infinity{where}; replace those with finite numbers"
        )
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def as_residues(values: Any, modulus: int, what: str, wraps: bool) -> Reals:
    """Whole numbers, as their residues nearest to zero. Unless it `wraps`, none may be as large as
    the modulus, since it would not come back."""
    _refuse_mask(values, what)
    if not (isinstance(values, numbers.Integral) or _holds_integers(values)):
        values = as_numbers(values, what)
        if (odd := values[(values != np.rint(values.real)) | (np.abs(values) > 2**53)]).size:
            raise InputError(
                f"{what} holds {odd.flat[0]}, and these parameters take only exact integers; scale "
                "fractions to whole numbers, or use Params.ckks"
            )
        values = values.real.astype(np.int64)
    exact = np.asarray(values)
    if exact.dtype.kind not in "ib":  # NumPy makes floats of some integers beyond 63 bits.
        exact = np.asarray(values, object)
    exact = exact if exact.dtype == object else exact.astype(np.int64)
    if not wraps and np.any(outside := (exact <= -modulus) | (exact >= modulus)):
        raise RangeError(
            f"{what} holds {exact[outside].flat[0]}, too large for plain_modulus={modulus}; raise "
            "that, or reduce the values first"
        )
    return np.asarray(centred(exact, modulus), np.float64)


def centred(values: Any, modulus: int) -> Any:
    residues = values % modulus
    return residues - modulus * (residues > modulus // 2)


def _holds_integers(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        if values.dtype != object:
            return values.dtype.kind in "iu" and values.size > 0
        values = [*values.flat]
    if not (isinstance(values, list | tuple | range) and values):
        return False
    return all(isinstance(x, numbers.Integral) for x in values)


def _refuse_mask(values: Any, what: str) -> None:
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        raise InputError(f"{what} has masked values; replace them with its filled method")


def _without_tensors(values: Any) -> Any:
    if hasattr(values, "detach"):
        values = values.detach().cpu().resolve_conj()
        return (values if values.is_complex() else values.double()).numpy()
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        return [_without_tensors(item) for item in values]
    return values
