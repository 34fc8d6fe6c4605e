"""The service's requests. They run beside the evaluation, and only queue work for it."""

from __future__ import annotations

import asyncio
import errno
import hashlib
import hmac
import re
from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus

import msgspec
import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from fheaccel.api import files
from fheaccel.api.batch import EncryptedBatch
from fheaccel.api.program import Program
from fheaccel.api.server import check_forms
from fheaccel.formats import container
from fheaccel.serve import protocol
from fheaccel.serve.jobs import Jobs
from fheaccel.serve.metrics import Metrics
from fheaccel.serve.store import KeyStore
from fheaccel.support.errors import FheError, InputError, ServiceError

_POLL_SECONDS = 1.0
_LEAST_BYTES = 16 << 10  # That a body must bring within each time-out.
_OFFER_BYTES = 1024
_NAME = re.compile("[0-9a-f]{32,64}")


class Endpoints:
    """`stall` is how many seconds a body may pause for."""

    def __init__(
        self,
        program: Program,
        store: KeyStore,
        jobs: Jobs,
        metrics: Metrics,
        tokens: Sequence[str],
        stall: float,
    ) -> None:
        self._program, self._store, self._jobs, self._metrics = program, store, jobs, metrics
        self._tokens, self._stall = [token.encode() for token in tokens], stall
        self._spec = memoryview(files.dumps(program.spec))

    def app(self) -> Starlette:
        routes = [
            Route("/health", self.health),
            Route("/metrics", self.metrics),
            Route("/spec", self.spec),
            Route("/keys", self.has_keys),
            Route("/keys", self.offer_keys, methods=["POST"]),
            Route("/keys", self.upload_keys, methods=["PATCH"]),
            Route("/keys", self.delete_keys, methods=["DELETE"]),
            Route("/requests/{name}", self.result),
            Route("/requests/{name}", self.submit, methods=["PUT"]),
            Route("/requests/{name}", self.withdraw, methods=["DELETE"]),
        ]
        faults = FheError, HTTPException, ClientDisconnect, OSError
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(faults, self._refusal))

    async def health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    def metrics(self, request: Request) -> Response:
        self._authorise(request)
        text = prometheus.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    async def spec(self, request: Request) -> Response:
        self._authorise(request)
        size, step = len(self._spec), 1 << 20  # It may hold a large embedding table.
        pieces = (self._spec[first : first + step] for first in range(0, size, step))
        return StreamingResponse(pieces, 200, {"Content-Length": str(size)}, protocol.BYTES)

    async def has_keys(self, request: Request) -> Response:
        return _json(protocol.Upload(self._store.has(self._client(request))))

    async def offer_keys(self, request: Request) -> Response:
        client = self._client(request)
        try:
            offer = msgspec.json.decode(
                await self._read(request, _OFFER_BYTES), type=protocol.Offer
            )
        except (msgspec.DecodeError, UnicodeError) as error:
            raise _bad_request(f"the offer of keys is malformed ({error})") from None
        return _json(await run_in_threadpool(self._store.reserve, client, offer))

    async def upload_keys(self, request: Request) -> Response:
        client, offset = self._client(request), request.headers.get(protocol.OFFSET, "")
        if not re.fullmatch("[0-9]{1,18}", offset):
            raise _bad_request(f"the header {protocol.OFFSET} is not a count of bytes")
        with self._store.appending(client, int(offset)) as (part, file, lacking):
            async for piece in self._pieces(request, lacking):
                lacking -= await run_in_threadpool(file.write, piece)
            if not lacking:
                await run_in_threadpool(self._store.finish, client, part, file)
            return _json(protocol.Upload(self._store.has(client), file.tell()))

    def delete_keys(self, request: Request) -> Response:
        self._store.delete(self._client(request))
        return Response(status_code=HTTPStatus.NO_CONTENT)

    async def submit(self, request: Request) -> Response:
        client, name, spec = self._client(request), _name(request), self._program.spec
        self._store.require(client)
        job = self._jobs.admit(client, name)
        try:
            largest = max(spec.run_bytes, (spec.step or spec).run_bytes)
            most = protocol.most_runs(spec) * largest + protocol.HEADER_BYTES
            inputs = await run_in_threadpool(self._inputs, await self._read(request, most))
        except BaseException:
            self._jobs.drop(client, name)
            raise
        self._jobs.submit(job, inputs)
        return _json(self._jobs.status(job), HTTPStatus.ACCEPTED)

    async def result(self, request: Request) -> Response:
        job = self._jobs.find(self._client(request), _name(request))
        await asyncio.wait([asyncio.wrap_future(job.outcome)], timeout=_POLL_SECONDS)
        if not job.outcome.done():
            return _json(self._jobs.status(job), HTTPStatus.ACCEPTED)
        if isinstance(outcome := job.outcome.result(), ServiceError):
            raise outcome
        return Response(outcome, media_type=protocol.BYTES)

    async def withdraw(self, request: Request) -> Response:
        self._jobs.drop(self._client(request), _name(request))
        return Response(status_code=HTTPStatus.NO_CONTENT)

    def _authorise(self, request: Request) -> None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.encode(), token) for token in self._tokens]
        if self._tokens and not (scheme.lower() == "bearer" and any(matches)):
            raise ServiceError(
                "the token is missing or wrong; get one from the server's operator",
                HTTPStatus.UNAUTHORIZED,
            )
        # A web page can point its own name at loopback, and a proxy can expose it.
        host = re.sub(r":\d+\Z", "", request.headers.get("Host", "")).strip("[]")
        is_forwarded = "X-Forwarded-For" in request.headers or "Forwarded" in request.headers
        if not self._tokens and (is_forwarded or not protocol.is_loopback(host)):
            raise ServiceError(
                "without a token the server answers only its own machine, as localhost; start it "
                "with --token-file",
                HTTPStatus.FORBIDDEN,
            )

    def _client(self, request: Request) -> str:
        """Its name on disk, from which its credential cannot be had."""
        self._authorise(request)
        if not _NAME.fullmatch(credential := request.headers.get(protocol.CLIENT, "")):
            raise _bad_request(f"the header {protocol.CLIENT} is not 32 to 64 hexadecimal digits")
        served = self._program.program_id
        if request.headers.get(protocol.PROGRAM, served) != served:
            raise ServiceError(
                "the client is for another program than the server runs; make it from the spec "
                "that the server gives",
                HTTPStatus.PRECONDITION_FAILED,
            )
        return hashlib.sha256(credential.encode()).hexdigest()

    def _inputs(self, body: bytearray) -> EncryptedBatch:
        file, spec = container.Reader(body), self._program.spec
        if file.kind != EncryptedBatch.__name__:
            raise InputError("the body does not hold encrypted inputs; send client.encrypt(...)")
        runs = protocol.most_runs(spec)
        ciphertexts = max(sum(map(len, each.input_levels)) for each in (spec, spec.step or spec))
        if len(file) > 2 * runs * ciphertexts:  # Each grows as it is read.
            raise ServiceError(
                f"a request takes at most {runs} runs of the program; send the batch in parts",
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            )
        inputs: EncryptedBatch = files.read(file)
        check_forms(inputs, self._program)
        return inputs

    async def _read(self, request: Request, most: int) -> bytearray:
        body = bytearray()
        async for piece in self._pieces(request, most):
            body += piece
        return body

    async def _pieces(self, request: Request, most: int) -> AsyncIterator[bytes]:
        too_large = ServiceError(
            f"the body is longer than the {most:,} bytes that it may have; check what was sent",
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )
        if int(request.headers.get("Content-Length", 0)) > most:
            raise too_large
        clock, stream, count, mark = asyncio.get_running_loop().time, request.stream(), 0, 0
        deadline = clock() + self._stall
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    piece = await anext(stream, None)
            except TimeoutError:
                message = f"the body stalled for {self._stall:g} s; check the network, and go on"
                raise ServiceError(message, HTTPStatus.REQUEST_TIMEOUT) from None
            if piece is None:
                return
            if (count := count + len(piece)) > most:
                raise too_large
            yield piece
            if count - mark >= _LEAST_BYTES:
                mark, deadline = count, clock() + self._stall

    async def _refusal(self, request: Request, error: Exception) -> Response:
        status, message = _explained(error)
        self._metrics.refusals.labels(int(status)).inc()
        response = _json(protocol.Refusal(message), status)
        response.headers.update(_ADVICE.get(status, {}))
        return response


_ADVICE: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.REQUEST_TIMEOUT: {"Connection": "close"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "5"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "5"},
}


def _explained(error: Exception) -> tuple[int, str]:
    match error:
        case ServiceError(status=int(status)):
            return status, str(error)
        case HTTPException():
            return error.status_code, f"{error.detail.lower()}; check the URL"
        case ClientDisconnect():
            return HTTPStatus.BAD_REQUEST, "the body was cut short; send the rest"
        case OSError():
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            status = (
                HTTPStatus.INSUFFICIENT_STORAGE if is_full else HTTPStatus.INTERNAL_SERVER_ERROR
            )
            return status, f"the server cannot store keys: {error.strerror}; tell its operator"
    return HTTPStatus.UNPROCESSABLE_ENTITY, str(error)


def _name(request: Request) -> str:
    if not _NAME.fullmatch(name := request.path_params["name"]):
        raise _bad_request("the request's name is not 32 to 64 hexadecimal digits")
    return str(name)


def _bad_request(cause: str) -> ServiceError:
    return ServiceError(f"{cause}; use fheaccel.connect", HTTPStatus.BAD_REQUEST)


def _json(contents: object, status: int = HTTPStatus.OK) -> Response:
    return Response(msgspec.json.encode(contents), status, media_type="application/json")
