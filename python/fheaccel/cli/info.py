"""`fheaccel info`."""

import json
import platform
from importlib import metadata

from fheaccel import _native as native
from fheaccel.cli.common import JsonOption, results
from fheaccel.core import devices
from fheaccel.core.devices import format_bytes


def info(as_json: JsonOption = False) -> None:
    """Show the devices, vector instructions and versions."""
    cuda = native.cuda_status()
    versions = {name: _version(name) for name in ("fheaccel", "numpy", "torch")}
    versions["python"] = platform.python_version()
    vectors, threads = devices.instruction_set(), devices.default_threads()
    memory = devices.host_memory()
    if as_json:
        fields = ("name", "free_bytes", "total_bytes", "problem")
        gpus = [{field: getattr(gpu, field) for field in fields} for gpu in cuda.devices]
        report = {
            "versions": versions,
            "cpu": {"instruction_set": vectors, "threads": threads, "total_bytes": memory},
            "cuda": {"built": cuda.built, "problem": cuda.problem, "devices": gpus},
        }
        print(json.dumps(report, indent=2))
        return
    rows = {name: version or "not installed" for name, version in versions.items()}
    rows["cpu"] = f"{platform.machine()}, {vectors}, {threads} threads, {format_bytes(memory)}"
    if not cuda.devices:
        rows["cuda"] = f"{'built, but ' if cuda.built else ''}{cuda.problem}"
    for index, gpu in enumerate(cuda.devices):
        room = f"{format_bytes(gpu.free_bytes)} of {format_bytes(gpu.total_bytes)} free"
        rows[f"cuda:{index}"] = f"{gpu.name}, {gpu.problem or room}"
    for name, value in rows.items():
        results.print(f"{name:<9} {value}")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
