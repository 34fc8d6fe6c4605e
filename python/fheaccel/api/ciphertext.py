"""Encrypted arrays."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from fheaccel.api import witness
from fheaccel.api.engine import Engine
from fheaccel.api.keyset import require_same_secret
from fheaccel.api.operators import Arrangement, Operators
from fheaccel.api.values import require_within
from fheaccel.api.witness import Witness
from fheaccel.circuits import bootstrap, polynomial
from fheaccel.frontend import approximation
from fheaccel.frontend.approximation import Approximation
from fheaccel.frontend.arrays.like import Interval
from fheaccel.graph import operations, ops
from fheaccel.params.parameters import CKKS, Params
from fheaccel.passes import deviations
from fheaccel.passes.deviations import Noise
from fheaccel.passes.placement import depths
from fheaccel.schemes.ckks.noise import rescaling
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.support.arrays import Array
from fheaccel.support.digest import digest
from fheaccel.support.errors import (
    InputError,
    LevelError,
    MismatchError,
    ParameterError,
    RangeError,
)
from fheaccel.support.interface import interface
from fheaccel.support.shortage import survives_shortage

if TYPE_CHECKING:
    from fheaccel.api.context import Context

# No operation adds more noise than this over the scale.
_NOISE = 2.0**22
# Nor is a weight rounded by more than this.
_ROUNDING = 2.0**10
_APART = 7919  # Between the sources of an array's parts' noises.


@interface(
    "T apply bootstrap conjugate cpu dot flatten level mean ndim params polyval reshape rotate "
    "shape size slots sum swapaxes to transpose var"
)
@dataclass(frozen=True, eq=False, repr=False)
@survives_shortage
class Ciphertext(Operators):
    """An encrypted array. Made by `SecretKey.encrypt` and `PublicKey.encrypt`.

    It has NumPy's operators, indexing and broadcasting, and NumPy's own functions take it. Each
    operation returns a new one.

    Attributes:
        params: Its encryption parameters.
    """

    params: Params
    secret_id: str
    value: Value
    length: int
    is_complex: bool
    # What the declared magnitudes imply for this one; decryption holds it to that.
    limit: float
    noise: Noise
    witnesses: tuple[Witness, ...] = ()
    is_clean: bool = True
    arrangement: Arrangement | None = None
    others: tuple[Value, ...] = ()  # An array's further parts.
    _context: Engine | None = field(default=None, metadata={"stored": False})
    # A digest of how this came about. It names a bootstrap, and ranks compare theirs.
    history: str = field(default="", metadata={"stored": False})

    @property
    def level(self) -> int:
        """The multiplications left."""
        return (self.value.level.bits - self.params.lowest_bits) // self.params.scale_bits

    @property
    def slots(self) -> int:
        """The values that each of its ciphertexts has room for."""
        return self.value.slots

    @property
    def plain_modulus(self) -> int:
        return self.params.plain_modulus

    @property
    def _row(self) -> int:
        return min(self.slots, self.params.slots)

    @property
    def _has_levels(self) -> bool:
        return self.level > 0

    def to(self, context: Context) -> Self:
        """Puts it where a context can compute on it.

        Args:
            context: In a group, each rank passes the same ciphertext, and keeps its share.

        Returns:
            The same values, in that context.

        Raises:
            FheError: If the context has another secret's keys.
        """
        return self.placed_in(require_context(context))

    def cpu(self) -> Self:
        """Takes it out of its context. In a group, every rank calls this, and gets all of it.

        Returns:
            The same values, in host memory.

        Raises:
            FheError: If the ranks of a group have computed different things.
        """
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
        held = f"{self.size} values" if self.ndim == 1 else f"shape {self.shape}"
        return f"Ciphertext({held}, {self.slots} slots, level {self.level}, {place})"

    def placed_in(self, context: Engine) -> Self:
        if self._context is context:
            return self
        peers, what, history = context.peers, "the ciphertext and the context's keys", ""
        peers.together("to", lambda: require_same_secret(self, context.label, what))
        whole = self.cpu()
        if context.keeps_histories:
            cure = "encrypt once, then load one file on every rank or use group.broadcast"
            peers.agree(
                "to", {"ciphertexts": (history := digest([whole.value, *whole.others]))}, cure
            )
        with peers.in_step():
            values = [context.scatter(x, context.evaluator.team) for x in whole._values]
        return whole._moved(values, context, history)

    @property
    def _values(self) -> list[Value]:
        return [self.value, *self.others, *(each.value for each in self.witnesses)]

    def _moved(self, values: Sequence[Value], context: Engine | None, history: str) -> Self:
        first, others = values[0], tuple(values[1 : 1 + len(self.others)])
        pairs = zip(self.witnesses, values[1 + len(others) :], strict=True)
        witnesses = tuple(replace(each, value=value) for each, value in pairs)
        return replace(
            self, value=first, others=others, witnesses=witnesses, _context=context, history=history
        )

    def whole(self) -> Self:
        """For what one rank may do alone, and so must not gather."""
        if self._context is not None and self._context.peers.others:
            raise InputError(
                "the ciphertext is spread over the ranks; first call .cpu() on every one of them"
            )
        return self

    def parts(self) -> list[Self]:
        if not self.arrangement:
            return [self]
        vector = replace(self, length=self.slots, arrangement=None, others=())
        return [vector] + [
            replace(
                vector,
                value=value,
                noise=replace(self.noise, source=self.noise.source + _APART * index, mixture=None),
                history=self.history and digest([self.history, index]),
            )
            for index, value in enumerate(self.others, 1)
        ]

    def _assembled(self, parts: Sequence[Self], arrangement: Arrangement, is_clean: bool) -> Self:
        level = min(part.level for part in parts)
        first, *others = parts = [part._lowered(level) for part in parts]
        return replace(
            first,
            length=min(len(arrangement.positions), self.slots),
            is_complex=any(part.is_complex for part in parts),
            limit=max(part.limit for part in parts),
            noise=max((part.noise for part in parts), key=lambda noise: noise.deviation),
            witnesses=witness.merged(part.witnesses for part in parts),
            is_clean=is_clean,
            arrangement=arrangement,
            others=tuple(part.value for part in others),
            history=first.history and digest([part.history for part in parts]),
        )

    def _lowered(self, level: int) -> Self:
        if level == self.level:
            return self
        with (context := common_context([self])).working("lower"):
            return replace(self, value=operations.lower(context.evaluator, self.value, level))

    def _run(
        self, graph: ops.Graph, results: Sequence[int], reach: Callable[[float], float]
    ) -> list[Self]:
        taken = depths(graph)
        # A witness takes at least one more than what it watches.
        needed = max(*taken, *(taken[each.node] + 1 for each in graph.ranges), 0)
        if needed > self.level:
            raise LevelError(
                f"this takes {needed} level{'s' * (needed > 1)}, and the array has {self.level} "
                f"left; {_more_levels(self.params)}"
            )
        parts, watched = self._steps(graph, results)
        if len(graph.nodes) == 1 + len(self.others):
            return parts
        limit = with_noise(reach(self.limit), self.value, self.params)
        witnesses = witness.merged(each.witnesses for each in (self, *watched))
        return [replace(part, limit=limit, witnesses=witnesses) for part in parts]

    def _watched(self, limits: ops.Range) -> Self:
        operation = witness.watch_for(limits, self.level)
        seen = self._step(operation, [])._lowered(0)
        own = Witness.of_watch(seen.value, seen.history or secrets.token_hex(16))
        return replace(self, witnesses=witness.merged([self.witnesses, (own,)]))

    def _approximation(
        self, function: Callable[[Array], Array], name: str, within: Interval | None
    ) -> tuple[Approximation, float]:
        largest = self.params.max_value
        if within is None:
            # Only a smooth function is as precise on all that the array may hold.
            with suppress(ParameterError):
                plan = approximation.around_zero(function, (-self.limit, self.limit), self.limit)
                is_shallow = plan and polynomial.depth(plan.series) < self.level
                if plan and is_shallow and not plan.corners and plan.unit <= largest:
                    return plan, 1.0
            raise InputError(
                f"{name} of an encrypted value needs the interval that the value lies in; use "
                "x.apply(function, (low, high)), or fheaccel.compile, which finds it from examples"
            )
        if (plan := approximation.within(function, within)).unit > largest:
            raise RangeError(
                f"{name} reaches {plan.unit:.6g} on that interval, too large for "
                f"max_value={largest:g}; narrow the interval, or raise max_value"
            )
        return plan, 1.0

    def paired(self, other: Self, combine: Callable[[Self, Self], Self], pads: bool) -> Self:
        if self._context and self._context is other._context and self.slots == other.slots:
            return super().paired(other, combine, pads)
        context = common_context([self, other])
        return self.placed_in(context).paired(other.placed_in(context), combine, pads)

    def _apply(
        self, operation: ops.Operation, others: list[Self], length: int, is_complex: bool
    ) -> Self:
        operands = [self, *others]
        context, params = common_context(operands), self.params
        levels = [x.level for x in operands]
        level = min(levels) - operations.depth(operation)
        match operation:
            case ops.Rotate(steps):
                *earlier, last = context.label.route(steps, self._row)
                if earlier:
                    nearer = self._apply(ops.Rotate(sum(earlier)), [], length, is_complex)
                    return nearer._apply(ops.Rotate(last), [], length, is_complex)
                operation = ops.Rotate(last)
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
        is_clean = all(x.is_clean for x in operands) and not isinstance(operation, ops.Rotate)
        facts = length, is_complex, limit, noise, witnesses, is_clean, None, ()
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
