"""The client's commands: `keygen`, `encrypt` and `decrypt`. They need neither PyTorch nor CUDA."""

from pathlib import Path
from typing import Annotated

import typer

from fheaccel import Client, EncryptedBatch, EvaluationKeys, Spec
from fheaccel.api.legend import Texts
from fheaccel.cli import reading, results, stored
from fheaccel.cli.common import JsonOption
from fheaccel.cli.output import tell
from fheaccel.cli.progress import progress_bar
from fheaccel.cli.stored import ForceOption, check_output, destination, load_as, named, store
from fheaccel.pipelines.inputs import read_inputs
from fheaccel.support.errors import InputError
from fheaccel.support.paths import stored_kind

_Secret = Annotated[Path, typer.Argument(help="From `fheaccel keygen`.", show_default=False)]
InsecureOption = Annotated[
    bool, typer.Option("--insecure", help="Accept a spec below 128-bit security, for tests.")
]


def keygen(
    spec: Annotated[
        Path,
        typer.Argument(
            help="From `fheaccel compile`; or your own .secret, to make its keys again.",
            show_default=False,
        ),
    ],
    out: Annotated[
        str | None,
        typer.Option(
            "--out", "-o", metavar="NAME", help="For NAME.secret and NAME.keys, or their folder."
        ),
    ] = None,
    insecure: InsecureOption = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Client: make a secret key to keep, and the evaluation keys for the server."""
    stem = destination(out, spec)
    secret, keys = named(stem, "secret"), named(stem, "keys")
    written = {"keys": (keys, "send it to the server")}
    if stored_kind(spec) == Client.__name__:
        client = _own_client(spec, insecure)
    else:
        client = Client(load_as(Spec, spec), insecure=insecure)
        check_output(secret, Client.__name__, force, [spec])
        written["secret"] = secret, "keep it to yourself"
    check_output(keys, EvaluationKeys.__name__, force, [spec])
    tell(client.spec)
    with progress_bar("keys") as progress:
        made = client.evaluation_keys(remote=True, progress=progress)
    # The keys are what may not fit the disk, and a secret can always make its own again.
    store(made, keys, force)
    if "secret" in written:
        store(client, secret, force)
    stored.report(written, as_json)


def _own_client(path: Path, insecure: bool) -> Client:
    """A server could send a secret that it knows in place of a spec."""
    if path.suffix != ".secret":
        raise InputError(
            f"{path} holds a secret key, not a spec, and whoever made it can read all that it "
            "encrypts; ask the server for the spec, or if you made it, name it NAME.secret"
        )
    client = load_as(Client, path)
    Client(client.spec, insecure=insecure)  # Refuses what it would refuse for a new secret.
    tell(f"Using the secret in {path}, which is safe only if you made it yourself")
    return client


def encrypt(
    secret: _Secret,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            help="Photos, texts, or .npy or .npz files, as the program takes.", show_default=False
        ),
    ] = None,
    texts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="More texts: lines, CSV or TSV.")
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(
            "--out", "-o", metavar="FILE", help="Or its folder.", show_default="NAME.input"
        ),
    ] = None,
    column: reading.Column = None,
    encoding: reading.Encoding = None,
    separator: reading.Separator = None,
    header: reading.Header = None,
    skip_row: reading.SkipRow = None,
    keep_row: reading.KeepRow = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Client: encrypt inputs, all into one file."""
    client, path = load_as(Client, secret), destination(out, named(secret, "input"))
    if texts and not isinstance(client.spec.legend.inputs, Texts):
        raise InputError(f"the program of {secret} does not take text; leave out --texts")
    saved = reading.form(encoding, separator, header, skip_row, keep_row)
    arguments = [*(inputs or []), *reading.texts(texts, saved, column)]
    if not arguments:
        raise InputError("there is nothing to encrypt; give the inputs after the secret")
    sources = [secret, *map(Path, inputs or []), *filter(None, [texts])]
    check_output(path, EncryptedBatch.__name__, force, sources)
    client.require_room(len(arguments))  # Before any photo is decoded.
    batch = client.encrypt(*read_inputs(client.spec, arguments))
    store(batch, path, force)
    stored.report({"input": (path, "send it to the server")}, as_json, samples=len(batch))


def decrypt(
    secret: _Secret,
    files: Annotated[
        list[Path],
        typer.Argument(metavar="RESULT...", help="From `fheaccel eval`.", show_default=False),
    ],
    out: results.OutOption = None,
    flood: results.FloodOption = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Client: decrypt results, in the order in which their inputs were given."""
    client = load_as(Client, secret)
    results.check_destination(client, out, force, [secret, *files])
    batches = ((path, load_as(EncryptedBatch, path)) for path in files)
    results.present(client, batches, out, flood, force, as_json)
