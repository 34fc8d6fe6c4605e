"""Counts the work of a steady-state operation on the virtual GPU, and estimates an H100's time.

    python -m bench.estimate [bootstrap | multiply | rotate] [--counters FILE]

Nothing here is a measurement. docs/gpu.md gives the method.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import fheaccel as fa
from fheaccel import _native as native
from fheaccel.api.replays import Circuit
from fheaccel.schemes.evaluation.evaluator import Value

_ROOT = Path(__file__).parents[1]
_OPERATIONS: dict[str, Callable[[fa.Ciphertext], fa.Ciphertext]] = {
    "bootstrap": lambda x: x.bootstrap(),
    "multiply": lambda x: x * x,
    "rotate": lambda x: x.rotate(1),
}
_SHARE_LISTED = 0.95


def count(name: str) -> None:
    """Runs on the virtual GPU, which counts only between the two calls of the profiler."""
    is_bootstrap, operation = name == "bootstrap", _OPERATIONS[name]
    secret = fa.SecretKey(
        fa.Params.ckks(14, bootstrap=True) if is_bootstrap else fa.Params.ckks(24)
    )
    keys = secret.evaluation_keys([1])
    values = np.array([1, 1j]) @ np.random.default_rng(0).uniform(-0.7, 0.7, (2, 1 << 15))
    x = secret.encrypt(values).to(fa.Context(keys, "cpu", threads=1))
    while is_bootstrap and x.level > 0:
        x = x * np.ones(len(values))
    expected, x = operation(x).cpu(), x.cpu()

    context = fa.Context(keys, "cuda")
    x, replays = x.to(context), context._replays
    run = replays.run

    # Capturing loads the keys and encodes the plaintexts, and saves emulating a first bootstrap.
    def only_capture(key: object, circuit: Circuit, inputs: Sequence[Value]) -> Sequence[Value]:
        assert replays._find(key, circuit, inputs), "the bootstrap was not captured"
        return inputs

    vars(replays)["run"] = only_capture
    operation(x)
    vars(replays)["run"] = run
    runtime = ctypes.CDLL(None)
    runtime.cudaProfilerStart()
    result = operation(x)
    runtime.cudaProfilerStop()
    for ours, theirs in zip(result.cpu()._value.data, expected._value.data, strict=True):
        if not np.array_equal(ours.residues(), theirs.residues()):
            sys.exit("the result differs from the CPU's")


def short_name(kernel: str) -> str:
    match = re.search(r"(\w+)(<[^(]*>)?\(", kernel.replace("(anonymous namespace)", ""))
    return match[1] if match else kernel


def spilled_bytes(kernel: str) -> int:
    """The most that ptxas spills in any variant of it, from the module's PTX, for the H100."""
    modules = re.findall(rb"\n\.version [^\0]*", Path(native.__file__).read_bytes())
    symbol, spills = f"{len(kernel)}{kernel}", []
    for module in (each for each in modules if symbol.encode() in each):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "module.ptx").write_bytes(module)
            command = ["nvcc", "-cubin", "-arch=sm_90", "-Xptxas=-v", "module.ptx"]
            log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        spills += re.findall(rf"properties for \S*{symbol}.*\n.* (\d+) bytes spill st", log.stderr)
    return max(map(int, spills))


def report(name: str, counters: Path) -> None:
    kernels: dict[str, Counter[str]] = defaultdict(Counter)
    for kernel, counts in json.loads(counters.read_text()).items():
        kernels[short_name(kernel)].update(counts)
    total = sum(kernels.values(), Counter[str]())
    print(
        f"{name}, N = 2^16: H100 estimate {total['h100_estimate_us'] / 1e3:.3f} ms "
        f"(counted, not measured), {total['launches']} launches, the CPU's bits\n"
    )
    print(
        "| Kernel | Launches | Estimate, ms | Warp instructions, M | Missed, GB "
        "| Sector bytes used | Bank conflicts | Spilled bytes |\n" + "| --- " * 8 + "|"
    )
    listed = 0.0
    for kernel, own in sorted(kernels.items(), key=lambda item: -item[1]["h100_estimate_us"]):
        if listed >= _SHARE_LISTED * total["h100_estimate_us"]:
            break
        listed += own["h100_estimate_us"]
        print(
            f"| `{kernel}` | {own['launches']} | {own['h100_estimate_us'] / 1e3:.3f} "
            f"| {own['instructions'] / 1e6:.0f} | {32 * own['missed_sectors'] / 1e9:.2f} "
            f"| {own['used_bytes'] / (32 * own['sectors']):.1%} "
            f"| {own['bank_conflicts'] / max(own['shared_requests'], 1):.1%} "
            f"| {spilled_bytes(kernel)} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operation", nargs="?", choices=_OPERATIONS, default="bootstrap")
    parser.add_argument("--counters", type=Path, metavar="FILE", help="keep all the counts")
    options = parser.parse_args()
    if os.environ.get("VGPU_PROFILED") == "1":
        return count(options.operation)
    with tempfile.TemporaryDirectory() as folder:
        counters = (options.counters or Path(folder, "counters.json")).resolve()
        command = [sys.executable, "tests/vgpu/run", "--profiled", "--counters", str(counters)]
        command += [sys.executable, "-m", "bench.estimate", options.operation]
        if status := subprocess.call(command, cwd=_ROOT):
            sys.exit(status)
        report(options.operation, counters)


if __name__ == "__main__":
    main()
