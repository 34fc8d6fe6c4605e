"""What a Context and a Server both are: keys on a device, or one rank's share of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from fheaccel.api.keyset import EvaluationKeys
from fheaccel.devices import teams
from fheaccel.devices.backends import host_ring
from fheaccel.devices.ranks.peers import Peers
from fheaccel.devices.teams import Team
from fheaccel.runtime.profiles import profiling
from fheaccel.runtime.replays import Operations
from fheaccel.schemes.evaluation.encrypted import EncryptedEvaluator, moved
from fheaccel.schemes.evaluation.evaluator import Value

_UNWATCHED = nullcontext(lambda name: None)


class Engine:
    def __init__(self, evaluator: EncryptedEvaluator, peers: Peers, label: EvaluationKeys) -> None:
        self.evaluator, self.peers, self.label = evaluator, peers, label
        self._host = host_ring(evaluator.chain)
        self.keeps_histories = bool(peers.others) or evaluator.params.bootstrap
        self.operations = Operations(evaluator, peers)

    @property
    def device(self) -> str:
        return self.evaluator.ring.device

    def __repr__(self) -> str:
        rank = f", rank {self.peers.rank} of {self.peers.size}" if self.peers.others else ""
        return f"{type(self).__name__}({self.device}: {self.evaluator.ring.description}{rank})"

    def working(self, name: str) -> AbstractContextManager[Callable[[str], None]]:
        """Around work that all the ranks do. What it yields names the next step, for a profile."""
        return self._watched(name) if self.peers.others or profiling.is_recording() else _UNWATCHED

    @contextmanager
    def _watched(self, name: str) -> Iterator[Callable[[str], None]]:
        peers, ev = self.peers, self.evaluator
        recording = profiling.recording(ev.ring, ev.params, peers.rank, peers.size)
        with peers.in_step(), recording as begin_step:
            begin_step(name)
            yield begin_step

    def scatter(self, x: Value, team: Team) -> Value:
        """This rank's limbs of a value that every rank has whole."""
        ev = self.evaluator
        if self.peers.rank not in team:
            return replace(x, data=None)
        own = teams.share(ev.basis_of(x), team, self.peers.rank)
        return moved(replace(x, data=[half.select(own) for half in x.data]), ev.ring)

    def gather(self, held: Sequence[tuple[Value, Team]]) -> list[Value]:
        """Each value whole, in every rank's host memory."""
        ev, peers = self.evaluator, self.peers
        copies = ev.move([(x, team, (rank,)) for x, team in held for rank in range(peers.size)])
        return [moved(x, self._host) for x in copies[peers.rank :: peers.size]]

    def traffic(self) -> dict[str, dict[str, int]]:
        """Since the last call, for each kind of collective: the most calls and polynomials of any
        rank, and the bytes of them all."""
        link, own = self.evaluator.switcher.link, {}
        if link is not None:
            own = {kind.name: (t.calls, t.polynomials, t.bytes) for kind, t in link.traffic.items()}
            link.traffic = {}
        everyone = self.peers.gather("the count of traffic", own)
        totals = {}
        for kind in sorted({kind for traffic in everyone for kind in traffic}):
            calls, polys, sent = zip(
                *(each[kind] for each in everyone if kind in each), strict=True
            )
            totals[kind] = {"calls": max(calls), "polynomials": max(polys), "bytes": sum(sent)}
        return totals
