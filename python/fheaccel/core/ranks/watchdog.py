"""Turns a wait that would never end into an error that names the rank at fault.

Each rank keeps telling torchrun's store whether it is working, waiting for a transfer, or idle. A
wait may last as long as some rank works, so no time-out has to allow for a long computation.
"""

from __future__ import annotations

import atexit
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol
from weakref import WeakSet

from fheaccel.core.errors import DeviceError, RankError

_WORKING, _WAITING, _IDLE = "working", "waiting", "idle"
_BUSY_SHARE = 0.03  # Of one core. Keeping watch takes far less.
_FAULT = "fault"


class Link(Protocol):
    def progress(self) -> tuple[int, int]:
        """The transfers that have started, and those that have finished."""

    def abort(self) -> None:
        """Ends every wait."""


def name_ranks(ranks: Sequence[int]) -> str:
    *others, last = ranks
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


class Watchdog:
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self.rank, self.timeout = rank, timeout
        self.failure: str | None = None
        self._store, self._size = store, size
        self._tick = min(timeout / 10, 0.5)
        self._links: WeakSet[Link] = WeakSet()
        self._lock = threading.Lock()
        self._state = _WORKING
        self._beats = [""] * size
        self._complaint = ""
        self._failed, self._stopped = threading.Event(), threading.Event()
        store.compare_set(_FAULT, "", "")
        store.set(f"beat/{rank}", _WORKING)

    def start(self) -> None:
        """Once every rank has arrived. A store may stop answering, so one thread only talks."""
        threads = [threading.Thread(target=run, daemon=True) for run in (self._talk, self._judge)]
        for thread in threads:
            thread.start()
        atexit.register(self._stop, threads)

    def absent(self) -> list[int]:
        return [rank for rank in range(self._size) if not self._store.check([f"beat/{rank}"])]

    def watch(self, link: Link) -> None:
        with self._lock:
            self._links.add(link)

    def check(self) -> None:
        if self.failure:
            raise RankError(self.failure)

    def fail(self, cause: str) -> RankError:
        """Stops the group. The first cause that any rank gave is the one that all of them report,
        since the ranks that it stopped look dead too."""
        if not self.failure:
            self._complaint = self._complaint or cause
            if not self._failed.wait(4 * self._tick):
                self._abort(cause)
            time.sleep(2 * self._tick)  # The store may end with this process.
        return RankError(self.failure)

    def _abort(self, failure: str) -> None:
        self.failure = self.failure or failure
        self._failed.set()
        for link in self._current_links():
            link.abort()

    def _current_links(self) -> list[Link]:
        with self._lock:
            return list(self._links)

    def _every_tick(self) -> Callable[[object], bool]:
        return lambda _: not (self._stopped.wait(self._tick) or self.failure)

    def _talk(self) -> None:
        names = [_FAULT, *(f"beat/{rank}" for rank in range(self._size))]
        with suppress(RuntimeError):  # Without the store, all ranks fall silent.
            for count in itertools.takewhile(self._every_tick(), itertools.count()):
                self._store.set(f"beat/{self.rank}", f"{count} {self._state}")
                if self._complaint:
                    self._store.compare_set(_FAULT, "", self._complaint)
                fault, *self._beats = (value.decode() for value in self._store.multi_get(names))
                if fault:
                    self._abort(fault)

    def _judge(self) -> None:
        # Time is counted in ticks, so that suspending the whole job does no harm.
        limit = round(self.timeout / self._tick)
        beats, silence = self._beats, [0] * self._size
        finished, clock, waited, stalled = 0, time.process_time(), 0, 0
        for _ in itertools.takewhile(self._every_tick(), itertools.count()):
            try:
                counts = [link.progress() for link in self._current_links()]
            except DeviceError:
                counts = [(finished + 1, finished)]  # A broken link waits, until a rank is silent.
            before, finished = finished, sum(done for _, done in counts)
            earlier, clock = clock, time.process_time()
            if finished == before and any(done < started for started, done in counts):
                self._state = _WAITING
            else:
                busy = finished != before or clock - earlier > _BUSY_SHARE * self._tick
                self._state = _WORKING if busy else _IDLE

            old, beats = beats, self._beats
            silence = [
                ticks + 1 if a == b else 0 for ticks, a, b in zip(silence, old, beats, strict=True)
            ]
            working = any(
                b.endswith(_WORKING) and not t for b, t in zip(beats, silence, strict=True)
            )
            waited = waited + 1 if self._state == _WAITING else 0
            stalled = stalled + 1 if waited and not working else 0
            if stalled >= limit or (waited >= limit and max(silence) >= limit):
                self.fail(self._blame(beats, [r for r, t in enumerate(silence) if t > limit // 2]))

    def _blame(self, beats: Sequence[str], silent: Sequence[int]) -> str:
        limit = f"{self.timeout:g} s"
        if self.rank in silent:
            return f"the host of rank 0 has not answered for {limit}; check it and the network"
        if silent:
            return (
                f"{name_ranks(silent)} gave no sign of life for {limit}; check the log, the host "
                "and the network there"
            )
        if idle := [rank for rank, beat in enumerate(beats) if not beat.endswith(_WAITING)]:
            return (
                f"{name_ranks(idle)} sat idle for {limit} while the others waited; make the same "
                "calls on every rank, or raise the timeout"
            )
        return f"the ranks have waited {limit} for each other; make the same calls on every rank"

    def _stop(self, threads: Sequence[threading.Thread]) -> None:
        """A thread that is inside PyTorch when the interpreter ends would crash it."""
        self._stopped.set()
        for thread in threads:
            thread.join(4 * self._tick)
