"""`fheaccel query`: all of a client's steps, against a served program."""

from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from fheaccel import Client, EvaluationKeys, Remote
from fheaccel.cli import results
from fheaccel.cli.client import InsecureOption
from fheaccel.cli.common import JsonOption
from fheaccel.cli.output import tell
from fheaccel.cli.progress import progress_bar
from fheaccel.cli.stored import ForceOption, check_output, load_as, named, store
from fheaccel.pipelines.inputs import read_inputs
from fheaccel.serve import protocol
from fheaccel.serve.link import Link
from fheaccel.serve.remote import fetch_spec
from fheaccel.support.errors import ServiceError


def query(
    url: Annotated[str, typer.Argument(help="Of `fheaccel serve`.", show_default=False)],
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="Photos, texts, or .npy or .npz files, as the program takes.",
            show_default=False,
        ),
    ],
    secret: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Kept for next time, so that keys are uploaded once. It is made if it is missing.",
            show_default="a new one, whose keys are deleted afterwards",
        ),
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With the server's token.")
    ] = None,
    authority: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A PEM certificate to trust.")
    ] = None,
    out: results.OutOption = None,
    flood: results.FloodOption = None,
    insecure: InsecureOption = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Client: encrypt inputs, have a server run them, and decrypt the results."""
    token = protocol.read_tokens(token_file)[0] if token_file else None
    with closing(Link(url, token, authority)) as link:
        client, keys = _client(link, secret, insecure)
        results.check_destination(client, out, force, [*map(Path, inputs)])
        client.require_room(len(inputs))  # Before any photo is decoded.
        batch = client.encrypt(*read_inputs(client.spec, inputs))
        with progress_bar("keys") as progress:
            remote = Remote(link, client, keys, progress)
        try:
            with progress_bar("layers") as progress:
                answer = remote(batch, progress=progress)
        finally:
            if secret is None:
                with suppress(ServiceError):
                    remote.delete_keys()
    # Only now, so that nothing which the server sees can depend on it.
    results.present(client, [(None, answer)], out, flood, force, as_json)


def _client(link: Link, path: Path | None, insecure: bool) -> tuple[Client, EvaluationKeys | None]:
    """And the keys that `fheaccel keygen` left beside its secret, if any."""
    if path and path.exists():
        client, keys = load_as(Client, path), named(path, "keys")
        found = load_as(EvaluationKeys, keys) if keys.exists() else None
        return client, found if found and found.secret_id == client.key.secret_id else None
    if path:
        check_output(path, Client.__name__, False)
    client = Client(fetch_spec(link), insecure=insecure)
    if path:
        store(client, path)
        tell(f"Wrote {path}: keep it to yourself")
    return client, None
