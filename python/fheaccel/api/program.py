"""A compiled model or function."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fheaccel.api import generation
from fheaccel.api.legend import Legend
from fheaccel.api.report import Report, report_of
from fheaccel.api.spec import Spec
from fheaccel.api.verdict import Verdict
from fheaccel.devices.dataflows import Policy
from fheaccel.devices.machines import Machine
from fheaccel.graph.executor import Ports
from fheaccel.graph.ops import Bootstrap, Graph, Keep, Recall
from fheaccel.graph.steps import Placement
from fheaccel.params.parameters import Params
from fheaccel.passes import deviations, transit
from fheaccel.passes.needs import Needs, measure
from fheaccel.passes.placement import total_depth
from fheaccel.rlwe import flooding, keys
from fheaccel.runtime import replies, simulation
from fheaccel.runtime.profiles import blocks
from fheaccel.runtime.profiles.profiling import Profile
from fheaccel.schemes.evaluation import residency
from fheaccel.schemes.evaluation.recorder import Ledger
from fheaccel.support.arrays import Array, rounded_up
from fheaccel.support.caching import cached_property
from fheaccel.support.digest import digest
from fheaccel.support.errors import InputError
from fheaccel.support.interface import interface
from fheaccel.support.shortage import survives_shortage
from fheaccel.support.text import format_bytes

# Python, PyTorch and the tables of twiddles.
_PROCESS_BYTES = 600 << 20


@interface(
    "bootstraps generate key_bytes max_error params peak_bytes report simulate spec step trace"
)
@dataclass(frozen=True, eq=False, repr=False)
@survives_shortage
class Program:
    """A compiled model, with its weights. Made by `compile`.

    Attributes:
        params: Its encryption parameters.
        max_error: The bound that `compile` checked, in the outputs' units. With several outputs,
            the largest of theirs.
        step: For a language model, the `Program` of each token after the prompt. Otherwise None.
    """

    params: Params
    program_id: str
    graph: Graph  # Without levels, so that it can be placed again under other parameters.
    placement: Placement
    batch: int  # In runs.
    ranks: int
    legend: Legend = field(default_factory=Legend)
    # The bound that `compile` checked, in the outputs' units. With several, the largest of theirs.
    max_error: float | None = None
    is_guarded: bool = True  # Whether all that can leave its range has a witness.
    machine: Machine | None = None  # That it was planned for, if it has several ranks.
    step: Program | None = None  # A language model's, for each further token.

    @property
    def policy(self) -> Policy:
        return Policy(self.ranks, machine=self.machine)

    @cached_property
    def spec(self) -> Spec:
        """What a client needs to know of it."""
        steps = self.placement.steps
        levels = tuple(tuple(steps[i].level for i in port) for port in self.placement.inputs)
        inputs, outputs = tuple(self.graph.inputs), tuple(self.graph.outputs)
        return Spec(
            self.params,
            self.program_id,
            inputs,
            levels,
            transit.input_strides(self.placement),
            outputs,
            self.keys,
            self.graph.preparation,
            self.ranks,
            self.peak_bytes_under(replace(self.policy, streams=False), 1, 0, least=True),
            self.placement.width,
            self.placement.copies,
            self.legend,
            self.deviations,
            self.placement.guard,
            self.step.spec if self.step else None,
        )

    @property
    def bootstraps(self) -> int:
        """The number of bootstraps for each sample."""
        steps = self.placement.steps
        return sum(isinstance(s.node.operation, Bootstrap) for s in steps) // self.placement.copies

    @property
    def key_bytes(self) -> int:
        """The size of its keys as they are stored and sent. A server expands them twofold."""
        return keys.stored_bytes(self.keys.values(), self.params.log_n)

    @property
    def peak_bytes(self) -> int:
        """An estimate of a server's memory, keys included. With ranks, of the largest one when
        they all work on one sample."""
        return max(self.peak_bytes_under(self.policy, 1, rank) for rank in range(self.ranks))

    def simulate(self, *inputs: Any) -> Any:
        """Runs it in the clear, with the errors of approximation and of encryption.

        Args:
            *inputs: As for `Client.encrypt`.

        Returns:
            What `Client.decrypt` would give.

        Raises:
            RangeError: For the inputs for which decryption would, with the layer's name.
            FheError: If the inputs do not fit the program.
        """
        return self.spec.results(*self.judge(inputs))

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int = 8,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        seed: int | None = None,
        stop: Collection[int] = (),
        on_token: Callable[[int], object] | None = None,
    ) -> list[int]:
        """A simulation of `Client.generate`, without any keys.

        Args:
            prompt: As for `Client.generate`, and so are the others.
            max_new_tokens: The most to generate.
            temperature: 0 takes the likeliest token.
            top_k: The tokens to sample among.
            seed: For sampling.
            stop: Ids that end the text.
            on_token: Called with each new id.

        Returns:
            The new ids.

        Raises:
            RangeError: Where the encrypted generation would.
            FheError: If the program is no language model, or the text would not fit its context.
        """
        choose = generation.Chooser(temperature, top_k, seed)
        text = generation.Text(self.spec, prompt, max_new_tokens, stop)
        return text.continued(self.simulator(), choose, on_token)

    def simulator(self) -> generation.Evaluate:
        """For one conversation."""
        state: Array | None = None

        def evaluate(step: int, inputs: Sequence[Any]) -> Array:
            nonlocal state
            program = self.step if step and self.step else self
            verdict, count = program.judge(inputs, state=state)
            state = verdict.state
            return np.asarray(program.spec.results(verdict, count))

        return evaluate

    def report(self) -> Report:
        """Says where the time and the error come from.

        Returns:
            Each layer's range, levels and bootstraps, and its shares of the work and the error.
        """
        return report_of(self.placement, self.needs().elapsed, self.graph.layers)

    def judge(
        self, inputs: Sequence[Any], is_noisy: bool = True, state: Array | None = None
    ) -> tuple[Verdict, int | None]:
        """A simulation, and the count of samples if they are a batch."""
        packed, count = self.spec.pack(inputs)
        if self.placement.state(Recall):
            if state is None:
                raise InputError("a step goes on from a prompt; use its program's generate")
            packed.append(state)
        added = [flooding.MARGIN * each for each in self.spec.deviations]
        slots, strays = simulation.simulate(self.params, self.placement, packed, added, is_noisy)
        state = slots.pop() if self.placement.state(Keep) else None
        verdict = self.spec.judge(slots, count)
        unsound = verdict.unsound
        if not self.is_guarded:
            unsound = unsound | np.isin(np.arange(len(unsound)), list(strays))
        lost = np.flatnonzero(unsound).tolist()
        place = next((name for sample, name in strays.items() if sample in lost), verdict.place)
        return Verdict(verdict.values, unsound, lost, place, state), count

    def reply(self, results: Ports) -> Ports:
        """One run's, as they go back to the client."""
        secret = self._secret if self.placement.guard else ""
        return replies.reply(self.params, self.placement, results, secret)

    @cached_property
    def _secret(self) -> str:
        """It takes the weights to know it."""
        return digest(["the witness's mask", self.placement])

    def trace(self) -> Profile:
        """Lists the work of one run, without keys or arithmetic.

        Returns:
            Every rank's kernels and collectives, without times.
        """
        return blocks.profile_of(self.params, self.placement, self.policy)

    def __repr__(self) -> str:
        ledger = self.footprint(self.policy).ledger
        in_use = max(self._key_bytes_in_use(ledger, rank) for rank in range(self.ranks))
        each = f" on each of {self.ranks} ranks" if self.ranks > 1 else ""
        stored = f"{format_bytes(self.key_bytes)} stored, {format_bytes(in_use)} in use{each}"
        shared = self.placement.samples
        later = f", and {self.step.bootstraps} for each further token" if self.step else ""
        rows = {
            "parameters": repr(self.params),
            "levels": total_depth(self.graph),
            "bootstraps": f"{self.bootstraps}{later}",
            **({"max error": f"{self.max_error:.2g}"} if self.max_error else {}),
            **({"samples": f"{shared} share each run"} if shared > 1 else {}),
            "keys": f"{len(self.keys)}; {stored}",
            "peak memory": f"about {format_bytes(self.peak_bytes)}{each}",
        }
        return "\n".join(f"{name:<12} {value}" for name, value in rows.items())

    @property
    def deviations(self) -> tuple[float, ...]:
        if self.params.plain_modulus:
            return (0.0,) * len(self.graph.outputs)
        return tuple(map(rounded_up, deviations.of_outputs(self.params, self.placement)))

    @cached_property
    def keys(self) -> keys.KeyPlan:
        ledgers = (self.footprint(policy).ledger for policy in Policy.covering(self.ranks))
        return keys.merged(item for ledger in ledgers for item in ledger.all_keys.items())

    @cached_property
    def _measured(self) -> dict[tuple[Policy | None, int], Needs]:
        return {}

    def needs(self, policy: Policy | None = None, groups: int = 1) -> Needs:
        case = policy if policy and policy.ranks > 1 else None, groups
        if case not in self._measured:
            self._measured[case] = measure(self.params, self.placement, *case)
        return self._measured[case]

    def of(self, program_id: str) -> Program:
        """Its step if that is the one named, and otherwise itself."""
        return self.step if self.step and self.step.program_id == program_id else self

    def footprint(self, policy: Policy, groups: int = 1) -> Needs:
        """With its step's needs, whose weights come first, since it runs more often."""
        own = self.needs(policy, groups)
        return self.step.needs(policy, groups).beside(own) if self.step else own

    @property
    def state_bytes(self) -> int:
        """Of one conversation."""
        return self._bytes_of(self.placement.state(Keep))

    def _bytes_of(self, ports: Sequence[Sequence[int]]) -> int:
        params, steps = self.params, self.placement.steps
        levels = (params.levels[steps[i].level] for port in ports for i in port)
        return sum(2 * len(params.chain.basis(level.bits)) for level in levels) * 4 << params.log_n

    def group_counts(self, ranks: int) -> list[int]:
        """The equal groups that the ranks could form, each with a sample of the batch."""
        return [count for count in range(1, min(self.batch, ranks) + 1) if ranks % count == 0]

    def _key_bytes_in_use(self, ledger: Ledger, rank: int) -> int:
        return 2 * keys.stored_bytes(ledger.keys_of(rank).values(), self.params.log_n)

    def peak_bytes_under(self, policy: Policy, groups: int, rank: int, least: bool = False) -> int:
        """Of a rank in the first of the groups. The `least` is with all its keys left seeded."""
        needs, placement, params = self.footprint(policy, groups), self.placement, self.params
        return (
            _PROCESS_BYTES
            + needs.model_bytes
            + self._key_bytes_in_use(needs.ledger, rank)
            - least * residency.most_saved(needs.ledger, rank, params.log_n)
            + needs.ledger.plaintext_bytes(rank, recurring=True)
            + needs.working_bytes
            + self.batch * self._bytes_of(placement.inputs + placement.made)
        )
