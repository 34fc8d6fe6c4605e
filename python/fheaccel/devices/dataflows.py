"""Which dataflow a batch of key switches takes, and what that asks of each rank."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fheaccel.devices import teams
from fheaccel.devices.algorithms import Algorithms, Hoisting
from fheaccel.devices.machines import Machine
from fheaccel.devices.teams import Team
from fheaccel.params import cost
from fheaccel.params.chain import Basis, Chain, Decomposition
from fheaccel.rlwe import keys
from fheaccel.support.errors import InputError

AUTO = "auto"
BROADCAST = "broadcast"
INPUT_BROADCAST = "input-broadcast"
OUTPUT_AGGREGATION = "output-aggregation"
RING = "ring"
CHOICES = (AUTO, BROADCAST, INPUT_BROADCAST, OUTPUT_AGGREGATION, RING)

_KERNELS = 6  # In a key switch.
_OPERANDS_A_TRANSFER = 4
_OUR_OWN = Algorithms()


def check_keyswitch(keyswitch: str) -> None:
    if not (isinstance(keyswitch, str) and keyswitch in CHOICES):
        raise InputError(f"keyswitch is {keyswitch!r}; use one of {', '.join(map(repr, CHOICES))}")


@dataclass(frozen=True)
class Flow:
    """How one team switches keys at one level."""

    dataflow: str
    team: Team
    split: Decomposition

    @property
    def shared(self) -> Basis:
        """The primes whose limbs every member holds."""
        return () if self.dataflow in (BROADCAST, RING) else self.split.special

    def limbs(self, rank: int) -> Basis:
        """What a rank holds of a polynomial over the extended basis."""
        if rank not in self.team:
            return ()
        own = teams.share(self.split.extended, self.team, rank)
        return tuple([i for i in self.split.extended if i in own or i in self.shared])

    def digits(self, rank: int) -> dict[int, Basis]:
        """Those that a rank raises."""
        digits = dict(zip(self.split.indices, self.split.digits, strict=True))
        if self.dataflow == OUTPUT_AGGREGATION:
            return {
                i: primes for i, primes in digits.items() if teams.share(primes, self.team, rank)
            }
        return digits

    def key_name(self, purpose: str) -> str:
        return keys.for_ranks(purpose, self.split.ranks)

    @property
    def key_shape(self) -> keys.KeyShape:
        return keys.KeyShape(self.split.extended, self.split.indices)

    def key_share(self, rank: int) -> keys.KeyShape:
        basis = self.split.extended if self.dataflow == OUTPUT_AGGREGATION else self.limbs(rank)
        return keys.KeyShape(basis, tuple(self.digits(rank)))


@dataclass(frozen=True)
class Work:
    """Some key switches of one flow."""

    raisings: int  # ModUps,
    products: int  # products with a key,
    lowerings: int  # and ModDowns of one polynomial.
    rounds: int = 1  # That wait for each other.
    diagonals: int = 0  # Products with a plaintext, over the extended basis.

    def cost(self, split: Decomposition) -> float:
        """On one device."""
        return self._extended(split) + self.lowerings * _lowering_cost(split)

    def waste(self, flow: Flow, machine: Machine, log_n: int) -> float:
        """What the whole team spends besides: on work that each member repeats, and on waiting."""
        split, others = flow.split, len(flow.team) - 1
        limbs, special = len(split.basis), len(split.special)
        repeated, sent, transfers = 0.0, self.raisings * limbs, 2 * self.rounds
        if flow.dataflow == OUTPUT_AGGREGATION:
            repeated, sent = self.lowerings * _lowering_cost(split), self.lowerings * limbs
        elif flow.dataflow == INPUT_BROADCAST:
            repeated = special * (self._extended(split) / (limbs + special) + self.lowerings)
            transfers = self.rounds + 1
        else:
            sent += self.lowerings * special
        if flow.dataflow != OUTPUT_AGGREGATION:
            transfers += max(self.raisings - self.rounds, 0) // _OPERANDS_A_TRANSFER
        waiting = machine.transfer(log_n, others * sent, (others + 1) * transfers * (others > 0))
        launching = (others + 1) * machine.launches(log_n, _KERNELS * self.rounds)
        return others * repeated + waiting + launching

    def _extended(self, split: Decomposition) -> float:
        sizes = len(split.basis), len(split.digits), len(split.special)
        switching = self.raisings * cost.mod_up_cost(*sizes)
        switching += self.products * cost.key_product_cost(*sizes)
        return switching + 2 * cost.CONVERSION * self.diagonals * len(split.extended)


def _lowering_cost(split: Decomposition) -> float:
    return cost.conversion_cost(len(split.special), len(split.basis))


@dataclass(frozen=True)
class Policy:
    """How so many ranks divide the work. The two switches show what each is worth.

    With a `machine`, "auto" takes what costs least there, and otherwise follows Cinnamon's rule.
    """

    ranks: int = 1
    keyswitch: str = AUTO
    batching: bool = True
    streams: bool = True
    machine: Machine | None = None
    algorithms: Algorithms = _OUR_OWN

    @staticmethod
    def covering(ranks: int) -> list[Policy]:
        """Between them, these use every key that any policy of so many ranks does."""
        return [Policy()] + [Policy(ranks, OUTPUT_AGGREGATION, streams=False)] * (ranks > 1)

    @property
    def may_aggregate(self) -> bool:
        return self.ranks > 1 and self.keyswitch in (AUTO, OUTPUT_AGGREGATION)

    def flow(self, chain: Chain, basis: Basis, team: Team, operands: int, results: int) -> Flow:
        """Cinnamon's rule (4.3.1) is a broadcast for each operand, or two aggregations for each
        result, whichever is fewer."""
        work = Work(operands, max(operands, results), 2 * results)
        exact = self._exact(chain, basis, team, work)
        if not (aggregated := self._aggregated(chain, basis, team)):
            return exact
        if self._has_choices(team):
            return min(exact, aggregated, key=lambda flow: self._price(chain, flow, work))
        is_fewer = self.batching and 2 * results <= operands
        return aggregated if is_fewer or self.keyswitch == OUTPUT_AGGREGATION else exact

    def transform_flows(
        self, chain: Chain, basis: Basis, team: Team, whole: Work, giants: int
    ) -> tuple[Flow, Flow | None]:
        """That of the baby steps, whose results stay over the extended basis and so cannot be
        aggregated; and another if the giant steps are."""
        exact = self._exact(chain, basis, team, whole)
        summed = self._aggregated(chain, basis, team) if giants else None
        if summed is None:
            return exact, None
        if not self._has_choices(team):
            is_wanted = self.flow(chain, basis, team, giants, 1).dataflow == OUTPUT_AGGREGATION
            return exact, summed if is_wanted and exact.shared else None
        babies, (before, after) = replace(exact, dataflow=INPUT_BROADCAST), parts(whole, giants)
        both = self._price(chain, babies, before) + self._price(chain, summed, after)
        return (babies, summed) if both < self._price(chain, exact, whole) else (exact, None)

    def hoisting(self, chain: Chain, basis: Basis, team: Team, whole: Work) -> Hoisting:
        """Hoisting once makes a ModDown of each step, but has no plaintext on the special limbs,
        where an input broadcast repeats its products."""
        if self.algorithms.hoisting or not self._has_choices(team):
            return self.algorithms.hoisting or "double"
        once = replace(whole, lowerings=2 * whole.products, diagonals=0)
        prices = [self._price(chain, self._exact(chain, basis, team, x), x) for x in (once, whole)]
        products = 2 * cost.CONVERSION * whole.diagonals * len(basis)
        return "single" if prices[0] + products < prices[1] else "double"

    def _has_choices(self, team: Team) -> bool:
        return self.keyswitch == AUTO and self.machine is not None and len(team) > 1

    def _price(self, chain: Chain, flow: Flow, work: Work) -> float:
        assert self.machine
        return work.cost(flow.split) + work.waste(flow, self.machine, chain.log_n)

    def _aggregated(self, chain: Chain, basis: Basis, team: Team) -> Flow | None:
        # Keys that follow the limbs of n ranks also follow those of a divisor of n.
        has_keys = len(team) > 1 and self.ranks % len(team) == 0
        if self.may_aggregate and has_keys and chain.special:  # It divides by a special prime.
            return Flow(OUTPUT_AGGREGATION, team, chain.decompose(basis, self.ranks))
        return None

    def _exact(self, chain: Chain, basis: Basis, team: Team, work: Work) -> Flow:
        """One that gives a single device's bits."""
        name = self.keyswitch if self.keyswitch in (BROADCAST, RING) else INPUT_BROADCAST
        flow = Flow(name, team, chain.decompose(basis))
        if not self._has_choices(team):
            return flow
        options = flow, replace(flow, dataflow=BROADCAST)
        return min(options, key=lambda each: self._price(chain, each, work))


def parts(whole: Work, giants: int) -> tuple[Work, Work]:
    """A transform's, if its giant steps are aggregated: the rest, and those."""
    fewer = whole.raisings - giants, whole.products - giants, whole.lowerings - 2
    return Work(*fewer, whole.rounds - giants, whole.diagonals), Work(giants, giants, 2)
