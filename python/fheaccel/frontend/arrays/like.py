"""What an array can do, by NumPy's rules, in terms of a few primitives.

Ciphertexts, and both stand-ins for them in a function that is being compiled, supply those.
"""

from __future__ import annotations

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self, TypeAlias, cast

import numpy as np

from fheaccel.frontend.arrays import dispatch
from fheaccel.support.arrays import Array, as_numbers, as_residues, broadcast_shape, checked_size
from fheaccel.support.errors import IndexingError, InputError, MismatchError
from fheaccel.support.shortage import survives_shortage

Axis: TypeAlias = int | Sequence[int] | None
Interval: TypeAlias = tuple[float, float]


@survives_shortage
class ArrayLike(ABC):
    is_complex: bool
    is_boolean = False  # Known to hold only ones and zeros.

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    def plain_modulus(self) -> int:
        return 0

    @abstractmethod
    def picked(self, elements: Array) -> Self:
        """Those of the flattened array, in the shape of `elements`. -1 picks zero."""

    @abstractmethod
    def plus(self, other: Self | Array) -> Self: ...

    @abstractmethod
    def times(self, other: Self | Array) -> Self: ...

    @abstractmethod
    def totals(self, gain: float) -> Self:
        """Over the last axis."""

    @abstractmethod
    def mapped(
        self, function: Callable[[Array], Array], name: str, within: Interval | None
    ) -> Self:
        """Each element through the function."""

    @abstractmethod
    def conjugate(self) -> Self: ...

    def contracted(self, other: Self | Array) -> Self:
        """Of (..., m, k) and (..., n, k), over k."""
        return (self[..., :, None, :] * other[..., None, :, :]).totals(1.0)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def T(self) -> Self:
        """The array with its axes reversed."""
        return self.transpose()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an encrypted scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, ArrayLike) for part in parts):
            raise InputError("an encrypted value cannot be an index; multiply by a mask instead")
        return self.moved(lambda labels: labels[index])

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise InputError("an encrypted array never changes; make a new one with np.where")

    def __bool__(self) -> bool:
        raise InputError("an encrypted value cannot decide a branch; compute both sides instead")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ArrayLike | numbers.Number | np.ndarray | list | tuple):
            raise InputError("encrypted values cannot be compared; decrypt them first")
        return NotImplemented

    __hash__ = object.__hash__

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise InputError("NumPy cannot read an encrypted value; use its operators, or decrypt it")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        return dispatch.universal(self, ufunc, method, args, options)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        return dispatch.general(self, function, args, options)

    def __add__(self, other: Any) -> Self:
        return self.plus(self.operand(other))

    def __mul__(self, other: Any) -> Self:
        if getattr(other, "__array_ufunc__", True) is None:  # It makes its own products.
            return NotImplemented
        return self.times(self.operand(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __pos__(self) -> Self:
        return self

    def __neg__(self) -> Self:
        return self * -1

    def __sub__(self, other: Any) -> Self:
        other = self.operand(other)
        return self.plus(np.asarray(-other) if isinstance(other, np.ndarray) else -other)

    def __rsub__(self, other: Any) -> Self:
        return (-self).plus(self.operand(other))

    def __truediv__(self, other: Any) -> Self:
        self._require_fractions("divided")
        if isinstance(divisor := self.operand(other), ArrayLike):
            return self.times(divisor.function(np.reciprocal, "1 / x"))
        if np.abs(divisor).min() < np.finfo(float).tiny:
            raise InputError("division by zero; use a divisor without zeros")
        return self.times(self.clear(1 / divisor, "the operand"))

    def __rtruediv__(self, other: Any) -> Self:
        self._require_fractions("divided")
        return self.function(np.reciprocal, "1 / x").times(self.operand(other))

    def __pow__(self, exponent: Any) -> Self:
        if isinstance(exponent, ArrayLike) or (power := as_numbers(exponent, "an exponent")).ndim:
            raise InputError("an exponent must be one number; use np.exp(exponent * np.log(x))")
        if power.imag or power.real < 0 or power.real % 1:
            return self.function(lambda x: x**power, f"x ** {exponent}")
        square, factors, count = self, [], int(power.real)
        while count:
            factors += [square] * (count & 1)
            square = square * square if (count := count >> 1) else square
        return math.prod(factors[1:], start=factors[0]) if factors else self * 0 + 1

    def __rpow__(self, base: Any) -> Any:
        return np.power(base, self)

    def __abs__(self) -> Self:
        return self.function(np.abs, "abs")

    def __lt__(self, other: Any) -> Any:
        return np.less(self, other)

    def __le__(self, other: Any) -> Any:
        return np.less_equal(self, other)

    def __gt__(self, other: Any) -> Any:
        return np.greater(self, other)

    def __ge__(self, other: Any) -> Any:
        return np.greater_equal(self, other)

    def __matmul__(self, other: Any) -> Self:
        right = self.operand(other)
        _require_inner(self.shape, right.shape)
        if self.ndim == right.ndim == 1:
            return (self * right).totals(1.0)
        rows = self if self.ndim > 1 else self[None]
        product = rows.contracted(right.swapaxes(-1, -2) if right.ndim > 1 else right[None])
        return product[(..., *(slice(None) if x.ndim > 1 else 0 for x in (self, right)))]

    def __rmatmul__(self, other: Any) -> Self:
        left = self.operand(other)
        _require_inner(left.shape, self.shape)
        flipped = [x.swapaxes(-1, -2) if x.ndim > 1 else x for x in (self, left)]
        product: Self = flipped[0] @ flipped[1]  # type: ignore[assignment]
        return product.swapaxes(-1, -2) if min(self.ndim, left.ndim) > 1 else product

    def dot(self, other: Any) -> Self:
        """As `numpy.dot`: for vectors and matrices, the same as `@`.

        Args:
            other: An array, encrypted or clear.

        Returns:
            The product, at least one level lower.

        Raises:
            FheError: If the shapes do not fit, or levels or rotation keys are lacking.
        """
        product: Self = dispatch.dot(self, self.operand(other))
        return product

    def reshape(self, *shape: Any) -> Self:
        """As NumPy's. It takes no level.

        Args:
            *shape: The new lengths, of which one may be -1.

        Returns:
            The same elements in that shape.

        Raises:
            FheError: If the shape has another size.
        """
        return self.moved(lambda labels: labels.reshape(*shape))

    def transpose(self, *axes: Any) -> Self:
        """As NumPy's. It takes no level.

        Args:
            *axes: Their new order. By default they are reversed.

        Returns:
            The array with its axes in that order.

        Raises:
            FheError: If these are not its axes.
        """
        return self.moved(lambda labels: labels.transpose(*axes))

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """As NumPy's. It takes no level.

        Args:
            axis1: One axis.
            axis2: Another.

        Returns:
            The array with the two exchanged.

        Raises:
            FheError: If these are not its axes.
        """
        return self.moved(lambda labels: labels.swapaxes(axis1, axis2))

    def flatten(self) -> Self:
        """As NumPy's. It takes no level.

        Returns:
            The elements as a vector, row after row.
        """
        return self.reshape(-1)

    ravel = flatten

    def sum(self, axis: Axis = None, *, keepdims: bool = False) -> Self:
        """As NumPy's. It takes one level.

        Args:
            axis: One axis or several. By default all of them.
            keepdims: Whether those axes stay, with a length of 1.

        Returns:
            The sums.

        Raises:
            FheError: If there is no such axis, or levels or rotation keys are lacking.
        """
        return self.reduced(axis, keepdims, lambda runs: runs.totals(1.0))

    def mean(self, axis: Axis = None, *, keepdims: bool = False) -> Self:
        """As NumPy's. It takes one level.

        Args:
            axis: One axis or several. By default all of them.
            keepdims: Whether those axes stay, with a length of 1.

        Returns:
            The means.

        Raises:
            FheError: As `sum` does, and for exact integers.
        """
        self._require_fractions("averaged")
        return self.reduced(axis, keepdims, lambda runs: runs.totals(1 / runs.shape[-1]))

    def var(self, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Self:
        """As NumPy's. It takes three levels.

        Args:
            axis: One axis or several. By default all of them.
            ddof: The squares are divided by their count less this.
            keepdims: Whether those axes stay, with a length of 1.

        Returns:
            The variances.

        Raises:
            FheError: As `mean` does, and if `ddof` leaves nothing to divide by.
        """

        def variances(runs: Self) -> Self:
            if not (isinstance(ddof, numbers.Real) and ddof < runs.shape[-1]):
                raise InputError(f"ddof is {ddof!r}; use a number below {runs.shape[-1]}")
            centred = runs - runs.mean(-1, keepdims=True)
            squares = centred * (centred.conjugate() if self.is_complex else centred)
            return squares.totals(1 / (runs.shape[-1] - ddof))

        return self.reduced(axis, keepdims, variances)

    def std(self, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Self:
        return self.var(axis, ddof=ddof, keepdims=keepdims).function(np.sqrt, "sqrt")

    def prod(self, axis: Axis = None, *, keepdims: bool = False) -> Self:
        return self.reduced(axis, keepdims, lambda runs: dispatch.in_pairs(runs, np.multiply))

    def max(self, axis: Axis = None, *, keepdims: bool = False) -> Self:
        return self.reduced(axis, keepdims, lambda runs: dispatch.in_pairs(runs, np.maximum))

    def min(self, axis: Axis = None, *, keepdims: bool = False) -> Self:
        return self.reduced(axis, keepdims, lambda runs: dispatch.in_pairs(runs, np.minimum))

    def clip(self, min: Any = None, max: Any = None) -> Any:
        raised = self if min is None else np.maximum(self, min)
        return raised if max is None else np.minimum(raised, max)

    def polyval(self, coefficients: Any) -> Self:
        """A polynomial of each element. Degree d takes about log2(d) + 1 levels.

        Args:
            coefficients: Those of 1, x, x² and so on. `numpy.polyval` has the opposite order.

        Returns:
            The polynomial's values.

        Raises:
            FheError: If the coefficients are not a vector of numbers, or levels are lacking.
        """
        if (terms := self.clear(coefficients, "the coefficients")).ndim != 1:
            raise InputError(f"the coefficients have shape {terms.shape}; give a vector")
        powers = [self]

        def of(part: Array) -> Any:
            if not part[1:].any():
                return part[0]
            log = int(np.flatnonzero(part)[-1]).bit_length() - 1
            while len(powers) <= log:
                powers.append(powers[-1] * powers[-1])
            return powers[log] * of(part[1 << log :]) + of(part[: 1 << log])

        total: Self = of(terms) if terms[1:].any() else self * 0 + terms[0]
        return total

    def apply(self, function: Callable[[Any], Any], interval: Interval) -> Self:
        """Any function of each element, by a polynomial that errs by about 0.0001.

        A smooth function takes about six levels, and one with a corner, such as ReLU, 14.
        Decryption raises if an element lay outside the interval.

        Args:
            function: From a real array, or one number, to the same.
            interval: The least and the greatest value that an element may have.

        Returns:
            The function's values.

        Raises:
            FheError: If the function is not finite on the interval or is too rough there, if
                levels are lacking, and for exact integers.
        """
        if not callable(function):
            raise InputError(f"apply takes a function, not {type(function).__name__}")
        ends = as_numbers(interval, "the interval")
        if ends.shape != (2,) or np.iscomplexobj(ends) or ends[0] >= ends[1]:
            raise InputError(f"the interval is {interval!r}; give (low, high), with low below high")
        name, each = getattr(function, "__name__", "the function"), np.vectorize(function, [float])
        whole = function if isinstance(function, np.ufunc) else each
        return self.function(whole, name, (float(ends[0]), float(ends[1])))

    def function(
        self, function: Callable[[Array], Array], name: str, within: Interval | None = None
    ) -> Self:
        if self.plain_modulus or self.is_complex:
            held = "complex values" if self.is_complex else "exact integers"
            raise InputError(
                f"{name} is approximated, which needs real numbers in CKKS, and these are {held}; "
                "use sums and products"
            )
        return self.mapped(function, name, within)

    def moved(self, move: Callable[[Array], Any]) -> Self:
        """Anything that NumPy does without arithmetic. A zero that it adds stays one."""
        try:
            labels = np.asarray(move(np.arange(1, self.size + 1).reshape(self.shape)))
        except (IndexError, ValueError, TypeError) as error:
            kind = IndexingError if isinstance(error, IndexError) else InputError
            raise kind(f"{error}; the encrypted array has shape {self.shape}") from None
        checked_size(labels.shape)
        return self.picked(labels - 1)

    def reduced(self, axis: Axis, keepdims: bool, reduce: Callable[[Self], Self]) -> Self:
        """`reduce` takes away the last axis."""
        axes: Any = range(self.ndim) if axis is None else np.atleast_1d(axis).tolist()
        lasts = range(-len(axes), 0)
        runs = self.moved(lambda labels: np.moveaxis(labels, axes, lasts))
        result = reduce(runs.reshape(*runs.shape[: self.ndim - len(axes)], -1))
        return result.moved(lambda labels: np.expand_dims(labels, [*axes] * bool(keepdims)))

    def operand(self, other: Any) -> Self | Array:
        if not isinstance(other, ArrayLike):
            return self.clear(other, "the operand")
        if not self.is_beside(other):
            raise MismatchError(
                "a compiled function cannot use a ciphertext from outside; make it an argument"
            )
        return cast(Self, other)

    def is_beside(self, other: object) -> bool:
        """Whether the two can be combined."""
        return isinstance(other, type(self))

    def clear(self, values: Any, what: str) -> Array:
        if modulus := self.plain_modulus:
            return as_residues(values, modulus, what, wraps=True)
        return as_numbers(values, what)

    def _require_fractions(self, verb: str) -> None:
        if modulus := self.plain_modulus:
            raise InputError(
                f"encrypted integers cannot be {verb}, since there are no fractions; multiply by "
                f"the inverse, pow(divisor, -1, {modulus}), or use Params.ckks"
            )


def _require_inner(left: tuple[int, ...], right: tuple[int, ...]) -> None:
    if not (left and right and left[-1] == right[-min(len(right), 2)]):
        raise InputError(
            f"arrays of shapes {left} and {right} have no matrix product; give the first as many "
            "columns as the second has rows"
        )
    broadcast_shape(left[:-2], right[:-2])
