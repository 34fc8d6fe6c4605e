"""Requests between their arrival and the collection of their results."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from http import HTTPStatus

from fheaccel.api.batch import EncryptedBatch
from fheaccel.serve import protocol
from fheaccel.support.errors import ServiceError

_FORSAKEN_SECONDS = 300  # Without a word from its client.


@dataclass(eq=False)
class Job:
    client: str
    name: str
    inputs: EncryptedBatch | None = None  # From when they have all arrived until it runs.
    status: protocol.Status | None = None  # From when it runs.
    outcome: Future[bytes | ServiceError] = field(default_factory=Future)
    asked_at: float | None = None  # None while its inputs arrive, however slowly.


class Jobs:
    """At most `limit` have no result yet, and as many again wait for theirs to be collected. One
    client has at most a quarter of the places."""

    def __init__(self, limit: int) -> None:
        self._limit, self._share = limit, max(1, limit // 4)
        self._jobs: dict[tuple[str, str], Job] = {}
        self._changed = threading.Condition()

    def __len__(self) -> int:
        with self._changed:
            return sum(not job.outcome.done() for job in self._jobs.values())

    def __contains__(self, job: Job) -> bool:
        """Whether its client still wants it."""
        with self._changed:
            self._sweep()
            return self._jobs.get((job.client, job.name)) is job

    def admit(self, client: str, name: str) -> Job:
        """Before its inputs are read, so that the limit bounds their memory too."""
        with self._changed:
            self._sweep()
            if (client, name) in self._jobs:
                message = "this client has a request of that name; ask for its result"
                raise ServiceError(message, HTTPStatus.CONFLICT)
            if len(self) >= self._limit or len(self._jobs) >= 2 * self._limit:
                message = f"the server's queue of {self._limit} is full; try again later"
                raise ServiceError(message, HTTPStatus.SERVICE_UNAVAILABLE)
            if Counter(owner for owner, _ in self._jobs)[client] >= self._share:
                message = f"this client has its {self._share} places in the queue; wait for one"
                raise ServiceError(message, HTTPStatus.TOO_MANY_REQUESTS)
            return self._jobs.setdefault((client, name), Job(client, name))

    def submit(self, job: Job, inputs: EncryptedBatch) -> None:
        with self._changed:
            job.inputs, job.asked_at = inputs, time.monotonic()
            self._changed.notify()

    def take(self, timeout: float) -> tuple[Job, EncryptedBatch] | None:
        """The oldest that is ready."""
        with self._changed:
            self._sweep()
            waiting = self._changed.wait_for(self._waiting, timeout)
            for job in waiting[:1]:
                inputs, job.inputs, job.status = job.inputs, None, protocol.Status(0, "keys")
                assert inputs is not None
                return job, inputs
            return None

    def find(self, client: str, name: str) -> Job:
        with self._changed:
            if (job := self._jobs.get((client, name))) is None:
                message = "this client has no request of that name; send it again"
                raise ServiceError(message, HTTPStatus.NOT_FOUND)
            job.asked_at = job.asked_at and time.monotonic()
            return job

    def status(self, job: Job) -> protocol.Status:
        with self._changed:
            waiting = self._waiting()
            place = waiting.index(job) if job in waiting else len(waiting)
            return job.status or protocol.Status(0, f"number {place + 1} in the queue")

    def drop(self, client: str, name: str) -> None:
        with self._changed:
            self._jobs.pop((client, name), None)

    def _waiting(self) -> list[Job]:
        return [job for job in self._jobs.values() if job.inputs is not None]

    def _sweep(self) -> None:
        oldest = time.monotonic() - _FORSAKEN_SECONDS
        self._jobs = {
            key: job for key, job in self._jobs.items() if (job.asked_at or math.inf) > oldest
        }
