"""Element-wise operations. All those on one tensor and some numbers are one function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from fheaccel.frontend.importer import masks
from fheaccel.frontend.importer.builder import CONVERTERS, Builder, converts
from fheaccel.frontend.importer.expression import Expression
from fheaccel.frontend.importer.values import (
    Curve,
    Operand,
    Unsupported,
    View,
    expanded,
    reals,
    tensor_of,
    without_repeats,
)
from fheaccel.frontend.ir import Kind, relu

aten = torch.ops.aten
_MOST_CALLS = 48  # In one function. Those that follow start another.
_ITSELF = Expression()


def convert(build: Builder, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Of any operation that PyTorch tags as pointwise."""
    spread: list[Any] = [expanded(x, build.shape) if isinstance(x, View) else x for x in args]
    curves = _curves(spread)
    if curves is None or any(isinstance(x, View) for x in kwargs.values()):
        if name not in CONVERTERS:
            raise Unsupported(
                "it takes two tensors and is neither arithmetic nor an ordering; use those"
            )
        return CONVERTERS[name](build, *args, **kwargs)
    root, kind = next(iter(curves.values())).root, _kind(name, args, kwargs)

    def call(parts: Callable[[int], Expression]) -> Expression:
        arguments = tuple(parts(i) if i in curves else _number(x) for i, x in enumerate(spread))
        return Expression(
            build.target, arguments, kwargs, max(kind, *(parts(i).kind for i in curves))
        )

    whole = call(lambda i: curves[i].expression)
    first = spread[min(curves)]
    if root.dtype == torch.bool and not any(spread[i].masked for i in curves):
        off, on = whole.of(torch.tensor([False, True])).double().tolist()
        result = masks.choose(build, root, on, off)
    elif kind == Kind.LINEAR or whole.kind < Kind.GENERAL:
        result = CONVERTERS[name](build, *args, **kwargs)
    elif len(curves) == 1 and curves[min(curves)].expression.kind == Kind.LINEAR:
        result = build.function(first, relu if name == "relu" else call(lambda _: _ITSELF))
    else:
        result = build.function(root, whole)
    if not isinstance(result, View):
        return result
    return replace(result, curve=Curve(root, whole) if len(whole.calls) < _MOST_CALLS else None)


def _curves(args: list[Any]) -> dict[int, Curve] | None:
    """Of the traced arguments, if they have one root and all the others are single numbers."""
    views = {i: x for i, x in enumerate(args) if isinstance(x, View)}
    if not all(_is_number(x) for x in args if isinstance(x, torch.Tensor)):
        return None
    own = {i: Curve(x.plain(), _ITSELF) for i, x in views.items()}
    for curves in {i: views[i].curve or own[i] for i in views}, own:
        first, *others = curves.values()
        if all(first.root.is_same(each.root) for each in others):
            return curves
    return None


def _is_number(x: torch.Tensor) -> bool:
    values = without_repeats(x.detach().numpy())
    return bool(values.size and (values == values.flat[0]).all())


def _number(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    first = x[(0,) * x.ndim].detach()
    return first.double() if first.is_floating_point() else first


def _kind(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kind:
    left, right, *_ = (*(isinstance(x, View) for x in args), False)
    is_true_division = name == "div" and not kwargs.get("rounding_mode")
    if name in ("add", "sub", "neg") or (is_true_division and not right):
        return Kind.LINEAR
    if name == "mul":
        return Kind.POLYNOMIAL if left and right else Kind.LINEAR
    is_whole_power = name == "pow" and not right and _whole_exponent(args[1]) is not None
    return Kind.POLYNOMIAL if is_whole_power else Kind.GENERAL


def applied(build: Builder, target: Any, x: View, *numbers: float) -> View:
    """An ATen call that the model itself does not make."""
    call = replace(build, target=target, shape=x.shape)
    result: View = convert(call, target.__name__.split(".")[0], (x, *numbers), {})
    return result


@converts("_to_copy")
def _cast(build: Builder, x: View, dtype: torch.dtype | None = None, **_: Any) -> View:
    if dtype is not None and dtype.is_complex:
        raise Unsupported("its result is complex; keep to real numbers")
    if dtype is None or dtype == x.dtype or (dtype.is_floating_point and x.dtype.is_floating_point):
        return x
    if dtype == torch.bool:
        return applied(build, aten.ne.Scalar, x, 0)
    if x.dtype.is_floating_point:
        return applied(build, aten.trunc.default, x)
    if x.curve is None:
        return x
    cast = Expression(torch.Tensor.double, (x.curve.expression,), {}, x.curve.expression.kind)
    return replace(x, curve=replace(x.curve, expression=cast))


@converts("add")
def _add(build: Builder, left: Operand, right: Operand, alpha: float = 1) -> Any:
    return masks.add(build, left, right) if alpha == 1 else build.add(left, right, alpha)


@converts("sub")
def _subtract(build: Builder, left: Operand, right: Operand, alpha: float = 1) -> Any:
    if alpha == 1 and masks.may_hide(build, right) and isinstance(right, View):
        return masks.add(build, left, build.client.elementwise("negative", right))
    if not isinstance(right, View):
        return masks.add(build, left, tensor_of(right).double() * -alpha)
    return build.add(left, right, -alpha)


@converts("neg")
def _negate(build: Builder, x: View) -> Any:
    return build.multiply(x, -1.0)


@converts("mul")
def _multiply(build: Builder, left: Operand, right: Operand) -> Any:
    x, factor = (left, right) if isinstance(left, View) else (right, left)
    return masks.scaled(build, x, factor)


@converts("div")
def _divide(build: Builder, x: Operand, by: Operand, rounding_mode: str | None = None) -> Any:
    if rounding_mode:
        raise Unsupported("it rounds a quotient of two tensors; use true division")
    if not isinstance(by, View):
        return _multiply(build, x, 1 / tensor_of(by).double())
    if by.at_client:
        return build.multiply(x, build.client.elementwise("reciprocal", by))
    return build.multiply(x, applied(build, aten.reciprocal.default, by))


@converts("pow")
def _power(build: Builder, x: Operand, exponent: Operand) -> Any:
    if not isinstance(x, View) or (degree := _whole_exponent(exponent)) is None:
        raise Unsupported("its exponent differs between elements; use exp(exponent * log(base))")

    @cache
    def power(degree: int) -> Any:
        half = 1 << (degree - 1).bit_length() >> 1
        return x if degree == 1 else build.multiply(power(half), power(degree - half))

    return expanded(power(degree) if degree else build.add(1.0, x, 0.0), build.shape)


def _whole_exponent(exponent: Operand) -> int | None:
    values = np.unique(-1.0 if isinstance(exponent, View) else reals(exponent))
    return int(values[0]) if len(values) == 1 and values[0] >= 0 and not values[0] % 1 else None


def _extreme(sign: float, build: Builder, left: Operand, right: Operand) -> Any:
    lead = build.function(build.weighted_sum((left, sign), (right, -sign)), relu)
    return build.add(right, lead, sign)


converts("maximum")(partial(_extreme, 1.0))
converts("minimum")(partial(_extreme, -1.0))


@converts("clamp")
def _clamp(build: Builder, x: Any, low: Operand | None = None, high: Operand | None = None) -> Any:
    x = x if low is None else _extreme(1.0, build, x, low)
    return x if high is None else _extreme(-1.0, build, x, high)


def _compare(target: Any, build: Builder, left: Operand, right: Operand) -> View:
    return applied(build, target, build.add(left, right, -1.0), 0)


for _name in "gt", "ge", "lt", "le", "eq", "ne":
    converts(_name)(partial(_compare, getattr(aten, _name).Scalar))


@converts("where")
def _where(build: Builder, condition: Operand, chosen: Operand, other: Operand) -> Any:
    return masks.choose(build, condition, chosen, other)


def _logical(of_product: float, build: Builder, left: Operand, right: Operand) -> Any:
    if any(getattr(x, "dtype", torch.bool) != torch.bool for x in (left, right)):
        raise Unsupported("it works on the bits of numbers; compare them with 0 first")
    both = build.multiply(left, right)
    return build.weighted_sum((left, 1.0), (right, 1.0), (both, of_product)) if of_product else both


converts("logical_and bitwise_and")(partial(_logical, 0.0))
converts("logical_or bitwise_or")(partial(_logical, -1.0))
converts("logical_xor bitwise_xor")(partial(_logical, -2.0))
