"""The socket, the rules for where it may listen, and uvicorn in a thread of its own."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from starlette.applications import Starlette

from fheaccel.serve import protocol
from fheaccel.support.errors import InputError

_MOST_CONNECTIONS = 512


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    certificate: Path | None = None
    private_key: Path | None = None
    is_behind_proxy: bool = False


class Listener:
    """It takes its port at once, so that a fault shows before the weights are loaded."""

    def __init__(self, address: Address, has_token: bool) -> None:
        _require_safe(address, has_token)
        self._config = uvicorn.Config(
            Starlette(),
            ssl_certfile=address.certificate,
            ssl_keyfile=address.private_key,
            log_level="error",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            limit_concurrency=_MOST_CONNECTIONS,
            timeout_graceful_shutdown=2,
        )
        try:
            self._config.load()
        except OSError as error:
            raise InputError(
                f"cannot use the certificate {address.certificate} and its key ({error}); give "
                "PEM files to --tls-cert and --tls-key"
            ) from None
        host, is_v6 = address.host, ":" in address.host
        try:
            family = socket.AF_INET6 if is_v6 else socket.AF_INET
            self._socket = socket.create_server((host, address.port), family=family)
        except (OSError, TypeError) as error:
            raise InputError(
                f"cannot listen on {host}, port {address.port} ({error}); choose another --host "
                "or --port"
            ) from None
        # Connections inherit this. Without it, a reply's body waits 40 ms behind its headers.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        scheme, port = "https" if address.certificate else "http", self._socket.getsockname()[1]
        self.url = f"{scheme}://{f'[{host}]' if is_v6 else host}:{port}"

    @contextmanager
    def serving(self, app: Starlette) -> Iterator[None]:
        self._config.app = app
        self._config.loaded = False
        server = uvicorn.Server(self._config)
        thread = threading.Thread(target=server.run, args=([self._socket],), daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


def _require_safe(address: Address, has_token: bool) -> None:
    if address.private_key and not address.certificate:
        raise InputError("--tls-key is the key of a certificate; give --tls-cert too")
    is_local = protocol.is_loopback(address.host)
    if not has_token and (address.is_behind_proxy or not is_local):
        raise InputError(
            "other machines could reach this server; give --token-file, and TLS with --tls-cert "
            "and --tls-key, or --behind-proxy"
        )
    if not (is_local or address.certificate or address.is_behind_proxy):
        raise InputError(
            f"tokens would cross the network to {address.host} in the clear; give --tls-cert and "
            "--tls-key, or --behind-proxy if a proxy in front does the TLS"
        )
