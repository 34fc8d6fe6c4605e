"""Models hide a score by making it very low, which no polynomial could cover. So what is hidden is
noted beside the scores, for the softmax or the maximum that follows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fheaccel.frontend.client_steps import HIDDEN
from fheaccel.frontend.importer.builder import Builder
from fheaccel.frontend.importer.values import (
    Masked,
    Operand,
    View,
    expanded,
    reals,
    shape_of,
    tensor_of,
)

# Takes the place of -infinity in a result that is read as it stands, which is then out of range.
_LOWEST = -1e30


def may_hide(build: Builder, x: Operand) -> bool:
    return isinstance(x, View) and x.at_client and build.client.facts[x.source].may_hide


def add(build: Builder, left: Operand, right: Operand) -> Any:
    total = build.add(_finite(left), _finite(right))
    (x, x_visible), (y, y_visible) = _parts(build, left), _parts(build, right)
    if x_visible is None and y_visible is None:
        return total
    scores = x if y is None else y if x is None else build.add(x, y)
    return _noted(total, scores, _both(build, x_visible, y_visible))


def scaled(build: Builder, x: Any, factor: Operand) -> Any:
    product = build.multiply(x, factor)
    if x.masked is None or isinstance(factor, View) or not (reals(factor) > 0).all():
        return product
    return _noted(product, build.multiply(x.masked.scores, factor), x.masked.visible)


def choose(build: Builder, condition: Operand, chosen: Operand, other: Operand) -> Any:
    """`where`, with a condition of zeros and ones."""
    a, b = _finite(chosen), _finite(other)
    if not isinstance(condition, View):
        kept = tensor_of(condition).double()
        result = build.weighted_sum((a, kept), (b, 1 - kept))
    elif condition.at_client:
        opposite = build.client.elementwise("logical_not", condition)
        parts = [(c, x) for c, x in ((condition, a), (opposite, b)) if not _is_zero(x)] or [
            (condition, a)
        ]
        result = build.weighted_sum(*((build.multiply(*part), 1.0) for part in parts))
    else:
        return build.add(b, build.multiply(condition, build.add(a, b, -1.0)))
    if _is_low(chosen) == _is_low(other):
        return result
    if _is_low(chosen):
        chosen, condition = other, _opposite(build, condition)
    scores, visible = _parts(build, chosen)
    return _noted(result, scores, _both(build, condition, visible))


def _parts(build: Builder, x: Operand) -> tuple[Operand | None, Operand | None]:
    """What it adds to the scores, if anything, and where they stay visible, if not everywhere."""
    if not isinstance(x, View):
        visible = (values := tensor_of(x)) > -HIDDEN
        if visible.all() or not visible.any():
            return x, None
        return None if _is_zero(bias := torch.where(visible, values, 0)) else bias, visible
    if x.masked:
        return x.masked.scores, x.masked.visible
    if not may_hide(build, x):
        return x, None
    shown = build.client.elementwise("greater", x, -HIDDEN)
    added = build.client.elementwise("where", shown, x, 0.0)
    return None if build.client.is_zero(added) else added, shown


def _noted(result: Any, scores: Operand | None, visible: Operand | None) -> Any:
    if not isinstance(result, View) or visible is None:
        return result
    shape = shape_of(result)
    scores = scores.plain() if isinstance(scores, View) else scores
    parts = (expanded(each, shape) for each in (0.0 if scores is None else scores, visible))
    return replace(result, masked=Masked(*parts))


def _both(build: Builder, x: Operand | None, y: Operand | None) -> Operand | None:
    if x is None or y is None:
        return y if x is None else x
    if isinstance(x, View) or isinstance(y, View):
        return build.client.elementwise("logical_and", x, y)
    return torch.logical_and(tensor_of(x), tensor_of(y))


def _opposite(build: Builder, x: Operand) -> Operand:
    if isinstance(x, View):
        return build.client.elementwise("logical_not", x)
    return torch.logical_not(tensor_of(x))


def _finite(x: Operand) -> Operand:
    if isinstance(x, View) or not (tensor_of(x) < _LOWEST).any():
        return x
    return tensor_of(x).double().clamp(min=_LOWEST)


def _is_low(x: Operand) -> bool:
    return not isinstance(x, View) and bool((tensor_of(x) <= -HIDDEN).all())


def _is_zero(x: Operand) -> bool:
    return not isinstance(x, View) and not np.any(tensor_of(x).numpy())
