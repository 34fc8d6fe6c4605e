"""Encrypted vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fheaccel.api.context import Context
from fheaccel.api.keyset import require_same_secret
from fheaccel.api.operators import Operators
from fheaccel.api.values import require_type, require_within
from fheaccel.compiler import graph, operations
from fheaccel.compiler.simulation import BOOTSTRAP_SLACK
from fheaccel.core.devices import host_ring
from fheaccel.core.errors import InputError, LevelError, MismatchError, ParameterError
from fheaccel.core.params import Params
from fheaccel.schemes.ckks.encrypted import moved
from fheaccel.schemes.ckks.evaluator import Value

# No operation adds more noise than this over the scale.
_NOISE = 2.0**22


@dataclass(frozen=True, eq=False, repr=False)
class Ciphertext(Operators):
    """An encrypted vector. Operations return a new one, and manage levels and scales."""

    params: Params
    _secret_id: str
    _value: Value
    _length: int
    _is_complex: bool
    # What the declared magnitudes imply for this one; decryption holds it to that.
    _limit: float
    _context: Context | None = None

    @property
    def level(self) -> int:
        """The multiplications left."""
        return (self._value.level.bits - self.params._lowest_bits) // self.params.scale_bits

    @property
    def slots(self) -> int:
        return self._value.slots

    def to(self, context: Context) -> Self:
        """This ciphertext where `context` can compute on it."""
        require_type(context, Context, "the destination")
        require_same_secret(self, context._keys, "the ciphertext and the context's keys")
        return replace(self, _value=moved(self._value, context._evaluator.ring), _context=context)

    def cpu(self) -> Self:
        """This ciphertext in host memory, apart from any context."""
        ring = host_ring(self.params._chain)
        return replace(self, _value=moved(self._value, ring), _context=None)

    def __repr__(self) -> str:
        place = "no context" if self._context is None else self._context.device
        return f"Ciphertext({len(self)} values, {self.slots} slots, level {self.level}, {place})"

    def _apply(
        self, operation: graph.Operation, others: list[Self], length: int, is_complex: bool
    ) -> Self:
        operands = [self, *others]
        context = _common_context(operands)
        ring = context._evaluator.ring
        level = min(x.level for x in operands) - operations.depth(operation)
        match operation:
            case graph.Rotate(steps):
                operation = graph.Rotate(context._keys._rotation_for(steps, self.slots))
            case graph.Add(constant):
                require_within(np.asarray(constant), self.params.max_value, "the operand")
            case graph.Bootstrap():
                level = self._bootstrap_level(operation.level)
        if level < 0:
            cure = "call bootstrap() first" if self.params.bootstrap else "use bootstrap=True"
            raise LevelError(f"no levels left for this multiplication; raise the depth, or {cure}")
        values = {x: x._value if x._context else moved(x._value, ring) for x in operands}
        value = operations.run(context._evaluator, operation, [values[x] for x in operands], level)
        limit = _limit(operation, [x._limit for x in operands]) + _NOISE / value.level.scale
        limit = min(limit, self.params.max_value)
        return type(self)(self.params, self._secret_id, value, length, is_complex, limit, context)

    def _bootstrap_level(self, level: int | None) -> int:
        if not self.params.bootstrap:
            raise ParameterError("these parameters cannot bootstrap; make them with bootstrap=True")
        if level is not None and level > self.params.depth:
            raise LevelError(
                f"level {level} is above the top; ask for at most {self.params.depth}, or raise "
                "the parameters' depth"
            )
        return self.params.depth if level is None else int(level)


def _common_context(operands: Sequence[Ciphertext]) -> Context:
    first = operands[0]
    for other in operands[1:]:
        require_same_secret(first, other, "the operands")
        if other.slots != first.slots:
            raise MismatchError(
                f"the operands have {first.slots} and {other.slots} slots; encrypt both with the "
                "same slots"
            )
    contexts = {x._context for x in operands if x._context is not None}
    if not contexts:
        raise InputError("the ciphertext has no context to compute in; call .to(context) first")
    if len(contexts) > 1:
        raise MismatchError("the operands are in different contexts; move one with .to(context)")
    return contexts.pop()


def _limit(operation: graph.Operation, limits: Sequence[float]) -> float:
    match operation:
        case graph.Add(constant):
            return sum(limits) + float(np.abs(constant).max())
        case graph.Scale(weight):
            return limits[0] * float(np.abs(weight).max())
        case graph.Bootstrap(bound):
            return BOOTSTRAP_SLACK * bound
    return math.prod(limits)
