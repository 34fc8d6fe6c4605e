"""Element-wise calls on one tensor, which PyTorch itself evaluates."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fheaccel.frontend.ir import Kind
from fheaccel.support.arrays import Array
from fheaccel.support.caching import cached_property


@dataclass(frozen=True, eq=False)
class Expression:
    """By default the tensor itself. Arguments are numbers, or other expressions."""

    target: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    kind: Kind = Kind.LINEAR

    def __call__(self, x: Array) -> Array:
        return np.asarray(self.of(torch.from_numpy(np.array(x))).numpy(), x.dtype)

    def of(self, x: torch.Tensor) -> torch.Tensor:
        known: dict[Expression, torch.Tensor] = {}
        for call in self.calls:
            args = (
                known.get(each, x) if isinstance(each, Expression) else each for each in call.args
            )
            assert call.target is not None
            known[call] = call.target(*args, **call.kwargs)
        return known.get(self, x)

    @property
    def numbers(self) -> list[float]:
        """Its constants, among which its thresholds are likely to be."""
        args = (each for call in self.calls for each in call.args)
        return [float(x) for x in args if isinstance(x, int | float) and abs(x) < np.inf]

    @cached_property
    def calls(self) -> tuple[Expression, ...]:
        """Each after those that it reads."""
        earlier = (
            call for each in self.args if isinstance(each, Expression) for call in each.calls
        )
        return (*dict.fromkeys(earlier), self) if self.target else ()
