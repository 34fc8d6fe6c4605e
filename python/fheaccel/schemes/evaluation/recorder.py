"""The evaluator that computes nothing, and notes the keys, time and memory that a circuit needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fheaccel.devices import dataflows
from fheaccel.devices.dataflows import Flow, Policy, Work
from fheaccel.params import cost
from fheaccel.params.chain import Basis, Level
from fheaccel.params.parameters import Params
from fheaccel.rlwe import keys
from fheaccel.schemes.evaluation import plaintexts
from fheaccel.schemes.evaluation.evaluator import Combination, Evaluator, Schedule, Turn, Value


@dataclass
class Ledger:
    """What all the ranks do between them."""

    switches: Counter[tuple[str, Flow]] = field(default_factory=Counter)
    batches: Counter[Flow] = field(default_factory=Counter)  # The most keys that one call takes.
    matrices: dict[tuple[Schedule, Flow, float], None] = field(default_factory=dict)  # In order.
    cost: float = 0.0  # On one device, in the units of params.cost.
    waste: float = 0.0  # What all the ranks spend besides, on the policy's machine.
    scratch_bytes: int = 0  # The most that one operation needs beside its operands.

    def beside(self, other: Ledger) -> Ledger:
        return Ledger(
            self.switches + other.switches,
            self.batches | other.batches,
            self.matrices | other.matrices,
            self.cost + other.cost,
            self.waste + other.waste,
            max(self.scratch_bytes, other.scratch_bytes),
        )

    @property
    def all_keys(self) -> keys.KeyPlan:
        return keys.merged((flow.key_name(name), flow.key_shape) for name, flow in self.switches)

    def keys_of(self, rank: int) -> keys.KeyPlan:
        own = ((name, flow) for name, flow in self.switches if rank in flow.team)
        return keys.merged((flow.key_name(name), flow.key_share(rank)) for name, flow in own)

    def plaintext_bytes(self, rank: int, recurring: bool) -> int:
        return sum(self.encoded(rank, recurring).values())

    def encoded(self, rank: int, recurring: bool) -> Counter[Schedule]:
        """The bytes of each matrix's plaintexts, in the order of their first use."""
        held = dict.fromkeys((s, flow.limbs(rank), scale) for s, flow, scale in self.matrices)
        sizes = Counter[Schedule]()
        for schedule, basis, _ in held:
            if schedule.recurring == recurring:
                sizes[schedule] += plaintexts.matrix_bytes(schedule, basis)
        return sizes


class Recorder(Evaluator):
    def __init__(self, params: Params, policy: Policy | None = None) -> None:
        super().__init__(params, policy)
        self.ledger = Ledger()
        self._limb_bytes = 4 << params.log_n

    def _combine(
        self, combination: Combination, source: Basis, scale: float, level: Level, slots: int
    ) -> None:
        target = self.chain.basis(level.bits)
        self.ledger.cost += cost.PRODUCT * 2 * len(combination.operands) * len(source)
        dropped = len({*source} - {*target})
        if combination.products:
            self.key_switch(keys.RELINEARISE, source)
        elif source != target:
            self.ledger.cost += 2 * cost.conversion_cost(dropped, len(target))
        if (machine := self.policy.machine) and not combination.products:
            log_n, members = self.chain.log_n, len(self.team)
            sending = machine.transfer(log_n, 2 * dropped, 1) * (dropped > 0 and members > 1)
            self.ledger.waste += members * (sending + machine.launches(log_n, 3 if dropped else 1))

    def _automorphisms(self, sums: Sequence[Sequence[Turn]]) -> list[None]:
        flow = self._turning_flow(sums)
        turns = [turn for each in sums for turn in each]
        self._use(flow, [self._key_for(steps) for _, steps in turns])
        operands = len({x for x, _ in turns})
        self._charge(flow, Work(operands, len(turns), 2 * len(sums)))
        self._hold(flow, 2 * (operands - 1) + 4 * (len(sums) - 1), 0)
        return [None] * len(sums)

    def _transform(self, x: Value, schedule: Schedule, scale: float, level: Level) -> None:
        flow, aggregated = self._transform_flows(self.basis_of(x), schedule)
        giants = [g.rotation for g in schedule.giants[1:]] if aggregated else schedule.gaps
        for source, babies in schedule.hops.items():
            self._use(flow, [self._key_for(baby - source) for baby in babies])
        self._use(aggregated or flow, [*map(self._key_for, giants)])
        if aggregated:
            before, after = dataflows.parts(schedule.work, len(giants))
            self._charge(flow, before)
            self._charge(aggregated, after)
        else:
            self._charge(flow, schedule.work)
        self._encode(schedule, flow, scale)

    def _weigh(
        self, babies: Mapping[int, Value], schedule: Schedule, scale: float
    ) -> Iterator[None]:
        split = replace(self.chain.decompose(self.basis_of(babies[0])), special=())
        flow = Flow(dataflows.BROADCAST, self.team, split)
        self._charge(flow, Work(0, 0, 0, 0, len(schedule.matrix.offsets)))
        self._encode(schedule, flow, scale)
        return iter([None] * len(schedule.giants))

    def _encode(self, schedule: Schedule, flow: Flow, scale: float) -> None:
        self.ledger.matrices[schedule, flow, scale] = None
        extended, held = flow.split.extended, 0
        if not schedule.recurring:
            encoded = plaintexts.matrix_bytes(schedule, extended)
            self.ledger.cost += encoded / self._limb_bytes
            largest = max(len(giant.terms) for giant in schedule.giants)
            batch = plaintexts.BATCH_BYTES + largest * plaintexts.diagonal_bytes(schedule, extended)
            # Until they are encoded, the diagonals are also there as numbers, and a band of them
            # as sparse entries.
            numbers = len(schedule.matrix.offsets) * schedule.matrix.period
            held = min(encoded, batch) + 8 * numbers + 32 * min(numbers, 1 << 23)
            if machine := self.policy.machine:
                embedding = numbers / self.params.slots * machine.embedding / machine.ntt
                self.ledger.waste += len(self.team) * embedding
        self._hold(flow, 2 * (len(schedule.babies) + len(schedule.giants)), held)

    def _raise_modulus(
        self,
        x: Value,
        top: Level,
        stride: int,
        schedule: Schedule | None,
        scale: float,
        level: Level,
    ) -> None:
        self.key_switch(keys.TO_EPHEMERAL, self.basis_of(x))
        flow, names = self._raising(x, top, stride)
        self._use(flow, [*names.values()])
        if schedule:
            self.ledger.matrices[schedule, flow, scale] = None
        self._charge(flow, Work(0, 2 * len(names), 4))
        self._hold(flow, 2 * len(names), 0)

    def key_switch(self, name: str, basis: Basis) -> None:
        flow = self._flow(basis)
        self._use(flow, [name])
        self._charge(flow, Work(1, 1, 2))
        self._hold(flow, 0, 0)

    def _charge(self, flow: Flow, work: Work) -> None:
        self.ledger.cost += work.cost(flow.split)
        if machine := self.policy.machine:
            self.ledger.waste += work.waste(flow, machine, self.chain.log_n)

    def _use(self, flow: Flow, names: Sequence[str]) -> None:
        self.ledger.switches.update((name, flow) for name in names)
        self.ledger.batches[flow] = max(self.ledger.batches[flow], len({*names}))

    def _hold(self, flow: Flow, polys: int, other_bytes: int) -> None:
        """Beside these, a key switch holds its digits, its operands and its results."""
        limbs = (polys + len(flow.split.digits) + 8) * len(flow.limbs(flow.team[0]))
        held = limbs * self._limb_bytes + other_bytes
        self.ledger.scratch_bytes = max(self.ledger.scratch_bytes, held)
