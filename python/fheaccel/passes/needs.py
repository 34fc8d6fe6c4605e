"""What running a plan will need: its keys, its work and its memory."""

from __future__ import annotations

from dataclasses import dataclass

from fheaccel.circuits.linear.folding import Folded
from fheaccel.circuits.linear.interleaving import Interleaved
from fheaccel.devices import teams
from fheaccel.devices.dataflows import Policy
from fheaccel.graph import operations
from fheaccel.graph.executor import Execution, execute, result_form
from fheaccel.graph.matrix import HybridMatrix, RowMatrix
from fheaccel.graph.ops import Bootstrap
from fheaccel.graph.steps import Placement
from fheaccel.params.parameters import Params
from fheaccel.schemes.evaluation.recorder import Ledger, Recorder


@dataclass(frozen=True, eq=False)
class Needs:
    ledger: Ledger
    elapsed: tuple[float, ...]  # The cost of all before each step, and last of all the steps.
    working_bytes: int  # Of one rank.
    model_bytes: int  # Of the weights that are stored whole.

    def beside(self, other: Needs) -> Needs:
        """For two programs that take turns on one device."""
        working = max(self.working_bytes, other.working_bytes)
        elapsed, ledger = self.elapsed[-1] + other.elapsed[-1], self.ledger.beside(other.ledger)
        return Needs(ledger, (elapsed,), working, self.model_bytes + other.model_bytes)


def measure(
    params: Params, placement: Placement, policy: Policy | None = None, groups: int = 1
) -> Needs:
    """With several `groups` of ranks, each on a sample of its own, those of the first."""
    recorder = Recorder(params, policy)
    recorder.team = teams.part(recorder.team, 0, groups)
    ledger = recorder.ledger
    elapsed: list[float] = []
    inputs = [[result_form(params, placement.steps[i]) for i in port] for port in placement.given]
    execute(recorder, placement, inputs, lambda *_: elapsed.append(ledger.cost))
    limbs = [len(recorder.basis_of(result_form(params, step))) for step in placement.steps]
    most_limbs = 0
    for step, live in zip(
        placement.steps, Execution(recorder, placement).live_totals(limbs), strict=True
    ):
        # A polynomial keeps some powers and partial sums, at several levels each.
        operation = step.node.operation
        is_deep = isinstance(operation, Bootstrap) or operations.depth(operation) > 1
        scratch = 12 * len(params.chain.primes) * is_deep
        members = len(recorder.stream_team(step.node.stream))
        most_limbs = max(most_limbs, 2 * (scratch // members + live // len(recorder.team)))
    working_bytes = ledger.scratch_bytes + (most_limbs * 4 << params.log_n)
    matrices = {schedule.matrix for schedule, _, _ in ledger.matrices}
    taken = (each.matrix if isinstance(each, Folded) else each for each in matrices)
    own = {each.matrix if isinstance(each, Interleaved) else each for each in taken}
    model_bytes = sum(x.weight.nbytes for x in own if isinstance(x, RowMatrix | HybridMatrix))
    return Needs(ledger, (*elapsed, ledger.cost), working_bytes, model_bytes)
