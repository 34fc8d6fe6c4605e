"""A client's HTTP. Nothing that a server sends is trusted, its length included."""

from __future__ import annotations

import ssl
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import httpx
import msgspec

from fheaccel.api import files
from fheaccel.formats import container
from fheaccel.serve import protocol
from fheaccel.support.errors import InputError, ServiceError

_T = TypeVar("_T")
_SHORT_BYTES = 1 << 16
# The last piece of an upload is answered once the server has checked all the keys.
_TIMEOUT = httpx.Timeout(120, connect=10)
_FROM_A_PROXY = HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT


class Answer(NamedTuple):
    status: int
    body: bytearray

    def parsed(self, kind: type[_T]) -> _T:
        try:
            return msgspec.json.decode(self.body, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise self._foreign() from None

    def loaded(self, kind: type[_T]) -> _T:
        """Another kind is not read: a server could send a secret that it knows."""
        if self.body[8:9] != b"{" or (file := container.Reader(self.body)).kind != kind.__name__:
            raise self._foreign()
        loaded: _T = files.read(file)
        return loaded

    def _foreign(self) -> ServiceError:
        message = f"the answer (status {self.status}) is not from `fheaccel serve`; check the URL"
        return ServiceError(message, None if self.status in _FROM_A_PROXY else self.status)


class Link:
    def __init__(self, url: str, token: str | None, authority: Path | None) -> None:
        self.url = _checked(url)
        is_local = protocol.is_loopback(self.url.host)
        if self.url.scheme == "http" and not is_local:
            raise InputError(
                f"anyone on the way to {self.url.host} could read the token and change the "
                "results; use https://, or an SSH tunnel to localhost"
            )
        headers = {"Accept-Encoding": "identity"}
        if token is not None:
            headers["Authorization"] = f"Bearer {protocol.check_token(token, 'the token')}"
        try:
            trusted = ssl.create_default_context(cafile=authority)
        except OSError as error:
            raise InputError(f"cannot use {authority} ({error}); give a PEM certificate") from None
        self._http = httpx.Client(
            base_url=self.url,
            headers=headers,
            verify=trusted,
            timeout=_TIMEOUT,
            trust_env=not is_local,  # A proxy is no way to this machine.
        )

    def ask(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | Iterable[bytes] | None = None,
        most: int = 0,
    ) -> Answer:
        """Raises a refusal. `most` is the length of any file that is expected."""
        received = bytearray()
        try:
            with self._http.stream(method, path, headers=headers, content=body) as response:
                status = response.status_code
                for piece in response.iter_raw():
                    received += piece
                    if len(received) > most + _SHORT_BYTES:
                        raise ServiceError("the server's answer is too long; check the URL", status)
        except httpx.TransportError as error:
            cause = str(error) or type(error).__name__
            message = f"cannot reach {self.url} ({cause}); check the URL, and that the server runs"
            raise ServiceError(message) from None
        answer = Answer(status, received)
        if not response.is_success:
            raise ServiceError(answer.parsed(protocol.Refusal).error[:1000], status)
        return answer

    def close(self) -> None:
        self._http.close()


def _checked(url: Any) -> httpx.URL:
    try:
        parsed = httpx.URL(url if "://" in str(url) else f"http://{url}")
    except (httpx.InvalidURL, TypeError):
        parsed = httpx.URL()
    is_bare = not (parsed.query or parsed.userinfo) and (parsed.port or 0) < 1 << 16
    if not (parsed.scheme in ("http", "https") and parsed.host and is_bare):
        raise InputError("the URL is malformed; give one such as http://localhost:8000")
    return parsed
