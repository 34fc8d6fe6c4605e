"""Takes requests from the queue and evaluates them, one at a time, on all the ranks."""

from __future__ import annotations

import logging
from functools import partial
from http import HTTPStatus
from typing import NoReturn

from fheaccel.api import files
from fheaccel.api.batch import EncryptedBatch
from fheaccel.api.group import Group
from fheaccel.api.server import Server
from fheaccel.api.sessions import Sessions
from fheaccel.serve import protocol
from fheaccel.serve.jobs import Job, Jobs
from fheaccel.serve.metrics import Metrics
from fheaccel.serve.store import KeyStore
from fheaccel.support.errors import DeviceError, FheError, FileError, RankError, ServiceError

_CALL = "serve"
_TICK_SECONDS = 0.25  # Idle ranks hear from rank 0 this often, or their watchdogs would stop them.


class _Withdrawn(Exception):
    pass


def lead(server: Server, group: Group, store: KeyStore, jobs: Jobs, metrics: Metrics) -> NoReturn:
    """On rank 0."""
    sessions = Sessions(server, group)

    def evaluate(job: Job, inputs: EncryptedBatch) -> bytes | ServiceError:
        def report(fraction: float, step: str) -> None:
            job.status = protocol.Status(min(fraction, 1), step)
            if group.size == 1 and job not in jobs:  # Ranks cannot stop in the middle.
                raise _Withdrawn

        try:
            sessions.enter(job.client, partial(store.load, job.client))
            with metrics.seconds.time():
                return files.dumps(server(inputs, progress=report))
        except _Withdrawn:
            return ServiceError("the request was withdrawn; send it again", HTTPStatus.NOT_FOUND)
        except RankError:
            raise
        except FileError as error:
            logging.getLogger("fheaccel").error("Cannot read a client's keys: %s", error)
            return store.after_failure(job.client)
        except ServiceError as error:
            return error
        except DeviceError as error:
            logging.getLogger("fheaccel").error("A request failed: %s", error)
            return ServiceError(str(error), HTTPStatus.INTERNAL_SERVER_ERROR)
        except FheError as error:
            return ServiceError(str(error), HTTPStatus.UNPROCESSABLE_ENTITY)

    while True:
        taken = jobs.take(_TICK_SECONDS)
        deleted = [name for name in sessions.names if not store.has(name)]
        group.peers.gather(_CALL, [taken and taken[0].client, deleted])
        sessions.forget(deleted)
        if taken:
            taken[0].outcome.set_result(evaluate(*taken))
        metrics.sessions.set(len(sessions.names))


def follow(server: Server, group: Group) -> NoReturn:
    """On the other ranks."""
    sessions = Sessions(server, group)
    while True:
        client, deleted = group.peers.gather(_CALL, None)[0]
        sessions.forget(deleted)
        try:
            if client:
                sessions.enter(client, None)
                server(None)
        except RankError:
            raise
        except FheError:  # Rank 0 has it too, and tells the client.
            pass
