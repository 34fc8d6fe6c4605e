"""`fheaccel info`."""

import platform
from importlib import metadata
from typing import Any

import typer

from fheaccel import _native as native
from fheaccel.cli.common import JsonOption
from fheaccel.cli.output import show, show_json
from fheaccel.devices import backends
from fheaccel.support.errors import DeviceError
from fheaccel.support.text import format_bytes


def info(as_json: JsonOption = False) -> None:
    """Show the devices, vector instructions and versions."""
    cuda = native.cuda_status()
    versions = {name: _version(name) for name in ("fheaccel", "numpy", "torch")}
    versions["python"] = platform.python_version()
    vectors, threads = backends.instruction_set(), backends.default_threads()
    memory = backends.host_memory()
    gpus = [_describe(index, gpu) for index, gpu in enumerate(cuda.devices)]
    if as_json:
        report = {
            "versions": versions,
            "cpu": {"instruction_set": vectors, "threads": threads, "total_bytes": memory},
            "cuda": {"built": cuda.built, "problem": cuda.problem, "devices": gpus},
        }
        show_json(report)
        return
    rows = {name: version or "not installed" for name, version in versions.items()}
    rows["cpu"] = f"{platform.machine()}, {vectors}, {threads} threads, {format_bytes(memory)}"
    if not cuda.devices:
        rows["cuda"] = f"{'built, but ' if cuda.built else ''}{cuda.problem}"
    for index, gpu in enumerate(gpus):
        room = f"{format_bytes(gpu['free_bytes'])} of {format_bytes(gpu['total_bytes'])} free"
        rows[f"cuda:{index}"] = f"{gpu['name']}, {gpu['problem'] or room}"
    for name, value in rows.items():
        show(f"{name:<9} {value}")


def show_version(is_asked: bool) -> None:
    if is_asked:
        show(f"fheaccel {_version('fheaccel') or '(not installed)'}")
        raise typer.Exit


def _describe(index: int, gpu: native.CudaDevice) -> dict[str, Any]:
    report = {field: getattr(gpu, field) for field in ("name", "uuid", "total_bytes", "problem")}
    try:
        return report | {"free_bytes": native.cuda_free_bytes(index)}
    except DeviceError as error:
        return report | {"free_bytes": 0, "problem": gpu.problem or str(error)}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
