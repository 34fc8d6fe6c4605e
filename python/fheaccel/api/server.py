"""The server, who holds the program."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain

from fheaccel.api import origins
from fheaccel.api.batch import EncryptedBatch
from fheaccel.api.engine import Engine
from fheaccel.api.group import Group
from fheaccel.api.keyset import EvaluationKeys, require_same_secret
from fheaccel.api.program import Program
from fheaccel.api.snapshot import Snapshot
from fheaccel.api.startup import MAKE_ONCE, Startup, everywhere, require_on_rank_0, resolve_group
from fheaccel.api.values import Progress, check_progress, no_progress
from fheaccel.compiler.executor import Execution, Ports, execute
from fheaccel.core import teams
from fheaccel.core.dataflows import AUTO
from fheaccel.core.devices import DEFAULT_KERNELS
from fheaccel.core.digest import digest
from fheaccel.core.errors import MismatchError
from fheaccel.core.ranks.seating import take_seat
from fheaccel.core.shortage import survives_shortage
from fheaccel.schemes.evaluation import residency
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.schemes.evaluation.plaintexts import Plaintexts

_SNAPSHOTS = 50  # For each sample, at most.
_HEADROOM = 0.05  # Of the memory, which is left free where seeded keys can make the room.


@survives_shortage
class Server(Engine):
    """Runs a program on encrypted inputs. It holds no secret; the options are as for Context.

    In a group, all but rank 0 may pass None for the program, the keys and the inputs.
    """

    def __init__(
        self,
        program: Program | None,
        keys: EvaluationKeys | None,
        device: str = "auto",
        threads: int | None = None,
        *,
        group: Group | None = None,
        keyswitch: str = AUTO,
        kernels: str = DEFAULT_KERNELS,
    ) -> None:
        self._group = group = resolve_group(group)
        peers, call = group._peers, "Server"
        peers.together(call, lambda: require_on_rank_0(group, program, Program, "program"))
        startup = Startup(call, keys, group, keyswitch, kernels)
        identity = program and [program._program_id, program._batch]
        peers.agree(call, {"programs": identity}, MAKE_ONCE)
        self._program: Program = everywhere(group, call, program)
        program, policy = self._program, startup.policy
        if startup.label.params != program.params:
            raise MismatchError(
                f"the keys and the program{origins.cite(keys, program)} have different parameters; "
                "make them with Client(program.spec).evaluation_keys()"
            )
        startup.require_ranks("compile the program, and make its keys,")

        # Streams send the least, but each has its own copy of the keys that it uses. So as many
        # run side by side as the memory allows: samples, then parts of one, then none.
        plans = [(policy, groups) for groups in reversed(program._group_counts(peers.size))]
        plans.append((replace(policy, streams=False), 1))
        least = program._peak_bytes(*plans[-1], peers.rank, least=True)
        seat = take_seat(peers, device, threads, least, "the program")
        for policy, groups in plans:
            member = peers.rank % (peers.size // groups)
            spare = seat.room - program._peak_bytes(policy, groups, member)
            if all(peers.gather(call, spare >= 0)):
                break
        startup.policy = policy
        ledger = program._needs(policy, groups).ledger
        shares = [ledger.keys_of(member) for member in range(peers.size // groups)] * groups
        super().__init__(ev := startup.evaluator(seat, shares), peers, startup.label)
        self._teams = [teams.part(ev.team, index, groups) for index in range(groups)]

        # Encoding the weights anew each time is a few percent of a CPU's time but most of a GPU's.
        weight_bytes = ledger.plaintext_bytes(member, recurring=False)
        budget = ledger.plaintext_bytes(member, recurring=True) + weight_bytes
        ev.plaintexts = Plaintexts(ev.ring, budget, seat.device != "cpu" and weight_bytes <= spare)
        ev.switcher.residency = residency.choose(
            ledger,
            member,
            program.params.log_n,
            round(_HEADROOM * seat.room) - spare,
            ev.switcher.can_leave,
        )
        peers.together(call, ev.switcher.load_keys)
        if not ev.switcher.residency:  # A graph holds all its keys and plaintexts.
            self._allow_replays((spare - weight_bytes) // 2)

    def __call__(
        self, inputs: EncryptedBatch | None, *, progress: Progress | None = None
    ) -> EncryptedBatch:
        """The results, on every rank."""
        inputs, report = self._agreed(inputs, progress), progress or no_progress
        samples, width = inputs._samples, len(self._teams)
        rounds = [samples[first : first + width] for first in range(0, len(samples), width)]
        steps, elapsed = self._program._placement.steps, self._program._needs().elapsed
        results: list[Ports] = []
        # A lone run that is being watched goes step by step, as its progress says.
        run = execute if progress and len(rounds) == 1 else self._replays.execute
        if run is execute:
            self._replays.forget()

        def observe(index: int, values: Mapping[int, Value]) -> None:
            begin_step(steps[index].node.name)
            done = len(results) // width + elapsed[index] / max(elapsed[-1], 1)
            report(done / len(rounds), steps[index].node.name)

        with self._working("input") as begin_step:
            for side_by_side in rounds:
                held = []
                for sample, team in zip(side_by_side, self._teams, strict=False):
                    ev, own = self._evaluator.on(team), self._peers.rank in team
                    operands = [[self._scatter(x, team) for x in port] for port in sample]
                    watch = observe if own else lambda *_: None
                    held.append((run(ev, self._program._placement, operands, watch), team))
                begin_step("gather")
                whole = iter(self._gather([(x, t) for ports, t in held for p in ports for x in p]))
                results += [[[next(whole) for _ in port] for port in ports] for ports, _ in held]
        report(1.0, "done")
        return inputs._answered(results)

    def _resume(
        self,
        inputs: EncryptedBatch | None,
        progress: Progress,
        snapshot: Snapshot | None,
        keep: Callable[[Snapshot], None],
    ) -> EncryptedBatch:
        """As a call, but from rank 0's snapshot if it has one, and making new ones on the way."""
        inputs, ev, team = self._agreed(inputs, progress), self._evaluator, self._teams[0]
        assert team == ev.team, "samples that run side by side cannot pause together"
        placement, elapsed = self._program._placement, self._program._needs().elapsed
        blank = Snapshot(inputs.params, digest(inputs))
        state: Snapshot = self._group.broadcast(snapshot or blank)
        if state.inputs != blank.inputs or not state.fits(placement):
            raise MismatchError("the checkpoint is of other inputs; give another folder")

        def observe(index: int, values: Mapping[int, Value]) -> None:
            begin_step(placement.steps[index].node.name)
            done = len(state.results) + elapsed[index] / max(elapsed[-1], 1)
            progress(done / len(inputs._samples), placement.steps[index].node.name)

        def pause(index: int, values: Mapping[int, Value]) -> None:
            nonlocal state
            if elapsed[index] - elapsed[state.step] >= elapsed[-1] / _SNAPSHOTS:
                whole = self._gather([(x, execution.teams[i]) for i, x in values.items()])
                keep(
                    state := replace(state, step=index, live=tuple(zip(values, whole, strict=True)))
                )

        with self._working("input") as begin_step:
            for sample in inputs._samples[len(state.results) :]:
                execution = Execution(ev, placement)
                live = state.live or zip(chain(*placement.inputs), chain(*sample), strict=True)
                values = {i: self._scatter(x, execution.teams[i]) for i, x in live}
                ports = execution.run(values, observe, state.step, pause)
                result = [self._gather([(x, team) for x in port]) for port in ports]
                keep(state := replace(blank, results=(*state.results, result)))
        progress(1.0, "done")
        return inputs._answered(state.results)

    def _agreed(self, own: EncryptedBatch | None, progress: Progress | None) -> EncryptedBatch:
        def check() -> None:
            check_progress(progress)
            require_on_rank_0(self._group, own, EncryptedBatch, "a server's input (client.encrypt)")
            if own is not None:
                check_inputs(own, self._program, self._label)

        call = "a Server"
        self._peers.together(call, check)
        if self._peers.others:
            self._peers.agree(call, {"inputs": own and digest(own)}, MAKE_ONCE)
        inputs: EncryptedBatch = everywhere(self._group, call, own)
        return inputs


def check_inputs(inputs: EncryptedBatch, program: Program, keys: EvaluationKeys) -> None:
    placement, levels = program._placement, program.params._levels
    steps = ([placement.steps[i] for i in port] for port in placement.inputs)
    forms = [[(levels[step.level], step.node.slots) for step in port] for port in steps]
    inputs._require(program._program_id, False, forms, placement.samples)
    require_same_secret(inputs, keys, "the inputs and the server's keys")
