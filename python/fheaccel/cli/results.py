"""Decrypts a client's results, and prints or saves them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from fheaccel import Client, EncryptedBatch
from fheaccel.cli.output import lines_of, show, show_json
from fheaccel.cli.stored import check_output
from fheaccel.pipelines.labels import as_record, as_text
from fheaccel.support.arrays import Array
from fheaccel.support.errors import InputError, RangeError
from fheaccel.support.paths import replacing

OutOption = Annotated[
    Path | None,
    typer.Option(
        "--out", "-o", metavar="FILE", help="Also save the values: .npy, or .npz for several."
    ),
]
FloodOption = Annotated[
    float | None,
    typer.Option(
        metavar="DEVIATION", help="Add noise this wide, to results that the server may see."
    ),
]
_Row = tuple[Path | None, int, tuple[Array, ...]]  # The file, if any, and the place in it.


def check_destination(client: Client, out: Path | None, force: bool, read: Sequence[Path]) -> None:
    if out:
        suffix = ".npz" if len(client.spec.outputs) > 1 else ".npy"
        if out.suffix.lower() != suffix:
            raise InputError(f"this program's results are saved as {suffix}; rename {out}")
        check_output(out, None, force, read)


def present(
    client: Client,
    batches: Iterable[tuple[Path | None, EncryptedBatch]],
    out: Path | None,
    flood: float | None,
    force: bool,
    as_json: bool,
) -> None:
    """Samples that left their ranges are reported last, and do not cost the others' results."""
    rows, faults = list[_Row](), []
    for path, batch in batches:
        try:
            outputs = client.decrypt(batch, flood=flood)
        except RangeError as error:
            outputs = error.results
            faults.append(f"in {path}, {error}" if path else str(error))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        ports = zip(outputs, client.spec.outputs, strict=True)
        by_sample = (np.moveaxis(x, port.batch_axis, 0) for x, port in ports)
        samples = zip(*by_sample, strict=True) if batch.count else [outputs]
        rows += [(path, index, sample) for index, sample in enumerate(samples)]
    sound = [row for row in rows if not np.isnan(row[2][0]).any()]
    if out and sound:
        by_output = zip(*(row[2] for row in rows), strict=True)
        _save([np.stack(each) for each in by_output], out, force)
    if sound:
        _show(sound, client.spec.legend.labels, as_json)
    if faults:
        raise RangeError("\n".join(faults))


def _show(rows: list[_Row], labels: tuple[str, ...], as_json: bool) -> None:
    if as_json:
        described = (
            ({"file": str(path)} if path else {}) | {"sample": index} | as_record(sample, labels)
            for path, index, sample in rows
        )
        show_json({"results": list(described)})
        return
    for path, index, sample in rows:
        text = as_text(sample, labels)
        first, *rest = [text] if labels else lines_of(text)
        show(f"{f'{path}, ' if path else ''}sample {index}: {first}", *rest)


def _save(arrays: list[Array], path: Path, force: bool) -> None:
    with replacing(path, force=force) as file:
        if arrays[1:]:
            np.savez(file, *arrays)
        else:
            np.save(file, arrays[0])
