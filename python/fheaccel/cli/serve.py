"""`fheaccel serve`: a program behind HTTP, for many clients."""

import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from fheaccel import Program, Server, distributed
from fheaccel.accel import quantities
from fheaccel.api import origins, sessions
from fheaccel.api.group import DEFAULT_TIMEOUT
from fheaccel.cli import common
from fheaccel.cli.job import Job
from fheaccel.cli.output import show
from fheaccel.cli.stored import load_as, named
from fheaccel.devices.backends import DEFAULT_KERNELS
from fheaccel.devices.dataflows import AUTO
from fheaccel.serve import protocol
from fheaccel.support.errors import InputError
from fheaccel.support.extras import require_packages

_Pem = Annotated[Path | None, typer.Option(metavar="FILE", help="For TLS, in PEM.")]


def serve(
    program: Annotated[Path, typer.Argument(help="From `fheaccel compile`.", show_default=False)],
    host: Annotated[
        str, typer.Option(help="Any but loopback needs a token, and TLS or --behind-proxy.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The tokens to accept, one to a line.")
    ] = None,
    tls_cert: _Pem = None,
    tls_key: _Pem = None,
    behind_proxy: Annotated[
        bool, typer.Option("--behind-proxy", help="A proxy in front does the TLS.")
    ] = False,
    store: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="For clients' keys.", show_default="NAME.clients"),
    ] = None,
    disk: Annotated[str, typer.Option(metavar="SIZE", help="The most that they take.")] = "20GiB",
    keep_days: Annotated[
        float, typer.Option(min=0, help="On a full disk, keys idle for longer make way.")
    ] = 30,
    queue: Annotated[int, typer.Option(min=1, help="The most requests at once.")] = 32,
    stall: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, help="How long a body may pause.")
    ] = 20,
    device: common.DeviceOption = "auto",
    threads: common.ThreadsOption = None,
    keyswitch: common.KeyswitchOption = AUTO,
    kernels: common.KernelsOption = DEFAULT_KERNELS,
    timeout: common.TimeoutOption = DEFAULT_TIMEOUT,
) -> None:
    """Server: answer clients over HTTP, with one copy of the weights.

    Under torchrun, the ranks share each request, and only rank 0 listens and needs the files.
    """
    require_packages("serve", "starlette", "uvicorn", "prometheus_client")
    from fheaccel.serve import app, jobs, listener, metrics, worker
    from fheaccel.serve.store import KeyStore

    job = Job(distributed.init(timeout), device, threads, keyswitch, kernels)

    def prepare() -> tuple[Program, Callable[[Server], NoReturn]]:
        limit, tokens = _size(disk), protocol.read_tokens(token_file) if token_file else []
        address = listener.Address(host, port, tls_cert, tls_key, behind_proxy)
        listening = listener.Listener(address, bool(tokens))
        origins.forget(loaded := load_as(Program, program))  # Its errors go to clients.
        clients = KeyStore(store or named(program, "clients"), loaded, limit, keep_days * 86400)
        waiting = jobs.Jobs(queue)
        figures = metrics.Metrics(waiting, clients)
        endpoints = app.Endpoints(loaded, clients, waiting, figures, tokens, stall)

        def lead(server: Server) -> NoReturn:
            with listening.serving(endpoints.app()):
                show(f"Serving {program} on {server.device} at {listening.url}")
                worker.lead(server, job.group, clients, waiting, figures)

        return loaded, lead

    loaded, lead = job.on_rank_0(prepare) or (None, None)
    job.suit_keys_for(loaded.ranks if loaded else None)
    server = job.server(loaded, loaded and sessions.blank_keys(loaded))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if lead:
        lead(server)
    worker.follow(server, job.group)


def _size(text: str) -> int:
    number, unit = quantities.SIZE.split(text) or (0, "")
    units = {name.lower(): size for name, size in quantities.SIZE.units.items()}
    if not (unit.lower() in units and 0 < number < 1e15):
        raise InputError(f"--disk is {text!r}; give a size such as 500MB or 20GiB")
    return int(number * units[unit.lower()])
