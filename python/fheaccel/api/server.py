"""The server, who holds the program."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain

from fheaccel.api import origins, records
from fheaccel.api.batch import EncryptedBatch
from fheaccel.api.engine import Engine
from fheaccel.api.group import Group
from fheaccel.api.keyset import EvaluationKeys, require_same_secret
from fheaccel.api.program import Program
from fheaccel.api.startup import MAKE_ONCE, Startup, everywhere, require_on_rank_0, resolve_group
from fheaccel.api.values import Progress, check_progress, no_progress
from fheaccel.devices import backends, teams
from fheaccel.devices.backends import DEFAULT_KERNELS
from fheaccel.devices.dataflows import AUTO
from fheaccel.devices.ranks.seating import take_seat
from fheaccel.devices.teams import Team
from fheaccel.graph.executor import Held, Ports, input_forms
from fheaccel.graph.steps import Placement
from fheaccel.params import noise
from fheaccel.runtime.allotment import allot
from fheaccel.runtime.conversations import Conversations
from fheaccel.runtime.replays import Bytes, Replay, is_profiled
from fheaccel.runtime.runner import SEGMENTS, Runner
from fheaccel.runtime.snapshot import Snapshot
from fheaccel.schemes.evaluation.encrypted import moved
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.schemes.evaluation.switching import HeldKeys
from fheaccel.support.digest import digest
from fheaccel.support.errors import MismatchError
from fheaccel.support.interface import interface
from fheaccel.support.shortage import survives_shortage

_CACHES_SHARE, _MOST_CACHES = 0.2, 64  # Of the host's memory, and in all.


@interface("device")
@survives_shortage
class Server(Engine):
    """Runs a program on one client's encrypted inputs. It holds no secret.

    Args:
        program: From `compile`. All but rank 0 may pass None.
        keys: From `Client.evaluation_keys`. All but rank 0 may pass None.
        device: "cpu", "cuda", "cuda:N", or "auto" for the first GPU that works and has room.
        threads: For the CPU. By default this rank's share of the cores.
        group: From `distributed.init`, to share the work with other ranks, which all make the same
            calls.
        keyswitch: How the ranks share a key switch: "auto", "broadcast", "input-broadcast",
            "output-aggregation" or "ring".
        kernels: "default", or an accelerator's dataflows, which give the same bits: "f1",
            "reed-1024x64", "reed-512x128" or "cinnamon".

    Attributes:
        device: Where it computes: "cpu" or "cuda:N".

    Raises:
        FheError: If the keys are for another program, or the device is absent or too small.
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
        peers, call = group.peers, "Server"
        peers.together(call, lambda: require_on_rank_0(group, program, Program, "program"))
        startup = Startup(call, keys, group, keyswitch, kernels)
        identity = program and [program.program_id, program.batch]
        peers.agree(call, {"programs": identity}, MAKE_ONCE)
        self._program: Program = everywhere(group, call, program)
        program = self._program
        policy = replace(startup.policy, machine=program.machine or startup.policy.machine)
        if startup.label.params != program.params:
            raise MismatchError(
                f"the keys and the program{origins.cite(keys, program)} have different parameters; "
                "make them with Client(program.spec).evaluation_keys()"
            )
        if not (program.is_guarded or program.params.plain_modulus or peers.rank):
            logging.getLogger("fheaccel").warning(
                f"The program{origins.cite(program)} has no witnesses, so an input unlike its "
                "calibration data may give a wrong result. fheaccel.compile adds them."
            )
        startup.require_ranks("compile the program, and make its keys,")

        # Streams send the least, but each has its own copy of the keys that it uses. So as many
        # run side by side as the memory allows: samples, then parts of one, then none.
        plans = [(policy, groups) for groups in reversed(program.group_counts(peers.size))]
        plans.append((replace(policy, streams=False), 1))
        least = program.peak_bytes_under(*plans[-1], peers.rank, least=True)
        seat = take_seat(peers, device, threads, least, "the program")
        for policy, groups in plans:
            member = peers.rank % (peers.size // groups)
            spare = seat.room - program.peak_bytes_under(policy, groups, member)
            if all(peers.gather(call, spare >= 0)):
                break
        startup.policy = policy
        ledger = program.footprint(policy, groups).ledger
        shares = [ledger.keys_of(member) for member in range(peers.size // groups)] * groups
        super().__init__(ev := startup.evaluator(seat, shares), peers, startup.label)
        self.shares, self.spare_bytes, self._owner = shares, spare, ""
        room = backends.host_memory(_CACHES_SHARE / peers.size) // (program.state_bytes or 1)
        capacity = max(1, min(_MOST_CACHES, *peers.gather(call, room)))
        self.conversations = Conversations(capacity, lambda x: moved(x, self._host))
        budget = allot(ev, program.footprint(policy, groups), member, seat.room, spare)
        peers.together(call, ev.switcher.load_keys)
        self.use_graphs(budget if all(peers.gather(call, budget is not None)) else None, groups)

    def __call__(
        self, inputs: EncryptedBatch | None, *, progress: Progress | None = None
    ) -> EncryptedBatch:
        """Runs the program.

        Args:
            inputs: From `Client.encrypt`. All but rank 0 may pass None.
            progress: Called with the fraction done and the name of what is under way.

        Returns:
            The results, on every rank, for `Client.decrypt`.

        Raises:
            FheError: If the inputs are of another program or client, or are a step that is repeated
                or out of order.
        """
        inputs, report = self._agreed(inputs, progress), progress or no_progress
        program, cursor = self._program.of(inputs.program_id), inputs.cursor
        runners = self.runners if program is self._program else self.step_runners
        samples, width = inputs.samples, len(runners)
        if cursor:
            place = self._owner, cursor.conversation, cursor.step
            state = self.conversations.recall(*place)
            samples = ([*samples[0], state],)
        rounds = [samples[first : first + width] for first in range(0, len(samples), width)]
        placement, results, count = program.placement, list[Ports](), len(program.placement.outputs)

        def observe(step: int) -> None:
            begin_step(name := placement.steps[step].node.name)
            report((len(results) // width + _share_before(program, step)) / len(rounds), name)

        with self.working("input") as begin_step:
            for side_by_side in rounds:
                # The ranks agree on their graphs first, so that no team holds up another.
                runs = [
                    (runner, *self._ready(runner, _numbered(placement, sample)))
                    for runner, sample in zip(runners, side_by_side, strict=False)
                ]
                held = []
                for runner, values, graphs in runs:
                    watch = observe if self.peers.rank in runner.team else lambda step: None
                    made = runner.run(values, graphs, watch)
                    held.append((made[:count], runner.team))
                begin_step("gather")
                whole = iter(self.gather([(x, t) for ports, t in held for p in ports for x in p]))
                results += [[[next(whole) for _ in port] for port in ports] for ports, _ in held]
            if cursor:
                kept = None if cursor.is_last else self._to_keep(made[count], runners[0].team)
                self.conversations.keep(*place, kept)
        report(1.0, "done")
        return inputs.answered(list(map(program.reply, results)))

    def resume(
        self,
        inputs: EncryptedBatch | None,
        progress: Progress,
        snapshot: Snapshot | None,
        keep: Callable[[Snapshot], None],
    ) -> EncryptedBatch:
        """As a call, but from rank 0's snapshot if it has one, and making new ones on the way."""
        inputs, runner = self._agreed(inputs, progress), self.runners[0]
        assert len(self.runners) == 1, "samples that run side by side cannot pause together"
        placement, elapsed = self._program.placement, self._program.needs().elapsed
        blank = Snapshot(inputs.params, records.lasting_digest(inputs))
        state: Snapshot = self._group.broadcast(snapshot or blank)
        if state.inputs != blank.inputs or not state.fits(placement):
            raise MismatchError("the checkpoint is of other inputs; give another folder")

        def observe(step: int) -> None:
            begin_step(name := placement.steps[step].node.name)
            progress(
                (len(state.results) + _share_before(self._program, step)) / len(inputs.samples),
                name,
            )

        def pause(step: int, held: Held) -> None:
            nonlocal state
            if elapsed[step] - elapsed[state.step] >= elapsed[-1] / SEGMENTS:
                live = runner.execution.originals(held)
                whole = self.gather([(x, runner.execution.teams[i]) for i, x in live.items()])
                keep(state := replace(state, step=step, live=tuple(zip(live, whole, strict=True))))

        with self.working("input") as begin_step:
            for sample in inputs.samples[len(state.results) :]:
                ready = self._ready(runner, state.live or _numbered(placement, sample), state.step)
                ports = runner.run(*ready, observe, state.step, pause)
                ports = ports[: len(placement.outputs)]
                result = [self.gather([(x, runner.team) for x in port]) for port in ports]
                keep(state := replace(blank, results=(*state.results, result)))
        progress(1.0, "done")
        return inputs.answered(list(map(self._program.reply, state.results)))

    def change_keys(self, owner: str, label: EvaluationKeys, held: HeldKeys) -> None:
        """To another client's. The weights stay, and if memory is not short the graphs do."""
        switcher = self.evaluator.switcher
        for runner in () if switcher.has_fixed_places else self.runners + self.step_runners:
            runner.forget()
        self.label = replace(label, secret_id="")  # After a failure, the keys are nobody's.
        self.peers.together("a Server", lambda: switcher.change_keys(held))
        self.label, self._owner = label, owner

    def use_graphs(self, budget: Bytes | None, groups: int = 1) -> None:
        """Without a budget, the program runs call by call."""
        self._has_graphs, self.step_runners = budget is not None, []
        if step := self._program.step:  # It runs more often, so it has the first claim.
            (runner,) = self.step_runners = self._runners(step, budget, groups)
            for graph in runner.captured or ():
                budget = budget and budget.less(graph.extra_bytes)
        self.runners = self._runners(self._program, budget, groups)

    def _runners(self, program: Program, budget: Bytes | None, groups: int) -> list[Runner]:
        ev, peers = self.evaluator, self.peers
        placement, elapsed = program.placement, program.needs().elapsed
        runners = [
            Runner(ev, teams.part(ev.team, index, groups), peers, placement, elapsed, budget)
            for index in range(groups)
        ]
        if self._has_graphs:  # Now, so that the first call is as fast as the others.
            forms = input_forms(program.params, placement).items()
            fresh = [(i, replace(x, noise=noise.FRESH)) for i, x in forms]
            with peers.in_step():
                for runner in runners:
                    runner.graphs(runner.execution.hold(fresh))
        return runners

    def _to_keep(self, state: Sequence[Value], team: Team) -> list[Value]:
        """Whole, since the next step may want it on other ranks. Its form is an input's."""
        whole = self.gather([(x, team) for x in state]) if self.peers.others else state
        return [replace(x, noise=noise.FRESH) for x in whole]

    def _ready(
        self, runner: Runner, values: Iterable[tuple[int, Value]], start: int = 0
    ) -> tuple[Held, list[Replay] | None]:
        """This rank's share of the values that a run starts from, and the run's graphs."""
        whole = runner.execution.hold(values)
        held = {(i, team): self.scatter(x, team) for (i, team), x in whole.items()}
        if self._has_graphs and is_profiled(self.peers):
            runner.forget()
            return held, None
        return held, runner.graphs(held, start)

    def _agreed(self, own: EncryptedBatch | None, progress: Progress | None) -> EncryptedBatch:
        def check() -> None:
            check_progress(progress)
            require_on_rank_0(self._group, own, EncryptedBatch, "a server's input (client.encrypt)")
            if own is not None:
                check_inputs(own, self._program, self.label)

        call = "a Server"
        self.peers.together(call, check)
        if self.peers.others:
            self.peers.agree(call, {"inputs": own and digest(own)}, MAKE_ONCE)
        inputs: EncryptedBatch = everywhere(self._group, call, own)
        return inputs


def _share_before(program: Program, step: int) -> float:
    elapsed = program.needs().elapsed
    return elapsed[step] / max(elapsed[-1], 1)


def _numbered(placement: Placement, sample: Ports) -> Iterable[tuple[int, Value]]:
    return zip(chain(*placement.given), chain(*sample), strict=True)


def check_inputs(inputs: EncryptedBatch, program: Program, keys: EvaluationKeys) -> None:
    check_forms(inputs, program)
    require_same_secret(inputs, keys, "the inputs and the server's keys")


def check_forms(inputs: EncryptedBatch, program: Program) -> None:
    whole, program, cursor = program, program.of(inputs.program_id), inputs.cursor
    placement, levels = program.placement, program.params.levels
    steps = ([placement.steps[i] for i in port] for port in placement.inputs)
    forms = [[(levels[step.level], step.node.slots) for step in port] for port in steps]
    inputs.require(program.program_id, False, forms, placement.samples)
    fits = (program is not whole) == bool(cursor and cursor.step)
    if not fits or (cursor and not (whole.step and len(inputs) == 1)):
        raise MismatchError("the batch is not the step that it says it is; use client.generate")
    if inputs.params != program.params:
        raise MismatchError("the inputs have other parameters than their program; make them again")
