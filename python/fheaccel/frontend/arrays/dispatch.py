"""NumPy's own functions, when an argument is encrypted."""

from __future__ import annotations

import inspect
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fheaccel.support.arrays import Array, checked_size
from fheaccel.support.errors import InputError

if TYPE_CHECKING:
    from fheaccel.frontend.arrays.like import ArrayLike

_MOST_IMPULSES = 1 << 12
_ARITHMETIC: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.matmul: operator.matmul,
    np.negative: operator.neg,
    np.positive: operator.pos,
    np.square: lambda x: x * x,
    np.conjugate: lambda x: x.conjugate(),
}
_REFLECTED = {np.add: "radd", np.subtract: "rsub", np.multiply: "rmul"}
_REFLECTED |= {np.divide: "rtruediv", np.matmul: "rmatmul"}  # type: ignore[dict-item]
_ORDERINGS = np.less, np.less_equal, np.greater, np.greater_equal
COMPARISONS = {f"np.{each.__name__}" for each in _ORDERINGS}
_REDUCTIONS = {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"}


def universal(
    own: ArrayLike, ufunc: np.ufunc, method: str, args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    name = f"np.{ufunc.__name__}"
    if "out" in options:
        raise InputError(
            "a NumPy array cannot hold an encrypted value; write a = a + x, not a += x"
        )
    if method == "reduce" and ufunc in _REDUCTIONS:
        return _called(name, getattr(own, _REDUCTIONS[ufunc]), (), {"axis": 0, **options})
    if method != "__call__" or options or ufunc.nout > 1 or ufunc in (np.equal, np.not_equal):
        _refuse(name + f".{method}" * (method != "__call__") + " with options" * bool(options))
    first, last = args[0], args[-1]
    if first is not own and not _is_encrypted(first) and ufunc in _REFLECTED:
        return getattr(own, f"__{_REFLECTED[ufunc]}__")(first)
    if ufunc in _ARITHMETIC:
        return _ARITHMETIC[ufunc](*args)
    if ufunc is np.power and first is own:
        return own**last
    operands = [own.operand(each) for each in args]
    if sum(map(_is_encrypted, operands)) == 1 and all(x is own or not x.ndim for x in operands):
        return own.function(lambda x: 1.0 * ufunc(*(x if y is own else y for y in operands)), name)
    if ufunc in _ORDERINGS:
        return ufunc(np.subtract(first, last), 0)
    if ufunc in (np.maximum, np.minimum):
        return ufunc(np.subtract(first, last), 0) + last
    _refuse(f"{name} of two arrays")


def general(own: ArrayLike, function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    name, first = function.__name__, args[0] if args else None
    if name in _JOINS and args:
        return _joined(own, lambda labels: function(labels, *args[1:], **options), args[0])
    if name in _COMPOSITES:
        return _called(f"np.{name}", _COMPOSITES[name], args, options)
    is_alone = first is own and not any(map(_is_encrypted, (*args[1:], *options.values())))
    if name in _MOVES and is_alone:
        return own.moved(lambda labels: function(labels, *args[1:], **options))
    if name in _METHODS and first is own:
        return _called(f"np.{name}", getattr(own, name.removeprefix("a")), args[1:], options)
    if name in ("shape", "ndim", "size"):
        return function(np.broadcast_to(0, own.shape), *args[1:], **options)
    _refuse(f"np.{name}")


def in_pairs(runs: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """A tournament along the last axis."""
    waiting = []
    while (count := runs.shape[-1]) > 1:
        waiting += [runs[..., -1]] * (count % 2)
        runs = combine(runs[..., : count // 2], runs[..., count // 2 : count // 2 * 2])
    return reduce(combine, [*waiting, runs[..., 0]])


def dot(a: Any, b: Any) -> Any:
    if not (np.ndim(a) and np.ndim(b)):
        return a * b
    return _tensordot(a, b, ([-1], [-2])) if np.ndim(b) > 2 else np.matmul(a, b)


def _is_encrypted(x: Any) -> bool:
    return hasattr(x, "picked")


def _is_whole(x: Any) -> bool:
    return isinstance(x, numbers.Integral)


def _refuse(what: str) -> NoReturn:
    raise InputError(
        f"{what} has no encrypted form; write it with sums, products and element-wise functions, "
        "or apply it before encryption or after decryption"
    )


def _called(name: str, function: Callable[..., Any], args: Any, options: Mapping[str, Any]) -> Any:
    try:
        inspect.signature(function).bind(*args, **options)
    except TypeError as error:
        _refuse(f"{name} with these arguments ({error})")
    return function(*args, **options)


def _joined(own: ArrayLike, join: Callable[[list[Array]], Array], given: Sequence[Any]) -> Any:
    """NumPy joins the parts' labels, which shows where each one's elements go."""
    parts = [own.operand(each) for each in given]
    starts = np.cumsum([0, *(each.size for each in parts)])
    places = zip(parts, starts, strict=False)
    try:
        labels = join([start + np.arange(x.size).reshape(x.shape) for x, start in places])
    except (ValueError, TypeError) as error:
        raise InputError(f"{error}; the shapes are {[x.shape for x in parts]}") from None
    checked_size(labels.shape)
    terms = []
    for part, start, end in zip(parts, starts, starts[1:], strict=False):
        elements = np.where((start <= labels) & (labels < end), labels - start, -1)
        is_clear = isinstance(part, np.ndarray)
        terms.append(np.append(part, 0)[elements] if is_clear else part.picked(elements))  # type: ignore[union-attr]
    return reduce(np.add, terms)


def _along(x: Any, axis: int | None, linear: Callable[[Array], Array]) -> Any:
    """A linear function of a vector, as the matrix of what it gives for impulses."""
    rows = x.ravel() if axis is None else np.moveaxis(x, axis, -1)
    if rows.shape[-1] > _MOST_IMPULSES:
        raise InputError(
            f"the axis has {rows.shape[-1]:,} elements, and this takes at most {_MOST_IMPULSES:,}; "
            "split it"
        )
    result = rows @ np.array([*map(linear, np.eye(rows.shape[-1]))])
    return result if axis is None else np.moveaxis(result, -1, axis)


def _sliding(slide: Callable[..., Array], a: Any, v: Any, mode: str) -> Any:
    if _is_encrypted(a) == _is_encrypted(v) or np.ndim(a) != 1 or np.ndim(v) != 1:
        _refuse(f"np.{slide.__name__}, but of one encrypted vector and a clear one,")
    if _is_encrypted(a):
        return _along(a, 0, lambda impulse: slide(impulse, v, mode))
    v = v.conjugate() if slide is np.correlate and v.is_complex else v
    return _along(v, 0, lambda impulse: slide(a, impulse, mode))


def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    if n < 0:
        raise InputError(f"np.diff's order is {n}; use a whole number from 0")
    rows = np.moveaxis(a, axis, -1)
    for _ in range(n):
        rows = rows[..., 1:] - rows[..., :-1]
    return np.moveaxis(rows, -1, axis)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    lasts, firsts = (range(-axes, 0), range(axes)) if _is_whole(axes) else axes
    count = np.size(lasts)
    left = np.moveaxis(a, np.atleast_1d(lasts).tolist(), range(-count, 0))
    right = np.moveaxis(b, np.atleast_1d(firsts).tolist(), range(count))
    outer, inner = left.shape[: left.ndim - count], right.shape[:count]
    if left.shape[left.ndim - count :] != inner:
        raise InputError(f"shapes {np.shape(a)} and {np.shape(b)} differ along those axes")
    size = int(np.prod(inner))
    return (left.reshape(-1, size) @ right.reshape(size, -1)).reshape(outer + right.shape[count:])


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and (ord not in (1, 2) or not (x.ndim == 1 or _is_whole(axis))):
        _refuse(f"np.linalg.norm with ord={ord!r}")
    total = (abs(x) if ord == 1 else x * x).sum(axis, keepdims=keepdims)
    return total if ord == 1 else np.sqrt(total)


def _average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return a.mean(axis)
    if np.shape(weights) == np.shape(a):
        return np.sum(np.multiply(a, weights), axis) / np.sum(weights, axis)
    if axis is None or np.ndim(weights) != np.size(axis):
        raise InputError(
            f"the array has shape {np.shape(a)} and its weights {np.shape(weights)}; name the axes "
            "that they lie along"
        )
    return _tensordot(a, weights, (axis, range(np.ndim(weights)))) / np.sum(weights)


def _pad(array: Any, pad_width: Any, mode: str = "constant") -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        _refuse(f"np.pad with mode={mode!r}")
    return array.moved(partial(np.pad, pad_width=pad_width, mode=mode))


def _where(condition: Any, x: Any, y: Any) -> Any:
    if _is_encrypted(condition):
        if not condition.is_boolean:
            raise InputError(
                "np.where's encrypted condition must be a comparison, in a compiled function; for "
                "a mask of ones and zeros, write mask * (x - y) + y"
            )
        return condition * np.subtract(x, y) + y
    chosen = np.asarray(condition, bool)
    return np.multiply(x, chosen) + np.multiply(y, ~chosen)


def _polyval(p: Any, x: Any) -> Any:
    if _is_encrypted(p):
        _refuse("np.polyval of encrypted coefficients")
    return x.polyval(np.flip(np.asarray(p)))


_METHODS = {"sum", "mean", "var", "std", "prod", "max", "min", "amax", "amin", "clip"}
_JOINS = {"concatenate", "stack", "vstack", "hstack", "column_stack"}
_MOVES = {
    *("reshape", "ravel", "transpose", "swapaxes", "moveaxis", "squeeze", "expand_dims", "copy"),
    *("flip", "flipud", "fliplr", "roll", "rot90", "tile", "repeat", "broadcast_to", "take"),
    *("diag", "diagonal", "triu", "tril", "atleast_1d", "atleast_2d", "delete"),
}
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "dot": dot,
    "inner": lambda a, b: _tensordot(a, b, ([-1], [-1])) if np.ndim(a) * np.ndim(b) else a * b,
    "outer": lambda a, b: np.ravel(a)[:, None] * np.ravel(b)[None],
    "trace": lambda a: np.diagonal(a).sum(-1),
    "cumsum": lambda a, axis=None: _along(a, axis, np.cumsum),
    "convolve": lambda a, v, mode="full": _sliding(np.convolve, a, v, mode),
    "correlate": lambda a, v, mode="valid": _sliding(np.correlate, a, v, mode),
    **{x.__name__[1:]: x for x in (_diff, _tensordot, _norm, _average, _pad, _where, _polyval)},
}
