"""Shares a server's spare memory between its keys, its graphs and its encoded weights."""

from __future__ import annotations

from collections.abc import Mapping

from fheaccel.devices import backends
from fheaccel.passes.needs import Needs
from fheaccel.runtime.replays import Bytes
from fheaccel.schemes.evaluation import residency, streaming
from fheaccel.schemes.evaluation.encrypted import EncryptedEvaluator
from fheaccel.schemes.evaluation.evaluator import Schedule
from fheaccel.schemes.evaluation.plaintexts import Plaintexts
from fheaccel.schemes.evaluation.residency import Residence

_HEADROOM = 0.05  # Of the memory, which is left free where seeded keys can make the room.
_TABLE_BYTES = 600  # For each unit of a program's cost.
_WINDOW_BYTES = 128 << 20  # Where streamed slots arrive.


def allot(ev: EncryptedEvaluator, needs: Needs, member: int, room: int, spare: int) -> Bytes | None:
    """`spare` is what the program leaves of the `room` with whole keys and no encoded weights.
    Returns the graphs' budget, if there are to be any."""
    ledger, switcher, headroom = needs.ledger, ev.switcher, round(_HEADROOM * room)
    recurring, sizes = ledger.plaintext_bytes(member, True), ledger.encoded(member, False)
    reserve = round(_TABLE_BYTES * needs.elapsed[-1]) + min(sizes.total(), _WINDOW_BYTES)

    def keys_without(free: int) -> dict[str, Residence]:
        return residency.choose(ledger, member, ev.params.log_n, -free, switcher.can_leave)

    free = spare - headroom - reserve
    switcher.residency = keys_without(free)
    # A CPU would gain nothing from graphs, and a graph does not stream keys.
    if ev.ring.device == "cpu" or Residence.AWAY in switcher.residency.values():
        switcher.residency = keys_without(spare - headroom)
        ev.plaintexts = Plaintexts(ev.ring, recurring)
        return None
    # Encoding the weights anew each time is a few percent of a CPU's time, but much of a GPU's.
    kept = _weights_within(free, sizes)
    free -= sum(sizes[schedule] for schedule in kept)
    ev.plaintexts = Plaintexts(ev.ring, recurring + sizes.total(), kept, len(kept) < len(sizes))
    pinned = backends.host_memory(streaming.PINNED_SHARE / ev.policy.ranks)
    return Bytes(reserve + headroom // 2 + max(free, 0), pinned)


def _weights_within(room: int, sizes: Mapping[Schedule, int]) -> set[Schedule]:
    kept = set()
    for schedule, size in sizes.items():
        if size <= room:
            kept.add(schedule)
            room -= size
    return kept
