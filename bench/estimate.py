"""Counts the work of a steady-state operation on the virtual GPU, and estimates an H100's time.

    python -m bench.estimate [bootstrap | multiply | rotate] [--json] [--launches FILE]

A bootstrap's costs also give ResNet-20 and BERT-base. Nothing here is a measurement.
docs/internals/projection.md has the method.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fheaccel as fa
from bench import jobs, virtual
from bench.h100 import chip, machine_code, timing
from bench.measurement import short_name
from fheaccel.accel import projection, workloads
from fheaccel.graph import ops
from fheaccel.support.digest import digest

_OPERATIONS: dict[str, Callable[[fa.Ciphertext], fa.Ciphertext]] = {
    "bootstrap": lambda x: x.bootstrap(),
    "multiply": lambda x: x * x,
    "rotate": lambda x: x.rotate(1),
}
# The chip's unit for each kernel whose name has that word. The first that fits counts.
_UNITS = {"convert": "convert", "ntt": "ntt", "": "multiply"}


def count(name: str) -> None:
    """Runs on the virtual GPU, which counts only between the two calls of the profiler."""
    is_bootstrap, operation = name == "bootstrap", _OPERATIONS[name]
    params = jobs.bootstrapped(small=False) if is_bootstrap else jobs.levelled(small=False)
    secret = fa.SecretKey(params)
    keys = secret.evaluation_keys([1])
    x = secret.encrypt(jobs.slots(params)).to(fa.Context(keys, "cpu", threads=1))
    x = jobs.exhausted(x) if is_bootstrap else x
    expected, context = operation(x).cpu(), fa.Context(keys, "cuda")
    x = x.to(context)
    if is_bootstrap:  # Capturing it saves emulating a first one.
        context.operations.find(ops.Bootstrap(1.0, True), [x.value], params.depth)
    else:
        operation(x), operation(x)
    runtime = ctypes.CDLL(None)
    runtime.cudaProfilerStart()
    result = operation(x)
    runtime.cudaProfilerStop()
    if digest(jobs.words(result)) != digest(jobs.words(expected)):
        sys.exit("bench: the result differs from the CPU's")


def price(log: Path) -> dict[str, Any]:
    kernels: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(int))
    for launch in map(json.loads, log.read_text().splitlines()):
        time, own = timing.time_launch(launch), kernels[short_name(launch["kernel"])]
        own["launches"] += 1
        own["seconds"] += time.seconds
        own["seconds_in_cache"] += time.seconds_in_cache
        own["instructions"] += round(time.instructions)
        own["l2_bytes"] += 32 * launch["counts"]["l2_sectors"]
        own["missed_bytes"] += 32 * launch["counts"]["missed_sectors"]
        own["bank_conflicts"] += launch["counts"]["bank_conflicts"]
        own["spilled_bytes"] = max(own["spilled_bytes"], time.spilled_bytes)
    ordered = dict(sorted(kernels.items(), key=lambda item: -item[1]["seconds"]))
    totals = ("seconds", "launches", "instructions", "missed_bytes")
    return {key: sum(own[key] for own in kernels.values()) for key in totals} | {"kernels": ordered}


def models(bootstrap: dict[str, Any]) -> dict[str, Any]:
    busy: dict[str, float] = defaultdict(float)
    for name, own in bootstrap["kernels"].items():
        unit = next(unit for word, unit in _UNITS.items() if word in name)
        busy[unit] += own["seconds"] - own["launches"] * timing.LAUNCH_SECONDS
    h100 = chip.fitted(busy, bootstrap["launches"])
    rates = {name: round(unit.lanes) for name, unit in h100.units.present.items()}
    report: dict[str, Any] = {"chip": {"launch_seconds": h100.core.launch, "lanes": rates}}
    for name, program in (
        ("resnet20", jobs.resnet20(False)),
        ("bert_base", jobs.bert_base(False)[0]),
    ):
        workload = workloads.recompiled(program, name, h100, None, None)
        report[f"{name}_seconds"] = projection.run(workload, h100).seconds
    return report


def show(report: dict[str, Any]) -> None:
    print(
        f"{report['operation']}, N = 2^16: H100 estimate {1e3 * report['seconds']:.3f} ms "
        f"(counted, not measured), {report['launches']} launches, the CPU's bits\n\n"
        "| Kernel | Launches | Estimate, ms | Without misses, ms | Warp instructions, M "
        "| Through L2, GB | Missed, GB |\n" + "| --- " * 7 + "|"
    )
    for name, own in report["kernels"].items():
        print(
            f"| `{name}` | {own['launches']} | {1e3 * own['seconds']:.3f} "
            f"| {1e3 * own['seconds_in_cache']:.3f} | {own['instructions'] / 1e6:.0f} "
            f"| {own['l2_bytes'] / 1e9:.2f} | {own['missed_bytes'] / 1e9:.2f} |"
        )
    if "chip" in report:
        print(
            f"\nResNet-20 {report['resnet20_seconds']:.3f} s, BERT-base "
            f"{report['bert_base_seconds']:.2f} s; for h100.toml: {report['chip']}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.estimate", description=__doc__)
    parser.add_argument("operation", nargs="?", choices=_OPERATIONS, default="bootstrap")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--launches", type=Path, metavar="FILE", help="keep each launch's counts")
    options = parser.parse_args()
    if os.environ.get("VGPU_PROFILED") == "1":
        return count(options.operation)
    virtual.require_cuda_build()
    machine_code.require_tools()
    with tempfile.TemporaryDirectory() as folder:
        log = (options.launches or Path(folder, "launches")).resolve()
        command = virtual.command("--profiled", f"--launches={log}")
        command += [sys.executable, "-m", "bench.estimate", options.operation]
        if status := subprocess.call(command, cwd=virtual.ROOT):
            sys.exit(status)
        report = {"operation": options.operation, **price(log)}
    if options.operation == "bootstrap":
        report |= models(report)
    print(json.dumps(report, indent=2)) if options.json else show(report)


if __name__ == "__main__":
    try:
        main()
    except fa.FheError as error:
        sys.exit(f"bench: {error}")
