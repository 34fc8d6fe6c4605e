"""One rank's keys, and its calls to the runtime's dataflows and collectives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from fheaccel import _native as native
from fheaccel._native import Poly, Term
from fheaccel.devices import dataflows
from fheaccel.devices.dataflows import Flow
from fheaccel.devices.teams import Team
from fheaccel.params.chain import Basis
from fheaccel.rlwe import keys
from fheaccel.schemes.evaluation.residency import Residence
from fheaccel.schemes.evaluation.streaming import streamed
from fheaccel.support.errors import MissingKeyError

Sums: TypeAlias = Sequence[Sequence[Term]]
# An operand, the key to switch it with, and the result that it goes to.
Use: TypeAlias = tuple[Poly, str, int]

_DATAFLOWS = {
    dataflows.BROADCAST: native.broadcast,
    dataflows.INPUT_BROADCAST: native.input_broadcast,
    dataflows.OUTPUT_AGGREGATION: native.output_aggregation,
    dataflows.RING: native.ring,
}


@dataclass
class HeldKeys:
    """One client's, on one rank."""

    stored: dict[str, keys.SwitchKey]
    expanded: dict[str, dict[int, tuple[Poly, Poly]]] = field(default_factory=dict)


class Switcher:
    def __init__(
        self,
        ring: native.Ring,
        switch_keys: Mapping[str, keys.SwitchKey],
        link: native.Communicator | None = None,
    ) -> None:
        self.ring, self.link = ring, link
        self.rank = link.rank if link else 0
        self.residency: Mapping[str, Residence] = {}  # Of the keys that are not kept whole.
        self._stored, self._shapes = dict(switch_keys), {n: k.shape for n, k in switch_keys.items()}
        self._expanded: dict[str, dict[int, tuple[Poly, Poly]]] = {}

    @property
    def has_fixed_places(self) -> bool:
        """Whether graphs stay valid when the keys change. Those that expand a key hold its seed."""
        return self.ring.device != "cpu" and not self.residency

    @property
    def key_bytes(self) -> int:
        """Of those that have been loaded."""
        halves = (half for key in self._expanded.values() for pair in key.values() for half in pair)
        return sum(4 * len(half.basis) * half.size for half in halves)

    def load_keys(self) -> None:
        for name, key in list(self._stored.items()):
            if name not in self.residency:
                self._key(name)
            elif self.residency[name] is Residence.SEEDED:
                self._stored[name] = key.detached(self.ring)
        away = {n: self._stored[n] for n, r in self.residency.items() if r is Residence.AWAY}
        self._stored.update(streamed(self.ring, away, self.link.size if self.link else 1))

    def change_keys(self, held: HeldKeys) -> None:
        """To others of the same shapes. `held` keeps what makes the next change to them quick."""
        if self.has_fixed_places:
            self.ring.synchronize()
            for name, places in self._expanded.items():
                key = held.stored[name] = held.stored[name].detached()
                for digit, (body, uniform) in places.items():
                    body.overwrite(key.body(digit, key.shape.basis))
                    native.overwrite_uniform(uniform, key.seed, digit)
            return
        is_on_host = self.ring.device == "cpu"
        self._stored = held.stored if is_on_host else dict(held.stored)
        self._expanded = held.expanded if is_on_host else {}
        self.load_keys()

    def can_leave(self, name: str) -> bool:
        """Whether a key would take none of the device's memory where it is now."""
        return self.ring.device != "cpu" or self._stored[name].is_on_disk

    def switch(
        self, flow: Flow, uses: Sequence[Use], addends: Callable[[], Sums], target: Basis | None
    ) -> list[Poly]:
        """The halves of each result in turn; see KeySwitch in the runtime."""
        digits = flow.digits(self.rank)
        by_operand: dict[Poly, list[native.KeyUse]] = {}
        self._require({flow.key_name(purpose) for _, purpose, _ in uses}, flow)
        for operand, purpose, result in uses:
            key = [self._digit(flow.key_name(purpose), digit, flow) for digit in digits]
            use = native.KeyUse(key, keys.galois_of(purpose), result)
            by_operand.setdefault(operand, []).append(use)
        job = native.KeySwitch(
            [*by_operand],
            [*by_operand.values()],
            [*digits.values()],
            flow.split.basis,
            flow.split.special,
            addends,
            None if target == flow.split.extended else target,  # There is no special modulus.
            flow.split.base_bits,
        )
        return _DATAFLOWS[flow.dataflow](self._team(flow.team), job)

    def whole_key(self, name: str, flow: Flow) -> tuple[Poly, Poly]:
        """One of a single digit."""
        self._require([name], flow)
        return self._digit(name, 0, flow)

    def spread(self, team: Team, dataflow: str, shared: Basis = ()) -> native.Spread:
        return native.Spread(self._team(team), dataflow == dataflows.RING, shared)

    def _team(self, team: Team) -> native.Team:
        return native.Team(self.link, team) if self.link else native.Team()

    def _require(self, names: Iterable[str], flow: Flow) -> None:
        """A file of keys may hold less than it says."""
        share = flow.key_share(self.rank)
        for name in names if share.basis and share.digits else ():
            if name not in self._shapes or not self._shapes[name].covers(share):
                raise MissingKeyError(f"the keys lack {name!r} at this level; make them again")

    def _digit(self, name: str, digit: int, flow: Flow) -> tuple[Poly, Poly]:
        if name in self.residency:
            basis = flow.key_share(self.rank).basis
            return self._stored[name].expand(self.ring, digit, basis, native.Lifetime.passing)
        return self._key(name)[digit]

    def _key(self, name: str) -> dict[int, tuple[Poly, Poly]]:
        if (stored := self._stored.get(name)) is not None:
            digits, basis = stored.shape.digits, stored.shape.basis
            self._expanded[name] = {d: stored.expand(self.ring, d, basis) for d in digits}
            self._stored.pop(name, None)  # On a GPU, that frees the host's copy.
        return self._expanded[name]
