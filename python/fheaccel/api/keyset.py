"""Evaluation keys: all that a server needs, and nothing secret."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from fheaccel.api import origins
from fheaccel.devices.dataflows import Policy
from fheaccel.graph import operations, ops
from fheaccel.params.parameters import Params
from fheaccel.rlwe import keys
from fheaccel.rlwe.keys import KeyPlan, SwitchKey
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.schemes.evaluation.recorder import Ledger, Recorder
from fheaccel.support.digest import digest
from fheaccel.support.errors import MismatchError, MissingKeyError
from fheaccel.support.interface import interface
from fheaccel.support.text import format_bytes


@interface("params")
@dataclass(frozen=True, eq=False, repr=False)
class EvaluationKeys:
    """What a server computes with. They cannot decrypt. Made by `SecretKey.evaluation_keys` or
    `Client.evaluation_keys`.

    Attributes:
        params: Their encryption parameters.
    """

    params: Params
    secret_id: str
    keys: dict[str, SwitchKey]
    # The rotations that serve every level; None for a program's keys, which serve only its own.
    rotations: tuple[int, ...] | None
    ranks: int

    def __repr__(self) -> str:
        return f"EvaluationKeys({len(self.keys)} keys, {format_bytes(self._stored_bytes)})"

    @property
    def _stored_bytes(self) -> int:
        return keys.stored_bytes((key.shape for key in self.keys.values()), self.params.log_n)

    @property
    def fingerprint(self) -> str:
        return digest([self.secret_id, [key.seed for key in self.keys.values()]])

    def label(self) -> EvaluationKeys:
        """What there is to know of the keys, without them."""
        label = EvaluationKeys(self.params, self.secret_id, {}, self.rotations, self.ranks)
        return origins.note(label, origins.of(self))

    def require(self, plan: KeyPlan) -> None:
        for name, shape in plan.items():
            key = self.keys.get(name)
            if key is None or not key.shape.covers(shape):
                raise MissingKeyError(
                    f"the keys{origins.cite(self)} lack {name!r}, which the program needs; make "
                    "them with Client(program.spec).evaluation_keys()"
                )

    def supply(self, plan: KeyPlan) -> Iterator[tuple[str, SwitchKey]]:
        return ((name, self.keys[name]) for name in plan)

    def route(self, steps: int, slots: int) -> list[int]:
        """Rotations that there are keys for, and that add up to this one."""
        known = self.rotations or ()
        for candidate in (0, *known):
            if (candidate - steps) % slots == 0:
                return [candidate]
        if {*any_rotations(self.params)} <= {*known}:
            hops, rest, power = list[int](), steps % slots, 1
            while power < slots:
                digit = (rest + 1) % 4 - 1 if 4 * power <= slots else rest % 2
                hops += [power if digit > 0 else -power] * abs(digit)
                rest, power = (rest - digit) // 4, 4 * power
            return hops
        raise MissingKeyError(
            f"no key for a rotation by {steps}; there are keys for {list(known)}, so add {steps} "
            'to evaluation_keys(rotations=...), or use rotations="any", which array operations need'
        )


def any_rotations(params: Params) -> tuple[int, ...]:
    """Half as many as the powers of two would be, for a quarter more key switches."""
    powers = (1 << bit for bit in range(0, params.slots.bit_length() - 1, 2))
    return tuple(sign * power for power in powers for sign in (1, -1))


def general_plan(params: Params, rotations: Sequence[int], ranks: int) -> KeyPlan:
    ledgers = (general_uses(params, rotations, policy) for policy in Policy.covering(ranks))
    return keys.merged(item for ledger in ledgers for item in ledger.all_keys.items())


def general_uses(params: Params, rotations: Sequence[int], policy: Policy) -> Ledger:
    """Products, conjugation and these rotations at every level, and any bootstrap."""
    recorder = Recorder(params, policy)
    if params.bootstrap:
        recorder.ledger.switches |= _bootstrap_uses(params, policy).switches
    for index, level in enumerate(params.levels):
        x = Value(None, level, params.slots)
        recorder.turn([(x, steps) for steps in (None, *rotations)])
        if index > 0:
            operations.run(recorder, ops.Multiply(), [x, x], index - 1)
    return recorder.ledger


@cache
def _bootstrap_uses(params: Params, policy: Policy) -> Ledger:
    recorder = Recorder(params, policy)
    for level in range(params.depth + 1):
        for log_slots in range(params.slots.bit_length()):
            x = Value(None, params.levels[0], 1 << log_slots)
            operations.run(recorder, ops.Bootstrap(1.0, False), [x], level)
        # Its halves run on other teams, whatever the slots.
        operations.run(recorder, ops.Bootstrap(1.0, True), [x], level)
    return recorder.ledger


class _Keyed(Protocol):
    @property
    def params(self) -> Params: ...
    @property
    def secret_id(self) -> str: ...


def require_same_secret(a: _Keyed, b: _Keyed, what: str) -> None:
    if (a.secret_id, a.params) == (b.secret_id, b.params):
        return
    what += origins.cite(a, b)
    if a.params.scheme != b.params.scheme:
        schemes = " and ".join(each.params.scheme.upper() for each in (a, b))
        raise MismatchError(
            f"{what} are of different schemes, {schemes}; make both from one secret key"
        )
    if a.params != b.params:
        raise MismatchError(
            f"{what} have different parameters ({a.params}; and {b.params}); make both from one "
            "secret key"
        )
    raise MismatchError(f"{what} come from different secret keys; make both from one")
