"""Encrypted vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from fheaccel.api import witness
from fheaccel.api.engine import Engine
from fheaccel.api.keyset import require_same_secret
from fheaccel.api.operators import Operators
from fheaccel.api.values import require_within
from fheaccel.api.witness import Witness
from fheaccel.circuits import bootstrap
from fheaccel.graph import operations, ops
from fheaccel.params.parameters import CKKS, Params
from fheaccel.passes import deviations
from fheaccel.passes.deviations import Noise
from fheaccel.schemes.ckks.noise import rescaling
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.support.digest import digest
from fheaccel.support.errors import InputError, LevelError, MismatchError, ParameterError
from fheaccel.support.interface import interface
from fheaccel.support.shortage import survives_shortage

if TYPE_CHECKING:
    from fheaccel.api.context import Context

# No operation adds more noise than this over the scale.
_NOISE = 2.0**22
# Nor is a weight rounded by more than this.
_ROUNDING = 2.0**10


@interface("bootstrap conjugate cpu level params rotate slots to")
@dataclass(frozen=True, eq=False, repr=False)
@survives_shortage
class Ciphertext(Operators):
    """An encrypted vector. Operations return a new one, and manage levels and scales."""

    params: Params
    secret_id: str
    value: Value
    length: int
    is_complex: bool
    # What the declared magnitudes imply for this one; decryption holds it to that.
    limit: float
    noise: Noise
    witnesses: tuple[Witness, ...] = ()
    _context: Engine | None = field(default=None, metadata={"stored": False})
    # A digest of how this came about. It names a bootstrap, and ranks compare theirs.
    history: str = field(default="", metadata={"stored": False})

    @property
    def level(self) -> int:
        """The multiplications left."""
        return (self.value.level.bits - self.params.lowest_bits) // self.params.scale_bits

    @property
    def slots(self) -> int:
        return self.value.slots

    @property
    def _plain_modulus(self) -> int:
        return self.params.plain_modulus

    @property
    def _row(self) -> int:
        return min(self.slots, self.params.slots)

    def to(self, context: Context) -> Self:
        """This ciphertext where `context` can compute on it. In a group, each rank passes the same
        one, and keeps its share."""
        return self.placed_in(require_context(context))

    def cpu(self) -> Self:
        """This ciphertext in host memory, apart from any context. In a group, every rank calls
        this, and gets all of it."""
        if (context := self._context) is None:
            return self
        cure = "give every rank the same ciphertexts, weights and operations"
        with context.peers.in_step():
            context.evaluator.ring.synchronize()
        context.peers.agree("cpu", {"results": self.history}, cure)
        with context.working("gather"):
            ev = context.evaluator
            brief = replace(self, witnesses=witness.summed(ev, self.witnesses, 0))
            values = context.gather([(x, ev.team) for x in brief._values])
        return brief._moved(values, None, "")

    def __copy__(self) -> Self:
        return replace(self)

    def __deepcopy__(self, memo: object) -> Self:
        """It never changes, so a copy shares its data and stays in its context."""
        return replace(self)

    def __repr__(self) -> str:
        place = "no context" if self._context is None else self._context.device
        return f"Ciphertext({len(self)} values, {self.slots} slots, level {self.level}, {place})"

    def placed_in(self, context: Engine) -> Self:
        if self._context is context:
            return self
        peers, what, history = context.peers, "the ciphertext and the context's keys", ""
        peers.together("to", lambda: require_same_secret(self, context.label, what))
        whole = self.cpu()
        if context.keeps_histories:
            cure = "encrypt once, then load one file on every rank or use group.broadcast"
            peers.agree("to", {"ciphertexts": (history := digest(whole.value))}, cure)
        with peers.in_step():
            values = [context.scatter(x, context.evaluator.team) for x in whole._values]
        return whole._moved(values, context, history)

    @property
    def _values(self) -> list[Value]:
        return [self.value, *(each.value for each in self.witnesses)]

    def _moved(self, values: Sequence[Value], context: Engine | None, history: str) -> Self:
        pairs = zip(self.witnesses, values[1:], strict=True)
        witnesses = tuple(replace(each, value=value) for each, value in pairs)
        return replace(
            self, value=values[0], witnesses=witnesses, _context=context, history=history
        )

    def whole(self) -> Self:
        """For what one rank may do alone, and so must not gather."""
        if self._context is not None and self._context.peers.others:
            raise InputError(
                "the ciphertext is spread over the ranks; first call .cpu() on every one of them"
            )
        return self

    def _kin(self, other: Operators) -> Self:
        kin = super()._kin(other)
        require_same_secret(self, kin, "the operands")
        return kin

    def _apply(
        self, operation: ops.Operation, others: list[Self], length: int, is_complex: bool
    ) -> Self:
        operands = [self, *others]
        context, params = common_context(operands), self.params
        levels = [x.level for x in operands]
        level = min(levels) - operations.depth(operation)
        match operation:
            case ops.Rotate(steps):
                operation = ops.Rotate(context.label.rotation_for(steps, self._row))
            case ops.Add(constant):
                require_within(np.asarray(constant), self.params.max_value, "the operand")
            case ops.Bootstrap():
                level = self._bootstrap_level(operation.level)
        if level < 0:
            raise LevelError(f"no levels left for this multiplication; {_more_levels(self.params)}")
        placed = {x: x.placed_in(context) for x in dict.fromkeys(operands)}
        operands = [placed[x] for x in operands]
        history = (
            digest([operation, [x.history for x in operands]]) if context.keeps_histories else ""
        )
        witnesses, noise = witness.merged(x.witnesses for x in operands), self.noise
        with context.working(type(operation).__name__.lower()):
            value = context.operations.run(operation, [x.value for x in operands], level)
            if isinstance(operation, ops.Bootstrap) and not params.plain_modulus:
                witnesses = operands[0]._witnessed(context, operation.bound, value, history)
        if not params.plain_modulus:
            noises = [(x.noise, own) for x, own in zip(operands, levels, strict=True)]
            noise = deviations.after(params, operation, noises, level, value.slots)
        limit = with_noise(_limit(operation, [x.limit for x in operands], params), value, params)
        facts = length, is_complex, limit, noise, witnesses
        return type(self)(params, self.secret_id, value, *facts, context, history)

    def _witnessed(
        self, context: Engine, bound: float, refreshed: Value, history: str
    ) -> tuple[Witness, ...]:
        """This one's witnesses, and that of its bootstrap."""
        params, run, earlier = self.params, context.operations.run, self.witnesses
        bound = operations.usable_bound(params, bound)
        difference = run(ops.Add(), [refreshed, run(ops.Scale(-1.0), [self.value], 0)], 0)
        deviation = math.hypot(
            bootstrap.error(params, refreshed.level, self.slots, bound),
            2 * rescaling(params, difference.level, self.slots),
        )
        generation = 1 + max((each.generation for each in earlier), default=0)
        if len(earlier) >= witness.MOST_APART:
            earlier = witness.summed(context.evaluator, earlier, witness.MOST_APART // 2)
        own = Witness(difference, (history,), generation, self.is_complex, bound, deviation)
        return witness.merged([earlier, (own,)])

    def _bootstrap_level(self, level: int | None) -> int:
        if not self.params.bootstrap:
            cure = (
                "bootstrap=True"
                if self.params.scheme == CKKS
                else "Params.bgv(..., bootstrap=True)"
            )
            raise ParameterError(f"these parameters cannot bootstrap; make them with {cure}")
        if level is not None and level > self.params.depth:
            raise LevelError(
                f"level {level} is above the top; ask for at most {self.params.depth}, or raise "
                "the parameters' depth"
            )
        return self.params.depth if level is None else int(level)


def require_context(context: Context) -> Engine:
    if not isinstance(context, Engine) or callable(context):
        raise InputError(f"the destination must be Context, not {type(context).__name__}")
    return context


def common_context(operands: Sequence[Ciphertext], given: Engine | None = None) -> Engine:
    first = operands[0]
    for other in operands[1:]:
        require_same_secret(first, other, "the operands")
        if other.slots != first.slots:
            raise MismatchError(
                f"the operands have {first.slots} and {other.slots} slots; encrypt both with the "
                "same slots"
            )
    contexts = {*filter(None, (given, *(x._context for x in operands)))}
    if not contexts:
        raise InputError("the ciphertext has no context to compute in; call .to(context) first")
    if len(contexts) > 1:
        raise MismatchError("the operands are in different contexts; move one with .to(context)")
    return contexts.pop()


def with_noise(limit: float, x: Value, params: Params) -> float:
    return min(limit + _NOISE / x.level.scale, params.max_value)


def _more_levels(params: Params) -> str:
    if params.bootstrap:
        return "raise the depth, or call bootstrap() first"
    if params.plain_modulus:
        return "the noise budget is spent, so raise the depth"
    return "raise the depth, or use bootstrap=True"


def _limit(operation: ops.Operation, limits: Sequence[float], params: Params) -> float:
    match operation:
        case ops.Add(constant):
            return sum(limits) + float(np.abs(constant).max())
        case ops.Scale(weight):
            return limits[0] * (float(np.abs(weight).max()) + _ROUNDING / (1 << params.scale_bits))
        case ops.Bootstrap(bound):
            return operations.bootstrap_limit(params, bound)
    return math.prod(limits)
