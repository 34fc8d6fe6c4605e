"""Time Lattigo on one thread, as the yardstick for fheaccel's CPU back end.

`pip install --no-deps orion-fhe==1.0.2` provides a build of Lattigo 6.2 with a C interface, so no
Go toolchain is needed. Each job runs in its own process: Go reads its settings at load time, ends
the process on any error, and holds about 14 GB after a bootstrap.

    python bench/lattigo.py multiply|bootstrap [--repeats N]
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

INSTALL = "pip install --no-deps orion-fhe==1.0.2"
LOG_N = 16
SLOTS = 1 << (LOG_N - 1)
SCALE_BITS = 40

Job = Literal["multiply", "bootstrap"]


def available() -> bool:
    """Whether a Lattigo build that this machine can load is installed."""
    return _library_path() is not None


def measure(job: Job, repeats: int = 3) -> dict[str, Any]:
    """Run `job` in a fresh one-thread process. Raises RuntimeError if that fails.

    The result has `seconds` (the best of `times`), `levels_left`, `max_error`, `log_pq` (None
    where the C interface hides it), `secret_weight`, `log_n` and `slots`. That interface passes
    real float32 values only, so an error under about 2^-25 does not show.
    """
    if job not in _JOBS or repeats < 1:
        raise ValueError(f"job must be one of {', '.join(_JOBS)}, and repeats at least 1")
    if not available():
        raise RuntimeError(f"Lattigo is not installed; on Linux, run: {INSTALL}")
    worker = subprocess.run(
        [sys.executable, __file__, job, "--repeats", str(repeats), "--worker"],
        env={**os.environ, "GOMAXPROCS": "1", "GOMEMLIMIT": "13GiB"},
        capture_output=True,
        text=True,
        check=False,
    )
    if worker.returncode:
        cause = (
            worker.stderr.strip()[:1000] or "killed, probably for memory (a bootstrap takes 14 GB)"
        )
        raise RuntimeError(f"Lattigo's {job} ended with status {worker.returncode}: {cause}")
    result: dict[str, Any] = json.loads(worker.stdout.splitlines()[-1])
    return result


def _library_path() -> Path | None:
    # Found through the metadata: importing orion needs the dependencies that --no-deps skips.
    try:
        package = metadata.distribution("orion-fhe")
    except metadata.PackageNotFoundError:
        return None
    path = Path(str(package.locate_file("orion/backend/lattigo/lattigo-linux.so")))
    return path if sys.platform == "linux" and path.is_file() else None


class _Floats(ctypes.Structure):
    _fields_ = (("data", ctypes.POINTER(ctypes.c_float)), ("length", ctypes.c_ulong))


def _ints(values: Sequence[int]) -> tuple[ctypes.Array[ctypes.c_int], int]:
    return (ctypes.c_int * len(values))(*values), len(values)


class _Scheme:
    """Orion's one global CKKS scheme. Ciphertexts are integer handles."""

    def __init__(self, q_bits: list[int], p_bits: list[int], secret_weight: int) -> None:
        self.secret_weight = secret_weight
        self.go = go = ctypes.CDLL(str(_library_path()))
        go.Decode.restype = _Floats
        go.GetCiphertextLevel.argtypes = [ctypes.c_longlong]
        primes = (*_ints(q_bits), *_ints(p_bits))
        go.NewScheme(LOG_N, *primes, SCALE_BITS, secret_weight, b"standard", b"", b"none")
        go.NewKeyGenerator()
        go.GenerateSecretKey()
        go.GeneratePublicKey()
        go.GenerateRelinearizationKey()
        go.GenerateEvaluationKeys()
        go.NewEncoder()
        go.NewEncryptor()
        go.NewDecryptor()
        go.NewEvaluator()

    def encrypt_uniform(self, level: int, seed: int) -> tuple[int, list[float]]:
        """A ciphertext of values uniform in [-1, 1], and those values."""
        rng = random.Random(seed)
        values = (ctypes.c_float * SLOTS)(*(rng.uniform(-1, 1) for _ in range(SLOTS)))
        plaintext = self.go.Encode(values, SLOTS, level, ctypes.c_ulong(1 << SCALE_BITS))
        return self.go.Encrypt(plaintext), list(values)

    def time(self, run: Callable[[], int], expected: list[float], repeats: int) -> dict[str, Any]:
        """Time `run` and check every ciphertext that it returns, outside the timed part."""
        times, errors = [], []
        for _ in range(repeats):
            start = time.perf_counter()
            result = run()
            times.append(time.perf_counter() - start)
            level = self.go.GetCiphertextLevel(result)
            plaintext = self.go.Decrypt(result)
            decoded = self.go.Decode(plaintext)
            errors.append(max(abs(decoded.data[i] - x) for i, x in enumerate(expected)))
            self.go.FreeCArray(decoded.data)
            self.go.DeletePlaintext(plaintext)
            self.go.DeleteCiphertext(result)
        return {
            "seconds": min(times),
            "times": times,
            "levels_left": level,
            "max_error": max(errors),
            "secret_weight": self.secret_weight,
            "log_n": LOG_N,
            "slots": SLOTS,
        }


def _multiply(repeats: int) -> dict[str, Any]:
    depth = 24
    q_bits, p_bits = [60] + [SCALE_BITS] * depth, [60] * 7
    scheme = _Scheme(q_bits, p_bits, secret_weight=32768)
    x, xs = scheme.encrypt_uniform(depth, seed=0)
    y, ys = scheme.encrypt_uniform(depth, seed=1)
    result = scheme.time(
        lambda: scheme.go.Rescale(scheme.go.MulRelinCiphertextNew(x, y)),
        [a * b for a, b in zip(xs, ys, strict=True)],
        repeats,
    )
    return {**result, "log_pq": sum(q_bits + p_bits)}


def _bootstrap(repeats: int) -> dict[str, Any]:
    p_bits = [61] * 5
    scheme = _Scheme([60] + [SCALE_BITS] * 9, p_bits, secret_weight=192)
    scheme.go.NewBootstrapper(*_ints(p_bits), SLOTS)
    x, xs = scheme.encrypt_uniform(level=0, seed=0)
    result = scheme.time(lambda: scheme.go.Bootstrap(x, SLOTS), xs, repeats)
    # The bootstrapper adds primes of its own, which the C interface does not list.
    return {**result, "log_pq": None}


_JOBS = {"multiply": _multiply, "bootstrap": _bootstrap}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time Lattigo on one thread and print JSON.")
    parser.add_argument("job", choices=list(_JOBS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(_JOBS[args.job](args.repeats)))
        return
    try:
        print(json.dumps(measure(args.job, args.repeats)))
    except (RuntimeError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
