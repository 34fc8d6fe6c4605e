"""A served program, as its client calls it."""

from __future__ import annotations

import hashlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Self, TypeVar

import msgspec

from fheaccel.api import files
from fheaccel.api.batch import EncryptedBatch
from fheaccel.api.client import Client
from fheaccel.api.keyset import EvaluationKeys, require_same_secret
from fheaccel.api.spec import Spec
from fheaccel.api.values import Progress, check_progress, no_progress, require_type
from fheaccel.serve import protocol
from fheaccel.serve.link import Link
from fheaccel.support.errors import MismatchError, ServiceError
from fheaccel.support.interface import interface
from fheaccel.support.paths import as_path
from fheaccel.support.shortage import survives_shortage

_T = TypeVar("_T")
PATIENCE_SECONDS = 120  # For a server that has gone, and may be restarting.
_SPEC_BYTES = 4 << 30
_PIECE_BYTES = 1 << 20
# What a restart or a broken connection leaves behind, which starting over mends.
_PASSING = None, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND


@survives_shortage
def connect(
    url: str,
    client: Client | None = None,
    *,
    token: str | None = None,
    keys: EvaluationKeys | None = None,
    authority: str | os.PathLike[str] | None = None,
    insecure: bool = False,
    progress: Progress | None = None,
) -> Remote:
    """Connects to `fheaccel serve`, and uploads the client's keys unless the server has them.

    Args:
        url: The server's. Any other machine's must begin with `https://`.
        client: One of the served program. By default a new one is made from the server's spec.
        token: If the server was started with `--token-file`.
        keys: The client's evaluation keys, if it has made them. An upload that an earlier process
            began goes on only with the same keys.
        authority: A PEM certificate to trust in place of the system's, such as the server's own.
        insecure: Whether a new client accepts a spec below 128-bit security, for tests.
        progress: Called with the fraction done and a name, as keys are made and then uploaded.

    Returns:
        A `Remote`, to be called like a `Server`.

    Raises:
        FheError: If the server cannot be reached or refuses, or its spec is insecure.
    """
    check_progress(progress)
    link = Link(url, token, None if authority is None else as_path(authority))
    try:
        client = Client(fetch_spec(link), insecure=insecure) if client is None else client
        return Remote(link, client, keys, progress or no_progress)
    except BaseException:
        link.close()
        raise


def fetch_spec(link: Link) -> Spec:
    return link.ask("GET", "spec", most=_SPEC_BYTES).loaded(Spec)


@interface("client close delete_keys")
@survives_shortage
class Remote:
    """A served program. Made by `connect`, and usable in a `with` block. It only carries
    ciphertexts, so the server never hears how a decryption went.

    Attributes:
        client: The `Client` whose keys the server has.
    """

    def __init__(
        self, link: Link, client: Client, keys: EvaluationKeys | None, progress: Progress
    ) -> None:
        require_type(client, Client, "client")
        if keys is not None:
            require_type(keys, EvaluationKeys, "keys")
            require_same_secret(keys, client.key, "the keys and the client")
            keys.require(client.spec.keys)
        self.client, self._link = client, link
        self._headers = {
            protocol.CLIENT: _credential(client, link.url.host),
            protocol.PROGRAM: client.spec.program_id,
        }
        if not link.ask("GET", "keys", self._headers).parsed(protocol.Upload).is_complete:
            self._upload(keys, progress)

    def __repr__(self) -> str:
        return f"Remote({self._link.url})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __call__(
        self, inputs: EncryptedBatch, *, progress: Progress | None = None
    ) -> EncryptedBatch:
        """Runs the program on the server. If that restarts meanwhile, the inputs are sent again.

        Args:
            inputs: From `client.encrypt`.
            progress: Called with the fraction done and the layer's name.

        Returns:
            The results, for `client.decrypt`.

        Raises:
            FheError: If the server refuses, as when its queue is full, or stays away for two
                minutes. The error's `status` is HTTP's.
        """
        check_progress(progress)
        require_type(inputs, EncryptedBatch, "a server's input (client.encrypt)")
        spec, report = self.client.spec.of(inputs.program_id), progress or no_progress
        if inputs.program_id != spec.program_id or inputs.is_result:
            raise MismatchError("these are not inputs of the served program; use client.encrypt")
        require_same_secret(inputs, self.client.key, "the inputs and the connection's client")
        results, total = list(inputs.samples[:0]), len(inputs.samples)
        for part in inputs.split(protocol.most_runs(spec), spec.width * spec.copies):
            done, share = len(results) / total, len(part.samples) / total
            answer = self._evaluate(part, partial(_within, report, done, share))
            results += answer.samples
        report(1.0, "done")
        return replace(answer, samples=tuple(results), count=inputs.count)

    def delete_keys(self) -> None:
        """Removes the client's keys from the server. A later call would upload new ones.

        Raises:
            FheError: If the server cannot be reached.
        """
        self._link.ask("DELETE", "keys", self._headers)

    def close(self) -> None:
        """Closes the connection. The keys stay on the server."""
        self._link.close()

    def _upload(self, keys: EvaluationKeys | None, progress: Progress) -> None:
        made = keys or self.client.evaluation_keys(remote=True, progress=progress)
        reached = 0

        def attempt(heard: Callable[[], None]) -> None:
            nonlocal reached
            size, pieces = files.pieces(made, "send")
            offer = msgspec.json.encode(protocol.Offer(made.fingerprint, size))
            upload = self._link.ask("POST", "keys", self._headers, offer).parsed(protocol.Upload)
            if upload.offset > reached:
                reached = upload.offset
                heard()

            def rest() -> Iterator[bytes]:
                end = 0
                for piece in pieces:
                    start, end = end, end + len(piece)
                    for first in range(max(upload.offset - start, 0), len(piece), _PIECE_BYTES):
                        progress((start + first) / size, "upload")
                        yield bytes(piece[first : first + _PIECE_BYTES])

            if not upload.is_complete:
                lengths = {protocol.OFFSET: upload.offset, "Content-Length": size - upload.offset}
                headers = self._headers | {name: str(count) for name, count in lengths.items()}
                self._link.ask("PATCH", "keys", headers, rest())

        _patiently(attempt)

    def _evaluate(self, inputs: EncryptedBatch, progress: Progress) -> EncryptedBatch:
        path, body = f"requests/{secrets.token_hex(16)}", files.dumps(inputs)
        ask = partial(self._link.ask, path=path, headers=self._headers)
        most = len(inputs.samples) * protocol.result_bytes(self.client.spec) + protocol.HEADER_BYTES

        def attempt(heard: Callable[[], None]) -> EncryptedBatch:
            try:
                ask("PUT", body=body)
            except ServiceError as error:
                if error.status != HTTPStatus.CONFLICT:  # An earlier attempt got through.
                    raise
            while (answer := ask("GET", most=most)).status == HTTPStatus.ACCEPTED:
                heard()
                status = answer.parsed(protocol.Status)
                progress(status.fraction, status.step)
            return answer.loaded(EncryptedBatch)

        def collect() -> EncryptedBatch:
            try:
                return _patiently(attempt)
            finally:
                with suppress(ServiceError):
                    ask("DELETE")

        try:
            return collect()
        except ServiceError as error:
            if error.status != HTTPStatus.PRECONDITION_REQUIRED:
                raise
        self._upload(None, no_progress)
        return collect()


def _patiently(attempt: Callable[[Callable[[], None]], _T]) -> _T:
    """Tries again while the server is away. An attempt says when it has heard from the server."""
    failures: list[float] = []
    while True:
        try:
            return attempt(failures.clear)
        except ServiceError as error:
            failures.append(time.monotonic())
            if error.status not in _PASSING or failures[-1] - failures[0] > PATIENCE_SECONDS:
                raise
        time.sleep(min(0.05 * 2 ** min(len(failures), 6), 2))


def _within(progress: Progress, done: float, share: float, fraction: float, name: str) -> None:
    progress(done + share * fraction, name)


def _credential(client: Client, host: str) -> str:
    """It takes the secret to know it, and one host cannot use it at another."""
    context = f"fheaccel client of {client.spec.program_id} at {host}\0"
    hashed = hashlib.sha3_256(context.encode())
    hashed.update(client.key.secret.coefficients.data)
    return hashed.hexdigest()
