"""Profiles: the kernels and collectives of a real run, or of a program's trace."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from fheaccel import _native as native
from fheaccel.params.parameters import Params
from fheaccel.runtime.profiles import perfetto
from fheaccel.runtime.profiles.tracks import COLLECTIVES, KINDS, Track
from fheaccel.support.errors import InputError
from fheaccel.support.interface import interface
from fheaccel.support.paths import as_path, replacing
from fheaccel.support.text import format_bytes

_WORD_BYTES = 4


@dataclass(frozen=True)
class Kernel:
    """One call of a kernel or a collective, or in `Profile.totals` all those of a kind.

    Attributes:
        kind: "ntt", "inverse_ntt", "convert", "products", "encode" or "sample"; or between ranks
            "broadcast", "ring", "aggregate" or "move".
        rank: That made the call.
        step: The layer or the operation.
        calls: The number of calls.
        limbs: Written, or sent.
        terms: Products of two limbs, or of a limb and a constant.
        key_limbs: Read.
        bytes_read: Or by a collective, sent.
        bytes_written: Or by a collective, received.
        seconds: None in a trace. A collective's run until it is waited for, and so overlap other
            work.
    """

    kind: str
    rank: int | None
    step: str | None
    calls: int
    limbs: int
    terms: int
    key_limbs: int
    bytes_read: int
    bytes_written: int
    seconds: float | None


@interface("export kernels seconds totals")
class Profile:
    """The kernels that a computation called. Made by `profile` or `Program.trace`. It can be saved,
    and projected on another machine."""

    def __init__(self, tracks: Sequence[Track] | None = None, seconds: float | None = None) -> None:
        self._finished, self._seconds = tracks, seconds

    @property
    def seconds(self) -> float | None:
        """Of the whole block, the time between kernels included. None for a trace."""
        return self._seconds if self.tracks is not None else None

    @property
    def kernels(self) -> list[Kernel]:
        """In the order of their calls, one rank or context after another."""
        kernels = []
        for track in self.tracks:
            timed = track.measured_on is not None
            rows = zip(
                track.kernels[["kind", "step", "seconds"]].tolist(),
                _work(track).tolist(),
                strict=True,
            )
            for (kind, step, seconds), (limbs, terms, keys, read, written) in rows:
                name = track.steps[step] if step >= 0 else "constants"
                work = limbs, terms, keys, read, written
                kernels.append(
                    Kernel(KINDS[kind], track.rank, name, 1, *work, seconds if timed else None)
                )
        return kernels

    @property
    def totals(self) -> dict[str, Kernel]:
        """For each kind of kernel and collective that occurs."""
        totals = {}
        for kind in KINDS:
            chosen = [(track, track.of_kind(kind)) for track in self.tracks]
            if calls := sum(int(mask.sum()) for _, mask in chosen):
                work = np.sum([_work(track)[mask].sum(axis=0) for track, mask in chosen], axis=0)
                limbs, terms, keys, read, written = work.tolist()
                times = [
                    float(t.kernels["seconds"][mask].sum()) for t, mask in chosen if t.measured_on
                ]
                seconds = sum(times) if times else None
                totals[kind] = Kernel(
                    kind, None, None, calls, limbs, terms, keys, read, written, seconds
                )
        return totals

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes the JSON that Perfetto and Chrome's tracing read.

        Args:
            path: Of the file.

        Raises:
            FheError: If it cannot be written.
        """
        with replacing(as_path(path)) as file:
            perfetto.write(file, self.tracks, map(vars, self.kernels))

    def __repr__(self) -> str:
        if self._finished is None:
            return "Profile(still recording)"
        places = dict.fromkeys(track.measured_on or "a trace" for track in self.tracks)
        rows: list[tuple[str, ...]] = [
            ("", "calls", "limbs", "key limbs", "read or sent", "written", "seconds")
        ]
        for kind, each in self.totals.items():
            counts = (f"{count:,}" for count in (each.calls, each.limbs, each.key_limbs))
            sizes = map(format_bytes, (each.bytes_read, each.bytes_written))
            rows.append(
                (kind, *counts, *sizes, "" if each.seconds is None else f"{each.seconds:.4f}")
            )
        lines = (f"{kind:<12}" + "".join(f"{cell:>14}" for cell in cells) for kind, *cells in rows)
        title = f"Profile of {' and '.join(places) or 'nothing'}"
        return "\n".join(
            [title + (f"; {self.seconds:.4f} s in all" if self.seconds else ""), *lines]
        )

    @property
    def tracks(self) -> Sequence[Track]:
        if self._finished is None:
            raise InputError("the profile is still recording; read it after its with block")
        return self._finished


def _work(track: Track) -> np.ndarray:
    """The fields of Kernel from limbs to bytes_written, for each kernel."""
    kernels = track.kernels
    sent = kernels["limbs"].astype(np.int64) << kernels["log_size"]
    read = np.where(track.of_kind(*COLLECTIVES), sent, kernels["words_read"])
    counts = [kernels[name] for name in ("limbs", "terms", "key_limbs")]
    return np.stack([*counts, _WORD_BYTES * read, _WORD_BYTES * track.words_written], axis=1)


@dataclass
class _Recording:
    ring: native.Ring
    rank: int
    ranks: int
    record: native.Record
    parameters: str
    steps: list[str] = field(default_factory=list)

    def begin_step(self, name: str) -> None:
        self.record.begin_step(len(self.steps))
        self.steps.append(name)

    def track(self) -> Track:
        ring = self.ring
        bits, place = float(np.log2(ring.primes).mean()), f"{ring.device} ({ring.description})"
        kernels = self.record.kernels()
        facts = self.rank, self.ranks, ring.log_n, bits, place, self.parameters
        return Track(kernels, self.steps, *facts)


_recordings: ContextVar[dict[native.Ring, _Recording] | None] = ContextVar("profile", default=None)


@contextmanager
def profile() -> Iterator[Profile]:
    """Records what this thread computes in any Context or Server, with the time of each kernel.

    In a group, each rank records its own share. Keys, encryption and decryption are left out.

    Returns:
        A context manager, whose `Profile` can be read once its block has ended.
    """
    if _recordings.get() is not None:
        raise InputError("a profile is already recording; end its with block first")
    made, recordings = Profile(), dict[native.Ring, _Recording]()
    outer, start = _recordings.set(recordings), time.perf_counter()
    try:
        yield made
    finally:
        _recordings.reset(outer)
        made._finished = [each.track() for each in recordings.values()]
        made._seconds = time.perf_counter() - start
        recordings.clear()  # They would keep their rings' memory.


def is_recording() -> bool:
    return _recordings.get() is not None


@contextmanager
def recording(
    ring: native.Ring, params: Params, rank: int, ranks: int
) -> Iterator[Callable[[str], None]]:
    """Around an engine's work. What it yields begins a step."""
    if (recordings := _recordings.get()) is None:
        yield lambda _: None
        return
    if ring not in recordings:
        recordings[ring] = _Recording(ring, rank, ranks, native.Record(ring), repr(params))
    recordings[ring].record.resume()
    try:
        yield recordings[ring].begin_step
    finally:
        recordings[ring].record.pause()
