"""The client's commands: `keygen`, `encrypt` and `decrypt`. They need neither PyTorch nor CUDA."""

import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from fheaccel import Client, EncryptedBatch, EvaluationKeys, Spec, save
from fheaccel.api.legend import Texts
from fheaccel.cli import stored
from fheaccel.cli.common import JsonOption, messages, progress_bar, results
from fheaccel.cli.samples import read_inputs
from fheaccel.cli.stored import ForceOption, check_output, destination, load_as, named
from fheaccel.core.arrays import Array
from fheaccel.core.errors import InputError
from fheaccel.core.paths import replacing, stored_kind
from fheaccel.models.texts import load_texts

_TOP_LABELS = 3
_Secret = Annotated[Path, typer.Argument(help="From `fheaccel keygen`.", show_default=False)]


def keygen(
    spec: Annotated[
        Path,
        typer.Argument(
            help="From `fheaccel compile`; or a secret, to make its keys again.", show_default=False
        ),
    ],
    out: Annotated[
        str | None,
        typer.Option(
            "--out", "-o", metavar="NAME", help="For NAME.secret and NAME.keys, or their folder."
        ),
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Accept a spec below 128-bit security, for tests.")
    ] = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Client: make a secret key to keep, and the evaluation keys for the server."""
    stem = destination(out, spec)
    secret, keys = named(stem, "secret"), named(stem, "keys")
    written = {"keys": (keys, "send it to the server")}
    if stored_kind(spec) == Client.__name__:
        client = load_as(Client, spec)
    else:
        client = Client(load_as(Spec, spec), insecure=insecure)
        check_output(secret, Client.__name__, force, [spec])
        written["secret"] = secret, "keep it to yourself"
    check_output(keys, EvaluationKeys.__name__, force, [spec])
    messages.print(str(client.spec))
    with progress_bar("keys") as progress:
        made = client.evaluation_keys(remote=True, progress=progress)
    # The keys are what may not fit the disk, and a secret can always make its own again.
    save(made, keys, overwrite=force)
    if "secret" in written:
        save(client, secret, overwrite=force)
    stored.report(written, as_json)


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
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Client: encrypt inputs, all into one file."""
    client, path = load_as(Client, secret), destination(out, named(secret, "input"))
    if texts and not isinstance(client.spec._legend.inputs, Texts):
        raise InputError(f"the program of {secret} does not take text; leave out --texts")
    arguments = [*(inputs or []), *(load_texts(texts) if texts else [])]
    if not arguments:
        raise InputError("there is nothing to encrypt; give the inputs after the secret")
    sources = [secret, *map(Path, inputs or []), *filter(None, [texts])]
    check_output(path, EncryptedBatch.__name__, force, sources)
    batch = client.encrypt(*read_inputs(client.spec, arguments))
    save(batch, path, overwrite=force)
    stored.report({"input": (path, "send it to the server")}, as_json, samples=len(batch))


def decrypt(
    secret: _Secret,
    files: Annotated[
        list[Path],
        typer.Argument(metavar="RESULT...", help="From `fheaccel eval`.", show_default=False),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", metavar="FILE", help="Also save the values: .npy, or .npz for several."
        ),
    ] = None,
    flood: Annotated[
        float | None,
        typer.Option(
            metavar="DEVIATION", help="Add noise this wide, to results that the server may see."
        ),
    ] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Client: decrypt results, in the order in which their inputs were given."""
    client, rows = load_as(Client, secret), []
    if out:
        suffix = ".npz" if len(client.spec._outputs) > 1 else ".npy"
        if out.suffix.lower() != suffix:
            raise InputError(f"this program's results are saved as {suffix}; rename {out}")
        check_output(out, None, force, [secret, *files])
    for path in files:
        batch = load_as(EncryptedBatch, path)
        outputs = client.decrypt(batch, flood=flood)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        samples = zip(*outputs, strict=True) if batch._count else [outputs]
        rows += [(path, index, sample) for index, sample in enumerate(samples)]
    if out:
        _save_arrays([np.stack(each) for each in zip(*(row[2] for row in rows), strict=True)], out)
    labels = client.spec._legend.labels
    if as_json:
        print(json.dumps({"results": [_as_json(*row, labels) for row in rows]}, indent=2))
        return
    for path, index, sample in rows:
        results.print(f"{path}, sample {index}: {_as_text(sample, labels)}")


def _save_arrays(arrays: list[Array], path: Path) -> None:
    with replacing(path) as file:
        if arrays[1:]:
            np.savez(file, *arrays)
        else:
            np.save(file, arrays[0])


def _as_json(path: Path, index: int, sample: tuple[Array, ...], labels: tuple[str, ...]) -> Any:
    def plain(x: Array) -> Any:
        return (np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else x).tolist()

    row = {"file": str(path), "sample": index}
    if labels:
        return row | {"class": labels[sample[0].argmax()], "logits": plain(sample[0])}
    return row | {"outputs": [*map(plain, sample)]}


def _as_text(sample: tuple[Array, ...], labels: tuple[str, ...]) -> str:
    if not labels:
        return "\n".join(np.array2string(np.asarray(x), precision=4, threshold=100) for x in sample)
    order = np.argsort(-sample[0])[:_TOP_LABELS]
    logits = ", ".join(f"{labels[i]} {sample[0][i]:.3f}" for i in order)
    return f"{labels[order[0]]} (logits: {logits})"
