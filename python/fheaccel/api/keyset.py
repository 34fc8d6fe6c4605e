"""Evaluation keys: all that a server needs, and nothing secret."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from fheaccel.api import origins
from fheaccel.compiler import graph, operations
from fheaccel.core import keys
from fheaccel.core.dataflows import Policy
from fheaccel.core.devices import format_bytes
from fheaccel.core.digest import digest
from fheaccel.core.errors import MismatchError, MissingKeyError
from fheaccel.core.params import Params
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.schemes.evaluation.recorder import Ledger, Recorder


@dataclass(frozen=True, eq=False, repr=False)
class EvaluationKeys:
    """Made by `SecretKey.evaluation_keys` or `Client.evaluation_keys`."""

    params: Params
    _secret_id: str
    _keys: dict[str, keys.SwitchKey]
    # The rotations that serve every level; None for a program's keys, which serve only its own.
    _rotations: tuple[int, ...] | None
    _ranks: int

    def __repr__(self) -> str:
        return f"EvaluationKeys({len(self._keys)} keys, {format_bytes(self._stored_bytes)})"

    @property
    def _stored_bytes(self) -> int:
        return keys.stored_bytes((key.shape for key in self._keys.values()), self.params.log_n)

    @property
    def _fingerprint(self) -> str:
        return digest([self._secret_id, [key.seed for key in self._keys.values()]])

    def _label(self) -> EvaluationKeys:
        """What there is to know of the keys, without them."""
        label = EvaluationKeys(self.params, self._secret_id, {}, self._rotations, self._ranks)
        return origins.note(label, origins.of(self))

    def _require(self, plan: keys.KeyPlan) -> None:
        for name, shape in plan.items():
            key = self._keys.get(name)
            if key is None or not key.shape.covers(shape):
                raise MissingKeyError(
                    f"the keys{origins.cite(self)} lack {name!r}, which the program needs; make "
                    "them with Client(program.spec).evaluation_keys()"
                )

    def _supply(self, plan: keys.KeyPlan) -> Iterator[tuple[str, keys.SwitchKey]]:
        return ((name, self._keys[name]) for name in plan)

    def _rotation_for(self, steps: int, slots: int) -> int:
        known = self._rotations or ()
        for candidate in (0, *known):
            if (candidate - steps) % slots == 0:
                return candidate
        raise MissingKeyError(
            f"no key for a rotation by {steps}; there are keys for {list(known)}, so add {steps} "
            "to evaluation_keys(rotations=...)"
        )


def general_plan(params: Params, rotations: Sequence[int], ranks: int) -> keys.KeyPlan:
    ledgers = (general_uses(params, rotations, policy) for policy in Policy.covering(ranks))
    return keys.merged(item for ledger in ledgers for item in ledger.all_keys.items())


def general_uses(params: Params, rotations: Sequence[int], policy: Policy) -> Ledger:
    """Products, conjugation and these rotations at every level, and any bootstrap."""
    recorder = Recorder(params, policy)
    if params.bootstrap:
        recorder.ledger.switches |= _bootstrap_uses(params, policy).switches
    for index, level in enumerate(params._levels):
        x = Value(None, level, params.slots)
        recorder.turn([(x, steps) for steps in (None, *rotations)])
        if index > 0:
            operations.run(recorder, graph.Multiply(), [x, x], index - 1)
    return recorder.ledger


@cache
def _bootstrap_uses(params: Params, policy: Policy) -> Ledger:
    recorder = Recorder(params, policy)
    for level in range(params.depth + 1):
        for log_slots in range(params.slots.bit_length()):
            x = Value(None, params._levels[0], 1 << log_slots)
            operations.run(recorder, graph.Bootstrap(1.0, False), [x], level)
        # Its halves run on other teams, whatever the slots.
        operations.run(recorder, graph.Bootstrap(1.0, True), [x], level)
    return recorder.ledger


class _Keyed(Protocol):
    @property
    def params(self) -> Params: ...
    @property
    def _secret_id(self) -> str: ...


def require_same_secret(a: _Keyed, b: _Keyed, what: str) -> None:
    if (a._secret_id, a.params) == (b._secret_id, b.params):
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
