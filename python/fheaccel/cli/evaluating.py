"""`fheaccel eval`: the server's command, which never sees a secret."""

import os
import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fheaccel import EncryptedBatch, EvaluationKeys, Profile, Program, distributed, profile
from fheaccel.api.group import DEFAULT_TIMEOUT
from fheaccel.api.server import check_inputs
from fheaccel.cli import common
from fheaccel.cli.job import Job
from fheaccel.cli.output import show, show_json, tell
from fheaccel.cli.progress import progress_bar
from fheaccel.cli.stored import ForceOption, check_output, destination, load_as, named, store
from fheaccel.devices.backends import DEFAULT_KERNELS
from fheaccel.devices.dataflows import AUTO
from fheaccel.support.errors import FileError


@dataclass(frozen=True)
class _Task:
    program: Program
    keys: EvaluationKeys
    outputs: list[Path]


def evaluate(
    program: Annotated[Path, typer.Argument(help="From `fheaccel compile`.", show_default=False)],
    keys: Annotated[Path, typer.Argument(help="From `fheaccel keygen`.", show_default=False)],
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="From `fheaccel encrypt`.", show_default=False),
    ],
    out: Annotated[
        str | None,
        typer.Option(
            "--out",
            "-o",
            metavar="PATH",
            help="A folder for the results, or the file for one.",
            show_default="NAME.result beside NAME.input",
        ),
    ] = None,
    profile_path: Annotated[
        Path | None,
        typer.Option(
            "--profile", metavar="FILE", help="Save the last input's, for `fheaccel project`."
        ),
    ] = None,
    force: ForceOption = False,
    device: common.DeviceOption = "auto",
    threads: common.ThreadsOption = None,
    keyswitch: common.KeyswitchOption = AUTO,
    kernels: common.KernelsOption = DEFAULT_KERNELS,
    timeout: common.TimeoutOption = DEFAULT_TIMEOUT,
    as_json: common.JsonOption = False,
) -> None:
    """Server: run a program on encrypted inputs, loading its keys once.

    Under torchrun, the ranks share the work, and only rank 0 needs the files.
    """
    job = Job(distributed.init(timeout), device, threads, keyswitch, kernels)
    task = job.on_rank_0(lambda: _prepare(program, keys, inputs, out, force))
    if profile_path:
        sources = [program, keys, *inputs]
        job.on_rank_0(partial(check_output, profile_path, Profile.__name__, force, sources))
    job.suit_keys_for(task.keys.ranks if task else None)
    start = time.perf_counter()
    server = job.server(task.program, task.keys) if task else job.server(None, None)
    key_seconds = time.perf_counter() - start
    rows: list[dict[str, Any]] = []
    for index, path in enumerate(inputs):
        batch = job.on_rank_0(partial(load_as, EncryptedBatch, path))
        if task is None:
            server(None)
            job.on_rank_0(lambda: None)
            continue
        start = time.perf_counter()
        recording = profile() if profile_path else nullcontext()
        with progress_bar(path.name) as progress, recording as recorded:
            answer = server(batch, progress=progress)
        seconds, output = time.perf_counter() - start, task.outputs[index]
        job.on_rank_0(partial(store, answer, output, force))
        rows.append(
            {"input": str(path), "path": str(output), "samples": len(answer), "seconds": seconds}
        )
        (tell if as_json else show)(f"Wrote {output} after {seconds:.1f} s: send it to the client")
    figures = job.figures(server)
    if task and profile_path:
        store(recorded, profile_path, force)
    if task and as_json:
        times = {"seconds": sum(row["seconds"] for row in rows), "key_seconds": key_seconds}
        show_json({"results": rows, **times, **figures})


def _prepare(
    program_path: Path, keys_path: Path, inputs: list[Path], out: str | None, force: bool
) -> _Task:
    """Any fault in any file is found before the long work."""
    if out and inputs[1:] and not os.path.isdir(out):
        raise FileError(f"there is no folder {out}; make it first, for the several results")
    outputs = [destination(out, named(path, "result")) for path in inputs]
    taken: dict[str, Path] = {}
    for path, output in zip(inputs, outputs, strict=True):
        if (other := taken.setdefault(os.path.realpath(output), path)) is not path:
            raise FileError(f"{other} and {path} would both give {output}; rename one")
    program, keys = load_as(Program, program_path), load_as(EvaluationKeys, keys_path)
    for path, output in zip(inputs, outputs, strict=True):
        check_inputs(load_as(EncryptedBatch, path), program, keys)
        check_output(output, EncryptedBatch.__name__, force, [program_path, keys_path, *inputs])
    return _Task(program, keys, outputs)
