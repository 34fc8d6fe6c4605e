"""Evaluation keys: all that a server needs, and nothing secret."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from fheaccel.compiler import graph, operations
from fheaccel.core import keys
from fheaccel.core.devices import format_bytes
from fheaccel.core.errors import MismatchError, MissingKeyError
from fheaccel.core.params import Params
from fheaccel.schemes.ckks.evaluator import Value
from fheaccel.schemes.ckks.recorder import Recorder


@dataclass(frozen=True, eq=False, repr=False)
class EvaluationKeys:
    """Made by `SecretKey.evaluation_keys` or `Client.evaluation_keys`."""

    params: Params
    _secret_id: str
    _keys: dict[str, keys.SwitchKey]
    # The rotations that serve every level; None for a program's keys, which serve only its own.
    _rotations: tuple[int, ...] | None

    def __repr__(self) -> str:
        return f"EvaluationKeys({len(self._keys)} keys, {format_bytes(self._stored_bytes)})"

    @property
    def _stored_bytes(self) -> int:
        return keys.stored_bytes((key.shape for key in self._keys.values()), self.params.log_n)

    def _rotation_for(self, steps: int, slots: int) -> int:
        known = self._rotations or ()
        for candidate in (0, *known):
            if (candidate - steps) % slots == 0:
                return candidate
        raise MissingKeyError(
            f"no key for a rotation by {steps}; there are keys for {list(known)}, so add {steps} "
            "to evaluation_keys(rotations=...)"
        )


def general_plan(params: Params, rotations: Sequence[int]) -> keys.KeyPlan:
    """Products, conjugation and these rotations at every level, and any bootstrap."""
    recorder = Recorder(params)
    recorder.keys |= _bootstrap_plan(params) if params.bootstrap else {}
    for index, level in enumerate(params._levels):
        x = Value(None, level, params.slots)
        recorder.conjugate(x)
        for steps in rotations:
            recorder.rotate(x, steps)
        if index > 0:
            operations.run(recorder, graph.Multiply(), [x, x], index - 1)
    return recorder.keys


@cache
def _bootstrap_plan(params: Params) -> keys.KeyPlan:
    recorder = Recorder(params)
    for log_slots in range(params.log_n):
        x = Value(None, params._levels[0], 1 << log_slots)
        for level in range(params.depth + 1):
            operations.run(recorder, graph.Bootstrap(1.0, False), [x], level)
    return recorder.keys


class _Keyed(Protocol):
    @property
    def params(self) -> Params: ...
    @property
    def _secret_id(self) -> str: ...


def require_same_secret(a: _Keyed, b: _Keyed, what: str) -> None:
    if a.params != b.params:
        raise MismatchError(
            f"{what} have different parameters ({a.params}; and {b.params}); make both from one "
            "secret key"
        )
    if a._secret_id != b._secret_id:
        raise MismatchError(f"{what} come from different secret keys; make both from one")
