"""The evaluator on ciphertexts, over the `trace` back end: the same calls, with neither keys nor
arithmetic. Nothing arrives from other ranks, so they are traced one after another."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fheaccel import _native as native
from fheaccel._native import Poly
from fheaccel.devices import teams
from fheaccel.devices.dataflows import Flow, Policy
from fheaccel.devices.teams import Team
from fheaccel.params.chain import Basis
from fheaccel.params.parameters import Params
from fheaccel.rlwe import keys
from fheaccel.schemes.evaluation.encrypted import EncryptedEvaluator
from fheaccel.schemes.evaluation.evaluator import GiantStep, Schedule, Value
from fheaccel.schemes.evaluation.plaintexts import Encoder, Plaintexts
from fheaccel.schemes.evaluation.switching import Sums, Switcher, Use
from fheaccel.support.arrays import Array

# The step of the kernels that encode a bootstrap's plaintexts, which only its first run needs.
ONCE = -1


class Witness:
    """Real keys and plaintexts beside a trace, so that its schedule can be run on them."""

    def __init__(self, ring: native.Ring, switch_keys: Mapping[str, keys.SwitchKey]) -> None:
        self.switcher, self.plaintexts = Switcher(ring, switch_keys), Plaintexts(ring)
        self.limbs: dict[tuple[int, int], tuple[Poly, int]] = {}  # By rank and name; the prime.


class TracedEvaluator(EncryptedEvaluator):
    switcher: _Keys

    def __init__(
        self,
        params: Params,
        policy: Policy,
        rank: int,
        with_tape: bool,
        witness: Witness | None = None,
    ) -> None:
        ring = native.trace_ring(params.log_n, params.chain.primes)
        self.record, self.witness = native.Record(ring, with_tape), witness
        self.steps: list[str] = []
        link = native.TraceCommunicator(rank, policy.ranks) if policy.ranks > 1 else None
        super().__init__(params, _Keys(self, ring, link), policy)
        self.plaintexts = _Plaintexts(self)

    def begin_step(self, name: str) -> None:
        self.record.begin_step(len(self.steps))
        self.steps.append(name)

    def given(self, x: Value, team: Team) -> Value:
        """This rank's limbs of an input. With a witness, `x` is the real one."""
        if self.rank not in team:
            return replace(x, data=None)
        own = teams.share(self.basis_of(x), team, self.rank)
        pair = [native.given(self.ring, own) for _ in range(2)]
        if self.witness:
            self.note(pair, x.data)
        return replace(x, data=pair)

    def note(self, traced: Sequence[Poly], real: Sequence[Poly]) -> None:
        assert self.witness
        for stand_in, poly in zip(traced, real, strict=True):
            for name, prime in zip(self.record.names(stand_in), stand_in.basis, strict=True):
                self.witness.limbs[self.rank, name] = poly, prime


class _Keys(Switcher):
    def __init__(
        self, ev: TracedEvaluator, ring: native.Ring, link: native.Communicator | None
    ) -> None:
        super().__init__(ring, {}, link)
        self._ev, self._digits = ev, dict[tuple[str, int], tuple[Poly, Poly]]()
        self.switches = 0  # Of the teams that this rank leads.

    def switch(
        self, flow: Flow, uses: Sequence[Use], addends: Callable[[], Sums], target: Basis | None
    ) -> list[Poly]:
        self.switches += len(uses) * (self.rank == flow.team[0])
        return super().switch(flow, uses, addends, target)

    def whole_key(self, name: str, flow: Flow) -> tuple[Poly, Poly]:
        self.switches += self.rank == flow.team[0]
        return super().whole_key(name, flow)

    def _require(self, names: Iterable[str], flow: Flow) -> None:
        """A trace has every key."""

    def _digit(self, name: str, digit: int, flow: Flow) -> tuple[Poly, Poly]:
        if (name, digit) not in self._digits:
            primes = range(len(self._ev.chain.primes))
            pair = native.as_key(native.given(self.ring, primes), native.given(self.ring, primes))
            if self._ev.witness:
                self._ev.note(pair, self._ev.witness.switcher._digit(name, digit, flow))
            self._digits[name, digit] = pair
        return self._digits[name, digit]


class _Plaintexts(Plaintexts):
    def __init__(self, ev: TracedEvaluator) -> None:
        super().__init__(ev.ring, budget=sys.maxsize)
        self._ev = ev

    def vector(self, basis: Basis, values: Array, scale: float) -> Poly:
        polys = native.trace_encode(self._ring, basis, 1, int(np.log2(len(values))))
        if self._ev.witness:
            self._ev.note(polys, [self._ev.witness.plaintexts.vector(basis, values, scale)])
        return polys[0]

    def polynomial(self, basis: Basis, coefficients: Array) -> Poly:
        polys = native.trace_encode(self._ring, basis, 1, int(np.log2(len(coefficients))) - 1)
        if self._ev.witness:
            self._ev.note(polys, [self._ev.witness.plaintexts.polynomial(basis, coefficients)])
        return polys[0]

    def require_within(self, schedule: Schedule, largest: float) -> None:
        """A trace never looks at the diagonals."""

    def encoder(self, schedule: Schedule, basis: Basis, scale: float) -> Encoder:
        ev, log_slots = self._ev, schedule.matrix.period.bit_length() - 1
        real = ev.witness and ev.witness.plaintexts.encoder(schedule, basis, scale)

        def plaintexts_of(giant: GiantStep) -> list[Poly]:
            step = len(ev.steps) - 1
            ev.record.begin_step(ONCE if schedule.recurring else step)
            polys = native.trace_encode(self._ring, basis, len(giant.terms), log_slots)
            ev.record.begin_step(step)
            if real:
                ev.note(polys, real(giant))
            return polys

        return plaintexts_of
